"""Wrote `data/`, as `python -m tests.released.record` with release 0.1.0 on the path.

Those files stand for what users have, so they are never made again. A later release adds its own.
"""

import json
import pickle
from tempfile import TemporaryDirectory

import numpy as np
import torch

import spinkernels as sk
from spinkernels.cli import main
from spinkernels.models import load, rotate
from spinkernels.torch.chains import describe
from tests.released import samples
from tests.released.samples import DATA
from tests.released.surface import surface


def write_json(name, value):
    (DATA / name).write_text(json.dumps(value, indent=0) + "\n")


def record(scratch):
    write_json("interface.json", surface())
    write_json("matrices.json", {c: samples.matrix_digests(c) for c in samples.CONVENTIONS})
    pipelines = samples.pipelines()
    write_json("descriptions.json", {name: describe(step) for name, step in pipelines.items()})
    (DATA / "pipelines.pickle").write_bytes(pickle.dumps(pipelines))
    (DATA / "quantized.pickle").write_bytes(pickle.dumps(sk.quantize(samples.X, 4, group=8)))
    np.save(f"{scratch}/x.npy", samples.X)
    for name, (bits, group) in samples.QUANTISED.items():
        options = [f"--bits={bits}", *([f"--group={group}"] if group else [])]
        assert main(["run", "quantize", f"{scratch}/x.npy", str(DATA / name), *options]) == 0

    model = rotate(samples.wavy_model(), seed=3)
    rows = {name: np.float32(row) for name, row in samples.first_rows(model).items()}
    model.config.save_pretrained(DATA)
    # The stored config, with weights that are only a formula.
    samples.wavy_model().save_pretrained(scratch)
    model.config.save_pretrained(scratch)
    with torch.no_grad():
        logits = load(scratch)(samples.TOKENS).logits.numpy()
    np.savez_compressed(DATA / "rotation.npz", logits=logits, **rows)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        record(folder)
