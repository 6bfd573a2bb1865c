import copy
import hashlib
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import spinkernels as sk
from spinkernels.models import accelerate, rotate, rotation
from tests.models.tiny import (
    FAMILIES,
    TOKENS,
    assert_close_in_norm,
    assert_same_weights,
    logits,
    tiny_model,
    weights,
)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rotations", ["R1", "R2", "R4", ("R1", "R2", "R4")], ids="".join)
def test_logits_stay_the_same(family, tied, rotations):
    model = tiny_model(family, tie_word_embeddings=tied)
    expected, down = logits(model), model.model.layers[1].mlp.down_proj.weight.clone()
    assert rotate(model, rotations) is model
    assert_close_in_norm(logits(model), expected)
    assert torch.equal(model.model.layers[1].mlp.down_proj.weight, down) == (rotations == "R2")
    model.tie_weights()
    still_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert still_tied == model.config.tie_word_embeddings == (tied and "R1" not in rotations)


def dense(n, key=None):
    """The orthonormal matrix, with the signs that the docs define."""
    matrix = torch.tensor(sk.hadamard_matrix(n), dtype=torch.float64) / n**0.5
    if key is None:
        return matrix
    stream = hashlib.shake_256(key.encode()).digest(n)
    return matrix * torch.tensor([-1 if byte % 2 else 1 for byte in stream])


def test_weights_are_those_of_dense_matrices():
    model = tiny_model().double()
    old = weights(model)
    new = weights(rotate(model, seed=7))
    r1, r2, r4 = dense(80, "7/R1/0"), dense(20, "7/R2/1"), dense(112)
    layer = "model.layers.1."
    gain = old[layer + "input_layernorm.weight"]
    values, heads = torch.block_diag(r2, r2), torch.block_diag(r2, r2, r2, r2)
    expected = {
        "model.embed_tokens.weight": lambda w: w @ r1.T,
        "lm_head.weight": lambda w: w * old["model.norm.weight"] @ r1.T,
        layer + "input_layernorm.weight": torch.ones_like,
        layer + "self_attn.v_proj.weight": lambda w: values @ (w * gain) @ r1.T,
        layer + "self_attn.v_proj.bias": lambda b: values @ b,
        layer + "self_attn.o_proj.weight": lambda w: r1 @ w @ heads.T,
        layer + "mlp.down_proj.weight": lambda w: r1 @ w @ r4.T,
        layer + "mlp.down_proj.bias": lambda b: r1 @ b,
    }
    markers = {f"model.layers.{index}.mlp.online_hadamard_default_112" for index in (0, 1)}
    assert new.keys() == old.keys() | markers
    for name, transform in expected.items():
        assert_close_in_norm(new[name], transform(old[name]), 1e-14)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_weights_are_rounded_once(dtype):
    half = tiny_model().to(dtype)
    wide = copy.deepcopy(half).float()
    assert_same_weights(rotate(half), weights(rotate(wide).to(dtype)))
    assert logits(half).dtype == dtype


def test_a_table_longer_than_one_slab():
    model = tiny_model(vocab_size=5000)
    expected = logits(model)
    assert_close_in_norm(logits(rotate(model)), expected)


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "swish"])
def test_r4_keeps_the_activation(activation):
    model = tiny_model(hidden_act=activation)
    expected = logits(model)
    assert_close_in_norm(logits(rotate(model)), expected)


def test_a_width_without_a_matrix_is_rotated_in_blocks():
    model = tiny_model(intermediate_size=13696, num_hidden_layers=1)
    expected = logits(model)
    assert_close_in_norm(logits(rotate(model)), expected)
    assert model.config.spinkernels_rotation["blocks"] == {"R1": 80, "R2": 20, "R4": 128}


def test_with_accelerate_in_either_order():
    expected = logits(tiny_model())
    assert_close_in_norm(logits(rotate(accelerate(tiny_model()))), expected)
    assert_close_in_norm(logits(accelerate(rotate(tiny_model()))), expected)


def test_a_rotated_model_generates_copies_and_pickles():
    original, model = tiny_model(), rotate(tiny_model())
    options = {"max_new_tokens": 5, "do_sample": False}
    expected = original.generate(TOKENS[:1], **options)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.generate(TOKENS[:1], **options), expected)


def test_gradients_flow_through_r4():
    gradients = []
    for model in (tiny_model(), rotate(tiny_model(), "R4")):
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(model.model.layers[0].mlp.gate_proj.weight.grad)
    assert_close_in_norm(*gradients)


def test_a_rotated_model_compiles_to_one_graph():
    model = rotate(tiny_model(num_hidden_layers=1))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close_in_norm(logits(compiled), logits(model))


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        model = tiny_model(tie_word_embeddings=True)
    assert_close_in_norm(logits(rotate(model)), logits(tiny_model(tie_word_embeddings=True)))


def test_a_shared_config_is_left_alone():
    model = tiny_model(tie_word_embeddings=True)
    shared = model.config
    before = shared.to_dict()
    rotate(model)
    assert shared.to_dict() == before
    assert model.model.config is model.model.layers[0].self_attn.config is model.config


def assert_refused(model, message, error=ValueError, **options):
    before, config = weights(model), model.config.to_dict()
    with pytest.raises(error, match=message):
        rotate(model, **options)
    assert_same_weights(model, before)
    assert model.config.to_dict() == config


def test_other_architectures_are_refused():
    class LlamaForCausalLM(transformers.LlamaForCausalLM):
        pass

    assert_refused(tiny_model("Gemma", head_dim=16), "GemmaForCausalLM cannot be rotated")
    assert_refused(tiny_model().model, "LlamaModel cannot be rotated")
    assert_refused(LlamaForCausalLM(tiny_model().config), "cannot be rotated")
    with pytest.raises(TypeError, match="not str"):
        rotate("a name")


@pytest.mark.parametrize("first", ["R1", "R2", "R4"])
def test_a_second_rotation_is_refused(first):
    assert_refused(rotate(tiny_model(), first), "already rotated")


@pytest.mark.parametrize("rotations", [(), ("R3",), ("R1", "R1"), "R1,R2", (1,)])
def test_bad_rotations_are_refused(rotations):
    assert_refused(tiny_model(), "choose one or more of R1, R2 and R4", rotations=rotations)


def test_bad_configs_are_refused():
    assert_refused(tiny_model(), "seed must be an integer", TypeError, seed=0.5)
    assert_refused(tiny_model(intermediate_size=50), "R4 acts on a width of 50")
    assert_refused(tiny_model(hidden_act="relu"), "R4 needs a SiLU or GELU gate")
    assert_refused(tiny_model(quantization_config={"quant_method": "gptq"}), "is quantised")


class Adapter(nn.Linear):
    pass


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda mlp: setattr(mlp, "up_proj", Adapter(80, 112)), "up_proj is a Adapter"),
        (lambda mlp: setattr(mlp, "extra", nn.Linear(2, 2)), "extra is a Linear"),
        (lambda mlp: setattr(mlp, "up_proj", nn.Linear(80, 56)), "but the config gives"),
        (lambda mlp: prune.identity(mlp.up_proj, "weight"), "before pruning"),
        (lambda mlp: setattr(mlp, "forward", mlp.forward), "replaced forward"),
        (lambda mlp: setattr(mlp.up_proj, "weight", mlp.gate_proj.weight), "shares its memory"),
        (lambda mlp: mlp.up_proj.to(torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_a_changed_last_layer_is_refused(damage, message):
    model = tiny_model()
    damage(model.model.layers[-1].mlp)
    assert_refused(model, message)


def test_meta_weights_are_refused():
    model = tiny_model()
    model.lm_head.to("meta")
    before = weights(model.model)
    with pytest.raises(ValueError, match=r"lm_head\.weight is on the meta device"):
        rotate(model)
    assert_same_weights(model.model, before)


def test_an_interrupted_rotation_is_remembered(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = tiny_model()
    monkeypatch.setattr(rotation, "_update_linear", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rotate(model)
    assert_refused(model, "was interrupted")
