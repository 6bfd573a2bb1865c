"""Layer norm and RMS norm: one pass for the statistics, and one for the result.

Where it can, a row's second pass shares a loop with the next row's first, so that reading from
memory and writing to it overlap. The bits are the same either way. Only which of two NaNs survives
could differ between two copies of the code, so a row that has any is then filled with one.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from ..simd import memory
from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import BOOL, F16, F32, F64, Element
from ..simd.program import tuning
from ..simd.rows import Accumulator, Row, Span, single_vectors, vectors, vectors_aligned_to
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
from .pipeline import Scope
from .row_aligned import write_aligned
from .row_pairs import RowPairs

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


_RANGES = {
    F32: _Range(3.4e38, 2.0**-80, 2.0**-100, 2.0**-20, 2.0**100),
    F64: _Range(1.7e308, 2.0**-600, 2.0**-960, 2.0**-400, 2.0**600),
}


class _Moments(NamedTuple):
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


class _Measurement:
    """One attempt at `_Moments`. It lasts from row to row, so that it can be made a row early."""

    def __init__(self, compute: Element) -> None:
        self.is_ready, self.shift, self.residual, self.variance = (
            Variable(constant(0, element), lasting=True) for element in (BOOL, compute, F64, F64)
        )


@dataclass(frozen=True)
class Norm:
    #: Layer norm subtracts the mean; RMS norm does not.
    centres: bool
    weight: Element | None
    bias: Element | None
    #: The type of the side outputs "mean" and "rstd", where they are wanted.
    statistics: Element | None = None
    #: How a row is written while the next is measured: see `RowPairs` and `write_aligned`. With
    #: two such loops in one kernel, compiling takes a third longer.
    writes: Literal["singly", "in pairs", "aligned"] = "singly"

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        (x,) = inputs
        weight = scope.parameter("weight", self.weight, x.length)
        bias = scope.parameter("bias", self.bias, x.length)
        eps = scope.real("eps")
        measured = _Measurement(x.compute)
        moments = unit, shift, residual, variance = self._moments(x, eps, measured)
        terms = self._terms(eps, moments)

        def formula(
            given: Value, terms: Sequence[Value], i: Span, unit: Value | None = None
        ) -> Value:
            y = self._standardize(given, terms, unit)
            if weight is not None:
                return y * weight[i] if bias is None else fma(y, weight[i], bias[i])
            return y if bias is None else y + bias[i]

        def write(i: Span) -> None:
            out[i] = formula(x[i], terms, i, unit)

        def write_singly(span: Span) -> None:
            for i in single_vectors(span, x.lanes):
                write(i.mirrored(x.length) if tuning().writes_norms_backwards else i)

        # Half types are mostly bound by arithmetic, and far rows do better with the prefetcher.
        overlaps = constant(False, BOOL)
        measure_ahead = partial(self._measure_ahead, scope.upcoming_inputs[0], measured)
        is_cheap = x.element == x.compute or (x.element == F16 and tuning().overlaps_float16_norms)
        is_short = as_value(x.length) <= tuning().longest_norm_measured_early
        if scope.position == 0 and is_cheap:
            is_short_half = is_short & (x.element != x.compute)
            overlaps = scope.has_next_row & (~scope.is_far | is_short_half) & ~is_nan(variance)
            if self.writes == "in pairs" and scope.may_finish_late is not None:
                overlaps &= scope.may_finish_late & (unit == 1)
                pairs = RowPairs(x, out, terms, formula)
                with when(overlaps):
                    pairs.write_halves(measure_ahead)
                with when(~overlaps):
                    pairs.catch_up()
            elif self.writes == "aligned":
                overlaps = scope.has_next_row & ~is_nan(variance)
                with when(overlaps):
                    write_aligned(scope, lambda i: formula(x[i], terms, i, unit), measure_ahead)
            else:
                with when(overlaps):
                    measure_ahead(write_singly)
        elif scope.position == 0 and tuning().longest_norm_measured_early:
            with when(scope.has_next_row & is_short):
                measure_ahead(lambda _: None)
        with when(~overlaps):
            upcoming = scope.input_prefetcher(scope.is_far)
            for i in vectors_aligned_to(out, x, weight, bias):
                upcoming.advance(i.width)
                write(i)
            with when(is_nan(variance), likely=False):
                nan = memory.in_order(constant(float("nan"), x.compute, out.lanes))
                for i in vectors(out, unroll=1):
                    out[i] = nan

        if self.statistics is not None:
            mean = (shift.to(F64) + residual) / unit.to(F64)
            scope.side_output("mean", self.statistics, 1)[0] = mean
            rstd = where(as_value(x.length) == 0, float("nan"), moments.rstd(eps))
            scope.side_output("rstd", self.statistics, 1)[0] = rstd

    def standardized(self, x: Row, eps: Value) -> tuple[Callable[[Span], Value], Value]:
        """For the backward pass: each span of the row before weight and bias, and its rstd."""
        moments = self._moments(x, eps, _Measurement(x.compute))
        terms = self._terms(eps, moments)
        return lambda i: self._standardize(x[i], terms, moments.unit), moments.rstd(eps)

    def _terms(self, eps: Value, moments: _Moments) -> Sequence[Value]:
        """The gain, and for a layer norm the shift before it and the offset after it."""
        compute = moments.unit.element
        # A finite factor, so that a constant row gives exactly the bias whatever eps is.
        factor = minimum(moments.scaled_rstd(eps), _RANGES[compute].largest)
        gain, offset = factor.to(compute), (-moments.residual * factor).to(compute)
        return (gain, moments.shift, offset) if self.centres else (gain,)

    def _standardize(self, x: Value, terms: Sequence[Value], unit: Value | None) -> Value:
        """Without a unit, the bits are those that a unit of 1 gives."""
        if not self.centres:
            return (x if unit is None else x * unit) * terms[0]
        gain, shift, offset = terms
        return fma(x - shift if unit is None else fma(x, unit, -shift), gain, offset)

    def _measure_ahead(
        self, following: Row, measured: _Measurement, meanwhile: Callable[[Span], None]
    ) -> None:
        """Make the next row's first attempt, with `meanwhile` for each span of it."""
        measured.shift.value = self._first_shift(following)
        self._measure(following, constant(1, following.compute), measured, meanwhile)
        measured.is_ready.value = ~is_nan(measured.variance.value)

    def _first_shift(self, x: Row) -> Value:
        return _guess_mean(x) if self.centres else constant(0, x.compute)

    def _moments(self, x: Row, eps: Value, measured: _Measurement) -> _Moments:
        """Nearly every row takes one attempt. The rest try again with a better unit or shift."""
        limits = _RANGES[x.compute]
        unit, shift = Variable(constant(1, x.compute)), measured.shift
        with when(~measured.is_ready.value):
            shift.value = self._first_shift(x)
        attempts = Variable(as_value(0))
        with Repeat() as attempt:
            with when(~measured.is_ready.value):
                self._measure(x, unit.value, measured)
            measured.is_ready.value = constant(False, BOOL)
            residual, variance = measured.residual.value, measured.variance.value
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
        return _Moments(unit.value, shift.value, residual, where(variance < 0, 0.0, variance))

    def _measure(
        self,
        x: Row,
        unit: Value,
        measured: _Measurement,
        meanwhile: Callable[[Span], None] = lambda _: None,
    ) -> None:
        """Find the mean and the variance of x·unit - shift."""
        shift = measured.shift.value

        def deviation(row: Row, i: Span) -> Value:
            return fma(row[i], unit, -shift) if self.centres else row[i] * unit

        total, total_of_squares = Variable(constant(0, F64)), Variable(constant(0, F64))
        for start in loop(0, x.length, _BLOCK):
            block = x.part(start, minimum(x.length - start, _BLOCK))
            sums, squares = (Accumulator(x.compute, operator.add) for _ in range(2))
            for i in vectors(block):
                d = deviation(block, i)
                sums.add(i, d)
                squares.add_product(i, d, d)
                meanwhile(i.shifted(start))
            if self.centres:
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
        mean = measured.residual.value = total.value * per_element
        measured.variance.value = total_of_squares.value * per_element - mean * mean


def _guess_mean(x: Row) -> Value:
    """A value near the mean. For a constant row it is the constant itself."""
    guess = Variable(constant(0, x.compute))
    length = as_value(x.length)
    with when(length >= _SAMPLE):
        guess.value = reduce(x[Span(0, _SAMPLE)] * (1 / _SAMPLE), operator.add)
    with when((length > 0) & (length < _SAMPLE)):
        guess.value = x[0]
    return guess.value
