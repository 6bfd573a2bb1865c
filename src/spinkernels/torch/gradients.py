"""The gradient of each differentiable operator.

A rule takes the gradients of the results, which arguments need one, and the arguments. It returns
the gradients of the leading arguments, in any float type. Rules use differentiable operators only,
so derivatives of every order follow. Where an operator has no rule, autograd differentiates its
decomposition. A pass that nothing records or traces takes the kernels in `backward` instead.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from . import backward
from .decompositions import (
    compute_dtype,
    float_product,
    inverse_rms,
    rotated,
    weight_integers,
    widened,
)
from .schemas import NAMESPACE

Gradients: TypeAlias = Sequence[Tensor | None]
Needs: TypeAlias = Sequence[bool]

_operators = getattr(torch.ops, NAMESPACE)


def _hadamard(grads: Gradients, needs: Needs, x: None, *options: Any) -> Gradients:
    return [_operators.hadamard_transposed(*grads, *options)]


def _hadamard_transposed(grads: Gradients, needs: Needs, x: None, *options: Any) -> Gradients:
    return [_operators.hadamard(*grads, *options)]


def _transpose_copy(grads: Gradients, needs: Needs, x: None, *axes: int) -> Gradients:
    return [_operators.transpose_copy(*grads, *axes)]


def _t_copy(grads: Gradients, needs: Needs, x: None) -> Gradients:
    return [_operators.t_copy(*grads)]


def _permute_copy(grads: Gradients, needs: Needs, x: None, axes: Sequence[int]) -> Gradients:
    inverse = sorted(range(len(axes)), key=lambda position: axes[position] % len(axes))
    return [_operators.permute_copy(*grads, inverse)]


def _glu(grads: Sequence[Tensor], needs: Needs, x: Tensor, axis: int, dtype: Any) -> Gradients:
    values, gates = x.to(compute_dtype(x.dtype, dtype)).tensor_split(2, axis)
    through = grads[0] * gates.sigmoid()
    return [torch.cat([through, through * values * (-gates).sigmoid()], axis)]


def _swiglu(grads: Sequence[Tensor], needs: Needs, gate: Tensor, up: Tensor) -> Gradients:
    gate = gate.to(compute_dtype(gate.dtype, up.dtype))
    sigmoid = gate.sigmoid()
    through = grads[0] * sigmoid
    return [through * up * (1 + gate * (1 - sigmoid)), through * gate]


def _geglu(
    grads: Sequence[Tensor], needs: Needs, gate: Tensor, up: Tensor, approximate: str
) -> Gradients:
    gate = gate.to(compute_dtype(gate.dtype, up.dtype))
    grad = grads[0].to(gate.dtype)
    return [
        torch.ops.aten.gelu_backward(grad * up, gate, approximate=approximate),
        grad * functional.gelu(gate, approximate=approximate),
    ]


def _layer_norm(
    grads: Sequence[Tensor],
    needs: Needs,
    x: Tensor,
    sizes: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Gradients:
    # Computing these again is cheap, and saved statistics might have been rounded to a half type.
    unit, _, rstd = _operators.native_layer_norm(widened(x), sizes, None, None, eps)
    grad, axes = grads[0].to(unit.dtype), list(range(-len(sizes), 0))
    of_x = None
    if needs[0]:
        of_unit = grad if weight is None else grad * weight.to(grad.dtype)
        along = (of_unit * unit).mean(axes, keepdim=True)
        of_x = (of_unit - of_unit.mean(axes, keepdim=True) - unit * along) * rstd
        if len(grads) > 1:
            _, of_mean, of_rstd = grads
            of_x = of_x + (of_mean - of_rstd * rstd * rstd * unit) / math.prod(sizes)
    return [
        of_x,
        None,
        (grad * unit).sum_to_size(sizes) if needs[2] else None,
        grad.sum_to_size(sizes) if needs[3] else None,
    ]


def _rms_norm(
    grads: Sequence[Tensor], needs: Needs, x: Tensor, weight: Tensor | None, eps: float
) -> Gradients:
    unit, rstd = inverse_rms(widened(x), eps)
    grad = grads[0].to(unit.dtype)
    of_unit = grad if weight is None else grad * weight.to(grad.dtype)
    return [
        (of_unit - unit * (of_unit * unit).mean(-1, keepdim=True)) * rstd if needs[0] else None,
        (grad * unit).sum_to_size(x.shape[-1:]) if needs[1] else None,
    ]


def _straight_through(grads: Gradients, needs: Needs, *arguments: Any) -> Gradients:
    return grads


def _linear(grads: Sequence[Tensor], needs: Needs, x: None, *arguments: Any) -> Gradients:
    """As if the tokens were not rounded. The weight is frozen."""
    codes, group_scales, row_scales, signs, bias, bits, width, block = arguments
    grad, of_x = widened(grads[0]), None
    if needs[0]:
        integers = weight_integers(codes, group_scales, row_scales.shape[0], bits)
        in_basis = float_product(grad * row_scales.detach(), integers.to(grad.dtype))
        of_x = rotated(in_basis, signs, block, back=True)[..., :width]
    return [of_x, None, None, None, None, grad.sum_to_size(bias.shape) if needs[5] else None]


class Rule(NamedTuple):
    gradients: Callable[..., Gradients]
    #: A linear operator's rule gets None for `x`, which can then be freed or overwritten.
    linear: bool = False
    #: The same by a function in `backward`, which autograd cannot follow.
    kernel: Callable[..., Gradients | None] | None = None


RULES = {
    "hadamard": Rule(_hadamard, linear=True),
    "hadamard_transposed": Rule(_hadamard_transposed, linear=True),
    "transpose_copy": Rule(_transpose_copy, linear=True),
    "t_copy": Rule(_t_copy, linear=True),
    "permute_copy": Rule(_permute_copy, linear=True),
    "glu": Rule(_glu, kernel=backward.glu),
    "swiglu": Rule(_swiglu, kernel=backward.swiglu),
    "geglu": Rule(_geglu, kernel=backward.geglu),
    "layer_norm": Rule(_layer_norm, kernel=backward.layer_norm),
    "native_layer_norm": Rule(_layer_norm, kernel=backward.layer_norm),
    "rms_norm": Rule(_rms_norm, kernel=backward.rms_norm),
    "fake_quantize": Rule(_straight_through, linear=True),
    "linear": Rule(_linear, linear=True),
}
#: These have no gradient at all.
INTEGER_RESULTS = ("hadamard_int16", "quantize", "fused_quantize")
