"""GLU, SwiGLU and GeGLU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..simd import memory
from ..simd.elements import I64, Element
from ..simd.functions import normal_cdf, one_over_sigmoid, quotient
from ..simd.program import tuning
from ..simd.rows import Row, Span, vectors
from ..simd.streaming import Prefetcher, prefetch_ahead
from ..simd.values import Value, as_value, fma, maximum, where
from .pipeline import Scope
from .row_aligned import streamed_vectors

Formula = Literal["glu", "swiglu", "geglu", "geglu_tanh"]
#: GELU's approximation is x·sigmoid(TANH_SLOPE·(x + TANH_CUBE·x³)).
TANH_SLOPE, TANH_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715
# In a longer row, the start of each half is too small a share to be worth fetching so early.
_SHORT_ROW_BYTES = 32 * 1024


def _glu(values: Row, gates: Row, i: Span, precision: Element) -> Value:
    divisor = one_over_sigmoid(gates[i], precision)
    # The other gates multiply more, so the divider is not their limit.
    return quotient(values[i], divisor, precision)


def _swiglu(gate: Row, up: Row, i: Span, precision: Element) -> Value:
    divisor = one_over_sigmoid(gate[i], precision)
    if gate.element == gate.compute:
        # Loading the gate again is cheaper than spilling it while the polynomial runs.
        memory.forget_loads()
    return gate[i] / divisor * up[i]


def _geglu(gate: Row, up: Row, i: Span, precision: Element) -> Value:
    x = gate[i]
    return x * normal_cdf(x, precision) * up[i]


def _geglu_tanh(gate: Row, up: Row, i: Span, precision: Element) -> Value:
    # (1 + tanh(u))/2 is sigmoid(2u), which does not cancel in the lower tail.
    x = gate[i]
    doubled = x * fma(x * x, TANH_SLOPE * TANH_CUBE, TANH_SLOPE)
    return x / one_over_sigmoid(doubled, precision) * up[i]


_FORMULAS = {"glu": _glu, "swiglu": _swiglu, "geglu": _geglu, "geglu_tanh": _geglu_tanh}


@dataclass(frozen=True)
class Gate:
    formula: Formula

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        first, second = inputs
        # Half types and chains are bound by arithmetic, while any cache holds their inputs.
        waits_for_memory = first.element == scope.compute and not scope.writes_scratch
        ahead = tuning().gates_ahead_bytes * waits_for_memory
        # Where `FarGate` takes every far call, not asking whether to prefetch saves a near one 4%.
        has_own = tuning().streams_as_it_computes
        upcoming = Prefetcher([]) if has_own else scope.in_order_prefetcher()
        for i in vectors(first, second, out, unroll=self._unroll()):
            upcoming.advance(i.width)
            if tuning().gate_results_ahead_bytes and not scope.writes_scratch:
                prefetch_ahead(out, i.start, i.width, tuning().gate_results_ahead_bytes)
            for row in inputs if ahead else ():
                prefetch_ahead(row, i.start, i.width, ahead)
            self._write(first, second, out, i)

    def _unroll(self) -> int:
        # GELU's two polynomials leave registers for only two vectors.
        return 2 if self.formula == "geglu" and not tuning().spills_cheaply else 4

    def _write(self, first: Row, second: Row, out: Row, i: Span) -> None:
        # A shorter polynomial serves where everything is a half type.
        precision = out.element if out.element == first.element else out.compute
        out[i] = _FORMULAS[self.formula](first, second, i, precision)


@dataclass(frozen=True)
class FarGate(Gate):
    """It prefetches every type, and stores a streamed result past the caches itself."""

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        first, second = inputs
        ahead = as_value(tuning().gates_ahead_bytes)
        # Without a distance of its own, it fetches the next row as the other stages do.
        nearby = inputs if tuning().gates_ahead_bytes else ()
        upcoming = Prefetcher([]) if nearby else scope.input_prefetcher(None)
        if self.formula == "glu":
            # Just ahead of a short row's first half is its second, so fetch the next row instead.
            pitch = 2 * (second.address.to(I64) - first.address.to(I64))
            ahead = where(pitch <= _SHORT_ROW_BYTES, maximum(pitch, 2 * ahead), ahead)
        for result, i in streamed_vectors(scope, first, second, unroll=self._unroll()):
            upcoming.advance(i.width)
            for row in nearby:
                prefetch_ahead(row, i.start, i.width, ahead)
            self._write(first, second, result, i)
