"""Arrays that are contiguous only in blocks, which row ops take where they lie."""

import gc
import weakref

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.ops.operation import Operation
from tests.cases import CASES, FUNCTIONS, sample
from tests.safety.test_guard_pages import guarded
from tests.support import assert_same_bits

ROW_OPS = [name for name in FUNCTIONS if name != "transpose_copy"]
VIEWS = {
    "half of each row": lambda x: x[..., x.shape[-1] // 2 :],
    "the first heads": lambda x: x[:, :, :2],
    "heads before tokens": lambda x: x.swapaxes(1, 2),
    "backwards": lambda x: x[::-1, ::-2],
    "one batch for all": lambda x: np.broadcast_to(x[-1], x.shape),
}


@pytest.fixture
def never_staged(monkeypatch):
    monkeypatch.delattr(Operation, "_run_in_slabs")


@pytest.mark.usefixtures("never_staged")
@pytest.mark.parametrize("name", ROW_OPS)
@pytest.mark.parametrize("view", VIEWS)
def test_nothing_is_copied_and_no_bit_changes(rng, set_threads, name, view):
    run, whole = FUNCTIONS[name].run, sample(name, rng, (3, 131, 5, 256))
    for threads, at_end in ((1, False), (3, True)):
        set_threads(threads)
        x = VIEWS[view](guarded(whole, at_end))
        expected = run(np.ascontiguousarray(x))
        assert_same_bits(run(x), expected)
        # With gaps of its own, which must stay as they are.
        room = np.ones((*expected.shape[:-1], expected.shape[-1] + 3), expected.dtype)
        assert_same_bits(run(x, out=room[..., 3:]), expected)
        assert (room[..., :3] == 1).all()


@pytest.mark.parametrize("name", CASES)
def test_every_case_with_gaps_along_each_axis(monkeypatch, name):
    monkeypatch.setattr("spinkernels.ops.blocks._SHORTEST_BLOCK_BYTES", 1)
    case = CASES[name]
    for axis, size in enumerate(case.shape):
        spread = (np.concatenate([x, x], axis).take(range(size + 1), axis) for x in case.inputs())
        results = case.function()(*(np.split(x, [size], axis)[0] for x in spread))
        case.check(*(results if isinstance(results, tuple) else [results]))


@pytest.mark.usefixtures("never_staged")
def test_threads_share_the_pieces_of_a_few_long_blocks(rng, set_threads):
    set_threads(7)
    both = rng.standard_normal((3, 2 * 400_001), np.float32)
    gate, up = np.split(both, 2, axis=1)
    expected, kept = reference.swiglu(gate, up), up.copy()
    np.testing.assert_allclose(sk.swiglu(gate, up, out=gate), expected, rtol=1e-5, atol=1e-7)
    assert_same_bits(up, kept)


@pytest.mark.usefixtures("never_staged")
def test_several_results_and_a_strided_parameter(rng):
    x, weight = rng.standard_normal((2, 9, 256), np.float32)[..., 64:192]
    weight = weight.reshape(-1)[::9]
    w = sk.quantize_weight(rng.standard_normal((16, 128), np.float32))
    for call in (
        lambda x, weight: sk.native_layer_norm(x, 128, weight),
        lambda x, _: ((q := sk.quantize(x, bits=4, group=32)).values, q.scales),
        lambda x, _: [sk.linear(x, w)],
    ):
        for got, expected in zip(call(x, weight), call(x.copy(), weight.copy()), strict=True):
            assert_same_bits(got, expected)


def test_a_repeat_is_not_checked_again(rng, monkeypatch):
    first, second = rng.standard_normal((2, 3, 512), np.float32)
    sk.swiglu(*np.split(first, 2, axis=1))
    gate, up = np.split(second, 2, axis=1)
    expected = sk.swiglu(gate.copy(), up.copy())
    monkeypatch.delattr(Operation, "run_strided")
    assert_same_bits(sk.swiglu(gate, up), expected)


def test_a_repeat_takes_only_what_lies_the_same_way(rng):
    both = rng.standard_normal((6, 512), np.float32)
    gate, up = both[:3, :256], both[:3, 256:]
    others = (
        both[::2, 256:],
        both[2::-1, 256:],
        both[:3, ::2],
        up.copy(),
        (both * 9).astype(np.int32)[:3, 256:],
        both.astype(">f4")[:3, 256:],
        up.tolist(),
    )
    for other in (up, *others) * 2:
        for pair in (gate, other), (other, gate):
            np.testing.assert_allclose(sk.swiglu(*pair), reference.swiglu(*pair), 1e-5, 1e-7)
    with pytest.raises(ValueError, match="they must be equal"):
        sk.swiglu(gate, up[:2])


def test_a_pipeline_is_freed_with_its_parameters(rng):
    stage = sk.RMSNorm(weight=rng.standard_normal(64))
    sk.fuse(stage)(rng.standard_normal((4, 128))[:, :64])
    alive = weakref.ref(stage)
    del stage
    gc.collect()
    assert alive() is None
