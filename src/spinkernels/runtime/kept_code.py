"""Object code on disk, so that a later process need not compile the same kernel again.

A file is named by a digest of all that was compiled, so none can be out of date. It will be run,
so one that is damaged, or that another user could have written, counts as missing.
"""

import os
import stat
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from hashlib import sha256
from pathlib import Path

from ..atomic import temporary_name

FOLDER_VARIABLE = "SPINKERNELS_CACHE"

# Of a file's layout. It is in the name, so releases that share a folder each find their own files.
_VERSION = 1
_CHECKSUM_BYTES = sha256().digest_size
_default_folder = ""
_unwritable: set[Path] = set()


def keep_by_default_in(folder: str) -> None:
    """Until this is called, nothing is written unless the environment asks for it."""
    global _default_folder
    _default_folder = folder


def kept_or_compiled(source: Callable[[], str], compile: Callable[[], bytes]) -> bytes:
    """`source` spells out all that the result of `compile` depends on."""
    if not (folder := os.environ.get(FOLDER_VARIABLE, _default_folder)):
        return compile()
    digest = sha256(source().encode()).hexdigest()
    path = Path(os.path.expanduser(folder), f"{digest}.v{_VERSION}.kernel")
    with suppress(OSError):
        if code := _read(path):
            return code
    code = compile()
    try:
        _write(path, code)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    """With the name, so that one kernel cannot pass for another."""
    return sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with path.open("rb") as file:
        if not _is_private(os.fstat(file.fileno())):
            return None
        checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    return code if checksum == _checksum(path, code) else None


def _is_private(status: os.stat_result) -> bool:
    # Windows reports neither owners nor these bits. It keeps a user's own folders private.
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _write(path: Path, code: bytes) -> None:
    """`atomic.new_file` would wait for the disk, and keep a distrusted file's owner and mode."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        draft = temporary_name(path, cleanup)
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_checksum(path, code) + code)
        draft.replace(path)


def _warn_once(folder: Path, cause: str | None) -> None:
    if folder not in _unwritable:
        _unwritable.add(folder)
        warnings.warn(
            f"a compiled kernel could not be kept in {folder} ({cause}), which slows the next "
            f"start; set {FOLDER_VARIABLE} to another folder, or to an empty string",
            stacklevel=1,
        )
