"""How well, and how fast, a model predicts a text."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ops.arrays import Array
from .model import Model

#: The text is taken as separate runs of this many tokens.
RUN = 512
_TIMED_PROMPT, _TIMED_TOKENS, _TIMED_ROUNDS = 256, 32, 3
# Cutting a text changes only its last few tokens.
_TOKENS_BEFORE_A_CUT = 256


def first_ids(model: Model, text: str, count: int) -> list[int]:
    """Tokenising takes about 150 bytes of memory for each character, so the rest is left out."""
    wanted = characters = count + _TOKENS_BEFORE_A_CUT
    while True:
        characters *= 4
        ids = model.encode(text[:characters], special_tokens=False)
        if len(ids) >= wanted or characters >= len(text):
            return ids[:count]


def _log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum(dtype=np.float64))  # type: ignore[no-any-return]


def divergences(reference: Array, logits: Array) -> Array:
    """KL(reference ‖ logits) for each row, in nats."""
    pairs = zip(map(_log_softmax, reference), map(_log_softmax, logits), strict=True)
    return np.array([(np.exp(p) * (p - q)).sum() for p, q in pairs])


def runs_of(ids: Sequence[int], length: int = RUN) -> list[Sequence[int]]:
    """A single token predicts nothing, so it is no run."""
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length)]


def _surprises(logits: Array, run: Sequence[int]) -> list[float]:
    return [-_log_softmax(row)[token] for row, token in zip(logits, run[1:], strict=False)]


def quality(model: Model, reference: Model | None, runs: Sequence[Sequence[int]]) -> dict[str, Any]:
    each: dict[str, list[float]] = {}
    for run in runs:
        logits = model.logits(run)
        each.setdefault("perplexity", []).extend(_surprises(logits, run))
        if reference is not None:
            expected = reference.logits(run)
            if expected.shape != logits.shape:
                sizes = f"{logits.shape[1]} and {expected.shape[1]}"
                raise ValueError(f"the models' vocabularies differ, with {sizes} tokens")
            each.setdefault("reference_perplexity", []).extend(_surprises(expected, run))
            each.setdefault("kl", []).extend(divergences(expected, logits))
            each.setdefault("top1_agreement", []).extend(expected.argmax(1) == logits.argmax(1))
    means = {name: np.mean(values) for name, values in each.items()}
    return {name: float(np.exp(x) if "perplexity" in name else x) for name, x in means.items()}


def speed(model: Model, ids: Sequence[int]) -> dict[str, float]:
    """Tokens a second for a prompt, and for single tokens after it: the best of a few rounds."""
    prompt = ids[: min(_TIMED_PROMPT, model.context // 2)]
    following = prompt[:_TIMED_TOKENS]
    rates = []
    for _ in range(_TIMED_ROUNDS):
        cache, start = model.new_cache(), time.perf_counter()
        model.logits(prompt, cache, last_only=True)
        middle = time.perf_counter()
        for token in following:
            model.logits([token], cache)
        end = time.perf_counter()
        rates.append((len(prompt) / (middle - start), len(following) / (end - middle)))
    prompt_rate, rate = np.max(rates, axis=0).tolist()
    return {"prompt_tokens_per_second": prompt_rate, "tokens_per_second": rate}
