"""New sizes cost neither compilations nor memory."""

import gc
import tracemalloc

import pytest

import spinkernels as sk
from spinkernels.ops.plans import current_target, using_target
from spinkernels.runtime.compiler import compilation_count
from tests.cases import FUNCTIONS, sample

CALLS = {
    **{name: function.run for name, function in FUNCTIONS.items()},
    "quantize": lambda x: sk.dequantize(sk.quantize(x)),
    "hadamard along axis 0": lambda x: sk.hadamard(x.reshape(x.shape[::-1]), 0),
}


def assert_flat(name, rng, shape_for):
    data = sample(name if name in FUNCTIONS else "glu", rng, 1 << 19)

    def sweep(sizes):
        for size in sizes:
            rows, length = shape_for(size)
            CALLS[name](data[: rows * length].reshape(rows, length))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sweep([1, 2])
    compiled = compilation_count()
    if name == "hadamard along axis 0":
        # Those had a few columns. More go in strips, and wide rows may have a kernel of their own.
        for size in (13, 1024):
            sweep([size])
            assert compilation_count() <= compiled + 1
            compiled = compilation_count()
    tracemalloc.start()
    try:
        # Plans are remembered up to a bound, which the first sweep reaches. It ends with large
        # jobs, as the second does, since their plans take more memory.
        # The caches start empty, so that all they hold is traced.
        with using_target(current_target()):
            before, after = sweep(range(1, 1400)), sweep(range(1400, 2400))
    finally:
        tracemalloc.stop()
    assert compilation_count() == compiled
    assert after - before < 100_000


@pytest.mark.parametrize("name", CALLS)
def test_a_thousand_batch_sizes(rng, name):
    assert_flat(name, rng, lambda size: (size, 128))


@pytest.mark.parametrize("name", [n for n in CALLS if "hadamard" not in n and n != "fuse"])
def test_a_thousand_row_lengths(rng, name):
    assert_flat(name, rng, lambda size: (9, 2 * size))
