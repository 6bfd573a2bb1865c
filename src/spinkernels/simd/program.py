"""The LLVM module that is being written, and the place in it where the next instruction goes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

from llvmlite import ir

from .elements import Element
from .target import Features, Target
from .tuning import Tuning

_current: ContextVar["Program"] = ContextVar("program")


class Effort(Enum):
    """How hard LLVM works on a program that a first call is waiting for."""

    #: For glue that does little but call Python.
    NONE = auto()
    #: For long code whose loops are already as they should be. It compiles in about half the time.
    LIGHT = auto()
    FULL = auto()


class Program:
    """One module. Symbolic values append to the function that `function` has opened."""

    def __init__(self, target: Target, effort: Effort = Effort.FULL) -> None:
        self.effort = effort
        self.target = target
        self.module = ir.Module()
        self.module.triple = target.triple
        self.builder: ir.IRBuilder

    @contextmanager
    def function(
        self, name: str, result: Element | None, parameters: Sequence[Element]
    ) -> Iterator[ir.Function]:
        function = ir.Function(self.module, _signature(result, parameters), name)
        function.attributes.add("nounwind")
        self.builder = ir.IRBuilder(function.append_basic_block("entry"))
        token = _current.set(self)
        try:
            yield function
        finally:
            _current.reset(token)
        if not self.builder.block.is_terminated:
            self.builder.unreachable() if result else self.builder.ret_void()

    @contextmanager
    def subroutine(self, function: ir.Function) -> Iterator[None]:
        """Write the body of a declared function, and then go on with the open one."""
        function.linkage = "internal"
        function.attributes.add("noinline")
        function.attributes.add("nounwind")
        caller, self.builder = self.builder, ir.IRBuilder(function.append_basic_block("entry"))
        yield
        self.builder = caller

    def declare(self, name: str, result: ir.Type, parameters: Sequence[ir.Type]) -> ir.Function:
        """An intrinsic or an external function."""
        known = self.module.globals.get(name)
        return known or ir.Function(self.module, ir.FunctionType(result, parameters), name)


def _signature(result: Element | None, parameters: Sequence[Element]) -> ir.FunctionType:
    returned = result.llvm if result else ir.VoidType()
    return ir.FunctionType(returned, [parameter.llvm for parameter in parameters])


def program() -> Program:
    return _current.get()


def builder() -> ir.IRBuilder:
    return _current.get().builder


def call_declared(name: str, result: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
    """Call an intrinsic or an external function, whose parameters have the operands' types."""
    function = program().declare(name, result, [operand.type for operand in operands])
    return builder().call(function, operands)


def target() -> Target:
    return _current.get().target


def features() -> Features:
    return target().features


def tuning() -> Tuning:
    return target().tuning
