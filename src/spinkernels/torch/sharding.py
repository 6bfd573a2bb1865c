"""The operators on `DTensor`s: each rank runs the kernel on its own rows.

A shard stays where the op can be cut along its axis, and is gathered otherwise. This runs below
autograd, whose rules then work on `DTensor`s as they do on any tensor.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.declarations import OPS
from .schemas import OP_SCHEMAS

MODULE = "torch.distributed.tensor"
# The arguments that hold rows. Any other tensor is a parameter that every rank needs whole.
_ROWS = {name for op in OPS.values() for name in op.inputs}
_ALONG_THE_LAST_AXIS = ("fused", "fused_quantize", "linear")


def _each_tensor(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_each_tensor(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def alike(arguments: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
    """Beside a `DTensor` among the `operands`, a plain tensor counts as the same on every rank."""
    kind = getattr(sys.modules.get(MODULE), "DTensor", None)
    if kind is None or not (meshes := [x.device_mesh for x in operands if isinstance(x, kind)]):
        return arguments

    def distributed(x: Tensor) -> Any:
        return x if isinstance(x, kind) else kind.from_local(x, meshes[0])

    return [_each_tensor(distributed, argument) for argument in arguments]


def _kept_axes(name: str, names: Sequence[str], arguments: Sequence[Any]) -> dict[int, int]:
    """The axes along which the rows can be cut, each with its place in the results."""
    rank = arguments[0].ndim
    along = [-1] if name in _ALONG_THE_LAST_AXIS else range(rank)
    if schema := OP_SCHEMAS.get(name):
        if schema.op.order:
            return {old: new for new, old in enumerate(schema.op.order(rank, *arguments[1:]))}
        keywords = dict(zip(names, arguments, strict=True))
        along = list(schema.op.axes(**{key: keywords[key] for key in schema.op.keywords}))
    return {axis: axis for axis in range(rank) if axis not in along and axis - rank not in along}


def run(tensors: Any, operator: Any, arguments: Sequence[Any], operands: Sequence[Any]) -> Any:
    """The results, as a list. `tensors` is MODULE, and `operands` are the arguments' tensors."""
    results, arguments = operator.results(*arguments), alike(arguments, operands)
    kept, mesh = _kept_axes(operator.name, operator.names, arguments), arguments[0].device_mesh
    whole = [tensors.Replicate()] * mesh.ndim
    cut = [
        place if type(place) is tensors.Shard and place.dim in kept else tensors.Replicate()
        for place in arguments[0].placements
    ]

    def local(placements: Sequence[Any], x: Any) -> Any:
        piece = x.redistribute(mesh, placements).to_local()
        # A gathered tensor may still be on its way.
        return piece.wait() if hasattr(piece, "wait") else piece

    with torch.no_grad():
        pieces = operator.overload(
            *(
                _each_tensor(partial(local, cut if name in _ROWS else whole), argument)
                for name, argument in zip(operator.names, arguments, strict=True)
            )
        )
    placed = [tensors.Shard(kept[place.dim]) if place.is_shard() else place for place in cut]
    shapes = [torch.Size(result.shape) for result in results]
    return [
        tensors.DTensor.from_local(y, mesh, placed, shape=shape, stride=_strides(shape))
        for y, shape in zip(pieces if len(shapes) > 1 else [pieces], shapes, strict=True)
    ]


def _strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
