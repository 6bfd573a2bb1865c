"""Calls, records and atomics: what the launcher and the pool need beyond the kernel language."""

import ctypes
from collections.abc import Sequence

from llvmlite import ir

from ..simd import memory
from ..simd.elements import BOOL, I64, Element
from ..simd.program import Program, builder, program
from ..simd.values import Index, Value, as_value
from .compiler import function_address


def call(function: str | Value, result: Element, *arguments: Index) -> Value:
    """Call a function of Python's C API by name, or any function by its address.

    Where the function returns nothing, `result` is arbitrary and the value must not be used.
    """
    operands = [as_value(argument).ir for argument in arguments]
    types = [operand.type for operand in operands]
    if isinstance(function, str):
        callee = program().declare(function, result.llvm, types)
    else:
        # llvmlite takes the signature from a typed pointer; LLVM reads it as a plain one.
        typed = ir.FunctionType(result.llvm, types).as_pointer()
        callee = builder().inttoptr(function.to(I64).ir, typed)
    return Value(builder().call(callee, operands), result)


def python_imports(source: Program) -> dict[str, int]:
    """The addresses of the C API functions that a program calls."""
    names = (f.name for f in source.module.functions if f.name.startswith("Py"))
    return {name: function_address(getattr(ctypes.pythonapi, name)) for name in names}


class Words:
    """Named 64-bit words at an address. Python lays them out from the same list of names."""

    def __init__(self, address: Value, fields: Sequence[str]) -> None:
        self.address = address
        self._fields = fields

    def at(self, field: str) -> Value:
        return self.address.advance(self._fields.index(field), I64)

    @property
    def end(self) -> Value:
        return self.address.advance(len(self._fields), I64)

    def __getitem__(self, field: str) -> Value:
        return memory.load(self.at(field), I64)

    def __setitem__(self, field: str, value: Index) -> None:
        memory.store(self.at(field), as_value(value).to(I64))

    def atomic_load(self, field: str) -> Value:
        return Value(builder().load_atomic(self.at(field).ir, "seq_cst", 8, typ=I64.llvm), I64)

    def atomic(self, operation: str, field: str, value: Index) -> Value:
        return memory.atomic(operation, self.at(field), value)

    def replace(self, field: str, expected: Index, value: Index) -> Value:
        """Store `value` if the field holds `expected`, and say whether it did."""
        operands = as_value(expected).ir, as_value(value).ir
        outcome = builder().cmpxchg(self.at(field).ir, *operands, "seq_cst")
        return Value(builder().extract_value(outcome, 1), BOOL)
