"""Compressing a model, and every way in which a model's folder can be wrong."""

import errno
import json
import os
import shutil
import unicodedata
from itertools import pairwise

import huggingface_hub
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from spinkernels import llm
from spinkernels.llm.calibration import openings, windows_of
from spinkernels.llm.config import DOWN, GATE_UP, OUTPUT, QKV, in_layer, read_config
from spinkernels.llm.evaluation import divergences
from spinkernels.llm.source import find_folder
from spinkernels.llm.tokenizer import Tokenizer
from spinkernels.llm.widths import choose_widths
from tests.llm.folders import VOCABULARY, byte_tokenizer, copied, edit_json, save_model
from tests.mutations import mutated, with_odd_value
from tests.support import assert_same_bits

IDS = np.random.default_rng(0).integers(VOCABULARY, size=150)
WEIGHTS = "spinkernels.safetensors"


def kl(original, model):
    return divergences(original.logits(IDS), model.logits(IDS)).mean()


def test_calibration_beats_rounding_to_nearest(checkpoint, model):
    original = llm.load(checkpoint, bits=None)
    assert kl(original, model) < 0.8 * kl(original, llm.load(checkpoint, bits=4))


def test_a_short_text_is_not_trusted_too_far(checkpoint, tmp_path):
    """With its own Hessians alone, GPTQ would be worse than rounding to nearest."""
    original = llm.load(checkpoint, bits=None)
    llm.compress(checkpoint, tmp_path / "out", text="The quick brown fox jumps over a dog. " * 4)
    nearest = llm.load(checkpoint, bits=4)
    assert kl(original, llm.load(tmp_path / "out")) < 0.8 * kl(original, nearest)


def test_samples_begin_in_several_scripts_as_far_as_the_tokenizer_has_them(
    checkpoint, tmp_path, rng
):
    starts = openings(128, VOCABULARY, Tokenizer(find_folder(checkpoint)), rng)
    phrases = [text for text in byte_tokenizer().decode_batch(starts) if len(text) > 1]
    scripts = {unicodedata.name(text[0]).split()[0] for text in phrases if text[0].isalpha()}
    assert scripts >= {"LATIN", "CYRILLIC", "CJK", "ARABIC", "DEVANAGARI"}

    folder = copied(checkpoint, tmp_path)
    tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    assert all(openings(128, VOCABULARY, Tokenizer(find_folder(folder)), rng))


@pytest.mark.parametrize(("form", "begin"), [("<s> $A </s>", [0]), ("$A </s>", []), ("$A", [])])
def test_a_texts_windows_begin_as_prompts_do(checkpoint, tmp_path, form, begin):
    folder, tokenizer = copied(checkpoint, tmp_path), byte_tokenizer()
    special = [("<s>", 0), ("</s>", 1)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(form, None, special)
    tokenizer.save(str(folder / "tokenizer.json"))
    windows = windows_of("b" * 20, Tokenizer(find_folder(folder)), 8, VOCABULARY)
    assert windows.tolist() == [(begin + [tokenizer.token_to_id("b")] * 8)[:8]] * 2


def test_the_folder_holds_all_that_chat_needs_and_is_mapped(compressed, model):
    names = {path.name for path in compressed.iterdir()}
    assert names >= {WEIGHTS, "config.json", "tokenizer.json", "tokenizer_config.json", "LICENSE"}
    assert "model.safetensors" not in names
    codes = model._decoder.weights["lm_head.weight"].packed.codes
    assert (codes.flags.writeable, codes.ctypes.data % 64) == (False, 0)


def test_a_layers_codes_lie_end_to_end_in_the_order_of_their_use(compressed, checkpoint):
    for weights in (llm.load(source)._decoder.weights for source in (compressed, checkpoint)):
        names = [in_layer(i, f"{n}.weight") for i in (0, 1) for n in QKV + OUTPUT + GATE_UP + DOWN]
        for first, second in pairwise(weights[name].packed.codes for name in names):
            assert first.ctypes.data + first.nbytes == second.ctypes.data


def test_the_summary_a_text_and_a_seed(checkpoint, tmp_path):
    original, text = llm.load(checkpoint, bits=None), "The quick brown fox. " * 20
    before, after, estimate = llm.compress(checkpoint, tmp_path / "a", bits=8, text=text, seed=1)
    assert (before, after) == (original.nbytes, (tmp_path / "a" / WEIGHTS).stat().st_size)
    assert 0.3 < estimate / kl(original, llm.load(tmp_path / "a")) < 3
    llm.compress(checkpoint, tmp_path / "b", bits=8, text=text, seed=1)
    assert (tmp_path / "a" / WEIGHTS).read_bytes() == (tmp_path / "b" / WEIGHTS).read_bytes()
    with pytest.raises(ValueError, match="text has 5 tokens"):
        llm.compress(checkpoint, tmp_path / "c", text="short")


def test_a_template_that_insists_on_a_system_message(checkpoint, tmp_path):
    folder = copied(checkpoint, tmp_path)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('begin with system') }}")
    assert llm.compress(folder, tmp_path / "out", bits=8).kl < 0.01


def test_eight_bits_are_calibrated_too(checkpoint, tmp_path):
    original = llm.load(checkpoint, bits=None)
    llm.compress(checkpoint, tmp_path / "out", bits=8)
    assert kl(original, llm.load(tmp_path / "out")) < 0.9 * kl(original, llm.load(checkpoint))


def test_a_folder_that_was_saved_twice(checkpoint, tmp_path):
    folder, expected = tmp_path / "twice", llm.load(checkpoint).logits([1, 2])
    save_model(folder, shard_size="100KB")
    shutil.copy(checkpoint / "model.safetensors", folder)
    with pytest.raises(ValueError, match=r"both model\.safetensors and shards"):
        llm.load(folder)
    for shard in folder.glob("model-*.safetensors"):
        shard.unlink()
    assert_same_bits(llm.load(folder).logits([1, 2]), expected)


def test_four_bits_stay_within_the_bytes_of_q4_0():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
    config = read_config({"model_type": "llama", "tie_word_embeddings": True, **sizes, **heads})
    shapes = config.shapes | {"model.embed_tokens.weight": (49152 + 3072, 576)}
    widths = choose_widths(config, 4, refined=3072)
    bits = sum(np.prod(shapes[name]) * (b + (b < 8) / 8) for name, b in widths.items())
    assert 87e6 < bits / 8 < 89e6


def test_spare_bytes_go_to_the_outer_layers_and_to_small_sensitive_matrices():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 49152}
    settings = {"model_type": "llama", "num_hidden_layers": 24, "num_attention_heads": 32, **sizes}

    def widths(kind, kv_heads):
        chosen = choose_widths(read_config(settings | {"num_key_value_heads": kv_heads}), 4)
        return [bits for name, bits in chosen.items() if kind in name]

    assert widths("up_proj", 32)[::11] == [5, 4, 5]
    assert (set(widths("k_proj", 32)), set(widths("k_proj", 2))) == ({4}, {5})


def test_a_large_head_is_widened_sooner_if_it_has_no_refinement():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 16}
    config = read_config({"model_type": "llama", "tie_word_embeddings": True, **sizes, **heads})
    assert [choose_widths(config, 4, rows)[config.head_name] for rows in (0, 8016)] == [5, 4]


def test_nothing_is_lost(checkpoint, compressed, tmp_path, monkeypatch):
    out = copied(compressed, tmp_path)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(FileExistsError, match="force"):
        llm.compress(checkpoint, out, bits=8)
    with pytest.raises(ValueError, match="in use"):
        llm.compress(out, out, force=True)
    with pytest.raises(ValueError, match="already compressed"):
        llm.compress(compressed, out, force=True)
    for failure in (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), KeyboardInterrupt()):

        def fail(_, failure=failure):
            raise failure

        monkeypatch.setattr(os, "fsync", fail)
        with pytest.raises(type(failure), match="No space left" if failure.args else None):
            llm.compress(checkpoint, out, bits=8, force=True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before
    assert list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "architecture 'gemma' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"auto_map": {"AutoModel": "x.Y"}}, "auto_map"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope type 'yarn'"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, r"already quantised \('awq'\)"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types.*linear_attention"),
        ({"transformers_weights": "tuned.safetensors"}, "names 'tuned.safetensors'"),
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"num_hidden_layers": 3}, "incomplete.*layers.2"),
        ({"num_hidden_layers": 1}, "tensors that its architecture lacks.*layers.1"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"intermediate_size": 113}, r"has shape \(112, 80\), but the config says \(113, 80\)"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
    ],
)
def test_a_config_is_refused_by_name(checkpoint, tmp_path, changes, message):
    folder = copied(checkpoint, tmp_path)
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        llm.compress(folder, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_compressed_model_ignores_the_name_of_its_sources_weights(compressed, model, tmp_path):
    folder = copied(compressed, tmp_path)
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_same_bits(llm.load(folder).logits(IDS), model.logits(IDS))


def test_bad_weights_are_refused_by_name(checkpoint, tmp_path):
    path = copied(checkpoint, tmp_path) / "model.safetensors"
    tensors, name = load_file(path), "model.layers.1.mlp.up_proj.weight"
    for value, message in [(np.nan, "holds a NaN"), (np.int8(1), "is int8.*already quantised")]:
        save_file(tensors | {name: np.full(tensors[name].shape, value)}, path)
        with pytest.raises(ValueError, match=f"{name} {message}"):
            llm.load(path.parent)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="truncated"):
        llm.load(path.parent)
    path.rename(path.with_name("pytorch_model.bin"))
    with pytest.raises(FileNotFoundError, match=r"pytorch_model\.bin is pickled"):
        llm.load(path.parent)


def test_a_damaged_incomplete_or_newer_compressed_model(compressed, tmp_path):
    folder = copied(compressed, tmp_path)
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is damaged"):
        llm.load(folder).generate("Hi")
    (folder / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=f"incomplete: it lacks {WEIGHTS}"):
        llm.load(folder)
    edit_json(folder / "config.json", spinkernels_compression={"version": 3})
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        llm.load(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        llm.load(folder)
    with pytest.raises(NotADirectoryError, match="not a folder"):
        llm.load(tmp_path / "absent")


def test_the_hub_is_asked_for_the_config_first_and_a_failure_is_named(checkpoint, monkeypatch):
    asked = []

    def download(name, allow_patterns):
        asked.append(allow_patterns)
        if len(asked) > 1:
            raise RuntimeError("the connection was reset\nmore")
        return checkpoint

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(OSError, match=r"cannot be downloaded: the connection was reset$"):
        llm.load("owner/model")
    assert asked[0] == ["config.json"]


def test_mutated_weights_give_an_error_or_the_same_logits(compressed, model, tmp_path, rng):
    path, expected = copied(compressed, tmp_path) / WEIGHTS, model.logits([7])
    original, refused = path.read_bytes(), 0
    for _ in range(300):
        path.unlink()
        path.write_bytes(mutated(original, rng))
        try:
            logits = llm.load(path.parent).logits([7])
        except ValueError:
            refused += 1
        else:
            assert_same_bits(logits, expected)
    assert refused > 250


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_mutated_settings_give_an_error_or_an_answer(compressed, tmp_path, rng, name):
    path = copied(compressed, tmp_path) / name
    original, outcomes = path.read_bytes(), set()
    for turn in range(300 if name == "config.json" else 40):
        odd = json.dumps(with_odd_value(json.loads(original), rng)).encode()
        path.write_bytes(odd if turn % 3 else mutated(original, rng))
        try:
            answer = llm.load(path.parent).chat([{"role": "user", "content": "Hi"}], max_tokens=1)
            outcomes.add(type("".join(answer)))
        except (ValueError, FileNotFoundError) as error:
            outcomes.add(type(error))
    assert outcomes >= {str, ValueError}


def test_a_source_under_the_home_folder_is_not_replaced(checkpoint, tmp_path, monkeypatch):
    folder = copied(checkpoint, tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    for source, out in [("~/copy", folder), (folder, "~/copy")]:
        with pytest.raises(ValueError, match="in use"):
            llm.compress(source, out, bits=8, force=True)
    assert (folder / "model.safetensors").exists()
    with pytest.raises(NotADirectoryError, match="not a folder"):
        llm.load("~no-such-user/model")


def test_offline_a_cached_model_needs_its_weights(checkpoint, tmp_path, monkeypatch):
    folder, error = copied(checkpoint, tmp_path), OSError("the hub could not be reached")
    error.snapshot_path = folder

    def download(name, allow_patterns):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert llm.load("owner/model", bits=None).logits([7]).shape == (1, VOCABULARY)
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match="cannot be downloaded: the hub could not be reached"):
        llm.load("owner/model")
