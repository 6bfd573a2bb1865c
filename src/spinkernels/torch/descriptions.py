"""A pipeline as the arguments `stages` and `parameters` of the fused operators.

Exported programs store `stages`, which is JSON:

    {"version": 1, "stages": [{"stage": "RMSNorm", "weight": true, "eps": 1e-06}, ...]}

A stage lists all its options. "weight" and "bias" say whether `parameters` holds one, in order.
"signs" and "base" are null, or their entries row by row as a string of "+" and "-".
"""

import json
import math
from collections.abc import Sequence
from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from ..ops import checks
from ..ops.backends import constant_when_traced
from ..ops.fuse import Pipeline
from ..ops.stages import GLU, GeGLU, Hadamard, LayerNorm, Quantize, RMSNorm, Stage, SwiGLU
from .eager import Runner

_VERSION = 1
_STAGES = {s.__name__: s for s in (GLU, SwiGLU, GeGLU, LayerNorm, RMSNorm, Hadamard, Quantize)}
LEARNED = ("weight", "bias")


def _written(name: str, value: Any) -> Any:
    if name in LEARNED:
        return value is not None
    if value is None:
        return None
    if name in ("signs", "base"):
        return np.where(value > 0, b"+", b"-").tobytes().decode()
    if name == "dtype":
        return checks.requested_dtype(value).name
    return np.asarray(value).tolist()


def _read(name: str, value: Any) -> Any:
    if name in LEARNED or value is None:
        return None
    if name in ("signs", "base"):
        entries = np.where(np.frombuffer(value.encode(), "S1") == b"+", 1, -1)
        return entries.reshape(math.isqrt(len(value)), -1) if name == "base" else entries
    return value


@constant_when_traced
def describe(pipeline: Pipeline) -> str:
    stages = [
        {"stage": next(name for name, kind in _STAGES.items() if isinstance(stage, kind))}
        | {field.name: _written(field.name, getattr(stage, field.name)) for field in fields(stage)}
        for stage in pipeline.stages
    ]
    return json.dumps({"version": _VERSION, "stages": stages})


def learned_parameters(pipeline: Pipeline) -> list[Any]:
    return [
        getattr(stage, name)
        for stage in pipeline.stages
        for name in stage._parameters
        if name in LEARNED and getattr(stage, name) is not None
    ]


class Chain:
    """A pipeline whose weights and biases come with each call."""

    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self._records = records
        self.stages = [
            _STAGES[record["stage"]](**{n: _read(n, v) for n, v in record.items() if n != "stage"})
            for record in records
        ]
        self.runner = Runner(Pipeline(*self.stages)._operation)

    def with_parameters(self, parameters: Sequence[Any]) -> list[tuple[Stage, list[Any]]]:
        """Each stage with its arrays, in the order that the kernel takes them."""
        expected = sum(record.get(name, 0) for record in self._records for name in LEARNED)
        if len(parameters) != expected:
            raise ValueError(f"these stages take {expected} parameters, not {len(parameters)}")
        given = iter(parameters)
        return [
            (s, [next(given) if n in LEARNED and r[n] else getattr(s, n) for n in s._parameters])
            for s, r in zip(self.stages, self._records, strict=True)
        ]

    def operands(self, x: Any, up: Any, parameters: Sequence[Any]) -> list[Any]:
        if (up is not None) != isinstance(self.stages[0], SwiGLU | GeGLU):
            raise TypeError("up must be given after SwiGLU or GeGLU, and only then")
        arrays = [array for _, own in self.with_parameters(parameters) for array in own]
        return [x, *arrays] if up is None else [x, up, *arrays]


@lru_cache(maxsize=256)
def described(stages: str) -> Chain:
    try:
        description = json.loads(stages)
        if (version := description["version"]) == _VERSION:
            return Chain(description["stages"])
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"stages does not describe a pipeline: {error!r}") from None
    raise ValueError(f"stages has version {version!r}, and this spinkernels reads {_VERSION}")
