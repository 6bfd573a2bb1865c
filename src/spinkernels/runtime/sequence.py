"""Many kernel calls as one, so that neither Python nor the waking of threads comes between them.

Every thread walks the whole list of groups. It waits until the work before a group is done, takes
pieces of its own share, and then of the others'. Nothing waits for a thread as such, so one that
starts late or never delays nobody.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..simd import memory
from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import BOOL, I32, I64, POINTER
from ..simd.kernel import Invocation
from ..simd.target import CACHE_LINE, PAGE_BYTES, Target
from ..simd.values import Index, Value, as_value, constant, maximum, minimum, where
from .compiler import function_address, load_kernel
from .native import Words, call
from .plan import Plan, Problem, Spec
from .pool import held_lock

_WORD = np.dtype(np.int64)
# The table holds a record for each group, then one for each task, then the lists that they point
# to by counting words from its start. "after" and "until" count the items that are done when it
# may begin, and when it ends.
_GROUP_FIELDS = ("first_preparation", "first_task", "stop_task", "after", "until", "streams")
# A thread takes at least "grain" items at a time. Its share lies between two of the "bounds".
# Where threads have operands of their own, their lists are "operands_pitch" apart.
_TASK_FIELDS = ("kernel", "operands", "operands_pitch", "arguments", "grain", "bounds")
# What a thread prefetches while it waits: "parts" runs of "bytes", which are "pitch" apart.
_STREAM_FIELDS = ("start", "parts", "pitch", "bytes")
# Each counter has two cache lines to itself, since x86 fetches them in pairs.
_COUNTER_WORDS = 2 * CACHE_LINE // 8
# Less work than this, counted as `Problem.cost` is, is not worth a piece of its own. A thread
# that takes one from another's share starts cold, and the two then exchange its cursor's line.
_GRAIN_COST = 64 * 1024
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


class Group(NamedTuple):
    """Tasks that do not depend on each other."""

    tasks: Sequence[Task]
    #: Steps too small to wait for. Each thread that takes part first runs them all, in order, on
    #: its own copies of their outputs. Only this group sees those. It must not write their inputs.
    preparations: Sequence[Task] = ()


class _Work(NamedTuple):
    items: int
    cost: int


#: For each task of a group, where each thread's share begins, and where the last one ends.
_Bounds: TypeAlias = Sequence[Sequence[int]]


class _Loaded(NamedTuple):
    kernel: int
    arguments: list[int]
    grain: int
    scratch_bytes: int
    work: _Work


def _load(problem: Problem, target: Target) -> _Loaded:
    kernel, scratch = load_kernel(problem.kernel, problem.signature, target)
    work = _Work(problem.items, problem.cost)
    grain = max(1, _GRAIN_COST * work.items // work.cost)
    return _Loaded(kernel, problem.argument_words(), grain, problem.scratch_bytes(scratch), work)


@lru_cache
def _bounds(works: tuple[_Work, ...], threads: int) -> _Bounds:
    """A group is shared out as a whole, since memory serves one long run faster than several."""
    total, before, bounds = sum(work.cost for work in works), 0, []
    for items, cost in works:
        costs = (total * thread // threads - before for thread in range(threads + 1))
        bounds.append([min(max(-(-each * items // cost), 0), items) for each in costs])
        before += cost
    return bounds


class NativeSequence:
    """Runs groups in order. It serves one caller at a time, and keeps every array alive."""

    def __init__(self, groups: Sequence[Group], threads: int, target: Target) -> None:
        self._tasks = tasks = [task for g in groups for task in (*g.preparations, *g.tasks)]
        self._threads, self._placed = threads, b""
        #: For the address and size of a preparation's output, a row for each thread.
        self._copies: dict[tuple[int, int], NDArray[np.uint8]] = {}
        #: For each array, where its address lies in the table.
        self._slots: dict[int, list[int]] = {}
        # A model's layers share their problems, so there are few to look at.
        problems = {id(task.problem): task.problem for task in tasks}
        loaded = {key: _load(problem, target) for key, problem in problems.items()}
        works = (tuple(loaded[id(task.problem)].work for task in group.tasks) for group in groups)
        bounds = [_bounds(each, threads) for each in works]
        self._table = np.array(self._words(groups, loaded, bounds), _WORD)
        self._counters = np.zeros((threads + 2) * _COUNTER_WORDS, _WORD)
        sleep, lock = _sleeping()
        arguments = {"groups": len(groups), "threads": threads, "sleep": sleep, "lock": lock}
        runner = Problem(
            _Walk(),
            threads,
            {"table": Spec(self._table.shape, _WORD)},
            {"counters": Spec(self._counters.shape, _WORD)},
            {**arguments, "spare_bytes": max(each.scratch_bytes for each in loaded.values())},
            arithmetic_cost=sum(loaded[id(task.problem)].work.cost for task in tasks),
        )
        self._plan = Plan(runner, target)

    def _words(
        self, groups: Sequence[Group], loaded: dict[int, _Loaded], bounds: Sequence[_Bounds]
    ) -> list[int]:
        group_words: list[int] = []
        task_words: list[int] = []
        lists: list[int] = []
        lists_start = len(groups) * len(_GROUP_FIELDS) + len(self._tasks) * len(_TASK_FIELDS)

        def listed(words: Sequence[int]) -> int:
            lists.extend(words)
            return lists_start + len(lists) - len(words)

        first = done = 0
        for (tasks, preparations), shares, streams in zip(
            groups, bounds, _coming_streams(groups, bounds), strict=True
        ):
            steps, own = [*preparations, *tasks], self._own_outputs(preparations)
            group_words += first, first + len(preparations), first + len(steps)
            until = done + sum(task.problem.items for task in tasks)
            group_words += done, until, listed(streams)
            first, done = first + len(steps), until
            wholes = [[task.problem.items] for task in preparations]
            for task, edges in zip(steps, [*wholes, *shares], strict=True):
                kernel, arguments, grain, *_ = loaded[id(task.problem)]
                pitch, threads = (len(task.operands), self._threads) if own else (0, 1)
                shared = self._addresses(task, lists_start + len(lists), threads)
                addresses = [own[x][t] if x in own else x for t in range(threads) for x in shared]
                task_words += kernel, listed(addresses), pitch, listed(arguments), grain
                task_words.append(listed(edges))
        return group_words + task_words + lists

    def _own_outputs(self, preparations: Sequence[Task]) -> dict[int, range]:
        """For the address of each output, that of each thread's copy."""
        outputs = (x for p, operands, *_ in preparations for x in operands[len(p.inputs) :])
        own = {}
        for address, size in {(x.ctypes.data, x.nbytes) for x in outputs if x is not None}:
            if (address, size) not in self._copies:
                # A page apart, for the reason that threads' scratch is.
                pitch = size + -size % CACHE_LINE + PAGE_BYTES
                self._copies[address, size] = np.empty((self._threads, pitch), np.uint8)
            copies = self._copies[address, size]
            start = copies.ctypes.data + -copies.ctypes.data % CACHE_LINE
            own[address] = range(start, start + copies.size, copies.shape[1])
        return own

    def _addresses(self, task: Task, first: int, lists: int) -> list[int]:
        """The table will have so many lists of them, from word `first` on."""
        problem, operands, *_ = task
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        stop = first + lists * len(specs)
        for slot, (array, spec) in enumerate(zip(operands, specs, strict=True), first):
            if array is not None and spec is not None and array.flags.c_contiguous:
                is_right = (array.size, array.dtype) == (spec.size, spec.dtype)
                self._slots.setdefault(id(array), []).extend(range(slot, stop, len(specs)))
            else:
                is_right = array is None and spec is None
            if not is_right:
                raise RuntimeError("an array does not fit its task; this is a bug in spinkernels")
        return [0 if array is None else array.ctypes.data for array in operands]

    def slots_of(self, arrays: Sequence[NDArray[Any]]) -> NDArray[np.intp]:
        """For `run`: a row for each of these operands, which are all used equally often."""
        return np.array([self._slots[id(array)] for array in arrays])

    def run(self, slots: NDArray[np.intp], addresses: NDArray[np.int64]) -> None:
        """The operands in each row of `slots`, the same every time, move to one of `addresses`."""
        if (placed := addresses.tobytes()) != self._placed:
            # Forgotten first, in case of an interrupt.
            self._placed = b""
            self._table[slots] = addresses[:, None]
            self._placed = placed
        self._counters.fill(0)
        if not self._plan.run(self._table, self._counters):
            raise RuntimeError("the sequence does not fit its plan; this is a bug in spinkernels")


def _coming_streams(groups: Sequence[Group], bounds: Sequence[_Bounds]) -> list[list[int]]:
    """For each group and thread, the `_STREAM_FIELDS` of its next share that has a stream."""
    coming, streams = [(0, 0, 0, 0)] * (len(bounds[0][0]) - 1), []
    for group, shares in zip(groups[::-1], bounds[::-1], strict=True):
        for (problem, _, stream, parts), edges in zip(group.tasks[::-1], shares[::-1], strict=True):
            for thread, (start, stop) in enumerate(pairwise(edges)):
                if stream is not None and start < stop:
                    stride = stream.strides[0]
                    address, size = stream.ctypes.data + start * stride, (stop - start) * stride
                    coming[thread] = address, parts, problem.items * stride, size
        streams.append([word for words in coming for word in words])
    return streams[::-1]


@cache
def _sleeping() -> tuple[int, int]:
    """Python's portable way to sleep without the GIL: a timed wait for a lock never freed."""
    return function_address(ctypes.pythonapi.PyThread_acquire_lock_timed), held_lock()


@dataclass(frozen=True)
class _Walk:
    """An item is one thread's walk through the groups."""

    def emit(self, call: Invocation) -> None:
        groups, table = call.integer("groups"), call.address("table")
        tasks = table.advance(groups * len(_GROUP_FIELDS), I64)
        for me in loop(call.begin, call.end):
            warming, warmed = Variable(as_value(0)), Variable(as_value(0))
            for number in loop(0, groups):
                group = _record(table, number, _GROUP_FIELDS)
                stream = _record(table.advance(group["streams"], I64), me, _STREAM_FIELDS)
                warmed.value = where(warming.value == stream["start"], warmed.value, 0)
                warming.value = stream["start"]
                _wait(call, group["after"], stream, warmed)
                _take_part(call, group, tasks, as_value(me))


def _take_part(invocation: Invocation, group: Words, tasks: Value, me: Value) -> None:
    """This thread's share, and then what is left of the others'."""
    threads = invocation.integer("threads")
    turn, is_prepared = Variable(me), Variable(constant(False, BOOL))
    with Repeat() as turns:
        owner = where(turn.value >= threads, turn.value - threads, turn.value)
        finished = Variable(as_value(0))
        for index in loop(group["first_task"], group["stop_task"]):
            task = _record(tasks, index, _TASK_FIELDS)
            for begin, end in _claims(invocation, task, index, owner):
                # Only now, with work in hand, are the inputs sure to stay as they are.
                with when(~is_prepared.value):
                    _prepare(invocation, group, tasks, me)
                    is_prepared.value = constant(True, BOOL)
                _run(invocation, task, me, begin, end)
                finished.value += end - begin
        with when(finished.value > 0):
            # The last to finish is the one that all wait for, so it looks at no other cursor.
            before = _counter(invocation, 0).atomic("add", "count", finished.value)
            turns.stop_if(before + finished.value == group["until"])
        turn.value += 1
        turns.stop_if(turn.value == me + threads)


def _record(first: Value, index: Index, fields: Sequence[str]) -> Words:
    return Words(first.advance(index * len(fields), I64), fields)


def _counter(invocation: Invocation, index: Index) -> Words:
    """The first counts the items that are done. Each share then has its cursor."""
    address = invocation.address("counters").advance((index + 1) * _COUNTER_WORDS, I64)
    return Words(address, ["count"])


def _wait(invocation: Invocation, after: Value, stream: Words, warmed: Variable) -> None:
    """`warmed` is how far into the stream this thread has prefetched."""
    spins = Variable(as_value(0))
    with Repeat() as waiting:
        waiting.stop_if(_counter(invocation, 0).atomic_load("count") >= after)
        is_warming = warmed.value < minimum(stream["bytes"], _WARMED_BYTES)
        with when(is_warming):
            for part in loop(0, stream["parts"]):
                line = stream["start"] + part * stream["pitch"] + warmed.value
                memory.prefetch(line.to(POINTER), cache_level=2)
            warmed.value += CACHE_LINE
        with when(~is_warming):
            memory.pause()
        spins.value += 1
        with when(spins.value > _SPINS):
            lock, uninterrupted = invocation.integer("lock"), constant(0, I32)
            call(invocation.integer("sleep"), I32, lock, _NAP_MICROSECONDS, uninterrupted)


def _prepare(invocation: Invocation, group: Words, tasks: Value, me: Index) -> None:
    """A preparation's one bound is its number of items."""
    for index in loop(group["first_preparation"], group["first_task"]):
        task = _record(tasks, index, _TASK_FIELDS)
        items = memory.load(invocation.address("table").advance(task["bounds"], I64), I64)
        _run(invocation, task, me, 0, items)


def _run(invocation: Invocation, task: Words, me: Index, begin: Index, end: Index) -> None:
    words = task["operands"] + me * task["operands_pitch"], task["arguments"]
    operands, arguments = (invocation.address("table").advance(word, I64) for word in words)
    call(task["kernel"], I32, operands, arguments, begin, end, invocation.spare)


def _claims(
    invocation: Invocation, task: Words, index: Index, owner: Value
) -> Iterator[tuple[Value, Value]]:
    """A cursor holds a task's index above the next item to take, so it is never reset."""
    cursor, table = _counter(invocation, owner + 1), invocation.address("table")
    start, stop = (memory.load(table.advance(task["bounds"] + owner + i, I64), I64) for i in (0, 1))
    base = as_value(index) << 32
    with when(start < stop), Repeat() as claims:
        seen = cursor.atomic_load("count")
        begin = maximum(seen - base, start)
        claims.stop_if(begin >= stop)
        # Large pieces first, and small ones last, so that the threads finish together.
        wanted = maximum((stop - begin) // 2, task["grain"])
        end = where(invocation.integer("threads") == 1, stop, minimum(begin + wanted, stop))
        with when(cursor.replace("count", seen, base + end)):
            yield begin, end
