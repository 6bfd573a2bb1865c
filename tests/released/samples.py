"""What the stored files were made from. Formulas, since a generator's stream may change."""

import hashlib

import numpy as np
import torch
import transformers

import spinkernels as sk
from tests.support import ROOT

DATA = ROOT / "tests/released/data"
TOKENS = torch.tensor([[3, 1, 4, 1, 5]])
#: Bits and group, by file.
QUANTISED = {"int4.safetensors": (4, 8), "int8.npz": (8, None), "int16.safetensors": (16, 12)}
CONVENTIONS = ("default", "spinquant", "executorch")


def wave(*shape, phase=0):
    return np.sin(np.arange(np.prod(shape), dtype=np.float64) ** 2 + phase).reshape(shape)


X, UP = wave(3, 24), wave(3, 24, phase=1)
WEIGHT, BIAS = wave(24, phase=2), wave(24, phase=3)
SIGNS = np.sign(wave(24, phase=4))


def pipelines():
    """Every stage, with each option away from its default."""
    transform = {"inverse": True, "scale": 0.5, "signs": SIGNS, "block": 12}
    return {
        "swiglu": sk.fuse(
            sk.SwiGLU(),
            sk.RMSNorm(weight=WEIGHT, eps=0.25),
            sk.Hadamard(convention="spinquant", **transform),
        ),
        "glu": sk.fuse(
            sk.GLU(dtype="float64"),
            sk.LayerNorm(normalized_shape=24, weight=WEIGHT, bias=BIAS, eps=0.5),
            sk.Hadamard(base=sk.hadamard_matrix(12)[::-1]),
        ),
        "geglu": sk.fuse(sk.GeGLU(approximate="tanh"), sk.Quantize(bits=4, group=8)),
    }


def matrix_digests(convention):
    """By length: every base order, and with a factor of two where that is small."""
    digests = {}
    for length in (1, 2, *range(4, 1025, 4)):
        try:
            matrix = sk.hadamard_matrix(length, convention=convention)
        except ValueError:
            continue
        digests[str(length)] = hashlib.sha256(matrix.tobytes()).hexdigest()[:12]
    return digests


def wavy_model():
    sizes = {"vocab_size": 7, "hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.LlamaForCausalLM(config).eval()
    for phase, (_, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = torch.from_numpy(wave(*weight.shape, phase=phase) / 2).float()
    return model


def first_rows(model):
    """Of each rotated matrix. Every sign of the seed shows in them."""
    matrices = ((name, weight) for name, weight in model.state_dict().items() if weight.ndim == 2)
    return {name: [*weight[0].tolist(), *weight[:, 0].tolist()] for name, weight in matrices}
