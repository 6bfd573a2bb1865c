"""Gradients by the backward kernels.

Each function takes the gradients of the results, which tensors need one, the options in any valid
spelling, and the tensors. It gives the leading tensors' gradients, or None where the pass is itself
recorded or is not on ordinary CPU tensors. Call it only if not `is_observed()`.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..ops import backward
from ..ops.operation import Options
from .eager import Runner, are_plain

_GLU, _GATE = Runner(backward.GLU_BACKWARD), Runner(backward.GATE_BACKWARD)
_LAYER_NORM, _RMS_NORM = Runner(backward.LAYER_NORM_BACKWARD), Runner(backward.RMS_NORM_BACKWARD)
_TOTALS = Runner(backward.TOTALS)


def _run(runner: Runner, options: Options, *tensors: Tensor | None) -> Any:
    if (results := runner.repeat_unobserved(options, None, *tensors)) is None:
        if not are_plain([x for x in tensors if x is not None]):
            return None
        # Gradients are often expanded or transposed, and torch copies those faster than slabs do.
        results = runner.run(options, None, *[x if x is None else x.contiguous() for x in tensors])
    return results if type(results) is tuple else (results,)


def _totals(parameters: Sequence[Tensor], first: Tensor, second: Tensor | None = None) -> Any:
    """The parameters' gradients, from the terms that a norm's kernel gave for each.

    A single term is left in the compute type, for autograd to round.
    """
    if first.ndim == parameters[0].ndim:
        return (first, second)[: len(parameters)]
    return _run(_TOTALS, tuple(parameter.dtype for parameter in parameters), first, second)


def glu(grads: Sequence[Tensor], needs: Any, options: Options, x: Tensor) -> Any:
    return _run(_GLU, options[:1], grads[0], x)


def swiglu(grads: Sequence[Tensor], needs: Any, options: Options, *inputs: Tensor) -> Any:
    return _run(_GATE, ("swiglu",), grads[0], *inputs)


def geglu(grads: Sequence[Tensor], needs: Any, options: Options, *inputs: Tensor) -> Any:
    return _run(_GATE, ("geglu" if options == ("none",) else "geglu_tanh",), grads[0], *inputs)


def layer_norm(
    grads: Sequence[Tensor], needs: Sequence[bool], options: Options, *inputs: Tensor
) -> Any:
    # The kernel leaves out the gradients of `native_layer_norm`'s statistics.
    if len(grads) > 1 and (not are_plain(grads) or grads[1].any() or grads[2].any()):
        return None
    (sizes, eps), (x, weight, bias), (_, learns_weight, learns_bias) = options, inputs, needs
    axes = len(sizes) if isinstance(sizes, (tuple, Sequence)) else 1
    results = _run(_LAYER_NORM, (axes, eps, learns_weight, learns_bias), grads[0], x, weight)
    if results is None or len(results) == 1:
        return results
    if learns_weight and learns_bias:
        return results[0], *_totals((weight, bias), *results[1:])
    (total,) = _totals((weight if learns_weight else bias,), results[1])
    # Only the one that is needed is read.
    return results[0], total, total


def rms_norm(
    grads: Sequence[Tensor], needs: Sequence[bool], options: Options, x: Tensor, weight: Any
) -> Any:
    results = _run(_RMS_NORM, (1, *options, needs[1], False), grads[0], x, weight)
    if results is None or len(results) == 1:
        return results
    return results[0], *_totals((weight,), results[1])
