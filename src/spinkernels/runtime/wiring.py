"""Which arrays each call of a sequence gets, whatever the sizes of its problems.

Listing a model's calls takes Python as long as a short prompt takes to run, so it is done once.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..simd.target import CACHE_LINE, PAGE_BYTES
from .walk import GROUP_FIELDS, TASK_FIELDS

_Array: TypeAlias = NDArray[Any]


class Task(NamedTuple):
    """One kernel call. Each array is at least as large as the problem says, or None if that is."""

    #: Its place among the steps that a `NativeSequence` is given.
    step: int
    inputs: Sequence[_Array | None]
    outputs: Sequence[_Array]
    #: An array whose first axis is some parts, with an entry for each item in every part. A
    #: waiting thread prefetches the start of its share.
    stream: _Array | None = None

    @property
    def operands(self) -> list[_Array | None]:
        return [*self.inputs, *self.outputs]


class Group(NamedTuple):
    """Tasks that do not depend on each other."""

    tasks: Sequence[Task]
    #: Steps too small to wait for. Each thread that takes part first runs them all, in order, on
    #: its own copies of their outputs. Only this group sees those. It must not write their inputs.
    preparations: Sequence[Task] = ()


class _Kind(NamedTuple):
    """The steps of a group. A model's layers are alike, so they have few kinds between them."""

    preparations: tuple[int, ...]
    tasks: tuple[int, ...]


class Wiring:
    """It keeps every array alive. Its sequences share those, so they serve one caller at a time."""

    def __init__(self, groups: Sequence[Group], threads: int) -> None:
        self.threads = threads
        self.tasks = [task for g in groups for task in (*g.preparations, *g.tasks)]
        #: For the address and size of a preparation's output, a row for each thread.
        self._copies: dict[tuple[int, int], NDArray[np.uint8]] = {}
        #: For each array, where its address lies in the table.
        self._slots: dict[int, list[int]] = {}
        kinds = [_Kind(_steps(group.preparations), _steps(group.tasks)) for group in groups]
        self.kinds = list(dict.fromkeys(kinds))
        numbers = {kind: number for number, kind in enumerate(self.kinds)}
        self.kind_of_group = np.array([numbers[kind] for kind in kinds])
        sizes = (len(kind.preparations) + len(kind.tasks) for kind in self.kinds)
        starts = list(accumulate(sizes, initial=0))
        #: Each task's place among the steps of all `kinds`.
        self.roles = np.array([n for k in self.kind_of_group for n in range(*starts[k : k + 2])])
        #: For each task, its stream's address and stride, or zeros.
        self.streams = np.array([_address_and_stride(task.stream) for task in self.tasks]).T
        #: One task for each way in which a step is given arrays.
        self.examples = list({(t.step, *map(_room, t.operands)): t for t in self.tasks}.values())
        self.table = self._table(groups)

    def _table(self, groups: Sequence[Group]) -> NDArray[np.int64]:
        """With the fields that no problem changes."""
        words = [0] * (len(groups) * len(GROUP_FIELDS) + len(self.tasks) * len(TASK_FIELDS))
        edges, operands, stop = [], [], 0
        for tasks, preparations in groups:
            first_task = stop + len(preparations)
            edges.append((stop, first_task, stop := first_task + len(tasks)))
            own = self._own_outputs(preparations)
            operands += [self._list_operands(task, own, words) for task in (*preparations, *tasks)]
        table = np.array(words, np.int64)
        of_groups, of_tasks = self.fields(table)
        for name, edge in zip(GROUP_FIELDS[:3], np.transpose(edges), strict=True):
            of_groups[name][:] = edge
        of_tasks["operands"][:], of_tasks["operands_pitch"][:] = np.transpose(operands)
        return table

    def fields(self, table: NDArray[np.int64]) -> list[dict[str, NDArray[np.int64]]]:
        """Of the groups and of the tasks: a view of each field, for all records."""
        views, start = [], 0
        for records, names in (self.kind_of_group, GROUP_FIELDS), (self.roles, TASK_FIELDS):
            words = table[start : (start := start + len(records) * len(names))]
            views.append(dict(zip(names, words.reshape(-1, len(names)).T, strict=True)))
        return views

    def _own_outputs(self, preparations: Sequence[Task]) -> dict[int, range]:
        """For the address of each output, that of each thread's copy."""
        own = {}
        for address, size in {(x.ctypes.data, x.nbytes) for t in preparations for x in t.outputs}:
            if (address, size) not in self._copies:
                # A page apart, for the reason that threads' scratch is.
                pitch = size + -size % CACHE_LINE + PAGE_BYTES
                self._copies[address, size] = np.empty((self.threads, pitch), np.uint8)
            copies = self._copies[address, size]
            start = copies.ctypes.data + -copies.ctypes.data % CACHE_LINE
            own[address] = range(start, start + copies.size, copies.shape[1])
        return own

    def _list_operands(
        self, task: Task, own: Mapping[int, range], words: list[int]
    ) -> tuple[int, int]:
        """Append them to `words`, and return its "operands" and "operands_pitch"."""
        first, operands = len(words), task.operands
        shared = [0 if array is None else array.ctypes.data for array in operands]
        for thread in range(self.threads if own else 1):
            words += [own[x][thread] if x in own else x for x in shared]
        for slot, array in enumerate(operands, first):
            slots = range(slot, len(words), len(operands))
            self._slots.setdefault(id(array), []).extend(slots)
        return first, len(operands) if own else 0

    def slots_of(self, array: _Array) -> list[int]:
        """Where its address lies in the table. Another view of the same memory does not count."""
        return self._slots[id(array)]


def _steps(tasks: Sequence[Task]) -> tuple[int, ...]:
    return tuple(task.step for task in tasks)


def _address_and_stride(stream: _Array | None) -> tuple[int, int]:
    return (0, 0) if stream is None else (stream.ctypes.data, stream.strides[0])


def _room(array: _Array | None) -> object:
    return None if array is None else (array.size, array.dtype, array.flags.c_contiguous)
