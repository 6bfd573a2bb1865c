"""Copying between layouts that keep no elements together, a tile at a time, by element size."""

from dataclasses import dataclass

from ..simd import memory
from ..simd.control import loop, when
from ..simd.elements import BOOL
from ..simd.kernel import Invocation
from ..simd.program import Effort, features, program, tuning
from ..simd.shuffles import unzip_quarters
from ..simd.streaming import copy, copy_lines, prefetch_stream_ends, stream
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, constant, where
from .channels import mix, mix_in_squares, separate, separate_in_squares
from .seams import Seams
from .tiles import (
    FEWEST_COLUMNS,
    MOST_UNALIGNED_STEPS,
    SQUARE_BYTES,
    Method,
    Tile,
    block_shape,
    channel_counts,
    crossed,
    general_methods,
    has_half_lines,
    has_whole_lines,
    has_wide_lines,
    prefetch_pixels,
    prefetch_rows,
    staged_pitch,
    staged_row_bytes,
    store_to_row,
    tiles,
    whole_lines,
)

# A staged tile takes too little of each row for the hardware to prefetch it.
_ROWS_AHEAD, _FAR_ROWS_AHEAD = 8, 24
# How far into the source's rows the prefetched block lies.
_LINES_AHEAD = 2


def _prefetches_far() -> bool:
    return tuning().prefetched_transpose_bytes is not None


@dataclass(frozen=True)
class Copy:
    """The argument "method" is chosen at run time, so that no shape costs a compilation.

    `Method.LINES` follows the result's rows, or with "follows_source" the source's. It can then
    transpose into spare scratch, with rows "buffer_pitch" apart, and afterwards write whole rows of
    the tile; with "streams", past the caches. Along the result's rows, it may have "prefetches",
    as may `Method.STAGED`, whole and wide lines, and bands or squares of pixels that adjoin in the
    source. Unless "diagonal" is 0, whole and half lines take a tile's blocks in diagonals of that
    length, which is a whole number of them.
    """

    size: int

    def emit(self, call: Invocation) -> None:
        # Every method is in one kernel, which would otherwise keep a first call waiting too long.
        program().effort = Effort.LIGHT
        method = call.integer("method")
        diagonal = call.integer("diagonal") if tuning().transposes_in_diagonals else None
        for tile in tiles(call, self.size):
            with when(method == Method.ELEMENTS):
                tile.copy_items(self.size, unroll=8)
            if self.size < SQUARE_BYTES:
                with when(method == Method.SQUARES):
                    self._transpose(tile, Method.SQUARES)
                if Method.BANDS in general_methods(self.size, tuning()):
                    with when(method == Method.BANDS):
                        self._transpose_bands(tile, call.integer("prefetches") != 0)
                follows_source = call.integer("follows_source") != 0
                with when((method == Method.LINES) & ~follows_source):
                    self._transpose(tile, Method.LINES, call.integer("prefetches") != 0)
                with when((method == Method.LINES) & follows_source):
                    self._transpose_along_source(call, tile)
                with when(method == Method.STAGED):
                    self._transpose_staged(call, tile)
            if has_whole_lines(self.size, tuning()):
                with when(method == Method.WHOLE_LINES):
                    self._transpose_whole_lines(call, tile, diagonal)
            if has_half_lines(self.size, tuning()):
                with when(method == Method.HALF_LINES):
                    self._transpose_half_lines(tile, diagonal)
            if has_wide_lines(self.size, tuning()):
                with when(method == Method.WIDE_LINES):
                    self._transpose(tile, Method.WIDE_LINES, call.integer("prefetches") != 0)
            for count in channel_counts(self.size):
                with when((method == Method.MIX) & (call.integer("columns") == count)):
                    mix(tile, self.size, count)
                with when((method == Method.SEPARATE) & (call.integer("rows") == count)):
                    separate(tile, self.size, count)
            if self.size < SQUARE_BYTES:
                with when(method == Method.MIX_SQUARES):
                    mix_in_squares(tile, self.size)
                with when(method == Method.SEPARATE_SQUARES):
                    separate_in_squares(tile, self.size, call.integer("prefetches") != 0)
        with when(call.integer("streams") != 0):
            memory.finish_streaming()

    def _transpose(self, tile: Tile, method: Method, prefetches: Value | None = None) -> None:
        """Along the result's rows, so that each of its cache lines is filled at one visit."""
        rows, columns = self._step(method)
        for row in tile.rows.at_least(rows).steps(rows):
            for column in tile.columns.at_least(columns).steps(columns):
                if prefetches is not None and (_prefetches_far() or tuning().prefetches_strips):
                    with when(prefetches):
                        source, out = tile.corners(self.size, row + _LINES_AHEAD * rows, column)
                        prefetch_rows(source, tile.columns.source_stride, columns)
                        if _prefetches_far():
                            prefetch_rows(out, tile.rows.out_stride, rows)
                self._transpose_block(tile, row, column, rows, columns)

    def _transpose_bands(self, tile: Tile, prefetches: Value) -> None:
        side, width = block_shape(self.size, Method.BANDS, tuning())
        rows = tile.rows.at_least(side)
        # A last square that would mostly repeat the one before it makes only its last half.
        left_over = (rows.stop - rows.start) % side
        last_rows = where(left_over <= side // 2, left_over, 0)
        for column in tile.columns.at_least(width).steps(width):
            for row in rows._replace(stop=rows.stop - last_rows).steps(side):
                if tuning().pixels_ahead_bytes:
                    with when(prefetches):
                        source, _ = tile.corners(self.size, row * width, column)
                        prefetch_pixels(source, side)
                self._transpose_block(tile, row, column, side, width)
            with when(last_rows > 0):
                last = rows.stop - side
                self._transpose_block(tile, last, column, side, width, first_stored=side // 2)

    def _transpose_along_source(self, call: Invocation, tile: Tile) -> None:
        height, width = self._step(Method.LINES)
        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        pitch, first_byte = call.integer("buffer_pitch"), columns.start * self.size
        # Where the buffer would have the plane's first element, if it were that large.
        origin = call.spare.advance(-(rows.start * pitch + first_byte))
        buffers = pitch != 0
        stride = where(buffers, pitch, rows.out_stride)
        into = Tile(
            tile.source, where(buffers, origin, tile.out), rows._replace(out_stride=stride), columns
        )
        streams = (call.integer("streams") != 0) & features().streams_stores
        forms = [(False, constant(True, BOOL))]
        if tuning().prefetches_result_rows:
            # A streamed tile is so tall that prefetched lines would be gone before their turn.
            forms = [(True, ~streams), (False, streams)]
        for prefetches, chosen in forms:
            with when(chosen):
                for column in columns.steps(width):
                    for row in rows.steps(height):
                        self._transpose_block(into, row, column, height, width, prefetches)
        for move, chosen in ((copy, ~streams), (stream, streams)):
            with when(buffers & chosen):
                for line in loop(rows.start, rows.stop):
                    out = tile.out.advance(line * rows.out_stride + first_byte)
                    size = columns.stop * self.size - first_byte
                    if move is stream:
                        prefetch_stream_ends(out.advance(_FAR_ROWS_AHEAD * rows.out_stride), size)
                    move(origin.advance(line * pitch + first_byte), out, size)

    def _transpose_staged(self, call: Invocation, tile: Tile) -> None:
        height, width = block_shape(self.size, Method.STAGED, tuning())
        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        usual_bytes = staged_row_bytes(self.size)
        pitch, first_byte = staged_pitch(self.size), rows.start * self.size
        row_bytes = rows.stop * self.size - first_byte
        origin = call.spare.advance(-(columns.start * pitch + first_byte))
        ahead, level = (_FAR_ROWS_AHEAD, 2) if _prefetches_far() else (_ROWS_AHEAD, 1)
        # With its length known, a row is copied without a loop.
        is_usual = row_bytes == usual_bytes
        for length, chosen in ((usual_bytes, is_usual), (row_bytes, ~is_usual)):
            with when(chosen):
                for column in loop(columns.start, columns.stop):
                    source = tile.source.advance(column * columns.source_stride + first_byte)
                    with when(call.integer("prefetches") != 0):
                        for line in range(0, usual_bytes, CACHE_LINE):
                            coming = source.advance(ahead * columns.source_stride + line)
                            memory.prefetch(coming, cache_level=level)
                    copy_lines(source, origin.advance(column * pitch + first_byte), length)
        staged = Tile(origin, tile.out, rows, columns._replace(source_stride=as_value(pitch)))
        side, lead = SQUARE_BYTES // self.size, columns.lead(tile.out, self.size, width)
        for row in rows.steps(side):
            for column in columns.steps(width, lead):
                if _prefetches_far():
                    with when(call.integer("prefetches") != 0):
                        _, out = tile.corners(self.size, row + ahead, column)
                        prefetch_rows(out, rows.out_stride, side)
                self._transpose_block(staged, row, column, side, width)

    def _transpose_whole_lines(self, call: Invocation, tile: Tile, diagonal: Value | None) -> None:
        height, width = block_shape(self.size, Method.WHOLE_LINES, tuning())
        source_stride, out_stride = tile.columns.source_stride, tile.rows.out_stride

        def transpose(sources: list[Value], out: Value) -> None:
            for index, line in whole_lines(self.size, sources):
                memory.store(out.advance(index * out_stride), line)

        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        seams = None
        # Seams pay only where a block's 16 rows compete for cache sets, as they do in diagonals.
        if diagonal is not None and self.size == 4:
            is_long = call.integer("columns") > MOST_UNALIGNED_STEPS * width
            seams = Seams(call, tile, self.size, wanted=(diagonal != 0) & is_long)
            columns = seams.other_columns()
        row_lead = rows.paying_lead(tile.source, self.size, height, source_stride)
        column_lead = columns.paying_lead(tile.out, self.size, width, out_stride)
        steps = rows.steps(height, row_lead), columns.steps(width, column_lead)
        for row, column in crossed(*steps, diagonal):
            source, out = tile.corners(self.size, row, column)
            with when(call.integer("prefetches") != 0):
                prefetch_rows(source.advance(_LINES_AHEAD * CACHE_LINE), source_stride, width)
                prefetch_rows(out.advance(height * out_stride), out_stride, height)
            transpose([source.advance(i * source_stride) for i in range(width)], out)
        if seams:
            seams.copy(transpose)

    def _transpose_half_lines(self, tile: Tile, diagonal: Value | None) -> None:
        height, width = block_shape(self.size, Method.HALF_LINES, tuning())
        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        lead = columns.paying_lead(tile.out, self.size, width, rows.out_stride)
        for column, row in crossed(columns.steps(width, lead), rows.steps(height), diagonal):
            source, out = tile.corners(self.size, row, column)
            halves = (tile.squares(self.size, source, at, height, height) for at in (0, height))
            upper, lower = zip(*map(unzip_quarters, *halves), strict=True)
            for i, line in enumerate(upper + lower):
                store_to_row(out.advance(i * rows.out_stride), line)

    def _step(self, method: Method) -> tuple[int, int]:
        rows, columns = block_shape(self.size, method, tuning())
        if method == Method.WIDE_LINES:
            return rows, columns
        return rows, min(columns, max(features().vector_bytes // self.size, FEWEST_COLUMNS))

    def _transpose_block(
        self,
        tile: Tile,
        row: Index,
        column: Index,
        rows: int,
        width: int,
        prefetches: bool = True,
        first_stored: int = 0,
    ) -> None:
        side, lanes = SQUARE_BYTES // self.size, min(width, features().vector_bytes // self.size)
        # Unrolled where a square has few rows, since the loop would then cost as much.
        for offset in range(0, rows, side) if side <= 4 else loop(0, rows, side):
            source, out = tile.corners(self.size, row + offset, column)
            firsts = range(0, width, lanes)
            squares = [tile.squares(self.size, source, first, lanes, side) for first in firsts]
            # Intel cores finish two stores at once if they are to the same cache line.
            for i in range(first_stored, side):
                for first, lines in zip(firsts, squares, strict=True):
                    place = out.advance(i * tile.rows.out_stride).advance(first * self.size)
                    store_to_row(place, lines[i], prefetches)
