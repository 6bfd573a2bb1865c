"""How many threads a job gets, and whose."""

import numbers
import operator
import struct
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

from . import openmp, pool
from .cpus import default_thread_count
from .payoff import Payoff, TimeAlone

#: The least work, in bytes read and written, that pays for one more thread.
BYTES_PER_THREAD = 256 * 1024
#: A job this large runs without the GIL.
LARGE_JOB_BYTES = 2 * BYTES_PER_THREAD
# More chunks than threads, so that a thread that is held up leaves its share to the others.
_CHUNKS_PER_THREAD = 8
# Waking a sleeping worker takes longer than a small job saves. In a burst of calls it stays awake.
_WORTH_WAKING_BYTES = 4 * 1024 * 1024
_BURST_SECONDS = 40e-6
# Choosing threads and judging them takes Python up to this long, which they must save as well.
_BOOKKEEPING_SECONDS = 1e-6
# Timing costs a twentieth of a small job, so one that rests is timed only this often.
_SECONDS_BETWEEN_TIMINGS = 100e-6

_last_finished, _payoff = 0.0, Payoff()
_threads = min(default_thread_count(), pool.MAX_THREADS)
_TEAM = struct.Struct("3q")
_pack_team = _TEAM.pack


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


class LargeJob:
    """One that is large enough to run without the GIL, and perhaps on several threads.

    The smallest take ten microseconds, so `run` works out nothing that it can remember.
    """

    __slots__ = ("_alone", "_block", "_items", "_launch", "_no_team", "_split", "_untimed_until",
                 "_work_bytes")  # fmt: skip

    def __init__(
        self, launch: Callable[..., bool], block: bytes, items: int, work_bytes: int
    ) -> None:
        self._launch, self._block, self._items, self._work_bytes = launch, block, items, work_bytes
        self._no_team, self._alone = _pack_team(0, 1, items), TimeAlone()
        # Many a job never runs, so this waits until it does.
        self._split = 0, 0, 0
        self._untimed_until = 0.0

    def _split_for(self, available: int) -> tuple[int, int, int]:
        """The threads available, those that the job can use, and the items in a chunk."""
        most_chunks = self._work_bytes // BYTES_PER_THREAD
        threads = max(min(available, self._items, most_chunks), 1)
        # A small job gets fewer chunks: a kernel overlaps each row with the next only within one.
        chunks = threads * min(max(most_chunks // threads, 1), _CHUNKS_PER_THREAD)
        return available, threads, -(-self._items // chunks)

    def run(self, *operands: object) -> bool:
        global _last_finished
        available, threads, chunk = self._split
        if available != _threads:
            available, threads, chunk = self._split = self._split_for(_threads)
        if threads == 1 or _last_finished < self._untimed_until:
            done = self._launch(self._block, self._no_team, *operands)
            _last_finished = perf_counter()
            return done
        team, began = None, perf_counter()
        if _payoff.should_run_alone(self._alone, began):
            if not self._alone.runs_wanted:
                self._untimed_until = began + _SECONDS_BETWEEN_TIMINGS
        elif runner := openmp.runner(available):
            team = _pack_team(runner, available, chunk)
        elif began - _last_finished < _BURST_SECONDS or self._work_bytes >= _WORTH_WAKING_BYTES:
            team = _pack_team(pool.runner(threads), threads, chunk)
            # Starting the pool is not the job's time.
            began = perf_counter()
        done = self._launch(self._block, team or self._no_team, *operands)
        now = _last_finished = perf_counter()
        if done and team:
            _payoff.record(self._alone, threads, now - began + _BOOKKEEPING_SECONDS, now)
        elif done:
            self._alone.measured(now - began)
        return done


def job_in_turns(
    launch: Callable[..., bool], turns: Sequence[tuple[bytes, int]], work_bytes: int
) -> LargeJob:
    """Of blocks with their items. After the first, each takes the output as its first input."""
    most_items = max(items for _, items in turns)

    def launch_each(_block: bytes, team: bytes, *operands: object) -> bool:
        runner, threads, chunk = _TEAM.unpack(team)
        calls = []
        for block, items in turns:
            share = _pack_team(runner, threads, -(-chunk * items // most_items))
            calls.append(partial(launch, block, share, *operands))
            operands = operands[-1], *operands[1:]
        # With no Python between the turns, Ctrl-C cannot leave an array half done in place.
        return all(map(operator.call, calls))

    return LargeJob(launch_each, b"", most_items, work_bytes)
