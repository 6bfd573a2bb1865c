"""The two axes that a copy tiles, and the tiles that fit the first-level cache."""

import math
from typing import NamedTuple

from ..kernels.tiles import Method
from ..simd.tuning import Tuning
from .plans import current_target


class Axis(NamedTuple):
    size: int
    source_stride: int
    out_stride: int


NO_AXIS = Axis(1, 0, 0)


class Pattern(NamedTuple):
    """The arguments of `CopyPatterns`."""

    side: int
    source_pitch: int
    out_pitch: int
    #: Each one's offset in the source and in the result.
    squares: list[tuple[int, int]]


class Plane(NamedTuple):
    method: Method
    rows: Axis
    columns: Axis
    tile: tuple[int, int]
    run_bytes: int = 0
    follows_source: bool = False
    buffered: bool = False
    streams: bool = False
    prefetches: bool = False
    diagonal: int = 0
    pattern: Pattern | None = None


def current_tuning() -> Tuning:
    return current_target().tuning


def tile_bytes() -> int:
    """A tile and its result share the first-level cache."""
    return current_tuning().first_cache_bytes // 2


def take_nearest_in_source(axes: list[Axis]) -> Axis:
    if not axes:
        return NO_AXIS
    return axes.pop(min(range(len(axes)), key=lambda i: abs(axes[i].source_stride) or math.inf))


def stretched_tile(rows: Axis, columns: Axis, height: int, width: int) -> tuple[int, int]:
    """The tile, stretched along one axis if the plane is narrow along the other."""
    return height * max(1, width // columns.size), width * max(1, height // rows.size)


def square_tile(rows: Axis, columns: Axis, item_bytes: int) -> tuple[int, int]:
    side = 1 << math.isqrt(tile_bytes() // item_bytes).bit_length() - 1
    return stretched_tile(rows, columns, side, side)
