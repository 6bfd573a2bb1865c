"""Every array function, called one way, for the tests of the rules that they all follow."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import spinkernels as sk
from spinkernels import reference

_CHAIN = sk.fuse(sk.RMSNorm(), sk.Hadamard())


class Function(NamedTuple):
    #: Takes x, whose last axis has an even Hadamard length, and `out`.
    run: Callable
    expected: Callable
    #: What the float dtype under test is replaced by, if anything.
    dtype: type | None = None


FUNCTIONS = {
    "hadamard": Function(sk.hadamard, reference.hadamard),
    "hadamard_int16": Function(sk.hadamard_int16, reference.hadamard_int16, np.int16),
    "glu": Function(sk.glu, reference.glu),
    "swiglu": Function(lambda x, **k: sk.swiglu(x, x, **k), lambda x: reference.swiglu(x, x)),
    "geglu": Function(lambda x, **k: sk.geglu(x, x, **k), lambda x: reference.geglu(x, x)),
    "layer_norm": Function(sk.layer_norm, reference.layer_norm),
    "rms_norm": Function(sk.rms_norm, reference.rms_norm),
    "transpose_copy": Function(
        lambda x, **k: sk.transpose_copy(x, 0, -1, **k), lambda x: np.swapaxes(x, 0, -1)
    ),
    "fuse": Function(_CHAIN, lambda x: reference.hadamard(reference.rms_norm(x))),
}


def sample(name, rng, shape, dtype=np.float32):
    if FUNCTIONS[name].dtype:
        return rng.integers(-999, 999, shape).astype(FUNCTIONS[name].dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)
