import hashlib
import re

import numpy as np
import pytest
import torch

import spinkernels as sk
from spinkernels.models import load, rotate
from tests.models.tiny import (
    FAMILIES,
    TOKENS,
    assert_close_in_norm,
    assert_same_weights,
    logits,
    tiny_model,
    weights,
)
from tests.support import ROOT


def orthogonal(n, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((n, n))).Q


@torch.no_grad()
def input_of(model, name):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        model(TOKENS)
    return seen[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_activations_become_x_times_the_matrix(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True)
    head = model.model.layers[0].self_attn.head_dim
    r1, r2 = orthogonal(80), [orthogonal(head, layer) for layer in (1, 2)]
    places = "model.layers.1.input_layernorm", "model.layers.1.self_attn.o_proj"
    expected, (stream, heads) = logits(model), (input_of(model, name) for name in places)
    rotate(model, {"R1": torch.nn.Parameter(torch.tensor(r1)), "R2": r2, "R4": None})
    model.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert_close_in_norm(logits(model), expected)
    assert_close_in_norm(input_of(model, places[0]), stream @ torch.tensor(r1).float())
    every_head = torch.block_diag(*[torch.tensor(r2[1]).float()] * 4)
    assert_close_in_norm(input_of(model, places[1]), heads @ every_head)
    assert model.config.spinkernels_rotation == {
        "version": 2,
        "blocks": {"R1": 80, "R2": head, "R4": 112},
        "seed": 0,
        "convention": "default",
        "activation": "silu",
        "matrices": {
            "R1": hashlib.sha256(r1.tobytes()).hexdigest(),
            "R2": hashlib.sha256(np.stack(r2).tobytes()).hexdigest(),
        },
    }


def test_a_width_needs_no_hadamard_matrix_and_none_asks_for_one():
    model = tiny_model(hidden_size=72, head_dim=18)
    expected = logits(model)
    stacked = torch.tensor(np.stack([orthogonal(18)] * 2), dtype=torch.float32)
    assert_close_in_norm(logits(rotate(model, {"R1": None, "R2": stacked})), expected)
    assert_same_weights(rotate(tiny_model(), {"R1": None}), weights(rotate(tiny_model(), "R1")))


@pytest.mark.parametrize(
    ("rotations", "message"),
    [
        ({"R1": np.eye(64)}, r"R1 has shape \(64, 64\); it must be \(80, 80\)"),
        ({"R1": orthogonal(80) * 1.01}, "R1 is not orthogonal"),
        ({"R1": np.full((80, 80), np.nan)}, "R1 is not orthogonal"),
        ({"R1": np.eye(80) * 1j}, "real numbers"),
        ({"R1": "R.bin"}, "real numbers"),
        ({"R1": np.eye(80), "R2": [np.eye(20), np.ones((20, 20))]}, r"R2\[1\] is not orthogonal"),
        ({"R2": [np.eye(20)]}, "list of 2 matrices"),
        ({"R2": np.eye(20)}, "list of 2 matrices"),
        ({"R4": np.eye(112)}, "R4 .* takes no matrix"),
        ({"R1": np.eye(80), "model.layers.0.self_attn.R2": np.eye(20)}, "choose one or more"),
        (np.eye(80), "choose one or more"),
    ],
)
def test_a_bad_matrix_changes_nothing(rotations, message):
    model = tiny_model()
    before = weights(model)
    with pytest.raises((ValueError, TypeError), match=message):
        rotate(model, rotations)
    assert_same_weights(model, before)
    assert not hasattr(model.config, "spinkernels_rotation")


@pytest.mark.parametrize("convention", ["executorch", "spinquant"])
def test_r4_is_the_conventions_transform_with_its_gain(convention, tmp_path):
    model = tiny_model("Qwen3", hidden_size=112)
    place = "model.layers.1.mlp.down_proj"
    expected, gated = logits(model), input_of(model, place)
    rotate(model, convention=convention).save_pretrained(tmp_path)
    model = load(tmp_path)
    assert_close_in_norm(logits(model), expected)
    matrix = torch.tensor(sk.hadamard_matrix(112, convention=convention), dtype=torch.float32)
    scale = (112 // 28 if convention == "executorch" else 112) ** -0.5
    assert_close_in_norm(input_of(model, place), gated @ matrix.T * scale)


def test_the_manuals_examples_run():
    page = (ROOT / "docs/models.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert any('{"R1": r1' in example for example in examples)
    for example in examples:
        torch.manual_seed(0)
        exec(example, {})


def test_matrices_in_a_parameter_dict_are_used():
    model, r1 = tiny_model("Llama"), torch.tensor(orthogonal(80)).float()
    expected = model.model.embed_tokens.weight.detach() @ r1
    rotate(model, torch.nn.ParameterDict({"R1": torch.nn.Parameter(r1)}))
    assert_close_in_norm(model.model.embed_tokens.weight.detach(), expected)
