"""The element types of the kernel language."""

from typing import Literal, NamedTuple

from llvmlite import ir


class Element(NamedTuple):
    """What one lane of a vector, or one item of a row, holds.

    The two "half" types exist only in memory: they are loaded as integers and widened.
    """

    name: str
    kind: Literal["float", "half", "int", "uint", "pointer"]
    bits: int

    @property
    def size(self) -> int:
        return self.bits // 8

    @property
    def llvm(self) -> ir.Type:
        if self.kind == "float":
            return ir.FloatType() if self.bits == 32 else ir.DoubleType()
        return ir.PointerType() if self.kind == "pointer" else ir.IntType(self.bits)


BOOL = Element("bool", "uint", 1)
I8 = Element("int8", "int", 8)
I16 = Element("int16", "int", 16)
I32 = Element("int32", "int", 32)
I64 = Element("int64", "int", 64)
U8 = Element("uint8", "uint", 8)
U16 = Element("uint16", "uint", 16)
U32 = Element("uint32", "uint", 32)
U64 = Element("uint64", "uint", 64)
F16 = Element("float16", "half", 16)
BF16 = Element("bfloat16", "half", 16)
F32 = Element("float32", "float", 32)
F64 = Element("float64", "float", 64)
POINTER = Element("pointer", "pointer", 64)

SIGNED = {element.bits: element for element in (I8, I16, I32, I64)}
UNSIGNED = {element.bits: element for element in (U8, U16, U32, U64)}
BY_NAME = {e.name: e for e in (*SIGNED.values(), *UNSIGNED.values(), F16, BF16, F32, F64)}


def compute_type(*elements: Element) -> Element:
    """The type that arithmetic on these elements is done in."""
    return F64 if F64 in elements else F32
