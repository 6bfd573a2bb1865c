"""Each operator on CPU tensors. The arguments are those of its schema, and then `out`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops.declarations import OPS
from ..ops.hadamard import HADAMARD, Settings
from ..ops.operation import Operation
from ..runtime.plan import Problem, Spec
from . import product
from .chains import described
from .eager import Runner
from .schemas import OP_SCHEMAS
from .views import array_of


def _plan_transposed(x: Spec, signs: Spec | None, axis: int, *options: Any) -> Problem:
    """The inverse, with whichever scale makes it apply the same factor as the call itself."""
    problem = HADAMARD.planner(x, signs, axis, *options)
    settings = Settings(*options).checked()
    if not x.size or settings.scale == 0:
        return problem
    transform = settings.transform(x.shape[axis] if x.shape else 1)
    factor = settings.applied_scale(transform)
    scale = factor if settings.inverse else 1 / (factor * transform.length)
    transposed = settings._replace(inverse=not settings.inverse, scale=scale)
    return HADAMARD.planner(x, signs, axis, *transposed)


RUNNERS = {name: Runner(op.operation) for name, op in OPS.items()}
RUNNERS["hadamard_transposed"] = Runner(Operation(_plan_transposed, "x", "signs?"))


def kernel(name: str) -> Callable[..., Any]:
    if name not in OP_SCHEMAS:
        return product.on_cpu if name == "linear" else _fused
    schema, runner = OP_SCHEMAS[name], RUNNERS[name]
    entry_checks = [
        (index, argument.name, schema.op.entry_checks[argument.name])
        for index, argument in enumerate(schema.arguments)
        if argument.name in schema.op.entry_checks
    ]

    def on_cpu(*arguments: Any, out: Any = None) -> Any:
        for index, argument, check in entry_checks:
            if arguments[index] is not None:
                checked = check(array_of(arguments[index], argument))
                arguments = (*arguments[:index], checked, *arguments[index + 1 :])
        options, arrays = schema.split(arguments)
        return runner.run(options, out, *arrays)

    return on_cpu


def _fused(x: Tensor, up: Tensor | None, parameters: Any, stages: str, out: Any = None) -> Any:
    chain = described(stages)
    return chain.runner.run((), out, *chain.operands(x, up, parameters))
