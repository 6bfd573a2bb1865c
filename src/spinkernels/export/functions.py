"""The C function that an export defines: its arguments, and the problem behind them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..ops import checks, norms
from ..ops.arrays import Array, as_array, spec_of
from ..ops.fuse import float_dtype
from ..ops.hadamard import checked_signs
from ..runtime.plan import Problem, Spec
from .product import Products, plan_products
from .recipes import Recipe

# A stored weight reaches LLVM as text, and then takes about 17 times its size in memory.
_MOST_STORED_BYTES = 256 << 20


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
    #: The work for one row. Where there are `products`, it ends with the tokens that they take.
    problem: Problem
    products: Products | None
    arguments: tuple[Argument, ...]
    #: The parameters that are stored in the object, by operand.
    constants: Mapping[str, Array]
    #: The kinds of parameter that those are.
    stored: tuple[str, ...]

    @property
    def moves_rows(self) -> bool:
        """Whether this transposes the (rows, size) matrix itself."""
        return self.recipe.permutation(self.row)[:1] == [1]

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
    arrays = [_parameter_array(kind, value) for kind, value in recipe.parameters]
    specs = _parameter_specs(recipe, row, arrays, runtime, parameter_dtype)
    # The product's bias comes last, and is no operand of the kernel that rounds the tokens.
    own = specs[:-1] if recipe.linear else specs
    problem = recipe.problem(row, own)

    operands = list(problem.inputs.items())
    batched = len(operands) - len(own)
    arguments = [Argument(key, key, spec, "input") for key, spec in operands[:batched] if spec]
    parameters = [
        _Parameter(*operand, kind, array)
        for operand, kind, array in zip(operands[batched:], kinds, arrays, strict=False)
    ]
    outputs, products = problem.outputs, None
    if recipe.linear:
        weight, dtype = recipe.linear.weight, float_dtype(recipe.chain[0], [row.dtype])
        if "weight" not in runtime and weight.nbytes > _MOST_STORED_BYTES:
            raise ValueError(
                f"the weight takes {weight.nbytes:,} bytes, and an object stores at most "
                f"{_MOST_STORED_BYTES >> 20} MiB; name it as a run-time parameter instead"
            )
        products = plan_products(weight, row, dtype, specs[-1])
        inputs = products.forms[0].inputs
        parts = [(part, "weight", array) for part, array in weight.packed._asdict().items()]
        for operand, kind, array in [*parts, ("bias", "bias", arrays[-1])]:
            parameters.append(_Parameter(operand, inputs[operand], kind, array))
        outputs = {"out": Spec((*row.shape[:-1], len(weight)), dtype)}

    constants, stored, repeats = {}, [], Counter(kinds)
    for operand, spec, kind, array in parameters:
        if spec is None or not spec.size:
            continue
        if kind in runtime:
            is_plain = repeats[kind] == 1 and operand.startswith(kind)
            arguments.append(Argument(kind if is_plain else operand, operand, spec, "parameter"))
        else:
            constants[operand] = np.ascontiguousarray(array, spec.dtype)
            stored.append(kind)
    result = "values" if "scales" in outputs else "y"
    for operand, spec in outputs.items():
        arguments.append(Argument(result if operand == "out" else operand, operand, spec, "output"))
    held = tuple(dict.fromkeys(stored))
    return Function(name, recipe, row, problem, products, tuple(arguments), constants, held)


class _Parameter(NamedTuple):
    operand: str
    spec: Spec | None
    kind: str
    array: Array | None


def _parameter_specs(
    recipe: Recipe,
    row: Spec,
    arrays: Sequence[Array | None],
    runtime: Collection[str],
    parameter_dtype: Any,
) -> list[Spec | None]:
    kinds = [kind for kind, _ in recipe.parameters]
    quantised = ["weight"] if recipe.linear else []
    known = [kind for kind in dict.fromkeys(quantised + kinds) if kind != "signs"]
    if unknown := [kind for kind in runtime if kind not in known]:
        raise ValueError(
            f"{unknown[0]!r} cannot be a run-time parameter; "
            f"{recipe} has {', '.join(known) or 'none'}"
        )
    given = quantised + [kind for kind, a in zip(kinds, arrays, strict=True) if a is not None]
    specs: list[Spec | None] = []
    for position, (kind, array) in enumerate(zip(kinds, arrays, strict=True), 1):
        spec = None if array is None else spec_of(array)
        if kind in runtime and kind not in given:
            spec = Spec(_parameter_shape(recipe, row, is_last=position == len(kinds)), row.dtype)
        if spec and kind in runtime and parameter_dtype is not None:
            spec = Spec(spec.shape, checks.requested_dtype(parameter_dtype, "parameter_dtype"))
        specs.append(spec)
    return specs


def _parameter_array(kind: str, value: Any) -> Array | None:
    if value is None:
        return None
    if hasattr(value, "detach"):
        value = value.detach()
    return checked_signs(value) if kind == "signs" else as_array(value, kind)


def _parameter_shape(recipe: Recipe, row: Spec, *, is_last: bool) -> tuple[int, ...]:
    if recipe.linear and is_last:
        return (len(recipe.linear.weight),)
    sizes = norms.normalized_sizes(recipe.options.get("normalized_shape"), row.shape)
    return (sizes[0] // 2,) if recipe.halves_rows else sizes
