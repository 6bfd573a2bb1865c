"""Every op in plain float64 NumPy, short enough to read as its definition.

These check nothing and are slow. The tests and `spinkernels demo` compare the kernels with them.
"""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .matrices import conventions

Array: TypeAlias = NDArray[Any]


def _wide(x: ArrayLike) -> Array:
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def _kronecker(rows: Array, base: Array) -> Array:
    """(base ⊗ H) applied to each row, with H built by its recursion [[H, H], [H, -H]]."""
    half = 1
    while half < rows.shape[-1] // len(base):
        a, b = np.moveaxis(rows.reshape(-1, 2, half), 1, 0)
        rows = np.stack([a + b, a - b], axis=1).reshape(rows.shape)
        half *= 2
    product: Array = base.astype(rows.dtype) @ rows.reshape(-1, len(base), half)
    return product.reshape(rows.shape)


def hadamard(
    x: ArrayLike,
    axis: int = -1,
    *,
    convention: str = "default",
    inverse: bool = False,
    scale: float | None = None,
    signs: ArrayLike | None = None,
    block: int | None = None,
    base: ArrayLike | None = None,
) -> Array:
    rows = np.moveaxis(_wide(x), axis, -1)
    n = block or rows.shape[-1]
    matrix = conventions.require_base(n, convention).matrix() if base is None else np.asarray(base)
    scale = conventions.default_scale(n, len(matrix), convention) if scale is None else scale
    flips = 1 if signs is None else _wide(signs)
    if inverse:
        y = _kronecker(rows.reshape(-1, n), matrix.T).reshape(rows.shape) * flips / (scale * n)
    else:
        y = _kronecker((rows * flips).reshape(-1, n), matrix).reshape(rows.shape) * scale
    return np.moveaxis(y, -1, axis)


def hadamard_int16(x: ArrayLike, axis: int = -1, *, convention: str = "default") -> Array:
    n = np.shape(x)[axis]
    if n == 1:
        return np.array(x, np.int16)
    if convention != "executorch":
        y = np.rint(hadamard(x, axis, convention=convention))
    else:
        k = (n // conventions.require_base(n, convention).order).bit_length() - 1
        y = hadamard(x, axis, convention=convention, scale=1).astype(np.int64)
        if k % 2:
            y = np.sign(y) * (np.abs(y) * 408 // 577)
        y >>= k // 2
    return np.asarray(np.clip(y, -32767, 32767), np.int16)


def _sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def glu(x: ArrayLike, axis: int = -1) -> Array:
    values, gates = np.split(_wide(x), 2, axis)
    return np.asarray(values * _sigmoid(gates))


def swiglu(gate: ArrayLike, up: ArrayLike) -> Array:
    return np.asarray(_wide(gate) * _sigmoid(_wide(gate)) * _wide(up))


def geglu(gate: ArrayLike, up: ArrayLike, *, approximate: str = "none") -> Array:
    x = _wide(gate)
    if approximate == "tanh":
        # (1 + tanh(u)) / 2, without its cancellation.
        cdf = _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    else:
        cdf = np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2
    return np.asarray(x * cdf * _wide(up))


def native_layer_norm(
    x: ArrayLike,
    axes: int = 1,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """Over the last `axes` axes."""
    rows, trailing = _wide(x), tuple(range(-axes, 0))
    mean = rows.mean(trailing, keepdims=True)
    rstd = 1 / np.sqrt(((rows - mean) ** 2).mean(trailing, keepdims=True) + eps)
    y = (rows - mean) * rstd * (1 if weight is None else _wide(weight))
    return y + (0 if bias is None else _wide(bias)), mean, rstd


def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Array:
    """Over the last axis."""
    return native_layer_norm(x, 1, weight, bias, eps)[0]


def rms_norm(x: ArrayLike, weight: ArrayLike | None = None, eps: float = 1e-6) -> Array:
    rows = _wide(x)
    y = rows / np.sqrt((rows**2).mean(-1, keepdims=True) + eps)
    return np.asarray(y * (1 if weight is None else _wide(weight)))


def quantize(x: ArrayLike, bits: int = 8, group: int | None = None) -> tuple[Array, Array]:
    """The integers, not packed, and the scales. Scales are float32 by definition."""
    rows = np.asarray(x)
    rows = rows.astype(np.float64 if rows.dtype == np.float64 else np.float32)
    groups = rows.reshape(*rows.shape[:-1], -1, group or rows.shape[-1])
    limit = 2 ** (bits - 1) - 1
    with np.errstate(all="ignore"):
        largest = np.abs(groups).max(-1, keepdims=True)
        scales = largest.astype(np.float32) / np.float32(limit)
        scales[np.isinf(scales)] = np.nan
        is_subnormal = scales < np.finfo(np.float32).smallest_normal
        falls_short = is_subnormal & (scales.astype(largest.dtype) * limit < largest)
        scales[falls_short] = np.nextafter(scales[falls_short], 1)
        overflows = np.isinf(scales * limit)
        scales[overflows] = np.nextafter(scales[overflows], 0)
        values = np.where(scales > 0, np.rint(groups / scales), 0)
    return values.reshape(rows.shape).astype(np.int64), scales[..., 0]


def dequantize(values: ArrayLike, scales: ArrayLike) -> Array:
    """From integers that are not packed."""
    groups = _wide(values).reshape(*np.shape(scales), -1)
    return np.asarray(groups * _wide(scales)[..., None]).reshape(np.shape(values))


def fake_quantize(x: ArrayLike, bits: int = 8, group: int | None = None) -> Array:
    return dequantize(*quantize(x, bits, group))


def linear(x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Array:
    """`weight` holds floats, such as `dequantize(w)`. The kernel also rounds `x` to 8 bits."""
    product: Array = _wide(x) @ _wide(weight).T
    return product if bias is None else product + _wide(bias)
