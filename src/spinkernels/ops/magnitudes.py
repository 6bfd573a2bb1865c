"""How large a matrix's rows and columns are. NumPy is slow to find that for half types."""

import numpy as np

from ..kernels.magnitudes import BAND, ColumnEnergies, RowPeaks
from ..runtime.plan import Problem, Spec
from ..simd.elements import compute_type
from . import checks
from .arrays import Array
from .operation import Operation


def row_peaks(matrix: Array) -> Array:
    """Each row's largest magnitude, or a NaN if it holds one. Half types give float32."""
    peaks: Array = _PEAKS.call((), None, matrix)
    return peaks


def column_energies(matrix: Array) -> Array:
    """Each column's sum of squares, in float64."""
    energies: Array = _ENERGIES.call((), None, matrix).sum(axis=0)
    return energies


def _plan_peaks(matrix: Spec) -> Problem:
    (rows, length), dtype = matrix.shape, checks.float_dtype(matrix.dtype, "matrix")
    element = checks.element_of(dtype)
    return Problem(
        RowPeaks(element) if rows else None,
        rows,
        {"matrix": Spec(matrix.shape, dtype)},
        {"out": Spec((rows,), checks.dtype_of(compute_type(element)))},
        {"length": length},
        batched=("matrix",),
        batch_axes=(0,),
    )


def _plan_energies(matrix: Spec) -> Problem:
    (rows, length), dtype = matrix.shape, checks.float_dtype(matrix.dtype, "matrix")
    bands = -(-rows // BAND)
    return Problem(
        ColumnEnergies(checks.element_of(dtype)) if bands else None,
        bands,
        {"matrix": Spec(matrix.shape, dtype)},
        {"out": Spec((bands, length), np.dtype(np.float64))},
        {"rows": rows, "length": length},
    )


_PEAKS, _ENERGIES = Operation(_plan_peaks, "matrix"), Operation(_plan_energies, "matrix")
