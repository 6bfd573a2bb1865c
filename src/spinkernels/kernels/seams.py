"""The cache lines that hold the tail of one row of a transpose's result and the head of the next.

NumPy's arrays mostly start inside a line. If their rows adjoin, storing these seams whole saves a
block in every row, and all the stores that would straddle two lines.
"""

from collections.abc import Callable

from ..simd.control import when
from ..simd.elements import I64
from ..simd.kernel import Invocation
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, maximum, minimum, where
from .tiles import Axis, Tile


class Seams:
    """The seams of one tile of `Method.WHOLE_LINES`, whose tiles meet at cache lines.

    Unless they are `wanted`, there are none.
    """

    def __init__(self, call: Invocation, tile: Tile, size: int, wanted: Value) -> None:
        self._tile, self._size, self._count = tile, size, CACHE_LINE // size
        self._height, self._width = call.integer("rows"), call.integer("columns")
        offset, stride = tile.out.to(I64) % CACHE_LINE, tile.rows.out_stride
        #: How many of a seam's elements belong to the earlier row.
        self._tail = offset // size
        adjoin = (stride == self._width * size) & (stride % CACHE_LINE == 0)
        # No seam follows the last row.
        fill_a_block = self._height > self._count
        self._exist = wanted & adjoin & fill_a_block & (offset != 0) & (offset % size == 0)

    def other_columns(self) -> Axis:
        """What is left for ordinary blocks, which may be nothing."""
        columns, whole = self._tile.columns, self._tile.columns.at_least(self._count)
        start = maximum(columns.start, self._count - self._tail)
        stop = minimum(columns.stop, self._width - self._tail)
        return columns._replace(
            start=where(self._exist, start, whole.start), stop=where(self._exist, stop, whole.stop)
        )

    def copy(self, transpose: Callable[[list[Value], Value], None]) -> None:
        """Call `transpose` with each block's lines in the source, and its aligned first seam.

        The first row's head and the last row's tail are in no seam, and go element by element.
        """
        tile, size, count, tail = self._tile, self._size, self._count, self._tail
        with when(self._exist & (tile.columns.stop == self._width)):
            # After the last column comes the first, one row further on.
            stride, last = tile.columns.source_stride, self._height - 1
            to_first = size - self._width * stride
            offsets = [i * stride + where(tail > i, 0, to_first) for i in range(count)]
            rows = tile.rows._replace(stop=minimum(tile.rows.stop, last))
            for row in rows.at_least(count).steps(count):
                source, out = tile.corners(size, row, self._width - tail)
                transpose([source.advance(offset) for offset in offsets], out)
            with when(tile.rows.start == 0):
                self._copy_part_of_row(0, 0, count - tail)
            with when(tile.rows.stop == self._height):
                self._copy_part_of_row(last, self._width - tail, self._width)

    def _copy_part_of_row(self, row: Index, start: Index, stop: Value) -> None:
        rows = self._tile.rows._replace(start=as_value(row), stop=as_value(row + 1))
        columns = self._tile.columns._replace(start=as_value(start), stop=stop)
        self._tile._replace(rows=rows, columns=columns).copy_items(self._size)
