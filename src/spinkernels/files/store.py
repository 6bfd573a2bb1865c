"""`save` and `load`: quantised weights, quantised tensors and plain arrays, by name."""

import json
import mmap
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import atomic
from ..ops.arrays import Array, as_array, in_huge_pages, spec_of
from ..ops.quantize import DEQUANTIZE, Quantized
from ..ops.weights import QuantizedWeight, describe, restore
from . import quantized, safetensors, sharded
from .contents import Contents, blaming, listed
from .formats import is_text, open_source, split_reference
from .quantized import WEIGHTS_KEY
from .stored import Stored

# Any other name is taken for safetensors, since `save` writes nothing else.
_NUMPY_SUFFIXES = (".npy", ".npz")


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write each `QuantizedWeight`, `Quantized` or array by name. `path` is replaced whole."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f'tensors must be like {{"name": weight}}, not {type(tensors).__name__}')
    if Path(path).suffix.lower() in _NUMPY_SUFFIXES:
        raise ValueError(f"{path} would be misnamed; end it in .safetensors")
    arrays: dict[str, Array] = {}
    descriptions, schemes = {}, {}
    for name, value in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        if isinstance(value, QuantizedWeight):
            descriptions[name] = describe(value) | {"crc32": _checksum(value)}
            parts: dict[str, Array] = dict(
                zip(quantized.weight_part_names(name), value.packed, strict=True)
            )
        elif isinstance(value, Quantized):
            pair = [_array(value.values, name), _array(value.scales, name)]
            DEQUANTIZE.planner(*map(spec_of, pair), value.bits, value.group, "float32")
            schemes[name] = quantized.Scheme(value.bits, value.group)
            parts = dict(zip(quantized.part_names(name), pair, strict=True))
        else:
            parts = {name: _array(value, name)}
        if taken := parts.keys() & arrays.keys():
            raise ValueError(f"two tensors would be stored as {min(taken)!r}; rename one")
        arrays |= parts
    # All the codes come first, in the caller's order, and then each kind of scale. A product
    # prefetches past the ends of its own, and so starts fetching the next weight's.
    groups = zip(*map(quantized.weight_part_names, descriptions), strict=True)
    arrays = {part: arrays[part] for group in groups for part in group} | arrays
    metadata = quantized.with_schemes({WEIGHTS_KEY: json.dumps(descriptions)}, schemes)
    with blaming(path), atomic.new_file(Path(path).resolve(), force=True) as file:
        safetensors.write_arrays(file, arrays, metadata)


def _array(value: Any, name: str) -> Array:
    return as_array(value.detach() if hasattr(value, "detach") else value, name)


def _checksum(weight: QuantizedWeight) -> int:
    """Any bytes are valid codes, so without it damage would be a silently wrong result."""
    total = zlib.crc32(json.dumps(describe(weight), sort_keys=True).encode())
    for array in weight.packed:
        total = zlib.crc32(array.data, total)
    return total


def open_shards(path: Path, files: ExitStack) -> list[Contents]:
    """Those of a folder or an index, or one file as the only shard."""
    if path.is_dir() or sharded.is_index(path) or path.suffix.lower() in _NUMPY_SUFFIXES:
        return list(open_source(path, files).shards.values())
    file = files.enter_context(path.open("rb"))
    with blaming(path):
        return [safetensors.read(file, os.fstat(file.fileno()).st_size)]


def load(path: str | os.PathLike[str], *, undo: bool = False) -> dict[str, Any]:
    """What `save` or `spinkernels run` wrote, by name.

    A `Quantized` holds what was quantised, which may be rotated. With `undo` it comes back as
    floats instead, in the basis and the dtype that it had before the ops that the file records.
    """
    with ExitStack() as files:
        shards = open_shards(Path(path), files)
        with blaming(path):
            return {k: v for s in shards for k, v in _read(s, Stored.read, undo=undo).items()}


def load_mapped(path: Path) -> dict[str, Any]:
    """Like `load`, but the arrays are read-only views of the file, which must then not shrink."""

    def view(tensor: Stored) -> Array:
        if not mappings:
            mappings.append(in_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        return np.ndarray(tensor.shape, tensor.dtype, mappings[0], tensor.offset)

    mappings: list[Any] = []
    with open(path, "rb") as file, blaming(path):
        return _read(safetensors.read(file, os.fstat(file.fileno()).st_size), view)


def read_weight(reference: str) -> QuantizedWeight:
    """The weight of FILE:NAME, or the only one in FILE."""
    path, name = split_reference(reference)
    is_other_format = is_text(path) or path.suffix.lower() in _NUMPY_SUFFIXES
    tensors = {} if is_other_format else load_mapped(path)
    weights = {key: w for key, w in tensors.items() if isinstance(w, QuantizedWeight)}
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


def _read(
    contents: Contents, array_of: Callable[[Stored], Array], *, undo: bool = False
) -> dict[str, Any]:
    if contents.packed:
        raise ValueError(f"NumPy has no dtype for tensor {min(contents.packed)!r}")
    stored, found = dict(contents.tensors), dict[str, Any]()
    for name, (q, scheme) in quantized.quantized_tensors(contents).items():
        with blaming(f"quantised tensor {name!r}"):
            DEQUANTIZE.planner(q.values.spec, q.scales.spec, q.bits, q.group, "float32")
            values, scales = (array_of(stored.pop(part)) for part in quantized.part_names(name))
            q = replace(q, values=values, scales=scales)
            found[name] = quantized.undoing(scheme)(values, scales) if undo else q
    for name, description in quantized.weight_descriptions(contents.metadata).items():
        with blaming(f"weight {name!r}"):
            parts = [stored.pop(part, None) for part in quantized.weight_part_names(name)]
            found[name] = restore(description, *(array_of(part) for part in parts if part))
            if description.get("crc32") != _checksum(found[name]):
                raise ValueError("the weight is damaged: its checksum does not match")
    if both := found.keys() & stored.keys():
        raise ValueError(f"{min(both)!r} names both a quantised tensor and an array")
    return found | {name: array_of(tensor) for name, tensor in stored.items()}
