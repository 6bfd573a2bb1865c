"""The mappings that hold a model's weights and its cache."""

from itertools import pairwise

import pytest

from spinkernels.llm.memory import room_for_weights, zeros_end_to_end
from spinkernels.weights.packing import packed_layout


def test_weights_of_odd_sizes_get_aligned_arrays_that_do_not_overlap():
    layouts = {"a": packed_layout(3, 64, 4), "b": packed_layout(17, 192, 5)}
    layouts["c"] = packed_layout(5, 64, 8)
    rooms = room_for_weights(layouts)
    for name, layout in layouts.items():
        assert [(x.shape, x.dtype) for x in rooms[name]] == list(layout.values())
    arrays = [x for kind in zip(*rooms.values(), strict=True) for x in kind if x.size]
    assert all(x.ctypes.data % 64 == 0 for x in arrays)
    assert all(x.ctypes.data + x.nbytes <= y.ctypes.data for x, y in pairwise(arrays))


def test_a_lack_of_memory_gives_the_size():
    with pytest.raises(MemoryError, match="needs 2,000,000,000,000 MB more"):
        zeros_end_to_end([10**18] * 2)
