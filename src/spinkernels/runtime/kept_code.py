"""Object code on disk, so that a later process need not compile the same kernel again.

A file is named by a digest of what was asked for and of this package's whole source, so none can be
out of date. It will be run, so one that is damaged, or that another user could have written, counts
as missing.
"""

import os
import stat
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from ..atomic import temporary_name

FOLDER_VARIABLE = "SPINKERNELS_CACHE"

_PACKAGE = Path(__file__).parents[1]
# Some modules were read before this one, and some file systems round their times to two seconds.
_BEFORE_IMPORT = time.time() - 3
_CHECKSUM_BYTES = sha256().digest_size
_default_folder = ""
_unwritable: set[Path] = set()


def keep_by_default_in(folder: str) -> None:
    """Until this is called, nothing is written unless the environment asks for it."""
    global _default_folder
    _default_folder = folder


def kept_or_compiled(request: Callable[[], str], compile: Callable[[], bytes]) -> bytes:
    """`request` spells out all that the result of `compile` depends on, beside our source."""
    folder = os.environ.get(FOLDER_VARIABLE, _default_folder)
    if not (folder and (source := _source_digest())):
        return compile()
    digest = sha256(source + request().encode()).hexdigest()
    path = Path(os.path.expanduser(folder), f"{digest}.kernel")
    with suppress(OSError):
        if code := _read(path):
            return code
    code = compile()
    try:
        # A module that was imported late could be newer than the digest.
        if _source_is_as_imported():
            _write(path, code)
    except OSError as error:
        _warn_once(path.parent, error.strerror)
    return code


@cache
def _source_digest() -> bytes | None:
    """None if the files may not hold the code that is running, as after an upgrade or an edit."""
    digest = sha256()
    try:
        for path in _source_files():
            digest.update(sha256(path.read_bytes()).digest())
    except OSError:
        return None
    return digest.digest() if _source_is_as_imported() else None


def _source_files() -> list[Path]:
    # An editor's lock file, such as .#rows.py, is no module.
    return sorted(_PACKAGE.rglob("[!.]*.py"))


def _source_is_as_imported() -> bool:
    """A frozen or zipped program has no source files, and so keeps nothing."""
    try:
        statuses = [path.stat() for path in _source_files()]
    except OSError:
        return False
    # Installers can set the first of these times back, but not the second.
    return bool(statuses) and all(max(s.st_mtime, s.st_ctime) < _BEFORE_IMPORT for s in statuses)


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
