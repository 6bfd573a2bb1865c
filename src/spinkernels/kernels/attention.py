"""Causal attention over a cache of keys and values, with a running softmax (Dao et al., 2022).

The cache is an array of (blocks, heads) pages. A page holds `BLOCK` positions of one head. Its keys
are transposed, so that a vector of scores needs no sum across lanes. Blocks lie at fixed positions
and a masked score adds an exact zero, so a token's bits do not depend on what it is batched with.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from ..simd import memory
from ..simd.control import Variable, loop, when
from ..simd.elements import F16, F32, I8, I32, I64, Element
from ..simd.functions import exp, rounding_constant
from ..simd.kernel import Invocation
from ..simd.program import Effort, features, program, target, tuning
from ..simd.rows import Row, Span, vectors
from ..simd.target import CACHE_LINE, PAGE_BYTES
from ..simd.values import (
    Index,
    Value,
    as_value,
    clamp,
    constant,
    fma,
    maximum,
    minimum,
    reduce,
    where,
)
from .quantize import largest_magnitude

BLOCK = 64
# Values are padded to a whole vector of the widest target.
_VALUE_MULTIPLE = 16
_LARGEST_FLOAT16 = 65504.0
# Below every score, but finite, so that the difference of two is never NaN.
_LOWEST = -3e38
# A page whose streams have tails is prefetched in this many. See `Tuning.page_tail_bytes`.
_TAILED_STREAMS = 4


@dataclass(frozen=True)
class Page:
    """Keys as (head size, BLOCK), values as (BLOCK, width), and for int8 their two BLOCK scales."""

    head_size: int
    element: Element

    @property
    def width(self) -> int:
        return self.head_size + -self.head_size % _VALUE_MULTIPLE

    @property
    def key_bytes(self) -> int:
        return BLOCK * self.head_size * self.element.size

    @property
    def nbytes(self) -> int:
        scales = 2 * BLOCK * F32.size if self.element == I8 else 0
        return self.key_bytes + BLOCK * self.width * self.element.size + scales

    def parts(self, call: Invocation, block: Index, head: Index) -> tuple[Row, Row, Row]:
        """The keys, the values and the scales."""
        start = call.address("cache").advance((block * call.integer("heads") + head) * self.nbytes)
        keys = Row(start, self.element, BLOCK * self.head_size, F32)
        values = keys.part(keys.length, BLOCK * self.width)
        return keys, values, Row(values.at(values.length), F32, 2 * BLOCK, F32)


def _row_of_token(call: Invocation, head: Index, token: Index) -> Value:
    """Its place in an array of (sequences, "count", "heads_each"). `head` counts through all."""
    each = call.integer("heads_each")
    return (head // each * call.integer("count") + token) * each + head % each


def _add_outer_product(
    totals: list[list[Variable]], factors: list[Value], vectors: list[Value]
) -> None:
    """LLVM keeps this order, so the shorter of the two lists is the one that stays in registers."""
    cells = list(product(range(len(factors)), range(len(vectors))))
    if len(factors) < len(vectors):
        cells.sort(key=lambda cell: cell[1])
    for row, column in cells:
        total = totals[row][column]
        total.value = fma(vectors[column], factors[row], total.value)


def _fetcher(address: Value, nbytes: int) -> Callable[[int], None]:
    """A function that is told of each few bytes read from one page, and prefetches another."""
    # The hardware needs some lines to pick a stream up, and must not have to stop within its tail.
    length = nbytes // _TAILED_STREAMS
    has_tails = length >= PAGE_BYTES and length % (PAGE_BYTES // 2) == 0
    tail = tuning().page_tail_bytes * has_tails
    streams = _TAILED_STREAMS if tail else tuning().weight_streams
    fetched = Variable(as_value(0))

    def fetch_ahead(bytes_read: int) -> None:
        size = bytes_read * (nbytes - streams * tail) // nbytes
        for start in range(0, size, CACHE_LINE):
            line = (fetched.value + start) // CACHE_LINE
            place = line % streams * (nbytes // streams) + line // streams * CACHE_LINE
            memory.prefetch(address.advance(place), cache_level=tuning().page_cache_level)
        fetched.value += size

    return fetch_ahead


@dataclass(frozen=True)
class Append:
    """Write "k" and "v" into "cache", from "position" on. An item is one head of one sequence."""

    page: Page

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        size, start = self.page.head_size, memory.load(call.address("position"), I64)
        key = call.scratch(self.page.element, size)
        for head in loop(call.begin, call.end):
            for token in loop(0, call.integer("count")):
                keys, values, scales = self.page.parts(call, (start + token) // BLOCK, head)
                slot, offset = (start + token) % BLOCK, _row_of_token(call, head, token) * size
                k, v = (Row(call.address(n).advance(offset, F32), F32, size, F32) for n in "kv")
                self._narrow(k, key, scales.part(slot, 1))
                self._narrow(
                    v, values.part(slot * self.page.width, size), scales.part(BLOCK + slot, 1)
                )
                for index in loop(0, size):
                    memory.store(
                        keys.at(index * BLOCK + slot), memory.load(key.at(index), key.element)
                    )

    def _narrow(self, x: Row, out: Row, scale: Row) -> None:
        if out.element != I8:
            limit = _LARGEST_FLOAT16 if out.element == F16 else float("inf")
            for i in vectors(x, unroll=1):
                out[i] = clamp(x[i], -limit, limit)
            return
        step = scale[0] = maximum(largest_magnitude(x) / 127, 1e-30)
        for i in vectors(x, unroll=1):
            out[i] = (x[i] / step + rounding_constant(F32)).signed_bits.to(I8)


@dataclass(frozen=True)
class Attend:
    """out = softmax(q·kᵀ / √head size)·v, over the last "window" positions up to each token's own.

    Each of the cache's "heads" serves "sharing" queries of every token. An item is a tile of `rows`
    such queries, which read each key once between them.
    """

    page: Page
    rows: int
    #: Whether there is one token. Nothing has then brought the pages into the cache.
    is_alone: bool

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        _Tile(self, call).emit()


class _Tile:
    def __init__(self, kernel: Attend, call: Invocation) -> None:
        page, rows = self.page, self.rows = kernel.page, kernel.rows
        self.is_alone, self.call, self.lanes = kernel.is_alone, call, target().lanes(F32)
        self.queries = call.scratch(F32, rows * page.head_size)
        self.weights = call.scratch(F32, rows * BLOCK)
        self.totals = call.scratch(F32, rows * page.width)
        #: The running softmax: each row's largest score, its sums by lane, and its last decay.
        self.largest, self.decays = call.scratch(F32, rows), call.scratch(F32, rows)
        self.sums = call.scratch(F32, rows * self.lanes)
        self.positions, self.offsets = call.scratch(I64, rows), call.scratch(I64, rows)

    def emit(self) -> None:
        call, rows = self.call, self.rows
        queries = call.integer("count") * call.integer("sharing")
        tiles = (queries + (rows - 1)) // rows
        for item in loop(call.begin, call.end):
            head, first = item // tiles, item % tiles * rows
            for row in loop(0, rows):
                # A short last tile repeats its last query.
                self._start_row(row, head, minimum(first + row, queries - 1))
            earliest = maximum(self.positions[0] + 1 - call.integer("window"), 0)
            stop = self.positions[rows - 1] + 1
            first_block, blocks = earliest // BLOCK, (stop + (BLOCK - 1)) // BLOCK
            for block in loop(first_block, blocks):
                is_last = blocks == block + 1
                following = where(is_last, first_block, block + 1), head + is_last.to(I64)
                self._add_block(block, head, minimum(stop - block * BLOCK, BLOCK), following)
            for row in loop(0, rows):
                self._finish_row(row)

    def _start_row(self, row: Index, head: Value, query: Value) -> None:
        call, size, sharing = self.call, self.page.head_size, self.call.integer("sharing")
        token = query // sharing
        self.positions[row] = memory.load(call.address("position"), I64) + token
        offset = (_row_of_token(call, head, token) * sharing + query % sharing) * size
        self.offsets[row] = offset
        q = Row(call.address("q").advance(offset, F32), F32, size, F32)
        for i in vectors(q, unroll=1):
            self.queries[i.shifted(row * size)] = q[i] * size**-0.5
        for i in vectors(self.totals.part(0, self.page.width), unroll=1):
            self.totals[i.shifted(row * self.page.width)] = constant(0, F32, i.width)
        self.largest[row] = constant(_LOWEST, F32)
        self.sums[Span(row * self.lanes, self.lanes)] = constant(0, F32, self.lanes)

    def _finish_row(self, row: Index) -> None:
        out = Row(self.call.address("out"), F32, 0, F32).part(
            self.offsets[row], self.page.head_size
        )
        share = 1.0 / reduce(self.sums[Span(row * self.lanes, self.lanes)], operator.add)
        for i in vectors(out, unroll=1):
            out[i] = self.totals[i.shifted(row * self.page.width)] * share

    def _add_block(
        self, block: Index, head: Value, filled: Value, following: tuple[Value, Value]
    ) -> None:
        """`following` is the block and head of the page that is read next."""
        page = self.page
        keys, values, scales = page.parts(self.call, block, head)
        zero = constant(0, F32, self.lanes)
        next_page = page.parts(self.call, *following)[0].address
        fetch_ahead = _fetcher(next_page, page.nbytes) if self.is_alone else lambda _: None

        def decayed(row: int, span: Span) -> Value:
            return self.totals[span] * self.decays[row]

        self._multiply(
            self.weights, self.queries, keys, page.head_size, fetch_ahead, lambda *_: zero
        )
        for row in loop(0, self.rows):
            self._soften(row, block, scales)
        self._multiply(self.totals, self.weights, values, filled, fetch_ahead, decayed)

    def _multiply(
        self,
        out: Row,
        left: Row,
        right: Row,
        depth: Index,
        fetch_ahead: Callable[[int], None],
        initial: Callable[[int, Span], Value],
    ) -> None:
        """out = initial + left·right."""
        assert isinstance(out.length, int)
        assert isinstance(left.length, int)
        columns, pitch, lanes = out.length // self.rows, left.length // self.rows, self.lanes
        # The totals, the fewer of a step's factors and vectors, and one of the others.
        needed = {n: n * self.rows + min(n, self.rows) + 1 for n in range(1, 9)}
        fitting = (n for n in needed if needed[n] <= features().registers)
        count = max(n for n in fitting if columns % (n * lanes) == 0)
        for start in loop(0, columns, count * lanes):
            spans = [Span(start + n * lanes, lanes) for n in range(count)]
            places = [[span.shifted(row * columns) for span in spans] for row in range(self.rows)]
            totals = [[Variable(initial(row, s)) for s in each] for row, each in enumerate(places)]
            for step in loop(0, depth):
                fetch_ahead(count * lanes * right.element.size)
                part = right.part(step * columns + start, count * lanes)
                loaded = [part[Span(n * lanes, lanes)] for n in range(count)]
                factors = [left[row * pitch + step] for row in range(self.rows)]
                _add_outer_product(totals, factors, loaded)
            for each, its_places in zip(totals, places, strict=True):
                for total, place in zip(each, its_places, strict=True):
                    out[place] = total.value

    def _soften(self, row: Index, block: Index, scales: Row) -> None:
        """Turn a row's scores into weights, relative to its largest score so far."""
        whole, is_int8 = Span(0, BLOCK), self.page.element == I8
        weights = self.weights.part(row * BLOCK, BLOCK)
        scores = Variable(weights[whole] * scales[whole] if is_int8 else weights[whole])
        newest = self.positions[row] - block * BLOCK
        expired = newest - self.call.integer("window")
        with when((newest < BLOCK - 1) | (expired >= 0)):
            slots = constant(range(BLOCK), I32)
            high, low = (clamp(as_value(end), -1, BLOCK).to(I32) for end in (newest, expired))
            scores.value = where((slots <= high) & (slots > low), scores.value, float("-inf"))
        before = self.largest[row]
        largest = self.largest[row] = maximum(reduce(scores.value, maximum), before)
        decay = self.decays[row] = exp(before - largest)
        unscaled, sums = exp(scores.value - largest), Span(row * self.lanes, self.lanes)
        total = self.sums[sums] * decay
        for part in unscaled.split(self.lanes):
            total += part
        self.sums[sums] = total
        weights[whole] = unscaled * scales[whole.shifted(BLOCK)] if is_int8 else unscaled
