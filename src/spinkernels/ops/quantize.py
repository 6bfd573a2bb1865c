"""Symmetric quantisation along the last axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from ..kernels.quantize import STORED_AS, Dequantize, FakeQuantizeRows, QuantizeRows
from ..runtime.plan import Problem, Spec
from ..simd.elements import compute_type
from . import checks
from .backends import backend_for
from .declarations import Op, Shape
from .imports import when_imported
from .operation import Operation
from .rows import Step, rows_problem
from .weights import QuantizedWeight, dequantize_weight


@dataclass(frozen=True, eq=False)
class Quantized:
    """Integers and the scales that turn them back into floats."""

    #: int16, int8, or for 4 bits uint8 with the even element in the low nibble.
    values: Any
    #: float32, of shape (..., groups).
    scales: Any
    bits: int
    #: The elements that share a scale, or None for a whole row.
    group: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the floats."""
        *batch, length = self.values.shape
        return (*batch, length * packing(self.bits))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, rows: Any) -> "Quantized":
        """Any index of the leading axes. The last one stays whole, since it shares scales."""
        if len(self.shape) < 2:
            raise TypeError("this Quantized is a single row; dequantize it to index its elements")
        key = rows if isinstance(rows, tuple) else (rows,)
        if any(index is ... for index in key[:-1]) and not _is_whole(key[-1]):
            raise IndexError("the last axis of a Quantized cannot be indexed; dequantize it first")
        # An index that reaches the last axis then has one too many.
        key = key if key and _is_whole(key[-1]) else (*key, slice(None))
        return Quantized(self.values[key], self.scales[key], self.bits, self.group)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError("a Quantized is not an array; dequantize it first")


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)


def _teach_data_loaders(torch_collate: Any) -> None:
    def batched(rows: Sequence[Quantized], **how: Any) -> Quantized:
        if len(formats := {(q.bits, q.group) for q in rows}) > 1:
            raise ValueError(f"a batch needs one (bits, group), and this has {formats}")
        values, scales = torch_collate.collate([(q.values, q.scales) for q in rows], **how)
        return Quantized(values, scales, *formats.pop())

    # This is the table that torch's documentation says to extend.
    getattr(torch_collate, "default_collate_fn_map", {})[Quantized] = batched


def _teach_torch_load(serialization: Any) -> None:
    # A torch too old for this package must still be importable beside it.
    if hasattr(serialization, "add_safe_globals"):
        serialization.add_safe_globals([Quantized])


when_imported("torch.utils.data._utils.collate", _teach_data_loaders)
when_imported("torch.serialization", _teach_torch_load)


def quantize(x: Any, bits: int = 8, *, group: int | None = None) -> Quantized:
    """Round each row of `x`, or each `group` of elements in it, to 16, 8 or 4 bits.

    The scale is max|x| / (2^(bits-1) - 1). It is 0 for zeros, and NaN with a NaN or an infinity.
    """
    if type(x) is not ndarray and (backend := backend_for(x)):
        values, scales = backend.run("quantize", (bits, group), None, x)
    else:
        values, scales = QUANTIZE.call((bits, group), None, x)
    return Quantized(values, scales, int(bits), None if group is None else int(group))


def dequantize(q: Quantized | QuantizedWeight, dtype: Any = "float32") -> Any:
    """The floats that `q` stands for. Those of a weight are in its original basis."""
    if isinstance(q, QuantizedWeight):
        return dequantize_weight(q, dtype)
    if not isinstance(q, Quantized):
        raise TypeError(f"q must be the Quantized that quantize returns, not {type(q).__name__}")
    if type(q.values) is not ndarray and (backend := backend_for(q.values)):
        return backend.run("dequantize", (q.bits, q.group, dtype), None, q.values, q.scales)
    return DEQUANTIZE.call((q.bits, q.group, dtype), None, q.values, q.scales)


def fake_quantize(x: Any, bits: int = 8, *, group: int | None = None, out: Any = None) -> Any:
    """`dequantize(quantize(x, bits, group=group))` in the type of `x`, for training.

    A tensor's gradient passes straight through.
    """
    if type(x) is not ndarray and (backend := backend_for(x)):
        return backend.run("fake_quantize", (bits, group), out, x)
    return FAKE_QUANTIZE.call((bits, group), out, x)


def checked_format(bits: int, group: int | None) -> tuple[int, int | None]:
    """The checks that need no length."""
    bits = checks.integer(bits, "bits")
    if bits not in STORED_AS:
        raise ValueError(f"bits must be 16, 8 or 4, not {bits}")
    group = None if group is None else checks.positive_integer(group, "group")
    if bits == 4 and group and group % 2:
        raise ValueError(f"group must be even for 4 bits, which are packed in pairs, not {group}")
    return bits, group


def packing(bits: int) -> int:
    return 2 if bits == 4 else 1


def quantize_step(shape: tuple[int, ...], bits: int, group: int | None) -> tuple[Step, Spec]:
    """The stage for floats of this shape, and its values."""
    bits, group = checked_format(bits, group)
    length = checks.last_axis(shape)
    if length % (group or 1):
        raise ValueError(f"group={group} does not divide the last axis, of length {length}")
    if length % packing(bits):
        raise ValueError(f"4 bits are packed in pairs, so the last axis must be even, not {length}")
    groups = length // group if group else 1
    scales = Spec((*shape[:-1], groups), checks.FLOAT32)
    values = Spec((*shape[:-1], length // packing(bits)), checks.dtype_of(STORED_AS[bits]))
    arguments = {"group": group or length, "groups": groups}
    return Step(QuantizeRows(bits), arguments, side_outputs={"scales": scales}), values


def _plan_quantize(x: Spec, bits: int, group: int | None) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    step, values = quantize_step(x.shape, bits, group)
    *batch, length = x.shape
    return rows_problem(
        [step],
        [x],
        values,
        rows=math.prod(batch),
        length=length,
        batch_axes=range(len(batch)),
        packing=packing(bits),
    )


def _plan_fake_quantize(x: Spec, bits: int, group: int | None) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    arguments = quantize_step(x.shape, bits, group)[0].arguments
    step = Step(FakeQuantizeRows(int(bits)), arguments)
    *batch, length = x.shape
    axes = range(len(batch))
    return rows_problem([step], [x], x, rows=math.prod(batch), length=length, batch_axes=axes)


def _plan_dequantize(
    values: Spec, scales: Spec, bits: int, group: int | None, dtype: Any
) -> Problem:
    bits, group = checked_format(bits, group)
    length = checks.last_axis(values.shape, "q.values") * packing(bits)
    out = Spec((*values.shape[:-1], length), checks.requested_dtype(dtype))
    step, expected_values = quantize_step(out.shape, bits, group)
    expected = {"values": expected_values, "scales": step.side_outputs["scales"]}
    for (name, wanted), given in zip(expected.items(), (values, scales), strict=True):
        if given.dtype.name != wanted.dtype.name:
            raise TypeError(f"q.{name} has dtype {given.dtype}; {bits} bits need {wanted.dtype}")
        if given.shape != wanted.shape:
            raise ValueError(
                f"q.{name} has shape {given.shape}; with group={group} it must be {wanted.shape}"
            )
    element = checks.element_of(out.dtype)
    return Problem(
        Dequantize(bits, element, compute_type(element)) if out.size else None,
        scales.size,
        expected,
        {"out": out},
        {"length": group or length},
        batched=tuple(expected),
        batch_axes=tuple(range(len(out.shape) - 1)),
    )


QUANTIZE = Operation(_plan_quantize, "x")
FAKE_QUANTIZE = Operation(_plan_fake_quantize, "x")
DEQUANTIZE = Operation(_plan_dequantize, "q.values", "q.scales")


def _dequantize(
    values: Any, scales: Any, bits: int = 8, group: int | None = None, dtype: Any = "float32"
) -> Any:
    """`dequantize`, with the plain arguments that an operator or a C function needs."""
    return dequantize(Quantized(values, scales, bits, group), dtype)


def _quantized_shapes(shape: Shape, bits: int, group: int | None) -> list[Shape]:
    *batch, length = shape
    return [(*batch, length // packing(bits)), (*batch, length // group if group else 1)]


Op(
    quantize,
    QUANTIZE,
    "Symmetric quantisation: x is about values * scales.",
    outputs=("values", "scales"),
    grain=lambda bits, group: group,
    shapes=_quantized_shapes,
)
Op(
    fake_quantize,
    FAKE_QUANTIZE,
    "y = x, rounded as by symmetric quantisation.",
    grain=lambda bits, group: group,
)
Op(
    _dequantize,
    DEQUANTIZE,
    "y = values * scales.",
    grain=lambda bits, group, **_: group and group // packing(bits),
    shapes=lambda shape, bits, **_: [(*shape[:-1], shape[-1] * packing(bits))],
)
