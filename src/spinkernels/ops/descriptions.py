"""A pipeline's stages as JSON, which exported programs store:

    {"version": 1, "stages": [{"stage": "RMSNorm", "weight": true, "eps": 1e-06}, ...]}

A stage lists all its keywords. "weight" and "bias" say whether the program passes one.
"signs" and "base" are null, or their entries row by row as a string of "+" and "-".
ExecuTorch's bindings compare the text itself, so its order and spacing are part of the format.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import checks
from .declarations import OPS, Op
from .stages import STAGES, Stage, keywords_of, op_of

_VERSION = 1


def learned(op: Op) -> list[str]:
    """The parameters that a program passes with each call."""
    return [name for name in op.parameters if name not in op.entry_checks]


def write(stages: Sequence[Stage], is_passed: Callable[[int, str], bool]) -> str:
    """`is_passed` takes a stage's position and the name of a learned parameter."""
    records = []
    for position, stage in enumerate(stages):
        op = op_of(stage)
        record = {
            name: is_passed(position, name) if name in learned(op) else _written(op, name, value)
            for name, value in keywords_of(stage).items()
        }
        records.append({"stage": STAGES[op.name].__name__} | record)
    return json.dumps({"version": _VERSION, "stages": records})


def read(text: str) -> list[tuple[Stage, list[str]]]:
    """Each stage without its learned parameters, and the names of those that are passed."""
    try:
        description = json.loads(text)
        if (version := description["version"]) == _VERSION:
            return [_read_stage(**record) for record in description["stages"]]
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"stages does not describe a pipeline: {error!r}") from None
    raise ValueError(f"stages has version {version!r}, and this spinkernels reads {_VERSION}")


def _written(op: Op, name: str, value: Any) -> Any:
    if value is None:
        return None
    if name in op.entry_checks:
        return np.where(value > 0, b"+", b"-").tobytes().decode()
    if name == "dtype":
        return checks.requested_dtype(value).name
    return np.asarray(value).tolist()


def _read_stage(stage: str, **record: Any) -> tuple[Stage, list[str]]:
    op = {kind.__name__: OPS[name] for name, kind in STAGES.items()}[stage]
    passed = [name for name in learned(op) if record.pop(name)]
    for name in op.entry_checks:
        if (text := record.get(name)) is not None:
            entries = np.where(np.frombuffer(text.encode(), "S1") == b"+", 1, -1)
            record[name] = entries.reshape(math.isqrt(len(text)), -1) if name == "base" else entries
    return STAGES[op.name](**record), passed
