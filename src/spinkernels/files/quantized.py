"""How quantised tensors are stored. docs/files.md specifies the format, which users keep."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from ..ops.quantize import Quantized, checked_format
from .contents import Contents, blaming, json_object

KEY = "spinkernels.quantized"
VERSION = 1


class Scheme(NamedTuple):
    bits: int = 8
    group: int | None = None


def part_names(name: str) -> tuple[str, str]:
    return f"{name}.values", f"{name}.scales"


def read_schemes(metadata: Mapping[str, str]) -> dict[str, Scheme]:
    if KEY not in metadata:
        return {}
    record = json_object(metadata[KEY], f"the metadata {KEY!r}")
    version, entries = record.get("version"), record.get("tensors")
    if type(version) is not int or version != VERSION:
        raise ValueError(
            f"its quantised tensors have format version {version!r:.20}, and this spinkernels "
            f"reads version {VERSION}; upgrade spinkernels"
        )
    if not isinstance(entries, dict):
        raise ValueError(f"the metadata {KEY!r} lists no tensors")
    schemes = {}
    for name, entry in entries.items():
        with blaming(f"quantised tensor {name!r}"):
            if not isinstance(entry, dict) or entry.keys() != set(Scheme._fields):
                raise ValueError("its record must hold bits and group, and nothing else")
            schemes[name] = Scheme(*checked_format(**entry))
    return schemes


def with_schemes(metadata: Mapping[str, str], schemes: Mapping[str, Scheme]) -> dict[str, str]:
    """The metadata, recording exactly these quantised tensors."""
    updated = {key: value for key, value in metadata.items() if key != KEY}
    if schemes:
        tensors = {name: scheme._asdict() for name, scheme in schemes.items()}
        updated[KEY] = json.dumps({"version": VERSION, "tensors": tensors})
    return updated


def quantized_tensors(contents: Contents) -> dict[str, Quantized]:
    """Their values and scales are stored arrays."""
    found = {}
    for name, scheme in read_schemes(contents.metadata).items():
        for part in part_names(name):
            if part not in contents.tensors or part in contents.packed:
                raise ValueError(f"quantised tensor {name!r} has lost its part {part!r}")
        values, scales = (contents.tensors[part] for part in part_names(name))
        found[name] = Quantized(values, scales, *scheme)
    return found
