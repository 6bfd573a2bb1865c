"""The classical constructions of Hadamard matrices whose order is not a power of two."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Matrix: TypeAlias = NDArray[np.int8]

_H2: Matrix = np.array([[1, 1], [1, -1]], np.int8)

# The first rows of Williamson's four symmetric circulants, by the order that they give.
WILLIAMSON_ROWS = {
    20: ("+----", "+----", "++--+", "+-++-"),
    28: ("+------", "++----+", "+-+--+-", "+--++--"),
    52: ("+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"),
    92: (
        "+++-+++-+------+-+++-++",
        "+++---++-+-++-+-++---++",
        "+-++-++--++++++--++-++-",
        "++---+---+-++-+---+---+",
    ),
    100: (
        "+-++++----++--++----++++-",
        "+++-+++---+-++-+---+++-++",
        "+-++-+++-++----++-+++-++-",
        "+--++-+-+--------+-+-++--",
    ),
    116: (
        "++--+--+-+++-++++-+++-+--+--+",
        "++++-++-+---++++++---+-++-+++",
        "+-+---++--+-++++++-+--++---+-",
        "+++---++--+-+----+-+--++---++",
    ),
    156: (
        "+++--+-+-----+--++----++--+-----+-+--++",
        "++++---+--++----+-+--+-+----++--+---+++",
        "+++--++-+---+-+--+----+--+-+---+-++--++",
        "+---++-+-+-----+++-++-+++-----+-+-++---",
    ),
    172: (
        "+---++--++++-+-+++-++--++-+++-+-++++--++---",
        "++-++++++----+-+--++-++-++--+-+----++++++-+",
        "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++",
        "++---++++-+--+--++--------++--+--+-++++---+",
    ),
}


class Construction(NamedTuple):
    """A recipe for one base matrix."""

    name: str
    order: int

    def matrix(self) -> Matrix:
        """The matrix, shared and read-only."""
        return _build(self)


def is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def sylvester(order: int) -> Matrix:
    matrix = np.ones((order, order), np.int8)
    size = 1
    while size < order:
        matrix[:size, size : 2 * size] = matrix[size : 2 * size, :size] = matrix[:size, :size]
        np.negative(matrix[:size, :size], out=matrix[size : 2 * size, size : 2 * size])
        size *= 2
    return matrix


def _circulant(first_row: Matrix) -> Matrix:
    index = np.arange(len(first_row))
    return first_row.take(index[None, :] - index[:, None])


def _conference(prime: int) -> Matrix:
    """[[0, 1ᵀ], [1, Q]], where Q[i, j] is the quadratic character of j - i."""
    character = np.full(prime, -1, np.int8)
    character[np.arange(prime) ** 2 % prime] = 1
    character[0] = 0
    matrix = np.ones((prime + 1, prime + 1), np.int8)
    matrix[0, 0] = 0
    matrix[1:, 1:] = _circulant(character)
    return matrix


def _paley_1(order: int) -> Matrix:
    matrix = np.eye(order, dtype=np.int8) - _conference(order - 1)
    matrix[:, 0] = 1
    return matrix


def _paley_2_block(order: int) -> Matrix:
    c, identity = _conference(order // 2 - 1), np.eye(order // 2, dtype=np.int8)
    return np.block([[c + identity, c - identity], [c - identity, -c - identity]])


def _paley_2_interleaved(order: int) -> Matrix:
    diagonal = np.kron(np.eye(order // 2), [[1, -1], [-1, -1]])
    return (np.kron(_conference(order // 2 - 1), _H2) + diagonal).astype(np.int8)


def _williamson(order: int) -> Matrix:
    a, b, c, d = (
        _circulant(np.array([1 if sign == "+" else -1 for sign in row], np.int8))
        for row in WILLIAMSON_ROWS[order]
    )
    return np.block([[a, b, c, d], [-b, a, -d, c], [-c, d, a, -b], [-d, -c, b, a]])


def _doubled_paley_1(order: int) -> Matrix:
    return np.kron(_H2, _paley_1(order // 2)).astype(np.int8)


SYLVESTER = "Sylvester"
PALEY_1 = "Paley I"
PALEY_2_BLOCK = "Paley II, block"
PALEY_2_INTERLEAVED = "Paley II, interleaved"
WILLIAMSON = "Williamson"
DOUBLED_PALEY_1 = "Paley I, doubled"

_BUILDERS: dict[str, Callable[[int], Matrix]] = {
    SYLVESTER: sylvester,
    PALEY_1: _paley_1,
    PALEY_2_BLOCK: _paley_2_block,
    PALEY_2_INTERLEAVED: _paley_2_interleaved,
    WILLIAMSON: _williamson,
    DOUBLED_PALEY_1: _doubled_paley_1,
}


@lru_cache(maxsize=32)
def _build(construction: Construction) -> Matrix:
    matrix = _BUILDERS[construction.name](construction.order)
    matrix.flags.writeable = False
    return matrix
