"""`linear`: its integers against int64 NumPy on every target, and its floats against float64."""

import numpy as np
import pytest

import spinkernels as sk
from spinkernels.export.targets import export_target
from spinkernels.ops.linear import TOKENS, product_problem
from spinkernels.ops.plans import plan_for, planning_for
from spinkernels.runtime import compiler
from spinkernels.simd.kernel import emit_kernel
from spinkernels.simd.program import Program
from tests.products import exact_case
from tests.safety.test_guard_pages import guarded
from tests.support import FLOATS, Poisoned, assert_same_bits, misaligned, tuned, wide

#: Each direct tile, several of those, and staged ones. Most end in a short tile, or in pairs.
COUNTS = (1, 2, 3, 5, 7, 10, 11, 19, 33, 35, 39)


def relative_error(got, expected):
    return np.linalg.norm(wide(got) - expected) / np.linalg.norm(expected)


def between_guards(w, at_end):
    packed = type(w.packed)(*(guarded(array, at_end) for array in w.packed))
    return sk.QuantizedWeight(w.shape, w.bits, w.basis, packed)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_every_target_matches_int64_between_guard_pages(every_target, rng, bits):
    for count in COUNTS:
        for rows, extreme in [(1, False), (67, False), (17, True)]:
            x, w, expected = exact_case(rng, count, rows, 1216, bits, extreme=extreme)
            for at_end in (False, True):
                out = guarded(np.full_like(expected, np.nan), at_end)
                sk.linear(guarded(x, at_end), between_guards(w, at_end), out=out)
                assert_same_bits(out, expected)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_extreme_sums_at_the_widest_row(every_target, rng, bits):
    x, w, expected = exact_case(rng, COUNTS[-1], 4, 131072, bits, extreme=True)
    assert np.abs(expected).max() == 131072 * 127 * 128
    for count in COUNTS:
        assert_same_bits(sk.linear(x[:count], w), expected[:count])


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_one_token_of_a_model_that_no_cache_holds(every_target, rng, bits):
    for columns in (64, 576, 2048, 2112, 131072):
        x, w, expected = exact_case(rng, 1, 67, columns, bits, extreme=False)
        out = np.full_like(expected, np.nan)
        with tuned(largest_cached_model_bytes=1):
            record = guarded(TOKENS.call(w.for_linear[0], None, x, None), at_end=True)
            problem = product_problem((1,), 67, columns, bits, x.dtype, model_bytes=2)
            assert problem.kernel.scatters_token == (bits != 8)
            assert plan_for(problem).run(record, *w.packed, None, out)
        assert_same_bits(out, expected)


@pytest.mark.parametrize("is_uncached", [False, True])
def test_only_a_model_that_no_cache_holds_has_its_page_table_prefetched(is_uncached):
    target, float32 = export_target("x86_64-linux-gnu", "znver5"), np.dtype(np.float32)
    with planning_for(target):
        problem = product_problem((1,), 256, 2048, 4, float32, model_bytes=2**40 * is_uncached)
    emit_kernel(program := Program(target), "product", problem.kernel, problem.signature)
    # The weights themselves go to the first level.
    assert ("prefetcht1" in compiler.assembly(program)) == is_uncached


def test_no_pair_of_neighbours_saturates_on_the_largest_codes(every_target, rng):
    values = np.arange(-127, 128)
    pairs = rng.permutation(np.stack(np.meshgrid(values, values), -1).reshape(-1, 2))
    x = np.resize(pairs, (COUNTS[-1], 3456, 2)).reshape(COUNTS[-1], -1).astype(np.float64)
    _, w, _ = exact_case(rng, 1, 2, x.shape[1], 8, extreme=True)
    expected = x.sum(1, keepdims=True) * [-128, 127]
    for count in COUNTS:
        assert_same_bits(sk.linear(x[:count], w), expected[:count])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(rng, set_threads, bits):
    w = sk.quantize_weight(rng.standard_normal((203, 576)), bits)
    x, bias = rng.standard_normal((600, 576), np.float32), rng.standard_normal(203, np.float32)
    set_threads(1)
    expected = sk.linear(x, w, bias)
    assert relative_error(expected, wide(x) @ sk.dequantize(w, "float64").T + bias) <= 0.015
    for threads in (1, 3):
        set_threads(threads)
        for count in (1, 2, 3, 4, 5, 8, 9, 64, 65, 257, 600):
            assert_same_bits(sk.linear(x[-count:], w, bias), expected[-count:])


@pytest.mark.parametrize("width", [1, 31, 576, 1031, 4864, 16411])
def test_accuracy_with_and_without_an_outlier(rng, width):
    w = sk.quantize_weight(rng.standard_normal((64, width), np.float32))
    x = rng.standard_normal((8, width), np.float32)
    for _ in range(2):
        assert relative_error(sk.linear(x, w), wide(x) @ sk.dequantize(w, "float64").T) <= 0.015
        x[:, width // 3] *= 1000


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_result_has_the_dtype_and_batch_of_x(rng, dtype):
    w = sk.quantize_weight(rng.standard_normal((21, 100)))
    x, bias = rng.standard_normal((2, 1, 100)).astype(dtype), rng.standard_normal(21).astype(dtype)
    out = Poisoned((2, 1, 21), dtype)
    assert sk.linear(misaligned(x), w, bias, out=out.array) is out.array
    expected = wide(x) @ sk.dequantize(w, "float64").T + wide(bias)
    assert relative_error(out.checked(), expected) <= 0.015
    assert sk.linear(x[:0], w).shape == (0, 1, 21)
    assert sk.linear(x, w[:0]).shape == (2, 1, 0)


def test_special_rows_touch_no_other(every_width, rng):
    w, bias = sk.quantize_weight(rng.standard_normal((20, 64))), rng.standard_normal(20, np.float32)
    x = rng.standard_normal((6, 64), np.float32)
    clean = sk.linear(x, w, bias)
    x[0], x[1, 3], x[2, 63], x[3, 0] = 0, np.nan, np.inf, -np.inf
    y = sk.linear(x, w, bias)
    assert_same_bits(y[0], bias)
    assert np.isnan(y[1:4]).all()
    assert_same_bits(y[4:], clean[4:])


@pytest.mark.parametrize(
    ("x_scale", "weight_scale"), [(1e-38, 1e30), (1e36, 1e-30), (1e-30, 1e36), (1e-25, 1e-10)]
)
def test_magnitudes_near_the_ends_of_float32(rng, x_scale, weight_scale):
    w = sk.quantize_weight(rng.standard_normal((20, 64)) * weight_scale)
    x = (rng.standard_normal((6, 64)) * x_scale).astype(np.float32)
    assert relative_error(sk.linear(x, w), wide(x) @ sk.dequantize(w, "float64").T) <= 0.015


def test_any_layout_and_overlap(rng):
    w = sk.quantize_weight(rng.standard_normal((64, 64)))
    x = rng.standard_normal((2049, 64), np.float32)
    expected = sk.linear(x, w, x[0])
    assert_same_bits(sk.linear(np.asfortranarray(x), w, x[0].astype(">f4")), expected)
    strided = np.empty((64, len(x)), np.float32).T
    assert_same_bits(sk.linear(x, w, x[0], out=strided).copy(), expected)
    assert_same_bits(sk.linear(x[:2].tolist(), w), sk.linear(wide(x[:2]), w))
    assert_same_bits(sk.linear(x, w, x[0], out=x), expected)


@pytest.mark.parametrize("width", [128, 100])
def test_the_stage_equals_the_calls(rng, width):
    w, bias = sk.quantize_weight(rng.standard_normal((30, width))), rng.standard_normal(30)
    gate, up = rng.standard_normal((2, 7, width), np.float32)
    last = sk.Linear(weight=w, bias=bias)
    assert_same_bits(sk.fuse(last)(gate), sk.linear(gate, w, bias))
    assert_same_bits(sk.fuse(sk.SwiGLU(), last)(gate, up), sk.linear(sk.swiglu(gate, up), w, bias))
    normed = sk.linear(sk.rms_norm(gate, up[0]), w, bias)
    assert_same_bits(sk.fuse(sk.RMSNorm(weight=up[0]), last)(gate), normed)
    assert sk.fuse(sk.SwiGLU(), last)(gate.astype(np.float16), up).dtype == np.float32
    assert sk.fuse(sk.GLU(dtype="float16"), last)(np.hstack([gate, up])).dtype == np.float16


def test_errors_come_before_any_write():
    w, x = sk.quantize_weight(np.ones((3, 8))), np.ones((2, 8), np.float32)
    out = np.full((2, 3), 7, np.float32)
    for error, message, arguments in [
        (ValueError, "rows of length 7, but the weight has K = 8", (x[:, 1:], w)),
        (ValueError, "0-dimensional", (np.float32(1), w)),
        (TypeError, "x has dtype complex64", (x.astype(np.complex64), w)),
        (TypeError, "QuantizedWeight that quantize_weight returns, not ndarray", (x, x)),
        (ValueError, r"bias has shape \(8,\)", (x, w, x[0])),
        (ValueError, r"out has shape \(2, 3\)", (x[:1], w)),
        (TypeError, "out has dtype float32", (wide(x), w)),
    ]:
        with pytest.raises(error, match=message):
            sk.linear(*arguments, out=out)
    assert (out == 7).all()
    with pytest.raises(ValueError, match="can only be last"):
        sk.fuse(sk.Linear(weight=w), sk.RMSNorm())
    with pytest.raises(ValueError, match="bias has shape"):
        sk.Linear(weight=w, bias=[1.0])
    with pytest.raises(TypeError, match="weight must be the QuantizedWeight"):
        sk.Linear(weight=x)
