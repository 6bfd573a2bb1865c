"""A pipeline as the arguments `stages` and `parameters` of the fused operators."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from ..ops import descriptions
from ..ops.backends import constant_when_traced
from ..ops.fuse import Pipeline, bound
from ..ops.stages import GeGLU, Stage, SwiGLU, keywords_of, op_of, parameters_of
from .eager import Runner


@constant_when_traced
def describe(pipeline: Pipeline) -> str:
    stages = pipeline.stages
    return descriptions.write(stages, lambda at, name: getattr(stages[at], name) is not None)


@constant_when_traced
def _learned_names(pipeline: Pipeline) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(descriptions.learned(op_of(stage))) for stage in pipeline.stages)


def learned_parameters(pipeline: Pipeline) -> list[Any]:
    return [
        getattr(stage, name)
        for stage, names in zip(pipeline.stages, _learned_names(pipeline), strict=True)
        for name in names
        if getattr(stage, name) is not None
    ]


class Chain:
    """A pipeline whose weights and biases come with each call."""

    def __init__(self, description: str) -> None:
        read = descriptions.read(description)
        self.stages = [stage for stage, _ in read]
        self._parameters = [(parameters_of(stage), passed) for stage, passed in read]
        self.runner = Runner(bound(Pipeline(*self.stages)).operation)
        #: Each gives its stage's result shapes, from the shape of the rows that arrive.
        self.shape_rules = [
            partial(op_of(s).shapes, **op_of(s).defaults | keywords_of(s)) for s in self.stages
        ]

    def with_parameters(self, parameters: Sequence[Any]) -> list[tuple[Stage, dict[str, Any]]]:
        """Each stage with its arrays, in the order that the kernel takes them."""
        expected = sum(len(passed) for _, passed in self._parameters)
        if len(parameters) != expected:
            raise ValueError(f"these stages take {expected} parameters, not {len(parameters)}")
        given = iter(parameters)
        return [
            (stage, own | {name: next(given) for name in passed})
            for stage, (own, passed) in zip(self.stages, self._parameters, strict=True)
        ]

    def operands(self, x: Any, up: Any, parameters: Sequence[Any]) -> list[Any]:
        if (up is not None) != isinstance(self.stages[0], SwiGLU | GeGLU):
            raise TypeError("up must be given after SwiGLU or GeGLU, and only then")
        arrays = [array for _, own in self.with_parameters(parameters) for array in own.values()]
        return [x, *arrays] if up is None else [x, up, *arrays]


described = lru_cache(maxsize=256)(Chain)
