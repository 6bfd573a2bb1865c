"""GLU, SwiGLU and GeGLU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..simd.elements import Element
from ..simd.functions import normal_cdf, times_sigmoid
from ..simd.program import target
from ..simd.rows import Row, vectors
from ..simd.values import Value, fma
from .pipeline import Scope


def _glu(value: Value, gate: Value, precision: Element) -> Value:
    return times_sigmoid(value, gate, precision)


def _swiglu(gate: Value, up: Value, precision: Element) -> Value:
    return times_sigmoid(gate, gate, precision) * up


def _geglu(gate: Value, up: Value, precision: Element) -> Value:
    return gate * normal_cdf(gate, precision) * up


def _geglu_tanh(gate: Value, up: Value, precision: Element) -> Value:
    # (1 + tanh(u))/2 is sigmoid(2u), which does not cancel in the lower tail.
    slope = 2 * math.sqrt(2 / math.pi)
    return times_sigmoid(gate, gate * fma(gate * gate, slope * 0.044715, slope), precision) * up


_FORMULAS: dict[str, Callable[[Value, Value, Element], Value]] = {
    "glu": _glu,
    "swiglu": _swiglu,
    "geglu": _geglu,
    "geglu_tanh": _geglu_tanh,
}


@dataclass(frozen=True)
class Gate:
    formula: str

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        first, second = inputs
        formula = _FORMULAS[self.formula]
        # GELU's two polynomials leave registers for only two vectors.
        unroll = 2 if self.formula == "geglu" and not target().spills_cheaply else 4
        # A shorter polynomial serves where everything is a half type.
        precision = out.element if out.element == first.element else scope.compute
        for i in vectors(first, second, out, unroll=unroll):
            out[i] = formula(first[i], second[i], precision)
