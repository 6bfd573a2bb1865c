"""Layer norm and RMS norm."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from ..kernels.norms import Norm
from ..kernels.row_pairs import LENGTH_MULTIPLE
from ..kernels.row_teams import TEAM
from ..kernels.short_norms import ShortNorms
from ..runtime.plan import Problem, Spec
from . import checks
from .backends import backend_for
from .declarations import Op, Shape
from .operation import Operation
from .plans import current_target
from .rows import Step, is_streamed, rows_problem

LAYER_NORM_EPS, RMS_NORM_EPS = 1e-5, 1e-6
# For each element size, the longest rows that gain from being measured in batches. They are too
# short to be streamed, or to be checked for outliers.
_LONGEST_BATCHED = {2: 384, 4: 128}


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Any = None,
    bias: Any = None,
    eps: float = LAYER_NORM_EPS,
    *,
    out: Any = None,
) -> Any:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the trailing `normalized_shape`.

    None means the last axis. The variance is the biased one.
    """
    if type(normalized_shape) is list:
        normalized_shape = tuple(normalized_shape)
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("layer_norm", (normalized_shape, eps), out, x, weight, bias)
    return LAYER_NORM.call((normalized_shape, eps), out, x, weight, bias)


def native_layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int] | None,
    weight: Any = None,
    bias: Any = None,
    eps: float = LAYER_NORM_EPS,
    *,
    out: Any = None,
) -> Any:
    """`layer_norm` with its statistics: (y, mean, rstd). `out` is a tuple of three."""
    if type(normalized_shape) is list:
        normalized_shape = tuple(normalized_shape)
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("native_layer_norm", (normalized_shape, eps), out, x, weight, bias)
    return NATIVE_LAYER_NORM.call((normalized_shape, eps), out, x, weight, bias)


def rms_norm(x: Any, weight: Any = None, eps: float = RMS_NORM_EPS, *, out: Any = None) -> Any:
    """x / sqrt(mean(x²) + eps) * weight, over the last axis."""
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("rms_norm", (eps,), out, x, weight)
    return RMS_NORM.call((eps,), out, x, weight)


def checked_eps(eps: float) -> float:
    eps = checks.real(eps, "eps")
    if not math.isfinite(eps):
        raise ValueError(f"eps must be finite, not {eps}")
    return eps


def as_sizes(normalized_shape: Any) -> tuple[int, ...]:
    is_sequence = isinstance(normalized_shape, Sequence) or np.ndim(normalized_shape) > 0
    given = normalized_shape if is_sequence else [normalized_shape]
    return tuple(checks.integer(size, "normalized_shape") for size in given)


def normalized_sizes(normalized_shape: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The trailing sizes of `shape` that are normalised."""
    if normalized_shape is None:
        return (checks.last_axis(shape),)
    sizes = as_sizes(normalized_shape)
    if not sizes or shape[-len(sizes) :] != sizes:
        raise ValueError(
            f"normalized_shape is {sizes}; "
            f"it must be one or more trailing sizes of x's shape, {shape}"
        )
    return sizes


def norm_step(sizes: tuple[int, ...], eps: float, *, centres: bool, **given: Spec | None) -> Step:
    """`given` holds "weight", and "bias" too for a layer norm."""
    parameters: dict[str, Spec | None] = dict.fromkeys(given)
    for name, spec in given.items():
        if spec is not None:
            if spec.shape != sizes:
                raise ValueError(f"{name} has shape {spec.shape}; it must have shape {sizes}")
            parameters[name] = Spec(sizes, checks.float_dtype(spec.dtype, name))
    elements = {name: checks.element_of(spec.dtype) for name, spec in parameters.items() if spec}
    tuning = current_target().tuning
    length, shortest = math.prod(sizes), tuning.shortest_paired_norm or math.inf
    stage = Norm(centres, elements.get("weight"), elements.get("bias"))
    if elements and length >= shortest and length % LENGTH_MULTIPLE == 0:
        in_teams = tuning.writes_norms_in_teams and length % (TEAM * LENGTH_MULTIPLE) == 0
        stage = replace(stage, writes="in teams" if in_teams else "in pairs")
    return Step(stage, {"eps": checked_eps(eps)}, parameters)


def _with_statistics(step: Step, x: Spec, normalized_axes: int) -> Step:
    has_float32 = any(spec and spec.dtype == checks.FLOAT32 for spec in step.parameters.values())
    dtype = checks.FLOAT32 if x.dtype.itemsize == 2 and has_float32 else x.dtype
    spec = Spec(x.shape[:-normalized_axes] + (1,) * normalized_axes, dtype)
    assert isinstance(step.stage, Norm)
    stage = replace(step.stage, statistics=checks.element_of(dtype))
    return replace(step, stage=stage, side_outputs={"mean": spec, "rstd": spec})


def _norm_problem(step: Step, x: Spec, sizes: tuple[int, ...]) -> Problem:
    batch, length, tuning = x.shape[: -len(sizes)], math.prod(sizes), current_target().tuning
    size, moved = x.dtype.itemsize, 2 * x.nbytes
    is_long = length * size >= (tuning.shortest_aligned_norm_bytes or math.inf)
    is_far = moved > tuning.near_bytes
    if tuning.streams_as_it_computes or size == 2:
        is_far = is_streamed(moved, length * size, size)
    if is_long and is_far and (size > 2 or tuning.aligns_half_norms):
        assert isinstance(step.stage, Norm)
        evicts = length >= (tuning.shortest_paired_norm or math.inf)
        step = replace(step, stage=replace(step.stage, writes="aligned", evicts_parameters=evicts))
    problem = rows_problem(
        [step], [x], x, rows=math.prod(batch), length=length, batch_axes=range(len(batch))
    )
    if x.size and length <= _LONGEST_BATCHED.get(size, 0):
        assert isinstance(step.stage, Norm)
        kernel = ShortNorms(step.stage, checks.element_of(x.dtype))
        return replace(problem, turns=[replace(problem, kernel=kernel)])
    return problem


def _plan_layer_norm(
    x: Spec,
    weight: Spec | None,
    bias: Spec | None,
    normalized_shape: Any,
    eps: float,
    *,
    statistics: bool = False,
) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    sizes = normalized_sizes(normalized_shape, x.shape)
    step = norm_step(sizes, eps, centres=True, weight=weight, bias=bias)
    return _norm_problem(_with_statistics(step, x, len(sizes)) if statistics else step, x, sizes)


def _plan_rms_norm(x: Spec, weight: Spec | None, eps: float) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    sizes = normalized_sizes(None, x.shape)
    return _norm_problem(norm_step(sizes, eps, centres=False, weight=weight), x, sizes)


LAYER_NORM = Operation(_plan_layer_norm, "x", "weight?", "bias?")
NATIVE_LAYER_NORM = Operation(partial(_plan_layer_norm, statistics=True), "x", "weight?", "bias?")
RMS_NORM = Operation(_plan_rms_norm, "x", "weight?")


def _normalized_axes(normalized_shape: Any, **_: Any) -> range:
    return range(-1 if normalized_shape is None else -len(as_sizes(normalized_shape)), 0)


def _shapes_with_statistics(shape: Shape, **keywords: Any) -> list[Shape]:
    count = len(_normalized_axes(**keywords))
    statistics = (*shape[:-count], *[1] * count)
    return [shape, statistics, statistics]


Op(
    layer_norm,
    LAYER_NORM,
    "y = (x - mean) / sqrt(variance + eps) * weight + bias.",
    axes=_normalized_axes,
)
Op(
    native_layer_norm,
    NATIVE_LAYER_NORM,
    "y = (x - mean) * rstd * weight + bias; rstd = 1 / sqrt(variance + eps).",
    outputs=("out", "mean", "rstd"),
    axes=_normalized_axes,
    shapes=_shapes_with_statistics,
)
Op(rms_norm, RMS_NORM, "y = x / sqrt(mean of x * x + eps) * weight.")
