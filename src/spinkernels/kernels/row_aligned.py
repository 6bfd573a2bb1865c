"""Writing a far result in whole cache lines, which can then bypass the caches without scratch.

A line that took both kinds of store would be fetched and flushed again, at many times the cost. So
the lines that a row shares with its neighbours take only ordinary stores.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..simd import memory
from ..simd.aliasing import either_way, is_just_ahead
from ..simd.control import loop, when
from ..simd.elements import BOOL, I64, POINTER
from ..simd.program import tuning
from ..simd.rows import UNROLL, Row, Span, can_pair, single_vectors, vectors
from ..simd.target import CACHE_LINE
from ..simd.values import Value, as_value, constant, minimum, where
from .pipeline import Scope

# With more, the array's origin would be spilled, and far rows would take a third longer. So their
# prefetches count pages from address 0, which costs a twentieth.
_MOST_INPUTS_BESIDE_ORIGIN = 2


def _take_delivery(scope: Scope) -> tuple[Row, Value, Value]:
    """The result's own row, the elements before its first line, and whether it is streamed."""
    assert scope.delivery is not None
    out, is_delivered, _ = scope.delivery
    is_delivered.value = constant(True, BOOL)
    address, size = out.address.to(I64), out.element.size
    head = minimum((-address & CACHE_LINE - 1) // size, out.length)
    # The line that this row shares with the next takes ordinary stores, which would wait for it.
    memory.prefetch(out.at(out.length))
    return out, head, scope.streams & (address % size == 0)


def _ends(out: Row, head: Value, tail: Value, *inputs: Row, unroll: int) -> Iterator[Span]:
    """Before `head` and from `tail`, in one copy of the code."""
    for end in map(as_value, loop(0, 2)):
        start, stop = where(end == 0, 0, tail), where(end == 0, head, out.length)
        for i in vectors(out.part(0, stop - start), *inputs, unroll=unroll):
            yield i.shifted(start)


def streamed_vectors(scope: Scope, *inputs: Row, unroll: int) -> Iterator[tuple[Row, Span]]:
    """`vectors` for a last stage whose elements are independent, with the row to store each in."""
    out, head, bypasses = _take_delivery(scope)
    width = unroll * out.lanes
    step = max(width, CACHE_LINE // out.element.size)
    head = where(bypasses, head, 0)
    tail = where(bypasses, out.length - (out.length - head) % step, 0)
    for start in either_way(head, tail, width, is_just_ahead(out, *inputs)):
        yield replace(out, bypasses_caches=True), Span(start, width, paired=can_pair(out, *inputs))
    for i in _ends(out, head, tail, *inputs, unroll=unroll):
        yield out, i


def write_aligned(
    scope: Scope,
    result: Callable[[Span], Value],
    walk: Callable[[Callable[[Span], None]], None],
    *inputs: Row,
) -> None:
    """Write in a loop that walks along the next row. `result` reads `inputs`, this row first.

    `walk` calls its argument for the spans of `vectors` over a row of the result's length. They
    count from the row's start, so that its sums do not depend on any address. Only the stores are
    shifted to the result's first line.
    """
    out, head, bypasses = _take_delivery(scope)
    length, line = as_value(out.length), CACHE_LINE // out.element.size
    step = max(UNROLL * out.lanes, line)
    unrolled_stop, tail = (length - (length - head) % n for n in (step, line))
    if len(inputs) > _MOST_INPUTS_BESIDE_ORIGIN and tuning().prefetches_need_registers:
        scope = replace(scope, input_origins=[as_value(0).to(POINTER)])
    upcoming = scope.input_prefetcher(None)
    # A half type's results fill a register in pairs.
    width = out.lanes * out.compute.size // out.element.size

    def write(span: Span) -> None:
        span = span._replace(paired=can_pair(out, *inputs))
        results = [(i, result(i)) for i in single_vectors(span, width)]
        for chosen, row in (bypasses, replace(out, bypasses_caches=True)), (~bypasses, out):
            with when(chosen):
                for i, vector in results:
                    row[i] = vector

    # The walk's loads are not shifted by `head`. Wider types hardly wait for their stores.
    backwards = is_just_ahead(out.part(head, 0), inputs[0]) & (out.element.size == 2)

    def meanwhile(span: Span) -> None:
        if span.width > out.lanes:
            upcoming.advance(span.width)
            with when(head + span.start < unrolled_stop, likely=True):
                start = where(backwards, unrolled_stop - span.width - span.start, head + span.start)
                write(span._replace(start=start))

    walk(meanwhile)
    for start in loop(unrolled_stop, tail, width):
        write(Span(start, width))
    for i in _ends(out, head, tail, unroll=1):
        out[i] = result(i)
