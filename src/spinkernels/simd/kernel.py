"""What a kernel is, and what it is given when it runs.

Every kernel compiles to one C signature:

    void kernel(void **operands, int64_t *arguments, int64_t begin, int64_t end, void *scratch)

It does work items `begin` to `end`. Items are independent, so threads can share them out.
"""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from llvmlite import ir

from . import memory
from .elements import F64, I64, POINTER, Element
from .program import Program
from .rows import Row
from .target import CACHE_LINE
from .values import Index, Value

# What every ABI promises.
_STACK_ALIGNMENT = 16


class Signature(NamedTuple):
    """The names of a kernel's arrays and of its 64-bit run-time arguments, in order."""

    operands: tuple[str, ...]
    arguments: tuple[str, ...]


class ScratchSize(NamedTuple):
    """One thread's working memory: a fixed part, and rows as long as the argument "length"."""

    fixed_bytes: int = 0
    bytes_per_element: int = 0

    def total(self, length: int) -> int:
        return self.fixed_bytes + self.bytes_per_element * _whole_lines(length)


def _whole_lines(length: int) -> int:
    return -(-length // CACHE_LINE) * CACHE_LINE


class Invocation:
    """The symbolic arguments of the kernel that is being emitted."""

    def __init__(self, function: ir.Function, signature: Signature) -> None:
        operands, arguments, begin, end, scratch = function.args
        self.begin, self.end = Value(begin, I64), Value(end, I64)
        self.scratch_size = ScratchSize()
        self._arguments = Value(arguments, POINTER)
        self._scratch = Value(scratch, POINTER)
        self._signature = signature
        # Loaded here, once: inside a loop LLVM would have to assume that stores change them.
        self._addresses = {
            name: memory.load(Value(operands, POINTER).advance(slot, I64), POINTER)
            for slot, name in enumerate(signature.operands)
        }
        self._words = {name: memory.load(self.table(name), I64) for name in signature.arguments}
        #: As much scratch as the argument "spare_bytes" asks for, in whole cache lines.
        self.spare = self._scratch
        self._scratch = self.spare.advance(self._words.get("spare_bytes", 0))

    def address(self, name: str) -> Value:
        return self._addresses[name]

    def integer(self, name: str) -> Value:
        return self._words[name]

    def real(self, name: str) -> Value:
        return self._words[name].view(F64)

    def table(self, name: str) -> Value:
        """The address of the last argument, which may be any number of words long."""
        return self._arguments.advance(self._signature.arguments.index(name), I64)

    def scratch(self, element: Element, length: Index) -> Row:
        """A new row, on a cache line. A symbolic length is at most the argument "length"."""
        fixed, per_element = self.scratch_size
        address = self._scratch.advance(fixed)
        if per_element:
            padded = (self.integer("length") + (CACHE_LINE - 1)) & -CACHE_LINE
            address = address.advance(padded * per_element)
        if isinstance(length, int):
            fixed += _whole_lines(length * element.size)
        else:
            per_element += element.size
        self.scratch_size = ScratchSize(fixed, per_element)
        return Row(address, element, length, element)


class Kernel(Hashable, Protocol):
    """Everything that code is specialised on. Equal kernels share one compilation."""

    def emit(self, call: Invocation) -> None: ...


def emit_kernel(
    program: Program, name: str, kernel: Kernel, signature: Signature
) -> tuple[ir.Function, ScratchSize]:
    with program.function(name, None, [POINTER, POINTER, I64, I64, POINTER]) as function:
        if (width := program.target.features.vector_bytes) > _STACK_ALIGNMENT:
            # LLVM would spill vectors wherever the caller's stack happens to lie. Across cache
            # lines, they made a product up to half as slow again in some processes.
            function.attributes.alignstack = width
        call = Invocation(function, signature)
        kernel.emit(call)
    return function, call.scratch_size
