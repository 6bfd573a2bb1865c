"""`torch.ops.spinkernels`: registration, `.out`, vmap and the decompositions."""

import json
import math

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import spinkernels as sk
from spinkernels import reference
from spinkernels.torch.chains import describe
from spinkernels.torch.operators import OPERATORS
from spinkernels.torch.schemas import SCHEMAS
from tests.torch.cases import CASES, OPS, leaves, operator_samples, randn

every_operator = pytest.mark.parametrize("name", SCHEMAS)


@every_operator
def test_opcheck(name):
    arguments = tree_map_only(
        torch.Tensor,
        lambda x: x.clone().requires_grad_(x.is_floating_point()),
        operator_samples()[name],
    )
    assert set(torch.library.opcheck(getattr(OPS, name).default, arguments).values()) == {"SUCCESS"}


@every_operator
def test_out_overload(name):
    operator, arguments = getattr(OPS, name), operator_samples()[name]
    expected = leaves(operator(*arguments))
    for blank in (torch.zeros_like, lambda y: y.new_empty(0)):
        outs = dict(zip(SCHEMAS[name].outputs, map(blank, expected), strict=True))
        returned = leaves(operator.out(*arguments, **outs))
        assert all(y is out and y._version for y, out in zip(returned, outs.values(), strict=True))
        torch.testing.assert_close(returned, expected, rtol=0, atol=0)


def test_the_dequantize_operator_reads_no_dtype_as_float32():
    q = sk.quantize(randn(2, 4))
    for rest in [(), (8, None, None)]:
        parts = (q.values, q.scales, *rest)
        torch.testing.assert_close(OPS.dequantize(*parts), sk.dequantize(q))
        torch.testing.assert_close(OPS.dequantize.out(*parts, out=torch.empty(0)), sk.dequantize(q))
    with pytest.raises(TypeError, match="dtype must be"):
        sk.dequantize(q, None)


def test_out_overload_refuses_gradients_and_other_dtypes():
    with pytest.raises(RuntimeError, match="no gradient"):
        OPS.hadamard.out(randn(4).requires_grad_(), out=randn(4))
    with pytest.raises(TypeError, match="dtype"):
        OPS.hadamard.out(randn(4), out=torch.empty(0))


def test_out_overload_compiles():
    def function(x, out):
        return OPS.hadamard.out(x, out=out) * 2

    x, out = randn(3, 8), torch.empty(3, 8).double()
    doubled = torch.compile(function, backend="aot_eager", fullgraph=True)(x, out)
    torch.testing.assert_close((out, doubled), (sk.hadamard(x), 2 * sk.hadamard(x)))


@every_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_decomposition_matches_the_kernel(name, dtype):
    arguments = operator_samples(dtype)[name]
    got, expected = OPERATORS[name].decomposed(*arguments), getattr(OPS, name)(*arguments)
    torch.testing.assert_close(got, expected, check_stride=True)


@every_operator
def test_other_devices_get_the_decomposition(name):
    for key in ("CUDA", "MPS", "XPU"):
        assert torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"spinkernels::{name}", key)
    # The meta device has no data, so this shows that nothing reads a value or stays on the CPU.
    arguments = operator_samples()[name]
    on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments)
    composite = torch._C.DispatchKey.CompositeExplicitAutograd
    got = leaves(getattr(OPS, name).default._op_dk(composite, *on_meta))
    expected = leaves(getattr(OPS, name)(*arguments))
    assert [(y.shape, y.dtype, y.is_meta) for y in got] == [
        (y.shape, y.dtype, True) for y in expected
    ]


@pytest.mark.parametrize("convention", ["default", "executorch"])
@pytest.mark.parametrize("length", [1, 28, 56, 512])
def test_int16_decomposition(convention, length):
    x = (randn(4, length) * 9000).clamp(-32768, 32767).short()
    got = OPERATORS["hadamard_int16"].decomposed(x, -1, convention)
    assert np.array_equal(got, reference.hadamard_int16(x.numpy(), convention=convention))


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([[40000.0, 40001, 40002, 40003], [3e38, -3e38, 1e38, 0], [14, 14, 14, 14]]),
        torch.tensor([[0.0, 0, 0, 0], [1, math.nan, 0, 0], [math.inf, 1, 2, 3], [1e30] * 4]),
        torch.empty(2, 0),
        torch.empty(0, 4),
    ],
)
def test_decompositions_of_hard_rows(x):
    for name, options in {
        "layer_norm": (x.shape[-1:], None, None, 1e-5),
        "rms_norm": (None, 1e-6),
        "quantize": (8, None),
        "glu": (-1, None),
    }.items():
        got, expected = OPERATORS[name].decomposed(x, *options), getattr(OPS, name)(x, *options)
        torch.testing.assert_close(got, expected, equal_nan=True)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("mapped", ["rows", "all", "last"])
def test_vmap(case, mapped):
    inputs = case.inputs()
    chosen = {"rows": range(case.batched), "all": range(len(inputs)), "last": [len(inputs) - 1]}
    axes = tuple(1 if i in chosen[mapped] else None for i in range(len(inputs)))
    stacked = [torch.stack([x, 1 - x], 1) if a else x for x, a in zip(inputs, axes, strict=True)]
    torch.testing.assert_close(
        torch.vmap(case.ours, axes)(*stacked), torch.vmap(case.expected, axes)(*stacked)
    )


def test_vmap_of_integers_and_quantised_results():
    x = randn(2, 3, 8, dtype=torch.float32)
    q = torch.vmap(lambda x: sk.quantize(x, 4))(x)
    assert torch.equal(torch.vmap(sk.dequantize)(q), sk.dequantize(sk.quantize(x, 4)))
    integers = (x * 99).short()
    assert torch.equal(torch.vmap(sk.hadamard_int16)(integers), sk.hadamard_int16(integers))


def test_vmap_never_takes_the_mapped_axis_for_a_row():
    x = randn(4)
    assert torch.equal(torch.vmap(sk.hadamard)(x), x)
    assert torch.vmap(sk.hadamard)(randn(0, 4)).shape == (0, 4)
    with pytest.raises(ValueError, match="0-dimensional"):
        torch.vmap(OPS.rms_norm)(x)


def test_stored_description_of_a_pipeline():
    stages = [sk.RMSNorm(weight=randn(4)), sk.Hadamard(signs=[1, -1, -1, 1]), sk.Quantize(bits=4)]
    stored = {
        "version": 1,
        "stages": [
            {"stage": "RMSNorm", "weight": True, "eps": 1e-6},
            {"stage": "Hadamard", "convention": "default", "inverse": False, "scale": None}
            | {"signs": "+--+", "block": None, "base": None},
            {"stage": "Quantize", "bits": 4, "group": None},
        ],
    }
    assert json.loads(describe(sk.fuse(*stages))) == stored
    for operator, parameters, text, message in [
        (OPS.fused_quantize, [randn(4)], json.dumps(stored | {"version": 2}), "version 2"),
        (OPS.fused_quantize, [], json.dumps(stored), "take 1 parameters"),
        (OPS.fused_quantize, [], "[]", "does not describe"),
    ]:
        with pytest.raises(ValueError, match=message):
            operator(randn(4), None, parameters, text)


@pytest.mark.parametrize("bits", [16, 8])
def test_the_decomposition_of_quantize_corrects_extreme_scales_too(bits):
    x = torch.tensor([1e-45, 1e-43, 1e-40, 1e-37, 0, torch.finfo(torch.float32).max])[:, None]
    q = sk.quantize(x, bits)
    got = OPERATORS["quantize"].decomposed(x, bits, None)
    torch.testing.assert_close(got, (q.values, q.scales), rtol=0, atol=0)
