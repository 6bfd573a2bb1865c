"""Choosing codes and scales by GPTQ (Frantar et al., 2022).

It is written in the form that QuIP (Chee et al., 2023) calls LDLQ, which needs one Cholesky
factor and no inverse. Arrays here are transposed, so that a column of the weight is contiguous.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.linear.layout import GROUP, LARGEST_SCALE, code_offset
from ..kernels.linear.packing import SCALE_CANDIDATES
from .packing import Rounded

Floats = NDArray[np.float32]

_DAMPING = 0.01
# Errors reach the columns of a later batch through one large product.
_BATCH = 8 * GROUP


class Feedback(NamedTuple):
    """H = U·diag(costs)·Uᵀ, where U is upper triangular with ones on its diagonal."""

    #: Uᵀ: how much of each earlier column's error a column makes up for.
    lower: Floats
    costs: Floats


def feedback_from(hessian: Floats, noise: float) -> Feedback:
    """It overwrites `hessian`, whose eigenvalues rounding may have lowered by up to `noise`."""
    damping = _DAMPING * float(np.mean(hessian.diagonal(), dtype=np.float64)) or 1
    while True:
        hessian[np.diag_indices_from(hessian)] += damping
        try:
            root = np.linalg.cholesky(hessian[::-1, ::-1], upper=True)[::-1, ::-1]
        except np.linalg.LinAlgError:
            if not 0 < damping < noise:
                raise ValueError(
                    "hessian has a negative eigenvalue, so it is not x.T @ x"
                ) from None
            damping *= 4
        else:
            diagonal = root.diagonal()
            return Feedback(root / diagonal[:, None], diagonal * diagonal)


def _covering_steps(values: Floats, bits: int, axis: int) -> Floats:
    """The least step at which no value is off by more than half of it."""
    limit = code_offset(bits)
    steps: Floats = np.maximum(values.max(axis) / (limit - 0.5), values.min(axis) / (-limit - 0.5))
    return steps


def _in_row_units(weight: Floats, bits: int) -> tuple[Floats, Floats]:
    """The weight over its row scales, and those scales."""
    scales = _covering_steps(weight, bits, 1)
    scales /= LARGEST_SCALE[bits]
    return np.divide(weight, np.where(scales > 0, scales, 1)[:, None], dtype=np.float32), scales


def _candidates(group: Floats, bits: int) -> Floats:
    """From (GROUP, n) values, (candidates, n) scales."""
    offsets = np.array(SCALE_CANDIDATES[bits], np.float32)[:, None]
    scales: Floats = np.rint(_covering_steps(group, bits, 0)) + offsets
    return scales.clip(1, LARGEST_SCALE[bits])


def _nearest_codes(steps: Floats, bits: int) -> Floats:
    """In place, from values over their scales."""
    limit = np.float32(code_offset(bits))
    return np.rint(steps, steps).clip(-limit, limit - 1, out=steps)


def round_with_feedback(weight: Floats, bits: int, feedback: Feedback) -> Rounded:
    """Round column by column, each making up for the errors of those before it."""
    values, row_scales = _in_row_units(weight, bits)
    # A column's values give way to its errors once it is rounded.
    errors, lower = np.ascontiguousarray(values.T), feedback.lower
    codes = np.empty(errors.shape, np.int8)
    scales = np.empty((len(errors) // GROUP, len(weight)), np.uint8)
    for batch in range(0, len(errors), _BATCH):
        from_earlier = lower[batch : batch + _BATCH, :batch] @ errors[:batch]
        for start in range(batch, min(batch + _BATCH, len(errors)), GROUP):
            group = slice(start, start + GROUP)
            owed = from_earlier[start - batch :][:GROUP]
            owed += lower[group, batch:start] @ errors[batch:start]
            within = Feedback(lower[group, group], feedback.costs[group])
            codes[group], chosen = _round_group(errors[group], owed, bits, within)
            errors[group] -= codes[group] * chosen
            scales[start // GROUP] = chosen
    return Rounded(codes.T, scales.T, row_scales)


def _round_group(
    values: Floats, owed: Floats, bits: int, within: Feedback
) -> tuple[Floats, Floats]:
    """The codes and the scales. Every candidate is rounded in full, so its true loss decides."""
    scales = _candidates(values + np.linalg.inv(within.lower) @ owed, bits)
    targets = values + owed
    codes, errors = np.empty((2, GROUP, *scales.shape), np.float32)
    flat_errors, losses = errors.reshape(GROUP, -1), np.zeros_like(scales)
    for column in range(GROUP):
        target = (within.lower[column, :column] @ flat_errors[:column]).reshape(scales.shape)
        target += targets[column]
        codes[column] = _nearest_codes(target / scales, bits)
        rounded = codes[column] * scales
        np.subtract(values[column], rounded, out=errors[column])
        target -= rounded
        losses += within.costs[column] * target * target
    best, rows = losses.argmin(axis=0), np.arange(values.shape[1])
    return codes[:, best, rows], scales[best, rows]
