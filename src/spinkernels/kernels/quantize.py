"""Symmetric quantisation to 16, 8 or 4 bits, and its inverse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..simd import avx2
from ..simd.control import loop, when
from ..simd.convert import convert
from ..simd.elements import F32, I8, I16, I32, SIGNED, U8, U16, Element
from ..simd.functions import rint, rounding_constant
from ..simd.kernel import Invocation
from ..simd.program import features, target, tuning
from ..simd.rows import Accumulator, Row, Span, vectors
from ..simd.values import Value, concatenate, fma, maximum, where
from .pipeline import Scope

# Within this factor of 1, a scale needs no correction, and nothing in `_divide` underflows.
_ORDINARY_SCALES = 2.0**90
_SMALLEST_NORMAL = 2.0**-126
STORED_AS = {16: I16, 8: I8, 4: U8}


@dataclass(frozen=True)
class QuantizeRows:
    """Arguments: "group", the elements that share a scale, and "groups" in a row."""

    bits: int

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        (x,) = inputs
        size, groups = scope.integer("group"), scope.integer("groups")
        scales = self._scales(scope, groups)
        limit = 2 ** (self.bits - 1) - 1
        # All the scales come first, so that no group waits for its own reduction and division.
        for group in loop(0, groups):
            largest = largest_magnitude(x.part(group * size, size))
            scale = convert(largest, F32) / limit
            scales[group] = scale
            with when(~((scale > 1 / _ORDINARY_SCALES) & (scale < _ORDINARY_SCALES)), likely=False):
                scales[group] = _extreme_scale(scale, largest, limit)
        upcoming = scope.in_order_prefetcher()
        for group in loop(0, groups):
            values, scale = x.part(group * size, size), scales[group]
            is_ordinary = (scale > 1 / _ORDINARY_SCALES) & (scale < _ORDINARY_SCALES)
            with when(is_ordinary, likely=True):
                for i in vectors(values, in_order=True):
                    upcoming.advance(i.width)
                    self._store(out, i.shifted(group * size), _divide(values[i], scale), scale)
            with when(~is_ordinary):
                for i in vectors(values, unroll=1):
                    ratio = where(scale > 0, values[i] / scale, 0.0)
                    self._store(out, i.shifted(group * size), ratio, scale)

    def _scales(self, scope: Scope, groups: Value) -> Row:
        return scope.side_output("scales", F32, groups)

    def _store(self, out: Row, span: Span, ratio: Value, scale: Value) -> None:
        if tuning().uses_avx2_integers and (self.bits, ratio.element, ratio.width) == (8, F32, 32):
            out[span] = avx2.round_to_int8(ratio)
            return
        # The integer is in the low bits of the sum.
        rounded = (ratio + rounding_constant(ratio.element)).signed_bits
        if self.bits != 4:
            out[span] = rounded.to(out.element)
            return
        pairs = (rounded & 0xF).to(U8).view(U16)
        out[span.halved()] = (pairs | pairs >> 4).to(U8)


@dataclass(frozen=True)
class FakeQuantizeRows(QuantizeRows):
    """It stores each integer times its scale, and keeps the scales to itself."""

    def _scales(self, scope: Scope, groups: Value) -> Row:
        return replace(scope.call.scratch(F32, groups), compute=scope.compute)

    def _store(self, out: Row, span: Span, ratio: Value, scale: Value) -> None:
        out[span] = rint(ratio) * scale


def _extreme_scale(scale: Value, largest: Value, limit: int) -> Value:
    """Rounded up if it is subnormal and so coarse, and down if the way back would overflow."""
    falls_short = (scale < _SMALLEST_NORMAL) & (convert(scale, largest.element) * limit < largest)
    above, below = ((scale.signed_bits + step).view(F32) for step in (1, -1))
    corrected = where(falls_short, above, where(scale * limit < float("inf"), scale, below))
    return where(scale < float("inf"), corrected, float("nan"))


def _divide(x: Value, scale: Value) -> Value:
    """x / scale. The divider is slow, so half of a wide vector goes to the multiply-add pipes.

    One correction by the exact remainder gives the same quotient (Markstein's method).
    """
    if not features().fma or x.width <= target().lanes(x.element):
        return x / scale
    divided, multiplied = x.split(x.width // 2)
    reciprocal = 1.0 / scale
    estimate = multiplied * reciprocal
    corrected = fma(fma(estimate, -scale, multiplied), reciprocal, estimate)
    return concatenate([divided / scale, corrected])


def largest_magnitude(x: Row) -> Value:
    """Compared as integers, a NaN is the largest of all, so it cannot get lost."""
    largest = Accumulator(SIGNED[x.compute.bits], maximum)
    for i in vectors(x):
        largest.add(i, abs(x[i]).signed_bits)
    return largest.result().view(x.compute)


@dataclass(frozen=True)
class Dequantize:
    """An item is one group, of "length" elements."""

    bits: int
    output: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        size = call.integer("length")
        stored = Row(call.address("values"), STORED_AS[self.bits], size, I32)
        scales = Row(call.address("scales"), F32, call.end, self.compute)
        whole = Row(call.address("out"), self.output, size, self.compute)
        for group in loop(call.begin, call.end):
            out, scale = whole.part(group * size, size), scales[group]
            for i in vectors(out, in_order=True):
                out[i] = self._load(stored, i.shifted(group * size)).to(self.compute) * scale

    def _load(self, stored: Row, span: Span) -> Value:
        if self.bits != 4:
            return stored[span]
        half = span.width // 2
        packed = replace(stored, element=I8)[span.halved()]
        nibbles = concatenate([packed << 28 >> 28, packed >> 4])
        return nibbles.shuffle(i // 2 + i % 2 * half for i in range(span.width))
