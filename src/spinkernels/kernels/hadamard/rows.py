"""The transform along a contiguous row, as a pipeline stage.

The first pass finishes as many points as the registers hold. Each later pass combines several
finished blocks, depth first, so that most of the work is on data in the first-level cache.
Conversion and the scale ride on the first load and the last store.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...simd.control import loop
from ...simd.elements import BF16, I16, I64
from ...simd.program import target
from ...simd.rows import Row, Span, vectors
from ...simd.streaming import Prefetcher
from ...simd.target import CACHE_LINE, CONFLICTING_STRIDE
from ...simd.values import Index, Value, concatenate, maximum, minimum
from ..pipeline import Scope
from .butterflies import across_vectors, powers_of_two, within_vector
from .transform import Butterflies, Pass, Transform, base_pass, radices, widest_radix

# A longer row is transformed in its own output: scratch would only push it out of the cache.
_LARGEST_SCRATCH_BYTES = 256 * 1024
# The output is prefetched only where the first-level cache can hold it beside the scratch row.
_FIRST_CACHE_BYTES = 32 * 1024
# Aligning the last pass's stores costs one more step, which a run of this many repays.
_STEPS_WORTH_ALIGNING = 16


@dataclass(frozen=True)
class HadamardRows:
    """Transforms each run of `transform.length` numbers in the row. Argument: "scale"."""

    transform: Transform
    #: Elements to a number: 2 for complex input, whose parts are transformed side by side.
    parts: int = 1

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        _RowWriter(self, scope, inputs[0], out).emit()


@dataclass(frozen=True)
class _Block:
    """Consecutive points that are finished together: by the first pass, or by combining parts."""

    points: int
    #: The room that the block takes in the work row, and the room with padding after it.
    extent: int
    pitch: int
    part: "_Block | None" = None
    combine: Pass | None = None


class _RowWriter:
    def __init__(self, stage: HadamardRows, scope: Scope, x: Row, out: Row) -> None:
        transform = self.transform = stage.transform
        self.scope, self.parts = scope, stage.parts
        self.x, self.out = replace(x, compute=transform.loaded_type(scope.compute)), out
        self.work_type = transform.work_type(scope.compute)
        self.scale = transform.entry_scale(scope.real("scale"), scope.compute)
        self.signs = scope.parameter("signs", scope.compute if transform.signs else None, x.length)
        self.size, inner = transform.length * stage.parts, transform.power * stage.parts
        self.lanes = min(self.x.lanes, inner)
        # Pairing needs a last pass that is two vectors wide.
        is_short_type = x.element == out.element and x.element in (BF16, I16)
        self.paired = is_short_type and inner >= 2 * self.x.lanes and not transform.base
        is_long = self.size * self.work_type.size > _LARGEST_SCRATCH_BYTES
        in_scratch = scope.writes_scratch and not transform.base
        self.works_in_output = (is_long or in_scratch) and out.element == self.work_type

        self.first_points = min(inner, widest_radix() * self.lanes)
        # A few spills cost less than a trip through scratch.
        if target().spills_cheaply and self.size == inner == 2 * self.first_points:
            self.first_points = inner
        self.passes = self._later_passes(inner)
        prefetches = self.passes and not is_long and not scope.writes_scratch
        self.next_inputs = scope.input_prefetcher() if prefetches else Prefetcher([])
        has_room = self.size * self.work_type.size <= _FIRST_CACHE_BYTES // 2
        self.next_outputs = Prefetcher(scope.upcoming_outputs if prefetches and has_room else [])

    def _later_passes(self, inner: int) -> list[Pass]:
        # Eight vectors in flight hide the loop's own instructions.
        passes: list[Pass] = [
            Butterflies(radix, self.lanes * max(1, 8 // radix))
            for radix in radices(inner // self.first_points, widest_radix())
        ]
        if self.paired and passes:
            passes[-1] = Butterflies(passes[-1].radix, 2 * self.lanes)
        return passes + base_pass(self.scope.call, self.transform, self.work_type, inner)

    def _block(self, points: int, extent: int, part: _Block | None, combine: Pass | None) -> _Block:
        size = self.work_type.size
        padded = not self.works_in_output and extent * size % CONFLICTING_STRIDE == 0
        return _Block(points, extent, extent + padded * CACHE_LINE // size, part, combine)

    def emit(self) -> None:
        if not self.passes and self.size <= self.x.lanes:
            # One vector holds one or more whole transforms.
            for i in vectors(self.x, in_order=True):
                loaded = self._load(i).split(self.x.lanes)
                self._store(i, concatenate(self._in_lanes(loaded, self.size)))
            return
        whole = self._block(self.first_points, self.first_points, None, None)
        for step in self.passes:
            whole = self._block(whole.points * step.radix, whole.pitch * step.radix, whole, step)
        needs_scratch = self.passes and not self.works_in_output
        scratch = self.scope.call.scratch(self.work_type, whole.extent) if needs_scratch else None
        for start in loop(0, self.x.length, self.size):
            self._finish(whole, start, scratch or self.out.part(start, self.size), is_whole=True)

    def _load(self, span: Span) -> Value:
        value = self._signed(self.x[span], "input", span)
        return value if self.scale is None else value * self.scale

    def _store(self, span: Span, total: Value) -> None:
        self.out[span] = self._signed(self.transform.finish(total), "output", span)

    def _signed(self, value: Value, side: str, span: Span) -> Value:
        if self.signs is None or self.transform.signs != side:
            return value
        if self.parts == 1:
            return value * self.signs[span]
        return value * self.signs[span.halved()].shuffle(i // 2 for i in range(span.width))

    def _in_lanes(self, loaded: list[Value], points: int) -> list[Value]:
        # Stage by stage, so that neighbouring instructions do not wait for each other.
        for distance in powers_of_two(self.parts, points):
            loaded = [within_vector(vector, distance) for vector in loaded]
        return loaded

    def _first_pass(self, start: Index) -> list[Value]:
        width = 2 * self.lanes if self.paired else self.lanes
        results: list[Value] = []
        # No more at once than the registers hold.
        step = min(self.first_points, widest_radix() * self.lanes)
        for first in range(0, self.first_points, step):
            spans = (
                Span(start + at, width, paired=self.paired)
                for at in range(first, first + step, width)
            )
            # The lowest index bit tells the vectors of a pair apart, and the next ones their lanes.
            loaded = [
                v for span in spans for v in across_vectors(self._load(span).split(self.lanes))
            ]
            results += across_vectors(self._in_lanes(loaded, self.lanes), width // self.lanes)
        return across_vectors(results, step // self.lanes)

    def _finish(self, block: _Block, start: Index, work: Row, *, is_whole: bool = False) -> None:
        """Finish the block that begins at `start`: in `work`, or in the output if it is whole."""

        def put(offset: Index, slot: Index, value: Value) -> None:
            if is_whole:
                self._store(Span(start + offset, value.width, paired=self.paired), value)
            else:
                work[Span(slot, value.width)] = value.to(self.work_type)

        def prefetch_output(points: int) -> None:
            if not is_whole:
                self.next_outputs.advance(points // len(self.passes))

        part, step = block.part, block.combine
        if part is None or step is None:
            prefetch_output(block.points)
            results = self._first_pass(start)
            if is_whole and self.paired:
                results = [concatenate(results[i : i + 2]) for i in range(0, len(results), 2)]
            for index, value in enumerate(results):
                put(index * value.width, index * value.width, value)
            return

        def combine(offset: Index, slot: Index) -> None:
            self.next_inputs.advance(step.radix * step.width // len(self.passes))
            prefetch_output(step.radix * step.width)
            step.apply(
                lambda index: work[Span(slot + index * part.pitch, step.width)],
                lambda index, y: put(offset + index * part.points, slot + index * part.pitch, y),
            )

        for number in loop(0, step.radix):
            room = work.part(number * part.pitch, part.pitch)
            self._finish(part, start + number * part.points, room)
        # Steps that are repeated must not have overwritten their input, or split a pair.
        repeatable = not self.works_in_output and not self.paired and self.parts == 1
        aligns = is_whole and repeatable and target().aligns_stores
        for offset, slot in self._columns(part, step.width, aligns=aligns):
            combine(offset, slot)

    def _columns(self, block: _Block, width: int, *, aligns: bool) -> Iterator[tuple[Index, Index]]:
        """The offset of each vector in a finished block, and its slot in the work row."""
        part = block.part
        if part is not None and block.extent != block.points:
            for index in loop(0, block.points // part.points):
                for offset, slot in self._columns(part, width, aligns=aligns):
                    yield index * part.points + offset, index * part.pitch + slot
        elif aligns and block.points >= _STEPS_WORTH_ALIGNING * width:
            # The steps follow the output's alignment, so the outer two overlap their neighbours.
            lead = self.out.address.to(I64) // self.out.element.size & width - 1
            for aligned in loop(-lead, block.points, width):
                offset = minimum(maximum(aligned, 0), block.points - width)
                yield offset, offset
        else:
            for offset in loop(0, block.points, width):
                yield offset, offset
