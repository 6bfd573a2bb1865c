"""The instructions that multiply small integers and add neighbouring products, or unpack them.

Each takes whole registers. For an emulated target it is written out in plain IR, which is also its
definition.
"""

import operator
from functools import reduce

from .elements import I8, I16, I32, U8, Element
from .program import builder, call_declared, features, program, target
from .values import Value, clamp, concatenate, constant, llvm_type, type_suffix

_X86_FAMILIES = {16: "sse2", 32: "avx2", 64: "avx512"}


def _instruction(name: str, result: Element, *operands: Value) -> Value:
    lanes, values = target().lanes(result), [operand.ir for operand in operands]
    return Value(call_declared(f"llvm.{name}", llvm_type(result, lanes), values), result, lanes)


def _sums_of_products(a: Value, b: Value, run: int) -> Value:
    """In int32, over each `run` neighbouring lanes.

    It is a call, since LLVM takes seconds over a tile that holds hundreds of copies of it.
    """
    name, lanes = f"sums_of_{run}_{a.element.name}_{b.element.name}_{a.width}", a.width // run
    function = program().declare(name, llvm_type(I32, lanes), [a.ir.type, b.ir.type])
    if function.is_declaration:
        with program().subroutine(function):
            x, y = (Value(function.args[i], v.element, v.lanes) for i, v in enumerate((a, b)))
            products = x.to(I32) * y.to(I32)
            parts = (products.shuffle(range(first, products.width, run)) for first in range(run))
            builder().ret(reduce(operator.add, parts).ir)
    return Value(builder().call(function, [a.ir, b.ir]), I32, lanes)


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


def vpdpwssd(totals: Value, a: Value, b: Value) -> Value:
    """Add two products of int16 to each int32, which must not overflow."""
    if target().emulated or not features().vnni:
        return totals + pmaddwd(a, b)
    # LLVM would split the form that wraps, but leaves the one that saturates.
    name = f"x86.avx512.vpdpwssds.{features().vector_bytes * 8}"
    return _instruction(name, I32, totals, a.view(I32), b.view(I32))


def sdot(totals: Value, a: Value, b: Value) -> Value:
    """Add four products of int8 to each int32."""
    a, b = a.view(I8), b.view(I8)
    if target().emulated:
        return totals + _sums_of_products(a, b, 4)
    return _instruction("aarch64.neon.sdot.v4i32.v16i8", I32, totals, a, b)


def smull(a: Value, b: Value) -> list[Value]:
    """The products of int8 as int16: those of the lower eight lanes, and of the upper."""
    halves = zip(a.view(I8).split(8), b.view(I8).split(8), strict=True)
    if target().emulated:
        return [x.to(I16) * y.to(I16) for x, y in halves]
    return [_instruction("aarch64.neon.smull.v8i16", I16, *pair) for pair in halves]


def addp(a: Value, b: Value) -> Value:
    """The sums of neighbouring lanes, first of `a` and then of `b`. They wrap."""
    if target().emulated:
        even, odd = (a.shuffle(range(first, 2 * a.width, 2), b) for first in (0, 1))
        return even + odd
    return _instruction(f"aarch64.neon.addp.{type_suffix(a.element, a.lanes)}", a.element, a, b)


def saddlp(a: Value) -> Value:
    """The sums of neighbouring int16, as int32."""
    if target().emulated:
        return addp(*a.to(I32).split(4))
    return _instruction("aarch64.neon.saddlp.v4i32.v8i16", I32, a)


def sri(top: Value, below: Value, kept: int) -> Value:
    """In each byte, the highest `kept` bits of `top`, and then the highest ones of `below`."""
    if target().emulated:
        return top & (0xFF00 >> kept & 0xFF) | below >> kept
    return _instruction("aarch64.neon.vsri.v16i8", U8, top, below, constant(kept, I32))


def sdot_without_dotprod(totals: Value, a: Value, b: Value) -> Value:
    """`sdot` in four instructions of plain NEON. `b` is never -128, so two products fit int16."""
    return totals + saddlp(addp(*smull(a, b)))


def smmla(totals: Value, a: Value, b: Value) -> Value:
    """Add a·bᵀ to a 2 × 2 matrix of int32, where `a` and `b` are 2 × 8 matrices of int8."""
    a, b = a.view(I8), b.view(I8)
    if target().emulated:
        left = concatenate([row for row in a.split(8) for _ in range(2)])
        return totals + _sums_of_products(left, concatenate([b, b]), 8)
    return _instruction("aarch64.neon.smmla.v4i32.v16i8", I32, totals, a, b)
