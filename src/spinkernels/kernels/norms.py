"""Layer norm and RMS norm: one pass for the statistics, and one for the result.

Where it can, a row's second pass shares a loop with the next row's first, so that reading from
memory and writing to it overlap. The bits are the same either way. Only which of two NaNs survives
could differ between two copies of the code, so a row whose variance is NaN is filled with one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

from ..simd import memory
from ..simd.aliasing import is_just_ahead, staggered
from ..simd.control import when
from ..simd.elements import BF16, BOOL, F64, I64, Element
from ..simd.program import tuning
from ..simd.rows import Row, Span, vectors, vectors_aligned_to
from ..simd.streaming import prefetch_near
from ..simd.values import (
    Index,
    Value,
    as_value,
    constant,
    fma,
    is_nan,
    minimum,
    where,
)
from .moments import RANGES, Measurer, Moments
from .pipeline import Scope
from .row_aligned import write_aligned
from .row_pairs import RowPairs
from .row_teams import FormulaAt, RowTeams

Writes: TypeAlias = Literal["singly", "in pairs", "in teams", "aligned"]


@dataclass(frozen=True)
class Norm:
    #: Layer norm subtracts the mean; RMS norm does not.
    centres: bool
    weight: Element | None
    bias: Element | None
    #: The type of the side outputs "mean" and "rstd", where they are wanted.
    statistics: Element | None = None
    #: How a row is written while the next is measured: see `RowPairs`, `RowTeams` and
    #: `write_aligned`. With two such loops in one kernel, compiling takes a third longer.
    writes: Writes = "singly"
    #: For "aligned": whether a row pushes the weight and the bias out of the first-level cache.
    evicts_parameters: bool = False

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        (x,) = inputs
        weight = scope.parameter("weight", self.weight, x.length)
        bias = scope.parameter("bias", self.bias, x.length)
        eps = scope.real("eps")
        measurer = Measurer(x.compute, centres=self.centres)
        moments = measurer.moments(x, eps)
        terms = self.terms(eps, moments)

        def formula(
            given: Value, terms: Sequence[Value], i: Span, unit: Value | None = None
        ) -> Value:
            return affine(self.standardize(given, terms, unit), *parameters_at(i))

        def formula_at(i: Span) -> Callable[[Value, Sequence[Value]], Value]:
            """For several rows. `formula` loads later, and the other loops were tuned with that."""
            loaded = parameters_at(i)
            return lambda given, terms: affine(self.standardize(given, terms, None), *loaded)

        def parameters_at(i: Span) -> list[Value | None]:
            return [None if row is None else row[i] for row in (weight, bias)]

        parameters = [row for row in (weight, bias) if row is not None]
        writer = _Writer(scope, x, out, parameters, moments, terms, formula, formula_at, measurer)
        with when(~writer.overlap(self.writes, self.evicts_parameters)):
            writer.write_alone()

        if self.statistics is not None:
            for name, value in mean_and_rstd(moments, x.length, eps):
                scope.side_output(name, self.statistics, 1)[0] = value

    def standardized(self, x: Row, eps: Value) -> tuple[Callable[[Span], Value], Value]:
        """For the backward pass: each span of the row before weight and bias, and its rstd."""
        moments = Measurer(x.compute, centres=self.centres).moments(x, eps)
        terms = self.terms(eps, moments)
        return lambda i: self.standardize(x[i], terms, moments.unit), moments.rstd(eps)

    def terms(self, eps: Value, moments: Moments) -> Sequence[Value]:
        """The gain, and for a layer norm the shift before it and the offset after it."""
        compute = moments.unit.element
        # A finite factor, so that a constant row gives exactly the bias whatever eps is.
        factor = minimum(moments.scaled_rstd(eps), RANGES[compute].largest)
        gain, offset = factor.to(compute), (-moments.residual * factor).to(compute)
        return (gain, moments.shift, offset) if self.centres else (gain,)

    def standardize(self, x: Value, terms: Sequence[Value], unit: Value | None) -> Value:
        """Without a unit, the bits are those that a unit of 1 gives."""
        if not self.centres:
            return (x if unit is None else x * unit) * terms[0]
        gain, shift, offset = terms
        return fma(x - shift if unit is None else fma(x, unit, -shift), gain, offset)


def mean_and_rstd(moments: Moments, length: Index, eps: Value) -> Iterator[tuple[str, Value]]:
    yield "mean", (moments.shift.to(F64) + moments.residual) / moments.unit.to(F64)
    yield "rstd", where(as_value(length) == 0, float("nan"), moments.rstd(eps))


def fill_with_nan(out: Row) -> None:
    nan = memory.in_order(constant(float("nan"), out.compute, out.lanes))
    for i in vectors(out, unroll=1):
        out[i] = nan


def affine(y: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        return y * weight if bias is None else fma(y, weight, bias)
    return y if bias is None else y + bias


@dataclass(frozen=True, eq=False)
class _Writer:
    """The loops that can write one row's result."""

    scope: Scope
    x: Row
    out: Row
    parameters: Sequence[Row]
    moments: Moments
    terms: Sequence[Value]
    #: A `Formula` that may also be given the unit.
    formula: Callable[..., Value]
    formula_at: FormulaAt
    measurer: Measurer

    def overlap(self, writes: Writes, evicts_parameters: bool) -> Value:
        """Measure the next row now where that pays. Say whether this one was written meanwhile."""
        scope, x, never = self.scope, self.x, constant(False, BOOL)
        if scope.position:
            return never
        is_half, length = x.element != x.compute, as_value(x.length)
        is_possible = scope.has_next_row & ~is_nan(self.moments.variance)
        if is_half and writes != "aligned":
            # Near half types are mostly bound by arithmetic, so they overlap only on some CPUs.
            longest = tuning().longest_norm_measured_early
            is_short = length <= longest
            if longest:
                with when(scope.has_next_row & is_short):
                    self._measure_next(lambda _: None)
            if not (tuning().overlaps_half_norms and x.element.size == 2):
                return never
            is_possible &= ~is_short
        if writes == "aligned":
            if tuning().streams_as_it_computes:
                # In place, this loop takes a third longer than the one with the prefetcher.
                is_possible &= scope.streams
            with when(is_possible):
                result = self._prefetching_result if evicts_parameters else self._result
                walk = partial(self._measure_next, is_far=True)
                write_aligned(scope, result, walk, x, *self.parameters)
            return is_possible
        # Far rows need a prefetcher, unless their arithmetic is as slow as memory.
        pays = is_possible if is_half else is_possible & ~scope.is_far
        shortest = tuning().shortest_overlapped_far_norm
        if shortest and not is_half and not scope.writes_scratch:
            is_in_place = x.address.to(I64) == self.out.address.to(I64)
            pays |= is_possible & (length >= shortest) & ~is_in_place
        # Half a step of bfloat16 is too narrow for its cheap order of lanes.
        if writes != "singly" and scope.may_finish_late is not None and x.element != BF16:
            chosen = pays & scope.may_finish_late & (self.moments.unit == 1)
            return self._write_together(writes, chosen)
        with when(pays):
            self._measure_next(self._write_singly)
        return pays

    def write_alone(self) -> None:
        out, upcoming = self.out, self.scope.input_prefetcher(self.scope.is_far)
        for i in vectors_aligned_to(out, self.x, *self.parameters):
            upcoming.advance(i.width)
            out[i] = self._result(i)
        with when(is_nan(self.moments.variance), likely=False):
            fill_with_nan(out)

    def _result(self, i: Span) -> Value:
        return self.formula(self.x[i], self.terms, i, self.moments.unit)

    def _prefetching_result(self, i: Span) -> Value:
        # These are only a cache away, and fetched earlier they would be evicted again.
        for row in self.parameters:
            prefetch_near(row, i.start, i.width, tuning().norms_ahead_bytes // 2)
        return self._result(i)

    def _measure_next(self, meanwhile: Callable[[Span], None], *, is_far: bool = False) -> None:
        following = self.scope.upcoming_inputs[0]
        ahead = tuning().far_norms_ahead_bytes if is_far else tuning().norms_ahead_bytes

        def step(span: Span) -> None:
            prefetch_near(following, span.start, span.width, ahead)
            meanwhile(span)

        self.measurer.measure_ahead(following, step)

    def _write_singly(self, span: Span) -> None:
        if not self.scope.writes_scratch:
            prefetch_near(self.out, span.start, span.width, tuning().norms_ahead_bytes)
        for i in staggered(span, self.x.lanes, self.x.length, is_just_ahead(self.out, self.x)):
            place = i.mirrored(self.x.length) if tuning().writes_norms_backwards else i
            self.out[place] = self._result(place)

    def _write_together(self, writes: Writes, chosen: Value) -> Value:
        own = self.x, self.out, self.terms
        is_pair = writes == "in pairs"
        rows = RowPairs(*own, self.formula) if is_pair else RowTeams(*own, self.formula_at)
        with when(chosen):
            rows.write_share(self._measure_next)
        with when(~chosen):
            rows.catch_up()
        return chosen
