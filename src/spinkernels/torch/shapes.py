"""Each operator's checks and the shapes of its results, for tensors that may have no data.

The planners check a symbolic size at its example value, so that they add no guard and any size can
stay dynamic. The kernel checks the real size when it runs.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops import checks, transpose
from ..ops.norms import normalized_sizes
from ..ops.operation import Operation, Options
from ..ops.quantize import packing
from ..ops.stages import GLU, Quantize
from ..runtime.plan import Spec
from . import cpu
from .descriptions import described
from .eager import Runner
from .views import numpy_dtype, torch_dtype


class Result(NamedTuple):
    shape: Sequence[Any]
    dtype: torch.dtype


def example(value: Any) -> Any:
    """`value` without symbols. A size that depends on data becomes 0, which every op accepts."""
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) is int else example(item) for item in value])
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value.node.hint or 0
    # The JIT tracer's sizes are tensors.
    return int(value) if isinstance(value, Tensor) and torch._C._is_tracing() else value


def _spec(x: Any) -> Spec:
    return Spec(example(x.shape), numpy_dtype(x.dtype) if isinstance(x, Tensor) else x.dtype)


@lru_cache(maxsize=1024, typed=True)
def _planned_dtypes(operation: Operation, *specs_and_options: Any) -> list[torch.dtype]:
    outputs = operation.planner(*specs_and_options).outputs
    return [torch_dtype(spec.dtype) for spec in outputs.values()]


def _dtypes(runner: Runner, options: Options, *inputs: Any) -> list[torch.dtype]:
    """The results' dtypes, once the planner has accepted the call."""
    arguments = (*(None if x is None else _spec(x) for x in inputs), *example(options))
    try:
        hash(arguments)
    except TypeError:
        return _planned_dtypes.__wrapped__(runner.operation, *arguments)
    return _planned_dtypes(runner.operation, *arguments)


def _results(dtypes: Sequence[torch.dtype], *shapes: Sequence[Any]) -> list[Result]:
    return list(map(Result, shapes, dtypes))


def _stand_in(base: Tensor | None) -> bytes | None:
    """Entries for a base matrix that cannot be read yet. Only their number matters."""
    if base is None:
        return None
    shape = example(base.shape)
    if len(shape) != 2 or not shape[0] == shape[1] > 0:
        raise ValueError(f"base has shape {shape}; it must be square, and not empty")
    return bytes(shape[0] * shape[1])


def hadamard(x: Tensor, *arguments: Any) -> list[Result]:
    axis, convention, inverse, scale, signs, block, base = arguments
    if signs is not None and signs.ndim != 1:
        raise ValueError(f"signs has shape {example(signs.shape)}; it must be a vector")
    options = (axis, convention, inverse, scale, block, _stand_in(base))
    return _results(_dtypes(cpu.HADAMARD, options, x, signs), x.shape)


hadamard_transposed = hadamard


def hadamard_int16(x: Tensor, axis: int, convention: str) -> list[Result]:
    return _results(_dtypes(cpu.HADAMARD_INT16, (axis, convention), x), x.shape)


def _halved(shape: Sequence[Any], axis: int) -> list[Any]:
    halved = list(shape)
    halved[axis] = halved[axis] // 2
    return halved


def glu(x: Tensor, axis: int, dtype: Any) -> list[Result]:
    return _results(_dtypes(cpu.GLU, (axis, dtype, None), x), _halved(x.shape, axis))


def swiglu(gate: Tensor, up: Tensor) -> list[Result]:
    return _results(_dtypes(cpu.SWIGLU, (), gate, up), gate.shape)


def geglu(gate: Tensor, up: Tensor, approximate: str) -> list[Result]:
    return _results(_dtypes(cpu.GEGLU, (approximate,), gate, up), gate.shape)


def layer_norm(x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float) -> list[Result]:
    return _results(_dtypes(cpu.LAYER_NORM, (sizes, eps), x, weight, bias), x.shape)


def native_layer_norm(x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float) -> list[Result]:
    dtypes = _dtypes(cpu.NATIVE_LAYER_NORM, (sizes, eps), x, weight, bias)
    axes = len(normalized_sizes(example(sizes), example(x.shape)))
    statistics = (*x.shape[:-axes], *[1] * axes)
    return _results(dtypes, x.shape, statistics, statistics)


def rms_norm(x: Tensor, weight: Any, eps: float) -> list[Result]:
    return _results(_dtypes(cpu.RMS_NORM, (eps,), x, weight), x.shape)


def _permuted(x: Tensor, axes: Sequence[int]) -> list[Result]:
    return [Result([x.shape[axis] for axis in axes], x.dtype)]


def transpose_copy(x: Tensor, axis0: int, axis1: int) -> list[Result]:
    return _permuted(x, transpose.swapped_axes(x.ndim, axis0, axis1))


def t_copy(x: Tensor) -> list[Result]:
    return _permuted(x, transpose.matrix_axes(x.ndim))


def permute_copy(x: Tensor, axes: Sequence[int]) -> list[Result]:
    return _permuted(x, transpose.permuted_axes(x.ndim, *axes))


def _quantized(shape: Sequence[Any], bits: int, group: int | None) -> list[Sequence[Any]]:
    *batch, length = shape
    return [(*batch, length // packing(bits)), (*batch, length // group if group else 1)]


def quantize(x: Tensor, bits: int, group: int | None) -> list[Result]:
    return _results(_dtypes(cpu.QUANTIZE, (bits, group), x), *_quantized(x.shape, bits, group))


def dequantize(
    values: Tensor, scales: Tensor, bits: int, group: int | None, dtype: Any
) -> list[Result]:
    options = (bits, group, checks.FLOAT32 if dtype is None else dtype)
    dtypes = _dtypes(cpu.DEQUANTIZE, options, values, scales)
    return _results(dtypes, (*values.shape[:-1], values.shape[-1] * packing(bits)))


def fused(x: Tensor, up: Tensor | None, parameters: Sequence[Tensor], stages: str) -> list[Result]:
    chain = described(stages)
    dtypes = _dtypes(chain.runner, (), *chain.operands(x, up, parameters))
    first, last = chain.stages[0], chain.stages[-1]
    shape = _halved(x.shape, -1) if isinstance(first, GLU) else x.shape
    if isinstance(last, Quantize):
        return _results(dtypes, *_quantized(shape, last.bits, last.group))
    return _results(dtypes, shape)


fused_quantize = fused
