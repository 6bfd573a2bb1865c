"""The models that can be rotated. A rotation is exact only if each module is the expected one."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN

from .modules import FAST_CLASSES, GATES, has_own_forward
from .record import Record

_CLASS_NAMES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _unsupported(name: str) -> ValueError:
    return ValueError(f"{name} cannot be rotated; only {', '.join(_CLASS_NAMES.values())} can")


def check_config(config: Any) -> None:
    """The checks that need no weights."""
    if config.model_type not in _CLASS_NAMES:
        raise _unsupported(f"a model of type {config.model_type!r}")
    if getattr(config, "quantization_config", None):
        raise ValueError("the model is quantised; rotate the float model, and then quantise it")


def check_saved_class(config: Any) -> None:
    """transformers would load any checkpoint as the stock class, and drop what that lacks."""
    for name in config.architectures or ():
        # Early checkpoints say LLaMAForCausalLM.
        if name.lower() != _CLASS_NAMES[config.model_type].lower():
            raise _unsupported(name)
    if auto_map := getattr(config, "auto_map", None):
        raise _unsupported(f"a model with code of its own (its auto_map is {auto_map})")


def check_activation(record: Record) -> None:
    name = record.activation
    if "R4" in record.blocks and (name not in ACT2FN or type(ACT2FN[name]) not in GATES):
        raise ValueError(f"R4 needs a SiLU or GELU gate, and hidden_act is {name!r}; leave R4 out")


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    name = type(model).__name__
    if name not in _CLASS_NAMES.values() or type(model) is not getattr(transformers, name):
        raise _unsupported(name)
    check_config(model.config)


def check_modules(model: Any) -> None:
    """Refuse a model in which something has been replaced, wrapped or added."""
    with torch.device("meta"):
        stock = dict(type(model)(copy.deepcopy(model.config)).named_modules())
    for name, module in model.named_modules():
        expected = type(stock.get(name))
        if type(module) not in (expected, FAST_CLASSES.get(expected)):
            raise ValueError(
                f"{name} is a {type(module).__name__}, which a stock {type(model).__name__} does "
                "not have there; rotate before quantising, or merge adapters first"
            )
        if _parameter_shapes(module) != _parameter_shapes(stock[name]):
            raise ValueError(
                f"{name} has parameters {_parameter_shapes(module)}, but the config gives "
                f"{_parameter_shapes(stock[name])}; rotate before pruning"
            )
    check_mlps(model)


def _parameter_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(p.shape) for name, p in module.named_parameters(recurse=False)}


def check_mlps(model: Any) -> None:
    """R4 changes an MLP's class, which has no effect once `forward` is set on the instance."""
    for index, layer in enumerate(model.model.layers):
        if has_own_forward(layer.mlp):
            raise ValueError(
                f"model.layers.{index}.mlp has a replaced forward; load the model on one device"
            )


def check_weights(model: Any) -> None:
    owners: dict[tuple[torch.device, int], str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device; load the model without offloading")
        if type(weight) is not nn.Parameter or weight.dtype not in _FLOATS:
            raise ValueError(
                f"{name} is a {type(weight).__name__} of {weight.dtype}; rotate plain float "
                "weights, before quantising or sharding"
            )
        owner = owners.setdefault((weight.device, weight.data_ptr()), name)
        if owner != name and name != "lm_head.weight":
            raise ValueError(f"{name} shares its memory with {owner}; give each its own copy")
