"""The transform of far blocks that outgrow the first-level cache, by way of a rolling `Panel`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import I64, Element
from ...simd.kernel import Invocation
from ...simd.program import features, target
from ...simd.rows import Row, Span, first_lanes
from ...simd.streaming import far_prefetcher
from ...simd.target import Features
from ...simd.values import Index, Value, as_value, where
from ..pipeline import scoped
from .butterflies import across_vectors
from .rolling import Panel
from .transform import NARROW_BYTES, StageQueue, Transform, widest_radix
from .trips import store_totals, streams_result


def rolling_block_bytes(features: Features) -> int:
    return (features.registers // 2) ** 3 * features.vector_bytes


@dataclass(frozen=True)
class RollingBlocks:
    """Sylvester's H on each block of `rolling_block_bytes`. An item is a block.

    It is a panel whose rows lie end to end, and get a pass of their own as they are read.
    """

    transform: Transform
    #: As in `HadamardRows`.
    parts: int
    element: Element

    def emit(self, call: Invocation) -> None:
        _BlockWriter(self, call).emit()


class _BlockWriter:
    """A block is `radix` groups of `radix` rows of `radix` vectors.

    So that stores are aligned, the later two passes start `head` elements into each row. The last
    vector of a row then wraps round to its start.
    """

    def __init__(self, kernel: RollingBlocks, call: Invocation) -> None:
        element, self._call = kernel.element, call
        radix, lanes = self._radix, self._lanes = widest_radix(), target().lanes(element)
        width, group, self._points = (lanes * radix**power for power in (1, 2, 3))
        self._width, self._group, self._pitch = width, group, width + 2 * lanes
        grouped = replace(kernel.transform, length=group // kernel.parts)
        stages = StageQueue(grouped, kernel.parts, lanes, paired=False)
        self._within_rows, self._between_rows = stages.take(1, width), stages.take(width, group)
        # The spare vector keeps the panel's rows out of each other's cache sets.
        self._panel = Panel(call, (radix, radix), element, width + lanes)
        self._staged = call.scratch(element, radix * self._pitch)
        self._x, self._out = (Row(call.address(n), element, 0, element) for n in ("x", "out"))
        self._scale = call.real(scoped(0, "scale")).to(element)
        to_aligned = -self._out.address.to(I64) & features().vector_bytes - 1
        self._head = (to_aligned & -NARROW_BYTES) // element.size
        self._streams = streams_result(call, element) & (to_aligned % NARROW_BYTES == 0)
        first = self._x.part(call.begin * self._points, 0)
        self._upcoming = far_prefetcher([first], [self._x.address], None)

    def emit(self) -> None:
        for item, follows, is_real in self._panel.items(self._call):
            x = self._x.part(item * self._points, self._points)
            out = self._out.part((item - 1) * self._points, self._points)
            for step in loop(0, self._radix):
                slots = self._panel.slots(step)
                for row in map(as_value, loop(0, self._radix)):
                    source = x.part(step * self._group + row * self._width, self._width)
                    start = step * self._width + row * self._lanes
                    wraps = start == self._group - self._lanes
                    is_usual = follows & is_real & self._streams & ~wraps
                    with when(is_usual, likely=True):
                        results = zip(self._places(start), _last_pass(slots, row), strict=True)
                        self._first_pass(source, row, [(out.at(i.start), y) for i, y in results])
                    with when(~is_usual & follows):
                        self._write(out, self._places(start), _last_pass(slots, row), wraps)
                    with when(~is_usual & is_real):
                        self._first_pass(source, row)
                for column in map(as_value, loop(0, where(is_real, self._width, 0), self._lanes)):
                    self._second_pass(column, slots)
        with when(self._streams):
            memory.finish_streaming()

    def _first_pass(self, x: Row, row: Value, streamed: Sequence[tuple[Value, Value]] = ()) -> None:
        """`streamed` are addresses with their vectors. In a burst they would hold up the loads."""
        spans = [Span(start, self._lanes) for start in range(0, self._width, self._lanes)]
        stages = self._within_rows.stages
        in_lanes, vectors = list(takewhile(lambda stage: stage < self._lanes, stages)), []
        for index, i in enumerate(spans):
            if streamed:
                memory.store_past_caches(*streamed[index])
            (vector,) = replace(self._within_rows, stages=in_lanes)([x[i] * self._scale])
            vectors.append(memory.pinned(vector))
        self._upcoming.advance(self._width // 2)
        totals = replace(self._within_rows, stages=stages[len(in_lanes) :])(vectors)
        # This pass's arithmetic hides unaligned stores. The next one's would not hide such loads.
        staged = self._staged.part(row * self._pitch + self._lanes - self._head, self._pitch)
        for i, total in zip(spans, totals, strict=True):
            staged[i] = total
        staged[Span(self._width, self._lanes)] = totals[0]

    def _second_pass(self, column: Value, slots: Sequence[Row]) -> None:
        self._upcoming.advance(self._width // 2)
        starts = (row * self._pitch + self._lanes + column for row in range(self._radix))
        totals = self._between_rows([self._staged[Span(start, self._lanes)] for start in starts])
        wraps = column == self._width - self._lanes
        for chosen, rejoins in (~wraps, False), (wraps, True):
            with when(chosen):
                vectors = self._rejoined(totals) if rejoins else totals
                for slot, total in zip(slots, vectors, strict=True):
                    slot[Span(column, self._lanes)] = total

    def _places(self, start: Index) -> list[Span]:
        groups = range(0, self._points, self._group)
        return [Span(group + start + self._head, self._lanes) for group in groups]

    def _write(self, out: Row, places: Sequence[Span], totals: list[Value], wraps: Value) -> None:
        lanes, head, size = self._lanes, self._head, out.element.size
        with when(~wraps, likely=True):
            store_totals(out, places, totals, self._streams)
        with when(wraps, likely=False):
            *whole, ends = self._rejoined(totals)
            store_totals(out, places[:-1], whole, self._streams)
            # The block's two ends share their lines with its neighbours.
            kept = memory.stack_lines(lanes * size)
            memory.store(kept, ends)
            memory.memcpy(kept, out.at(places[-1].start), (lanes - head) * size)
            memory.memcpy(kept.advance((lanes - head) * size), out.address, head * size)

    def _rejoined(self, wrapped: Sequence[Value]) -> list[Value]:
        """Each vector's end with the next one's start. Only the last is then still wrapped."""
        is_end = first_lanes(self._lanes - self._head, self._lanes)
        following = [*wrapped[1:], wrapped[0]]
        return [where(is_end, *pair) for pair in zip(wrapped, following, strict=True)]


def _last_pass(slots: Sequence[Row], column: Value) -> list[Value]:
    return across_vectors([slot[Span(column * slot.lanes, slot.lanes)] for slot in slots])
