"""The one table of calls. Arrays, tensors, Dask, files and exports are all tested from it."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops.declarations import OPS
from spinkernels.ops.stages import STAGES

SHAPE = (12, 8, 32)
_rng = np.random.default_rng(0)


def _vector(*shape):
    """Exact in float32, which tensors' parameters have."""
    return _rng.standard_normal(shape, np.float32).astype(np.float64)


def _matrix(n, convention="default"):
    return sk.hadamard_matrix(n, convention=convention).astype(np.float64)


SIGNS, WEIGHT = np.sign(_vector(24)), _vector(24)
# Not symmetric, so a missing transpose shows.
BASE = _matrix(12, "spinquant")[::-1].copy()
_ROTATION = np.kron(BASE, _matrix(2)) / 24**0.5


def _layer_norm(x, normalized_shape=(0,), **keywords):
    return reference.native_layer_norm(x, len(normalized_shape), **keywords)


# Where `reference` has no function with the same name and keywords.
_DEFINITIONS = {
    "layer_norm": lambda x, **keywords: _layer_norm(x, **keywords)[0],
    "native_layer_norm": _layer_norm,
    "transpose_copy": lambda x, axis0, axis1: np.swapaxes(x, axis0, axis1),
    "t_copy": np.transpose,
    "permute_copy": np.transpose,
}


@cache
def _plain_pipeline(chain):
    return sk.fuse(*(STAGES[name]() for name in chain.split("+")))


class Case(NamedTuple):
    #: A function's name, or stages' joined by "+". A keyword goes to each stage that takes it.
    op: str
    keywords: dict
    shape: tuple = SHAPE
    #: The same in ATen, from `torch.nn.functional`, the inputs, and an op's weight and bias.
    #: Only a case with this runs on tensors. Keep it small, for whole Jacobians are compared.
    aten: Callable | None = None

    @property
    def is_chain(self):
        return "+" in self.op

    @property
    def input_count(self):
        return len(OPS[self.op.partition("+")[0]].inputs)

    def _steps(self):
        for name in self.op.split("+"):
            yield name, {k: v for k, v in self.keywords.items() if k in OPS[name].keywords}

    def function(self):
        """It takes the inputs, and `out`."""
        if not self.is_chain:
            return partial(getattr(sk, self.op), **self.keywords)
        if not self.keywords:
            return _plain_pipeline(self.op)
        return sk.fuse(*(STAGES[name](**keywords) for name, keywords in self._steps()))

    def run(self, x, **out):
        """With `x` for every input."""
        return self.function()(*[x] * self.input_count, **out)

    def sample(self, rng, shape, dtype):
        if self.op == "hadamard_int16":
            return rng.integers(-999, 999, shape).astype(np.int16)
        return rng.standard_normal(shape, np.float32).astype(dtype)

    def inputs(self):
        rng = np.random.default_rng(0)
        return [self.sample(rng, self.shape, np.float64) for _ in range(self.input_count)]

    def expected(self, *inputs):
        for name, keywords in self._steps():
            inputs = [(_DEFINITIONS.get(name) or getattr(reference, name))(*inputs, **keywords)]
        return inputs[0]

    def check(self, *results):
        """They are what `inputs()` should give."""
        expected = self.expected(*self.inputs())
        expected = expected if isinstance(expected, tuple) else [expected]
        for got, wanted in zip(results, expected, strict=True):
            # A float32 sum can round an int16 the other way.
            tolerance = 1 if wanted.dtype == np.int16 else 1e-13
            assert (got.shape, got.dtype.name) == (wanted.shape, wanted.dtype.name)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance)


def _times(x, matrix):
    return x @ x.new_tensor(matrix)


def _statistics(F, x, weight, bias):
    mean, variance = x.mean((-2, -1), keepdim=True), x.var((-2, -1), correction=0, keepdim=True)
    return F.layer_norm(x, (2, 5), weight, bias), mean, (variance + 1e-5).rsqrt()


#: These take any shape whose last axis has an even Hadamard length, and give one array. So they
#: also meet the tests of layouts, overlap, determinism, growth and guard pages.
FUNCTIONS = {
    "hadamard": Case("hadamard", {}),
    "hadamard_int16": Case("hadamard_int16", {}),
    "glu": Case("glu", {}),
    "swiglu": Case("swiglu", {}),
    "geglu": Case("geglu", {}),
    "layer_norm": Case("layer_norm", {}),
    "rms_norm": Case("rms_norm", {}),
    "fake_quantize": Case("fake_quantize", {}),
    "transpose_copy": Case("transpose_copy", {"axis0": 0, "axis1": -1}),
    "fuse": Case("rms_norm+hadamard", {}),
}

CASES = FUNCTIONS | {
    "hadamard axis 0": Case("hadamard", {"axis": 0, "convention": "spinquant", "inverse": True}),
    "hadamard scaled": Case("hadamard", {"axis": -2, "scale": 2}),
    "hadamard block base": Case("hadamard", {"block": 8, "base": _matrix(4)}),
    "hadamard block signs": Case("hadamard", {"block": 8, "signs": np.sign(_vector(32))}),
    "hadamard 40": Case("hadamard", {}, (3, 40), lambda F, x: _times(x, _matrix(40).T / 40**0.5)),
    "hadamard 56 executorch": Case(
        "hadamard",
        {"convention": "executorch"},
        (3, 56),
        lambda F, x: _times(x, _matrix(56, "executorch").T / 2**0.5),
    ),
    "hadamard signs base": Case(
        "hadamard",
        {"signs": SIGNS, "base": BASE},
        (3, 24),
        lambda F, x: _times(x, (_ROTATION * SIGNS).T),
    ),
    "hadamard inverse blocks": Case(
        "hadamard",
        {"axis": 1, "convention": "spinquant", "inverse": True, "scale": 0.5}
        | {"signs": SIGNS, "block": 12},
        (3, 24, 2),
        lambda F, x: _times(x.mT, np.kron(np.eye(2), _matrix(12, "spinquant")) * SIGNS / 6).mT,
    ),
    "hadamard every option": Case(
        "hadamard",
        {"convention": "spinquant", "inverse": True, "scale": 0.5}
        | {"signs": SIGNS, "block": 12, "base": BASE},
        (3, 24),
    ),
    "hadamard of channels": Case("hadamard", {"axis": 1}, (3, 32, 5)),
    "int16 executorch": Case("hadamard_int16", {"axis": 0, "convention": "executorch"}, (56, 3)),
    "glu axis 0": Case("glu", {"axis": 0}),
    "glu axis 1": Case("glu", {"axis": 1}, (3, 6, 2), lambda F, x: F.glu(x, 1)),
    "swiglu short": Case("swiglu", {}, (3, 7), lambda F, g, u: F.silu(g) * u),
    "geglu short": Case("geglu", {}, (3, 7), lambda F, g, u: F.gelu(g) * u),
    "geglu tanh": Case(
        "geglu", {"approximate": "tanh"}, (3, 7), lambda F, g, u: F.gelu(g, approximate="tanh") * u
    ),
    "layer_norm affine": Case(
        "layer_norm",
        {"weight": _vector(9), "bias": _vector(9)},
        (3, 9),
        lambda F, x, w, b: F.layer_norm(x, (9,), w, b),
    ),
    "layer_norm eps": Case("layer_norm", {"bias": _vector(32), "eps": 0.5}),
    "native_layer_norm": Case(
        "native_layer_norm",
        {"normalized_shape": [2, 5], "weight": _vector(2, 5), "bias": _vector(2, 5)},
        (3, 2, 5),
        _statistics,
    ),
    "native_layer_norm eps": Case(
        "native_layer_norm", {"normalized_shape": [24], "weight": WEIGHT, "eps": 1e-3}, (3, 24)
    ),
    "rms_norm weight": Case(
        "rms_norm", {"weight": _vector(9)}, (3, 9), lambda F, x, w: F.rms_norm(x, (9,), w, 1e-6)
    ),
    "rms_norm eps": Case("rms_norm", {"weight": _vector(32), "eps": 1e-3}),
    "fake_quantize groups": Case("fake_quantize", {"bits": 4, "group": 8}),
    "transpose_copy inner": Case(
        "transpose_copy", {"axis0": -1, "axis1": 1}, (3, 2, 5), lambda F, x: x.mT
    ),
    "t_copy": Case("t_copy", {}, (3, 5), lambda F, x: x.t()),
    "permute_copy": Case(
        "permute_copy", {"axes": (1, -1, 0)}, (3, 2, 5), lambda F, x: x.permute(1, 2, 0)
    ),
    "fused gate": Case("swiglu+hadamard", {}),
    "fused halves": Case("glu+rms_norm", {}),
    "fused mlp": Case(
        "swiglu+rms_norm+hadamard",
        {"weight": WEIGHT, "signs": SIGNS, "base": BASE},
        (3, 24),
        lambda F, g, u: _times(
            F.rms_norm(F.silu(g) * u, (24,), None, 1e-6), (_ROTATION * SIGNS * WEIGHT).T
        ),
    ),
    "fused glu": Case(
        "glu+layer_norm+hadamard",
        {"bias": WEIGHT, "block": 8},
        (3, 48),
        lambda F, x: _times(
            F.layer_norm(F.glu(x), (24,)) + x.new_tensor(WEIGHT),
            np.kron(np.eye(3), _matrix(8)) / 8**0.5,
        ),
    ),
}


def sample(name, rng, shape, dtype=np.float32):
    return FUNCTIONS[name].sample(rng, shape, dtype)
