"""How quantised tensors are stored. docs/files.md specifies the format, which users keep."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..ops import checks, descriptions
from ..ops.arrays import Array
from ..ops.fuse import fuse
from ..ops.quantize import Quantized, checked_format, dequantize
from ..ops.stages import Hadamard, Stage
from ..weights.packing import Packed
from .contents import Contents, blaming, json_object

KEY = "spinkernels.quantized"
#: For a `QuantizedWeight`. Its value is JSON, with a description for each weight's name.
WEIGHTS_KEY = "spinkernels.weights"
VERSION = 2
_FIELDS = {1: ["bits", "group"], 2: ["bits", "group", "dtype", "chain"]}


class Scheme(NamedTuple):
    bits: int = 8
    group: int | None = None
    #: That of the input, and the description of the stages before `Quantize`. None if unknown.
    dtype: str | None = None
    chain: str | None = None

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage, _ in descriptions.read(self.chain)] if self.chain else []


def described(stages: Sequence[Stage]) -> str:
    """As `Scheme.chain`. It says whether a norm had a weight, but does not hold it."""
    return descriptions.write(stages, lambda at, name: getattr(stages[at], name) is not None)


def part_names(name: str) -> tuple[str, str]:
    return f"{name}.values", f"{name}.scales"


def weight_part_names(name: str) -> list[str]:
    return [f"{name}.{part}" for part in Packed._fields]


def weight_descriptions(metadata: Mapping[str, str]) -> dict[str, Any]:
    return json_object(metadata.get(WEIGHTS_KEY, "{}"), WEIGHTS_KEY)


def read_schemes(metadata: Mapping[str, str]) -> dict[str, Scheme]:
    if KEY not in metadata:
        return {}
    record = json_object(metadata[KEY], f"the metadata {KEY!r}")
    version, entries = record.get("version"), record.get("tensors")
    if type(version) is not int or version not in _FIELDS:
        raise ValueError(
            f"its quantised tensors have format version {version!r:.20}, and this spinkernels "
            f"reads up to version {VERSION}; upgrade spinkernels"
        )
    if not isinstance(entries, dict) or not isinstance(chains := record.get("chains", []), list):
        raise ValueError(f"the metadata {KEY!r} lists no tensors, or no chains")
    schemes, texts, fields = {}, list(map(json.dumps, chains)), _FIELDS[version]
    wanted = f"{', '.join(fields[:-1])} and {fields[-1]}"
    for name, entry in entries.items():
        with blaming(f"quantised tensor {name!r}"):
            if not isinstance(entry, dict) or entry.keys() != set(fields):
                raise ValueError(f"its record must hold {wanted}, and nothing else")
            schemes[name] = _checked_scheme(texts, **entry)
    return schemes


def _checked_scheme(
    chains: Sequence[str], bits: Any, group: Any, dtype: Any = None, chain: Any = None
) -> Scheme:
    if not isinstance(dtype, str | None):
        raise ValueError(f"its dtype is {dtype!r:.40}, which is not a name")
    if chain is not None and (type(chain) is not int or not 0 <= chain < len(chains)):
        raise ValueError(f"its chain is {chain!r:.40}, and the file has {len(chains)}")
    return Scheme(*checked_format(bits, group), dtype, None if chain is None else chains[chain])


def with_schemes(metadata: Mapping[str, str], schemes: Mapping[str, Scheme]) -> dict[str, str]:
    """The metadata, recording exactly these quantised tensors."""
    updated = {key: value for key, value in metadata.items() if key != KEY}
    if schemes:
        # Tensors share a chain, which can be long: it spells out its signs and its base.
        chains = list(dict.fromkeys(scheme.chain for scheme in schemes.values() if scheme.chain))
        tensors = {
            name: scheme._asdict() | {"chain": scheme.chain and chains.index(scheme.chain)}
            for name, scheme in schemes.items()
        }
        record = {"version": VERSION, "tensors": tensors, "chains": list(map(json.loads, chains))}
        updated[KEY] = json.dumps(record)
    return updated


def quantized_tensors(contents: Contents) -> dict[str, tuple[Quantized, Scheme]]:
    """Their values and scales are stored arrays."""
    found = {}
    for name, scheme in read_schemes(contents.metadata).items():
        for part in part_names(name):
            if part not in contents.tensors or part in contents.packed:
                raise ValueError(f"quantised tensor {name!r} has lost its part {part!r}")
        values, scales = (contents.tensors[part] for part in part_names(name))
        found[name] = Quantized(values, scales, scheme.bits, scheme.group), scheme
    return found


def undoing(scheme: Scheme, dtype: Any = None) -> Callable[[Array, Array], Array]:
    """From the values and scales of whole rows to what was given to the chain, rounded once."""
    if scheme.chain is None:
        raise ValueError("the file does not record how it was made; dequantize it without undoing")
    inverses = []
    for stage in reversed(scheme.stages):
        if not isinstance(stage, Hadamard):
            raise ValueError(f"it was made by {type(stage).__name__}, which cannot be undone")
        inverses.append(replace(stage, inverse=not stage.inverse))
    # Integers were taken as float64.
    source = scheme.dtype if scheme.dtype in checks.FLOAT_DTYPES else "float64"
    result = checks.requested_dtype(dtype or source)
    wide, pipeline = "float64" if result.itemsize == 8 else "float32", inverses and fuse(*inverses)

    def undo(values: Array, scales: Array) -> Array:
        rows: Array = dequantize(Quantized(values, scales, scheme.bits, scheme.group), wide)
        with np.errstate(over="ignore"):
            return (pipeline(rows, out=rows) if pipeline else rows).astype(result, copy=False)

    return undo
