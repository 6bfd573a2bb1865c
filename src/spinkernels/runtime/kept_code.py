"""Object code on disk, so that a later process need not compile the same kernel again.

A file is named by a digest of what was asked for and of this package's whole source. It will be
run, so one that is damaged, or that another user could have written, counts as missing.
"""

import os
import stat
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from .. import source_files
from ..atomic import temporary_name

FOLDER_VARIABLE = "SPINKERNELS_CACHE"

_CHECKSUM_BYTES = sha256().digest_size
_default_folder = ""
_unwritable: set[Path] = set()


def keep_by_default_in(folder: str) -> None:
    """Until this is called, nothing is written unless the environment asks for it."""
    global _default_folder
    _default_folder = folder


def keeps_code() -> bool:
    """As far as is known, what is compiled now will be found by the next process."""
    folder = _folder()
    return folder is not None and folder not in _unwritable


def kept_or_compiled(request: Callable[[], str], compile: Callable[[], bytes]) -> bytes:
    """`request` spells out all that the result of `compile` depends on, beside our source."""
    if not (folder := _folder()):
        return compile()
    path = folder / f"{sha256(_source_digest() + request().encode()).hexdigest()}.kernel"
    with suppress(OSError):
        if code := _read(path):
            return code
    code = compile()
    try:
        # Compiling may have imported a module.
        if source_files.are_as_imported():
            _write(path, code)
    except OSError as error:
        _warn_once(folder, error.strerror)
    return code


def _folder() -> Path | None:
    """None if nothing is to be kept, or if the digest may not be that of the running code."""
    name = os.environ.get(FOLDER_VARIABLE, _default_folder)
    if name and _source_digest() and source_files.are_as_imported():
        return Path(os.path.expanduser(name))
    return None


@cache
def _source_digest() -> bytes:
    """Empty if a file cannot be read."""
    try:
        return sha256(b"".join(sha256(each).digest() for each in source_files.contents())).digest()
    except OSError:
        return b""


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
