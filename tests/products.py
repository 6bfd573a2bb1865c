"""Products whose result is a known integer, so that a kernel can be checked bit for bit."""

import numpy as np

import spinkernels as sk
from spinkernels.weights.basis import Basis
from spinkernels.weights.packing import Packed, Rounded, pack_into, packed_layout


def exact_case(rng, count, rows, columns, bits, *, extreme):
    """float64 tokens and a weight in which every scale is 1, and their product by int64."""
    limit, largest_scale = 1 << bits - 1, {4: 16, 5: 8, 8: 1}[bits]
    if extreme:
        codes = np.resize([-limit, limit - 1], (rows, 1)).repeat(columns, 1)
        scales = np.full((rows, columns // 32), largest_scale)
        x = np.resize([127, -127], (count, 1)).repeat(columns, 1)
    else:
        codes = rng.integers(-limit, limit, (rows, columns))
        scales = rng.integers(1, largest_scale + 1, (rows, columns // 32))
        x = rng.integers(-127, 128, (count, columns))
        x[:, 5] = 127
    packed = Packed(*(np.empty(*spec) for spec in packed_layout(rows, columns, bits).values()))
    rounded = Rounded(codes.astype(np.int8), scales.astype(np.uint8), np.ones(rows, np.float32))
    pack_into(packed, rounded, bits)
    w = sk.QuantizedWeight((rows, columns), bits, Basis(columns, None, 0), packed)
    return x.astype(np.float64), w, (x @ (codes * scales.repeat(32, 1)).T).astype(np.float64)
