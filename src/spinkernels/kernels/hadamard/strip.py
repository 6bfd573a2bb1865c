"""Scratch for many transforms side by side, one in each lane, and the passes over it."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from ...simd import memory
from ...simd.control import loop
from ...simd.elements import Element
from ...simd.kernel import Invocation
from ...simd.program import target
from ...simd.rows import Row, Span
from ...simd.target import CACHE_LINE
from ...simd.values import Index, Value
from ..pipeline import scoped
from .butterflies import Butterflies, across_vectors, powers_of_two
from .transform import (
    ButterflyPass,
    Pass,
    Transform,
    base_pass,
    radices,
    unpadded_radices,
    widest_radix,
)


def padded_place(slot: Index, pitch: int, padded: Sequence[int], element: Element) -> Index:
    """Where a slot begins, if a cache line is left free after every block of each `padded` size."""
    lines = sum(slot >> size.bit_length() - 1 for size in padded)
    return slot * pitch + lines * (CACHE_LINE // element.size)


class Strip:
    """A slot holds one element of each of `columns` transforms. See `Tuning.fuses_strips`."""

    def __init__(
        self,
        call: Invocation,
        transform: Transform,
        compute: Element,
        columns: int,
        *,
        is_fused: bool = False,
    ) -> None:
        self.transform, self.compute, self.columns = transform, compute, columns
        element, power = transform.work_type(compute), transform.power
        factors = radices(power, widest_radix()) if is_fused else unpadded_radices(power)
        padded = list(accumulate(factors, operator.mul)) if is_fused else []
        self._place = partial(padded_place, pitch=columns, padded=padded, element=element)
        #: The slots that are filled together. If several, `entering` applies the first pass.
        self.together = factors.pop(0) if is_fused and factors else 1
        stages = (powers_of_two(1, radix) for radix in factors)
        self._passes: list[Pass] = [
            *(ButterflyPass(Butterflies(s, [], s), target().lanes(element)) for s in stages),
            *base_pass(call, transform, element, columns),
        ]
        self._work = call.scratch(element, self._place(transform.length))
        # The last pass's results wait here, so that the outer caches need not take them back.
        has_panel = is_fused and factors and not transform.base
        self._panel = call.scratch(element, factors[-1] * columns) if has_panel else None
        self._scale = transform.entry_scale(call.real(scoped(0, "scale")), compute)
        self._signs = call.address(scoped(0, "signs")) if transform.signs else None

    def row(self, slot: Index) -> Row:
        """Those that are filled together follow it without a gap."""
        return self._work.part(self._place(slot), self.columns)

    def index_in(self, slot: Index) -> Index:
        """The element that a slot holds.

        The passes take a slot's bits from low to high, so the nth bit stands for the nth stage.
        """
        moves: dict[int, int] = defaultdict(int)
        for bit, stage in enumerate(self.transform.stages):
            moves[stage.bit_length() - 1 - bit] |= 1 << bit
        index = slot & (moves.pop(0, 0) | -self.transform.power)
        for shift, mask in moves.items():
            index += (slot & mask) << shift if shift > 0 else (slot & mask) >> -shift
        return index

    def _signed(self, value: Value, side: str, position: Index) -> Value:
        if self._signs is None or self.transform.signs != side:
            return value
        return value * memory.load(self._signs.advance(position, self.compute), self.compute)

    def entering(self, values: Sequence[Value], positions: Sequence[Index]) -> list[Value]:
        """What slots that are filled together get. `positions` are on the whole axis."""
        signed = (self._signed(x, "input", at) for x, at in zip(values, positions, strict=True))
        scaled = (x if self._scale is None else x * self._scale for x in signed)
        return across_vectors([x.to(self._work.element) for x in scaled])

    def leaving(self, total: Value, position: Index) -> Value:
        return self._signed(self.transform.finish(total), "output", position)

    def run(
        self,
        used: Index,
        gather: Callable[[Index], None] | None = None,
        scatter: Callable[[Index, Row], None] | None = None,
    ) -> None:
        """Transform the first `used` columns, moving slots in and out while they are hot.

        `gather` fills `together` slots, and `scatter` is given one with its totals.
        """

        def finish_block(passes: Sequence[Pass], start: Index, size: int) -> None:
            if not passes:
                if gather:
                    gather(start)
                return
            *earlier, last = passes
            stride, is_whole = size // last.radix, size == self.transform.length
            for part in loop(0, last.radix):
                finish_block(earlier, start + part * stride, stride)
            for first in loop(start, start + stride):
                source = self.row(first), self._place(stride)
                out, pitch = (self._panel, self.columns) if is_whole and self._panel else source
                for column in loop(0, used, last.width):
                    _apply(last, column, *source, out, pitch)
                if scatter and is_whole:
                    for part in loop(0, last.radix):
                        scatter(first + part * stride, out.part(part * pitch, self.columns))

        finish_block(self._passes, 0, self.transform.length)
        if scatter and not self._passes:
            for slot in loop(0, self.together):
                scatter(slot, self.row(slot))


def _apply(step: Pass, column: Index, x: Row, x_pitch: Index, out: Row, out_pitch: Index) -> None:
    step.apply(
        lambda part: x[Span(column + part * x_pitch, step.width)],
        lambda part, value: out.__setitem__(Span(column + part * out_pitch, step.width), value),
    )
