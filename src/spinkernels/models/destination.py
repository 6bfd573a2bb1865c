"""Writing a checkpoint folder so that it appears whole or not at all."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def _holds_checkpoint(folder: Path) -> bool:
    """Many programs keep a config.json, so that alone does not mark a folder as a model's."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())
    return has_weights and isinstance(config, dict) and "model_type" in config


def _check(out: Path, force: bool, inputs: Sequence[Path]) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} is a file; a checkpoint is a folder")
    for path in (*inputs, Path.cwd()):
        if path.exists() and path.resolve().is_relative_to(out):
            raise ValueError(f"{out} holds {path}, which is in use; choose another folder")
    if not any(out.iterdir()):
        return
    if not _holds_checkpoint(out):
        raise FileExistsError(f"{out} holds files but no checkpoint; choose another folder")
    if not force:
        raise FileExistsError(f"{out} already holds a checkpoint; pass --force to replace it")


@contextmanager
def new_folder(out: Path, *, force: bool, inputs: Sequence[Path]) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` if the block succeeds.

    `force` replaces an earlier checkpoint, but no other data, and never one of `inputs`.
    """
    out = out.resolve()
    _check(out, force, inputs)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside `out`, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent) as staging:
        new, old = Path(staging, "new"), Path(staging, "old")
        new.mkdir()
        yield new
        # Something may have appeared in the meantime.
        _check(out, force, inputs)
        try:
            if out.exists():
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and new.exists():
                old.rename(out)
