"""The backend for tensors, as `ops/backends.py` describes it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from torch.compiler import is_dynamo_compiling

from ..ops.fuse import Pipeline, bound
from ..ops.operation import Options
from ..ops.stages import Quantize
from .chains import describe, learned_parameters
from .cpu import RUNNERS
from .dispatch import are_plain, call, checked_outs
from .eager import Runner
from .internals import is_observed
from .operators import tensors_in
from .schemas import OP_SCHEMAS

# Each with its pipeline's parameters.
_pipeline_runners: WeakKeyDictionary[Pipeline, tuple[Runner, Sequence[Any]]] = WeakKeyDictionary()


def run(name: str, *arguments: Any) -> Any:
    """It first tries to repeat an earlier call, which skips every check and the dispatcher."""
    if not is_observed() and (result := RUNNERS[name].repeat_unobserved(*arguments)) is not None:
        return result
    return run_afresh(name, *arguments)


def run_afresh(name: str, options: Options, out: Any, *inputs: Any) -> Any:
    given = options + inputs
    return call(name, out, *[given[index] for index in OP_SCHEMAS[name].places])


def run_pipeline(pipeline: Pipeline, inputs: Sequence[Any], out: Any) -> Any:
    quantizes = isinstance(pipeline.stages[-1], Quantize)
    if not is_dynamo_compiling():
        if (known := _pipeline_runners.get(pipeline)) is None:
            whole = bound(pipeline)
            known = _pipeline_runners[pipeline] = Runner(whole.operation), whole.parameters
        runner, operands = known[0], (*inputs, *known[1])
        if (result := runner.repeat((), out, *operands)) is not None:
            return result
        outs = checked_outs(out, 2 if quantizes else 1)
        if are_plain(tensors_in([operands, outs])):
            return runner.run((), out, *operands)
    name, up = "fused_quantize" if quantizes else "fused", inputs[1] if len(inputs) > 1 else None
    return call(name, out, inputs[0], up, learned_parameters(pipeline), describe(pipeline))
