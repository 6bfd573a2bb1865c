"""The safetensors format: a length, a JSON header, and the tensors' bytes with no gaps.

The library of that name cannot write a file piece by piece, and is not a core dependency.
"""

import json
import math
import struct
from collections.abc import Mapping
from typing import Any

from ..ops.arrays import Array, spec_of
from ..ops.checks import named_dtype
from ..runtime.plan import Spec
from ..simd.target import CACHE_LINE
from .contents import Contents, Draft, Packed, Workshop, blaming, is_text_map, json_object
from .stored import File, Stored, checked_spec

_LENGTH = struct.Struct("<Q")
_LONGEST_HEADER = 100_000_000
_METADATA = "__metadata__"
_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": "complex64",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPE_NAMES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def _read_header(file: File, size: int) -> dict[str, Any]:
    if size < _LENGTH.size:
        raise ValueError("truncated: the file ends inside its header")
    (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
    if length > min(size - _LENGTH.size, _LONGEST_HEADER):
        raise ValueError(
            f"truncated, or not a safetensors file: the header claims {length:,} bytes, "
            f"in a file of {size:,}"
        )
    return json_object(file.read(length).decode(), "the header")


def _parse_entry(entry: Any) -> tuple[int, Spec, Packed | None]:
    """The tensor's offset in the data, and what is there."""
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [begin, end]} if (
            type(begin) is type(end) is int
        ):
            packed = None
        case _:
            raise ValueError("its entry needs a dtype, a shape and two data_offsets")
    if code in _PACKED_BITS:
        packed = Packed(code, checked_spec(shape, named_dtype("uint8")).shape)
        count, spare_bits = divmod(math.prod(packed.shape) * _PACKED_BITS[code], 8)
        if spare_bits:
            raise ValueError(f"{code} of shape {shape} is not a whole number of bytes")
        spec = Spec((count,), named_dtype("uint8"))
    elif code in _DTYPE_NAMES:
        spec = checked_spec(shape, named_dtype(_DTYPE_NAMES[code]))
    else:
        raise ValueError(f"its dtype {code!r:.40} is unknown")
    if end - begin != spec.nbytes:
        raise ValueError(
            f"{code} of shape {shape} needs {spec.nbytes:,} bytes, "
            f"but its offsets span {end - begin:,}"
        )
    return begin, spec, packed


def read(file: File, size: int) -> Contents:
    header = _read_header(file, size)
    data_start, metadata = file.tell(), header.pop(_METADATA, None)
    if metadata is not None and not is_text_map(metadata):
        raise ValueError("the header's metadata must map strings to strings")
    contents = Contents({}, metadata or {})
    for name, entry in header.items():
        with blaming(f"tensor {name!r}"):
            begin, spec, packed = _parse_entry(entry)
        contents.tensors[name] = Stored.at(file, data_start + begin, spec)
        if packed:
            contents.packed[name] = packed
    end = data_start
    spans = ((tensor.offset, tensor.spec.nbytes, name) for name, tensor in contents.tensors.items())
    for offset, nbytes, name in sorted(spans):
        if offset != end:
            raise ValueError(f"tensor {name!r} overlaps another, or a gap comes before it")
        end += nbytes
    if end != size:
        raise ValueError(
            f"{'truncated' if end > size else 'more follows the tensors'}: the header claims "
            f"{end - data_start:,} bytes of data, and there are {size - data_start:,}"
        )
    return contents


def _write_header(
    file: File, specs: Mapping[str, Spec], metadata: Mapping[str, str], packed: Mapping[str, Packed]
) -> dict[str, Stored]:
    """Lay the tensors out in the order given, from the start of a cache line."""
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    places, offset = {}, 0
    for name, spec in specs.items():
        if name == _METADATA:
            raise ValueError(f"a tensor is named {name!r}, which is where the metadata goes")
        if spec.dtype.name not in _CODES:
            raise ValueError(f"safetensors cannot hold {name!r}, of dtype {spec.dtype}; write .npz")
        stored_as = _CODES[spec.dtype.name]
        code, shape = packed.get(name, (stored_as, spec.shape))
        places[name] = offset, Spec(spec.shape, named_dtype(_DTYPE_NAMES[stored_as]))
        offsets = [offset, offset := offset + spec.nbytes]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(_LENGTH.size + len(text)) % CACHE_LINE)
    start = file.write(_LENGTH.pack(len(text)) + text)
    return {name: Stored.at(file, start + at, spec) for name, (at, spec) in places.items()}


def write(file: File, draft: Draft, workshop: Workshop) -> None:
    # With the widest elements first, every tensor is aligned.
    specs = dict(sorted(draft.specs.items(), key=lambda item: -item[1].dtype.itemsize))
    workshop.fill(draft, _write_header(file, specs, draft.metadata, draft.packed))


def write_arrays(file: File, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Arrays of whole cache lines come first, so that once mapped they begin on one."""

    def alignment(name: str) -> int:
        return math.gcd(arrays[name].nbytes, CACHE_LINE)

    specs = {name: spec_of(arrays[name]) for name in sorted(arrays, key=alignment, reverse=True)}
    for name, place in _write_header(file, specs, metadata, {}).items():
        place.write(arrays[name])
