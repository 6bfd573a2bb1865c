"""`spinkernels demo`."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import reference
from ..ops.arrays import Array
from ..ops.gates import glu
from ..ops.hadamard import hadamard, hadamard_int16
from ..ops.linear import linear
from ..ops.norms import layer_norm
from ..ops.quantize import dequantize, quantize
from ..ops.rounding import quantize_weight
from ..ops.transpose import t_copy
from .info import machine_facts

_TOKENS, _WIDTH = 128, 4096
# What rounding the tokens to 8 bits may cost.
_PRODUCT_TOLERANCE = 0.015


class _Case(NamedTuple):
    name: str
    x: Array
    kernel: Callable[..., Array]
    expected: Callable[[Array], Array]
    #: The largest relative error that counts as right.
    tolerance: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(arguments: argparse.Namespace) -> int:
    facts, rng = machine_facts(), np.random.default_rng(0)
    print(f"{facts['CPU']}, target {facts['target']}, threads: {facts['threads']}\n")
    print(f"{'kernel':<16}{'input':<18}{'time':>9}{'GB/s':>7}{'copy GB/s':>11}{'error':>9}")
    verdicts = [_show(case) for case in _cases(rng)]
    verdicts += _show_products(rng)
    _show_rotation(rng)
    return 0 if all(verdicts) else 1


def _cases(rng: np.random.Generator) -> list[_Case]:
    hidden = rng.standard_normal((_TOKENS, _WIDTH), np.float32)
    gated = rng.standard_normal((_TOKENS, 2 * _WIDTH), np.float32)
    integers = (hidden * 1000).astype(np.int16)
    exact: Any = {"convention": "executorch"}
    return [
        _Case("hadamard", hidden, hadamard, reference.hadamard, 3e-7),
        _Case(
            "hadamard_int16",
            integers,
            partial(hadamard_int16, **exact),
            partial(reference.hadamard_int16, **exact),
            0,
        ),
        _Case("glu", gated, glu, reference.glu, 3e-7),
        _Case("layer_norm", hidden, layer_norm, reference.layer_norm, 3e-7),
        _Case("transpose", hidden, t_copy, np.transpose, 0),
    ]


def _best_time(function: Callable[[], object], calls: int = 5) -> float:
    return min(timeit.repeat(function, number=calls, repeat=15)) / calls


def _relative_error(got: Array, expected: Array) -> float:
    wide = expected.astype(np.float64)
    return float(np.linalg.norm(got - wide) / np.linalg.norm(wide))


def _show(case: _Case) -> bool:
    out = case.kernel(case.x)
    seconds = _best_time(lambda: case.kernel(case.x, out=out))
    error = _relative_error(out, case.expected(case.x))
    moved = case.x.nbytes + out.nbytes
    source, destination = np.ones((2, moved // 2), np.uint8)
    copy_seconds = _best_time(lambda: np.copyto(destination, source))
    shape = "x".join(map(str, case.x.shape))
    right = error <= case.tolerance
    print(
        f"{case.name:<16}{f'{shape} {case.x.dtype}':<18}{seconds * 1e6:>6.0f} us"
        f"{moved / seconds / 1e9:>7.1f}{moved / copy_seconds / 1e9:>11.1f}{error:>9.0e}"
        f"  {'ok' if right else 'WRONG'}"
    )
    return right


def _show_products(rng: np.random.Generator) -> list[bool]:
    w = quantize_weight(rng.standard_normal((_WIDTH, _WIDTH), np.float32))
    floats, verdicts = dequantize(w), []
    tokens = rng.standard_normal((_TOKENS, _WIDTH), np.float32)
    batches = [tokens[:count] for count in (1, 8, _TOKENS)]
    # Ours come first: NumPy's threads keep spinning after its products.
    times = [_best_time(partial(linear, x, w), 3) for x in batches]
    heading = f"linear, {_WIDTH}x{_WIDTH} at 4 bits"
    print(f"\n{heading:<34}{'time':>9}{'GOP/s':>7}{'float32':>11}{'error':>9}")
    for x, seconds in zip(batches, times, strict=True):
        error = _relative_error(linear(x, w), reference.linear(x, floats))
        float_seconds = _best_time(partial(np.matmul, x, floats.T), 1)
        verdicts.append(error <= _PRODUCT_TOLERANCE)
        print(
            f"{'':<16}{f'{len(x)}x{_WIDTH} {x.dtype}':<18}{seconds * 1e6:>6.0f} us"
            f"{2 * x.size * _WIDTH / seconds / 1e9:>7.0f}{float_seconds * 1e6:>8.0f} us"
            f"{error:>9.0e}  {'ok' if verdicts[-1] else 'WRONG'}"
        )
    return verdicts


def _show_rotation(rng: np.random.Generator) -> None:
    x = rng.standard_normal((_TOKENS, _WIDTH), np.float32)
    x[:, rng.choice(_WIDTH, 4, replace=False)] *= 100
    plain = _relative_error(dequantize(quantize(x)), x)
    rotated = _relative_error(hadamard(dequantize(quantize(hadamard(x))), inverse=True), x)
    print("\nThe copy, on one thread, and float32 are NumPy's. Errors are relative to float64.")
    print("\nint8 error of activations with four outlier channels:")
    print(f"  as they are      {plain:.2%}")
    print(f"  after rotation   {rotated:.2%}  ({plain / rotated:.1f} times smaller)")
