"""Running a kernel on ordinary CPU tensors, without the dispatcher.

The launcher trusts the addresses that it is given. So a call first goes through NumPy views, which
check everything, and only a later call on tensors that are alike in every way passes addresses.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from ..ops.arrays import Array, ask_for_huge_pages, spec_of
from ..ops.operation import Operation, Options, can_remember
from ..ops.plans import new_repeats
from ..runtime.plan import Plan, Spec
from ..runtime.repeats import CheckedCall
from . import internals
from .internals import is_observed
from .views import array_of, extent_of, torch_dtype, view_of

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# glibc maps this much anew for every tensor. Faulting it in by small pages takes four times as long
# as the kernel does. NumPy asks for huge pages itself.
_FRESHLY_MAPPED_BYTES = 32 * 1024 * 1024


def is_bare(tensor: Tensor) -> bool:
    """Whether this is just CPU memory."""
    return type(tensor) in PLAIN_TYPES and internals.is_bare_memory(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether this is just CPU memory, and no gradient is needed for it."""
    return not (tensor.requires_grad and is_grad_enabled()) and is_bare(tensor)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    return not is_observed() and all(map(is_plain, tensors))


@lru_cache(maxsize=256)
def _allocator(spec: Spec) -> Callable[[], Tensor]:
    allocate = internals.allocator(tuple(spec.shape), torch_dtype(spec.dtype))

    def in_huge_pages() -> Tensor:
        tensor = allocate()
        ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    return in_huge_pages if spec.nbytes >= _FRESHLY_MAPPED_BYTES else allocate


def _reader(operand: Any) -> Callable[[Any], int | None] | None:
    """A function that gives the address of a tensor that is just like this one."""
    if not isinstance(operand, Tensor):
        # None or a NumPy array, which the launcher checks itself.
        return None
    is_alike = internals.likeness_check(operand)
    item_bytes, learns = operand.element_size(), operand.requires_grad
    total_bytes = extent_of(operand) * item_bytes

    def address(x: Any) -> int | None:
        # On a nested tensor, torch's guard would abort the process.
        if getattr(x, "is_nested", True) or not is_alike(x) or (learns and is_grad_enabled()):
            return None
        # A storage can be freed, or shrunk, under its tensor.
        is_whole = x.untyped_storage().nbytes() >= x.storage_offset() * item_bytes + total_bytes
        return x.data_ptr() if is_whole else None

    return address


def _accepts(checked: CheckedCall, operands: Sequence[Any]) -> bool:
    return all(
        not isinstance(x, Tensor) if read is None else read(x) is not None
        for x, read in zip(operands, checked.readers, strict=False)
    )


class Runner:
    """An `Operation` for tensors. Beside a tensor, an input may be anything that NumPy takes."""

    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        self._repeats = new_repeats()
        #: `repeat`, for a caller that has asked `is_observed` itself.
        self.repeat_unobserved: Callable[..., Any] = lambda *_: None

    def repeat(self, *arguments: Any) -> Any:
        """The result if `run` has seen a call just like this one, else None.

        It takes what `run` takes, but unchecked: a tensor of any other kind just gives None.
        """
        return None if is_observed() else self.repeat_unobserved(*arguments)

    def run(self, options: Options, out: Any, *inputs: Any) -> Any:
        """The result, or a tuple of them. Every tensor must be an ordinary one on the CPU."""
        may_repeat = not is_observed()
        if may_repeat and (result := self.repeat_unobserved(options, out, *inputs)) is not None:
            return result
        arrays = [
            None if value is None and name.endswith("?") else array_of(value, name.rstrip("?"))
            for name, value in zip(self.operation.input_names, inputs, strict=True)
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
            internals.increment_versions(results)
        operands, memory = inputs if out is None else inputs + results, [*arrays, *views]
        if may_repeat and _can_repeat(plan, operands, memory):
            if all(x is None or x.flags.c_contiguous for x in memory):
                self._remember(plan, specs, options, out, operands)
            # Only a new result is sure not to overlap a strided input.
            elif out is None and (blocks := self.operation.plan_as_they_lie(plan, options, memory)):
                self._remember(blocks, specs, options, out, operands)
        if out is not None:
            return out
        return results if len(results) > 1 else results[0]

    def _remember(
        self,
        plan: Plan,
        results: Iterable[Spec],
        options: Options,
        out: Any,
        operands: Sequence[Any],
    ) -> None:
        shape, takes_out = operands[0].shape, out is not None
        rivals = self._repeats.rivals(shape, plan, takes_out=takes_out)
        if not can_remember(options) or any(_accepts(rival, operands) for rival in rivals):
            return
        # A repeat's backward pass gets the options as they are, and Dynamo cannot convert NumPy's.
        learns = any(getattr(x, "requires_grad", False) for x in operands)
        if learns and any(isinstance(option, np.generic) for option in options):
            return
        allocators = tuple(map(_allocator, results))
        readers = (
            *map(_reader, operands),
            *[Tensor.data_ptr] * (0 if takes_out else len(allocators)),
        )
        afterwards = internals.increment_versions if takes_out else None
        self._repeats.remember(
            shape,
            CheckedCall(options, plan.run_at, readers, allocators, takes_out, plan, afterwards),
        )
        self.repeat_unobserved = self._repeats.builtin(None)


def _can_repeat(plan: Plan, operands: Sequence[Any], arrays: Sequence[Array | None]) -> bool:
    specs = [*plan.problem.inputs.values(), *plan.problem.outputs.values()]
    return all(
        (array is None and value is None)
        or (
            array is not None
            and spec_of(array) == spec
            and (
                is_plain(value)
                if isinstance(value, Tensor)
                else value is array and array.flags.c_contiguous
            )
        )
        for value, array, spec in zip(operands, arrays, specs, strict=False)
    )
