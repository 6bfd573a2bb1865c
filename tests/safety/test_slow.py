"""Too large or too long for CI. Needs about 14 GB of memory."""

import gc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spinkernels as sk
from spinkernels import reference
from tests.cases import FUNCTIONS, sample
from tests.support import FLOATS, assert_half_ulp, assert_same_bits, bfloat16, unpacked, wide

pytestmark = pytest.mark.slow

# Just over 2^31 elements, as copies of one tile. Its odd height would expose a wrapped offset.
TILES, TILE = 4129, (127, 4096)


def assert_tiled(y, tile):
    for part in y.view(np.uint8).reshape(TILES, -1):
        assert np.array_equal(part, tile.view(np.uint8).ravel())


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "transpose_copy"])
def test_more_than_2_to_the_31_elements(rng, name):
    tile = sample(name, rng, TILE, bfloat16)
    x = np.tile(tile, (TILES, 1))
    assert x.size > 2**31
    assert_tiled(FUNCTIONS[name].run(x), FUNCTIONS[name].run(tile))


def test_a_huge_quantisation(rng):
    tile = sample("glu", rng, TILE, bfloat16)
    q, small = sk.quantize(np.tile(tile, (TILES, 1)), group=64), sk.quantize(tile, group=64)
    assert_tiled(q.values, small.values)
    assert_tiled(sk.dequantize(q, bfloat16), sk.dequantize(small, bfloat16))


def test_a_huge_transpose_and_a_huge_leading_axis(rng):
    tile = sample("glu", rng, TILE, bfloat16)
    x = sk.t_copy(np.tile(tile, (TILES, 1)))
    for index in (0, 1, 2048, 4095):
        assert_tiled(x[index], tile[:, index].copy())
    sk.hadamard(x, 0, out=x)
    assert_tiled(sk.t_copy(x), sk.hadamard(tile))


def test_one_row_of_more_than_2_to_the_31_elements(rng):
    tile = sample("glu", rng, TILE, bfloat16).ravel()
    x = np.tile(tile, TILES)
    assert_half_ulp(sk.layer_norm(x, out=x)[-tile.size :], reference.layer_norm(tile))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_million_calls_leave_memory_flat(rng, name):
    def resident_pages_after(calls):
        for _ in range(calls):
            FUNCTIONS[name].run(x)
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1])

    x = sample(name, rng, (2, 256))
    before = resident_pages_after(1000)
    assert resident_pages_after(1_000_000) - before < 64


@settings(max_examples=3000)
@given(data=st.data())
def test_every_option_against_the_reference(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    dtype, block = pick(*FLOATS), pick(2, 8, 12, 64, 176, 512)
    shape = data.draw(st.lists(st.integers(1, 9), max_size=3))
    axis = data.draw(st.integers(0, len(shape)))
    shape.insert(axis, block * pick(1, 2, 3))
    x = (rng.standard_normal(shape) * pick(1, 30) + pick(0, 5)).astype(dtype)
    tolerance = {2: 2**-7, 4: 2e-6, 8: 1e-13}[x.itemsize]

    def check(got, expected):
        floor = 1e-7 if dtype == np.float16 else 1e-30
        assert np.abs(wide(got) - expected).max() <= tolerance * np.abs(expected).max() + floor

    options = {"block": block, "inverse": pick(False, True), "scale": pick(None, 0.125)}
    options["signs"] = rng.choice([-1, 1], shape[axis]) if pick(False, True) else None
    check(sk.hadamard(x, axis, **options), reference.hadamard(x, axis, **options))
    check(sk.glu(x / 4, axis), reference.glu(x / 4, axis))
    weight, bias = (rng.standard_normal(shape[axis:]).astype(dtype) for _ in "wb")
    y = sk.native_layer_norm(x, shape[axis:], weight, bias)[0]
    check(y, reference.native_layer_norm(x, len(shape) - axis, weight, bias)[0])
    axes = data.draw(st.permutations(range(len(shape))))
    assert_same_bits(sk.permute_copy(x, axes), x.transpose(axes))
    rows, bits, group = x.swapaxes(axis, -1), pick(16, 8, 4), pick(None, 2, block)
    q = sk.quantize(rows, bits, group=group)
    np.testing.assert_array_equal(unpacked(q), reference.quantize(rows, bits, group)[0])
