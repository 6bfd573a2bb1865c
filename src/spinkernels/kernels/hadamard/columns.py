"""The transform with one independent problem in each lane, so that no butterfly shuffles.

A strip of columns is gathered into scratch, transformed there, and scattered to the result. That
serves an axis that is not the last, and rows whose Sylvester factor is narrower than a vector.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import loop, when
from ...simd.convert import convert
from ...simd.elements import I64, Element
from ...simd.kernel import Invocation
from ...simd.program import features, target, tuning
from ...simd.rows import Row, Span, vectors
from ...simd.shuffles import transpose_squares
from ...simd.streaming import prefetch_stream_ends, stream
from ...simd.target import CACHE_LINE
from ...simd.tuning import Tuning
from ...simd.values import Index, Value, as_value, concatenate, maximum, minimum, where
from ..pipeline import Scope, scoped
from .butterflies import Butterflies, powers_of_two
from .rows import HadamardRows
from .transform import ButterflyPass, Pass, Transform, base_pass, unpadded_radices

# A strip should fit the second-level cache, yet read several cache lines from each row.
_STRIP_BYTES = 1024 * 1024
_NARROWEST_STRIP, _WIDEST_STRIP = 32, 256
#: A strip is stored past the caches only if it takes at least this much of each row.
STREAMED_STRIP_BYTES = 4 * CACHE_LINE
# Rows that are far apart defeat the hardware's prefetcher.
_NEAR_ROW_BYTES = 1024
_OUTPUT_ROWS_AHEAD = 2


class _Strip:
    """Scratch for `columns` problems side by side, and the passes over it."""

    def __init__(
        self, call: Invocation, transform: Transform, compute: Element, columns: int
    ) -> None:
        self.transform, self.compute = transform, compute
        element = transform.work_type(compute)
        lanes = target().lanes(element)
        stages = (powers_of_two(1, radix) for radix in unpadded_radices(transform.power))
        self._passes: list[Pass] = [
            *(ButterflyPass(Butterflies(each, [], each), lanes) for each in stages),
            *base_pass(call, transform, element, columns),
        ]
        self.columns = columns
        self._work = call.scratch(element, transform.length * columns)
        self._scale = transform.entry_scale(call.real(scoped(0, "scale")), compute)
        self._signs = call.address(scoped(0, "signs")) if transform.signs else None

    def index_in(self, slot: Index) -> Index:
        """The element that a slot holds.

        The passes take a slot's bits from low to high, so the nth bit stands for the nth stage.
        """
        moves: dict[int, int] = defaultdict(int)
        for bit, stage in enumerate(self.transform.stages):
            moves[stage.bit_length() - 1 - bit] |= 1 << bit
        index = slot & (moves.pop(0, 0) | -self.transform.power)
        for shift, mask in moves.items():
            index += (slot & mask) << shift if shift > 0 else (slot & mask) >> -shift
        return index

    def _signed(self, value: Value, side: str, position: Index) -> Value:
        if self._signs is None or self.transform.signs != side:
            return value
        return value * memory.load(self._signs.advance(position, self.compute), self.compute)

    def put(self, slot: Index, column: Index, value: Value, position: Index) -> None:
        """Fill a slot of some columns. `position` is its element's place on the whole axis."""
        value = self._signed(value, "input", position)
        value = value if self._scale is None else value * self._scale
        self._work[Span(slot * self.columns + column, value.width)] = value.to(self._work.element)

    def get(self, slot: Index, column: Index, width: int, position: Index) -> Value:
        total = self._work[Span(slot * self.columns + column, width)]
        return self._signed(self.transform.finish(total), "output", position)

    def run(
        self,
        used: Index,
        gather: Callable[[Index], None] | None = None,
        scatter: Callable[[Index], None] | None = None,
    ) -> None:
        """Transform the first `used` columns, moving each slot in and out while it is hot."""

        def finish_block(passes: Sequence[Pass], start: Index, size: int) -> None:
            if not passes:
                if gather:
                    gather(start)
                return
            *earlier, last = passes
            stride = size // last.radix
            for part in loop(0, last.radix):
                finish_block(earlier, start + part * stride, stride)
            for first in loop(start, start + stride):
                for column in loop(0, used, last.width):
                    self._apply(last, first * self.columns + column, stride * self.columns)
                if scatter and size == self.transform.length:
                    for part in loop(0, last.radix):
                        scatter(first + part * stride)

        finish_block(self._passes, 0, self.transform.length)
        if scatter and not self._passes:
            scatter(0)

    def _apply(self, step: Pass, first: Index, stride: int) -> None:
        def span(part: Index) -> Span:
            return Span(first + part * stride, step.width)

        step.apply(
            lambda part: self._work[span(part)],
            lambda part, value: self._work.__setitem__(span(part), value),
        )


def strip_width(column_bytes: int, element: Element, inner: int, tuning: Tuning) -> int:
    """For an array of `inner` columns, each of which takes `column_bytes` in scratch."""
    fitting = 1 << max(_STRIP_BYTES // column_bytes, 1).bit_length() - 1
    streamed = STREAMED_STRIP_BYTES // element.size
    # A single wide strip would leave a second thread with nothing to do.
    if inner >= 2 * streamed and streamed * column_bytes <= tuning.widened_strip_bytes:
        fitting = max(fitting, streamed)
    return min(max(fitting, _NARROWEST_STRIP), _WIDEST_STRIP)


@dataclass(frozen=True)
class HadamardColumns:
    """Transforms the middle axis of (outer, length, "inner"). An item is one strip.

    Arguments: "inner", "strips" in it, "scale", and "blocks", the transforms on the user's axis.
    With "streams", results are written past the caches.
    """

    transform: Transform
    element: Element
    compute: Element
    #: The columns in a strip.
    width: int

    def emit(self, call: Invocation) -> None:
        strip = _Strip(call, self.transform, self.compute, self.width)
        inner, strips = call.integer("inner"), call.integer("strips")
        streams = (call.integer("streams") != 0) & features().streams_stores
        staged = call.scratch(self.element, strip.columns).address
        # Streamed strips meet at cache lines, for which "strips" counts one more.
        misalignment = call.address("out").to(I64) & where(streams, CACHE_LINE - 1, 0)
        for item in loop(call.begin, call.end):
            start = as_value(item) % strips * strip.columns - misalignment // self.element.size
            first, stop = maximum(start, 0), minimum(start + strip.columns, inner)
            with when(first < stop):
                self._emit_strip(call, strip, item // strips, first, stop - first, streams, staged)
        with when(streams):
            memory.finish_streaming()

    def _emit_strip(
        self,
        call: Invocation,
        strip: _Strip,
        outer: Value,
        first_column: Value,
        used: Value,
        streams: Value,
        staged: Value,
    ) -> None:
        length, used_bytes = self.transform.length, used * self.element.size
        first_position = outer % call.integer("blocks") * length
        loaded_type = self.transform.loaded_type(self.compute)

        def address(name: str, index: Index) -> Value:
            offset = (outer * length + index) * call.integer("inner") + first_column
            return call.address(name).advance(offset, self.element)

        def prefetch(name: str, slot: Index) -> None:
            with when(call.integer("inner") * self.element.size > _NEAR_ROW_BYTES):
                start = address(name, strip.index_in(slot))
                for offset in loop(-(start.to(I64) & CACHE_LINE - 1), used_bytes, CACHE_LINE):
                    memory.prefetch(start.advance(offset), cache_level=2)

        def gather(slot: Index) -> None:
            prefetch("x", slot + tuning().strip_rows_ahead)
            index = strip.index_in(slot)
            x = Row(address("x", index), self.element, used, loaded_type)
            for i in vectors(x, unroll=2, in_order=True):
                strip.put(slot, i.start, x[i], first_position + index)

        def scatter(slot: Index) -> None:
            with when(~streams):
                prefetch("out", slot + _OUTPUT_ROWS_AHEAD)
            index = strip.index_in(slot)
            destination, position = address("out", index), first_position + index
            is_whole_lines = streams & ((destination.to(I64) | used_bytes) % CACHE_LINE == 0)
            with when(is_whole_lines):
                line = CACHE_LINE // self.element.size
                for column in loop(0, used, line):
                    result = convert(strip.get(slot, column, line, position), self.element)
                    memory.store_past_caches(destination.advance(column, self.element), result)
            with when(~is_whole_lines):
                out = Row(where(streams, staged, destination), self.element, used, loaded_type)
                for i in vectors(out, unroll=2, in_order=True):
                    out[i] = strip.get(slot, i.start, i.width, position)
                with when(streams):
                    coming = address("out", strip.index_in(slot + _OUTPUT_ROWS_AHEAD))
                    prefetch_stream_ends(coming, used_bytes)
                    stream(staged, destination, used_bytes)

        strip.run(used, gather, scatter)


@dataclass(frozen=True)
class HadamardLongColumns:
    """A few columns, so long that a strip would dwarf the array. Each becomes a row in scratch.

    An item is a column. Arguments: the axis's "length" in elements, "inner" columns, and "scale".
    """

    stage: HadamardRows
    element: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        length, inner, parts = call.integer("length"), call.integer("inner"), self.stage.parts
        row = replace(call.scratch(self.element, length), compute=self.compute)

        def places(name: str, item: Value) -> Iterator[tuple[Value, Value]]:
            first = item // inner * inner * length + item % inner * parts
            for index in loop(0, length, parts):
                yield call.address(name).advance(first + index * inner, self.element), row.at(index)

        for item in map(as_value, loop(call.begin, call.end)):
            for far, near in places("x", item):
                memory.store(near, memory.load(far, self.element, parts))
            scope = Scope(call, 0, item, self.compute, [], [], writes_scratch=True)
            self.stage.emit(scope, [row], row)
            for far, near in places("out", item):
                memory.store(far, memory.load(near, self.element, parts))


@dataclass(frozen=True)
class HadamardNarrowRows:
    """Rows of a length like 12 or 56, turned into columns a few at a time. An item is a row."""

    transform: Transform
    element: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        length, loaded_type = self.transform.length, self.transform.loaded_type(self.compute)
        batch = max(4, target().lanes(loaded_type))
        strip = _Strip(call, self.transform, self.compute, batch)
        x, out = (Row(call.address(n), self.element, length, loaded_type) for n in ("x", "out"))
        for first in loop(call.begin, call.end, batch):
            # A last, short batch repeats its final row.
            starts = [minimum(first + row, call.end - 1) * length for row in range(batch)]
            # With so few stages none waits, and every element is in the slot of its own index.
            for index in loop(0, length, 4):
                quads = [x[Span(start + index, 4)] for start in starts]
                rows = [concatenate(quads[row::4]) for row in range(4)]
                for offset, column in enumerate(transpose_squares(rows)):
                    strip.put(index + offset, 0, column, 0)
            strip.run(batch)
            for index in loop(0, length, 4):
                columns = [strip.get(index + offset, 0, batch, 0) for offset in range(4)]
                for row, vector in enumerate(transpose_squares(columns)):
                    for start, quad in zip(starts[row::4], vector.split(4), strict=True):
                        out[Span(start + index, 4)] = quad
