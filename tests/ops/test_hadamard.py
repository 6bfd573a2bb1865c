import tracemalloc
from functools import partial
from itertools import product

import numpy as np
import pytest
import scipy.linalg

import spinkernels as sk
from spinkernels import reference
from spinkernels.kernels.hadamard.cycles import find_cycles
from spinkernels.matrices.conventions import require_base
from spinkernels.ops.plans import using_target
from spinkernels.runtime.host import emulating
from spinkernels.simd.target import TARGETS
from tests.support import (
    FLOATS,
    HALVES,
    Poisoned,
    assert_hadamard_close,
    assert_same_bits,
    bfloat16,
    misaligned,
    wide,
)

MODEL_WIDTHS = {
    96: 12, 192: 12, 576: 36, 896: 28, 1152: 36, 1408: 44, 1536: 12, 2304: 36, 2560: 20, 2880: 180,
    3072: 12, 3584: 28, 3840: 60, 4864: 76, 5120: 20, 5376: 84, 6912: 108, 7168: 28, 8960: 140,
    9216: 36, 9728: 76, 10944: 684, 11008: 172, 13824: 108, 14336: 28, 15360: 60, 17408: 68,
    17920: 140, 18432: 36, 18944: 148, 21504: 84, 25600: 100, 27648: 108, 28672: 28, 29568: 924,
    53248: 52,
}  # fmt: skip


def check(x, axis=-1, order=1, **options):
    out = Poisoned(x.shape, x.dtype)
    sk.hadamard(misaligned(x), axis, out=out.array, **options)
    assert_hadamard_close(out.checked(), reference.hadamard(x, axis, **options), axis, order)


def test_the_reference_is_the_kronecker_product(rng):
    x = rng.standard_normal((3, 224))
    matrix = np.kron(sk.hadamard_matrix(28), scipy.linalg.hadamard(8))
    np.testing.assert_array_equal(matrix, sk.hadamard_matrix(224))
    np.testing.assert_allclose(reference.hadamard(x), x @ matrix.T / np.sqrt(224), atol=1e-13)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_kind_of_pass(rng, dtype):
    for length, order in {2: 1, 16: 1, 128: 1, 8192: 1, 28: 28, 896: 28, 1344: 84}.items():
        check(rng.standard_normal((11, length)).astype(dtype), order=order)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_every_power_of_two(rng, dtype):
    for k in range(19):
        check(rng.standard_normal((3, 1 << k)).astype(dtype))


@pytest.mark.parametrize(("length", "order"), MODEL_WIDTHS.items())
def test_widths_of_real_models(rng, length, order):
    assert require_base(length, "default").order == order
    check(rng.standard_normal((2, length), np.float32), order=order)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("length", [1, 2, 4, 12, 48])
def test_short_rows_in_every_batch_size(rng, length):
    for rows in range(1, 140):
        x = rng.standard_normal((rows, length), np.float32)
        check(x)
        assert_same_bits(sk.hadamard(x)[-1], sk.hadamard(x[-1]))


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("block", [1024, 36 << 5, 76 << 4])
def test_a_delayed_result_reaches_its_own_row(rng, set_threads, block, inverse):
    set_threads(2)
    x = rng.standard_normal((101, 3 * block), np.float32)
    signs = rng.choice([-1, 1], 3 * block) if inverse else None
    options = {"block": block, "signs": signs, "inverse": inverse}
    with using_target(emulating(TARGETS["avx512"])):
        check(x, order=require_base(block, "default").order, **options)
        singly = np.stack([sk.hadamard(row, **options) for row in x])
        assert_same_bits(sk.hadamard(x, out=x, **options), singly)


@pytest.mark.parametrize("target", ["baseline", "avx2", "avx512"])
@pytest.mark.parametrize("order", [68, 76, 92])
def test_base_matrices_with_and_without_cycles(rng, order, target):
    """Paley's two constructions and Williamson's. Shuffled rows take the table instead."""
    cyclic = sk.hadamard_matrix(order)
    shuffled = rng.permutation(cyclic)
    assert find_cycles(cyclic)
    assert not find_cycles(shuffled)
    x = rng.standard_normal((3, order * 16), np.float32)
    with using_target(emulating(TARGETS[target])):
        check(x, order=order, base=shuffled)
        check(x, order=order)
        check(x[:, :order], order=order, inverse=True)


def test_one_very_long_row(rng):
    check(rng.standard_normal(1 << 22, np.float32))


@pytest.mark.parametrize("convention", ["default", "executorch", "spinquant"])
@pytest.mark.parametrize("length", [64, 56, 448])
def test_conventions_and_their_inverses(rng, convention, length):
    x = rng.standard_normal((3, length))
    gain = np.sqrt(28) if convention == "executorch" and length % 28 == 0 else 1
    y = sk.hadamard(x, convention=convention)
    matrix = sk.hadamard_matrix(length, convention=convention)
    np.testing.assert_allclose(y, x @ matrix.T * gain / np.sqrt(length), atol=1e-13)
    np.testing.assert_allclose(sk.hadamard(y, convention=convention, inverse=True), x, atol=1e-13)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.complex64])
@pytest.mark.parametrize("block", [None, 2, 24, 32])
def test_signs_scale_and_block(rng, axis, dtype, block):
    x = rng.standard_normal((96, 192)).astype(np.float32)
    x = x.view(dtype) if dtype == np.complex64 else x[:, :96].astype(dtype)
    options = {"signs": rng.choice([-1, 1], 96), "scale": 0.3, "block": block}
    check(x, axis, **options)
    check(x, axis, inverse=True, **options)


def test_inverse_undoes_every_option(rng):
    x = rng.standard_normal((3, 80))
    options = {"signs": rng.choice([-1, 1], 80), "scale": -2.5, "block": 40}
    np.testing.assert_allclose(sk.hadamard(sk.hadamard(x, **options), inverse=True, **options), x)


@pytest.mark.parametrize("order", [1, 2, 4, 12, 64])
@pytest.mark.parametrize("power", [1, 16])
def test_a_base_of_the_callers_own(rng, order, power):
    base = rng.permutation(sk.hadamard_matrix(order)) * rng.choice([-1, 1], order)
    base = -np.ones((1, 1)) if order == 1 else base
    x = rng.standard_normal((3, order * power))
    y = sk.hadamard(x, base=base, scale=1)
    np.testing.assert_allclose(y, x @ np.kron(base, scipy.linalg.hadamard(power)).T, atol=1e-12)
    np.testing.assert_allclose(sk.hadamard(y, base=base, scale=1, inverse=True), x, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("length", [1, 2, 12, 64, 4096])
def test_complex_input(rng, dtype, length):
    check(rng.standard_normal((5, 2 * length)).view(np.complex128).astype(dtype))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("length", [1024, 8192, 12 << 8, 1 << 17])
def test_the_alignment_of_out_does_not_change_a_bit(rng, dtype, length):
    x = rng.standard_normal((2, length)).astype(dtype)
    options = {"signs": rng.choice([-1, 1], length), "inverse": True}
    expected = sk.hadamard(x, **options)
    assert_hadamard_close(expected, reference.hadamard(x, **options))
    for offset in range(64 // x.itemsize):
        room = Poisoned((offset + x.size,), dtype)
        out = room.array[offset:].reshape(x.shape)
        sk.hadamard(x, out=out, **options)
        assert_same_bits(out, expected)
        assert np.isnan(room.checked()[:offset]).all()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("length", [16, 128, 2048])
def test_a_half_result_is_the_float32_one_rounded(rng, dtype, length):
    x = rng.standard_normal((50, length)).astype(dtype)
    assert_same_bits(sk.hadamard(x), sk.hadamard(x.astype(np.float32)).astype(dtype))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize("length", [16, 24, 128, 512, 608, 2048])
def test_the_axis_does_not_change_a_bit(rng, dtype, length):
    for inner in (2, 17, 300):
        x = rng.standard_normal((2, length, inner)).astype(dtype)
        along_rows = sk.hadamard(np.ascontiguousarray(x.swapaxes(1, 2)))
        out = Poisoned(x.shape, dtype)
        sk.hadamard(x, 1, out=out.array)
        assert_same_bits(out.checked().swapaxes(1, 2), along_rows)


@pytest.mark.usefixtures("every_width", "threads_for_any_job")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16, np.complex64, np.int16])
def test_a_few_columns_have_the_bits_of_rows(rng, set_threads, dtype):
    set_threads(3)
    signed = {"block": 12, "signs": rng.choice(np.float32([-1, 1]), 36), "inverse": True}
    for length, options in (64, {}), (36, signed):
        if dtype == np.int16 and options:
            continue
        run = sk.hadamard_int16 if dtype == np.int16 else partial(sk.hadamard, **options)
        for outer, inner in product((1, 2, 107), range(2, 14)):
            x = (9 * rng.standard_normal((outer, length, inner))).astype(dtype)
            x = x + 1j * x[:, ::-1] if np.iscomplexobj(x) else x
            expected = run(np.ascontiguousarray(x.swapaxes(1, 2))).swapaxes(1, 2)
            out = Poisoned(x.shape, dtype)
            run(x, 1, out=out.array)
            assert_same_bits(out.checked(), expected)
            assert_same_bits(run(x, 1, out=x), expected)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.complex64, np.int16])
@pytest.mark.parametrize("inner", [3, 13])
def test_a_few_long_columns_need_a_few_rows_of_scratch(rng, set_threads, dtype, inner):
    set_threads(2)
    x = (9 * rng.standard_normal((2, 1 << 17, inner))).astype(dtype)
    options = {"block": 1 << 16, "signs": rng.choice(np.float32([-1, 1]), 1 << 17)}
    run = sk.hadamard_int16 if dtype == np.int16 else partial(sk.hadamard, **options)
    expected = run(x.swapaxes(1, 2)).swapaxes(1, 2)
    assert_same_bits(run(x, 1), expected)
    tracemalloc.start()
    run(x, 1, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 2 * 8 * len(x[0])
    assert_same_bits(x, expected)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_columns_beyond_the_caches(rng, dtype):
    # With an odd width, some rows of each strip are whole cache lines and most are not.
    x = rng.standard_normal((512, 25_003), np.float32).astype(dtype)
    out = Poisoned(x.shape, x.dtype)
    expected = sk.hadamard(x.T).T
    sk.hadamard(x, 0, out=out.array)
    assert_same_bits(out.checked(), expected)
    assert_same_bits(sk.hadamard(x, 0, out=x), expected)


def test_a_mapped_weight_is_rotated_in_place_with_only_scratch(rng, tmp_path):
    weight = np.memmap(tmp_path / "weight", bfloat16, "w+", shape=(1536, 8192))
    weight[:] = rng.standard_normal(weight.shape, np.float32)
    expected = sk.hadamard(np.array(weight), 0)
    tracemalloc.start()
    assert sk.hadamard(weight, 0, out=weight) is weight
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20 * (1 + sk.get_num_threads())
    assert_same_bits(np.asarray(weight), expected)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (np.full(4096, 16, np.float16), {}, [1024] + [0] * 4095),
        (np.float16([2048, 1, -2048, 0]), {}, [0.5, -0.5, 2048, 2048]),
        (np.float32([1e38] * 4), {}, np.float32([2e38, 0, 0, 0])),
        (np.ones(64), {"block": 32}, ([np.sqrt(32)] + [0] * 31) * 2),
        ([True, False, True, True], {}, [1.5, 0.5, -0.5, 0.5]),
        (np.float32(3), {}, 3),
        ([3.0], {"scale": 2}, [6]),
    ],
)
def test_known_answers(x, options, expected):
    np.testing.assert_allclose(wide(sk.hadamard(x, **options)), expected, rtol=1e-15)


@pytest.mark.parametrize("length", [28, 224, 608])
def test_the_result_is_finite_whenever_the_true_one_is(rng, length):
    y = rng.choice([-3e38, 3e38], (50, length))
    x = reference.hadamard(y, inverse=True, scale=1).astype(np.float32)
    np.testing.assert_allclose(sk.hadamard(x, scale=1), y, rtol=1e-5)


@pytest.mark.parametrize("order", [12, 20, 28])
def test_a_bare_base_matrix_is_orthogonal(order):
    q = sk.hadamard(np.eye(order))
    np.testing.assert_allclose(q @ q.T, np.eye(order), atol=1e-15)


@pytest.mark.parametrize("shape", [(0,), (0, 8), (0, 3), (3, 0)])
def test_empty_input(shape):
    assert sk.hadamard(np.empty(shape, np.float32)).shape == shape
    assert sk.hadamard_int16(np.empty(shape, np.int16)).shape == shape


@pytest.mark.parametrize(
    ("length", "options", "error", "message"),
    [
        (13696, {}, ValueError, r"block=128.*13760"),
        (96, {"convention": "executorch"}, ValueError, r"block=32.*112.*'default' or 'spinquant'"),
        (8, {"convention": "other"}, ValueError, "convention must be one of"),
        (8, {"block": 16}, ValueError, "does not divide"),
        (6, {"block": 3}, ValueError, "block 3 has no Hadamard matrix"),
        (8, {"block": 0}, ValueError, "at least 1"),
        (8, {"block": 2.0}, TypeError, "block must be an integer"),
        (8, {"scale": float("nan")}, ValueError, "scale must be finite"),
        (8, {"scale": 0, "inverse": True}, ValueError, "not 0 for an inverse"),
        (8, {"scale": 1e-60}, ValueError, "out of range for float32"),
        (8, {"scale": 1e308, "inverse": True}, ValueError, "out of range"),
        (8, {"scale": "1"}, TypeError, "scale must be a real number"),
        (8, {"inverse": "no"}, TypeError, "inverse must be True or False"),
        (8, {"signs": [1] * 4}, ValueError, "signs has length 4"),
        (2, {"signs": [1, 0]}, ValueError, "signs holds 0"),
        (2, {"signs": [1, np.nan]}, ValueError, "signs holds nan"),
        (2, {"signs": [[1, 1]]}, ValueError, "must be a vector"),
        (2, {"signs": "+-"}, TypeError, "signs has dtype"),
        (8, {"base": np.ones((4, 4))}, ValueError, "not a Hadamard matrix"),
        (8, {"base": np.ones((2, 4))}, ValueError, "must be square"),
        (8, {"base": 2 * np.eye(4)}, ValueError, "base holds 2"),
        (8, {"base": sk.hadamard_matrix(12)}, ValueError, "base has order 12"),
        (8, {"axis": 1}, np.exceptions.AxisError, "axis 1 is out of bounds"),
        (8, {"axis": [0]}, TypeError, "axis must be an integer"),
    ],
)
def test_errors(length, options, error, message):
    with pytest.raises(error, match=message):
        sk.hadamard(np.ones(length, np.float32), **options)


def test_a_matrix_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="the limit is n = 32768"):
        sk.hadamard_matrix(1 << 20)
