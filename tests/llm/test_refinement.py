"""The second rounding of the commonest tokens' rows."""

import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file

import spinkernels as sk
from spinkernels import llm, reference
from spinkernels.llm.refinement import commonest, refine
from spinkernels.ops import logits
from tests.llm.folders import VOCABULARY, copied, save_model
from tests.support import assert_same_bits

TEXT, WEIGHTS = "abracadabra " * 60, "spinkernels.safetensors"
TABLE = "model.embed_tokens.weight"


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def refined(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refined")
    save_model(folder / "original", tie_word_embeddings=request.param)
    llm.compress(folder / "original", folder / "small", text=TEXT)
    return llm.load(folder / "small"), load_file(folder / "original" / "model.safetensors")


def test_common_tokens_are_read_and_predicted_more_exactly(refined, rng):
    model, original = refined
    decoder, common = model._decoder, model._decoder.weights["refined_ids"]
    assert set(model.encode(TEXT + "[user]")) <= set(common)
    assert len(common) == 17

    hidden = rng.standard_normal((1, 50, model._config.width), np.float32)
    normed = reference.rms_norm(hidden[0], original["model.norm.weight"], model._config.eps)
    head = original.get("lm_head.weight", original[TABLE])
    for errors in (
        decoder.embed(np.arange(VOCABULARY)[None])[0] - original[TABLE],
        decoder.logits(hidden)[0].T - head @ normed.T,
    ):
        sizes = np.linalg.norm(errors, axis=1)
        assert sizes[common].max() < np.delete(sizes, common).mean() / 4


def test_the_heads_refinement_is_calibrated_too(refined):
    model, original = refined
    decoder, weights = model._decoder, model._decoder.weights
    cache, ids = model.new_cache(), model.encode(TEXT, special_tokens=False)[:128]
    cache.reserve(len(ids))
    hidden = decoder.forward(np.array([ids]), cache, 0)[0]
    normed = reference.rms_norm(hidden, original["model.norm.weight"], model._config.eps)
    head, finer = (np.asarray(weights[f"{name}.weight"]) for name in decoder.head_products)
    errors = (head - original[model._config.head_name])[weights["refined_ids"]] + finer
    # Errors that ignore the inputs would give 1.
    ratio = np.linalg.norm(normed @ errors.T) / np.linalg.norm(errors) / np.linalg.norm(normed)
    assert ratio * np.sqrt(model._config.width) < 0.8


def test_a_token_that_is_only_predicted_is_common_too(model, rng):
    head = rng.standard_normal((VOCABULARY, model._config.width), np.float32)
    read, predicted = np.arange(10), np.arange(200, 207)
    normed = np.repeat(head[predicted], 20, axis=0)
    common = commonest(model._config, read, [], normed, sk.quantize_weight(head))
    assert common.tolist() == [*read, *predicted]


def test_the_refinement_is_paid_for_within_the_bytes_of_q4_0(tmp_path):
    sizes = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    original = load_file(save_model(tmp_path / "original", **sizes) / "model.safetensors")
    bits = {name: 4.5 if tensor.ndim == 2 else 32 for name, tensor in original.items()}
    bits["lm_head.weight"] = 6.5625
    q4_0 = sum(original[name].size * bits[name] / 8 for name in original)
    size = llm.compress(tmp_path / "original", tmp_path / "small", text=TEXT).bytes_after
    assert 0.95 * q4_0 < size <= q4_0


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("threads", [1, 3])
def test_the_native_sequence_has_the_plain_decoders_bits(refined, rng, set_threads, threads):
    model, _ = refined
    ids, cache = rng.integers(VOCABULARY, size=150), model.new_cache()
    ids[::2] = rng.choice(model._decoder.weights["refined_ids"], 75)
    cache.reserve(len(ids))
    expected = model._decoder.logits(model._decoder.forward(ids[None], cache, 0))[0]
    set_threads(threads)
    cache = model.new_cache()
    pieces = [model.logits(piece, cache) for piece in np.split(ids, [1, 2, 3, 6])]
    assert_same_bits(np.vstack(pieces), expected)
    assert_same_bits(model.logits(ids, last_only=True), expected[-1:])


def test_an_unpickled_model_refines_without_staging(refined, monkeypatch):
    model, _ = refined
    monkeypatch.setattr(logits._ADD, "run_strided", None)
    assert_same_bits(pickle.loads(pickle.dumps(model)).logits([1]), model.logits([1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: ids[::-1], "not a rising list"),
        (lambda ids: ids - VOCABULARY, "not a rising list"),
        (lambda ids: ids + VOCABULARY, "not a rising list"),
        (lambda ids: ids.astype(np.float64), "not a rising list"),
        (lambda ids: ids[1:], r"refinement\.weight has shape"),
        (lambda ids: np.arange(len(ids)), "checksum"),
    ],
)
def test_damaged_ids_are_refused(compressed, tmp_path, change, message):
    weights = sk.load(path := copied(compressed, tmp_path) / WEIGHTS)
    sk.save(path, weights | {"refined_ids": change(weights["refined_ids"])})
    with pytest.raises(ValueError, match=message):
        llm.load(path.parent)


def test_a_table_whose_rounding_leaves_only_subnormals(rng):
    table = rng.standard_normal((20, 64), np.float32) * np.float32(1e-37)
    finer = refine(table, sk.quantize_weight(table, 8), np.arange(3), None)
    assert_same_bits(abs(np.asarray(finer)), np.zeros((3, 64), np.float32))
