"""A replacement for Dao-AILab's `fast_hadamard_transform` package, which needs CUDA.

Each function transforms the last axis by a matrix of ±1, times `scale`. A length that the function
does not support is padded with zeros and the result cut back, which is not orthogonal.
"""

from torch import Tensor
from torch.nn import functional

from ..ops.hadamard import hadamard

__all__ = [
    "hadamard_transform",
    "hadamard_transform_12N",
    "hadamard_transform_20N",
    "hadamard_transform_28N",
    "hadamard_transform_40N",
]


def _padded_transform(x: Tensor, scale: float | Tensor, shortest: int, convention: str) -> Tensor:
    """Pad to `shortest` times a power of two, where `convention` has the package's matrix."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise TypeError(f"x must be a float tensor, not {getattr(x, 'dtype', type(x).__name__)}")
    if x.ndim == 0:
        raise ValueError("x is 0-dimensional; it needs at least one axis")
    if isinstance(scale, Tensor):
        # QuaRot passes 1 / torch.tensor(n).sqrt(), which the package's binding reads as a number.
        if scale.numel() != 1:
            raise ValueError(f"scale has shape {tuple(scale.shape)}; it must be one number")
        scale = scale.item()
    length, padded = x.shape[-1], shortest
    while padded < length:
        padded *= 2
    rows = x if padded == length else functional.pad(x, (0, padded - length))
    y: Tensor = hadamard(rows, convention=convention, scale=scale)
    return y if padded == length else y[..., :length].contiguous()


def hadamard_transform(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """For lengths 2^k. Others are padded, to at least 8."""
    return _padded_transform(x, scale, 8, "default")


def hadamard_transform_12N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """For lengths 12·2^k. Others are padded, to at least 48."""
    return _padded_transform(x, scale, 48, "default")


def hadamard_transform_20N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """For lengths 20·2^k. Others are padded, to at least 80."""
    return _padded_transform(x, scale, 80, "default")


def hadamard_transform_28N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """For lengths 28·2^k. Others are padded, to at least 112."""
    return _padded_transform(x, scale, 112, "default")


def hadamard_transform_40N(x: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """For lengths 40·2^k. Others are padded, to at least 160."""
    return _padded_transform(x, scale, 160, "spinquant")
