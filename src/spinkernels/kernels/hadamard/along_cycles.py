"""Two ways to multiply by a cyclic base matrix, with its signs spelled out in one loop body."""

import operator
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

from ...simd import memory
from ...simd.control import Variable, loop
from ...simd.elements import I64, U16, Element
from ...simd.kernel import Invocation
from ...simd.program import target, tuning
from ...simd.rows import Row, Span
from ...simd.values import Index, Value, as_value, constant, fma, minimum, where
from .cycles import Cycles
from .sums import Load, Store, choices_of, each_sum, signed_sum, sums_of

# A tile has as many outputs as this many groups have inputs. With its terms, it fits 16 registers.
_TILE_GROUPS = 3
_SMALLEST_REGISTER_BYTES = 16


class Batches:
    """A few groups' sums are in registers, and the totals wait in memory for the next few.

    A batch takes the next few inputs of every cycle. The totals are rotated as far between
    batches, so that each slot always takes the same signs. They go to and fro between two rows.
    """

    def __init__(self, call: Invocation, cycles: Cycles, element: Element, width: int) -> None:
        self._matrix, self._cycles, self._width = cycles.matrix, cycles, width
        self._totals = call.scratch(element, 2 * len(cycles.matrix) * width)

    def _slot(self, index: Index) -> Span:
        return Span(index * self._width, self._width)

    def apply(self, load: Load, store: Store) -> None:
        cycles, order = self._cycles, len(self._matrix)
        groups = range(tuning().groups_in_registers)
        steps = 4 * len(groups) // len(cycles.starts)
        members = [(start, step) for start in cycles.starts for step in range(steps)]
        choices = choices_of(self._matrix[:, [start + step for start, step in members]]).tolist()
        batches = -(-cycles.length // steps)

        size = order * self._width
        old, new = (Variable(self._totals.at(start)) for start in (0, size))

        def totals(address: Variable) -> Row:
            return replace(self._totals, address=address.value)

        def border_terms(output: int) -> Value:
            terms = (load(i) * int(self._matrix[output, i]) for i in cycles.borders)
            return reduce(operator.add, terms, constant(0, self._totals.element, self._width))

        for output in cycles.borders:
            self._totals[self._slot(output)] = border_terms(output)
        for start in cycles.starts:
            initial = border_terms(start)
            for slot in loop(start, start + cycles.length):
                self._totals[self._slot(slot)] = initial

        def inputs(first: Value, member: Index) -> Value:
            """Zero past the end of a cycle."""
            assert isinstance(member, int)
            start, step = members[member]
            if step < cycles.length - (batches - 1) * steps:
                return load(first + start + step)
            value = load(minimum(first + step, cycles.length - 1) + start)
            return where(first + step < cycles.length, value, 0)

        for batch in loop(0, batches):
            sums = [dict(each_sum(partial(inputs, as_value(batch) * steps), g)) for g in groups]
            before, after = totals(old), totals(new)
            old.value, new.value = after.address, before.address
            for output, source in enumerate(cycles.rotated(steps).tolist()):
                total = before[self._slot(source)]
                for terms, choice in zip(sums, choices[output], strict=True):
                    total = total - terms[choice - 8] if choice >= 8 else total + terms[choice]
                after[self._slot(output)] = total

        slots = cycles.rotated((1 - batches) * steps).astype("<u2")
        table = Row(memory.table(slots.tobytes()), U16, order, I64)
        for place in loop(0, order):
            store(place, totals(old)[self._slot(table[place])])


class Tiles:
    """All the sums are in memory, and a tile of totals in registers shares each one that is loaded.

    A group takes the next few inputs of every cycle, and a tile the next few outputs. Each tile
    goes once round the cycles from its own first place, so all of them meet the same signs.
    """

    def __init__(self, call: Invocation, cycles: Cycles, element: Element, width: int) -> None:
        self._cycles, self._width = cycles, width
        self._lanes = min(width, target().lanes(element))
        self._group_steps = 4 // len(cycles.starts)
        self._tile_steps = _TILE_GROUPS * self._group_steps
        self._tiles = -(-cycles.length // self._tile_steps)
        self._lap_groups = cycles.length // self._group_steps
        # With borders a cycle's length is odd, so a lap that wraps round meets other groups there.
        later_groups = (self._tiles - 1) * _TILE_GROUPS if cycles.borders else 0
        self._groups = self._lap_groups + later_groups
        # Each tile then has a last group of its own: the rest of its lap, and the borders.
        self._last_groups = self._tiles if cycles.borders else 0
        self._sums = call.scratch(element, 8 * (self._groups + self._last_groups) * width)
        self._results = call.scratch(element, 4 * _TILE_GROUPS * width)
        inputs = [start + step for start, step in self._places(range(cycles.length))]
        self._choices = choices_of(cycles.matrix[:, [*inputs, *cycles.borders]])

    def _places(self, steps: range) -> list[tuple[int, int]]:
        return [(start, step) for step in steps for start in self._cycles.starts]

    def _slot(self, index: Index) -> Span:
        return Span(index * self._width, self._width)

    def _group(self, group: Index) -> Row:
        return self._sums.part(group * (8 * self._width), 8 * self._width)

    def apply(self, load: Load, store: Store) -> None:
        self._tabulate_sums(load)
        starts, length, borders = self._cycles.starts, self._cycles.length, self._cycles.borders
        outputs = [start + step % length for start, step in self._places(range(self._tile_steps))]
        for tile in loop(0, self._tiles):
            self._add_up(outputs, tile)
            first = as_value(tile * self._tile_steps)
            for step in loop(0, minimum(length - first, self._tile_steps)):
                for cycle, start in enumerate(starts):
                    result = self._results[self._slot(step * len(starts) + cycle)]
                    store(first + step + start, result)
        if borders:
            self._add_up(list(borders), 0)
            for index, output in enumerate(borders):
                store(output, self._results[self._slot(index)])

    def _tabulate_sums(self, load: Load) -> None:
        length = self._cycles.length

        def inputs(first: Index, steps: range) -> list[Value]:
            places = ((start, as_value(first + step)) for start, step in self._places(steps))
            return [load(where(at < length, at, at - length) + start) for start, at in places]

        def tabulate(group: Index, members: list[Value]) -> None:
            for index, value in sums_of(*members):
                self._group(group)[self._slot(index)] = value

        for group in loop(0, self._groups):
            tabulate(group, inputs(group * self._group_steps, range(self._group_steps)))
        for tile in loop(0, self._last_groups):
            rest = range(self._lap_groups * self._group_steps, length)
            members = [*inputs(tile * self._tile_steps, rest), *map(load, self._cycles.borders)]
            tabulate(tile + self._groups, members)

    def _add_up(self, outputs: list[int], tile: Index) -> None:
        """Into `_results`, a register's columns at a time, so that whole lines can be stored."""
        for column in loop(0, self._width, self._lanes):
            totals = _Totals(self._sums.element, self._lanes)
            laps = zip(self._choices[outputs].T.tolist(), self._lap(tile, column), strict=True)
            for choices, (sums, first) in laps:
                for index in dict.fromkeys(choice % 8 for choice in choices):
                    term = sums[Span((first + index) * self._width, self._lanes)]
                    for output, choice in enumerate(choices):
                        if choice % 8 == index:
                            totals.add(output, term, negated=choice >= 8)
            for output in range(len(outputs)):
                self._results[Span(column + output * self._width, self._lanes)] = totals[output]

    def _lap(self, tile: Index, column: Index) -> Iterator[tuple[Row, int]]:
        """For each group that a tile meets: a row of sums, and the group's first slot in it."""

        def sums_from(group: Index) -> Row:
            return replace(self._sums, address=self._group(group).at(column))

        first = as_value(tile * _TILE_GROUPS)
        own, wrapped = sums_from(first), sums_from(first - self._groups)
        for group in range(self._lap_groups):
            if self._cycles.borders:
                yield own, 8 * group
            else:
                # Choosing between two addresses takes fewer instructions than wrapping an index.
                address = where(first < self._groups - group, own.address, wrapped.address)
                yield replace(own, address=address), 8 * group
        if self._cycles.borders:
            yield sums_from(tile + self._groups), 0


class _Totals:
    """Sums in registers, which take their terms in turns."""

    def __init__(self, element: Element, lanes: int) -> None:
        self._totals: dict[int, tuple[Value, bool]] = {}
        self._counts: Counter[int] = Counter()
        self._can_pin = lanes * element.size >= _SMALLEST_REGISTER_BYTES
        # A multiply-add by 1 has the bits of an addition.
        multiplies = tuning().multiplies_totals and element.kind == "float"
        ones = constant([1] * lanes, element)
        self._ones = self._pinned(memory.opaque(ones)) if multiplies else None

    def _pinned(self, value: Value) -> Value:
        return memory.pinned(value) if self._can_pin else value

    def add(self, output: int, term: Value, *, negated: bool) -> None:
        so_far = self._totals.get(output)
        if self._ones is not None and output % 2 and so_far and not so_far[1]:
            total, negated = fma(-term if negated else term, self._ones, so_far[0]), False
        else:
            total, negated = signed_sum(so_far, term, negated)
        # Left alone, LLVM finishes one total at a time, and spills the terms for the others.
        # Pinning after every term would be no faster, and slower to compile.
        self._counts[output] += 1
        self._totals[output] = total if self._counts[output] % 2 else self._pinned(total), negated

    def __getitem__(self, output: int) -> Value:
        total, negated = self._totals[output]
        return -total if negated else total
