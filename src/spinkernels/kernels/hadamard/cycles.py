"""The cyclic symmetry of Paley's and Williamson's matrices, which lets one loop body serve all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Blocks along a side, and whether each starts with a border: Williamson, Paley I and Paley II.
_LAYOUTS = ((4, False), (1, True), (2, True))


class Cycles(NamedTuple):
    """Runs of indices. Rotating them all, in rows and in columns, leaves the matrix as it is."""

    matrix: NDArray[np.int8]
    starts: range
    length: int
    #: The indices that stay where they are.
    borders: range

    def rotated(self, steps: int) -> NDArray[np.intp]:
        """Where each index goes."""
        indices = np.arange(self.starts.stop)
        for start in self.starts:
            run = indices[start : start + self.length]
            run[:] = np.roll(run, -steps)
        return indices


def find_cycles(matrix: NDArray[np.int8]) -> Cycles | None:
    order = len(matrix)
    for blocks, has_border in _LAYOUTS:
        side = order // blocks
        borders = range(0, order * has_border, side)
        cycles = Cycles(matrix, range(has_border, order, side), side - has_border, borders)
        moved = cycles.rotated(1)
        if np.array_equal(matrix[moved][:, moved], matrix):
            return cycles
    return None
