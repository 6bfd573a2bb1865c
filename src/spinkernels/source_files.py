"""Which bytes the running code came from, so that kept kernels can be named by them.

The files can be upgraded, edited or swapped under a running process. So the package imports this
before any kernel, and notes how they were.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import all_suffixes
from importlib.util import cache_from_source
from pathlib import Path
from typing import NamedTuple

_MODULE_SUFFIXES = tuple(all_suffixes())


def _modules(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        # An editor's lock file, such as .#rows.py, is no module.
        if name.endswith(_MODULE_SUFFIXES) and not name.startswith("."):
            yield path
        elif name.isidentifier() and name != "__pycache__" and os.path.isdir(path):
            yield from _modules(path)


class _Stamp(NamedTuple):
    inode: int
    size: int
    #: An installer can set this time back, but not the next.
    modified_ns: int
    changed_ns: int


def _stamp(path: str) -> _Stamp:
    status = os.stat(path)
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _survey() -> tuple[dict[str, _Stamp], list[int]]:
    """The files that Python may run, and the times of the sources whose bytecode is among them."""
    stamps, times = {}, []
    for path in _modules(os.path.dirname(__file__)):
        source = stamps[path] = _stamp(path)
        # Python runs old bytecode after a change, for as long as the source's size and time match.
        with suppress(FileNotFoundError):
            bytecode = _stamp(cached := cache_from_source(path))
            if bytecode.modified_ns <= source.changed_ns:
                stamps[cached] = bytecode
                times.append(source.modified_ns)
    return stamps, times


try:
    _AT_IMPORT, _DECIDING_TIMES = _survey()
except OSError:
    _AT_IMPORT, _DECIDING_TIMES = {}, []


def are_as_imported() -> bool:
    """Never so in a frozen or zipped program, which has no such files."""
    try:
        return __file__ in _AT_IMPORT and all(_stamp(p) == was for p, was in _AT_IMPORT.items())
    except OSError:
        return False


def contents() -> Iterator[bytes]:
    yield from (Path(path).read_bytes() for path in _AT_IMPORT)
    yield repr(_DECIDING_TIMES).encode()
