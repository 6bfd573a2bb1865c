# Many of these functions have no annotations.
# mypy: allow-untyped-calls
"""The private torch functions that this package uses, each beside the public way to do without it.

A private function can change its meaning between releases, and the kernels trust the answers with
raw addresses. So on a series that is not listed here, only the public ways are taken. Then every
call goes through the dispatcher, which gives the same results and costs tens of microseconds more.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

#: Add a series once `pytest tests/torch -m ""` passes with it.
_KNOWN_SERIES = ("2.13.", "2.14.")
IS_KNOWN_SERIES = torch.__version__.startswith(_KNOWN_SERIES)

if IS_KNOWN_SERIES:
    from torch._C import (
        DispatchKey,
        _are_functorch_transforms_active,
        _is_torch_function_mode_enabled,
        _is_tracing,
        _len_torch_dispatch_stack,
    )
    from torch._prims_common import make_contiguous_strides_for

    _guards: Any = torch._C._dynamo.guards
    # Any other key marks a tensor whose memory is not its value: negated, wrapped, elsewhere.
    _PLAIN_KEYS = (
        torch.DispatchKeySet(DispatchKey.CPU)
        .add(DispatchKey.ADInplaceOrView)
        .add(DispatchKey.AutogradCPU)
        .add(DispatchKey.AutocastCPU)
        .raw_repr()
    )

#: Tells autograd that these tensors were written to.
increment_versions: Callable[[Any], None] = (
    torch._C._increment_version if IS_KNOWN_SERIES else torch.autograd.graph.increment_version
)
_set_grad_enabled: Callable[[bool], Any] = (
    torch._C._set_grad_enabled if IS_KNOWN_SERIES else torch.set_grad_enabled
)
#: `torch.nn.functional.glu`, without its Python wrapper.
aten_glu: Callable[[Tensor, int], Tensor] = (
    torch._C._nn.glu if IS_KNOWN_SERIES else torch.nn.functional.glu
)


def is_observed() -> bool:
    """Whether a tracer, a mode or a transform may need to see every operator that runs.

    No public function tells, so on another series the answer is always yes.
    """
    return (
        is_dynamo_compiling()
        or not IS_KNOWN_SERIES
        or _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def without_gradient(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`torch.no_grad`, without its objects. Gradients must be enabled, as they are afterwards."""
    _set_grad_enabled(False)
    try:
        return function(*arguments)
    finally:
        _set_grad_enabled(True)


def unobserved_apply(function: Any) -> Any:
    """An autograd function's `apply`, without the wrapper that serves `torch.func`.

    Call it only if not `is_observed()`.
    """
    owner: Any = super(torch.autograd.Function, function) if IS_KNOWN_SERIES else function
    return owner.apply


def enter_backward_directly(function: Any) -> None:
    """Spare an autograd function the wrapper that looks for its `backward` on every pass."""
    if IS_KNOWN_SERIES:
        function._backward_cls.apply = function.backward


def is_jit_tracing() -> bool:
    return _is_tracing() if IS_KNOWN_SERIES else bool(torch.jit.is_tracing())  # type: ignore[attr-defined]


def is_bare_memory(tensor: Tensor) -> bool:
    """Whether its value is just what its CPU memory holds. Ask only if not `is_observed()`."""
    return not torch._C._dispatch_keys(tensor).raw_repr() & ~_PLAIN_KEYS


def likeness_check(tensor: Tensor) -> Callable[[Any], bool]:
    """Dynamo's guard, which compares class, keys, dtype, shape, strides and requires_grad at once.

    Ask only if not `is_observed()`.
    """
    sizes, strides = list(tensor.shape), list(tensor.stride())
    guard = _guards.TensorGuards(tensor, dynamic_dims_sizes=[sizes], dynamic_dims_strides=[strides])
    check: Callable[[Any], bool] = guard.check
    return check


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    if not IS_KNOWN_SERIES:
        return partial(torch.empty, shape, dtype=dtype, device="cpu")
    # This is what Inductor allocates with. It takes a quarter of the time of `torch.empty`.
    return partial(_guards._empty_strided_cpu, shape, make_contiguous_strides_for(shape), dtype)


def is_transformed(tensors: Sequence[Tensor]) -> bool:
    """Whether `torch.func` or forward-mode AD is at work on these."""
    if IS_KNOWN_SERIES:
        if _are_functorch_transforms_active():
            return True
        if forward_ad._current_level < 0:
            return False
    elif any(torch.func.debug_unwrap(x, recurse=False) is not x for x in tensors):
        return True
    return any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def below_autograd(overload: Any, keys: Any, *arguments: Any) -> Any:
    """Run an operator from its own autograd kernel, which was given `keys`."""
    if not IS_KNOWN_SERIES:
        lower = keys.remove(torch.DispatchKey.AutogradFunctionality)
        return overload.redispatch(lower, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return overload(*arguments)


def lacks_meta_kernel(overload: Any) -> bool:
    """For another library's operator. On another series, that library is trusted to have one."""
    has_kernel = IS_KNOWN_SERIES and torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(has_kernel and not has_kernel(overload.name(), "Meta"))


def register_pytree(kind: Any, name: str, tensors: Sequence[str], options: Sequence[str]) -> None:
    """For a class that is made from those attributes, in that order.

    The public `register_dataclass` would trace the options as inputs, so this has no public way.
    """

    def flatten(value: Any) -> tuple[list[Any], list[Any]]:
        return [getattr(value, n) for n in tensors], [getattr(value, n) for n in options]

    try:
        from torch.utils._pytree import GetAttrKey, register_pytree_node
    except ImportError:
        warnings.warn(f"this torch cannot pass a {name} through vmap or export", stacklevel=2)
        return
    register_pytree_node(
        kind,
        flatten,
        lambda leaves, context: kind(*leaves, *context),
        serialized_type_name=name,
        flatten_with_keys_fn=lambda value: (
            [(GetAttrKey(n), getattr(value, n)) for n in tensors],
            flatten(value)[1],
        ),
    )
