"""A transform that is cut into trips gives the bits of the one kernel."""

import signal
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.kernels.hadamard.rolling import RollingColumns
from spinkernels.kernels.hadamard.rolling_blocks import rolling_block_bytes
from spinkernels.ops import trips
from spinkernels.ops.hadamard import HADAMARD
from spinkernels.ops.plans import current_target
from spinkernels.runtime.plan import Spec
from tests.ops.test_far_rows import check_anywhere, far
from tests.support import assert_same_bits, bfloat16, tuned, wide

pytestmark = pytest.mark.usefixtures("every_width")
IN_TRIPS = {"transforms_in_trips": True, "prefers_trips": True, "tallest_panel_bytes": 0}
NO_TRIPS = {"transforms_in_trips": False, "takes_plain_trips": False}
PLAIN_TRIPS = NO_TRIPS | {"takes_plain_trips": True}


def turns(shape, dtype=np.float32, axis=-1, block=None, signs=None):
    x = Spec(shape, np.dtype(dtype))
    return len(HADAMARD.planner(x, signs, axis, "default", False, None, block, None).turns)


def check(x, expected_turns, axis, only_far=False, choices=IN_TRIPS, **options):
    transform = partial(sk.hadamard, axis=axis, **options)
    in_order = {} if axis == -1 or choices is PLAIN_TRIPS else {"spreads_shuffles": False}
    with tuned(**NO_TRIPS, **in_order):
        expected = transform(x)
    exact = reference.hadamard(x, axis=axis, **options)
    tolerance = 2**-7 if x.itemsize == 2 else 1e-5
    assert np.abs(wide(expected) - exact).max() <= tolerance * np.abs(exact).max()
    for streams in (True,) if only_far else (False, True):
        with far(streams), tuned(**choices, **in_order):
            assert turns(x.shape, x.dtype, axis, options.get("block")) == expected_turns
            check_anywhere(transform, x, expected)


def random(rng, shape, dtype):
    x = rng.standard_normal(shape).astype(dtype)
    return x + 1j * x[..., ::-1] if np.iscomplexobj(x) else x


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("shape", "dtype", "options", "expected_turns"),
    [
        ((3, 2, 528), np.float32, {"scale": 3.0}, 1),
        ((1, 128, 512), np.float32, {}, 1),
        ((2, 512, 528), np.float32, {"block": 256}, 1),
        ((1, 32, 264), np.float64, {}, 1),
        ((1, 512, 256), np.complex64, {"inverse": True}, 2),
        ((2, 64, 1056), np.float16, {}, 1),
        ((2, 8, 1024), bfloat16, {}, 1),
    ],
)
def test_across_rows(rng, set_threads, shape, dtype, options, expected_turns):
    set_threads(3)
    check(random(rng, shape, dtype), expected_turns, 1, **options)


@pytest.mark.parametrize(("first", "length"), [(2, 32), (8, 64)], ids=["4 by 4", "4 by 2"])
def test_a_later_trip_of_two_passes(rng, monkeypatch, first, length):
    monkeypatch.setattr(trips, "_WIDEST_RADIX", 4)
    monkeypatch.setattr(trips, "_MOST_ROWS", 16)
    monkeypatch.setattr(trips, "_MOST_FIRST_ROWS", first)
    check(random(rng, (1, length, 1040), np.float32), 2, 1)


def test_a_later_trip_may_roll_and_stream_in_place(rng, monkeypatch):
    monkeypatch.setattr(trips, "_WIDEST_RADIX", 4)
    monkeypatch.setattr(trips, "_MOST_ROWS", 16)
    monkeypatch.setattr(trips, "_MOST_FIRST_ROWS", 4)
    x = random(rng, (1, 64, 1040), np.float32)
    with tuned(streams_trips_in_place=True):
        check(x, 2, 1, only_far=True, scale=0.5)
        with far(True), tuned(**IN_TRIPS, spreads_shuffles=False):
            options = 1, "default", False, None, None, None
            later = HADAMARD.planner(Spec(x.shape, x.dtype), None, *options).turns[1]
    assert isinstance(later.kernel, RollingColumns)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("shape", "dtype", "threads", "options"),
    [
        ((1, 512, 2064), np.float32, 1, {"scale": 3.0}),
        ((2, 1024, 264), np.float64, 3, {"block": 512}),
        ((1, 4096, 528), np.float32, 1, {}),
        ((1, 1024, 1056), bfloat16, 3, {}),
    ],
)
def test_a_tall_panel_takes_one_trip(rng, set_threads, shape, dtype, threads, options):
    set_threads(threads)
    tall = IN_TRIPS | {"tallest_panel_bytes": 4 << 20}
    check(random(rng, shape, dtype), 1, 1, only_far=True, choices=tall, **options)


def block_length(dtype):
    return rolling_block_bytes(current_target().features) // np.dtype(dtype).itemsize


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_along_a_long_row(rng, set_threads, monkeypatch, dtype):
    set_threads(3)
    monkeypatch.setattr(trips, "_NEAR_BLOCK_BYTES", block_length(np.uint8) // 2)
    check(random(rng, (2, 8 * block_length(dtype)), dtype), 2, -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
def test_far_rows_of_one_block(rng, set_threads, dtype):
    set_threads(1)
    check(random(rng, (3, block_length(dtype)), dtype), 1, -1, only_far=True, scale=0.5)


def test_three_trips_along_a_row_that_one_thread_keeps_whole_in_place(
    rng, set_threads, monkeypatch
):
    monkeypatch.setattr(trips, "_MOST_ROWS", 4)
    monkeypatch.setattr(trips, "_FEWEST_FAR_BLOCKS", 8)
    set_threads(1)
    check(random(rng, (1, 8 * block_length(np.float32)), np.float32), 3, -1, only_far=True)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("shape", "dtype", "axis", "options", "expected_turns"),
    [
        ((3, 2, 528), np.float32, 1, {"scale": 3.0}, 1),
        ((1, 24, 1056), np.float16, 1, {"block": 8}, 1),
        ((1, 16, 528), np.float32, 1, {}, 0),
        ((2, 1 << 15), np.float32, -1, {"scale": 3.0}, 2),
        ((1, 1 << 14), np.complex64, -1, {"inverse": True}, 2),
        ((3, 1 << 15), np.float32, -1, {}, 0),
    ],
)
def test_plain_trips(rng, set_threads, monkeypatch, shape, dtype, axis, options, expected_turns):
    set_threads(3)
    monkeypatch.setattr(trips, "_NEAR_BLOCK_BYTES", 16 * 1024)
    check(random(rng, shape, dtype), expected_turns, axis, choices=PLAIN_TRIPS, **options)


def test_strided_and_overlapping_arrays(rng):
    whole = rng.standard_normal((257, 1024), np.float32)
    with tuned(**IN_TRIPS, spreads_shuffles=False):
        expected = sk.hadamard(whole[:256].T.copy()).T
        assert_same_bits(sk.hadamard(whole[:256, ::2], axis=0), expected[:, ::2])
        assert_same_bits(sk.hadamard(whole[:256], axis=0, out=whole[1:]), expected)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_an_interrupt_never_leaves_an_array_half_done(rng):
    x, earlier = rng.standard_normal((512, 1024), np.float32), signal.getsignal(signal.SIGALRM)
    with tuned(**IN_TRIPS, spreads_shuffles=False):
        assert turns(x.shape, axis=0) == 2
        # Unscaled, each whole transform makes the norm √512 times as large, and a part of one less.
        transform = partial(sk.hadamard, axis=0, scale=1.0)
        transform(y := x.copy(), out=y)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            for delay in range(1, 30):
                y = x.copy()
                with suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, delay * 2e-5)
                    transform(y, out=y)
                    time.sleep(5)
                growth = np.linalg.norm(y) / np.linalg.norm(x)
                assert growth in (1, pytest.approx(512**0.5, rel=1e-3))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, earlier)


def test_without_a_preference_only_far_arrays_take_trips_and_long_columns_several(set_threads):
    set_threads(2)
    choices = {**IN_TRIPS, "prefers_trips": False, "widened_strip_bytes": 4 << 20}
    with tuned(**NO_TRIPS | choices, spreads_shuffles=False, streaming_bytes=24 << 20):
        shapes = (256, 4096), (256, 1 << 16), (512, 1 << 16), (1 << 14, 512), (1 << 15, 512)
        assert [turns(shape, axis=0) for shape in shapes] == [0, 1, 0, 0, 2]
        assert turns((1, 1 << 20)) == 0 < turns((1, 1 << 22))


def test_what_stays_one_kernel(set_threads):
    with tuned(**IN_TRIPS, spreads_shuffles=False, streaming_bytes=24 << 20):
        set_threads(2)
        lengths = (256, 512, 1 << 14, 1 << 15)
        assert [turns((length, 4096), axis=0) for length in lengths] == [1, 2, 2, 3]
        assert [turns((rows, 1 << 18)) for rows in (1, 2)] == [2, 0]
        block = block_length(np.float32)
        assert [turns((1 << 14, block * count)) for count in (1, 32, 64)] == [1, 0, 2]
        # Half types would be rounded between trips.
        assert turns((2048, 4096), np.float16, axis=0) == turns((1, 1 << 22), np.float16) == 0
        assert turns((2048, 4096), axis=0, signs=Spec((2048,), np.dtype(np.float32))) == 0
        assert turns((3072, 4096), axis=0) == turns((64, 1001), axis=0) == 0
        set_threads(64)
        assert (turns((2048, 4096), axis=0), turns((4, 1 << 18))) == (0, 2)
