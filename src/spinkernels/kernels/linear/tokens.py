"""Rotating a row and rounding it to the int8 record that the product reads."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import Variable, loop
from ...simd.elements import I8, I16, I32, U8
from ...simd.functions import rounding_constant
from ...simd.program import Effort, features, program
from ...simd.rows import Row, Span, clear, vectors
from ...simd.values import Value, constant, fma, fold, reduce, where
from ..hadamard.rows import HadamardRows
from ..pipeline import Scope
from ..quantize import largest_magnitude
from .layout import (
    CORRECTIONS,
    GROUP,
    QUAD,
    TOKEN_GROUPS,
    TOKEN_SCALE,
    TOKEN_SUM,
    code_offset,
    has_corrections,
    token_group_bytes,
)

_LIMIT = 127
# Below this a row's reciprocal could overflow, so the row is first multiplied by its inverse.
_TINY = 2.0**-64


@dataclass(frozen=True)
class TokenRecords:
    """A last stage, whose result is a record of bytes. It takes the rotation's arguments."""

    #: The weight's columns, and whether the row is shorter and so is padded with zeros.
    columns: int
    pads: bool
    rotation: HadamardRows | None

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        program().effort = Effort.LIGHT
        (x,) = inputs
        work = scope.call.scratch(scope.compute, self.columns)
        if self.pads:
            clear(work)
            for i in vectors(x, unroll=1):
                work[i] = x[i]
        x = work if self.pads else replace(x, length=self.columns)
        if self.rotation:
            inner = replace(scope, writes_scratch=True, may_finish_late=None, delivery=None)
            self.rotation.emit(inner, [x], work)
            x = work
        _round(x, out.address)


def _round(x: Row, record: Value) -> None:
    largest = largest_magnitude(x)
    is_finite = largest < float("inf")
    memory.store(record.advance(TOKEN_SCALE), where(is_finite, largest / _LIMIT, float("nan")))
    boost = where(largest < _TINY, 1 / _TINY, constant(1, x.compute))
    gain = where(largest > 0, _LIMIT / (largest * boost), 0.0)
    shift = constant(rounding_constant(x.compute), x.compute)
    sums = Variable(constant(0, I32, x.lanes))
    assert isinstance(x.length, int)
    for group in loop(0, x.length // GROUP):
        rounded = fma(x[Span(group * GROUP, GROUP)] * boost, gain, shift)
        integers = (rounded.signed_bits - shift.signed_bits).to(I32)
        place = record.advance(TOKEN_GROUPS + group * token_group_bytes(features()))
        memory.store(place, integers.to(I8).view(U8))
        sums.value += fold(integers, operator.add, x.lanes)
        if has_corrections(features()):
            quad = fold(integers, operator.add, QUAD)
            pairs = quad.shuffle([0, 2]) + quad.shuffle([1, 3])
            word = reduce(pairs, operator.add) if features().vnni else pairs.to(I16)
            for bits, offset in CORRECTIONS.items():
                memory.store(place.advance(offset), word * -code_offset(bits))
    memory.store(record.advance(TOKEN_SUM), reduce(sums.value, operator.add))
