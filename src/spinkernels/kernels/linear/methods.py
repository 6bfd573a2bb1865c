"""How each instruction set multiplies one group of a tile's weights by its tokens.

A method works in two halves. `operands` turns packed weights into registers, for each of a group's
`steps`; `accumulate` multiplies those by the tokens. For many tokens the operands are made once and
kept in scratch. Every method gives the same integers.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import TypeAlias

from ...simd import dots, memory
from ...simd.elements import I8, I16, I32, I64, U8, U16
from ...simd.program import features, target, tuning
from ...simd.target import Features
from ...simd.values import Value, constant
from .layout import BOTH_BYTES, CORRECTIONS, QUAD, QUADS, PackedGroup, code_offset, has_corrections
from .saturation import could_saturate, saturating_dot

#: A register of int32 for each token, and for each few rows.
Totals: TypeAlias = list[list[Value]]
Operands: TypeAlias = Callable[[int], list[Value]]
Instruction: TypeAlias = Callable[[Value, Value, Value], Value]

# With fewer totals than this, each dot instruction would wait for the one before it.
_INDEPENDENT_TOTALS = 6


def _broadcast(address: Value) -> Value:
    """Four bytes, in every lane."""
    return memory.load(address, I32).splat(target().lanes(I32))


def _quad_of(token: Value, quad: int) -> Value:
    if features().family == "x86":
        return _broadcast(token.advance(quad * QUAD))
    # Arm's instructions pick a lane of a register, so one load serves four quads.
    return memory.load(token.advance(quad // 4 * 16), I32, 4).shuffle([quad % 4] * 4)


@dataclass(frozen=True)
class Method:
    bits: int

    @property
    def steps(self) -> int:
        return QUADS

    @property
    def offset(self) -> int:
        """By how much every weight is too large. The token's sum takes that off again."""
        return 0

    def fits_registers(self, totals: int) -> bool:
        """Whether this many totals can stay in registers from one group to the next."""
        return True

    def operands(self, group: PackedGroup) -> Operands:
        raise NotImplementedError

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        raise NotImplementedError

    def in_order(self, totals: Totals) -> Totals:
        """The totals, with one token in each register."""
        return totals


@dataclass(frozen=True)
class ByteDots(Method):
    """Code times group scale is one byte, so nothing but dot instructions touches the totals."""

    instruction: Instruction
    #: x86 multiplies unsigned bytes by signed ones.
    is_unsigned: bool

    @property
    def offset(self) -> int:
        return 128 * self.is_unsigned

    def operands(self, group: PackedGroup) -> Operands:
        if self.bits == 8:
            flip = (128 - self.offset) * BOTH_BYTES
            return lambda quad: [codes ^ flip for codes in group.codes(quad)]
        scales = group.scale_pairs()
        # What each byte needs added to the unsigned code times the scale. Neither product carries.
        bases = [
            self.offset - (scale * (code_offset(self.bits) * BOTH_BYTES)).view(U8)
            for scale in scales
        ]
        return lambda quad: [
            ((codes * scale).view(U8) + base).view(U16)
            for codes, scale, base in zip(group.codes(quad), scales, bases, strict=True)
        ]

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        # Groups that each start from zero overlap one another.
        starts_afresh = len(totals) * len(totals[0]) < _INDEPENDENT_TOTALS
        sums = [[total * 0 if starts_afresh else total for total in row] for row in totals]
        for quad in range(QUADS):
            weights = operands(quad)
            for row, token in zip(sums, tokens, strict=True):
                x = _quad_of(token, quad)
                row[:] = (self.instruction(s, w, x) for s, w in zip(row, weights, strict=True))
                if has_corrections(features()) and not starts_afresh:
                    # LLVM would finish one total at a time, which waits on itself and spills.
                    row[:] = map(memory.pinned, row)
        return _added(totals, sums) if starts_afresh else sums


def _added(first: Totals, second: Totals) -> Totals:
    rows = zip(first, second, strict=True)
    return [[a + b for a, b in zip(*row, strict=True)] for row in rows]


def _dot_in_int16(totals: Value, unsigned: Value, signed: Value) -> Value:
    """`vpdpbusd` for SSE2: the even bytes, and then the odd ones."""
    weights, x = unsigned.view(U16), signed.view(I16)
    return totals + dots.pmaddwd(weights & 0xFF, x << 8 >> 8) + dots.pmaddwd(weights >> 8, x >> 8)


def _zip(first: Value, second: Value, half: int) -> Value:
    lanes = range(half * first.width // 2, (half + 1) * first.width // 2)
    return first.shuffle((lane + side * first.width for lane in lanes for side in (0, 1)), second)


@dataclass(frozen=True)
class MatrixDots(ByteDots):
    """`smmla` takes two quads of two rows and two tokens.

    So a pair of tokens shares its registers: the first token's hold the lower two of every four
    rows, and the second's the upper two.
    """

    def operands(self, group: PackedGroup) -> Operands:
        quads = cache(super().operands(group))

        def two_quads(step: int) -> list[Value]:
            pairs = zip(quads(step & ~1), quads(step | 1), strict=True)
            return [_zip(a.view(I32), b.view(I32), step % 2).view(U16) for a, b in pairs]

        return two_quads

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        totals = list(totals)
        for step in range(self.steps):
            weights = operands(step)
            for first in range(0, len(tokens), 2):
                a, b = (memory.load(t.advance(step // 4 * 16), I64, 2) for t in tokens[first:][:2])
                x, row = _zip(a, b, step // 2 % 2), first + step % 2
                products = zip(totals[row], weights, strict=True)
                totals[row] = [self.instruction(total, x, w) for total, w in products]
        return totals

    def in_order(self, totals: Totals) -> Totals:
        return [
            [
                _zip(a.view(I64), b.view(I64), half).view(I32)
                for a, b in zip(lower, upper, strict=True)
            ]
            for lower, upper in zip(totals[::2], totals[1::2], strict=True)
            for half in (0, 1)
        ]


@dataclass(frozen=True)
class NibblePairs(Method):
    """Without VNNI. `vpmaddubsw` saturates on whole bytes, but not on the codes themselves.

    A group's products fit int16 once the codes' offset is taken off, and one `vpmaddwd` then widens
    them and applies the scale.
    """

    @property
    def steps(self) -> int:
        return QUADS + 1

    def fits_registers(self, totals: int) -> bool:
        # Each total has its sum in int16 beside it.
        return 2 * totals < features().registers

    def operands(self, group: PackedGroup) -> Operands:
        return lambda step: group.codes(step) if step < QUADS else group.scale_pairs()

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        starts = (_broadcast(token.advance(CORRECTIONS[self.bits])).view(I16) for token in tokens)
        sums = [[start] * len(totals[0]) for start in starts]
        for quad in range(QUADS):
            weights = operands(quad)
            for row, token in zip(sums, tokens, strict=True):
                x = _quad_of(token, quad)
                # Left alone, LLVM regroups these sums, and then spills the products.
                row[:] = (
                    memory.pinned(total + dots.vpmaddubsw(w, x))
                    for total, w in zip(row, weights, strict=True)
                )
        scales = operands(QUADS)
        return _added(totals, [list(map(dots.pmaddwd, row, scales)) for row in sums])


@dataclass(frozen=True)
class ScaledDots(Method):
    """VNNI for a few tokens, where scaling a group's sums is less work than scaling its codes."""

    @property
    def steps(self) -> int:
        return QUADS + 1

    def fits_registers(self, totals: int) -> bool:
        # Each total has its group's sum beside it.
        return 2 * totals < features().registers

    def operands(self, group: PackedGroup) -> Operands:
        return lambda step: group.codes(step) if step < QUADS else group.scales()

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        starts = (_broadcast(token.advance(CORRECTIONS[self.bits])) for token in tokens)
        sums = [[start] * len(totals[0]) for start in starts]
        sums = _group_sums(sums, operands, tokens, partial(_add_dots, dots.vpdpbusd))
        scales, rows = operands(QUADS), zip(totals, sums, strict=True)
        return [list(map(self._add_scaled, *row, scales)) for row in rows]

    def _add_scaled(self, total: Value, group_sum: Value, scale: Value) -> Value:
        if self.bits == 4:
            # Once corrected, the sum is of 32 codes within ±8 times integers within ±127. So it
            # fits int16, and its upper half meets the scale's zeros.
            return dots.vpdpwssd(total, group_sum, scale)
        return total + group_sum * scale


@dataclass(frozen=True)
class SplitDots(ScaledDots):
    """One token has two sums for a group, or each dot instruction would wait for the one before."""

    def fits_registers(self, totals: int) -> bool:
        return True

    def operands(self, group: PackedGroup) -> Operands:
        def codes(quad: int) -> list[Value]:
            if self.bits == 4 and quad % 2:
                # High nibbles stay where they are, and their sum is shifted instead.
                return [register & 0xF0 * BOTH_BYTES for register in group.line(quad // 2)]
            return group.codes(quad)

        return lambda step: codes(step) if step < QUADS else group.scales()

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        (token,), (row,) = tokens, totals
        start = _broadcast(token.advance(CORRECTIONS[self.bits]))
        halves = [[start] * len(row), [start * 0] * len(row)]
        for quad in range(QUADS):
            x, sums = _quad_of(token, quad), halves[quad % 2]
            sums[:] = (dots.vpdpbusd(s, w, x) for s, w in zip(sums, operands(quad), strict=True))
        shift = 4 if self.bits == 4 else 0
        parts = zip(row, *halves, operands(QUADS), strict=True)
        return [[total + (even + (odd >> shift)) * scale for total, even, odd, scale in parts]]


@dataclass(frozen=True)
class CodeDots(Method):
    """On Arm, multiply the codes themselves, and scale each group's sum.

    Scaling the codes takes a slow multiplication for each `sdot`. And in plain NEON, a whole
    group's products of codes can be added up in int16.
    """

    #: Whether the codes' offset comes off as they are unpacked. That pays if many tokens share it.
    is_signed: bool

    @property
    def steps(self) -> int:
        return QUADS + 1

    def fits_registers(self, totals: int) -> bool:
        # Each total has its group's sum beside it, which in int16 takes two registers.
        return totals * (2 if features().dotprod else 3) <= features().registers // 2

    def operands(self, group: PackedGroup) -> Operands:
        offset = code_offset(self.bits) * self.is_signed

        def codes(quad: int) -> list[Value]:
            return [(register.view(U8) - offset).view(U16) for register in group.codes(quad)]

        return lambda step: codes(step) if step < QUADS else group.scales()

    def accumulate(self, totals: Totals, operands: Operands, tokens: Sequence[Value]) -> Totals:
        count = len(totals[0])
        if features().dotprod:
            starts = [[self._correction(token)] * count for token in tokens]
            sums = _group_sums(starts, operands, tokens, partial(_add_dots, dots.sdot))
        else:
            # Eight products of a code and an int8 fit int16.
            zeros = [[constant(0, I16, 8)] * (2 * count)] * len(tokens)
            narrow = _group_sums(zeros, operands, tokens, _add_in_int16)
            corrections = [[self._correction(token)] * count for token in tokens]
            sums = _added(corrections, [_widened(row) for row in narrow])
        scales = [scale.view(I32) for scale in operands(QUADS)]
        return _added(totals, [list(map(operator.mul, row, scales)) for row in sums])

    def _correction(self, token: Value) -> Value:
        """What the codes' offset adds to the group's products, negated, in every lane."""
        zero, factor = constant(0, I32, 4), -code_offset(self.bits)
        if self.is_signed:
            return zero
        halves = [memory.load(token.advance(start), I8, 16) for start in (0, 16)]
        if features().dotprod:
            factors = constant(factor, I8, 16)
            parts = reduce(lambda total, half: dots.sdot(total, half, factors), halves, zero)
        else:
            eights = (part.to(I16) for half in halves for part in half.split(8))
            parts = dots.saddlp(reduce(operator.add, eights)) * factor
        pairs = dots.addp(parts, parts)
        return dots.addp(pairs, pairs)


def _group_sums(
    sums: Totals,
    operands: Operands,
    tokens: Sequence[Value],
    add: Callable[[list[Value], list[Value], Value], list[Value]],
) -> Totals:
    """Two quads at a time. Left alone on Arm, LLVM would load the whole group, and spill it."""
    for first in range(0, QUADS, 2):
        for quad in (first, first + 1):
            codes, quads = operands(quad), (_quad_of(token, quad) for token in tokens)
            sums = [add(row, codes, x) for row, x in zip(sums, quads, strict=True)]
        sums = [list(map(memory.in_order, row)) for row in sums]
    return sums


def _add_dots(dot: Instruction, sums: list[Value], codes: list[Value], x: Value) -> list[Value]:
    return [dot(total, register, x) for total, register in zip(sums, codes, strict=True)]


def _add_in_int16(sums: list[Value], codes: list[Value], x: Value) -> list[Value]:
    products = (half for register in codes for half in dots.smull(register, x))
    return list(map(operator.add, sums, products))


def _widened(sums: list[Value]) -> list[Value]:
    """From `_add_in_int16`'s four lanes for each row, to one int32."""
    pairs = list(map(dots.saddlp, sums))
    return list(map(dots.addp, pairs[::2], pairs[1::2]))


def method_for(cpu: Features, bits: int, tokens: int, *, staged: bool) -> Method:
    """For a tile of this many tokens."""
    if could_saturate(cpu, bits):
        # On the same condition, the product's loops supply `SafeTokens`.
        return ByteDots(bits, saturating_dot, is_unsigned=True)
    if has_corrections(cpu) and not cpu.vnni:
        return NibblePairs(bits)
    if cpu.vnni and bits != 8 and not staged and tokens <= tuning().most_scaled_tokens:
        return SplitDots(bits) if tokens == 1 else ScaledDots(bits)
    if cpu.family == "x86":
        return ByteDots(bits, dots.vpdpbusd if cpu.vnni else _dot_in_int16, is_unsigned=True)
    if bits != 8 and not (staged and cpu.dotprod):
        return CodeDots(bits, is_signed=staged)
    # Interleaving the rows for `smmla` costs as much as it saves, unless many tokens share that.
    if cpu.i8mm and staged and tokens % 2 == 0:
        return MatrixDots(bits, dots.smmla, is_unsigned=False)
    instruction = dots.sdot if cpu.dotprod else dots.sdot_without_dotprod
    return ByteDots(bits, instruction, is_unsigned=False)
