"""The public functions for Dask arrays. Each checks its arguments now, and computes nothing.

Only the axes that an op works along are rechunked, and each chunk goes through the NumPy function.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array
import numpy as np

from .ops import checks, gates, norms, transpose
from .ops import hadamard as transforms
from .ops import quantize as quantizers
from .ops.arrays import Array, as_array, spec_of
from .ops.fuse import Pipeline
from .ops.quantize import Quantized
from .ops.stages import Quantize
from .runtime.plan import Problem, Spec

# Dask's own annotations are incomplete.
_da: Any = dask.array


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used with Dask arrays; pass the result to dask.array.store")


def _lazy(x: Any, name: str) -> Any:
    if not isinstance(x, _da.Array):
        return _da.from_array(as_array(x, name))
    # This refuses masked and sparse chunks.
    as_array(x._meta, name)
    return x


def _spec(x: Any, *axes: Any) -> Spec:
    """Sizes may be unknown, as after a boolean index, except along `axes`."""
    for axis in axes if x.ndim else ():
        if math.isnan(x.shape[checks.axis_index(axis, x.ndim)]):
            raise ValueError(f"the length of axis {axis} is unknown; call compute_chunk_sizes()")
    return Spec(tuple(1 if math.isnan(size) else size for size in x.shape), x.dtype)


def _parameter(value: Any, name: str) -> Array | None:
    """A copy, so that a change before the graph runs does not alter the result."""
    return None if value is None else as_array(value, name).copy()


def _optional_spec(array: Array | None) -> Spec | None:
    return None if array is None else spec_of(array)


def _cut_at_multiples(x: Any, axis: int, grain: int | None) -> Any:
    """Move each boundary along `axis` back to a multiple of `grain`. None leaves no boundary."""
    if not x.ndim:
        return x
    length = x.shape[axis]
    inner = (end // grain * grain for end in accumulate(x.chunks[axis])) if grain else ()
    sizes = tuple(end - start for start, end in pairwise(sorted({0, *inner, length})))
    return x.rechunk({axis % x.ndim: sizes or (0,)})


def _empty(spec: Spec) -> Array:
    return np.empty((0,) * len(spec.shape), spec.dtype)


def _result_chunks(x: Any, result: Spec) -> tuple[tuple[int, ...], ...]:
    """The chunks of `x`, scaled along the axes whose length the op changes."""
    chunks = []
    for sizes, before, after in zip(x.chunks, _spec(x).shape, result.shape, strict=True):
        if before != after:
            sizes = tuple(size * after // before for size in sizes) if before else (after,)
        chunks.append(sizes)
    return tuple(chunks)


def _map(name: str, function: Callable[..., Any], problem: Problem, *inputs: Any) -> Any:
    """The result of `function` on each chunk, or a tuple where it has several."""
    first, specs = inputs[0], list(problem.outputs.values())
    forms = [{"chunks": _result_chunks(first, spec), "meta": _empty(spec)} for spec in specs]
    if len(specs) == 1:
        return _da.map_blocks(function, *inputs, token=name, **forms[0])
    # Each chunk of this array is a tuple, so the kernel runs once for all its results.
    axes = tuple(range(first.ndim))
    operands = [item for x in inputs for item in (x, axes)]
    tuples = _da.blockwise(
        function, axes, *operands, token=name, meta=_empty(specs[0]), align_arrays=False
    )
    return tuple(
        _da.map_blocks(operator.getitem, tuples, index, token=f"{name}-{part}", **form)
        for index, (part, form) in enumerate(zip(problem.outputs, forms, strict=True))
    )


def hadamard(
    x: Any, axis: int = -1, *, signs: Any = None, base: Any = None, out: Any = None, **options: Any
) -> Any:
    _refuse_out(out)
    x, signs, base = _lazy(x, "x"), _parameter(signs, "signs"), _parameter(base, "base")
    signs = None if signs is None else transforms.checked_signs(signs)
    entries = None if base is None else transforms.checked_base(base)
    settings = transforms.Settings(**options, base=entries)
    problem = transforms.HADAMARD.planner(_spec(x, axis), _optional_spec(signs), axis, *settings)
    function = partial(transforms.hadamard, axis=axis, signs=signs, base=base, **options)
    x = _cut_at_multiples(x, axis, settings.block if signs is None else None)
    return _map("hadamard", function, problem, x)


def hadamard_int16(x: Any, axis: int = -1, *, convention: str = "default", out: Any = None) -> Any:
    _refuse_out(out)
    problem = transforms.HADAMARD_INT16.planner(_spec(_lazy(x, "x"), axis), axis, convention)
    function = partial(transforms.hadamard_int16, axis=axis, convention=convention)
    return _map("hadamard_int16", function, problem, _cut_at_multiples(x, axis, None))


def glu(x: Any, axis: int = -1, *, dtype: Any = None, out: Any = None) -> Any:
    _refuse_out(out)
    problem = gates.GLU.planner(_spec(_lazy(x, "x"), axis), axis, dtype, None)
    function = partial(gates.glu, axis=axis, dtype=dtype)
    return _map("glu", function, problem, _cut_at_multiples(x, axis, None))


def _chunked_alike(gate: Any, up: Any) -> tuple[Any, Any]:
    """Both with the chunks of the first that is a Dask array."""
    chunks = (gate if isinstance(gate, _da.Array) else up).chunks
    gate, up = _lazy(gate, "gate"), _lazy(up, "up")
    gates.gate_specs(_spec(gate), _spec(up))
    return gate.rechunk(chunks), up.rechunk(chunks)


def swiglu(gate: Any, up: Any, *, out: Any = None) -> Any:
    _refuse_out(out)
    pair = _chunked_alike(gate, up)
    return _map("swiglu", gates.swiglu, gates.SWIGLU.planner(*map(_spec, pair)), *pair)


def geglu(gate: Any, up: Any, *, approximate: str = "none", out: Any = None) -> Any:
    _refuse_out(out)
    pair = _chunked_alike(gate, up)
    problem = gates.GEGLU.planner(*map(_spec, pair), approximate)
    return _map("geglu", partial(gates.geglu, approximate=approximate), problem, *pair)


def _layer_norm(
    x: Any, normalized_shape: Any, weight: Any, bias: Any, eps: float, *, statistics: bool
) -> Any:
    x, weight, bias = _lazy(x, "x"), _parameter(weight, "weight"), _parameter(bias, "bias")
    sizes = norms.normalized_sizes(normalized_shape, _spec(x, -1).shape)
    axes = range(-len(sizes), 0)
    operation = norms.NATIVE_LAYER_NORM if statistics else norms.LAYER_NORM
    parameters = _optional_spec(weight), _optional_spec(bias)
    problem = operation.planner(_spec(x, *axes), *parameters, sizes, eps)
    norm = norms.native_layer_norm if statistics else norms.layer_norm
    function = partial(norm, normalized_shape=sizes, weight=weight, bias=bias, eps=eps)
    return _map(norm.__name__, function, problem, x.rechunk(dict.fromkeys(axes, -1)))


def layer_norm(
    x: Any,
    normalized_shape: Any = None,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
) -> Any:
    _refuse_out(out)
    return _layer_norm(x, normalized_shape, weight, bias, eps, statistics=False)


def native_layer_norm(
    x: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
) -> Any:
    _refuse_out(out)
    return _layer_norm(x, normalized_shape, weight, bias, eps, statistics=True)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None) -> Any:
    _refuse_out(out)
    weight = _parameter(weight, "weight")
    problem = norms.RMS_NORM.planner(_spec(_lazy(x, "x"), -1), _optional_spec(weight), eps)
    function = partial(norms.rms_norm, weight=weight, eps=eps)
    return _map("rms_norm", function, problem, _cut_at_multiples(x, -1, None))


def permute_copy(x: Any, axes: Sequence[int], *, out: Any = None) -> Any:
    _refuse_out(out)
    if not np.iterable(axes):
        raise TypeError(f"axes must be a sequence of integers, not {axes!r}")
    order = tuple(transpose.permuted_axes(x.ndim, *axes))
    transpose.PERMUTE_COPY.planner(_spec(_lazy(x, "x")), *order)
    function = partial(transpose.permute_copy, axes=order)
    return _da.blockwise(
        function, order, x, tuple(range(x.ndim)), token="permute_copy", meta=_empty(_spec(x))
    )


def transpose_copy(x: Any, axis0: int, axis1: int, *, out: Any = None) -> Any:
    return permute_copy(x, transpose.swapped_axes(x.ndim, axis0, axis1), out=out)


def t_copy(x: Any, *, out: Any = None) -> Any:
    return permute_copy(x, transpose.matrix_axes(x.ndim), out=out)


def _values_and_scales(function: Callable[..., Quantized], *chunks: Array) -> tuple[Array, Array]:
    q = function(*chunks)
    return q.values, q.scales


def quantize(x: Any, bits: int = 8, *, group: int | None = None) -> Quantized:
    problem = quantizers.QUANTIZE.planner(_spec(_lazy(x, "x"), -1), bits, group)
    function = partial(_values_and_scales, partial(quantizers.quantize, bits=bits, group=group))
    values, scales = _map("quantize", function, problem, _cut_at_multiples(x, -1, group))
    return Quantized(values, scales, bits, group)


def _dequantize_chunk(values: Array, scales: Array, bits: int, group: int | None, to: Any) -> Any:
    return quantizers.dequantize(Quantized(values, scales, bits, group), to)


def dequantize(q: Quantized, dtype: Any = "float32") -> Any:
    values, scales = _lazy(q.values, "q.values"), _lazy(q.scales, "q.scales")
    specs = _spec(values, -1), _spec(scales, -1)
    problem = quantizers.DEQUANTIZE.planner(*specs, q.bits, q.group, dtype)
    values = _cut_at_multiples(values, -1, q.group and q.group // quantizers.packing(q.bits))
    scales = scales.rechunk(_result_chunks(values, specs[1]))
    function = partial(_dequantize_chunk, bits=q.bits, group=q.group, to=dtype)
    return _map("dequantize", function, problem, values, scales)


def run_pipeline(pipeline: Pipeline, inputs: Sequence[Any], out: Any) -> Any:
    _refuse_out(out)
    pipeline = Pipeline(*(replace(s, **_own_parameters(s)) for s in pipeline.stages))
    inputs = _chunked_alike(*inputs) if len(inputs) == 2 else [_lazy(inputs[0], "x")]
    problem = pipeline._problem(*(_spec(x, -1) for x in inputs))
    rows = [_cut_at_multiples(x, -1, None) for x in inputs]
    last = pipeline.stages[-1]
    if not isinstance(last, Quantize):
        return _map("pipeline", pipeline, problem, *rows)
    values, scales = _map("pipeline", partial(_values_and_scales, pipeline), problem, *rows)
    return Quantized(values, scales, last.bits, last.group)


def _own_parameters(stage: Any) -> Mapping[str, Any]:
    return {name: _parameter(getattr(stage, name), name) for name in stage._parameters}
