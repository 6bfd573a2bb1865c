"""Python's objects as emitted code sees them, and emitted functions as Python sees them.

An object is its address, as an integer.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from ..simd import memory
from ..simd.elements import I64, POINTER
from ..simd.values import Index, Value, as_value

HEADER_BYTES = object.__basicsize__
_METH_FASTCALL = 0x80


def word(address: Value, index: Index) -> Value:
    return memory.load(address.advance(index, I64), I64)


def type_of(instance: Value) -> Value:
    return word(instance.to(POINTER).advance(HEADER_BYTES), -1)


def length_of(instance: Value) -> Value:
    """Of a tuple."""
    return word(instance.to(POINTER).advance(HEADER_BYTES), 0)


def items_of(instance: Value) -> Value:
    """The address of a tuple's first item."""
    return instance.to(POINTER).advance(tuple.__basicsize__)


def contents_of(instance: Value) -> Value:
    """The address of the first byte in a bytes object."""
    return instance.to(POINTER).advance(bytes.__basicsize__ - 1)


def keep_forever(instance: object) -> None:
    """For an object that native code points into without owning it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance))


def immortal(instance: object) -> Value:
    """An object that emitted code refers to."""
    keep_forever(instance)
    return as_value(id(instance))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin_factory(name: bytes, address: int) -> Callable[[object], Callable[..., Any]]:
    """Makes builtins of `function(bound, arguments, count)`, each with its own `bound` object."""
    definition = _MethodDefinition(name, address, _METH_FASTCALL, None)
    keep_forever(definition)
    pointer = ctypes.c_void_p
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.py_object, pointer)
    create: Any = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda bound: create(ctypes.addressof(definition), bound, None)
