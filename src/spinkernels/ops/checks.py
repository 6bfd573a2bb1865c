"""Checks of dtypes and options that several functions share."""

import numbers
import operator
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.exceptions import AxisError

from ..simd.elements import BY_NAME, F64, Element

DType: TypeAlias = np.dtype[Any]


class _FloatDtypes(Mapping[str, DType]):
    """By name. ml_dtypes can take a second to import, so that waits until bfloat16 is asked for."""

    _NAMES = ("float16", "bfloat16", "float32", "float64")

    def __getitem__(self, name: str) -> DType:
        if name not in self._NAMES:
            raise KeyError(name)
        return named_dtype(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._NAMES)

    def __len__(self) -> int:
        return len(self._NAMES)


@cache
def named_dtype(name: str) -> DType:
    """One of NumPy's types, or else one of ml_dtypes'."""
    found: DType = np.dtype(getattr(np, name, None) or getattr(import_module("ml_dtypes"), name))
    return found


FLOAT_DTYPES = _FloatDtypes()
FLOAT32, FLOAT64 = FLOAT_DTYPES["float32"], FLOAT_DTYPES["float64"]
_FLOAT_NAMES = "float16, bfloat16, float32 or float64"


def element_of(dtype: DType) -> Element:
    return BY_NAME[dtype.name]


def dtype_of(element: Element) -> DType:
    return named_dtype(element.name)


def float_dtype(dtype: DType, name: str) -> DType:
    """The native float type that an input is taken as. Integers and booleans become float64."""
    if dtype.kind in "biu":
        return dtype_of(F64)
    if dtype.name not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {dtype}; it must be {_FLOAT_NAMES}, an integer or bool")
    return FLOAT_DTYPES[dtype.name]


def requested_dtype(dtype: Any, name: str = "dtype") -> DType:
    """The float type that an option names, as a string, a NumPy type or a torch type."""
    spelling = str(dtype).removeprefix("torch.")
    try:
        is_named = dtype is None or spelling in FLOAT_DTYPES
        return FLOAT_DTYPES[spelling if is_named else np.dtype(dtype).name]
    except (TypeError, ValueError, KeyError, SyntaxError):
        raise TypeError(f"{name} must be {_FLOAT_NAMES}, not {dtype!r}") from None


def integer(value: Any, name: str) -> int:
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, not {value!r}")


def positive_integer(value: Any, name: str) -> int:
    if (number := integer(value, name)) < 1:
        raise ValueError(f"{name} must be at least 1, not {number}")
    return number


def real(value: Any, name: str) -> float:
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def axis_index(axis: Any, rank: int, name: str = "axis") -> int:
    """The axis, counted from the front. A 0-d array has the one axis 0, or -1."""
    index, axes = integer(axis, name), max(rank, 1)
    if not -axes <= index < axes:
        raise AxisError(index, rank, None if name == "axis" else name)
    return index % axes


def last_axis(shape: tuple[int, ...], name: str = "x") -> int:
    """The length of the last axis."""
    if not shape:
        raise ValueError(f"{name} is 0-dimensional; it needs at least one axis")
    return shape[-1]
