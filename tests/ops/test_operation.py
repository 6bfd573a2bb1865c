"""The rules for every function: input kinds, layouts, `out`, errors and determinism."""

import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import spinkernels as sk
from spinkernels.ops.declarations import OPS
from tests.cases import CASES, FUNCTIONS, sample
from tests.support import FLOATS, assert_same_bits, bfloat16, misaligned, wide

every_function = pytest.mark.parametrize("name", FUNCTIONS)


def test_the_table_of_cases_has_every_op():
    """The quantisers' results are not plain arrays, so each layer has tests of its own for them."""
    ops = OPS.keys() - {"quantize", "dequantize"}
    assert {case.op for case in CASES.values()} >= ops
    # Finite differences cannot check the gradient of a rounding.
    smooth = ops - {"hadamard_int16", "fake_quantize"}
    assert {case.op for case in CASES.values() if case.aten} >= smooth


def read_only_map(x, folder):
    x.tofile(folder / "x")
    return np.memmap(folder / "x", x.dtype, "r", shape=x.shape)


LAYOUTS = {
    "fortran": lambda x, _: np.asfortranarray(x),
    "channels-last": lambda x, _: x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2),
    "strided": lambda x, _: np.repeat(x, 2, axis=-1)[..., ::2],
    "row slice": lambda x, _: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x, _: x[::-1, :, :, ::-1].copy()[::-1, :, :, ::-1],
    "misaligned": lambda x, _: misaligned(x),
    "big-endian": lambda x, _: x.astype(x.dtype.newbyteorder(">")),
    "unpickled": lambda x, _: pickle.loads(pickle.dumps(x)),
    "read-only map": read_only_map,
}


@every_function
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 3, 4, 24), (3, 70, 50, 64)], ids=["small", "in slabs"])
def test_layout_never_changes_a_value(rng, tmp_path, name, layout, shape):
    run, x = FUNCTIONS[name].run, sample(name, rng, shape)
    expected = run(x)
    np.testing.assert_array_equal(run(LAYOUTS[layout](x, tmp_path)), expected)
    if layout != "read-only map":
        out = LAYOUTS[layout](np.zeros_like(expected), tmp_path)
        assert run(x, out=out) is out
        np.testing.assert_array_equal(out, expected)


@every_function
def test_broadcast_input_and_the_highest_rank(rng, name):
    run, row = FUNCTIONS[name].run, sample(name, rng, 24)
    for shape in [(5, 24), (2, *[1] * 30, 24), (2, *[1] * 62, 24)]:
        x = np.broadcast_to(row, shape)
        assert_same_bits(run(x), run(x.copy()))


@st.composite
def views_of_one_buffer(draw, shape, size):
    """A way to lay `shape` out in a flat buffer, without overlapping itself."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    padded = [shape[axis] * abs(steps[axis]) for axis in order]
    start = draw(st.integers(0, 3) | st.integers(0, size - int(np.prod(padded))))

    def view(buffer):
        block = buffer[start : start + int(np.prod(padded))].reshape(padded)
        return block.transpose(np.argsort(order))[tuple(slice(None, None, s) for s in steps)]

    return view


@every_function
@given(data=st.data())
def test_any_shape_dtype_strides_and_overlap(name, data):
    function = FUNCTIONS[name]
    batch = data.draw(st.lists(st.integers(1, 5), max_size=3))
    shape = (*batch, data.draw(st.sampled_from([2, 24, 64])))
    size = 32 * int(np.prod(shape))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    buffer = sample(name, rng, size, data.draw(st.sampled_from(FLOATS)))
    x = data.draw(views_of_one_buffer(shape, size))(buffer)
    expected = function.run(x.copy())
    true = function.expected(*[x] * function.input_count)
    tolerance = {2: 2**-7, 4: 1e-5, 8: 1e-12}[x.itemsize]
    np.testing.assert_allclose(
        wide(expected), wide(true), rtol=tolerance, atol=tolerance + (x.dtype == np.int16)
    )

    out_view = data.draw(views_of_one_buffer(expected.shape, size))
    whole = buffer.copy()
    out_view(whole)[...] = expected
    function.run(x, out=out_view(buffer))
    assert_same_bits(buffer, whole)


@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if name not in ("glu", "transpose_copy")]
)
def test_out_may_be_the_input(rng, name):
    run, x = FUNCTIONS[name].run, sample(name, rng, (3000, 128))
    for view in (x[:, :64], x):
        expected = run(view)
        assert_same_bits(run(view, out=view), expected)


def test_out_may_overlap_a_parameter(rng):
    x = rng.standard_normal((4, 8))
    expected = sk.layer_norm(x, 8, x[0], x[1])
    assert_same_bits(sk.layer_norm(x, 8, x[0], x[1], out=x), expected)


@every_function
def test_bits_depend_on_neither_threads_nor_batch(rng, set_threads, name):
    run, x = FUNCTIONS[name].run, sample(name, rng, (13_001, 1, 1024))
    if name == "transpose_copy":
        run = lambda x: sk.transpose_copy(x.reshape(-1, 32, 32), 1, 2)  # noqa: E731
    set_threads(1)
    expected = run(x)  # Large enough to be written past the caches.
    assert_same_bits(run(x[77:80]), expected[77:80])
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same_bits(run(x), expected)


@every_function
@pytest.mark.parametrize("layout", ["contiguous", "fortran"])
def test_a_call_allocates_little_beyond_its_result(rng, set_threads, name, layout):
    set_threads(2)
    run, x = FUNCTIONS[name].run, sample(name, rng, (4096, 1024))
    x = np.asfortranarray(x) if layout == "fortran" else x
    out = run(x)
    tracemalloc.start()
    run(x, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (2**20 if layout == "fortran" else 2**17)


def test_interleaved_halves_are_not_copied_whole(rng, set_threads):
    set_threads(2)
    gate, up = np.split(rng.standard_normal((2048, 2048), np.float32), 2, axis=1)
    expected = sk.swiglu(gate, up)
    tracemalloc.start()
    sk.swiglu(gate, up, out=gate)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20
    assert_same_bits(gate, expected)


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, tensor, device=1):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = lambda: (device, 0)


def test_kinds_of_input():
    expected = [5, -1, -2, 0]
    for x in ([1, 2, 3, 4], (1, 2, 3, 4), np.arange(1, 5, dtype=np.uint8)):
        assert_same_bits(sk.hadamard(x), np.float64(expected))
    for dtype, same in ((torch.float32, np.float32), (torch.bfloat16, bfloat16)):
        y = sk.hadamard(Producer(torch.arange(1, 5, dtype=dtype)))
        assert_same_bits(y, np.array(expected, same))


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (np.ma.array([1.0, 2.0]), TypeError, "masked"),
        (scipy.sparse.eye_array(2), TypeError, "sparse"),
        (Producer(torch.ones(2), device=2), TypeError, "another device"),
        (None, TypeError, "not NoneType"),
        ([1, None], TypeError, "not NoneType None"),
        ("ab", TypeError, "x has dtype <U2"),
        (np.ones(2, object), TypeError, "x has dtype object"),
        ([[1, 2], [3]], ValueError, "not a regular array"),
    ],
)
def test_bad_input(x, error, message):
    sk.hadamard(np.ones(2))
    with pytest.raises(error, match=message):
        sk.hadamard(x)


@every_function
def test_a_bad_out_is_refused_before_anything_is_written(rng, name):
    run, x = FUNCTIONS[name].run, sample(name, rng, (8, 8))
    good = np.zeros_like(run(x, out=run(x)))
    read_only = good.view()
    read_only.flags.writeable = False
    for out, error, message in [
        (good[1:], ValueError, "out has shape"),
        (good.ravel(), ValueError, "out has shape"),
        (good.view(np.uint8), TypeError, "dtype"),
        (read_only, ValueError, "read-only"),
        (as_strided(good, strides=(good.itemsize,) * 2), ValueError, "overlaps itself"),
        (np.ma.array(good), TypeError, "masked"),
        (good.tolist(), TypeError, "must be a NumPy array"),
        (good.ctypes.data, TypeError, "must be a NumPy array"),
    ]:
        with pytest.raises(error, match=message):
            run(x, out=out)
    assert not good.any()


def test_interleaved_strides_are_not_mistaken_for_overlap():
    out = as_strided(np.zeros(8), (3, 2), (16, 24))
    np.testing.assert_array_equal(sk.hadamard(np.ones((3, 2)), scale=1, out=out), [[2, 0]] * 3)


def test_a_remembered_plan_serves_only_the_same_call():
    x = np.ones(4, np.float32)
    assert sk.rms_norm(x, x * 2, 0).tolist() == [2] * 4
    assert sk.rms_norm(x, None, 0).tolist() == [1] * 4
    assert sk.rms_norm(x, np.full(4, 3.0), 0).tolist() == [3] * 4
    assert sk.rms_norm(x.astype(np.int32), None, 0).dtype == np.float64
    assert sk.t_copy(x.view(np.dtype("i4", metadata={"a": 1}))).dtype.metadata == {"a": 1}
    assert sk.t_copy(x.view("i4")).dtype.metadata is None
    sk.swiglu(x, x)
    with pytest.raises(ValueError, match="must be equal"):
        sk.swiglu(x, 12345)
    sk.hadamard(x, 0)
    with pytest.raises(TypeError, match="axis"):
        sk.hadamard(x, 0.0)
    out = sk.native_layer_norm(x, 4)
    sk.native_layer_norm(x, 4, out=out)
    with pytest.raises(TypeError, match="tuple of 3"):
        sk.native_layer_norm(x, 4, out=out[:2])
