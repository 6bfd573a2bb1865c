"""Handing a call to the code for another library's arrays.

A backend is a module with a function for each public one, of the same name and arguments, and
`run_pipeline(pipeline, inputs, out)`. It is imported when its kind of array is first seen, so it
may depend on its library.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# The library's module, its array class, and our backend for it.
_BACKENDS = (
    ("torch", "Tensor", "spinkernels.torch.functions"),
    ("dask.array", "Array", "spinkernels.dask"),
)


def backend_for(*values: object) -> Any:
    """The backend that one of these values needs, or None if NumPy's will do."""
    for library, class_name, backend in _BACKENDS:
        array_class = getattr(sys.modules.get(library), class_name, None)
        if array_class is not None and any(isinstance(value, array_class) for value in values):
            return importlib.import_module(backend)
    return None


def constant_when_traced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing torch or its compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
