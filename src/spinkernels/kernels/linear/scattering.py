"""A copy of one token whose groups lie in no order that the hardware's prefetcher can follow.

The token is read again for every panel. In order, that is a second stream, beside which Zen 5 gets
a weight from memory up to 6% slower. Any constant stride does the same harm.
"""

from ...simd import memory
from ...simd.control import loop
from ...simd.elements import U8
from ...simd.kernel import Invocation
from ...simd.program import features
from ...simd.values import Index, Value, as_value
from .layout import LINE, TOKEN_GROUPS, token_group_bytes


def scattered_token_bytes(groups: int) -> int:
    """A line for each group, rounded up to a power of two."""
    return LINE << (groups - 1).bit_length()


class ScatteredToken:
    """It takes all the spare scratch."""

    def __init__(self, call: Invocation) -> None:
        self._call = call
        size, first = token_group_bytes(features()), call.address("tokens").advance(TOKEN_GROUPS)
        for group in loop(0, call.integer("groups")):
            memory.store(self.place(group), memory.load(first.advance(group * size), U8, size))

    def place(self, group: Index) -> Value:
        # Modulo a power of two, this polynomial is a permutation.
        line = as_value(group) * (group * 2 + 1)
        return self._call.spare.advance(line * LINE & self._call.integer("spare_bytes") - 1)
