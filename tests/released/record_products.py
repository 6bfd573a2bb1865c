"""Wrote version 1 of the formats for weights and models into `data/`, from random numbers.

Run as `python -m tests.released.record_products`. Like the other files there, never again.
"""

import pickle
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import spinkernels as sk
from spinkernels import llm
from spinkernels.ops.rounding import round_weight
from tests.models.tiny import tiny_model
from tests.released.samples import DATA

weight = np.random.default_rng(0).standard_normal((3, 70))
weights = {
    "4": sk.quantize_weight(weight, seed=5),
    "8": sk.quantize_weight(weight, 8, rotate=False),
}
weights["5"] = round_weight(weight, 5, weights["4"].basis)
sk.save(DATA / "weights.safetensors", weights)
(DATA / "weights.pickle").write_bytes(pickle.dumps(weights, protocol=4))
with TemporaryDirectory() as folder:
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    tiny_model("Qwen2", **sizes, tie_word_embeddings=True).save_pretrained(folder)
    llm.compress(Path(folder), DATA / "compressed")
np.savez(
    DATA / "products.npz",
    logits=llm.load(DATA / "compressed").logits([1, 2, 3]),
    **{name: sk.dequantize(w, "float64") for name, w in weights.items()},
)
