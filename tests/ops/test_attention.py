"""The attention kernels against float64 NumPy."""

import numpy as np
import pytest

from spinkernels.ops.arrays import spec_of
from spinkernels.ops.attention import NO_WINDOW, attention, page_of, plan_attend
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
    nbytes = page_of(size, element).cache_bytes(tokens, sequences * heads)
    pages = guarded(np.zeros(nbytes, np.uint8), at_end=True)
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
        ("int16", 64, 3, NO_WINDOW, 3e-4),
        ("int16", 22, 9, 70, 3e-4),
        ("int8", 48, 1, 5, 0.02),
    ],
)
def test_it_matches_float64_however_the_tokens_are_cut(
    every_target, rng, element, size, sharing, window, tolerance
):
    q = rng.standard_normal((2, 384, 2 * sharing, size), np.float32) * 2
    k, v = rng.standard_normal((2, 2, 384, 2, size), np.float32)
    whole, exact = in_pieces(q, k, v, [], element, window), expected(q, k, v, window)
    assert np.linalg.norm(whole - exact) <= tolerance * np.linalg.norm(exact)
    assert_same_bits(
        in_pieces(q, k, v, [1, 63, 64, 65, 70, 191, 256, 257, 383], element, window), whole
    )


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("element", ["float16", "int16"])
@pytest.mark.parametrize(
    ("threads", "sequences", "heads", "window"),
    [(1, 1, 8, NO_WINDOW), (1, 1, 11, 150), (2, 3, 7, NO_WINDOW), (3, 1, 5, 70)],
)
def test_heads_that_are_read_together_give_what_each_does_alone(
    rng, set_threads, element, threads, sequences, heads, window
):
    set_threads(threads)
    q = rng.standard_normal((sequences, 400, 2 * heads, 16), np.float32)
    k, v = rng.standard_normal((2, sequences, 400, heads, 16), np.float32)
    together = in_pieces(q, k, v, [1, 3, 64, 65, 254, 257, 258, 396, 399], element, window)
    for s, h in np.ndindex(sequences, heads):
        own = q[s, None, :, 2 * h : 2 * h + 2], k[s, None, :, h, None], v[s, None, :, h, None]
        alone = in_pieces(*own, [], element, window)
        assert_same_bits(together[s, None, :, 2 * h : 2 * h + 2], alone)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("element", ["float16", "int16"])
@pytest.mark.parametrize(("sharing", "window"), [(3, NO_WINDOW), (9, 150)])
def test_threads_that_share_a_head_change_no_bit(rng, set_threads, element, sharing, window):
    set_threads(4)
    q = rng.standard_normal((1, 640, 3 * sharing, 64), np.float32)
    k, v = rng.standard_normal((2, 1, 640, 3, 64), np.float32)
    pages = np.zeros(page_of(64, element).cache_bytes(640, 3), np.uint8)
    whole = attention(q, k, v, pages, 0, element, window)
    specs = spec_of(q[:, :1]), spec_of(pages), spec_of(np.array([0], np.int64))
    problem = plan_attend(*specs, 3, element, window, sharers=4)
    plan, tiles = plan_for(problem), guarded(np.zeros(*problem.outputs["tiles"]), at_end=True)
    # Each call finds the last one's strands, in no order of length.
    for at in rng.permutation(640):
        out = np.full_like(q[:, :1], np.nan)
        assert plan.run(q[:, at : at + 1], pages, np.array([at], np.int64), out, tiles)
        assert_same_bits(out[:, 0], whole[:, at])


@pytest.mark.parametrize(
    ("element", "size", "sharing", "window"),
    [("float16", 64, 3, NO_WINDOW), ("int16", 64, 3, NO_WINDOW), ("int8", 48, 1, 5)],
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


@pytest.mark.parametrize("element", ["float16", "int16"])
def test_huge_scores_and_keys_beyond_float16_stay_finite(rng, element):
    q, k, v = rng.standard_normal((3, 1, 80, 1, 64), np.float32)
    assert np.isfinite(in_pieces(q * 1e4, k * 1e6, v, [], element, NO_WINDOW)).all()


@pytest.mark.parametrize("pattern", [np.ones(64), np.eye(64)[7], np.resize([-1, -1, 1], 64)])
def test_the_largest_sums_of_int16_do_not_overflow(every_width, pattern):
    """Keys lie along the query or against it, and a block's weights and values are all alike."""
    q = np.broadcast_to(np.float32(pattern), (1, 128, 3, 64)).copy()
    k, v = q[:, :, :1].copy(), q[:, :, :1].copy()
    k[:, 64:] *= -0.25
    v[:, 64:] *= -3
    result, exact = in_pieces(q, k, v, [], "int16", NO_WINDOW), expected(q, k, v, NO_WINDOW)
    np.testing.assert_allclose(result, exact, rtol=0, atol=3e-4)


@pytest.mark.parametrize("scale", [0, 1e-10, 1e10])
def test_int16_is_as_exact_at_any_scale(rng, scale):
    q, k, v = rng.standard_normal((3, 1, 150, 1, 64), np.float32)
    operands = q * scale, k / (scale or 1), v * scale
    result, exact = in_pieces(*operands, [], "int16", NO_WINDOW), expected(*operands, NO_WINDOW)
    assert np.linalg.norm(result - exact) <= 3e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize("element", ["int16", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_bad_key_or_value_reaches_just_the_tokens_that_see_it(rng, element, bad, operand):
    operands = rng.standard_normal((3, 1, 64, 1, 64), np.float32)
    clean = in_pieces(*operands, [], element, 10)[0]
    operands[operand, 0, 21, 0, 5] = bad
    result, sees = in_pieces(*operands, [], element, 10)[0], np.arange(21, 31)
    assert np.isnan(result[sees]).all()
    assert_same_bits(np.delete(result, sees, 0), np.delete(clean, sees, 0))
