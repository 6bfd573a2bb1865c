"""`linear` on tensors, pipelines that end in it, and the layer."""

import copy
import io
import json
import operator
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

import spinkernels as sk
import spinkernels.torch as skt
from spinkernels.torch.operators import OPERATORS
from tests.products import exact_case
from tests.torch.cases import OPS, operator_samples, randn

WEIGHT, BIAS = randn(37, 72).float(), randn(37).float()
W = sk.quantize_weight(WEIGHT)
FLOATS = torch.from_numpy(sk.dequantize(W, "float64"))
X = randn(2, 5, 72).float()


def assert_near(got, expected, error=0.015):
    assert got.shape == expected.shape
    assert (got.double() - expected).norm() <= error * expected.norm()


def layer_of(seed=0, bits=4, shape=(72, 37), bias=True):
    torch.manual_seed(seed)
    return skt.Linear.from_float(nn.Linear(*shape, bias=bias), bits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_every_route_gives_the_same_bits(dtype):
    x = X.to(dtype)
    expected = sk.linear(x, W, BIAS)
    assert expected.dtype == dtype
    assert_near(expected, F.linear(x.double(), FLOATS, BIAS.double()))
    strided, layer = x.mT.contiguous().mT, skt.Linear(W, BIAS)
    for _ in range(2):
        out = torch.empty(37, 5, 2, dtype=dtype).permute(2, 1, 0)
        assert sk.linear(x, W, BIAS, out=out) is out
        assert out._version
        with torch.no_grad():
            results = [out, layer(x), sk.linear(x, W, BIAS.numpy()), sk.linear(strided, W, BIAS)]
        results += [layer(x), sk.linear(x.clone().requires_grad_(), W, BIAS.numpy())]
        results += [torch.vmap(lambda row: sk.linear(row, W, BIAS), 1, 1)(x)]
        assert all(torch.equal(y, expected) for y in results)


def test_a_repeat_reads_its_own_weight_and_bias():
    for w in [W, sk.quantize_weight(-WEIGHT, seed=1), sk.quantize_weight(WEIGHT, 8)] * 2:
        for bias in (None, BIAS, BIAS.numpy(), -BIAS):
            expected = sk.linear(X.numpy(), w, None if bias is None else np.asarray(bias))
            assert np.array_equal(sk.linear(X, w, bias), expected)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_errors_are_those_of_arrays(needs_gradient):
    x = X.clone().requires_grad_(needs_gradient)
    step = sk.fuse(sk.RMSNorm(), sk.Linear(weight=W))
    for call, error, message in [
        (lambda: sk.linear(x[..., 1:], W), ValueError, "K = 72"),
        (lambda: sk.linear(x.sum(), W), ValueError, "0-dimensional"),
        (lambda: sk.linear(x.cfloat(), W), TypeError, "complex64"),
        (lambda: sk.linear(x, WEIGHT), TypeError, "QuantizedWeight"),
        (lambda: sk.linear(x, W, BIAS[1:]), ValueError, "bias has shape"),
        (lambda: sk.linear(x, W, BIAS.to("meta")), TypeError, "meta"),
        (lambda: sk.linear(x, W, out=torch.empty(3)), ValueError, "out has shape"),
        (lambda: sk.linear(x, W, out=np.empty((2, 5, 37))), TypeError, "must be a tensor"),
        (lambda: sk.linear(X.to_sparse(), W), TypeError, "to_dense"),
        (lambda: step(x[..., 1:]), ValueError, "K = 72"),
        (lambda: step(x.cfloat()), TypeError, "complex64"),
        (lambda: step(x, out=torch.empty(2, 5, 37).double()), TypeError, "float64"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_operator_refuses_a_damaged_weight():
    good = operator_samples()["linear"]
    changes = [(1, good[1][:1]), (1, good[1][0]), (2, good[2].short()), (3, good[3].double())]
    changes += [(4, None), (4, good[4][1:]), (6, 8), (6, 3), (7, 999), (8, None), (8, 48)]
    for index, value in changes:
        for x in (good[0], good[0].clone().requires_grad_()):
            with pytest.raises(ValueError, match=r"damaged|bits must|block"):
                OPS.linear(x, *good[1:index], value, *good[index + 1 :])


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize("extreme", [False, True])
def test_the_decomposition_matches_int64(rng, bits, extreme):
    x, w, expected = exact_case(rng, 3, 19, 128, bits, extreme=extreme)
    tensors = map(torch.from_numpy, (x, *w.packed))
    assert np.array_equal(
        OPERATORS["linear"].decomposed(*tensors, None, None, bits, 128, None), expected
    )


def test_gradients_are_those_of_the_dequantised_product():
    def derivatives(function):
        x, bias = X.double().requires_grad_(), BIAS.double().requires_grad_()
        along = randn(2, 5, 37).requires_grad_()
        first = torch.autograd.grad(function(x, bias), (x, bias), along, create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), along)
        forward = torch.func.jvp(function, (x, bias), (x + 1, bias))[1]
        return first, second, forward

    torch.testing.assert_close(
        derivatives(lambda x, bias: sk.linear(x, W, bias)),
        derivatives(lambda x, bias: F.linear(x, FLOATS, bias)),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_pipeline_that_ends_in_linear(dtype):
    scale, bias = nn.Parameter(randn(72).float()), nn.Parameter(BIAS.clone())
    step = sk.fuse(sk.SwiGLU(), sk.RMSNorm(weight=scale), sk.Linear(weight=W, bias=bias))
    gate, up = X.to(dtype).clone().requires_grad_(), X.flip(0).to(dtype)
    normed = F.rms_norm(F.silu(gate.double()) * up, (72,), scale.double(), 1e-6)
    expected, got = F.linear(normed, FLOATS, bias.double()), step(gate, up)
    assert got.dtype == dtype
    assert_near(got, expected)
    gradients = (torch.autograd.grad(y.sum(), (gate, scale, bias)) for y in (got, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs.double(), 0.005)
    assert torch.equal(step(gate, up, out=torch.empty_like(got)), got)
    with torch.no_grad():
        for out in (None, None, torch.empty_like(got)):
            assert torch.equal(step(gate, up, out=out), got)


def test_a_pipeline_has_its_gates_dtype():
    halving = sk.fuse(sk.GLU(dtype="float16"), sk.Linear(weight=W))
    x = torch.cat([X, X], -1)
    assert np.array_equal(halving(x), halving(x.numpy()))
    torch.testing.assert_close(halving(x.clone().requires_grad_()), halving(x), rtol=0, atol=0)
    mixed = sk.fuse(sk.SwiGLU(), sk.Linear(weight=W))
    for gate in (X.half(), X.half().requires_grad_()):
        assert np.array_equal(mixed(gate, X.numpy()).detach(), mixed(X.half().numpy(), X.numpy()))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.w = layer_of(shape=(72, 72)), sk.quantize_weight(randn(72, 72), 8, seed=5)
        self.down = sk.fuse(sk.SwiGLU(), sk.Linear(weight=W, bias=BIAS))

    def forward(self, x):
        return self.down(sk.linear(x, self.w), self.up(x))


def test_compile_with_gradients_and_any_batch():
    block = Block()
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (X, randn(3, 4, 72).float()):
        x = x.clone().requires_grad_()
        results = [f(x) for f in (compiled, block)]
        assert torch.equal(*results)
        # The gate's gradient is ATen's when compiled, and the kernel's otherwise.
        assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in results), 1e-6)


def test_a_compiled_function_follows_its_weight():
    compiled = torch.compile(lambda x, w: sk.linear(x, w), backend="aot_eager", fullgraph=True)
    for w in (W, sk.quantize_weight(-WEIGHT), sk.quantize_weight(WEIGHT, seed=1)):
        assert torch.equal(compiled(X, w), sk.linear(X, w))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, file = Block(), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(block, (X,), dynamic_shapes=shapes, strict=strict)
    assert [n.target for n in program.graph.nodes].count(OPS.linear.default) == 3
    torch.export.save(program, file)
    x = randn(7, 5, 72).float()
    assert torch.equal(torch.export.load(file).module()(x), block(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_quantize_weight_and_save_take_parameters(tmp_path, dtype):
    weight = nn.Parameter(WEIGHT.to(dtype).T.contiguous().T)
    hessian = randn(99, 72).T @ randn(99, 72)
    for given in (None, hessian):
        w = sk.quantize_weight(weight, hessian=given)
        array = weight.detach().double().numpy()
        expected = sk.quantize_weight(array, hessian=None if given is None else given.numpy())
        assert np.array_equal(sk.dequantize(w), sk.dequantize(expected))
    sk.save(tmp_path / "w.safetensors", {"w": w, "floats": weight})
    assert torch.equal(safetensors.torch.load_file(tmp_path / "w.safetensors")["floats"], weight)
    assert np.array_equal(sk.dequantize(sk.load(tmp_path / "w.safetensors")["w"]), np.asarray(w))


def test_from_float():
    torch.manual_seed(0)
    layer, x = nn.Linear(72, 37), (randn(200, 8) @ randn(8, 72)).float()
    expected = layer(x).double()
    assert_near(skt.Linear.from_float(layer, 8)(x), expected)
    nearest, gptq = (skt.Linear.from_float(layer, hessian=h) for h in (None, x.T @ x))
    assert (gptq(x) - expected).norm() < 0.5 * (nearest(x) - expected).norm()
    assert nearest.bits == 4
    assert nearest.bias is not layer.bias
    with pytest.raises(TypeError, match="Conv1d"):
        skt.Linear.from_float(nn.Conv1d(2, 2, 1))
    with pytest.raises(ValueError, match="bias has shape"):
        skt.Linear(W, [1.0])


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_takes_the_stored_bits_and_rotation(assign):
    for w in (W, sk.quantize_weight(WEIGHT, 8, seed=3), sk.quantize_weight(WEIGHT, rotate=False)):
        state = safetensors.torch.load(safetensors.torch.save(skt.Linear(w, BIAS).state_dict()))
        layer = layer_of()
        layer.load_state_dict(state, assign=assign)
        for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert torch.equal(each(X), sk.linear(X, w, BIAS))


def test_loading_never_changes_the_weight_that_a_layer_was_made_from():
    skt.Linear(W, BIAS).load_state_dict(layer_of().state_dict())
    assert np.array_equal(sk.dequantize(W, "float64"), FLOATS)


def test_the_stored_form():
    state = skt.Linear(W, BIAS).state_dict()
    assert list(state) == ["weight", "bias", "codes", "group_scales", "row_scales"]
    assert json.loads(bytes(state["weight"])) == {
        "version": 1,
        "shape": [37, 72],
        "bits": 4,
        "columns": 128,
        "rotation": {"convention": "default", "block": 128, "seed": 0},
    }


def test_a_bad_state_dict_changes_nothing():
    layer, good = layer_of(), layer_of(1).state_dict()
    before, newer = layer(X), torch.tensor(list(b'{"version": 2}'), dtype=torch.uint8)
    for state, message in [
        (good | {"weight": newer}, "version 2"),
        (good | {"weight": newer[1:]}, "not JSON"),
        (good | {"row_scales": good["row_scales"].half()}, "row_scales are float16"),
        ({k: v for k, v in good.items() if k != "weight"}, "no 'weight'"),
        (nn.Linear(72, 37).state_dict(), "load float weights before"),
        (layer_of(shape=(71, 37)).state_dict(), r"shape \(37, 71\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(state, strict=False)
        assert torch.equal(layer(X), before)


def test_a_layer_made_in_inference_mode_has_gradients():
    with torch.inference_mode():
        layer = skt.Linear(W)
    x = X.clone().requires_grad_()
    assert_near(torch.autograd.grad(layer(x).sum(), x)[0], FLOATS.sum(0).expand_as(x), 1e-6)


def test_casting_a_layer_leaves_its_weight_exact():
    layer = skt.Linear(W, BIAS).bfloat16()
    assert torch.equal(layer(X.bfloat16()), sk.linear(X.bfloat16(), W, BIAS.bfloat16()))
    assert layer.to("meta", torch.float64)(X.to("meta")).shape == (2, 5, 37)


def test_a_bias_copied_in_inference_mode_has_gradients():
    source = nn.Linear(72, 37)
    with torch.inference_mode():
        layers = skt.Linear(W, BIAS), skt.Linear.from_float(source)
    for layer in layers:
        layer(X.clone().requires_grad_()).sum().backward()
        assert torch.equal(layer.bias.grad, torch.full((37,), 10.0))


def test_a_layer_is_quantised_once():
    with pytest.raises(TypeError, match="already quantised"):
        skt.Linear.from_float(skt.Linear(W))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.copy_(WEIGHT),
        lambda weight: weight.data.normal_(),
        lambda weight: operator.setitem(weight.data, 0, 1),
    ],
)
def test_a_write_to_the_weight_is_refused_and_not_lost(write):
    weight = skt.Linear(W).weight
    with pytest.raises(TypeError, match="read-only"):
        write(weight)
    stock = nn.Linear(72, 37)
    stock.weight.data = weight.data
    assert_near(stock.weight, FLOATS, 1e-6)


@pytest.mark.parametrize("value", [torch.zeros(37, 72), nn.Parameter(torch.zeros(37, 72))])
def test_the_weight_cannot_be_replaced(value):
    layer = skt.Linear(W)
    with pytest.raises(TypeError, match="read-only; change or tie it before quantising"):
        layer.weight = value
    assert_near(layer.weight.clone(), FLOATS, 1e-6)
