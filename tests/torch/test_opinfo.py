"""PyTorch's own sample and error inputs, for the operators that ATen also has."""

import pytest
import torch
from numpy.exceptions import AxisError
from torch.utils._pytree import tree_map_only

import spinkernels as sk
from tests.torch.cases import leaves

OURS = {
    "nn.functional.glu": sk.glu,
    "nn.functional.layer_norm": sk.layer_norm,
    "native_layer_norm": sk.native_layer_norm,
    "transpose_copy": sk.transpose_copy,
    "t_copy": sk.t_copy,
}


@pytest.fixture(scope="module")
def infos():
    # Importing this freezes torch.backends' flags for the rest of the process.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db if info.name in OURS}


def widened(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


@pytest.mark.parametrize("name", OURS)
def test_samples(infos, name):
    info = infos[name]
    assert info.supported_dtypes("cpu") >= {torch.bfloat16, torch.float32}
    for dtype in info.supported_dtypes("cpu"):
        for sample in info.sample_inputs("cpu", dtype):
            arguments = (sample.input, *sample.args)
            got = leaves(OURS[name](*arguments, **sample.kwargs))
            atens = leaves(info.op(*arguments, **sample.kwargs))
            # ATen rounds half types more than once, so its values are taken in float64.
            exact = info.op(*tree_map_only(torch.Tensor, widened, arguments), **sample.kwargs)
            expected = [y.to(aten.dtype) for y, aten in zip(leaves(exact), atens, strict=True)]
            torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("name", OURS)
def test_gradients_of_samples(infos, name):
    for sample in infos[name].sample_inputs("cpu", torch.float64, requires_grad=True):
        arguments = (sample.input, *sample.args)
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        got, expected = (
            torch.autograd.grad(leaves(f(*arguments, **sample.kwargs))[0].sin().sum(), tensors)
            for f in (OURS[name], infos[name].op)
        )
        torch.testing.assert_close(got, expected, equal_nan=True)


def test_error_inputs(infos):
    errors = [
        (OURS[name], error.sample_input)
        for name, info in infos.items()
        if info.error_inputs_func
        for error in info.error_inputs("cpu")
    ]
    assert len(errors) >= 5
    for function, sample in errors:
        with pytest.raises((ValueError, AxisError)):
            function(sample.input, *sample.args, **sample.kwargs)
