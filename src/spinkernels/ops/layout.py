"""Reducing a copy between any two layouts to tiles of planes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from ..kernels.channel_lines import CopyChannelLines
from ..kernels.patterns import CopyPatterns
from ..kernels.runs import CopyRuns
from ..kernels.streamed_lines import StreamedCopy
from ..kernels.tiles import Method, staged_pitch
from ..kernels.transpose import Copy
from ..runtime.plan import Plan, Problem, Spec
from ..simd.kernel import Kernel
from ..simd.target import CACHE_LINE
from .arrays import Array, address_of
from .copy_methods import choose_plane
from .planes import Axis, Plane
from .plans import plan_cache, plan_for

ITEM_SIZES = (1, 2, 4, 8, 16)


def contiguous_strides(spec: Spec) -> tuple[int, ...]:
    return tuple(
        math.prod(spec.shape[i + 1 :]) * spec.dtype.itemsize for i in range(len(spec.shape))
    )


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """In the result's order, without axes of size 1, and with neighbours joined if possible."""
    merged: list[Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -abs(a.out_stride)):
        spans = (axis.size * axis.source_stride, axis.size * axis.out_stride)
        if merged and merged[-1][1:] == spans:
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged


def _buffer_arguments(plane: Plane) -> dict[str, int]:
    pitch = rows = 0
    size = plane.rows.source_stride
    # The last tile can be longer than the others by a cache line, on both axes.
    if plane.method == Method.STAGED:
        rows, pitch = plane.tile[1] + CACHE_LINE // size, staged_pitch(size)
    elif plane.buffered:
        rows = min(plane.rows.size, plane.tile[0] + CACHE_LINE // size)
        pitch = plane.tile[1] * size + CACHE_LINE
    return {
        "follows_source": plane.follows_source or plane.buffered,
        "buffer_pitch": pitch,
        "spare_bytes": rows * pitch,
        "streams": plane.streams,
    }


def _kernel(plane: Plane, size: int) -> Kernel:
    if plane.method in (Method.CONTIGUOUS, Method.RUNS):
        return CopyRuns()
    if plane.method == Method.PATTERNS:
        return CopyPatterns(size)
    if plane.method in (Method.MIX_PERMUTED, Method.SEPARATE_PERMUTED):
        return CopyChannelLines(size, mixes=plane.method == Method.MIX_PERMUTED)
    is_streamed = plane.method == Method.WHOLE_LINES and plane.streams
    return StreamedCopy(size) if is_streamed else Copy(size)


def copy_problem(
    source: Spec, out: Spec, source_strides: Sequence[int], out_strides: Sequence[int]
) -> Problem:
    """Fill `out` from a view of `source`. Both lists of strides follow the axes of `out`."""
    if not out.size:
        return Problem(None, 0, {"x": source}, {"out": out})
    outer = _merged(list(map(Axis, out.shape, source_strides, out_strides)))
    plane = choose_plane(outer, out.dtype.itemsize, 2 * out.nbytes)
    arguments: dict[str, int | tuple[int, ...]] = {
        "method": plane.method,
        "run_bytes": plane.run_bytes,
        "prefetches": plane.prefetches,
        "diagonal": plane.diagonal,
    }
    arguments |= _buffer_arguments(plane)
    items = math.prod(axis.size for axis in outer)
    for name, axis, tile in zip(
        ("rows", "columns"), (plane.rows, plane.columns), plane.tile, strict=True
    ):
        tiles = -(-axis.size // tile)
        items *= tiles
        arguments |= {
            name: axis.size,
            f"{name}_per_tile": tile,
            f"{name}_tiles": tiles,
            f"{name}_source_stride": axis.source_stride,
            f"{name}_out_stride": axis.out_stride,
        }
    arguments["outer"] = len(outer)
    squares = plane.pattern.squares if plane.pattern else []
    if plane.pattern:
        arguments |= plane.pattern._asdict() | {"squares": len(squares)}
    arguments["axes"] = tuple(chain(*reversed(outer), *squares)) or (0,)
    kernel = _kernel(plane, out.dtype.itemsize)
    return Problem(kernel, items, {"x": source}, {"out": out}, arguments)


@plan_cache
def _strided_plan(
    spec: Spec, source_strides: tuple[int, ...], out_strides: tuple[int, ...]
) -> Plan:
    return plan_for(
        replace(copy_problem(spec, spec, source_strides, out_strides), contiguous=False)
    )


def copy_into(out: Array, source: Array) -> None:
    """`out[...] = source`, for arrays of one shape that do not overlap."""
    if out.dtype != source.dtype or out.itemsize not in ITEM_SIZES:
        np.copyto(out, source, casting="unsafe")
        return
    plan = _strided_plan(Spec(out.shape, out.dtype), source.strides, out.strides)
    plan.run_at(address_of(source), address_of(out))
