"""The five kernels on a real model's bfloat16 weights and activations, outliers and all."""

import numpy as np
import pytest
import torch
import transformers

import spinkernels as sk
from spinkernels import reference
from tests.support import (
    assert_hadamard_close,
    assert_norm_close,
    assert_same_bits,
    assert_ulps,
    bfloat16,
    wide,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A few channels of a language model are thousands of times larger than all of the others."
HEAD = 64


def as_numpy(tensor):
    return tensor.detach().contiguous().view(torch.int16).numpy().view(bfloat16)


@pytest.fixture(scope="module")
def layers():
    """For the first, a middle and the last layer: weights, and the outputs of its modules."""
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    outputs = {}
    chosen = [model.layers[index] for index in (0, 14, -1)]
    for module in (module for layer in chosen for module in layer.modules()):
        module.register_forward_hook(lambda module, _, y: outputs.update({module: y}))
    with torch.no_grad():
        model(**transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt"))
    return [
        {name: as_numpy(weight) for name, weight in layer.named_parameters()}
        | {
            name or "residual": as_numpy(outputs[module])
            for name, module in layer.named_modules()
            if isinstance(outputs[module], torch.Tensor)
        }
        for layer in chosen
    ]


def heads(layers):
    for layer in layers:
        for name in ("q_proj", "k_proj", "v_proj", "o_proj.weight"):
            x = layer[f"self_attn.{name}"]
            yield x.reshape(*x.shape[:-1], -1, HEAD)


def test_the_activations_have_outliers(layers):
    residual = np.abs(wide(layers[1]["residual"]))
    assert residual.max() > 1000 * np.median(residual)


@pytest.mark.parametrize("convention", ["default", "executorch"])
def test_hadamard(layers, convention):
    for x in heads(layers):
        expected = reference.hadamard(x, convention=convention)
        assert_hadamard_close(sk.hadamard(x, convention=convention), expected)
    for layer in layers:
        x = layer["self_attn.v_proj.weight"].reshape(-1, HEAD, 576)
        expected = reference.hadamard(x, 1, convention=convention)
        assert_hadamard_close(sk.hadamard(x, 1, convention=convention), expected, 1)


def test_hadamard_int16(layers):
    for x in heads(layers):
        q = np.rint(wide(x) * 32767 / np.abs(wide(x)).max()).astype(np.int16)
        assert_same_bits(
            sk.hadamard_int16(q, convention="executorch"),
            reference.hadamard_int16(q, convention="executorch"),
        )
        exact = np.clip(reference.hadamard(q), -32767, 32767)
        assert np.abs(sk.hadamard_int16(q) - exact).max() <= 0.51


def test_glu(layers):
    for layer in layers:
        for suffix, axis in (("", -1), (".weight", 0)):
            x = np.concatenate([layer[f"mlp.{name}_proj{suffix}"] for name in ("up", "gate")], axis)
            assert_ulps(sk.glu(x, axis), reference.glu(x, axis), 1)


def test_transposes(layers):
    for layer in layers:
        weight = layer["mlp.down_proj.weight"]
        assert_same_bits(sk.t_copy(weight), weight.T)
    for x in heads(layers):
        assert_same_bits(sk.transpose_copy(x, -3, -2), x.swapaxes(-3, -2))
        axes = tuple(np.roll(range(x.ndim), 1).tolist())
        assert_same_bits(sk.permute_copy(x, axes), x.transpose(axes))


def test_layer_norm(layers):
    for layer in layers:
        x, weight = layer["residual"], layer["input_layernorm.weight"]
        # The model has no biases, so another of its vectors stands in.
        bias = layer["post_attention_layernorm.weight"]
        y, mean, rstd = sk.native_layer_norm(x, 576, weight, bias)
        expected = reference.native_layer_norm(x, 1, weight, bias)
        assert_norm_close(y, expected[0])
        assert_ulps(mean, expected[1], 1)
        assert_ulps(rstd, expected[2], 1)
        assert_same_bits(sk.layer_norm(x, 576, weight, bias), y)
