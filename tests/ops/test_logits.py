"""The kernels that follow a language model's head, against NumPy and a full sort."""

import numpy as np
import pytest

from spinkernels.ops import logits as ops
from spinkernels.ops.logits import add_to_columns, likeliest
from tests.safety.test_guard_pages import guarded
from tests.support import assert_same_bits


def rows_to_rank(rng, length):
    normal = rng.standard_normal(length, np.float32)
    masked = np.where(normal > 2.5, normal, -np.inf)
    # Rounding gives ties, and zeros of both signs.
    return normal, np.sort(normal), -np.sort(normal), normal.round(), masked, normal - 100


@pytest.mark.parametrize("length", [1, 3, 64, 4999])
def test_the_likeliest_are_what_a_full_sort_keeps(every_width, rng, length):
    for logits in rows_to_rank(rng, length):
        order = sorted(range(length), key=lambda i, logits=logits: -logits[i])
        for count in (1, 2, 5, 40, 200, 4998, 4999, 10**30):
            assert likeliest(logits, count) == (order[:count], logits[order[:count]].tolist())


def test_nans_of_either_sign_are_the_likeliest(every_width, rng):
    logits = rng.standard_normal(70, np.float32)
    logits[[3, 40, 69]] = np.inf, -np.nan, np.nan
    assert likeliest(logits, 3)[0] == [40, 69, 3]


@pytest.mark.parametrize("at_end", [False, True])
def test_ranking_between_guard_pages(every_width, rng, at_end):
    logits = rng.standard_normal(67, np.float32)
    for count in (1, 2, 7, 67):
        out = tuple(guarded(np.zeros(count, dtype), at_end) for dtype in (np.int64, np.float32))
        ops._LIKELIEST.call((count,), out, guarded(logits, at_end))
        np.testing.assert_array_equal(out[0], np.argsort(-logits)[:count])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (1, 131), (9, 70)])
def test_adding_to_columns_between_guard_pages(every_width, rng, rows, length, in_place):
    ids = np.unique([0, length - 1, *rng.integers(length, size=9)])
    logits, more = (rng.standard_normal((rows, size), np.float32) for size in (length, len(ids)))
    expected = logits.copy()
    expected[:, ids] += more
    for at_end in (False, True):
        given = [guarded(x, at_end) for x in (logits, ids, more)]
        out = given[0] if in_place else guarded(np.zeros_like(logits), at_end)
        add_to_columns(*given, out)
        assert_same_bits(out, expected)


def test_a_column_outside_the_row_is_passed_over():
    room = np.zeros((3, 4), np.float32)
    add_to_columns(room[1:2], np.array([-1, 2, 4]), np.ones((1, 3), np.float32), room[1:2])
    assert np.argwhere(room).tolist() == [[1, 2]]
