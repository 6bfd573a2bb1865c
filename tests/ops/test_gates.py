import itertools

import ml_dtypes
import numpy as np
import pytest
import torch

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops.plans import using_target
from spinkernels.runtime.host import emulating, supported_targets
from spinkernels.simd.target import AVX512
from tests.safety.test_guard_pages import guarded
from tests.support import FLOATS, HALVES, Poisoned, assert_same_bits, assert_ulps, misaligned, wide

PAST_TWO_UNROLLED_VECTORS = range(2 * 64 + 18)


def ulps_for(dtype):
    # In float64 the reference rounds as much as the kernel does.
    return {2: 1, 4: 4, 8: 4 + 4}[np.dtype(dtype).itemsize]


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize(("source", "result"), list(itertools.product(FLOATS, FLOATS)))
def test_glu_for_every_dtype_pair_and_length(rng, source, result):
    for length in PAST_TWO_UNROLLED_VECTORS:
        x = misaligned((3 * rng.standard_normal((2, 2 * length))).astype(source))
        out = Poisoned((2, length), result)
        sk.glu(x, out=out.array)
        assert_ulps(out.checked(), reference.glu(x), ulps_for(result))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
def test_accuracy_over_the_whole_range_of_gates(rng, dtype):
    gate = rng.uniform(-80, 80, 1_000_000).astype(dtype)
    up = rng.uniform(1, 2, gate.size).astype(dtype)
    assert_ulps(sk.swiglu(gate, up), reference.swiglu(gate, up), ulps_for(dtype))
    both = np.stack([up, gate])
    assert_ulps(sk.glu(both, 0), reference.glu(both, 0), ulps_for(dtype))


@pytest.mark.parametrize("target", [*supported_targets(), emulating(AVX512)])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_gate_of_a_half_type(target, dtype):
    gate = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with using_target(target):
        got = wide(sk.glu(np.stack([np.ones_like(gate), gate]), 0)[0])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = 1 / (1 + np.exp(-wide(gate)))
    # Below a gate of -88 the sigmoid may be 0.
    limits = ml_dtypes.finfo(dtype)
    least = max(float(limits.smallest_subnormal), np.exp(-88))
    np.testing.assert_allclose(got, expected, rtol=0.6 * float(limits.eps), atol=least)
    assert got[0] == 0.5


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_geglu(rng, dtype, approximate):
    gate, up = rng.uniform(-8, 8, (2, 20_003)).astype(dtype)
    expected = reference.geglu(gate, up, approximate=approximate)
    got = sk.geglu(gate, up, approximate=approximate)
    if got.itemsize == 2:
        assert_ulps(got, expected, 1)
    else:
        # The exponent's own rounding grows with the gate.
        bound = np.finfo(dtype).eps * (6 + 2 * wide(gate) ** 2)
        assert (np.abs(got - expected) <= bound * np.abs(expected)).all()


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_behave_as_in_aten(dtype):
    special = [np.nan, np.inf, -np.inf, 0.0, 1.0, -1000.0, 1000.0]
    pairs = np.array(list(itertools.product(special, special)) * 3).T.astype(dtype)
    first, second = torch.from_numpy(wide(pairs))
    functional = torch.nn.functional
    for got, expected in [
        (sk.glu(pairs, 0)[0], functional.glu(torch.stack([first, second]), 0)[0]),
        (sk.swiglu(*pairs), functional.silu(first) * second),
        (sk.geglu(*pairs), functional.gelu(first) * second),
        (sk.geglu(*pairs, approximate="tanh"), functional.gelu(first, approximate="tanh") * second),
    ]:
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(wide(got), wide(expected.numpy().astype(dtype)), rtol=1e-2)


@pytest.mark.usefixtures("every_width")
def test_the_sigmoid_falls_to_0_and_rises_to_1_with_nothing_odd_between():
    magnitudes = np.concatenate([np.arange(80, 95, 1 / 256), np.logspace(2, 38.5, 500)])
    gate = np.concatenate([-magnitudes, magnitudes]).astype(np.float32)
    got = sk.glu(np.stack([np.ones_like(gate), gate]), 0)[0]
    expected = torch.sigmoid(torch.from_numpy(wide(gate))).numpy()
    np.testing.assert_allclose(got, expected, rtol=5e-7, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("axis", range(-3, 3))
def test_glu_along_any_axis_matches_aten(rng, axis):
    x = rng.standard_normal((4, 6, 5000))
    expected = torch.nn.functional.glu(torch.from_numpy(x), axis).numpy()
    np.testing.assert_allclose(sk.glu(x, axis), expected, rtol=1e-14)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_tail_gives_the_bits_of_the_vector_path(rng, dtype):
    gate, up = rng.standard_normal((2, 200)).astype(dtype)
    whole = sk.swiglu(gate, up)
    for start in range(200):
        assert_same_bits(sk.swiglu(gate[start:], up[start:]), whole[start:])


@pytest.mark.usefixtures("every_width", "threads_for_any_job")
@pytest.mark.parametrize(("source", "result"), [*zip(FLOATS, FLOATS, strict=True), HALVES])
def test_many_short_rows_give_the_bits_of_a_few(rng, set_threads, source, result):
    set_threads(3)
    for length in range(1, 64 // np.dtype(source).itemsize + 1):
        # Several batches for each thread, and a part of one.
        x = (3 * rng.standard_normal((7 * (4000 // length), 2 * length))).astype(source)
        expected = reference.glu(x)
        for at_end in (False, True):
            out = guarded(np.zeros(expected.shape, result), at_end)
            assert_ulps(sk.glu(guarded(x, at_end), out=out), expected, ulps_for(result))
        x.flat[::5] = np.resize([np.nan, np.inf, -np.inf], x.flat[::5].size)
        many, few = (sk.glu(part, dtype=result) for part in (x, x[:20]))
        np.testing.assert_array_equal(wide(many[:20]), wide(few))


def test_known_answers():
    assert sk.glu(np.float32([1e5, -3]), dtype=np.float16) == 4744
    assert sk.glu(np.float16([1000, -12])) == np.float16(0.006145)
    assert sk.glu([1, 2]) == pytest.approx(0.8808, abs=1e-4)
    assert sk.swiglu([1], [2]) == pytest.approx(1.4621, abs=1e-4)


def test_result_dtypes():
    x = np.ones(4, np.float32)
    assert sk.glu(x, out=np.empty(2, np.float16)).dtype == np.float16
    assert sk.glu(x).dtype == np.float32
    assert sk.glu(x, dtype="bfloat16").dtype.name == "bfloat16"
    assert sk.swiglu(x.astype(FLOATS[0]), x.astype(FLOATS[1])).dtype == np.float32
    assert sk.swiglu(x, x.astype(int)).dtype == np.float64


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.glu(np.ones(3)), ValueError, "odd length 3"),
        (lambda: sk.glu(1.0), ValueError, "0-dimensional"),
        (lambda: sk.glu(np.ones(2), dtype=int), TypeError, "dtype must be float16"),
        (lambda: sk.glu(np.ones(2), out=np.empty(1, int)), TypeError, "dtype of out"),
        (lambda: sk.glu(np.ones(2), dtype="float32", out=np.empty(1)), TypeError, "out has dtype"),
        (lambda: sk.glu(np.ones(2, complex)), TypeError, "complex128"),
        (lambda: sk.swiglu(np.ones(2), np.ones(3)), ValueError, "must be equal"),
        (lambda: sk.geglu([1], [1], approximate="erf"), ValueError, "approximate"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
