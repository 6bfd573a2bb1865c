"""The public functions for tensors. `ops.backends` sends them here.

Each first tries to repeat an earlier call, which skips every check and the dispatcher.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..ops.fuse import Pipeline, quantized_arrays
from ..ops.quantize import Quantized
from ..ops.stages import Quantize
from . import cpu
from .descriptions import describe, learned_parameters
from .dispatch import are_plain, call, checked_outs, requested_dtype
from .eager import Runner
from .operators import tensors_in

_pipeline_runners: WeakKeyDictionary[Pipeline, Runner] = WeakKeyDictionary()


def hadamard(
    x: Tensor,
    axis: int,
    *,
    convention: str,
    inverse: bool,
    scale: float | None,
    signs: Any,
    block: int | None,
    base: Any,
    out: Any,
) -> Any:
    # The entries of `signs` and `base` have to be checked every time.
    if signs is None and base is None:
        options = (axis, convention, inverse, scale, block, None)
        if (y := cpu.HADAMARD.repeat(options, out, x, None)) is not None:
            return y
    return call("hadamard", out, x, axis, convention, inverse, scale, signs, block, base)


def hadamard_int16(x: Tensor, axis: int, *, convention: str, out: Any) -> Any:
    y = cpu.HADAMARD_INT16.repeat((axis, convention), out, x)
    return call("hadamard_int16", out, x, axis, convention) if y is None else y


def glu(x: Tensor, axis: int, *, dtype: Any, out: Any) -> Any:
    if dtype is None and isinstance(out, Tensor):
        dtype = out.dtype
        if not dtype.is_floating_point:
            requested_dtype(dtype, "the dtype of out")
    y = cpu.GLU.repeat((axis, dtype, None), out, x)
    return call("glu", out, x, axis, dtype) if y is None else y


def swiglu(gate: Any, up: Any, *, out: Any) -> Any:
    y = cpu.SWIGLU.repeat((), out, gate, up)
    return call("swiglu", out, gate, up) if y is None else y


def geglu(gate: Any, up: Any, *, approximate: str, out: Any) -> Any:
    y = cpu.GEGLU.repeat((approximate,), out, gate, up)
    return call("geglu", out, gate, up, approximate) if y is None else y


def layer_norm(x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float, *, out: Any) -> Any:
    sizes = tuple(sizes) if type(sizes) is list else sizes
    y = cpu.LAYER_NORM.repeat((sizes, eps), out, x, weight, bias)
    return call("layer_norm", out, x, sizes, weight, bias, eps) if y is None else y


def native_layer_norm(
    x: Tensor, sizes: Any, weight: Any, bias: Any, eps: float, *, out: Any
) -> Any:
    sizes = tuple(sizes) if type(sizes) is list else sizes
    results = cpu.NATIVE_LAYER_NORM.repeat((sizes, eps), out, x, weight, bias)
    return results or call("native_layer_norm", out, x, sizes, weight, bias, eps)


def rms_norm(x: Tensor, weight: Any, eps: float, *, out: Any) -> Any:
    y = cpu.RMS_NORM.repeat((eps,), out, x, weight)
    return call("rms_norm", out, x, weight, eps) if y is None else y


def transpose_copy(x: Tensor, axis0: int, axis1: int, *, out: Any) -> Any:
    y = cpu.TRANSPOSE_COPY.repeat((axis0, axis1), out, x)
    return call("transpose_copy", out, x, axis0, axis1) if y is None else y


def t_copy(x: Tensor, *, out: Any) -> Any:
    y = cpu.T_COPY.repeat((), out, x)
    return call("t_copy", out, x) if y is None else y


def permute_copy(x: Tensor, axes: Sequence[int], *, out: Any) -> Any:
    try:
        order = tuple(axes)
    except TypeError:
        raise TypeError(f"axes must be a sequence of integers, not {axes!r}") from None
    y = cpu.PERMUTE_COPY.repeat(order, out, x)
    return call("permute_copy", out, x, order) if y is None else y


def quantize(x: Tensor, bits: int, *, group: int | None) -> Quantized:
    results = cpu.QUANTIZE.repeat((bits, group), None, x)
    values, scales = results or call("quantize", None, x, bits, group)
    return Quantized(values, scales, bits, group)


def dequantize(q: Quantized, dtype: Any) -> Any:
    y = cpu.DEQUANTIZE.repeat((q.bits, q.group, dtype), None, q.values, q.scales)
    if y is not None:
        return y
    # The operator reads None as float32, and NumPy as float64.
    dtype = requested_dtype(dtype) if dtype is None else dtype
    return call("dequantize", None, q.values, q.scales, q.bits, q.group, dtype)


def run_pipeline(pipeline: Pipeline, inputs: Sequence[Any], out: Any) -> Any:
    last = pipeline.stages[-1]
    if not isinstance(last, Quantize):
        return _run_fused("fused", pipeline, inputs, out)
    tensors = None if out is None else quantized_arrays(out, last)
    values, scales = _run_fused("fused_quantize", pipeline, inputs, tensors)
    return Quantized(values, scales, last.bits, last.group) if out is None else out


def _run_fused(name: str, pipeline: Pipeline, inputs: Sequence[Any], out: Any) -> Any:
    if not is_dynamo_compiling():
        if (runner := _pipeline_runners.get(pipeline)) is None:
            runner = _pipeline_runners[pipeline] = Runner(pipeline._operation)
        operands = (*inputs, *pipeline._parameters)
        if (result := runner.repeat((), out, *operands)) is not None:
            return result
        outs = checked_outs(out, 1 if name == "fused" else 2)
        if are_plain(tensors_in([operands, outs])):
            return runner.run((), out, *operands)
    up = inputs[1] if len(inputs) > 1 else None
    return call(name, out, inputs[0], up, learned_parameters(pipeline), describe(pipeline))
