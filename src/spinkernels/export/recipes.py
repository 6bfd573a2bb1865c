"""What can be exported, and the problem that each op or chain gives for one row.

Options have the names and the meanings that they have in the public functions, for an input of
shape (rows, *size).
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ..ops import checks, fuse, gates, hadamard, norms, quantize, stages, transpose
from ..ops.stages import Stage
from ..runtime.plan import Problem, Spec

#: The options that hold arrays which every row shares.
PARAMETERS = ("weight", "bias", "signs")

_STAGES: dict[str, type[Stage]] = {
    "glu": stages.GLU,
    "swiglu": stages.SwiGLU,
    "geglu": stages.GeGLU,
    "layer_norm": stages.LayerNorm,
    "rms_norm": stages.RMSNorm,
    "hadamard": stages.Hadamard,
    "quantize": stages.Quantize,
}
_STAGE_NAMES = {stage: name for name, stage in _STAGES.items()}


def row_axis(axis: Any, row: Spec) -> int:
    """An axis of the whole input, as a negative index, which suits a single row too."""
    rank = len(row.shape) + 1
    if (index := checks.axis_index(axis, rank)) == 0:
        raise ValueError(
            f"axis {axis} counts the rows, which is only known at run time; "
            "make it part of the size, as in 64x128 with axis 1"
        )
    return index - rank


def _hadamard(
    x: Spec,
    signs: Spec | None = None,
    *,
    axis: int = -1,
    convention: str = "default",
    inverse: bool = False,
    scale: float | None = None,
    block: int | None = None,
    base: Any = None,
) -> Problem:
    entries = None if base is None else hadamard.checked_base(base)
    options = row_axis(axis, x), convention, inverse, scale, block, entries
    return hadamard.HADAMARD.planner(x, signs, *options)


def _hadamard_int16(x: Spec, *, axis: int = -1, convention: str = "default") -> Problem:
    return hadamard.HADAMARD_INT16.planner(x, row_axis(axis, x), convention)


def _glu(x: Spec, *, axis: int = -1, out_dtype: Any = None) -> Problem:
    return gates.GLU.planner(x, row_axis(axis, x), out_dtype, None)


def _swiglu(x: Spec) -> Problem:
    return gates.SWIGLU.planner(x, x)


def _geglu(x: Spec, *, approximate: str = "none") -> Problem:
    return gates.GEGLU.planner(x, x, approximate)


def _layer_norm(
    x: Spec,
    weight: Spec | None = None,
    bias: Spec | None = None,
    *,
    normalized_shape: Any = None,
    eps: float = 1e-5,
) -> Problem:
    return norms.LAYER_NORM.planner(x, weight, bias, normalized_shape, eps)


def _native_layer_norm(
    x: Spec,
    weight: Spec | None = None,
    bias: Spec | None = None,
    *,
    normalized_shape: Any = None,
    eps: float = 1e-5,
) -> Problem:
    return norms.NATIVE_LAYER_NORM.planner(x, weight, bias, normalized_shape, eps)


def _rms_norm(x: Spec, weight: Spec | None = None, *, eps: float = 1e-6) -> Problem:
    return norms.RMS_NORM.planner(x, weight, eps)


def _quantize(x: Spec, *, bits: int = 8, group: int | None = None) -> Problem:
    return quantize.QUANTIZE.planner(x, bits, group)


def _dequantize(result: Spec, *, bits: int = 8, group: int | None = None) -> Problem:
    step, values = quantize.quantize_step(result.shape, bits, group)
    scales = step.side_outputs["scales"]
    return quantize.DEQUANTIZE.planner(values, scales, bits, group, result.dtype)


def _transpose(x: Spec, *, axes: Any = (-2, -1)) -> Problem:
    return _permute(x, axes=_swapped(axes, x))


def _swapped(axes: Any, row: Spec) -> list[int]:
    if np.shape(axes) != (2,):
        raise ValueError(f"transpose swaps two axes, not {axes!r}; use permute for a new order")
    return transpose.swapped_axes(len(row.shape) + 1, *axes)


def _permute(x: Spec, *, axes: Any = None) -> Problem:
    if np.ndim(axes) != 1:
        raise TypeError(f"permute needs axes, the new order of (rows, *size), not {axes!r}")
    first, *others = transpose.permuted_axes(len(x.shape) + 1, *axes)
    if first == 0:
        return transpose.PERMUTE_COPY.planner(x, *(axis - 1 for axis in others))
    if len(x.shape) > 1:
        raise ValueError(
            "axis 0 counts the rows, and moves only in a matrix; "
            "make it part of the size, and call the function with one row"
        )
    # This only describes the arrays. `matrix.py` plans the work.
    return transpose.T_COPY.planner(x)


_OPS: dict[str, Callable[..., Problem]] = {
    "hadamard": _hadamard,
    "hadamard_int16": _hadamard_int16,
    "glu": _glu,
    "swiglu": _swiglu,
    "geglu": _geglu,
    "layer_norm": _layer_norm,
    "native_layer_norm": _native_layer_norm,
    "rms_norm": _rms_norm,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "transpose": _transpose,
    "permute": _permute,
}


@dataclass(frozen=True)
class Recipe:
    """One op with all its options, or else a chain of two or more stages."""

    op: str
    options: Mapping[str, Any]
    chain: tuple[Stage, ...] = ()

    @property
    def parameters(self) -> list[tuple[str, Any]]:
        """Each shared array, or None, with its name, in the order in which kernels take them."""
        if self.chain:
            return [(name, getattr(s, name)) for s in self.chain for name in s._parameters]
        return [(name, self.options[name]) for name in PARAMETERS if name in self.options]

    @property
    def halves_rows(self) -> bool:
        """Whether later stages see rows half as long as the input's."""
        return bool(self.chain) and isinstance(self.chain[0], stages.GLU)

    def permutation(self, row: Spec) -> list[int]:
        """The new order of the whole input's axes. It is empty unless this op reorders them."""
        if self.op == "transpose":
            return _swapped(self.options["axes"], row)
        if self.op == "permute":
            return transpose.permuted_axes(len(row.shape) + 1, *self.options["axes"])
        return []

    def problem(self, row: Spec, parameters: list[Spec | None]) -> Problem:
        if self.chain:
            inputs = [row] * (2 if isinstance(self.chain[0], stages.SwiGLU | stages.GeGLU) else 1)
            return fuse._plan(self.chain, *inputs, *parameters)
        options = {name: value for name, value in self.options.items() if name not in PARAMETERS}
        return _OPS[self.op](row, *parameters, **options)

    def __str__(self) -> str:
        if self.chain:
            return repr(fuse.Pipeline(*self.chain))
        defaults = _defaults(self.op)
        given = (
            f"{name}={stages._describe(value)}"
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
        if len(chain) > 1:
            return Recipe("fused", {}, chain)
        return _op(_STAGE_NAMES[type(chain[0])], _stage_options(chain[0]))
    if not isinstance(what, str):
        raise TypeError(f"stages must be a name, a stage or a pipeline, not {what!r}")
    names = [name.strip().replace("-", "_").removesuffix("_copy") for name in what.split("+")]
    return _op(names[0], options) if len(names) == 1 else _chain(names, options)


def _defaults(op: str) -> dict[str, Any]:
    _, *options = inspect.signature(_OPS[op]).parameters.values()
    return {option.name: option.default for option in options}


def _option_name(field: str) -> str:
    """`dtype` is taken, by the input's."""
    return "out_dtype" if field == "dtype" else field


def _stage_options(stage: Stage) -> dict[str, Any]:
    return {_option_name(field.name): getattr(stage, field.name) for field in fields(stage)}


def _refuse_unused(options: Mapping[str, Any], accepted: list[str], what: str) -> None:
    if unused := [name for name in options if name not in accepted]:
        raise TypeError(f"{what} has no option {unused[0]}; it has {', '.join(accepted) or 'none'}")


def _op(name: str, options: Mapping[str, Any]) -> Recipe:
    if name not in _OPS:
        raise ValueError(f"{name!r} is not an op; choose from {', '.join(_OPS)}")
    defaults = _defaults(name)
    _refuse_unused(options, list(defaults), name)
    if (out_dtype := options.get("out_dtype")) is not None:
        options = {**options, "out_dtype": checks.requested_dtype(out_dtype, "out_dtype").name}
    return Recipe(name, {**defaults, **options})


def _chain(names: list[str], options: Mapping[str, Any]) -> Recipe:
    """An option goes to every stage that has it."""
    chain = []
    accepted: list[str] = []
    for name in names:
        if name not in _STAGES:
            raise ValueError(f"{name!r} is not a stage of a chain; use {', '.join(_STAGES)}")
        own = {_option_name(field.name): field.name for field in fields(_STAGES[name])}
        accepted += own
        chain.append(_STAGES[name](**{own[key]: options[key] for key in own if key in options}))
    _refuse_unused(options, list(dict.fromkeys(accepted)), "+".join(names))
    return Recipe("fused", {}, fuse.Pipeline(*chain).stages)
