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


def stream(source: Value, destination: Value, size: Index) -> None:
    """Like `copy`, but whole cache lines bypass the caches. `memory.finish_streaming` follows."""
    head = minimum(-destination.to(I64) & (CACHE_LINE - 1), size)
    tail = head + ((size - head) & -CACHE_LINE)
    memory.memcpy(source, destination, head)
    for line in loop(head, tail, CACHE_LINE):
        _stream_line(source.advance(line), destination.advance(line))
    memory.memcpy(source.advance(tail), destination.advance(tail), size - tail)


def _stream_line(source: Value, destination: Value) -> None:
    width = features().vector_bytes
    for part in range(0, CACHE_LINE, width):
        vector = memory.load(source.advance(part), U8, width)
        memory.store_past_caches(destination.advance(part), vector)


class RowStream:
    """`stream` for one row after another, all at once or a little at each step of other work.

    A line that two rows share would have to be read before it was written. So the first row's part
    of it waits for the second's, in a line of scratch that lies before each row's source.
    """

    def __init__(self, item_bytes: int) -> None:
        self._item_bytes = item_bytes
        #: Addresses in the destination: of the first byte not yet written, and of the row's end.
        self._next, self._end = (Variable(as_value(0)) for _ in range(2))
        #: Where that end is in this row's source, and in the line before the next row's.
        self._source_end, self._carried_end = (Variable(as_value(0).to(POINTER)) for _ in range(2))

    def start(self, source: Value, destination: Value, size: Index) -> None:
        """The row before must have been drained and carried."""
        with when(destination.to(I64) != self._end.value, likely=False):
            self.close()
            self._next.value = destination.to(I64)
        self._end.value, self._source_end.value = destination.to(I64) + size, source.advance(size)
        with when(self._next.value % CACHE_LINE != 0, likely=False):
            head = minimum(-self._next.value & CACHE_LINE - 1, self._left)
            self._copy(self._source_end.value, head)

    def carry(self, next_source: Value) -> None:
        """Put the row's last bytes before `next_source`. If that is its own source, drain first."""
        _move(self._source_end.value, next_source, -CACHE_LINE, CACHE_LINE)
        self._carried_end.value = next_source

    def advance(self, elements: int) -> None:
        """By whole lines, so a shorter step runs ahead."""
        self._stream(minimum(self._left & -CACHE_LINE, elements * self._item_bytes))

    def drain(self, with_each_line: Callable[[], None] | None = None) -> None:
        """Write every line that is complete."""
        self._stream(self._left & -CACHE_LINE, with_each_line)

    def close(self) -> None:
        """Write what is left after `drain`. `memory.finish_streaming` follows."""
        self._copy(self._carried_end.value, self._left)

    @property
    def _left(self) -> Value:
        return self._end.value - self._next.value

    def _copy(self, source_end: Value, size: Value) -> None:
        memory.memcpy(source_end.advance(-self._left), self._next.value.to(POINTER), size)
        self._next.value += size

    def _stream(self, size: Value, with_each_line: Callable[[], None] | None = None) -> None:
        source, first = self._source_end.value.advance(-self._left), self._next.value
        for line in loop(0, size, CACHE_LINE):
            if with_each_line:
                with_each_line()
            _stream_line(source.advance(line), (first + line).to(POINTER))
        self._next.value = first + (size + CACHE_LINE - 1 & -CACHE_LINE)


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


def prefetch_near(row: Row, start: Index, length: int, ahead: int) -> None:
    """Bring in what the outer caches already hold. `ahead` is the tuning's, and 0 for never."""
    if ahead:
        prefetch_ahead(row, start, length, ahead)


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
