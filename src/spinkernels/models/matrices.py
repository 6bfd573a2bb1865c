"""A user's own rotation matrices, such as those that SpinQuant learns."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .record import widths

#: The most that a row of MᵀM may be from the identity's. It is about the error that the logits
#: then have. A matrix that was stored in float16 passes, and one in bfloat16 does not.
TOLERANCE = 1e-3


def checked_matrices(rotations: Any, config: Any) -> dict[str, list[Tensor]]:
    """In float64: one for R1, and one for each layer for R2. None stands for a Hadamard matrix."""
    if not isinstance(rotations, Mapping):
        return {}
    found, width, layers = {}, widths(config), config.num_hidden_layers
    if rotations.get("R4") is not None:
        raise ValueError("R4 runs as a Hadamard kernel, so it takes no matrix; give it None")
    if (matrix := rotations.get("R1")) is not None:
        found["R1"] = [_checked(matrix, "R1", width["R1"])]
    if (given := rotations.get("R2")) is not None:
        is_list = isinstance(given, list | tuple | torch.nn.ParameterList)
        if not (is_list or getattr(given, "ndim", None) == 3) or len(given) != layers:
            raise ValueError(f"R2 must be a list of {layers} matrices, one for each layer")
        found["R2"] = [_checked(m, f"R2[{index}]", width["R2"]) for index, m in enumerate(given)]
    return found


def _checked(value: Any, name: str, width: int) -> Tensor:
    given = value if isinstance(value, Tensor) else np.asarray(value)
    if isinstance(given, np.ndarray) and np.can_cast(given.dtype, np.float64):
        given = torch.from_numpy(given.astype(np.float64))
    if not isinstance(given, Tensor) or given.is_complex():
        raise TypeError(f"{name} must be a matrix of real numbers, not of {given.dtype}")
    if given.shape != (width, width):
        raise ValueError(f"{name} has shape {tuple(given.shape)}; it must be {(width, width)}")
    # A copy, since the matrix may be a view of a weight that is about to change.
    matrix = given.detach().to("cpu", torch.float64, copy=True)
    error = float((matrix.T @ matrix - torch.eye(width, device="cpu")).norm(dim=1).max())
    if not error <= TOLERANCE:
        raise ValueError(
            f"{name} is not orthogonal: a row of MᵀM is {error:.2g} from the identity's, and the "
            f"limit is {TOLERANCE}. For the nearest that is, take U @ Vh from its SVD."
        )
    return matrix


def digest(matrices: list[Tensor]) -> str:
    hashed = hashlib.sha256()
    for matrix in matrices:
        hashed.update(np.ascontiguousarray(matrix.numpy(), "<f8").data)
    return hashed.hexdigest()
