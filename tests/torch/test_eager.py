"""A repeated call passes raw addresses, so nothing unlike the first call may be taken for it."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import spinkernels as sk
from spinkernels.torch.cpu import RUNNERS
from tests.torch.cases import OPS, matrix, randn


def expected(x):
    return x @ matrix(8).to(x.dtype) / 8**0.5


@pytest.fixture
def x():
    """A tensor whose transform is ready to be repeated."""
    x = randn(8, 8)
    sk.hadamard(x)
    options = (-1, "default", False, None, None, None)
    assert RUNNERS["hadamard"].repeat(options, None, x, None) is not None
    return x


def test_repeats_with_parameters_in_place_and_in_inference_mode():
    weight = torch.nn.Parameter(randn(8))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            x = randn(3, 8)
            sk.rms_norm(x, weight, out=x)
            wanted = F.rms_norm(x, (8,), weight, 1e-6)
            assert RUNNERS["rms_norm"].repeat((1e-6,), x, x, weight) is x
            torch.testing.assert_close(x, wanted)


def test_same_shape_but_another_meaning(x):
    for other in (x.T, x.float(), x[:1].expand(8, 8), torch._neg_view(x)):
        torch.testing.assert_close(sk.hadamard(other), expected(other))
    assert not sk.hadamard(torch._efficientzerotensor(8, 8, dtype=x.dtype)).any()
    assert sk.hadamard(x.to("meta")).is_meta


@pytest.mark.parametrize("x", [torch.ones(8, 8), torch.ones(8, 8).numpy()], ids=["tensor", "array"])
def test_an_option_that_is_a_tensor_can_change(x):
    axis = torch.tensor(0)
    assert sk.glu(x, axis).shape == (4, 8)
    axis += 1
    assert sk.glu(x, axis).shape == sk.glu(x, torch.tensor(1)).shape == (8, 4)
    with pytest.raises(TypeError, match="axis"):
        sk.glu(x, torch.tensor(1.0))


def test_operands_cannot_change_roles():
    x, other = randn(8), randn(8, seed=1)
    plain = F.layer_norm(x, (8,))
    for _ in range(2):
        torch.testing.assert_close(sk.layer_norm(x, 8, other, None), plain * other)
        torch.testing.assert_close(sk.layer_norm(x, 8, None, other), plain + other)
        torch.testing.assert_close(sk.layer_norm(x, 8, out=other.clone()), plain)
    with pytest.raises(ValueError, match="weight has shape"):
        sk.layer_norm(x, 8, other.data_ptr(), None)
    with pytest.raises(TypeError, match="out must be a tensor"):
        sk.layer_norm(x, 8, out=(other,))


@pytest.mark.parametrize("remaining", [0, 8 * 8 * 8])
def test_freed_or_shrunk_storage(x, remaining):
    sk.hadamard(x, out=x.clone())
    victim = randn(9, 8)[1:]
    victim.untyped_storage().resize_(remaining)
    for call in (lambda: sk.hadamard(victim), lambda: sk.hadamard(x, out=victim)):
        with pytest.raises(ValueError, match="freed or shrunk"):
            call()


def test_halves_of_rows_are_repeated_and_nothing_else_is_taken_for_them():
    gate, up = randn(4, 128).chunk(2, -1)
    sk.swiglu(gate, up)
    other = randn(5, 128, seed=1)[1:]
    repeated = RUNNERS["swiglu"].repeat((), None, *other.chunk(2, -1))
    torch.testing.assert_close(repeated, F.silu(other[:, :64]) * other[:, 64:])
    for unlike in (up.contiguous(), up.contiguous().numpy(), up[:1].expand(4, 64), up) * 2:
        torch.testing.assert_close(sk.swiglu(gate, unlike), F.silu(gate) * torch.as_tensor(unlike))
    with pytest.raises(ValueError, match="must be equal"):
        sk.swiglu(gate, up[:1].numpy())
    # Its elements would still fit, but not with the gaps between them.
    halves = other.chunk(2, -1)
    other.untyped_storage().resize_(other.untyped_storage().nbytes() - 1)
    with pytest.raises(ValueError, match="freed or shrunk"):
        sk.swiglu(*halves)


def test_a_strided_result_is_checked_for_overlap_every_time():
    for shift in (64, 64, 32):
        both = randn(4, 128)
        x, wanted = both[:, :64], F.rms_norm(both[:, :64], (64,), eps=1e-6)
        torch.testing.assert_close(sk.rms_norm(x, out=both[:, shift : shift + 64]), wanted)


def test_a_large_result_asks_for_huge_pages_where_there_are_any():
    x = torch.ones(2048, 4096)
    for _ in range(2):
        y = sk.rms_norm(x, eps=0)
        assert torch.equal(y, x)
        if not Path("/sys/kernel/mm/transparent_hugepage").exists():
            continue
        mappings = re.findall(
            r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
        )
        (flags,) = (f for a, b, f in mappings if int(a, 16) <= y[1].data_ptr() < int(b, 16))
        assert "hg" in flags.split()


def test_storage_stays_resizable():
    x = randn(5, 16)
    y = sk.hadamard(x)
    assert x.untyped_storage().resizable()
    assert y.untyped_storage().resizable()


def test_a_gradient_is_needed_after_no_grad(x):
    x.requires_grad_()
    with torch.no_grad():
        assert not any(sk.hadamard(x).requires_grad for _ in range(2))
    assert sk.hadamard(x).requires_grad


def test_subclasses_are_kept(x):
    class Tagged(torch.Tensor):
        pass

    assert type(sk.hadamard(x.as_subclass(Tagged))) is Tagged
    pair = sk.hadamard(TwoTensor(x, 2 * x))
    torch.testing.assert_close((pair.a, pair.b), (expected(x), expected(2 * x)))


def test_forward_mode(x):
    with forward_ad.dual_level():
        y = sk.hadamard(forward_ad.make_dual(x, x.flip(0)))
        torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, expected(x.flip(0)))


def test_functorch_wrappers(x):
    torch.testing.assert_close(torch.func.functionalize(sk.hadamard)(x), expected(x))
    batch = torch.stack([x, -x])
    torch.testing.assert_close(torch.vmap(sk.hadamard)(batch), expected(batch))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_see_the_operator(x):
    def function(x):
        return sk.hadamard(x)

    for traced in (make_fx(function)(x), torch.jit.trace(function, x)):
        assert "spinkernels.hadamard" in traced.code
        torch.testing.assert_close(traced(-x), expected(-x))


def test_modes_see_the_operator(x):
    seen = []

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    class DispatchRecorder(TorchDispatchMode):
        __torch_dispatch__ = Recorder.__torch_function__

    with Recorder():
        sk.hadamard(x)
    assert OPS.hadamard.default in seen
    seen.clear()
    with DispatchRecorder():
        sk.hadamard(x)
    assert seen == [OPS.hadamard.default]
    mode = FakeTensorMode()
    assert sk.hadamard(mode.from_tensor(x)).fake_mode is mode


def test_many_threads(x):
    inputs = [x, x.float(), x.T, x[:3], x.bfloat16()] * 40
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(sk.hadamard, inputs))
    torch.testing.assert_close(results, [expected(x.double()).to(x.dtype) for x in inputs])
