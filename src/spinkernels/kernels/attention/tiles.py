"""The loops of attention, over tiles of queries and blocks of the cache.

The blocks are dealt out to `STRANDS` running softmaxes, which are merged at the end, as in
Flash-Decoding (Dao et al., 2023). So threads can share one head, and their number changes no bit.
"""

import operator
from dataclasses import dataclass

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import F32, I8, I64
from ...simd.functions import exp_of_negated
from ...simd.kernel import Invocation
from ...simd.program import Effort, program, target
from ...simd.rows import Row, Span, vectors
from ...simd.target import CACHE_LINE
from ...simd.values import (
    Index,
    Value,
    as_value,
    concatenate,
    constant,
    fma,
    maximum,
    minimum,
    reduce,
    where,
)
from .blocks import Queries, Strand
from .fetching import Fetcher
from .pages import BLOCK, VALUE_MULTIPLE, Contents, Page, row_of_token

STRANDS = 4
#: With fewer, a long context waits for the outer caches. More would overfill the first-level one.
MOST_BANDS = 4
# Below every score, but finite, so that the difference of two is never NaN.
_LOWEST = -3e38


@dataclass(frozen=True)
class Attend:
    """out = softmax(q·kᵀ / √head size)·v, over the last "window" positions up to each token's own.

    Each of the cache's "heads" serves "sharing" queries of every token. An item is a tile of "tile"
    such queries, which fetch each page once between them.
    """

    page: Page
    #: The rows that are multiplied together. "tile" is up to `MOST_BANDS` of them.
    band: int
    #: Whether there is one token. A tile is then one band, and its pages come from memory.
    is_alone: bool
    #: Whether an item is one strand of a tile. Each tile then has `tile_bytes` of the output
    #: "tiles", which begin as zeros, and the thread that finishes its last strand merges them.
    shares_tiles: bool = False

    @property
    def rows(self) -> int:
        """The most in a tile."""
        return self.band * (1 if self.is_alone else MOST_BANDS)

    @property
    def strand_floats(self) -> int:
        """For each row its totals, its sums by lane and its largest score, in whole cache lines."""
        floats = self.rows * (self.page.width + VALUE_MULTIPLE + 1)
        return floats + -floats % (CACHE_LINE // F32.size)

    @property
    def tile_bytes(self) -> int:
        """A line that counts the finished strands, and then the strands.

        The count is never reset: every call leaves it at a multiple of `STRANDS`.
        """
        return CACHE_LINE + STRANDS * self.strand_floats * F32.size

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        for item in loop(call.begin, call.end):
            if self.shares_tiles:
                number, turn = item // STRANDS, item % STRANDS
                state = call.address("tiles").advance(number * self.tile_bytes)
                tile = _Tile(self, call, number, state)
                tile.attend(turn, turn + 1)
                finished = memory.atomic("add", state, 1) + 1
                with when(finished % STRANDS == 0):
                    tile.merge()
            else:
                tile = _Tile(self, call, item, call.scratch(I8, self.tile_bytes).address)
                tile.attend(0, STRANDS)
                tile.merge()


class _Tile:
    def __init__(self, kernel: Attend, call: Invocation, number: Index, state: Value) -> None:
        self.kernel, self.page, self.call, self.state = kernel, kernel.page, call, state
        band, self.lanes = kernel.band, target().lanes(F32)
        size = band if kernel.is_alone else call.integer("tile")
        count = call.integer("count") * call.integer("sharing")
        tiles = (count + (size - 1)) // size
        self.head, first = number // tiles, number % tiles * size
        self.next_tiles_head = self.head + (first + size >= count).to(I64)
        self.bands = 1 if kernel.is_alone else (minimum(count - first, size) + (band - 1)) // band
        self.queries = Queries(call, self.page, band, kernel.rows, self.bands * band)
        self.offsets = call.scratch(I64, kernel.rows)
        for row in loop(0, self.queries.rows):
            # A short last band repeats its last query.
            self._start_row(row, minimum(first + row, count - 1))

    def attend(self, first_turn: Index, stop_turn: Index) -> None:
        """The strands take their turns in the order of their first blocks."""
        positions = self.queries.positions
        first_block = maximum(positions[0] + 1 - self.call.integer("window"), 0) // BLOCK
        blocks = positions[self.queries.rows - 1] // BLOCK + 1
        for first in map(as_value, loop(first_block + first_turn, first_block + stop_turn)):
            strand = self._strand(first % STRANDS)
            self._clear(strand)
            # These only say which page to prefetch.
            has_next_strand = minimum(first_block + STRANDS, blocks) > first + 1
            afterwards = where(has_next_strand, first + 1, first_block)
            for block in loop(first, blocks, STRANDS):
                goes_on = blocks > block + STRANDS
                next_head = where(goes_on | has_next_strand, self.head, self.next_tiles_head)
                next_block = where(goes_on, block + STRANDS, afterwards)
                self._add_block(strand, block, self.page.contents(self.call, next_block, next_head))

    def _add_block(self, strand: Strand, block: Index, upcoming: Contents) -> None:
        contents = self.page.contents(self.call, block, self.head)
        ahead = Fetcher(self.page, upcoming, self.bands, from_memory=self.kernel.is_alone)
        self.queries.add_block(strand, block, contents, ahead)
        if self.kernel.is_alone:
            ahead.finish()

    def _strand(self, number: Index) -> Strand:
        floats, rows = self.kernel.strand_floats, self.kernel.rows
        room = Row(self.state.advance(CACHE_LINE).advance(number * floats, F32), F32, floats, F32)
        totals, sums = rows * self.page.width, rows * self.lanes
        return Strand(room.part(0, totals), room.part(totals, sums), room.part(totals + sums, rows))

    def _start_row(self, row: Index, query: Value) -> None:
        call, size, sharing = self.call, self.page.head_size, self.call.integer("sharing")
        token = query // sharing
        offset = (row_of_token(call, self.head, token) * sharing + query % sharing) * size
        self.offsets[row] = offset
        q = Row(call.address("q").advance(offset, F32), F32, size, F32)
        self.queries.put(row, q, memory.load(call.address("position"), I64) + token)

    def _clear(self, strand: Strand) -> None:
        for row in loop(0, self.queries.rows):
            for zeroed, width in (strand.totals, self.page.width), (strand.sums, self.lanes):
                zeroed[Span(row * width, width)] = constant(0, F32, width)
            strand.largest[row] = constant(_LOWEST, F32)

    def merge(self) -> None:
        """A strand that a row has no score in adds an exact zero."""
        strands = [self._strand(number) for number in range(STRANDS)]
        for row in loop(0, self.queries.rows):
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
