"""The code for arrays beyond the caches, run on small ones by shrinking the thresholds."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.kernels.gates import FarGate, Gate
from spinkernels.kernels.streamed_lines import StreamedCopy
from spinkernels.ops.gates import SWIGLU
from spinkernels.ops.hadamard import HADAMARD
from spinkernels.ops.norms import RMS_NORM
from spinkernels.ops.plans import current_target
from spinkernels.ops.transpose import TRANSPOSE_COPY
from spinkernels.runtime import compiler
from spinkernels.runtime.plan import Spec
from spinkernels.simd.kernel import emit_kernel
from spinkernels.simd.program import Program
from spinkernels.simd.rows import UNROLL
from tests.safety.test_guard_pages import guarded
from tests.support import (
    FLOATS,
    Poisoned,
    assert_norm_close,
    assert_same_bits,
    bfloat16,
    tuned,
    wide,
)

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
    for length in (256, 333, 4096, 4096 + 77):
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
        for streams, aligned_from in product((False, True), (None, 1024)):
            choices = {"shortest_overlapped_far_norm": 333, "shortest_paired_norm": 4096}
            with far(streams), tuned(shortest_aligned_norm_bytes=aligned_from, **choices):
                check_anywhere(norm, x, expected)


@pytest.mark.parametrize(
    ("dtype", "of_parameters"),
    [(np.float16, np.float16), (bfloat16, bfloat16), (bfloat16, np.float32)],
)
def test_norms_of_half_types(rng, dtype, of_parameters):
    for length in (512 + 77, 2560):
        x = rng.standard_normal((7, length)).astype(dtype)
        weight, bias = rng.standard_normal((2, length)).astype(of_parameters)
        norm = partial(sk.layer_norm, weight=weight, bias=bias)
        assert_norm_close(norm(x), reference.layer_norm(x, weight, bias))
        x[2, 5], x[4, 16:] = np.nan, x[4, 16:] + 100
        expected = norm(x)
        with far(streams=True), tuned(shortest_aligned_norm_bytes=1024, aligns_half_norms=True):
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


@pytest.mark.parametrize("length", [256, 8192])
def test_prefetching_rows_that_a_cache_holds_changes_no_bit(rng, length):
    x = rng.standard_normal((30_000 // length, length), np.float32)
    expected = sk.hadamard(x)
    assert np.allclose(expected, reference.hadamard(x), atol=1e-5)
    with tuned(unprefetched_row_bytes=(1, 1)):
        check_anywhere(sk.hadamard, x, expected)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(
    ("dtype", "length", "options"),
    [(np.float64, 128, {}), (np.complex64, 384, {"block": 128, "signs": np.resize([1, -1], 384)})],
)
def test_streaming_a_row_during_the_next_changes_no_bit(rng, set_threads, dtype, length, options):
    x = rng.standard_normal((71, length)).astype(dtype)
    transform = partial(sk.hadamard, **options)
    expected = transform(x)
    assert np.allclose(expected, reference.hadamard(x, **options), atol=1e-5)
    for threads in (1, 3):
        set_threads(threads)
        for evenly in (False, True):
            choices = {"streams_as_it_computes": not evenly, "streams_in_every_pass": evenly}
            with far(streams=True), tuned(**choices):
                check_anywhere(transform, x, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_a_chain_streams_between_the_steps_of_its_transform(rng, dtype):
    x = rng.standard_normal((7, 1024)).astype(dtype)
    chain = sk.fuse(sk.RMSNorm(), sk.Hadamard())
    expected = chain(x)
    exact = reference.hadamard(reference.rms_norm(x))
    np.testing.assert_allclose(wide(expected), exact, rtol=2**-7, atol=1e-5)
    with far(streams=True), tuned(streams_in_every_pass=True):
        check_anywhere(chain, x, expected)


@pytest.mark.usefixtures("threads_for_any_job")
def test_streamed_rows_share_cache_lines_at_any_offset(rng, set_threads):
    # Each row ends in a piece of 12 bytes, so one line can hold parts of three pieces.
    x = rng.standard_normal((5, 2 * (4096 + 3)), np.float32)
    expected = sk.glu(x)
    assert np.allclose(expected, reference.glu(x), atol=1e-5)
    for threads in (1, 3):
        set_threads(threads)
        with far(streams=True), tuned(streams_as_it_computes=False, streams_from_gates=False):
            check_anywhere(sk.glu, x, expected)


@pytest.mark.parametrize("stages", [(), (sk.Hadamard(),)], ids=["alone", "after a transform"])
def test_quantising(rng, stages):
    x, quantize = rng.standard_normal((5, 2048), np.float32), sk.fuse(*stages, sk.Quantize())
    expected = sk.quantize(sk.hadamard(x) if stages else x)
    for streams, at_end in product((False, True), repeat=2):
        with far(streams):
            got = quantize(guarded(x, at_end))
        assert_same_bits(got.values, expected.values)
        assert_same_bits(got.scales, expected.scales)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("glu", np.float32, {}),
        ("glu", np.float64, {"dtype": "float16"}),
        ("swiglu", bfloat16, {}),
        ("geglu", np.float16, {}),
    ],
)
def test_a_gate_that_streams_its_own_result_changes_no_bit(rng, name, dtype, options):
    # Each row ends in a piece that is shorter than a cache line.
    x = rng.standard_normal((2, 2, 4096 + 3)).astype(dtype)
    x[0, 0, ::97] = np.nan

    def gate(x, out=None):
        inputs = [x.reshape(2, -1)] if name == "glu" else x
        return getattr(sk, name)(*inputs, **options, out=out)

    expected = gate(x)
    inputs = [x.reshape(2, -1)] if name == "glu" else x
    exact = getattr(reference, name)(*inputs)
    np.testing.assert_allclose(wide(expected), exact, rtol=2**-7, atol=1e-6)
    with far(streams=True), tuned(streams_as_it_computes=True):
        check_anywhere(gate, x, expected)
        if name != "glu":
            assert_same_bits(gate(x, out=x[0]), expected)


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


@pytest.mark.parametrize(
    ("dtype", "length"),
    [(np.float64, 16), (np.float32, 32), (np.float32, 96), (np.float16, 64), (bfloat16, 128)],
)
def test_short_transforms_that_are_streamed_gradually_change_no_bit(rng, dtype, length):
    x = rng.standard_normal((16384 // length + 5, length)).astype(dtype)
    expected = sk.hadamard(x)
    with far(True), tuned(streams_in_every_pass=True, shortest_gradual_bytes=128):
        problem = HADAMARD.planner(Spec(x.shape, x.dtype), None, -1, "default", False, *[None] * 3)
        assert problem.kernel.streams_gradually
        check_anywhere(sk.hadamard, x, expected)


@pytest.mark.parametrize(("dtype", "length"), [(np.float32, 8192), (np.float16, 4096)])
def test_a_wider_strip_of_columns_changes_no_bit(rng, dtype, length):
    x = rng.standard_normal((length, 512 // dtype().itemsize + 3)).astype(dtype)
    expected = sk.hadamard(x.T.copy()).T
    for streams, widened in product((False, True), (0, 4 << 20)):
        with far(streams), tuned(widened_strip_bytes=widened):
            assert_same_bits(sk.hadamard(x, axis=0), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 8, 37), np.float32),
        ((1, 12, 300), np.float64),
        ((3, 96, 70), np.float16),
        ((1, 512, 533), np.float32),
    ],
)
def test_a_strip_whose_first_pass_reads_the_array_changes_no_bit(rng, shape, dtype):
    x, signs = rng.standard_normal(shape).astype(dtype), rng.choice([-1.0, 1.0], shape[1])
    expected = sk.hadamard(x.swapaxes(1, 2).copy(), signs=signs).swapaxes(1, 2).copy()
    for streams in (False, True):
        with far(streams), tuned(fuses_strips=True):
            check_anywhere(partial(sk.hadamard, axis=1, signs=signs), x, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_norm_really_stores_past_the_caches(dtype):
    # LLVM drops the hint without a word where it lacks a pattern, or merges two branches' stores.
    def streaming_stores(aligned_from):
        x, program = Spec((4, 1024), np.dtype(dtype)), Program(current_target())
        with far(True), tuned(shortest_aligned_norm_bytes=aligned_from, aligns_half_norms=True):
            problem = RMS_NORM.planner(x, None, 1e-6)
        emit_kernel(program, "norm", problem.kernel, problem.signature)
        return compiler.assembly(program).count("movnt")

    if not current_target().features.streams_stores:
        pytest.skip("this target has no such stores")
    registers_in_a_step = UNROLL // 2 if np.dtype(dtype).itemsize == 2 else UNROLL
    assert streaming_stores(1024) >= streaming_stores(None) + registers_in_a_step


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_transpose_that_streams_whole_lines(rng, set_threads, dtype):
    set_threads(3)
    size = np.dtype(dtype).itemsize
    # Each source row is one tile and three elements more, or less than a tile.
    for shape in (2112 // size, 4096 // size + 3), (2, 2048 // size, 256 // size):
        x = rng.standard_normal(shape).astype(dtype)
        transpose = partial(sk.transpose_copy, axis0=-1, axis1=-2)
        with tuned(streamed_lines_bytes=1):
            problem = TRANSPOSE_COPY.planner(Spec(x.shape, x.dtype), -1, -2)
            assert type(problem.kernel) is StreamedCopy
            check_anywhere(transpose, x, x.swapaxes(-1, -2).copy())
            assert_same_bits(transpose(x[..., ::-1, :]), x[..., ::-1, :].swapaxes(-1, -2))
            assert_same_bits(transpose(x[..., 1:, :]), x[..., 1:, :].swapaxes(-1, -2))


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("lines_together", [1, 2])
def test_short_rows_that_adjoin_are_streamed_with_their_seams(
    rng, set_threads, dtype, lines_together
):
    set_threads(3)
    size = np.dtype(dtype).itemsize
    transpose = partial(sk.transpose_copy, axis0=-1, axis1=-2)
    # The last tile of rows is full, has one row, has the fewest for a seam, or has many.
    for lines, height in (1, 4096 // size), (2, 4096 // size + 1), (9, 64 // size + 1), (5, 700):
        x = rng.standard_normal((2, lines * 64 // size, height)).astype(dtype)
        with tuned(
            streamed_lines_bytes=1, streams_short_rows=True, streamed_lines_together=lines_together
        ):
            problem = TRANSPOSE_COPY.planner(Spec(x.shape, x.dtype), -1, -2)
            # One line of float64 is a few channels, which may have their own kernel.
            assert type(problem.kernel) is StreamedCopy or (lines, size) == (1, 8)
            check_anywhere(transpose, x, x.swapaxes(-1, -2).copy())
            assert_same_bits(transpose(x[:, ::-1]), x[:, ::-1].swapaxes(-1, -2))


def test_streamed_rows_with_gaps_leave_the_gaps_alone(rng):
    x = rng.standard_normal((512, 70)).astype(np.float32)
    for first in range(16):
        room = np.zeros((70, 528), np.float32)
        with tuned(streamed_lines_bytes=1):
            sk.t_copy(x, out=room[:, first:][:, :512])
        assert_same_bits(room, np.pad(x.T, [(0, 0), (first, 16 - first)]))


def test_only_a_far_gate_has_a_kernel_of_its_own():
    def stage(rows):
        x = Spec((rows, 1024), np.dtype(np.float32))
        return type(SWIGLU.planner(x, x).kernel.stages[0])

    with tuned(streams_as_it_computes=True, near_bytes=3 << 20):
        assert [stage(rows) for rows in (256, 257)] == [Gate, FarGate]
    with tuned(streams_as_it_computes=False, streams_from_gates=True, streaming_bytes=6 << 20):
        assert [stage(rows) for rows in (512, 513)] == [Gate, FarGate]


def test_half_types_are_streamed_later():
    def is_streamed(rows, dtype):
        x = Spec((rows, 1024), np.dtype(dtype))
        return SWIGLU.planner(x, x).integer("spare_bytes") > 0

    with tuned(streaming_bytes=3 << 20, half_streaming_factor=2):
        assert [is_streamed(rows, np.float32) for rows in (256, 257)] == [False, True]
        assert [is_streamed(rows, np.float16) for rows in (1024, 1025)] == [False, True]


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
