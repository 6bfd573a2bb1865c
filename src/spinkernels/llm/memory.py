"""Memory for what a token reads from end to end: the weights and the cache."""

import errno
import mmap
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from ..ops.arrays import Array, in_huge_pages
from ..runtime.plan import Spec
from ..simd.target import CACHE_LINE
from ..weights.packing import Layout, Packed

_HUGE_PAGE_BYTES = 2 * 1024 * 1024
#: A mapping of this size holds enough huge pages for its two ends not to matter.
LARGE_MAPPING_BYTES = 8 * _HUGE_PAGE_BYTES


def zeros_end_to_end(sizes: Sequence[int]) -> list[Array]:
    """Arrays of so many bytes, in one aligned mapping."""
    total = sum(sizes)
    if _HUGE_PAGE_BYTES // 2 <= total < LARGE_MAPPING_BYTES:
        # Linux aligns only a whole number of them. Otherwise both ends are small pages, and a
        # short prompt spends hundreds of faults on those. A large mapping saves the memory.
        total += -total % _HUGE_PAGE_BYTES
    try:
        # Private, or a forked child would write into its parent's.
        mapping = mmap.mmap(-1, total, access=mmap.ACCESS_COPY)
    except OSError as error:
        if error.errno != errno.ENOMEM:
            raise
        raise MemoryError(f"the model needs {total / 1e6:,.0f} MB more") from None
    memory = np.frombuffer(in_huge_pages(mapping), np.uint8)
    return [memory[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def room_for_weights(layouts: Mapping[str, Layout]) -> dict[str, Packed]:
    """All the codes in the order of `layouts`, and then the scales, as `save` lays them out."""
    specs = [Spec(*layout[part]) for part in Packed._fields for layout in layouts.values()]
    rooms = zeros_end_to_end([spec.nbytes + -spec.nbytes % CACHE_LINE for spec in specs])
    arrays = [np.ndarray(*spec, room) for spec, room in zip(specs, rooms, strict=True)]
    return {name: Packed(*arrays[place :: len(layouts)]) for place, name in enumerate(layouts)}
