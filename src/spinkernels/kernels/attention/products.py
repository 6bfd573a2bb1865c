"""Attention's two matrix products, for a band of rows whose totals stay in registers."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from ...simd import dots, memory
from ...simd.control import Variable, loop
from ...simd.elements import F32, I16, I32
from ...simd.program import features
from ...simd.rows import Row, Span
from ...simd.values import Index, Value, concatenate, constant, fma
from .fetching import Fetcher


def multiply(
    left: list[Row],
    right: Row,
    depth: Index,
    wanted_columns: Index,
    ahead: Fetcher,
) -> Iterator[tuple[int, Span, Value]]:
    """Each span of left·right in float32, after its row and place. Unwanted ones may be left out.

    If `left` is int16, every two rows of `right` are interleaved.
    """
    assert isinstance(right.length, int)
    assert isinstance(left[0].length, int)
    rows, columns, lanes = len(left), right.length // left[0].length, right.lanes
    is_paired = left[0].element == I16
    # The totals, the fewer of a step's factors and vectors, one of the others, and a product.
    spare = 1 + (is_paired and not features().vnni)
    fitting = (n for n in range(1, 9) if n * rows + min(n, rows) + spare <= features().registers)
    count, together = max(n for n in fitting if columns % (n * lanes) == 0), 1 + is_paired
    zero = constant(0, I32 if is_paired else F32, lanes)
    for start in loop(0, wanted_columns, count * lanes):
        totals = [[Variable(zero) for _ in range(count)] for _ in left]
        for step in loop(0, depth, together):
            ahead.after_reading(count * lanes * together * right.element.size)
            part = right.part(step * columns + start * together, count * lanes * together)
            _add_outer_product(totals, [row.at(step) for row in left], part)
        # The caller's code compiles faster on a few wide vectors.
        joined = count & -count
        for row, column in product(range(rows), range(0, count, joined)):
            wide = concatenate([total.value for total in totals[row][column:][:joined]])
            yield row, Span(start + column * lanes, wide.width), wide.to(F32)


def _add_outer_product(totals: list[list[Variable]], factors: list[Value], right: Row) -> None:
    """Of the float or pair of integers at each address, and the vectors of `right`.

    Whichever are fewer stay in registers. The others are loaded as their turns come.
    """
    element, lanes = totals[0][0].value.element, right.lanes
    factor = cache(lambda row: memory.load(factors[row], element).splat(lanes))

    @cache
    def vector(column: int) -> Value:
        if element == F32:
            return right[Span(column * lanes, lanes)]
        return memory.load(right.at(2 * column * lanes), right.element, 2 * lanes).to(I16)

    cells = list(product(range(len(totals)), range(len(totals[0]))))
    if len(totals) < len(totals[0]):
        cells.sort(key=lambda cell: cell[1])
    for row, column in cells:
        total = totals[row][column]
        if element == F32:
            total.value = memory.in_order(fma(vector(column), factor(row), total.value))
        else:
            total.value = memory.pinned(dots.vpdpwssd(total.value, vector(column), factor(row)))
