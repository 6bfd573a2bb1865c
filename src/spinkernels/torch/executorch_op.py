# `torch.library.Library` has no annotations.
# mypy: allow-untyped-calls
"""Our kernel behind ExecuTorch's operator `torch.ops.llama.fast_hadamard_transform`."""

import importlib
import threading
import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..ops.hadamard import hadamard
from . import gradients, internals
from .graph import autograd_function
from .operators import OPERATORS, autograd_kernel
from .schemas import Schema, SchemaArgument

_NAME = "fast_hadamard_transform"
_EXECUTORCH_OPERATORS = "executorch.extension.llm.custom_ops.custom_ops"
# The arguments of our own operator, after x.
_OPTIONS = (-1, "executorch", False, None, None, None, None)

_lock = threading.Lock()
# Registrations last only as long as their library object does.
_library: torch.library.Library | None = None


def register_executorch_op() -> None:
    """Make `torch.ops.llama.fast_hadamard_transform` and its `.out` run our kernel on the CPU.

    ExecuTorch need not be installed, and may be imported before or after. Further calls do nothing.
    """
    global _library
    with _lock:
        if _library is None:
            _load_executorch_definitions()
            _library = _register()


def _load_executorch_definitions() -> None:
    """ExecuTorch's library aborts the process if its operator exists, so it has to come first."""
    if find_spec("executorch") is None:
        return
    try:
        importlib.import_module(_EXECUTORCH_OPERATORS)
    except (ImportError, OSError, AssertionError) as error:
        message = f"ExecuTorch's operators did not load ({error}); defining llama::{_NAME} here"
        warnings.warn(message, stacklevel=3)


def _register() -> torch.library.Library:
    library = torch.library.Library("llama", "FRAGMENT")
    if is_theirs := hasattr(torch.ops.llama, _NAME):
        # This is more specific than the key that ExecuTorch's own kernel has, so it wins.
        key = "CPU"
    else:
        key = "CompositeExplicitAutograd"
        library.define(f"{_NAME}(Tensor mat) -> Tensor")
        library.define(f"{_NAME}.out(Tensor mat, *, Tensor(a!) out) -> Tensor(a!)")
    overload = getattr(torch.ops.llama, _NAME).default
    rule = gradients.Rule(_gradient, linear=True)
    schema = Schema(_NAME, [SchemaArgument("mat", "Tensor")], ["out"])
    autograd = autograd_kernel(schema, overload, autograd_function(schema, rule), _decomposed)
    library.impl(_NAME, _transform, key)
    library.impl(f"{_NAME}.out", _transform_into, key)
    library.impl(_NAME, autograd, "Autograd", with_keyset=True)
    if not is_theirs or internals.lacks_meta_kernel(overload):
        library.impl(_NAME, torch.empty_like, "Meta")
    return library


def _check(mat: Tensor) -> None:
    if not mat.is_floating_point():
        raise TypeError(f"mat has dtype {mat.dtype}; it must be a float type")


def _transform(mat: Tensor) -> Any:
    _check(mat)
    # ExecuTorch's fake kernel promises these strides.
    return hadamard(mat.detach(), convention="executorch", out=torch.empty_like(mat))


def _transform_into(mat: Tensor, *, out: Tensor) -> Any:
    _check(mat)
    return torch.ops.spinkernels.hadamard.out(mat, *_OPTIONS, out=out)


def _decomposed(mat: Tensor) -> Any:
    return OPERATORS["hadamard"].decomposed(mat, *_OPTIONS)


def _gradient(grads: gradients.Gradients, needs: gradients.Needs, mat: None) -> gradients.Gradients:
    return gradients.RULES["hadamard"].gradients(grads, needs, mat, *_OPTIONS)
