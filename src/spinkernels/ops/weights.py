"""Quantised weights: making one, and reading it back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.hadamard.rows import HadamardRows
from ..kernels.linear.layout import COLUMN_MULTIPLE, LARGEST_SCALE, MOST_COLUMNS, PANEL
from ..kernels.linear.unpacking import UnpackRows
from ..kernels.pipeline import scoped
from ..matrices import conventions
from ..runtime.plan import Problem, Spec
from ..simd.elements import compute_type
from ..weights.basis import CONVENTION, Basis, basis_for
from ..weights.packing import Packed, Rounded, pack_into, packed_layout, unpack
from ..weights.rounding import Feedback, feedback_from, round_to_nearest, round_with_feedback
from . import checks
from .arrays import Array, allocate, as_array
from .hadamard import Settings, hadamard, hadamard_step
from .operation import Operation

#: Of the stored form, in files and in pickles. docs/formats.md describes it.
VERSION = 1

# Rows are rounded in pieces: of this many elements, which stay in the cache, or for GPTQ, whose
# every column costs a dozen NumPy calls, of this many rows.
_NEAREST_ELEMENTS, _GPTQ_ROWS = 1 << 18, 4096
# A float32 scale holds any step of a weight whose largest magnitude is in this range.
_SMALLEST_PEAK, _LARGEST_PEAK = 1e-38, float(np.finfo(np.float32).max)
# That of bfloat16, the coarser of the two half types.
_HALF_EPSILON = 2.0**-7


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """What `quantize_weight` returns. `shape`, `bits`, `nbytes` and indexing are public."""

    shape: tuple[int, int]
    bits: int
    basis: Basis
    packed: Packed

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.packed)

    @cached_property
    def signs(self) -> Array | None:
        return self.basis.signs

    @cached_property
    def for_linear(self) -> tuple[Any, ...]:
        """The options and the signs for its first kernel, then the sizes and arrays for its second.

        Gathering them on each call would cost a twentieth of a small product.
        """
        (rows, width), (columns, block, _) = self.shape, self.basis
        return (width, columns, block), self.signs, rows, columns, self.bits, *self.packed

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "QuantizedWeight":
        """The weight of these rows: an index, a slice, a list of indices or a mask."""
        if isinstance(rows, tuple):
            raise IndexError("a QuantizedWeight is indexed by its rows alone")
        indices = np.arange(len(self))[rows if isinstance(rows, slice) else _as_index(rows)]
        if indices.ndim > 1:
            raise IndexError(f"the rows have shape {indices.shape}; flatten them to a list")
        indices = indices.reshape(-1)
        packed = _empty_packed(len(indices), self.basis.columns, self.bits)
        pack_into(packed, 0, unpack(self.packed, indices, self.bits), self.bits)
        return QuantizedWeight((len(indices), self.shape[1]), self.bits, self.basis, packed)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a QuantizedWeight cannot become floats without a copy")
        return dequantize_weight(self).astype(dtype or np.float32, copy=False)

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={self.shape}, bits={self.bits})"

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (describe(self), *self.packed)


def _as_index(rows: Any) -> Array:
    index = as_array(rows, "rows")
    return index if index.size else index.astype(np.intp)


def describe(weight: QuantizedWeight) -> dict[str, Any]:
    """What is stored beside the three arrays."""
    columns, block, seed = weight.basis
    rotation = None if block is None else {"convention": CONVENTION, "block": block, "seed": seed}
    return {
        "version": VERSION,
        "shape": list(weight.shape),
        "bits": weight.bits,
        "columns": columns,
        "rotation": rotation,
    }


def read_description(description: Any) -> tuple[tuple[int, int], int, Basis]:
    """The shape, the bits and the basis, from what `describe` gave."""
    match description:
        case {"version": int(version)} if version > VERSION:
            raise ValueError(
                f"the weight has format version {version}, and this release reads version "
                f"{VERSION}; upgrade spinkernels"
            )
        case {
            "version": 1,
            "shape": [int(rows), int(width)],
            "bits": int(bits),
            "columns": int(columns),
            "rotation": None | {"convention": "default", "block": int(), "seed": int()} as rotation,
        } if bits in LARGEST_SCALE and rows >= 0 and 1 <= width <= columns <= MOST_COLUMNS:
            block, seed = (rotation["block"], rotation["seed"]) if rotation else (None, 0)
            has_matrix = block is None or (
                block > 0 and columns % block == 0 and conventions.find_base(block, CONVENTION)
            )
            if has_matrix and columns % COLUMN_MULTIPLE == 0:
                return (int(rows), int(width)), bits, Basis(columns, block, seed)
    raise ValueError(f"the weight's description is damaged: {description!r:.200}")


def restore(description: Any, *arrays: Array) -> QuantizedWeight:
    """Check a stored weight. Pickles name this function, so it stays here."""
    shape, bits, basis = read_description(description)
    layout, checked = packed_layout(shape[0], basis.columns, bits), []
    if len(arrays) != len(layout):
        raise ValueError(f"the weight is damaged: one of its {', '.join(layout)} is missing")
    for (name, (wanted, dtype)), array in zip(layout.items(), arrays, strict=True):
        if (array.shape, array.dtype) != (wanted, dtype):
            raise ValueError(
                f"the weight is damaged: its {name} are {array.dtype} of shape {array.shape}, "
                f"and should be {dtype} of shape {wanted}"
            )
        # An equal dtype may be another object, which would miss the fast path on every call.
        checked.append(np.ascontiguousarray(array).view(dtype))
    packed = Packed(*checked)
    if not ((packed.row_scales >= 0) & np.isfinite(packed.row_scales)).all():
        raise ValueError("the weight is damaged: a row's scale is negative or not finite")
    return QuantizedWeight(shape, bits, basis, packed)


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


def row_peaks(matrix: Array) -> Array:
    """Each row's largest magnitude, or a NaN if it holds one.

    Magnitudes are in the order of their bits, and NumPy compares those far faster than half types.
    """
    peaks = np.empty(len(matrix), checks.float_dtype(matrix.dtype, "matrix"))
    bits, step = peaks.view(f"u{peaks.itemsize}"), max(1, _NEAREST_ELEMENTS // matrix.shape[1])
    without_sign = np.iinfo(bits.dtype).max >> 1
    for start in range(0, len(matrix), step):
        piece = matrix[start : start + step].astype(peaks.dtype, copy=False).view(bits.dtype)
        bits[start : start + step] = (piece & without_sign).max(axis=1)
    return peaks


def _finite_peaks(matrix: Array, name: str) -> Array:
    """In the type that the matrix is scaled in."""
    peaks = row_peaks(matrix)
    if not np.isfinite(peaks).all():
        row = int(np.argmin(np.isfinite(peaks)))
        column = int(np.argmin(np.isfinite(matrix[row].astype(peaks.dtype))))
        raise ValueError(f"{name}[{row}, {column}] is {matrix[row, column]}; it must be finite")
    return peaks.astype(np.float64 if matrix.itemsize > 4 else np.float32)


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


def _empty_packed(rows: int, columns: int, bits: int) -> Packed:
    return Packed(
        *(
            allocate(Spec(*spec), aligned=True)
            for spec in packed_layout(rows, columns, bits).values()
        )
    )


def round_weight(
    weight: Array, bits: int, basis: Basis, feedback: Feedback | None = None
) -> QuantizedWeight:
    """`quantize_weight`, once its options are checked. It takes 5 bits too."""
    peaks = _finite_peaks(weight, "weight")
    peak = float(peaks.max(initial=0))
    if peak and not _SMALLEST_PEAK <= peak <= _LARGEST_PEAK:
        raise ValueError(f"weight's largest magnitude, {peak:.3g}, is outside float32's range")
    factors = _normalising_factors(peaks)
    packed = _empty_packed(len(weight), basis.columns, bits)
    step = _GPTQ_ROWS if feedback else PANEL * max(1, _NEAREST_ELEMENTS // PANEL // basis.columns)
    for start in range(0, len(weight), step):
        piece = slice(start, start + step)
        rows = _in_basis(weight[piece], factors[piece, None], basis)
        codes, group_scales, row_scales = (
            round_with_feedback(rows, bits, feedback) if feedback else round_to_nearest(rows, bits)
        )
        with np.errstate(over="ignore"):
            row_scales = (row_scales / factors[piece]).astype(np.float32)
        if not np.isfinite(row_scales).all():
            raise ValueError("weight is too large: once rotated, it is outside float32's range")
        pack_into(packed, start, Rounded(codes, group_scales, row_scales), bits)
    return QuantizedWeight((len(weight), weight.shape[1]), bits, basis, packed)


def read_rows(weight: QuantizedWeight, rows: Array, dtype: Any = "float32") -> Array:
    """The floats of these rows, in the original basis. The caller has checked the indices."""
    options = (*unpacking_options(weight), dtype, False)
    floats: Array = _UNPACK.call(options, None, rows, *weight.packed, weight.signs)
    return floats


def dequantize_weight(weight: QuantizedWeight, dtype: Any = "float32") -> Array:
    return read_rows(weight, np.arange(len(weight)), dtype)


def unpacking_options(weight: QuantizedWeight) -> tuple[int | None, ...]:
    return (*weight.shape, weight.bits, weight.basis.columns, weight.basis.block)


def plan_unpack(indices: Spec, *specs_and_options: Any) -> Problem:
    """After the weight's arrays and signs come its `unpacking_options`, a dtype and "adds"."""
    rows, width, bits, columns, block, dtype, adds = specs_and_options[4:]
    out = Spec((*indices.shape, width), checks.requested_dtype(dtype))
    element, rotation = checks.element_of(out.dtype), None
    inputs: dict[str, Spec | None] = {"indices": Spec(indices.shape, np.dtype(np.int64))}
    inputs |= {name: Spec(*spec) for name, spec in packed_layout(rows, columns, bits).items()}
    signs, scale = None, 1.0
    if block is not None:
        settings, given = Settings(inverse=True, block=block), Spec((columns,), checks.FLOAT32)
        step = hadamard_step(settings, columns, given, compute_type(element))
        assert isinstance(step.stage, HadamardRows)
        rotation, signs, scale = step.stage, step.parameters["signs"], step.arguments["scale"]
    return Problem(
        UnpackRows(bits, columns, rotation, element) if out.size else None,
        indices.size,
        inputs | {scoped(0, "signs"): signs},
        {"out": out},
        {"width": width, "adds": adds, scoped(0, "scale"): scale},
    )


_UNPACK = Operation(plan_unpack, "rows", "codes", "group_scales", "row_scales", "signs?")
