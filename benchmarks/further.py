"""Goals that compare spinkernels with itself, with a copy, or with the clock.

This module does not import torch, so that it can be run with and without it.
"""

import json
import os
import subprocess
import sys
from functools import partial
from timeit import timeit
from typing import NamedTuple

import ml_dtypes
import numpy as np

import spinkernels as sk

from . import limits
from .timing import best_times, busy_core


class Figure(NamedTuple):
    label: str
    value: float
    #: None for a figure that is only reported.
    goal: float | None
    unit: str = "×"
    at_least: bool = False

    @property
    def met(self):
        return self.value >= self.goal if self.at_least else self.value <= self.goal


def _random(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _with_out(function, x, *arguments):
    return partial(function, x, *arguments, out=np.empty(function(x, *arguments).shape, x.dtype))


def other_dtypes():
    x = _random((128, 4096))
    integers = (x * 1000).astype(np.int16)
    executorch = partial(sk.hadamard_int16, convention="executorch")
    times = best_times(
        {
            "float32": _with_out(sk.hadamard, x),
            "bfloat16": _with_out(sk.hadamard, x.astype(ml_dtypes.bfloat16)),
            "int16": _with_out(sk.hadamard_int16, integers),
            'int16, "executorch"': _with_out(executorch, integers),
            "in cache": limits.int16_in_cache(integers, "default"),
        }
    )
    single, in_cache = times.pop("float32"), times.pop("in cache")
    for name, seconds in times.items():
        yield Figure(f"hadamard 128×4096: {name} over float32", seconds / single, 1.3)
        if name == "int16":
            yield Figure("the same with int16 in cache", in_cache / single, None)


def beyond_the_caches():
    x = _random((4096, 4096))
    times = best_times(
        {
            "copy": limits.plain_copy(2 * x.nbytes),
            "hadamard": _with_out(sk.hadamard, x),
            "layer_norm": _with_out(sk.layer_norm, x, None, x[0].copy(), x[1].copy()),
            "transpose": _with_out(sk.t_copy, x),
            "axis 0": _with_out(sk.hadamard, x, 0),
            "columns": limits.columns_moved(x),
            **{n: _with_out(sk.hadamard, x.reshape(-1, n)) for n in (2, 8, 64, 1 << 24)},
        }
    )
    for name, goal in {"hadamard": 1.25, "layer_norm": 1.25, "transpose": 1.5}.items():
        yield Figure(f"{name} 4096×4096 over a copy", times[name] / times["copy"], goal)
    yield Figure("hadamard 4096×4096: axis 0 over the last", times["axis 0"] / times["hadamard"], 2)
    yield Figure(
        "the same if it only moved the columns", times["columns"] / times["hadamard"], None
    )
    for n in (2, 8, 64, 1 << 24):
        label = f"hadamard of 2^24 elements in rows of {n} over a copy"
        yield Figure(label, times[n] / times["copy"], None)


def other_layouts():
    x, halves = _random((4096, 4096)), np.split(_random((128, 8192)), 2, axis=1)
    narrow = _random((8192, 4096)).astype(ml_dtypes.bfloat16)
    times = best_times(
        {
            "copy": limits.plain_copy(2 * x.nbytes),
            "in place": partial(sk.hadamard, x, out=x),
            "across": _with_out(sk.hadamard, x.reshape(32, -1), 0),
            "channels": _with_out(sk.hadamard, x.reshape(-1, 1024, 4), 1),
            "bfloat16": _with_out(sk.layer_norm, narrow, None, narrow[0].copy(), narrow[1].copy()),
            "halves": _with_out(sk.swiglu, *halves),
            "contiguous": _with_out(sk.swiglu, *(half.copy() for half in halves)),
        }
    )
    for name, label in {
        "in place": "hadamard 4096×4096 in place",
        "across": "hadamard 32×524288 along axis 0",
        "channels": "hadamard 4096×1024×4 along axis 1",
        "bfloat16": "layer_norm bfloat16 8192×4096",
    }.items():
        yield Figure(f"{label} over a copy", times[name] / times["copy"], None)
    label = "swiglu 128×4096: the halves of longer rows over contiguous arrays"
    yield Figure(label, times["halves"] / times["contiguous"], None)


def _on_threads(threads, function):
    def run():
        sk.set_num_threads(threads)
        function()

    return run


def thread_speedups():
    """One thread's time over two threads': at 1024×4096, and at its worst, each with its limit."""

    def contenders(function, x):
        call = _with_out(function, x)
        return {threads: _on_threads(threads, call) for threads in (1, 2)}

    def speedup_and_noise(function, rows):
        calls = contenders(function, _random((rows, 4096)))
        times = best_times({**calls, "again": calls[1]})
        return times[1] / times[2], times[1] / times["again"]

    def speedup_and_limit(function):
        x = _random((1024, 4096))
        # A transform of pairs is a copy with one addition, on our threads and with our stores.
        pairs = _random(((x.size + function(x).size) // 4, 2))
        times = best_times({**contenders(function, x), "moving": contenders(sk.hadamard, pairs)[2]})
        return times[1] / times[2], times[1] / times["moving"]

    functions = {"hadamard": sk.hadamard, "glu": sk.glu, "layer_norm": sk.layer_norm}
    large = {name: speedup_and_limit(function) for name, function in functions.items()}
    sizes = (16, 24, 32, 64, 128, 256)
    small = [speedup_and_noise(f, rows) for f in (*functions.values(), sk.t_copy) for rows in sizes]
    return large, [min(ratios) for ratios in zip(*small, strict=True)]


def speedup_on_one_row():
    """The plan depends on the thread count, so each count has a shape of its own."""
    x, calls = _random((1, 1 << 24)), {}
    for threads, row in (1, x), (2, x[0]):
        sk.set_num_threads(threads)
        calls[threads] = _on_threads(threads, _with_out(sk.hadamard, row))
    times = best_times(calls, rounds=20)
    return times[1] / times[2]


def speedup_beside_a_busy_core():
    """The least, in total time: the best round would leave out the waits for the scheduler."""

    def speedup(rows):
        call, times = _with_out(sk.layer_norm, _random((rows, 4096))), {1: 0, 2: 0}
        call()
        for threads in (1, 2) * 3:
            sk.set_num_threads(threads)
            times[threads] += timeit(call, number=400_000 // rows)
        return times[1] / times[2]

    with busy_core():
        return min(map(speedup, (16, 64, 256, 1024)))


def _in_fresh_process(source):
    # With bytecode cached, as it is in an installed package, but with no kernels kept.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "SPINKERNELS_CACHE": ""}
    command = [sys.executable, "-c", f"import json\n{source}"]
    return json.loads(subprocess.check_output(command, env=environment))


def two_threads():
    for setting, prelude in {
        "without": "",
        "with": "import torch; torch.set_num_threads(2)",
    }.items():
        large, (worst, noise), one_row, crowded = _in_fresh_process(
            f"{prelude}\nfrom benchmarks.further import *\n"
            "figures = *thread_speedups(), speedup_on_one_row(), speedup_beside_a_busy_core()\n"
            "print(json.dumps(figures))"
        )
        for name, (speedup, limit) in large.items():
            label = f"two threads' speed-up, {name} 1024×4096, {setting} torch"
            yield Figure(label, speedup, 1.7, at_least=True)
            yield Figure("the same if they only moved its bytes", limit, None)
        yield Figure(f"two threads' speed-up, hadamard 1×16777216, {setting} torch", one_row, None)
        label = f"two threads' least speed-up, 16 to 256 rows, {setting} torch"
        yield Figure(label, worst, 1, at_least=True)
        yield Figure("the same for one thread against itself", noise, None)
        label = "their least for layer_norm, to 1024 rows, beside a busy core"
        yield Figure(label, crowded, None)


def start_up():
    calls = {
        "hadamard at 4096": "hadamard(x[:4096])",
        "hadamard at 29568 (order 924)": "hadamard(x)",
        "glu": "glu(x)",
        "layer_norm": "layer_norm(x)",
        "transpose": "t_copy(x.reshape(32, -1))",
    }
    imports = []
    for label, call in calls.items():
        source = (
            "import numpy; from time import perf_counter as now\n"
            "x = numpy.ones(29568, 'float32'); start = now()\n"
            f"import spinkernels; loaded = now(); spinkernels.{call}\n"
            "print([loaded - start, now() - loaded])"
        )
        importing, calling = zip(*(_in_fresh_process(source) for _ in range(5)), strict=True)
        imports += importing
        yield Figure(f"first call in a process: {label}", min(calling) * 1e3, 300, " ms")
    yield Figure("import, after NumPy's", min(imports) * 1e3, 100, " ms")


def preparing_a_product():
    source = """
import os
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
import timeit, numpy, spinkernels as sk
weight, x = numpy.random.default_rng(0).standard_normal((2, 4096, 4096), "float32")
def once(function, *arguments, **options):
    return timeit.timeit(lambda: function(*arguments, **options), number=1)
rounding = [once(sk.quantize_weight, weight, hessian=hessian) for hessian in (None, x.T @ x)]
w = sk.quantize_weight(weight[:16])
print(json.dumps(rounding + [once(sk.linear, x[:count], w) for count in (1, 2, 4, 5)]))
"""
    nearest, gptq, first, *others = _in_fresh_process(source)
    yield Figure("quantize_weight 4096×4096 on one core, to nearest", nearest, 2, " s")
    yield Figure("quantize_weight 4096×4096 on one core, by GPTQ", gptq, 30, " s")
    yield Figure("linear's first call, which compiles two kernels", first * 1e3, 600, " ms")
    yield Figure("compiling linear for more tokens, at most", max(others) * 1e3, 300, " ms")


def tensor_overhead():
    import torch

    x = _random((1, 4096))
    tensors = partial(sk.hadamard, torch.from_numpy(x), out=torch.empty(1, 4096))
    times = best_times(
        {
            "tensor": tensors,
            "array": _with_out(sk.hadamard, x),
            "tiny": _with_out(sk.hadamard, x[:, :2].copy()),
        }
    )
    yield Figure("a repeated call's overhead, on arrays", times["tiny"] * 1e6, None, " µs")
    overhead = times["tensor"] - times["array"] + times["tiny"]
    yield Figure("a repeated call's overhead, on tensors", overhead * 1e6, None, " µs")


def training():
    from .training import CASES, speedups

    for name, shape, dtype in CASES:
        case = f"{name} {str(dtype).removeprefix('torch.')} {shape[0]}×{shape[1]}"
        label = f"forward and backward, {case}: speed over stock PyTorch"
        ours, limit = speedups(name, shape, dtype)
        yield Figure(label, ours, 1, at_least=True)
        if ours < 1:
            yield Figure("the same for its bare kernels in a Python function", limit, None)


GROUPS = [
    other_dtypes,
    beyond_the_caches,
    other_layouts,
    two_threads,
    start_up,
    preparing_a_product,
    tensor_overhead,
    training,
]
