"""How many threads a job gets, and whose."""

import operator
import struct

from . import openmp, pool
from .cpus import default_thread_count

#: The least work, in bytes read and written, that pays for one more thread.
BYTES_PER_THREAD = 256 * 1024
#: A job this large runs without the GIL.
LARGE_JOB_BYTES = 2 * BYTES_PER_THREAD
# More chunks than threads, so that a thread that is held up leaves its share to the others.
_CHUNKS_PER_THREAD = 8

_threads = min(default_thread_count(), pool.MAX_THREADS)
_pack_team = struct.Struct("3q").pack


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return _threads


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses. Results do not depend on it."""
    global _threads
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"n must be an integer, not {type(n).__name__}") from None
    if not 1 <= n <= pool.MAX_THREADS:
        raise ValueError(f"n must be from 1 to {pool.MAX_THREADS} threads, not {n}")
    _threads = n


def team(items: int, work_bytes: int) -> bytes:
    """The launcher's `team` for a large job."""
    available = _threads
    threads = min(available, items, work_bytes // BYTES_PER_THREAD)
    if threads <= 1:
        return _pack_team(0, 1, items)
    chunk = -(-items // (threads * _CHUNKS_PER_THREAD))
    if run := openmp.runner(available):
        return _pack_team(run, available, chunk)
    return _pack_team(pool.runner(threads), threads, chunk)
