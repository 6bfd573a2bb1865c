"""Swapping a model's linear layers for quantised ones."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..ops.rounding import quantize_weight
from ..ops.weights import QuantizedWeight
from ..torch.linear import Linear, convert
from .modules import has_own_forward

Model = TypeVar("Model", bound=nn.Module)

# Where the layers' Hessians need more than this, the batches run once for each share of them.
_HESSIAN_BYTES = 2 << 30


class TransposedLinear(Linear):
    """What a `Conv1D` becomes. Its `weight` keeps the shape (K, N)."""

    @property
    def weight(self) -> Tensor:
        return super().weight.T


@dataclass(eq=False)
class _Weight:
    """A float matrix of shape (N, K), and the layers that share it."""

    name: str
    matrix: Tensor
    layers: list[nn.Module] = field(default_factory=list)
    hessian: Tensor | None = None

    def observe(self, _layer: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        (x,) = *args, *kwargs.values()
        width = self.matrix.shape[1]
        rows = (torch.cat(x.unbind()) if x.is_nested else x).reshape(-1, x.size(-1)).float()
        # A wrong width is for the layer to refuse.
        if rows.shape[1] == width:
            if self.hessian is None:
                self.hessian = rows.new_zeros(width, width)
            self.hessian.addmm_(rows.T, rows)

    def rounded(self, bits: int) -> QuantizedWeight:
        hessian, self.hessian = self.hessian, None
        try:
            return quantize_weight(self.matrix, bits, hessian=hessian)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}") from None


def quantize(model: Model, bits: int = 8, calibration: Iterable[Any] | None = None) -> Model:
    """Turn each `nn.Linear` and `Conv1D` of `model` into a `spinkernels.torch.Linear`, in place.

    With `calibration` the weights are rounded by GPTQ. It holds typical batches: each is the
    model's one input, a tuple of its arguments, or a mapping of its keywords. An error leaves the
    model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # Check `bits` before any batch runs.
    quantize_weight([[0.0]], bits)
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and layer.bits != bits:
            warnings.warn(
                f"layers that are already quantised keep their bits: {name or 'the model'} has "
                f"{layer.bits}, not {bits}",
                stacklevel=2,
            )
            break
    batches = None if calibration is None else _listed(calibration)
    rounded: dict[_Weight, QuantizedWeight] = {}
    for share in _shares(_find_weights(model)):
        if batches:
            _calibrate(model, share, batches)
        rounded |= {weight: weight.rounded(bits) for weight in share}
    while rounded:
        weight, quantized = rounded.popitem()
        kinds = {x: TransposedLinear if isinstance(x, Conv1D) else Linear for x in weight.layers}
        convert(kinds, quantized)
    return model


def _listed(calibration: Any) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping):
        return [calibration]
    if isinstance(calibration, str) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration must hold batches, not be {type(calibration).__name__}")
    batches = list(calibration)
    if not batches:
        raise ValueError("calibration has no batches; pass None to round to nearest")
    if any(isinstance(batch, str) for batch in batches):
        raise TypeError("calibration holds text; pass what the tokenizer makes of it")
    return batches


def _find_weights(model: nn.Module) -> list[_Weight]:
    found: dict[tuple[int, bool], _Weight] = {}
    left = []
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear | Conv1D):
            continue
        name = name or type(layer).__name__
        if not _is_ordinary(layer):
            left.append(name)
            continue
        is_transposed = isinstance(layer, Conv1D)
        if (key := (id(layer.weight), is_transposed)) not in found:
            if not layer.weight.is_cpu:
                raise ValueError(f"{name} is on {layer.weight.device}; move it to the CPU first")
            matrix = layer.weight.detach()
            found[key] = _Weight(name, matrix.T if is_transposed else matrix)
        found[key].layers.append(layer)
    if left:
        warnings.warn(
            f"these layers stay float, since each has its own forward or a weight that is not a "
            f"plain parameter: {', '.join(left[:5])}{', and more' * (len(left) > 5)}",
            stacklevel=3,
        )
    return list(found.values())


def _is_ordinary(layer: nn.Module) -> bool:
    """Pruning and parametrisations take `weight` or `bias` out of the parameters."""
    return (
        type(layer).forward in (nn.Linear.forward, Conv1D.forward)
        and not has_own_forward(layer)
        and type(layer._parameters.get("weight")) is nn.Parameter
        and "bias" in layer._parameters
    )


def _shares(weights: Sequence[_Weight]) -> Iterator[list[_Weight]]:
    share: list[_Weight] = []
    total = 0
    for weight in weights:
        size = 4 * weight.matrix.shape[1] ** 2
        if share and total + size > _HESSIAN_BYTES:
            yield share
            share, total = [], 0
        share.append(weight)
        total += size
    if share:
        yield share


@torch.no_grad()
def _calibrate(model: nn.Module, weights: Sequence[_Weight], batches: Sequence[Any]) -> None:
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(partial(setattr, module, "training", module.training))
            module.training = False
        for weight in weights:
            for layer in weight.layers:
                undo.enter_context(
                    layer.register_forward_pre_hook(weight.observe, with_kwargs=True)
                )
        for batch in batches:
            if isinstance(batch, Mapping):
                model(**batch)
            else:
                model(*batch if isinstance(batch, tuple | list) else [batch])
