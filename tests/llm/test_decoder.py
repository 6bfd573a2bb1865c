"""The plain decoder against transformers, and the native sequence against the plain decoder."""

import copy

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from spinkernels import llm
from spinkernels.llm.native import skippable
from spinkernels.ops.linear import product_problem
from tests.llm.folders import CONTEXT, VOCABULARY, edit_json, save_model
from tests.support import assert_same_bits, tuned

IDS = np.random.default_rng(0).integers(VOCABULARY, size=140)
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "Llama": {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}, "tie_word_embeddings": True},
    "Mistral": {"sliding_window": 7, "shard_size": "100KB"},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    "Qwen3": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}},
}


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"), request.param, **VARIANTS[request.param])
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return folder, theirs(torch.tensor(IDS[None])).logits[0].numpy()


def test_float32_matches_transformers(variant):
    folder, expected = variant
    model = llm.load(folder, bits=None)
    assert error(model.logits(IDS), expected) <= 1e-4
    cache = model.new_cache()
    pieces = [model.logits(piece, cache) for piece in np.split(IDS, [63, 64, 65])]
    assert error(np.vstack(pieces), expected) <= 1e-4
    assert error(model.logits(IDS, last_only=True), expected[-1:]) <= 1e-4


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("kv_bits", [16, 8])
def test_the_native_sequence_has_the_plain_decoders_bits(variant, set_threads, kv_bits):
    folder, floats = variant
    model = llm.load(folder, kv_bits=kv_bits)
    cache = model.new_cache()
    cache.reserve(len(IDS))
    expected = model._decoder.logits(model._decoder.forward(IDS[None], cache, 0))[0]
    # Random weights make sharp attention, which amplifies every rounding.
    assert error(expected, floats) <= 0.1
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(model.logits(IDS), expected)
        cache = model.new_cache()
        pieces = [model.logits(piece, cache) for piece in np.split(IDS, [1, 63, 64, 65, 129])]
        assert_same_bits(np.vstack(pieces), expected)
        assert len(cache) == len(IDS)
        # Most tokens then skip the end of the last layer, but later ones still attend to them.
        for first in (24, 25, 40, 41, 129):
            cache = model.new_cache()
            lasts = [model.logits(ids, cache, last_only=True) for ids in np.split(IDS, [first])]
            assert_same_bits(np.vstack(lasts), expected[[first - 1, -1]])


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize(("family", "part"), [("Qwen2", "proj.bias"), ("Qwen3", "norm.weight")])
def test_keys_with_large_outliers_keep_16_bits(tmp_path, set_threads, family, part):
    save_model(tmp_path, family, num_hidden_layers=3)
    weights = safetensors.numpy.load_file(path := tmp_path / "model.safetensors")
    config = llm.load(tmp_path)._config
    # In channels that the other lacks, so that the scores stay small and only their error grows.
    for name, large, unused in (("q", -1, -2), ("k", -2, -1)):
        prefix = f"model.layers.1.self_attn.{name}_"
        vector = weights[prefix + part].reshape(-1, 2, config.head_size // 2)
        vector[..., large], vector[..., unused] = 60, 0
        rows = weights[prefix + "proj.weight"].reshape(-1, config.head_size // 2, config.width)
        rows[:, unused] = 0
    safetensors.numpy.save_file(weights, path, {"format": "pt"})
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = theirs(torch.tensor(IDS[None])).logits[0].numpy()
    assert error(llm.load(tmp_path, bits=None, kv_bits=8).logits(IDS), expected) <= 0.03

    model = llm.load(tmp_path, kv_bits=8)
    cache = model.new_cache()
    assert [element == "int8" for element in cache.elements] == [True, False, True]
    cache.reserve(len(IDS))
    plain = model._decoder.logits(model._decoder.forward(IDS[None], cache, 0))[0]
    set_threads(3)
    cache = model.new_cache()
    pieces = [model.logits(piece, cache) for piece in np.split(IDS, [1, 63, 64, 65, 129])]
    assert_same_bits(np.vstack(pieces), plain)


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_prompts_of_any_length_share_one_set_of_buffers(tmp_path, rng, set_threads, threads):
    model = llm.load(save_model(tmp_path, max_position_embeddings=600))
    ids, cache = rng.integers(VOCABULARY, size=600), model.new_cache()
    cache.reserve(len(ids))
    expected = model._decoder.logits(model._decoder.forward(ids[None], cache, 0))[0]
    set_threads(threads)
    for count in [255, 256, 257, 512, 129, 255, *rng.integers(2, 300, size=20)]:
        # The cache is full of other tokens, and a run starts at an odd position or an even one.
        start, last_only = rng.integers(len(ids) - count), bool(rng.integers(2))
        cache = model.new_cache()
        model.logits([*ids[:start], *ids[::-1][:count]], cache, last_only=True)
        del cache.ids[start:]
        got = model.logits(ids[start : start + count], cache, last_only=last_only)
        assert_same_bits(got, expected[: start + count][-1 if last_only else start :])
    assert len(model._idle_layers) <= 2


@pytest.mark.parametrize("count", [1, 4])
def test_two_caches_may_take_turns_far_apart_and_grow(compressed, count):
    model = llm.load(compressed)
    expected, behind, ahead = model.logits(IDS), model.new_cache(), model.new_cache()
    model.logits(IDS[:60], ahead)
    for step in range(140 // count):
        for cache in (behind, ahead) if step % 9 == 0 else (behind,):
            at = slice(len(cache), len(cache) + count)
            assert_same_bits(model.logits(IDS[at], cache), expected[at])
    assert (len(behind), len(ahead) > 60) == (140, True)


def test_a_model_too_large_for_the_caches_has_the_same_bits(compressed):
    def run(limit):
        with tuned(largest_cached_model_bytes=limit):
            model = llm.load(compressed)
            cache = model.new_cache()
            logits = np.vstack([model.logits(ids, cache) for ids in np.split(IDS[:5], [4])])
            steps = model._idle_layers.popitem()[1][0].sequence(1, 0).steps
        return logits, any(getattr(step.problem.kernel, "is_uncached", False) for step in steps)

    (expected, is_hinted), (got, is_uncached) = run(None), run(1)
    assert (is_hinted, is_uncached) == (False, True)
    assert_same_bits(got, expected)


def test_skipping_tokens_needs_no_further_product_kernel(every_target):
    for bits in (4, 8):
        counts = 128, 128 - skippable(128)
        whole, kept = (product_problem((n,), 64, 64, bits, np.dtype("f4")) for n in counts)
        assert whole.kernel == kept.kernel


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("Llama", {"original_max_position_embeddings": 16}),
        ("Llama", {"is_causal": None}),
    ],
)
def test_an_edited_config_means_what_it_does_to_transformers(tmp_path, family, changes):
    save_model(tmp_path, family, **VARIANTS[family])
    edit_json(tmp_path / "config.json", **changes)
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = theirs(torch.tensor(IDS[None])).logits[0].numpy()
    assert error(llm.load(tmp_path, bits=None).logits(IDS), expected) <= 1e-4


def test_the_spelling_of_transformers_4(tmp_path):
    folder = save_model(tmp_path, **VARIANTS["Llama"])
    expected = llm.load(folder, bits=None).logits(IDS)
    old = {"rope_theta": 500, "rope_scaling": LLAMA3, "torch_dtype": "float32"}
    edit_json(folder / "config.json", "rope_parameters", "head_dim", "dtype", **old)
    assert_same_bits(llm.load(folder, bits=None).logits(IDS), expected)


@pytest.mark.parametrize("ids", [[VOCABULARY], [0, -1], [2**40], np.array([2**63], np.uint64)])
def test_an_id_outside_the_vocabulary(model, ids):
    with pytest.raises(ValueError, match=f"outside the vocabulary, 0 to {VOCABULARY - 1}"):
        model.logits(ids)


def test_other_bad_arguments(model, checkpoint):
    for kind, message, arguments in [
        (TypeError, "must be integers", ([1.0],)),
        (TypeError, "must be integers", ("text",)),
        (ValueError, "no tokens", ([],)),
        (ValueError, "one list", ([[1]],)),
        (TypeError, "new_cache", ([1], [])),
        (ValueError, "another model", ([1], llm.load(checkpoint).new_cache())),
    ]:
        with pytest.raises(kind, match=message):
            model.logits(*arguments)
    for options in ({"bits": 5}, {"kv_bits": 4}):
        with pytest.raises(ValueError, match="bits must be"):
            llm.load(checkpoint, **options)


def test_outgrowing_the_context_leaves_the_cache_usable(model):
    cache = model.new_cache()
    model.logits(IDS[:100], cache)
    with pytest.raises(ValueError, match=f"200 tokens.*context is {CONTEXT}"):
        model.logits(IDS[:100], cache)
    assert_same_bits(model.logits(IDS[100:], cache), model.logits(IDS)[100:])


def test_the_cache_grows_with_use(tmp_path):
    model = llm.load(save_model(tmp_path, max_position_embeddings=1 << 27))
    cache = model.new_cache()
    assert sum(pages.nbytes for pages in cache.pages) == 0
    model.logits(IDS, cache)
    assert sum(pages.nbytes for pages in cache.pages) < 200_000


@pytest.mark.parametrize("layers_together", [1, 2, 3])
def test_growing_keeps_every_layer_however_they_share_mappings(
    tmp_path, monkeypatch, layers_together
):
    model = llm.load(save_model(tmp_path, num_hidden_layers=3))
    expected = model.logits(IDS, whole := model.new_cache())
    limit = layers_together * whole.pages[0].nbytes
    monkeypatch.setattr("spinkernels.llm.cache.LARGE_MAPPING_BYTES", limit)
    cache = model.new_cache()
    pieces = [model.logits(ids, cache) for ids in np.split(IDS, [40, 64, 65, 130])]
    assert len({id(pages.base) for pages in cache.pages}) == -(-3 // layers_together)
    assert_same_bits(np.concatenate(pieces), expected)


def test_a_model_and_its_cache_can_be_copied_together(model):
    cache = model.new_cache()
    model.logits(IDS[:70], cache)
    twin, twins_cache = copy.deepcopy((model, cache))
    assert_same_bits(twin.logits(IDS[70:], twins_cache), model.logits(IDS)[70:])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_cache_goes_its_own_way(model, duplicate):
    cache = model.new_cache()
    model.logits(IDS[:70], cache)
    branch = duplicate(cache)
    model.logits(IDS[70:80], cache)
    model.logits(IDS[:10], branch)
    assert_same_bits(model.logits(IDS[80:], cache), model.logits(IDS)[80:])
    assert_same_bits(model.logits([5], branch), model.logits([*IDS[:70], *IDS[:10], 5])[-1:])
