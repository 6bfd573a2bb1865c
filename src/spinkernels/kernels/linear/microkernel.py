"""The product's innermost loop: a tile of rows and tokens, over a run of groups."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

from ...simd.control import Variable, loop, when
from ...simd.elements import I32
from ...simd.program import target
from ...simd.rows import Row, Span
from ...simd.values import Index, Value, as_value, constant
from .methods import Method, Operands, Totals


@dataclass(frozen=True)
class Microkernel:
    method: Method
    rows: int
    tokens: int
    #: For a group, its weights, and where each token's integers lie.
    operands: Callable[[Index], Operands]
    places: Callable[[Index], list[Value]]

    def add_run(self, sums: Row, start: Index, end: Index) -> None:
        """`sums` has the rows of one token after another. A run from group 0 overwrites them."""
        lanes, is_first = target().lanes(I32), as_value(start) == 0
        spans = [Span(at, lanes) for at in range(0, self.tokens * self.rows, lanes)]
        zeros = [[constant(0, I32, lanes)] * (self.rows // lanes)] * self.tokens

        def placed(totals: Totals) -> list[tuple[Span, Value]]:
            return list(zip(spans, chain.from_iterable(totals), strict=True))

        if self.method.fits_registers(len(spans)):
            totals = placed(self._in_registers(zeros, start, end))
            with when(is_first):
                for span, total in totals:
                    sums[span] = total
            with when(~is_first):
                for span, total in totals:
                    sums[span] += total
            return
        # Adding each group to scratch is a tenth faster than the spills that LLVM would choose.
        with when(is_first):
            for span, zero in placed(zeros):
                sums[span] = zero
        for group in loop(start, end):
            for span, total in placed(self._accumulate(zeros, group)):
                sums[span] += total

    def _accumulate(self, totals: Totals, group: Index) -> Totals:
        return self.method.accumulate(totals, self.operands(group), self.places(group))

    def _in_registers(self, zeros: Totals, start: Index, end: Index) -> Totals:
        totals = [[Variable(zero) for zero in row] for row in zeros]
        for group in loop(start, end):
            after = self._accumulate([[total.value for total in row] for row in totals], group)
            for row, values in zip(totals, after, strict=True):
                for total, value in zip(row, values, strict=True):
                    total.value = value
        return self.method.in_order([[total.value for total in row] for row in totals])
