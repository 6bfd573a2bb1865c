from dataclasses import replace

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from tests.support import FLOATS, assert_same_bits, assert_ulps, misaligned, unpacked


def check(x, bits, group):
    q = sk.quantize(misaligned(x), bits, group=group)
    values, scales = reference.quantize(x, bits, group)
    np.testing.assert_array_equal(unpacked(q), values)
    np.testing.assert_array_equal(q.scales, scales, strict=True)
    assert (q.bits, q.group) == (bits, group)
    faked = sk.fake_quantize(misaligned(x), bits, group=group)
    np.testing.assert_array_equal(faked.astype(float), sk.dequantize(q, x.dtype).astype(float))
    return q


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_every_length(rng, dtype, bits):
    step = 2 if bits == 4 else 1
    for length in range(step, 2 * 64 + 18, step):
        x = rng.standard_normal((2, 3 * length)).astype(dtype)
        check(x[:, :length], bits, None)
        q = check(x, bits, length)
        assert_ulps(sk.dequantize(q, dtype), reference.dequantize(unpacked(q), q.scales), 0.51)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_next_to_a_tie(rng, bits, dtype):
    limit = 2 ** (bits - 1) - 1
    largest = np.exp2(rng.uniform(-110, 110, (20_000, 1))).astype(np.float32)
    ties = (rng.integers(-limit, limit, (20_000, 128)) + 0.5) * (largest / np.float32(limit))
    x = ties.astype(dtype)
    x += np.spacing(x) * rng.integers(-2, 3, x.shape).astype(dtype)
    x[:, :1] = largest
    check(x, bits, None)


def test_the_stored_format():
    q = sk.quantize(np.float32([1, -2, 7, -7, 0.5, 1.5]), 4)
    assert (q.values.dtype, q.values.tolist(), q.scales.tolist()) == ("u1", [0xE1, 0x97, 0x20], [1])
    assert sk.quantize([1.0], 16).values.dtype == np.int16
    assert sk.quantize([1.0]).values.dtype == np.int8


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_special_groups(bits):
    x = np.float32([0, 0, 1, np.nan, -np.inf, 1, 1e-42, -3e-43, 1e-45, 0, 3e38, 1])
    q = check(x, bits, 2)
    assert q.scales[0] == 0
    np.testing.assert_array_equal(sk.dequantize(q)[:6], [0, 0, *[np.nan] * 4])


def test_empty_input():
    for shape, group, groups in [((0, 4), None, 1), ((2, 0), None, 1), ((2, 0), 2, 0)]:
        q = sk.quantize(np.empty(shape), group=group)
        assert_same_bits(q.scales, np.zeros((shape[0], groups), np.float32))
        assert sk.dequantize(q).shape == shape
        assert sk.fake_quantize(np.empty(shape), group=group).shape == shape


Q = sk.Quantized(np.ones((2, 4), np.int8), np.ones((2, 1), np.float32), 8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.quantize([1.0], 3), ValueError, "bits must be 16, 8 or 4"),
        (lambda: sk.quantize([1.0] * 3, 4), ValueError, "must be even"),
        (lambda: sk.quantize([1.0] * 6, 4, group=3), ValueError, "group must be even"),
        (lambda: sk.quantize([1.0] * 6, group=4), ValueError, "does not divide"),
        (lambda: sk.quantize(1.0), ValueError, "0-dimensional"),
        (lambda: sk.fake_quantize([1.0], 3), ValueError, "bits must be 16, 8 or 4"),
        (lambda: sk.fake_quantize([1.0] * 6, 8, group=4), ValueError, "does not divide"),
        (lambda: sk.fake_quantize(1.0, 8), ValueError, "0-dimensional"),
        (lambda: sk.dequantize(Q.values), TypeError, "must be the Quantized"),
        (lambda: sk.dequantize(replace(Q, bits=16)), TypeError, "q.values has dtype int8"),
        (lambda: sk.dequantize(replace(Q, group=2)), ValueError, "q.scales has shape"),
        (lambda: sk.dequantize(Q, "int8"), TypeError, "dtype must be"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_within_half_a_step_at_every_magnitude(rng, bits, dtype):
    largest = np.append(np.exp2(rng.uniform(-155, 127, 20_000)), [1e-40, np.finfo("f4").max])
    x = (largest[:, None] * [1, -1, *rng.uniform(-1, 1, 6)]).astype(dtype)
    q = check(x, bits, None)
    error = np.abs(unpacked(q) * q.scales.astype(np.float64) - x)
    # The quotient is rounded to float32 first.
    assert (error <= q.scales.astype(np.float64) * (0.5 + 2.0 ** (bits - 25))).all()
    assert np.isfinite(sk.dequantize(q)).all()


@pytest.mark.parametrize(
    "key",
    [1, -1, np.s_[1:], [2, 0], (0, 1), np.s_[:, 1], np.s_[..., 0, :], np.s_[0, ...], None, ()],
    ids=str,
)
def test_indexing_takes_rows(rng, key):
    q = sk.quantize(rng.standard_normal((3, 2, 8)), 4, group=4)
    assert (q.shape, len(q), q[key].shape) == ((3, 2, 8), 3, sk.dequantize(q)[key].shape)
    assert_same_bits(sk.dequantize(q[key]), sk.dequantize(q)[key])


@pytest.mark.parametrize("key", [(0, 0), np.s_[:, :2], np.s_[..., 0], np.s_[0, 0, ...], 2], ids=str)
def test_indexing_never_takes_elements(key):
    with pytest.raises(IndexError):
        Q[key]
    with pytest.raises(TypeError, match="single row"):
        list(Q[0])
    with pytest.raises(TypeError, match="dequantize it first"):
        sk.hadamard(Q)
    assert Q[:0]
