"""Running a kernel on arrays that are contiguous only in blocks, such as half of every row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..simd import memory
from ..simd.control import Repeat, Variable, loop
from ..simd.elements import I32, I64
from ..simd.kernel import Invocation
from ..simd.program import Effort, program
from ..simd.target import Target
from ..simd.values import minimum
from .compiler import load_kernel
from .native import call
from .plan import Plan, Problem, Spec


class OuterAxis(NamedTuple):
    size: int
    #: From one block to the next, in bytes, for each operand.
    strides: Sequence[int]


def plan_blocks(whole: Problem, block: Problem, axes: Sequence[OuterAxis], target: Target) -> Plan:
    """Solve `whole` by solving `block` at each place. The caller of `run_at` rules out overlap."""
    assert block.kernel is not None
    kernel, scratch = load_kernel(block.kernel, block.signature, target)
    count = math.prod(axis.size for axis in axes)
    specs = [*whole.inputs.values(), *whole.outputs.values()]
    # With names that say only the position, one compilation serves many kernels.
    operands: dict[str, Spec | None] = {f"x{index}": spec for index, spec in enumerate(specs)}
    table = [word for size, strides in reversed(axes) for word in (size, *strides)]
    arguments: dict[str, int | tuple[int, ...]] = {
        "kernel": kernel,
        "items_each": block.items,
        "spare_bytes": block.scratch_bytes(scratch),
        "axes": len(axes),
        "table": (*table, *block.argument_words()),
    }
    problem = Problem(
        _EachBlock(len(operands)),
        count * block.items,
        operands,
        {},
        arguments,
        contiguous=False,
        arithmetic_cost=whole.arithmetic_cost,
    )
    return Plan(problem, target)


@dataclass(frozen=True)
class _EachBlock:
    """The "table" holds the axes, innermost first, and then the arguments of the "kernel"."""

    operands: int

    def emit(self, invocation: Invocation) -> None:
        program().effort = Effort.LIGHT
        each, axes = invocation.integer("items_each"), invocation.integer("axes")
        table, record = invocation.table("table"), 1 + self.operands
        addresses, item = memory.stack_words(self.operands), Variable(invocation.begin)
        with Repeat() as blocks:
            blocks.stop_if(item.value >= invocation.end)
            rest, first = Variable(item.value // each), item.value % each
            places = [Variable(invocation.address(f"x{n}")) for n in range(self.operands)]
            for axis in loop(0, axes):
                size, *strides = (
                    memory.load(table.advance(axis * record + n, I64), I64) for n in range(record)
                )
                index, rest.value = rest.value % size, rest.value // size
                for place, stride in zip(places, strides, strict=True):
                    place.value = place.value.advance(index * stride)
            for n, place in enumerate(places):
                memory.store(addresses.advance(n, I64), place.value)
            stop = minimum(first + invocation.end - item.value, each)
            arguments = table.advance(axes * record, I64)
            call(
                invocation.integer("kernel"),
                I32,
                addresses,
                arguments,
                first,
                stop,
                invocation.spare,
            )
            item.value += stop - first
