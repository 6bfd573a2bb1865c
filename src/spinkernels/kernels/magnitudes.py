"""How large a matrix's rows and columns are. Its rows have "length" elements."""

from dataclasses import dataclass

from ..simd.control import loop
from ..simd.elements import F64, Element, compute_type
from ..simd.kernel import Invocation
from ..simd.rows import Row, clear, vectors
from ..simd.values import Index, fma, minimum
from .quantize import largest_magnitude

#: The rows whose squares one item adds up.
BAND = 128


def _row(call: Invocation, name: str, index: Index, element: Element, compute: Element) -> Row:
    length = call.integer("length")
    return Row(call.address(name), element, 0, compute).part(index * length, length)


@dataclass(frozen=True)
class RowPeaks:
    """An item is a row of "matrix". Its largest magnitude, or its NaN, goes to "out"."""

    input: Element

    def emit(self, call: Invocation) -> None:
        compute = compute_type(self.input)
        peaks = Row(call.address("out"), compute, 0, compute)
        for row in loop(call.begin, call.end):
            peaks[row] = largest_magnitude(_row(call, "matrix", row, self.input, compute))


@dataclass(frozen=True)
class ColumnEnergies:
    """An item is a band of the "rows" of "matrix", whose sums of squares are a row of "out"."""

    input: Element

    def emit(self, call: Invocation) -> None:
        for band in loop(call.begin, call.end):
            sums = _row(call, "out", band, F64, F64)
            clear(sums)
            for row in loop(band * BAND, minimum(call.integer("rows"), (band + 1) * BAND)):
                x = _row(call, "matrix", row, self.input, F64)
                for i in vectors(x):
                    sums[i] = fma(x[i], x[i], sums[i])
