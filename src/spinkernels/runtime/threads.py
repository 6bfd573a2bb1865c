"""How many threads a job gets, and whose."""

import numbers
import struct
from collections.abc import Callable
from time import perf_counter

from . import openmp, pool
from .cpus import default_thread_count

#: The least work, in bytes read and written, that pays for one more thread.
BYTES_PER_THREAD = 256 * 1024
#: A job this large runs without the GIL.
LARGE_JOB_BYTES = 2 * BYTES_PER_THREAD
# More chunks than threads, so that a thread that is held up leaves its share to the others.
_CHUNKS_PER_THREAD = 8
# Waking a sleeping worker takes longer than a small job saves. In a burst of calls it stays awake.
_WORTH_WAKING_BYTES = 4 * 1024 * 1024
_BURST_SECONDS = 40e-6

_last_finished = 0.0
_threads = min(default_thread_count(), pool.MAX_THREADS)
_pack_team = struct.Struct("3q").pack


def get_num_threads() -> int:
    """The most threads that one call uses."""
    return _threads


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses. Results do not depend on it."""
    global _threads
    if isinstance(n, bool) or not isinstance(n, numbers.Integral):
        raise TypeError(f"n must be an integer, not {n!r}")
    if not 1 <= n <= pool.MAX_THREADS:
        raise ValueError(f"n must be from 1 to {pool.MAX_THREADS} threads, not {n}")
    _threads = int(n)


def run_large(
    launch: Callable[..., bool], block: bytes, items: int, work_bytes: int, *operands: object
) -> bool:
    """Launch a job that is large enough to run without the GIL, and perhaps on several threads."""
    global _last_finished
    done = launch(block, _team(items, work_bytes), *operands)
    _last_finished = perf_counter()
    return done


def _team(items: int, work_bytes: int) -> bytes:
    available = _threads
    threads = min(available, items, work_bytes // BYTES_PER_THREAD)
    if threads > 1:
        # A small job gets fewer: a kernel overlaps each row with the next only within a chunk.
        chunks = threads * min(work_bytes // (threads * BYTES_PER_THREAD), _CHUNKS_PER_THREAD)
        chunk = -(-items // chunks)
        if run := openmp.runner(available):
            return _pack_team(run, available, chunk)
        if work_bytes >= _WORTH_WAKING_BYTES or perf_counter() - _last_finished < _BURST_SECONDS:
            return _pack_team(pool.runner(threads), threads, chunk)
    return _pack_team(0, 1, items)
