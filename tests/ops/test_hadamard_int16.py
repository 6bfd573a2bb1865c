import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from tests.support import Poisoned, assert_same_bits, misaligned


def rows_of_every_loudness(rng, length):
    noise = [rng.integers(-top, top, (3, length)) for top in (3, 1000, 32768)]
    extremes = np.repeat([[32767], [-32768]], length, axis=1)
    # One huge output beside many small ones, which float32 sums would get wrong.
    loud = 32000 + rng.integers(-700, 700, (1, length))
    return np.concatenate([*noise, extremes, loud]).astype(np.int16)


def check(x, convention, axis=-1):
    out = Poisoned(x.shape, np.int16)
    sk.hadamard_int16(misaligned(x), axis, convention=convention, out=out.array)
    if convention == "executorch":
        assert_same_bits(out.checked(), reference.hadamard_int16(x, axis, convention=convention))
    else:
        true = reference.hadamard(x, axis, convention=convention).clip(-32767, 32767)
        assert np.abs(out.checked() - true).max() <= 0.51


@pytest.mark.usefixtures("every_width")
@pytest.mark.parametrize("convention", ["default", "executorch"])
def test_each_kind_of_pass(rng, convention):
    for length in (2, 32, 56, 2048, 3584, 1 << 17):
        check(rows_of_every_loudness(rng, length), convention)
    check(rows_of_every_loudness(rng, 896).T.copy(), convention, axis=0)


@pytest.mark.parametrize("convention", ["default", "executorch"])
@pytest.mark.parametrize(
    "length", [4, 16, 28, 64, 128, 448, 512, 1024, 4096, 1 << 15, 1 << 16, 28 << 12]
)
def test_lengths_around_each_change_of_arithmetic(rng, convention, length):
    check(rows_of_every_loudness(rng, length), convention)


@pytest.mark.parametrize("length", [12, 40, 44, 576, 11008])
@pytest.mark.parametrize("convention", ["default", "spinquant"])
def test_other_base_matrices(rng, length, convention):
    check(rows_of_every_loudness(rng, length), convention)


def test_rounding_has_no_bias(rng):
    x = rng.integers(-1000, 1000, (50_000, 4)).astype(np.int16)
    assert abs(np.mean(sk.hadamard_int16(x) - reference.hadamard(x))) < 0.005


def test_executorch_division_is_exact_for_every_small_total():
    x = np.zeros((65535, 2), np.int16)
    x[:, 0], x[:, 1] = np.arange(-32767, 32768), 577
    check(x, "executorch")


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([10281] * 512, [32767] + [0] * 511),
        ([161] * 32768, [29144] + [0] * 32767),
        ([-1, 0, 0, 0], [-1] * 4),
        ([-32768], [-32768]),
    ],
)
def test_known_answers(x, expected):
    assert sk.hadamard_int16(np.int16(x), convention="executorch").tolist() == expected


def test_only_int16_is_accepted():
    with pytest.raises(TypeError, match="int32; it must be int16"):
        sk.hadamard_int16(np.ones(4, np.int32))
