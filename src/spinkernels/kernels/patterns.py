"""Copying many small groups of elements, such as 7×7 planes, that each follow the same pattern."""

from dataclasses import dataclass

from ..simd import memory
from ..simd.control import loop, when
from ..simd.elements import I64, U8, UNSIGNED
from ..simd.kernel import Invocation
from ..simd.program import Effort, program
from ..simd.shuffles import transpose_squares
from ..simd.values import Value
from .tiles import SQUARE_BYTES, tiles


def square_sides(size: int) -> list[int]:
    return [1 << bit for bit in range((SQUARE_BYTES // size).bit_length())]


@dataclass(frozen=True)
class CopyPatterns:
    """Each item of a plane is a group, which so many "squares" of one "side" cover.

    After the outer axes, "axes" holds each square's offset in the source and in the result. Its
    lines are "source_pitch" and "out_pitch" apart.
    """

    size: int

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        first = 3 * call.integer("outer")
        for tile in tiles(call):
            for side in square_sides(self.size):
                with when(call.integer("side") == side):
                    for source, out in tile.items():
                        for word in loop(first, first + 2 * call.integer("squares"), 2):
                            words = (call.table("axes").advance(word + i, I64) for i in (0, 1))
                            at, to = (memory.load(address, I64) for address in words)
                            self._transpose(call, source.advance(at), out.advance(to), side)

    def _transpose(self, call: Invocation, source: Value, out: Value, side: int) -> None:
        if side == 1:
            memory.store(out, memory.load(source, U8, self.size))
            return
        element, pitch = UNSIGNED[8 * self.size], call.integer("source_pitch")
        lines = [memory.load(source.advance(i * pitch), element, side) for i in range(side)]
        for i, line in enumerate(transpose_squares(lines)):
            memory.store(out.advance(i * call.integer("out_pitch")), line)
