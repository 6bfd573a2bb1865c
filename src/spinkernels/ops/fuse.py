"""Chains of stages that compile to one kernel."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ..kernels.pipeline import INPUT_NAMES
from ..runtime import compiler
from ..runtime.plan import Problem, Spec
from ..simd.elements import compute_type
from ..simd.kernel import emit_kernel
from ..simd.program import Program
from . import checks
from .arrays import Array, as_array
from .backends import backend_for
from .declarations import BoundOp
from .gates import gate_specs, halved_shape
from .linear import multiply, tokens_problem
from .operation import Operation
from .plans import current_target
from .quantize import Quantized, packing, quantize_step
from .rows import rows_problem
from .stages import GLU, GeGLU, Linear, Quantize, Stage, SwiGLU, parameters_of

MAX_STAGES = 12


def fuse(*stages: Stage) -> "Pipeline":
    """One kernel that runs the stages in turn on each row, while the row is in cache.

    A gate can only come first, and `Quantize` or `Linear` only last.
    """
    return Pipeline(*stages)


class Pipeline:
    """What `fuse` returns. Call it with `x`, or with `gate` and `up` after SwiGLU or GeGLU."""

    def __init__(self, *stages: Stage) -> None:
        _check_chain(stages)
        self.stages = stages
        self._input_names = INPUT_NAMES[2 if isinstance(stages[0], SwiGLU | GeGLU) else 1]
        named = [item for stage in stages for item in parameters_of(stage).items()]
        # Tensors stay as they are, for their backend.
        self._parameters = tuple(
            value if value is None or backend_for(value) else as_array(value, name)
            for name, value in named
        )
        # A weight's signs are as long as its padded rows, which are not the pipeline's.
        own = len(named) - isinstance(stages[-1], Linear)
        _check_parameters([name for name, _ in named[:own]], self._parameters[:own])
        optional = (f"{name}?" for name, _ in named)
        self._operation = Operation(partial(plan_stages, stages), *self._input_names, *optional)
        # A parameter fixes the row length, so every other check can be made now too.
        arrays = [p for p in self._parameters[:own] if p is not None]
        if arrays and all(type(p) is np.ndarray for p in arrays):
            length = len(arrays[0]) * (2 if isinstance(stages[0], GLU) else 1)
            bound(self).problem(*[Spec((length,), checks.FLOAT64)] * len(self._input_names))

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """The result, which is a `Quantized` after `Quantize`. `out` has the result's form."""
        if len(inputs) != len(self._input_names):
            raise TypeError(
                f"{self!r} takes {' and '.join(self._input_names)}, but got {len(inputs)} arrays"
            )
        backend = not type(inputs[0]) is type(inputs[-1]) is np.ndarray and backend_for(*inputs)
        last = self.stages[-1]
        if isinstance(last, Linear) and not backend:
            return self._multiply(last, list(map(as_array, inputs, self._input_names)), out)
        if not isinstance(last, Quantize):
            if backend:
                return backend.run_pipeline(self, inputs, out)
            return self._operation.call((), out, *inputs, *self._parameters)
        arrays = None if out is None else _quantized_arrays(out, last)
        if backend:
            values, scales = backend.run_pipeline(self, inputs, arrays)
        else:
            values, scales = self._operation.call((), arrays, *inputs, *self._parameters)
        return Quantized(values, scales, last.bits, last.group) if out is None else out

    def _multiply(self, last: Linear, inputs: Sequence[Array], out: Any) -> Any:
        tokens = self._operation.call((), None, *inputs, *self._parameters)
        dtypes = tuple(x.dtype for x in inputs)
        return multiply(tokens, last.weight, last.bias, float_dtype(self.stages[0], dtypes), out)

    def __repr__(self) -> str:
        return f"fuse({', '.join(map(repr, self.stages))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return fuse, self.stages

    def llvm_ir(self, size: int, dtype: Any = "float32") -> str:
        """The optimised LLVM IR for inputs whose last axis has `size` elements."""
        return compiler.optimised_ir(self._program(size, dtype))

    def assembly(self, size: int, dtype: Any = "float32") -> str:
        """The assembly for inputs whose last axis has `size` elements."""
        return compiler.assembly(self._program(size, dtype))

    def _program(self, size: int, dtype: Any) -> Program:
        row = Spec((checks.positive_integer(size, "size"),), checks.requested_dtype(dtype))
        problem = bound(self).problem(*[row] * len(self._input_names))
        assert problem.kernel is not None
        program = Program(current_target())
        emit_kernel(program, "pipeline", problem.kernel, problem.signature)
        return program


def bound(pipeline: Pipeline) -> BoundOp:
    """For the package's other layers. It is not a method, since `Pipeline` is public."""
    return BoundOp(pipeline._operation, (), pipeline._parameters)


def _quantized_arrays(out: Any, stage: Quantize) -> tuple[Any, Any]:
    if not isinstance(out, Quantized):
        raise TypeError(f"out must be a Quantized, like the result, not {type(out).__name__}")
    if (out.bits, out.group) != (stage.bits, stage.group):
        raise ValueError(
            f"out has bits={out.bits}, group={out.group}, but the last stage is {stage}"
        )
    return out.values, out.scales


def _check_chain(stages: Sequence[Stage]) -> None:
    if not 1 <= len(stages) <= MAX_STAGES:
        raise ValueError(f"fuse takes 1 to {MAX_STAGES} stages, not {len(stages)}")
    for position, stage in enumerate(stages, 1):
        if not isinstance(stage, Stage):
            raise TypeError(f"stage {position} is {stage!r}; it must be a stage such as Hadamard()")
        if isinstance(stage, GLU | SwiGLU | GeGLU) and position > 1:
            raise ValueError(
                f"{stage} is stage {position}, but a gate can only be first: "
                "it needs two rows, and a stage hands on one"
            )
        if isinstance(stage, Quantize) and position < len(stages):
            raise ValueError(
                f"{stage} is stage {position} of {len(stages)}, but it can only be last: "
                "it gives integers, and a stage needs floats"
            )
        if isinstance(stage, Linear) and position < len(stages):
            raise ValueError(
                f"{stage} is stage {position} of {len(stages)}, but it can only be last: "
                "it works on many rows at once"
            )


def _check_parameters(names: Sequence[str], values: Sequence[Any]) -> None:
    shapes = [(n, tuple(v.shape)) for n, v in zip(names, values, strict=True) if v is not None]
    for name, shape in shapes:
        if len(shape) != 1:
            raise ValueError(f"{name} has shape {shape}; it must be a vector as long as a row")
        if shape != shapes[0][1]:
            raise ValueError(
                f"{shapes[0][0]} has length {shapes[0][1][0]} and {name} has length {shape[0]}; "
                "every stage works on rows of one length"
            )


def float_dtype(first: Stage, dtypes: Sequence[checks.DType]) -> checks.DType:
    """The type of a chain's floats, from those of its inputs."""
    if isinstance(first, GLU) and first.dtype is not None:
        return checks.requested_dtype(first.dtype)
    if dtypes[0] == dtypes[-1]:
        return dtypes[0]
    return gate_specs(*(Spec((), dtype) for dtype in dtypes))[-1].dtype


def plan_stages(stages: Sequence[Stage], *specs: Any) -> Problem:
    """`specs` are those of the inputs, and then of the stages' parameters."""
    first, last, remaining = stages[0], stages[-1], iter(specs)
    if isinstance(first, SwiGLU | GeGLU):
        *inputs, out = gate_specs(next(remaining), next(remaining))
    else:
        x = next(remaining)
        out = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
        inputs = [out]
    checks.last_axis(out.shape)
    if isinstance(first, GLU):
        out = Spec(halved_shape(out.shape, len(out.shape) - 1), float_dtype(first, [out.dtype]))
    *batch, length = shape = out.shape
    if isinstance(last, Quantize):
        _, out = quantize_step(shape, last.bits, last.group)
    compute = compute_type(*(checks.element_of(spec.dtype) for spec in (*inputs, out)))
    steps = [s._step(shape, compute, [next(remaining) for _ in s._parameters]) for s in stages]
    if isinstance(last, Linear):
        return tokens_problem(steps, inputs, out, halves_input=isinstance(first, GLU))
    return rows_problem(
        steps,
        inputs,
        out,
        rows=math.prod(batch),
        length=length,
        batch_axes=range(len(batch)),
        halves_input=isinstance(first, GLU),
        packing=packing(last.bits) if isinstance(last, Quantize) else 1,
    )
