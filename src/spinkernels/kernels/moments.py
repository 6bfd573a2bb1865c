"""A row's mean and variance, in one pass, and right at any magnitude and any offset."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import BOOL, F32, F64, Element
from ..simd.program import target
from ..simd.rows import Accumulator, Row, Span, first_lanes, stack_row, vectors
from ..simd.values import (
    Index,
    Value,
    any_lane,
    as_value,
    constant,
    fma,
    fold,
    intrinsic,
    is_nan,
    maximum,
    minimum,
    reduce,
    reduce_each,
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
            found = Moments(unit.value, shift.value, self._residual.value, self._variance.value)
            overflowed, underflowed, cancelled = _faults(found, x.length, eps)
            attempts.value += 1
            attempt.stop_if(
                ~(overflowed | underflowed | cancelled) | (attempts.value == _MOST_ATTEMPTS)
            )
            rescale = where(underflowed, limits.grow, constant(1, x.compute))
            rescale = where(overflowed, limits.shrink, rescale)
            correction = where(overflowed | underflowed, 0.0, found.residual).to(x.compute)
            unit.value *= rescale
            shift.value = shift.value * rescale + correction
        return _clamped(found)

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
        statistics = _mean_and_variance(total.value, total_of_squares.value, x.length)
        self._residual.value, self._variance.value = statistics


class BatchMeasurer:
    """For short rows, one in each lane, with exactly `Measurer`'s numbers.

    On their own they would spend most of their time adding up lanes, and on a root and a division.
    """

    def __init__(self, compute: Element, *, centres: bool) -> None:
        self._compute, self._centres, self._lanes = compute, centres, target().lanes(compute)
        self._sums, self._squares = (stack_row(compute, self._lanes**2) for _ in range(2))
        self._moments = [stack_row(each, self._lanes) for each in (compute, compute, F64, F64)]
        # A short batch still computes on every lane.
        for row in self._sums, self._squares, *self._moments:
            assert isinstance(row.length, int)
            row[Span(0, row.length)] = constant(0, row.element, row.length)

    def moments(self, first: Row, count: Value, eps: Value) -> Moments:
        """Of `count` rows that lie end to end, and are too short for an outlier to matter."""
        lanes, length, every = self._lanes, first.length, Span(0, self._lanes)

        def rows() -> Iterator[tuple[Index, Row]]:
            return ((n, first.part(n * length, length)) for n in loop(0, count))

        _, shifts, *_ = self._moments
        if self._centres:
            self._guess_means(rows, length)
        for n, x in rows():
            sums, squares = (Accumulator(x.compute, operator.add) for _ in range(2))
            shift = shifts[n]
            for i in vectors(x):
                d = x[i] - shift if self._centres else x[i]
                sums.add(i, d)
                squares.add_product(i, d, d)
            if self._centres:
                self._sums[Span(n * lanes, lanes)] = sums.by_lane()
            self._squares[Span(n * lanes, lanes)] = squares.by_lane()
        zero = constant(0, F64, lanes)
        total = zero + self._totals(self._sums).to(F64) if self._centres else zero
        statistics = _mean_and_variance(total, self._totals(self._squares).to(F64), length)
        shift = shifts[every] if self._centres else constant(0, self._compute, lanes)
        found = Moments(constant(1, self._compute, lanes), shift, *statistics)
        for kept, value in zip(self._moments, _clamped(found), strict=True):
            kept[every] = value
        is_wrong = functools.reduce(operator.or_, _faults(found, length, eps))
        with when(any_lane(is_wrong & first_lanes(count, lanes)), likely=False):
            for n, x in rows():
                alone = Measurer(x.compute, centres=self._centres).moments(x, eps)
                for kept, value in zip(self._moments, alone, strict=True):
                    kept[n] = value
        return Moments(*(kept[every] for kept in self._moments))

    def _guess_means(self, rows: Callable[[], Iterator[tuple[Index, Row]]], length: Index) -> None:
        lanes, shifts = self._lanes, self._moments[1]
        with when(as_value(length) >= _SAMPLE):
            for n, x in rows():
                self._sums[Span(n * lanes, lanes)] = fold(_sample(x), operator.add, lanes)
            shifts[Span(0, lanes)] = self._totals(self._sums)
        with when(as_value(length) < _SAMPLE):
            for n, x in rows():
                shifts[n] = x[0]

    def _totals(self, by_lane: Row) -> Value:
        return reduce_each(by_lane[Span(0, self._lanes**2)], self._lanes, operator.add)


def _mean_and_variance(total: Value, total_of_squares: Value, length: Index) -> tuple[Value, Value]:
    per_element = 1.0 / maximum(length, 1).to(F64)
    mean = total * per_element
    return mean, total_of_squares * per_element - mean * mean


def _faults(found: Moments, length: Index, eps: Value) -> tuple[Value, Value, Value]:
    """Whether the squares overflowed or underflowed, and whether its variance cancelled."""
    unit, shift, residual, variance = found
    limits, unscaled = RANGES[unit.element], unit == 1
    overflowed = unscaled & ~(variance < float("inf"))
    underflowed = unscaled & (variance + abs(eps) < limits.tiny_variance)
    underflowed &= abs(shift) < limits.tiny_mean
    # In a row shorter than the sample, no element is far enough from the mean to matter.
    cancelled = (residual * residual > variance) & (as_value(length) >= _SAMPLE)
    return overflowed, underflowed, cancelled


def _clamped(found: Moments) -> Moments:
    return found._replace(variance=where(found.variance < 0, 0.0, found.variance))


def _sample(x: Row) -> Value:
    """Its lanes add up to a guess of the mean."""
    return x[Span(0, _SAMPLE)] * (1 / _SAMPLE)


def _guess_mean(x: Row) -> Value:
    """A value near the mean. For a constant row it is the constant itself."""
    guess = Variable(constant(0, x.compute))
    length = as_value(x.length)
    with when(length >= _SAMPLE):
        guess.value = reduce(_sample(x), operator.add)
    with when((length > 0) & (length < _SAMPLE)):
        guess.value = x[0]
    return guess.value
