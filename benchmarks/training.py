"""A forward and a backward pass, beside stock PyTorch's."""

from functools import partial

import torch
from torch.nn import functional as F

import spinkernels as sk
from spinkernels.ops import backward
from spinkernels.torch.internals import unobserved_apply
from spinkernels.torch.views import view_of

from .timing import best_times

#: Ours, stock PyTorch's, and how many inputs hold rows and how many are parameters.
FUNCTIONS = {
    "glu": (sk.glu, F.glu, 1, 0),
    "swiglu": (sk.swiglu, lambda gate, up: F.silu(gate) * up, 2, 0),
    "geglu": (sk.geglu, lambda gate, up: F.gelu(gate) * up, 2, 0),
    "layer_norm": (
        lambda x, weight, bias, out=None: sk.layer_norm(x, weight.shape, weight, bias, out=out),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        1,
        2,
    ),
    "rms_norm": (sk.rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), 1, 1),
}
CASES = [(name, (128, 4096), torch.float32) for name in FUNCTIONS] + [
    (name, *case)
    for name in ("swiglu", "layer_norm")
    for case in [
        ((128, 4096), torch.bfloat16),
        ((512, 768), torch.float32),
        ((16, 768), torch.float32),
    ]
]
#: Each backward kernel, with its options. It takes the gradient and at most two of the inputs.
_BACKWARD = {
    "glu": (backward.GLU_BACKWARD, (-1,)),
    "swiglu": (backward.GATE_BACKWARD, ("swiglu",)),
    "geglu": (backward.GATE_BACKWARD, ("geglu",)),
    "layer_norm": (backward.LAYER_NORM_BACKWARD, (1, 1e-5, True, True)),
    "rms_norm": (backward.RMS_NORM_BACKWARD, (1, 1e-6, True, False)),
}


def _kernels_alone(name, inputs, grad):
    """The least that a gradient from Python costs: the kernels run on arrays that are ready."""
    *arrays, given = (view_of(x.detach(), "x") for x in (*inputs, grad))
    operation, options = _BACKWARD[name]
    forward = partial(FUNCTIONS[name][0], *arrays)
    forward = partial(forward, out=forward())
    results = operation.call(options, None, given, *arrays[:2])

    class Bare(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            forward()
            return torch.empty_like(grad)

        @staticmethod
        def backward(ctx, _):
            operation.call(options, results, given, *arrays[:2])
            return tuple(map(torch.empty_like, ctx.saved_tensors))

    return unobserved_apply(Bare)


def _both_passes(function, inputs, grad):
    return torch.autograd.grad(function(*inputs), inputs, grad)


def speedups(name, shape, dtype, rounds=30):
    """Stock PyTorch's time over ours, and over that of our kernels alone."""
    ours, stock, rows, parameters = FUNCTIONS[name]
    torch.manual_seed(0)
    shapes = [shape] * rows + [shape[-1:]] * parameters
    inputs = [torch.randn(size, dtype=dtype, requires_grad=True) for size in shapes]
    grad = torch.randn_like(stock(*inputs))
    exact = _both_passes(stock, [x.double() for x in inputs], grad.double())
    for got, expected in zip(_both_passes(ours, inputs, grad), exact, strict=True):
        error = (got - expected).norm() / expected.norm()
        if not error <= 4 * torch.finfo(dtype).eps:
            raise AssertionError(f"the gradient of {name} is wrong, by {error:.1e}")
    bare = _kernels_alone(name, inputs, grad)
    calls = {f: partial(_both_passes, f, inputs, grad) for f in (ours, stock, bare)}
    times = best_times(calls, rounds)
    return times[stock] / times[ours], times[stock] / times[bare]
