# `torch.library.Library` has no annotations.
# mypy: allow-untyped-calls
"""Registering `torch.ops.spinkernels.*`.

An operator's schema, CPU kernel and shapes come from its op's record. Its decomposition and its
gradient are written out, under its name, in `decompositions` and `gradients`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..ops.imports import when_imported
from ..ops.quantize import Quantized
from . import batching, cpu, decompositions, gradients, graph, internals, shapes, sharding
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


def autograd_kernel(schema: Schema, overload: Kernel, function: Any, decomposed: Kernel) -> Kernel:
    """It takes the dispatch keys first. Without a function, autograd follows the decomposition.

    `torch.library.register_autograd` would drop forward-mode tangents and refuse `torch.func`.
    """

    def kernel(keys: Any, *arguments: Any) -> Any:
        tensors = tensors_in(arguments)
        if internals.is_transformed(tensors):
            return decomposed(*arguments)
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            alike = sharding.alike(arguments, tensors)
            if not function:
                return decomposed(*alike)
            options, operands = schema.options_and_tensors(alike)
            compute = partial(internals.below_autograd, overload, keys, *alike)
            return function.apply(lambda *_: compute(), options, *operands)
        return internals.below_autograd(overload, keys, *arguments)

    return kernel


class Operator:
    """One operator's kernels. They take every argument of its schema, by position."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.name, self.outputs = schema, schema.name, schema.outputs
        self.on_cpu: Kernel = cpu.kernel(self.name)
        self.results = shapes.results_of(self.name)
        self.names, types, self._defaults, _ = zip(*schema.arguments, strict=True)
        rule = gradients.RULES.get(self.name)
        #: The autograd function, if the operator has a rule.
        self.function: Any = rule and graph.autograd_function(schema, rule)
        self.apply_unobserved: Any = rule and internals.unobserved_apply(self.function)
        _library.define(schema.functional, tags=[torch.Tag.pt2_compliant_tag])
        # With `Tag.out`, Inductor would call this overload instead, and fail on dynamic shapes.
        _library.define(schema.out)
        self.overload = getattr(getattr(torch.ops, NAMESPACE), self.name).default
        #: The position, name and type of each argument that holds tensors.
        self.operands = [(i, self.names[i], t) for i, t in enumerate(types) if "Tensor" in t]
        #: The position and type of each of the others.
        self.options = [(i, t) for i, t in enumerate(types) if "Tensor" not in t]
        self._default_dtypes = {
            index: getattr(torch, argument.default)
            for index, argument in enumerate(schema.arguments)
            if argument.type == "ScalarType?" and argument.default
        }

    def register(self) -> None:
        for key, kernel in (("CPU", self.on_cpu), ("CompositeExplicitAutograd", self.decomposed)):
            _library.impl(self.name, self._with_defaults(kernel), key)
        autograd = self._autograd_kernel()
        _library.impl(
            self.name,
            lambda keys, *given: autograd(keys, *self._completed(given)),
            "Autograd",
            with_keyset=True,
        )
        for key, kernel in (
            ("CompositeExplicitAutograd", self._into),
            ("Functionalize", self._copied_into),
        ):
            _library.impl(f"{self.name}.out", self._with_defaults(kernel), key)
        torch.library.register_fake(self.overload, self._with_defaults(self._fake), lib=_library)
        torch.library.register_vmap(self.overload, self._batched, lib=_library)

    def register_for_shards(self, tensors: Any) -> None:
        """`tensors` is torch.distributed.tensor."""

        def functional(_class: Any, _overload: Any, _types: Any, given: Any, _named: Any) -> Any:
            return _packed(sharding.run(tensors, self, self._completed(given), tensors_in(given)))

        def into(_class: Any, _overload: Any, _types: Any, given: Any, named: Any) -> Any:
            return self._copied_into(*self._completed(given), **named)

        for suffix, rule in (("", functional), (".out", into)):
            name = f"{NAMESPACE}::{self.name}{suffix}"
            torch.library.register_torch_dispatch(name, tensors.DTensor, rule, lib=_library)

    def _completed(self, given: tuple[Any, ...]) -> Sequence[Any]:
        """The dispatcher leaves out trailing arguments that have their default value."""
        if not self._default_dtypes:
            return (*given, *self._defaults[len(given) :])
        arguments = [*given, *self._defaults[len(given) :]]
        for index, dtype in self._default_dtypes.items():
            if index >= len(given) or given[index] is None:
                arguments[index] = dtype
        return arguments

    def _with_defaults(self, kernel: Kernel) -> Kernel:
        return lambda *given, **outs: kernel(*self._completed(given), **outs)

    def _fake(self, *arguments: Any) -> Any:
        self._check_tensors(arguments)
        results = self.results(*arguments)
        return _packed([arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in results])

    def _check_tensors(self, arguments: Sequence[Any]) -> None:
        device = arguments[0].device
        for index, name, _ in self.operands:
            for x in tensors_in([arguments[index]]):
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
        if self.name in gradients.INTEGER_RESULTS:
            return partial(internals.below_autograd, self.overload)
        return autograd_kernel(self.schema, self.overload, self.function, self.decomposed)

    def _batched(self, info: Any, axes: Sequence[Any], *given: Any) -> tuple[Any, Any]:
        arguments = self._completed(given)
        axes = (*axes, *[None] * (len(arguments) - len(given)))
        outputs = batching.batched(self.name, self.names, info.batch_size, axes, arguments)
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


def _register_for_shards(tensors: Any) -> None:
    for operator in OPERATORS.values():
        operator.register_for_shards(tensors)


# That import takes a second, and most programs never make it.
when_imported(sharding.MODULE, _register_for_shards)

# So that a Quantized can pass in and out of `vmap` and of an exported program.
internals.register_pytree(
    Quantized, "spinkernels.Quantized", ["values", "scales"], ["bits", "group"]
)
