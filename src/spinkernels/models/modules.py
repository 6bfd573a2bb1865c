"""The classes that a model's modules are turned into.

A module is swapped by assigning its `__class__`, which keeps its parameters, hooks and state-dict
names. Each fast class extends the class it stands in for, and runs that class's `forward` wherever
a kernel would be slower or would give another dtype. Decoding calls these once per token, so they
read `_parameters` and `_modules` directly: `nn.Module.__getattr__` costs as much as a small kernel.
"""

# Public functions return Any, because they serve several array libraries.
# mypy: warn-return-any=False

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers import activations
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.mistral.modeling_mistral import MistralMLP, MistralRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2MLP, Qwen2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP, Qwen3RMSNorm

from .. import GeGLU, Pipeline, SwiGLU, fuse, glu, layer_norm, rms_norm
from ..torch.internals import aten_glu, is_observed

#: Where PyTorch needs just one op, fewer elements than this do not repay our call, which takes
#: tens of microseconds after a matrix product has emptied the caches.
SINGLE_OP_ELEMENTS = 1 << 20

_SWIGLU = fuse(SwiGLU())
#: The gate that each activation class makes.
GATES: dict[type, Pipeline] = {
    nn.SiLU: _SWIGLU,
    activations.SiLUActivation: _SWIGLU,
    activations.GELUActivation: fuse(GeGLU()),
    activations.GELUTanh: fuse(GeGLU(approximate="tanh")),
}


def _kernel_pays(x: Tensor) -> bool:
    """Autograd, compilers, other devices and special tensors do better with PyTorch's own ops."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and not (torch.is_grad_enabled() or is_observed() or x.is_nested)
    )


def _is_large(x: Tensor) -> bool:
    # A traced size is symbolic, and comparing it would tie the trace to one side of the limit.
    return not is_compiling() and type(size := x.numel()) is int and size >= SINGLE_OP_ELEMENTS


class FastLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        try:
            weight, bias = self._parameters["weight"], self._parameters["bias"]
        except KeyError:
            # Pruning or a parametrisation has put a computed tensor in its place.
            return super().forward(input)
        if _is_large(input) and _kernel_pays(input) and _alike(input, weight):
            return layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        # The op that nn.LayerNorm runs. Skipping its wrappers pays for the checks above.
        return torch.layer_norm(input, self.normalized_shape, weight, bias, self.eps)


class FastRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self._parameters.get("weight")
        if _kernel_pays(x) and _alike(x, weight) and x.shape[-1:] == self.normalized_shape:
            # PyTorch defaults to the epsilon of the type that it computes in.
            compute = torch.promote_types(x.dtype, torch.float32)
            return rms_norm(x, weight, torch.finfo(compute).eps if self.eps is None else self.eps)
        return super().forward(x)


class FastGLU(nn.GLU):
    def forward(self, input: Tensor) -> Tensor:
        if _is_large(input) and _kernel_pays(input):
            return glu(input, self.dim)
        # Skipping the wrapper pays for the checks above.
        return aten_glu(input, self.dim)


class _LlamaStyleNorm(nn.Module):
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self._parameters.get("weight")
        if _kernel_pays(hidden_states) and _alike(hidden_states, weight):
            return rms_norm(hidden_states, weight, self.variance_epsilon)
        return super().forward(hidden_states)


class _LlamaStyleMLP(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        parts: dict[str, Any] = self._modules
        activation = parts["act_fn"]
        gate = GATES.get(type(activation))
        # The kernel bypasses the activation module, whose hooks would then never run.
        hooked = activation._forward_hooks or activation._forward_pre_hooks
        if gate is None or hooked or not _kernel_pays(x):
            return super().forward(x)
        return parts["down_proj"](gate(parts["gate_proj"](x), parts["up_proj"](x)))


class FastLlamaRMSNorm(_LlamaStyleNorm, LlamaRMSNorm): ...


class FastMistralRMSNorm(_LlamaStyleNorm, MistralRMSNorm): ...


class FastQwen2RMSNorm(_LlamaStyleNorm, Qwen2RMSNorm): ...


class FastQwen3RMSNorm(_LlamaStyleNorm, Qwen3RMSNorm): ...


class FastLlamaMLP(_LlamaStyleMLP, LlamaMLP): ...


class FastMistralMLP(_LlamaStyleMLP, MistralMLP): ...


class FastQwen2MLP(_LlamaStyleMLP, Qwen2MLP): ...


class FastQwen3MLP(_LlamaStyleMLP, Qwen3MLP): ...


class RotatedMLP(nn.Module):
    """A gated MLP with R4: one kernel gates and rotates, and `down_proj` undoes the rotation."""

    gate_and_rotate: Callable[[Tensor, Tensor], Tensor]

    def forward(self, x: Tensor) -> Tensor:
        parts: dict[str, Any] = self._modules
        return parts["down_proj"](self.gate_and_rotate(parts["gate_proj"](x), parts["up_proj"](x)))

    def extra_repr(self) -> str:
        return repr(self.gate_and_rotate)


MLPS: dict[type, type] = {
    LlamaMLP: FastLlamaMLP,
    MistralMLP: FastMistralMLP,
    Qwen2MLP: FastQwen2MLP,
    Qwen3MLP: FastQwen3MLP,
}
FAST_CLASSES: dict[type, type] = {
    nn.LayerNorm: FastLayerNorm,
    nn.RMSNorm: FastRMSNorm,
    nn.GLU: FastGLU,
    LlamaRMSNorm: FastLlamaRMSNorm,
    MistralRMSNorm: FastMistralRMSNorm,
    Qwen2RMSNorm: FastQwen2RMSNorm,
    Qwen3RMSNorm: FastQwen3RMSNorm,
    **MLPS,
}


def _alike(x: Tensor, weight: Tensor | None) -> bool:
    """With mixed dtypes, as under autocast, each class has its own rule for the result's."""
    return weight is not None and weight.dtype is x.dtype


def has_own_forward(module: nn.Module) -> bool:
    """Whether `forward` was replaced on the instance, as offloading and adapter libraries do."""
    return "forward" in vars(module)
