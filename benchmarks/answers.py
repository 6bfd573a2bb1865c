"""Whole answers of `chat`, with and without guessed tokens."""

import inspect
import textwrap
import time
from contextlib import nullcontext
from unittest import mock

from spinkernels.llm.guessing import Guesser

_TOKENS, _SEEDS = 200, range(3)


def prompts(text):
    """From one whose answer has little to repeat, to one whose answer is mostly a copy."""
    return {
        "Story": "Write a story about a night train.",
        "Program": "Write a Python class for a queue, and tests for it.",
        "Summary": f"Summarise this text.\n\n{text[-2000:]}",
        "Edit": f"Add type annotations to this function.\n\n{inspect.getsource(textwrap.indent)}",
    }


def _no_guesses(*_):
    return []


def _answer(model, messages, seed, cache):
    """Its text, and the time after its first piece."""
    pieces = model.chat(messages, max_tokens=_TOKENS, seed=seed, cache=cache)
    first, began = next(pieces), time.perf_counter()
    return first + "".join(pieces), time.perf_counter() - began


def speed_up(model, prompt):
    """Over all the seeds' answers, which must be the same either way."""
    messages, cache = [{"role": "user", "content": prompt}], model.new_cache()
    never = mock.patch.object(Guesser, "guesses", _no_guesses)
    plain = guessing = 0
    for seed in _SEEDS:
        turns = []
        for way in (never, nullcontext()) * 2:
            with way:
                turns.append(_answer(model, messages, seed, cache))
        texts, seconds = zip(*turns, strict=True)
        if len(set(texts)) > 1:
            raise AssertionError("guessing changed an answer")
        plain, guessing = plain + min(seconds[::2]), guessing + min(seconds[1::2])
    return plain / guessing
