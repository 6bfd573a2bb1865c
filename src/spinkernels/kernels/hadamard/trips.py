"""A few stages of the transform between whole rows, in one trip through them.

The rows are taken in narrow strips. A strip's first pass reads the input and its last one writes
the result. Both prefetch the next strip, so that memory is never idle.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import I64, Element
from ...simd.kernel import Invocation
from ...simd.program import features
from ...simd.rows import Row, Span, vectors
from ...simd.target import CACHE_LINE
from ...simd.values import Index, Value, as_value, maximum, minimum
from ..pipeline import scoped
from .butterflies import Butterflies, powers_of_two

# Stores that miss the first-level cache wait for one another, and prefetches do not.
_RESULT_BYTES_AHEAD = 2 * CACHE_LINE


@dataclass(frozen=True)
class HadamardTrip:
    """Sylvester's H on the middle axis of (outer, `length`, "inner"). An item is one strip.

    "inner" must fill whole cache lines. Strips meet at the result's lines, for which "strips"
    counts one more. With "streams", a result that is not in place is stored past the caches.
    """

    #: Of one or two passes.
    radices: tuple[int, ...]
    element: Element
    compute: Element
    #: The columns in a strip.
    width: int

    @property
    def length(self) -> int:
        return math.prod(self.radices)

    def emit(self, call: Invocation) -> None:
        inner, strips, size = call.integer("inner"), call.integer("strips"), self.element.size
        out = call.address("out").to(I64)
        is_apart = (out != call.address("x").to(I64)) & (out % size == 0)
        streams = (call.integer("streams") != 0) & is_apart & features().streams_stores

        def bounds(item: Value) -> tuple[Value, Value]:
            """The strip's first element, and its number of columns."""
            start = item % strips * self.width - (out & CACHE_LINE - 1) // size
            first, stop = maximum(start, 0), minimum(start + self.width, inner)
            return item // strips * self.length * inner + first, stop - first

        for item in map(as_value, loop(call.begin, call.end)):
            first, used = bounds(item)
            with when(used > 0):
                strip = _Strip(self, call, first, used, bounds(item + 1)[0])
                strip.emit(streams & ((out + first * size) % CACHE_LINE == 0))
        with when(streams):
            memory.finish_streaming()


class _Strip:
    def __init__(
        self, trip: HadamardTrip, call: Invocation, first: Value, used: Value, upcoming: Value
    ) -> None:
        self._trip, self._pitch = trip, call.integer("inner")
        self._line = CACHE_LINE // trip.element.size
        self._scale = call.real(scoped(0, "scale")).to(trip.compute)
        self._x, self._out, self._upcoming = (
            Row(call.address(name).advance(at, trip.element), trip.element, used, trip.compute)
            for name, at in (("x", first), ("out", first), ("x", upcoming))
        )
        self._work = call.scratch(trip.compute, (len(trip.radices) - 1) * trip.length * trip.width)

    def emit(self, streams: Value) -> None:
        *earlier, last = self._trip.radices
        for radix in earlier:
            for group in loop(0, last):
                self._pass(radix, group * radix, 1, group * radix // 2, self._read, self._keep)
        load, stride = self._kept if earlier else self._read, self._trip.length // last
        for chosen, store in (streams, self._stream), (~streams, self._write):
            with when(chosen):
                for row in loop(0, stride):
                    fetched = (self._trip.length * len(earlier) + row * last) // 2
                    self._pass(last, row, stride, fetched, load, store)

    def _pass(
        self,
        radix: int,
        first_row: Index,
        stride: int,
        fetched: Index,
        load: Callable[[Index, Span], Value],
        store: Callable[[Index, Span, Value], None],
    ) -> None:
        """Combine `radix` rows, and prefetch this pass's share of them after the `fetched` ones."""
        stages = powers_of_two(1, radix)
        rows = [first_row + part * stride for part in range(radix)]
        for i in vectors(self._x, unroll=max(self._line // self._x.lanes, 1), in_order=True):
            for later in range(radix // len(self._trip.radices)):
                ahead = self._upcoming.at((fetched + later) * self._pitch + i.start)
                memory.prefetch(ahead, cache_level=2)
            totals = Butterflies(stages, [], stages)([load(row, i) for row in rows])
            for row, total in zip(rows, totals, strict=True):
                store(row, i, total)

    def _read(self, row: Index, i: Span) -> Value:
        return self._x[i.shifted(row * self._pitch)] * self._scale

    def _keep(self, row: Index, i: Span, total: Value) -> None:
        self._work[Span(row * self._trip.width + i.start, i.width)] = total

    def _kept(self, row: Index, i: Span) -> Value:
        return self._work[Span(row * self._trip.width + i.start, i.width)]

    def _write(self, row: Index, i: Span, total: Value) -> None:
        place = i.shifted(row * self._pitch)
        self._out[place] = total
        memory.prefetch(self._out.at(place.start).advance(_RESULT_BYTES_AHEAD))

    def _stream(self, row: Index, i: Span, total: Value) -> None:
        is_whole_line = i.mask is None and i.width >= self._line
        replace(self._out, bypasses_caches=is_whole_line)[i.shifted(row * self._pitch)] = total
