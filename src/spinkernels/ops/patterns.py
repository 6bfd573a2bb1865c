"""Copying a batch of planes so small that starting each would take longer than moving it."""

from itertools import product

from ..kernels.patterns import square_sides
from ..kernels.tiles import Method
from ..simd.target import CACHE_LINE
from .planes import NO_AXIS, Axis, Pattern, Plane, square_tile, take_nearest_in_source, tile_bytes

# A plane that takes more stores than this gains more from the wide vectors of the other methods.
_MOST_STORES = 200
# A pattern takes in further short axes while it has no more squares than this.
_MOST_SQUARES = 64
# So many lines of a scattered plane can outnumber the ways of a cache set.
_MANY_LINES = 16


def _along(axis: Axis, side: int, squares: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The squares at every step of an axis. The last step moves back to fit."""
    starts = (min(start, axis.size - side) for start in range(0, axis.size, side))
    return [
        (source + start * axis.source_stride, out + start * axis.out_stride)
        for start, (source, out) in product(starts, squares)
    ]


def _side(rows: Axis, columns: Axis, size: int) -> int:
    is_transpose = rows.source_stride == columns.out_stride == size
    most = min(rows.size, columns.size) if is_transpose else 1
    return max(side for side in square_sides(size) if side <= most)


def is_small(rows: Axis, columns: Axis, size: int) -> bool:
    side = _side(rows, columns, size)
    is_compact = (columns.source_stride, rows.out_stride) == (rows.size * size, columns.size * size)
    if not is_compact and min(rows.size, columns.size) >= min(_MANY_LINES, CACHE_LINE // size):
        # Only the other methods allow for that.
        return False
    return -(-rows.size // side) * -(-columns.size // side) * side <= _MOST_STORES


def plane_of_patterns(rows: Axis, columns: Axis, axes: list[Axis], size: int) -> Plane:
    """Its items are planes of `rows` and `columns`. It takes its own axes out of `axes`."""
    side = _side(rows, columns, size)
    squares = _along(rows, side, _along(columns, side, [(0, 0)]))
    while axes:
        nearest = min(axes, key=lambda a: min(abs(a.source_stride), abs(a.out_stride)))
        if len(squares) * nearest.size > _MOST_SQUARES:
            break
        axes.remove(nearest)
        squares = _along(nearest, 1, squares)
    pattern = Pattern(side, columns.source_stride, rows.out_stride, squares)
    columns = axes.pop() if axes else NO_AXIS
    rows = take_nearest_in_source(axes)
    tile = square_tile(rows, columns, min(len(squares) * side**2 * size, tile_bytes()))
    return Plane(Method.PATTERNS, rows, columns, tile, pattern=pattern)
