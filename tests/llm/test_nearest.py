"""Rounding an uncompressed model as it loads."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from spinkernels import llm, quantize_weight
from spinkernels.llm.config import GATE_UP
from spinkernels.llm.nearest import _column_gains, _neuron_gains
from tests.llm.folders import VOCABULARY, copied, save_model

IDS = np.random.default_rng(0).integers(VOCABULARY, size=60)
READERS = {"input_layernorm": ("q", "k", "v"), "post_attention_layernorm": ("gate", "up")}


def error_of_rounding(checkpoint, tmp_path, change):
    path = copied(checkpoint, tmp_path) / "model.safetensors"
    weights = load_file(path)
    for name, tensor in weights.items():
        change(name, tensor)
    save_file(weights, path)
    got, expected = (llm.load(path.parent, bits=bits).logits(IDS) for bits in (8, None))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("norm", READERS)
def test_large_channels_that_meet_weak_columns_cost_little(checkpoint, tmp_path, norm):
    def with_outliers(name, tensor):
        """In floats, the model stays the same."""
        if norm in name:
            tensor[:4] *= 16
        elif name.endswith(tuple(f".{kind}_proj.weight" for kind in READERS[norm])):
            tensor[:, :4] /= 16

    plain = error_of_rounding(checkpoint, tmp_path / "plain", lambda name, tensor: None)
    assert error_of_rounding(checkpoint, tmp_path / "outliers", with_outliers) < 1.25 * plain


@pytest.mark.parametrize("has_biases", [False, True])
def test_large_neurons_that_meet_weak_columns_cost_little(tmp_path, has_biases):
    def with_outliers(name, tensor):
        """In floats, the model stays the same."""
        if "up_proj" in name:
            tensor[:4] *= 64
        elif name.endswith("down_proj.weight"):
            tensor[:, :4] /= 64

    checkpoint = save_model(tmp_path / "model", "Llama", mlp_bias=has_biases)
    plain = error_of_rounding(checkpoint, tmp_path / "plain", lambda name, tensor: None)
    assert plain < 0.1
    assert error_of_rounding(checkpoint, tmp_path / "outliers", with_outliers) < 1.1 * plain


@pytest.mark.parametrize("neurons", [slice(1), slice(-1), slice(None)])
@pytest.mark.parametrize("kind", ["gate", "up", "down"])
def test_pruned_neurons(checkpoint, tmp_path, kind, neurons):
    def pruned(name, tensor):
        if name.endswith(f"{kind}_proj.weight"):
            (tensor.T if kind == "down" else tensor)[neurons] = 0

    assert error_of_rounding(checkpoint, tmp_path, pruned) < 0.1


@pytest.mark.parametrize("columns", [slice(1), slice(-1), slice(None)])
def test_columns_of_zeros(checkpoint, tmp_path, columns):
    def pruned(name, tensor):
        if name.endswith(("gate_proj.weight", "up_proj.weight", "v_proj.weight")):
            tensor[:, columns] = 0

    assert error_of_rounding(checkpoint, tmp_path, pruned) < 0.1


def test_weak_columns_are_raised_to_the_median_and_no_others_change():
    matrix = np.array([[0, 0.01, 0.5, 1, 1, 1, 1, 30]], np.float32)
    np.testing.assert_allclose(_column_gains(GATE_UP, [matrix] * 2), [10, 10, 2, 1, 1, 1, 1, 1])


def test_a_matrix_counts_by_its_share_of_the_error_and_not_by_its_size():
    gate, up = np.array([[[0, 1e3, 1e3, 1e3, 1e3]], [[1, 0, 1, 1, 1]]])
    expected = np.sqrt([(0.7 + 0.85) / 0.85, (0.7 + 0.85) / 0.7, 1, 1, 1])
    np.testing.assert_allclose(_column_gains(GATE_UP, [gate, up]), expected, rtol=1e-6)


def test_a_neurons_gain_is_the_root_of_its_rows_sizes_over_its_columns():
    sizes = [[1, 1, 1, 4, 1, 1, 0.1], [1, 1, 1, 1, 9, 1, 1]]
    gate, up = (quantize_weight(np.outer(each, np.arange(64.0)), 8) for each in sizes)
    down = np.array([[1, 1, 1, 1, 1, 1 / 16, 1]], np.float32)
    np.testing.assert_allclose(_neuron_gains(gate, up, down), [1, 1, 1, 2, 3, 4, 1], rtol=1e-5)
