import itertools

import numpy as np
import pytest

import spinkernels as sk
from spinkernels.kernels.tiles import Method
from spinkernels.ops.copy_methods import _pixels_in_tile
from spinkernels.ops.layout import contiguous_strides, copy_problem
from spinkernels.ops.plans import using_target
from spinkernels.runtime.host import emulating
from spinkernels.runtime.plan import Spec
from spinkernels.simd.target import TARGETS
from tests.safety.test_guard_pages import guarded
from tests.support import Poisoned, assert_same_bits, bfloat16, misaligned, tuned

ONE_OF_EACH_SIZE = [np.uint8, np.float16, np.float32, np.float64, np.complex128]


def random_bits(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, rng.integers(0, 256, size, np.uint8))


def check(x, axes):
    out = Poisoned(x.transpose(axes).shape, x.dtype)
    sk.permute_copy(misaligned(x), axes, out=out.array)
    assert_same_bits(out.checked(), x.transpose(axes))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_matrices_around_every_block_and_tile_size(rng, dtype):
    sizes = [*range(10), 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 300, 512]
    for shape in itertools.product(sizes, sizes):
        check(random_bits(rng, shape, dtype), (1, 0))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
@pytest.mark.parametrize(
    "shape", [(64, 1024), (130, 1024), (1024, 64), (1024, 130), (300, 300), (100, 90), (530, 1024)]
)
def test_every_alignment_with_and_without_conflicting_strides(rng, dtype, shape):
    size = int(np.prod(shape))
    source, whole = random_bits(rng, size + 64, dtype), np.empty(size + 128, dtype)
    for offset in range(64 // whole.itemsize):
        x = source[offset : offset + size].reshape(shape)
        whole[:] = 0
        start = 32 + offset * 7 % 64
        assert_same_bits(sk.t_copy(x, out=whole[start : start + size].reshape(shape[::-1])), x.T)
        assert not whole[:start].view("u1").any()
        assert not whole[start + size :].view("u1").any()


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_every_permutation(rng, dtype):
    for shape in [(3, 18, 5, 33), (40, 1, 30, 2), (2, 3, 2, 20_000)]:
        for axes in itertools.permutations(range(4)):
            check(random_bits(rng, shape, dtype), axes)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
@pytest.mark.parametrize("channels", [2, 3, 4, 7])
def test_images_with_few_channels(rng, dtype, channels):
    check(random_bits(rng, (2, channels, 67, 91), dtype), (0, 2, 3, 1))
    check(random_bits(rng, (2, 67, 91, channels), dtype), (0, 3, 1, 2))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
def test_staged_tiles_of_every_height_and_width(rng, dtype):
    size = np.dtype(dtype).itemsize
    whole = random_bits(rng, (272 // size, 200, 1024 // size), dtype)
    # Strips would take most of these on AVX2.
    with tuned(transposes_in_strips=False):
        for height, width in itertools.product([32, 33, 65, 129, 200], [64, 65, 100, 128]):
            x = whole[:, :height, :width]
            out = Poisoned((len(x), width, height), dtype)
            sk.transpose_copy(x, 1, 2, out=out.array)
            assert_same_bits(out.checked(), x.swapaxes(1, 2))
        check(random_bits(rng, (1024, 531), dtype), (1, 0))
        for height in (32, 47, 200):
            check(np.ascontiguousarray(whole[:, :height]), (0, 2, 1))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
def test_a_few_rows_that_share_cache_sets(rng, dtype):
    for side in (8, 12, 31, 32, 45):
        check(random_bits(rng, (side, 4096), dtype), (1, 0))
        check(random_bits(rng, (4096, side), dtype), (1, 0))


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
def test_sides_near_a_power_of_two(rng, dtype):
    for shape in [(1023, 1025), (1026, 600), (600, 1022), (1025, 40), (40, 1023)]:
        check(random_bits(rng, shape, dtype), (1, 0))


@pytest.mark.usefixtures("every_width")
def test_runs_of_every_length(rng):
    for length in range(1, 200):
        check(random_bits(rng, (3, 4, length), np.uint8), (1, 0, 2))


@pytest.mark.parametrize("shape", [(2560, 4096), (3001, 2999), (1601, 2051)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.uint64])
def test_a_matrix_beyond_the_caches(rng, shape, dtype):
    x = random_bits(rng, (shape[0] * 4 // np.dtype(dtype).itemsize, shape[1]), dtype)
    check(x, (1, 0))
    np.testing.assert_array_equal(sk.t_copy(x), x.T)


@pytest.mark.parametrize("dtype", [bool, bfloat16, ">f4", "M8[s]", "S2", "U4", "i2,u2", ">c16"])
def test_any_dtype_keeps_its_bits(rng, dtype):
    x = random_bits(rng, (5, 7), dtype)
    assert_same_bits(sk.t_copy(x), x.T)
    assert_same_bits(sk.t_copy(x[::-1, ::2]), x[::-1, ::2].T)


def test_copies():
    x = np.arange(6).reshape(2, 3)
    for y, source in [
        (sk.transpose_copy(x, 1, -1), x),
        (sk.t_copy(x[0]), x[0]),
        (sk.t_copy(x[0, 0, ...]), x[0, 0, ...]),
        (sk.transpose_copy(x[0, 0, ...], 0, -1), x[0, 0, ...]),
    ]:
        assert_same_bits(y, source)
        assert y.flags.c_contiguous
        assert not np.shares_memory(x, y)


def test_in_place(rng):
    x = rng.standard_normal((70, 70))
    expected = x.T.copy()
    assert_same_bits(sk.t_copy(x, out=x), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sk.t_copy(np.ones((1, 2, 3))), ValueError, "at most 2"),
        (lambda: sk.transpose_copy(np.ones(2), 0, 1), np.exceptions.AxisError, "axis1"),
        (lambda: sk.permute_copy(np.ones((2, 2)), (0, 0)), ValueError, "once"),
        (lambda: sk.permute_copy(np.ones((2, 2)), (0,)), ValueError, "once"),
        (lambda: sk.permute_copy(np.ones(2), None), TypeError, "sequence of integers"),
        (lambda: sk.t_copy(np.array([None])), TypeError, "Python objects"),
        (lambda: sk.t_copy(np.array(["a"], "T")), TypeError, "Python objects"),
        (lambda: sk.t_copy(np.array([b"abc"])), TypeError, "1, 2, 4, 8 or 16 bytes"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
def test_large_matrices_with_odd_sides(rng, dtype):
    check(random_bits(rng, (2100 // np.dtype(dtype).itemsize | 1, 4203), dtype), (1, 0))


def zen_5():
    return using_target(emulating(TARGETS["avx512-vnni"].on_cpu("znver5")))


def check_guarded(x):
    """Swap the last two axes, between unreadable pages."""
    expected = x.swapaxes(1, 2)
    for at_end in (False, True):
        result = guarded(np.zeros(expected.shape, x.dtype), at_end)
        assert_same_bits(sk.transpose_copy(guarded(x, at_end), 1, 2, out=result), expected)


def check_method(x, method, diagonal=False):
    expected = x.swapaxes(1, 2)
    source, out = Spec(x.shape, x.dtype), Spec(expected.shape, x.dtype)
    problem = copy_problem(source, out, expected.strides, contiguous_strides(out))
    assert problem.integer("method") == method
    assert bool(problem.integer("diagonal")) == diagonal
    check(x, (0, 2, 1))
    check_guarded(x)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
@pytest.mark.parametrize(
    "shape", [(1, 723, 1085), (1, 9001, 65), (1, 521, 4111), (17, 515, 67), (5, 577, 257)]
)
def test_whole_lines(rng, dtype, shape):
    others = {"follows_crowded_source": False, "streaming_transpose_bytes": 1 << 30}
    with zen_5(), tuned(transposes_half_lines=False, **others):
        check_method(random_bits(rng, shape, dtype), Method.WHOLE_LINES)


@pytest.mark.parametrize(
    ("shape", "method"),
    [
        ((1, 723, 1085), Method.HALF_LINES),
        ((1, 197, 768), Method.HALF_LINES),
        ((1, 720, 1085), Method.WHOLE_LINES),
        # These rows fall in the cache sets that rows of 512 do.
        ((1, 513, 700), Method.WHOLE_LINES),
    ],
)
def test_zen_5_takes_half_lines_only_for_a_skewed_result(rng, shape, method):
    with zen_5():
        check_method(random_bits(rng, shape, np.uint32), method)


@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        ((3, 13, 1001), np.uint32, Method.LINES),
        # These sources are crowded. In the last two, the results are too.
        ((1, 17, 1024), np.uint32, Method.LINES),
        ((2, 385, 513), np.uint32, Method.LINES),
        ((1, 300, 511), np.uint64, Method.LINES),
        ((1, 1024, 1024), np.uint32, Method.STAGED),
        ((1, 513, 1024), np.uint64, Method.STAGED),
        # These are far, and only the first has a skewed result with long rows of float32's size.
        ((1, 3001, 1101), np.uint32, Method.HALF_LINES),
        ((1, 2049, 1601), np.uint32, Method.LINES),
        ((1, 1301, 1303), np.uint64, Method.LINES),
    ],
)
def test_zen_5_chooses_a_method_for_few_crowded_and_far_rows(rng, shape, dtype, method):
    with zen_5():
        check_method(random_bits(rng, shape, dtype), method)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        ((1, 512, 768), np.uint32, Method.WHOLE_LINES),
        ((2, 384, 513), np.uint32, Method.WHOLE_LINES),
        ((3, 48, 1024), np.uint32, Method.WHOLE_LINES),
        ((1, 64, 17), np.uint32, Method.WHOLE_LINES),
        ((1, 592, 2048), np.uint32, Method.WHOLE_LINES),
        ((1, 1024, 131), np.uint32, Method.HALF_LINES),
        ((1, 512, 201), np.uint64, Method.WHOLE_LINES),
    ],
)
def test_zen_5_takes_crowded_blocks_in_diagonals(rng, set_threads, shape, dtype, method):
    set_threads(3)
    x = random_bits(rng, shape, dtype)
    with zen_5():
        check_method(x, method, diagonal=True)
        check_at_every_offset_from_a_cache_line(rng, x)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        ((1, 2048, 300), np.uint16, Method.LINES),
        ((2, 2049, 33), np.uint16, Method.LINES),
        ((1, 4094, 577), np.uint8, Method.LINES),
        ((1, 33, 16384), np.uint16, Method.STAGED),
        ((1, 300, 1024), np.uint16, Method.STAGED),
    ],
)
def test_zen_5_writes_small_elements_in_longer_runs(rng, set_threads, shape, dtype, method):
    set_threads(3)
    x = random_bits(rng, shape, dtype)
    with zen_5():
        check_method(x, method)
        check_at_every_offset_from_a_cache_line(rng, x)


def test_a_far_plane_may_be_narrow_though_its_result_has_long_rows(rng):
    x = random_bits(rng, (9, 11, 33, 1001), np.uint32)
    with zen_5():
        check(x, (3, 2, 1, 0))


@pytest.mark.parametrize(
    ("shape", "method"),
    [
        ((1, 300, 301), Method.HALF_LINES),
        ((1, 723, 1085), Method.HALF_LINES),
        ((1, 154, 2809), Method.WHOLE_LINES),
        ((1, 1000, 1001), Method.WHOLE_LINES),
        ((1, 20261, 45), Method.WHOLE_LINES),
        # These sources are crowded, and only the last is far.
        ((1, 40, 2047), Method.LINES),
        ((1, 100, 1024), Method.LINES),
        ((1, 1000, 1023), Method.WHOLE_LINES),
    ],
)
def test_zen_4_chooses_between_line_methods(rng, shape, method):
    with using_target(emulating(TARGETS["avx512-vnni"].on_cpu("znver4"))):
        check_method(random_bits(rng, shape, np.uint32), method)


@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        # Only the source's rows compete for cache sets.
        ((1, 197, 768), np.uint32, Method.LINES),
        ((2, 601, 256), np.uint64, Method.LINES),
        # The result's do, and in the last two the source's too.
        ((1, 512, 577), np.uint32, Method.WIDE_LINES),
        ((1, 513, 1101), np.uint32, Method.WIDE_LINES),
        ((1, 1024, 577), np.uint32, Method.WIDE_LINES),
        ((1, 256, 768), np.uint32, Method.WIDE_LINES),
        ((1, 256, 1024), np.uint32, Method.STAGED),
        # These are far, or may be.
        ((1, 1024, 1101), np.uint32, Method.BANDS),
        ((1, 10240, 201), np.uint32, Method.STAGED),
        ((1, 1536, 1501), np.uint32, Method.BANDS),
        ((1, 1024, 1101), np.uint64, Method.BANDS),
    ],
)
def test_avx2_chooses_a_method_for_crowded_rows(rng, shape, dtype, method):
    with using_target(emulating(TARGETS["avx2"])):
        check_method(random_bits(rng, shape, dtype), method)


def check_at_every_offset_from_a_cache_line(rng, x):
    for source_offset, offset in zip(rng.permutation(64), range(64), strict=True):
        out = Poisoned(x.swapaxes(1, 2).shape, x.dtype, offset)
        sk.transpose_copy(misaligned(x, int(source_offset)), 1, 2, out=out.array)
        assert_same_bits(out.checked(), x.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
@pytest.mark.parametrize(
    "shape", [(1, 16, 16), (3, 65, 17), (2, 80, 96), (1, 1152, 48), (1, 48, 512), (1, 17, 4112)]
)
def test_whole_lines_at_any_size(rng, dtype, shape):
    x = random_bits(rng, shape, dtype)
    others = {"follows_crowded_source": False, "transposes_in_diagonals": False}
    with zen_5(), tuned(transposes_half_lines=False, **others):
        check_method(x, Method.WHOLE_LINES)
        check_at_every_offset_from_a_cache_line(rng, x)


@pytest.mark.parametrize(
    "shape",
    [(1, 16, 131), (3, 65, 17), (1, 1024, 8), (2, 1024, 13), (1, 528, 129), (1, 1041, 260)],
)
def test_half_lines(rng, shape):
    x = random_bits(rng, shape, np.uint32)
    with using_target(emulating(TARGETS["avx512-vnni"])):
        check_method(x, Method.HALF_LINES)
        check_at_every_offset_from_a_cache_line(rng, x)


@pytest.mark.parametrize("shape", [(2, 512, 33), (1, 511, 47)])
def test_wide_lines(rng, shape):
    x = random_bits(rng, shape, np.uint32)
    with using_target(emulating(TARGETS["avx2"])):
        check_method(x, Method.WIDE_LINES)
        check_at_every_offset_from_a_cache_line(rng, x)


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE[:4])
def test_every_count_of_channels_stays_inside_its_arrays(rng, dtype):
    line = 64 // np.dtype(dtype).itemsize
    # Around the fewest pixels for a vector, and with a last tile of every shortness that matters.
    for channels in range(2, line + 1):
        tile = _pixels_in_tile(channels, np.dtype(dtype).itemsize)
        for pixels in (*range(line, line + 5), *range(4 * tile, 4 * tile + 5), 4096):
            # A batch of small images would go as patterns.
            batch = 1 if pixels < tile else 2
            check_guarded(random_bits(rng, (batch, pixels, channels), dtype))
            check_guarded(random_bits(rng, (batch, channels, pixels), dtype))


@pytest.mark.parametrize(
    ("shape", "dtype", "method"),
    [
        ((1, 5, 67), np.uint8, Method.MIX_SQUARES),
        ((1, 67, 5), np.uint8, Method.SEPARATE_SQUARES),
        ((2, 5, 67), np.uint8, Method.PATTERNS),
        ((2, 5, 131), np.uint8, Method.MIX_SQUARES),
        ((2, 131, 5), np.uint8, Method.SEPARATE_SQUARES),
        ((1, 17, 2048), np.uint8, Method.MIX_SQUARES),
        ((1, 2048, 17), np.uint8, Method.SEPARATE_SQUARES),
        ((1, 17, 200), np.uint8, Method.SQUARES),
        ((1, 3200, 7), np.uint16, Method.SEPARATE_SQUARES),
        ((1, 5, 1600), np.uint32, Method.MIX_SQUARES),
        ((1, 1600, 5), np.uint32, Method.BANDS),
        ((1, 3, 1001), np.uint64, Method.MIX_SQUARES),
    ],
)
def test_channels_in_squares_at_every_offset(rng, shape, dtype, method):
    x = random_bits(rng, shape, dtype)
    with zen_5(), tuned(transposes_channel_lines=False):
        check_method(x, method)
        check_at_every_offset_from_a_cache_line(rng, x)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
@pytest.mark.parametrize("channels", range(5, 9))
def test_channels_in_lines_at_every_offset(rng, dtype, channels):
    # The first is a whole number of cache lines, and so gets a lead.
    for pixels in (1024, 1031):
        x = random_bits(rng, (2, pixels, channels), dtype)
        with zen_5():
            for each, method in (x, Method.SEPARATE_PERMUTED), (x.mT.copy(), Method.MIX_PERMUTED):
                check_method(each, method)
                check_at_every_offset_from_a_cache_line(rng, each)


@pytest.mark.parametrize(("dtype", "channels"), [(np.uint32, 4), (np.uint64, 3), (np.uint64, 4)])
def test_channels_that_fit_one_vector_with_a_short_last_tile(rng, dtype, channels):
    with zen_5():
        tile = 4 * _pixels_in_tile(channels, np.dtype(dtype).itemsize)
        for pixels in range(tile - 1, tile + 22):
            x = random_bits(rng, (1, pixels, channels), dtype)
            check_method(x, Method.SEPARATE_PERMUTED)
            check_method(x.mT.copy(), Method.MIX_PERMUTED)


@pytest.mark.parametrize(
    ("channels", "dtype", "method"),
    [
        (12, np.uint8, Method.SEPARATE_SQUARES),
        (40, np.uint8, Method.SEPARATE_SQUARES),
        (12, np.uint32, Method.BANDS),
        (40, np.uint32, Method.WHOLE_LINES),
    ],
)
def test_prefetched_pixels(rng, channels, dtype, method):
    with zen_5(), tuned(prefetched_transpose_bytes=1):
        x = random_bits(rng, (1, 1600, channels), dtype)
        check_method(x, method, diagonal=method == Method.WHOLE_LINES)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(("dtype", "channels"), [(np.uint8, 5), (np.uint8, 17), (np.uint32, 5)])
def test_mixed_channels_keep_out_of_a_neighbour(rng, set_threads, dtype, channels):
    """Their stores overlap, which neither a gap between images nor another thread may show."""
    set_threads(4)
    # The last tile has one pixel, and so reaches back into the one before.
    pixels = 4 * _pixels_in_tile(channels, np.dtype(dtype).itemsize) + 1
    x = misaligned(random_bits(rng, (3, channels, pixels), dtype), 0)
    whole = np.zeros((3, pixels + 4, channels), dtype)
    for _ in range(500):
        assert_same_bits(sk.transpose_copy(x, 1, 2, out=whole[:, :-4]), x.swapaxes(1, 2))
        assert not whole[:, -4:].any()
        whole[:] = 0


@pytest.mark.parametrize(
    "shape", [(2, 37, 5, 33), (1, 5, 37, 33), (3, 300, 2, 64), (2, 41, 35, 75)]
)
def test_long_runs_in_either_order_or_in_bands(rng, shape):
    x = random_bits(rng, shape, np.uint32)
    for least_bytes, bands in [(0, False), (None, False), (0, True)]:
        with tuned(runs_follow_source_bytes=least_bytes, bands_short_runs=bands):
            assert_same_bits(sk.transpose_copy(x, 1, 2), x.swapaxes(1, 2))


@pytest.mark.usefixtures("every_width", "threads_for_any_job")
@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_batches_of_small_planes_stay_inside_their_arrays(rng, set_threads, dtype):
    set_threads(3)
    sides = [2, 3, 4, 5, 7, 8, 9, 16, 17]
    for batch, rows, columns in itertools.product([2, 301], sides, sides):
        x = random_bits(rng, (batch, rows, columns), dtype)
        for at_end in (False, True):
            out = guarded(np.zeros((batch, columns, rows), dtype), at_end)
            assert_same_bits(sk.transpose_copy(guarded(x, at_end), 1, 2, out=out), x.swapaxes(1, 2))


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_many_short_axes_in_any_order_and_direction(rng, dtype):
    for _ in range(100):
        x = random_bits(rng, rng.integers(2, 6, rng.integers(3, 8)), dtype)
        check(x, axes := rng.permutation(x.ndim).tolist())
        view = x[tuple(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in x.shape)]
        assert_same_bits(sk.permute_copy(view, axes), view.transpose(axes))


@pytest.mark.usefixtures("every_width")
def test_short_runs_stay_inside_their_arrays(rng):
    for length in range(1, 200):
        x = random_bits(rng, (5, 7, length), np.uint8)
        for at_end in (False, True):
            out = guarded(np.zeros((7, 5, length), np.uint8), at_end)
            sk.transpose_copy(guarded(x, at_end), 0, 1, out=out)
            assert_same_bits(out, x.swapaxes(0, 1))
