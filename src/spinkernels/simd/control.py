"""Loops, branches and variables of the emitted code.

The body of `for i in loop(...)` runs once in Python, and what it emits runs many times.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from llvmlite import ir

from .elements import I64
from .program import builder
from .values import Index, Value, as_value


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
    """Like `range`, with a positive step. A loop known to run once, or never, emits no branch."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        known = range(start, stop, step)
        if len(known) <= 1:
            yield from known
            return
    emit = builder()
    first = as_value(start)
    before = emit.block
    body, after = emit.append_basic_block("loop"), emit.append_basic_block("after")
    emit.cbranch((first < stop).ir, body, after)
    emit.position_at_end(body)
    index = Value(emit.phi(I64.llvm), I64)
    index.ir.add_incoming(first.ir, before)
    yield index
    following = index + step
    index.ir.add_incoming(following.ir, emit.block)
    emit.cbranch((following < stop).ir, body, after)
    emit.position_at_end(after)


@contextmanager
def when(condition: Value, *, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.ir, likely=likely):
        yield


class Repeat:
    """A loop that runs until its body calls `stop_if`: `with Repeat() as attempt: ...`."""

    def __enter__(self) -> "Repeat":
        emit = builder()
        self._body = emit.append_basic_block("repeat")
        self._after = emit.append_basic_block("after")
        emit.branch(self._body)
        emit.position_at_end(self._body)
        return self

    def stop_if(self, condition: Value) -> None:
        with when(condition):
            builder().branch(self._after)

    def __exit__(self, *exception: object) -> None:
        builder().branch(self._body)
        builder().position_at_end(self._after)


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register.

    A `lasting` one is given its constant once, as the function starts, and outlives any loop.
    """

    def __init__(self, initial: Value, *, lasting: bool = False) -> None:
        self._initial = initial
        self._slot = allocate(initial.ir.type)
        with builder().goto_entry_block() if lasting else nullcontext():
            self.value = initial

    @property
    def value(self) -> Value:
        return self._initial.like(builder().load(self._slot, typ=self._initial.ir.type))

    @value.setter
    def value(self, value: Value) -> None:
        builder().store(value.ir, self._slot)


def allocate(llvm_type: ir.Type) -> ir.Value:
    """Stack space in the entry block, so that a loop does not allocate it again."""
    with builder().goto_entry_block():
        slot = builder().alloca(llvm_type)
    slot.type = ir.PointerType()
    return slot


def leave(result: Value | None = None) -> None:
    """Return from the emitted function."""
    builder().ret_void() if result is None else builder().ret(result.ir)
