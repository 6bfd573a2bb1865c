"""Rounding a weight, and reading it back."""

import hashlib
import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
import torch

import spinkernels as sk
from spinkernels.ops.rounding import round_weight
from spinkernels.weights.basis import basis_for
from tests.products import exact_case
from tests.support import FLOATS, assert_same_bits, wide


def error(got, expected):
    return np.linalg.norm(wide(got) - wide(expected)) / np.linalg.norm(wide(expected))


@pytest.mark.parametrize("width", [1024, 4864])
@pytest.mark.parametrize("rotate", [True, False])
def test_error_and_size(rng, width, rotate):
    weight = rng.standard_normal((48, width), np.float32)
    four, eight = (sk.quantize_weight(weight, bits, rotate=rotate) for bits in (4, 8))
    assert (four.shape, four.bits, eight.bits) == (weight.shape, 4, 8)
    assert error(sk.dequantize(four), weight) <= 0.095
    assert 8 * four.nbytes / weight.size <= 4.2
    assert error(sk.dequantize(eight), weight) <= 0.011
    five = round_weight(weight, 5, four.basis)
    assert error(sk.dequantize(five), weight) <= 0.05


@pytest.mark.parametrize("shape", [(1, 1), (1, 97), (17, 2), (3, 1031), (2, 131071)])
def test_any_shape(rng, shape):
    weight = rng.standard_normal(shape)
    assert error(sk.dequantize(sk.quantize_weight(weight, 8)), weight) <= 0.011


def test_every_width_has_a_basis_with_little_padding():
    for width in range(1, 131073, 61):
        columns, block, _ = basis_for(width, rotate=True, seed=0)
        assert width <= columns <= min(131072, 1.04 * width + 63)
        assert columns % block == 0


@pytest.mark.parametrize("dtype", [*FLOATS, np.int16])
def test_any_dtype_and_layout(rng, dtype):
    weight = (rng.standard_normal((64, 20)) * 50).astype(dtype).T
    expected = sk.dequantize(sk.quantize_weight(weight.astype(np.float32, "C")))
    assert error(sk.dequantize(sk.quantize_weight(weight)), expected) <= 1e-6


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_dequantize_gives_the_integers_back(every_width, rng, bits):
    _, w, _ = exact_case(rng, 1, 19, 128, bits, extreme=False)
    assert_same_bits(sk.dequantize(w, "float64"), sk.linear(np.eye(128) * 127, w).T.copy() / 127)


def test_the_stored_form_is_as_documented(rng):
    """A reader written from docs/formats.md alone."""
    w = sk.quantize_weight(rng.standard_normal((20, 100)), seed=7)
    codes, group_scales, row_scales = w.packed
    row, column = np.ogrid[:20, :128]
    quad = column % 32 // 4
    byte = codes[row // 16, column // 32, quad // 2, row % 16 * 4 + column % 4].astype(int)
    scale = (group_scales[row // 16, column // 64, row % 16] >> column // 32 % 2 * 4 & 15) + 1
    rotated = ((byte >> quad % 2 * 4 & 15) - 8) * scale * wide(row_scales)[:, None]
    stream = np.frombuffer(hashlib.shake_256(b"7/linear").digest(128), np.uint8)
    original = rotated @ scipy.linalg.hadamard(128) / np.sqrt(128) * np.where(stream & 1, -1, 1)
    assert error(sk.dequantize(w, "float64"), original[:, :100]) <= 1e-14


def test_rotation_tames_outliers_and_rows_keep_their_own_scale(rng):
    weight = rng.standard_normal((32, 256)) * np.logspace(-30, 30, 32)[:, None]
    weight[:, 9] *= 100
    weight[3] = 0
    restored = sk.dequantize(sk.quantize_weight(weight), "float64")
    assert not restored[3].any()
    assert all(error(restored[i], weight[i]) <= 0.11 for i in range(32) if i != 3)


@pytest.mark.parametrize("dtype", [*FLOATS, ">f4"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_of_many_pieces(rng, dtype, bits):
    weight = (rng.standard_normal((2100, 256)) * 10 ** rng.uniform(-3, 3, (2100, 1))).astype(dtype)
    back = sk.dequantize(sk.quantize_weight(weight, bits))
    apart = [sk.dequantize(sk.quantize_weight(rows, bits)) for rows in np.split(weight, 21)]
    assert_same_bits(back, np.vstack(apart))
    assert error(back, weight) < {4: 0.11, 8: 0.01}[bits]
    for value in np.nan, -np.nan, np.inf, -np.inf:
        weight[2099, 7] = value
        with pytest.raises(ValueError, match=rf"weight\[2099, 7\] is {value}"):
            sk.quantize_weight(weight, bits)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [-149, -127, 123])
def test_rows_at_the_ends_of_float32s_range(dtype, power):
    row = np.resize([-8.0, 7, 0, 1], 64)
    weight = np.stack([row, row * 2.0**power]).astype(dtype)
    back = sk.dequantize(sk.quantize_weight(weight, 8, rotate=False), "float64")
    # A row's scale is a float32, which is 0 for the smallest.
    np.testing.assert_allclose(back[1], back[0] * 2.0**power, rtol=1e-5, atol=2.0**-146)


def test_the_largest_rows_where_subnormals_are_flushed():
    weight = np.full((1, 64), 1e38, np.float32)
    torch.set_flush_denormal(True)
    try:
        rounded = sk.quantize_weight(weight, 8, rotate=False)
    finally:
        torch.set_flush_denormal(False)
    assert error(sk.dequantize(rounded), weight) < 0.005


def test_gptq_lowers_the_error_of_the_outputs(rng):
    weight = rng.standard_normal((40, 300), np.float32)
    x = (
        rng.standard_normal((2000, 300))
        * np.arange(1, 301) ** -1.0
        @ rng.standard_normal((300, 300))
    )
    nearest, gptq = (sk.quantize_weight(weight, hessian=h) for h in (None, x[:1500].T @ x[:1500]))
    errors = [error(x[1500:] @ sk.dequantize(w).T, x[1500:] @ weight.T) for w in (nearest, gptq)]
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize("rotate", [True, False])
def test_singular_hessians(rng, rotate):
    weight, x = rng.standard_normal((16, 96)), rng.standard_normal((3, 96))
    x[:, ::2] = 0
    for hessian in (np.zeros((96, 96)), x.T @ x, 1e300 * x.T @ x, 1e-300 * x.T @ x):
        w = sk.quantize_weight(weight, hessian=hessian, rotate=rotate)
        assert error(sk.dequantize(w), weight) <= 0.13


def test_rows_and_pickles(rng):
    w = sk.quantize_weight(rng.standard_normal((37, 70)), seed=3)
    whole = sk.dequantize(w)
    for rows in (slice(3, 30, 2), [36, 0, 0, -2], np.arange(37) % 3 == 0, []):
        assert_same_bits(sk.dequantize(w[rows]), whole[rows])
    assert_same_bits(np.asarray(w[-1]), whole[-1:])
    assert_same_bits(sk.dequantize(pickle.loads(pickle.dumps(w))), whole)
    for rows in (37, [0, -38], (0, 1), [[0]], 1.0):
        with pytest.raises(IndexError):
            w[rows]


ONES = np.ones((2, 4))


@pytest.mark.parametrize(
    ("weight", "options", "kind", "message"),
    [
        ([[1, 2], [3, np.nan]], {}, ValueError, r"weight\[1, 1\] is nan"),
        ([[-np.inf]], {}, ValueError, r"weight\[0, 0\] is -inf"),
        (np.broadcast_to(1.0, (10**6, 131073)), {}, ValueError, "131,073 columns.*131,072"),
        (np.ones((2, 0)), {}, ValueError, "K = 0"),
        (np.ones(4), {}, ValueError, "must be a matrix"),
        (ONES * 1e60, {}, ValueError, "outside float32's range"),
        (ONES * 1e-60, {}, ValueError, "outside float32's range"),
        (ONES * 1j, {}, TypeError, "complex128"),
        (ONES, {"bits": 5}, ValueError, "bits must be 4 or 8"),
        (ONES, {"rotate": "no"}, TypeError, "rotate must be True or False"),
        (ONES, {"seed": 0.5}, TypeError, "seed must be an integer"),
        (ONES, {"hessian": np.eye(3)}, ValueError, r"it must be \(4, 4\)"),
        (ONES, {"hessian": np.eye(4) * np.nan}, ValueError, r"hessian\[0, 0\] is nan"),
        (ONES, {"hessian": -np.eye(4)}, ValueError, "negative eigenvalue"),
        (ONES, {"hessian": np.tri(4)}, ValueError, "not symmetric"),
    ],
)
def test_bad_input(weight, options, kind, message):
    with pytest.raises(kind, match=message):
        sk.quantize_weight(weight, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("outlier", [1, 30])
def test_a_singular_hessian_that_was_rounded_to_a_half_type(rng, dtype, outlier):
    weight, x = rng.standard_normal((16, 256)), rng.standard_normal((3, 256))
    x[:, :4] *= outlier
    gptq = sk.quantize_weight(weight, hessian=(x.T @ x).astype(dtype))
    errors = [
        error(x @ sk.dequantize(w).T, x @ weight.T) for w in (sk.quantize_weight(weight), gptq)
    ]
    assert errors[1] < errors[0] / 2
    assert error(sk.dequantize(gptq), weight) < 0.2
    with pytest.raises(ValueError, match="negative eigenvalue"):
        sk.quantize_weight(weight, hessian=np.diag([-1, *[1] * 255]).astype(dtype))
