"""Choosing the next token from its logits."""

import math

import numpy as np

from ..ops import checks
from ..ops.arrays import Array

MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P = 512, 0.3, 40, 0.9
_GROUPS_FOR_A_CANDIDATE = 32


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    weights: Array = np.exp(logits - logits.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def draw(logits: Array, rng: np.random.Generator) -> int:
    """An index, with the probability that the logits give it."""
    totals = np.exp(logits - logits.max()).cumsum(dtype=np.float64)
    return int(totals.searchsorted(rng.random() * totals[-1], side="right"))


def _floor_of_largest(logits: Array, count: int) -> float:
    """A value that the `count` largest logits reach, and few others."""
    if count >= len(logits):
        return -math.inf
    # Ranking the largest of each group is several times quicker than ranking them all.
    groups = min(_GROUPS_FOR_A_CANDIDATE * count, len(logits))
    largest = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    return float(np.partition(largest, -count)[-count])


def _ranked(logits: Array, is_candidate: Array) -> Array:
    ids = np.flatnonzero(is_candidate)
    return ids[np.argsort(-logits[ids], stable=True)]


def _likeliest(logits: Array, count: int) -> Array:
    return _ranked(logits, logits >= _floor_of_largest(logits, count))[:count]


def _nucleus(logits: Array, share: float) -> Array:
    """The fewest indices that hold this share of the probability."""
    probabilities = softmax(logits)
    # Together, those below this hold less than 1 - share. Ranking them would outlast a token.
    ids = _ranked(logits, probabilities >= (1 - share) / len(logits))
    return ids[: probabilities[ids].cumsum().searchsorted(share) + 1]


class Sampler:
    """The temperature applies first, then `top_k`, then `top_p`."""

    def __init__(
        self,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        top_k: int | None = TOP_K,
        top_p: float | None = TOP_P,
        seed: int | None = None,
    ) -> None:
        self.max_tokens = checks.integer(max_tokens, "max_tokens")
        self._temperature = checks.real(temperature, "temperature")
        self._top_k = 0 if top_k is None else checks.integer(top_k, "top_k")
        self._top_p = 1 if top_p is None else checks.real(top_p, "top_p")
        if self.max_tokens < 0:
            raise ValueError(f"max_tokens must be 0 or more, not {max_tokens}")
        if not 0 <= self._temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, and finite, not {temperature}")
        if self._top_k < 0:
            raise ValueError(f"top_k must be 0, for no limit, or more, not {top_k}")
        if not 0 < self._top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        self._rng = generator(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ValueError("the model's logits are not finite; its weights may be damaged")
        if self._temperature == 0:
            return best
        ids = _likeliest(logits, self._top_k) if self._top_k else np.arange(len(logits))
        # Any lower would change no choice, and could overflow.
        scaled = (logits[ids].astype(np.float64) - logits[best]) / max(self._temperature, 1e-200)
        if self._top_p < 1:
            kept = _nucleus(scaled, self._top_p)
            ids, scaled = ids[kept], scaled[kept]
        return int(ids[draw(scaled, self._rng)])


def generator(seed: int | None) -> np.random.Generator:
    if seed is not None and checks.integer(seed, "seed") < 0:
        raise ValueError(f"seed must be 0 or more, not {seed}")
    return np.random.default_rng(seed)
