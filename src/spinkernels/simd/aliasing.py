"""Keeping a loop's loads away from its own recent stores.

On Intel cores a load waits for any unfinished store to the same place in another page. A result
that is allocated after its input often begins just beyond the input's place in a page. Each step
then waits for the one before, which takes up to twice as long. So such a loop changes its order.
"""

from collections.abc import Iterable, Iterator

from .control import loop, when
from .elements import BOOL, I64
from .program import tuning
from .rows import Row, Span, single_vectors
from .target import PAGE_BYTES
from .values import Index, Value, as_value, constant, where

# A store that is further ahead has finished by the time that the loads reach its place.
_NEAREST_HARMLESS_BYTES = 768


def is_just_ahead(out: Row, *inputs: Row) -> Value:
    """Whether a plain loop's stores would hold up its loads."""
    found = constant(False, BOOL)
    for row in inputs if tuning().avoids_aliasing else ():
        ahead = (out.address.to(I64) - row.address.to(I64)) % PAGE_BYTES
        found |= (ahead > 0) & (ahead < _NEAREST_HARMLESS_BYTES)
    return found


def either_way(start: Value, stop: Value, step: int, backwards: Value) -> Iterator[Index]:
    """`loop` over whole steps. One copy of the code for both ways would take a twentieth longer."""
    with when(~backwards):
        yield from loop(start, stop, step)
    if tuning().avoids_aliasing:
        with when(backwards):
            yield from (stop - step - done for done in loop(0, stop - start, step))


def staggered(span: Span, lanes: int, length: Index, is_needed: Value) -> Iterable[Span]:
    """What to store at this step of a loop over another row. Each four steps may be reversed.

    That suits near rows, whose prefetching would be lost if the whole loop went backwards.
    """
    if not tuning().avoids_aliasing or span.width == lanes:
        return single_vectors(span, lanes)
    start, stop = as_value(span.start), where(is_needed, length - length % (4 * span.width), 0)
    # A step starts at a multiple of its width, which is a power of two.
    flipped = start ^ (3 * span.width)
    return [span._replace(start=where(start < stop, flipped, start))]
