"""A loaded model: logits, text and chat."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import platformdirs

from ..ops import checks
from ..ops.arrays import Array, as_array
from ..ops.attention import sixteen_bit_element
from ..ops.weights import QuantizedWeight
from ..runtime.cpus import most_threads_at_once
from ..runtime.kept_code import keep_by_default_in
from ..runtime.threads import get_num_threads
from .cache import Cache, int8_where_safe
from .config import TABLE
from .decoder import Decoder
from .guessing import Guesser, History
from .native import NativeLayers, fused_head, most_tokens
from .nearest import rounded_to_nearest
from .sampling import MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P, Sampler
from .source import Folder, Source, find_folder, open_checkpoint
from .storage import map_compressed
from .tokenizer import Messages, Tokenizer, checked_messages
from .widths import checked_bits

# Native layers take as long to build as several tokens do to run, and callers that overlap need
# their own. So many are kept for each of the latest settings of their room and threads.
_IDLE_LAYERS_KEPT, _SETTINGS_KEPT = 8, 4
# The layers' threads wait for each other's work, so more of them than CPUs only cut it up finer.
_MOST_THREADS = most_threads_at_once()


def load(source: Source, *, bits: int | None = 8, kv_bits: int = 16) -> "Model":
    """The model in a folder, or of this name on the Hugging Face hub.

    An uncompressed one is rounded to nearest at `bits` as it loads, or with None kept in float32.
    `kv_bits=8` halves the cache, except in layers whose keys would not bear it.
    """
    bits = None if bits is None else checked_bits(bits)
    if checks.integer(kv_bits, "kv_bits") not in (8, 16):
        raise ValueError(f"kv_bits must be 16 or 8, not {kv_bits}")
    folder = find_folder(source)
    _keep_kernels()
    if folder.is_compressed:
        return Model(folder, map_compressed(folder), kv_bits)
    with open_checkpoint(folder) as checkpoint:
        if bits is None:
            floats = {name: np.asarray(tensor, np.float32) for name, tensor in checkpoint.items()}
            return Model(folder, floats, kv_bits)
        return Model(folder, rounded_to_nearest(folder.config, checkpoint, bits), kv_bits)


def _keep_kernels() -> None:
    """Compiling takes longer than the rest of a start, and than a small model's short answer."""
    # Without a home folder, platformdirs raises. Its older versions give a relative path.
    with suppress(RuntimeError):
        if (folder := platformdirs.user_cache_path("spinkernels", appauthor=False)).is_absolute():
            keep_by_default_in(str(folder))


class Model:
    """What `load` returns. Threads may share it, each with a cache of its own."""

    def __init__(self, folder: Folder, weights: Mapping[str, Any], kv_bits: int = 16) -> None:
        self._folder, self._config = folder, folder.config
        self._decoder = Decoder(folder.config, weights)
        is_quantized = isinstance(weights[TABLE], QuantizedWeight)
        self._head = fused_head(self._decoder) if is_quantized else None
        # A float32 model is for checking others against, so by default nothing in it is rounded.
        unrounded = sixteen_bit_element() if is_quantized else "float32"
        self._kv_bits, self._elements = kv_bits, [unrounded] * folder.config.layers
        if kv_bits == 8:
            self._elements = int8_where_safe(folder.config, weights, unrounded)
        self._idle_layers: dict[tuple[int, int], deque[NativeLayers]] = {}
        self._history = History()

    def __reduce__(self) -> tuple[Any, ...]:
        """The native sequences hold addresses, so a copy builds its own."""
        return Model, (self._folder, self._decoder.weights, self._kv_bits)

    @property
    def context(self) -> int:
        """The most tokens that a cache can hold."""
        return self._config.context

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return self._decoder.nbytes

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder)

    def encode(self, text: str | Messages, *, special_tokens: bool = True) -> list[int]:
        """The ids that `generate` gives the model for a text, or that `chat` does for messages."""
        special_tokens = checks.flag(special_tokens, "special_tokens")
        if isinstance(text, str):
            return self._tokenizer.encode(text, special_tokens=special_tokens)
        # The template has already spelled out every special token.
        rendered = self._tokenizer.render(checked_messages(text))
        return self._tokenizer.encode(rendered, special_tokens=False)

    def new_cache(self) -> Cache:
        """An empty cache, for `logits`, `generate` and `chat`."""
        return Cache(self._config, self._elements)

    def logits(self, ids: Any, cache: Cache | None = None, *, last_only: bool = False) -> Array:
        """float32 of shape (len(ids), vocabulary), or with `last_only` (1, vocabulary).

        The ids follow those in `cache`, and are appended to it.
        """
        last_only, cache = checks.flag(last_only, "last_only"), self._checked_cache(cache)
        ids, start = self._checked_ids(ids, len(cache)), len(cache)
        cache.hold_back([])
        cache.reserve(start + len(ids))
        logits = np.empty((1 if last_only else len(ids), self._config.vocabulary), np.float32)
        # NumPy's products can round differently for another length, so float32 keeps to one.
        threads = min(get_num_threads(), _MOST_THREADS) if self._head else 1
        longest = most_tokens(self._config, threads)
        try:
            for at in range(0, len(ids), longest):
                chunk = ids[None, at : at + longest]
                with self._layers_for(longest if chunk.size > 1 else 1, threads, cache) as layers:
                    hidden = layers.forward(chunk, cache, start + at, last_only=last_only)
                    hidden = hidden.reshape(-1, self._config.width)
                    if not last_only:
                        layers.write_logits(hidden, logits[at : at + longest])
                    elif at + longest >= len(ids):
                        layers.write_logits(hidden[-1:], logits)
                cache.ids += chunk[0].tolist()
        except BaseException:
            del cache.ids[start:]
            raise
        return logits

    def generate(
        self,
        prompt: str | Sequence[int],
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int | None = TOP_K,
        top_p: float | None = TOP_P,
        seed: int | None = None,
        cache: Cache | None = None,
    ) -> Iterator[str]:
        """Yield the text that continues `prompt`, until an end token or `max_tokens`.

        Temperature 0 takes the likeliest token. Of a `cache`, the part that matches the start of
        the prompt is reused, and the rest is forgotten.
        """
        sampler = Sampler(max_tokens, temperature, top_k, top_p, seed)
        return self._text(prompt, self._checked_cache(cache), sampler, continues=True)

    def chat(
        self,
        messages: Messages,
        *,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int | None = TOP_K,
        top_p: float | None = TOP_P,
        seed: int | None = None,
        cache: Cache | None = None,
    ) -> Iterator[str]:
        """Yield the answer to a list of {"role": ..., "content": ...}. Options are `generate`'s."""
        ids = self.encode(checked_messages(messages))
        sampler = Sampler(max_tokens, temperature, top_k, top_p, seed)
        return self._text(ids, self._checked_cache(cache), sampler, continues=False)

    def _text(
        self, prompt: str | Sequence[int], cache: Cache, sampler: Sampler, *, continues: bool
    ) -> Iterator[str]:
        given = self.encode(prompt) if isinstance(prompt, str) else prompt
        ids = self._checked_ids(given, 0).tolist()
        following = self._continue(ids.copy(), cache, sampler)
        return self._tokenizer.stream(following, after=ids if continues else ())

    def _continue(self, ids: list[int], cache: Cache, sampler: Sampler) -> Iterator[int]:
        guesser, stop = Guesser(ids, self._history), len(ids) + sampler.max_tokens
        # In float32, a token's bits would depend on what it is run with.
        last_guessed = min(stop - 1, self.context) if self._head else 0
        while len(ids) < stop:
            # The last token is always run, for its logits. The rest are compared every time, since
            # the caller may use the cache between two pieces.
            if cache.ids != ids[:-1]:
                pairs = zip(cache.ids, ids[:-1], strict=False)
                del cache.ids[len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) :]
            new, began = ids[len(cache) :], time.perf_counter()
            guesses = guesser.guesses(max(last_guessed - len(ids), 0)) if len(new) == 1 else []
            rows = self.logits(new + guesses, cache, last_only=not guesses)
            cache.hold_back(guesses)
            guesser.record(len(new + guesses), time.perf_counter() - began)
            for row in rows:
                ids.append(sampler(row))
                if ids[-1] in self._tokenizer.end_ids:
                    return
                guesser.add(ids[-1])
                yield ids[-1]
                if not cache.confirm(guesses, ids):
                    break

    def _checked_cache(self, cache: Cache | None) -> Cache:
        if cache is None:
            return self.new_cache()
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from new_cache, not be a {type(cache).__name__}")
        if cache.config is not self._config:
            raise ValueError("the cache belongs to another model")
        return cache

    def _checked_ids(self, given: Any, before: int) -> Array:
        ids, vocabulary = as_array(given, "ids"), self._config.vocabulary
        if ids.size and ids.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers, not {ids.dtype}")
        if ids.ndim != 1:
            raise ValueError(f"ids has shape {ids.shape}; it must be one list of tokens")
        if not ids.size:
            raise ValueError("there are no tokens; give at least one")
        for token in ids.tolist():
            if not 0 <= token < vocabulary:
                raise ValueError(f"the id {token} is outside the vocabulary, 0 to {vocabulary - 1}")
        if before + len(ids) > self.context:
            raise ValueError(
                f"that makes {before + len(ids)} tokens, and the model's context is {self.context}"
            )
        return ids.astype(np.intp)

    @contextmanager
    def _layers_for(
        self, room: int, threads: int, cache: Cache
    ) -> Iterator[Decoder | NativeLayers]:
        """Native layers have their own buffers, so they are out of the table while in use."""
        if self._head is None:
            yield self._decoder
            return
        idle = self._idle_layers.setdefault((room, threads), deque(maxlen=_IDLE_LAYERS_KEPT))
        try:
            layers = idle.pop()
        except IndexError:
            layers = NativeLayers(self._decoder, self._head, cache, room, threads)
            for oldest in list(self._idle_layers)[:-_SETTINGS_KEPT]:
                self._idle_layers.pop(oldest, None)
        yield layers
        idle.append(layers)
