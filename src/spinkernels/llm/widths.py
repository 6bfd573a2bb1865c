"""How many bits each matrix gets."""

import math
from collections.abc import Mapping

from ..ops import checks
from ..weights.basis import basis_for
from ..weights.packing import Layout, packed_layout
from .config import DOWN, GATE_UP, OUTPUT, QKV, TABLE, Config, in_layer

# The KL that all the matrices of a kind cause at one width, in SmolLM2-135M, over English and other
# languages. SmolLM2-1.7B has nearly the same shares, though its kinds have quite other sizes.
_SHARES = {
    "down_proj": 1,
    "up_proj": 0.85,
    "gate_proj": 0.7,
    "v_proj": 0.3,
    "o_proj": 0.15,
    "k_proj": 0.1,
    "q_proj": 0.1,
}
# Likewise for each of the table and the head, with a refinement and without.
_REFINED_SHARE, _UNREFINED_SHARE = 0.17, 0.5
# The outermost layers cause this much more than the mean, and the middle ones this much less.
_DEPTH_SPREAD = 0.65
# What a weight takes in the file's header.
_HEADER_BYTES = 640
_ID_BYTES = 8


def checked_bits(bits: int) -> int:
    if (bits := checks.integer(bits, "bits")) not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    return bits


def share_of(product: str) -> float:
    return _SHARES[product.split(".")[1]]


def layout_for(shape: tuple[int, ...], bits: int) -> Layout:
    """That of a rotated matrix, whatever the seed."""
    return packed_layout(shape[0], basis_for(shape[1], rotate=True, seed=0).columns, bits)


def _stored_bytes(shape: tuple[int, ...], bits: int) -> int:
    layout = layout_for(shape, bits).values()
    return _HEADER_BYTES + sum(math.prod(size) * dtype.itemsize for size, dtype in layout)


def _budget(config: Config, matrices: Mapping[str, tuple[int, ...]]) -> float:
    """The bytes of llama.cpp's Q4_0: 4.5 bits a weight, and a head at Q6_K or else Q8_0."""
    head_bits = 8.5 if config.width % 256 else 6.5625
    bits = {name: head_bits if name == config.head_name else 4.5 for name in matrices}
    return sum(math.prod(shape) * bits[name] / 8 for name, shape in matrices.items())


def _harm(config: Config, table_share: float) -> dict[str, float]:
    """Each matrix's part of the KL, if all had one width."""
    harm = dict.fromkeys([TABLE, config.head_name], table_share * (1 + config.is_tied))
    for index in range(config.layers):
        from_middle = abs((2 * index + 1) / config.layers - 1)
        part = (1 + _DEPTH_SPREAD * (2 * from_middle - 1)) / config.layers
        for product in QKV + OUTPUT + GATE_UP + DOWN:
            harm[in_layer(index, f"{product}.weight")] = part * share_of(product)
    return harm


def choose_widths(config: Config, bits: int, refined: int = 0) -> dict[str, int]:
    """From 4 bits, matrices are widened while the bytes last, by what they gain for a byte.

    `refined` rows of the table and of the head are stored twice, at the same width.
    """
    matrices = {name: shape for name, shape in config.shapes.items() if len(shape) == 2}
    widths = dict.fromkeys(matrices, bits)
    if bits == 8:
        return widths

    def size(name: str, width: int) -> int:
        shape, is_refined = matrices[name], refined and name in (TABLE, config.head_name)
        shapes = [shape, (refined, shape[1])] if is_refined else [shape]
        return sum(_stored_bytes(part, width) for part in shapes)

    spare = _budget(config, matrices) - sum(size(name, bits) for name in matrices)
    spare -= refined * _ID_BYTES
    harm = _harm(config, _REFINED_SHARE if refined else _UNREFINED_SHARE)
    for wider in (5, 8):
        for name in sorted(matrices, key=lambda name: size(name, bits) / harm[name]):
            if (cost := size(name, wider) - size(name, widths[name])) <= spare:
                widths[name], spare = wider, spare - cost
    return widths
