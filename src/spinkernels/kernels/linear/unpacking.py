"""Rows of a quantised weight, back as floats in their original basis."""

import operator
from dataclasses import dataclass
from functools import reduce

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import F32, I32, I64, U8, Element, compute_type
from ...simd.kernel import Invocation
from ...simd.program import Effort, program
from ...simd.rows import Row, Span, vectors
from ...simd.values import Index, Value, as_value, concatenate
from ..hadamard.rows import HadamardRows
from ..pipeline import Scope
from .layout import GROUP, LARGEST_SCALE, LINE, PANEL, PIECES, QUAD, code_offset


@dataclass(frozen=True)
class UnpackRows:
    """An item is one of "indices", whose row goes to "out" at "width" elements.

    With "adds" the row is added to what is there. A negative index is passed over.
    """

    bits: int
    columns: int
    #: The inverse of the weight's rotation.
    rotation: HadamardRows | None
    output: Element

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        work = call.scratch(compute_type(self.output), self.columns)
        for item in loop(call.begin, call.end):
            row = memory.load(call.address("indices").advance(item, I64), I64)
            with when(row >= 0):
                self._unpack(call, item, row, work)

    def _unpack(self, call: Invocation, item: Index, row: Value, work: Row) -> None:
        compute, width = compute_type(self.output), call.integer("width")
        for group in loop(0, self.columns // GROUP):
            work[Span(group * GROUP, GROUP)] = self._integers(call, row, group).to(compute)
        if self.rotation:
            self.rotation.emit(Scope(call, 0, item, compute, [], [], True), [work], work)
        scale = Row(call.address("row_scales"), F32, 0, compute)[row]
        out = Row(call.address("out"), self.output, 0, compute).part(item * width, width)
        with when(call.integer("adds") == 0):
            for i in vectors(out, unroll=1):
                out[i] = work[i] * scale
        with when(call.integer("adds") != 0):
            for i in vectors(out, unroll=1):
                out[i] = out[i] + work[i] * scale

    def _integers(self, call: Invocation, row: Value, group: Index) -> Value:
        """Code times group scale."""
        place, lane = row // PANEL * (self.columns // GROUP) + group, row % PANEL
        first = call.address("codes").advance(place * (self.bits * LINE) + lane * QUAD)
        lines = [memory.load(first.advance(line * LINE), U8, QUAD) for line in range(self.bits)]
        quads = [
            reduce(operator.or_, (lines[line] >> shift & mask for line, shift, mask in pieces))
            for pieces in PIECES[self.bits]
        ]
        codes = concatenate(quads).to(I32) - code_offset(self.bits)
        if self.bits == 8:
            return codes
        both = memory.load(call.address("group_scales").advance(place // 2 * PANEL + lane), U8)
        stored = both.to(I32) >> as_value(group % 2 * 4).to(I32)
        return codes * ((stored & LARGEST_SCALE[self.bits] - 1) + 1)
