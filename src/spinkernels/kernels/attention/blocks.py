"""Adding one page to the running softmaxes of a tile of queries.

A masked score adds an exact zero. Each stage is finished for all the tile's rows before the next
begins, so that nothing waits for one row's maximum or square root.
"""

import math
import operator
from collections.abc import Callable, Iterator
from copy import copy
from typing import NamedTuple

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import F16, F32, I16, I32, I64
from ...simd.functions import exp_of_negated
from ...simd.kernel import Invocation
from ...simd.program import target
from ...simd.rows import UNROLL, Row, Span, vectors
from ...simd.values import Index, Value, clamp, constant, fma, fold, maximum, reduce_each, where
from .fetching import Fetcher
from .integers import SMALLEST_SQUARE, rounded, step_by_length, step_for
from .pages import BLOCK, Contents, Page
from .products import multiply

_WHOLE = Span(0, BLOCK)


class Strand(NamedTuple):
    """A running softmax for each row of a tile."""

    totals: Row
    sums: Row
    largest: Row


class Queries:
    """One head's `rows` of a tile, whole bands and at most `room`, with scratch for one block."""

    def __init__(
        self, call: Invocation, page: Page, band: int, room: int, rows: Index, heads: int
    ) -> None:
        """There is space for so many `heads`, whose rows have the same positions. See `of`."""
        self.rows, self._band, self._lanes = rows, band, target().lanes(F32)
        self._page, self._window = page, call.integer("window")
        self.positions = call.scratch(I64, room)
        self._queries = call.scratch(I16 if page.is_paired else F32, heads * room * page.head_size)
        self._query_steps, self._room = call.scratch(F32, heads * room), room
        self._scores = call.scratch(F32, room * BLOCK)
        self._weights = call.scratch(I16, room * BLOCK) if page.is_paired else self._scores
        #: For each row, a vector that is still to be reduced.
        self._by_lane = call.scratch(F32, room * self._lanes)
        #: What each row's totals so far are multiplied by, as a block is added.
        self._decays = call.scratch(F32, room)
        self._weight_steps, self._inverse_steps = call.scratch(F32, room), call.scratch(F32, room)

    def of(self, member: Index) -> "Queries":
        """Those of the tile's head number `member`."""
        own, room, size = copy(self), self._room, self._page.head_size
        own._queries = self._queries.part(member * (room * size), room * size)
        own._query_steps = self._query_steps.part(member * room, room)
        return own

    def put(self, row: Index, q: Row, position: Value) -> None:
        size, self.positions[row] = self._page.head_size, position
        own = self._queries.part(row * size, size)
        if self._page.is_paired:
            step = step_by_length(q)
            self._query_steps[row], inverse = step * size**-0.5, 1.0 / step
        for i in vectors(q, unroll=1):
            own[i] = rounded(q[i], inverse, I16) if self._page.is_paired else q[i] * size**-0.5

    def add_block(self, strand: Strand, block: Index, contents: Contents, ahead: Fetcher) -> None:
        self._score(block, contents, ahead)
        ahead.fetch_steps()
        self._find_largest(strand, block)
        ahead.during_pause()
        self._soften(strand, contents.value_steps)
        ahead.during_pause()
        if self._page.is_paired:
            self._round_weights()
        self._add_values(strand, block, contents.values, ahead)

    def _bands(
        self, matrix: Row, width: int, block: Index
    ) -> Iterator[tuple[Index, list[Row], Value]]:
        """Each one's first row, its rows of `matrix`, and how many of the positions it sees."""
        for first in loop(0, self.rows, self._band):
            rows = [matrix.part((first + row) * width, width) for row in range(self._band)]
            newest = self.positions[first + (self._band - 1)] - block * BLOCK
            yield first, rows, clamp(newest + 1, 0, BLOCK)

    def _reduced(self, combine: Callable[[Value, Value], Value]) -> Iterator[tuple[Span, Value]]:
        """For each band, its rows and what their lanes combine to."""
        for first in loop(0, self.rows, self._band):
            rows = self._by_lane[Span(first * self._lanes, self._band * self._lanes)]
            yield Span(first, self._band), reduce_each(rows, self._band, combine)

    def _score(self, block: Index, contents: Contents, ahead: Fetcher) -> None:
        """Scores that a band does not see keep whatever the scratch held, until they are masked."""
        size = self._page.head_size
        for first, queries, seen in self._bands(self._queries, size, block):
            for row, i, scores in multiply(queries, contents.keys, size, seen, ahead):
                if self._page.has_steps:
                    scores *= contents.key_steps[i]
                if self._page.is_paired:
                    scores *= self._query_steps[first + row]
                self._scores[i.shifted((first + row) * BLOCK)] = scores

    def _find_largest(self, strand: Strand, block: Index) -> None:
        """Mask the scores, and find each row's largest so far and its decay."""
        lanes = self._lanes
        for row in loop(0, self.rows):
            scores = self._scores.part(row * BLOCK, BLOCK)
            newest = self.positions[row] - block * BLOCK
            expired = newest - self._window
            with when((newest < BLOCK - 1) | (expired >= 0)):
                slots = constant(range(BLOCK), I32)
                high, low = (clamp(end, -1, BLOCK).to(I32) for end in (newest, expired))
                scores[_WHOLE] = where((slots <= high) & (slots > low), scores[_WHOLE], -math.inf)
            self._by_lane[Span(row * lanes, lanes)] = fold(scores[_WHOLE], maximum, lanes)
        for i, in_block in self._reduced(maximum):
            before = strand.largest[i]
            largest = strand.largest[i] = maximum(in_block, before)
            self._decays[i] = exp_of_negated(largest - before)

    def _soften(self, strand: Strand, value_steps: Row) -> None:
        """Turn the scores into weights, relative to each row's largest."""
        page, lanes = self._page, self._lanes
        for row in loop(0, self.rows):
            scores, own = self._scores.part(row * BLOCK, BLOCK), Span(row * lanes, lanes)
            largest, total = strand.largest[row], strand.sums[own] * self._decays[row]
            squares = constant(SMALLEST_SQUARE, F32, lanes)
            # More vectors at once would spill.
            for i in (Span(at, UNROLL * lanes) for at in range(0, BLOCK, UNROLL * lanes)):
                weights = exp_of_negated(largest - scores[i], F16 if page.is_paired else F32)
                total = memory.in_order(sum(weights.split(lanes), total))
                weights = scores[i] = weights * value_steps[i] if page.has_steps else weights
                for part in weights.split(lanes):
                    squares = fma(part, part, squares)
            strand.sums[own] = total
            if page.is_paired:
                self._by_lane[own] = squares

    def _round_weights(self) -> None:
        for i, squares in self._reduced(operator.add):
            steps = self._weight_steps[i] = step_for(squares)
            self._inverse_steps[i] = 1.0 / steps
        for row in loop(0, self.rows):
            i = _WHOLE.shifted(row * BLOCK)
            self._weights[i] = rounded(self._scores[i], self._inverse_steps[row], I16)

    def _add_values(self, strand: Strand, block: Index, values: Row, ahead: Fetcher) -> None:
        width = self._page.width
        for first, weights, seen in self._bands(self._weights, BLOCK, block):
            for row, i, total in multiply(weights, values, seen, width, ahead):
                if self._page.is_paired:
                    total *= self._weight_steps[first + row]
                place = i.shifted((first + row) * width)
                strand.totals[place] = fma(strand.totals[place], self._decays[first + row], total)
