"""The transform with one independent problem in each lane, so that no butterfly shuffles.

A strip of columns is gathered into scratch, transformed there, and scattered to the result. That
serves an axis that is not the last, and rows whose Sylvester factor is narrower than a vector.
"""

from dataclasses import dataclass

from ...simd import memory
from ...simd.control import loop, when
from ...simd.convert import convert
from ...simd.elements import I64, Element, compute_type
from ...simd.kernel import Invocation
from ...simd.program import features, target, tuning
from ...simd.rows import Row, Span, vectors
from ...simd.shuffles import transpose_squares
from ...simd.streaming import prefetch_stream_ends, stream
from ...simd.target import CACHE_LINE
from ...simd.tuning import Tuning
from ...simd.values import Index, Value, as_value, concatenate, maximum, minimum, where
from .strip import Strip
from .transform import Transform

# A strip should fit the second-level cache, yet read several cache lines from each row.
_STRIP_BYTES = 1024 * 1024
_NARROWEST_STRIP, _WIDEST_STRIP = 32, 256
# What a strip takes of each row with `Tuning.fuses_strips`, if there is room.
_FUSED_ROW_BYTES = 1024
#: A strip is stored past the caches only if it takes at least this much of each row.
STREAMED_STRIP_BYTES = 4 * CACHE_LINE
# Rows that are far apart defeat the hardware's prefetcher.
_NEAR_ROW_BYTES = 1024
_OUTPUT_ROWS_AHEAD = 2


def strip_width(transform: Transform, element: Element, inner: int, tuning: Tuning) -> int:
    """For an array of `inner` columns."""
    column_bytes = transform.length * transform.work_type(compute_type(element)).size
    fitting = _STRIP_BYTES // column_bytes
    streamed = STREAMED_STRIP_BYTES // element.size
    # A single wide strip would leave a second thread with nothing to do.
    if inner >= 2 * streamed and streamed * column_bytes <= tuning.widened_strip_bytes:
        fitting = max(fitting, streamed)
    # With a base matrix, arithmetic is the limit, and more scratch gains nothing.
    if tuning.fuses_strips and not transform.base:
        room = tuning.widened_strip_bytes // column_bytes
        fitting = max(fitting, min(_FUSED_ROW_BYTES // element.size, inner // 2, room))
    return 1 << min(max(fitting, _NARROWEST_STRIP), _WIDEST_STRIP).bit_length() - 1


@dataclass(frozen=True)
class HadamardColumns:
    """Transforms the middle axis of (outer, length, "inner"). An item is one strip.

    Arguments: "inner", "strips" in it, "scale", and "blocks", the transforms on the user's axis.
    With "streams", results are written past the caches.
    """

    transform: Transform
    element: Element
    compute: Element
    #: The columns in a strip.
    width: int

    def emit(self, call: Invocation) -> None:
        is_fused = tuning().fuses_strips
        strip = Strip(call, self.transform, self.compute, self.width, is_fused=is_fused)
        inner, strips = call.integer("inner"), call.integer("strips")
        streams = (call.integer("streams") != 0) & features().streams_stores
        staged = call.scratch(self.element, strip.columns).address
        # Streamed strips meet at cache lines, for which "strips" counts one more.
        misalignment = call.address("out").to(I64) & where(streams, CACHE_LINE - 1, 0)
        for item in loop(call.begin, call.end):
            start = as_value(item) % strips * strip.columns - misalignment // self.element.size
            first, stop = maximum(start, 0), minimum(start + strip.columns, inner)
            with when(first < stop):
                self._emit_strip(call, strip, item // strips, first, stop - first, streams, staged)
        with when(streams):
            memory.finish_streaming()

    def _emit_strip(
        self,
        call: Invocation,
        strip: Strip,
        outer: Value,
        first_column: Value,
        used: Value,
        streams: Value,
        staged: Value,
    ) -> None:
        length, used_bytes = self.transform.length, used * self.element.size
        first_position = outer % call.integer("blocks") * length
        loaded_type = self.transform.loaded_type(self.compute)

        def address(name: str, index: Index) -> Value:
            offset = (outer * length + index) * call.integer("inner") + first_column
            return call.address(name).advance(offset, self.element)

        def prefetch(name: str, slot: Index) -> None:
            with when(call.integer("inner") * self.element.size > _NEAR_ROW_BYTES):
                start = address(name, strip.index_in(slot))
                for offset in loop(-(start.to(I64) & CACHE_LINE - 1), used_bytes, CACHE_LINE):
                    memory.prefetch(start.advance(offset), cache_level=2)

        def prefetch_share(slot: Index, i: Span, part: int) -> None:
            """The parts of all steps share the coming rows' lines between them, in order."""
            size, ahead = self.element.size, tuning().strip_rows_ahead
            row_bytes, share = strip.columns * size, part * i.width * size
            if share % CACHE_LINE == 0:
                done = i.start * (size * strip.together)
                coming = strip.index_in(slot + done // row_bytes + (ahead + share // row_bytes))
                line = address("x", coming).advance(done % row_bytes + share % row_bytes)
                memory.prefetch(line, cache_level=2)

        def gather(slot: Index) -> None:
            if is_single := strip.together == 1:
                prefetch("x", slot + tuning().strip_rows_ahead)
            indices = [strip.index_in(slot + part) for part in range(strip.together)]
            rows = [Row(address("x", index), self.element, used, loaded_type) for index in indices]
            positions, into = [first_position + index for index in indices], strip.row(slot)
            for i in vectors(*rows, unroll=2 if is_single else 1, in_order=True):
                for part, value in enumerate(strip.entering([x[i] for x in rows], positions)):
                    into[Span(part * strip.columns + i.start, i.width)] = value
                    # Between the stores: in one burst, they cost up to a tenth more.
                    if not is_single:
                        prefetch_share(slot, i, part)

        def scatter(slot: Index, totals: Row) -> None:
            with when(~streams):
                prefetch("out", slot + _OUTPUT_ROWS_AHEAD)
            index = strip.index_in(slot)
            destination, position = address("out", index), first_position + index
            is_whole_lines = streams & ((destination.to(I64) | used_bytes) % CACHE_LINE == 0)
            with when(is_whole_lines):
                line = CACHE_LINE // self.element.size
                for column in loop(0, used, line):
                    result = convert(
                        strip.leaving(totals[Span(column, line)], position), self.element
                    )
                    memory.store_past_caches(destination.advance(column, self.element), result)
            with when(~is_whole_lines):
                out = Row(where(streams, staged, destination), self.element, used, loaded_type)
                for i in vectors(out, unroll=2, in_order=True):
                    out[i] = strip.leaving(totals[Span(i.start, i.width)], position)
                with when(streams):
                    coming = address("out", strip.index_in(slot + _OUTPUT_ROWS_AHEAD))
                    prefetch_stream_ends(coming, used_bytes)
                    stream(staged, destination, used_bytes)

        strip.run(used, gather, scatter)


@dataclass(frozen=True)
class HadamardNarrowRows:
    """Rows of a length like 12 or 56, turned into columns a few at a time. An item is a row."""

    transform: Transform
    element: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        length, loaded_type = self.transform.length, self.transform.loaded_type(self.compute)
        batch = max(4, target().lanes(loaded_type))
        strip, whole = Strip(call, self.transform, self.compute, batch), Span(0, batch)
        x, out = (Row(call.address(n), self.element, length, loaded_type) for n in ("x", "out"))
        for first in loop(call.begin, call.end, batch):
            # A last, short batch repeats its final row.
            starts = [minimum(first + row, call.end - 1) * length for row in range(batch)]
            # With so few stages none waits, and every element is in the slot of its own index.
            for index in loop(0, length, 4):
                quads = [x[Span(start + index, 4)] for start in starts]
                rows = [concatenate(quads[row::4]) for row in range(4)]
                for offset, column in enumerate(transpose_squares(rows)):
                    (strip.row(index + offset)[whole],) = strip.entering([column], [0])
            strip.run(batch)
            for index in loop(0, length, 4):
                columns = [strip.leaving(strip.row(index + i)[whole], 0) for i in range(4)]
                for row, vector in enumerate(transpose_squares(columns)):
                    for start, quad in zip(starts[row::4], vector.split(4), strict=True):
                        out[Span(start + index, 4)] = quad
