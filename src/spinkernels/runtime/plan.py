"""A problem is a kernel with its arguments, for arrays of given shapes. A plan runs one."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..simd.kernel import Kernel, ScratchSize, Signature
from ..simd.target import Target
from . import threads
from .compiler import load_kernel
from .launcher import BLOCK_FIELDS, MAX_OPERANDS, OPERAND_FIELDS, launchers

Run: TypeAlias = Callable[..., bool]


class Spec(NamedTuple):
    """The shape and dtype of a C-contiguous array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Problem:
    """Checked arguments, reduced to what one kernel call needs."""

    #: None when there is nothing to compute.
    kernel: Kernel | None
    items: int
    #: None marks an optional input that was not given.
    inputs: Mapping[str, Spec | None]
    outputs: Mapping[str, Spec]
    #: Only the last may be a tuple.
    arguments: Mapping[str, int | float | tuple[int, ...]] = field(default_factory=dict)
    #: The inputs that hold a batch, as against parameters that every row shares.
    batched: tuple[str, ...] = ()
    #: The axes along which batched inputs and outputs can be cut into independent pieces.
    batch_axes: tuple[int, ...] = ()
    #: Whether the first output may be exactly the memory of a batched input.
    in_place: bool = False
    #: False where the arguments hold strides, and the caller rules out overlap.
    contiguous: bool = True
    #: For a kernel that does much with each byte: the bytes that a copy would move meanwhile.
    arithmetic_cost: int = 0
    #: Problems on the same operands that together give the kernel's result sooner. All but the
    #: first work in place on the output. A `Plan` runs them instead of `kernel` and `arguments`,
    #: so clear them to change those. Exports, sequences and strided blocks ignore them, and so
    #: does a call in place unless the first is `in_place`.
    turns: Sequence["Problem"] = ()

    @property
    def cost(self) -> int:
        """How long it takes, counted in bytes moved. Threads are given out by it."""
        specs = [*self.inputs.values(), *self.outputs.values()]
        return sum(spec.nbytes for spec in specs if spec) + self.arithmetic_cost

    @property
    def signature(self) -> Signature:
        return Signature((*self.inputs, *self.outputs), tuple(self.arguments))

    def integer(self, name: str) -> int:
        value = self.arguments[name]
        assert isinstance(value, int)
        return value

    def argument_words(self) -> list[int]:
        words: list[int] = []
        for value in self.arguments.values():
            if isinstance(value, float):
                words += struct.unpack("q", struct.pack("d", value))
            else:
                words += value if isinstance(value, tuple) else [value]
        return words

    def scratch_bytes(self, size: ScratchSize) -> int:
        length, spare = (self.arguments.get(name, 0) for name in ("length", "spare_bytes"))
        assert isinstance(length, int)
        assert isinstance(spare, int)
        return size.total(length) + spare


class Plan:
    """A compiled problem.

    `run(*inputs, *outputs)` returns False, having done nothing, unless each array is contiguous
    and as the problem says, and no output overlaps another operand. `run_at` also takes integers:
    the addresses of memory that the caller knows to be as the problem says.
    """

    __slots__ = ("problem", "run", "run_at")

    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem = problem
        turns = [(_pack_block(turn, target), turn.items) for turn in problem.turns or [problem]]
        self.run, self.run_at = (_runner(launch, turns, problem.cost) for launch in launchers())
        if problem.in_place and problem.turns and not problem.turns[0].in_place:
            # The launcher does not say why it refuses, so the one kernel gets any such call.
            whole = cache(partial(Plan, replace(problem, turns=()), target))
            run, run_at = self.run, self.run_at
            self.run = lambda *operands: run(*operands) or whole().run(*operands)
            self.run_at = lambda *operands: run_at(*operands) or whole().run_at(*operands)


def _runner(launch: Run, turns: Sequence[tuple[bytes, int]], work_bytes: int) -> Run:
    if len(turns) > 1:
        return threads.job_in_turns(launch, turns, work_bytes).run
    ((block, items),) = turns
    if work_bytes < threads.LARGE_JOB_BYTES:
        return partial(launch, block, None)
    return threads.LargeJob(launch, block, items, work_bytes).run


def _pack_block(problem: Problem, target: Target) -> bytes:
    operands = {**problem.inputs, **problem.outputs}
    if len(operands) > MAX_OPERANDS:
        raise ValueError(f"a kernel takes at most {MAX_OPERANDS} arrays, not {len(operands)}")
    address = scratch_bytes = items = 0
    if problem.kernel is not None and problem.items:
        address, scratch = load_kernel(problem.kernel, problem.signature, target)
        scratch_bytes, items = problem.scratch_bytes(scratch), problem.items

    first_shape = len(BLOCK_FIELDS) + len(operands) * len(OPERAND_FIELDS)
    records: list[int] = []
    shapes: list[int] = []
    for name, spec in operands.items():
        if spec is None:
            records += [0] * len(OPERAND_FIELDS)
            continue
        may_be_output = problem.in_place and name in problem.batched
        # The problem keeps the dtype object alive, so its address identifies it.
        records += id(spec.dtype), len(spec.shape), first_shape + len(shapes)
        records += spec.nbytes if problem.contiguous else 0, may_be_output
        shapes += spec.shape
    first_argument = first_shape + len(shapes)
    head = [address, items, scratch_bytes, first_argument, len(operands), len(problem.inputs)]
    words = [*head, *records, *shapes, *problem.argument_words()]
    return struct.pack(f"{len(words)}q", *words)
