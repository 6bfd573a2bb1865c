"""A transpose whose result no cache would keep, in whole cache lines."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from ..simd import memory
from ..simd.control import when
from ..simd.elements import BOOL, I64
from ..simd.kernel import Invocation
from ..simd.program import Effort, features, program
from ..simd.target import CACHE_LINE
from ..simd.values import Value, constant, where
from .seams import Seams
from .tiles import Axis, Tile, prefetch_rows, tiles, whole_lines

# How far into the source's rows it prefetches.
_BYTES_AHEAD = 512


@dataclass(frozen=True)
class StreamedCopy:
    """`Method.WHOLE_LINES` for a far result whose rows are whole cache lines apart.

    It reads a few source rows in order, and stores each line straight past the caches. So reading
    and writing overlap, which they cannot by way of a buffer. A store to part of a line has to
    fetch it first, so `Seams` matter most here.
    """

    size: int

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        for tile in tiles(call, self.size):
            seams = Seams(call, tile, self.size, wanted=constant(True, BOOL))
            self._transpose(tile, seams.other_columns())
            seams.copy(partial(self._transpose_seams, tile.rows.out_stride))
        memory.finish_streaming()

    def _transpose_seams(self, out_stride: Value, sources: list[Value], out: Value) -> None:
        for source in sources:
            memory.prefetch(source.advance(_BYTES_AHEAD), cache_level=2)
        _stream(whole_lines(self.size, sources), out, out_stride)

    def _transpose(self, tile: Tile, columns: Axis) -> None:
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
                with when(is_aligned):
                    _stream(lines, out, rows.out_stride)
                with when(~is_aligned):
                    for index, line in lines:
                        memory.store(out.advance(index * rows.out_stride), line)


def _stream(lines: Iterable[tuple[int, Value]], out: Value, stride: Value) -> None:
    store = memory.store_past_caches if features().streams_stores else memory.store
    for index, line in lines:
        store(out.advance(index * stride), line)
