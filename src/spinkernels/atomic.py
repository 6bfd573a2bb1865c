"""Output that appears whole or not at all: it is written beside its place, synced, and renamed.

Use `new_file`, `new_files` or `new_folder`. The steps before them serve sharded checkpoints, which
are replaced in an order of their own.
"""

import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO


def check_replaceable(path: Path, *, force: bool) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it exists, and is not a regular file")
    if not force and os.path.lexists(path):
        raise FileExistsError("it already exists; pass --force to replace it")


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def _unused_name(path: Path, suffix: str) -> Path:
    # Beside `path`, because a rename is atomic only within one file system.
    return path.with_name(f".{path.name:.40}.{secrets.token_hex(6)}.{suffix}")


def temporary_name(path: Path, cleanup: ExitStack) -> Path:
    """An unused name beside `path`. `cleanup` removes whatever then has it."""
    temporary = _unused_name(path, "partial")
    cleanup.callback(_remove, temporary)
    return temporary


def _inherit_access(path: Path, old: os.stat_result) -> None:
    # Only root can give a file away, but others can often keep its group.
    for owner in (old.st_uid, -1) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(path, owner, old.st_gid)
    # Some file systems have no permissions to set.
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def durable_file(path: Path, replaces: Path) -> Iterator[IO[bytes]]:
    """A new file that is on the disk once it closes, and has the permissions of `replaces`."""
    old = replaces.stat() if replaces.exists() else None
    mode = 0o600 if old else 0o666
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    if old:
        _inherit_access(path, old)


def _sync(path: Path) -> None:
    # Windows syncs only what is open for writing.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    # Windows, and some file systems, cannot do this.
    with suppress(OSError):
        _sync(folder)


def publish(temporary: Path, path: Path) -> None:
    temporary.replace(path)
    _sync_folder(path.parent)


@contextmanager
def new_file(path: Path, *, force: bool) -> Iterator[IO[bytes]]:
    """Yield an empty file, which becomes `path` if the block succeeds."""
    check_replaceable(path, force=force)
    with ExitStack() as cleanup:
        temporary = temporary_name(path, cleanup)
        with durable_file(temporary, path) as file:
            yield file
        # Another program may have taken the name meanwhile.
        check_replaceable(path, force=force)
        publish(temporary, path)


def new_files(folder: Path, contents: Mapping[str, bytes]) -> list[Path]:
    """Add or replace files that belong together, and leave the rest of `folder` alone.

    All are written before any is moved, so that a full disk cannot pair old files with new.
    """
    paths = [folder / name for name in contents]
    if blocked := [path for path in paths if path.is_dir()]:
        raise IsADirectoryError(f"{blocked[0]} is a directory; choose another name")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the output must be a directory")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        written = {path: temporary_name(path, cleanup) for path in paths}
        for path, data in zip(paths, contents.values(), strict=True):
            with durable_file(written[path], path) as file:
                file.write(data)
        for path in paths:
            publish(written[path], path)
    return paths


def _holds_checkpoint(folder: Path) -> bool:
    """Many programs keep a config.json, so that alone does not mark a folder as a model's."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    has_weights = any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())
    return has_weights and isinstance(config, dict) and "model_type" in config


def _check_folder(folder: Path, force: bool, inputs: Sequence[Path]) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file; a checkpoint is a folder")
    for path in (*inputs, Path.cwd()):
        if path.exists() and path.resolve().is_relative_to(folder):
            raise ValueError(f"{folder} holds {path}, which is in use; choose another folder")
    if not any(folder.iterdir()):
        return
    if not _holds_checkpoint(folder):
        raise FileExistsError(f"{folder} holds files but no checkpoint; choose another folder")
    if not force:
        raise FileExistsError(f"{folder} already holds a checkpoint; pass --force to replace it")


def _replace_folder(new: Path, folder: Path) -> None:
    """No rename replaces a folder that holds files, so the old one steps aside first."""
    old = _unused_name(folder, "old")
    try:
        if folder.exists():
            _inherit_access(new, folder.stat())
            folder.rename(old)
        publish(new, folder)
    finally:
        # Ask the disk, since an interrupt can come on either side of a rename.
        if not new.exists():
            _remove(old)
        elif old.exists():
            old.rename(folder)


@contextmanager
def new_folder(folder: Path, *, force: bool, inputs: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield an empty folder, which becomes `folder` if the block succeeds.

    `force` replaces an earlier checkpoint (weights, and a config.json with a model_type), but no
    other data, and never a folder that holds one of `inputs`.
    """
    folder = folder.resolve()
    _check_folder(folder, force, inputs)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        new = temporary_name(folder, cleanup)
        new.mkdir()
        yield new
        for path in (*new.rglob("*"), new):
            (_sync_folder if path.is_dir() else _sync)(path)
        # Something may have appeared in the meantime.
        _check_folder(folder, force, inputs)
        _replace_folder(new, folder)
