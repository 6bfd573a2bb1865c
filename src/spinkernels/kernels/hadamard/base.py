"""Multiplying by the base matrix B, a vector of columns at a time.

Every output takes one of 16 signed sums from each four inputs. Forming those sums once leaves a
quarter of the additions: 252 for order 28, not 756.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...simd import memory
from ...simd.control import loop
from ...simd.elements import I64, U16, Element
from ...simd.kernel import Invocation
from ...simd.program import features, target, tuning
from ...simd.rows import Row, Span
from ...simd.values import Index, Value
from .butterflies import sum_and_difference

Load: TypeAlias = Callable[[Index], Value]
Store: TypeAlias = Callable[[Index, Value], None]

#: Up to this order B is spelled out in the code. Above it, a loop reads a table, which keeps the
#: time to compile flat.
LARGEST_UNROLLED = 40
# The sums of this many groups stay in the first-level cache while every output reads them.
_MOST_GROUPS_AT_ONCE = 19


def _each_sum(load: Load, group: Index) -> Iterator[tuple[int, Value]]:
    """a ± b ± c ± d, with its index, in which bits 0, 1 and 2 negate b, c and d."""
    a, b, c, d = (load(group * 4 + member) for member in range(4))
    front, back = sum_and_difference(a, b), sum_and_difference(c, d)
    for b_negated in (0, 1):
        for differ in (0, 1):
            plus, minus = sum_and_difference(front[b_negated], back[differ])
            yield b_negated | differ << 2, plus
            yield b_negated | 2 | (1 - differ) << 2, minus


def _signed_sum(
    so_far: tuple[Value, bool] | None, term: Value, negated: bool
) -> tuple[Value, bool]:
    if so_far is None:
        return term, negated
    total, total_negated = so_far
    if total_negated == negated:
        return total + term, negated
    return (total - term if negated else term - total), False


def _choices(matrix: NDArray[np.int8]) -> NDArray[np.uint8]:
    """For each output and group, the index from `_each_sum`, plus 8 where it is negated."""
    groups = matrix.reshape(len(matrix), -1, 4)
    a, b, c, d = ((groups[..., member] < 0).view(np.uint8) for member in range(4))
    return np.asarray((a ^ b) | (a ^ c) << 1 | (a ^ d) << 2 | a << 3, np.uint8)


class BasePass:
    """`apply` reads all its inputs before it stores an output, so it can work in place."""

    def __init__(
        self, call: Invocation, matrix: NDArray[np.int8], element: Element, columns: int
    ) -> None:
        self._matrix = matrix
        self.radix = order = len(matrix)
        # The totals of a small B stay in registers, beside the few sums that feed them.
        in_registers = order <= LARGEST_UNROLLED and (
            order <= features().registers - 4 or not tuning().spills_cheaply
        )
        # Otherwise two vectors make whole cache lines, and share each table entry that is read.
        self.width = width = min(columns, (1 if in_registers else 2) * target().lanes(element))
        self.apply: Callable[[Load, Store], None]
        if order < 4:
            self.apply = self._apply_directly
        elif in_registers:
            # Where the totals are too many, forming the sums twice beats spilling.
            self._in_halves = not tuning().spills_cheaply and order > features().registers - 8
            self._partial = call.scratch(element, self._in_halves * order // 2 * width)
            self.apply = self._apply_in_registers
        elif order <= LARGEST_UNROLLED:
            self._sums = call.scratch(element, 2 * order * width)
            self.apply = self._apply_from_sums
        else:
            batches = -(-order // (4 * _MOST_GROUPS_AT_ONCE))
            self._batch = -(-order // (4 * batches))
            self._sums = call.scratch(element, 16 * self._batch * width)
            self._partial = call.scratch(element, order * width)
            self.apply = self._apply_from_table

    def _slot(self, index: Index) -> Span:
        return Span(index * self.width, self.width)

    def _apply_directly(self, load: Load, store: Store) -> None:
        inputs = [load(index) for index in range(self.radix)]
        for output, signs in enumerate(self._matrix.tolist()):
            terms = (x if sign > 0 else -x for x, sign in zip(inputs, signs, strict=True))
            store(output, reduce(operator.add, terms))

    def _apply_in_registers(self, load: Load, store: Store) -> None:
        waiting = range(self.radix // 2 if self._in_halves else 0)
        for output, total in self._totals(load, waiting):
            self._partial[self._slot(output)] = total
        for output, total in self._totals(load, range(len(waiting), self.radix)):
            store(output, total)
        for output in waiting:
            store(output, self._partial[self._slot(output)])

    def _totals(self, load: Load, outputs: range) -> list[tuple[int, Value]]:
        """A group at a time, so that the registers hold the totals and only a few sums."""
        # Each total, and whether it stands for its negative. That saves negating the first term.
        totals: dict[int, tuple[Value, bool]] = {}
        for group, column in enumerate(_choices(self._matrix).T.tolist() if outputs else []):
            for index, term in _each_sum(load, group):
                takers = [output for output in outputs if column[output] % 8 == index]
                term = memory.in_order(term) if takers else term
                for output in takers:
                    total, negated = _signed_sum(totals.get(output), term, column[output] >= 8)
                    totals[output] = memory.in_order(total) if group else total, negated
        return [(o, -total if negated else total) for o, (total, negated) in sorted(totals.items())]

    def _apply_from_sums(self, load: Load, store: Store) -> None:
        for group in loop(0, self.radix // 4):
            for index, value in _each_sum(load, group):
                self._sums[self._slot(group * 8 + index)] = value
        for output, choices in enumerate(_choices(self._matrix).tolist()):
            so_far = None
            for group, choice in enumerate(choices):
                term = self._sums[self._slot(group * 8 + choice % 8)]
                total, negated = so_far = _signed_sum(so_far, term, choice >= 8)
            store(output, -total if negated else total)

    def _apply_from_table(self, load: Load, store: Store) -> None:
        order, batch, partial = self.radix, self._batch, self._partial
        choices = _choices(self._matrix)
        last_start = (order // 4 - 1) // batch * batch
        # Byte offsets into the sums, in the order in which the loops read them.
        slots = choices + 16 * (np.arange(order // 4) % batch)
        offsets = (slots * self.width * partial.element.size).astype("<u2")
        pieces = (offsets[:, at : at + batch].tobytes() for at in range(0, order // 4, batch))
        table = Row(memory.table(b"".join(pieces)), U16, offsets.size, I64)

        def add_batch(start: Index, groups: int, *, first: bool, last: bool) -> None:
            self._tabulate_sums(load, start, groups)
            for output in loop(0, order):
                entries = table.part(start * order + output * groups, groups)
                terms = [self._sum_at(entries[group]) for group in range(groups)]
                # Two chains of additions, so that neither waits for the other.
                chains = [
                    reduce(operator.add, chain) for chain in (terms[::2], terms[1::2]) if chain
                ]
                total = reduce(operator.add, chains)
                slot = self._slot(output)
                if not first:
                    total = total + partial[slot]
                if last:
                    store(output, total)
                else:
                    partial[slot] = total

        if last_start:
            add_batch(0, batch, first=True, last=False)
        for start in loop(batch, last_start, batch):
            add_batch(start, batch, first=False, last=False)
        add_batch(last_start, order // 4 - last_start, first=not last_start, last=True)

    def _tabulate_sums(self, load: Load, start: Index, groups: int) -> None:
        for group in loop(0, groups):
            for index, value in _each_sum(load, start + group):
                self._sums[self._slot(group * 16 + index)] = value
                self._sums[self._slot(group * 16 + index + 8)] = -value

    def _sum_at(self, offset: Value) -> Value:
        return memory.load(self._sums.address.advance(offset), self._sums.element, self.width)
