"""The instructions that multiply small integers and add neighbouring products.

Each takes whole registers. For an emulated target it is written out in plain IR, which is also its
definition.
"""

import operator
from functools import reduce

from .elements import I8, I16, I32, U8, Element
from .program import call_declared, features, target
from .values import Value, clamp, concatenate, llvm_type

_X86_FAMILIES = {16: "sse2", 32: "avx2", 64: "avx512"}


def _instruction(name: str, result: Element, *operands: Value) -> Value:
    lanes, values = target().lanes(result), [operand.ir for operand in operands]
    return Value(call_declared(f"llvm.{name}", llvm_type(result, lanes), values), result, lanes)


def _sums_of_products(a: Value, b: Value, run: int) -> Value:
    """In int32, over each `run` neighbouring lanes."""
    products = a.to(I32) * b.to(I32)
    parts = (products.shuffle(range(first, products.width, run)) for first in range(run))
    return reduce(operator.add, parts)


def vpdpbusd(totals: Value, unsigned: Value, signed: Value) -> Value:
    """Add four products of uint8 and int8 to each int32. It wraps."""
    if target().emulated:
        return totals + _sums_of_products(unsigned.view(U8), signed.view(I8), 4)
    # Newer versions of LLVM upgrade these operand types to their own.
    name = f"x86.avx512.vpdpbusd.{features().vector_bytes * 8}"
    return _instruction(name, I32, totals, unsigned.view(I32), signed.view(I32))


def vpmaddubsw(unsigned: Value, signed: Value) -> Value:
    """Two products of uint8 and int8 in each int16. It saturates."""
    unsigned, signed = unsigned.view(U8), signed.view(I8)
    if target().emulated:
        return clamp(_sums_of_products(unsigned, signed, 2), -(2**15), 2**15 - 1).to(I16)
    name = "avx512.pmaddubs.w.512" if features().vector_bytes == 64 else "avx2.pmadd.ub.sw"
    return _instruction(f"x86.{name}", I16, unsigned, signed)


def pmaddwd(a: Value, b: Value) -> Value:
    """Two products of int16 in each int32."""
    a, b = a.view(I16), b.view(I16)
    if target().emulated:
        return _sums_of_products(a, b, 2)
    family = _X86_FAMILIES[features().vector_bytes]
    name = "pmaddw.d.512" if family == "avx512" else "pmadd.wd"
    return _instruction(f"x86.{family}.{name}", I32, a, b)


def sdot(totals: Value, a: Value, b: Value) -> Value:
    """Add four products of int8 to each int32."""
    a, b = a.view(I8), b.view(I8)
    if target().emulated:
        return totals + _sums_of_products(a, b, 4)
    return _instruction("aarch64.neon.sdot.v4i32.v16i8", I32, totals, a, b)


def sdot_without_dotprod(totals: Value, a: Value, b: Value) -> Value:
    """`sdot` in four instructions of plain NEON. `b` is never -128, so two products fit int16."""
    a, b = a.view(I8), b.view(I8)
    if target().emulated:
        pairs = _sums_of_products(a, b, 2).to(I16).to(I32)
        return totals + pairs.shuffle(range(0, 8, 2)) + pairs.shuffle(range(1, 8, 2))
    products = (
        _instruction("aarch64.neon.smull.v8i16", I16, *halves)
        for halves in zip(a.split(8), b.split(8), strict=True)
    )
    pairs = _instruction("aarch64.neon.addp.v8i16", I16, *products)
    return totals + _instruction("aarch64.neon.saddlp.v4i32.v8i16", I32, pairs)


def smmla(totals: Value, a: Value, b: Value) -> Value:
    """Add a·bᵀ to a 2 × 2 matrix of int32, where `a` and `b` are 2 × 8 matrices of int8."""
    a, b = a.view(I8), b.view(I8)
    if target().emulated:
        left = concatenate([row for row in a.split(8) for _ in range(2)])
        return totals + _sums_of_products(left, concatenate([b, b]), 8)
    return _instruction("aarch64.neon.smmla.v4i32.v16i8", I32, totals, a, b)
