"""A pipeline as the arguments `stages` and `parameters` of the fused operators."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from ..ops import descriptions
from ..ops.backends import constant_when_traced
from ..ops.fuse import Pipeline, bound
from ..ops.stages import GLU, GeGLU, Linear, Stage, SwiGLU, keywords_of, op_of, parameters_of
from .eager import Runner

_Outline: TypeAlias = tuple[str, tuple[tuple[int, str], ...]]
# Stages cannot change, so this is worked out once for each pipeline.
_outlines: WeakKeyDictionary[Pipeline, _Outline] = WeakKeyDictionary()


@constant_when_traced
def _outline(pipeline: Pipeline) -> _Outline:
    """The description, and the stage's position and the name of each parameter that is passed.

    A last `Linear` is left out, since it is an operator of its own. It gets rows in a wide type.
    """
    if pipeline not in _outlines:
        stages = pipeline.stages
        if isinstance(stages[-1], Linear):
            stages = tuple(GLU() if isinstance(s, GLU) else s for s in stages[:-1])
        passed = tuple(
            (position, name)
            for position, stage in enumerate(stages)
            for name in descriptions.learned(op_of(stage))
            if getattr(stage, name) is not None
        )
        text = descriptions.write(stages, lambda *where: where in passed)
        _outlines[pipeline] = text, passed
    return _outlines[pipeline]


def describe(pipeline: Pipeline) -> str:
    return _outline(pipeline)[0]


def learned_parameters(pipeline: Pipeline) -> list[Any]:
    return [getattr(pipeline.stages[position], name) for position, name in _outline(pipeline)[1]]


class Chain:
    """A pipeline whose weights and biases come with each call."""

    def __init__(self, description: str) -> None:
        read = descriptions.read(description)
        self.stages = [stage for stage, _ in read]
        self._parameters = [(parameters_of(stage), passed) for stage, passed in read]
        self.runner = Runner(bound(Pipeline(*self.stages)).operation)
        #: For each stage that changes the rows' shape: its results' shapes, from that of the rows.
        self.shape_rules = [
            partial(op.shapes, **op.defaults | keywords_of(stage))
            for stage in self.stages
            if (op := op_of(stage)).shapes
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
