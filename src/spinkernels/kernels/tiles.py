"""Cutting a copy into tiles, and the shapes that each method of copying one needs.

A copy is a batch of planes. In a plane, the result is contiguous along "columns" where it is
contiguous at all, and the source along "rows". Strides are in bytes.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import reduce
from typing import NamedTuple

from ..simd import memory
from ..simd.control import Variable, loop, when
from ..simd.elements import I64, U8, UNSIGNED
from ..simd.kernel import Invocation
from ..simd.program import tuning
from ..simd.shuffles import transpose_quarters, transpose_squares
from ..simd.target import CACHE_LINE
from ..simd.tuning import Tuning
from ..simd.values import Index, Value, as_value, concatenate, maximum, minimum, where

#: The width of the squares that are transposed in registers.
SQUARE_BYTES = 16
#: A block of large elements spans several vectors, so that it too fills cache lines of the result.
FEWEST_COLUMNS = 8
#: A run this long is mostly whole cache lines.
LONG_RUN_BYTES = 2 * CACHE_LINE
#: A row of up to so many steps is left as it lies, since aligning them would cost more.
MOST_UNALIGNED_STEPS = 3


class Method(IntEnum):
    #: A single row of elements of "run_bytes", which is contiguous on both sides.
    CONTIGUOUS = auto()
    #: Each item of a plane is a contiguous run of "run_bytes".
    RUNS = auto()
    #: Element by element, for any strides.
    ELEMENTS = auto()
    #: A true transpose, a square at a time, or in blocks that use whole cache lines of the source.
    SQUARES = auto()
    LINES = auto()
    #: Squares that fill lines of the result, along a few source rows. It suits rows shorter than a
    #: cache line, and far results whose rows compete for cache sets.
    BANDS = auto()
    #: A transpose with too few channels to fill a square, as between NCHW and NHWC images. They
    #: are the columns, dense in the result, or else the rows, dense in the source.
    MIX = auto()
    SEPARATE = auto()
    #: A true transpose whose rows compete for cache sets. Each tile of the source is first copied
    #: into spare scratch, where they do not.
    STAGED = auto()
    #: A true transpose with vectors as wide as a cache line. It reads and writes each line in one
    #: piece, so no line has to stay in the cache.
    WHOLE_LINES = auto()
    #: With such vectors, bands two squares high. Each load takes half a line of the source.
    HALF_LINES = auto()
    #: `LINES` with blocks twice as wide. Each line of the result is then written at one go, and
    #: need not stay in a cache set that its neighbours compete for.
    WIDE_LINES = auto()
    #: `MIX` and `SEPARATE` for more channels, up to a cache line, in vectors of squares.
    MIX_SQUARES = auto()
    SEPARATE_SQUARES = auto()
    #: The same for up to eight, by permuting whole cache lines. See `CopyChannelLines`.
    MIX_PERMUTED = auto()
    SEPARATE_PERMUTED = auto()
    #: Each item of a plane is itself a small plane, or a few. See `CopyPatterns`.
    PATTERNS = auto()


# Their tiles meet at cache lines, so that no line is fetched for two of them.
_IN_LINES = (
    Method.LINES,
    Method.BANDS,
    Method.STAGED,
    Method.WHOLE_LINES,
    Method.HALF_LINES,
    Method.WIDE_LINES,
    Method.MIX_SQUARES,
    Method.SEPARATE_SQUARES,
    Method.MIX_PERMUTED,
    Method.SEPARATE_PERMUTED,
)


def block_shape(size: int, method: Method, tuning: Tuning) -> tuple[int, int]:
    """The rows and columns that a method transposes at once. A plane has at least as many."""
    side = SQUARE_BYTES // size
    staged_columns = max(2 * side, min(4 * side, 16))
    if size == 2 and tuning.writes_longer_runs:
        staged_columns = CACHE_LINE // size
    return {
        Method.SQUARES: (side, side),
        Method.BANDS: (side, CACHE_LINE // size),
        Method.LINES: (CACHE_LINE // size, max(2 * side, FEWEST_COLUMNS)),
        Method.STAGED: (CACHE_LINE // size, staged_columns),
        Method.WHOLE_LINES: (CACHE_LINE // size, CACHE_LINE // size),
        Method.WIDE_LINES: (CACHE_LINE // size, CACHE_LINE // size),
        Method.HALF_LINES: (2 * side, CACHE_LINE // size),
        Method.MIX: (2 * side, 1),
        Method.SEPARATE: (1, 2 * side),
        Method.MIX_SQUARES: (CACHE_LINE // size + last_pixels(size), 1),
        Method.SEPARATE_SQUARES: (1, CACHE_LINE // size + last_pixels(size)),
    }[method]


def general_methods(size: int, tuning: Tuning) -> list[Method]:
    """Those for any true transpose that is large enough, the best first."""
    # A band of small elements has too many rows for the registers.
    bands = [Method.BANDS] if size >= 4 and tuning.transposes_in_bands else []
    return [Method.LINES, *bands, Method.SQUARES]


def has_whole_lines(size: int, tuning: Tuning) -> bool:
    """Whether `Method.WHOLE_LINES` is emitted. Small elements would not fit the registers."""
    return tuning.transposes_whole_lines and 4 <= size < SQUARE_BYTES


def has_half_lines(size: int, tuning: Tuning) -> bool:
    """The same for `Method.HALF_LINES`. Larger elements gain nothing from it."""
    return tuning.transposes_half_lines and size == 4


def has_wide_lines(size: int, tuning: Tuning) -> bool:
    """The same for `Method.WIDE_LINES`. Larger elements fill a line as it is."""
    return tuning.transposes_in_strips and size == 4


def staged_row_bytes(size: int) -> int:
    """How much of each source row a tile of `Method.STAGED` takes. The last may take more."""
    return min(4, 2 * size) * CACHE_LINE


def staged_pitch(size: int) -> int:
    """How far apart those rows are in scratch. As a constant, it spares address arithmetic."""
    return staged_row_bytes(size) + CACHE_LINE


def channel_counts(size: int) -> range:
    """What `Method.MIX` and `Method.SEPARATE` are emitted for."""
    return range(2, min(SQUARE_BYTES // size, 5))


def last_pixels(size: int) -> int:
    """How many further pixels a square can reach, for any count above `channel_counts`."""
    return max((SQUARE_BYTES // size - 1) // channel_counts(size).stop, 1)


def whole_lines(size: int, sources: Sequence[Value]) -> Iterator[tuple[int, Value]]:
    """Transpose the cache lines at `sources`. This gives each line of the result with its row."""
    side, count = SQUARE_BYTES // size, CACHE_LINE // size
    # Each quarter of a vector now holds a quarter of some line of the result.
    squares = [
        transpose_squares([memory.load(at, UNSIGNED[8 * size], count) for at in sources[i:][:side]])
        for i in range(0, count, side)
    ]
    for first, quarters in enumerate(zip(*squares, strict=True)):
        for i, line in enumerate(transpose_quarters(quarters)):
            yield first + i * side, line


def prefetch_rows(first: Value, stride: Value, count: int) -> None:
    """One cache line of each of `count` rows."""
    for group in loop(0, count, unroll := min(count, 16)):
        for row in range(unroll):
            memory.prefetch(first.advance((group + row) * stride), cache_level=2)


def prefetch_pixels(first: Value, lines: int) -> None:
    """Some way beyond these cache lines, of pixels that adjoin."""
    for line in range(lines) if tuning().pixels_ahead_bytes else ():
        memory.prefetch(first.advance(line * CACHE_LINE + tuning().pixels_ahead_bytes))


def store_to_row(address: Value, vector: Value, prefetches: bool = True) -> None:
    """Store to one of several rows of the result that are filled side by side."""
    memory.store(address, vector)
    if prefetches and tuning().prefetches_result_rows:
        memory.prefetch(address.advance(CACHE_LINE))


class Axis(NamedTuple):
    """One axis of a tile: the indices it covers, and the strides of the source and the result."""

    start: Value
    stop: Value
    source_stride: Value
    out_stride: Value

    def at_least(self, size: int) -> "Axis":
        """Reach into a neighbouring tile, where this one is too short for a step."""
        stop = maximum(self.stop, size)
        return self._replace(start=minimum(self.start, stop - size), stop=stop)

    def split_off_last(self, count: int, step: int) -> tuple["Axis", "Axis"]:
        """At least a step of items, and then the last `count`."""
        whole = self.at_least(step + count)
        end = whole.stop - count
        return whole._replace(stop=end), whole._replace(start=end)

    def lead(self, origin: Value, size: int, step: int) -> Value:
        """For `steps`. Only a row's first tile starts in the middle of a cache line."""
        misalignment = (origin.to(I64) & CACHE_LINE - 1) // size % step
        return where(self.start == 0, misalignment, 0)

    def paying_lead(self, origin: Value, size: int, step: int, stride: Value) -> Value:
        """A lead costs a step more. That pays if it aligns every row, and rows are not short."""
        aligns = (stride % CACHE_LINE == 0) & (self.stop > MOST_UNALIGNED_STEPS * step)
        return where(aligns, self.lead(origin, size, step), 0)

    def steps(self, size: int, lead: Value | None = None) -> "Steps":
        return Steps(self, size, lead)


@dataclass(frozen=True)
class Steps:
    """A loop that covers an axis in steps, counted from `lead` items before its start.

    The outer ones move inwards to fit, and copy some items twice.
    """

    axis: Axis
    size: int
    lead: Value | None

    def __iter__(self) -> Iterator[Value]:
        return map(self.inside, loop(self.first, self.axis.stop, self.size))

    @property
    def first(self) -> Value:
        return self.axis.start if self.lead is None else self.axis.start - self.lead

    def inside(self, index: Index) -> Value:
        start = index if self.lead is None else maximum(index, self.axis.start)
        return minimum(start, self.axis.stop - self.size)


def crossed(outer: Steps, inner: Steps, diagonal: Value | None) -> Iterator[tuple[Value, Value]]:
    """Each outer step with each inner one: in lines, or in diagonals of so many inner items."""
    # One loop could do both, but would cost the first way a thirtieth.
    with nullcontext() if diagonal is None else when(diagonal == 0):
        yield from ((step, other) for step in outer for other in inner)
    if diagonal is None:
        return
    with when(diagonal > 0):
        for part in loop(inner.first, inner.axis.stop, diagonal):
            for start in loop(outer.first, outer.axis.stop, outer.size):
                index = Variable(as_value(start))
                for other in loop(part, minimum(part + diagonal, inner.axis.stop), inner.size):
                    yield outer.inside(index.value), inner.inside(other)
                    following = index.value + outer.size
                    index.value = where(following < outer.axis.stop, following, outer.first)


class Tile(NamedTuple):
    source: Value
    out: Value
    rows: Axis
    columns: Axis

    def corners(self, size: int, row: Index, column: Index) -> tuple[Value, Value]:
        """Where one element of a true transpose is in the source, and in the result."""
        element = UNSIGNED[8 * size]
        return (
            self.source.advance(column * self.columns.source_stride).advance(row, element),
            self.out.advance(row * self.rows.out_stride).advance(column, element),
        )

    def squares(self, size: int, source: Value, first: int, count: int, length: int) -> list[Value]:
        """Take `length` elements from some source rows, side by side, and transpose each square."""
        element, side = UNSIGNED[8 * size], SQUARE_BYTES // size
        places = (
            source.advance(i * self.columns.source_stride) for i in range(first, first + count)
        )
        pieces = [memory.load(place, element, length) for place in places]
        return transpose_squares([concatenate(pieces[i::side]) for i in range(side)])

    def items(self, unroll: int = 1) -> Iterator[tuple[Value, Value]]:
        """The source and the destination of each item."""
        rows, columns = self.rows, self.columns
        for row in loop(rows.start, rows.stop):
            done = columns.start
            # Given each column's index, LLVM would multiply twice for every item.
            source = Variable(
                self.source.advance(row * rows.source_stride + done * columns.source_stride)
            )
            out = Variable(self.out.advance(row * rows.out_stride + done * columns.out_stride))
            for count in dict.fromkeys([unroll, 1]):
                start, done = done, columns.stop - (columns.stop - done) % count
                for _ in loop(start, done, count):
                    for _ in range(count):
                        yield source.value, out.value
                        source.value = source.value.advance(columns.source_stride)
                        out.value = out.value.advance(columns.out_stride)

    def copy_items(self, size: int, unroll: int = 1) -> None:
        for source, out in self.items(unroll):
            memory.store(out, memory.load(source, U8, size))


def _take_digit(number: Variable, base: Value) -> Value:
    whole = number.value
    number.value = where(base == 1, whole, 0)
    # Among many small planes, divisions would take a tenth of the time.
    with when((base > 1) & (whole >= base)):
        number.value = whole // base
    return whole - number.value * base


def _tile_axis(call: Invocation, name: str, index: Value, lead: Value) -> Axis:
    """Boundaries move back by `lead` items, and the last tile takes what that leaves."""
    length = call.integer(f"{name}_per_tile")
    start = index * length - lead
    is_last = index == call.integer(f"{name}_tiles") - 1
    strides = (call.integer(f"{name}_{side}_stride") for side in ("source", "out"))
    return Axis(maximum(start, 0), where(is_last, call.integer(name), start + length), *strides)


def tiles(call: Invocation, size: int = 1) -> Iterator[Tile]:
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
        in_lines = reduce(operator.or_, (call.integer("method") == method for method in _IN_LINES))
        line_mask = where(in_lines, CACHE_LINE - 1, 0)
        row_lead, column_lead = ((x.value.to(I64) & line_mask) // size for x in (source, out))
        yield Tile(
            source.value,
            out.value,
            _tile_axis(call, "rows", row, row_lead),
            _tile_axis(call, "columns", column, column_lead),
        )
