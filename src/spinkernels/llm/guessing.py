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

# The text's end is looked up at these lengths, the longest first.
_ENDINGS = (4, 2)
# The tokens in one run, guesses included. Each count has kernels of its own.
_COUNTS = (4, 8)
_COMPILING_SECONDS = 0.2
_FIRST_CHANCE, _LEARNING_RATE = 0.4, 0.1
# The least of a few times leaves out compiling and noise.
_FEWEST_TIMES, _MOST_TIMES = 2, 4
# Until a count is timed, each guess is taken to add this share of one token's time.
_ASSUMED_COST = 0.1
# A caller's tests may have frozen the clock.
_SHORTEST_SECONDS = 1e-9


@dataclass
class History:
    """Of all of a model's answers, since one alone may be too short to pay for compiling."""

    right_guesses: int = 0
    compiled_counts: set[int] = field(default_factory=set)


class Guesser:
    """For one answer, which it adds to the history."""

    def __init__(self, prompt: Sequence[int], history: History) -> None:
        self._ids: list[int] = []
        #: For each ending, the place of the token that last followed it.
        self._places: dict[tuple[int, ...], int] = {}
        #: For each length of ending, how often lately that token has come again.
        self._chances = dict.fromkeys(_ENDINGS, _FIRST_CHANCE)
        self._history = history
        self._times = {count: deque[float](maxlen=_MOST_TIMES) for count in (1, *_COUNTS)}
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
        if not found or len(self._times[1]) < _FEWEST_TIMES:
            return []
        ending, place = found
        chance, counts = self._chances[ending], [c for c in self._affordable() if c <= most + 1]
        count = max(counts, key=lambda c: sum(chance**n for n in range(c)) / self._seconds(c))
        return list(islice(cycle(self._ids[place : place + count]), count - 1))

    def record(self, count: int, seconds: float) -> None:
        """That a run of so many tokens took so long."""
        if count in self._times:
            self._times[count].append(max(seconds, _SHORTEST_SECONDS))
            self._history.compiled_counts.add(count)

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
        """A count is compiled only once right guesses could have saved as much time."""
        saved = self._history.right_guesses * self._seconds(1)
        paid_for, compiled = math.floor(saved / _COMPILING_SECONDS), self._history.compiled_counts
        return [1, *(c for n, c in enumerate(_COUNTS) if n < paid_for or c in compiled)]

    def _seconds(self, count: int) -> float:
        if len(self._times[count]) >= _FEWEST_TIMES:
            return min(self._times[count])
        return min(self._times[1]) * (1 + _ASSUMED_COST * (count - 1))
