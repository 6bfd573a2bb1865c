"""Choosing the next token from its logits."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

import numpy as np

from ..ops import checks
from ..ops.arrays import Array
from ..ops.logits import likeliest

MAX_TOKENS, TEMPERATURE, TOP_K, TOP_P = 512, 0.3, 40, 0.9


def draw(logits: Array, rng: np.random.Generator) -> int:
    """An index, with the probability that the logits give it."""
    return _draw(np.exp(logits - logits.max()).cumsum(dtype=np.float64), rng)


def _draw(totals: Array, rng: np.random.Generator) -> int:
    """From running totals of the weights."""
    return int(totals.searchsorted(rng.random() * totals.item(-1), "right"))


def _nucleus(logits: Array, weights: Array, share: float) -> Array:
    """The fewest indices that hold this share of the weight."""
    total = weights.sum()
    # Together, those below this hold less than 1 - share. Ranking them would outlast a token.
    ids: Array = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    ids = ids[(-logits[ids]).argsort(stable=True)]
    return ids[: weights[ids].cumsum().searchsorted(share * total) + 1]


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
        ids, values = likeliest(logits, self._top_k if self._top_k and self._temperature else 1)
        if not math.isfinite(largest := values[0]):
            raise ValueError("the model's logits are not finite; its weights may be damaged")
        if self._temperature == 0:
            return ids[0]
        # Any lower would change no choice, and could overflow.
        temperature = max(self._temperature, 1e-200)
        if self._top_k:
            # On so few values, and from cold caches, Python is quicker than NumPy.
            totals = list(accumulate([math.exp((x - largest) / temperature) for x in values]))
            nucleus = totals[bisect_left(totals, self._top_p * totals[-1])]
            return ids[bisect_right(totals, self._rng.random() * nucleus)]
        weights = np.exp((logits.astype(np.float64) - largest) / temperature)
        kept = _nucleus(logits, weights, self._top_p) if self._top_p < 1 else np.arange(len(logits))
        return int(kept.item(_draw(weights[kept].cumsum(), self._rng)))


def generator(seed: int | None) -> np.random.Generator:
    if seed is not None and checks.integer(seed, "seed") < 0:
        raise ValueError(f"seed must be 0 or more, not {seed}")
    return np.random.default_rng(seed)
