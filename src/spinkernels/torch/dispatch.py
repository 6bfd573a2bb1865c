"""Calling an operator with a public function's arguments, which nothing has checked yet.

Dynamo traces this module, so what it cannot follow is kept behind `is_dynamo_compiling`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..ops.arrays import spec_of
from ..ops.operation import outputs_for
from .eager import is_bare, is_plain
from .internals import is_observed, without_gradient
from .operators import OPERATORS, Operator, tensors_in
from .schemas import respelt
from .views import require_dense, tensor_of, view_of


def call(name: str, out: Any, *arguments: Any) -> Any:
    """`arguments` follow the operator's schema. `out` is None, or has the form of the result."""
    operator = OPERATORS[name]
    outs = checked_outs(out, len(operator.outputs))
    tensors = tensors_in([arguments[index] for index, _, _ in operator.operands])
    if not is_observed() and all(map(is_bare, tensors + outs)):
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors + outs)):
            return operator.on_cpu(*arguments, out=out)
        if operator.function and out is None:
            return _with_gradient(operator, without_gradient(operator.on_cpu, arguments), arguments)

    device, given = tensors[0].device, list(arguments)
    for index, argument, kind in operator.operands:
        given[index] = _operand(given[index], argument, kind, device)
    if not is_dynamo_compiling():
        # The dispatcher would accept some bad options, and raise its own errors for others.
        operator.results(*given)
    if outs and torch.is_grad_enabled():
        # The backward pass may need an input that is about to be overwritten.
        given = [a.clone() if any(a is y for y in outs) else a for a in given]
    for index, kind in operator.options:
        given[index] = respelt(given[index], kind, given[0])
    result = operator.overload(*given)
    if out is None:
        return result
    write_outs(operator, outs, tensors_in([result]))
    return out


def _with_gradient(operator: Operator, result: Any, arguments: Sequence[Any]) -> Any:
    """Join a kernel's result to the graph. The dispatcher would cost more than a small kernel."""
    given = list(arguments)
    for index, name, _ in operator.operands:
        if given[index] is not None and not isinstance(given[index], Tensor):
            given[index] = tensor_of(given[index], name, torch.device("cpu"))
    # The caller may change a list or an array before the backward pass.
    for index, kind in operator.options:
        given[index] = respelt(given[index], kind, given[0])
    options, tensors = operator.schema.options_and_tensors(given)
    return operator.apply_unobserved(lambda *_: result, options, *tensors)


def checked_outs(out: Any, count: int) -> list[Tensor]:
    if out is None:
        return []
    if count > 1 and not (isinstance(out, tuple | list) and len(out) == count):
        raise TypeError(f"out must be a tuple of {count} tensors, one for each result")
    outs = list(out) if count > 1 else [out]
    for y in outs:
        if not isinstance(y, Tensor):
            raise TypeError(f"out must be a tensor, like the result, not {type(y).__name__}")
        require_dense(y, "out")
        if y.requires_grad and y.is_leaf and torch.is_grad_enabled():
            raise ValueError("out is a leaf that requires grad; write to it under torch.no_grad()")
        if not is_dynamo_compiling() and y.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError(
                "out is an inference tensor, so it is read-only outside inference mode"
            )
    return outs


def _operand(value: Any, name: str, kind: str, device: torch.device) -> Any:
    if kind == "Tensor[]":
        return [_operand(item, "a stage's parameter", "Tensor", device) for item in value]
    if value is None and kind == "Tensor?":
        return value
    if not isinstance(value, Tensor):
        return tensor_of(value, name, device)
    require_dense(value, name)
    if value.device != device:
        raise TypeError(f"{name} is on {value.device}, but another input is on {device}")
    return value


def write_outs(operator: Operator, outs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    for name, out, y in zip(operator.outputs, outs, results, strict=True):
        if out.dtype != y.dtype or out.device != y.device:
            raise TypeError(
                f"{name} is {out.dtype} on {out.device}, but the result is {y.dtype} on {y.device}"
            )
        if out.shape != y.shape:
            raise ValueError(
                f"{name} has shape {tuple(out.shape)}, but the result has shape {tuple(y.shape)}"
            )
        if any(step == 0 and size > 1 for size, step in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"{name} overlaps itself; each element needs its own memory")
    if not is_observed() and all(is_plain(out.detach()) for out in outs):
        # With addresses to go by, subtler overlaps can be found too.
        views = [view_of(out, "out") for out in outs]
        outputs_for(views if len(views) > 1 else views[0], list(map(spec_of, views)))
    for out, y in zip(outs, results, strict=True):
        out.copy_(y)
