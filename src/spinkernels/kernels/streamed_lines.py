"""A transpose whose result no cache would keep, in whole cache lines."""

from dataclasses import dataclass

from ..simd import memory
from ..simd.control import when
from ..simd.elements import I64
from ..simd.kernel import Invocation
from ..simd.program import Effort, features, program
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, maximum, minimum, where
from .tiles import Axis, Tile, prefetch_rows, tiles, whole_lines

# How far into the source's rows it prefetches.
_BYTES_AHEAD = 512


@dataclass(frozen=True)
class StreamedCopy:
    """`Method.WHOLE_LINES` for a far result whose rows are whole cache lines apart.

    It reads a few source rows in order, and stores each line straight past the caches. So reading
    and writing overlap, which they cannot by way of a buffer.

    NumPy's arrays mostly start inside a line. If the result's rows adjoin, one line then holds the
    tail of a row and the head of the next. These seams are stored whole too, since a store to part
    of a line has to fetch it first. The result must have more rows than a block has.
    """

    size: int

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        size, count = self.size, CACHE_LINE // self.size
        height, width = call.integer("rows"), call.integer("columns")
        for tile in tiles(call, size):
            offset = tile.out.to(I64) % CACHE_LINE
            tail, adjoin = offset // size, tile.rows.out_stride == width * size
            has_seams = adjoin & (offset != 0) & (offset % size == 0)
            whole = tile.columns.at_least(count)
            start = where(has_seams, maximum(tile.columns.start, count - tail), whole.start)
            stop = where(has_seams, minimum(tile.columns.stop, width - tail), whole.stop)
            self._blocks(tile, whole._replace(start=start, stop=stop))
            with when(has_seams & (tile.columns.stop == width)):
                self._seams(tile, height, tail)
        memory.finish_streaming()

    def _blocks(self, tile: Tile, columns: Axis) -> None:
        size, count, stride = self.size, CACHE_LINE // self.size, columns.source_stride
        rows, lead = tile.rows.at_least(count), columns.lead(tile.out, size, count)
        # Past this tile's end, the next one down the source is fetched.
        wrap = (columns.stop - columns.start) * stride - (rows.stop - rows.start) * size
        for row in rows.steps(count):
            is_beyond = (rows.stop - row) * size <= _BYTES_AHEAD
            ahead = _BYTES_AHEAD + where(is_beyond, wrap, 0)
            for column in columns.steps(count, lead):
                source, out = tile.corners(size, row, column)
                prefetch_rows(source.advance(ahead), stride, count)
                lines = list(whole_lines(size, [source.advance(i * stride) for i in range(count)]))
                is_aligned = out.to(I64) % CACHE_LINE == 0
                for chosen, store in (is_aligned, _store_aligned), (~is_aligned, memory.store):
                    with when(chosen):
                        for index, line in lines:
                            store(out.advance(index * rows.out_stride), line)

    def _seams(self, tile: Tile, height: Value, tail: Value) -> None:
        size, count, width = self.size, CACHE_LINE // self.size, tile.columns.stop
        stride = tile.columns.source_stride
        # After the last column comes the first, one row further on.
        offsets = [i * stride + where(tail > i, 0, size - width * stride) for i in range(count)]
        rows = tile.rows._replace(stop=minimum(tile.rows.stop, height - 1)).at_least(count)
        for row in rows.steps(count):
            source, out = tile.corners(size, row, width - tail)
            places = list(map(source.advance, offsets))
            for place in places:
                memory.prefetch(place.advance(_BYTES_AHEAD), cache_level=2)
            for index, line in whole_lines(size, places):
                _store_aligned(out.advance(index * rows.out_stride), line)
        with when(tile.rows.start == 0):
            _part_of_row(tile, 0, 0, count - tail).copy_items(size)
        with when(tile.rows.stop == height):
            _part_of_row(tile, height - 1, width - tail, width).copy_items(size)


def _store_aligned(address: Value, line: Value) -> None:
    (memory.store_past_caches if features().streams_stores else memory.store)(address, line)


def _part_of_row(tile: Tile, row: Index, start: Index, stop: Value) -> Tile:
    rows = tile.rows._replace(start=as_value(row), stop=as_value(row + 1))
    return tile._replace(rows=rows, columns=tile.columns._replace(start=as_value(start), stop=stop))
