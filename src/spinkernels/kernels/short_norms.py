"""A norm of short rows, a batch at a time, with `Norm`'s bits but for those of a NaN."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..simd.control import loop, when
from ..simd.elements import BF16, Element, compute_type
from ..simd.kernel import Invocation
from ..simd.program import target
from ..simd.rows import Row, Span, stack_row, vectors
from ..simd.streaming import prefetch_ahead
from ..simd.values import Index, Value, any_lane, is_nan, minimum
from .moments import BatchMeasurer
from .norms import Norm, affine, fill_with_nan, mean_and_rstd
from .pipeline import Scope

# Reading and writing take turns, so far arrays need prefetches. Near ones hardly notice them.
_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class ShortNorms:
    """It takes the operands and the arguments of a `RowLoop` whose one stage is `norm`."""

    norm: Norm
    element: Element

    def emit(self, call: Invocation) -> None:
        norm, compute, length = self.norm, compute_type(self.element), call.integer("length")
        lanes, scope = target().lanes(compute), Scope(call, 0, 0, compute, (), (), False)
        eps, measurer = scope.real("eps"), BatchMeasurer(compute, centres=norm.centres)
        for first in loop(call.begin, call.end, lanes):
            count = minimum(call.end - first, lanes)
            moments = measurer.moments(self._row(scope, "x", first), count, eps)
            terms = _by_row(moments.unit, *norm.terms(eps, moments))
            for n in loop(0, count):
                self._write(scope, first + n, *terms(n))
            with when(any_lane(is_nan(moments.variance)), likely=False):
                variance = _by_row(moments.variance)
                for n in loop(0, count):
                    with when(is_nan(*variance(n))):
                        fill_with_nan(self._row(scope, "out", first + n))
            if norm.statistics is not None:
                names, values = zip(*mean_and_rstd(moments, length, eps), strict=True)
                statistics = _by_row(*values)
                for n in loop(0, count):
                    own = replace(scope, row=first + n)
                    for name, value in zip(names, statistics(n), strict=True):
                        own.side_output(name, norm.statistics, 1)[0] = value

    def _row(self, scope: Scope, name: str, row: Index) -> Row:
        length = scope.call.integer("length")
        short_nans = {self.element, self.norm.weight, self.norm.bias} <= {BF16, None}
        first = Row(scope.call.address(name), self.element, length, scope.compute, short_nans)
        return first.part(row * length, length)

    def _write(self, scope: Scope, row: Index, unit: Value, *terms: Value) -> None:
        x, out = (self._row(scope, name, row) for name in ("x", "out"))
        weight = scope.parameter("weight", self.norm.weight, x.length)
        bias = scope.parameter("bias", self.norm.bias, x.length)
        in_next_batch = x.part(x.length * x.lanes, x.length)
        for i in vectors(out, x, weight, bias):
            for coming in in_next_batch, out:
                prefetch_ahead(coming, i.start, i.width, _AHEAD_BYTES)
            parameters = (None if each is None else each[i] for each in (weight, bias))
            out[i] = affine(self.norm.standardize(x[i], terms, unit), *parameters)


def _by_row(*values: Value) -> Callable[[Index], Sequence[Value]]:
    """A function that picks one row's lane from each."""
    places = [stack_row(value.element, value.width) for value in values]
    for place, value in zip(places, values, strict=True):
        place[Span(0, value.width)] = value
    return lambda n: [place[n] for place in places]
