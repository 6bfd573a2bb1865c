"""Conversions between stored types and computed ones.

Where the hardware has no instruction LLVM would call a library function, so those conversions are
spelled out in integer operations. Every narrowing rounds once, to nearest even.
"""

from llvmlite import ir

from .elements import BF16, F16, F32, F64, I16, I32, U16, U32, Element
from .memory import opaque
from .program import builder, features, tuning
from .values import (
    Value,
    concatenate,
    constant,
    intrinsic,
    is_nan,
    llvm_type,
    maximum,
    minimum,
    where,
)

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000


def convert(value: Value, element: Element) -> Value:
    if value.element == element:
        return value
    if value.element == BF16:
        return convert((value.bits.to(U32) << 16).view(F32), element)
    if value.element == F16:
        return convert(_widen_float16(value), element)
    if element.kind != "half":
        return value.to(element)
    single = _round_to_odd(value) if value.element == F64 else value.to(F32)
    return _narrow_to_bfloat16(single) if element == BF16 else _narrow_to_float16(single)


def _round_to_odd(double: Value) -> Value:
    """float64 to float32 such that a second, narrower rounding is still the correct one."""
    nearest = double.to(F32)
    back = nearest.to(F64)
    truncated = nearest.bits - (abs(back) > abs(double)).to(U32)
    return (truncated | (back != double).to(U32)).view(F32)


def _narrow_to_bfloat16(single: Value) -> Value:
    bits = single.bits
    rounded = bits + (((bits >> 16) & 1) + 0x7FFF)
    # Rounding a NaN could carry into its sign.
    kept = where(is_nan(single), 0x7FC0_0000, rounded)
    return (kept >> 16).to(U16).view(BF16)


def _half_type(value: Value) -> ir.Type:
    return ir.VectorType(ir.HalfType(), value.lanes) if value.lanes else ir.HalfType()


def _widen_float16(half: Value) -> Value:
    if features().converts_float16:
        native = builder().bitcast(half.ir, _half_type(half))
        return Value(builder().fpext(native, llvm_type(F32, half.lanes)), F32, half.lanes)
    bits = half.bits.to(U32)
    magnitude = ((bits & 0x7FFF) << 13).view(I32)
    rebias = (127 - 15) << 23
    normal = magnitude + where(magnitude >= 0x7C00 << 13, constant(2 * rebias, I32), rebias)
    # A subnormal is given the smallest normal's leading one, which is then subtracted.
    subnormal = (magnitude + (rebias + (1 << 23))).view(F32) - 2.0**-14
    widened = where(magnitude < 1 << 23, subnormal.bits, normal.bits)
    return (widened | ((bits & 0x8000) << 16)).view(F32)


def _narrow_to_float16(single: Value) -> Value:
    if features().converts_float16:
        native = builder().fptrunc(single.ir, _half_type(single))
        halves = Value(native, F16, single.lanes).view(F16)
        if tuning().converts_in_registers and single.width >= 8:
            return opaque(halves.view(F32)).view(F16)
        return halves
    magnitude = minimum(abs(single), 65536.0)
    # Adding 2^13 times its own power of two leaves the number's 11 rounded bits in the mantissa.
    power = maximum((magnitude.bits & _INFINITY).view(F32), 2.0**-14).bits
    mantissa = (magnitude + (power + (13 << 23)).view(F32)).bits & 0xFFF
    finite = ((power >> 13) - ((127 - 14) << 10)) + mantissa
    bits = where(is_nan(single), 0x7E00, finite) | ((single.bits & _SIGN) >> 16)
    return bits.to(U16).view(F16)


def split_pairs(value: Value) -> Value:
    """The even lanes, then the odd ones. For 16-bit types, shifts do that and widen too."""
    if value.element == BF16:
        pairs = value.view(U32)
        return concatenate([pairs << 16, pairs & 0xFFFF_0000]).view(F32)
    if value.element == I16:
        pairs = value.view(I32)
        return concatenate([pairs << 16 >> 16, pairs >> 16])
    return value.shuffle([*range(0, value.width, 2), *range(1, value.width, 2)])


def join_pairs(value: Value, element: Element, *, short_nans: bool) -> Value:
    """Undo `split_pairs`, converting to `element`.

    `short_nans` promises that a NaN's low 16 bits are zero, as when every input was bfloat16.
    """
    width = value.width
    if (value.element, element) != (F32, BF16):
        interleaved = value.shuffle(i // 2 + i % 2 * width // 2 for i in range(width))
        return convert(interleaved, element)
    if not short_nans:
        value = where(is_nan(value), float("nan"), value)
    even, odd = value.bits.split(width // 2)

    def blend(low_halves: Value, high_halves: Value) -> Value:
        lanes = (i + i % 2 * width for i in range(width))
        return low_halves.view(U16).shuffle(lanes, high_halves.view(U16))

    # Rounding in 16-bit lanes handles both vectors at once. The carry is 1 above the halfway
    # point, and at it when the kept part is odd.
    kept, dropped = blend(even >> 16, odd), blend(even, odd << 16)
    carry = intrinsic("usub.sat", dropped | (kept & 1), 1) >> 15
    return (kept + carry).view(BF16)
