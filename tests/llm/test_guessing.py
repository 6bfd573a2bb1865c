"""Guessed tokens change nothing that a caller can see, and are run only where they pay."""

import copy

import pytest

from spinkernels import llm
from spinkernels.llm.guessing import Guesser, History
from spinkernels.llm.sampling import Sampler
from tests.llm.folders import CONTEXT
from tests.support import assert_same_bits

PROMPT = [10, 11, 12]
OPTIONS = {"temperature": 0.05, "seed": 1}


def one_at_a_time(model, prompt, count, **options):
    ids, sampler = list(prompt), Sampler(**options)
    for _ in range(count):
        ids.append(sampler(model.logits(ids)[-1]))
    assert not set(ids[len(prompt) :]) & set(model._tokenizer.end_ids)
    return ids


@pytest.fixture(scope="module")
def text(model):
    """It fills the context, and goes one token beyond."""
    return one_at_a_time(model, PROMPT, CONTEXT + 1 - len(PROMPT), **OPTIONS)


@pytest.fixture
def runs(model, text, rng, monkeypatch):
    """The size of each run, under guesses of which one in five is wrong."""
    sizes = []

    def guesses(self, most):
        right = text[len(self._ids) :][: min(most, rng.choice([0, 3, 7]))]
        sizes.append(1 + len(right))
        return [token if rng.random() < 0.8 else (token + 1) % 256 for token in right]

    monkeypatch.setattr(Guesser, "guesses", guesses)
    return sizes


def answer(model, cache, max_tokens):
    return model._continue(list(PROMPT), cache, Sampler(max_tokens, **OPTIONS))


@pytest.mark.parametrize("count", [1, 2, 5, 150])
def test_the_answer_and_the_cache_are_those_of_single_tokens(model, text, runs, count):
    ids, cache = list(PROMPT), model.new_cache()
    for token in answer(model, cache, count):
        assert cache.ids == ids
        ids.append(token)
    assert ids == text[: len(PROMPT) + count]
    assert len(runs) <= max(count * 2 // 3, 4)
    assert_same_bits(model.logits([5], cache), model.logits([*ids[:-1], 5])[-1:])


def test_an_answer_goes_on_to_the_very_end_of_the_context(model, text, runs):
    ids = list(PROMPT)
    with pytest.raises(ValueError, match=f"{CONTEXT + 1} tokens"):
        ids.extend(answer(model, model.new_cache(), 500))
    assert ids == text


def test_a_right_guess_of_an_end_token_ends_the_answer(model, text, runs, monkeypatch):
    for end in sorted(set(text[len(PROMPT) : 40]) - set(PROMPT)):
        monkeypatch.setattr(model._tokenizer, "end_ids", {end})
        ids = PROMPT + list(answer(model, cache := model.new_cache(), 100))
        assert ids == cache.ids == text[: text.index(end)]


@pytest.mark.parametrize("use", ["append", "overwrite", "copy", "answer"])
def test_guesses_are_dropped_if_the_cache_is_used_between_pieces(model, text, runs, rng, use):
    ids, cache = list(PROMPT), model.new_cache()
    rival = answer(model, cache, 100)
    for token in answer(model, cache, 100):
        if use == "answer":
            next(rival)
        elif use == "copy":
            assert_same_bits(model.logits([7], copy.copy(cache)), model.logits([*ids, 7])[-1:])
        elif rng.random() < 0.5:
            model.logits([7, 8], cache)
            # Shortened again, it has the ids that it had, but not the guesses' pages.
            if use == "overwrite":
                del cache.ids[-2:]
        ids.append(token)
    assert ids == text[: len(ids)]


def test_a_float32_model_never_guesses(checkpoint, monkeypatch):
    limits = []
    monkeypatch.setattr(Guesser, "guesses", lambda _, most: limits.append(most) or [])
    list(llm.load(checkpoint, bits=None).generate(PROMPT, max_tokens=9, temperature=0))
    assert set(limits) == {0}


def simulate(prompt, following, seconds, history=None):
    """The runs that an answer takes, where a run of each size has these `seconds`."""
    guesser = Guesser(prompt, history or History(compiled_counts={4, 8}))
    sizes, waiting = [], list(following)
    while waiting:
        guesses = guesser.guesses(len(waiting) - 1)
        sizes.append(1 + len(guesses))
        guesser.record(sizes[-1], seconds[sizes[-1]])
        for guess in [*guesses, None]:
            guesser.add(token := waiting.pop(0))
            if token != guess:
                break
    return sizes


CHEAP, DEAR = {1: 0.01, 4: 0.012, 8: 0.016}, {1: 0.01, 4: 0.045, 8: 0.09}


@pytest.mark.parametrize("repeated", [list(range(200)), [1, 2] * 100, [1] * 200])
def test_repeated_text_takes_few_runs(repeated):
    assert len(simulate(repeated[:200], repeated, CHEAP)) < 40


def test_guessing_stops_where_it_does_not_pay(rng):
    repeated, unpredictable = list(range(200)), rng.integers(12, size=900).tolist()
    assert len([size for size in simulate(repeated, repeated, DEAR) if size > 1]) <= 4
    # Finding out costs a little, and so does each run of luck.
    assert sum(map(CHEAP.get, simulate([0], unpredictable, CHEAP))) < 1.02 * 900 * CHEAP[1]
    assert simulate([0], repeated[1:], CHEAP) == [1] * 199


def test_a_frozen_clock_is_no_obstacle():
    repeated = list(range(200))
    assert len(simulate(repeated, repeated, dict.fromkeys(CHEAP, 0.0))) < 40


def test_a_short_answer_compiles_nothing_and_a_later_one_need_not():
    repeated, history = list(range(200)), History()
    assert simulate(repeated, repeated[:20], CHEAP, history) == [1] * 20
    assert 8 in simulate(repeated, repeated, CHEAP, history)
    assert len(simulate(repeated, repeated[:20], CHEAP, history)) < 10


def test_a_short_answer_guesses_where_kernels_are_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("SPINKERNELS_CACHE", str(tmp_path))
    repeated = list(range(200))
    assert len(simulate(repeated, repeated[:20], CHEAP, History())) < 10
    assert simulate([0], repeated[1:], CHEAP, History()) == [1] * 199


def test_short_answers_pay_for_compiling_together():
    repeated, history = list(range(20)), History()
    runs = [len(simulate(repeated, repeated, CHEAP, history)) for _ in range(4)]
    assert runs[0] == 20
    assert runs[-1] < 10


def test_short_answers_find_out_together_that_guessing_does_not_pay(rng):
    prompt, history, seconds = list(range(200)), History(), 0
    for _ in range(50):
        phrases = [token for at in rng.integers(194, size=3) for token in prompt[at : at + 6]]
        seconds += sum(map(DEAR.get, simulate(prompt, phrases, DEAR, history)))
    assert seconds < 1.08 * 50 * len(phrases) * DEAR[1]


def test_guessing_resumes_after_a_time_when_it_was_dear():
    repeated, history = list(range(200)), History()
    simulate(repeated, repeated, DEAR, history)
    runs = [len(simulate(repeated, repeated, CHEAP, history)) for _ in range(3)]
    assert runs[0] == 200
    assert runs[-1] < 40


def test_costs_hold_for_an_answer_whose_tokens_are_quicker():
    repeated, history = list(range(200)), History()
    simulate(repeated, repeated, {size: 10 * time for size, time in CHEAP.items()}, history)
    assert len(simulate(repeated, repeated, CHEAP, history)) < 40


def test_a_model_keeps_one_history_for_all_its_answers(model):
    before = model._history.runs
    for _ in range(2):
        list(answer(model, model.new_cache(), 2))
    assert model._history.runs == before + 4
