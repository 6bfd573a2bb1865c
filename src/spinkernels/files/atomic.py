"""Output that appears whole or not at all: it is written beside its place, and then renamed."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from .stored import File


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


def temporary_name(path: Path, cleanup: ExitStack) -> Path:
    """An unused name beside `path`. `cleanup` removes whatever then has it."""
    temporary = path.with_name(f".{path.name:.40}.{secrets.token_hex(6)}.partial")
    cleanup.callback(_remove, temporary)
    return temporary


@contextmanager
def durable_file(path: Path, replaces: Path) -> Iterator[File]:
    """A new file that is on the disk once it closes, and has the permissions of `replaces`."""
    old = replaces.stat() if replaces.exists() else None
    mode = 0o600 if old else 0o666
    with open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    if old:
        # Only root can give a file away, but others can often keep its group.
        for owner in (old.st_uid, -1) if hasattr(os, "chown") else ():
            with suppress(OSError):
                os.chown(path, owner, old.st_gid)
        # Some file systems have no permissions to set.
        with suppress(OSError):
            path.chmod(stat.S_IMODE(old.st_mode))


def sync_folder(folder: Path) -> None:
    # Windows, and some file systems, cannot do this.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def publish(temporary: Path, path: Path) -> None:
    temporary.replace(path)
    sync_folder(path.parent)


@contextmanager
def atomic_file(path: Path, *, force: bool) -> Iterator[File]:
    check_replaceable(path, force=force)
    with ExitStack() as cleanup:
        temporary = temporary_name(path, cleanup)
        with durable_file(temporary, path) as file:
            yield file
        # Another program may have taken the name meanwhile.
        check_replaceable(path, force=force)
        publish(temporary, path)
