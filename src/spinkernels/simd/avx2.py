"""AVX2's integer instructions, where LLVM does not find them from portable code."""

from .elements import I8, I16, I32, Element
from .program import call_declared
from .values import Value, llvm_type

_VECTOR_BYTES = 32


def _instruction(name: str, result: Element, *operands: Value) -> Value:
    lanes, values = _VECTOR_BYTES // result.size, [operand.ir for operand in operands]
    return Value(call_declared(f"llvm.x86.{name}", llvm_type(result, lanes), values), result, lanes)


def multiply_pairs(a: Value, b: Value) -> Value:
    """From 16 int16 lanes each, the 8 sums of neighbouring products."""
    return _instruction("avx2.pmadd.wd", I32, a, b)


def round_to_int8(floats: Value) -> Value:
    """32 float32 lanes, rounded to nearest even."""
    a, b, c, d = (_instruction("avx.cvt.ps2dq.256", I32, part) for part in floats.split(8))
    halves = _instruction("avx2.packssdw", I16, a, b), _instruction("avx2.packssdw", I16, c, d)
    # Packing works on each half of a vector. LLVM would restore the order after every step.
    packed = _instruction("avx2.packsswb", I8, *halves)
    return packed.view(I32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).view(I8)
