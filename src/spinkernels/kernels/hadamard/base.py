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
from ...simd.kernel import Call
from ...simd.program import target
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


def _eight_sums(load: Load, group: Index) -> list[Value]:
    sums = dict(_each_sum(load, group))
    return [sums[index] for index in range(8)]


def _signed_sum(
    so_far: tuple[Value, bool] | None, term: Value, negated: bool
) -> tuple[Value, bool]:
    if so_far is None:
        return term, negated
    total, total_negated = so_far
    if total_negated == negated:
        return total + term, negated
    return (total - term if negated else term - total), False


def _choices(matrix: NDArray[np.int8]) -> NDArray[np.int64]:
    """For each output and group, the index into `_eight_sums`, plus 8 where it is negated."""
    groups = matrix.reshape(len(matrix), -1, 4)
    differs_from_first = groups[..., 1:] != groups[..., :1]
    choices: NDArray[np.int64] = differs_from_first @ [1, 2, 4] + 8 * (groups[..., 0] < 0)
    return choices


class BasePass:
    """`apply` reads all its inputs before it stores an output, so it can work in place."""

    def __init__(
        self, call: Call, matrix: NDArray[np.int8], element: Element, columns: int
    ) -> None:
        self._matrix = matrix
        self.radix = len(matrix)
        # Two vectors share each table entry that is read.
        vectors = 2 if self.radix > LARGEST_UNROLLED else 1
        self.width = width = min(columns, vectors * target().lanes(element))
        # Where the totals outnumber Arm's registers, forming the sums twice beats spilling.
        self._in_halves = (
            not target().spills_cheaply and target().registers - 8 < self.radix <= LARGEST_UNROLLED
        )
        if self._in_halves:
            self._partial = call.scratch(element, self.radix // 2 * width)
        if self.radix > LARGEST_UNROLLED:
            groups = self.radix // 4
            self._batches = -(-groups // _MOST_GROUPS_AT_ONCE)
            self._batch = -(-groups // self._batches)
            self._sums = call.scratch(element, 16 * self._batch * width)
            self._partial = call.scratch(element, self.radix * width)

    def apply(self, load: Load, store: Store) -> None:
        if self.radix < 4:
            self._apply_directly(load, store)
        elif self.radix <= LARGEST_UNROLLED:
            self._apply_unrolled(load, store)
        else:
            self._apply_from_table(load, store)

    def _apply_directly(self, load: Load, store: Store) -> None:
        inputs = [load(index) for index in range(self.radix)]
        for output, signs in enumerate(self._matrix.tolist()):
            terms = (x if sign > 0 else -x for x, sign in zip(inputs, signs, strict=True))
            store(output, reduce(operator.add, terms))

    def _apply_unrolled(self, load: Load, store: Store) -> None:
        waiting = range(self.radix // 2 if self._in_halves else 0)
        slots = {output: Span(output * self.width, self.width) for output in waiting}
        for output, total in self._totals(load, waiting):
            self._partial[slots[output]] = total
        for output, total in self._totals(load, range(len(waiting), self.radix)):
            store(output, total)
        for output, slot in slots.items():
            store(output, self._partial[slot])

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

    def _apply_from_table(self, load: Load, store: Store) -> None:
        order, batch, partial = self.radix, self._batch, self._partial
        choices = _choices(self._matrix)
        last_start = (self._batches - 1) * batch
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
                slot = Span(output * self.width, self.width)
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
            sums = _eight_sums(load, start + group)
            for choice, value in enumerate([*sums, *(-value for value in sums)]):
                self._sums[Span((group * 16 + choice) * self.width, self.width)] = value

    def _sum_at(self, offset: Value) -> Value:
        return memory.load(self._sums.address.advance(offset), self._sums.element, self.width)
