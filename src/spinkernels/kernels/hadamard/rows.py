"""The transform along a contiguous row, as a pipeline stage.

The first pass finishes as many points as the registers hold. Each later pass combines several
finished blocks, depth first, so that most of the work is on data in the first-level cache.
Conversion and the scale ride on the first load and the last store.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...simd.control import loop
from ...simd.elements import BF16, I16
from ...simd.program import target
from ...simd.rows import Row, Span, vectors
from ...simd.streaming import Prefetcher
from ...simd.target import CACHE_LINE
from ...simd.values import Index, Value, concatenate
from ..pipeline import Scope
from .butterflies import across_vectors, powers_of_two, within_vector
from .transform import Butterflies, Pass, Transform, base_pass, radices, widest_radix

# Blocks a multiple of this apart compete for the same cache sets, so scratch pads them.
_CONFLICTING_BYTES = 1024
# A longer row is transformed in its own output: scratch would only push it out of the cache.
_LARGEST_SCRATCH_BYTES = 256 * 1024


@dataclass(frozen=True)
class HadamardRows:
    """Transforms each run of `transform.length` numbers in the row. Argument: "scale"."""

    transform: Transform
    #: Elements to a number: 2 for complex input, whose parts are transformed side by side.
    parts: int = 1

    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        _RowWriter(self, scope, inputs[0], out).emit()


class _RowWriter:
    def __init__(self, stage: HadamardRows, scope: Scope, x: Row, out: Row) -> None:
        transform = self.transform = stage.transform
        self.scope, self.parts = scope, stage.parts
        self.x, self.out = replace(x, compute=transform.loaded_type(scope.compute)), out
        self.work_type = transform.work_type(scope.compute)
        self.scale = transform.entry_scale(scope.real("scale"), scope.compute)
        self.signs = scope.parameter("signs", scope.compute if transform.signs else None, x.length)
        self.size = transform.length * stage.parts
        self.inner = transform.power * stage.parts
        self.lanes = min(self.x.lanes, self.inner)
        # Pairing needs a last pass that is two vectors wide.
        self.paired = (
            x.element == out.element in (BF16, I16)
            and self.inner >= 2 * self.x.lanes
            and not transform.base
        )
        most_vectors = widest_radix() if not target().spills_cheaply else target().registers
        fits_registers = not transform.base and self.inner <= most_vectors * self.lanes
        self.first_points = self.inner if fits_registers else self._first_points()
        self.passes = self._later_passes()

    def _first_points(self) -> int:
        points = min(self.inner, widest_radix() * self.lanes)
        if not target().spills_cheaply:
            # A store there takes a turn on the vector pipes, so spills cost as much as a pass.
            return points
        # A few spills cost less than a whole further pass.
        if len(radices(self.inner // points, widest_radix())) > len(
            radices(max(1, self.inner // points // 2), widest_radix())
        ):
            return 2 * points
        return points

    def _later_passes(self) -> list[Pass]:
        counts = radices(self.inner // self.first_points, widest_radix())
        passes: list[Pass] = [
            # Eight vectors in flight hide the loop's own instructions.
            Butterflies(
                radix, self.lanes * (max(1, 8 // radix) if not target().spills_cheaply else 1)
            )
            for radix in counts
        ]
        if self.paired and passes:
            passes[-1] = Butterflies(counts[-1], 2 * self.lanes)
        return passes + base_pass(self.scope.call, self.transform, self.work_type, self.inner)

    def emit(self) -> None:
        if not self.passes and self.size <= self.x.lanes:
            # One vector holds one or more whole transforms.
            for i in vectors(self.x, self.out, self.out_marker()):
                self._store(
                    i,
                    concatenate(
                        [self._in_lanes(v, self.size) for v in self._load(i).split(self.x.lanes)]
                    ),
                )
            return
        in_output = self.out.element == self.work_type and (
            self.size * self.work_type.size > _LARGEST_SCRATCH_BYTES
        )
        self.padded = not in_output
        scratch = None
        if self.passes and not in_output:
            scratch = self.scope.call.scratch(self.work_type, self._extent(self.passes))
        self.next_inputs = Prefetcher(self.scope.upcoming_inputs if not in_output else [])
        self.next_outputs = Prefetcher(self.scope.upcoming_outputs if not in_output else [])
        for start in loop(0, self.x.length, self.size):
            work = scratch or self.out.part(start, self.size)
            self._transform_block(self.passes, start, work, self._store)

    def out_marker(self) -> Row:
        return replace(self.x, element=self.work_type)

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

    def _in_lanes(self, vector: Value, points: int) -> Value:
        for distance in powers_of_two(self.parts, points):
            vector = within_vector(vector, distance)
        return vector

    def _points(self, passes: Sequence[Pass]) -> int:
        """The elements in a block that the first pass and then `passes` finish."""
        return self._points(passes[:-1]) * passes[-1].radix if passes else self.first_points

    def _extent(self, passes: Sequence[Pass]) -> int:
        """The room that such a block takes in the work row."""
        return self._pitch(passes[:-1]) * passes[-1].radix if passes else self.first_points

    def _pitch(self, passes: Sequence[Pass]) -> int:
        extent, size = self._extent(passes), self.work_type.size
        conflicts = self.padded and extent * size % _CONFLICTING_BYTES == 0
        return extent + conflicts * CACHE_LINE // size

    def _transform_block(
        self,
        passes: Sequence[Pass],
        start: Index,
        work: Row,
        store: Callable[[Span, Value], None] | None = None,
    ) -> None:
        """Finish the block that begins at `start`, in `work`, or else through `store`."""

        def put(offset: Index, slot: Index, value: Value) -> None:
            if store is None:
                work[Span(slot, value.width)] = value.to(self.work_type)
            else:
                store(Span(start + offset, value.width, paired=self.paired), value)

        if not passes:
            if self.passes:
                self.next_outputs.advance(self.first_points // len(self.passes))
            results = self._first_pass(start)
            if store is not None and self.paired:
                results = [concatenate(results[i : i + 2]) for i in range(0, len(results), 2)]
            for index, value in enumerate(results):
                put(index * value.width, index * value.width, value)
            return

        *earlier, last = passes
        points, pitch = self._points(earlier), self._pitch(earlier)
        for part in loop(0, last.radix):
            self._transform_block(earlier, start + part * points, work.part(part * pitch, pitch))
        # The finished parts may have padding inside them; walk their unpadded runs.
        for offset, slot in self._columns(earlier, last.width):
            share = last.radix * last.width // len(self.passes)
            self.next_inputs.advance(share)
            if store is None:
                self.next_outputs.advance(share)
            last.apply(
                lambda part: work[Span(slot + part * pitch, last.width)],
                lambda part, value: put(offset + part * points, slot + part * pitch, value),
            )

    def _columns(self, passes: Sequence[Pass], width: int) -> Iterator[tuple[Index, Index]]:
        """The offset of each vector in a finished block, and its slot in the work row."""
        if self._extent(passes) == self._points(passes):
            for offset in loop(0, self._points(passes), width):
                yield offset, offset
            return
        *earlier, last = passes
        for part in loop(0, last.radix):
            for offset, slot in self._columns(earlier, width):
                yield part * self._points(earlier) + offset, part * self._pitch(earlier) + slot

    def _first_pass(self, start: Index) -> list[Value]:
        lanes = self.lanes
        if not self.paired:
            spans = (Span(start + at, lanes) for at in range(0, self.first_points, lanes))
            return across_vectors([self._in_lanes(self._load(span), lanes) for span in spans])
        # The lowest index bit tells the two vectors of a pair apart, and the next ones their lanes.
        pairs = []
        for at in range(0, self.first_points, 2 * lanes):
            pair = across_vectors(self._load(Span(start + at, 2 * lanes, paired=True)).split(lanes))
            pairs.append([self._in_lanes(vector, lanes) for vector in pair])
        evens, odds = (across_vectors(vectors) for vectors in zip(*pairs, strict=True))
        return [vector for pair in zip(evens, odds, strict=True) for vector in pair]
