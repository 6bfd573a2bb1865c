"""The job for each op. Making one checks the call, before any data is read or written."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..ops import checks, gates, norms, quantize, transpose
from ..ops import hadamard as transforms
from ..ops.arrays import Array, spec_of
from ..ops.fuse import Pipeline
from ..ops.stages import GeGLU, SwiGLU
from ..runtime.plan import Problem, Spec
from . import tiles
from .stored import Shape, Stored
from .tiles import Job, Pass, TwoPasses, copy_job


def _arrays(result: Any) -> Sequence[Array]:
    if isinstance(result, quantize.Quantized):
        return result.values, result.scales
    return result if isinstance(result, tuple) else [result]


def _job(
    function: Callable[..., Any], problem: Problem, *inputs: Stored, grain: Mapping[int, int]
) -> Job:
    """`grain` names the axes that cannot be cut just anywhere."""
    rank = len(inputs[0].shape)
    sizes = {checks.axis_index(axis, rank): size for axis, size in grain.items()}
    return Pass(
        lambda *arrays: _arrays(function(*arrays)),
        inputs,
        list(problem.outputs.values()),
        tuple(sizes.get(axis, 1) for axis in range(rank)),
    )


def _length(x: Stored, axis: int) -> int:
    return x.shape[axis] if x.shape else 1


def _optional_spec(array: Array | None) -> Spec | None:
    return None if array is None else spec_of(array)


def _longest_line() -> int:
    """The elements that fit a tile in float64, as input and as output. It is a power of two."""
    return 1 << max(1, (tiles.TILE_BYTES // 16).bit_length() - 1)


def _long_hadamard(x: Stored, axis: int, settings: transforms.Settings, out: Spec) -> TwoPasses:
    """B ⊗ H is (B ⊗ H') ⊗ H'', so a line can be transformed as the rows and columns of a matrix."""
    transform = settings.transform(x.shape[axis])
    inner = min(transform.power, _longest_line())
    outer = transform.length // inner
    x = x.split(axis, (x.shape[axis] // transform.length, outer, inner))
    # Half types are rounded once, at the end.
    between = Spec(x.shape, checks.FLOAT32 if out.dtype.itemsize == 2 else out.dtype)
    scale = settings.applied_scale(transform)
    base = transform.matrix if transform.base else None

    def along_rows(tile: Array) -> list[Array]:
        return [transforms.hadamard(tile.astype(between.dtype, copy=False), axis + 2, scale=scale)]

    def along_columns(tile: Array) -> list[Array]:
        with np.errstate(over="ignore"):
            result = transforms.hadamard(tile, axis + 1, scale=1, base=base)
            return [result.astype(out.dtype, copy=False)]

    def whole(kept: int) -> Shape:
        return tuple(size if index == kept else 1 for index, size in enumerate(x.shape))

    return TwoPasses(
        Pass(along_rows, [x], [between], whole(axis + 2)),
        lambda rows: Pass(along_columns, [rows], [Spec(x.shape, out.dtype)], whole(axis + 1)),
        [out],
    )


def hadamard(
    x: Stored, axis: int = -1, signs: Array | None = None, base: Array | None = None, **options: Any
) -> Job:
    signs = None if signs is None else transforms.checked_signs(signs)
    entries = None if base is None else transforms.checked_base(base)
    settings = transforms.Settings(**options, base=entries)
    problem = transforms.HADAMARD.planner(x.spec, _optional_spec(signs), axis, *settings)
    if signs is None and x.shape and x.spec.size:
        transform = settings.transform(x.shape[axis])
        if transform.length > _longest_line() and transform.power > 1:
            return _long_hadamard(x, axis % len(x.shape), settings, problem.outputs["out"])
    function = partial(transforms.hadamard, axis=axis, signs=signs, base=base, **options)
    block = settings.block if signs is None else None
    return _job(function, problem, x, grain={axis: block or _length(x, axis)})


def hadamard_int16(x: Stored, axis: int = -1, convention: str = "default") -> Job:
    problem = transforms.HADAMARD_INT16.planner(x.spec, axis, convention)
    function = partial(transforms.hadamard_int16, axis=axis, convention=convention)
    return _job(function, problem, x, grain={axis: _length(x, axis)})


def _halves(x: Stored, axis: int) -> list[Stored]:
    shape = gates.halved_shape(x.shape, axis)
    middle = [size if index == axis else 0 for index, size in enumerate(shape)]
    return [x.window([0] * len(shape), shape), x.window(middle, shape)]


def _has_long_halves(x: Stored, axis: int) -> bool:
    """Whether to read the halves apart, which lets the axis be cut but shortens the runs."""
    return _halves(x, axis)[0].run_bytes >= tiles.SHORTEST_RUN_BYTES


def glu(x: Stored, axis: int = -1, dtype: str | None = None) -> Job:
    problem = gates.GLU.planner(x.spec, axis, dtype, None)
    axis = checks.axis_index(axis, len(x.shape))
    function = partial(gates.glu, axis=axis, dtype=dtype)
    if not _has_long_halves(x, axis):
        return _job(function, problem, x, grain={axis: x.shape[axis]})
    halves = _halves(x, axis)
    return _job(lambda *pair: function(np.concatenate(pair, axis)), problem, *halves, grain={})


def _gated(
    function: Callable[..., Any],
    planner: Callable[[Spec, Spec], Problem],
    x: Stored,
    up: Stored | None,
    *,
    needs_rows: bool = False,
) -> Job:
    """Without `up`, the last axis of `x` holds the gate and then up."""
    last = len(x.shape) - 1
    pair = _halves(x, last) if up is None else [x, up]
    problem = planner(pair[0].spec, pair[1].spec)
    if up is None and (needs_rows or not _has_long_halves(x, last)):
        grain = {-1: x.shape[-1]}
        return _job(lambda both: function(*np.split(both, 2, -1)), problem, x, grain=grain)
    return _job(function, problem, *pair, grain={-1: x.shape[-1]} if needs_rows else {})


def swiglu(x: Stored, up: Stored | None = None) -> Job:
    return _gated(gates.swiglu, gates.SWIGLU.planner, x, up)


def geglu(x: Stored, up: Stored | None = None, approximate: str = "none") -> Job:
    function = partial(gates.geglu, approximate=approximate)
    return _gated(function, lambda *pair: gates.GEGLU.planner(*pair, approximate), x, up)


def layer_norm(
    x: Stored,
    normalized_shape: Shape | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    *,
    statistics: bool = False,
) -> Job:
    operation = norms.NATIVE_LAYER_NORM if statistics else norms.LAYER_NORM
    parameters = _optional_spec(weight), _optional_spec(bias)
    problem = operation.planner(x.spec, *parameters, normalized_shape, eps)
    sizes = norms.normalized_sizes(normalized_shape, x.shape)
    norm = norms.native_layer_norm if statistics else norms.layer_norm
    grain = dict(enumerate(sizes, -len(sizes)))
    return _job(lambda rows: norm(rows, sizes, weight, bias, eps), problem, x, grain=grain)


def rms_norm(x: Stored, weight: Array | None = None, eps: float = 1e-6) -> Job:
    problem = norms.RMS_NORM.planner(x.spec, _optional_spec(weight), eps)
    function = partial(norms.rms_norm, weight=weight, eps=eps)
    return _job(function, problem, x, grain={-1: x.shape[-1]})


def swap_axes(x: Stored, axes: Shape | None = None) -> Job:
    if axes is None:
        axes = (-2, -1) if len(x.shape) > 1 else (0, 0)
    if len(axes) != 2:
        raise ValueError(f"--axes is {axes}, but transpose swaps two; permute takes a whole order")
    return copy_job(x.transposed(transpose.swapped_axes(len(x.shape), *axes)))


def permute(x: Stored, axes: Shape | None = None) -> Job:
    if axes is None:
        raise ValueError("permute needs --axes, the new order of the axes, as in --axes 2,0,1")
    return copy_job(x.transposed(transpose.permuted_axes(len(x.shape), *axes)))


def to_integers(x: Stored, bits: int = 8, group: int | None = None) -> Job:
    problem = quantize.QUANTIZE.planner(x.spec, bits, group)
    function = partial(quantize.quantize, bits=bits, group=group)
    return _job(function, problem, x, grain={-1: group or x.shape[-1]})


def to_floats(q: quantize.Quantized, dtype: str = "float32") -> Job:
    """The values and scales of `q` are stored arrays."""
    problem = quantize.DEQUANTIZE.planner(q.values.spec, q.scales.spec, q.bits, q.group, dtype)
    grain = q.group // quantize.packing(q.bits) if q.group else q.values.shape[-1]

    def function(values: Array, scales: Array) -> Any:
        return quantize.dequantize(quantize.Quantized(values, scales, q.bits, q.group), dtype)

    return _job(function, problem, q.values, q.scales, grain={-1: grain})


def fused(x: Stored, pipeline: Pipeline, up: Stored | None = None) -> Job:
    if isinstance(pipeline.stages[0], SwiGLU | GeGLU):
        return _gated(pipeline, pipeline._problem, x, up, needs_rows=True)
    return _job(pipeline, pipeline._problem(x.spec), x, grain={-1: _length(x, -1)})


#: By the op's name on the command line. Each takes the tensor, and then the op's options.
JOBS: dict[str, Callable[..., Job]] = {
    "hadamard": hadamard,
    "hadamard-int16": hadamard_int16,
    "glu": glu,
    "swiglu": swiglu,
    "geglu": geglu,
    "layer-norm": layer_norm,
    "native-layer-norm": partial(layer_norm, statistics=True),
    "rms-norm": rms_norm,
    "transpose": swap_axes,
    "permute": permute,
    "quantize": to_integers,
    "dequantize": to_floats,
}
