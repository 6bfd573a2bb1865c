"""Writing a stage's results four rows at a time, where `RowPairs` writes two.

An item writes one quarter of its own row, and the same quarter of the three rows before. The
quarters take turns. A loop goes through the rows, while the parameters wait in registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from ..simd.control import Variable, loop, when
from ..simd.elements import I64, POINTER
from ..simd.rows import UNROLL, Row, Span, stack_row
from ..simd.values import Index, Value, as_value, minimum, where

TEAM = 4

#: It loads the parameters at a place. What it returns takes a row's elements there, and its terms.
FormulaAt: TypeAlias = Callable[[Span], Callable[[Value, Sequence[Value]], Value]]


class RowTeams:
    """With the interface of `RowPairs`. Each quarter of a row is whole steps of `vectors`."""

    def __init__(self, x: Row, out: Row, terms: Sequence[Value], formula_at: FormulaAt) -> None:
        self._x, self._out, self._terms, self._formula_at = x, out, terms, formula_at
        self._width = UNROLL * x.lanes
        #: How many rows are partly written, and which quarter is next.
        self._waiting, self._turn = (Variable(as_value(0), lasting=True) for _ in range(2))
        # A row's addresses and terms are kept under the quarter that it began with.
        self._addresses = stack_row(I64, TEAM * 2)
        count = TEAM * len(terms)
        self._kept = stack_row(x.compute, count)
        # Every step moves on by this much, to align its stores. The two ends are then written
        # twice, which would be wrong in place.
        start, size = out.address.to(I64), out.element.size
        self._head = where(start == x.address.to(I64), 0, (-start & x.lanes * size - 1) // size)

    def write_share(self, walk: Callable[[Callable[[Span], None]], None]) -> None:
        turn, rows = self._turn.value, self._waiting.value + 1
        for index, row in enumerate((self._x, self._out)):
            self._addresses[2 * turn + index] = row.address.to(I64)
        for index, term in enumerate(self._terms):
            self._kept[turn * len(self._terms) + index] = term
        with when(self._head != 0):
            first = Span(0, self._x.lanes)
            self._out[first] = self._formula_at(first)(self._x[first], self._terms)

        def write(span: Span) -> None:
            # The loops for a tail are emitted too, but never run.
            if span.width == self._width:
                with when(as_value(span.start) % (TEAM * span.width) == 0):
                    self._write(turn, span.start // TEAM, 0, rows)

        walk(write)
        self._waiting.value, self._turn.value = minimum(rows, TEAM - 1), (turn + 1) % TEAM

    def catch_up(self) -> None:
        with when(self._waiting.value > 0):
            for done in loop(0, TEAM - 1):
                oldest = minimum(self._waiting.value, (TEAM - 1) - done)
                for at in loop(0, self._x.length // TEAM, self._width):
                    self._write((self._turn.value + done) % TEAM, at, 1, oldest + 1)
            self._waiting.value = as_value(0)

    def _write(self, quarter: Value, at: Index, first_age: int, stop_age: Value) -> None:
        """One step of each row in a range of ages. This item's has age 0, the one before 1."""
        length, count = self._x.length, len(self._terms)
        start = quarter * (length // TEAM) + at + self._head
        i = Span(minimum(start, length - self._width), self._width)
        formula = self._formula_at(i)
        for age in loop(first_age, stop_age):
            slot = (self._turn.value - age) & (TEAM - 1)
            x, out = (
                replace(row, address=self._addresses[2 * slot + index].to(POINTER))
                for index, row in enumerate((self._x, self._out))
            )
            out[i] = formula(x[i], [self._kept[slot * count + index] for index in range(count)])
