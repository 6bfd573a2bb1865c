"""Causal attention over a cache of keys and values, with a running softmax (Dao et al., 2022).

The cache is an array of (blocks, heads) pages. A page holds `BLOCK` positions of one head. Its keys
are transposed, so that a vector of scores needs no sum across lanes. Blocks lie at fixed positions
and a masked score adds an exact zero, so a token's bits do not depend on what it is batched with.

The blocks are dealt out to `STRANDS` running softmaxes, which are merged at the end, as in
Flash-Decoding (Dao et al., 2023). So threads can share one head, and their number changes no bit.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from ..simd import memory
from ..simd.control import Variable, loop, when
from ..simd.elements import F16, F32, I8, I32, I64, Element
from ..simd.functions import exp_of_negated, rounding_constant
from ..simd.kernel import Invocation
from ..simd.program import Effort, features, program, target, tuning
from ..simd.rows import UNROLL, Row, Span, vectors
from ..simd.target import CACHE_LINE, PAGE_BYTES
from ..simd.values import (
    Index,
    Value,
    as_value,
    clamp,
    concatenate,
    constant,
    fma,
    maximum,
    minimum,
    reduce,
    where,
)
from .quantize import largest_magnitude

BLOCK = 64
STRANDS = 4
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


def _add_outer_product(totals: list[list[Variable]], left: Row, pitch: int, right: Row) -> None:
    """Of every `pitch`-th element of `left`, and the vectors of `right`.

    Whichever are fewer stay in registers. The others are loaded as their turns come.
    """
    rows, columns, lanes = len(totals), len(totals[0]), right.lanes
    factor = cache(lambda row: left[row * pitch])
    vector = cache(lambda column: right[Span(column * lanes, lanes)])
    cells = list(product(range(rows), range(columns)))
    if rows < columns:
        cells.sort(key=lambda cell: cell[1])
    for row, column in cells:
        total = totals[row][column]
        total.value = memory.in_order(fma(vector(column), factor(row), total.value))


class _Fetcher:
    """It is told of each few bytes read from one page, and prefetches as much of another."""

    def __init__(self, address: Value, nbytes: int, *, from_memory: bool) -> None:
        # The hardware needs some lines to pick a stream up, and must not have to stop in its tail.
        length = nbytes // _TAILED_STREAMS
        has_tails = from_memory and length >= PAGE_BYTES and length % (PAGE_BYTES // 2) == 0
        tail = tuning().page_tail_bytes * has_tails
        self._streams = _TAILED_STREAMS if tail else tuning().weight_streams if from_memory else 1
        self._address, self._nbytes, self._wanted = address, nbytes, nbytes - self._streams * tail
        self._fetched = Variable(as_value(0))

    def advance(self, bytes_read: int) -> None:
        size = bytes_read * self._wanted // self._nbytes
        for start in range(0, size, CACHE_LINE):
            self._prefetch(self._fetched.value + start)
        self._fetched.value += size

    def finish(self) -> None:
        """What is left if less than a whole page has been read."""
        for offset in loop(self._fetched.value, self._wanted, CACHE_LINE):
            self._prefetch(offset)

    def _prefetch(self, offset: Index) -> None:
        if (streams := self._streams) > 1:
            line = offset // CACHE_LINE
            offset = line % streams * (self._nbytes // streams) + line // streams * CACHE_LINE
        memory.prefetch(self._address.advance(offset), cache_level=tuning().page_cache_level)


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
    #: Whether an item is one strand of a tile. Each tile then has `tile_bytes` of the output
    #: "tiles", which begin as zeros, and the thread that finishes its last strand merges them.
    shares_tiles: bool = False

    @property
    def strand_floats(self) -> int:
        """For each row its totals, its sums by lane and its largest score, in whole cache lines."""
        floats = self.rows * (self.page.width + _VALUE_MULTIPLE + 1)
        return floats + -floats % (CACHE_LINE // F32.size)

    @property
    def tile_bytes(self) -> int:
        """A line that counts the finished strands, and then the strands.

        The count is never reset: every call leaves it at a multiple of `STRANDS`.
        """
        return CACHE_LINE + STRANDS * self.strand_floats * F32.size

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        _Tile(self, call).emit()


class _Strand(NamedTuple):
    """A running softmax for each row of a tile."""

    totals: Row
    sums: Row
    largest: Row


class _Tile:
    def __init__(self, kernel: Attend, call: Invocation) -> None:
        page, rows = self.page, self.rows = kernel.page, kernel.rows
        self.kernel, self.call, self.lanes = kernel, call, target().lanes(F32)
        self.queries = call.scratch(F32, rows * page.head_size)
        self.weights = call.scratch(F32, rows * BLOCK)
        #: What each row's totals so far are multiplied by, as a block is added.
        self.decays = call.scratch(F32, rows)
        self.positions, self.offsets = call.scratch(I64, rows), call.scratch(I64, rows)

    def emit(self) -> None:
        call, kernel = self.call, self.kernel
        for item in loop(call.begin, call.end):
            if kernel.shares_tiles:
                tile, turn = item // STRANDS, item % STRANDS
                state = call.address("tiles").advance(tile * kernel.tile_bytes)
                self._attend(tile, state, turn, turn + 1)
                finished = memory.atomic("add", state, 1) + 1
                with when(finished % STRANDS == 0):
                    self._merge(state)
            else:
                state = call.scratch(I8, kernel.tile_bytes).address
                self._attend(item, state, 0, STRANDS)
                self._merge(state)

    def _attend(self, tile: Index, state: Value, first_turn: Index, stop_turn: Index) -> None:
        """The strands take their turns in the order of their first blocks."""
        call, rows = self.call, self.rows
        queries = call.integer("count") * call.integer("sharing")
        tiles = (queries + (rows - 1)) // rows
        head, first_query = tile // tiles, tile % tiles * rows
        next_tiles_head = head + (first_query + rows >= queries).to(I64)
        for row in loop(0, rows):
            # A short last tile repeats its last query.
            self._start_row(row, head, minimum(first_query + row, queries - 1))
        earliest = maximum(self.positions[0] + 1 - call.integer("window"), 0)
        stop = self.positions[rows - 1] + 1
        first_block, blocks = earliest // BLOCK, (stop + (BLOCK - 1)) // BLOCK
        for first in map(as_value, loop(first_block + first_turn, first_block + stop_turn)):
            strand = self._strand(state, first % STRANDS)
            self._clear(strand)
            # These only say which page to prefetch.
            has_next_strand = minimum(first_block + STRANDS, blocks) > first + 1
            afterwards = where(has_next_strand, first + 1, first_block)
            for block in loop(first, blocks, STRANDS):
                goes_on = blocks > block + STRANDS
                next_head = where(goes_on | has_next_strand, head, next_tiles_head)
                following = where(goes_on, block + STRANDS, afterwards), next_head
                self._add_block(strand, block, head, stop, following)

    def _strand(self, state: Value, number: Index) -> _Strand:
        floats, rows = self.kernel.strand_floats, self.rows
        room = Row(state.advance(CACHE_LINE).advance(number * floats, F32), F32, floats, F32)
        totals, sums = rows * self.page.width, rows * self.lanes
        return _Strand(
            room.part(0, totals), room.part(totals, sums), room.part(totals + sums, rows)
        )

    def _start_row(self, row: Index, head: Value, query: Value) -> None:
        call, size, sharing = self.call, self.page.head_size, self.call.integer("sharing")
        token = query // sharing
        self.positions[row] = memory.load(call.address("position"), I64) + token
        offset = (_row_of_token(call, head, token) * sharing + query % sharing) * size
        self.offsets[row] = offset
        q = Row(call.address("q").advance(offset, F32), F32, size, F32)
        for i in vectors(q, unroll=1):
            self.queries[i.shifted(row * size)] = q[i] * size**-0.5

    def _clear(self, strand: _Strand) -> None:
        for zeroed in (strand.totals, strand.sums):
            for i in vectors(zeroed, unroll=1):
                zeroed[i] = constant(0, F32, i.width)
        strand.largest[Span(0, self.rows)] = constant(_LOWEST, F32, self.rows)

    def _merge(self, state: Value) -> None:
        """A strand that a row has no score in adds an exact zero."""
        strands = [self._strand(state, number) for number in range(STRANDS)]
        for row in loop(0, self.rows):
            largest = concatenate([strand.largest[Span(row, 1)] for strand in strands])
            shares = exp_of_negated(reduce(largest, maximum) - largest)

            def merged(parts: list[Value], shares: Value = shares) -> Value:
                total = constant(0, F32, parts[0].width)
                for number, part in enumerate(parts):
                    total = fma(part, shares.shuffle([number] * part.width), total)
                return total

            sums = merged([strand.sums[Span(row * self.lanes, self.lanes)] for strand in strands])
            scale = 1.0 / reduce(sums, operator.add)
            out = Row(self.call.address("out"), F32, 0, F32)
            out = out.part(self.offsets[row], self.page.head_size)
            for i in vectors(out, unroll=1):
                place = i.shifted(row * self.page.width)
                out[i] = merged([strand.totals[place] for strand in strands]) * scale

    def _add_block(
        self,
        strand: _Strand,
        block: Index,
        head: Value,
        stop: Value,
        following: tuple[Value, Value],
    ) -> None:
        """`following` is the block and head of the page that is read next."""
        page, filled = self.page, minimum(stop - block * BLOCK, BLOCK)
        keys, values, scales = page.parts(self.call, block, head)
        zero = constant(0, F32, self.lanes)
        next_page = page.parts(self.call, *following)[0].address
        ahead = _Fetcher(next_page, page.nbytes, from_memory=self.kernel.is_alone)

        def decayed(row: int, span: Span) -> Value:
            return strand.totals[span] * self.decays[row]

        size = page.head_size
        # Scores beyond `filled` keep whatever the scratch held, until the mask replaces them.
        self._multiply(self.weights, self.queries, keys, size, filled, ahead, lambda *_: zero)
        self._finish_scores(strand, block, scales)
        self._soften(strand, scales)
        self._multiply(strand.totals, self.weights, values, filled, page.width, ahead, decayed)
        if self.kernel.is_alone:
            ahead.finish()

    def _multiply(
        self,
        out: Row,
        left: Row,
        right: Row,
        depth: Index,
        wanted_columns: Index,
        ahead: _Fetcher,
        initial: Callable[[int, Span], Value],
    ) -> None:
        """out = initial + left·right. Columns that are not wanted may be left as they were."""
        assert isinstance(out.length, int)
        assert isinstance(left.length, int)
        columns, pitch, lanes = out.length // self.rows, left.length // self.rows, self.lanes
        # The totals, the fewer of a step's factors and vectors, and one of the others.
        needed = {n: n * self.rows + min(n, self.rows) + 1 for n in range(1, 9)}
        fitting = (n for n in needed if needed[n] <= features().registers)
        count = max(n for n in fitting if columns % (n * lanes) == 0)
        for start in loop(0, wanted_columns, count * lanes):
            spans = [Span(start + n * lanes, lanes) for n in range(count)]
            places = [[span.shifted(row * columns) for span in spans] for row in range(self.rows)]
            totals = [[Variable(initial(row, s)) for s in each] for row, each in enumerate(places)]
            for step in loop(0, depth):
                ahead.advance(count * lanes * right.element.size)
                part = right.part(step * columns + start, count * lanes)
                _add_outer_product(totals, left.part(step, left.length - step), pitch, part)
            for each, its_places in zip(totals, places, strict=True):
                for total, place in zip(each, its_places, strict=True):
                    out[place] = total.value

    def _finish_scores(self, strand: _Strand, block: Index, scales: Row) -> None:
        """Scale and mask them, and find each row's largest score so far and its decay."""
        whole, each_row = Span(0, BLOCK), Span(0, self.rows)
        for row in loop(0, self.rows):
            scores = self.weights.part(row * BLOCK, BLOCK)
            if self.page.element == I8:
                scores[whole] *= scales[whole]
            newest = self.positions[row] - block * BLOCK
            expired = newest - self.call.integer("window")
            with when((newest < BLOCK - 1) | (expired >= 0)):
                slots = constant(range(BLOCK), I32)
                high, low = (clamp(as_value(end), -1, BLOCK).to(I32) for end in (newest, expired))
                scores[whole] = where((slots <= high) & (slots > low), scores[whole], float("-inf"))
            before = strand.largest[row]
            largest = strand.largest[row] = maximum(reduce(scores[whole], maximum), before)
            self.decays[row] = largest - before
        self.decays[each_row] = exp_of_negated(self.decays[each_row])

    def _soften(self, strand: _Strand, scales: Row) -> None:
        """Turn the scores into weights, relative to each row's largest."""
        lanes = self.lanes
        for row in loop(0, self.rows):
            weights, sums = self.weights.part(row * BLOCK, BLOCK), Span(row * lanes, lanes)
            largest, total = strand.largest[row], strand.sums[sums] * self.decays[row]
            # More vectors at once would spill.
            for i in (Span(at, UNROLL * lanes) for at in range(0, BLOCK, UNROLL * lanes)):
                unscaled = exp_of_negated(largest - weights[i])
                total = memory.in_order(sum(unscaled.split(lanes), total))
                is_scaled = self.page.element == I8
                weights[i] = unscaled * scales[i.shifted(BLOCK)] if is_scaled else unscaled
            strand.sums[sums] = total
