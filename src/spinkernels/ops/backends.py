"""Handing a call to the code for another library's arrays.

A backend is a module with these functions. It is imported when its kind of array is first seen, so
it may depend on its library.

    run(name, options, out, *inputs)     the op of that name, with what `Operation.call` takes
    run_afresh(...)                      the same, but never as a repeat, which skips all checks
    run_pipeline(pipeline, inputs, out)
    run_linear(x, w, bias, out)

Several results, and their `out`, are a tuple.
"""

import importlib
from collections.abc import Callable
from sys import modules
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_TORCH_BACKEND = "spinkernels.torch.functions"
_DASK_BACKEND = "spinkernels.dask"


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing torch or its compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Dynamo traces `backend_for`. It cannot follow an import or fill a cache, so both happen in
# `_is_tensor_class`, which it runs for real and before it reads `_torch_backend`.
_torch_backend: Any = None
_tensor_classes: set[type] = set()


@constant_when_traced
def _is_tensor_class(kind: type) -> bool:
    global _torch_backend
    if kind in _tensor_classes:
        return True
    if not issubclass(kind, getattr(modules.get("torch"), "Tensor", ())):
        return False
    _torch_backend = importlib.import_module(_TORCH_BACKEND)
    _tensor_classes.add(kind)
    return True


def backend_for(*values: object) -> Any:
    """The backend that one of these values needs, or None if NumPy's will do."""
    for value in values:
        if _is_tensor_class(type(value)):
            return _torch_backend
    dask_array = getattr(modules.get("dask.array"), "Array", None)
    if dask_array is not None and any(isinstance(value, dask_array) for value in values):
        return importlib.import_module(_DASK_BACKEND)
    return None
