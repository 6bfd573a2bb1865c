"""How many bits each matrix gets."""

import math
from collections.abc import Mapping
from typing import Any

from ..ops import checks
from ..ops.arrays import Array
from ..ops.weights import round_weight
from ..weights.basis import basis_for
from ..weights.packing import packed_layout
from .config import TABLE, Config

# From 4 bits, matrices are widened in this order while the bytes last. It is the order of the KL
# that a byte saves in SmolLM2-135M.
_WIDENINGS = [
    ("v_proj", 5),
    ("k_proj", 5),
    ("head", 5),
    ("down_proj", 5),
    ("up_proj", 5),
    ("o_proj", 5),
    ("gate_proj", 5),
    ("v_proj", 8),
    ("q_proj", 5),
    ("k_proj", 8),
    ("embed_tokens", 5),
]
# What a weight takes in the file's header.
_HEADER_BYTES = 640
_ID_BYTES = 8


def checked_bits(bits: int) -> int:
    if (bits := checks.integer(bits, "bits")) not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    return bits


def _stored_bytes(shape: tuple[int, ...], bits: int) -> int:
    columns = basis_for(shape[1], rotate=True, seed=0).columns
    layout = packed_layout(shape[0], columns, bits).values()
    return _HEADER_BYTES + sum(math.prod(size) * dtype.itemsize for size, dtype in layout)


def _budget(config: Config, matrices: Mapping[str, tuple[int, ...]]) -> float:
    """The bytes of llama.cpp's Q4_0: 4.5 bits a weight, and a head at Q6_K or else Q8_0."""
    head_bits = 8.5 if config.width % 256 else 6.5625
    bits = {name: head_bits if name == config.head_name else 4.5 for name in matrices}
    return sum(math.prod(shape) * bits[name] / 8 for name, shape in matrices.items())


def choose_widths(config: Config, bits: int, refined: int = 0) -> dict[str, int]:
    """`refined` rows of the table and of the head are stored twice, at the same width."""
    matrices = {name: shape for name, shape in config.shapes.items() if len(shape) == 2}
    widths = dict.fromkeys(matrices, bits)
    if bits == 8:
        return widths
    kinds = {name: name.split(".")[-2] for name in matrices} | {config.head_name: "head"}

    def size(name: str, width: int) -> int:
        shape, is_refined = matrices[name], refined and name in (TABLE, config.head_name)
        shapes = [shape, (refined, shape[1])] if is_refined else [shape]
        return sum(_stored_bytes(part, width) for part in shapes)

    spare = _budget(config, matrices) - sum(size(name, bits) for name in matrices)
    spare -= refined * _ID_BYTES
    for kind, wider in _WIDENINGS:
        names = [name for name in matrices if kinds[name] == kind]
        # The first and the last layers are twice as sensitive as the middle ones.
        for index in sorted(range(len(names)), key=lambda i: min(i, config.layers - 1 - i)):
            name = names[index]
            if (cost := size(name, wider) - size(name, widths[name])) <= spare:
                widths[name], spare = wider, spare - cost
    return widths


def rounded_to_nearest(
    config: Config, checkpoint: Mapping[str, Array], bits: int
) -> dict[str, Any]:
    widths, weights = choose_widths(config, bits), dict[str, Any]()
    for name, tensor in checkpoint.items():
        basis = basis_for(tensor.shape[-1], rotate=True, seed=0)
        weights[name] = round_weight(tensor, widths[name], basis) if name in widths else tensor
    return weights
