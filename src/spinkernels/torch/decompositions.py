"""Each operator in ATen's operators, for other devices and for forward-mode and `torch.func` AD.

The arguments have been checked, apart from the entries of `signs` and `base`: reading those would
stall the device. A result may have any strides and a wider dtype, which the caller puts right.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..kernels.linear import layout
from ..matrices import conventions
from ..ops.stages import Stage, op_of
from ..weights.basis import CONVENTION
from . import shapes
from .chains import described
from .schemas import NAMESPACE
from .views import tensor_of

_INT16_LIMIT = 32767


def compute_dtype(*dtypes: torch.dtype | None) -> torch.dtype:
    """float32, unless one of these real types is float64 or is promoted to it."""
    wide = any(d is not None and (d == torch.float64 or not d.is_floating_point) for d in dtypes)
    return torch.float64 if wide else torch.float32


def widened(x: Tensor) -> Tensor:
    return x if x.is_complex() else x.to(compute_dtype(x.dtype))


def _base_matrix(x: Tensor, length: int, convention: str) -> Tensor:
    return tensor_of(conventions.require_base(length, convention).matrix(), "base", x.device)


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, which autocast would round to half precision."""
    device = b.device.type
    has_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not has_autocast or b.dtype != torch.float32:
        return a @ b
    if device == "mps":
        with torch.autocast(device, enabled=False):
            return a @ b
    # `torch.func` switches autocast back on, but autocast never touches float64, which MPS lacks.
    return (a.double() @ b.double()).float()


def _kronecker(x: Tensor, base: Tensor, length: int) -> Tensor:
    """(base ⊗ H) on each run of `length` along the last axis."""
    order = base.shape[0]
    runs = torch.unflatten(x, -1, (-1, length))
    for step in range((length // order).bit_length() - 1):
        a, b = torch.unflatten(runs, -1, (-1, 2, 1 << step)).unbind(-2)
        runs = torch.stack([a + b, a - b], -2).flatten(-3)
    if order > 1:
        runs = float_product(base.to(x.dtype), torch.unflatten(runs, -1, (order, -1))).flatten(-2)
    return runs.flatten(-2)


def _transform(x: Tensor, *arguments: Any, transposed: bool) -> Tensor:
    axis, convention, inverse, scale, signs, block, base = arguments
    if x.numel() == 0:
        return x.clone()
    rows = widened(x).reshape(x.shape or (1,)).movedim(axis, -1)
    length = block or int(rows.shape[-1])
    base = _base_matrix(x, length, convention) if base is None else base.detach()
    if scale is None:
        scale = conventions.default_scale(length, int(base.shape[0]), convention)
    rows = rows * (1 / (scale * length) if inverse else scale)
    flips = 1 if signs is None else signs.detach().to(rows.dtype)
    if inverse != transposed:
        rows = _kronecker(rows, base.T, length) * flips
    else:
        rows = _kronecker(rows * flips, base, length)
    return rows.movedim(-1, axis).reshape(x.shape)


def hadamard(*arguments: Any) -> Tensor:
    return _transform(*arguments, transposed=False)


def hadamard_transposed(*arguments: Any) -> Tensor:
    return _transform(*arguments, transposed=True)


def hadamard_int16(x: Tensor, axis: int, convention: str) -> Tensor:
    if x.numel() == 0 or x.ndim == 0 or x.shape[axis] == 1:
        return x.clone()
    length = int(x.shape[axis])
    base = _base_matrix(x, length, convention)
    # Every sum is exact in float64.
    sums = _kronecker(x.movedim(axis, -1).double(), base, length).movedim(-1, axis)
    if convention == "executorch":
        halvings, odd = divmod((length // base.shape[0]).bit_length() - 1, 2)
        integers = (sums.long() * 408).div(577, rounding_mode="trunc") if odd else sums.long()
        y = integers >> halvings
    else:
        y = (sums / math.sqrt(length)).round()
    return y.clamp(-_INT16_LIMIT, _INT16_LIMIT)


def glu(x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    values, gates = x.to(compute_dtype(x.dtype, dtype)).tensor_split(2, axis)
    return values * gates.sigmoid()


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate.to(compute_dtype(gate.dtype, up.dtype))) * up


def geglu(gate: Tensor, up: Tensor, approximate: str) -> Tensor:
    wide = gate.to(compute_dtype(gate.dtype, up.dtype))
    return functional.gelu(wide, approximate=approximate) * up


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    if weight is not None:
        y = y * weight.to(y.dtype)
    return y if bias is None else y + bias.to(y.dtype)


def _shrinking_factor(x: Tensor, axes: list[int]) -> Tensor:
    """A power of two for each row: 1, unless its squares might overflow."""
    limit = 2.0 ** (48 if x.dtype == torch.float32 else 496)
    large = (x.detach().abs() > limit).any(axes, keepdim=True)
    return torch.ones_like(large, dtype=x.dtype).masked_fill(large, 2.0**-32 / limit)


def _normalized(x: Tensor, factor: Tensor, axes: list[int], eps: float) -> tuple[Tensor, ...]:
    """x / rms and 1 / rms, from rows that have been multiplied by `factor`."""
    mean_square = x.square().mean(axes, keepdim=True)
    # A constant row's rstd comes from eps alone, which `factor` squared would flush to 0.
    factor = torch.where(mean_square == 0, 1, factor)
    rstd = (mean_square + eps * factor * factor).rsqrt()
    return x * rstd, rstd * factor


def native_layer_norm(
    x: Tensor, sizes: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x, axes = widened(x), list(range(-len(sizes), 0))
    factor = _shrinking_factor(x, axes)
    rows = x * factor
    # A large mean is rounded coarsely, so the shifted rows' own small mean is taken off as well.
    shift = rows.detach().mean(axes, keepdim=True)
    shifted = rows - shift
    residual = shifted.mean(axes, keepdim=True)
    y, rstd = _normalized(shifted - residual, factor, axes, eps)
    mean = (shift + residual) / factor if math.prod(sizes) else torch.zeros_like(shift)
    return _affine(y, weight, bias), mean, rstd


def layer_norm(*arguments: Any) -> Tensor:
    return native_layer_norm(*arguments)[0]


def inverse_rms(x: Tensor, eps: float) -> tuple[Tensor, ...]:
    """x / rms and 1 / rms along the last axis."""
    factor = _shrinking_factor(x, [-1])
    return _normalized(x * factor, factor, [-1], eps)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _affine(inverse_rms(widened(x), eps)[0], weight)


def permute_copy(x: Tensor, axes: list[int]) -> Tensor:
    return x.permute(axes).clone(memory_format=torch.contiguous_format)


def transpose_copy(x: Tensor, axis0: int, axis1: int) -> Tensor:
    return x.transpose(axis0, axis1).clone(memory_format=torch.contiguous_format)


def t_copy(x: Tensor) -> Tensor:
    return transpose_copy(x, 0, -1)


def _in_groups(x: Tensor, group: int | None) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // group, group)) if group else x.unsqueeze(-2)


def quantize(x: Tensor, bits: int, group: int | None) -> tuple[Tensor, Tensor]:
    groups, limit = _in_groups(widened(x.detach()), group), 2 ** (bits - 1) - 1
    # The padding gives an empty row a largest element.
    largest = functional.pad(groups.abs(), (0, 1)).amax(-1, keepdim=True)
    scales = largest.float() / limit
    scales = scales.masked_fill(scales.isinf(), math.nan)
    # As in the kernel, a subnormal scale rounds up, and one that would overflow rounds down.
    falls_short = (scales < 2.0**-126) & (scales.to(largest.dtype) * limit < largest)
    scales = torch.where(falls_short, scales + 2.0**-149, scales)
    scales = torch.where((scales * limit).isinf(), scales * (1 - 2.0**-24), scales)
    values = torch.where(scales > 0, (groups / scales).round(), 0).flatten(-2)
    if bits == 4:
        low, high = _in_groups(values.int() & 0xF, 2).unbind(-1)
        values = low | high << 4
    return values, scales.squeeze(-1)


def dequantize(
    values: Tensor, scales: Tensor, bits: int, group: int | None, dtype: torch.dtype | None
) -> Tensor:
    if bits == 4:
        nibbles = torch.stack([values & 0xF, values >> 4], -1).flatten(-2)
        values = (nibbles.int() ^ 8) - 8
    groups = _in_groups(values.to(compute_dtype(dtype)), group)
    return (groups * scales.unsqueeze(-1)).flatten(-2)


def fake_quantize(x: Tensor, bits: int, group: int | None) -> Tensor:
    wide = widened(x)
    values, scales = quantize(wide, bits, group)
    # The second term is 0, and lets the gradient straight through.
    return dequantize(values, scales, bits, group, wide.dtype) + (wide - wide.detach())


def weight_integers(codes: Tensor, group_scales: Tensor, rows: int, bits: int) -> Tensor:
    """A packed weight as int8 of shape (rows, columns), before its rows' scales."""
    # The axes are panel, group, line or quad, row, and column in the quad.
    unsigned = lines = torch.unflatten(codes, -1, (layout.PANEL, layout.QUAD))
    if bits != 8:
        quads = [
            reduce(
                torch.bitwise_or, [lines[:, :, at] >> shift & mask for at, shift, mask in pieces]
            )
            for pieces in layout.PIECES[bits]
        ]
        unsigned = torch.stack(quads, 2)
    integers = (unsigned - layout.code_offset(bits)).to(torch.int8)
    if bits != 8:
        scales = torch.stack([group_scales, group_scales >> 4], 2).flatten(1, 2)
        scales = (scales & layout.LARGEST_SCALE[bits] - 1) + 1
        integers = integers * scales.to(torch.int8)[:, :, None, :, None]
    return integers.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)[:rows]


def rotated(x: Tensor, signs: Tensor | None, block: int | None, *, back: bool = False) -> Tensor:
    """Padded rows into a weight's basis, or back out of it."""
    if block is None:
        return x
    operator = getattr(torch.ops, NAMESPACE).hadamard
    y: Tensor = operator(x, -1, CONVENTION, back, None, signs, block, None)
    return y


def linear(x: Tensor, *arguments: Any) -> Tensor:
    codes, group_scales, row_scales, signs, bias, bits, width, block = arguments
    integers = weight_integers(codes, group_scales, row_scales.shape[0], bits)
    rows = rotated(functional.pad(widened(x), (0, integers.shape[1] - width)), signs, block)
    fixed = rows.detach()
    step = fixed.abs().amax(-1, keepdim=True) / 127
    # The gradient passes straight through the rounding.
    tokens = (fixed / step.masked_fill(step == 0, 1)).round() * step + (rows - fixed)
    return _affine(float_product(tokens, integers.to(rows.dtype).T), row_scales.detach(), bias)


def _run_stage(stage: Stage, x: Tensor, up: Tensor | None, parameters: dict[str, Any]) -> Any:
    op = op_of(stage)
    # Between stages the rows keep their wide type.
    settled = parameters | {"dtype": None, "normalized_shape": x.shape[-1:]}
    arguments = []
    for name, keyword in op.keywords.items():
        value = settled[name] if name in settled else getattr(stage, name, keyword.default)
        is_array = isinstance(value, np.ndarray)
        arguments.append(tensor_of(value, name, x.device) if is_array else value)
    return getattr(getattr(torch.ops, NAMESPACE), op.name)(*(x, up)[: len(op.inputs)], *arguments)


def fused(x: Tensor, up: Tensor | None, parameters: Sequence[Tensor], stages: str) -> Any:
    """The stages one by one, as our own operators, which are differentiable."""
    chain = described(stages)
    result = shapes.fused(x, up, parameters, stages)[0].dtype
    dtype = compute_dtype(
        x.dtype, None if up is None else up.dtype, result if result.is_floating_point else None
    )
    y = x.to(dtype)
    for stage, arrays in chain.with_parameters(parameters):
        y = _run_stage(stage, y, up, arrays)
    return y


fused_quantize = fused
