"""The cache: a page for each head and each block of `BLOCK` positions.

Keys are transposed, so that a vector of scores needs no sum across lanes. In a page of integers,
each key and each value has a step of its own.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from ...simd import memory
from ...simd.control import loop, when
from ...simd.elements import F16, F32, I8, I64, UNSIGNED, Element
from ...simd.kernel import Invocation
from ...simd.program import Effort, features, program
from ...simd.rows import Row, vectors
from ...simd.target import CACHE_LINE, PAGE_BYTES
from ...simd.values import Index, Value, as_value, clamp, where
from .integers import LARGEST_VALUE, rounded, step_by_largest, step_by_length

BLOCK = 64
#: Values are padded to a whole vector of the widest target.
VALUE_MULTIPLE = 16
_LARGEST_FLOAT16, _LARGEST_INT8 = 65504.0, 127
STEP_BYTES = 2 * BLOCK * F32.size
# The steps of this many pages lie together before them, so that pages stay aligned to the system's.
_GROUPED = PAGE_BYTES // STEP_BYTES
_TOKENS_AHEAD = 2


class Contents(NamedTuple):
    """One page's. The steps exist only for integers."""

    keys: Row
    values: Row
    key_steps: Row
    value_steps: Row


@dataclass(frozen=True)
class Page:
    """Keys as (head size, BLOCK), and values as (BLOCK, width). The head size is even."""

    head_size: int
    element: Element

    @property
    def width(self) -> int:
        return self.head_size + -self.head_size % VALUE_MULTIPLE

    @property
    def nbytes(self) -> int:
        return BLOCK * (self.head_size + self.width) * self.element.size

    @property
    def has_steps(self) -> bool:
        return self.element.kind == "int"

    @property
    def is_paired(self) -> bool:
        """Whether every two rows of both matrices are interleaved, to be multiplied as integers."""
        return self.has_steps and features().pmaddwd

    def cache_bytes(self, tokens: int, heads: int) -> int:
        """A cache for more tokens begins with the same bytes."""
        pages = -(-tokens // BLOCK) * heads
        return pages * self.nbytes + -(-pages // _GROUPED) * PAGE_BYTES * self.has_steps

    def contents(self, call: Invocation, block: Index, head: Index) -> Contents:
        number = block * call.integer("heads") + head
        group_bytes = self.cache_bytes(BLOCK, _GROUPED)
        group = call.address("cache").advance(number // _GROUPED * group_bytes)
        start = group.advance(PAGE_BYTES * self.has_steps + number % _GROUPED * self.nbytes)
        keys = Row(start, self.element, BLOCK * self.head_size, F32)
        steps = Row(group.advance(number % _GROUPED * STEP_BYTES), F32, BLOCK, F32)
        values = keys.part(keys.length, BLOCK * self.width)
        return Contents(keys, values, steps, steps.part(BLOCK, BLOCK))


def row_of_token(call: Invocation, head: Index, token: Index) -> Value:
    """Its place in an array of (sequences, "count", "heads_each"). `head` counts through all."""
    each = call.integer("heads_each")
    return (head // each * call.integer("count") + token) * each + head % each


@dataclass(frozen=True)
class Append:
    """Write "k" and "v" into "cache", from "position" on. An item is one head of one sequence."""

    page: Page

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        page, size = self.page, self.page.head_size
        start = memory.load(call.address("position"), I64)
        room = call.scratch(page.element, size)
        for head in loop(call.begin, call.end):
            for token in loop(0, call.integer("count")):
                contents = page.contents(call, (start + token) // BLOCK, head)
                slot, offset = (start + token) % BLOCK, row_of_token(call, head, token) * size
                k, v = (Row(call.address(n).advance(offset, F32), F32, size, F32) for n in "kv")
                # With many heads, one's tokens lie too far apart for the hardware's prefetcher.
                ahead = _TOKENS_AHEAD * call.integer("heads_each") * size
                for x, at in product((k, v), range(0, size, CACHE_LINE // F32.size)):
                    memory.prefetch(x.at(ahead + at))
                steps = self._keep_steps(k, v, contents, slot) if page.has_steps else (None, None)
                self._put_key(_narrowed(k, steps[0], room), contents.keys, slot)
                self._put_value(_narrowed(v, steps[1], room), contents.values, slot)

    def _keep_steps(self, k: Row, v: Row, contents: Contents, slot: Value) -> tuple[Value, Value]:
        if self.page.element == I8:
            key_step, value_step = (step_by_largest(x, _LARGEST_INT8) for x in (k, v))
        else:
            key_step, value_step = step_by_length(k), step_by_largest(v, LARGEST_VALUE)
        # A mask hides a key's NaN from the tokens that do not see it, but would not hide a value's.
        is_finite = value_step < math.inf
        contents.key_steps[slot] = where(is_finite, key_step, math.nan)
        contents.value_steps[slot] = where(is_finite, value_step, 0)
        return key_step, value_step

    def _put_key(self, key: Row, keys: Row, slot: Value) -> None:
        together = 1 + self.page.is_paired
        word = UNSIGNED[together * key.element.bits]
        for index in loop(0, key.length, together):
            memory.store(keys.at(index * BLOCK + slot * together), memory.load(key.at(index), word))

    def _put_value(self, value: Row, values: Row, slot: Value) -> None:
        size, width, bits = self.page.head_size, self.page.width, value.element.bits
        if not self.page.is_paired:
            memory.memcpy(value.address, values.at(slot * width), as_value(size * bits // 8))
            return
        word = UNSIGNED[2 * bits]
        halves = Row(value.address, UNSIGNED[bits], size, word)
        pairs = Row(values.at(slot // 2 * 2 * width), word, size, word)
        # Reading fresh memory before writing it costs a second fault, which stops other threads.
        # So an even slot clears the next one, which is still beyond the cache's length.
        with when(slot % 2 == 0):
            for i in vectors(pairs, unroll=1):
                pairs[i] = halves[i]
        with when(slot % 2 == 1):
            for i in vectors(pairs, unroll=1):
                pairs[i] = pairs[i] & (2**bits - 1) | halves[i] << bits


def _narrowed(x: Row, step: Value | None, out: Row) -> Row:
    limit = _LARGEST_FLOAT16 if out.element == F16 else math.inf
    for i in vectors(x, unroll=1):
        out[i] = (
            clamp(x[i], -limit, limit) if step is None else rounded(x[i], 1 / step, out.element)
        )
    return out
