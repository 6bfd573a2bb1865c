"""Seeded damage, for fuzzing readers."""

import copy
import re

ODD_VALUES = [None, True, 0, -1, 1, 3, 2**31, 10**30, 0.5, -1e400, "", "x", [], [[]], {}, {"a": {}}]


def mutated(data, rng):
    """The bytes with one fault: a flipped bit, another digit, a cut, a gap or a repeat."""
    at, size = int(rng.integers(len(data))), int(rng.integers(1, 40))
    digits = [match.start() for match in re.finditer(rb"\d", data[:20_000])]
    digit = int(rng.choice(digits or [at]))
    return [
        data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :],
        data[:digit] + bytes([rng.choice(list(b"0123456789-e."))]) + data[digit + 1 :],
        data[:at],
        data[:at] + data[at + size :],
        data[: at + size] + data[at:],
    ][rng.choice(5, p=[0.35, 0.35, 0.1, 0.1, 0.1])]


def with_odd_value(settings, rng):
    """A copy of nested JSON in which one entry is gone, or is of a surprising kind."""
    place = changed = copy.deepcopy(settings)
    key = list(place)[rng.integers(len(place))]
    while isinstance(place[key], dict) and place[key] and rng.random() < 0.7:
        place = place[key]
        key = list(place)[rng.integers(len(place))]
    if rng.random() < 0.1:
        del place[key]
    else:
        place[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
    return changed
