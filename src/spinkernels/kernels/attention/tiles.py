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
from .pages import BLOCK, VALUE_MULTIPLE, Page, row_of_token

STRANDS = 4
#: With fewer, a long context waits for the outer caches. More would overfill the first-level one.
MOST_BANDS = 4
#: A block's pages adjoin, and memory gives a run of several a tenth to a fifth faster than one.
MOST_HEADS = 8
# Below every score, but finite, so that the difference of two is never NaN.
_LOWEST = -3e38


@dataclass(frozen=True)
class Attend:
    """out = softmax(q·kᵀ / √head size)·v, over the last "window" positions up to each token's own.

    Each of the cache's "heads" serves "sharing" queries of every token. An item is a tile of "tile"
    such queries, which fetch each page once between them. The heads are cut into nearly equal
    "groups" of up to `MOST_HEADS`, and a tile has the same queries for each member of one group.
    """

    page: Page
    #: The rows that are multiplied together. "tile" is up to `MOST_BANDS` of them.
    band: int
    #: Whether there is one token. A tile is then one band, and its pages come from memory.
    is_alone: bool
    #: Whether an item is one strand of a tile of one head. Each tile then has `tile_bytes` of the
    #: output "tiles", which begin as zeros. The thread that finishes its last strand merges them.
    shares_tiles: bool = False

    @property
    def rows(self) -> int:
        """The most for one head of a tile."""
        return self.band * (1 if self.is_alone else MOST_BANDS)

    @property
    def most_members(self) -> int:
        """The most heads in a tile."""
        return 1 if self.shares_tiles else MOST_HEADS

    @property
    def strand_floats(self) -> int:
        """For each row its totals, its sums by lane and its largest score, in whole cache lines."""
        floats = self.rows * (self.page.width + VALUE_MULTIPLE + 1)
        return floats + -floats % (CACHE_LINE // F32.size)

    @property
    def tile_bytes(self) -> int:
        """A line that counts the finished strands, and then each head's strands.

        The count is never reset: every call leaves it at a multiple of `STRANDS`.
        """
        return CACHE_LINE + self.most_members * STRANDS * self.strand_floats * F32.size

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        for item in loop(call.begin, call.end):
            if self.shares_tiles:
                number, turn = item // STRANDS, item % STRANDS
                state = call.address("tiles").advance(number * self.tile_bytes)
                tile = _Tile(self, call, number, state)
                tile.attend(turn, turn + 1, STRANDS)
                finished = memory.atomic("add", state, 1) + 1
                with when(finished % STRANDS == 0):
                    tile.merge()
            else:
                tile = _Tile(self, call, item, call.scratch(I8, self.tile_bytes).address)
                # One token reads in memory's order. A larger tile keeps one strand in the cache.
                stride = 1 if self.is_alone else STRANDS
                tile.attend(0, stride, stride)
                tile.merge()


class _Tile:
    def __init__(self, kernel: Attend, call: Invocation, number: Index, state: Value) -> None:
        self.kernel, self.page, self.call, self.state = kernel, kernel.page, call, state
        band, self.lanes = kernel.band, target().lanes(F32)
        size = band if kernel.is_alone else call.integer("tile")
        self.all_queries = call.integer("count") * call.integer("sharing")
        tiles = (self.all_queries + (size - 1)) // size
        group, self.first = number // tiles, number % tiles * size
        self.members: Index = 1
        if kernel.shares_tiles:
            self.head, stop = group, group + 1
        else:
            heads, groups = call.integer("heads"), call.integer("groups")
            self.head, stop = group * heads // groups, (group + 1) * heads // groups
            self.members = stop - self.head
        self.next_tiles_head = where(self.first + size >= self.all_queries, stop, self.head)
        rows = minimum(self.all_queries - self.first, size)
        self.bands = 1 if kernel.is_alone else (rows + (band - 1)) // band
        self.queries = Queries(
            call, self.page, band, kernel.rows, self.bands * band, kernel.most_members
        )
        position = memory.load(call.address("position"), I64)
        for member in loop(0, self.members):
            for row in loop(0, self.queries.rows):
                token, q = self._row_of("q", member, row)
                self.queries.of(member).put(row, q, position + token)

    def attend(self, first_turn: Index, stop_turn: Index, stride: int) -> None:
        """Turn n takes the nth block that the tile sees, and every `stride`th from there."""
        positions = self.queries.positions
        first_block = maximum(positions[0] + 1 - self.call.integer("window"), 0) // BLOCK
        blocks = positions[self.queries.rows - 1] // BLOCK + 1
        for first in map(as_value, loop(first_block + first_turn, first_block + stop_turn)):
            for block in loop(first, first + STRANDS, stride):
                for member in loop(0, self.members):
                    self._clear(self._strand(member, block % STRANDS))
            # These only say which page to prefetch.
            has_next_turn = minimum(first_block + stride, blocks) > first + 1
            afterwards = where(has_next_turn, first + 1, first_block)
            for block in loop(first, blocks, stride):
                goes_on = blocks > block + stride
                next_head = where(goes_on | has_next_turn, self.head, self.next_tiles_head)
                self._add_block(block, where(goes_on, block + stride, afterwards), next_head)

    def _add_block(self, block: Index, next_block: Value, next_head: Value) -> None:
        for member in loop(0, self.members):
            head, is_last = self.head + member, as_value(member + 1) == self.members
            following = where(is_last, next_block, block), where(is_last, next_head, head + 1)
            upcoming = self.page.contents(self.call, *following)
            ahead = Fetcher(self.page, upcoming, self.bands, from_memory=self.kernel.is_alone)
            contents = self.page.contents(self.call, block, head)
            strand = self._strand(member, block % STRANDS)
            self.queries.of(member).add_block(strand, block, contents, ahead)
            if self.kernel.is_alone:
                ahead.finish()

    def _strand(self, member: Index, number: Index) -> Strand:
        floats, rows = self.kernel.strand_floats, self.kernel.rows
        start = self.state.advance(CACHE_LINE).advance((member * STRANDS + number) * floats, F32)
        room, totals, sums = Row(start, F32, floats, F32), rows * self.page.width, rows * self.lanes
        return Strand(room.part(0, totals), room.part(totals, sums), room.part(totals + sums, rows))

    def _row_of(self, name: str, member: Index, row: Index) -> tuple[Value, Row]:
        """A row's token, and its part of an operand. A short last band repeats its last query."""
        call, size, sharing = self.call, self.page.head_size, self.call.integer("sharing")
        query = minimum(self.first + row, self.all_queries - 1)
        token = query // sharing
        offset = (row_of_token(call, self.head + member, token) * sharing + query % sharing) * size
        return token, Row(call.address(name).advance(offset, F32), F32, size, F32)

    def _clear(self, strand: Strand) -> None:
        for row in loop(0, self.queries.rows):
            for zeroed, width in (strand.totals, self.page.width), (strand.sums, self.lanes):
                zeroed[Span(row * width, width)] = constant(0, F32, width)
            strand.largest[row] = constant(_LOWEST, F32)

    def merge(self) -> None:
        for member in loop(0, self.members):
            strands = [self._strand(member, number) for number in range(STRANDS)]
            for row in loop(0, self.queries.rows):
                self._merge_row(strands, row, self._row_of("out", member, row)[1])

    def _merge_row(self, strands: list[Strand], row: Index, out: Row) -> None:
        """A strand that the row has no score in adds an exact zero."""
        largest = concatenate([strand.largest[Span(row, 1)] for strand in strands])
        shares = exp_of_negated(reduce(largest, maximum) - largest)

        def merged(parts: list[Value]) -> Value:
            total = constant(0, F32, parts[0].width)
            for number, part in enumerate(parts):
                total = fma(part, shares.shuffle([number] * part.width), total)
            return total

        sums = merged([strand.sums[Span(row * self.lanes, self.lanes)] for strand in strands])
        scale = 1.0 / reduce(sums, operator.add)
        for i in vectors(out, unroll=1):
            place = i.shifted(row * self.page.width)
            out[i] = merged([strand.totals[place] for strand in strands]) * scale
