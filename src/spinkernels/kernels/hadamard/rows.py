"""The transform along a contiguous row, as a pipeline stage.

The first pass finishes as many points as the registers hold. Each later pass combines several
finished blocks, depth first, so that most of the work is on data in the first-level cache.
Conversion and the scale ride on the first load and the last store.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...simd.control import Variable, loop, when
from ...simd.elements import BF16, BOOL, I16, I64, POINTER
from ...simd.program import tuning
from ...simd.rows import Row, Span, vectors
from ...simd.streaming import (
    Prefetcher,
    RowStream,
    far_prefetcher,
    prefetch_ahead,
    prefetch_near,
)
from ...simd.target import CACHE_LINE, CONFLICTING_STRIDE
from ...simd.values import Index, Value, as_value, concatenate, constant, maximum, minimum, where
from ..pipeline import Scope
from .base import BasePass
from .butterflies import eight_integers
from .stack import Stack
from .transform import (
    NARROW_BYTES,
    ButterflyPass,
    Pass,
    StageQueue,
    Transform,
    base_pass,
    radices,
    unpadded_radices,
    widest_radix,
)

# A longer row is transformed in its own output: scratch would only push it out of the cache.
_LARGEST_SCRATCH_BYTES = 256 * 1024
# Aligning the last pass's stores costs one more step, which a run of this many repays.
_STEPS_WORTH_ALIGNING = 16
# Several shorter results share a page, so they are nearly in order as they are.
_SHORTEST_DELAYED_BYTES = 4096
_BYTES_AHEAD = 4096
# What this many passes finish of a long row fits the second-level cache twice over.
_NEAR_PASSES = 3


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

    @property
    def made_of(self) -> tuple["_Block", Pass]:
        """`part` and `combine`, for a block that the first pass does not finish."""
        assert self.part is not None
        assert self.combine is not None
        return self.part, self.combine


class _Delayed:
    """Where the finished transform in scratch belongs. It lasts from row to row."""

    def __init__(self, out: Row, may_wait: Value) -> None:
        self._out, self.may_wait = out, may_wait
        self.is_waiting, self.address, self.start = (
            Variable(constant(0, element), lasting=True) for element in (BOOL, I64, I64)
        )

    def hold(self, start: Index) -> None:
        self.is_waiting.value = constant(True, BOOL)
        self.address.value, self.start.value = self._out.address.to(I64), as_value(start)

    @property
    def out(self) -> Row:
        return replace(self._out, address=self.address.value.to(POINTER))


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
        self.narrow = NARROW_BYTES // self.work_type.size
        self.multiplies_pairs = x.element == I16 and tuning().uses_avx2_integers and self.lanes == 8
        # Pairing needs a last pass that is two vectors wide.
        pairable = (BF16, I16) if tuning().pairs_int16 and not self.multiplies_pairs else (BF16,)
        is_short_type = x.element == out.element and x.element in pairable
        self.paired = is_short_type and inner >= 2 * self.x.lanes and not transform.base
        self.is_long = self.size * self.work_type.size > _LARGEST_SCRATCH_BYTES
        self.first_points = min(inner, widest_radix() * self.lanes)
        output_suits = self.is_long or self._prefers_output(inner // self.first_points)
        self.works_in_output = output_suits and out.element == self.work_type

        stages = StageQueue(transform, stage.parts, self.lanes, self.paired)
        self.first = stages.take(1, self.first_points)
        self.passes = self._later_passes(stages, inner)
        self.delayed = self._delay()
        pending = scope.delivery and scope.delivery.pending
        #: The row before, if it is streamed at the pace of `next_inputs`.
        self.evenly_streamed = pending if tuning().streams_in_every_pass else None
        self.next_inputs, self.next_outputs = self._prefetchers()
        #: The passes between which the work of `next_inputs` is spread.
        self.sharing = _NEAR_PASSES if self.is_long else len(self.passes) + 1

    def _prefers_output(self, blocks: int) -> bool:
        if self.transform.base:
            return False
        # Without padding it can take one more pass, which costs more than a delayed result.
        takes_more = len(unpadded_radices(blocks)) > len(radices(blocks, widest_radix()))
        least_bytes = tuning().output_row_bytes
        is_large = least_bytes is not None and self.size * self.work_type.size >= least_bytes
        pays = is_large and not (takes_more and tuning().delays_results)
        return pays or self.scope.writes_scratch

    def _delay(self) -> _Delayed | None:
        may_wait, result_bytes = self.scope.may_finish_late, self.size * self.out.element.size
        uses_scratch = self.passes and not (self.is_long or self.works_in_output)
        pays = tuning().delays_results or (tuning().delays_int16 and self.out.element == I16)
        pays &= result_bytes >= _SHORTEST_DELAYED_BYTES
        if uses_scratch and pays and not self.paired and may_wait is not None:
            return _Delayed(self.out, may_wait)
        return None

    def _prefetchers(self) -> tuple[Prefetcher, Prefetcher | RowStream]:
        """For the inputs, and for the output. A streamed one is written instead of fetched."""
        scope, idle, is_eager = self.scope, Prefetcher([]), tuning().prefetches_next_row
        outputs = scope.upcoming_outputs
        if self.is_long or not scope.upcoming_inputs:
            return idle, idle
        if self.evenly_streamed:
            again = Prefetcher(scope.upcoming_inputs, ~scope.streams)
            return scope.input_prefetcher(None), again if tuning().refetches_in_place else idle
        if not self.passes:
            return scope.in_order_prefetcher(), idle
        if scope.delivery and scope.delivery.pending:
            return scope.input_prefetcher(None), scope.delivery.pending
        wants_input, wants_output = (
            scope.moves_more_than(size) if size else None
            for size in tuning().unprefetched_row_bytes
        )
        if scope.writes_scratch:
            wanted = scope.has_next_row if wants_input is None else wants_input
            return scope.input_prefetcher(wanted if is_eager else scope.is_far), idle
        if not is_eager:
            # The output is prefetched only where the first cache can hold it beside the scratch.
            has_room = self.size * self.work_type.size <= tuning().first_cache_bytes // 2
            return scope.input_prefetcher(scope.is_far), Prefetcher(outputs) if has_room else idle
        if self.works_in_output:
            # The first pass needs this row's output at once, so the next row's is fetched.
            outputs = [row.part(row.length, row.length) for row in outputs]
        elif tuning().delays_results and not self.delayed:
            # It is stored out of order after all, so even a near one is worth fetching.
            wants_output = wants_input
        # A streamed result is in scratch, and what follows that is another thread's.
        wants_output = ~scope.streams if wants_output is None else wants_output & ~scope.streams
        # Half types are bound by arithmetic, so asking at each step costs more than it saves.
        is_far = scope.is_far if self.x.element.size >= 4 else None
        return scope.input_prefetcher(wants_input, is_far), Prefetcher(outputs, wants_output)

    def _radices(self, count: int) -> list[int]:
        widest, widened_from = widest_radix(), tuning().widest_last_pass_bytes
        if not (self.is_long or self.works_in_output):
            return radices(count, widest)
        is_far = widened_from is not None and self.size * self.work_type.size >= widened_from
        if is_far and count > widest and not self.transform.base:
            return [*unpadded_radices(count // widest), widest]
        return unpadded_radices(count)

    def _later_passes(self, stages: StageQueue, inner: int) -> list[Pass]:
        passes: list[Pass] = []
        points = self.first_points
        for radix in self._radices(inner // points):
            butterflies = stages.take(points, points * radix)
            points *= radix
            joins_pairs = self.paired and (points == inner or 1 in butterflies.stages)
            # Eight vectors in flight hide the loop's own instructions.
            side_by_side = 2 if joins_pairs else max(1, 8 // radix)
            passes.append(ButterflyPass(butterflies, side_by_side * self.lanes))
        return passes + base_pass(self.scope.call, self.transform, self.work_type, inner)

    def _block(self, points: int, extent: int, part: _Block | None, combine: Pass | None) -> _Block:
        size = self.work_type.size
        padded = not self.works_in_output and extent * size % CONFLICTING_STRIDE == 0
        return _Block(points, extent, extent + padded * CACHE_LINE // size, part, combine)

    def emit(self) -> None:
        if not self.passes and self.size <= self.x.lanes:
            # One vector holds one or more whole transforms.
            for i in vectors(self.x, in_order=True):
                self._advance(i.width)
                loaded = self._load(i).split(self.x.lanes)
                self._store(i, concatenate(self.first(loaded)))
            return
        whole = self._block(self.first_points, self.first_points, None, None)
        for step in self.passes:
            whole = self._block(whole.points * step.radix, whole.pitch * step.radix, whole, step)
        batch = self._batch(whole)
        needs_scratch, room = self.passes and not self.works_in_output, whole.extent * batch
        scratch = self.scope.call.scratch(self.work_type, room) if needs_scratch else None
        if scratch and self.delayed:
            self._emit_delayed(whole, scratch, self.delayed)
            return
        if batch > 1:
            self._emit_batches(whole, scratch, batch)
            return
        for start in loop(0, self.x.length, self.size):
            work = scratch or self.out.part(start, self.size)
            if self._is_stacked():
                self._finish_stacked(whole, start, work)
            else:
                self._finish(whole, start, work, is_whole=True)

    def _batch(self, whole: _Block) -> int:
        """How many transforms get their first pass before any of them gets its second."""
        if len(self.passes) != 1 or self.delayed or whole.extent != whole.points:
            return 1
        fitting = tuning().batched_transform_bytes // (self.size * self.work_type.size)
        in_row = self.x.length // self.size if isinstance(self.x.length, int) else fitting
        return max(min(fitting, in_row), 1)

    def _emit_batches(self, whole: _Block, scratch: Row | None, batch: int) -> None:
        for first in loop(0, self.x.length, batch * self.size):
            stop = minimum(as_value(first + batch * self.size), self.x.length)
            work = scratch or self.out.part(first, batch * self.size)
            for start in loop(first, stop, self.size):
                self._finish_parts(whole, start, work.part(start - first, self.size))
            for start in loop(first, stop, self.size):
                self._combine_parts(whole, start, work.part(start - first, self.size), True)

    def _is_stacked(self) -> bool:
        is_far = self.size * self.work_type.size >= (tuning().stacked_row_bytes or math.inf)
        return is_far and self.works_in_output and not self.transform.base

    def _finish_stacked(self, whole: _Block, start: Index, work: Row) -> None:
        inner, outer = self.passes[-2:]
        assert isinstance(inner, ButterflyPass)
        assert isinstance(outer, ButterflyPass)
        larger, _ = whole.made_of
        part, _ = larger.made_of
        pitch = part.points
        for at in loop(0, self.size, pitch):
            self._finish(part, start + at, work.part(at, pitch))
        stack = Stack(work, pitch, inner, outer, lambda i, y: self._store(i.shifted(start), y))
        head = self._unaligned_head(outer)
        tail = where(head == 0, pitch, head + (pitch - self.lanes))
        stack.finish(head, tail, self.lanes)
        # The unaligned head and then the tail, in one copy of the code.
        for end in map(as_value, loop(0, 2)):
            stack.finish(where(end == 0, 0, tail), where(end == 0, head, pitch), self.narrow)

    def _emit_delayed(self, whole: _Block, scratch: Row, delayed: _Delayed) -> None:
        for start in loop(0, self.x.length, self.size):
            self._finish(whole, start, scratch)
            delayed.hold(start)
        with when(delayed.is_waiting.value & ~delayed.may_wait):
            for offset, slot, length in _runs(whole):
                step = math.gcd(length, 4 * self.lanes)
                for at in loop(0, length, step):
                    self._deliver(delayed, offset + at, scratch.part(slot + at, step), step)
            delayed.is_waiting.value = constant(False, BOOL)

    def _deliver(self, delayed: _Delayed, offset: Index, work: Row, points: int) -> None:
        start, out = delayed.start.value + offset, delayed.out
        for at in range(0, points, self.lanes):
            span = Span(start + at, self.lanes)
            out[span] = self._result(span, work[Span(at, self.lanes)])

    def _advance(self, points: int) -> None:
        self.next_inputs.advance(points)
        if self.evenly_streamed:
            self.evenly_streamed.advance(points)

    def _load(self, span: Span) -> Value:
        value = self._signed(self.x[span], "input", span)
        return value if self.scale is None else value * self.scale

    def _result(self, span: Span, total: Value) -> Value:
        return self._signed(self.transform.finish(total), "output", span)

    def _store(self, span: Span, total: Value) -> None:
        self.out[span] = self._result(span, total)

    def _signed(self, value: Value, side: str, span: Span) -> Value:
        if self.signs is None or self.transform.signs != side:
            return value
        if self.parts == 1:
            return value * self.signs[span]
        return value * self.signs[span.halved()].shuffle(i // 2 for i in range(span.width))

    def _first_pass(self, start: Index, points: int) -> list[Value]:
        if self.multiplies_pairs:
            starts = range(0, points, self.lanes)
            rest = replace(self.first, stages=self.first.vectors)
            return rest([eight_integers(self.x.at(start + at)) for at in starts])
        width = self.lanes << self.paired
        spans = (Span(start + at, width, paired=self.paired) for at in range(0, points, width))
        return self.first([v for span in spans for v in self._load(span).split(self.lanes)])

    def _put(self, value: Value, position: Index, work: Row, slot: Index, is_whole: bool) -> None:
        if is_whole:
            self._store(Span(position, value.width, paired=self.paired), value)
        else:
            work[Span(slot, value.width)] = value.to(self.work_type)

    def _finish(self, block: _Block, start: Index, work: Row, *, is_whole: bool = False) -> None:
        """Finish the block that begins at `start`: in `work`, or in the output if it is whole."""
        if block.combine is None:
            self._finish_first(block, start, work, is_whole)
            return
        near_pass = self.passes[_NEAR_PASSES - 2 : _NEAR_PASSES - 1]
        is_near_block = self.is_long and block.combine in near_pass
        if fetches_next_block := is_near_block and tuning().prefetches_next_block:
            # Only the first pass reads memory, which would be idle during the others.
            rows = self.x, self.out
            following = [row.part(start + block.points, block.points) for row in rows]
            near_bytes = self.scope.upcoming_inputs and max(tuning().unprefetched_row_bytes)
            is_far = self.scope.moves_more_than(near_bytes) if near_bytes else None
            self.next_inputs = far_prefetcher(following, [row.address for row in rows], is_far)
        self._finish_parts(block, start, work)
        self._combine_parts(block, start, work, is_whole)
        if fetches_next_block:
            self.next_inputs = Prefetcher([])

    def _finish_first(self, block: _Block, start: Index, work: Row, is_whole: bool) -> None:
        if not is_whole:
            self.next_outputs.advance(block.points // len(self.passes))
        self._advance(block.points // self.sharing)
        # Beside the nearer prefetches below, these only cost time.
        if self.is_long and not tuning().near_ahead_bytes:
            prefetch_ahead(self.x, start, block.points, _BYTES_AHEAD, cache_level=2)
            prefetch_ahead(work, 0, block.points, _BYTES_AHEAD, cache_level=2)
        if self.scope.upcoming_inputs and not self.scope.position:
            prefetch_near(self.x, start, block.points, tuning().near_ahead_bytes)
        if self.delayed:
            with when(self.delayed.is_waiting.value):
                self._deliver(self.delayed, start % self.size, work, block.points)
        results = self._first_pass(start, block.points)
        if is_whole and self.paired:
            results = [concatenate(results[i : i + 2]) for i in range(0, len(results), 2)]
        for index, value in enumerate(results):
            self._put(value, start + index * value.width, work, index * value.width, is_whole)

    def _finish_parts(self, block: _Block, start: Index, work: Row) -> None:
        part, step = block.made_of
        together = self._parts_together(part, step)
        parts = replace(part, points=together * part.points)
        for number in loop(0, step.radix, together):
            room = work.part(number * part.pitch, together * part.pitch)
            self._finish(parts, start + number * part.points, room)

    def _combine_parts(self, block: _Block, start: Index, work: Row, is_whole: bool) -> None:
        part, step = block.made_of

        def combine(step: Pass, offset: Index, slot: Index) -> None:
            def put(index: Index, value: Value) -> None:
                position = start + (offset + index * part.points)
                self._put(value, position, work, slot + index * part.pitch, is_whole)

            step.apply(lambda index: work[Span(slot + index * part.pitch, step.width)], put)

        for offset, slot, length in _runs(part):
            # Every pass of a long row stores to the output. A short row that is worked on there
            # is in the first cache, and the row between stages is aligned already.
            aligns_near = tuning().aligns_near_passes and not self.scope.writes_scratch
            wants = (self.is_long or aligns_near) if self.works_in_output else is_whole
            aligns = wants and self._is_worth_aligning(step, length)
            head = self._unaligned_head(step) if aligns else 0
            for at in _steps(step, length, head):
                self._advance(step.radix * step.width // self.sharing)
                if not is_whole:
                    self.next_outputs.advance(step.radix * step.width // len(self.passes))
                combine(step, offset + at, slot + at)
            if isinstance(head, Value) and isinstance(step, ButterflyPass):
                # A step that starts anywhere in a vector can only hold the nearest stages.
                assert all(s < self.narrow or s >= self.lanes for s in step.butterflies.stages)
                # What is left at the two ends makes one step together.
                for done in loop(0, where(head == 0, 0, step.width), self.narrow):
                    at = where(head > done, done, done + (length - step.width))
                    combine(replace(step, width=self.narrow), offset + at, slot + at)

    def _parts_together(self, part: _Block, step: Pass) -> int:
        """How many parts one step of the first pass finishes."""
        if part.part is not None or part.pitch != part.points:
            return 1
        most = tuning().first_pass_vectors * self.lanes // part.points
        return max((count for count in range(1, most + 1) if step.radix % count == 0), default=1)

    def _is_worth_aligning(self, step: Pass, length: int) -> bool:
        # B's steps then overlap, so they must not overwrite their input.
        is_possible = not self.paired and not (isinstance(step, BasePass) and self.works_in_output)
        is_long = length >= _STEPS_WORTH_ALIGNING * step.width
        return tuning().aligns_stores and is_possible and is_long

    def _unaligned_head(self, step: Pass) -> Value:
        """The elements before the output's first aligned vector, in whole narrow steps."""
        boundary = step.width if isinstance(step, BasePass) else self.lanes
        to_boundary = (-self.out.address.to(I64) // self.out.element.size) % boundary
        return to_boundary - to_boundary % self.narrow


def _steps(step: Pass, length: int, head: Index) -> Iterator[Index]:
    """Where the whole steps start, in a run that is aligned after `head` elements."""
    if isinstance(head, Value) and isinstance(step, BasePass):
        # Its code is too long for a narrow copy, so the outer two steps overlap their neighbours.
        for aligned in loop(where(head == 0, 0, head - step.width), length, step.width):
            yield minimum(maximum(aligned, 0), length - step.width)
    else:
        yield from loop(head, length - step.width + 1, step.width)


def _runs(block: _Block) -> Iterator[tuple[Index, Index, int]]:
    """The offset, the slot in the work row and the length of each part without padding."""
    if block.part is None or block.extent == block.points:
        yield 0, 0, block.points
        return
    for index in loop(0, block.points // block.part.points):
        for offset, slot, length in _runs(block.part):
            yield index * block.part.points + offset, index * block.part.pitch + slot, length
