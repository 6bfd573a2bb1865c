"""The public functions for Dask arrays. Each checks its arguments now, and computes nothing.

Only the axes that an op works along are rechunked, and each chunk goes through the NumPy kernel.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask.array
import numpy as np
from dask.base import tokenize
from dask.delayed import delayed

from .ops import checks
from .ops.arrays import Array, as_array
from .ops.declarations import OPS
from .ops.fuse import Pipeline, bound
from .ops.operation import Options
from .ops.stages import Linear, Stage, parameters_of
from .ops.weights import QuantizedWeight
from .runtime.plan import Problem, Spec

# Dask's own annotations are incomplete.
_da: Any = dask.array


def _refuse_out(out: Any) -> None:
    if out is not None:
        raise TypeError("out cannot be used with Dask arrays; pass the result to dask.array.store")


def _lazy(x: Any, name: str) -> Any:
    if not isinstance(x, _da.Array):
        return _da.from_array(as_array(x, name))
    # This refuses masked and sparse chunks.
    as_array(x._meta, name)
    return x


def _spec(x: Any, *axes: Any) -> Spec:
    """Sizes may be unknown, as after a boolean index, except along `axes`."""
    for axis in axes if x.ndim else ():
        if math.isnan(x.shape[checks.axis_index(axis, x.ndim)]):
            raise ValueError(f"the length of axis {axis} is unknown; call compute_chunk_sizes()")
    return Spec(tuple(1 if math.isnan(size) else size for size in x.shape), x.dtype)


def _copied(arrays: dict[str, Any]) -> dict[str, Array | None]:
    """So that a change before the graph runs does not alter the result."""
    return {name: a if a is None else as_array(a, name).copy() for name, a in arrays.items()}


def _cut_at_multiples(x: Any, axis: int, grain: int | None) -> Any:
    """Move each boundary along `axis` back to a multiple of `grain`. None leaves no boundary."""
    if not x.ndim:
        return x
    length = x.shape[axis]
    inner = (end // grain * grain for end in accumulate(x.chunks[axis])) if grain else ()
    sizes = tuple(end - start for start, end in pairwise(sorted({0, *inner, length})))
    return x.rechunk({axis % x.ndim: sizes or (0,)})


def _empty(spec: Spec) -> Array:
    return np.empty((0,) * len(spec.shape), spec.dtype)


def _result_chunks(x: Any, result: Spec) -> tuple[tuple[int, ...], ...]:
    """The chunks of `x`, scaled along the axes whose length the op changes."""
    chunks = []
    for sizes, before, after in zip(x.chunks, _spec(x).shape, result.shape, strict=True):
        if before != after:
            sizes = tuple(size * after // before for size in sizes) if before else (after,)
        chunks.append(sizes)
    return tuple(chunks)


def _map(name: str, function: Callable[..., Any], problem: Problem, *inputs: Any) -> Any:
    """The result of `function` on each chunk, or a tuple where it has several."""
    first, specs = inputs[0], list(problem.outputs.values())
    forms = [{"chunks": _result_chunks(first, spec), "meta": _empty(spec)} for spec in specs]
    if len(specs) == 1:
        return _da.map_blocks(function, *inputs, token=name, **forms[0])
    # Each chunk of this array is a tuple, so the kernel runs once for all its results.
    axes = tuple(range(first.ndim))
    operands = [item for x in inputs for item in (x, axes)]
    tuples = _da.blockwise(
        function, axes, *operands, token=name, meta=_empty(specs[0]), align_arrays=False
    )
    return tuple(
        _da.map_blocks(operator.getitem, tuples, index, token=f"{name}-{part}", **form)
        for index, (part, form) in enumerate(zip(problem.outputs, forms, strict=True))
    )


def _chunked(
    given: Sequence[Any], inputs: Sequence[Any], axes: Sequence[int], grain: int | None
) -> list[Any]:
    """The first input cut as the op needs, and the others to match.

    `given` are the inputs before they were made lazy. Only a caller's own chunks are kept.
    """
    first, *others = inputs
    if not isinstance(given[0], _da.Array):
        first = first.rechunk(others[0].chunks)
    for axis in axes:
        first = _cut_at_multiples(first, axis, grain)
    return [first, *(x.rechunk(_result_chunks(first, _spec(x))) for x in others)]


def _op_on_chunks(name: str, keywords: dict[str, Any], *chunks: Array) -> Any:
    """A task holds the op's name, since compiled code cannot be sent to a worker."""
    return OPS[name].bind(**keywords)(*chunks)


def _pipeline_on_chunks(pipeline: Pipeline, *chunks: Array) -> Any:
    return bound(pipeline)(*chunks)


def run(name: str, options: Options, out: Any, *arrays: Any) -> Any:
    _refuse_out(out)
    op = OPS[name]
    given, parameters = arrays[: len(op.inputs)], arrays[len(op.inputs) :]
    inputs = list(map(_lazy, given, op.operation.input_names))
    keywords = dict(zip(op.options + op.parameters, options + parameters, strict=True))
    keywords |= _copied({n: keywords[n] for n, k in op.keywords.items() if k.kind == "array"})
    axes = [] if op.order else op.axes(**keywords)
    # The planner has the better message for more axes than there are.
    known = axes if len(axes) <= inputs[0].ndim else []
    problem = op.bind(**keywords).problem(*(_spec(x, *known) for x in inputs))
    function = partial(_op_on_chunks, name, keywords)
    if op.order:
        (x,) = inputs
        before, after = tuple(range(x.ndim)), tuple(op.order(x.ndim, *options))
        return _da.blockwise(function, after, x, before, token=name, meta=_empty(_spec(x)))
    return _map(name, function, problem, *_chunked(given, inputs, axes, op.grain(**keywords)))


run_afresh = run


def run_pipeline(pipeline: Pipeline, given: Sequence[Any], out: Any) -> Any:
    _refuse_out(out)
    pipeline = Pipeline(*(replace(s, **_copied(_arrays_of(s))) for s in pipeline.stages))
    inputs = list(map(_lazy, given, bound(pipeline).operation.input_names))
    problem = bound(pipeline).problem(*(_spec(x, -1) for x in inputs))
    inputs = _chunked(given, inputs, [-1], None)
    if isinstance(pipeline.stages[-1], Linear):
        return _multiplied(pipeline, inputs)
    return _map("pipeline", partial(_pipeline_on_chunks, pipeline), problem, *inputs)


def run_linear(x: Any, w: QuantizedWeight, bias: Any, out: Any) -> Any:
    return run_pipeline(Pipeline(Linear(weight=w, bias=bias)), [x], out)


def _arrays_of(stage: Stage) -> dict[str, Any]:
    return {"bias": stage.bias} if isinstance(stage, Linear) else parameters_of(stage)


def _multiplied(pipeline: Pipeline, inputs: Sequence[Any]) -> Any:
    no_rows = pipeline(*(np.empty((0, x.shape[-1]), x.dtype) for x in inputs))
    chunks = (*inputs[0].chunks[:-1], no_rows.shape[-1:])
    meta = np.empty((0,) * len(chunks), no_rows.dtype)
    # With a key of its own, the weight goes to each worker once, and not with every task.
    shared = delayed(pipeline, name=f"weight-{tokenize(pipeline)}", traverse=False)
    return _da.map_blocks(
        Pipeline.__call__, shared, *inputs, token="linear", chunks=chunks, meta=meta
    )
