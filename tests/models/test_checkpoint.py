import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from spinkernels.models import load, rotate
from tests.models.tiny import FAMILIES, assert_close_in_norm, logits, tiny_model


@pytest.fixture
def saved(tmp_path):
    rotate(tiny_model(), seed=3).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("family", FAMILIES)
def test_without_r4_stock_transformers_loads_it(family, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True)
    expected = logits(model)
    rotate(model, ("R1", "R2")).save_pretrained(tmp_path)
    for loader in (transformers.AutoModelForCausalLM.from_pretrained, load):
        loaded = loader(tmp_path)
        assert_close_in_norm(logits(loaded), expected)
        with pytest.raises(ValueError, match="already rotated"):
            rotate(loaded)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rotations", ["R4", ("R1", "R2", "R4")], ids="".join)
def test_with_r4_only_load_does(family, rotations, tmp_path):
    model = tiny_model(family, tie_word_embeddings=True)
    expected = logits(model)
    rotate(model, rotations)
    for folder in (tmp_path / "saved", tmp_path / "saved again"):
        model.save_pretrained(folder)
        for stock in (
            "AutoModel",
            "AutoModelForCausalLM",
            f"{family}ForCausalLM",
            f"{family}Model",
        ):
            with pytest.raises(KeyError, match=r"use spinkernels\.models\.load"):
                getattr(transformers, stock).from_pretrained(folder)
        model = load(folder)
        assert_close_in_norm(logits(model), expected)


def test_the_stored_record_is_frozen(saved):
    assert json.loads((saved / "config.json").read_text())["spinkernels_rotation"] == {
        "version": 1,
        "blocks": {"R1": 80, "R2": 20, "R4": 112},
        "seed": 3,
        "convention": "default",
        "activation": "silu",
    }


def test_options_reach_transformers(saved):
    model = load(saved.parent, subfolder=saved.name, dtype=torch.bfloat16)
    assert logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize("rotations", ["R1", "R4"])
def test_options_override_the_config(rotations, tmp_path):
    rotate(tiny_model(), rotations).save_pretrained(tmp_path)
    model, info = load(
        tmp_path, use_cache=False, output_hidden_states=True, output_loading_info=True
    )
    assert not info["missing_keys"]
    assert (model.config.use_cache, model.config.output_hidden_states) == (False, True)
    assert_close_in_norm(logits(model), logits(tiny_model()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record | {"version": 3}, "version 3.*upgrade spinkernels"),
        (lambda record: record | {"version": 2}, "damaged"),
        (lambda record: record | {"blocks": {"R3": 4}}, "damaged"),
        (lambda record: record | {"blocks": {"R4": 0}}, "damaged"),
        (lambda record: record | {"convention": "new"}, "convention must be"),
        (lambda record: {"version": 1}, "damaged"),
        (lambda record: [], "damaged"),
        (lambda record: None, "not a rotated checkpoint"),
    ],
)
def test_a_bad_record_is_refused(saved, change, message):
    config = json.loads((saved / "config.json").read_text())
    config["spinkernels_rotation"] = change(config["spinkernels_rotation"])
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        load(saved)


def test_r4_weights_fit_only_a_model_with_the_same_r4(saved):
    rotated = rotate(tiny_model())
    others = [tiny_model(), rotate(tiny_model(), convention="spinquant")]
    for state in (rotated.state_dict(), load_file(saved / "model.safetensors")):
        for model in others:
            with pytest.raises(RuntimeError, match=r"Unexpected.*online_hadamard_default_112"):
                model.load_state_dict(state)
        rotate(tiny_model(), seed=9).load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Missing.*online_hadamard"):
        rotated.load_state_dict(tiny_model().state_dict())


def test_only_tensors_that_are_really_unexpected_are_reported(saved, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    assert not load(saved, output_loading_info=True)[1]["unexpected_keys"]
    assert "UNEXPECTED" not in caplog.text
    tensors = {name: t.clone() for name, t in load_file(saved / "model.safetensors").items()}
    save_file(tensors | {"value_head": torch.ones(1)}, saved / "model.safetensors")
    assert load(saved, output_loading_info=True)[1]["unexpected_keys"] == {"value_head"}
    assert "value_head" in caplog.text


def test_missing_weights_are_refused(saved):
    tensors = {name: t.clone() for name, t in load_file(saved / "model.safetensors").items()}
    del tensors["lm_head.weight"]
    save_file(tensors, saved / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 .* lm_head\.weight"):
        load(saved)
