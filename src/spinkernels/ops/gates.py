"""GLU, SwiGLU and GeGLU."""

import math
from dataclasses import replace
from typing import Any

from numpy import ndarray

from ..kernels.gates import FarGate, Formula, Gate
from ..kernels.short_glu import ShortGLU
from ..runtime.plan import Problem, Spec
from ..simd.target import CACHE_LINE
from . import checks
from .backends import backend_for
from .declarations import Op, Shape
from .operation import Operation
from .rows import Step, rows_problem

# With fewer, `ShortGLU` saves less than its scratch costs.
_FEWEST_PACKED_ROWS = 32


def glu(x: Any, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Any:
    """The first half of `x` along `axis`, times the sigmoid of the second half.

    The result's type is `dtype`, else that of `out`, else that of `x`.
    """
    out_dtype = None if out is None else getattr(out, "dtype", None)
    if type(x) is not ndarray and (backend := backend_for(x)):
        if dtype is None and not getattr(out_dtype, "is_floating_point", True):
            # An operator has only `dtype`, so its own error would blame that.
            checks.requested_dtype(out_dtype, "the dtype of out")
        return backend.run("glu", (axis, out_dtype if dtype is None else dtype), out, x)
    return GLU_OPERATION.call((axis, dtype, out_dtype), out, x)


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    """silu(gate) * up, for arrays of one shape."""
    if not type(gate) is type(up) is ndarray and (backend := backend_for(gate, up)):
        return backend.run("swiglu", (), out, gate, up)
    return SWIGLU.call((), out, gate, up)


def geglu(gate: Any, up: Any, *, approximate: str = "none", out: Any = None) -> Any:
    """gelu(gate) * up, for arrays of one shape. `approximate` is "none" or "tanh"."""
    if not type(gate) is type(up) is ndarray and (backend := backend_for(gate, up)):
        return backend.run("geglu", (approximate,), out, gate, up)
    return GEGLU.call((approximate,), out, gate, up)


def geglu_step(approximate: str) -> Step:
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return _step("geglu" if approximate == "none" else "geglu_tanh")


def _step(formula: Formula) -> Step:
    return Step(Gate(formula), far=FarGate(formula))


GLU_STEP, SWIGLU_STEP = _step("glu"), _step("swiglu")


def halved_shape(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    checks.last_axis(shape)
    if shape[axis] % 2:
        raise ValueError(f"x has odd length {shape[axis]} along axis {axis}; glu needs two halves")
    return (*shape[:axis], shape[axis] // 2, *shape[axis + 1 :])


def gate_specs(gate: Spec, up: Spec) -> tuple[Spec, Spec, Spec]:
    """The two inputs as floats, and their result, in the narrowest type that holds both."""
    if gate.shape != up.shape:
        raise ValueError(f"gate has shape {gate.shape} and up has {up.shape}; they must be equal")
    first, second = checks.float_dtype(gate.dtype, "gate"), checks.float_dtype(up.dtype, "up")
    wider = checks.FLOAT64 if checks.FLOAT64 in (first, second) else checks.FLOAT32
    shape = gate.shape
    return Spec(shape, first), Spec(shape, second), Spec(shape, first if first == second else wider)


def _plan_glu(x: Spec, axis: int, dtype: Any, out_dtype: checks.DType | None = None) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    axis = checks.axis_index(axis, len(x.shape))
    if dtype is not None:
        result_dtype = checks.requested_dtype(dtype)
    elif out_dtype is not None:
        result_dtype = checks.requested_dtype(out_dtype, "the dtype of out")
    else:
        result_dtype = x.dtype
    out = Spec(halved_shape(x.shape, axis), result_dtype)
    rows, length = math.prod(out.shape[:axis]), math.prod(out.shape[axis:])
    problem = rows_problem(
        [GLU_STEP],
        [x],
        out,
        rows=rows,
        length=length,
        batch_axes=[other for other in range(len(x.shape)) if other != axis],
        period=1,
        halves_input=True,
    )
    if rows < _FEWEST_PACKED_ROWS or not 0 < length * x.dtype.itemsize < CACHE_LINE:
        return problem
    kernel = ShortGLU(checks.element_of(x.dtype), checks.element_of(out.dtype))
    return replace(problem, turns=[replace(problem, kernel=kernel)])


def _plan_elementwise(step: Step, gate: Spec, up: Spec) -> Problem:
    *inputs, out = gate_specs(gate, up)
    every_axis = range(len(out.shape))
    return rows_problem(
        [step], inputs, out, rows=1, length=out.size, batch_axes=every_axis, period=1
    )


def _plan_swiglu(gate: Spec, up: Spec) -> Problem:
    return _plan_elementwise(SWIGLU_STEP, gate, up)


def _plan_geglu(gate: Spec, up: Spec, approximate: str) -> Problem:
    return _plan_elementwise(geglu_step(approximate), gate, up)


GLU_OPERATION = Operation(_plan_glu, "x")
SWIGLU = Operation(_plan_swiglu, "gate", "up")
GEGLU = Operation(_plan_geglu, "gate", "up")


def _glu_shapes(shape: Shape, axis: int, **_: Any) -> list[Shape]:
    halved = list(shape)
    halved[axis] = halved[axis] // 2
    return [halved]


Op(glu, GLU_OPERATION, "y = (first half of x) * sigmoid(second half of x).", shapes=_glu_shapes)
Op(swiglu, SWIGLU, "y = silu(gate) * up.", axes=lambda: [])
Op(geglu, GEGLU, "y = gelu(gate) * up.", axes=lambda **_: [])
