"""Borrowing PyTorch's OpenMP threads.

After a torch op its workers spin for a while, and threads of our own would fight them for cores.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from threading import get_ident, main_thread

from .compiler import function_address

_FORKED_WITHOUT_EXEC = 0x40
_MAIN_THREAD = main_thread().ident


def _started_by_fork() -> bool:
    """Whether this process was forked before spinkernels was imported. Only Linux can tell."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except (OSError, IndexError):
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


# GNU OpenMP hangs in a forked child.
_forked = _started_by_fork()


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _parallel_in(library: str) -> int:
    # The lookup covers the library's dependencies, so it finds torch's runtime and no other.
    try:
        return function_address(ctypes.CDLL(library).GOMP_parallel)
    except (OSError, AttributeError):
        return 0


def runner(threads: int) -> int:
    """The address of torch's GOMP_parallel, or 0 where it cannot serve."""
    extension = sys.modules.get("torch._C")
    # Another calling thread, or another team size, would make OpenMP start and stop threads.
    if (
        extension is None
        or _forked
        or get_ident() != _MAIN_THREAD
        or extension.get_num_threads() != threads
    ):
        return 0
    return _parallel_in(extension.__file__)
