import copy
import pickle

import pytest
import torch
from torch import nn

import spinkernels.torch as skt
from tests.torch.cases import BASE, SIGNS, matrix, randn


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("LayerNorm", (6,), {}),
        ("LayerNorm", ((4, 6),), {"bias": False, "eps": 0.1}),
        ("LayerNorm", (6,), {"elementwise_affine": False}),
        ("RMSNorm", (6,), {}),
        ("RMSNorm", ((4, 6),), {"eps": 0.1}),
        ("RMSNorm", (6,), {"elementwise_affine": False}),
        ("GLU", (), {}),
        ("GLU", (1,), {}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_replaces_torchs_layer(name, arguments, options, dtype):
    theirs, ours = (getattr(home, name)(*arguments, **options).to(dtype) for home in (nn, skt))
    theirs.load_state_dict({k: randn(*v.shape) for k, v in theirs.state_dict().items()})
    ours.load_state_dict(theirs.state_dict())
    # Small values show whether the default eps is the same.
    x = (randn(3, 4, 6, dtype=dtype) * 1e-3).requires_grad_()
    torch.testing.assert_close(ours(x), theirs(x))
    if dtype == torch.float64:
        got, expected = (
            torch.autograd.grad(m(x).sin().sum(), [x, *m.parameters()]) for m in (ours, theirs)
        )
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [4, (6, 4)])
def test_rms_norm_checks_its_shape(shape, options):
    with pytest.raises(ValueError, match="shape"):
        skt.RMSNorm(shape, **options)(randn(4, 6))


def test_hadamard_keeps_its_matrices_in_the_state_dict():
    x, layer = randn(24, 3), skt.Hadamard(0, signs=SIGNS, base=BASE.numpy(), scale=1)
    expected = torch.kron(BASE.contiguous(), matrix(2)) * SIGNS @ x
    other = skt.Hadamard(0, signs=[1] * 24, base=matrix(12), scale=1)
    other.load_state_dict(layer.state_dict())
    for module in (
        layer,
        other,
        copy.deepcopy(layer).bfloat16(),
        pickle.loads(pickle.dumps(layer)),
    ):
        torch.testing.assert_close(module(x), expected)
    assert list(layer.state_dict()) == ["signs", "base"]
    assert not skt.Hadamard().state_dict()


def test_hadamard_checks_its_options_when_built():
    with pytest.raises(ValueError, match="signs"):
        skt.Hadamard(signs=[1, 0])
    with pytest.raises(ValueError, match="convention"):
        skt.Hadamard(convention="mine")
