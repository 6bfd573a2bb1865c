"""Where the bytes of a weight and of a token lie.

A weight's layout is its stored form, and every target reads it as it is. docs/formats.md draws it.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...simd import dots, memory
from ...simd.elements import I32, U8, U16
from ...simd.program import features
from ...simd.target import Features
from ...simd.values import Index, Value, as_value, concatenate

#: Rows that are interleaved. A line of 64 bytes holds a quad of columns from each.
PANEL = 16
QUAD = 4
LINE = PANEL * QUAD
#: Columns that share a scale. A panel's group takes as many lines as a code has bits.
GROUP = 32
QUADS = GROUP // QUAD
#: Two groups' scales share a byte, so the columns are a multiple of this.
COLUMN_MULTIPLE = 2 * GROUP
#: For each width of code, the largest group scale whose product with any code fits int8.
LARGEST_SCALE = {4: 16, 5: 8, 8: 1}
#: Up to here a sum of products of int8 fits int32.
MOST_COLUMNS = 1 << 17

BOTH_BYTES, EACH_BYTE = 0x0101, 0x01010101


class Piece(NamedTuple):
    """Some of a code's bits: `byte >> shift & mask`, of a byte in one of the group's lines."""

    line: int
    shift: int
    mask: int


#: For each width and each quad, where its codes lie, from their lowest bits up.
PIECES = {
    4: [[Piece(quad // 2, quad % 2 * 4, 0x0F)] for quad in range(QUADS)],
    # Five quads come out in one instruction each. The other three fill the bits that are left.
    5: [
        *([Piece(quad, 0, 0x1F)] for quad in range(5)),
        [Piece(0, 5, 0x07), Piece(3, 2, 0x18)],
        [Piece(1, 5, 0x07), Piece(4, 2, 0x18)],
        [Piece(2, 5, 0x07), Piece(3, 4, 0x08), Piece(4, 3, 0x10)],
    ],
    8: [[Piece(quad, 0, 0xFF)] for quad in range(QUADS)],
}

#: A token's record starts with its scale and the sum of its integers. Its groups follow.
TOKEN_SCALE, TOKEN_SUM, TOKEN_GROUPS = 0, 8, 64
#: With AVX2 or better, a group's integers are followed by a word for each of these widths:
#: what the codes' offset adds to the group's products, negated. With VNNI it is one int32. Without,
#: it is two int16, for the first and the second pair in every quad.
CORRECTIONS = {4: GROUP, 5: GROUP + 4}


def code_offset(bits: int) -> int:
    """Codes are stored unsigned, with this added."""
    return 1 << bits - 1


def has_corrections(cpu: Features) -> bool:
    return cpu.family == "x86" and cpu.vector_bytes > 16


def token_group_bytes(cpu: Features) -> int:
    return GROUP + has_corrections(cpu) * 4 * len(CORRECTIONS)


def token_bytes(columns: int, cpu: Features) -> int:
    """An odd number of lines, so that a tile's tokens fall in different cache sets."""
    used = TOKEN_GROUPS + columns // GROUP * token_group_bytes(cpu)
    return (-(-used // LINE) | 1) * LINE


class PackedGroup:
    """One group of one panel. Each method gives a register for every few rows."""

    def __init__(self, bits: int, codes: Value, scales: Value, group: Index) -> None:
        """`codes` and `scales` are where the panel's begin."""
        self.bits = bits
        self.address = codes.advance(group * (bits * LINE))
        self._scales, self._group = scales, group

    def line(self, index: int) -> list[Value]:
        width = features().vector_bytes
        starts = range(index * LINE, (index + 1) * LINE, width)
        return [memory.load(self.address.advance(start), U16, width // 2) for start in starts]

    def codes(self, quad: int) -> list[Value]:
        """Unsigned bytes, two to a 16-bit lane, since x86 cannot shift or multiply single bytes."""
        pieces = PIECES[self.bits][quad]
        join = _joined_in_bytes if features().family == "arm" else _joined
        lines = (self.line(piece.line) for piece in pieces)
        return [join(pieces, registers) for registers in zip(*lines, strict=True)]

    def scales(self) -> list[Value]:
        """Each row's scale, as int32."""
        lanes = features().vector_bytes // QUAD
        pair = self._scales.advance(self._group // 2 * PANEL)
        if features().family == "arm":
            both = memory.load(pair, U8, PANEL) >> as_value(self._group % 2 * 4).to(U8).splat(PANEL)
            # Unpinned, LLVM widens first, and then needs a mask for each register.
            scales = memory.pinned((both & LARGEST_SCALE[self.bits] - 1) + 1)
            halves = map(memory.pinned, scales.to(U16).split(2 * lanes))
            return [part for half in halves for part in half.to(I32).split(lanes)]
        shift = as_value(self._group % 2 * 4).to(I32).splat(lanes)
        stored = (memory.load(pair.advance(at), U8, lanes).to(I32) for at in range(0, PANEL, lanes))
        return [(both >> shift & LARGEST_SCALE[self.bits] - 1) + 1 for both in stored]

    def scale_pairs(self) -> list[Value]:
        """Each row's scale, in both 16-bit halves of its lane."""
        if features().vector_bytes != 2 * PANEL:
            return [(scale | scale << 16).view(U16) for scale in self.scales()]
        # All the rows are decoded at once, in both halves of a register, since a byte shuffle stays
        # in its half. Unpinned, LLVM would work on one half and then have to copy it.
        pair = memory.load(self._scales.advance(self._group // 2 * PANEL), I32, PANEL // 4)
        twice = memory.pinned(concatenate([pair, pair]))
        stored = (twice >> as_value(self._group % 2 * 4).to(I32).splat(twice.width)).view(U8)
        scales = memory.pinned((stored & LARGEST_SCALE[self.bits] - 1) + 1)
        # Four rows fill half a register, and take their scales from the copy in that half.
        sources = [row + row // 4 % 2 * PANEL for row in range(PANEL)]
        zeros, a_zero = scales * 0, scales.width
        spread = (byte for source in sources for byte in (source, a_zero, source, a_zero))
        return scales.shuffle(spread, zeros).view(U16).split(PANEL)


def _joined(pieces: Sequence[Piece], registers: Sequence[Value]) -> Value:
    pairs = zip(pieces, registers, strict=True)
    return reduce(operator.or_, (x >> piece.shift & piece.mask * BOTH_BYTES for piece, x in pairs))


def _joined_in_bytes(pieces: Sequence[Piece], registers: Sequence[Value]) -> Value:
    """Arm shifts single bytes, and can insert as it does so. That leaves little to mask."""
    if len(pieces) == 1:
        return (registers[0].view(U8) >> pieces[0].shift & pieces[0].mask).view(U16)
    # The code grows down from the top of the byte.
    code, bits = None, 0
    for piece, register in zip(pieces[::-1], registers[::-1], strict=True):
        at_top = register.view(U8) << 8 - piece.shift - piece.mask.bit_length()
        code = at_top if code is None else dots.sri(code, at_top, bits)
        bits += piece.mask.bit_count()
    assert code is not None
    return (code >> 8 - bits).view(U16)
