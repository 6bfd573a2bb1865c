"""The signed sums of four inputs, from which every form of the base matrix takes its terms."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...simd.values import Index, Value

Load: TypeAlias = Callable[[Index], Value]
Store: TypeAlias = Callable[[Index, Value], None]


def each_sum(load: Load, group: Index) -> Iterator[tuple[int, Value]]:
    return sums_of(*(load(group * 4 + member) for member in range(4)))


def sums_of(a: Value, b: Value, c: Value, d: Value) -> Iterator[tuple[int, Value]]:
    """a ± b ± c ± d, with its index, in which bits 0, 1 and 2 negate b, c and d."""
    front, back = (a + b, a - b), (c + d, c - d)
    for b_negated in (0, 1):
        for differ in (0, 1):
            plus, minus = front[b_negated] + back[differ], front[b_negated] - back[differ]
            yield b_negated | differ << 2, plus
            yield b_negated | 2 | (1 - differ) << 2, minus


def signed_sum(so_far: tuple[Value, bool] | None, term: Value, negated: bool) -> tuple[Value, bool]:
    if so_far is None:
        return term, negated
    total, total_negated = so_far
    if total_negated == negated:
        return total + term, negated
    return (total - term if negated else term - total), False


def choices_of(matrix: NDArray[np.int8]) -> NDArray[np.uint8]:
    """For each output and group, the index from `sums_of`, plus 8 where it is negated."""
    groups = matrix.reshape(len(matrix), -1, 4)
    a, b, c, d = ((groups[..., member] < 0).view(np.uint8) for member in range(4))
    return np.asarray((a ^ b) | (a ^ c) << 1 | (a ^ d) << 2 | a << 3, np.uint8)
