"""A quantised weight, its stored description, and reading it back."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..kernels.hadamard.rows import HadamardRows
from ..kernels.linear.layout import COLUMN_MULTIPLE, LARGEST_SCALE, MOST_COLUMNS
from ..kernels.linear.unpacking import UnpackRows
from ..kernels.pipeline import scoped
from ..matrices import conventions
from ..runtime.plan import Problem, Spec
from ..simd.elements import Element, compute_type
from ..weights.basis import CONVENTION, Basis
from ..weights.packing import Packed, pack_into, packed_layout, unpack
from . import checks
from .arrays import Array, allocate, as_array
from .hadamard import Settings, hadamard_step
from .operation import Operation

#: Of the stored form, in files and in pickles. docs/formats.md describes it.
VERSION = 1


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
        packed = empty_packed(len(indices), self.basis.columns, self.bits)
        pack_into(packed, unpack(self.packed, indices, self.bits), self.bits)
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


def empty_packed(rows: int, columns: int, bits: int) -> Packed:
    layout = packed_layout(rows, columns, bits).values()
    return Packed(*(allocate(Spec(*spec), aligned=True) for spec in layout))


def read_rows(weight: QuantizedWeight, rows: Array, dtype: Any = "float32") -> Array:
    """The floats of these rows, in the original basis. The caller has checked the indices."""
    options = (*unpacking_options(weight), dtype, False)
    floats: Array = _UNPACK.call(options, None, rows, *weight.packed, weight.signs)
    return floats


def dequantize_weight(weight: QuantizedWeight, dtype: Any = "float32") -> Array:
    return read_rows(weight, np.arange(len(weight)), dtype)


def unpacking_options(weight: QuantizedWeight) -> tuple[int | None, ...]:
    return (*weight.shape, weight.bits, weight.basis.columns, weight.basis.block)


def plan_rotation(
    columns: int, block: int | None, compute: Element, *, inverse: bool
) -> tuple[HadamardRows | None, dict[str, Spec | None], dict[str, float]]:
    """The stage, input and argument of a kernel that takes rows into a basis or out of it."""
    rotation, signs, scale = None, None, 1.0
    if block is not None:
        settings, given = Settings(inverse=inverse, block=block), Spec((columns,), checks.FLOAT32)
        step = hadamard_step(settings, columns, given, compute)
        assert isinstance(step.stage, HadamardRows)
        rotation, signs, scale = step.stage, step.parameters["signs"], step.arguments["scale"]
    return rotation, {scoped(0, "signs"): signs}, {scoped(0, "scale"): scale}


def plan_unpack(indices: Spec, *specs_and_options: Any) -> Problem:
    """After the weight's arrays and signs come its `unpacking_options`, a dtype and "adds"."""
    rows, width, bits, columns, block, dtype, adds = specs_and_options[4:]
    out = Spec((*indices.shape, width), checks.requested_dtype(dtype))
    element = checks.element_of(out.dtype)
    inputs: dict[str, Spec | None] = {"indices": Spec(indices.shape, np.dtype(np.int64))}
    inputs |= {name: Spec(*spec) for name, spec in packed_layout(rows, columns, bits).items()}
    rotation, signs, scale = plan_rotation(columns, block, compute_type(element), inverse=True)
    return Problem(
        UnpackRows(bits, columns, rotation, element) if out.size else None,
        indices.size,
        inputs | signs,
        {"out": out},
        {"width": width, "adds": adds, **scale},
    )


_UNPACK = Operation(plan_unpack, "rows", "codes", "group_scales", "row_scales", "signs?")
