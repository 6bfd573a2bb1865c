"""Guessing an answer's next tokens from the text so far (prompt lookup; Saxena, 2023).

One token is bound by reading the weights, so a few take little longer. Where the text repeats
itself, what followed last time is run along with the newest token. A guess counts only if the
sampler then picks it, so everything here changes the time alone.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice

from ..runtime.kept_code import keeps_code

# The text's end is looked up at these lengths, the longest first.
_ENDINGS = (4, 2)
# The tokens in one run, guesses included. Each count has kernels of its own.
_COUNTS = (4, 8)
# What a count's first run adds. Kept kernels are compiled once ever, and otherwise only loaded.
_COMPILING_SECONDS, _LOADING_SECONDS = 0.2, 0.01
_FIRST_CHANCE, _LEARNING_RATE = 0.4, 0.1
# The least of a few times leaves out compiling and noise.
_FEWEST_TIMES, _MOST_TIMES = 2, 4
# Until a count is timed, each guess is taken to add this share of one token's time.
_ASSUMED_COST = 0.1
# A count that seems dear is never run, so costs are forgotten after so many runs, and found again.
_RUNS_REMEMBERED = 500
# A caller's tests may have frozen the clock.
_SHORTEST_SECONDS = 1e-9


@dataclass
class History:
    """Of all of a model's answers, since one may be too short to pay for compiling or timing."""

    runs: int = 0
    right_guesses: int = 0
    compiled_counts: set[int] = field(default_factory=set)
    #: Each count's latest times over that of one token, which itself varies with the context.
    costs: dict[int, tuple[float, ...]] = field(default_factory=dict)


class Guesser:
    """For one answer, which it adds to the history."""

    def __init__(self, prompt: Sequence[int], history: History) -> None:
        self._ids: list[int] = []
        #: For each ending, the place of the token that last followed it.
        self._places: dict[tuple[int, ...], int] = {}
        #: For each length of ending, how often lately that token has come again.
        self._chances = dict.fromkeys(_ENDINGS, _FIRST_CHANCE)
        self._history = history
        self._setup_seconds = _LOADING_SECONDS if keeps_code() else _COMPILING_SECONDS
        self._token_seconds = deque[float](maxlen=_MOST_TIMES)
        for token in prompt:
            self._remember(token)

    def add(self, token: int) -> None:
        """The answer's next token. It scores the first guess, whether or not that was run."""
        if found := self._look_up():
            ending, place = found
            is_right = self._ids[place] == token
            self._chances[ending] += _LEARNING_RATE * (is_right - self._chances[ending])
            self._history.right_guesses += is_right
        self._remember(token)

    def guesses(self, most: int) -> list[int]:
        """As many as are expected to give the most tokens a second. That is often none."""
        found = self._look_up()
        if not found or len(self._token_seconds) < _FEWEST_TIMES:
            return []
        ending, place = found
        chance, counts = self._chances[ending], [c for c in self._affordable() if c <= most + 1]
        count = max(counts, key=lambda c: sum(chance**n for n in range(c)) / self._cost(c))
        return list(islice(cycle(self._ids[place : place + count]), count - 1))

    def record(self, count: int, seconds: float) -> None:
        """That a run of so many tokens took so long."""
        history, seconds = self._history, max(seconds, _SHORTEST_SECONDS)
        history.runs += 1
        if history.runs % _RUNS_REMEMBERED == 0:
            history.costs.clear()
        if count == 1:
            self._token_seconds.append(seconds)
        # A prompt may have such a count, but comes before any token is timed.
        elif count in _COUNTS and self._token_seconds:
            costs = *history.costs.get(count, ()), seconds / min(self._token_seconds)
            history.costs[count] = costs[-_MOST_TIMES:]
            history.compiled_counts.add(count)

    def _remember(self, token: int) -> None:
        for ending in _ENDINGS:
            self._places[tuple(self._ids[-ending:])] = len(self._ids)
        self._ids.append(token)

    def _look_up(self) -> tuple[int, int] | None:
        for ending in _ENDINGS:
            if (place := self._places.get(tuple(self._ids[-ending:]))) is not None:
                return ending, place
        return None

    def _affordable(self) -> list[int]:
        """A count is set up only once right guesses could have saved as much time."""
        saved = self._history.right_guesses * min(self._token_seconds)
        paid_for, compiled = math.floor(saved / self._setup_seconds), self._history.compiled_counts
        return [1, *(c for n, c in enumerate(_COUNTS) if n < paid_for or c in compiled)]

    def _cost(self, count: int) -> float:
        costs = self._history.costs.get(count, ())
        return min(costs) if len(costs) >= _FEWEST_TIMES else 1 + _ASSUMED_COST * (count - 1)
