"""Transposing a (rows, size) matrix, whose height is only known when the function is called."""

from dataclasses import replace

from ..kernels.tiles import Method, block_shape
from ..ops.plans import current_target, planning_for
from ..ops.transpose import T_COPY
from ..runtime.plan import Problem, Spec
from ..simd.program import tuning
from ..simd.values import Index, Value, where

# Tall enough for the widest method and for whole tiles.
_TYPICAL_ROWS = 512


def _fallbacks(planned: Method) -> list[Method]:
    """The methods that serve in place of a planned one, from that for the lowest matrix upwards."""
    if planned in (Method.CONTIGUOUS, Method.RUNS, Method.ELEMENTS):
        return []
    is_narrow = planned in (Method.SEPARATE, Method.SEPARATE_SQUARES)
    return [planned] if is_narrow else [Method.SQUARES, planned]


def matrix_problem(row: Spec) -> Problem:
    """The plan for a typical height, which `fit_to_height` then corrects."""
    # `StreamedCopy` and `CopyChannelLines` serve only some heights.
    target = current_target()
    general = replace(target.tuning, streamed_lines_bytes=None, transposes_channel_lines=False)
    with planning_for(replace(target, tuning=general)):
        problem = T_COPY.planner(Spec((_TYPICAL_ROWS, *row.shape), row.dtype))
    return replace(problem, items=problem.items // problem.integer("columns_tiles"))


def fit_to_height(problem: Problem, row: Spec, height: Value) -> tuple[Index, dict[str, Value]]:
    """The number of items, and the arguments that depend on the height.

    The kernel names a plane's axes after the result, where the height counts the columns.
    """
    size, tile = row.dtype.itemsize, problem.integer("columns_per_tile")
    tiles = (height + (tile - 1)) // tile
    arguments = {"columns": height, "columns_tiles": tiles, "rows_out_stride": height * size}
    planned = Method(problem.integer("method"))
    method: Index = Method.ELEMENTS
    for wider in _fallbacks(planned):
        fits = height >= block_shape(size, wider, tuning())[1]
        method = arguments["method"] = where(fits, int(wider), method)
    return tiles * problem.items, arguments
