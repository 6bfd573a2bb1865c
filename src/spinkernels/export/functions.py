"""The C function that an export defines: its arguments, and the problem behind them."""

import string
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..ops import checks, norms
from ..ops.arrays import Array, as_array, spec_of
from ..ops.hadamard import checked_signs
from ..runtime.plan import Problem, Spec
from .recipes import Recipe


@dataclass(frozen=True)
class Argument:
    """A pointer. An input or an output holds `spec` for each row, and a parameter holds it once."""

    name: str
    #: Its name in the problem.
    operand: str
    spec: Spec
    role: Literal["input", "parameter", "output"]

    @property
    def shared(self) -> bool:
        return self.role == "parameter"


@dataclass(frozen=True)
class Function:
    """`int name(arguments..., int64_t rows, void *scratch)`."""

    name: str
    recipe: Recipe
    #: The size and the dtype that were asked for.
    row: Spec
    #: The work for one row.
    problem: Problem
    arguments: tuple[Argument, ...]
    #: The parameters that are stored in the object, by operand.
    constants: Mapping[str, Array]

    @property
    def moves_rows(self) -> bool:
        """Whether this transposes the (rows, size) matrix itself."""
        return self.recipe.permutation(self.row)[:1] == [1]

    @property
    def stored(self) -> list[str]:
        """The kinds of parameter that the object holds."""
        return list(dict.fromkeys(operand.rstrip(string.digits) for operand in self.constants))

    def having(self, role: str) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role == role]

    def may_coincide(self, first: Argument, second: Argument) -> bool:
        """Whether `first` is an input whose memory may also be the output `second`."""
        return self.problem.in_place and first.role == "input" and second.operand == "out"


def plan_function(
    name: str, recipe: Recipe, row: Spec, runtime: Collection[str], parameter_dtype: Any
) -> Function:
    """`runtime` names the parameters that the caller passes, rather than the object holds.

    Where an array is given for one, it only says which stages have it, and in what dtype.
    """
    kinds = [kind for kind, _ in recipe.parameters]
    if unknown := [kind for kind in runtime if kind not in kinds or kind == "signs"]:
        known = ", ".join(dict.fromkeys(kind for kind in kinds if kind != "signs")) or "none"
        raise ValueError(f"{unknown[0]!r} cannot be a run-time parameter; {recipe} has {known}")
    arrays = [_parameter_array(kind, value) for kind, value in recipe.parameters]
    given = {kind for kind, array in zip(kinds, arrays, strict=True) if array is not None}
    specs: list[Spec | None] = []
    for kind, array in zip(kinds, arrays, strict=True):
        spec = None if array is None else spec_of(array)
        if kind in runtime and kind not in given:
            spec = Spec(_parameter_shape(recipe, row), row.dtype)
        if spec and kind in runtime and parameter_dtype is not None:
            spec = Spec(spec.shape, checks.requested_dtype(parameter_dtype, "parameter_dtype"))
        specs.append(spec)
    problem = recipe.problem(row, specs)

    operands = list(problem.inputs.items())
    batched = len(operands) - len(kinds)
    arguments = [Argument(key, key, spec, "input") for key, spec in operands[:batched] if spec]
    constants, repeats = {}, Counter(kinds)
    for (operand, spec), kind, array in zip(operands[batched:], kinds, arrays, strict=True):
        if spec and kind not in runtime:
            constants[operand] = np.ascontiguousarray(array, spec.dtype)
        elif spec:
            c_name = kind if repeats[kind] == 1 else operand
            arguments.append(Argument(c_name, operand, spec, "parameter"))
    result = "values" if "scales" in problem.outputs else "y"
    for operand, spec in problem.outputs.items():
        arguments.append(Argument(result if operand == "out" else operand, operand, spec, "output"))
    return Function(name, recipe, row, problem, tuple(arguments), constants)


def _parameter_array(kind: str, value: Any) -> Array | None:
    if value is None:
        return None
    if hasattr(value, "detach"):
        value = value.detach()
    return checked_signs(value) if kind == "signs" else as_array(value, kind)


def _parameter_shape(recipe: Recipe, row: Spec) -> tuple[int, ...]:
    sizes = norms.normalized_sizes(recipe.options.get("normalized_shape"), row.shape)
    return (sizes[0] // 2,) if recipe.halves_rows else sizes
