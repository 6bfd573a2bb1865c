"""Each operator on CPU tensors. The arguments are those of its schema, and then `out`."""

from typing import Any

from torch import Tensor

from ..ops import gates, norms, transpose
from ..ops import hadamard as hadamards
from ..ops import quantize as quantization
from ..ops.hadamard import Settings, checked_base, checked_signs
from ..ops.operation import Operation
from ..runtime.plan import Problem, Spec
from .descriptions import described
from .eager import Runner
from .views import array_of


def _plan_transposed(x: Spec, signs: Spec | None, axis: int, *options: Any) -> Problem:
    """The inverse, with whichever scale makes it apply the same factor as the call itself."""
    problem = hadamards.HADAMARD.planner(x, signs, axis, *options)
    settings = Settings(*options).checked()
    if not x.size or settings.scale == 0:
        return problem
    transform = settings.transform(x.shape[axis] if x.shape else 1)
    factor = settings.applied_scale(transform)
    scale = factor if settings.inverse else 1 / (factor * transform.length)
    transposed = settings._replace(inverse=not settings.inverse, scale=scale)
    return hadamards.HADAMARD.planner(x, signs, axis, *transposed)


HADAMARD = Runner(hadamards.HADAMARD)
HADAMARD_TRANSPOSED = Runner(Operation(_plan_transposed, "x", "signs?"))
HADAMARD_INT16 = Runner(hadamards.HADAMARD_INT16)
GLU = Runner(gates.GLU)
SWIGLU = Runner(gates.SWIGLU)
GEGLU = Runner(gates.GEGLU)
LAYER_NORM = Runner(norms.LAYER_NORM)
NATIVE_LAYER_NORM = Runner(norms.NATIVE_LAYER_NORM)
RMS_NORM = Runner(norms.RMS_NORM)
TRANSPOSE_COPY = Runner(transpose.TRANSPOSE_COPY)
T_COPY = Runner(transpose.T_COPY)
PERMUTE_COPY = Runner(transpose.PERMUTE_COPY)
QUANTIZE = Runner(quantization.QUANTIZE)
DEQUANTIZE = Runner(quantization.DEQUANTIZE)


def _transform(runner: Runner, x: Tensor, *arguments: Any, out: Any) -> Any:
    axis, convention, inverse, scale, signs, block, base = arguments
    if signs is not None:
        signs = checked_signs(array_of(signs, "signs"))
    if base is not None:
        base = checked_base(array_of(base, "base"))
    return runner.run((axis, convention, inverse, scale, block, base), out, x, signs)


def hadamard(*arguments: Any, out: Any = None) -> Any:
    return _transform(HADAMARD, *arguments, out=out)


def hadamard_transposed(*arguments: Any, out: Any = None) -> Any:
    return _transform(HADAMARD_TRANSPOSED, *arguments, out=out)


def hadamard_int16(x: Tensor, axis: int, convention: str, out: Any = None) -> Any:
    return HADAMARD_INT16.run((axis, convention), out, x)


def glu(x: Tensor, axis: int, dtype: Any, out: Any = None) -> Any:
    return GLU.run((axis, dtype, None), out, x)


def swiglu(gate: Tensor, up: Tensor, out: Any = None) -> Any:
    return SWIGLU.run((), out, gate, up)


def geglu(gate: Tensor, up: Tensor, approximate: str, out: Any = None) -> Any:
    return GEGLU.run((approximate,), out, gate, up)


def _hashable(sizes: Any) -> Any:
    return tuple(sizes) if isinstance(sizes, list) else sizes


def layer_norm(x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float, out: Any = None) -> Any:
    return LAYER_NORM.run((_hashable(sizes), eps), out, x, weight, bias)


def native_layer_norm(
    x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float, out: Any = None
) -> Any:
    return NATIVE_LAYER_NORM.run((_hashable(sizes), eps), out, x, weight, bias)


def rms_norm(x: Tensor, weight: Any, eps: float, out: Any = None) -> Any:
    return RMS_NORM.run((eps,), out, x, weight)


def transpose_copy(x: Tensor, axis0: int, axis1: int, out: Any = None) -> Any:
    return TRANSPOSE_COPY.run((axis0, axis1), out, x)


def t_copy(x: Tensor, out: Any = None) -> Any:
    return T_COPY.run((), out, x)


def permute_copy(x: Tensor, axes: Any, out: Any = None) -> Any:
    return PERMUTE_COPY.run(tuple(axes), out, x)


def quantize(x: Tensor, bits: int, group: int | None, out: Any = None) -> Any:
    return QUANTIZE.run((bits, group), out, x)


def dequantize(
    values: Tensor, scales: Tensor, bits: int, group: int | None, dtype: Any, out: Any = None
) -> Any:
    options = (bits, group, "float32" if dtype is None else dtype)
    return DEQUANTIZE.run(options, out, values, scales)


def fused(x: Tensor, up: Tensor | None, parameters: Any, stages: str, out: Any = None) -> Any:
    chain = described(stages)
    return chain.runner.run((), out, *chain.operands(x, up, parameters))


fused_quantize = fused
