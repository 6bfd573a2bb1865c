"""The loop over rows that runs a chain of stages. A stand-alone function is a chain of one."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from ..simd import memory
from ..simd.control import Variable, loop, when
from ..simd.elements import BF16, BOOL, I64, Element
from ..simd.kernel import Invocation
from ..simd.program import features, tuning
from ..simd.rows import Row
from ..simd.streaming import Prefetcher, RowStream, far_prefetcher
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, constant, minimum, where

INPUT_NAMES = {1: ("x",), 2: ("gate", "up")}


def scoped(position: int, name: str) -> str:
    """The kernel's name for an argument of the stage at `position`."""
    return f"{name}{position}"


def _streams(call: Invocation, origins: Sequence[Value]) -> Value:
    """Whether the result is stored past the caches, which saves reading its lines first.

    A call in place has just read them, and would take twice as long.
    """
    streams = (call.integer("spare_bytes") > 0) & features().streams_stores
    for origin in origins:
        streams &= origin.to(I64) != call.address("out").to(I64)
    return streams


class Delivery(NamedTuple):
    """Where a row's result belongs. A stage that puts it there itself says so."""

    out: Row
    is_done: Variable
    #: The row before, which the stage may stream meanwhile.
    pending: RowStream | None


@dataclass(frozen=True)
class Scope:
    """One stage's view of the call, while it works on one row."""

    call: Invocation
    position: int
    row: Index
    compute: Element
    #: Memory that is needed next. A stage that only computes for a while can prefetch it.
    upcoming_inputs: Sequence[Row]
    upcoming_outputs: Sequence[Row]
    #: Whether the stage writes to the aligned row between stages, and not to the result.
    writes_scratch: bool
    #: Where the arrays of `upcoming_inputs` begin.
    input_origins: Sequence[Value] = ()
    #: Whether the stage may write this item's result while it works on the next item.
    may_finish_late: Value | None = None
    #: For the last stage.
    delivery: Delivery | None = None

    @property
    def has_next_row(self) -> Value:
        """Whether this call also does the row of `upcoming_inputs`, so that it may be read."""
        return self.call.end > self.row + 1

    @property
    def is_far(self) -> Value:
        """Whether the inputs are too large to be in a nearby cache."""
        return self.moves_more_than(tuning().near_bytes)

    def moves_more_than(self, size: int) -> Value:
        return self.call.integer("moved_bytes") > size

    @property
    def streams(self) -> Value:
        """Whether the result goes past the caches: from scratch, unless the stage delivers it."""
        return _streams(self.call, self.input_origins)

    def input_prefetcher(self, enabled: Value | None, is_far: Value | None = None) -> Prefetcher:
        """For the next row's inputs."""
        return far_prefetcher(self.upcoming_inputs, self.input_origins, enabled, is_far)

    def in_order_prefetcher(self) -> Prefetcher:
        """For a stage that reads in order. It fetches only inputs that no cache holds."""
        if self.position or not tuning().prefetches_in_order:
            return Prefetcher([])
        return self.input_prefetcher(self.moves_more_than(tuning().streaming_bytes))

    def integer(self, name: str) -> Value:
        return self.call.integer(scoped(self.position, name))

    def real(self, name: str) -> Value:
        return self.call.real(scoped(self.position, name))

    def parameter(self, name: str, element: Element | None, length: Index) -> Row | None:
        """An optional array that every row shares."""
        if element is None:
            return None
        return Row(self.call.address(scoped(self.position, name)), element, length, self.compute)

    def side_output(self, name: str, element: Element, length: Index) -> Row:
        """This row's part of an output that holds `length` elements for each row."""
        address = self.call.address(name).advance(self.row * length, element)
        return Row(address, element, length, self.compute)


class RowStage(Hashable, Protocol):
    def emit(self, scope: Scope, inputs: Sequence[Row], out: Row) -> None:
        """Compute one row. `out` may be the same memory as an input."""


@dataclass(frozen=True)
class RowLoop:
    """Operands: the inputs, the stages' parameters, "out", and the stages' side outputs.

    An item is a row of "length" elements. With `cuts_rows` it is a piece of that length, one of
    the "pieces" in a row of "row_length", so that threads can share a single long row.

    Where "spare_bytes" is not 0, results go past the caches, unless the call is in place. They go
    by way of that scratch, unless the last stage takes over their `Delivery`.
    """

    stages: tuple[RowStage, ...]
    inputs: tuple[Element, ...]
    output: Element
    compute: Element
    #: The one input's rows are twice as long, and the first stage gets their halves.
    halves_input: bool = False
    cuts_rows: bool = False
    #: Results to an element of `output`.
    packing: int = 1
    #: Whether every parameter is bfloat16, like the inputs. See `Row.short_nans`.
    short_parameters: bool = True
    #: Whether a row's result is a record of "record_bytes", whatever the row's length.
    writes_records: bool = False
    #: Whether a streamed result waits in one half of that scratch while the next fills the other.
    streams_gradually: bool = False

    def emit(self, call: Invocation) -> None:
        longest = call.integer("length")
        # Stages after the first work in place, so one row between them is enough.
        between = call.scratch(self.compute, longest) if len(self.stages) > 1 else None
        origins = [call.address(name) for name in INPUT_NAMES[len(self.inputs)]]
        streams = _streams(call, origins)
        if self.halves_input:
            origins *= 2
        stream = RowStream(self.output.size)
        pending = stream if self.streams_gradually else None
        for item in loop(call.begin, call.end):
            row, inputs, out = self._locate(call, item)
            following = [x.part(x.length * (1 + self.halves_input), x.length) for x in inputs]
            final = replace(out, address=where(streams, self._spare(call, item), out.address))
            delivery = Delivery(out, Variable(constant(False, BOOL)), pending)
            for position, stage in enumerate(self.stages):
                is_last = position == len(self.stages) - 1
                result = final if is_last or between is None else between.part(0, out.length)
                scope = Scope(
                    call, position, row, self.compute, following, [final], not is_last, origins
                )
                if is_last:
                    may_wait = (call.end > item + 1) & ~streams
                    scope = replace(scope, may_finish_late=may_wait, delivery=delivery)
                stage.emit(scope, inputs, result)
                inputs = [result]
            with when(streams & ~delivery.is_done.value, likely=False):
                size = out.length * self.output.size // self.packing
                if pending:
                    stream.drain()
                stream.start(final.address, out.address, size)
                if not pending:
                    self._drain(stream, following)
                stream.carry(self._spare(call, item + 1))
        with when(streams):
            if pending:
                stream.drain()
            stream.close()
            memory.finish_streaming()

    def _spare(self, call: Invocation, item: Index) -> Value:
        """Where a streamed result is computed. The line before it is the `RowStream`'s."""
        half = (item & 1) * (call.integer("spare_bytes") >> 1) if self.streams_gradually else 0
        return call.spare.advance(half + CACHE_LINE)

    def _drain(self, stream: RowStream, following: Sequence[Row]) -> None:
        """Memory can be read while it is written, so the next row is fetched meanwhile."""
        in_line = CACHE_LINE * self.packing // self.output.size
        upcoming = Prefetcher(following if tuning().prefetches_while_streaming else [])
        stream.drain(partial(upcoming.advance, in_line))

    def _locate(self, call: Invocation, item: Index) -> tuple[Index, list[Row], Row]:
        length = row_length = call.integer("length")
        row: Index = item
        start: Index = 0
        if self.cuts_rows:
            row_length, pieces = call.integer("row_length"), call.integer("pieces")
            # A division would take as long as a short row does.
            quotient = Variable(as_value(item))
            with when(pieces > 1):
                quotient.value //= pieces
            row = quotient.value
            start = (item - row * pieces) * length
            length = minimum(length, row_length - start)

        def rows(name: str, element: Element, offset: Index) -> Row:
            return Row(call.address(name).advance(offset, element), element, length, self.compute)

        offset = row * row_length + start
        if self.halves_input:
            first = offset + row * row_length
            inputs = [rows("x", self.inputs[0], at) for at in (first, first + row_length)]
        else:
            names = INPUT_NAMES[len(self.inputs)]
            inputs = [rows(*named, offset) for named in zip(names, self.inputs, strict=True)]
        short_nans = self.short_parameters and set(self.inputs) == {BF16}
        out_offset = row * call.integer("record_bytes") if self.writes_records else offset
        out = rows("out", self.output, out_offset // self.packing)
        return row, inputs, replace(out, short_nans=short_nans)
