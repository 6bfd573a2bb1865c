"""Multiplying by the base matrix B, a vector of columns at a time.

Every output takes one of 16 signed sums from each four inputs. Forming those sums once leaves a
quarter of the additions: 252 for order 28, not 756.
"""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from ...simd import memory
from ...simd.control import loop
from ...simd.elements import I64, U16, Element
from ...simd.kernel import Invocation
from ...simd.program import Effort, features, program, target, tuning
from ...simd.rows import Row, Span
from ...simd.values import Index, Value
from .along_cycles import Batches, Tiles
from .cycles import find_cycles
from .sums import Load, Store, choices_of, each_sum, signed_sum

# The sums of this many groups stay in the first-level cache while every output reads them.
_MOST_GROUPS_AT_ONCE = 19
# A loop over cycles spells out whole rows or columns, so a larger order would compile too slowly.
_LARGEST_CYCLIC = 180
# A larger order that is spelled out would take over 300 ms to compile at full effort.
_LARGEST_FULLY_OPTIMISED = 60


class BasePass:
    """`apply` reads all its inputs before it stores an output, so it can work in place."""

    def __init__(
        self, call: Invocation, matrix: NDArray[np.int8], element: Element, columns: int
    ) -> None:
        self._matrix = matrix
        self.radix = order = len(matrix)
        is_unrolled = order <= tuning().largest_unrolled_order
        # The totals of a small B stay in registers, beside the few sums that feed them.
        in_registers = is_unrolled and (
            order <= features().registers - 4 or not tuning().spills_cheaply
        )
        cycles = find_cycles(matrix) if not is_unrolled and order <= _LARGEST_CYCLIC else None
        in_batches = tuning().groups_in_registers > 0 and (is_unrolled or cycles is not None)
        # Otherwise two vectors make whole cache lines, and share each table entry that is read.
        vectors = 1 if in_registers or in_batches else 2
        self.width = width = min(columns, vectors * target().lanes(element))
        self.apply: Callable[[Load, Store], None]
        if order < 4:
            self.apply = self._apply_directly
        elif in_registers:
            # Where the totals are too many, forming the sums twice beats spilling.
            self._in_halves = not tuning().spills_cheaply and order > features().registers - 8
            self._partial = call.scratch(element, self._in_halves * order // 2 * width)
            self.apply = self._apply_in_registers
        elif cycles and in_batches and (cycles.borders or not tuning().tiles_without_borders):
            self.apply = Batches(call, cycles, element, width).apply
        elif cycles:
            if order > _LARGEST_FULLY_OPTIMISED:
                program().effort = Effort.LIGHT
            self.apply = Tiles(call, cycles, element, width).apply
        elif in_batches:
            if order > _LARGEST_FULLY_OPTIMISED:
                program().effort = Effort.LIGHT
            self._partial = call.scratch(element, order * width)
            self.apply = self._apply_in_batches
        elif is_unrolled:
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
        for group, column in enumerate(choices_of(self._matrix).T.tolist() if outputs else []):
            for index, term in each_sum(load, group):
                takers = [output for output in outputs if column[output] % 8 == index]
                term = memory.in_order(term) if takers else term
                for output in takers:
                    total, negated = signed_sum(totals.get(output), term, column[output] >= 8)
                    totals[output] = memory.in_order(total) if group else total, negated
        return [(o, -total if negated else total) for o, (total, negated) in sorted(totals.items())]

    def _apply_in_batches(self, load: Load, store: Store) -> None:
        """A few groups' sums are in registers, and the totals wait in memory for the next few."""
        choices, groups = choices_of(self._matrix).tolist(), range(self.radix // 4)
        batch = tuning().groups_in_registers
        is_negated = [False] * self.radix
        for start in groups[::batch]:
            sums = {group: dict(each_sum(load, group)) for group in groups[start : start + batch]}
            for output, row in enumerate(choices):
                slot = self._slot(output)
                so_far = (self._partial[slot], is_negated[output]) if start else None
                for group, terms in sums.items():
                    so_far = signed_sum(so_far, terms[row[group] % 8], row[group] >= 8)
                assert so_far is not None
                total, is_negated[output] = so_far
                if groups[-1] in sums:
                    store(output, -total if is_negated[output] else total)
                else:
                    self._partial[slot] = total
            memory.forget_loads()

    def _apply_from_sums(self, load: Load, store: Store) -> None:
        for group in loop(0, self.radix // 4):
            for index, value in each_sum(load, group):
                self._sums[self._slot(group * 8 + index)] = value
        for output, choices in enumerate(choices_of(self._matrix).tolist()):
            so_far = None
            for group, choice in enumerate(choices):
                term = self._sums[self._slot(group * 8 + choice % 8)]
                total, negated = so_far = signed_sum(so_far, term, choice >= 8)
            store(output, -total if negated else total)

    def _apply_from_table(self, load: Load, store: Store) -> None:
        order, batch, totals = self.radix, self._batch, self._partial
        choices = choices_of(self._matrix)
        last_start = (order // 4 - 1) // batch * batch
        # Byte offsets into the sums, in the order in which the loops read them.
        slots = choices + 16 * (np.arange(order // 4) % batch)
        offsets = (slots * self.width * totals.element.size).astype("<u2")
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
                    total = total + totals[slot]
                if last:
                    store(output, total)
                else:
                    totals[slot] = total

        if last_start:
            add_batch(0, batch, first=True, last=False)
        for start in loop(batch, last_start, batch):
            add_batch(start, batch, first=False, last=False)
        add_batch(last_start, order // 4 - last_start, first=not last_start, last=True)

    def _tabulate_sums(self, load: Load, start: Index, groups: int) -> None:
        for group in loop(0, groups):
            for index, value in each_sum(load, start + group):
                self._sums[self._slot(group * 16 + index)] = value
                self._sums[self._slot(group * 16 + index + 8)] = -value

    def _sum_at(self, offset: Value) -> Value:
        return memory.load(self._sums.address.advance(offset), self._sums.element, self.width)
