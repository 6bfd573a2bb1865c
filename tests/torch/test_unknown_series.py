"""On a series of torch that is not known, the public ways give the same results."""

import pytest
import torch
from torch.autograd import gradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from spinkernels.torch import internals
from tests.support import run_python
from tests.torch.cases import CASES, assert_matches


@pytest.fixture
def unknown_series(monkeypatch):
    monkeypatch.setattr(internals, "IS_KNOWN_SERIES", False)


@pytest.mark.usefixtures("unknown_series")
@pytest.mark.parametrize("name", ["hadamard 40", "rms_norm weight", "fused mlp"])
def test_values_gradients_and_tracing(name):
    case = CASES[name]
    inputs = case.inputs(batch=2, requires_grad=True)
    assert_matches(case.ours(*inputs), case, inputs)
    assert gradcheck(case.ours, inputs, fast_mode=True, check_forward_ad=True)
    jacobians = (torch.func.jacrev(f)(*inputs) for f in (case.ours, case.expected))
    torch.testing.assert_close(*jacobians)
    assert "spinkernels" in make_fx(case.ours)(*inputs).code


def test_it_starts_without_the_private_functions():
    run_python("""
        import torch
        torch.__version__ = type(torch.__version__)("9.0.0")
        import spinkernels as sk
        from spinkernels.torch import internals
        assert not hasattr(internals, "_guards")
        x, out = torch.ones(4, requires_grad=True), torch.empty(4)
        sk.hadamard(x).sum().backward()
        assert x.grad.tolist() == sk.hadamard(x.detach(), out=out).tolist() == [2, 0, 0, 0]
        assert out._version
    """)
