"""Rows of elements in memory, and the loop that walks them a vector at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import memory
from .control import Variable, loop, when
from .convert import convert, join_pairs, split_pairs
from .elements import BF16, F16, F32, I32, I64, Element
from .program import features, target, tuning
from .values import Index, Value, any_lane, as_value, constant, fma, fold, maximum, reduce, where

#: The vectors in a step of most loops.
UNROLL = 4
_LONG_ROW = 1024


class Span(NamedTuple):
    """The elements of a row that one load or store covers."""

    start: Index
    width: int
    #: In a row's tail, the lanes that exist.
    mask: Value | None = None
    #: The lanes hold the even elements and then the odd ones, the cheap order for bfloat16.
    paired: bool = False

    def shifted(self, distance: Index) -> Span:
        return self._replace(start=self.start + distance)

    def mirrored(self, length: Index) -> Span:
        """As far from the row's end as this is from its start. The tail becomes the head."""
        return self._replace(start=length - self.start - self.width if self.mask is None else 0)

    def halved(self) -> Span:
        """The same place in a row that has one element for every two of this one's."""
        mask = None if self.mask is None else self.mask.shuffle(range(0, self.width, 2))
        return Span(self.start // 2, self.width // 2, mask)


@dataclass(frozen=True, eq=False)
class Row:
    """Indexing loads and widens to `compute`; assigning rounds to `element` and stores."""

    address: Value
    element: Element
    length: Index
    compute: Element
    #: See `convert.join_pairs`.
    short_nans: bool = False
    #: Whether spans are stored by `memory.store_past_caches`. They must be whole and aligned.
    bypasses_caches: bool = False

    @property
    def lanes(self) -> int:
        return target().lanes(self.compute)

    def at(self, index: Index) -> Value:
        return self.address.advance(index, self.element)

    def part(self, start: Index, length: Index) -> Row:
        return replace(self, address=self.at(start), length=length)

    def __getitem__(self, place: Span | Index) -> Value:
        if not isinstance(place, Span):
            return convert(memory.load(self.at(place), self.element), self.compute)
        stored = memory.load(self.at(place.start), self.element, place.width, place.mask)
        return convert(split_pairs(stored) if place.paired else stored, self.compute)

    def __setitem__(self, place: Span | Index, value: Value) -> None:
        if not isinstance(place, Span):
            memory.store(self.at(place), convert(value, self.element))
            return
        is_whole = place.mask is None and not (place.paired or self.bypasses_caches)
        if tuning().narrows_into_memory and self.element == F16 and is_whole:
            for index, part in enumerate(value.split(min(self.lanes, value.width))):
                memory.store(self.at(place.start + index * part.width), convert(part, F16))
            return
        if place.paired:
            stored = join_pairs(value, self.element, short_nans=self.short_nans)
        else:
            stored = convert(value, self.element)
        if self.bypasses_caches:
            memory.store_past_caches(self.at(place.start), stored)
        else:
            memory.store(self.at(place.start), stored, place.mask)


def stack_row(element: Element, length: int) -> Row:
    """Uninitialised, on a cache line."""
    return Row(memory.stack_lines(length * element.size), element, length, element)


def first_lanes(count: Index, lanes: int) -> Value:
    """A mask that holds in the first `count` of so many lanes."""
    return constant(range(lanes), I32) < as_value(count).to(I32)


def can_pair(*rows: Row) -> bool:
    """Whether an unrolled span of these rows may be `paired`."""
    return all((row.element, row.compute) == (BF16, F32) for row in rows)


def vectors(*rows: Row | None, unroll: int = UNROLL, in_order: bool = False) -> Iterator[Span]:
    """Cover rows of one length: `unroll` vectors at a time, then singly, then a masked tail.

    The Python body runs once for each of the three. An unrolled span is one wide vector, which
    LLVM splits into independent registers. Lanes may be paired, unless they are needed `in_order`.
    """
    present = [row for row in rows if row is not None]
    length, lanes = present[0].length, present[0].lanes
    paired = not in_order and can_pair(*present)
    done: Index = 0
    for width in dict.fromkeys([unroll * lanes, lanes]):
        stop = length - length % width
        for start in loop(done, stop, width):
            yield Span(start, width, paired=paired and width > lanes)
        done = stop
    left = length % lanes
    if isinstance(left, Value) or left:
        with when(as_value(left) > 0):
            yield Span(done, lanes, first_lanes(left, lanes))


def clear(row: Row) -> None:
    for i in vectors(row, unroll=1):
        row[i] = constant(0, row.compute, i.width)


def single_vectors(span: Span, lanes: int) -> Iterator[Span]:
    """An unrolled span, for a loop that has registers left for only one vector at a time."""
    for at in range(0, span.width, lanes):
        memory.forget_loads()
        yield span.shifted(at)._replace(width=lanes)


def vectors_aligned_to(out: Row, *inputs: Row | None) -> Iterator[Span]:
    """Like `vectors`, but a long row starts with a short head, after which stores are aligned.

    That saves a tenth of the time of a loop that does little but load and store.
    """
    if not tuning().aligns_stores:
        yield from vectors(out, *inputs)
        return
    to_boundary = (-out.address.to(I64) & (features().vector_bytes - 1)) // out.element.size
    head = where(as_value(out.length) >= _LONG_ROW, to_boundary, 0)
    # A loop over the two parts, so that their code is emitted once.
    for is_rest in loop((head == 0).to(I64), 2):
        length = where(as_value(is_rest) == 0, head, out.length - head)
        for span in vectors(out.part(0, length), *inputs):
            yield span.shifted(head * is_rest)


class Accumulator:
    """A running sum or maximum over the spans of `vectors`, kept apart for each lane."""

    def __init__(
        self,
        element: Element,
        combine: Callable[[Value, Value], Value],
        unroll: int = UNROLL,
        lanes: int | None = None,
    ) -> None:
        self._combine = combine
        self._lanes = lanes or target().lanes(element)
        self._totals = {
            width: Variable(constant(0, element, width))
            for width in dict.fromkeys([unroll * self._lanes, self._lanes])
        }

    def _update(self, span: Span, step: Callable[[Value], Value]) -> None:
        total = self._totals[span.width]
        stepped = step(total.value)
        total.value = stepped if span.mask is None else where(span.mask, stepped, total.value)

    def add(self, span: Span, value: Value) -> None:
        self._update(span, lambda total: self._combine(total, value))

    def add_product(self, span: Span, a: Value, b: Value) -> None:
        self._update(span, lambda total: fma(a, b, total))

    def any_lane_above(self, limit: Value) -> Value:
        """Among the lanes of the unrolled spans."""
        widest = self._totals[max(self._totals)].value
        return any_lane(fold(widest, maximum, self._lanes) > limit)

    def result(self) -> Value:
        return reduce(self.by_lane(), self._combine)

    def by_lane(self) -> Value:
        vector, *others = (fold(t.value, self._combine, self._lanes) for t in self._totals.values())
        for other in others:
            vector = self._combine(vector, other)
        return vector
