"""The job for each op. Making one checks the call, before any data is read or written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ops import checks, gates, transpose
from ..ops import hadamard as transforms
from ..ops.arrays import Array
from ..ops.declarations import OPS, BoundOp, Op
from ..ops.fuse import Pipeline, bound
from ..ops.quantize import Quantized
from ..ops.stages import GeGLU, SwiGLU
from ..runtime.plan import Problem, Spec
from . import tiles
from .quantized import Scheme, undoing
from .stored import Shape, Stored
from .tiles import Job, Pass, TwoPasses, copy_job


def op_job(op: Op, keywords: Mapping[str, Any], x: Any, up: Stored | None = None) -> Job:
    """`x` is a stored array, or for dequantize a `Quantized` of two."""
    if op.order:
        return copy_job(x.transposed(_new_order(op, len(x.shape), **keywords)))
    inputs, keywords = [x], op.defaults | dict(keywords)
    if isinstance(x, Quantized):
        inputs, keywords = [x.values, x.scales], keywords | {"bits": x.bits, "group": x.group}
    call, axes = op.bind(**keywords), op.axes(**keywords)
    if op.inputs == ["gate", "up"]:
        return _gated(call, x, up, needs_rows=bool(axes))
    problem = call.problem(*(part.spec for part in inputs))
    if op.name == "glu" and _has_long_halves(x, axis := axes[0] % len(x.shape)):
        return _job(lambda *pair: call(np.concatenate(pair, axis)), problem, _halves(x, axis), [])
    if op.name == "hadamard" and keywords["signs"] is None and x.shape and x.spec.size:
        axis, settings = call.options[0] % len(x.shape), transforms.Settings(*call.options[1:])
        transform = settings.transform(x.shape[axis])
        if transform.length > _longest_line() and transform.power > 1:
            return _long_hadamard(x, axis, settings, problem.outputs["out"])
    return _job(call, problem, inputs, axes, op.grain(**keywords))


def undo_job(q: Quantized, scheme: Scheme, dtype: Any = None) -> Job:
    """Dequantize, and then invert the stages that came before."""
    undo = undoing(scheme, dtype)
    problem = (
        OPS["dequantize"].bind(bits=q.bits, group=q.group).problem(q.values.spec, q.scales.spec)
    )
    # A call with no rows makes every check, and shows the result's type.
    nothing = (np.empty((0, part.shape[-1]), part.dtype) for part in (q.values, q.scales))
    out = Spec(problem.outputs["out"].shape, undo(*nothing).dtype)
    return _job(undo, replace(problem, outputs={"out": out}), [q.values, q.scales], [-1])


def pipeline_job(pipeline: Pipeline, x: Stored, up: Stored | None = None) -> Job:
    call = bound(pipeline)
    if isinstance(pipeline.stages[0], SwiGLU | GeGLU):
        return _gated(call, x, up, needs_rows=True)
    return _job(call, call.problem(x.spec), [x], [-1])


def _job(
    function: Callable[..., Any],
    problem: Problem,
    inputs: Sequence[Stored],
    axes: Sequence[int],
    grain: int | None = None,
) -> Job:
    """`axes` are cut only at multiples of `grain`, or else not at all."""

    def on_tiles(*arrays: Array) -> Sequence[Array]:
        result = function(*arrays)
        return result if isinstance(result, tuple) else [result]

    shape = inputs[0].shape
    along = {checks.axis_index(axis, len(shape)) for axis in axes}
    sizes = tuple(grain or size if axis in along else 1 for axis, size in enumerate(shape))
    return Pass(on_tiles, inputs, list(problem.outputs.values()), sizes)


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


def _halves(x: Stored, axis: int) -> list[Stored]:
    shape = gates.halved_shape(x.shape, axis)
    middle = [size if index == axis else 0 for index, size in enumerate(shape)]
    return [x.window([0] * len(shape), shape), x.window(middle, shape)]


def _has_long_halves(x: Stored, axis: int) -> bool:
    """Whether to read the halves apart, which lets the axis be cut but shortens the runs."""
    return _halves(x, axis)[0].run_bytes >= tiles.SHORTEST_RUN_BYTES


def _gated(call: BoundOp, x: Stored, up: Stored | None, *, needs_rows: bool) -> Job:
    """Without `up`, the last axis of `x` holds the gate and then up."""
    last = len(x.shape) - 1
    pair = _halves(x, last) if up is None else [x, up]
    problem = call.problem(pair[0].spec, pair[1].spec)
    if up is None and (needs_rows or not _has_long_halves(x, last)):
        return _job(lambda both: call(*np.split(both, 2, -1)), problem, [x], [-1])
    return _job(call, problem, pair, [-1] if needs_rows else [])


def _new_order(op: Op, rank: int, axes: Shape | None = None) -> list[int]:
    if op.name == "permute_copy":
        if axes is None:
            raise ValueError("permute needs --axes, the new order of the axes, as in --axes 2,0,1")
        return transpose.permuted_axes(rank, axes)
    if axes is None:
        axes = (-2, -1) if rank > 1 else (0, 0)
    if len(axes) != 2:
        raise ValueError(f"--axes is {axes}, but transpose swaps two; permute takes a whole order")
    return transpose.swapped_axes(rank, *axes)
