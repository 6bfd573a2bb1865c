"""Exports, each with inputs and a check: the table of cases, and a sweep of sizes and dtypes."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import spinkernels as sk
from spinkernels import reference
from spinkernels.export import export_kernel
from tests.cases import FUNCTIONS
from tests.support import (
    FLOATS,
    assert_hadamard_close,
    assert_norm_close,
    assert_same_bits,
    assert_ulps,
    bfloat16,
    unpacked,
    wide,
)

ROWS = 5
STORED_AS = {16: np.int16, 8: np.int8, 4: np.uint8}
_rng = np.random.default_rng(5)


class Export(NamedTuple):
    stages: Any
    size: Any
    dtype: Any
    options: dict
    inputs: list
    #: Arrays with the shapes and dtypes of the outputs.
    results: list
    check: Callable
    rows: int = ROWS

    def export(self, name, directory, **where):
        request = {"size": self.size, "dtype": self.dtype, **self.options, **where}
        return export_kernel(self.stages, name=name, directory=directory, **request)


def normal(dtype, *shape):
    return _rng.standard_normal(shape).astype(dtype)


def signs(length):
    return _rng.choice([-1, 1], length)


def _shape(size):
    return size if isinstance(size, tuple) else (size,)


def hadamard(size, dtype, order=1, **options):
    x = normal(dtype, ROWS, *_shape(size))
    if np.iscomplexobj(x):
        x += 1j * normal(dtype, *x.shape)
    expected, axis = reference.hadamard(x, **options), options.get("axis", -1)
    check = partial(assert_hadamard_close, expected=expected, axis=axis, order=order)
    return Export("hadamard", size, dtype, options, [x], [x], check)


def hadamard_int16(size, convention):
    x = _rng.integers(-32768, 32768, (ROWS, size)).astype(np.int16)
    x[0], x[1], x[2] = 32767, -32768, x[2] // 50
    expected = reference.hadamard_int16(x, convention=convention)

    def check(y):
        assert_same_bits(y, sk.hadamard_int16(x, convention=convention))
        if convention == "executorch":
            assert_same_bits(y, expected)
        else:
            assert np.abs(y - reference.hadamard(x).clip(-32767, 32767)).max() <= 0.51

    return Export("hadamard_int16", size, np.int16, {"convention": convention}, [x], [x], check)


def _gate_check(expected, dtype):
    return partial(assert_ulps, expected=expected, ulps=1 if np.dtype(dtype).itemsize == 2 else 4)


def glu(size, dtype, out_dtype, axis=-1):
    x = normal(dtype, ROWS, *_shape(size))
    expected, options = reference.glu(x, axis), {"out_dtype": out_dtype, "axis": axis}
    check = _gate_check(expected, out_dtype)
    return Export("glu", size, dtype, options, [x], [expected.astype(out_dtype)], check)


def gate(op, size, dtype, **options):
    inputs = [normal(dtype, ROWS, size) for _ in range(2)]
    expected = getattr(reference, op)(*inputs, **options)
    check = _gate_check(expected, dtype)
    if op == "geglu" and np.dtype(dtype).itemsize > 2:
        # The exponent's own rounding grows with the gate's square.
        check = partial(np.testing.assert_allclose, desired=expected, rtol=40 * np.finfo(dtype).eps)
    return Export(op, size, dtype, options, inputs, inputs[:1], check)


def gate_range(dtype):
    """Arm has its own clamp and polynomial, so this covers their whole range."""
    gates = _rng.uniform(-80, 80, (ROWS, 40000)).astype(dtype)
    gates[0, :3] = np.nan, np.inf, -1000
    ups = _rng.uniform(1, 2, gates.shape).astype(dtype)
    check_finite = _gate_check(reference.swiglu(gates, ups).ravel()[3:], dtype)

    def check(y):
        np.testing.assert_array_equal(wide(y[0, :3]), [np.nan, np.inf, 0])
        check_finite(y.ravel()[3:])

    return Export("swiglu", 40000, dtype, {}, [gates, ups], [gates], check)


def norm(op, size, dtype, *, passed, parameter_dtype=None):
    x = normal(dtype, ROWS, size)
    names = ["weight"] if op == "rms_norm" else ["weight", "bias"]
    arrays = {name: normal(parameter_dtype or dtype, size) for name in names}
    options = {"runtime_parameters": names, "parameter_dtype": parameter_dtype}
    inputs = [x, *arrays.values()] if passed else [x]
    check = partial(assert_norm_close, expected=getattr(reference, op)(x, **arrays, eps=1e-3))
    return Export(
        op, size, dtype, {"eps": 1e-3, **(options if passed else arrays)}, inputs, [x], check
    )


def native_layer_norm(dtype):
    x = normal(dtype, ROWS, 3, 11)
    expected = reference.native_layer_norm(x, 2)

    def check(*results):
        for got, wanted in zip(results, expected, strict=True):
            assert_norm_close(got, wanted)

    results, options = [y.astype(dtype) for y in expected], {"normalized_shape": (3, 11)}
    return Export("native_layer_norm", (3, 11), dtype, options, [x], results, check)


def _quantised(size, bits, group):
    values = np.empty((ROWS, size // 2 if bits == 4 else size), STORED_AS[bits])
    return [values, np.empty((ROWS, size // (group or size)), np.float32)]


def quantize(size, dtype, bits, group):
    x = normal(dtype, ROWS, size)
    x[0], x[1, 3] = 0, np.nan

    def check(values, scales):
        expected = reference.quantize(x, bits, group)
        np.testing.assert_array_equal(unpacked(sk.Quantized(values, scales, bits)), expected[0])
        np.testing.assert_array_equal(scales, expected[1])

    options = {"bits": bits, "group": group}
    return Export("quantize", size, dtype, options, [x], _quantised(size, bits, group), check)


def dequantize(size, dtype, bits, group):
    x = normal(dtype, ROWS, size)
    q = sk.quantize(x, bits, group=group)
    check = partial(assert_ulps, expected=reference.dequantize(unpacked(q), q.scales), ulps=0.51)
    options = {"bits": bits, "group": group}
    return Export("dequantize", size, dtype, options, [q.values, q.scales], [x], check)


def transpose(size, dtype, rows=ROWS, order=None):
    shape = (rows, *_shape(size))
    x = np.frombuffer(_rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)
    expected = x.swapaxes(-2, -1) if order is None else x.transpose(order)
    op, options = ("transpose", {}) if order is None else ("permute", {"axes": order})
    check = partial(assert_same_bits, expected=expected)
    return Export(op, size, dtype, options, [x], [expected], check, rows)


def feed_forward(size, dtype, bits, group):
    inputs = [normal(dtype, ROWS, size) for _ in range(2)]
    exact = reference.hadamard(reference.swiglu(*inputs))

    def check(values, scales):
        np.testing.assert_allclose(scales, reference.quantize(exact, bits, group)[1], rtol=2e-6)
        steps = exact / np.repeat(wide(scales), group or size, -1)
        assert np.abs(unpacked(sk.Quantized(values, scales, bits)) - steps).max() <= 0.501

    options, results = {"bits": bits, "group": group}, _quantised(size, bits, group)
    return Export("swiglu+hadamard+quantize", size, dtype, options, inputs, results, check)


def long_chain(dtype):
    x, flips = normal(dtype, ROWS, 192), signs(96)
    weight, bias = normal(np.float32, 96), normal(dtype, 96)
    stages = sk.GLU(), sk.RMSNorm(weight=weight), sk.Hadamard(signs=flips), sk.LayerNorm(bias=bias)
    rotated = reference.hadamard(reference.rms_norm(reference.glu(x), weight), signs=flips)
    check = partial(assert_norm_close, expected=reference.layer_norm(rotated, bias=bias))
    options = {"runtime_parameters": ["weight"]}
    return Export(sk.fuse(*stages), 192, dtype, options, [x, weight], [x[:, :96]], check)


def _float_cases(dtype, other):
    yield "hadamard_4096", hadamard(4096, dtype)
    yield "hadamard_448", hadamard(448, dtype, convention="executorch")
    yield "hadamard_signs", hadamard(96, dtype, signs=signs(96), block=32, inverse=True)
    yield "glu", glu(134, dtype, dtype)
    yield "glu_converting", glu(38, dtype, other)
    yield "swiglu", gate("swiglu", 67, dtype)
    yield "swiglu_range", gate_range(dtype)
    yield "geglu", gate("geglu", 67, dtype)
    yield "geglu_tanh", gate("geglu", 7, dtype, approximate="tanh")
    yield "layer_norm", norm("layer_norm", 203, dtype, passed=True)
    yield "rms_norm", norm("rms_norm", 67, dtype, passed=False)
    yield "native_layer_norm", native_layer_norm(dtype)
    for bits, group in [(16, None), (8, 35), (4, 14)]:
        yield f"quantize_{bits}", quantize(70, dtype, bits, group)
        yield f"dequantize_{bits}", dequantize(70, dtype, bits, group)
    yield "feed_forward", feed_forward(256, dtype, 8, None)


def from_table(case):
    inputs = case.inputs()
    size, results = case.shape[1:], [case.expected(*inputs)]
    return Export(
        case.op, size, inputs[0].dtype, case.keywords, inputs, results, case.check, case.shape[0]
    )


def _all_cases():
    for name, case in FUNCTIONS.items():
        # An export cannot move the axis that counts the rows.
        if name != "transpose_copy":
            yield f"table_{name}", from_table(case)
    for dtype, other in zip(FLOATS, np.roll(FLOATS, -1), strict=True):
        for name, case in _float_cases(dtype, other):
            yield f"{name}_{np.dtype(dtype).name}", case
    for size in (1, 2, 12, 56, 128, 576, 2048, 14336, 1 << 17):
        yield f"hadamard_{size}", hadamard(size, np.float32)
    yield "hadamard_11008", hadamard(11008, np.float32, 172, convention="spinquant")
    yield "hadamard_own_base", hadamard(96, np.float32, base=-sk.hadamard_matrix(12), scale=0.5)
    yield "hadamard_columns", hadamard((64, 37), np.float32, axis=1)
    yield "hadamard_complex", hadamard(64, np.complex64)
    for size in (1, 2, 28, 128, 448, 4096, 14336, 1 << 15, 1 << 17):
        yield f"int16_executorch_{size}", hadamard_int16(size, "executorch")
    for size in (32, 576, 4096):
        yield f"int16_nearest_{size}", hadamard_int16(size, "default")
    yield "glu_long", glu(10002, np.float32, np.float32)
    yield "glu_axis", glu((6, 9), np.float32, np.float32, axis=1)
    yield "layer_norm_stored", norm("layer_norm", 5000, np.float32, passed=False)
    yield "layer_norm_in_pairs", norm("layer_norm", 2560, np.float32, passed=True)
    yield "rms_norm_mixed", norm("rms_norm", 64, bfloat16, passed=True, parameter_dtype="float32")
    yield "feed_forward_4", feed_forward(1536, np.float32, 4, 32)
    yield "long_chain", long_chain(np.float16)
    for dtype in (np.uint8, np.float16, np.float32, np.int64, np.complex128):
        yield f"transposes_{np.dtype(dtype).name}", transpose((70, 37), dtype)
        yield f"matrix_{np.dtype(dtype).name}", transpose(131, dtype, rows=141)
    for size, rows in [(1, 70000), (3, 2000), (40, 1), (40, 3), (40, 9), (40, 16), (2000, 3)]:
        yield f"matrix_{rows}_by_{size}", transpose(size, np.float32, rows)
    for rows in (3, 15, 16, 150):
        yield f"matrix_{rows}_by_1024", transpose(1024, np.float32, rows)
    yield "image", transpose((3, 40, 41), np.uint8, order=(0, 2, 3, 1))
    yield "six_bands", transpose((6, 9, 11), np.uint8, order=(0, 2, 3, 1))
    for rows in (66, 67, 6000):
        yield f"bytes_{rows}_by_6", transpose(6, np.uint8, rows)
    yield "heads", transpose((9, 4, 16), bfloat16, order=(0, 2, 1, 3))


@cache
def cases():
    return dict(_all_cases())
