import itertools
import pickle

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.runtime.compiler import compilation_count
from tests.support import FLOATS, assert_norm_close, assert_same_bits, wide

LENGTH = 192
WEIGHT, BIAS = np.random.default_rng(1).standard_normal((2, LENGTH), np.float32)
SIGNS = np.sign(WEIGHT)

# Each stage, and the function that it stands for.
FIRST = [
    (None, lambda gate, up: gate),
    (sk.GLU(), lambda gate, up: sk.glu(np.hstack([gate, up]))),
    (sk.SwiGLU(), sk.swiglu),
    (sk.GeGLU(approximate="tanh"), lambda gate, up: sk.geglu(gate, up, approximate="tanh")),
]
MIDDLE = [
    (sk.LayerNorm(weight=WEIGHT, bias=BIAS), lambda x: sk.layer_norm(x, None, WEIGHT, BIAS)),
    (sk.RMSNorm(eps=0.1), lambda x: sk.rms_norm(x, eps=0.1)),
    (sk.Hadamard(signs=SIGNS), lambda x: sk.hadamard(x, signs=SIGNS)),
    (sk.Hadamard(block=4, inverse=True), lambda x: sk.hadamard(x, block=4, inverse=True)),
]


@pytest.mark.parametrize("first", range(len(FIRST)))
@pytest.mark.parametrize("middle", [(0,), (2,), (1, 3), (2, 2), (3, 0, 1)])
def test_a_chain_gives_the_bits_of_its_functions(rng, first, middle):
    gate, up = rng.standard_normal((2, 5, LENGTH), np.float32)
    opening, expected = FIRST[first][0], FIRST[first][1](gate, up)
    inputs = {0: [gate], 1: [np.hstack([gate, up])]}.get(first, [gate, up])
    stages = [opening] * (first > 0)
    for stage, function in (MIDDLE[index] for index in middle):
        stages.append(stage)
        expected = function(expected)
    assert_same_bits(sk.fuse(*stages)(*inputs), expected)
    q = sk.fuse(*stages, sk.Quantize(bits=4, group=32))(*inputs)
    separate = sk.quantize(expected, 4, group=32)
    assert_same_bits(q.values, separate.values)
    assert_same_bits(q.scales, separate.scales)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize(("dtype", "length"), list(itertools.product(FLOATS, [12, 1024])))
def test_nothing_is_rounded_to_a_half_type_between_stages(rng, dtype, length):
    gate, up = rng.standard_normal((2, 3, length)).astype(dtype)
    y = sk.fuse(sk.SwiGLU(), sk.Hadamard(), sk.RMSNorm())(gate, up)
    assert y.dtype == dtype
    assert_norm_close(y, reference.rms_norm(reference.hadamard(reference.swiglu(gate, up))))


def test_a_chain_is_one_kernel(rng):
    before = compilation_count()
    step = sk.fuse(sk.RMSNorm(), sk.RMSNorm(), sk.Hadamard(), sk.Quantize(bits=16))
    step(rng.standard_normal((3, 8)))
    step(rng.standard_normal((7, 8)))
    assert compilation_count() == before + 1


def test_out(rng):
    x = rng.standard_normal((3, 64), np.float32)
    step = sk.fuse(sk.Hadamard(), sk.Quantize())
    q = sk.quantize(np.zeros_like(x))
    assert step(x, out=q) is q
    assert_same_bits(q.values, step(x).values)
    with pytest.raises(ValueError, match="out has bits=4"):
        step(x, out=sk.quantize(x, 4))
    step = sk.fuse(sk.RMSNorm(), sk.Hadamard())
    expected = step(x)
    assert_same_bits(step(x, out=x), expected)


def test_pickle_repr_and_listings(rng):
    step = sk.fuse(sk.SwiGLU(), sk.Hadamard(signs=SIGNS, block=64), sk.Quantize(bits=4))
    assert repr(step) == "fuse(SwiGLU(), Hadamard(signs=<float32 192>, block=64), Quantize(bits=4))"
    assert repr(sk.GLU(dtype=np.float16)) == "GLU(dtype=float16)"
    gate, up = rng.standard_normal((2, 3, LENGTH))
    assert_same_bits(pickle.loads(pickle.dumps(step))(gate, up).values, step(gate, up).values)
    assert "x float>" in step.llvm_ir(LENGTH)
    assert "pipeline:" in step.assembly(LENGTH, "bfloat16")


def test_empty_input():
    assert sk.fuse(sk.Hadamard(), sk.RMSNorm())(np.empty((0, 3))).shape == (0, 3)
    q = sk.fuse(sk.Hadamard(), sk.LayerNorm(), sk.Quantize())(np.empty((2, 0)))
    assert wide(q.scales).tolist() == [[0], [0]]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (sk.fuse, ValueError, "1 to 12 stages"),
        (lambda: sk.fuse(sk.Hadamard(), sk.GLU()), ValueError, "can only be first"),
        (lambda: sk.fuse(sk.Quantize(), sk.Hadamard()), ValueError, "can only be last"),
        (lambda: sk.fuse(sk.Hadamard), TypeError, "must be a stage"),
        (lambda: sk.Hadamard(block=3), ValueError, "block 3"),
        (lambda: sk.Quantize(bits=2), ValueError, "bits"),
        (lambda: sk.RMSNorm(eps=np.nan), ValueError, "eps"),
        (lambda: sk.LayerNorm(normalized_shape=(2, 3)), ValueError, "one axis"),
        (lambda: sk.fuse(sk.RMSNorm(weight=[1, 1]), sk.Hadamard(signs=[1])), ValueError, "length"),
        (lambda: sk.fuse(sk.RMSNorm(weight=np.ones((2, 2)))), ValueError, "must be a vector"),
        (lambda: sk.LayerNorm(normalized_shape="a"), TypeError, "must be an integer"),
        (lambda: sk.fuse(sk.RMSNorm(weight=np.ones(6)), sk.Hadamard()), ValueError, "length 6"),
        (lambda: sk.fuse(sk.RMSNorm(weight=[1j])), TypeError, "weight has dtype"),
        (lambda: sk.fuse(sk.SwiGLU())(WEIGHT), TypeError, "takes gate and up"),
        (lambda: sk.fuse(sk.RMSNorm(weight=WEIGHT))([1.0]), ValueError, "weight has shape"),
    ],
)
def test_errors(build, error, message):
    with pytest.raises(error, match=message):
        build()
