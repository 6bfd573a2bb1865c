"""The basis that a weight is stored in: its columns padded with zeros, and perhaps rotated."""

import hashlib
from functools import cache, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.linear.layout import COLUMN_MULTIPLE
from ..matrices import conventions

CONVENTION = "default"
# A larger base matrix would cost as much as a small product does.
_LARGEST_ORDER = 256
# An outlier spreads over its own block only, so the tokens' error grows as the root of this.
_MOST_BLOCKS = 16


class Basis(NamedTuple):
    """A row is stored as `hadamard(padded row, signs=signs(seed, columns), block=block)`."""

    columns: int
    #: None where the weight is not rotated.
    block: int | None
    seed: int

    @property
    def signs(self) -> NDArray[np.float32] | None:
        return None if self.block is None else _signs(self.seed, self.columns)


@lru_cache(maxsize=64)
def _signs(seed: int, columns: int) -> NDArray[np.float32]:
    """From a hash, because libraries may change their generators' streams."""
    stream = hashlib.shake_256(f"{seed}/linear".encode()).digest(columns)
    signs = np.where(np.frombuffer(stream, np.uint8) & 1, -1, 1).astype(np.float32)
    signs.flags.writeable = False
    return signs


@cache
def _padding_and_block(width: int) -> tuple[int, int]:
    for columns in count(width + -width % COLUMN_MULTIPLE, COLUMN_MULTIPLE):
        for block in (columns // n for n in range(1, _MOST_BLOCKS + 1) if columns % n == 0):
            base = conventions.find_base(block, CONVENTION)
            if base and base.order <= _LARGEST_ORDER and block % COLUMN_MULTIPLE == 0:
                return columns, block
    raise AssertionError("a power of two always has a matrix")


def basis_for(width: int, *, rotate: bool, seed: int) -> Basis:
    """The least padding, and then the longest block."""
    if not rotate:
        return Basis(width + -width % COLUMN_MULTIPLE, None, 0)
    return Basis(*_padding_and_block(width), seed)
