"""The kernel that runs a sequence's table.

Every thread walks the whole list of groups. It waits until the work before a group is done, takes
pieces of its own share, and then of the others'. Nothing waits for a thread as such, so one that
starts late or never delays nobody. One that loses its core in the middle of a piece delays all, so
threads take breaks between pieces. A break lasts only if the thread's time slice is over.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from ..simd import memory
from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import BOOL, I32, I64, POINTER
from ..simd.kernel import Invocation
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, constant, maximum, minimum, where
from . import scheduler
from .compiler import function_address
from .native import Words, call
from .pool import held_lock

# The table holds a record for each group, then one for each task, then the lists that they point
# to by counting words from its start. "after" and "until" count the items that are done when it
# may begin, and when it ends.
GROUP_FIELDS = ("first_preparation", "first_task", "stop_task", "after", "until", "streams")
# Where threads share, they ask for "most" items at a time, or fewer, but never below "fewest". Each
# counts "item_cost" towards the next break. A thread's share lies between two of the "bounds".
# Where threads have operands of their own, their lists are "operands_pitch" apart.
TASK_FIELDS = ("kernel", "operands", "operands_pitch", "arguments", "fewest", "most", "item_cost",
               "bounds")  # fmt: skip
# What a thread prefetches while it waits: "parts" runs of "bytes", which are "pitch" apart.
STREAM_FIELDS = ("start", "parts", "pitch", "bytes")
# Each counter has two cache lines to itself, since x86 fetches them in pairs.
COUNTER_WORDS = 2 * CACHE_LINE // 8
_WARMED_BYTES = 64 * 1024
# A wait longer than some tens of microseconds means that a thread has lost its core, perhaps to
# this one. If giving way does not end it, a nap frees this core for that thread to move to.
_SPINS, _SPINS_GIVING_WAY, _NAP_MICROSECONDS = 3000, 200, 50


@cache
def system_addresses() -> dict[str, int]:
    """They differ from process to process, so they are arguments, and the code can be kept."""
    return {
        **{name: scheduler.in_libc(name) for name in ("sched_yield", "clock_gettime")},
        "timed_wait": function_address(ctypes.pythonapi.PyThread_acquire_lock_timed),
        "held_lock": held_lock(),
    }


@dataclass(frozen=True)
class Walk:
    """An item is one thread's walk through the groups."""

    def emit(self, call: Invocation) -> None:
        groups, table = call.integer("groups"), call.address("table")
        tasks = table.advance(groups * len(GROUP_FIELDS), I64)
        for me in loop(call.begin, call.end):
            warming, warmed, since_break = (Variable(as_value(0)) for _ in range(3))
            for number in loop(0, groups):
                group = _record(table, number, GROUP_FIELDS)
                stream = _record(table.advance(group["streams"], I64), me, STREAM_FIELDS)
                warmed.value = where(warming.value == stream["start"], warmed.value, 0)
                warming.value = stream["start"]
                _wait(call, group["after"], stream, warmed)
                _take_part(call, group, tasks, as_value(me), since_break)


def _take_part(
    invocation: Invocation, group: Words, tasks: Value, me: Value, since_break: Variable
) -> None:
    """This thread's share, and then what is left of the others'."""
    threads = invocation.integer("threads")
    turn, is_prepared = Variable(me), Variable(constant(False, BOOL))
    with Repeat() as turns:
        owner = where(turn.value >= threads, turn.value - threads, turn.value)
        finished = Variable(as_value(0))
        for index in loop(group["first_task"], group["stop_task"]):
            task = _record(tasks, index, TASK_FIELDS)
            for begin, end in _claims(invocation, task, index, owner):
                # Only now, with work in hand, are the inputs sure to stay as they are.
                with when(~is_prepared.value):
                    _prepare(invocation, group, tasks, me)
                    is_prepared.value = constant(True, BOOL)
                _run(invocation, task, me, begin, end)
                finished.value += end - begin
                since_break.value += (end - begin) * task["item_cost"]
                is_due = since_break.value >= invocation.integer("cost_between_breaks")
                with when(is_due & (threads > 1)):
                    # Counted first, so that the others can go on without this thread.
                    _counter(invocation, 0).atomic("add", "count", finished.value)
                    finished.value = since_break.value = as_value(0)
                    scheduler.end_time_slice_if_due(invocation.integer("clock_gettime"))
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
    address = invocation.address("counters").advance((index + 1) * COUNTER_WORDS, I64)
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
            scheduler.give_way(invocation.integer("sched_yield"))
        with when(spins.value > _SPINS + _SPINS_GIVING_WAY):
            _nap(invocation)


def _nap(invocation: Invocation) -> None:
    """Python's portable way to sleep without the GIL: a timed wait for a lock never freed."""
    lock, uninterrupted = invocation.integer("held_lock"), constant(0, I32)
    call(invocation.integer("timed_wait"), I32, lock, _NAP_MICROSECONDS, uninterrupted)


def _prepare(invocation: Invocation, group: Words, tasks: Value, me: Index) -> None:
    """A preparation's one bound is its number of items."""
    for index in loop(group["first_preparation"], group["first_task"]):
        task = _record(tasks, index, TASK_FIELDS)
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
        wanted = maximum(minimum((stop - begin) // 2, task["most"]), task["fewest"])
        end = where(invocation.integer("threads") == 1, stop, minimum(begin + wanted, stop))
        with when(cursor.replace("count", seen, base + end)):
            yield begin, end
