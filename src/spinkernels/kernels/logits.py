"""What follows a language model's head. A row of logits has "length" elements."""

from dataclasses import dataclass

from ..simd.control import Repeat, Variable, loop, when
from ..simd.elements import F32, I32, I64
from ..simd.kernel import Invocation
from ..simd.program import Effort, program
from ..simd.rows import Row, vectors
from ..simd.values import Index, Value, any_lane, as_value, is_nan, minimum, where

_LARGEST_RANK = 2**31 - 1
#: The low half of a key. It holds what the index lacks of this, so that the earlier of equals wins.
_INDEX_BITS = 2**32 - 1


@dataclass(frozen=True)
class AddToColumns:
    """An item is a row of "logits". It goes to "out", with "more" added at the "count" "ids"."""

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        length, count = call.integer("length"), call.integer("count")
        ids = Row(call.address("ids"), I64, count, I64)
        for row in loop(call.begin, call.end):
            logits, more, out = (
                Row(call.address(name), F32, 0, F32).part(row * size, size)
                for name, size in [("logits", length), ("more", count), ("out", length)]
            )
            with when(logits.address.to(I64) != out.address.to(I64)):
                for i in vectors(out, unroll=1):
                    out[i] = logits[i]
            for place in loop(0, count):
                # The ids may be mapped from a file, and so may have changed since their check.
                with when(((column := ids[place]) >= 0) & (column < length)):
                    out[column] += more[place]


@dataclass(frozen=True)
class Likeliest:
    """The "ids" and "values" of the "count" largest "logits", from the largest down.

    Equal ones keep their order, and a NaN is the largest. Until the end, "ids" is a heap of keys
    with the least on top. Few logits pass that, so most vectors cost one comparison.
    """

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        length, count = call.integer("length"), call.integer("count")
        logits = Row(call.address("logits"), F32, length, F32)
        values = Row(call.address("values"), F32, count, F32)
        heap = Row(call.address("ids"), I64, count, I64)
        for place in loop(0, count):
            heap[place] = as_value(-(2**63))
        for span in vectors(logits, unroll=1):
            with when(any_lane(_rank(logits[span]) > (heap[0] >> 32).to(I32))):
                for index in loop(span.start, minimum(span.start + span.width, length)):
                    key = _rank(logits[index]).to(I64) << 32 | _INDEX_BITS - index
                    with when(key > heap[0]):
                        _replace_least(heap, count, key)
        for taken in loop(0, count):
            last, index = count - 1 - taken, ~heap[0] & _INDEX_BITS
            _replace_least(heap, last, heap[last])
            heap[last], values[last] = index, logits[index]


def _rank(x: Value) -> Value:
    """An int32 in the order of the floats. Adding zero makes the two zeros equal."""
    bits = (x + 0.0).signed_bits
    return where(is_nan(x), _LARGEST_RANK, bits ^ (bits >> 31 & _LARGEST_RANK))


def _replace_least(heap: Row, size: Index, key: Value) -> None:
    hole = Variable(as_value(0))
    with Repeat() as sinking:
        left = hole.value * 2 + 1
        sinking.stop_if(left >= size)
        right = minimum(left + 1, size - 1)
        child = where(heap[right] < heap[left], right, left)
        sinking.stop_if(heap[child] >= key)
        heap[hole.value], hole.value = heap[child], child
    heap[hole.value] = key
