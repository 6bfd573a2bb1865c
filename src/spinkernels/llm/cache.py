"""The keys and values of the tokens so far."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..kernels.attention.pages import BLOCK
from ..matrices.conventions import largest_block
from ..ops.attention import page_of
from .config import Config, in_layer
from .memory import LARGE_MAPPING_BYTES, zeros_end_to_end

# Spare room is modest, since a huge page takes its memory whether it is filled or not.
_GROWTH = 1.25
# In int8, a score errs by about 1/150 of the product of its query's and its key's RMS. Each of
# those is usually about 2, and a layer where the error would pass a tenth is not rounded so far.
_USUAL_RMS, _LARGEST_INT8_PRODUCT = 2, 15


def int8_where_safe(config: Config, weights: Mapping[str, Any], otherwise: str) -> list[str]:
    """Each layer's element. Large biases or norm weights, as in Qwen, would swamp int8 keys."""

    def expected_rms(layer: int, name: str) -> float:
        def largest_rms(part: str) -> float:
            vector = weights.get(in_layer(layer, f"self_attn.{name}_{part}"))
            if vector is None:
                return 0
            heads = vector.reshape(-1, config.head_size)
            return math.sqrt(np.square(heads, dtype=np.float64).mean(axis=1).max())

        if config.norms_heads:
            return largest_rms("norm.weight")
        return math.hypot(_USUAL_RMS, largest_rms("proj.bias"))

    products = (expected_rms(i, "q") * expected_rms(i, "k") for i in range(config.layers))
    return ["int8" if product <= _LARGEST_INT8_PRODUCT else otherwise for product in products]


class Cache:
    """What `Model.new_cache` returns. `len(cache)` is the number of tokens that it holds.

    It grows with use, and serves one thread at a time.
    """

    def __init__(self, config: Config, elements: Sequence[str], sequences: int = 1) -> None:
        self.config = config
        #: What each layer's keys and values are stored as.
        self.elements = elements
        #: The tokens that it holds. Pages beyond them are ignored, so to forget is to shorten this.
        self.ids: list[int] = []
        self._held_back: list[int] = []
        self._sequences = sequences
        self.pages = [np.empty(0, np.uint8)] * config.layers
        self.addresses = np.zeros(config.layers, np.int64)
        self._room = 0

    def __len__(self) -> int:
        return len(self.ids)

    def __copy__(self) -> "Cache":
        """With pages of its own, so that the two can be continued differently."""
        twin = Cache(self.config, self.elements, self._sequences)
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

    def rotation(self, layer: int) -> int | None:
        """Queries and keys are rotated in blocks of this length before they are rounded to int8."""
        is_rotated = self.elements[layer] == "int8"
        return largest_block(self.config.head_size, "default") if is_rotated else None

    def layer_bytes(self, tokens: int) -> list[int]:
        head_size, heads = self.config.head_size, self._sequences * self.config.kv_heads
        sizes = {e: page_of(head_size, e).cache_bytes(tokens, heads) for e in set(self.elements)}
        return [sizes[element] for element in self.elements]

    def reserve(self, tokens: int) -> None:
        if tokens <= self._room:
            return
        wanted = max(tokens, min(int(_GROWTH * tokens), self.config.context))
        used, sizes = self.layer_bytes(len(self)), self.layer_bytes(wanted)
        # With one mapping for all the layers, growing would hold the whole cache twice.
        together = -(-LARGE_MAPPING_BYTES // min(sizes))
        # Forgotten first, so that an interrupt cannot leave a stale address in use.
        self._room = 0
        for first in range(0, len(sizes), together):
            for layer, new in enumerate(zeros_end_to_end(sizes[first : first + together]), first):
                new[: used[layer]] = self.pages[layer][: used[layer]]
                self.pages[layer], self.addresses[layer] = new, new.ctypes.data
        self._room = wanted + -wanted % BLOCK
