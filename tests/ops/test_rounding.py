"""The kernels that round a weight to nearest, against float64."""

import tracemalloc

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops import rounding
from spinkernels.ops.magnitudes import column_energies, row_peaks
from spinkernels.weights.basis import basis_for
from spinkernels.weights.packing import Packed, packed_layout, unpack
from tests.safety.test_guard_pages import guarded
from tests.support import FLOATS, assert_same_bits, wide

# For each width: the limit of a code, the largest group scale, and the scales that are tried.
RULES = {4: (8, 16, [-1, 0, 1]), 5: (16, 8, [0, 1]), 8: (128, 1, [0])}


def assert_rounded_to_nearest(w, weight):
    (limit, largest, offsets), (columns, block, _) = RULES[w.bits], w.basis
    values = np.pad(wide(weight), [(0, 0), (0, columns - weight.shape[1])])
    if block:
        values = reference.hadamard(values, signs=w.signs, block=block)
    codes, group_scales, row_scales = unpack(w.packed, np.arange(len(w)), w.bits)

    def covering(x):
        return np.maximum(x.max(-1) / (limit - 0.5), x.min(-1) / (-limit - 0.5))

    def losses(integers, scales):
        return np.square(integers * scales[..., None] - groups).sum(-1)

    def nearest(scales):
        return np.rint(groups / scales[..., None]).clip(-limit, limit - 1)

    np.testing.assert_allclose(row_scales, covering(values) / largest, rtol=1e-5)
    groups = (values / row_scales[:, None]).reshape(len(w), -1, 32)
    tried = [(np.rint(covering(groups)) + offset).clip(1, largest) for offset in offsets]
    least = np.min([losses(nearest(scales), scales) for scales in tried], axis=0)
    got = losses(wide(codes).reshape(groups.shape), wide(group_scales))
    np.testing.assert_allclose(got, least, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("bits", "dtype"), list(zip([4, 5, 8, 8], FLOATS, strict=True)))
def test_every_target_picks_the_nearest_codes_and_the_best_scales(every_target, rng, bits, dtype):
    weight = rng.standard_t(4, (19, 150)).astype(dtype)
    gains = rng.uniform(1, 10, 150).astype(np.float32)
    w = rounding.round_weight(weight, bits, basis_for(150, rotate=bits > 4, seed=3), gains=gains)
    assert_rounded_to_nearest(w, wide(weight) * gains)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("bits", [4, 8])
def test_the_bytes_depend_on_the_weight_alone(rng, set_threads, monkeypatch, bits):
    """Even those of the rows that only fill the last panel, since a file's checksum covers them."""
    weight = rng.standard_normal((229, 64), np.float32)
    set_threads(1)
    whole = sk.quantize_weight(weight, bits)
    assert_rounded_to_nearest(whole, weight)
    set_threads(3)
    monkeypatch.setattr(rounding, "_NEAREST_ELEMENTS", 100 * 64)
    for other in sk.quantize_weight(weight, bits), whole[:]:
        for got, expected in zip(other.packed, whole.packed, strict=True):
            assert_same_bits(got, expected)


def test_a_strided_weight_is_never_copied_whole():
    weight = np.broadcast_to(np.float32(1), (2048, 8192))
    sk.quantize_weight(weight[:1])
    tracemalloc.start()
    try:
        w = sk.quantize_weight(weight)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak - w.nbytes < weight.nbytes / 4


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (17, 67)])
def test_rounding_between_guard_pages(every_width, rng, shape, at_end):
    weight, gains = rng.standard_normal(shape).astype(np.float16), np.ones(shape[1], np.float32)
    basis = basis_for(shape[1], rotate=False, seed=0)
    layout = packed_layout(shape[0], basis.columns, 4).values()
    out = Packed(*(guarded(np.zeros(*spec), at_end) for spec in layout))
    w = rounding.round_weight(
        guarded(weight, at_end), 4, basis, gains=guarded(gains, at_end), out=out
    )
    assert w.packed is out
    assert_rounded_to_nearest(w, weight)


@pytest.mark.parametrize("dtype", FLOATS)
def test_magnitudes_between_guard_pages(every_width, rng, dtype):
    for shape, at_end in [((1, 1), True), ((129, 3), False), ((300, 131), True)]:
        matrix = guarded((rng.standard_normal(shape) * 1e4).astype(dtype), at_end)
        np.testing.assert_array_equal(row_peaks(matrix), np.abs(wide(matrix)).max(axis=1))
        expected = np.square(wide(matrix)).sum(axis=0)
        np.testing.assert_allclose(column_energies(matrix), expected, rtol=1e-13)
        matrix[-1, -1] = np.nan
        assert np.isnan(row_peaks(matrix)).nonzero()[0].tolist() == [len(matrix) - 1]
