import itertools
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops import norms
from spinkernels.ops.arrays import spec_of
from spinkernels.ops.plans import plan_for
from tests.safety.test_guard_pages import guarded
from tests.support import (
    FLOATS,
    HALVES,
    Poisoned,
    assert_norm_close,
    assert_same_bits,
    bfloat16,
    misaligned,
    tuned,
    wide,
)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_length(rng, dtype):
    for length in [*range(1, 2 * 64 + 18), 255, 256, 257, 4097, 9000]:
        x, (weight, bias) = (
            misaligned(rng.standard_normal((2, length)).astype(dtype)) for _ in "xw"
        )
        out = Poisoned(x.shape, dtype)
        sk.layer_norm(x, length, weight, bias, out=out.array)
        assert_norm_close(out.checked(), reference.layer_norm(x, weight, bias))
        sk.rms_norm(x, weight, out=out.array)
        assert_norm_close(out.checked(), reference.rms_norm(x, weight))


@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
@pytest.mark.parametrize("given", [(), ("weight",), ("bias",), ("weight", "bias")])
def test_native_layer_norm_matches_aten(rng, shape, given):
    x = rng.standard_normal((2, 3, 4))
    parameters = {name: rng.standard_normal(shape) for name in given}
    weight, bias = (
        torch.from_numpy(parameters[n]) if n in given else None for n in ("weight", "bias")
    )
    expected = torch.native_layer_norm(torch.from_numpy(x), shape, weight, bias, 1e-5)
    out = tuple(np.empty(part.shape) for part in expected)
    assert sk.native_layer_norm(x, list(shape), **parameters, out=out) is out
    for got, wanted in zip(out, expected, strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), atol=1e-13)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("parameter_dtype", FLOATS)
def test_parameters_of_any_float_type(rng, dtype, parameter_dtype):
    x = rng.standard_normal((3, 70)).astype(dtype)
    weight, bias = rng.standard_normal((2, 70)).astype(parameter_dtype)
    y, mean, rstd = sk.native_layer_norm(x, 70, weight, bias)
    assert_norm_close(y, reference.layer_norm(x, weight, bias))
    assert y.dtype == dtype
    assert mean.dtype == rstd.dtype == (np.float32 if parameter_dtype == np.float32 else dtype)


@pytest.mark.usefixtures("every_width")
def test_rows_that_cancel(rng):
    noise = rng.standard_normal((6, 4096))
    noise[0, :16] += 15  # The first guess of the mean is far off.
    noise[1, 0] = 60
    noise[2].sort()
    for mean in (0, 1e4, -1e7):
        x = (noise / noise.std(axis=1, keepdims=True) + mean).astype(np.float32)
        assert_norm_close(sk.layer_norm(x), reference.layer_norm(x))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("length", [500, 768, 1000, 4096])
def test_rows_with_one_outlier(rng, length):
    z = rng.standard_normal((600, length))
    z[:, 20] = np.geomspace(10, 6000, 600)
    x = ((z - z.mean(1, keepdims=True)) / z.std(1, keepdims=True)).astype(np.float32)
    assert_norm_close(sk.layer_norm(x), reference.layer_norm(x))
    assert_norm_close(sk.rms_norm(x), reference.rms_norm(x))


def test_error_does_not_grow_with_the_row(rng):
    x = rng.standard_normal(1 << 23, np.float32) + 100
    assert_norm_close(sk.layer_norm(x), reference.layer_norm(x))


@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(np.float32, 70), (np.float32, 126), (np.float32, -100), (np.float32, -145), (bfloat16, 126)]
    + [(np.float64, exponent) for exponent in (520, 1022, -600, -1070)],
)
@pytest.mark.parametrize("length", [5, 100])
def test_rows_whose_squares_leave_the_range(rng, dtype, exponent, length):
    small = rng.integers(-15, 16, (20, length)) / 4
    x = np.ldexp(small, exponent).astype(dtype)
    y, mean, _ = sk.native_layer_norm(x, length, eps=0)
    assert_norm_close(y, reference.layer_norm(small, eps=0))
    assert_norm_close(sk.rms_norm(x, eps=0), reference.rms_norm(small, eps=0))
    np.testing.assert_allclose(np.ldexp(wide(mean), -exponent)[:, 0], small.mean(1), atol=0.04)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("eps", [1e-5, 1e-12, 1e-300, 0])
def test_a_constant_row_gives_exactly_the_bias(rng, dtype, eps):
    info = ml_dtypes.finfo(dtype)
    constants = np.array([0, 0.1, 14, -1e4, info.max, info.smallest_subnormal * 3], dtype)
    for length in (1, 2, 7, 100):
        bias = rng.standard_normal(length).astype(dtype)
        x = np.repeat(constants[:, None], length, axis=1)
        assert_same_bits(sk.layer_norm(x, length, bias, bias, eps), np.tile(bias, (6, 1)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_bad_value_spoils_its_own_row_only(rng, bad, dtype):
    x = rng.standard_normal((3, 70)).astype(dtype)
    clean = sk.layer_norm(x)
    x[1, 50] = bad
    y = sk.layer_norm(x)
    assert np.isnan(wide(y[1])).all()
    assert_same_bits(y[::2], clean[::2])


def kinds_of_row(rng, dtype, length):
    """A plain one, and one for each way in which a first attempt at the statistics can fail."""
    plain, large = rng.standard_normal(length), float(ml_dtypes.finfo(dtype).max) / 8
    cancelling, outlier = plain + 1e4 * (np.arange(length) >= 16), np.append(plain[1:], 1e4)
    kinds = [plain, plain * large, plain / large, cancelling, outlier]
    return kinds + [np.append(plain[2:], pair) for pair in ([np.nan, -np.nan], [np.inf, -np.inf])]


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
@pytest.mark.parametrize("eps", [0, 1e-5])
def test_short_rows_in_batches_have_the_bits_of_single_rows(every_width, rng, dtype, eps):
    longest = norms._LONGEST_BATCHED[np.dtype(dtype).itemsize]
    for length in (2, 15, 16, 33, 64, 117, longest):
        x = (rng.standard_normal((201, length)) + rng.standard_normal((201, 1))).astype(dtype)
        # Some batches have none of these, and the last batch is short.
        x[18::20] = [*kinds_of_row(rng, dtype, length), *np.outer([0, -0.0, 3], np.ones(length))]
        weight, bias = rng.standard_normal((2, length)).astype(dtype)
        for operation, parameters, options in [
            (norms.NATIVE_LAYER_NORM, (weight, bias), (None, eps)),
            (norms.RMS_NORM, (weight,), (eps,)),
        ]:
            problem = operation.planner(*map(spec_of, (x, *parameters)), *options)
            assert problem.turns
            expected = [np.empty(*spec) for spec in problem.outputs.values()]
            assert plan_for(replace(problem, turns=())).run(x, *parameters, *expected)
            for at_end, in_place in (False, False), (True, False), (True, True):
                got = [guarded(np.zeros_like(each), at_end) for each in expected]
                given = guarded(x, at_end)
                got[0] = given if in_place else got[0]
                assert plan_for(problem).run(given, *parameters, *got)
                assert_same_bits(got[0], expected[0])
                for each, wanted in zip(got[1:], expected[1:], strict=True):
                    np.testing.assert_array_equal(wide(each), wide(wanted))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize(
    ("dtype", "length"),
    [
        *itertools.product([np.float32, np.float64], [3, 77, 141, 4096 + 45, 4096 + 64]),
        *itertools.product(HALVES, [77, 397]),
        (np.float16, 4096 + 45),
    ],
)
def test_a_row_has_the_same_bits_after_any_other_row(rng, dtype, length):
    """A row is measured while the one before it is written, but the first row is not."""
    kinds = kinds_of_row(rng, dtype, length)
    x = np.array([row for pair in itertools.product(kinds, kinds) for row in pair], dtype)
    weight, bias = rng.standard_normal((2, length)).astype(dtype)
    functions = {
        sk.layer_norm: {"weight": weight, "bias": bias, "eps": 0},
        sk.rms_norm: {"weight": weight, "eps": 0},
    }
    for norm, options in functions.items():
        expected = np.stack([norm(row, **options) for row in x])
        assert_same_bits(norm(x, **options), expected)
        in_place = x.copy()
        assert_same_bits(norm(in_place, out=in_place, **options), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "length"), [(1, 64), (2, 64), (3, 192), (6, 4160), (131, 4096)])
def test_rows_written_in_pairs(every_width, set_threads, rng, dtype, rows, length):
    set_threads(3)
    x = rng.standard_normal((rows, length)).astype(dtype) + np.arange(rows, dtype=dtype)[:, None]
    weight, bias = rng.standard_normal((2, length)).astype(dtype)
    with tuned(shortest_paired_norm=64, writes_norms_in_teams=False):
        for at_end in (False, True):
            given, out = guarded(x, at_end), guarded(x * np.nan, at_end)
            sk.layer_norm(given, length, weight, bias, out=out)
            assert_norm_close(out, reference.layer_norm(x, weight, bias))
            assert_norm_close(sk.rms_norm(given, weight, out=given), reference.rms_norm(x, weight))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("length", [256, 4352])
def test_rows_written_in_teams_have_the_bits_of_single_rows(every_width, rng, dtype, length):
    # Each of the rows that take another path ends a team, of every size in turn.
    x = rng.standard_normal((29, length)).astype(dtype)
    x[[1, 4, 13], 3], x[[8, 19]] = np.nan, x[2:4] * (float(np.finfo(dtype).max) / 8)
    weight, bias = rng.standard_normal((2, length)).astype(dtype)
    layer_norm = partial(sk.layer_norm, weight=weight, bias=bias)
    for norm in layer_norm, partial(sk.rms_norm, weight=weight):
        expected = np.stack([norm(row) for row in x])
        with tuned(shortest_paired_norm=64, writes_norms_in_teams=True, overlaps_half_norms=True):
            for offset in range(0, 64, 3):
                out = Poisoned(x.shape, x.dtype, offset)
                norm(x, out=out.array)
                assert_same_bits(out.checked(), expected)
            for at_end in (False, True):
                in_place = guarded(x, at_end)
                assert_same_bits(norm(in_place, out=in_place), expected)


def test_known_answers():
    assert sk.layer_norm(np.float16([-1000, 1000])).tolist() == [-1, 1]
    y = sk.layer_norm(np.float32([40000, 40001, 40002, 40003]))
    np.testing.assert_allclose(y, [-1.3416, -0.4472, 0.4472, 1.3416], atol=1e-4)


def test_a_negative_eps_follows_the_formula_as_in_aten():
    y = sk.layer_norm(np.float32([[-1, 1], [-0.1, 0.1], [0, 0]]), eps=-0.75)
    np.testing.assert_array_equal(y, [[-2, 2], [np.nan] * 2, [np.nan] * 2])


def test_empty_input():
    y, mean, rstd = sk.native_layer_norm(np.empty((0, 4)), 4)
    assert (y.shape, mean.shape, rstd.shape) == ((0, 4), (0, 1), (0, 1))
    y, mean, rstd = sk.native_layer_norm(np.empty((2, 0)), 0)
    assert (y.shape, mean.tolist()) == ((2, 0), [[0], [0]])
    assert np.isnan(rstd).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"normalized_shape": 2}, ValueError, "trailing sizes"),
        ({"normalized_shape": ()}, ValueError, "one or more"),
        ({"normalized_shape": 3.0}, TypeError, "must be an integer"),
        ({"weight": np.ones((1, 3))}, ValueError, r"weight has shape \(1, 3\)"),
        ({"bias": np.ones(3, complex)}, TypeError, "bias has dtype"),
        ({"eps": np.inf}, ValueError, "eps must be finite"),
        ({"eps": np.nan}, ValueError, "eps must be finite"),
        ({"eps": None}, TypeError, "eps must be a real number"),
        ({"out": np.empty((2, 3))}, TypeError, "tuple of 3"),
        ({"out": (np.empty((2, 3)), *[np.empty((2, 1))] * 2)}, ValueError, "overlap"),
    ],
)
def test_errors(options, error, message):
    with pytest.raises(error, match=message):
        sk.native_layer_norm(np.ones((2, 3)), **{"normalized_shape": 3, **options})
