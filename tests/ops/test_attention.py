"""The attention kernels against float64 NumPy."""

import numpy as np
import pytest

from spinkernels.ops.arrays import spec_of
from spinkernels.ops.attention import NO_WINDOW, attention, page_of, plan_attend, shared_between
from spinkernels.ops.plans import plan_for
from tests.safety.test_guard_pages import guarded
from tests.support import assert_same_bits, wide


def expected(q, k, v, window):
    k, v = (wide(x).repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("sqhd,skhd->shqk", wide(q), k) / np.sqrt(q.shape[-1])
    age = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    scores = np.where((age >= 0) & (age < window), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("shqk,skhd->sqhd", weights / weights.sum(-1, keepdims=True), v)


def in_pieces(q, k, v, cuts, element, window):
    sequences, tokens, heads, size = k.shape
    shape = -(-tokens // 64), sequences * heads, page_of(size, element).nbytes
    pages = guarded(np.zeros(shape, np.uint8), at_end=True)
    pieces = [
        attention(*(guarded(x[:, a:b], True) for x in (q, k, v)), pages, a, element, window)
        for a, b in zip([0, *cuts], [*cuts, tokens], strict=True)
    ]
    return np.concatenate(pieces, axis=1)


@pytest.mark.parametrize(
    ("element", "size", "sharing", "window", "tolerance"),
    [
        ("float32", 20, 9, 70, 1e-6),
        ("float16", 64, 3, NO_WINDOW, 1e-3),
        ("int8", 48, 1, 5, 0.02),
    ],
)
def test_it_matches_float64_however_the_tokens_are_cut(
    every_width, rng, element, size, sharing, window, tolerance
):
    q = rng.standard_normal((2, 384, 2 * sharing, size), np.float32) * 2
    k, v = rng.standard_normal((2, 2, 384, 2, size), np.float32)
    whole, exact = in_pieces(q, k, v, [], element, window), expected(q, k, v, window)
    assert np.linalg.norm(whole - exact) <= tolerance * np.linalg.norm(exact)
    assert_same_bits(
        in_pieces(q, k, v, [1, 63, 64, 65, 70, 191, 256, 257, 383], element, window), whole
    )


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(("sharing", "window"), [(3, NO_WINDOW), (9, 150)])
def test_threads_that_share_a_head_change_no_bit(rng, set_threads, sharing, window):
    set_threads(4)
    q = rng.standard_normal((1, 640, 3 * sharing, 64), np.float32)
    k, v = rng.standard_normal((2, 1, 640, 3, 64), np.float32)
    pages = np.zeros((10, 3, page_of(64, "float16").nbytes), np.uint8)
    whole = attention(q, k, v, pages, 0, "float16", window)
    specs = spec_of(q[:, :1]), spec_of(pages), spec_of(np.array([0], np.int64))
    problem = shared_between(plan_attend(*specs, "float16", window), threads=4)
    plan, tiles = plan_for(problem), guarded(np.zeros(*problem.outputs["tiles"]), at_end=True)
    # Each call finds the last one's strands, in no order of length.
    for at in rng.permutation(640):
        out = np.full_like(q[:, :1], np.nan)
        assert plan.run(q[:, at : at + 1], pages, np.array([at], np.int64), out, tiles)
        assert_same_bits(out[:, 0], whole[:, at])


@pytest.mark.parametrize(
    ("element", "size", "sharing", "window"), [("float16", 64, 3, NO_WINDOW), ("int8", 48, 1, 5)]
)
def test_what_an_earlier_call_left_in_scratch_changes_no_bit(
    every_width, rng, element, size, sharing, window
):
    q = rng.standard_normal((1, 64, sharing, size), np.float32)
    k, v = rng.standard_normal((2, 1, 64, 1, size), np.float32)
    whole = in_pieces(q, k, v, [], element, window)
    for count in (1, 5):
        # This fills a whole block of scores, of which the next call computes only the first few.
        assert np.isnan(in_pieces(q * np.nan, k, v, [64 - count], element, window)).all()
        first = in_pieces(q[:, :count], k[:, :count], v[:, :count], [], element, window)
        assert_same_bits(first, whole[:, :count])


def test_huge_scores_and_keys_beyond_float16_stay_finite(rng):
    q, k, v = rng.standard_normal((3, 1, 80, 1, 64), np.float32)
    assert np.isfinite(in_pieces(q * 1e4, k * 1e6, v, [], "float16", NO_WINDOW)).all()
