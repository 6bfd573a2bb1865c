"""The transform along an axis with too few columns for a vector. They become rows in scratch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import Element
from ...simd.kernel import Invocation
from ...simd.values import Value, as_value, where
from ..channels import mix, mix_in_squares, separate, separate_in_squares
from ..pipeline import Scope
from ..tiles import Axis, Tile, channel_counts
from .rows import HadamardRows


@dataclass(frozen=True)
class HadamardChannels:
    """The array is "pixels" of "inner" channels, and an item is a "run" of those pixels.

    A run is whole transforms, and with signs whole axes of "axis_length". The last item also takes
    what is left after it, so it has up to "length" elements. "scale" is the other argument.
    """

    stage: HadamardRows
    element: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        inner, run, parts = call.integer("inner"), call.integer("run"), self.stage.parts
        size = as_value(self.element.size * parts)
        rows = replace(call.scratch(self.element, call.integer("length")), compute=self.compute)
        for item in map(as_value, loop(call.begin, call.end)):
            left = call.integer("pixels") - item * run
            count, zero = where(left < 2 * run, left, run), as_value(0)
            x, out = (call.address(n).advance(item * run * inner * size) for n in ("x", "out"))
            channels = Axis(zero, inner, size, count * size)
            pixels = Axis(zero, count, inner * size, size)
            there = Tile(x, rows.address, channels, pixels)
            self._transpose(there, inner, separate, separate_in_squares)
            total = count * inner * parts
            length = call.integer("axis_length") * parts if self.stage.transform.signs else total
            for start in loop(0, total, length):
                row = rows.part(start, length)
                scope = Scope(call, 0, item, self.compute, [], [], writes_scratch=True)
                self.stage.emit(scope, [row], row)
            back = Tile(rows.address, out, _copied_back(pixels), _copied_back(channels))
            self._transpose(back, inner, mix, mix_in_squares)

    def _transpose(
        self,
        tile: Tile,
        channels: Value,
        of_count: Callable[[Tile, int, int], None],
        in_squares: Callable[[Tile, int], None],
    ) -> None:
        size = self.element.size * self.stage.parts
        for count in channel_counts(size):
            with when(channels == count):
                of_count(tile, size, count)
        with when(channels >= channel_counts(size).stop):
            in_squares(tile, size)


def _copied_back(axis: Axis) -> Axis:
    return axis._replace(source_stride=axis.out_stride, out_stride=axis.source_stride)


@dataclass(frozen=True)
class HadamardLongColumns:
    """A few columns, so long that a strip would dwarf the array. Each becomes a row in scratch.

    An item is a column. Arguments: the axis's "length" in elements, "inner" columns, and "scale".
    """

    stage: HadamardRows
    element: Element
    compute: Element

    def emit(self, call: Invocation) -> None:
        length, inner, parts = call.integer("length"), call.integer("inner"), self.stage.parts
        row = replace(call.scratch(self.element, length), compute=self.compute)

        def places(name: str, item: Value) -> Iterator[tuple[Value, Value]]:
            first = item // inner * inner * length + item % inner * parts
            for index in loop(0, length, parts):
                yield call.address(name).advance(first + index * inner, self.element), row.at(index)

        for item in map(as_value, loop(call.begin, call.end)):
            for far, near in places("x", item):
                memory.store(near, memory.load(far, self.element, parts))
            scope = Scope(call, 0, item, self.compute, [], [], writes_scratch=True)
            self.stage.emit(scope, [row], row)
            for far, near in places("out", item):
                memory.store(far, memory.load(near, self.element, parts))
