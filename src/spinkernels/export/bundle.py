"""Compiling what was asked for, and writing its files."""

import os
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from .. import atomic
from ..ops import checks
from ..ops.plans import current_target, planning_for
from ..runtime import compiler
from ..runtime.plan import Spec
from ..simd import memory
from ..simd.program import Program
from ..simd.target import Target
from .executorch import binding_files
from .functions import Function, plan_function
from .header import DTYPE_NAMES, header
from .names import checked_name
from .recipes import recipe_for
from .targets import export_target, protect_branches
from .wrapper import emit_function

# Keeps every size and offset within 64 bits.
_LARGEST_ROW = 1 << 40


def export_kernel(
    stages: Any,
    *,
    size: Any = None,
    dtype: Any = None,
    target: str,
    cpu: str | None = None,
    name: str,
    directory: str | os.PathLike[str],
    executorch: bool | str = False,
    runtime_parameters: Collection[str] = (),
    parameter_dtype: Any = None,
    **options: Any,
) -> list[Path]:
    """Write `name`.o and `name`.h into `directory`, and return the paths of all files written.

    `stages` is an op such as "hadamard", a chain such as "swiglu+hadamard+quantize", a stage or a
    pipeline. `options` are the ops' keywords. `size` is the length of an input row, or its shape
    as a tuple. A list of sizes or of dtypes gives one function for each. "linear" takes a
    `QuantizedWeight` as `weight`, and then needs no size.

    Arrays among the options are stored in the object. `runtime_parameters` names those, "weight"
    and "bias", that the C caller passes instead; they have `parameter_dtype`, or else `dtype`.

    `executorch` also writes a binding and a CMake file. It is "llama" for ExecuTorch's own
    Hadamard operator, "spinkernels" for this package's operators, or True for the first that fits.
    """
    machine = export_target(target, cpu)
    with planning_for(machine):
        functions = plan_functions(
            stages, size, dtype, name, runtime_parameters, parameter_dtype, options
        )
        binding = {} if executorch is False else binding_files(name, functions, executorch)
        program, scratch_bytes = emit_functions(functions, machine)
    texts = {f"{name}.h": header(name, machine, functions, scratch_bytes), **binding}
    files = {f"{name}.o": compiler.object_code(program)}
    files |= {file: text.encode() for file, text in texts.items()}
    return atomic.new_files(Path(directory), files)


def plan_functions(
    stages: Any,
    size: Any,
    dtype: Any,
    name: str,
    runtime_parameters: Collection[str] = (),
    parameter_dtype: Any = None,
    options: Mapping[str, Any] | None = None,
) -> list[Function]:
    checked_name(name)
    is_int16 = all(_spelling(each) == "int16" for each in _listed(dtype, "dtype"))
    recipe = recipe_for(
        "hadamard_int16" if stages == "hadamard" and is_int16 else stages, options or {}
    )
    if size is None:
        size = recipe.implied_size()
    if dtype is None:
        dtype = "int16" if recipe.op == "hadamard_int16" else "float32"
    runtime = [runtime_parameters] if isinstance(runtime_parameters, str) else runtime_parameters
    if parameter_dtype is not None and not runtime:
        raise ValueError("parameter_dtype is for run-time parameters, and none is named")
    shapes = list(dict.fromkeys(map(_shape, _listed(size, "size"))))
    dtypes = list(dict.fromkeys(_dtype(each, recipe.op) for each in _listed(dtype, "dtype")))
    functions = []
    for shape, element in product(shapes, dtypes):
        parts = [name, *["x".join(map(str, shape))] * (len(shapes) > 1)]
        parts += [element.name] * (len(dtypes) > 1)
        row = Spec(shape, element)
        functions.append(plan_function("_".join(parts), recipe, row, runtime, parameter_dtype))
    return functions


def emit_functions(functions: Sequence[Function], target: Target) -> tuple[Program, dict[str, int]]:
    """One program with all the functions, and the bytes of scratch that each needs.

    The functions were planned for `target`, whose `planning_for` is still in force.
    """
    assert current_target() == target
    program = Program(target)
    # Functions for several dtypes share one copy of a weight.
    table = cache(memory.table)
    scratch_bytes = {each.name: emit_function(program, each, table) for each in functions}
    protect_branches(program)
    return program, scratch_bytes


def _listed(value: Any, name: str) -> list[Any]:
    if isinstance(value, list) and not value:
        raise ValueError(f"{name} is an empty list; give at least one")
    return value if isinstance(value, list) else [value]


def _shape(size: Any) -> tuple[int, ...]:
    sizes = size if isinstance(size, tuple) and size else (size,)
    shape = tuple(checks.positive_integer(length, "size") for length in sizes)
    if Spec(shape, checks.FLOAT32).size > _LARGEST_ROW:
        raise ValueError(f"size {size} is too large; a row holds at most 2^40 elements")
    return shape


def _spelling(dtype: Any) -> str:
    return np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def _dtype(dtype: Any, op: str) -> checks.DType:
    """Unlike the Python functions, C ones promote nothing."""
    accepted = {
        "hadamard": (*checks.FLOAT_DTYPES, "complex64", "complex128"),
        "hadamard_int16": ("int16",),
        "transpose": DTYPE_NAMES,
        "permute": DTYPE_NAMES,
    }.get(op, tuple(checks.FLOAT_DTYPES))
    if (spelling := _spelling(dtype)) not in accepted:
        raise TypeError(f"dtype for {op} must be one of {', '.join(accepted)}, not {spelling!r}")
    return checks.FLOAT_DTYPES.get(spelling) or np.dtype(spelling)
