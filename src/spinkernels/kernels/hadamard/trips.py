"""A few stages of the transform between whole rows, in one trip through them, without scratch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import I64, Element
from ...simd.kernel import Invocation
from ...simd.program import features
from ...simd.rows import Row, Span, vectors
from ...simd.target import CACHE_LINE
from ...simd.values import Value, as_value, maximum, minimum
from ..pipeline import scoped
from .butterflies import across_vectors

# Stores that miss the first-level cache wait for one another, and prefetches do not.
_RESULT_BYTES_AHEAD = CACHE_LINE


def streams_result(call: Invocation, element: Element, *, even_in_place: bool = False) -> Value:
    """Whether the argument "streams" asks for stores past the caches, and the result suits them."""
    out = call.address("out").to(I64)
    suits = ((out != call.address("x").to(I64)) | even_in_place) & (out % element.size == 0)
    return (call.integer("streams") != 0) & suits & features().streams_stores


def store_totals(out: Row, places: Sequence[Span], totals: Sequence[Value], streams: Value) -> None:
    """Unless the places are masked, they are aligned wherever `streams` holds."""
    may_stream = streams & (places[0].mask is None)
    with when(may_stream):
        for place, total in zip(places, totals, strict=True):
            replace(out, bypasses_caches=True)[place] = total
    with when(~may_stream):
        for place, total in zip(places, totals, strict=True):
            out[place] = total
            memory.prefetch(out.at(place.start).advance(_RESULT_BYTES_AHEAD))


@dataclass(frozen=True)
class HadamardTrip:
    """Sylvester's H on the middle axis of (outer, `length`, "inner"). An item is one strip.

    "inner" must fill whole cache lines. Strips meet at multiples of their width in the result's
    memory, for which "strips" counts one more.
    """

    #: Two passes are for a later trip. They work in "out" alone, and leave out "scale".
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
        out, streams = call.address("out").to(I64), streams_result(call, self.element)

        def bounds(item: Value) -> tuple[Value, Value]:
            """The strip's first element, and its number of columns."""
            start = item % strips * self.width - out % (self.width * size) // size
            first, stop = maximum(start, 0), minimum(start + self.width, inner)
            return item // strips * self.length * inner + first, stop - first

        def rows(name: str, first: Value, used: Value) -> Row:
            return Row(
                call.address(name).advance(first, self.element), self.element, used, self.compute
            )

        for item in map(as_value, loop(call.begin, call.end)):
            first, used = bounds(item)
            with when(used > 0):
                if len(self.radices) > 1:
                    self._in_place(rows("out", first, used), inner)
                else:
                    x, result = rows("x", first, used), rows("out", first, used)
                    upcoming = rows("x", bounds(item + 1)[0], used)
                    is_streamed = streams & (result.address.to(I64) % CACHE_LINE == 0)
                    self._one_pass(call, x, result, upcoming, is_streamed)
        with when(streams):
            memory.finish_streaming()

    def _one_pass(self, call: Invocation, x: Row, out: Row, upcoming: Row, streams: Value) -> None:
        line, scale = CACHE_LINE // self.element.size, call.real(scoped(0, "scale"))
        starts = [row * call.integer("inner") for row in range(self.length)]
        for i in vectors(x, unroll=max(line // x.lanes, 1), in_order=True):
            places = [i.shifted(start) for start in starts]
            for place in places:
                memory.prefetch(upcoming.at(place.start), cache_level=2)
            totals = across_vectors([x[at] * scale.to(self.compute) for at in places])
            store_totals(out, places, totals, streams & (i.width >= line))

    def _in_place(self, strip: Row, inner: Value) -> None:
        """Prefetching gains next to nothing here: the rows compete for cache sets as it is."""
        first, last = self.radices
        for radix, groups, apart, stride in (first, last, first, 1), (last, first, 1, first):
            for group in loop(0, groups):
                starts = [(group * apart + part * stride) * inner for part in range(radix)]
                for i in vectors(strip, unroll=1):
                    totals = across_vectors([strip[i.shifted(start)] for start in starts])
                    for start, total in zip(starts, totals, strict=True):
                        strip[i.shifted(start)] = total
