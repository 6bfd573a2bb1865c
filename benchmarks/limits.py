"""The two limits of a product: reading its weight, and the dot instruction's peak rate."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from spinkernels.kernels.linear.layout import GROUP, LINE, PANEL
from spinkernels.kernels.linear.methods import method_for
from spinkernels.ops.arrays import allocate
from spinkernels.ops.plans import current_target, plan_for
from spinkernels.runtime.plan import Problem, Spec
from spinkernels.simd import memory
from spinkernels.simd.control import Variable, loop
from spinkernels.simd.elements import I32, U16
from spinkernels.simd.program import features, target, tuning
from spinkernels.simd.values import constant

_PIECE, _STREAMS = 4096, 4
_RESULT = Spec((64,), np.dtype(np.int32))


@dataclass(frozen=True)
class _Read:
    def emit(self, call):
        seen = Variable(constant(0, I32, 64))
        # Side by side, since memory gives no less to several streams than to one.
        piece, ahead = _PIECE // _STREAMS, tuning().weights_ahead_bytes // _STREAMS
        for start in loop(call.begin * piece, call.end * piece, 256):
            for stream in range(_STREAMS):
                address = call.address("x").advance(call.integer("items") * piece * stream + start)
                for line in range(0, 256 * tuning().prefetches_for_one_token, LINE):
                    memory.prefetch(address.advance(line + ahead))
                seen.value |= memory.load(address, I32, 64)
        memory.store(call.address("out"), seen.value)


def plain_read(array):
    """A function that reads the array's bytes, on as many threads as spinkernels is set to."""
    x = array.reshape(-1).view(np.uint8)
    items, inputs = x.size // _PIECE, {"x": Spec(x.shape, x.dtype)}
    problem = Problem(_Read(), items, inputs, {"out": _RESULT}, {"items": items})
    return partial(plan_for(problem).run, x, np.empty(*_RESULT))


@dataclass(frozen=True)
class _Dots:
    """The many-token microkernel on operands that never leave the first-level cache."""

    def emit(self, call):
        panels, tokens = tuning().staged_tile
        method, lanes = method_for(features(), 4, tokens, staged=True), target().lanes(I32)
        count, x = panels * PANEL // lanes, call.address("x")
        totals = [[Variable(constant(0, I32, lanes)) for _ in range(count)] for _ in range(tokens)]

        def operands(step):
            return [memory.load(x.advance(LINE * i), U16, 2 * lanes) for i in range(count)]

        for _ in loop(call.begin, call.end):
            memory.forget_loads()
            before = [[total.value for total in row] for row in totals]
            places = [x.advance(LINE * token) for token in range(tokens)]
            for row, values in zip(
                totals, method.accumulate(before, operands, places), strict=True
            ):
                for total, value in zip(row, values, strict=True):
                    total.value = value
        memory.store(call.address("out"), sum(total.value for row in totals for total in row))


def peak_dots(products):
    """A function that does this many multiplications and nothing else."""
    panels, tokens = current_target().tuning.staged_tile
    x = allocate(Spec((1 << 16,), np.dtype(np.uint8)))
    x[:] = np.random.default_rng(0).integers(0, 256, x.size)
    items = products // (panels * PANEL * tokens * GROUP)
    problem = Problem(_Dots(), items, {"x": Spec(x.shape, x.dtype)}, {"out": _RESULT})
    return partial(plan_for(problem).run, x, np.empty(*_RESULT))
