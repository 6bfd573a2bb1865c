"""Checking and timing one case."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

import spinkernels as sk

from .limits import plain_copy
from .timing import ROUNDS, best_times

#: A case this close to a plain copy has met its goal, whatever its peers do.
NEAR_A_COPY = 1.25


@dataclass
class Result:
    label: str
    goal: float
    ours: float
    allocating: float
    limits: dict
    peers: dict
    others: dict

    @property
    def ratio(self):
        return min(self.peers.values()) / self.ours

    @property
    def to_copy(self):
        return self.ours / self.limits["copy"]

    @property
    def limit(self):
        """The slowest limit's name, and the ratio that we would have at it."""
        name = max(self.limits, key=self.limits.get)
        return name, min(self.peers.values()) / self.limits[name]

    @property
    def met(self):
        return self.ratio >= self.goal or self.to_copy <= NEAR_A_COPY


def check(name, result, expected, gain=1.0, slack=1.0):
    result = result.values if isinstance(result, sk.Quantized) else result
    itemsize = result.itemsize
    got = result.double().numpy() if isinstance(result, torch.Tensor) else result.astype(np.float64)
    # A half type's rounding, or a few int8 values that round the other way.
    tolerance = slack * (5e-3 if itemsize <= 2 else 1e-6)
    expected = expected.astype(np.float64)
    error = np.linalg.norm(got * gain - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong, by {error:.1e}")


def measure(label, goal, contest, rounds=ROUNDS):
    ours, out = contest.ours, contest.out
    own = {"ours": partial(ours, out), "allocating": partial(ours, None)}
    rivals = contest.peers | contest.others
    for name, function in (own | rivals).items():
        # Peers may round at every step.
        slack = 1 if name in own else 4
        check(f"{label}: {name}", function(), contest.expected, contest.gains.get(name, 1), slack)
    limits = {"copy": plain_copy(contest.moved_bytes)} | contest.limits
    for name, function in limits.items():
        assert function() is not False, f"{label}: the limit '{name}' declined its arrays"
    times = best_times(own | limits | rivals, rounds)
    return Result(
        label,
        goal,
        times["ours"],
        times["allocating"],
        {name: times[name] for name in limits},
        {name: times[name] for name in contest.peers},
        {name: times[name] for name in contest.others},
    )
