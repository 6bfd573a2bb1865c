"""A result just beyond its input in a page is written in another order, to the same bits."""

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from tests.ops.test_far_rows import far
from tests.support import assert_same_bits, bfloat16, tuned, wide

pytestmark = pytest.mark.usefixtures("every_width")

_PAGE = 4096
#: Ours and the definition, each from the rows and a vector.
FUNCTIONS = {
    "swiglu": (
        lambda x, _, out=None: sk.swiglu(x, x, out=out),
        lambda x, _: reference.swiglu(x, x),
    ),
    "layer_norm": (
        lambda x, vector, out=None: sk.layer_norm(x, None, vector, vector, out=out),
        lambda x, vector: reference.layer_norm(x, vector, vector),
    ),
}


def at_page_offset(like, offset):
    """Zeros, and the memory around them."""
    memory = np.zeros(like.nbytes + 3 * _PAGE, np.uint8)
    start = -memory.ctypes.data % _PAGE + _PAGE + offset
    return np.ndarray(like.shape, like.dtype, memory, start), memory


@pytest.mark.parametrize("streams", [False, True], ids=["near", "far"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_result_just_after_its_input(rng, name, dtype, streams):
    ours, definition = FUNCTIONS[name]
    choices = {"overlaps_half_norms": True, "shortest_paired_norm": 2048}
    if streams:
        choices |= {"streams_from_gates": True, "aligns_half_norms": True}
        choices |= {"shortest_aligned_norm_bytes": 1}
    with far(True) if streams else tuned(), tuned(avoids_aliasing=True, **choices):
        for length in (64, 64 * 7 + 21, 1024, 64 * 43):
            values = rng.standard_normal((5, length)).astype(dtype)
            (x, _), vector = at_page_offset(values, 16), values[0].copy()
            x[...] = values
            expected = ours(x, vector, at_page_offset(x, _PAGE // 2)[0])
            np.testing.assert_allclose(wide(expected), definition(x, vector), 2**-7, 1e-5)
            for offset in (16, 32, 64, 200, 768):
                out, memory = at_page_offset(x, offset)
                assert_same_bits(ours(x, vector, out), expected)
                out[...] = 0
                assert not memory.any()
