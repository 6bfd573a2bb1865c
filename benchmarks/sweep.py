"""Shapes that the table does not list, to find any cliff where a peer wins."""

import itertools

import numpy as np

from . import cases
from .cases import bf16, f32
from .measure import measure

_BATCHES = (1, 7, 100, 1500)


def _contests():
    for rows, length in itertools.product(_BATCHES, [2, 16, 64, 96, 256, 896, 1024, 2880, 16384]):
        yield cases.hadamard, (rows, length), f32, {}
    for shape in [(1, 1 << 16), (1, 1 << 20), (1, 1 << 24), (100_000, 4), (20_000, 28), (8, 29568)]:
        yield cases.hadamard, shape, f32, {}
    plain = {"programs": False}
    for build, dtype in itertools.product([cases.glu, cases.layer_norm], [f32, bf16]):
        for shape in itertools.product(_BATCHES, [4, 30, 64, 200, 1000, 11008]):
            yield build, shape, dtype, plain
    for shape in itertools.product([2, 3, 12, 64, 100, 1000, 2048], repeat=2):
        yield cases.transpose, shape, f32, plain
    for shape in [(100_000, 3), (3, 100_000), (100_000, 12), (12, 100_000), (1025, 1023)]:
        yield cases.transpose, shape, f32, plain
    for dtype, channels in itertools.product([np.int8, np.float16, f32], [4, 5, 8, 15, 24]):
        for shape in [(65_536, channels), (channels, 65_536), (5000, channels), (channels, 5000)]:
            yield cases.transpose, shape, dtype, plain
    # Tokens by a model's width, where the rows of one array or of both compete for cache sets.
    for shape in itertools.product([197, 512, 1000, 1536], [576, 768, 1536, 4096]):
        yield cases.transpose, shape, f32, plain
    # Beyond the caches, where other kernels and other stores take over.
    for build, dtype in itertools.product([cases.glu, cases.layer_norm], [f32, bf16]):
        for shape in [(8192, 1536), (1024, 11008)]:
            yield build, shape, dtype, plain
    yield cases.hadamard, (2048, 4096), f32, {}
    yield cases.transpose, (3001, 3003), f32, plain
    yield cases.transpose, (2048, 32, 128), f32, {"axes": (1, 0, 2), **plain}
    # Weights in half precision and in bytes, whose transposed rows share one cache set.
    for dtype, shape in itertools.product([np.int8, np.float16], [(4096, 576), (2048, 2048)]):
        yield cases.transpose, shape, dtype, plain
    # Very short axes.
    for axes in [(0, 1, 3, 2), (1, 3, 0, 2)]:
        yield cases.transpose, (32, 512, 7, 7), np.float16, {"axes": axes, **plain}
    yield cases.glu, (10_000, 2), f32, plain
    # Attention's heads, whose rows compete for cache sets.
    for shape in [(128, 32, 64), (2048, 32, 64), (32, 1024, 64)]:
        yield cases.transpose, shape, np.float16, {"axes": (1, 0, 2), **plain}
    for shape, axes in itertools.product(
        [(5000, 3, 3), (500, 20, 8), (16, 300, 64)], [(0, 2, 1), (1, 0, 2), (2, 1, 0), (2, 0, 1)]
    ):
        yield cases.transpose, shape, f32, {"axes": axes, **plain}


def sweep(pattern):
    for build, shape, dtype, options in _contests():
        label = cases.Case(build, shape, dtype, 1, options.get("axes")).label
        if pattern.search(label):
            yield measure(label, 1, build(shape, dtype, **options), rounds=7)
