"""Wrote version 2 of the format for models into `data/`, from random numbers.

Run as `python -m tests.released.record_refined`. Like the other files there, never again.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from spinkernels import llm
from tests.models.tiny import tiny_model
from tests.released.samples import DATA

with TemporaryDirectory() as folder:
    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    tiny_model("Llama", **sizes).save_pretrained(folder)
    llm.compress(Path(folder), DATA / "refined")
np.save(DATA / "refined.npy", llm.load(DATA / "refined").logits(np.arange(32)))
