"""The operators under `torch.vmap`: the mapped axis becomes one more leading axis of the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops.declarations import OPS
from . import shapes
from .schemas import NAMESPACE

# The arguments that hold rows. Any other tensor is a parameter that all the rows share.
_ROWS = {name for op in OPS.values() for name in op.inputs}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _leading(size: int, value: Any, axis: int | None) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)


def _each(function: Callable[[Tensor, int], Tensor], arguments: Any, axes: Any) -> list[Any]:
    """`arguments`, with `function` applied to each mapped tensor and its axis."""
    return [
        _each(function, value, axis)
        if isinstance(axis, list | tuple)
        else (value if axis is None else function(value, axis))
        for value, axis in zip(arguments, axes, strict=True)
    ]


def _blank_sample(x: Tensor, axis: int) -> Tensor:
    return x.new_empty(()).expand(x.movedim(axis, 0).shape[1:])


def batched(
    name: str, names: Sequence[str], size: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> list[Tensor]:
    """The results, with the mapped axis first. `axes` says where each argument has it."""
    operators = getattr(torch.ops, NAMESPACE)
    samples = _each(_blank_sample, arguments, axes)
    # One sample must be a valid call, or its axes could be taken for the mapped one.
    results = shapes.results_of(name)(*samples)
    if size == 0:
        return [arguments[0].new_empty((0, *shape), dtype=dtype) for shape, dtype in results]
    shared = [axis for argument, axis in zip(names, axes, strict=True) if argument not in _ROWS]
    if any(axis is not None for each in shared for axis in _listed(each)):
        return _one_by_one(getattr(operators, name), size, axes, arguments)

    call = {
        argument: _leading(size, value, axis) if argument in _ROWS else value
        for argument, value, axis in zip(names, arguments, axes, strict=True)
    }
    rank = samples[0].ndim
    if name in OPS and (new_order := OPS[name].order):
        order = new_order(rank, *arguments[1:])
        return [operators.permute_copy(call["x"], [0, *(axis + 1 for axis in order)])]
    if "axis" in call:
        call["axis"] = call["axis"] % max(rank, 1) + 1
        call["x"] = call["x"] if rank else call["x"].unsqueeze(1)
    outputs = _listed(getattr(operators, name)(*call.values()))
    return [y.reshape(size, *result.shape) for y, result in zip(outputs, results, strict=True)]


def _one_by_one(
    operator: Callable[..., Any], size: int, axes: Sequence[Any], arguments: Sequence[Any]
) -> list[Tensor]:
    """A kernel takes one set of parameters, so samples with their own need a call each."""

    def sample(index: int) -> list[Any]:
        return _listed(operator(*_each(lambda x, a: x.select(a, index), arguments, axes)))

    return [torch.stack(outputs) for outputs in zip(*map(sample, range(size)), strict=True)]
