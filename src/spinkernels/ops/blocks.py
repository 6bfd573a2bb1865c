"""Planning a row op for arrays that are contiguous only in blocks, so that none is copied."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..kernels.pipeline import RowLoop
from ..runtime.blocks import OuterAxis, plan_blocks
from ..runtime.plan import Plan, Problem, Spec
from .layout import contiguous_strides
from .plans import current_target

Strides: TypeAlias = Sequence[int]

# Of the largest operand. Starting the kernel for a shorter block costs more than copying it.
_SHORTEST_BLOCK_BYTES = 128


def plan_in_blocks(
    planner: Callable[..., Problem], whole: Plan, options: tuple[Any, ...], *strides: Strides
) -> Plan | None:
    """`whole` is what `planner` gave for these options, and `strides` are those of its operands."""
    problem = whole.problem
    # Other kernels gain from seeing many rows at once.
    if not isinstance(problem.kernel, RowLoop):
        return None
    specs = {**problem.inputs, **problem.outputs}
    operands = {n: (spec, s) for (n, spec), s in zip(specs.items(), strides, strict=True) if spec}
    layouts = {name: operands[name] for name in (*problem.batched, *problem.outputs)}
    parameters = (pair for name, pair in operands.items() if name not in layouts)
    if any(_outer_axes(*pair) for pair in parameters):
        return None
    outer = max(_outer_axes(*layout) for layout in layouts.values())
    # A gap inside a row would cut what the kernel needs whole.
    if not outer or problem.batch_axes[:outer] != tuple(range(outer)):
        return None
    blocks = {
        name: Spec((1,) * outer + spec.shape[outer:], spec.dtype)
        for name, (spec, _) in layouts.items()
    }
    if max(spec.nbytes for spec in blocks.values()) < _SHORTEST_BLOCK_BYTES:
        return None
    # As a call of its own, so it never prefetches far ahead, where a gap may lie.
    block = planner(*(blocks.get(name, spec) for name, spec in problem.inputs.items()), *options)
    axes = [
        OuterAxis(size, [layouts[name][1][axis] if name in layouts else 0 for name in specs])
        for axis, size in enumerate(problem.outputs["out"].shape[:outer])
        if size > 1
    ]
    return plan_blocks(problem, block, axes, current_target())


def _outer_axes(spec: Spec, strides: Strides) -> int:
    """How many axes come before an array's contiguous blocks."""
    axes = enumerate(zip(spec.shape, strides, contiguous_strides(spec), strict=True), 1)
    return max((n for n, (size, stride, dense) in axes if size > 1 and stride != dense), default=0)
