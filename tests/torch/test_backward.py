"""The backward kernels, against autograd in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import spinkernels as sk
from spinkernels.ops import backward
from tests.safety.test_guard_pages import check
from tests.torch.cases import randn


def _layer_norm(function, x, weight, bias):
    return function(x, x.shape[-1:], weight, bias)


#: Ours, ATen's, and each input's shape from that of the result.
FUNCTIONS = {
    "glu": (sk.glu, F.glu, lambda n, k: [(n, 2 * k)]),
    "swiglu": (sk.swiglu, lambda g, u: F.silu(g) * u, lambda *shape: [shape] * 2),
    "geglu": (sk.geglu, lambda g, u: F.gelu(g) * u, lambda *shape: [shape] * 2),
    "geglu tanh": (
        partial(sk.geglu, approximate="tanh"),
        lambda g, u: F.gelu(g, approximate="tanh") * u,
        lambda *shape: [shape] * 2,
    ),
    "layer_norm": (
        partial(_layer_norm, sk.layer_norm),
        partial(_layer_norm, F.layer_norm),
        lambda n, k: [(n, k), (k,), (k,)],
    ),
    "rms_norm": (
        sk.rms_norm,
        lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-6),
        lambda n, k: [(n, k), (k,)],
    ),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def inputs_of(name, shape, dtype=torch.float32):
    shapes = FUNCTIONS[name][2](*shape)
    return [randn(*s, dtype=dtype, seed=i).requires_grad_() for i, s in enumerate(shapes)]


def gradients(function, inputs, grad=None):
    y = function(*inputs)
    grad = randn(*y.shape, dtype=torch.bfloat16, seed=7) if grad is None else grad
    return torch.autograd.grad(y, [x for x in inputs if x.requires_grad], grad.to(y.dtype))


def assert_right(name, inputs, grad=None, **tolerances):
    ours, aten, _ = FUNCTIONS[name]
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    got, expected = gradients(ours, inputs, grad), gradients(aten, wide, grad)
    expected = [exact.to(y.dtype) for y, exact in zip(got, expected, strict=True)]
    torch.testing.assert_close(list(got), expected, equal_nan=True, **tolerances)


@every_function
@pytest.mark.usefixtures("every_width")
def test_tails_pieces_and_blocks(name):
    for shape in [(1, 7), (70, 83), (3, 4099), (0, 5), (2, 0)]:
        assert_right(name, inputs_of(name, shape))


@every_function
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(name, dtype):
    assert_right(name, inputs_of(name, (40, 147), dtype))


@pytest.mark.usefixtures("every_width")
def test_no_access_past_a_buffer(rng):
    for length in (1, 17, 64, 67):
        grad, x = rng.standard_normal((2, 33, length), np.float32)
        check(partial(_call, backward.GATE_BACKWARD, ("swiglu",)), grad, x, -x)
        check(partial(_call, backward.GLU_BACKWARD, (-1,)), grad, np.tile(x, 2))
        check(partial(_call, backward.LAYER_NORM_BACKWARD, (1, 1e-5, True, True)), grad, x, x[0])
        check(partial(_call, backward.TOTALS, ("float32", "float32")), grad, x)


def _call(operation, options, *inputs, out):
    return operation.call(options, out, *inputs)


@every_function
def test_the_kernel_runs_unless_the_pass_is_recorded(name):
    inputs = inputs_of(name, (4, 24))
    for create_graph in (False, False, True):
        y = FUNCTIONS[name][0](*inputs)
        with torch.profiler.profile() as profile:
            grads = torch.autograd.grad(y, inputs, y.detach(), create_graph=create_graph)
        assert any(event.name == "aten::mul" for event in profile.events()) == create_graph
        assert grads[0].requires_grad == create_graph


@every_function
def test_any_layout_and_thread_count_give_the_same_bits(name, set_threads):
    ours, inputs, grad = FUNCTIONS[name][0], inputs_of(name, (300, 520)), randn(520).float()
    set_threads(1)
    expected = gradients(ours, inputs, grad.repeat(300, 1))
    set_threads(3)
    strided = [torch.stack([x, x], -1)[..., 0] for x in inputs]
    assert all(map(torch.equal, gradients(ours, strided, grad.expand(300, -1)), expected))


@pytest.mark.parametrize("learns", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 1), (1, 1, 1)])
@pytest.mark.parametrize("rows", [5, 40], ids=["one block", "two blocks"])
def test_frozen_inputs_and_mixed_types(learns, rows):
    x, weight, bias = inputs_of("layer_norm", (rows, 24))
    inputs = [x.bfloat16(), weight, bias.half()]
    assert_right(
        "layer_norm",
        [x.detach().requires_grad_(bool(n)) for x, n in zip(inputs, learns, strict=True)],
    )


def test_hard_rows():
    rows = randn(5, 24)
    rows[0] += 1e4
    rows[1] *= 1e25
    rows[2], rows[3] = 14, 0
    rows[4, 3] = torch.nan
    for name in ("layer_norm", "rms_norm"):
        ours, aten, _ = FUNCTIONS[name]
        parameters = [p.detach() for p in inputs_of(name, (5, 24))[1:]]
        (got,) = gradients(ours, [rows.float().requires_grad_(), *parameters])
        wide = [rows.float().double().requires_grad_(), *(p.double() for p in parameters)]
        (expected,) = gradients(aten, wide)
        assert ((got - expected).norm(dim=1) <= 1e-6 * expected.norm(dim=1))[:4].all()
        assert got[4].isnan().all()


@pytest.mark.parametrize("name", ["swiglu", "geglu", "geglu tanh"])
def test_far_gates(name):
    far = torch.tensor([0, 60, 200, 1e9, 1e30, torch.nan])
    gate = torch.cat([far, -far]).requires_grad_()
    assert_right(name, [gate, torch.ones(12, requires_grad=True)])


def test_glus_gradient_does_not_cancel_in_either_tail():
    gates = torch.tensor([-80.0, -20, 20, 80])
    x = torch.cat([torch.ones(4), gates]).requires_grad_()
    (got,) = gradients(sk.glu, [x], torch.ones(4))
    expected = gates.double().sigmoid() * (-gates.double()).sigmoid()
    torch.testing.assert_close(got[4:], expected.float(), rtol=1e-6, atol=0)


def test_a_repeated_call_keeps_its_gradient_and_the_grad_mode():
    x, weight = randn(3, 8).requires_grad_(), randn(8)
    (expected,) = gradients(lambda x: F.layer_norm(x, (8,), weight), [x])
    for given in [weight, weight.numpy()] * 3:
        with torch.no_grad():
            assert not sk.layer_norm(x, 8, given).requires_grad
        torch.testing.assert_close(
            gradients(partial(sk.layer_norm, weight=given), [x])[0], expected
        )
    with pytest.raises(ValueError, match="weight has shape"):
        sk.layer_norm(x, 8, weight[1:])
    assert torch.is_grad_enabled()
    y = sk.layer_norm(x, 8, weight)
    weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("records", [False, True], ids=["by kernel", "by rule"])
@pytest.mark.parametrize(
    ("ours", "aten"),
    [
        (sk.layer_norm, lambda x: F.layer_norm(x, (8,))),
        (lambda x: sk.layer_norm(x, np.int8(8), eps=1), lambda x: F.layer_norm(x, (8,), eps=1)),
        (lambda x: sk.layer_norm(x, x.shape), lambda x: F.layer_norm(x, x.shape)),
        (lambda x: sk.layer_norm(x, bytes(x.shape)), lambda x: F.layer_norm(x, x.shape)),
        (lambda x: sk.glu(x, np.int64(0), dtype="float32"), lambda x: F.glu(x, 0).float()),
        (lambda x: sk.permute_copy(x, (1, 0)), torch.t),
        (
            lambda x: sk.hadamard(x, inverse=np.False_),
            lambda x: x @ sk.hadamard(torch.eye(8)).to(x),
        ),
    ],
)
def test_a_repeated_call_takes_its_options_in_any_spelling(ours, aten, records):
    x = randn(4, 8).requires_grad_()
    (expected,) = torch.autograd.grad(aten(x).sin().sum(), x)
    for _ in range(3):
        (got,) = torch.autograd.grad(ours(x).sin().sum(), x, create_graph=records)
        torch.testing.assert_close(got, expected, atol=1e-6, rtol=1e-6)


def test_checkpointing_sees_a_first_call_and_a_repeat_alike():
    inputs = inputs_of("swiglu", (3, 29))
    got = gradients(partial(checkpoint, sk.swiglu, use_reentrant=False), inputs)
    torch.testing.assert_close(got, gradients(FUNCTIONS["swiglu"][1], inputs))


@pytest.mark.parametrize("kind", ["nested", "sparse"])
@pytest.mark.parametrize("learns", [False, True])
def test_a_repeat_refuses_a_tensor_of_another_kind_by_name(kind, learns):
    x = randn(3, 8).requires_grad_(learns)
    sk.swiglu(x, x)
    sk.swiglu(x, x, out=x.clone())
    other = torch.nested.as_nested_tensor([x]) if kind == "nested" else x.to_sparse()
    for gate, up, out in (other, x, None), (x, other, None), (x, x, other):
        with pytest.raises(TypeError, match=kind):
            sk.swiglu(gate, up, out=out)


@pytest.mark.parametrize("eps", [1e-5, np.float32(1e-5)])
def test_compiled_autograd_traces_the_rule(eps):
    inputs = inputs_of("layer_norm", (4, 24))
    inputs[2].requires_grad_(False)
    ours, aten = partial(_layer_norm, partial(sk.layer_norm, eps=eps)), FUNCTIONS["layer_norm"][1]
    expected = torch.autograd.grad(aten(*inputs).square().sum(), inputs[:2])
    # The second call is a repeat.
    loss = (ours(*inputs) * ours(*inputs)).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close([x.grad for x in inputs], [*expected, None])


def test_anomaly_detection_ignores_a_frozen_inputs_gradient():
    gate, up = torch.ones(4), torch.full((4,), torch.inf, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True):
        (grad,) = torch.autograd.grad(sk.swiglu(gate, up), up, torch.zeros(4))
    assert not grad.any()
