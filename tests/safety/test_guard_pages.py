"""Kernels on buffers that touch an unreadable page. One byte too far kills the test process."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

import spinkernels as sk
from tests.cases import FUNCTIONS
from tests.support import FLOATS, assert_same_bits

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect"),
    pytest.mark.usefixtures("every_width"),
]
LENGTHS = [*range(1, 20), 31, 33, 63, 64, 65, 127, 130]
# The transforms and transposes have their own sizes, below.
ANY_LENGTH = [c for c in FUNCTIONS.values() if "hadamard" not in c.op and "copy" not in c.op]


def guarded(x, at_end):
    """A copy of `x` that begins or ends at an unreadable page."""
    page = mmap.PAGESIZE
    size = -(-x.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    protect = ctypes.CDLL(None).mprotect
    for offset in (0, page + size):
        assert protect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(x.shape, x.dtype, memory, page + (size - x.nbytes) * at_end)
    copy[...] = x
    return copy


def check(function, *inputs):
    """`function(*inputs, out=...)` gives the same between guard pages."""
    expected = function(*inputs, out=None)
    results = expected if isinstance(expected, tuple) else (expected,)
    for at_end in (False, True):
        outs = tuple(guarded(np.zeros_like(result), at_end) for result in results)
        function(*(guarded(x, at_end) for x in inputs), out=outs if len(outs) > 1 else outs[0])
        for out, result in zip(outs, results, strict=True):
            assert_same_bits(out, result)


@pytest.mark.parametrize("dtype", FLOATS)
def test_row_ops(rng, dtype):
    for length in LENGTHS:
        x, up = rng.standard_normal((2, 2, length)).astype(dtype)
        for case in ANY_LENGTH:
            inputs = [np.hstack([x, up])] if case.op == "glu" else [x, up][: case.input_count]
            check(case.function(), *inputs)
        check(sk.rms_norm, x, up[0])
        check(lambda x, w, b, out: sk.native_layer_norm(x, None, w, b, out=out), x, *up)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_quantisation(rng, dtype, bits):
    step = sk.fuse(sk.Quantize(bits=bits))

    def quantize(x, out):
        q = step(x, out=out and sk.Quantized(*out, bits))
        return q.values, q.scales

    for length in LENGTHS:
        x = rng.standard_normal((2, length * (2 if bits == 4 else 1))).astype(dtype)
        check(quantize, x)
        q = sk.quantize(x, bits)
        for at_end in (False, True):
            moved = sk.Quantized(guarded(q.values, at_end), guarded(q.scales, at_end), bits)
            assert_same_bits(sk.dequantize(moved, dtype), sk.dequantize(q, dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, np.int16, np.complex64])
def test_hadamard(rng, dtype):
    transform = sk.hadamard_int16 if dtype == np.int16 else sk.hadamard
    for length, rows in itertools.product([2, 28, 128, 896], [1, 3, 17]):
        x = rng.integers(-9, 9, (rows, length)).astype(dtype)
        check(transform, x)
        if length == 28:
            check(lambda x, out: transform(x, 0, out=out), x.T.copy())
        if length == 2 and dtype != np.int16:
            signs = np.array([1, -1], np.float64 if dtype == np.float64 else np.float32)
            check(lambda x, s, out: transform(x, signs=s, out=out), x, signs)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64, np.complex128])
def test_transposes(rng, dtype):
    for shape in itertools.product([1, 3, 4, 17, 65, 1025], repeat=2):
        check(sk.t_copy, rng.integers(0, 99, shape).astype(dtype))
    for shape in [(33, 16384), (515, 1024)]:
        check(sk.t_copy, rng.integers(0, 99, shape).astype(dtype))
    for length in LENGTHS:
        x = rng.integers(0, 99, (2, 3, length)).astype(dtype)
        check(lambda x, out: sk.transpose_copy(x, 0, 1, out=out), x)
