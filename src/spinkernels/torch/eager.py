"""Running a kernel on ordinary CPU tensors, without the dispatcher.

The launcher trusts the addresses that it is given. So a call first goes through NumPy views, which
check everything, and only a later call on tensors that are alike in every way passes addresses.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._prims_common import make_contiguous_strides_for
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from ..ops.arrays import Array, spec_of
from ..ops.operation import Operation, Options
from ..ops.plans import plan_cache
from ..runtime.plan import Plan, Spec
from .views import array_of, torch_dtype, view_of

# For one shape and set of options: other dtypes, inference mode, and so on.
_CALLS_KEPT = 6
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Any other key marks a tensor whose memory is not its value: negated, wrapped, on another device.
_PLAIN_KEYS = (
    torch.DispatchKeySet(DispatchKey.CPU)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.AutogradCPU)
    .add(DispatchKey.AutocastCPU)
    .raw_repr()
)
_guards: Any = torch._C._dynamo.guards
_increment_versions = torch._C._increment_version


def is_observed() -> bool:
    """Whether a tracer, a mode or a transform must see every operator that runs."""
    return (
        is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether this is just CPU memory, and no gradient is needed for it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and not torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_KEYS
        and not (tensor.requires_grad and is_grad_enabled())
    )


@lru_cache(maxsize=256)
def _allocator(spec: Spec) -> Callable[[], Tensor]:
    # This is what Inductor allocates with. It takes a quarter of the time of `torch.empty`.
    strides = make_contiguous_strides_for(spec.shape)
    return partial(_guards._empty_strided_cpu, tuple(spec.shape), strides, torch_dtype(spec.dtype))


def _expectation(operand: Any) -> tuple[Callable[[Any], bool], int, int]:
    """A test for operands like this one, and for a tensor the bytes in an element and in all."""
    if not isinstance(operand, Tensor):
        # None or a NumPy array, which the launcher checks itself.
        return type(operand).__instancecheck__, 0, 0
    # Dynamo's guard compares class, dispatch keys, dtype, shape, strides and requires_grad at once.
    sizes, strides = list(operand.shape), list(operand.stride())
    guard = _guards.TensorGuards(
        operand, dynamic_dims_sizes=[sizes], dynamic_dims_strides=[strides]
    )
    return guard.check, operand.element_size(), operand.nbytes


class _Call:
    """A checked call whose operands were all just as its plan wants them."""

    __slots__ = ("allocators", "expectations", "plan", "requires_grad", "run_at")

    def __init__(self, plan: Plan, operands: Sequence[Any]) -> None:
        self.expectations = list(map(_expectation, operands))
        self.requires_grad = any(isinstance(x, Tensor) and x.requires_grad for x in operands)
        self.allocators = list(map(_allocator, plan.problem.outputs.values()))
        # The launcher compares dtypes by address, so the plan must outlive its use here.
        self.plan = plan
        self.run_at = plan.run_at

    def matches(self, operands: Sequence[Any]) -> bool:
        return all(test(x) for x, (test, _, _) in zip(operands, self.expectations, strict=True))


def _no_calls(*_: object) -> list[_Call]:
    return []


class Runner:
    """An `Operation` for tensors. Beside a tensor, an input may be anything that NumPy takes."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._calls = plan_cache(_no_calls)

    def repeat(self, options: Options, out: Any, *inputs: Any) -> Any:
        """The result if `run` has seen a call just like this one, else None. Safe for anything."""
        if is_observed():
            return None
        operands = inputs if out is None else inputs + (out if type(out) is tuple else (out,))
        try:
            calls = self._calls(inputs[0].shape, len(operands), type(out), *options)
        except (AttributeError, TypeError, RuntimeError):
            return None
        for call in calls:
            addresses = []
            # The count is in the key, and a keyword for `zip` would cost 0.1 µs.
            for x, (test, item_bytes, total_bytes) in zip(operands, call.expectations):  # noqa: B905
                if not test(x):
                    break
                if item_bytes:
                    # A storage can be freed, or shrunk, under its tensor.
                    if x.untyped_storage().nbytes() < x.storage_offset() * item_bytes + total_bytes:
                        return None
                    x = x.data_ptr()
                addresses.append(x)
            else:
                break
        else:
            return None
        if call.requires_grad and is_grad_enabled():
            return None
        if out is not None:
            if not call.run_at(*addresses):
                return None
            _increment_versions(out if type(out) is tuple else (out,))
            return out
        if len(allocators := call.allocators) == 1:
            result = allocators[0]()
            return result if call.run_at(*addresses, result.data_ptr()) else None
        results = tuple([allocate() for allocate in allocators])
        return results if call.run_at(*addresses, *map(Tensor.data_ptr, results)) else None

    def run(self, options: Options, out: Any, *inputs: Any) -> Any:
        """The result, or a tuple of them. Every tensor must be an ordinary one on the CPU."""
        if (result := self.repeat(options, out, *inputs)) is not None:
            return result
        arrays = [
            None if value is None and name.endswith("?") else array_of(value, name.rstrip("?"))
            for name, value in zip(self.operation._input_names, inputs, strict=True)
        ]
        plan = self.operation.plan([None if x is None else spec_of(x) for x in arrays], options)
        specs = plan.problem.outputs.values()
        if out is None:
            results = tuple(_allocator(spec)() for spec in specs)
        else:
            results = tuple(out) if len(specs) > 1 else (out,)
        views = [view_of(y, "out") for y in results]
        self.operation.call(options, tuple(views) if len(views) > 1 else views[0], *arrays)
        if out is not None:
            _increment_versions(results)
        operands = inputs if out is None else inputs + results
        if _can_repeat(plan, operands, [*arrays, *views]):
            self._remember(plan, options, out, operands)
        if out is not None:
            return out
        return results if len(results) > 1 else results[0]

    def _remember(self, plan: Plan, options: Options, out: Any, operands: Sequence[Any]) -> None:
        try:
            calls = self._calls(operands[0].shape, len(operands), type(out), *options)
        except TypeError:
            return
        if not any(call.matches(operands) for call in calls):
            calls[:] = [_Call(plan, operands), *calls[: _CALLS_KEPT - 1]]


def _can_repeat(plan: Plan, operands: Sequence[Any], arrays: Sequence[Array | None]) -> bool:
    specs = [*plan.problem.inputs.values(), *plan.problem.outputs.values()]
    return not is_observed() and all(
        (array is None and value is None)
        or (
            array is not None
            and array.flags.c_contiguous
            and spec_of(array) == spec
            and (is_plain(value) if isinstance(value, Tensor) else value is array)
        )
        for value, array, spec in zip(operands, arrays, specs, strict=False)
    )
