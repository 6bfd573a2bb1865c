"""Several passes in one trip through memory, which reads and writes at an even pace throughout.

A panel of rows takes its first pass on the way into scratch, and its last on the way out. Each step
writes out part of the panel before, and puts part of this one in the lines that it has just freed.
So there is one panel of scratch, which crosses the second-level cache's bus once each way. Any
passes between those two follow as soon as their rows are in, while they are still near.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ...simd import memory
from ...simd.control import Variable, loop, when
from ...simd.elements import I64, Element
from ...simd.kernel import Invocation
from ...simd.program import target, tuning
from ...simd.rows import Row, Span, first_lanes
from ...simd.target import CACHE_LINE
from ...simd.values import Index, Value, as_value, maximum, minimum, where
from ..pipeline import scoped
from .butterflies import across_vectors
from .strip import padded_place
from .trips import store_totals, streams_result

# In a taller panel, the slots that a pass combines would compete for cache sets. Passes take
# every 16th or 256th, so a line after each such block moves the next into another set.
_MOST_UNPADDED_ROWS, _PADDED_BLOCKS = 64, (16, 256)


class Panel:
    """Scratch for the rows that passes of these radices combine, laid out by `padded_place`."""

    def __init__(
        self,
        call: Invocation,
        radices: Sequence[int],
        compute: Element,
        pitch: int,
        padded: Sequence[int] = (),
    ) -> None:
        self._first, self._last, self._pitch = radices[0], radices[-1], pitch
        self._place = partial(padded_place, pitch=pitch, padded=padded, element=compute)
        count = math.prod(radices)
        self._rows = call.scratch(compute, self._place(count))
        self._bits, self._rotation = count.bit_length() - 1, Variable(as_value(0))

    def items(self, call: Invocation) -> Iterator[tuple[Value, Value, Value]]:
        """Each item and one more, with whether it follows one, and whether it is one itself."""
        for item in map(as_value, loop(call.begin, call.end + 1)):
            yield item, item > call.begin, item < call.end
            rotation = self._rotation.value + (self._last.bit_length() - 1)
            self._rotation.value = rotation % self._bits

    def slots(self, step: Index) -> list[Row]:
        """For the rows that this step's first pass combines.

        Until then they hold the earlier panel's rows for `first // last` last passes, one after
        another. That is so because a slot is its row's index, rotated a little more for each panel.
        """
        return self.rows(step * self._first, self._first, 1)

    def rows(self, start: Index, count: int, stride: int) -> list[Row]:
        slots = (self._rotated(as_value(start + i * stride)) for i in range(count))
        return [self._rows.part(self._place(slot), self._pitch) for slot in slots]

    def _rotated(self, row: Value) -> Value:
        twice = row | (row << self._bits)
        return (twice >> self._rotation.value) & ((1 << self._bits) - 1)


class _Strip(NamedTuple):
    """Its elements in a row, counted from the array's start: whole lines, and a part of one."""

    start: Value
    length: Value
    end_start: Value
    end_length: Value


@dataclass(frozen=True)
class RollingColumns:
    """As `HadamardTrip`, but with two passes or more. A row has at least two "strips"."""

    #: The first is at least as wide as the last.
    radices: tuple[int, ...]
    element: Element
    compute: Element
    width: int

    def emit(self, call: Invocation) -> None:
        (first, *_, last), line = self.radices, CACHE_LINE // self.element.size
        length = math.prod(self.radices)
        padded = _PADDED_BLOCKS if length > _MOST_UNPADDED_ROWS else ()
        panel = Panel(call, self.radices, self.compute, self.width + line, padded)
        inner = call.integer("inner")
        streams = streams_result(call, self.element, even_in_place=tuning().streams_trips_in_place)
        x, out = (Row(call.address(n), self.element, 0, self.compute) for n in ("x", "out"))
        scale = call.real(scoped(0, "scale")).to(self.compute)

        def read(slots: Sequence[Row], at: Span, place: Span, ahead: Value | None) -> None:
            places = [place.shifted(part * inner) for part in range(first)]
            totals = across_vectors([x[i] * scale for i in places])
            for slot, i, total in zip(slots, places, totals, strict=True):
                slot[at] = total
                if ahead is not None:
                    memory.prefetch(x.at(i.start + ahead), cache_level=2)

        def write(slots: Sequence[Row], at: Span, place: Span) -> None:
            for group in range(first // last):
                totals = across_vectors([slot[at] for slot in slots[group * last :][:last]])
                places = [
                    place.shifted(row * inner) for row in range(group, length, length // last)
                ]
                store_totals(out, places, totals, streams)

        for item, follows, is_real in panel.items(call):
            earlier, strip, following = (self._strip(call, item + n) for n in (-1, 0, 1))
            written, taken = where(follows, earlier.length, 0), where(is_real, strip.length, 0)
            for step in map(as_value, loop(0, steps := length // first)):
                slots, group = panel.slots(step), step * first * inner
                into = step * (first // last) * inner
                ahead = where(
                    step < steps - 1, first * inner, following.start - strip.start - group
                )
                for column in map(as_value, loop(0, maximum(written, taken), line)):
                    at = Span(column, line)
                    with when(column < written, likely=True):
                        write(slots, at, at.shifted(earlier.start + into))
                    with when(column < taken, likely=True):
                        read(slots, at, at.shifted(strip.start + group), ahead)
                # Where the input is aligned differently, its rows reach into one line more.
                with when(x.at(strip.start).to(I64) % CACHE_LINE != 0):
                    for row in loop(step * first, (step + 1) * first):
                        end = strip.start + row * inner + (self.width - 1)
                        memory.prefetch(x.at(end + ahead), cache_level=2)
                with when(follows & (earlier.end_length > 0), likely=False):
                    write(slots, Span(self.width, line), _end(earlier, line).shifted(into))
                with when(is_real & (strip.end_length > 0), likely=False):
                    read(slots, Span(self.width, line), _end(strip, line).shifted(group), None)
                with when(is_real):
                    self._middle_passes(panel, (step + 1) * first, strip)
        with when(streams):
            memory.finish_streaming()

    def _middle_passes(self, panel: Panel, filled: Value, strip: _Strip) -> None:
        """Those whose rows are all in, now that so many are."""
        stride, lanes = self.radices[0], target().lanes(self.compute)
        used = where(strip.end_length > 0, self.width + strip.end_length, strip.length)
        for radix in self.radices[1:-1]:
            block = stride * radix
            with when(filled % block == 0):
                for start in loop(filled - block, filled - block + stride):
                    slots = panel.rows(start, radix, stride)
                    for at in (Span(column, lanes) for column in loop(0, used, lanes)):
                        totals = across_vectors([slot[at] for slot in slots])
                        for slot, total in zip(slots, totals, strict=True):
                            slot[at] = total
            stride = block

    def _strip(self, call: Invocation, item: Value) -> _Strip:
        """Strips meet at the result's lines. The first and the last take what that leaves."""
        inner, strips, size = call.integer("inner"), call.integer("strips"), self.element.size
        head = (-call.address("out").to(I64) & CACHE_LINE - 1) // size
        origin, number = item // strips * math.prod(self.radices) * inner, item % strips
        start = head + number * self.width
        used = minimum(inner - start, self.width)
        whole = used & -(CACHE_LINE // size)
        end = where(number == 0, 0, start + whole), where(number == 0, head, used - whole)
        return _Strip(origin + start, whole, origin + end[0], end[1])


def _end(strip: _Strip, line: int) -> Span:
    return Span(strip.end_start, line, first_lanes(strip.end_length, line))
