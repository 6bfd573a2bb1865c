"""Copies with the axes in another order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy import ndarray

from ..runtime.plan import Plan, Problem, Spec
from . import checks
from .arrays import Array, may_overlap
from .backends import backend_for
from .declarations import Op
from .layout import ITEM_SIZES, contiguous_strides, copy_into, copy_problem
from .operation import Operation, Options


def transpose_copy(x: Any, axis0: int, axis1: int, *, out: Any = None) -> Any:
    """A C-contiguous copy of `x` with two axes swapped."""
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("transpose_copy", (axis0, axis1), out, x)
    return TRANSPOSE_COPY.call((axis0, axis1), out, x)


def t_copy(x: Any, *, out: Any = None) -> Any:
    """A C-contiguous copy of a matrix's transpose. Ranks 0 and 1 are just copied."""
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("t_copy", (), out, x)
    return T_COPY.call((), out, x)


def permute_copy(x: Any, axes: Sequence[int], *, out: Any = None) -> Any:
    """A C-contiguous copy of `x` whose axis i is axis `axes[i]` of `x`."""
    try:
        options = (tuple(axes),)
    except TypeError:
        raise TypeError(f"axes must be a sequence of integers, not {axes!r}") from None
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("permute_copy", options, out, x)
    return PERMUTE_COPY.call(options, out, x)


def swapped_axes(rank: int, axis0: int, axis1: int) -> list[int]:
    first, second = checks.axis_index(axis0, rank, "axis0"), checks.axis_index(axis1, rank, "axis1")
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


def matrix_axes(rank: int) -> list[int]:
    if rank > 2:
        raise ValueError(f"x has {rank} axes, and t_copy takes at most 2; use transpose_copy")
    return list(reversed(range(rank)))


def permuted_axes(rank: int, axes: Sequence[int]) -> list[int]:
    order = [checks.axis_index(axis, rank, "axes") for axis in axes]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"axes is {tuple(axes)}; it must name each of x's {rank} axes once")
    return order


def _plan(axes_for: Callable[..., list[int]], x: Spec, *options: Any) -> Problem:
    if x.dtype.hasobject or x.dtype.itemsize not in ITEM_SIZES or x.dtype.kind == "T":
        raise TypeError(
            f"x has dtype {x.dtype}; it must have 1, 2, 4, 8 or 16 bytes and hold no Python objects"
        )
    axes = axes_for(len(x.shape), *options)
    out, strides = Spec(tuple(x.shape[axis] for axis in axes), x.dtype), contiguous_strides(x)
    return copy_problem(x, out, [strides[axis] for axis in axes], contiguous_strides(out))


class _Permutation(Operation):
    """The kernel takes any strides, so nothing is staged."""

    def __init__(self, axes_for: Callable[..., list[int]]) -> None:
        super().__init__(partial(_plan, axes_for), "x")
        self._axes_for = axes_for

    def run_strided(
        self, plan: Plan, options: Options, inputs: Sequence[Array | None], outputs: Sequence[Array]
    ) -> None:
        (x,), (out,) = inputs, outputs
        assert x is not None
        if may_overlap(x, out):
            x = x.copy(order="K")
        copy_into(out, x.transpose(self._axes_for(x.ndim, *options)))


TRANSPOSE_COPY = _Permutation(swapped_axes)
T_COPY = _Permutation(matrix_axes)
PERMUTE_COPY = _Permutation(permuted_axes)

Op(transpose_copy, TRANSPOSE_COPY, "A copy with two axes swapped.", order=swapped_axes)
Op(t_copy, T_COPY, "A copy of a matrix's transpose.", order=matrix_axes)
Op(permute_copy, PERMUTE_COPY, "A copy with the axes in another order.", order=permuted_axes)
