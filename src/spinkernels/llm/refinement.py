"""A second rounding, of what the first left over, for the rows of the commonest tokens.

A sixteenth of the vocabulary causes half of the error that the table and the head add to English,
and three quarters of what they add to other languages, which are spelled with few tokens.
"""

from typing import Any

import numpy as np

from ..ops.arrays import Array
from ..ops.linear import linear
from ..ops.rounding import round_weight
from ..ops.weights import QuantizedWeight, read_rows
from ..weights.gptq import Feedback
from .config import TABLE, Config

#: The ids of the refined tokens, in ascending order. The table and the head share them.
REFINED_IDS = "refined_ids"
_ONE_TOKEN_IN = 16
# Predictions are summed at one position in this many, and for this many positions at a time.
_STRIDE, _PIECE = 4, 64


def refinement_of(name: str) -> str:
    return name.replace(".weight", ".refinement.weight")


def refined_count(config: Config) -> int:
    return -(-config.vocabulary // _ONE_TOKEN_IN)


def refinement_shapes(config: Config, count: int) -> dict[str, tuple[int, ...]]:
    names = map(refinement_of, (TABLE, config.head_name))
    return dict.fromkeys(names, (count, config.width))


def commonest(
    config: Config, ids: Array, opening: list[int], normed: Array, head: QuantizedWeight
) -> Array:
    """Those of `opening`, and those most often in `ids` or predicted from the head's input."""
    uses = np.bincount(ids.reshape(-1), minlength=config.vocabulary).astype(np.float64)
    uses[opening] = np.inf
    rows = normed.reshape(-1, config.width)[::_STRIDE]
    for at in range(0, len(rows), _PIECE):
        logits = linear(rows[at : at + _PIECE], head)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        uses += _STRIDE / odds.sum(axis=1) @ odds
    return np.sort(np.argsort(-uses, kind="stable")[: refined_count(config)]).astype(np.int64)


def refine(
    matrix: Array, rounded: QuantizedWeight, ids: Array, feedback: Feedback | None
) -> QuantizedWeight:
    """It has the bits and the basis of `rounded`, so that the two share their kernels."""
    left_over = np.asarray(matrix[ids], np.float32) - read_rows(rounded, ids)
    # Subnormals alone would be refused, and no scale could hold their step.
    left_over[abs(left_over) < np.finfo(np.float32).tiny] = 0
    return round_weight(left_over, rounded.bits, rounded.basis, feedback)


def refinement_rows(config: Config, ids: Array) -> Array:
    """For each token, its row in a refinement, or -1."""
    rows = np.full(config.vocabulary, -1, np.int64)
    rows[ids] = np.arange(len(ids))
    return rows


def check_refined_ids(config: Config, ids: Any) -> None:
    is_list = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype == np.int64
    if not is_list or not (np.append(-1, ids) < np.append(ids, config.vocabulary)).all():
        raise ValueError(f"the model is damaged: {REFINED_IDS} is not a rising list of token ids")
