"""The keys and values of the tokens so far."""

import mmap
from typing import NoReturn

import numpy as np

from ..kernels.attention.pages import BLOCK
from ..matrices.conventions import largest_block
from ..ops.arrays import Array, in_huge_pages
from ..ops.attention import page_of
from .config import Config

# Spare room is modest, since a huge page takes its memory whether it is filled or not.
_GROWTH = 1.25
# Layers share a mapping until it holds several huge pages. With one for all, growing would hold
# the whole cache twice.
_MAPPING_BYTES = 16 * 1024 * 1024
_HUGE_PAGE_BYTES = 2 * 1024 * 1024


class Cache:
    """What `Model.new_cache` returns. `len(cache)` is the number of tokens that it holds.

    It grows with use, and serves one thread at a time.
    """

    def __init__(self, config: Config, element: str, sequences: int = 1) -> None:
        self.config, self.element = config, element
        #: The tokens that it holds. Pages beyond them are ignored, so to forget is to shorten this.
        self.ids: list[int] = []
        self._held_back: list[int] = []
        #: Queries and keys are rotated in blocks of this length before an int8 cache.
        self.rotation = largest_block(config.head_size, "default") if element == "int8" else None
        self._sequences = sequences
        self.pages = [np.empty(0, np.uint8)] * config.layers
        self.addresses = np.zeros(config.layers, np.int64)
        self._room = 0

    def __len__(self) -> int:
        return len(self.ids)

    def __copy__(self) -> "Cache":
        """With pages of its own, so that the two can be continued differently."""
        twin = Cache(self.config, self.element, self._sequences)
        twin.ids, twin.pages = list(self.ids), list(self.pages)
        twin.reserve(len(self))
        return twin

    def __deepcopy__(self, _: object) -> "Cache":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache cannot be pickled; keep its tokens, and run them again")

    def hold_back(self, guesses: list[int]) -> None:
        """Its last tokens are only these guesses, so they do not count until they are confirmed."""
        self._held_back = guesses
        del self.ids[len(self) - len(guesses) :]

    def confirm(self, guesses: list[int], ids: list[int]) -> bool:
        """Count the first guess, if that gives `ids` and nothing else has run since."""
        is_right = self._held_back is guesses and guesses[:1] == ids[-1:] and self.ids == ids[:-1]
        if is_right:
            self.ids.append(guesses.pop(0))
        return is_right

    def layer_bytes(self, tokens: int) -> int:
        page = page_of(self.config.head_size, self.element)
        return page.cache_bytes(tokens, self._sequences * self.config.kv_heads)

    def new_pages(self, layers: int, tokens: int) -> list[Array]:
        """Zeros for each layer, in one aligned mapping."""
        size = self.layer_bytes(tokens)
        total = layers * size
        if _HUGE_PAGE_BYTES // 2 <= total < _MAPPING_BYTES:
            # Linux aligns only a whole number of them. Otherwise both ends are small pages, and a
            # short prompt spends hundreds of faults on those. A large cache saves the memory.
            total += -total % _HUGE_PAGE_BYTES
        # Private, or a forked child would write into its parent's.
        memory = in_huge_pages(mmap.mmap(-1, total, access=mmap.ACCESS_COPY))
        return list(np.ndarray((layers, size), np.uint8, memory))

    def reserve(self, tokens: int) -> None:
        if tokens <= self._room:
            return
        wanted = max(tokens, min(int(_GROWTH * tokens), self.config.context))
        used, layers = self.layer_bytes(len(self)), self.config.layers
        together = -(-_MAPPING_BYTES // self.layer_bytes(wanted))
        # Forgotten first, so that an interrupt cannot leave a stale address in use.
        self._room = 0
        for first in range(0, layers, together):
            mapped = self.new_pages(min(together, layers - first), wanted)
            for layer, new in enumerate(mapped, first):
                new[:used] = self.pages[layer][:used]
                self.pages[layer], self.addresses[layer] = new, new.ctypes.data
        self._room = wanted + -wanted % BLOCK
