"""Joining a result to autograd's graph, with a rule from `gradients`.

On a few rows this code takes longer than the kernels do. So the arguments stay as a public function
gave them, and are sorted and respelt only for a pass that no kernel serves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .gradients import Gradients, Needs, Rule
from .internals import enter_backward_directly, is_observed
from .schemas import Schema, respelt


def autograd_function(schema: Schema, rule: Rule) -> Any:
    """`apply(compute, options, *tensors)` gives `compute(options, None, *tensors)`, even if None.

    Both are in the schema's order. Trailing tensors that are None may be left out.
    """
    gradients, is_linear, kernel = rule
    kinds = {argument.name: argument.type for argument in schema.arguments}
    option_names, tensor_names = schema.options_and_tensors(tuple(kinds))

    def by_rule(grads: Gradients, needs: Needs, options: Any, saved: Sequence[Any]) -> Gradients:
        given = dict(zip(tensor_names[is_linear:], saved, strict=False))
        x, needed = given.get(tensor_names[0]), dict(zip(tensor_names, needs, strict=False))
        for name, option in zip(option_names, options, strict=False):
            given[name] = respelt(option, kinds[name], x)
        wanted = [needed.get(name, False) for name in kinds]
        leading = gradients(grads, wanted, *[given.get(name) for name in kinds])
        found = dict(zip(kinds, leading, strict=False))
        return [found.get(name) for name in tensor_names[: len(needs)]]

    def forward(ctx: Any, compute: Callable[..., Any], options: Any, *tensors: Any) -> Any:
        result = compute(options, None, *tensors)
        # Checkpointing counts what is saved, so an attempt that fails must save nothing.
        if result is not None:
            ctx.options = options
            ctx.save_for_backward(*tensors[is_linear:])
        return result

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        found = kernel and not is_observed() and kernel(grads, needs, ctx.options, *saved)
        found = found or by_rule(grads, needs, ctx.options, saved)
        if all(needs):
            return None, None, *found
        # Anomaly detection would report a NaN even in a gradient that is not needed.
        return None, None, *[found[i] if is_needed else None for i, is_needed in enumerate(needs)]

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(schema.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    enter_backward_directly(function)
    return function
