"""The gradients of the gates and norms. They work from the forward pass's inputs alone."""

import operator
from dataclasses import dataclass

from ..simd.control import Variable, loop
from ..simd.elements import F64, Element
from ..simd.functions import normal_cdf, normal_density, sigmoid_and_slope
from ..simd.kernel import Invocation
from ..simd.program import tuning
from ..simd.rows import Accumulator, Row, Span, clear, vectors
from ..simd.streaming import Prefetcher, prefetch_near
from ..simd.values import Index, Value, as_value, constant, fma, minimum
from .gates import TANH_CUBE, TANH_SLOPE, Gate
from .norms import Norm

# Past this x² the tanh form's slope is exactly 0, which a square that overflowed would make NaN.
_FLAT_SQUARE = 1e4


def _activation(formula: str, x: Value) -> tuple[Value, Value]:
    """What a gate of `x` multiplies the other input by, and its derivative."""
    if formula == "glu":
        return sigmoid_and_slope(x)
    if formula == "geglu":
        share, slope = normal_cdf(x, x.element), normal_density(x)
    elif formula == "swiglu":
        share, slope = sigmoid_and_slope(x)
    else:
        share, slope = sigmoid_and_slope(x * fma(x * x, TANH_SLOPE * TANH_CUBE, TANH_SLOPE))
        slope *= fma(minimum(x * x, _FLAT_SQUARE), 3 * TANH_SLOPE * TANH_CUBE, TANH_SLOPE)
    return x * share, fma(x, slope, share)


@dataclass(frozen=True)
class GateBackward:
    """An item is a piece of "length" elements, one of the "pieces" in a row of "row_length".

    GLU reads both halves of each row of "x", and writes those of "of_x". The others read "gate" and
    "up", and write "of_gate" and "of_up".
    """

    forward: Gate
    grad: Element
    gate: Element
    up: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        piece, row_length, pieces = map(call.integer, ("length", "row_length", "pieces"))
        for item in loop(call.begin, call.end):
            row = as_value(item) // pieces
            start = (item - row * pieces) * piece
            offset, length = row * row_length + start, minimum(piece, row_length - start)
            grad = _row(call, "grad", self.grad, offset, length, self.compute)
            places = [("gate", self.gate, offset), ("up", self.up, offset)]
            if self.forward.formula == "glu":
                first = offset + row * row_length
                places = [("x", self.gate, first + row_length), ("x", self.up, first)]
            gate, up, of_gate, of_up = (
                _row(call, prefix + name, element, at, length, self.compute)
                for prefix in ("", "of_")
                for name, element, at in places
            )
            for i in vectors(grad, gate, up, unroll=2):
                factor, slope = _activation(self.forward.formula, gate[i])
                of_gate[i], of_up[i] = grad[i] * up[i] * slope, grad[i] * factor


@dataclass(frozen=True)
class NormBackward:
    """An item is a "block" of the "rows", which have "length" elements.

    Each item sums the parameters' gradients into its own row of "of_weight" and "of_bias".
    `SumOfBlocks` adds those up, so the result does not depend on the threads.
    """

    forward: Norm
    grad: Element
    x: Element
    compute: Element
    sums_weight: bool
    sums_bias: bool

    def emit(self, call: Invocation) -> None:
        length, block, compute = call.integer("length"), call.integer("block"), self.compute
        for item in loop(call.begin, call.end):
            sums = {
                name: _row(call, f"of_{name}", compute, item * length, length, compute)
                for name, is_wanted in (("weight", self.sums_weight), ("bias", self.sums_bias))
                if is_wanted
            }
            for total in sums.values():
                clear(total)
            for row in loop(item * block, minimum(call.integer("rows"), (item + 1) * block)):
                self._emit_row(call, row, sums)

    def _emit_row(self, call: Invocation, row: Index, sums: dict[str, Row]) -> None:
        length, compute, centres = call.integer("length"), self.compute, self.forward.centres
        grad, x, of_x = (
            _row(call, name, element, row * length, length, compute)
            for name, element in (("grad", self.grad), ("x", self.x), ("of_x", self.x))
        )
        element = self.forward.weight
        weight = element and _row(call, "weight", element, 0, length, compute)
        unit, rstd = self.forward.standardized(x, call.real("eps"))

        def of_unit(i: Span) -> Value:
            return grad[i] if weight is None else grad[i] * weight[i]

        total, along = (Accumulator(compute, operator.add) for _ in range(2))
        # Each pass fetches what a later one would wait for: the result, then the next rows.
        upcoming = Prefetcher([of_x])
        for i in vectors(x, grad, weight):
            upcoming.advance(i.width)
            total.add(i, of_unit(i))
            along.add_product(i, of_unit(i), unit(i))
        count = length.to(compute)
        mean, slope, gain = total.result() / count, along.result() / -count, rstd.to(compute)
        upcoming = Prefetcher([x.part(length, length), grad.part(length, length)])
        for i in vectors(x, grad, weight, in_order=bool(sums)):
            upcoming.advance(i.width)
            prefetch_near(of_x, i.start, i.width, tuning().norms_ahead_bytes)
            given, standard, weighted = grad[i], unit(i), of_unit(i)
            of_x[i] = fma(standard, slope, weighted - mean if centres else weighted) * gain
            if "weight" in sums:
                sums["weight"][i] = fma(given, standard, sums["weight"][i])
            if "bias" in sums:
                sums["bias"][i] += given


@dataclass(frozen=True)
class SumOfBlocks:
    """The last step for a norm's parameters: it adds up stacks of "blocks" rows, as one item."""

    compute: Element
    totals: tuple[Element, ...]

    def emit(self, call: Invocation) -> None:
        length = call.integer("length")
        for index, element in enumerate(self.totals):
            terms = _row(call, f"terms{index}", self.compute, 0, length, self.compute)
            out = _row(call, f"total{index}", element, 0, length, self.compute)
            for i in vectors(terms, out, unroll=2):
                # In float64, so that the error does not grow with the batch.
                total = Variable(constant(0, F64, i.width))
                for block in loop(0, call.integer("blocks")):
                    total.value += terms[i.shifted(block * length)].to(F64)
                out[i] = total.value.to(self.compute)


def _row(
    call: Invocation, name: str, element: Element, offset: Index, length: Index, compute: Element
) -> Row:
    return Row(call.address(name).advance(offset, element), element, length, compute)
