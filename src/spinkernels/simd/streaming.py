"""Moving bytes: plain copies, copies past the caches, and prefetching."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

from . import memory
from .control import Variable, loop, when
from .elements import I64, POINTER, U8
from .program import features, tuning
from .rows import Row
from .target import CACHE_LINE, PAGE_BYTES
from .values import Index, Value, as_value, minimum


def _move(source: Value, destination: Value, offset: Index, width: int) -> None:
    memory.store(destination.advance(offset), memory.load(source.advance(offset), U8, width))


def _move_ends(source: Value, destination: Value, size: Value, width: int) -> None:
    _move(source, destination, 0, width)
    _move(source, destination, size - width, width)


def copiers(size: Value) -> Iterator[Callable[[Value, Value], None]]:
    """`copy` for each range of sizes, inside its branch, so that a loop chooses only once."""
    with when(size >= CACHE_LINE):
        yield partial(copy_lines, size=size)
    with when(size < CACHE_LINE):
        for width in (32, 16, 8, 4, 2, 1):
            with when((size >= width) & (size < 2 * width)):
                yield partial(_move_ends, size=size, width=width)


def copy(source: Value, destination: Value, size: Value) -> None:
    """Copy `size` bytes between buffers that do not overlap, without the cost of a call.

    The last piece overlaps the one before it, so that no byte needs a loop of its own.
    """
    for move in copiers(size):
        move(source, destination)


def copy_lines(source: Value, destination: Value, size: Index) -> None:
    """`copy`, for at least a cache line. A size that is known now needs no loop."""
    last = size - CACHE_LINE
    for offset in (
        range(0, last, CACHE_LINE) if isinstance(last, int) else loop(0, last, CACHE_LINE)
    ):
        _move(source, destination, offset, CACHE_LINE)
    _move(source, destination, last, CACHE_LINE)


def stream(
    source: Value, destination: Value, size: Index, with_each_line: Callable[[], None] | None = None
) -> None:
    """Like `copy`, but whole cache lines bypass the caches. `memory.finish_streaming` follows."""
    head, tail = _whole_lines(destination, size)
    memory.memcpy(source, destination, head)
    for line in loop(head, tail, CACHE_LINE):
        if with_each_line:
            with_each_line()
        _stream_line(source.advance(line), destination.advance(line))
    memory.memcpy(source.advance(tail), destination.advance(tail), size - tail)


def _whole_lines(destination: Value, size: Index) -> tuple[Value, Value]:
    """The offsets between which it has whole cache lines."""
    head = minimum(-destination.to(I64) & (CACHE_LINE - 1), size)
    return head, head + ((size - head) & -CACHE_LINE)


def _copy_ends(source: Value, destination: Value, size: Value) -> None:
    head, tail = _whole_lines(destination, size)
    memory.memcpy(source, destination, head)
    memory.memcpy(source.advance(tail), destination.advance(tail), size - tail)


def _stream_line(source: Value, destination: Value) -> None:
    width = features().vector_bytes
    for part in range(0, CACHE_LINE, width):
        vector = memory.load(source.advance(part), U8, width)
        memory.store_past_caches(destination.advance(part), vector)


class GradualStream:
    """`stream`, a little at each step of a loop that computes something else."""

    def __init__(self, item_bytes: int) -> None:
        self._item_bytes = item_bytes
        self._source, self._destination = (Variable(as_value(0).to(POINTER)) for _ in range(2))
        self._size, self._done, self._tail = (Variable(as_value(0)) for _ in range(3))

    def start(self, source: Value, destination: Value, size: Index) -> None:
        """It first finishes the one before."""
        self.finish()
        self._source.value, self._destination.value = source, destination
        self._size.value = as_value(size)
        self._done.value, self._tail.value = _whole_lines(destination, size)
        prefetch_stream_ends(destination, self._size.value)

    def advance(self, elements: int) -> None:
        self._stream_to(minimum(self._done.value + elements * self._item_bytes, self._tail.value))

    def finish(self) -> None:
        self._stream_to(self._tail.value)
        _copy_ends(self._source.value, self._destination.value, self._size.value)

    def _stream_to(self, stop: Value) -> None:
        for line in loop(self._done.value, stop, CACHE_LINE):
            _stream_line(self._source.value.advance(line), self._destination.value.advance(line))
            self._done.value = as_value(line + CACHE_LINE)


def prefetch_stream_ends(destination: Value, size: Value) -> None:
    """For a later `stream`. It has to read the lines that it fills only in part."""
    if tuning().prefetches_stream_ends:
        for end in (destination, destination.advance(size)):
            with when(end.to(I64) & CACHE_LINE - 1 != 0):
                memory.prefetch(end, cache_level=2)


def prefetch_ahead(row: Row, start: Index, length: int, ahead: Index, cache_level: int = 1) -> None:
    """Fetch what lies `ahead` bytes beyond this part of the row."""
    for line in range(0, length * row.element.size, CACHE_LINE):
        memory.prefetch(row.at(start).advance(ahead + line), cache_level=cache_level)


def prefetch_near(row: Row, start: Index, length: int) -> None:
    """`prefetch_ahead`, where it pays to bring in what the outer caches already hold."""
    if tuning().near_ahead_bytes:
        prefetch_ahead(row, start, length, tuning().near_ahead_bytes)


class Prefetcher:
    """Fetches rows from front to back, a little at each step of a loop that works on others."""

    def __init__(self, rows: Sequence[Row], enabled: Value | None = None) -> None:
        self._enabled = enabled
        self._cursors = [(Variable(row.address), row.element.size) for row in rows]

    def advance(self, elements: int) -> None:
        with nullcontext() if self._enabled is None else when(self._enabled, likely=False):
            for index, (cursor, size) in enumerate(self._cursors):
                self._fetch(index, cursor.value, elements * size)
                cursor.value = cursor.value.advance(elements * size)

    def _fetch(self, index: int, address: Value, size: int) -> None:
        for offset in _steps(size, CACHE_LINE):
            memory.prefetch(address.advance(offset), cache_level=2)


class _PagePrefetcher(Prefetcher):
    """Goes through a few pages side by side, so that the hardware runs ahead in all of them.

    To be sure of finishing a row, it keeps that many pages further ahead. They are counted from
    the array's start, since a row is a tenth slower if it begins halfway through them.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        origins: Sequence[Value],
        enabled: Value | None,
        is_far: Value | None,
    ) -> None:
        super().__init__(rows, enabled)
        self._origins, self._is_far = origins, is_far

    def _fetch(self, index: int, address: Value, size: int) -> None:
        if self._is_far is None:
            self._fetch_pages(index, address, size)
            return
        with when(self._is_far):
            self._fetch_pages(index, address, size)
        # The third-level cache is a little faster in order.
        with when(~self._is_far):
            super()._fetch(index, address, size)

    def _fetch_pages(self, index: int, address: Value, size: int) -> None:
        origin, pages = self._origins[index], tuning().pages_side_by_side
        run, step = pages * PAGE_BYTES, pages * CACHE_LINE
        start = address.to(I64) - origin.to(I64) + run
        with nullcontext() if size >= step else when(start & step - 1 < size):
            for offset in _steps(size, step):
                within = start + offset & run - 1
                first = origin.advance(start + offset - within + within // pages)
                for page in range(0, run, PAGE_BYTES):
                    memory.prefetch(first.advance(page), cache_level=2)


def far_prefetcher(
    rows: Sequence[Row],
    origins: Sequence[Value],
    enabled: Value | None,
    is_far: Value | None = None,
) -> Prefetcher:
    """The kind that draws fastest on memory. `origins` are where the rows' arrays begin.

    `is_far` is for a caller that also prefetches arrays which a cache holds.
    """
    if tuning().pages_side_by_side > 1:
        return _PagePrefetcher(rows, origins, enabled, is_far)
    return Prefetcher(rows, enabled)


def _steps(size: int, step: int) -> Iterable[Index]:
    return range(0, size, step) if size <= 16 * CACHE_LINE else loop(0, size, step)
