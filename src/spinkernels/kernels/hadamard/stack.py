"""The last two passes over a row that no cache holds, together in one trip to memory.

The row is a stack of finished blocks, and those passes combine only elements in the same column of
it. So a strip of columns can go through both while it is in the second-level cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import Variable, loop
from ...simd.rows import Row, Span
from ...simd.target import CACHE_LINE
from ...simd.values import Index, Value, as_value, minimum
from .transform import ButterflyPass

# A strip takes this much of each block. Blocks are a power of two apart, so a much wider one would
# overfill its cache sets.
_STRIP_BYTES = 2048

Store = Callable[[Span, Value], None]


@dataclass(frozen=True)
class Stack:
    work: Row
    #: The points in each finished block.
    pitch: int
    inner: ButterflyPass
    outer: ButterflyPass
    #: Takes the outer pass's results. The inner pass's go back into `work`.
    store: Store

    def finish(self, start: Index, stop: Index, width: int) -> None:
        """These columns, in steps of `width`. Each pass prefetches half of the next strip."""
        inner, outer = (replace(step, width=width) for step in (self.inner, self.outer))
        columns, group = _STRIP_BYTES // self.work.element.size, inner.radix * self.pitch
        for first in map(as_value, loop(start, stop, columns)):
            last, fetch_ahead = minimum(first + columns, stop), self._fetcher(first + columns)
            for block in loop(0, outer.radix * group, group):
                for at in loop(block + first, block + last, width):
                    fetch_ahead(inner.radix * width // 2)
                    self._apply(inner, at, self.pitch, self.work.__setitem__)
            for block in loop(0, group, self.pitch):
                for at in loop(block + first, block + last, width):
                    fetch_ahead(outer.radix * width // 2)
                    self._apply(outer, at, group, self.store)

    def _fetcher(self, first: Value) -> Callable[[int], None]:
        """A function that prefetches so many more points of the strip at `first`.

        It takes one block after another, which memory serves faster than a pass's own order.
        """
        size, fetched = self.work.element.size, Variable(as_value(0))

        def fetch_ahead(points: int) -> None:
            block, within = fetched.value // _STRIP_BYTES, fetched.value % _STRIP_BYTES
            place = self.work.at(first + block * self.pitch).advance(within)
            for line in range(0, points * size, CACHE_LINE):
                memory.prefetch(place.advance(line), cache_level=2)
            fetched.value += points * size

        return fetch_ahead

    def _apply(self, step: ButterflyPass, at: Index, stride: int, store: Store) -> None:
        step.apply(
            lambda part: self.work[Span(at + part * stride, step.width)],
            lambda part, total: store(Span(at + part * stride, step.width), total),
        )
