"""GLU of rows too short to fill vectors. A batch of them is first packed into two long halves."""

from dataclasses import dataclass

from ..simd.control import loop
from ..simd.elements import BF16, Element, compute_type
from ..simd.kernel import Invocation
from ..simd.rows import Row
from ..simd.streaming import copiers
from ..simd.values import minimum
from .gates import Gate
from .pipeline import Scope

# Elements in each packed half.
_BATCH = 1024


@dataclass(frozen=True)
class ShortGLU:
    """It has `Gate`'s bits. An item is a row, whose halves have "length" elements each."""

    element: Element
    output: Element

    def emit(self, call: Invocation) -> None:
        element, length = self.element, call.integer("length")
        compute, batch = compute_type(element, self.output), _BATCH // length
        packed = [call.scratch(element, _BATCH).address for _ in range(2)]
        for first in loop(call.begin, call.end, batch):
            count = minimum(call.end - first, batch)
            x = call.address("x").advance(2 * first * length, element)
            for move in copiers(length * element.size):
                for start in loop(0, count * length, length):
                    for half, place in enumerate(packed):
                        source = x.advance(2 * start + half * length, element)
                        move(source, place.advance(start, element))
            halves = [Row(place, element, count * length, compute) for place in packed]
            address = call.address("out").advance(first * length, self.output)
            out = Row(address, self.output, count * length, compute, short_nans=element == BF16)
            # `writes_scratch` only turns the gate's prefetches off.
            scope = Scope(call, 0, first, compute, (), (), writes_scratch=True)
            Gate("glu").emit(scope, halves, out)
