"""The record of a rotation, which is kept in the model's config and so saved with it.

Users store it. Within a version, its fields and the signs that a seed gives never change.
"""

import hashlib
import operator
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..matrices import conventions

CONFIG_KEY = "spinkernels_rotation"
#: Version 2 adds `matrices`. A record without any is written as version 1.
VERSIONS = (1, 2)
ROTATIONS = ("R1", "R2", "R4")
#: Stands in the record's place while the weights change.
UNFINISHED = "unfinished"

# A width without a matrix is rotated in blocks, unless they are too short to spread an outlier.
_SMALLEST_BLOCK = 32


@dataclass(frozen=True)
class Record:
    #: Each rotation that was applied, and the order of its matrix.
    blocks: dict[str, int]
    seed: int
    convention: str
    #: The model's own `hidden_act`, which R4 replaces in the config.
    activation: str
    #: The SHA-256 of the user's own matrices, for each rotation that is not a Hadamard transform.
    matrices: dict[str, str] = field(default_factory=dict)

    def signs(self, rotation: str, length: int, layer: int = 0) -> NDArray[np.float32]:
        """Random signs, from a hash because libraries may change their generators' streams."""
        stream = hashlib.shake_256(f"{self.seed}/{rotation}/{layer}".encode()).digest(length)
        return np.where(np.frombuffer(stream, np.uint8) & 1, -1, 1).astype(np.float32)

    def write(self, config: Any) -> None:
        stored = {"version": 2 if self.matrices else 1, **asdict(self)}
        if not self.matrices:
            del stored["matrices"]
        setattr(config, CONFIG_KEY, stored)


def widths(config: Any) -> dict[str, int]:
    """The width that each rotation acts on."""
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {"R1": config.hidden_size, "R2": head, "R4": config.intermediate_size}


def new_record(config: Any, rotations: Iterable[str], seed: int, convention: str) -> Record:
    """The record that rotating a model with this config would leave, but for its `matrices`."""
    conventions.check_convention(convention)
    if read_record(config) is not None:
        raise ValueError("the model is already rotated; start again from the original")
    names = [rotations] if isinstance(rotations, str) else list(rotations)
    are_known = all(isinstance(name, str) and name in ROTATIONS for name in names)
    if not names or not are_known or len(set(names)) < len(names):
        raise ValueError(
            f"rotations is {names!s:.80}; choose one or more of R1, R2 and R4, once each"
        )
    try:
        seed = operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, not {type(seed).__name__}") from None
    own = rotations if isinstance(rotations, Mapping) else {}
    blocks = {
        name: _block(name, width, convention) if own.get(name) is None else width
        for name, width in widths(config).items()
        if name in names
    }
    return Record(blocks, seed, convention, config.hidden_act)


def _block(rotation: str, width: int, convention: str) -> int:
    block = conventions.largest_block(width, convention)
    if block < min(width, _SMALLEST_BLOCK):
        raise ValueError(
            f"{rotation} acts on a width of {width}, which has no Hadamard matrix and no block of "
            f"{_SMALLEST_BLOCK} or more in the {convention!r} convention; leave {rotation} out"
        )
    return block


def read_record(config: Any) -> Record | None:
    """The config's record, or None if the model is not rotated."""
    stored = getattr(config, CONFIG_KEY, None)
    if stored is None:
        return None
    if stored == UNFINISHED:
        raise ValueError("the model's rotation was interrupted; start again from the original")
    damaged = ValueError(f"{CONFIG_KEY} in the model's config is damaged: {stored}")
    if not isinstance(stored, dict) or "version" not in stored:
        raise damaged
    if stored["version"] not in VERSIONS:
        raise ValueError(
            f"the model's rotation record has version {stored['version']!r}, and this release "
            f"reads up to version {VERSIONS[-1]}; upgrade spinkernels"
        )
    try:
        record = Record(**{key: value for key, value in stored.items() if key != "version"})
        fits = all(widths(config)[name] % block == 0 for name, block in record.blocks.items())
    except (TypeError, KeyError, AttributeError, ZeroDivisionError):
        raise damaged from None
    if not fits or not record.blocks or bool(record.matrices) != (stored["version"] == 2):
        raise damaged
    return record
