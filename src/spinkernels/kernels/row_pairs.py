"""Writing a stage's results two rows at a time, so that both use each load of a parameter.

An item writes one half of its own row, and the same half of the row before. The halves take turns.
So every item does a whole row's work, and can share its loop with a walk along the next row.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..simd.aliasing import is_just_ahead, staggered
from ..simd.control import Variable, loop, when
from ..simd.elements import BOOL, I64, POINTER
from ..simd.program import tuning
from ..simd.rows import Row, Span, stack_row
from ..simd.streaming import prefetch_near
from ..simd.values import Value, as_value, concatenate, constant

#: A row's length must be a multiple of this, which is a step of `vectors` on the widest target.
LENGTH_MULTIPLE = 64

#: From some elements, their row's terms and their place, the results.
Formula: TypeAlias = Callable[[Value, Sequence[Value], Span], Value]


class RowPairs:
    """Each item calls `write_share` or `catch_up`, and a call's last item the second."""

    def __init__(self, x: Row, out: Row, terms: Sequence[Value], formula: Formula) -> None:
        """`terms` are the scalars in which this row's formula differs from another's."""
        self._x, self._out, self._terms, self._formula = x, out, terms, formula
        self._is_waiting = Variable(constant(False, BOOL), lasting=True)
        #: The half-written row: its two addresses, and where the rest of it begins.
        self._waiting_x, self._waiting_out, self._start = (
            Variable(as_value(0), lasting=True) for _ in range(3)
        )
        # That row's terms are operands in memory, since the registers have no room for them.
        size = len(terms) * x.lanes
        self._kept = stack_row(x.compute, size)
        self._slots = [Span(start, x.lanes) for start in range(0, size, x.lanes)]

    def write_share(self, walk: Callable[[Callable[[Span], None]], None]) -> None:
        """`walk` calls its argument for the spans of `vectors` over a row of this length."""
        # With no row waiting, this one stands in for it and is written twice.
        with when(~self._is_waiting.value):
            self._leave_waiting()
        x, start, (earlier_x, earlier_out) = self._x, self._start.value, self._waiting_rows()
        aliases = is_just_ahead(self._out, x)

        def write(span: Span) -> None:
            # The loops for a tail are emitted too, but never run.
            if span.width == x.lanes:
                return
            for in_half in staggered(span.halved(), x.lanes, x.length // 2, aliases):
                i = in_half.shifted(start)
                # Both are read before either is written, since `out` may be `x`.
                results = self._waiting_result(earlier_x, i), self._formula(x[i], self._terms, i)
                for out, result in zip((earlier_out, self._out), results, strict=True):
                    prefetch_near(out, i.start, i.width, tuning().norms_ahead_bytes)
                    out[i] = result

        walk(write)
        self._leave_waiting()
        self._start.value = x.length // 2 - start

    def catch_up(self) -> None:
        """Finish the row before, if it is half written. This one is left to the caller."""
        start, (x, out) = self._start.value, self._waiting_rows()
        with when(self._is_waiting.value):
            for at in loop(start, start + x.length // 2, x.lanes):
                i = Span(at, x.lanes)
                out[i] = self._waiting_result(x, i)
            self._is_waiting.value = constant(False, BOOL)

    def _leave_waiting(self) -> None:
        self._is_waiting.value = constant(True, BOOL)
        self._waiting_x.value = self._x.address.to(I64)
        self._waiting_out.value = self._out.address.to(I64)
        for slot, term in zip(self._slots, self._terms, strict=True):
            self._kept[slot] = term.splat(slot.width)

    def _waiting_rows(self) -> tuple[Row, Row]:
        return (
            replace(self._x, address=self._waiting_x.value.to(POINTER)),
            replace(self._out, address=self._waiting_out.value.to(POINTER)),
        )

    def _waiting_result(self, x: Row, i: Span) -> Value:
        terms = [concatenate([self._kept[slot]] * (i.width // slot.width)) for slot in self._slots]
        return self._formula(x[i], terms, i)
