import os
import re

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.exceptions import AxisError

import spinkernels as sk
from spinkernels import reference
from tests.cases import CASES
from tests.support import ROOT, assert_half_ulp, assert_same_bits, bfloat16

_RNG = np.random.default_rng(0)
X, UP = _RNG.standard_normal((2, 12, 8, 32))
WEIGHT = _RNG.standard_normal(32)
SIGNS = _RNG.choice([-1, 1], 32)
CHUNKS = ((5, 7), (3, 3, 2), (10, 9, 13))


@pytest.fixture
def x():
    return da.from_array(X, CHUNKS)


def computing_forbidden():
    return dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed too early"))


def computed(lazy):
    """The value, once every chunk is known to have the shape and dtype that was promised."""
    blocks = lazy.to_delayed().ravel()
    for index, block in zip(np.ndindex(lazy.numblocks), dask.compute(*blocks), strict=True):
        assert block.shape == tuple(sizes[i] for sizes, i in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return lazy.compute()


def chunks_kept(case, chunks):
    """The chunks that the result must have, by axis."""
    if case.op.endswith("_copy"):
        return {}
    along = len(case.keywords.get("normalized_shape", [0])) * (case.op not in ("swiglu", "geglu"))
    cut = {(case.keywords.get("axis", -1) - step) % len(chunks) for step in range(along)}
    return {axis: sizes for axis, sizes in enumerate(chunks) if axis not in cut}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_lazy_and_right_and_rechunks_only_its_axis(case):
    inputs = case.inputs()
    # Either of a gate's inputs can be the lazy one.
    for position, x in enumerate(inputs):
        lazy = da.from_array(x, CHUNKS if x.shape == X.shape else [-(-n // 3) for n in x.shape])
        with computing_forbidden():
            results = case.function()(*inputs[:position], lazy, *inputs[position + 1 :])
        results = results if isinstance(results, tuple) else [results]
        for axis, sizes in chunks_kept(case, lazy.chunks).items():
            assert results[0].chunks[axis] == sizes
        case.check(*map(computed, results))


def test_blocks_and_groups_leave_the_axis_cut(x):
    assert sk.hadamard(x, block=8).chunks[2] == (8, 8, 16)
    assert sk.quantize(x, 4, group=8).values.chunks[2] == (4, 4, 8)


def test_options_are_part_of_the_graph_keys(x):
    plain, flipped = dask.compute(*(sk.hadamard(x, signs=s) for s in (SIGNS, -SIGNS)))
    assert_same_bits(plain, -flipped)


def test_later_change_to_a_parameter_has_no_effect(x):
    weight = WEIGHT.copy()
    results = sk.rms_norm(x, weight), sk.fuse(sk.RMSNorm(weight=weight))(x)
    weight[:] = 0
    for y in results:
        np.testing.assert_allclose(y.compute(), reference.rms_norm(X, WEIGHT), atol=1e-13)


def test_other_dtypes(x):
    half, short = X.astype(bfloat16), (X * 1000).astype(np.int16)
    assert_half_ulp(computed(sk.hadamard(da.from_array(half, CHUNKS))), reference.hadamard(half))
    got = computed(sk.hadamard_int16(da.from_array(short, CHUNKS), 1))
    assert np.abs(got - reference.hadamard(short, 1)).max() <= 0.51
    assert computed(sk.hadamard(da.from_array(short, CHUNKS))).dtype == np.float64
    assert computed(sk.glu(x, dtype="float16")).dtype == np.float16


def test_native_layer_norm(x):
    y, mean, rstd = map(computed, sk.native_layer_norm(x, (8, 32)))
    np.testing.assert_allclose(y, reference.native_layer_norm(X, 2)[0], atol=1e-13)
    np.testing.assert_allclose(mean, X.mean((1, 2), keepdims=True))
    np.testing.assert_allclose(rstd, (X.var((1, 2), keepdims=True) + 1e-5) ** -0.5)


def test_transposes(x):
    assert sk.permute_copy(x, (2, 0, 1)).chunks == (CHUNKS[2], *CHUNKS[:2])
    assert_same_bits(computed(sk.permute_copy(x, (2, 0, 1))), X.transpose(2, 0, 1))
    assert_same_bits(computed(sk.transpose_copy(x, 0, -1)), X.swapaxes(0, 2))
    assert_same_bits(computed(sk.t_copy(x[0])), X[0].T)


@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, None), (4, 8), (16, 4)])
def test_quantize_and_back(x, bits, group):
    with computing_forbidden():
        q = sk.quantize(x, bits, group=group)
        back = sk.dequantize(sk.Quantized(q.values.rechunk(3), q.scales, bits, group))
    expected = sk.quantize(X, bits, group=group)
    assert_same_bits(computed(q.values), expected.values)
    assert_same_bits(computed(q.scales), expected.scales)
    assert_same_bits(computed(back), sk.dequantize(expected))


def test_pipelines(x):
    with computing_forbidden():
        y = sk.fuse(sk.GLU(), sk.Hadamard())(x)
        q = sk.fuse(sk.SwiGLU(), sk.Hadamard(), sk.Quantize(bits=16))(x, da.from_array(UP, 4))
    np.testing.assert_allclose(computed(y), reference.hadamard(reference.glu(X)), atol=1e-13)
    expected = reference.hadamard(reference.swiglu(X, UP))
    assert q.values.chunks == (*CHUNKS[:2], (32,))
    assert np.abs(computed(sk.dequantize(q)) - expected).max() <= np.abs(expected).max() / 32767


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_linear(x, dtype):
    w, bias = sk.quantize_weight(UP[:, 0]), WEIGHT[:12].copy()
    step = sk.fuse(sk.SwiGLU(), sk.Hadamard(), sk.Linear(weight=w, bias=bias))
    rows, x = X.astype(dtype), x.astype(dtype)
    expected = sk.linear(rows, w, bias), step(UP, rows), sk.linear(rows, w[::-1], bias)
    with computing_forbidden():
        lazy = sk.linear(x, w, bias), step(UP, x), sk.linear(x, w[::-1], bias)
        for call, error, cause in [
            (lambda: sk.linear(x[..., 1:], w), ValueError, "K = 32"),
            (lambda: sk.linear(x, w, WEIGHT), ValueError, "bias has shape"),
            (lambda: sk.linear(x, w, out=x), TypeError, "out cannot"),
        ]:
            with pytest.raises(error, match=cause):
                call()
    bias[:] = 0
    assert lazy[0].chunks == (*CHUNKS[:2], (12,))
    assert lazy[0].name != lazy[2].name
    for y, wanted in zip(lazy, expected, strict=True):
        assert_same_bits(computed(y), wanted)
    kept = sk.linear(x[x[:, 0, 0] > 0], w).compute()
    assert_same_bits(kept, sk.linear(rows[rows[:, 0, 0] > 0], w))


@pytest.mark.parametrize("shape", [(), (0, 8), (3, 0)])
def test_empty_and_0d(shape):
    x = np.ones(shape)
    assert_same_bits(np.asarray(sk.hadamard(da.from_array(x)).compute()), x)
    assert_same_bits(np.asarray(sk.t_copy(da.from_array(x)).compute()), x.T)
    if shape:
        assert_same_bits(computed(sk.quantize(da.from_array(x)).scales), sk.quantize(x).scales)


def test_unknown_number_of_rows(x):
    rows = x[x[:, 0, 0] > 0]
    expected = X[X[:, 0, 0] > 0]
    np.testing.assert_allclose(
        sk.hadamard(rows).compute(), reference.hadamard(expected), atol=1e-13
    )
    assert_same_bits(sk.quantize(rows).scales.compute(), sk.quantize(expected).scales)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        sk.hadamard(rows, 0)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda x: sk.hadamard(x[..., :7]), ValueError, "length 7"),
        (lambda x: sk.hadamard(x, 3), AxisError, "axis 3"),
        (lambda x: sk.hadamard(x, signs=WEIGHT), ValueError, "1 or -1"),
        (lambda x: sk.hadamard(x, out=X), TypeError, "dask.array.store"),
        (lambda x: sk.hadamard(da.ma.masked_less(x, 0)), TypeError, "masked"),
        (lambda x: sk.hadamard_int16(x), TypeError, "int16"),
        (lambda x: sk.glu(x[..., :7]), ValueError, "odd length"),
        (lambda x: sk.swiglu(x, x[0]), ValueError, "must be equal"),
        (lambda x: sk.geglu(x, x, approximate="fast"), ValueError, "approximate"),
        (lambda x: sk.layer_norm(x, 8), ValueError, "normalized_shape"),
        (lambda x: sk.rms_norm(x, eps=np.nan), ValueError, "eps"),
        (lambda x: sk.t_copy(x), ValueError, "at most 2"),
        (lambda x: sk.permute_copy(x, (0, 0, 1)), ValueError, "once"),
        (lambda x: sk.quantize(x, group=5), ValueError, "does not divide"),
        (lambda x: sk.fuse(sk.Hadamard(block=64))(x), ValueError, "does not divide"),
    ],
)
def test_mistakes_fail_at_the_call(x, call, error, cause):
    with computing_forbidden(), pytest.raises(error, match=cause):
        call(x)


def test_cluster_of_processes_survives_a_killed_worker(tmp_path, rng):
    embeddings, signs = rng.standard_normal((512, 64), np.float32), rng.choice([-1, 1], 64)
    step = sk.fuse(sk.Hadamard(signs=signs), sk.Quantize(bits=4, group=16))
    victim, driver = tmp_path / "victim", os.getpid()

    def kill_one_worker(chunk, block_id=None):
        """On a finished chunk, so that the kernel's result is lost with the worker."""
        assert os.getpid() != driver
        if block_id == (5, 0) and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), 9)
        return chunk

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(tmp_path),
        ) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.run(os.getpid).values())
        q = step(da.from_array(embeddings, (64, 32)))
        values = q.values.map_blocks(kill_one_worker, meta=q.values._meta)
        values, scales = dask.compute(values, q.scales)
    assert int(victim.read_text()) in workers
    assert_same_bits(values, step(embeddings).values)
    assert_same_bits(scales, step(embeddings).scales)
    restored = sk.dequantize(sk.Quantized(values, scales, 4, 16))
    assert (
        np.abs(restored - reference.hadamard(embeddings, signs=signs)).max() <= 0.501 * scales.max()
    )


def test_example_in_the_docs(tmp_path, rng):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.S)
    names = {"__name__": "example"}
    exec(example, names)
    embeddings = rng.standard_normal((50, 64), np.float32)
    np.save(tmp_path / "x.npy", embeddings)
    names["rotate_and_quantize"](tmp_path / "x.npy", tmp_path, rows_per_chunk=16)
    bands = []
    for path in sorted(tmp_path.glob("rows-*")):
        with np.load(path) as band:
            bands.append(sk.dequantize(sk.Quantized(band["values"], band["scales"], 4, 32)))
    expected = reference.hadamard(embeddings, signs=np.load(tmp_path / "signs.npy"))
    assert np.abs(np.concatenate(bands) - expected).max() <= np.abs(expected).max() / 13.9
