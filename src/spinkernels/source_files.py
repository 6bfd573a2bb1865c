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

_MODULE_SUFFIXES = tuple(all_suffixes())


def _modules(folder: str) -> Iterator[str]:
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        # An editor's lock file, such as .#rows.py, is no module.
        if name.endswith(_MODULE_SUFFIXES) and not name.startswith("."):
            yield path
        elif name.isidentifier() and name != "__pycache__" and os.path.isdir(path):
            yield from _modules(path)


def _stamp(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    # An installer can set the first of these times back, but not the second.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_AT_IMPORT: dict[str, tuple[int, ...]] = {}
with suppress(OSError):
    _AT_IMPORT = {path: _stamp(path) for path in _modules(os.path.dirname(__file__))}


def are_as_imported() -> bool:
    """Never so in a frozen or zipped program, which has no such files."""
    try:
        return __file__ in _AT_IMPORT and all(_stamp(p) == was for p, was in _AT_IMPORT.items())
    except OSError:
        return False


def contents() -> Iterator[bytes]:
    for path, (*_, changed_ns) in _AT_IMPORT.items():
        yield Path(path).read_bytes()
        # Python runs old bytecode after a change that keeps the source's size and its time.
        bytecode = Path(cache_from_source(path))
        with suppress(FileNotFoundError):
            if bytecode.stat().st_mtime_ns <= changed_ns:
                yield bytecode.read_bytes()
