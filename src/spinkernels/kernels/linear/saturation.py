"""Exact products of whole bytes with `vpmaddubsw`, which saturates.

It adds two neighbouring products in int16. A weight can be 255, so that is safe only where the
token's two integers add up to at most 128 in magnitude. In a rotated token, all but one to three
pairs in a hundred do. So the microkernel gets a copy of the token without the second integer of the
other pairs. Those remainders are listed, and multiplied afterwards.
"""

from collections.abc import Sequence
from typing import TypeVar

from ...simd import dots, memory
from ...simd.control import Variable, loop, when
from ...simd.elements import I16, I32, I64, U8
from ...simd.kernel import Invocation
from ...simd.program import features, target
from ...simd.rows import Row, Span
from ...simd.target import Features
from ...simd.values import Index, Value, any_lane, as_value, constant, maximum, where
from .layout import GROUP, LINE, QUAD, QUADS, TOKEN_GROUPS, has_corrections, token_group_bytes

_LARGEST_SAFE_SUM = 128
# A remainder is two int32: where its quad's line lies in a panel, and the quad.
_REMAINDER_BYTES = 8

_Size = TypeVar("_Size", int, Value)


def could_saturate(cpu: Features, bits: int) -> bool:
    return bits == 8 and has_corrections(cpu) and not cpu.vnni


def saturating_dot(totals: Value, unsigned: Value, signed: Value) -> Value:
    """`vpdpbusd`, for tokens from `SafeTokens`."""
    ones = constant(1, I16, target().lanes(I16))
    return totals + dots.pmaddwd(dots.vpmaddubsw(unsigned, signed), ones)


def safe_token_bytes(record_bytes: _Size, groups: _Size) -> _Size:
    """Whole cache lines, since a record is and the groups are even in number."""
    return record_bytes + groups * (QUADS * _REMAINDER_BYTES)


class SafeTokens:
    """A block's tokens in spare scratch.

    Each is laid out like its record, and its list of remainders follows. In place of the record's
    scale, it has that list's length in bytes.
    """

    def __init__(self, call: Invocation) -> None:
        self._call, self._first = call, Variable(as_value(-1))
        self._record_bytes, self._groups = call.integer("token_bytes"), call.integer("groups")

    def address(self, token: Index) -> Value:
        pitch = safe_token_bytes(self._record_bytes, self._groups)
        return self._call.spare.advance((token - self._first.value) * pitch)

    def prepare(self, first: Value, stop: Value) -> None:
        """For the block of tokens from `first` to `stop`, unless it is there already."""
        with when(self._first.value != first):
            self._first.value = first
            for token in loop(first, stop):
                record = self._call.address("tokens").advance(token * self._record_bytes)
                self._split(record, self.address(token))

    def _split(self, record: Value, copy: Value) -> None:
        remainders, listed = copy.advance(self._record_bytes), Variable(as_value(0))
        for group in loop(0, self._groups):
            offset = TOKEN_GROUPS + group * token_group_bytes(features())
            pairs = memory.load(record.advance(offset), I16, GROUP // 2)
            firsts, seconds = pairs << 8 >> 8, pairs >> 8
            is_unsafe = maximum(firsts + seconds, -(firsts + seconds)) > _LARGEST_SAFE_SUM
            taken = where(is_unsafe, seconds << 8, 0)
            memory.store(copy.advance(offset), pairs - taken)
            with when(any_lane(is_unsafe)):
                for quad in range(QUADS):
                    # Without a branch: each is stored, and the list grows unless it is zero.
                    remainder, place = (
                        taken.view(I32).lane(quad),
                        remainders.advance(listed.value),
                    )
                    memory.store(place, as_value((group * QUADS + quad) * LINE).to(I32))
                    memory.store(place.advance(1, I32), remainder)
                    listed.value += (remainder != 0).to(I64) * _REMAINDER_BYTES
        memory.store(copy, listed.value)

    def add_remainders(self, token: Index, panels: Sequence[Value], sums: Row) -> None:
        """To a token's `sums`, which are for the rows of these panels of codes."""
        copy, lanes = self.address(token), target().lanes(I32)
        lines = [panel.advance(at) for panel in panels for at in range(0, LINE, lanes * QUAD)]
        spans = [Span(index * lanes, lanes) for index in range(len(lines))]
        totals = [Variable(sums[span]) for span in spans]
        for at in loop(0, memory.load(copy, I64), _REMAINDER_BYTES):
            place = copy.advance(self._record_bytes + at)
            offset, quad = (memory.load(place.advance(word, I32), I32) for word in (0, 1))
            for total, line in zip(totals, lines, strict=True):
                codes = memory.load(line.advance(offset.to(I64)), U8, lanes * QUAD)
                total.value = saturating_dot(total.value, codes, quad.splat(lanes))
        for span, total in zip(spans, totals, strict=True):
            sums[span] = total.value
