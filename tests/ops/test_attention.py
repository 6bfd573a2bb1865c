"""The attention kernels against float64 NumPy."""

import numpy as np
import pytest

from spinkernels.ops.attention import NO_WINDOW, attention, page_of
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
    q = rng.standard_normal((2, 192, 2 * sharing, size), np.float32) * 2
    k, v = rng.standard_normal((2, 2, 192, 2, size), np.float32)
    whole, exact = in_pieces(q, k, v, [], element, window), expected(q, k, v, window)
    assert np.linalg.norm(whole - exact) <= tolerance * np.linalg.norm(exact)
    assert_same_bits(in_pieces(q, k, v, [1, 63, 64, 65, 70, 191], element, window), whole)


def test_huge_scores_and_keys_beyond_float16_stay_finite(rng):
    q, k, v = rng.standard_normal((3, 1, 80, 1, 64), np.float32)
    assert np.isfinite(in_pieces(q * 1e4, k * 1e6, v, [], "float16", NO_WINDOW)).all()
