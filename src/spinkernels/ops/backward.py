"""Planning the gradients of the gates and norms, for forward calls that have been checked.

They are not public, so they have no record.
"""

import math
from functools import partial
from typing import Any

from ..kernels.backward import GateBackward, NormBackward, SumOfBlocks
from ..kernels.gates import Formula, Gate
from ..kernels.norms import Norm
from ..runtime.plan import Problem, Spec
from ..simd.elements import compute_type
from . import checks
from .operation import Operation

# Threads share out a gate's elements in pieces of this many.
_PIECE = 4096
# A norm's parameter gradients are summed over this many rows at a time. With fewer, the partial
# sums are a large share of the memory that moves; with more, small batches cannot use threads.
_BLOCK_ROWS = 32


def _floats(**specs: Spec) -> dict[str, Spec]:
    return {name: Spec(s.shape, checks.float_dtype(s.dtype, name)) for name, s in specs.items()}


def _gate_problem(gate: Gate, rows: int, row_length: int, inputs: dict[str, Spec]) -> Problem:
    elements = [checks.element_of(spec.dtype) for spec in inputs.values()]
    kernel = GateBackward(gate, elements[0], elements[1], elements[-1], compute_type(*elements))
    pieces = -(-row_length // _PIECE)
    return Problem(
        kernel,
        rows * pieces,
        inputs,
        {f"of_{name}": spec for name, spec in inputs.items() if name != "grad"},
        {"length": _PIECE, "row_length": row_length, "pieces": pieces},
    )


def _plan_glu(grad: Spec, x: Spec, axis: int) -> Problem:
    rows, row_length = math.prod(grad.shape[:axis]), math.prod(grad.shape[axis:])
    return _gate_problem(Gate("glu"), rows, row_length, _floats(grad=grad, x=x))


def _plan_gate(grad: Spec, gate: Spec, up: Spec, formula: Formula) -> Problem:
    return _gate_problem(Gate(formula), 1, grad.size, _floats(grad=grad, gate=gate, up=up))


def _plan_norm(
    grad: Spec,
    x: Spec,
    weight: Spec | None,
    axes: int,
    eps: float,
    sums_weight: bool,
    sums_bias: bool,
    *,
    centres: bool,
) -> Problem:
    """The results are the gradient of `x`, and the terms of those that are summed, stacked.

    A single term is the sum already, and has its shape.
    """
    inputs = _floats(grad=grad, x=x)
    weight = weight and _floats(weight=weight)["weight"]
    elements = [checks.element_of(spec.dtype) for spec in inputs.values()]
    rows, sizes, compute = math.prod(x.shape[:-axes]), x.shape[-axes:], compute_type(*elements)
    blocks = -(-rows // _BLOCK_ROWS)
    terms = Spec(sizes if blocks == 1 else (blocks, *sizes), checks.dtype_of(compute))
    forward = Norm(centres, weight and checks.element_of(weight.dtype), None)
    outputs = {"of_x": inputs["x"]}
    outputs |= {"of_weight": terms} if sums_weight else {}
    outputs |= {"of_bias": terms} if sums_bias else {}
    return Problem(
        NormBackward(forward, elements[0], elements[1], compute, sums_weight, sums_bias),
        blocks if x.size else 0,
        {**inputs, "weight": weight},
        outputs,
        {"length": math.prod(sizes), "rows": rows, "block": _BLOCK_ROWS, "eps": float(eps)},
    )


def _plan_totals(first: Spec, second: Spec | None, *dtypes: Any) -> Problem:
    """Add up each stack that a norm's backward kernel gave, into a result of its own dtype."""
    blocks, sizes = first.shape[0], first.shape[1:]
    totals = [Spec(sizes, checks.requested_dtype(dtype)) for dtype in dtypes]
    elements = tuple(checks.element_of(total.dtype) for total in totals)
    return Problem(
        SumOfBlocks(checks.element_of(first.dtype), elements),
        1,
        {"terms0": first, "terms1": second},
        {f"total{index}": total for index, total in enumerate(totals)},
        {"length": math.prod(sizes), "blocks": blocks},
    )


GLU_BACKWARD = Operation(_plan_glu, "grad", "x")
GATE_BACKWARD = Operation(_plan_gate, "grad", "gate", "up")
LAYER_NORM_BACKWARD = Operation(partial(_plan_norm, centres=True), "grad", "x", "weight?")
RMS_NORM_BACKWARD = Operation(partial(_plan_norm, centres=False), "grad", "x", "weight?")
TOTALS = Operation(_plan_totals, "first", "second?")
