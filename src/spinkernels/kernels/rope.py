"""Rotary position embedding, in the form that pairs each element with the one half a head on."""

from dataclasses import dataclass

from ..simd.control import loop
from ..simd.elements import F32
from ..simd.kernel import Invocation
from ..simd.program import Effort, program
from ..simd.rows import Row, vectors


@dataclass(frozen=True)
class Rope:
    """An item is a token, with "heads" in "x" and half a head of "cos" and "sin".

    Nothing is fused, so the bits are those of the formula in NumPy.
    """

    head_size: int

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        half, heads = self.head_size // 2, call.integer("heads")

        def halves(name: str) -> Row:
            return Row(call.address(name), F32, half, F32)

        for token in loop(call.begin, call.end):
            cos, sin = (halves(name).part(token * half, half) for name in ("cos", "sin"))
            for head in loop(token * heads, (token + 1) * heads):
                x, out = (halves(name).part(head * self.head_size, half) for name in ("x", "out"))
                for i in vectors(x, unroll=1):
                    first, second = x[i], x[i.shifted(half)]
                    out[i] = first * cos[i] - second * sin[i]
                    out[i.shifted(half)] = second * cos[i] + first * sin[i]
