"""Dtypes, tolerances and buffers that the tests share."""

import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np

from spinkernels.ops.plans import current_target, using_target

ROOT = Path(__file__).parent.parent
bfloat16 = ml_dtypes.bfloat16
HALVES = [np.float16, bfloat16]
FLOATS = [*HALVES, np.float32, np.float64]


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def ulp(y, dtype):
    """The spacing of `dtype` at the float64 values `y`."""
    info = ml_dtypes.finfo(dtype)
    exponent = np.floor(np.log2(np.maximum(np.abs(y), float(info.smallest_normal))))
    return 2.0 ** (exponent - info.nmant)


def assert_ulps(got, expected, ulps):
    assert got.shape == expected.shape
    assert np.max(np.abs(wide(got) - expected) / ulp(expected, got.dtype), initial=0) <= ulps


def assert_half_ulp(got, expected, axis=-1):
    """Within 1 ulp, taken at the larger of the value and its row's rms."""
    assert got.shape == expected.shape
    if got.size:
        rms = np.sqrt(np.mean(expected**2, axis, keepdims=True))
        spacing = ulp(np.maximum(np.abs(expected), rms), got.dtype)
        assert np.max(np.abs(wide(got) - expected) / spacing) <= 1


def assert_hadamard_close(got, expected, axis=-1, order=1):
    if got.dtype.itemsize == 2:
        assert_half_ulp(got, expected, axis)
        return
    single = got.dtype in (np.float32, np.complex64)
    bound = (1e-6 if order > 40 else 3e-7) if single else 2e-15
    assert got.shape == expected.shape
    assert np.linalg.norm(wide(got) - expected) <= bound * np.linalg.norm(expected)


def assert_norm_close(got, expected):
    if got.dtype.itemsize == 2:
        assert_half_ulp(got, expected)
    else:
        assert got.shape == expected.shape
        bound = 1e-5 if got.dtype == np.float32 else 1e-13
        assert np.max(np.abs(wide(got) - expected), initial=0) <= bound


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


class Poisoned:
    """A misaligned array, filled with 0xFF bytes (NaN), in a margin that must stay that way."""

    MARGIN = 65

    def __init__(self, shape, dtype, offset=None):
        """With `offset`, it starts that many bytes after a cache line."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        buffer, start = np.full(size + 2 * self.MARGIN + 64, 0xFF, np.uint8), self.MARGIN
        if offset is not None:
            start += (offset - start - buffer.ctypes.data) % 64
        self.array = np.ndarray(shape, dtype, buffer, start)
        self._margins = buffer[:start], buffer[start + size :]

    def checked(self):
        for margin in self._margins:
            assert (margin == 0xFF).all()
        return self.array


def misaligned(x, offset=None):
    copy = Poisoned(x.shape, x.dtype, offset).array
    copy[...] = x
    return copy


def tuned(**choices):
    """A context in which the current target has these choices in its tuning."""
    target = current_target()
    return using_target(replace(target, tuning=replace(target.tuning, **choices)))


def run_python(source, env=None, timeout=120):
    """Run a script in a fresh interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=env, timeout=timeout
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def unpacked(q):
    """A Quantized's integers, one for each element."""
    if q.bits != 4:
        return q.values
    nibbles = np.stack([q.values & 15, q.values >> 4], axis=-1).astype(np.int8)
    return ((nibbles ^ 8) - 8).reshape(*q.values.shape[:-1], -1)
