import pytest
import scipy.linalg
import torch
from torch.autograd import gradcheck

from spinkernels.torch import fast_hadamard_transform as drop_in
from tests.torch.cases import matrix, randn

# Each function, with its base matrix's order and convention, and its shortest padded length.
FUNCTIONS = [
    (drop_in.hadamard_transform, 1, "default", 8),
    (drop_in.hadamard_transform_12N, 12, "default", 48),
    (drop_in.hadamard_transform_20N, 20, "default", 80),
    (drop_in.hadamard_transform_28N, 28, "default", 112),
    (drop_in.hadamard_transform_40N, 40, "spinquant", 160),
]


@pytest.mark.parametrize(("function", "order", "convention", "shortest"), FUNCTIONS)
def test_matrix_scale_and_padding(function, order, convention, shortest):
    for length, padded in [
        (order, shortest),
        (shortest - 1, shortest),
        (shortest, shortest),
        (shortest + 1, 2 * shortest),
        (4 * shortest, 4 * shortest),
    ]:
        sylvester = torch.from_numpy(scipy.linalg.hadamard(padded // order, float))
        dense = torch.kron(matrix(order, convention), sylvester)[:length, :length]
        x = randn(2, 3, length)
        torch.testing.assert_close(function(x), x @ dense.T)
        half = function(x.bfloat16(), scale=0.25)
        torch.testing.assert_close(half, (x.bfloat16().double() @ dense.T / 4).bfloat16())
        assert half.is_contiguous()


@pytest.mark.parametrize(("function", "order", "convention", "shortest"), FUNCTIONS)
def test_gradient(function, order, convention, shortest):
    assert gradcheck(lambda x: function(x, 0.3), randn(shortest - 3).requires_grad_())


@pytest.mark.parametrize("function", [entry[0] for entry in FUNCTIONS])
def test_scale_may_be_a_tensor(function):
    x = randn(3, 64)
    assert torch.equal(function(x, 1.0 / torch.tensor(64).sqrt()), function(x, 0.125))
    with pytest.raises(ValueError, match="one number"):
        function(x, torch.ones(2))


def test_compiles():
    function = drop_in.hadamard_transform_12N
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    for x in (randn(3, 96), randn(5, 50)):
        assert torch.equal(compiled(x, 0.5), function(x, 0.5))


def test_refuses_what_the_package_refuses():
    with pytest.raises(TypeError, match="int64"):
        drop_in.hadamard_transform(torch.arange(8))
    with pytest.raises(ValueError, match="0-dimensional"):
        drop_in.hadamard_transform(randn())
