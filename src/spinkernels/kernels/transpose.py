"""Copying between any two layouts, by element size and not by dtype.

A copy is a batch of planes, cut into tiles. In a plane, the result is contiguous along "columns"
where it is contiguous at all, and the source along "rows". Strides are in bytes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

from ..simd import memory
from ..simd.control import Variable, loop, when
from ..simd.elements import I64, U8, UNSIGNED
from ..simd.kernel import Call
from ..simd.program import Effort, program, target
from ..simd.shuffles import transpose_squares
from ..simd.streaming import copy, copy_lines, stream
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, concatenate, maximum, minimum, where

#: The width of the squares that are transposed in registers.
SQUARE_BYTES = 16
# A block of large elements spans several vectors, so that it too fills cache lines of the result.
_FEWEST_COLUMNS = 8
# A staged tile takes too little of each row for the hardware to prefetch it.
_ROWS_AHEAD = 8


class Method(IntEnum):
    #: A single row, which is contiguous on both sides.
    CONTIGUOUS = auto()
    #: Each item of a plane is a contiguous run of "run_bytes".
    RUNS = auto()
    #: Element by element, for any strides.
    ELEMENTS = auto()
    #: A true transpose, a square at a time, or in blocks that use whole cache lines of the source.
    SQUARES = auto()
    LINES = auto()
    #: A transpose with too few channels to fill a square, as between NCHW and NHWC images. They
    #: are the columns, dense in the result, or else the rows, dense in the source.
    MIX = auto()
    SEPARATE = auto()
    #: A true transpose whose source rows compete for cache sets. Each tile is first copied into
    #: spare scratch, where they do not.
    STAGED = auto()


def block_shape(size: int, method: Method) -> tuple[int, int]:
    """The rows and columns that a method transposes at once. A plane has at least as many."""
    side = SQUARE_BYTES // size
    return {
        Method.SQUARES: (side, side),
        Method.LINES: (CACHE_LINE // size, max(2 * side, _FEWEST_COLUMNS)),
        Method.STAGED: (CACHE_LINE // size, max(2 * side, min(4 * side, 2 * _FEWEST_COLUMNS))),
        Method.MIX: (2 * side, 1),
        Method.SEPARATE: (1, 2 * side),
    }[method]


def staged_row_bytes(size: int) -> int:
    """How much of each source row a tile of `Method.STAGED` takes. The last may take more."""
    return min(4, 2 * size) * CACHE_LINE


def channel_counts(size: int) -> range:
    """What `Method.MIX` and `Method.SEPARATE` are emitted for."""
    return range(2, min(SQUARE_BYTES // size, 5))


class _Axis(NamedTuple):
    """One axis of a tile: the indices it covers, and the strides of the source and the result."""

    start: Value
    stop: Value
    source_stride: Value
    out_stride: Value

    def at_least(self, size: int) -> "_Axis":
        """Reach into a neighbouring tile, where this one is too short for a step."""
        stop = maximum(self.stop, size)
        return self._replace(start=minimum(self.start, stop - size), stop=stop)

    def steps(self, size: int, lead: Value | None = None) -> Iterator[Value]:
        """Cover the axis in steps, counted from `lead` items before its start.

        The outer ones move inwards to fit, and copy some items twice.
        """
        for index in loop(self.start if lead is None else self.start - lead, self.stop, size):
            yield minimum(index if lead is None else maximum(index, self.start), self.stop - size)


class _Tile(NamedTuple):
    source: Value
    out: Value
    rows: _Axis
    columns: _Axis

    def items(self, unroll: int = 1) -> Iterator[tuple[Value, Value]]:
        """The source and the destination of each item."""
        rows, columns = self.rows, self.columns
        for row in loop(rows.start, rows.stop):
            source = self.source.advance(row * rows.source_stride)
            out = self.out.advance(row * rows.out_stride)
            done = columns.start
            for count in dict.fromkeys([unroll, 1]):
                start, done = done, columns.stop - (columns.stop - done) % count
                for first in loop(start, done, count):
                    for column in (first + offset for offset in range(count)):
                        yield (
                            source.advance(column * columns.source_stride),
                            out.advance(column * columns.out_stride),
                        )


def _take_digit(number: Variable, base: Value) -> Value:
    whole = number.value
    number.value = whole // base
    return whole - number.value * base


def _tile_axis(call: Call, name: str, index: Value, lead: Value) -> _Axis:
    """Boundaries move back by `lead` items, and the last tile takes what that leaves."""
    length = call.integer(f"{name}_per_tile")
    start = index * length - lead
    is_last = index == call.integer(f"{name}_tiles") - 1
    strides = (call.integer(f"{name}_{side}_stride") for side in ("source", "out"))
    return _Axis(maximum(start, 0), where(is_last, call.integer(name), start + length), *strides)


def _tiles(call: Call, size: int) -> Iterator[_Tile]:
    """The argument "axes" holds (size, source stride, result stride) for each "outer" axis."""
    for item in loop(call.begin, call.end):
        rest = Variable(as_value(item))
        column, row = (_take_digit(rest, call.integer(f"{n}_tiles")) for n in ("columns", "rows"))
        source, out = Variable(call.address("x")), Variable(call.address("out"))
        for outer in loop(0, call.integer("outer")):
            words = (call.table("axes").advance(3 * outer + word, I64) for word in range(3))
            length, source_stride, out_stride = (memory.load(word, I64) for word in words)
            index = _take_digit(rest, length)
            source.value = source.value.advance(index * source_stride)
            out.value = out.value.advance(index * out_stride)
        # Tiles meet at cache lines, so that no line is fetched for two of them.
        method = call.integer("method")
        line_mask = where((method == Method.LINES) | (method == Method.STAGED), CACHE_LINE - 1, 0)
        row_lead, column_lead = ((x.value.to(I64) & line_mask) // size for x in (source, out))
        yield _Tile(
            source.value,
            out.value,
            _tile_axis(call, "rows", row, row_lead),
            _tile_axis(call, "columns", column, column_lead),
        )


@dataclass(frozen=True)
class Copy:
    """The argument "method" is chosen at run time, so that no shape costs a compilation.

    `Method.LINES` follows the result's rows, or with "follows_source" the source's. It can then
    transpose into spare scratch, with rows "buffer_pitch" apart, and afterwards write whole rows of
    the tile; with "streams", past the caches.
    """

    size: int

    def emit(self, call: Call) -> None:
        program().effort = Effort.LIGHT
        method = call.integer("method")
        for tile in _tiles(call, self.size):
            with when(method == Method.CONTIGUOUS):
                start, stop = tile.columns.start * self.size, tile.columns.stop * self.size
                memory.memcpy(tile.source.advance(start), tile.out.advance(start), stop - start)
            with when(method == Method.RUNS):
                for source, out in tile.items():
                    copy(source, out, call.integer("run_bytes"))
            with when(method == Method.ELEMENTS):
                for source, out in tile.items(unroll=8):
                    memory.store(out, memory.load(source, U8, self.size))
            if self.size < SQUARE_BYTES:
                with when(method == Method.SQUARES):
                    self._transpose(tile, Method.SQUARES)
                follows_source = call.integer("follows_source") != 0
                with when((method == Method.LINES) & ~follows_source):
                    self._transpose(tile, Method.LINES)
                with when((method == Method.LINES) & follows_source):
                    self._transpose_along_source(call, tile)
                with when(method == Method.STAGED):
                    self._transpose_staged(call, tile)
            pixels = 2 * SQUARE_BYTES // self.size
            for channels in channel_counts(self.size):
                with when((method == Method.MIX) & (call.integer("columns") == channels)):
                    for pixel in tile.rows.steps(pixels):
                        self._mix(tile, pixel, pixels, channels)
                with when((method == Method.SEPARATE) & (call.integer("rows") == channels)):
                    for pixel in tile.columns.steps(pixels):
                        self._separate(tile, pixel, pixels, channels)
        with when(call.integer("streams") != 0):
            memory.finish_streaming()

    def _transpose(self, tile: _Tile, method: Method) -> None:
        """Along the result's rows, so that each of its cache lines is filled at one visit."""
        rows, columns = self._step(method)
        for row in tile.rows.at_least(rows).steps(rows):
            for column in tile.columns.at_least(columns).steps(columns):
                self._transpose_block(tile, row, column, rows, columns)

    def _transpose_along_source(self, call: Call, tile: _Tile) -> None:
        height, width = self._step(Method.LINES)
        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        pitch, first_byte = call.integer("buffer_pitch"), columns.start * self.size
        # Where the buffer would have the plane's first element, if it were that large.
        origin = call.spare.advance(-(rows.start * pitch + first_byte))
        buffers = pitch != 0
        stride = where(buffers, pitch, rows.out_stride)
        into = _Tile(
            tile.source, where(buffers, origin, tile.out), rows._replace(out_stride=stride), columns
        )
        for column in columns.steps(width):
            for row in rows.steps(height):
                self._transpose_block(into, row, column, height, width)
        streams = (call.integer("streams") != 0) & target().streams_stores
        for move, chosen in ((copy, ~streams), (stream, streams)):
            with when(buffers & chosen):
                for line in loop(rows.start, rows.stop):
                    move(
                        origin.advance(line * pitch + first_byte),
                        tile.out.advance(line * rows.out_stride + first_byte),
                        columns.stop * self.size - first_byte,
                    )

    def _transpose_staged(self, call: Call, tile: _Tile) -> None:
        height, width = block_shape(self.size, Method.STAGED)
        rows, columns = tile.rows.at_least(height), tile.columns.at_least(width)
        usual_bytes = staged_row_bytes(self.size)
        pitch, first_byte = usual_bytes + CACHE_LINE, rows.start * self.size
        row_bytes = rows.stop * self.size - first_byte
        origin = call.spare.advance(-(columns.start * pitch + first_byte))
        # With its length known, a row is copied without a loop.
        is_usual = row_bytes == usual_bytes
        for length, chosen in ((usual_bytes, is_usual), (row_bytes, ~is_usual)):
            with when(chosen):
                for column in loop(columns.start, columns.stop):
                    source = tile.source.advance(column * columns.source_stride + first_byte)
                    for line in range(0, usual_bytes, CACHE_LINE):
                        memory.prefetch(source.advance(_ROWS_AHEAD * columns.source_stride + line))
                    copy_lines(source, origin.advance(column * pitch + first_byte), length)
        staged = _Tile(origin, tile.out, rows, columns._replace(source_stride=as_value(pitch)))
        side = SQUARE_BYTES // self.size
        # Only a row's first tile starts in the middle of a cache line.
        lead = where(
            columns.start == 0, (tile.out.to(I64) & CACHE_LINE - 1) // self.size % width, 0
        )
        for row in rows.steps(side):
            for column in columns.steps(width, lead):
                self._transpose_block(staged, row, column, side, width)

    def _step(self, method: Method) -> tuple[int, int]:
        rows, columns = block_shape(self.size, method)
        return rows, min(columns, max(target().vector_bytes // self.size, _FEWEST_COLUMNS))

    def _transpose_block(
        self, tile: _Tile, row: Value, column: Value, rows: int, width: int
    ) -> None:
        side, lanes = SQUARE_BYTES // self.size, min(width, target().vector_bytes // self.size)
        # Unrolled where a square has few rows, since the loop would then cost as much.
        for offset in range(0, rows, side) if side <= 4 else loop(0, rows, side):
            for first in range(0, width, lanes):
                self._transpose_squares(tile, row + offset, column + first, side, lanes)

    def _transpose_squares(
        self, tile: _Tile, row: Index, column: Index, side: int, width: int
    ) -> None:
        element = UNSIGNED[8 * self.size]
        source_stride, out_stride = tile.columns.source_stride, tile.rows.out_stride
        source = tile.source.advance(column * source_stride).advance(row, element)
        out = tile.out.advance(row * out_stride).advance(column, element)
        lines = [
            memory.load(source.advance(i * source_stride), element, side) for i in range(width)
        ]
        squares = [concatenate(lines[i::side]) for i in range(side)]
        for i, line in enumerate(transpose_squares(squares)):
            memory.store(out.advance(i * out_stride), line)

    def _separate(self, tile: _Tile, pixel: Value, pixels: int, channels: int) -> None:
        element = UNSIGNED[8 * self.size]
        source = tile.source.advance(pixel * channels, element)
        mixed = memory.load(source, element, pixels * channels)
        for channel in range(channels):
            out = tile.out.advance(channel * tile.rows.out_stride).advance(pixel, element)
            memory.store(out, mixed.shuffle(range(channel, mixed.width, channels)))

    def _mix(self, tile: _Tile, pixel: Value, pixels: int, channels: int) -> None:
        element = UNSIGNED[8 * self.size]
        source = tile.source.advance(pixel, element)
        planes = [
            memory.load(source.advance(channel * tile.columns.source_stride), element, pixels)
            for channel in range(channels)
        ]
        padding = planes[:1] * ((1 << (channels - 1).bit_length()) - channels)
        lanes = (i % channels * pixels + i // channels for i in range(pixels * channels))
        mixed = concatenate(planes + padding).shuffle(lanes)
        memory.store(tile.out.advance(pixel * channels, element), mixed)
