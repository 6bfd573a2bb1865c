"""`linear` beside the other quantised products. Each rounds the same weight in its own format."""

import warnings
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

import spinkernels as sk

from . import limits, peers
from .timing import best_times, format_time

WEIGHTS = [(3072, 576), (2048, 8192), (4096, 4096)]
CASES = [(bits, shape, tokens) for bits in (4, 8) for shape in WEIGHTS for tokens in (1, 8, 128)]
HEADER = ["Case", "Ours", "GOP/s", "Peers", "Ratio", "Over a read", "Over the peak"]
_BLOCK = 32
# Against the float product: the rounding of Gaussian weights and of the tokens, with a margin.
_TOLERANCE = {4: 0.11, 8: 0.04}


@dataclass
class Result:
    label: str
    operations: int
    ours: float
    read: float
    peak: float
    peers: dict

    @property
    def ratio(self):
        return min(self.peers.values()) / self.ours

    def row(self):
        times = sorted(self.peers.items(), key=lambda named: named[1])
        return [
            self.label,
            format_time(self.ours),
            f"{self.operations / self.ours / 1e9:.0f}",
            ", ".join(f"{name} {format_time(seconds)}" for name, seconds in times),
            f"**{self.ratio:.2f}**",
            f"{self.ours / self.read:.2f}",
            f"{self.ours / self.peak:.2f}",
        ]


def label(bits, shape, tokens):
    return f"linear {bits}-bit {shape[0]}×{shape[1]}, {tokens} token{'s' * (tokens > 1)}"


@cache
def _weight(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _in_blocks(weight):
    """Codes from 0 to 15 around 8, and a float scale for each block."""
    blocks = weight.reshape(len(weight), -1, _BLOCK)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1) / -8
    return (np.rint(blocks / scales) + 8).clip(0, 15).astype(np.uint8), scales[..., 0]


def _matmul_nbits(x, weight):
    codes, scales = _in_blocks(weight)
    rows, columns = weight.shape
    return peers.onnx_runtime(
        "MatMulNBits",
        [x],
        np.empty((len(x), rows), np.float32),
        constants=[codes[..., ::2] | codes[..., 1::2] << 4, scales],
        domain="com.microsoft",
        K=columns,
        N=rows,
        bits=4,
        block_size=_BLOCK,
        accuracy_level=4,
    )


def _aten_int4(x, weight, dtype):
    codes, scales = _in_blocks(weight)
    unpacked = torch.from_numpy(codes.reshape(weight.shape).astype(np.int32))
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(unpacked, 1)
    with_zeros = torch.from_numpy(np.stack([scales.T, 0 * scales.T], -1)).contiguous().to(dtype)
    product = torch.ops.aten._weight_int4pack_mm_for_cpu
    return partial(product, torch.from_numpy(x).to(dtype), packed, _BLOCK, with_zeros)


def _dynamic_int8(x, weight):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = torch.from_numpy(weight)
    with warnings.catch_warnings(action="ignore"):
        (quantized,) = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(layer))
    packed = quantized._packed_params._packed_params
    return partial(torch.ops.quantized.linear_dynamic, torch.from_numpy(x), packed, True)


def _peers(bits, x, weight):
    floats = partial(torch.nn.functional.linear, torch.from_numpy(x), torch.from_numpy(weight))
    if bits == 8:
        return {"PyTorch dynamic int8": _dynamic_int8(x, weight), "ATen float32": floats}
    return {
        "ONNX Runtime": _matmul_nbits(x, weight),
        # Its float32 form is several times slower.
        "ATen int4": _aten_int4(x, weight, torch.bfloat16),
        "ATen float32": floats,
    }


def measure(bits, shape, tokens, rounds=20):
    weight, name = _weight(shape), label(bits, shape, tokens)
    x = np.random.default_rng(1).standard_normal((tokens, shape[1]), np.float32)
    w, expected = sk.quantize_weight(weight, bits), x @ weight.T
    contenders = {"ours": partial(sk.linear, x, w, out=np.empty_like(expected))}
    contenders |= _peers(bits, x, weight)
    for contender, function in contenders.items():
        result = torch.as_tensor(function()).float().numpy()
        error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
        if not error <= _TOLERANCE[bits]:
            raise AssertionError(f"{name}: {contender} is wrong, by {error:.1e}")
    contenders["read"] = limits.plain_read(w.packed.codes)
    contenders["peak"] = limits.peak_dots(tokens * weight.size, bits)
    times = best_times(contenders, rounds)
    times["read"] *= w.nbytes / w.packed.codes.nbytes
    own = [times.pop(key) for key in ("ours", "read", "peak")]
    return Result(name, 2 * tokens * weight.size, *own, times)
