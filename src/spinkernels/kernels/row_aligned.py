"""Writing a far result in aligned vectors, in a loop that walks along the next row.

That loop's spans count from the row's start, so that its sums do not depend on any address. The
stores are shifted to the result's first boundary, and can then bypass the caches without scratch.
"""

from collections.abc import Callable

from ..simd import memory
from ..simd.control import loop, when
from ..simd.elements import BOOL, I64
from ..simd.program import features
from ..simd.rows import UNROLL, Span, single_vectors, vectors
from ..simd.values import Value, as_value, constant, minimum, where
from .pipeline import Scope


def write_aligned(
    scope: Scope,
    result: Callable[[Span], Value],
    walk: Callable[[Callable[[Span], None]], None],
) -> None:
    """`walk` calls its argument for the spans of `vectors` over a row of the result's length."""
    assert scope.delivery is not None
    out, is_delivered = scope.delivery
    address, size, length = out.address.to(I64), out.element.size, as_value(out.length)
    head = minimum((-address & features().vector_bytes - 1) // size, length)
    unrolled_stop, tail = (length - (length - head) % (n * out.lanes) for n in (UNROLL, 1))
    bypasses = scope.streams & (address % size == 0)
    upcoming = scope.input_prefetcher(None)

    def write(span: Span) -> None:
        results = [(i, result(i)) for i in single_vectors(span, out.lanes)]
        with when(bypasses):
            for i, vector in results:
                memory.store_past_caches(out.at(i.start), vector)
        with when(~bypasses):
            for i, vector in results:
                out[i] = vector

    def meanwhile(span: Span) -> None:
        if span.width > out.lanes:
            upcoming.advance(span.width)
            with when(head + span.start < unrolled_stop, likely=True):
                write(span.shifted(head))

    # The line that this row shares with the next takes ordinary stores, which would wait for it.
    memory.prefetch(out.at(length))
    walk(meanwhile)
    for start in loop(unrolled_stop, tail, out.lanes):
        write(Span(start, out.lanes))
    for end in map(as_value, loop(0, 2)):
        start, stop = where(end == 0, 0, tail), where(end == 0, head, length)
        for i in vectors(out.part(0, stop - start), unroll=1):
            out[i.shifted(start)] = result(i.shifted(start))
    is_delivered.value = constant(True, BOOL)
