"""The keys and values of the tokens so far."""

import mmap
from typing import NoReturn

import numpy as np

from ..kernels.attention import BLOCK
from ..matrices.conventions import largest_block
from ..ops.arrays import Array
from ..ops.attention import page_of
from .config import Config


class Cache:
    """What `Model.new_cache` returns. `len(cache)` is the number of tokens that it holds.

    It grows with use, and serves one thread at a time.
    """

    def __init__(self, config: Config, element: str, sequences: int = 1) -> None:
        self.config, self.element = config, element
        #: The tokens that it holds. Pages beyond them are ignored, so to forget is to shorten this.
        self.ids: list[int] = []
        #: Queries and keys are rotated in blocks of this length before an int8 cache.
        self.rotation = largest_block(config.head_size, "default") if element == "int8" else None
        self._page_shape = sequences * config.kv_heads, page_of(config.head_size, element).nbytes
        self.pages = [np.empty((0, *self._page_shape), np.uint8)] * config.layers
        self.addresses = np.zeros(config.layers, np.int64)
        self._room = 0

    def __len__(self) -> int:
        return len(self.ids)

    def __copy__(self) -> "Cache":
        """With pages of its own, so that the two can be continued differently."""
        twin = Cache(self.config, self.element, self._page_shape[0] // self.config.kv_heads)
        twin.ids, twin.pages = list(self.ids), list(self.pages)
        twin.reserve(len(self))
        return twin

    def __deepcopy__(self, _: object) -> "Cache":
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cache cannot be pickled; keep its tokens, and run them again")

    def new_pages(self, tokens: int) -> Array:
        """Zeros for one layer. Mapped memory is aligned, and costs nothing until it is written."""
        shape = (-(-tokens // BLOCK), *self._page_shape)
        # Private, or a forked child would write into its parent's.
        memory = mmap.mmap(-1, int(np.prod(shape)), access=mmap.ACCESS_COPY)
        return np.ndarray(shape, np.uint8, memory)

    def reserve(self, tokens: int) -> None:
        if tokens <= self._room:
            return
        room = max(tokens, min(2 * tokens, self.config.context))
        for layer, old in enumerate(self.pages):
            new, used = self.new_pages(room), -(-len(self) // BLOCK)
            new[:used] = old[:used]
            # Forgotten first, so that an interrupt here cannot leave a stale address in use.
            self._room = 0
            self.pages[layer], self.addresses[layer] = new, new.ctypes.data
        self._room = room
