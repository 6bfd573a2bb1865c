"""A row's mean and variance, in one pass, and right at any magnitude and any offset."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import BOOL, F32, F64, Element
from ..simd.rows import Accumulator, Row, Span, vectors
from ..simd.values import (
    Value,
    as_value,
    constant,
    fma,
    intrinsic,
    is_nan,
    maximum,
    minimum,
    reduce,
    where,
)

# Sums move into float64 after this many elements, so their error does not grow with the row.
_BLOCK = 4096
# Where one lane holds this share of a long block's squares, they are summed again in float64.
_OUTLIER_SHARE = 1 / 7
# The first guess of the mean averages this many elements.
_SAMPLE = 16
# A rescaling and two corrections of the shift are the most that a finite row needs.
_MOST_ATTEMPTS = 4


class _Range(NamedTuple):
    """Where a type's squares stop being trustworthy, and powers of two that bring them back."""

    largest: float
    shrink: float
    tiny_variance: float
    tiny_mean: float
    grow: float


RANGES = {
    F32: _Range(3.4e38, 2.0**-80, 2.0**-100, 2.0**-20, 2.0**100),
    F64: _Range(1.7e308, 2.0**-600, 2.0**-960, 2.0**-400, 2.0**600),
}


class Moments(NamedTuple):
    """The statistics of d = x·unit - shift.

    `unit` is a power of two that keeps squares in range. `shift` is near the mean, so that nothing
    cancels; what is left of the mean, `residual`, is kept apart from it, in float64.
    """

    unit: Value
    shift: Value
    residual: Value
    variance: Value

    def scaled_rstd(self, eps: Value) -> Value:
        """That of d."""
        unit = self.unit.to(F64)
        return 1.0 / intrinsic("sqrt", self.variance + eps * unit * unit)

    def rstd(self, eps: Value) -> Value:
        """That of x. In a shrunk constant row, eps has underflowed and nothing else is left."""
        unscaled = self.scaled_rstd(eps) * self.unit.to(F64)
        return where(self.variance == 0, 1.0 / intrinsic("sqrt", eps), unscaled)


class Measurer:
    """Its latest attempt lasts from row to row, so that a row's first can be made a row early."""

    def __init__(self, compute: Element, *, centres: bool) -> None:
        self._centres = centres
        self._is_ready, self._shift, self._residual, self._variance = (
            Variable(constant(0, element), lasting=True) for element in (BOOL, compute, F64, F64)
        )

    def measure_ahead(self, following: Row, meanwhile: Callable[[Span], None]) -> None:
        """Make the next row's first attempt, with `meanwhile` for each span of it."""
        self._shift.value = self._first_shift(following)
        self._measure(following, constant(1, following.compute), meanwhile)
        self._is_ready.value = ~is_nan(self._variance.value)

    def _first_shift(self, x: Row) -> Value:
        return _guess_mean(x) if self._centres else constant(0, x.compute)

    def moments(self, x: Row, eps: Value) -> Moments:
        """Nearly every row takes one attempt. The rest try again with a better unit or shift."""
        limits = RANGES[x.compute]
        unit, shift = Variable(constant(1, x.compute)), self._shift
        with when(~self._is_ready.value):
            shift.value = self._first_shift(x)
        attempts = Variable(as_value(0))
        with Repeat() as attempt:
            with when(~self._is_ready.value):
                self._measure(x, unit.value)
            self._is_ready.value = constant(False, BOOL)
            residual, variance = self._residual.value, self._variance.value
            unscaled = unit.value == 1
            overflowed = unscaled & ~(variance < float("inf"))
            underflowed = unscaled & (variance + abs(eps) < limits.tiny_variance)
            underflowed &= abs(shift.value) < limits.tiny_mean
            # In a row shorter than the sample, no element is far enough from the mean to matter.
            cancelled = (residual * residual > variance) & (as_value(x.length) >= _SAMPLE)
            attempts.value += 1
            attempt.stop_if(
                ~(overflowed | underflowed | cancelled) | (attempts.value == _MOST_ATTEMPTS)
            )
            rescale = where(underflowed, limits.grow, constant(1, x.compute))
            rescale = where(overflowed, limits.shrink, rescale)
            correction = where(overflowed | underflowed, 0.0, residual).to(x.compute)
            unit.value *= rescale
            shift.value = shift.value * rescale + correction
        return Moments(unit.value, shift.value, residual, where(variance < 0, 0.0, variance))

    def _measure(
        self, x: Row, unit: Value, meanwhile: Callable[[Span], None] = lambda _: None
    ) -> None:
        """Find the mean and the variance of x·unit - shift."""
        shift = self._shift.value

        def deviation(row: Row, i: Span) -> Value:
            return fma(row[i], unit, -shift) if self._centres else row[i] * unit

        total, total_of_squares = Variable(constant(0, F64)), Variable(constant(0, F64))
        for start in loop(0, x.length, _BLOCK):
            block = x.part(start, minimum(x.length - start, _BLOCK))
            sums, squares = (Accumulator(x.compute, operator.add) for _ in range(2))
            for i in vectors(block):
                d = deviation(block, i)
                sums.add(i, d)
                squares.add_product(i, d, d)
                meanwhile(i.shifted(start))
            if self._centres:
                total.value += sums.result().to(F64)
            rough = squares.result()
            block_squares = Variable(rough.to(F64))
            if x.element == F32:
                # An outlier's lane swallows the small squares that follow it. Under 32 do no harm.
                is_long = as_value(block.length) >= min(128 * x.lanes, 1024)
                with when(is_long & squares.any_lane_above(rough * _OUTLIER_SHARE), likely=False):
                    precise = Accumulator(F64, operator.add, unroll=1, lanes=x.lanes)
                    for i in vectors(block, unroll=1):
                        d = deviation(block, i).to(F64)
                        precise.add_product(i, d, d)
                    block_squares.value = precise.result()
            total_of_squares.value += block_squares.value
        per_element = 1.0 / maximum(x.length, 1).to(F64)
        mean = self._residual.value = total.value * per_element
        self._variance.value = total_of_squares.value * per_element - mean * mean


def _guess_mean(x: Row) -> Value:
    """A value near the mean. For a constant row it is the constant itself."""
    guess = Variable(constant(0, x.compute))
    length = as_value(x.length)
    with when(length >= _SAMPLE):
        guess.value = reduce(x[Span(0, _SAMPLE)] * (1 / _SAMPLE), operator.add)
    with when((length > 0) & (length < _SAMPLE)):
        guess.value = x[0]
    return guess.value
