"""The code for arrays beyond the caches, run on small ones by shrinking the thresholds."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops.hadamard import HADAMARD
from spinkernels.runtime.plan import Spec
from tests.safety.test_guard_pages import guarded
from tests.support import Poisoned, assert_norm_close, assert_same_bits, tuned

pytestmark = pytest.mark.usefixtures("every_width")


def far(streams):
    streaming_bytes = 1 if streams else 1 << 40
    return tuned(near_bytes=1, streaming_bytes=streaming_bytes, unprefetched_row_bytes=(1, 1))


def check_anywhere(function, x, expected):
    """At every offset from a cache line, between unreadable pages, and in place."""
    for offset in (1, *range(0, 64, x.itemsize)):
        out = Poisoned(expected.shape, expected.dtype, offset)
        assert_same_bits(function(x, out=out.array), expected)
        out.checked()
    for at_end in (False, True):
        given = guarded(x, at_end)
        assert_same_bits(function(given, out=guarded(expected * np.nan, at_end)), expected)
        if x.shape == expected.shape:
            assert_same_bits(function(given, out=given), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("centres", [False, True])
def test_norms(rng, dtype, centres):
    for length in (256, 333, 4096 + 77):
        x = rng.standard_normal((9, length)).astype(dtype)
        weight, bias = rng.standard_normal((2, length)).astype(dtype)
        name, given = ("layer_norm", (weight, bias)) if centres else ("rms_norm", (weight,))
        arguments = (length, *given) if centres else given

        def norm(x, out=None, name=name, arguments=arguments):
            return getattr(sk, name)(x, *arguments, out=out)

        assert_norm_close(norm(x), getattr(reference, name)(x, *given))
        # Rows that take the other loop, or a second measurement, between ordinary ones.
        x[2, 5], x[4], x[5, 16:] = np.nan, x[4] * (np.finfo(dtype).max / 8), x[5, 16:] + 1e4
        expected = norm(x)
        for streams in (False, True):
            with far(streams):
                check_anywhere(norm, x, expected)


@pytest.mark.parametrize(
    ("function", "length"),
    [(sk.glu, 666), *((sk.hadamard, length) for length in (8, 256, 4096, 2560))],
)
def test_gates_and_transforms(rng, function, length):
    x = rng.standard_normal((20_000 // length, length), np.float32)
    expected = function(x)
    assert np.allclose(expected, getattr(reference, function.__name__)(x), atol=1e-5)
    for streams in (False, True):
        with far(streams):
            check_anywhere(function, x, expected)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 1 << 17), (np.float64, 1 << 16)])
def test_a_wider_last_pass_changes_no_bit(rng, dtype, length):
    x = rng.standard_normal((2, length)).astype(dtype)
    expected = sk.hadamard(x)
    assert np.allclose(expected, reference.hadamard(x), atol=1e-5)
    with tuned(widest_last_pass_bytes=x[0].nbytes):
        check_anywhere(sk.hadamard, x, expected)


@pytest.mark.parametrize(
    ("dtype", "length", "options"),
    [
        (np.float32, 1 << 17, {}),
        (np.float32, 1 << 19, {"block": 1 << 18}),
        (np.float32, 1 << 17, {"signs": np.resize([1.0, -1, -1, 1, -1], 1 << 17), "inverse": True}),
        (np.float64, 1 << 16, {}),
        (np.complex64, 1 << 16, {}),
    ],
)
def test_two_last_passes_together_change_no_bit(rng, dtype, length, options):
    x = rng.standard_normal((2, length)).astype(dtype)
    x = x + 1j * x[::-1] if np.iscomplexobj(x) else x
    transform = partial(sk.hadamard, **options)
    expected = transform(x)
    assert np.allclose(expected, reference.hadamard(x, **options), atol=1e-5)
    with tuned(stacked_row_bytes=1 << 19):
        check_anywhere(transform, x, expected)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 8192), (np.float16, 4096)])
def test_a_wider_strip_of_columns_changes_no_bit(rng, dtype, length):
    x = rng.standard_normal((length, 512 // dtype().itemsize + 3)).astype(dtype)
    expected = sk.hadamard(x.T.copy()).T
    for streams, widened in product((False, True), (0, 4 << 20)):
        with far(streams), tuned(widened_strip_bytes=widened):
            assert_same_bits(sk.hadamard(x, axis=0), expected)


def test_a_few_columns_are_not_widened_into_one_strip():
    with tuned(widened_strip_bytes=4 << 20):
        x = Spec((8192, 64), np.dtype(np.float32))
        assert HADAMARD.planner(x, None, 0, "default", False, None, None, None).items == 2


@pytest.mark.parametrize(("dtype", "block"), [(np.float32, 128), (np.float16, 96)])
def test_a_batch_of_short_transforms_changes_no_bit(rng, dtype, block):
    # Seven blocks end in a batch that is not full.
    x = rng.standard_normal((5, 7 * block)).astype(dtype)
    for signs in (None, rng.choice([-1.0, 1.0], 7 * block)):
        transform = partial(sk.hadamard, block=block, signs=signs)
        with tuned(batched_transform_bytes=0):
            expected = transform(x)
        assert np.allclose(expected, reference.hadamard(x, block=block, signs=signs), atol=4e-3)
        with tuned(batched_transform_bytes=2048):
            check_anywhere(transform, x, expected)
