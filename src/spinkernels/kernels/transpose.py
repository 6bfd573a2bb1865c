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
from ..simd.program import target
from ..simd.shuffles import transpose_squares
from ..simd.streaming import copy
from ..simd.target import CACHE_LINE
from ..simd.values import Value, as_value, concatenate, minimum

#: The width of the squares that are transposed in registers.
SQUARE_BYTES = 16


class _Axis(NamedTuple):
    """One axis of a tile: the indices it covers, and the strides of the source and the result."""

    start: Value
    stop: Value
    source_stride: Value
    out_stride: Value

    def steps(self, size: int) -> Iterator[Value]:
        """Cover the axis in steps. The last one moves back to fit, and copies some items twice."""
        for index in loop(self.start, self.stop, size):
            yield minimum(index, self.stop - size)


class _Tile(NamedTuple):
    source: Value
    out: Value
    rows: _Axis
    columns: _Axis

    def items(self) -> Iterator[tuple[Value, Value]]:
        """The source and the destination of each item."""
        rows, columns = self.rows, self.columns
        for row in loop(rows.start, rows.stop):
            source, out = (
                self.source.advance(row * rows.source_stride),
                self.out.advance(row * rows.out_stride),
            )
            for column in loop(columns.start, columns.stop):
                yield (
                    source.advance(column * columns.source_stride),
                    out.advance(column * columns.out_stride),
                )


def _tiles(call: Call) -> Iterator[_Tile]:
    """The argument "axes" holds (size, source stride, result stride) for each of the "outer" axes."""
    for item in loop(call.begin, call.end):
        rest = Variable(as_value(item))

        def next_digit(base: Value, rest: Variable = rest) -> Value:
            number = rest.value
            rest.value = number // base
            return number - rest.value * base

        def axis(name: str) -> _Axis:
            size, tile = call.integer(name), call.integer(f"{name}_per_tile")
            start = next_digit(call.integer(f"{name}_tiles")) * tile
            strides = (call.integer(f"{name}_{side}_stride") for side in ("source", "out"))
            return _Axis(start, minimum(start + tile, size), *strides)

        columns, rows = axis("columns"), axis("rows")
        source, out = Variable(call.address("x")), Variable(call.address("out"))
        for outer in loop(0, call.integer("outer")):
            size, source_stride, out_stride = (
                memory.load(call.table("axes").advance(3 * outer + word, I64), I64)
                for word in range(3)
            )
            index = next_digit(size)
            source.value = source.value.advance(index * source_stride)
            out.value = out.value.advance(index * out_stride)
        yield _Tile(source.value, out.value, rows, columns)


class Method(IntEnum):
    #: A single row, which is contiguous on both sides.
    CONTIGUOUS = auto()
    #: Each item of a plane is a contiguous run of "run_bytes".
    RUNS = auto()
    #: Element by element, for any strides.
    ELEMENTS = auto()
    #: A true transpose, in squares, or in as many squares side by side as fill a cache line.
    SQUARES = auto()
    LINES = auto()


def block_shape(size: int, method: Method) -> tuple[int, int]:
    """The rows and columns that a transposing method moves at once. A plane has at least as many."""
    side = SQUARE_BYTES // size
    return side, side if method == Method.SQUARES else min(CACHE_LINE // size, 32)


@dataclass(frozen=True)
class Copy:
    """The argument "method" is chosen at run time, so that no shape costs a compilation."""

    size: int

    def emit(self, call: Call) -> None:
        method = call.integer("method")
        for tile in _tiles(call):
            with when(method == Method.CONTIGUOUS):
                start, stop = tile.columns.start * self.size, tile.columns.stop * self.size
                copy(tile.source.advance(start), tile.out.advance(start), stop - start)
            with when(method == Method.RUNS):
                for source, out in tile.items():
                    copy(source, out, call.integer("run_bytes"))
            with when(method == Method.ELEMENTS):
                for source, out in tile.items():
                    memory.store(out, memory.load(source, U8, self.size))
            for transposing in (Method.SQUARES, Method.LINES) * (self.size < SQUARE_BYTES):
                with when(method == transposing):
                    self._transpose(tile, *block_shape(self.size, transposing))

    def _transpose(self, tile: _Tile, rows: int, columns: int) -> None:
        element = UNSIGNED[8 * self.size]
        source_stride, out_stride = tile.columns.source_stride, tile.rows.out_stride
        # Arm's vectors are one square wide, so a whole block would not fit its registers.
        part = min(columns, 16) if not target().spills_cheaply else columns
        for row in tile.rows.steps(rows):
            for column in (
                c + at for c in tile.columns.steps(columns) for at in range(0, columns, part)
            ):
                source = tile.source.advance(column * source_stride).advance(row, element)
                out = tile.out.advance(row * out_stride).advance(column, element)
                lines = [
                    memory.load(source.advance(i * source_stride), element, rows)
                    for i in range(part)
                ]
                squares = [concatenate(lines[i::rows]) for i in range(rows)]
                for i, line in enumerate(transpose_squares(squares)):
                    memory.store(out.advance(i * out_stride), line)


@dataclass(frozen=True)
class Interleave:
    """A transpose with too few `channels` to fill a square, as between NCHW and NHWC images.

    The channels are the plane's columns and are dense in the result, or with `separates` they are
    its rows and are dense in the source.
    """

    size: int
    channels: int
    separates: bool

    @property
    def step(self) -> int:
        return 32 // self.size

    def emit(self, call: Call) -> None:
        element, step, channels = UNSIGNED[8 * self.size], self.step, self.channels
        for tile in _tiles(call):
            for pixel in (tile.columns if self.separates else tile.rows).steps(step):
                if self.separates:
                    source = tile.source.advance(pixel * channels, element)
                    mixed = memory.load(source, element, step * channels)
                    for channel in range(channels):
                        plane = mixed.shuffle(range(channel, mixed.width, channels))
                        memory.store(
                            tile.out.advance(channel * tile.rows.out_stride).advance(
                                pixel, element
                            ),
                            plane,
                        )
                else:
                    source = tile.source.advance(pixel, element)
                    planes = [
                        memory.load(source.advance(c * tile.columns.source_stride), element, step)
                        for c in range(channels)
                    ]
                    padding = planes[:1] * ((1 << (channels - 1).bit_length()) - channels)
                    lanes = (i % channels * step + i // channels for i in range(step * channels))
                    mixed = concatenate(planes + padding).shuffle(lanes)
                    memory.store(tile.out.advance(pixel * channels, element), mixed)
