"""Rounding a model to nearest, which is quick enough to do each time that it loads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ops.arrays import Array
from ..ops.magnitudes import column_energies
from ..ops.rounding import round_weight
from ..ops.weights import QuantizedWeight
from ..weights.basis import basis_for
from .config import DOWN, GATE_UP, QKV, Config, in_layer
from .memory import room_for_weights
from .widths import choose_widths, layout_for, share_of

_PRODUCTS_AFTER = {"input_layernorm": QKV, "post_attention_layernorm": GATE_UP}
# A column of zeros would ask for an infinite gain. At this one, its input has all but vanished.
_LARGEST_GAIN = 10


def rounded_to_nearest(
    config: Config, checkpoint: Mapping[str, Array], bits: int
) -> dict[str, Any]:
    widths, weights = choose_widths(config, bits), dict[str, Any]()
    rooms = room_for_weights({n: layout_for(config.shapes[n], widths[n]) for n in widths})

    def rounded(name: str, matrix: Array, gains: Array | None = None) -> QuantizedWeight:
        basis = basis_for(matrix.shape[1], rotate=True, seed=0)
        return round_weight(matrix, widths[name], basis, gains=gains, out=rooms[name])

    for index in range(config.layers):
        for norm, products in _PRODUCTS_AFTER.items():
            norm_name, *names = (in_layer(index, f"{name}.weight") for name in (norm, *products))
            matrices = [checkpoint[name] for name in names]
            gains = _column_gains(products, matrices)
            with np.errstate(under="ignore"):
                weights[norm_name] = checkpoint[norm_name] / gains
            for name, matrix in zip(names, matrices, strict=True):
                weights[name] = rounded(name, matrix, gains)
        gate, up, down = (in_layer(index, f"{name}.weight") for name in (*GATE_UP, *DOWN))
        matrix = checkpoint[down]
        gains = _neuron_gains(weights[gate], weights[up], matrix)
        weights[down] = rounded(down, matrix, gains)
        with np.errstate(under="ignore"):
            weights[up].packed.row_scales[:] /= gains
            if (bias := in_layer(index, f"{GATE_UP[1]}.bias")) in checkpoint:
                weights[bias] = checkpoint[bias] / gains
    for name in checkpoint:
        if name not in weights:
            weights[name] = rounded(name, checkpoint[name]) if name in widths else checkpoint[name]
    return weights


def _column_gains(products: Sequence[str], matrices: Sequence[Array]) -> Array:
    """For matrices that share an input, the factors that raise weak columns to the median.

    A weak column mostly meets an outlier of the input, which coarsens the input's rounding and
    multiplies the weights' errors. So the norm before them shrinks that channel by the same factor,
    as in SmoothQuant (Xiao et al., 2022), but with no data. GPTQ gains nothing from it.
    """
    with np.errstate(all="ignore"):
        pairs = zip(map(share_of, products), map(column_energies, matrices), strict=True)
        energies = sum(share * each / each.sum() for share, each in pairs)
        return _moderate(np.sqrt(np.median(energies) / energies))


def _neuron_gains(gate: QuantizedWeight, up: QuantizedWeight, down: Array) -> Array:
    """The factors that raise columns of `down`, and shrink the rows of `up` that feed them.

    A neuron's size is guessed as the product of its two rows' scales. The error is then least if
    its gain is the square root of that over its column's size. GPTQ gains nothing here either.
    """
    with np.errstate(all="ignore"):
        inputs = gate.packed.row_scales.astype(np.float64) * up.packed.row_scales
        columns = np.sqrt(column_energies(down))
        return _moderate(np.sqrt(inputs / np.median(inputs) * (np.median(columns) / columns)))


def _moderate(gains: Array) -> Array:
    # A matrix of zeros gives NaNs.
    gains[np.isnan(gains)] = 1
    return gains.clip(1, _LARGEST_GAIN).astype(np.float32)
