"""The model's definition, in plain calls.

It serves float32 models and calibration, and is the oracle that `native` must match bit for bit.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..ops.arrays import Array
from ..ops.attention import attention
from ..ops.gates import swiglu
from ..ops.hadamard import hadamard
from ..ops.linear import linear
from ..ops.norms import rms_norm
from ..ops.weights import QuantizedWeight, read_rows
from .cache import Cache
from .config import DOWN, FINAL_NORM, GATE_UP, OUTPUT, QKV, TABLE, Config, in_layer
from .refinement import REFINED_IDS, refinement_of, refinement_rows


class Decoder:
    """`weights` has the checkpoint's names. A matrix is a float32 array or a `QuantizedWeight`."""

    def __init__(self, config: Config, weights: Mapping[str, Any]) -> None:
        self.config, self.weights = config, weights

    def forward(self, ids: Array, cache: Cache, position: int, *, last_only: bool = False) -> Array:
        """The last hidden states, for `ids` of shape (sequences, tokens) from `position` on.

        `last_only` allows leaving out all tokens' but the last. Only `NativeLayers` gains by that.
        """
        hidden = self.embed(ids)
        for index, pages in enumerate(cache.pages):
            hidden = self.layer(index, hidden, cache, pages, position)
        return hidden

    def embed(self, ids: Array) -> Array:
        table = self.weights[TABLE]
        if not isinstance(table, QuantizedWeight):
            return np.asarray(table[ids], np.float32)
        embedded = read_rows(table, ids.reshape(-1)).reshape(*ids.shape, -1)
        if self.is_refined:
            rows = self.refinement_rows[ids]
            embedded[rows >= 0] += read_rows(self.weights[refinement_of(TABLE)], rows[rows >= 0])
        return embedded

    def layer(self, index: int, hidden: Array, cache: Cache, pages: Array, position: int) -> Array:
        config, (sequences, tokens, _) = self.config, hidden.shape

        def norm(x: Array, name: str) -> Any:
            return rms_norm(x, self.weights[in_layer(index, f"{name}.weight")], config.eps)

        def project(x: Array, names: Sequence[str]) -> list[Array]:
            return self.project(x, [in_layer(index, name) for name in names])

        q, k, v = (
            x.reshape(sequences, tokens, -1, config.head_size)
            for x in project(norm(hidden, "input_layernorm"), QKV)
        )
        if config.norms_heads:
            q, k = norm(q, "self_attn.q_norm"), norm(k, "self_attn.k_norm")
        q, k = (rope(x, *self.angles(position, tokens)) for x in (q, k))
        if block := cache.rotation(index):
            q, k = (hadamard(x, block=block) for x in (q, k))
        attended = attention(q, k, v, pages, position, cache.elements[index], config.windows[index])
        hidden = hidden + project(attended.reshape(sequences, tokens, -1), OUTPUT)[0]

        gated = swiglu(*project(norm(hidden, "post_attention_layernorm"), GATE_UP))
        return hidden + project(gated, DOWN)[0]

    def logits(self, hidden: Array) -> Array:
        normed = rms_norm(hidden, self.weights[FINAL_NORM], self.config.eps)
        logits, *finer = self.project(normed, self.head_products)
        for refinement in finer:
            logits[..., self.refined_ids] += refinement
        return logits

    def write_logits(self, hidden: Array, out: Array) -> None:
        out[...] = self.logits(hidden)

    def project(self, x: Array, names: Sequence[str]) -> list[Array]:
        """The products that share the input `x`."""
        weights = self.weights
        return [_product(x, weights[f"{n}.weight"], weights.get(f"{n}.bias")) for n in names]

    @property
    def is_refined(self) -> bool:
        return REFINED_IDS in self.weights

    @property
    def head_products(self) -> list[str]:
        """The head, and its refinement if it has one."""
        head = self.config.head_name
        names = [head, refinement_of(head)] if self.is_refined else [head]
        return [name.removesuffix(".weight") for name in names]

    @cached_property
    def refined_ids(self) -> Array:
        # After unpickling, the dtype is another object, which would miss the fast path.
        return np.asarray(self.weights[REFINED_IDS]).view(np.int64)

    @cached_property
    def refinement_rows(self) -> Array:
        return refinement_rows(self.config, self.refined_ids)

    @cached_property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def angles(self, position: int, tokens: int) -> tuple[Array, Array]:
        """Rope's cosines and sines, each of shape (tokens, half a head)."""
        positions = np.arange(position, position + tokens, dtype=np.float32)
        angles = positions[:, None] * self.config.frequencies
        return np.cos(angles), np.sin(angles)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    first, second = np.split(x, 2, axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _product(x: Array, weight: Any, bias: Array | None) -> Any:
    if isinstance(weight, QuantizedWeight):
        return linear(x, weight, bias)
    y = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1)
    return y if bias is None else y + bias
