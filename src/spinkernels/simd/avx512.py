"""AVX-512's instructions to split, scale and invert float32, which LLVM does not find by itself.

For an emulated target each is written out in plain IR, which is also its definition, except
that the reciprocal is then exact.
"""

from .elements import F32, I16, I32
from .program import call_declared, target
from .values import Value, clamp, concatenate, intrinsic, is_nan, llvm_type, minimum, where

_LANES = 16
_ROUND_DOWN_QUIETLY, _ROUND_AS_USUAL = 9, 4


def _instruction(name: str, first: Value, second: object) -> Value:
    # Its mask has every lane on, so the third operand is never used.
    operands = [first.ir, second, first.ir, I16.llvm(-1), I32.llvm(_ROUND_AS_USUAL)]
    name = f"llvm.x86.avx512.mask.{name}.ps.512"
    return first.like(call_declared(name, llvm_type(F32, _LANES), operands))


def fraction(x: Value) -> Value:
    """x - floor(x). It is always below 1, and 0 for an infinity."""
    if target().emulated:
        rest = minimum(x - intrinsic("floor", x), 1 - 2.0**-24)
        return where(abs(x) == float("inf"), 0.0, rest)
    mode = I32.llvm(_ROUND_DOWN_QUIETLY)
    return concatenate([_instruction("reduce", part, mode) for part in x.split(_LANES)])


def scaled(x: Value, exponent: Value) -> Value:
    """x·2^floor(exponent), for x near 1. Out of range, it is 0 or infinity."""
    if target().emulated:
        whole = intrinsic("floor", clamp(where(is_nan(exponent), 0.0, exponent), -252, 252)).to(I32)
        first, second = ((part + 127 << 23).view(F32) for part in (whole >> 1, whole + 1 >> 1))
        return where(is_nan(exponent), exponent, x * first * second)
    parts = zip(x.split(_LANES), exponent.split(_LANES), strict=True)
    return concatenate([_instruction("scalef", part, power.ir) for part, power in parts])


def rough_reciprocal(x: Value) -> Value:
    """1/x within 2^-14 of it, and exact for a power of two."""
    if target().emulated:
        return 1.0 / x
    name, result = "llvm.x86.avx512.rcp14.ps.512", llvm_type(F32, _LANES)
    return concatenate(
        [p.like(call_declared(name, result, [p.ir, p.ir, I16.llvm(-1)])) for p in x.split(_LANES)]
    )
