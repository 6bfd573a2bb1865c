"""Each operator's checks and the shapes of its results, for tensors that may have no data.

The planners check a symbolic size at its example value, so that they add no guard and any size can
stay dynamic. The kernel checks the real size when it runs.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.operation import Operation, Options
from ..runtime.plan import Spec
from . import product
from .chains import described
from .internals import is_jit_tracing
from .schemas import OP_SCHEMAS, OpSchema
from .views import numpy_dtype, torch_dtype


class Result(NamedTuple):
    shape: Sequence[Any]
    dtype: torch.dtype


def example(value: Any) -> Any:
    """`value` without symbols. A size that depends on data becomes 0, which every op accepts."""
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) is int else example(item) for item in value])
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value.node.hint or 0
    # The JIT tracer's sizes are tensors.
    return int(value) if isinstance(value, Tensor) and is_jit_tracing() else value


def _spec(x: Any) -> Spec:
    return Spec(example(x.shape), numpy_dtype(x.dtype) if isinstance(x, Tensor) else x.dtype)


@lru_cache(maxsize=1024, typed=True)
def _planned_dtypes(operation: Operation, *specs_and_options: Any) -> list[torch.dtype]:
    outputs = operation.planner(*specs_and_options).outputs
    return [torch_dtype(spec.dtype) for spec in outputs.values()]


def _dtypes(operation: Operation, options: Options, *inputs: Any) -> list[torch.dtype]:
    """The results' dtypes, once the planner has accepted the call."""
    arguments = (*(None if x is None else _spec(x) for x in inputs), *options)
    try:
        hash(arguments)
    except TypeError:
        return _planned_dtypes.__wrapped__(operation, *arguments)
    return _planned_dtypes(operation, *arguments)


def _stand_in(base: Tensor | None) -> bytes | None:
    """Entries for a base matrix that cannot be read yet. Only their number matters."""
    if base is None:
        return None
    shape = example(base.shape)
    if len(shape) != 2 or not shape[0] == shape[1] > 0:
        raise ValueError(f"base has shape {shape}; it must be square, and not empty")
    return bytes(shape[0] * shape[1])


def _permuted(order: Callable[..., list[int]], x: Tensor, *options: Any) -> list[Result]:
    return [Result([x.shape[axis] for axis in order(x.ndim, *options)], x.dtype)]


def _planned(schema: OpSchema, *arguments: Any) -> list[Result]:
    op, shape = schema.op, arguments[0].shape
    options, arrays = schema.split(arguments)
    options = example(options)
    dtypes = _dtypes(op.operation, options, *arrays)
    if op.shapes is None:
        return [Result(shape, dtypes[0])]
    return list(
        map(Result, op.shapes(shape, **dict(zip(op.options, options, strict=True))), dtypes)
    )


def _hadamard(schema: OpSchema, *arguments: Any) -> list[Result]:
    *leading, signs, block, base = arguments
    if signs is not None and signs.ndim != 1:
        raise ValueError(f"signs has shape {example(signs.shape)}; it must be a vector")
    return _planned(schema, *leading, signs, block, _stand_in(base))


def fused(x: Tensor, up: Tensor | None, parameters: Sequence[Tensor], stages: str) -> list[Result]:
    chain = described(stages)
    dtypes = _dtypes(chain.runner.operation, (), *chain.operands(x, up, parameters))
    shapes: list[Sequence[Any]] = [x.shape]
    for rule in chain.shape_rules:
        shapes = rule(shapes[0])
    return list(map(Result, shapes, dtypes))


def _linear(x: Tensor, *arguments: Any) -> list[Result]:
    *packed, signs, bias, bits, width, block = arguments
    rows, columns = example(product.rows_and_columns(packed[0], packed[2]))
    _dtypes(product.ROUNDING.operation, (width, columns, block), x, signs)
    # Of the tokens, the product's planner reads only the leading axes, which `x` shares.
    options = rows, columns, bits, numpy_dtype(x.dtype)
    (dtype,) = _dtypes(product.MULTIPLYING.operation, options, x, *packed, bias)
    return [Result([*x.shape[:-1], packed[2].shape[0]], dtype)]


def results_of(name: str) -> Callable[..., list[Result]]:
    """A function of the operator's arguments."""
    if (schema := OP_SCHEMAS.get(name)) is None:
        return _linear if name == "linear" else fused
    if schema.op.order:
        return partial(_permuted, schema.op.order)
    return partial(_hadamard if schema.op.name == "hadamard" else _planned, schema)
