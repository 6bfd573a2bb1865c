import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional as F

import spinkernels as sk
from tests.torch.cases import CASES, leaves, randn

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_gradcheck(case):
    inputs = case.inputs(batch=2, requires_grad=True)
    assert gradcheck(case.ours, inputs)
    assert gradcheck(case.ours, inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(case.ours, inputs, fast_mode=True, check_fwd_over_rev=True)


@pytest.mark.parametrize("length", [40, 56])
@pytest.mark.parametrize("convention", ["default", "spinquant"])
@pytest.mark.parametrize("inverse", [False, True])
def test_the_gradient_uses_the_transposed_base(length, convention, inverse):
    def transform(x):
        return sk.hadamard(x, convention=convention, inverse=inverse)

    x = randn(length).requires_grad_()
    assert gradcheck(transform, x)
    assert gradgradcheck(transform, x, fast_mode=True)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (randn(12), {"scale": 0}),
        (randn(12), {"scale": -3}),
        (randn(), {"scale": 2}),
        (randn(28), {"convention": "executorch", "inverse": True}),
        (torch.complex(randn(20), randn(20, seed=1)), {}),
    ],
)
def test_unusual_transforms(x, options):
    assert gradcheck(lambda x: sk.hadamard(x, **options), x.requires_grad_(), check_forward_ad=True)


def gradients(function, inputs):
    results = leaves(function(*inputs))
    weights = [randn(*y.shape, dtype=torch.bfloat16).to(y.dtype) for y in results]
    return torch.autograd.grad(results, inputs, weights)


@every_case
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_narrow_types_match_float64(case, dtype):
    inputs = case.inputs(dtype, requires_grad=True)
    expected = gradients(case.expected, [x.detach().double().requires_grad_() for x in inputs])
    torch.testing.assert_close(gradients(case.ours, inputs), [g.to(dtype) for g in expected])


@every_case
def test_torch_func(case):
    inputs = case.inputs()
    arguments = tuple(range(len(inputs)))
    expected = torch.func.jacrev(case.expected, arguments)(*inputs)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(case.ours, arguments)(*inputs), expected)


def test_layer_norm_at_a_large_mean():
    x = (randn(4, 64) + 1e4).float().requires_grad_()
    (expected,) = gradients(lambda x: F.layer_norm(x, (64,)), [x.double()])
    torch.testing.assert_close(gradients(sk.layer_norm, [x])[0], expected.float())


def test_parameters_of_a_pipeline():
    def step(x, weight, bias):
        return sk.fuse(sk.Hadamard(), sk.LayerNorm(weight=weight, bias=bias))(x)

    assert gradcheck(step, (randn(2, 8), randn(8).requires_grad_(), randn(8).requires_grad_()))


def test_out_may_be_the_input():
    def in_place(x):
        y = x * 2
        return sk.rms_norm(y, out=y)

    assert gradcheck(in_place, randn(2, 8).requires_grad_())


def test_outputs_may_not_overlap():
    x, shared = randn(3, 8).requires_grad_(), randn(3, 1)
    with pytest.raises(ValueError, match="overlap"):
        sk.native_layer_norm(x, 8, out=(randn(3, 8), shared, shared))
    with pytest.raises(ValueError, match="overlaps itself"):
        sk.hadamard(x, out=randn(12).as_strided((3, 8), (2, 1)))


def test_quantize_has_no_gradient_and_dequantize_has_one_for_scales():
    q = sk.quantize(randn(2, 8).requires_grad_())
    assert not q.scales.requires_grad
    q.scales.requires_grad_()
    sk.dequantize(q).sum().backward()
    assert torch.equal(q.scales.grad, q.values.sum(-1, keepdim=True).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_fake_quantize_passes_gradients_straight_through(dtype):
    def fake(x):
        return sk.fake_quantize(x, 4, group=4)

    x, along = randn(3, 8, dtype=dtype).requires_grad_(), randn(3, 8, dtype=dtype, seed=1)
    expected = sk.dequantize(sk.quantize(x, 4, group=4), dtype)
    compiled = torch.compile(fake, backend="aot_eager", fullgraph=True)
    for y in (fake(x), compiled(x), torch.vmap(fake)(x)):
        assert torch.equal(y, expected)
        assert torch.equal(torch.autograd.grad(y, x, along)[0], along)
    assert all(map(torch.equal, torch.func.jvp(fake, (x,), (along,)), (expected, along)))


def test_autocast_does_not_round_a_transformed_hadamard():
    x = randn(3, 24, dtype=torch.float32)
    with torch.autocast("cpu"):
        y, tangent = torch.func.jvp(sk.hadamard, (x,), (x,))
        gradient = torch.func.grad(lambda x: sk.hadamard(x).square().sum() / 2)(x)
    torch.testing.assert_close((y, tangent, gradient), (sk.hadamard(x), sk.hadamard(x), x))
