"""A layer with a quantised weight."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..ops import weights
from ..ops.arrays import as_array
from ..ops.linear import bias_spec, check_weight
from ..ops.rounding import quantize_weight
from ..ops.weights import QuantizedWeight
from ..runtime.plan import Spec
from ..weights.packing import Packed
from . import product
from .decompositions import rotated, weight_integers
from .dispatch import call
from .internals import is_observed
from .views import numpy_dtype, shared_tensor, tensor_of
from .weight_view import READ_ONLY, WeightView

# The description's key. A float layer refuses it for its shape, where a missing key would leave
# that layer with random weights: `from_pretrained` only warns of those.
_DESCRIPTION = "weight"


class Linear(nn.Module):
    """`linear`, with a frozen weight. The input and the bias get gradients.

    The state dict has the weight's packed arrays, and its versioned description as UTF-8 JSON.
    """

    codes: Tensor
    group_scales: Tensor
    row_scales: Tensor
    signs: Tensor | None
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, bias: Any = None) -> None:
        super().__init__()
        check_weight(weight, "weight")
        cpu, arrays = torch.device("cpu"), weight.packed._asdict()
        # Copies, since `load_state_dict` writes to them, and of a kind that autograd can save.
        with torch.inference_mode(False):
            parts = {name: shared_tensor(a, name, cpu).clone() for name, a in arrays.items()}
        self._set_weight(parts, weights.describe(weight), torch.float32)
        if bias is not None:
            if not isinstance(bias, Tensor):
                bias = tensor_of(bias, "bias", cpu)
            bias_spec(Spec(tuple(bias.shape), numpy_dtype(bias.dtype)), self.out_features)
            if not isinstance(bias, nn.Parameter):
                bias = _copied(bias, requires_grad=True)
        self.register_parameter("bias", bias)

    @classmethod
    def from_float(cls, layer: nn.Linear, bits: int = 4, hessian: Any = None) -> Self:
        """`layer` is left as it is. `hessian` is `x.T @ x` of its typical inputs, for GPTQ."""
        if isinstance(layer, Linear):
            raise TypeError("layer is already quantised")
        if not isinstance(layer, nn.Linear):
            raise TypeError(f"layer must be a torch.nn.Linear, not {type(layer).__name__}")
        bias = layer.bias
        if bias is not None:
            bias = _copied(bias, requires_grad=bias.requires_grad)
        quantized = cls(quantize_weight(layer.weight, bits, hessian=hessian), bias)
        quantized._dtype = layer.weight.dtype
        return quantized.train(layer.training)

    def _set_weight(self, parts: dict[str, Tensor], description: Any, dtype: torch.dtype) -> None:
        for name, part in parts.items():
            self.register_buffer(name, part)
        self._set_format(description)
        #: That of `weight`, which follows `to`.
        self._dtype = dtype

    @torch.inference_mode(False)
    def _set_format(self, description: Any) -> None:
        shape, self.bits, basis = weights.read_description(description)
        self.out_features, self.in_features = shape
        self._block = basis.block
        self._form = shape[0], basis.columns, self.bits, shape[1], basis.block
        self._description = json.dumps(description)
        signs = None if basis.signs is None else torch.tensor(basis.signs, device=self.codes.device)
        self.register_buffer("signs", signs, persistent=False)

    def forward(self, input: Tensor) -> Any:
        return self._multiply(input, self.bias)

    def _multiply(self, x: Tensor, bias: Tensor | None) -> Any:
        # Four calls of `nn.Module.__getattr__` would cost as much as a small product.
        parts = self._buffers
        arrays = parts["codes"], parts["group_scales"], parts["row_scales"], parts["signs"], bias
        if not is_observed() and (y := product.repeat(self._form, None, x, *arrays)) is not None:
            return y
        if not isinstance(x, Tensor):
            raise TypeError(f"input must be a tensor, not {type(x).__name__}")
        return call("linear", None, x, *arrays, self.bits, self.in_features, self._block)

    @property
    def weight(self) -> Tensor:
        """The floats that the weight stands for, as a tensor that cannot be written to."""
        return self._dequantized() if is_compiling() else WeightView.of(self, self._dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        # transformers' `tie_weights` assigns to it, and torch's own error would not say why not.
        if name == "weight":
            raise TypeError(READ_ONLY)
        super().__setattr__(name, value)

    def _dequantized(self) -> Tensor:
        integers = weight_integers(self.codes, self.group_scales, self.out_features, self.bits)
        rows = rotated(integers.float(), self.signs, self._block, back=True)
        return (rows[:, : self.in_features] * self.row_scales[:, None]).to(self._dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bits={self.bits}"
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # As a tensor, so that the state dict can go in a safetensors file.
        text = list(self._description.encode())
        destination[prefix + _DESCRIPTION] = torch.tensor(text, dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """The layer takes the stored bits and rotation, whatever its own were."""
        stored = _stored_weight(state, prefix, (self.out_features, self.in_features))
        for name, array in stored.packed._asdict().items() if stored is not None else ():
            if (own := getattr(self, name)).shape != array.shape:
                setattr(self, name, own.new_empty(array.shape))
        others = {key: value for key, value in state.items() if key != prefix + _DESCRIPTION}
        super()._load_from_state_dict(others, prefix, *rest)
        if stored is not None:
            self._set_format(weights.describe(stored))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`half`, `to` and the like move the weight, but must not round its scales."""
        parts = [id(buffer) for buffer in self.buffers(recurse=False)]

        def keeping_the_format(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            is_cast = id(tensor) in parts and result.dtype != tensor.dtype
            return tensor.to(result.device) if is_cast else result

        super()._apply(keeping_the_format, recurse)  # type: ignore[no-untyped-call]
        self._dtype = fn(torch.empty(0, dtype=self._dtype)).dtype
        return self


@torch.inference_mode(False)
def _copied(bias: Tensor, *, requires_grad: bool) -> nn.Parameter:
    """Autograd could not save a copy that was made in inference mode."""
    return nn.Parameter(bias.detach().clone(), requires_grad)


def convert(layers: Mapping[nn.Module, type[Linear]], weight: QuantizedWeight) -> None:
    """Turn float layers that share a weight into these classes. Each keeps its bias and hooks."""
    template = Linear(weight)
    parts = {name: getattr(template, name) for name in Packed._fields}
    for layer, kind in layers.items():
        dtype = layer.get_parameter("weight").dtype
        del layer.weight
        layer.__class__ = kind
        cast(Linear, layer)._set_weight(parts, weights.describe(weight), dtype)


def _parsed(description: Tensor) -> Any:
    try:
        return json.loads(bytes(description.tolist()))
    except (ValueError, TypeError):
        raise ValueError("the weight's description is damaged: it is not JSON in uint8") from None


def _stored_weight(state: Any, prefix: str, shape: tuple[int, int]) -> QuantizedWeight | None:
    """The checked weight of a layer with this shape, or None if `state` has no part of one."""
    keys = [prefix + name for name in (_DESCRIPTION, *Packed._fields)]
    if missing := [key for key in keys if key not in state]:
        if missing == keys:
            return None
        raise ValueError(
            f"the state dict has no {missing[0]!r}, so it holds no whole quantised weight; "
            "load float weights before quantising"
        )
    try:
        arrays = [as_array(state[key].detach().cpu(), key) for key in keys[1:]]
        stored = weights.restore(_parsed(state[keys[0]]), *arrays)
        if stored.shape != shape:
            raise ValueError(f"the stored weight has shape {stored.shape}, and the layer {shape}")
    except ValueError as error:
        raise ValueError(f"{prefix.rstrip('.') or 'the state dict'}: {error}") from None
    return stored
