"""What can be exported, and the problem that each op or chain gives for one row.

Options have the names and the meanings that they have in the public functions, for an input of
shape (rows, *size).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..ops import checks, fuse, quantize, stages, transpose
from ..ops.declarations import Op, ops_by_short_name
from ..ops.stages import STAGES, Linear, Stage, brief_repr, keywords_of, op_of, parameters_of
from ..runtime.plan import Problem, Spec

_OPS = ops_by_short_name()
_STAGES = {**STAGES, "linear": Linear}


def row_axis(axis: Any, row: Spec) -> int:
    """An axis of the whole input, as a negative index, which suits a single row too."""
    rank = len(row.shape) + 1
    if (index := checks.axis_index(axis, rank)) == 0:
        raise ValueError(
            f"axis {axis} counts the rows, which is only known at run time; "
            "make it part of the size, as in 64x128 with axis 1"
        )
    return index - rank


def _op_problem(
    op: Op, row: Spec, parameters: list[Spec | None], options: Mapping[str, Any]
) -> Problem:
    keywords = {name: options.get(_option_name(name)) for name in op.options}
    inputs = [row] * len(op.inputs)
    if "axis" in keywords:
        keywords["axis"] = row_axis(keywords["axis"], row)
    if op.name == "dequantize":
        # The size and the dtype are those of the result.
        step, values = quantize.quantize_step(row.shape, options["bits"], options["group"])
        inputs, keywords["dtype"] = [values, step.side_outputs["scales"]], row.dtype
    return op.operation.planner(*inputs, *parameters, *op.bind(**keywords).options)


def _permutation_problem(row: Spec, order: list[int]) -> Problem:
    first, *others = order
    if first == 0:
        return transpose.PERMUTE_COPY.planner(row, [axis - 1 for axis in others])
    if len(row.shape) > 1:
        raise ValueError(
            "axis 0 counts the rows, and moves only in a matrix; "
            "make it part of the size, and call the function with one row"
        )
    # This only describes the arrays. `matrix.py` plans the work.
    return transpose.T_COPY.planner(row)


@dataclass(frozen=True)
class Recipe:
    """One op with all its options, or else a chain: two or more stages, or `Linear` alone."""

    op: str
    options: Mapping[str, Any]
    chain: tuple[Stage, ...] = ()

    @property
    def linear(self) -> Linear | None:
        return self.chain[-1] if self.chain and isinstance(self.chain[-1], Linear) else None

    @property
    def parameters(self) -> list[tuple[str, Any]]:
        """Each shared array, or None, with its name, in the order in which kernels take them."""
        if self.chain:
            named = [item for stage in self.chain for item in parameters_of(stage).items()]
            if linear := self.linear:
                named[-1:] = ("signs", linear.weight.signs), ("bias", linear.bias)
            return named
        return [(name, self.options[name]) for name in _OPS[self.op].parameters]

    @property
    def formula(self) -> str:
        if self.op == "linear":
            return "y is close to x @ weight.T + bias. Each row of x is rounded to 8 bits."
        if self.chain:
            return "The stages run in turn along the last axis."
        return _OPS[self.op].formula

    @property
    def halves_rows(self) -> bool:
        """Whether later stages see rows half as long as the input's."""
        return bool(self.chain) and isinstance(self.chain[0], stages.GLU)

    def implied_size(self) -> int:
        if self.linear is None:
            raise TypeError(f"{self} needs a size: the length of an input row, or its shape")
        return self.linear.weight.shape[1] * (2 if self.halves_rows else 1)

    def permutation(self, row: Spec) -> list[int]:
        """The new order of the whole input's axes. It is empty unless this op reorders them."""
        if "axes" not in self.options:
            return []
        rank, axes = len(row.shape) + 1, self.options["axes"]
        if self.op == "transpose":
            if np.shape(axes) != (2,):
                raise ValueError(
                    f"transpose swaps two axes, not {axes!r}; use permute for a new order"
                )
            return transpose.swapped_axes(rank, *axes)
        if np.ndim(axes) != 1:
            raise TypeError(f"permute needs axes, the new order of (rows, *size), not {axes!r}")
        return transpose.permuted_axes(rank, axes)

    def problem(self, row: Spec, parameters: list[Spec | None]) -> Problem:
        if self.chain:
            inputs = [row] * (1 if self.op == "linear" else len(op_of(self.chain[0]).inputs))
            return fuse.plan_stages(self.chain, *inputs, *parameters)
        if order := self.permutation(row):
            return _permutation_problem(row, order)
        return _op_problem(_OPS[self.op], row, parameters, self.options)

    def __str__(self) -> str:
        if self.chain:
            return repr(fuse.Pipeline(*self.chain))
        defaults = _defaults(self.op)
        given = (
            f"{name}={brief_repr(value)}"
            for name, value in self.options.items()
            if name == "eps" or type(value) is not type(defaults[name]) or value != defaults[name]
        )
        return f"{self.op}({', '.join(given)})"


def recipe_for(what: Any, options: Mapping[str, Any]) -> Recipe:
    """`what` is a name, names joined by "+", a stage or a pipeline."""
    if isinstance(what, Stage | fuse.Pipeline):
        if options:
            raise TypeError(f"{what!r} holds its own options, so {', '.join(options)} is not used")
        chain = (what,) if isinstance(what, Stage) else what.stages
        if len(chain) > 1 or isinstance(chain[0], Linear):
            return _chained(chain)
        own = {_option_name(name): value for name, value in keywords_of(chain[0]).items()}
        return _op(op_of(chain[0]).name, own)
    if not isinstance(what, str):
        raise TypeError(f"stages must be a name, a stage or a pipeline, not {what!r}")
    names = [name.strip().replace("-", "_").removesuffix("_copy") for name in what.split("+")]
    is_op = len(names) == 1 and names != ["linear"]
    return _op(names[0], options) if is_op else _chain(names, options)


def _chained(chain: Sequence[Stage]) -> Recipe:
    return Recipe("fused" if len(chain) > 1 else "linear", {}, fuse.Pipeline(*chain).stages)


def _defaults(name: str) -> dict[str, Any]:
    op = _OPS[name]
    if op.order:
        return {"axes": (-2, -1) if name == "transpose" else None}
    defaults = {_option_name(key): op.defaults[key] for key in op.parameters + op.options}
    if name == "dequantize":
        del defaults["out_dtype"]
    return defaults


def _option_name(keyword: str) -> str:
    """In an export `dtype` is the input's type, so an op's own `dtype` is called `out_dtype`."""
    return "out_dtype" if keyword == "dtype" else keyword


def _refuse_unused(options: Mapping[str, Any], accepted: list[str], what: str) -> None:
    if unused := [name for name in options if name not in accepted]:
        raise TypeError(f"{what} has no option {unused[0]}; it has {', '.join(accepted) or 'none'}")


def _op(name: str, options: Mapping[str, Any]) -> Recipe:
    if name not in _OPS:
        raise ValueError(f"{name!r} is not an op; choose from {', '.join(_OPS)}, linear")
    defaults = _defaults(name)
    _refuse_unused(options, list(defaults), name)
    if (out_dtype := options.get("out_dtype")) is not None:
        options = {**options, "out_dtype": checks.requested_dtype(out_dtype, "out_dtype").name}
    return Recipe(name, {**defaults, **options})


def _chain(names: list[str], options: Mapping[str, Any]) -> Recipe:
    """An option goes to every stage that has it, but linear keeps its own from the norms."""
    if "linear" in names and "weight" not in options:
        raise TypeError(
            "linear needs a weight. If the caller passes it, give one with the same shape, bits "
            "and seed, and name weight as a run-time parameter"
        )
    kept = ("weight", "bias") if "linear" in names else ()
    shared = {key: value for key, value in options.items() if key not in kept}
    chain = []
    accepted: list[str] = []
    for name in names:
        if name not in _STAGES:
            raise ValueError(f"{name!r} is not a stage of a chain; use {', '.join(_STAGES)}")
        own = {_option_name(field.name): field.name for field in fields(_STAGES[name])}
        accepted += own
        given = options if name == "linear" else shared
        chain.append(_STAGES[name](**{own[key]: given[key] for key in own if key in given}))
    _refuse_unused(options, list(dict.fromkeys(accepted)), "+".join(names))
    return _chained(chain)
