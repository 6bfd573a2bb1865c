"""Running a planned kernel on NumPy arrays of any layout.

Arrays that are not contiguous are run a contiguous block at a time. Where the blocks are too short,
they are staged through slabs of bounded size. A repeated call goes straight to the plan that it
used before, unless it needs slabs or has both strides and `out`.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np

from ..runtime.plan import Plan, Problem, Spec
from ..runtime.repeats import CheckedCall
from ..runtime.threads import get_num_threads
from .arrays import (
    Array,
    address_of,
    allocate,
    allocator,
    as_array,
    checked_output,
    may_overlap,
    same_memory,
    spec_of,
)
from .blocks import plan_in_blocks
from .layout import copy_into
from .plans import new_repeats, plan_cache, plan_for

Options: TypeAlias = tuple[Any, ...]

_SLAB_BYTES_PER_THREAD = 256 * 1024
_IMMUTABLE = (type(None), int, float, str, bytes, type, np.number, np.bool_, np.dtype)


class Operation:
    """`planner(*specs, *options)` checks a call and returns its `Problem`. It sees no data.

    An input whose name ends in "?" may be None.
    """

    def __init__(self, planner: Callable[..., Problem], *input_names: str) -> None:
        self.planner = planner
        self.input_names = input_names
        self._repeats = new_repeats()
        #: `call(options, out, *inputs)` gives the result, or a tuple where there are several.
        #: `out` is None or has the same form.
        self.call: Callable[..., Any] = self._first_call
        self._cached_plan = plan_cache(self._new_plan)
        self._plan_in_blocks = plan_cache(partial(plan_in_blocks, planner))

    def _new_plan(self, *specs_and_options: Any) -> Plan:
        return plan_for(self.planner(*specs_and_options))

    def plan(self, specs: Sequence[Spec | None], options: Options) -> Plan:
        if not can_remember(options):
            return self._new_plan(*specs, *options)
        # Dtypes that differ in metadata compare equal, so a cached plan would give the result
        # another call's dtype.
        if any(spec and (spec.dtype.metadata or spec.dtype.names) for spec in specs):
            return self._new_plan(*specs, *options)
        return self._cached_plan(*specs, *options)

    def _first_call(self, *arguments: Any) -> Any:
        # The builtin has to be compiled, which an import should not wait for.
        self.call = self._repeats.builtin(self._checked_call)
        return self._checked_call(*arguments)

    def _checked_call(self, options: Options, out: Any, *given: Any) -> Any:
        inputs = [
            None if value is None and name.endswith("?") else as_array(value, name.rstrip("?"))
            for name, value in zip(self.input_names, given, strict=True)
        ]
        plan = self.plan([None if x is None else spec_of(x) for x in inputs], options)
        results = list(plan.problem.outputs.values())
        outputs = outputs_for(out, results)
        may_repeat = can_remember(options) and all(map(operator.is_, given, inputs))
        repeated: Plan | None = plan
        if not plan.run(*inputs, *outputs):
            self.run_strided(plan, options, inputs, outputs)
            repeated = None
            # A repeat needs results that are contiguous and apart from the inputs: new ones.
            if may_repeat and out is None:
                repeated = self.plan_as_they_lie(plan, options, [*inputs, *outputs])
        if may_repeat and repeated:
            self._remember(repeated, results, options, inputs, takes_out=out is not None)
        if out is not None:
            return out
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _remember(
        self,
        plan: Plan,
        results: Sequence[Spec],
        options: Options,
        inputs: Sequence[Any],
        *,
        takes_out: bool,
    ) -> None:
        shape = inputs[0].shape
        if self._repeats.rivals(shape, plan, takes_out=takes_out):
            return
        readers = (*map(_reader, inputs), *[None] * len(results))
        allocators = tuple(map(allocator, results))
        self._repeats.remember(
            shape, CheckedCall(options, plan.run_at, readers, allocators, takes_out, plan)
        )

    def run_strided(
        self, plan: Plan, options: Options, inputs: Sequence[Array | None], outputs: Sequence[Array]
    ) -> None:
        """Run on arrays that the launcher has refused."""
        problem = plan.problem
        if problem.kernel is None:
            return
        prepared, needs_slabs = [], False
        for (name, spec), x in zip(problem.inputs.items(), inputs, strict=True):
            if x is not None and spec is not None:
                batched = name in problem.batched
                overlapped = [y for y in outputs if may_overlap(x, y)]
                if not all(batched and same_memory(x, y) for y in overlapped):
                    x = _contiguous_copy(x, spec)
                elif not batched:
                    x = _as_specified(x, spec)
                elif any(y is not outputs[0] or not problem.in_place for y in overlapped):
                    # It is an output's own memory, and the kernel cannot work in place there.
                    needs_slabs = True
            prepared.append(x)
        arrays = [*prepared, *outputs]
        if needs_slabs or not (blocks := self.plan_as_they_lie(plan, options, arrays)):
            self._run_in_slabs(options, prepared, outputs)
        elif not blocks.run_at(*(None if x is None else address_of(x) for x in arrays)):
            raise RuntimeError("blocks do not fit their plan; this is a bug in spinkernels")

    def plan_as_they_lie(
        self, plan: Plan, options: Options, arrays: Sequence[Array | None]
    ) -> Plan | None:
        """For operands that are contiguous in long blocks. Its `run_at` does not check overlap."""
        specs = [*plan.problem.inputs.values(), *plan.problem.outputs.values()]
        pairs = zip(arrays, specs, strict=True)
        converts = any(spec and x is not None and x.dtype != spec.dtype for x, spec in pairs)
        if converts or not can_remember(options):
            return None
        return self._plan_in_blocks(
            plan, options, *(() if x is None else x.strides for x in arrays)
        )

    def _run_in_slabs(
        self, options: Options, inputs: Sequence[Array | None], outputs: Sequence[Array]
    ) -> None:
        plan = self.plan([None if x is None else spec_of(x) for x in inputs], options)
        problem = plan.problem
        operands = [*inputs, *outputs]
        specs = [*problem.inputs.values(), *problem.outputs.values()]
        staged = [
            s
            for x, s in zip(operands, specs, strict=True)
            if s and x is not None and not _fits(x, s)
        ]
        slabs = -(-sum(s.nbytes for s in staged) // (_SLAB_BYTES_PER_THREAD * get_num_threads()))
        axis = next((a for a in problem.batch_axes if outputs[0].shape[a] > 1), None)
        if slabs <= 1 or axis is None:
            _run_staged(plan, inputs, outputs)
            return
        size = outputs[0].shape[axis]
        step = max(1, size // slabs)
        for start in range(0, size, step):
            cut = (*[slice(None)] * axis, slice(start, start + step))
            pieces = [
                x[cut] if x is not None and name in problem.batched else x
                for name, x in zip(problem.inputs, inputs, strict=True)
            ]
            self._run_in_slabs(options, pieces, [y[cut] for y in outputs])


def can_remember(options: Options) -> bool:
    """Whether equal options of the same types must mean the same, now and later."""
    return all(map(_is_plain_value, options))


def _is_plain_value(option: object) -> bool:
    if isinstance(option, tuple):
        # (4.0,) must be refused, but it equals (4,) and so would find that shape's plan.
        return all(type(size) is int or isinstance(size, np.integer) for size in option)
    # Being hashable is not enough: a tensor that gives an axis can change.
    kind = type(option)
    return isinstance(option, _IMMUTABLE) or (kind.__module__, kind.__name__) == ("torch", "dtype")


def _reader(checked: Array | None) -> Callable[[Any], int | None] | None:
    """A function that gives the address of an array that is laid out just like this one."""
    if checked is None or checked.flags.c_contiguous:
        # The launcher checks these itself.
        return None
    shape, strides, dtype = checked.shape, checked.strides, checked.dtype

    def address(x: Any) -> int | None:
        is_alike = type(x) is np.ndarray and x.dtype is dtype
        return address_of(x) if is_alike and x.strides == strides and x.shape == shape else None

    return address


def outputs_for(out: Any, specs: Sequence[Spec]) -> list[Array]:
    """The arrays of `out`, once they are checked, or else new ones."""
    if out is None:
        return [allocate(spec) for spec in specs]
    if len(specs) == 1:
        return [checked_output(out, specs[0], "out")]
    if not isinstance(out, tuple | list) or len(out) != len(specs):
        raise TypeError(f"out must be a tuple of {len(specs)} arrays, one for each result")
    outputs = [checked_output(out[i], spec, f"out[{i}]") for i, spec in enumerate(specs)]
    for (i, first), (j, second) in combinations(enumerate(outputs), 2):
        if np.shares_memory(first, second):
            raise ValueError(f"out[{i}] and out[{j}] overlap; each result needs its own memory")
    return outputs


def _fits(array: Array, spec: Spec) -> bool:
    return array.flags.c_contiguous and array.dtype == spec.dtype


def _contiguous_copy(array: Array, spec: Spec) -> Array:
    copy = allocate(spec)
    copy_into(copy, array)
    return copy


def _as_specified(array: Array, spec: Spec) -> Array:
    # An equal dtype may be another object, as after unpickling.
    return array.view(spec.dtype) if _fits(array, spec) else _contiguous_copy(array, spec)


def _run_staged(plan: Plan, inputs: Sequence[Array | None], outputs: Sequence[Array]) -> None:
    problem = plan.problem
    sources = [
        None if x is None or spec is None else _as_specified(x, spec)
        for x, spec in zip(inputs, problem.inputs.values(), strict=True)
    ]
    results = [
        y.view(spec.dtype) if _fits(y, spec) else allocate(spec)
        for y, spec in zip(outputs, problem.outputs.values(), strict=True)
    ]
    if not plan.run(*sources, *results):
        # An output is an input's memory, and this kernel cannot work in place.
        copies = [None if x is None else x.copy() for x in sources]
        if not plan.run(*copies, *results):
            raise RuntimeError("staged arrays do not fit their plan; this is a bug in spinkernels")
    for y, result, spec in zip(outputs, results, problem.outputs.values(), strict=True):
        if not _fits(y, spec):
            copy_into(y, result)
