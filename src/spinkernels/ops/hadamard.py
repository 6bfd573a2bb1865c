"""The Hadamard transform, of floats and of int16."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..kernels.hadamard.columns import (
    STREAMED_STRIP_BYTES,
    HadamardColumns,
    HadamardNarrowRows,
    strip_width,
)
from ..kernels.hadamard.few_columns import HadamardChannels, HadamardLongColumns
from ..kernels.hadamard.rows import HadamardRows
from ..kernels.hadamard.transform import Transform
from ..kernels.pipeline import scoped
from ..kernels.tiles import SQUARE_BYTES, Method, block_shape
from ..matrices import conventions
from ..matrices.constructions import Construction, Matrix, sylvester
from ..runtime.plan import Problem, Spec
from ..simd.elements import BY_NAME, F32, Element, compute_type
from . import checks
from .arrays import Array, as_array
from .backends import backend_for
from .declarations import Op
from .layout import copy_problem
from .operation import Operation
from .plans import current_target
from .rows import Step, rows_problem
from .trips import plan_trips

#: `hadamard_matrix` of this order takes 1 GiB.
LARGEST_MATRIX = 1 << 15
# With a base matrix and a Sylvester factor below this, a row has too few columns for a vector.
_NARROW_POWER = 8
# `HadamardColumns` needs scratch for at least 32 columns. With fewer, longer columns than these,
# that would be many times the array's size, so `HadamardLongColumns` takes them one at a time.
_FEW_COLUMNS, _LONG_COLUMN = 16, 1 << 16
# Up to this many bytes of columns, as they are computed, `HadamardChannels` is faster than strips.
_WIDEST_PIXEL_BYTES = 48
# Its runs should fit the first-level cache, and may not outgrow the second by much.
_USUAL_RUN_BYTES, _LONGEST_RUN_BYTES = 16 * 1024, 2 * 1024 * 1024
_INT16 = np.dtype(np.int16)
_COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}


def hadamard(
    x: Any,
    axis: int = -1,
    *,
    convention: str = "default",
    inverse: bool = False,
    scale: float | None = None,
    signs: Any = None,
    block: int | None = None,
    base: Any = None,
    out: Any = None,
) -> Any:
    """scale · (B ⊗ H) · (signs ⊙ x) along `axis`, where H is Sylvester's matrix.

    `convention` picks B and the default scale: "default" and "spinquant" are orthonormal, and
    "executorch" is ExecuTorch's. `base` gives your own B instead. `signs` is a vector of ±1 as long
    as the axis. `block` transforms each run of that many elements on its own. `inverse` undoes the
    call that has the same other arguments.
    """
    if type(x) is not ndarray and (backend := backend_for(x)):
        # A repeat would not check the entries of `signs` and `base`.
        run = backend.run if signs is None and base is None else backend.run_afresh
        return run("hadamard", (axis, convention, inverse, scale, block, base), out, x, signs)
    if signs is not None:
        signs = checked_signs(signs)
    if base is not None:
        base = checked_base(base)
    return HADAMARD.call((axis, convention, inverse, scale, block, base), out, x, signs)


def hadamard_int16(x: Any, axis: int = -1, *, convention: str = "default", out: Any = None) -> Any:
    """The transform of symmetrically quantised int16 data, which keeps its quantisation scale.

    Results saturate to ±32767. "executorch" follows ExecuTorch's rounding bit for bit, and the
    other conventions round to nearest.
    """
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("hadamard_int16", (axis, convention), out, x)
    return HADAMARD_INT16.call((axis, convention), out, x)


def hadamard_matrix(n: int, *, convention: str = "default") -> Matrix:
    """The unscaled matrix that `hadamard` applies at length `n`, as int8."""
    n = checks.positive_integer(n, "n")
    conventions.check_convention(convention)
    base = conventions.require_base(n, convention, "n =")
    if n > LARGEST_MATRIX:
        raise ValueError(
            f"n = {n} needs {n * n >> 20:,} MiB, and the limit is n = {LARGEST_MATRIX}; "
            "hadamard(x) applies the matrix without building it"
        )
    if base.order == 1:
        return sylvester(n)
    blocks = base.matrix()[:, None, :, None] * sylvester(n // base.order)[None, :, None, :]
    return blocks.reshape(n, n)


def _plus_or_minus_one(value: Any, name: str) -> Array:
    array = as_array(value, name)
    checks.float_dtype(array.dtype, name)
    valid = (array == 1) | (array == -1)
    if not valid.all():
        raise ValueError(f"{name} holds {array[~valid].flat[0]}; every entry must be 1 or -1")
    return array


def checked_signs(signs: Any) -> Array:
    array = _plus_or_minus_one(signs, "signs")
    if array.ndim != 1:
        raise ValueError(f"signs has shape {array.shape}; it must be a vector as long as the axis")
    return array


def checked_base(base: Any) -> bytes:
    """The entries of a caller's base matrix, as `Transform.base` holds them."""
    matrix = as_array(base, "base")
    order = len(matrix) if matrix.ndim else 0
    if matrix.shape != (order, order) or not 1 <= order <= conventions.LARGEST_ORDER:
        raise ValueError(
            f"base has shape {matrix.shape}; it must be square, "
            f"of order 1 to {conventions.LARGEST_ORDER}"
        )
    return _orthogonal(_plus_or_minus_one(matrix, "base").astype(np.int8).tobytes())


@lru_cache(maxsize=16)
def _orthogonal(entries: bytes) -> bytes:
    order = math.isqrt(len(entries))
    matrix = np.frombuffer(entries, np.int8).reshape(order, order).astype(np.float32)
    if not np.array_equal(matrix @ matrix.T, order * np.eye(order)):
        raise ValueError("base is not a Hadamard matrix: its rows must be orthogonal")
    return entries


@lru_cache(maxsize=64)
def _base_entries(base: Construction | bytes, *, transposed: bool) -> bytes:
    if isinstance(base, Construction):
        base = base.matrix().tobytes() if base.order > 1 else b""
    order = math.isqrt(len(base))
    return np.frombuffer(base, np.int8).reshape(order, order).T.tobytes() if transposed else base


class Settings(NamedTuple):
    """The options of `hadamard`, apart from the axis and the signs."""

    convention: str = "default"
    inverse: bool = False
    scale: float | None = None
    block: int | None = None
    base: bytes | None = None

    def checked(self) -> "Settings":
        """The checks that need no length."""
        conventions.check_convention(self.convention)
        inverse = checks.flag(self.inverse, "inverse")
        scale = None if self.scale is None else checks.real(self.scale, "scale")
        if scale is not None and (not math.isfinite(scale) or (inverse and scale == 0)):
            raise ValueError(f"scale must be finite, and not 0 for an inverse, not {scale}")
        block = None if self.block is None else checks.positive_integer(self.block, "block")
        settings = Settings(self.convention, inverse, scale, block, self.base)
        if block is not None:
            settings.transform(block)
        return settings

    def transform(self, axis_length: int) -> Transform:
        length = self.block or axis_length
        what = "length" if self.block is None else "block"
        if axis_length % length:
            raise ValueError(f"block={length} does not divide the axis, of length {axis_length}")
        if self.base is None:
            base = conventions.require_base(length, self.convention, what)
            return Transform(length, _base_entries(base, transposed=self.inverse))
        transform = Transform(length, _base_entries(self.base, transposed=self.inverse))
        if not conventions.is_order_times_power_of_two(length, transform.order):
            raise ValueError(
                f"base has order {transform.order}, and {what} {length} "
                "is not that times a power of two"
            )
        return transform

    def applied_scale(self, transform: Transform) -> float:
        """The factor in front of the matrix, or of its transpose for an inverse."""
        scale = self.scale
        if scale is None:
            scale = conventions.default_scale(transform.length, transform.order, self.convention)
        return 1 / scale / transform.length if self.inverse else scale


def hadamard_step(
    settings: Settings, length: int, signs: Spec | None, compute: Element, parts: int = 1
) -> Step:
    """The stage for an axis of `length`. Where that is 0 it is never run."""
    dtype = checks.dtype_of(compute)
    if signs is not None and signs.shape != (length,):
        raise ValueError(f"signs has length {signs.shape[0]}, but the axis has length {length}")
    transform = settings.transform(length) if length else Transform(1, b"")
    transform = replace(transform, is_real_float32=compute == F32 and parts == 1)
    if signs is not None:
        transform = replace(transform, signs="output" if settings.inverse else "input")
    scale, limits = settings.applied_scale(transform), np.finfo(dtype)
    if scale and not float(limits.tiny) <= abs(scale) / transform.headroom <= float(limits.max):
        raise ValueError(
            f"scale={settings.scale} is out of range for {dtype}, which x is computed in"
        )
    parameters = {"signs": None if signs is None else Spec((length,), dtype)}
    stage = HadamardRows(transform, parts)
    return Step(stage, {"scale": scale}, parameters, transform_length=transform.length)


def _run_of_pixels(stage: HadamardRows, length: int, inner: int, x: Spec, compute: Element) -> int:
    """For `HadamardChannels`, or 0 where that does not suit."""
    period = length if stage.transform.signs else stage.transform.length
    pixels, period_bytes = x.size // inner, period * inner * x.dtype.itemsize
    is_narrow = inner > 1 and inner * stage.parts * compute.size <= _WIDEST_PIXEL_BYTES
    # No square holds two numbers of complex128.
    fits = x.dtype.itemsize < SQUARE_BYTES and period_bytes <= _LONGEST_RUN_BYTES
    if not (is_narrow and fits):
        return 0
    run = min(period * max(_USUAL_RUN_BYTES // period_bytes, 1), pixels)
    fewest, _ = block_shape(x.dtype.itemsize, Method.MIX_SQUARES, current_target().tuning)
    return run if run >= fewest else 0


def _problem(step: Step, x: Spec, axis: int, element: Element) -> Problem:
    """Choose the form of the kernel that suits the layout."""
    assert isinstance(step.stage, HadamardRows)
    transform, parts = step.stage.transform, step.stage.parts
    length, inner = math.prod(x.shape[axis : axis + 1]), math.prod(x.shape[axis + 1 :])
    # The kernels see a complex array as a real one.
    real = Spec((x.size * parts,), checks.dtype_of(element))
    # Without signs every transform is alike, so the array is one long row that can be cut up.
    row = length * parts if transform.signs else real.size
    problem = rows_problem(
        [step],
        [real],
        real,
        rows=real.size // max(row, 1),
        length=row,
        batch_axes=[other for other in range(len(x.shape)) if other != axis],
        period=None if transform.signs else transform.length * parts,
    )
    problem = replace(problem, inputs={**problem.inputs, "x": x}, outputs={"out": x})
    if not x.size:
        return problem
    problem = replace(problem, turns=plan_trips(step, x, inner, element))
    scale = {scoped(0, "scale"): step.arguments["scale"]}
    transforms, compute = x.size // inner // transform.length, compute_type(element)
    if run := _run_of_pixels(step.stage, length, inner, x, compute):
        pixels, channels = x.size // inner, HadamardChannels(step.stage, element, compute)
        counts = {"inner": inner, "pixels": pixels, "run": run, "axis_length": length}
        arguments = {"length": (run + pixels % run) * inner * parts, **counts, **scale}
        return replace(problem, kernel=channels, items=pixels // run, arguments=arguments)
    if 1 < inner <= _FEW_COLUMNS and transform.length >= _LONG_COLUMN:
        arguments = {"length": length * parts, "inner": inner, **scale}
        long_columns = HadamardLongColumns(step.stage, element, compute)
        return replace(problem, kernel=long_columns, items=x.size // length, arguments=arguments)
    if inner > 1:
        tuning = current_target().tuning
        width = strip_width(transform, element, inner * parts, tuning)
        columns = HadamardColumns(transform, element, compute, width)
        is_large = tuning.streams(2 * x.nbytes, element.size)
        streams = is_large and min(width, inner * parts) * element.size >= STREAMED_STRIP_BYTES
        counts = {
            "inner": inner * parts,
            "strips": (strips := -(-inner * parts // width) + streams),
            "blocks": length // transform.length,
            "streams": streams,
        }
        return replace(problem, kernel=columns, items=transforms * strips, arguments=counts | scale)
    if (
        transform.order >= 4
        and transform.power < _NARROW_POWER
        and parts == 1
        and not transform.signs
    ):
        narrow = HadamardNarrowRows(transform, element, compute)
        return replace(problem, kernel=narrow, items=transforms, arguments=scale)
    return problem


def _axis_length(x: Spec, axis: int) -> int:
    return x.shape[axis] if x.shape else 1


def _plan_hadamard(x: Spec, signs: Spec | None, axis: int, *options: Any) -> Problem:
    part_name = _COMPLEX_PARTS.get(x.dtype.name)
    if x.dtype.kind == "c" and not part_name:
        raise TypeError(f"x has dtype {x.dtype}; a complex type must be complex64 or complex128")
    x = Spec(x.shape, np.dtype(x.dtype.name) if part_name else checks.float_dtype(x.dtype, "x"))
    element = BY_NAME[part_name or x.dtype.name]
    axis = checks.axis_index(axis, len(x.shape))
    settings, length = Settings(*options).checked(), _axis_length(x, axis)
    if not x.size:
        # An empty array may have any length.
        settings = settings._replace(block=1, base=None)
    step = hadamard_step(settings, length, signs, compute_type(element), 2 if part_name else 1)
    return _problem(step, x, axis, element)


def _plan_hadamard_int16(x: Spec, axis: int, convention: str) -> Problem:
    if x.dtype.name != "int16":
        raise TypeError(f"x has dtype {x.dtype}; it must be int16, or use hadamard for floats")
    x = Spec(x.shape, _INT16)
    axis = checks.axis_index(axis, len(x.shape))
    settings = Settings(convention).checked()
    if not x.size or _axis_length(x, axis) == 1:
        flat = copy_problem(x, Spec((x.size,), _INT16), [2], [2])
        return replace(
            flat, outputs={"out": x}, batched=("x",), batch_axes=tuple(range(len(x.shape)))
        )
    transform = replace(
        settings.transform(x.shape[axis]),
        arithmetic="executorch" if convention == "executorch" else "nearest",
    )
    return _problem(Step(HadamardRows(transform), {"scale": 1.0}), x, axis, BY_NAME["int16"])


HADAMARD = Operation(_plan_hadamard, "x", "signs?")
HADAMARD_INT16 = Operation(_plan_hadamard_int16, "x")

Op(
    hadamard,
    HADAMARD,
    "The Hadamard transform.",
    # The signs span the whole axis.
    grain=lambda signs, block, **_: block if signs is None else None,
    entry_checks={"signs": checked_signs, "base": checked_base},
)
Op(
    hadamard_int16,
    HADAMARD_INT16,
    "The Hadamard transform of quantised data, saturated to +-32767.",
)
