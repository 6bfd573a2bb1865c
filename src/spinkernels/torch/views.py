"""Seeing a tensor as a NumPy array, and the reverse."""

from functools import cache
from operator import mul
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from ..ops import checks
from ..ops.arrays import Array, as_array
from ..ops.backends import constant_when_traced


@cache
def numpy_dtype(dtype: torch.dtype) -> checks.DType:
    """A type that NumPy lacks becomes opaque bytes, which only a transpose accepts."""
    name = str(dtype).removeprefix("torch.")
    try:
        return checks.named_dtype(name)
    except AttributeError:
        return np.dtype([(name, f"V{dtype.itemsize}")])


def torch_dtype(dtype: checks.DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.names[0] if dtype.names else dtype.name)
    return found


@constant_when_traced
def requested_dtype(dtype: Any) -> torch.dtype:
    return torch_dtype(checks.requested_dtype(dtype))


def require_dense(tensor: Tensor, name: str) -> None:
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; pad it, or pass its pieces one at a time")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; pass {name}.to_dense() instead")
    if isinstance(tensor, MaskedTensor):
        raise TypeError(f"{name} is a masked tensor; pass {name}.to_tensor(value) instead")
    if tensor.is_quantized:
        raise TypeError(f"{name} is a quantised tensor; pass {name}.dequantize() instead")


class _Bytes:
    """A storage, for NumPy. `Tensor.numpy` would leave it unable to be resized ever again."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage = storage
        self.__array_interface__ = {
            "data": (storage.data_ptr(), False),
            "shape": (storage.nbytes(),),
            "typestr": "|u1",
            "version": 3,
        }


def extent_of(tensor: Tensor) -> int:
    """The elements of its storage from its first to its last."""
    strides = tensor.stride()
    return sum(map(mul, tensor.shape, strides)) - sum(strides) + 1 if tensor.numel() else 0


def view_of(tensor: Tensor, name: str) -> Array:
    """The memory of an ordinary CPU tensor."""
    dtype, shape = numpy_dtype(tensor.dtype), tensor.shape
    if not tensor.numel():
        return np.empty(shape, dtype)
    storage, offset, strides = tensor.untyped_storage(), tensor.storage_offset(), tensor.stride()
    if storage.nbytes() < (offset + extent_of(tensor)) * dtype.itemsize:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but its storage has been freed or shrunk "
            f"to {storage.nbytes()} bytes"
        )
    memory = np.asarray(_Bytes(storage))
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, memory, int(offset) * dtype.itemsize, byte_strides)


def array_of(value: Any, name: str) -> Array:
    return view_of(value, name) if isinstance(value, Tensor) else as_array(value, name)


def tensor_of(value: Any, name: str, device: torch.device) -> Tensor:
    """A copy of an array or a list that was passed beside a tensor."""
    if not torch.compiler.is_dynamo_compiling():
        return _copied(value, name).to(device)
    if not isinstance(value, np.ndarray):
        # Python's floats are float64, here as in NumPy.
        return torch.tensor(value, dtype=torch.float64, device=device)
    # A strict export would store a traced array as a tensor with no data.
    tensor = _copied(value, name) if torch.compiler.is_exporting() else torch.as_tensor(value)
    return tensor.to(device)


def shared_tensor(array: Array, name: str, device: torch.device) -> Tensor:
    """`tensor_of`, without the copy where torch allows. It is for arrays that never change."""
    if torch.compiler.is_dynamo_compiling() or not (array.flags.writeable and array.size):
        return tensor_of(array, name, device)
    return torch.from_numpy(array).to(device)


@constant_when_traced
def _copied(value: Any, name: str) -> Tensor:
    array = as_array(value, name)
    native = array.dtype.newbyteorder("=")
    if native.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32, "C")).bfloat16()
    if native.kind not in "biufc":
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold numbers")
    if not array.size:
        # `torch.export.save` fails on an empty tensor whose storage is NumPy's.
        return torch.empty(array.shape, dtype=torch_dtype(native))
    return torch.from_numpy(array.astype(native, "C"))
