"""Swapping a model's norms and gates for the kernels."""

import sys
from collections import Counter
from typing import TypeVar

from torch import nn

from .modules import FAST_CLASSES, GATES, MLPS, has_own_forward

Model = TypeVar("Model", bound=nn.Module)

_ORIGINAL_CLASSES = {fast: original for original, fast in FAST_CLASSES.items()}


def accelerate(model: Model, *, quiet: bool = False) -> Model:
    """Swap in the kernels for the norms and gates of `model`, in place, and return it.

    Only modules of exactly a known class change, and they keep their parameters, hooks and
    state-dict names. The kernels run on the CPU, under `torch.no_grad` or `torch.inference_mode`.
    Unless `quiet`, one line on standard error says what was swapped.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    known = [module for module in model.modules() if _is_known(module)]
    counts = Counter(type(module).__name__ for module in known)
    for module in known:
        module.__class__ = FAST_CLASSES[type(module)]
    if not quiet:
        swapped = ", ".join(f"{count} {name}" for name, count in counts.items()) or "nothing"
        print(f"spinkernels: swapped {swapped} in {type(model).__name__}", file=sys.stderr)
    return model


def swapped_modules(model: nn.Module) -> dict[str, type]:
    """The name of each module that `accelerate` has swapped, and the class that it had."""
    return {
        name: _ORIGINAL_CLASSES[type(module)]
        for name, module in model.named_modules()
        if type(module) in _ORIGINAL_CLASSES
    }


def _is_known(module: nn.Module) -> bool:
    if type(module) not in FAST_CLASSES or has_own_forward(module):
        return False
    if type(module) in MLPS:
        activation = module.get_submodule("act_fn")
        return type(activation) in GATES and not has_own_forward(activation)
    # Pruning and weight normalisation put a computed tensor in a parameter's place.
    return not {"weight", "bias"} & vars(module).keys()
