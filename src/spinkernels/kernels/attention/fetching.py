"""Prefetching the next page at an even pace, while this one is read."""

from ...simd import memory
from ...simd.control import Variable, loop
from ...simd.program import tuning
from ...simd.target import CACHE_LINE, PAGE_BYTES
from ...simd.values import Index, as_value
from .pages import STEP_BYTES, Contents, Page

# A page whose streams have tails is prefetched in this many. See `Tuning.page_tail_bytes`.
_TAILED_STREAMS = 4
# The softmax reads nothing of the page, so memory would idle. It asks for this much, twice.
_PAUSE_BYTES = 8 * CACHE_LINE


class Fetcher:
    def __init__(self, page: Page, upcoming: Contents, reads: Index, *, from_memory: bool) -> None:
        """`reads` is how often each byte of the present page will be read."""
        # The hardware needs some lines to pick a stream up, and must not have to stop in its tail.
        length = page.nbytes // _TAILED_STREAMS
        has_tails = from_memory and length >= PAGE_BYTES and length % (PAGE_BYTES // 2) == 0
        tail = tuning().page_tail_bytes * has_tails
        usual = tuning().weight_streams if from_memory else tuning().prompt_page_streams
        self._streams = _TAILED_STREAMS if tail else usual
        self._page, self._upcoming, self._pace = page, upcoming, CACHE_LINE // reads
        self._wanted, self._fetched = page.nbytes - self._streams * tail, Variable(as_value(0))
        self._pause_bytes = _PAUSE_BYTES * from_memory

    def after_reading(self, nbytes: int) -> None:
        self._advance(nbytes * (self._wanted - 2 * self._pause_bytes) // self._page.nbytes)

    def during_pause(self) -> None:
        self._advance(self._pause_bytes)

    def fetch_steps(self) -> None:
        for offset in range(0, STEP_BYTES * self._page.has_steps, CACHE_LINE):
            memory.prefetch(self._upcoming.key_steps.address.advance(offset))

    def finish(self) -> None:
        """What is left if less than a whole page has been read."""
        for offset in loop(self._fetched.value, self._wanted // self._streams, CACHE_LINE):
            self._prefetch(offset)

    def _advance(self, size: int) -> None:
        each = size // self._streams
        for start in range(0, each, CACHE_LINE):
            self._prefetch(self._fetched.value)
            self._fetched.value += min(each - start, CACHE_LINE) * self._pace // CACHE_LINE

    def _prefetch(self, offset: Index) -> None:
        """That far into every stream."""
        first = self._upcoming.keys.address.advance(offset)
        for start in range(0, self._page.nbytes, self._page.nbytes // self._streams):
            memory.prefetch(first.advance(start), cache_level=tuning().page_cache_level)
