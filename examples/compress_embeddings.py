"""Compress sentence embeddings to 4 bits, and measure recall@10 with and without a rotation.

    python examples/compress_embeddings.py [FILE]

FILE holds one sentence per line. Without it, the sentences are the first lines of the docstrings
in Python's standard library. Needs the extra `models`, and downloads a 90 MB model.
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm
from transformers import AutoModel, AutoTokenizer

import spinkernels as sk

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
NEIGHBOURS = 10
SEEDS = 5
BATCH = 64


def docstring_summaries():
    documented = (ast.Module, ast.ClassDef, ast.FunctionDef)
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, documented) and (docstring := ast.get_docstring(node)):
                yield docstring.splitlines()[0]


@torch.inference_mode()
def embed(sentences):
    """The model's own recipe: the mean of the token vectors, scaled to length 1."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    batches = []
    for start in tqdm(range(0, len(sentences), BATCH), "Embedding"):
        batch = sentences[start : start + BATCH]
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        vectors = model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]
        batches.append(torch.nn.functional.normalize(vectors.sum(1)))
    return torch.cat(batches).numpy()


def nearest(queries, documents):
    cosines = queries @ documents.T / np.linalg.norm(documents, axis=1)
    return np.argpartition(-cosines, NEIGHBOURS)[:, :NEIGHBOURS]


def recall(queries, documents, truth, group):
    """The share of the true neighbours that a search of the 4-bit documents finds."""
    found = nearest(queries, sk.dequantize(sk.quantize(documents, bits=4, group=group)))
    return (found[:, :, None] == truth[:, None, :]).any(-1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text, one sentence per line")
    file = parser.parse_args().file
    try:
        lines = file.read_text(encoding="utf-8").splitlines() if file else docstring_summaries()
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {file}: {error}")
    # Sorted by length, so that a batch needs little padding.
    sentences = sorted({line.strip() for line in lines} - {""}, key=lambda s: (len(s), s))
    if len(sentences) < 2 * NEIGHBOURS:
        parser.error(f"{2 * NEIGHBOURS} different sentences are needed, not {len(sentences)}")

    vectors = np.random.default_rng(0).permutation(embed(sentences))
    queries, documents = np.split(vectors, [min(1000, len(vectors) // 5)])
    truth, width = nearest(queries, documents), vectors.shape[1]
    # A rotation keeps inner products, so queries are rotated too and nothing is rotated back.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (SEEDS, width))
    rotated = [(sk.hadamard(queries, signs=s), sk.hadamard(documents, signs=s)) for s in signs]

    print(f"recall@{NEIGHBOURS} of {len(queries)} queries in {len(documents)} documents")
    print(f"{'scales':14}{'bytes':>6}{'plain':>8}   rotated (range over {SEEDS} sets of signs)")
    for label, group in (("per vector", None), ("per 32 values", 32)):
        stored = sk.quantize(documents[0], bits=4, group=group)
        size = stored.values.nbytes + stored.scales.nbytes
        plain = recall(queries, documents, truth, group)
        runs = [recall(*pair, truth, group) for pair in rotated]
        print(
            f"{label:14}{size:6}{plain:8.3f}   {np.mean(runs):.3f} "
            f"({min(runs):.3f} to {max(runs):.3f})"
        )
    print(f"{'float32':14}{documents[0].nbytes:6}{1:8.3f}")


if __name__ == "__main__":
    main()
