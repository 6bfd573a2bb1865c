"""One table of calls, each with the same computation written independently in float64."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional as F

import spinkernels as sk
from spinkernels.torch.chains import describe

OPS = torch.ops.spinkernels


def randn(*shape, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def matrix(n, convention="default"):
    return torch.from_numpy(sk.hadamard_matrix(n, convention=convention).astype("float64"))


SIGNS = randn(24).sign().float()
# Not symmetric, so a missing transpose shows.
BASE = matrix(12, "spinquant").flip(0)


class Case(NamedTuple):
    ours: Callable
    expected: Callable
    shapes: tuple
    #: How many of the inputs have the batch as their first axis.
    batched: int = 1

    def inputs(self, dtype=torch.float64, batch=None, requires_grad=False):
        shapes = [
            (batch, *shape[1:]) if batch and i < self.batched else shape
            for i, shape in enumerate(self.shapes)
        ]
        tensors = [randn(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]
        return tuple(x.requires_grad_(requires_grad) for x in tensors)


def _statistics(x, weight, bias):
    variance, mean = torch.var_mean(x, (-2, -1), correction=0, keepdim=True)
    return F.layer_norm(x, (2, 5), weight, bias), mean, (variance + 1e-5).rsqrt()


_WEIGHT = randn(24, dtype=torch.float32)
_MLP = sk.fuse(sk.SwiGLU(), sk.RMSNorm(weight=_WEIGHT), sk.Hadamard(signs=SIGNS, base=BASE))
_GATED = sk.fuse(sk.GLU(), sk.LayerNorm(bias=_WEIGHT.numpy()), sk.Hadamard(block=8))
_ROTATION = torch.kron(BASE.contiguous(), matrix(2)) / 24**0.5

CASES = {
    "hadamard 40": Case(sk.hadamard, lambda x: x @ matrix(40).T / 40**0.5, ((3, 40),)),
    "hadamard 56 executorch": Case(
        lambda x: sk.hadamard(x, convention="executorch"),
        lambda x: x @ matrix(56, "executorch").T / 2**0.5,
        ((3, 56),),
    ),
    "hadamard signs base": Case(
        lambda x: sk.hadamard(x, signs=SIGNS, base=BASE),
        lambda x: (x * SIGNS) @ _ROTATION.T,
        ((3, 24),),
    ),
    "hadamard inverse blocks": Case(
        lambda x: sk.hadamard(
            x, 1, convention="spinquant", inverse=True, scale=0.5, signs=SIGNS, block=12
        ),
        lambda x: (x.mT @ torch.block_diag(*[matrix(12, "spinquant")] * 2) * SIGNS / 6).mT,
        ((3, 24, 2),),
    ),
    "glu": Case(lambda x: sk.glu(x, 1), lambda x: F.glu(x, 1), ((3, 6, 2),)),
    "swiglu": Case(sk.swiglu, lambda g, u: F.silu(g) * u, ((3, 7), (3, 7)), 2),
    "geglu": Case(sk.geglu, lambda g, u: F.gelu(g) * u, ((3, 7), (3, 7)), 2),
    "geglu tanh": Case(
        lambda g, u: sk.geglu(g, u, approximate="tanh"),
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        ((3, 7), (3, 7)),
        2,
    ),
    "layer_norm": Case(
        lambda x, w, b: sk.layer_norm(x, None, w, b),
        lambda x, w, b: F.layer_norm(x, (9,), w, b),
        ((3, 9), (9,), (9,)),
    ),
    "native_layer_norm": Case(
        lambda x, w, b: sk.native_layer_norm(x, [2, 5], w, b),
        _statistics,
        ((3, 2, 5), (2, 5), (2, 5)),
    ),
    "rms_norm": Case(sk.rms_norm, lambda x, w: F.rms_norm(x, (9,), w, 1e-6), ((3, 9), (9,))),
    "transpose_copy": Case(lambda x: sk.transpose_copy(x, -1, 1), lambda x: x.mT, ((3, 2, 5),)),
    "t_copy": Case(sk.t_copy, torch.t, ((3, 5),)),
    "permute_copy": Case(
        lambda x: sk.permute_copy(x, (1, -1, 0)), lambda x: x.permute(1, 2, 0), ((3, 2, 5),)
    ),
    "fused mlp": Case(
        _MLP,
        lambda g, u: (F.rms_norm(F.silu(g) * u, (24,), None, 1e-6) * _WEIGHT * SIGNS) @ _ROTATION.T,
        ((3, 24), (3, 24)),
        2,
    ),
    "fused glu": Case(
        _GATED,
        lambda x: (
            (F.layer_norm(F.glu(x), (24,)) + _WEIGHT) @ torch.block_diag(*[matrix(8)] * 3) / 8**0.5
        ),
        ((3, 48),),
    ),
}


def leaves(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def assert_matches(got, case, inputs):
    """To the default tolerance of `assert_close` for the inputs' dtype."""
    expected = case.expected(*(x.detach().double() for x in inputs))
    torch.testing.assert_close(leaves(got), [y.to(inputs[0].dtype) for y in leaves(expected)])


def operator_samples(dtype=torch.float32):
    """Arguments for every operator, by its name."""
    x, up, weight = randn(3, 24, dtype=dtype), randn(3, 24, dtype=dtype, seed=1), _WEIGHT.clone()
    q = sk.quantize(x, 4, group=8)
    transform = (x, -1, "spinquant", True, 0.5, SIGNS, 12, BASE)
    quantizing = sk.fuse(sk.GeGLU(), sk.Hadamard(), sk.Quantize(bits=4, group=8))
    return {
        "hadamard": transform,
        "hadamard_transposed": transform,
        "hadamard_int16": ((randn(56, 3) * 300).short(), 0, "executorch"),
        "glu": (x, -1, torch.float64),
        "swiglu": (x, up),
        "geglu": (x, up, "tanh"),
        "layer_norm": (x, [24], None, weight, 1e-3),
        "native_layer_norm": (x, [24], weight, None, 1e-3),
        "rms_norm": (x, weight, 1e-3),
        "transpose_copy": (x, 0, 1),
        "t_copy": (x,),
        "permute_copy": (x, [1, 0]),
        "quantize": (x, 4, 8),
        "dequantize": (q.values, q.scales, 4, 8, dtype),
        "fused": (x, up, [weight], describe(_MLP)),
        "fused_quantize": (x, up, [], describe(quantizing)),
    }
