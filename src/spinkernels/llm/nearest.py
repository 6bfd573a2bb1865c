"""Rounding a model to nearest, which is quick enough to do each time that it loads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ops.arrays import Array
from ..ops.magnitudes import column_energies
from ..ops.rounding import round_weight
from ..ops.weights import QuantizedWeight
from ..weights.basis import basis_for
from .config import GATE_UP, QKV, Config, in_layer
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
        gains: Array = np.sqrt(np.median(energies) / energies)
    # A matrix of zeros gives NaNs.
    gains[np.isnan(gains)] = 1
    return gains.clip(1, _LARGEST_GAIN).astype(np.float32)
