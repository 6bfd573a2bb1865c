"""Making a quantised weight: by a kernel that rounds to nearest, or by GPTQ in NumPy."""

from typing import Any

import numpy as np

from ..kernels.linear.layout import MOST_COLUMNS, PANEL
from ..kernels.linear.packing import PackPanels
from ..runtime.plan import Problem, Spec
from ..simd.elements import F32
from ..weights.basis import Basis, basis_for
from ..weights.gptq import Feedback, feedback_from, round_with_feedback
from ..weights.packing import Packed, pack_into, packed_layout
from . import checks
from .arrays import Array, as_array
from .hadamard import hadamard
from .magnitudes import row_peaks
from .operation import Operation
from .weights import QuantizedWeight, empty_packed, plan_rotation

# Rows are rounded in pieces: of this many elements, since a strided weight's are copied, or for
# GPTQ, whose every column costs a dozen NumPy calls, of this many rows.
_NEAREST_ELEMENTS, _GPTQ_ROWS = 1 << 21, 4096
# A float32 scale holds any step of a weight whose largest magnitude is in this range.
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-38, float(np.finfo(np.float32).max)
# That of bfloat16, the coarser of the two half types.
_HALF_EPSILON = 2.0**-7


def quantize_weight(
    weight: Any, bits: int = 4, *, hessian: Any = None, rotate: bool = True, seed: int = 0
) -> QuantizedWeight:
    """Round an (N, K) matrix to 4 or 8 bits, for `linear`.

    With `rotate` it is stored in a Hadamard basis that `seed` picks, which `linear` applies to its
    input too. `hessian` is `x.T @ x` of typical inputs: with it the rounding is GPTQ's, and without
    it to nearest.
    """
    bits, seed = checks.integer(bits, "bits"), checks.integer(seed, "seed")
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    weight = _float_matrix(weight, "weight")
    width = weight.shape[1]
    if not 1 <= width <= MOST_COLUMNS:
        raise ValueError(f"weight has K = {width:,} columns; it must have 1 to {MOST_COLUMNS:,}")
    basis = basis_for(width, rotate=checks.flag(rotate, "rotate"), seed=seed)
    if hessian is None:
        return round_weight(weight, bits, basis)
    hessian = _float_matrix(hessian, "hessian")
    if hessian.shape != (width, width):
        raise ValueError(f"hessian has shape {hessian.shape}; it must be {(width, width)}")
    return round_weight(weight, bits, basis, rotated_feedback(hessian, basis))


def _float_matrix(value: Any, name: str) -> Array:
    if isinstance(value, QuantizedWeight):
        raise TypeError(f"{name} is already quantised")
    # A layer's parameter asks for gradients, and rounding has none to give.
    matrix = as_array(value.detach() if hasattr(value, "detach") else value, name)
    checks.float_dtype(matrix.dtype, name)
    if matrix.ndim != 2:
        raise ValueError(f"{name} has shape {matrix.shape}; it must be a matrix")
    return matrix


def _finite_peaks(matrix: Array, name: str) -> Array:
    peaks = row_peaks(matrix)
    if not np.isfinite(peaks).all():
        row = int(np.argmin(np.isfinite(peaks)))
        column = int(np.argmin(np.isfinite(matrix[row].astype(peaks.dtype))))
        raise ValueError(f"{name}[{row}, {column}] is {matrix[row, column]}; it must be finite")
    return peaks


def _normalising_factors(peaks: Array) -> Array:
    """Powers of two that bring the peaks near 1, so that nothing overflows."""
    # The factors stay normal numbers, since a process may flush the others to zero.
    most = -np.finfo(peaks.dtype).minexp
    factors: Array = np.ldexp(np.ones_like(peaks), -np.frexp(peaks)[1].clip(-most, most))
    return factors


def _in_basis(piece: Array, factors: Any, basis: Basis) -> Array:
    """The rows times the factors, padded and rotated."""
    rows = np.zeros((len(piece), basis.columns), np.float32)
    np.multiply(piece, factors, out=rows[:, : piece.shape[1]], dtype=factors.dtype)
    if basis.block is not None:
        hadamard(rows, signs=basis.signs, block=basis.block, out=rows)
    return rows


def rotated_feedback(hessian: Array, basis: Basis) -> Feedback:
    """What GPTQ needs for every weight that takes these inputs."""
    factor = _normalising_factors(_finite_peaks(hessian, "hessian").max(keepdims=True))
    half = _in_basis(hessian, factor, basis)
    rotated = _in_basis(half.T, np.float32(1), basis)
    np.subtract(rotated[: len(half)], rotated.T[: len(half)], out=half)
    norm = float(np.linalg.norm(rotated))
    if np.linalg.norm(half) > 0.02 * norm:
        raise ValueError("hessian is not symmetric, so it is not x.T @ x")
    del half
    return feedback_from(rotated, norm * _HALF_EPSILON if hessian.itemsize == 2 else 0)


def round_weight(
    weight: Array,
    bits: int,
    basis: Basis,
    feedback: Feedback | None = None,
    *,
    gains: Array | None = None,
    out: Packed | None = None,
) -> QuantizedWeight:
    """`quantize_weight`, once its options are checked. It takes 5 bits too.

    Without feedback, the columns can first be multiplied by moderate float32 `gains`.
    `out` is room for the result, as `packed_layout` describes it.
    """
    assert feedback is None or gains is None
    peaks = _finite_peaks(weight, "weight")
    peak = float(peaks.max(initial=0))
    if peak and not _SMALLEST_PEAK <= peak <= _LARGEST_PEAK:
        raise ValueError(f"weight's largest magnitude, {peak:.3g}, is outside float32's range")
    factors = _normalising_factors(peaks)
    gains = np.ones(weight.shape[1], np.float32) if gains is None else gains
    packed = out or empty_packed(len(weight), basis.columns, bits)
    step = _GPTQ_ROWS if feedback else PANEL * max(1, _NEAREST_ELEMENTS // PANEL // basis.columns)
    for start in range(0, len(weight), step):
        piece = slice(start, start + step)
        panels = slice(piece.start // PANEL, piece.stop // PANEL)
        part = Packed(packed.codes[panels], packed.group_scales[panels], packed.row_scales[piece])
        if feedback:
            rows = _in_basis(weight[piece], factors[piece, None], basis)
            pack_into(part, round_with_feedback(rows, bits, feedback), bits)
        else:
            options = bits, basis.columns, basis.block
            _PACK.call(options, part, weight[piece], factors[piece], gains, basis.signs)
    with np.errstate(over="ignore"):
        packed.row_scales[:] = packed.row_scales / factors
    if not np.isfinite(packed.row_scales).all():
        raise ValueError("weight is too large: once rotated, it is outside float32's range")
    return QuantizedWeight((len(weight), weight.shape[1]), bits, basis, packed)


def _plan_pack(
    weight: Spec,
    factors: Spec,
    gains: Spec,
    _: Spec | None,
    bits: int,
    columns: int,
    block: int | None,
) -> Problem:
    (rows, width), dtype = weight.shape, checks.float_dtype(weight.dtype, "weight")
    rotation, signs, scale = plan_rotation(columns, block, F32, inverse=False)
    return Problem(
        PackPanels(bits, columns, rotation, checks.element_of(dtype)),
        -(-rows // PANEL),
        {"weight": Spec(weight.shape, dtype), "factors": factors, "gains": gains, **signs},
        {name: Spec(*spec) for name, spec in packed_layout(rows, columns, bits).items()},
        {"rows": rows, "width": width, **scale},
    )


_PACK = Operation(_plan_pack, "weight", "factors", "gains", "signs?")
