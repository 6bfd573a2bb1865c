"""Weights and compressed models that each version of their formats stored."""

import pickle

import numpy as np

import spinkernels as sk
from spinkernels import llm
from tests.released.samples import DATA


def test_weights_in_a_file_and_in_a_pickle():
    pickled = pickle.loads((DATA / "weights.pickle").read_bytes())
    with np.load(DATA / "products.npz") as expected:
        for weights in (sk.load(DATA / "weights.safetensors"), pickled):
            for name in "458":
                got = sk.dequantize(weights[name], "float64")
                np.testing.assert_allclose(got, expected[name], rtol=0, atol=1e-14)


def test_a_compressed_model():
    logits = llm.load(DATA / "compressed").logits([1, 2, 3])
    with np.load(DATA / "products.npz") as expected:
        # On another target a last bit can tip an activation's rounding.
        assert np.linalg.norm(logits - expected["logits"]) <= 0.02 * np.linalg.norm(logits)


def test_a_model_with_a_refinement():
    logits, expected = llm.load(DATA / "refined").logits(range(32)), np.load(DATA / "refined.npy")
    # By column, since the refinement changes only two.
    errors, sizes = (np.linalg.norm(x, axis=0) for x in (logits - expected, expected))
    assert (errors <= 0.03 * sizes).all()
