"""Many kernel calls as one, so that neither Python nor the waking of threads comes between them.

Every thread walks the whole list of steps. It waits until the work before a step is done, takes
pieces of its own share, and then of the others'. Nothing waits for a thread as such, so one that
starts late or never delays nobody.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..simd import memory
from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import I32, I64, POINTER
from ..simd.kernel import Invocation
from ..simd.target import CACHE_LINE, Target
from ..simd.values import Index, Value, as_value, constant, maximum, minimum, where
from .compiler import function_address, load_kernel
from .native import Words, call
from .plan import Plan, Problem, Spec
from .pool import held_lock

_WORD = np.dtype(np.int64)
# "operands" and "arguments" count words from the table's start. "after" is the number of items, in
# all steps, that must be done first. A thread takes at least "grain" items at a time.
_TASK_FIELDS = ("kernel", "operands", "arguments", "items", "grain", "after")
# What to prefetch while waiting: "parts" runs, "pitch" apart, with "share" bytes for a thread.
_STREAM_FIELDS = ("stream", "parts", "pitch", "share")
_STEP_FIELDS = _TASK_FIELDS + _STREAM_FIELDS
# Each counter has two cache lines to itself, since x86 fetches them in pairs.
_COUNTER_WORDS = 2 * CACHE_LINE // 8
# Less work than this, counted as `Problem.cost` is, is not worth a piece of its own.
_GRAIN_COST = 8 * 1024
_WARMED_BYTES = 64 * 1024
# A wait longer than some tens of microseconds means that a thread has lost its core.
_SPINS, _NAP_MICROSECONDS = 3000, 50


class Task(NamedTuple):
    """One kernel call. Its arrays are as the problem says, and None where that expects none."""

    problem: Problem
    operands: Sequence[NDArray[Any] | None]
    #: An array whose first axis is `parts` runs, with an entry for each item in every run. A
    #: waiting thread prefetches the start of its share.
    stream: NDArray[Any] | None = None
    parts: int = 1


class _Loaded(NamedTuple):
    kernel: int
    arguments: list[int]
    grain: int
    scratch_bytes: int
    cost: int


def _load(problem: Problem, target: Target) -> _Loaded:
    kernel, scratch = load_kernel(problem.kernel, problem.signature, target)
    grain = max(1, _GRAIN_COST * problem.items // (cost := problem.cost))
    return _Loaded(kernel, problem.argument_words(), grain, problem.scratch_bytes(scratch), cost)


class NativeSequence:
    """Runs groups of tasks in order. The tasks in a group do not depend on each other.

    It serves one caller at a time, and keeps every array alive.
    """

    def __init__(self, groups: Sequence[Sequence[Task]], threads: int, target: Target) -> None:
        self._tasks = tasks = [task for group in groups for task in group]
        #: For each array, where its address lies in the table.
        self._slots: dict[int, list[int]] = {}
        steps: list[int] = []
        tail: list[int] = []
        streams = iter(_coming_streams(tasks, threads))
        # A model's layers share their problems, so there are few to look at.
        problems = {id(task.problem): task.problem for task in tasks}
        loaded, done = {key: _load(problem, target) for key, problem in problems.items()}, 0
        for group in groups:
            after = done
            for problem, operands, *_ in group:
                kernel, words, grain, _, _ = loaded[id(problem)]
                done += problem.items
                first = len(tasks) * len(_STEP_FIELDS) + len(tail)
                tail += self._addresses(problem, operands, first) + words
                steps += kernel, first, first + len(operands), problem.items, grain, after
                steps += next(streams)
        self._table = np.array(steps + tail, _WORD)
        self._counters = np.zeros((threads + 2) * _COUNTER_WORDS, _WORD)
        sleep, lock = _sleeping()
        arguments = {"steps": len(tasks), "threads": threads, "sleep": sleep, "lock": lock}
        runner = Problem(
            _Walk(),
            threads,
            {"table": Spec(self._table.shape, _WORD)},
            {"counters": Spec(self._counters.shape, _WORD)},
            {**arguments, "spare_bytes": max(each.scratch_bytes for each in loaded.values())},
            arithmetic_cost=sum(loaded[id(task.problem)].cost for task in tasks),
        )
        self._plan = Plan(runner, target)

    def _addresses(
        self, problem: Problem, operands: Sequence[NDArray[Any] | None], first: int
    ) -> list[int]:
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        for slot, (array, spec) in enumerate(zip(operands, specs, strict=True), first):
            if array is not None and spec is not None and array.flags.c_contiguous:
                is_right = (array.size, array.dtype) == (spec.size, spec.dtype)
                self._slots.setdefault(id(array), []).append(slot)
            else:
                is_right = array is None and spec is None
            if not is_right:
                raise RuntimeError("an array does not fit its task; this is a bug in spinkernels")
        return [0 if array is None else array.ctypes.data for array in operands]

    def slots_of(self, arrays: Sequence[NDArray[Any]]) -> NDArray[np.intp]:
        """For `run`: a row for each of these operands, which are all used equally often."""
        return np.array([self._slots[id(array)] for array in arrays])

    def run(self, slots: NDArray[np.intp], addresses: NDArray[np.int64]) -> None:
        """The operands in each row of `slots` are replaced by the memory at one of `addresses`."""
        self._table[slots] = addresses[:, None]
        self._counters.fill(0)
        if not self._plan.run(self._table, self._counters):
            raise RuntimeError("the sequence does not fit its plan; this is a bug in spinkernels")


def _coming_streams(tasks: Sequence[Task], threads: int) -> list[tuple[int, int, int, int]]:
    """For each task, the `_STREAM_FIELDS` of the first from there on that has a stream."""
    words, streams = (0, 0, 0, 0), []
    for problem, _, stream, parts in reversed(tasks):
        if stream is not None:
            share, stride = -(-problem.items // threads), stream.strides[0]
            words = stream.ctypes.data, parts, problem.items * stride, share * stride
        streams.append(words)
    return streams[::-1]


@cache
def _sleeping() -> tuple[int, int]:
    """Python's portable way to sleep without the GIL: a timed wait for a lock never freed."""
    return function_address(ctypes.pythonapi.PyThread_acquire_lock_timed), held_lock()


@dataclass(frozen=True)
class _Walk:
    """An item is one thread's walk through the steps."""

    def emit(self, call: Invocation) -> None:
        threads = call.integer("threads")
        for me in loop(call.begin, call.end):
            stream, warmed = Variable(as_value(0)), Variable(as_value(0))
            for index in loop(0, call.integer("steps")):
                address = call.address("table").advance(index * len(_STEP_FIELDS), I64)
                step = Words(address, _STEP_FIELDS)
                size = (step["items"] + threads - 1) // threads
                warmed.value = where(stream.value == step["stream"], warmed.value, 0)
                stream.value = step["stream"]
                _wait(call, step, me, warmed)
                finished = Variable(as_value(0))
                for turn in loop(me, me + threads):
                    owner = where(turn >= threads, turn - threads, turn)
                    stop = minimum((owner + 1) * size, step["items"])
                    _work_on_share(call, step, index, owner, owner * size, stop, finished)
                with when(finished.value > 0):
                    _counter(call, 0).atomic("add", "count", finished.value)


def _counter(invocation: Invocation, index: Index) -> Words:
    """The first counts the items that are done. Each share then has its cursor."""
    address = invocation.address("counters").advance((index + 1) * _COUNTER_WORDS, I64)
    return Words(address, ["count"])


def _wait(invocation: Invocation, step: Words, me: Index, warmed: Variable) -> None:
    """`warmed` is how far into its share of the coming stream this thread has prefetched."""
    share, spins = step["stream"] + me * step["share"], Variable(as_value(0))
    with Repeat() as waiting:
        waiting.stop_if(_counter(invocation, 0).atomic_load("count") >= step["after"])
        is_warming = warmed.value < minimum(step["share"], _WARMED_BYTES)
        with when(is_warming):
            for part in loop(0, step["parts"]):
                line = share + part * step["pitch"] + warmed.value
                memory.prefetch(line.to(POINTER), cache_level=2)
            warmed.value += CACHE_LINE
        with when(~is_warming):
            memory.pause()
        spins.value += 1
        with when(spins.value > _SPINS):
            lock, uninterrupted = invocation.integer("lock"), constant(0, I32)
            call(invocation.integer("sleep"), I32, lock, _NAP_MICROSECONDS, uninterrupted)


def _work_on_share(
    invocation: Invocation,
    step: Words,
    index: Index,
    owner: Value,
    start: Value,
    stop: Value,
    finished: Variable,
) -> None:
    """A cursor holds a step's index above the next item to take, so it is never reset."""
    cursor, table = _counter(invocation, owner + 1), invocation.address("table")
    base = as_value(index) << 32
    with when(start < stop), Repeat() as claims:
        seen = cursor.atomic_load("count")
        begin = maximum(seen - base, start)
        claims.stop_if(begin >= stop)
        # Large pieces first, and small ones last, so that the threads finish together.
        wanted = maximum((stop - begin) // 2, step["grain"])
        end = where(invocation.integer("threads") == 1, stop, minimum(begin + wanted, stop))
        with when(cursor.replace("count", seen, base + end)):
            operands, arguments = (table.advance(step[at], I64) for at in ("operands", "arguments"))
            call(step["kernel"], I32, operands, arguments, begin, end, invocation.spare)
            finished.value += end - begin
