"""Writing a checkpoint folder so that it appears whole or not at all."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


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
    if not (out / "config.json").is_file():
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
