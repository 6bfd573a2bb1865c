"""The backend for tensors, as `ops/backends.py` describes it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..ops.backends import constant_when_traced
from ..ops.fuse import Pipeline, bound, float_dtype
from ..ops.operation import Options
from ..ops.stages import GLU, Linear, Quantize
from ..ops.weights import QuantizedWeight
from . import product
from .chains import describe, learned_parameters
from .cpu import RUNNERS
from .decompositions import compute_dtype
from .dispatch import call, checked_outs, write_outs
from .eager import PLAIN_TYPES, Runner, are_plain
from .internals import is_observed
from .operators import OPERATORS, tensors_in
from .schemas import OP_SCHEMAS
from .views import numpy_dtype, requested_dtype, shared_tensor, tensor_of

_NARROW_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# Each with its pipeline's parameters.
_pipeline_runners: WeakKeyDictionary[Pipeline, tuple[Runner, Sequence[Any]]] = WeakKeyDictionary()


def run(name: str, options: Options, out: Any, *inputs: Any) -> Any:
    """It first tries to repeat an earlier call, which skips every check and the dispatcher."""
    if not is_observed():
        repeat = RUNNERS[name].repeat_unobserved
        if out is None and is_grad_enabled() and _learns(inputs) and OPERATORS[name].function:
            result = OPERATORS[name].apply_unobserved(repeat, options, *inputs)
        else:
            result = repeat(options, out, *inputs)
        if result is not None:
            return result
    return run_afresh(name, options, out, *inputs)


def _learns(inputs: Sequence[Any]) -> bool:
    """Whether one needs a gradient, and all are fit to be given to an autograd function."""
    learns = False
    for x in inputs:
        if type(x) in PLAIN_TYPES and x.is_cpu and not x.is_nested:
            learns |= x.requires_grad
        elif x is not None:
            return False
    return learns


def run_afresh(name: str, options: Options, out: Any, *inputs: Any) -> Any:
    given = (*options, *inputs)
    # Dynamo traces this, and cannot follow a `picker`.
    return call(name, out, *[given[index] for index in OP_SCHEMAS[name].places])


def _runner_and_operands(pipeline: Pipeline, inputs: Sequence[Any]) -> tuple[Runner, Sequence[Any]]:
    if (known := _pipeline_runners.get(pipeline)) is None:
        whole = bound(pipeline)
        known = _pipeline_runners[pipeline] = Runner(whole.operation), whole.parameters
    return known[0], (*inputs, *known[1])


def run_pipeline(pipeline: Pipeline, inputs: Sequence[Any], out: Any) -> Any:
    if isinstance(last := pipeline.stages[-1], Linear):
        return _run_into_linear(pipeline, last, inputs, out)
    quantizes = isinstance(last, Quantize)
    if not is_dynamo_compiling():
        runner, operands = _runner_and_operands(pipeline, inputs)
        if (result := runner.repeat((), out, *operands)) is not None:
            return result
        outs = checked_outs(out, 2 if quantizes else 1)
        if are_plain(tensors_in([operands, outs])):
            return runner.run((), out, *operands)
    name, up = "fused_quantize" if quantizes else "fused", inputs[1] if len(inputs) > 1 else None
    return call(name, out, inputs[0], up, learned_parameters(pipeline), describe(pipeline))


def run_linear(x: Tensor, w: QuantizedWeight, bias: Any, out: Any) -> Any:
    (rows, width), (columns, block, _) = w.shape, w.basis
    if not is_observed():
        form = rows, columns, w.bits, width, block
        if (result := product.repeat(form, out, x, *w.packed, w.signs, bias)) is not None:
            return result
        if are_plain(tensors_in([x, bias, checked_outs(out, 1)])):
            return product.on_cpu(x, *w.packed, w.signs, bias, w.bits, width, block, out=out)
    packed = [shared_tensor(array, "w", x.device) for array in w.packed]
    signs = None if block is None else _signs(w, x.device)
    return call("linear", out, x, *packed, signs, bias, w.bits, width, block)


def _signs(w: QuantizedWeight, device: torch.device) -> Tensor:
    # A compiled graph can hold only one tensor from each constant function, but any lists.
    entries = _listed_signs(w) if is_dynamo_compiling() else w.signs
    return torch.tensor(entries, dtype=torch.float32, device=device)


@constant_when_traced
def _listed_signs(w: QuantizedWeight) -> Any:
    return np.asarray(w.signs).tolist()


def _run_into_linear(pipeline: Pipeline, last: Linear, inputs: Sequence[Any], out: Any) -> Any:
    w, bias, first = last.weight, last.bias, pipeline.stages[0]
    if len(pipeline.stages) == 1:
        return run_linear(inputs[0], w, bias, out)
    outs = checked_outs(out, 1)
    if not is_dynamo_compiling():
        runner, operands = _runner_and_operands(pipeline, inputs)
        if are_plain(tensors_in([operands, bias, outs])):
            tokens = runner.run((), None, *operands)
            dtypes = [
                numpy_dtype(x.dtype) if isinstance(x, Tensor) else np.asarray(x).dtype
                for x in inputs
            ]
            options = len(w), w.basis.columns, w.bits, float_dtype(first, dtypes)
            return product.MULTIPLYING.run(options, out, tokens, *w.packed, bias)

    device = tensors_in(inputs)[0].device
    rows = [x if isinstance(x, Tensor) else tensor_of(x, "an input", device) for x in inputs]
    dtype = rows[0].dtype
    if isinstance(first, GLU) and first.dtype is not None:
        dtype = requested_dtype(first.dtype)
    elif rows[-1].dtype != dtype or not dtype.is_floating_point:
        dtype = compute_dtype(dtype, rows[-1].dtype)
    # As in the one kernel, nothing is rounded to a half type before the result.
    wide = [x.to(compute_dtype(x.dtype, dtype)) if x.dtype in _NARROW_FLOATS else x for x in rows]
    up = wide[1] if len(wide) > 1 else None
    x = call("fused", None, wide[0], up, learned_parameters(pipeline), describe(pipeline))
    result = run_linear(x, w, bias, None).to(dtype)
    if out is None:
        return result
    write_outs(OPERATORS["linear"], outs, [result])
    return out
