"""Rotating a weight's rows, rounding them to nearest, and packing them into panels."""

import operator
from dataclasses import dataclass

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import F32, U8, U32, Element, compute_type
from ...simd.functions import rint, rounding_constant
from ...simd.kernel import Invocation
from ...simd.program import Effort, program
from ...simd.rows import Accumulator, Row, Span, clear, vectors
from ...simd.shuffles import transpose_squares
from ...simd.values import (
    Index,
    Value,
    clamp,
    concatenate,
    constant,
    maximum,
    minimum,
    reduce,
    where,
)
from ..hadamard.rows import HadamardRows
from ..pipeline import Scope
from .layout import EACH_BYTE, GROUP, LARGEST_SCALE, LINE, PANEL, PIECES, QUADS, code_offset

#: The scales that a group tries, around the one that just covers it. More gain under 0.3%.
SCALE_CANDIDATES = {4: (-1, 0, 1), 5: (0, 1), 8: (0,)}
# The side of a square of quads that every target transposes cheaply.
_SIDE = 4


@dataclass(frozen=True)
class PackPanels:
    """An item is a panel of "weight", which has so many "rows" of "width" finite elements.

    Each element is first multiplied by its row's one of "factors" and its column's of "gains".
    The caller takes the factors out of "row_scales" again.
    """

    bits: int
    columns: int
    rotation: HadamardRows | None
    input: Element

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        work = call.scratch(F32, self.columns)
        # A byte for each code and each scale, by group and then by row.
        codes = call.scratch(U8, PANEL * self.columns)
        scales = call.scratch(U8, PANEL * self.columns // GROUP)
        for panel in loop(call.begin, call.end):
            count = minimum(call.integer("rows") - panel * PANEL, PANEL)
            with when(count < PANEL):
                clear(codes)
                clear(scales)
            for lane in loop(0, count):
                row = panel * PANEL + lane
                self._read(call, row, work)
                unit = self._row_scale(call, row, work)
                for group in loop(0, self.columns // GROUP):
                    rounded, scale = self._round(work[Span(group * GROUP, GROUP)] / unit)
                    place = group * PANEL + lane
                    memory.store(codes.at(place * GROUP), _as_bytes(rounded, self._limit))
                    memory.store(scales.at(place), _as_bytes(scale, -1))
            self._pack_codes(call, panel, codes)
            self._pack_scales(call, panel, scales)

    @property
    def _limit(self) -> int:
        return code_offset(self.bits)

    def _read(self, call: Invocation, row: Index, work: Row) -> None:
        compute, width = compute_type(self.input), call.integer("width")
        x = Row(call.address("weight"), self.input, 0, compute).part(row * width, width)
        factor = Row(call.address("factors"), compute, 0, compute)[row]
        gains = Row(call.address("gains"), F32, width, compute)
        clear(work.part(width, self.columns - width))
        for i in vectors(x, unroll=1):
            work[i] = x[i] * factor * gains[i]
        if self.rotation:
            self.rotation.emit(Scope(call, 0, row, F32, [], [], True), [work], work)

    def _row_scale(self, call: Invocation, row: Index, work: Row) -> Value:
        """Store it, and return it. For a row of zeros, return 1."""
        highest, lowest = Accumulator(F32, maximum), Accumulator(F32, minimum)
        for i in vectors(work):
            highest.add(i, work[i])
            lowest.add(i, work[i])
        scale = self._covering_step(highest.result(), lowest.result()) / LARGEST_SCALE[self.bits]
        Row(call.address("row_scales"), F32, 0, F32)[row] = scale
        return where(scale > 0, scale, 1)

    def _covering_step(self, highest: Value, lowest: Value) -> Value:
        """The least step at which no value is off by more than half of it."""
        return maximum(highest / (self._limit - 0.5), lowest / (-self._limit - 0.5))

    def _round(self, values: Value) -> tuple[Value, Value]:
        """A group's codes and scale, for the candidate with the least squared error."""

        def codes_at(scale: Value) -> Value:
            return clamp(values / scale, -self._limit, self._limit - 1)

        best, least = constant(1, F32), constant(float("inf"), F32)
        if LARGEST_SCALE[self.bits] > 1:
            covering = rint(self._covering_step(reduce(values, maximum), reduce(values, minimum)))
            for offset in SCALE_CANDIDATES[self.bits]:
                scale = clamp(covering + offset, 1, LARGEST_SCALE[self.bits])
                errors = rint(codes_at(scale)) * scale - values
                loss = reduce(errors * errors, operator.add)
                best, least = where(loss < least, scale, best), minimum(least, loss)
        return codes_at(best), best

    def _pack_codes(self, call: Invocation, panel: Index, codes: Row) -> None:
        groups = self.columns // GROUP
        for group in loop(0, groups):
            lines = [constant(0, U32, PANEL)] * self.bits
            quads = _quads_across_rows(codes.at(group * (PANEL * GROUP)))
            for quad, pieces in zip(quads, PIECES[self.bits], strict=True):
                for line, shift, mask in pieces:
                    lines[line] |= (quad & mask * EACH_BYTE) << shift
            first = call.address("codes").advance((panel * groups + group) * (self.bits * LINE))
            for line, words in enumerate(lines):
                memory.store(first.advance(line * LINE), words)

    def _pack_scales(self, call: Invocation, panel: Index, scales: Row) -> None:
        pairs = self.columns // GROUP // 2 if LARGEST_SCALE[self.bits] > 1 else 0
        for pair in loop(0, pairs):
            even, odd = scales[Span(pair * (2 * PANEL), 2 * PANEL)].split(PANEL)
            place = call.address("group_scales").advance((panel * pairs + pair) * PANEL)
            memory.store(place, even | odd << 4)


def _as_bytes(x: Value, offset: int) -> Value:
    """Rounded to nearest, with `offset` added."""
    return (x + rounding_constant(F32)).bits.to(U8) + offset % 256


def _quads_across_rows(group: Value) -> list[Value]:
    """From a group's bytes, row after row, a vector for each quad with a word from every row."""
    quads = []
    for first in range(0, QUADS, _SIDE):
        parts = [
            memory.load(group.advance(row * QUADS + first, U32), U32, _SIDE) for row in range(PANEL)
        ]
        quads += transpose_squares([concatenate(parts[row::_SIDE]) for row in range(_SIDE)])
    return quads
