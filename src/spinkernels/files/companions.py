"""The files beside a model's weights that stay true whatever is done to those."""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path

#: The tokenizer, the settings for generating, and the terms.
PATTERNS = """
    tokenizer* vocab* tekken* merges.txt special_tokens_map.json added_tokens.json *.model
    *.tiktoken chat_template* additional_chat_templates/*.jinja generation_config.json
    *LICEN[CS]E* *[Ll]icen[cs]e* NOTICE* [Nn]otice* COPYING* USE_POLICY* README* [Rr]eadme*
""".split()  # noqa: SIM905


def copy_companions(original: Path, folder: Path) -> None:
    for path in (*original.iterdir(), *original.glob("additional_chat_templates/*")):
        name = path.relative_to(original).as_posix()
        if path.is_file() and any(fnmatchcase(name, pattern) for pattern in PATTERNS):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
