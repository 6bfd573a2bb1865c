# `torch.library.Library` has no annotations.
# mypy: allow-untyped-calls
"""Registering `torch.ops.spinkernels.*`.

An operator's parts have its name in `schemas`, `cpu`, `shapes`, `decompositions` and `gradients`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from ..ops.quantize import Quantized
from . import batching, cpu, decompositions, gradients, shapes
from .schemas import NAMESPACE, SCHEMAS, Schema
from .views import require_dense

Kernel: TypeAlias = Callable[..., Any]

_library = torch.library.Library(NAMESPACE, "DEF")


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among these values, and in those that are lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _packed(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _below_autograd(overload: Kernel, *arguments: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return overload(*arguments)


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    return forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def autograd_kernel(overload: Kernel, recorded: Kernel, decomposed: Kernel) -> Kernel:
    """`recorded` runs the operator when a backward pass may follow.

    `torch.library.register_autograd` would drop forward-mode tangents and refuse `torch.func`.
    """

    def kernel(*arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        if torch._C._are_functorch_transforms_active() or _has_tangent(tensors):
            return decomposed(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return recorded(*arguments)
        return _below_autograd(overload, *arguments)

    return kernel


class Operator:
    """One operator's kernels. They take every argument of its schema, by position."""

    def __init__(self, schema: Schema) -> None:
        self.name, self.outputs = schema.name, schema.outputs
        self.on_cpu: Kernel = getattr(cpu, self.name)
        self.results: Callable[..., list[shapes.Result]] = getattr(shapes, self.name)
        _library.define(schema.functional, tags=[torch.Tag.pt2_compliant_tag])
        # With `Tag.out`, Inductor would call this overload instead, and fail on dynamic shapes.
        _library.define(schema.out)
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        arguments = self.overload._schema.arguments
        self.names = tuple(argument.name for argument in arguments)
        self.types = tuple(declaration.split()[0] for declaration in schema.arguments.split(", "))
        self._defaults = tuple(argument.default_value for argument in arguments)

    def register(self) -> None:
        for key, kernel in (
            ("CPU", self.on_cpu),
            ("CompositeExplicitAutograd", self.decomposed),
            ("Autograd", self._autograd_kernel()),
        ):
            _library.impl(self.name, self._with_defaults(kernel), key)
        for key, kernel in (
            ("CompositeExplicitAutograd", self._into),
            ("Functionalize", self._copied_into),
        ):
            _library.impl(f"{self.name}.out", self._with_defaults(kernel), key)
        torch.library.register_fake(self.overload, self._with_defaults(self._fake), lib=_library)
        torch.library.register_vmap(self.overload, self._batched, lib=_library)

    def _with_defaults(self, kernel: Kernel) -> Kernel:
        """The dispatcher leaves out trailing arguments that have their default value."""
        return lambda *given, **outs: kernel(*given, *self._defaults[len(given) :], **outs)

    def _fake(self, *arguments: Any) -> Any:
        self._check_tensors(arguments)
        results = self.results(*arguments)
        return _packed([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in results])

    def _check_tensors(self, arguments: Sequence[Any]) -> None:
        device = arguments[0].device
        for name, value in zip(self.names, arguments, strict=True):
            for x in tensors_in([value]):
                require_dense(x, name)
                if x.device != device:
                    raise TypeError(
                        f"{name} is on {x.device}, but {self.names[0]} is on {device}; "
                        "move them to one device"
                    )

    def decomposed(self, *arguments: Any) -> Any:
        self._check_tensors(arguments)
        results = self.results(*arguments)
        outputs = tensors_in([getattr(decompositions, self.name)(*arguments)])
        return _packed([y.to(r.dtype).contiguous() for y, r in zip(outputs, results, strict=True)])

    def _autograd_kernel(self) -> Kernel:
        if rule := gradients.RULES.get(self.name):
            function = gradients.autograd_function(self.name, self.overload, rule)
            return autograd_kernel(self.overload, function.apply, self.decomposed)
        if self.name in gradients.DECOMPOSED:
            return autograd_kernel(self.overload, self.decomposed, self.decomposed)
        return partial(_below_autograd, self.overload)

    def _batched(self, info: Any, axes: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        defaults = self._defaults[len(given) :]
        axes = (*axes, *[None] * len(defaults))
        outputs = batching.batched(self.name, self.names, info.batch_size, axes, given + defaults)
        return _packed(outputs), _packed([0] * len(outputs))

    def _into(self, *arguments: Any, **named: Tensor) -> Any:
        """The `.out` overload. Like ATen's, it resizes its outputs and has no gradient."""
        self._check_tensors(arguments)
        outs, results = [named[name] for name in self.outputs], self.results(*arguments)
        tensors = tensors_in([*arguments, outs])
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise RuntimeError(f"{self.name}.out has no gradient, but an argument requires one")
        for name, out, result in zip(self.outputs, outs, results, strict=True):
            if out.dtype != result.dtype:
                raise TypeError(f"{name} has dtype {out.dtype}, but the result has {result.dtype}")
        fit = all(y.shape == tuple(r.shape) for y, r in zip(outs, results, strict=True))
        if fit and all(x.is_cpu for x in tensors):
            return self.on_cpu(*arguments, out=_packed(outs))
        self._copied_into(*arguments, **named)
        torch.autograd.graph.increment_version(outs)
        return _packed(outs)

    def _copied_into(self, *arguments: Any, **named: Tensor) -> Any:
        outs = [named[name] for name in self.outputs]
        for out, y in zip(outs, tensors_in([self.overload(*arguments)]), strict=True):
            (out if out.shape == y.shape else out.resize_(y.shape)).copy_(y)
        return _packed(outs)


OPERATORS = {name: Operator(schema) for name, schema in SCHEMAS.items()}
for _operator in OPERATORS.values():
    _operator.register()

# So that a Quantized can pass in and out of `vmap` and of an exported program.
pytree.register_pytree_node(
    Quantized,
    lambda q: ([q.values, q.scales], [q.bits, q.group]),
    lambda tensors, options: Quantized(*tensors, *options),
    serialized_type_name="spinkernels.Quantized",
    flatten_with_keys_fn=lambda q: (
        [(pytree.GetAttrKey(name), getattr(q, name)) for name in ("values", "scales")],
        [q.bits, q.group],
    ),
)
