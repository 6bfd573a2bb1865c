"""Many kernel calls as one, so that neither Python nor the waking of threads comes between them.

A sequence adds the problems for one size to a `Wiring`, which completes the table that `Walk` runs.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..simd.target import Target
from .compiler import load_kernel
from .plan import Plan, Problem, Spec
from .walk import COUNTER_WORDS, STREAM_FIELDS, Walk, system_addresses
from .wiring import Task, Wiring

_Array: TypeAlias = NDArray[Any]
_WORD = np.dtype(np.int64)
# Less work than this, counted as `Problem.cost` is, is not worth a piece of its own. A thread
# that takes one from another's share starts cold, and the two then exchange its cursor's line.
_GRAIN_COST = 64 * 1024
# The work between a thread's breaks, and the most in one piece. It takes about a tenth of a
# millisecond, and the scheduler's ticks are one to ten milliseconds apart.
_COST_BETWEEN_BREAKS = 4 * 1024 * 1024


class SizedStep(NamedTuple):
    problem: Problem
    #: The parts of the stream of each of its tasks. With none, nothing is prefetched.
    parts: int = 0


class _Work(NamedTuple):
    items: int
    cost: int


class _Loaded(NamedTuple):
    kernel: int
    arguments: list[int]
    scratch_bytes: int
    work: _Work
    parts: int


def _load(step: SizedStep, target: Target) -> _Loaded:
    problem = step.problem
    kernel, scratch = load_kernel(problem.kernel, problem.signature, target)
    work, scratch_bytes = _Work(problem.items, problem.cost), problem.scratch_bytes(scratch)
    return _Loaded(kernel, problem.argument_words(), scratch_bytes, work, step.parts)


@lru_cache
def _bounds(works: tuple[_Work, ...], threads: int) -> Sequence[Sequence[int]]:
    """For each, where each thread's share begins, and where the last one ends.

    They are shared out as a whole, since memory serves one long run faster than several.
    """
    total, before, bounds = sum(work.cost for work in works), 0, []
    for items, cost in works:
        costs = (total * thread // threads - before for thread in range(threads + 1))
        bounds.append([min(max(-(-each * items // cost), 0), items) for each in costs])
        before += cost
    return bounds


class NativeSequence:
    """Runs a wiring's groups in order.

    Each array in `shifts` is used from so many bytes on. With `splits_each_task`, a thread's share
    is the same part of every task, and not one part of the whole group.
    """

    def __init__(
        self,
        wiring: Wiring,
        steps: Sequence[SizedStep],
        target: Target,
        shifts: Sequence[tuple[_Array, int]] = (),
        *,
        splits_each_task: bool = False,
    ) -> None:
        # The table has only addresses, and the wiring keeps their arrays alive.
        self._wiring, self.steps, self._placed = wiring, steps, b""
        for task in wiring.examples:
            _check_room(task, steps[task.step].problem, shifts)
        loaded = [_load(step, target) for step in steps]
        self._table = _filled_table(wiring, loaded, splits_each_task)
        for array, distance in shifts:
            self._table[wiring.slots_of(array)] += distance
        self._counters = np.zeros((wiring.threads + 2) * COUNTER_WORDS, _WORD)
        arguments = {
            "groups": len(wiring.kind_of_group),
            "threads": wiring.threads,
            "cost_between_breaks": _COST_BETWEEN_BREAKS,
            "spare_bytes": max(each.scratch_bytes for each in loaded),
            **system_addresses(),
        }
        runner = Problem(
            Walk(),
            wiring.threads,
            {"table": Spec(self._table.shape, _WORD)},
            {"counters": Spec(self._counters.shape, _WORD)},
            arguments,
            arithmetic_cost=sum(loaded[task.step].work.cost for task in wiring.tasks),
        )
        self._plan = Plan(runner, target)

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


def _check_room(task: Task, problem: Problem, shifts: Sequence[tuple[_Array, int]]) -> None:
    specs = [*problem.inputs.values(), *problem.outputs.values()]
    for array, spec in zip(task.operands, specs, strict=True):
        if array is None or spec is None:
            fits = array is None and spec is None
        else:
            room = array.nbytes - sum(distance for each, distance in shifts if each is array)
            fits = array.flags.c_contiguous and array.dtype == spec.dtype and room >= spec.nbytes
        if not fits:
            raise RuntimeError("an array does not fit its task; this is a bug in spinkernels")


def _filled_table(
    wiring: Wiring, loaded: Sequence[_Loaded], splits_each_task: bool
) -> NDArray[np.int64]:
    """Each kind of group is worked out once, and NumPy repeats it."""
    threads, roles = wiring.threads, wiring.roles
    steps: list[_Loaded] = []
    bounds: list[Sequence[int]] = []
    for preparations, tasks in wiring.kinds:
        steps += [loaded[step] for step in (*preparations, *tasks)]
        # Every thread does the whole of a preparation.
        bounds += [[loaded[step].work.items] * (threads + 1) for step in preparations]
        works = tuple(loaded[step].work for step in tasks)
        for together in zip(works) if splits_each_task else [works]:
            bounds += _bounds(together, threads)

    first_tasks = wiring.fields(wiring.table)[0]["first_task"]
    streams = _coming_streams(wiring, steps, np.array(bounds))[first_tasks]
    lists: list[ArrayLike] = [*(step.arguments for step in steps), *bounds, streams.reshape(-1)]
    table = np.concatenate([wiring.table, *(np.array(words, _WORD) for words in lists)])
    starts = np.cumsum([len(wiring.table), *map(np.size, lists[:-1])])

    of_groups, of_tasks = wiring.fields(table)
    of_tasks["kernel"][:] = np.take([step.kernel for step in steps], roles)
    item_cost = np.take([-(-step.work.cost // step.work.items) for step in steps], roles)
    of_tasks["item_cost"][:], of_tasks["most"][:] = item_cost, _COST_BETWEEN_BREAKS // item_cost
    of_tasks["fewest"][:] = np.maximum(_GRAIN_COST // item_cost, 1)
    of_tasks["arguments"][:], of_tasks["bounds"][:] = starts[:-1].reshape(2, -1)[:, roles]
    each_kind = [sum(loaded[step].work.items for step in kind.tasks) for kind in wiring.kinds]
    items = np.take(each_kind, wiring.kind_of_group)
    of_groups["until"][:] = np.cumsum(items)
    of_groups["after"][:] = of_groups["until"] - items
    of_groups["streams"][:] = starts[-1] + np.arange(len(items)) * threads * len(STREAM_FIELDS)
    return table


def _coming_streams(wiring: Wiring, steps: Sequence[_Loaded], bounds: _Array) -> _Array:
    """For each task and thread, the `STREAM_FIELDS` of its next share that has a stream."""
    address, stride = wiring.streams[..., None]
    parts, items = np.array([(s.parts, s.work.items) for s in steps])[wiring.roles].T[..., None]
    start, stop = bounds[wiring.roles, :-1], bounds[wiring.roles, 1:]
    fields = address + start * stride, parts, items * stride, (stop - start) * stride
    own = np.stack(np.broadcast_arrays(*fields), axis=-1)
    # A row of zeros stands for none.
    own = np.concatenate([own, np.zeros_like(own[:1])])
    has_one = (address != 0) & (parts > 0) & (start < stop)
    tasks = np.where(has_one, np.arange(len(start))[:, None], len(start))
    coming = np.minimum.accumulate(tasks[::-1])[::-1]
    return np.take_along_axis(own, coming[..., None], axis=0)
