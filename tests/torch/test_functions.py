"""The public functions on tensors, in eager mode."""

import pickle
import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from numpy.exceptions import AxisError
from torch.nn import functional as F

import spinkernels as sk
from spinkernels import reference
from tests.support import run_python
from tests.torch.cases import CASES, SIGNS, assert_matches, leaves, matrix, randn

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# A mode sends a call through the dispatcher, as needing a gradient does.
both_routes = pytest.mark.parametrize(
    "route", [nullcontext, lambda: torch.device("cpu")], ids=["direct", "dispatcher"]
)


@every_case
@pytest.mark.parametrize("dtype", FLOATS)
def test_first_and_repeated_calls(case, dtype):
    inputs = case.inputs(dtype)
    for _ in range(2):
        inputs = [x.flip(0) for x in inputs]
        assert_matches(case.ours(*inputs), case, inputs)


@every_case
def test_layout_and_route_do_not_change_a_bit(case):
    inputs = case.inputs(torch.float32)
    expected = case.ours(*inputs)
    for disguise in (
        lambda x: torch.stack([x, x], -1)[..., 1],
        lambda x: torch.cat([x, x])[len(x) :],
        lambda x: torch._neg_view(-x),
        torch.nn.Parameter,
    ):
        for _ in range(2):
            got = case.ours(*map(disguise, inputs))
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
            assert all(type(y) is torch.Tensor and y.is_contiguous() for y in leaves(got))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sk.hadamard(x, 2),
        lambda x: sk.hadamard_int16((x * 99).short(), 2),
        lambda x: sk.glu(x, 2),
        lambda x: sk.swiglu(x, x),
        lambda x: sk.geglu(x, x),
        lambda x: sk.layer_norm(x, (4, 5)),
        lambda x: sk.native_layer_norm(x, 5),
        sk.rms_norm,
        lambda x: sk.transpose_copy(x, 1, 3),
        lambda x: sk.permute_copy(x, (0, 2, 3, 1)),
        lambda x: sk.dequantize(sk.quantize(x)),
    ],
)
def test_channels_last(function):
    x = randn(2, 3, 4, 5, dtype=torch.float32)
    expected = function(x)
    got = function(x.contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_contiguous_tensors_are_not_copied(dtype):
    x = torch.ones(1024, 1024, dtype=dtype)
    out = torch.empty_like(x)
    sk.hadamard(x[:512], out=out[:512])
    with torch.profiler.profile() as profile:
        # Only now, since the profiler imports much of torch when it first starts.
        tracemalloc.start()
        sk.hadamard(x, out=out)
        numpy_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert out[-1, 0] == 32
    assert not [event.name for event in profile.events() if "aten::" in event.name]
    assert numpy_bytes < x.nbytes / 8


@both_routes
def test_promotion(route):
    x = torch.arange(8).view(2, 4)
    with route():
        torch.testing.assert_close(sk.hadamard(x), x.double() @ matrix(4) / 2)
        torch.testing.assert_close(sk.glu(x > 2), F.glu((x > 2).double()))
        assert sk.swiglu(x.half(), x.bfloat16()).dtype == torch.float32
        for dtype in ("float16", np.float16, torch.float16):
            assert sk.glu(torch.tensor([1e5, -3]), dtype=dtype).item() == 4744
        assert sk.glu(torch.tensor([1e5, -3]), out=torch.empty(1).half()).item() == 4744


@both_routes
def test_arrays_and_lists_beside_a_tensor(route):
    x, weight = randn(3, 24), randn(24)
    with route():
        for _ in range(2):
            for given in (weight.numpy(), weight.tolist(), weight.numpy().astype(">f8")):
                torch.testing.assert_close(sk.rms_norm(x, given), sk.rms_norm(x) * weight)
            torch.testing.assert_close(sk.hadamard(x, signs=SIGNS.tolist()), sk.hadamard(x * SIGNS))
            torch.testing.assert_close(sk.swiglu(x.numpy(), x), F.silu(x) * x)
            torch.testing.assert_close(
                sk.layer_norm(x, np.array([24]), eps=np.float32(0.5)),
                F.layer_norm(x, (24,), eps=0.5),
            )
            torch.testing.assert_close(
                sk.hadamard(x, np.int64(1), inverse=np.False_), sk.hadamard(x)
            )


def test_complex_and_its_conjugate_bit():
    x = torch.complex(randn(3, 8), randn(3, 8, seed=1))
    for given in (x, x, x.conj()):
        torch.testing.assert_close(sk.hadamard(given), given @ matrix(8).to(x.dtype) / 8**0.5)


@both_routes
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize(
    "dtype",
    [
        torch.bool,
        torch.float8_e4m3fn,
        torch.float4_e2m1fn_x2,
        torch.uint16,
        torch.chalf,
        torch.cdouble,
    ],
)
def test_transposes_keep_any_dtype(route, dtype):
    raw = (randn(3, 5, dtype.itemsize) > 0).to(torch.uint8)
    x = raw.view(dtype)[..., 0]
    for _ in range(2):
        with route():
            y = sk.t_copy(x)
        assert y.dtype == dtype
        assert torch.equal(y.view(torch.uint8).view(5, 3, -1), raw.transpose(0, 1))


@both_routes
def test_empty_and_zero_dimensional(route):
    with route():
        for shape in [(0,), (0, 8), (0, 3), ()] * 2:
            x = torch.full(shape, 3.0)
            torch.testing.assert_close(sk.hadamard(x), x)
        _, mean, rstd = sk.native_layer_norm(torch.empty(2, 0), 0)
    assert mean.tolist() == [[0], [0]]
    assert rstd.isnan().all()


@both_routes
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_quantisation(route, bits):
    x = randn(3, 32, dtype=torch.float32)
    values, scales = reference.quantize(x.numpy(), bits, 8)
    for _ in range(2):
        with route():
            q = sk.quantize(x, bits, group=8)
            y = sk.dequantize(q, torch.float64)
            fused = sk.fuse(sk.Quantize(bits=bits, group=8))(x)
        assert (q.bits, q.group) == (fused.bits, fused.group) == (bits, 8)
        assert torch.equal(q.values, fused.values)
        assert np.array_equal(y.numpy(), reference.dequantize(values, scales))


@both_routes
class TestOut:
    def test_is_returned_with_any_strides_and_may_overlap(self, route):
        for place in (lambda b: b[:4], lambda b: b[1:5], lambda b: b[4:], lambda b: b[4:].T) * 2:
            buffer = randn(8, 4)
            expected, out = buffer[:4] @ matrix(4) / 2, place(buffer)
            with route():
                assert sk.hadamard(buffer[:4], out=out) is out
            torch.testing.assert_close(out, expected)

    def test_several_results(self, route):
        x, step = randn(3, 8), sk.fuse(sk.Hadamard(), sk.Quantize())
        for _ in range(2):
            out, q = (x.clone(), x[:, :1].clone(), x[:, :1].clone()), sk.quantize(x * 0)
            with route():
                assert sk.native_layer_norm(x, 8, out=out) is out
                assert step(x, out=q) is q
            torch.testing.assert_close(out, torch.native_layer_norm(x, [8], None, None, 1e-5))
            assert torch.equal(q.values, sk.quantize(sk.hadamard(x)).values)

    def test_is_seen_by_the_version_counter(self, route):
        x, weight = randn(8), randn(8).requires_grad_()
        for out in (randn(8), randn(8), randn(16)[::2]):
            loss = (out * weight).sum()
            with route():
                sk.hadamard(x, out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    def test_is_untouched_after_an_error(self, route):
        x = randn(2, 8)
        with torch.inference_mode():
            frozen = torch.zeros(2, 8).double()
            sk.hadamard(x, out=frozen)
        sk.hadamard(x, out=torch.zeros_like(x))
        for out, error, message in [
            (torch.zeros(2, 8), TypeError, "float32"),
            (torch.zeros(8, 2).double(), ValueError, "shape"),
            (torch.zeros(8).double().expand(2, 8), ValueError, "overlaps itself"),
            (torch.zeros_like(x).requires_grad_(), ValueError, "leaf"),
            (frozen, ValueError, "inference"),
            (np.zeros((2, 8)), TypeError, "must be a tensor"),
        ]:
            before = out.tolist()
            with route(), pytest.raises(error, match=message):
                sk.hadamard(x, out=out)
            assert out.tolist() == before


@both_routes
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: sk.hadamard(x, 2), AxisError, "axis 2"),
        (lambda x: sk.hadamard(x, True), TypeError, "axis"),
        (lambda x: sk.hadamard(x, 1.0), TypeError, "axis"),
        (lambda x: sk.hadamard(x, [1]), TypeError, "axis"),
        (lambda x: sk.hadamard(x.new_ones(13696)), ValueError, "block=128"),
        (lambda x: sk.hadamard(x, convention="mine"), ValueError, "convention"),
        (lambda x: sk.hadamard(x, signs=x[0] * 2), ValueError, "signs holds"),
        (lambda x: sk.hadamard(x, signs=x), ValueError, "signs has shape"),
        (lambda x: sk.hadamard(x, base=x[:, :2]), ValueError, "not a Hadamard"),
        (lambda x: sk.hadamard(x, base=x), ValueError, "base has shape"),
        (lambda x: sk.hadamard(x.to(torch.float8_e5m2)), TypeError, "float8_e5m2"),
        (lambda x: sk.hadamard(x.to_sparse()), TypeError, "to_dense"),
        (lambda x: sk.hadamard(x.to_sparse_csr()), TypeError, "to_dense"),
        (lambda x: sk.hadamard(torch.nested.nested_tensor([x])), TypeError, "nested"),
        (lambda x: sk.hadamard(torch.masked.masked_tensor(x, x > 0)), TypeError, "masked"),
        (lambda x: sk.t_copy(torch.quantize_per_tensor(x, 1, 0, torch.qint8)), TypeError, "quant"),
        (lambda x: sk.hadamard_int16(x), TypeError, "int16"),
        (lambda x: sk.glu(x[:, :3]), ValueError, "odd"),
        (lambda x: sk.glu(x, dtype="int8"), TypeError, "dtype"),
        (lambda x: sk.glu(x, out=x[:, :4].int()), TypeError, "dtype of out"),
        (lambda x: sk.swiglu(x, x[0]), ValueError, "equal"),
        (lambda x: sk.swiglu(x, None), TypeError, "up"),
        (lambda x: sk.swiglu(x, x.to("meta")), TypeError, "up is on meta"),
        (lambda x: sk.layer_norm(x, 2), ValueError, "normalized_shape"),
        (lambda x: sk.layer_norm(x, eps=float("nan")), ValueError, "eps"),
        (lambda x: sk.native_layer_norm(x, 8, out=x), TypeError, "tuple of 3"),
        (lambda x: sk.rms_norm(x, x), ValueError, "weight"),
        (lambda x: sk.permute_copy(x, (0, 0)), ValueError, "once"),
        (lambda x: sk.permute_copy(x, 0), TypeError, "sequence"),
        (lambda x: sk.quantize(x, 3), ValueError, "bits"),
        (lambda x: sk.fuse(sk.RMSNorm(weight=x[0, :2]))(x), ValueError, "weight"),
    ],
)
def test_errors(route, call, error, message):
    x = torch.ones(2, 8)
    sk.hadamard(x, 1)
    with route(), pytest.raises(error, match=message):
        call(x)


def test_pipeline_follows_its_parameters_and_pickles():
    x, weight = randn(3, 8), torch.nn.Parameter(randn(8))
    step = sk.fuse(sk.RMSNorm(weight=weight))
    with torch.no_grad():
        for _ in range(3):
            weight.data = weight.data * 2
            torch.testing.assert_close(step(x), F.rms_norm(x, (8,), weight, 1e-6))
        assert torch.equal(pickle.loads(pickle.dumps(step))(x), step(x))


def test_gradients_flow_without_importing_the_subpackage():
    script = """
        import sys
        import spinkernels as sk
        assert "torch" not in sys.modules
        import torch
        x = torch.ones(4, requires_grad=True)
        sk.hadamard(x).sum().backward()
        print(x.grad.tolist(), "torch._dynamo" in sys.modules)
    """
    assert run_python(script).strip() == "[2.0, 0.0, 0.0, 0.0] False"
