"""Timing contenders against each other on a noisy machine."""

import math
import random
import subprocess
import sys
import time
import timeit
from contextlib import contextmanager

ROUNDS = 60
_ROUND_SECONDS = 0.004


def best_times(contenders, rounds=ROUNDS):
    """Seconds a call for each named function: they take turns, and each keeps its best round."""
    repeats = {}
    for name, function in contenders.items():
        function()
        start = time.perf_counter()
        function()
        repeats[name] = math.ceil(_ROUND_SECONDS / (time.perf_counter() - start))
    best = dict.fromkeys(contenders, math.inf)
    order = random.Random(0)
    for _ in range(rounds):
        # In a new order each round, since what ran before decides what is in the caches.
        for name, function in order.sample(list(contenders.items()), len(contenders)):
            # One call first, so that nobody pays for the cache that the last contender left.
            function()
            best[name] = min(
                best[name], timeit.timeit(function, number=repeats[name]) / repeats[name]
            )
    return best


@contextmanager
def busy_core():
    """Another process spins meanwhile."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def format_time(seconds):
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.3g} µs"


def fastest(functions):
    """A limit must not depend on our own tuning, so each form of it gets a trial."""
    times = best_times({function: function for function in functions}, rounds=5)
    return min(times, key=times.get)
