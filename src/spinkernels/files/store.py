"""`save` and `load`: quantised weights and plain arrays, in one safetensors file."""

import json
import mmap
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import atomic
from ..ops.arrays import Array, as_array
from ..ops.weights import QuantizedWeight, describe, restore
from ..weights.packing import Packed
from . import safetensors
from .contents import blaming, json_object, listed
from .formats import split_reference
from .stored import File, Stored

#: The key in the file's metadata. Its value is JSON, with a description for each weight's name.
WEIGHTS_KEY = "spinkernels.weights"


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write each `QuantizedWeight` or array under its name. `path` is replaced whole, or not."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f'tensors must be like {{"name": weight}}, not {type(tensors).__name__}')
    arrays: dict[str, Array] = {}
    descriptions = {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        if isinstance(value, QuantizedWeight):
            descriptions[name] = describe(value) | {"crc32": _checksum(value)}
            parts = {f"{name}.{part}": array for part, array in value.packed._asdict().items()}
        else:
            parts = {name: as_array(value.detach() if hasattr(value, "detach") else value, name)}
        if taken := parts.keys() & arrays.keys():
            raise ValueError(f"two tensors would be stored as {min(taken)!r}; rename one")
        arrays |= parts
    with blaming(path), atomic.new_file(Path(path).resolve(), force=True) as file:
        safetensors.write_arrays(file, arrays, {WEIGHTS_KEY: json.dumps(descriptions)})


def _checksum(weight: QuantizedWeight) -> int:
    """Any bytes are valid codes, so without it damage would be a silently wrong result."""
    total = zlib.crc32(json.dumps(describe(weight), sort_keys=True).encode())
    for array in weight.packed:
        total = zlib.crc32(array.data, total)
    return total


def load(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `save` wrote, by name."""
    with open(path, "rb") as file, blaming(path):
        return _read(file, Stored.read)


def load_mapped(path: Path) -> dict[str, Any]:
    """Like `load`, but the arrays are read-only views of the file, which must then not shrink."""

    def view(tensor: Stored) -> Array:
        if not mappings:
            mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.ndarray(tensor.shape, tensor.dtype, mappings[0], tensor.offset)

    mappings: list[Any] = []
    with open(path, "rb") as file, blaming(path):
        return _read(file, view)


def read_weight(reference: str) -> QuantizedWeight:
    """The weight of FILE:NAME, or the only one in FILE."""
    path, name = split_reference(reference)
    weights = {key: w for key, w in load_mapped(path).items() if isinstance(w, QuantizedWeight)}
    if not weights:
        raise ValueError(
            f"{path} holds no quantised weight; make one with quantize_weight and save"
        )
    if name is None and len(weights) == 1:
        (name,) = weights
    if name not in weights:
        cause = "name one as FILE:NAME" if name is None else f"none is named {name!r}"
        raise ValueError(f"{path} holds the quantised weights {listed(weights)}; {cause}")
    return weights[name]


def _read(file: File, array_of: Callable[[Stored], Array]) -> dict[str, Any]:
    contents = safetensors.read(file, os.fstat(file.fileno()).st_size)
    if contents.packed:
        raise ValueError(f"NumPy has no dtype for tensor {min(contents.packed)!r}")
    stored, weights = dict(contents.tensors), {}
    descriptions = json_object(contents.metadata.get(WEIGHTS_KEY, "{}"), WEIGHTS_KEY)
    for name, description in descriptions.items():
        with blaming(f"weight {name!r}"):
            parts = [stored.pop(f"{name}.{part}", None) for part in Packed._fields]
            weights[name] = restore(description, *(array_of(part) for part in parts if part))
            if description.get("crc32") != _checksum(weights[name]):
                raise ValueError("the weight is damaged: its checksum does not match")
    if both := weights.keys() & stored.keys():
        raise ValueError(f"{min(both)!r} names both a weight and an array")
    return weights | {name: array_of(tensor) for name, tensor in stored.items()}
