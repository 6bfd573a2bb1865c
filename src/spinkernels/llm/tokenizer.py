"""Between text and token ids: the tokenizer, the chat template, and the end tokens."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..files.contents import blaming
from .source import Folder, read_json

Messages = Sequence[Mapping[str, Any]]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SPECIAL_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        self._folder, path = folder, folder.path / "tokenizer.json"
        if not path.is_file():
            raise FileNotFoundError(f"{folder.path} has no tokenizer.json, which text needs")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises the bare class.
            raise ValueError(f"{path} is damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = _optional_json(folder.path / "tokenizer_config.json")
        older = _optional_json(folder.path / "special_tokens_map.json")
        named = ((name, self._settings.get(name) or older.get(name)) for name in _SPECIAL_NAMES)
        spelled = {name: t.get("content") if isinstance(t, dict) else t for name, t in named}
        self._special = {name: text for name, text in spelled.items() if isinstance(text, str)}
        self.end_ids = self._read_end_ids()

    def _read_end_ids(self) -> set[int]:
        generation = _optional_json(self._folder.path / "generation_config.json")
        ends = [self._tokenizer.token_to_id(self._special.get("eos_token", ""))]
        for settings in (generation, self._folder.settings):
            given = settings.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        if odd := [end for end in ends if not isinstance(end, int | None)]:
            raise ValueError(f"{self._folder.path}: eos_token_id holds {odd[0]!r:.40}, not an id")
        return {end for end in ends if end is not None}

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces that join to exactly the decoding of all the ids, each once it is certain.

        SentencePiece drops the space that begins a text, but not where it continues `after`.
        """
        # The previous piece's tokens are decoded again, since a token's text can depend on them.
        window = list(islice(filter(self._is_whole_text, reversed(after)), 1))
        sent = len(window)

        def unsent() -> str:
            decode = self._tokenizer.decode
            return str(decode(window)[len(decode(window[:sent])) :])

        for token in ids:
            window.append(token)
            if self._ends_bytes(token) and (piece := unsent()) and not piece.endswith("\ufffd"):
                yield piece
                window = window[sent:]
                sent = len(window)
        if piece := unsent():
            yield piece

    def _ends_bytes(self, token: int) -> bool:
        """A run of byte tokens is decoded as a whole, and so is not final until it has ended."""
        is_byte = _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        return not is_byte and bool(self._tokenizer.decode([token, token]))

    def _is_whole_text(self, token: int) -> bool:
        return self._ends_bytes(token) and "\ufffd" not in self._tokenizer.decode([token])

    @cached_property
    def template(self) -> str | None:
        if (path := self._folder.path / "chat_template.jinja").is_file():
            with blaming(path):
                return path.read_text(encoding="utf-8")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        return template if isinstance(template, str) else None

    def render(self, messages: Messages) -> str:
        """The conversation as the model saw it in training, up to where its answer begins."""
        if self.template is None:
            raise ValueError(f"{self._folder.path} has no chat template; use an instruction model")
        variables = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return str(self._compiled.render(messages=messages, **variables, **self._special))
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed: {error}") from None

    @cached_property
    def _compiled(self) -> Any:
        """With the settings and helpers that templates are written for."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda x, **k: json.dumps(x, **{"ensure_ascii": False, **k})
        helpers = {"raise_exception": _refuse, "strftime_now": lambda s: datetime.now().strftime(s)}
        return sandbox.from_string(self.template or "", helpers)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class _GenerationTag(Extension):
    """Templates mark the assistant's part with it, for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def checked_messages(messages: object) -> Messages:
    example = '[{"role": "user", "content": "Hello"}]'
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list such as {example}, not {type(messages).__name__}")
    if not messages:
        raise ValueError(f"messages is empty; give a list such as {example}")
    for index, message in enumerate(messages):
        keys = ("role", "content")
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in keys
        ):
            raise TypeError(f'messages[{index}] needs a "role" and a "content" that are strings')
    return messages
