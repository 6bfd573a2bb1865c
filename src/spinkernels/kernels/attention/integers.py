"""Rounding attention's operands to int16, so that no sum of their products leaves int32.

Queries, keys and a block's weights are scaled to a Euclidean length of `_LENGTH`. By Cauchy-Schwarz
a score is then about 2^30 at most, and 64 weights add up to about 2^18 at most.
"""

import operator

from ...simd.elements import F32, Element
from ...simd.functions import rounding_constant
from ...simd.rows import Accumulator, Row, vectors
from ...simd.values import Value, fma, intrinsic, maximum
from ..quantize import largest_magnitude

_LENGTH = 2**15 - 1
LARGEST_VALUE = 2**13 - 1
#: Sums of squares start from this, since arithmetic on subnormals is slow.
SMALLEST_SQUARE = 1e-36
_SMALLEST_STEP = 1e-30


def step_for(squares: Value) -> Value:
    return intrinsic("sqrt", squares) * (1 / _LENGTH)


def step_by_length(x: Row) -> Value:
    squares = Accumulator(F32, operator.add, unroll=1)
    for i in vectors(x, unroll=1):
        squares.add_product(i, x[i], x[i])
    return step_for(squares.result() + SMALLEST_SQUARE)


def step_by_largest(x: Row, largest: int) -> Value:
    return maximum(largest_magnitude(x) / largest, _SMALLEST_STEP)


def rounded(x: Value, inverse_step: Value, element: Element) -> Value:
    """A NaN gives some integer, and lives on in the step."""
    return fma(x, inverse_step, rounding_constant(F32)).signed_bits.to(element)
