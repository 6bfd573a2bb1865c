"""New sizes cost neither compilations nor memory."""

import gc
import tracemalloc

import pytest

import spinkernels as sk
from spinkernels.ops.plans import current_target, using_target
from spinkernels.runtime import plan
from spinkernels.runtime.compiler import load_kernel
from tests.cases import FUNCTIONS, sample

CALLS = {
    **{name: function.run for name, function in FUNCTIONS.items()},
    "quantize": lambda x: sk.dequantize(sk.quantize(x)),
    "hadamard along axis 0": lambda x: sk.hadamard(x.reshape(x.shape[::-1]), 0),
}


@pytest.fixture
def kernels(monkeypatch):
    """Those that plans ask for. Counting compilations would miss any that another test has had."""
    asked = set()
    monkeypatch.setattr(plan, "load_kernel", lambda *key: asked.add(key) or load_kernel(*key))
    with using_target(current_target()):
        yield asked


def assert_flat(name, rng, kernels, shape_for, sizes_with_own_kernel):
    data = sample(name if name in FUNCTIONS else "glu", rng, 1 << 19)

    def sweep(sizes):
        for size in sizes:
            rows, length = shape_for(size)
            CALLS[name](data[: rows * length].reshape(rows, length))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    sweep([1, 2])
    for size in sizes_with_own_kernel:
        count = len(kernels)
        sweep([size])
        assert len(kernels) <= count + 1
    first = kernels.copy()
    assert first
    tracemalloc.start()
    try:
        # Plans are remembered up to a bound, which the first sweep reaches. It ends with large
        # jobs, as the second does, since their plans take more memory.
        # The caches start empty, so that all they hold is traced.
        with using_target(current_target()):
            before, after = sweep(range(1, 1400)), sweep(range(1400, 2400))
    finally:
        tracemalloc.stop()
    assert kernels == first
    assert after - before < 100_000


@pytest.mark.parametrize("name", CALLS)
def test_a_thousand_batch_sizes(rng, kernels, name):
    # More than a few columns go in strips, and wide rows may have a kernel of their own.
    own = (13, 1024) if name == "hadamard along axis 0" else ()
    assert_flat(name, rng, kernels, lambda size: (size, 128), own)


@pytest.mark.parametrize("name", [n for n in CALLS if "hadamard" not in n and n != "fuse"])
def test_a_thousand_row_lengths(rng, kernels, name):
    # The first rows are short enough for a norm to take them in batches.
    own = [200] if name.endswith("norm") else []
    assert_flat(name, rng, kernels, lambda size: (9, 2 * size), own)
