"""Repeating an earlier call without checking it again: a builtin, emitted in IR.

    repeat(options, out, *inputs) -> result

It looks up the first input's shape, and tries each call remembered there that had the same options.
The launcher still confirms that the operands fit. In Python this took longer than a short row does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..simd import memory
from ..simd.control import Variable, leave, loop, when
from ..simd.elements import I32, I64, POINTER
from ..simd.program import Effort, Program
from ..simd.values import Index, Value, as_value, constant
from . import compiler
from .cpython import builtin_factory, immortal, items_of, length_of, type_of, word
from .host import supported_targets
from .launcher import MAX_OPERANDS
from .native import Words, call, python_imports
from .plan import Plan

# Each call with the right options costs an attempt, and perhaps an allocation.
_CALLS_KEPT, _CALLS_FOR_A_SHAPE = 512, 16
_PY_EQ = 2


class CheckedCall(NamedTuple):
    """A checked call. Its options must be values that cannot change."""

    options: tuple[Any, ...]
    #: The plan's `run` or `run_at`.
    run: Callable[..., bool]
    #: For each input and output, a function that gives what `run` takes for it, or None if it is
    #: unlike the one that was checked. Where there is no function, `run` takes the operand itself.
    readers: tuple[Callable[[Any], Any] | None, ...]
    #: One for each output.
    allocators: tuple[Callable[[], Any], ...]
    takes_out: bool
    #: The launcher compares dtypes by address, so the plan must outlive its use here.
    plan: Plan
    #: Is given the tuple of outputs, once they are written.
    afterwards: Callable[[tuple[Any, ...]], Any] | None = None


class Repeats:
    def __init__(self) -> None:
        self._by_shape: dict[object, tuple[CheckedCall, ...]] = {}
        self._count = 0

    def calls(self, shape: object) -> tuple[CheckedCall, ...]:
        return self._by_shape.get(shape, ())

    def rivals(self, shape: object, plan: Plan, *, takes_out: bool) -> list[CheckedCall]:
        """The remembered calls that a new one with this plan might only duplicate."""
        return [c for c in self.calls(shape) if c.plan is plan and c.takes_out == takes_out]

    def remember(self, shape: object, checked: CheckedCall) -> None:
        if self._count >= _CALLS_KEPT:
            self.cache_clear()
        self._count += 1
        self._by_shape[shape] = (checked, *self.calls(shape))[:_CALLS_FOR_A_SHAPE]

    def cache_clear(self) -> None:
        self._by_shape.clear()
        self._count = 0

    def builtin(self, otherwise: Callable[..., Any] | None) -> Callable[..., Any]:
        """Where no call fits, it passes its arguments to `otherwise`, or else returns None."""
        return _factory()((self._by_shape, otherwise))


def _invoke(function: Value, arguments: Value, count: Index) -> Value:
    return call("PyObject_Vectorcall", I64, function, arguments, count, 0)


def _invoke_on(function: Value, argument: Value) -> Value:
    return call("PyObject_CallOneArg", I64, function, argument)


def _release(instance: Value) -> None:
    """It may be null."""
    call("Py_DecRef", I32, instance)


def _shared(instance: Value) -> Value:
    call("Py_IncRef", I32, instance)
    return instance


def _leave_if(condition: Value, result: Index) -> None:
    with when(condition):
        leave(as_value(result))


def _emit_same(function: Value, a: Value, b: Value) -> None:
    """Equal and of one type, as are the items of tuples: 1 == 1.0 == True, but not as options."""
    _leave_if(a == b, 1)
    _leave_if(type_of(a) != type_of(b), 0)
    with when(type_of(a) == id(tuple)):
        _leave_if(length_of(a) != length_of(b), 0)
        for index in loop(0, length_of(a)):
            _leave_if(call(function, I64, *(word(items_of(t), index) for t in (a, b))) == 0, 0)
        leave(as_value(1))
    is_equal = call("PyObject_RichCompareBool", I32, a, b, constant(_PY_EQ, I32))
    with when(is_equal < 0):
        call("PyErr_Clear", I32)
    leave((is_equal > 0).to(I64))


def _emit_attempt(remembered: Value, out: Value, inputs: Value, count: Value, owned: Value) -> None:
    """Return the result, or None if the call does not fit, or null for an exception.

    Each new reference goes on the list at `owned`, after its length, for the caller to release.
    """

    def own(instance: Value) -> Value:
        _leave_if(instance == 0, 0)
        length = word(owned, 0) + 1
        memory.store(owned, length)
        memory.store(owned.advance(length, I64), instance)
        return instance

    checked = Words(items_of(remembered), CheckedCall._fields)
    total, results = length_of(checked["readers"]), length_of(checked["allocators"])
    takes_out = checked["takes_out"] == id(True)
    _leave_if((count + results != total) | (takes_out == (out == id(None))), id(None))
    is_whole_tuple = takes_out & (results > 1)
    outputs = Variable(out)
    with when(is_whole_tuple):
        _leave_if(type_of(out) != id(tuple), id(None))
        _leave_if(length_of(out) != results, id(None))
    with when(~is_whole_tuple):
        outputs.value = own(call("PyTuple_New", I64, results))

    operands = memory.stack_words(MAX_OPERANDS)
    for index in loop(0, total):
        operand, position = Variable(out), index - count
        with when(position < 0):
            operand.value = word(inputs, index)
        # The outputs come last, so nothing is allocated for inputs that a reader refuses.
        with when(position >= 0):
            slot = items_of(outputs.value).advance(position, I64)
            with when(~takes_out):
                allocate = word(items_of(checked["allocators"]), position)
                operand.value = own(call("PyObject_CallNoArgs", I64, allocate))
            with when(~is_whole_tuple):
                memory.store(slot, _shared(operand.value))
            operand.value = word(slot, 0)
        reader = word(items_of(checked["readers"]), index)
        # `run_at` would take an integer for an address.
        _leave_if(type_of(operand.value) == id(int), id(None))
        with when(reader != id(None)):
            operand.value = own(_invoke_on(reader, operand.value))
            _leave_if(operand.value == id(None), id(None))
        memory.store(operands.advance(index, I64), operand.value)

    _leave_if(own(_invoke(checked["run"], operands, total)) != id(True), id(None))
    with when(checked["afterwards"] != id(None)):
        own(_invoke_on(checked["afterwards"], outputs.value))
    _leave_if(results > 1, outputs.value)
    leave(word(items_of(outputs.value), 0))


def _emit_repeat(bound: Value, arguments: Value, count: Value, same: Value, attempt: Value) -> None:
    by_shape, otherwise = (word(items_of(bound), index) for index in range(2))
    options, out, inputs = word(arguments, 0), word(arguments, 1), arguments.advance(2, I64)
    calls = Variable(as_value(0))
    shape = call("PyObject_GetAttr", I64, word(inputs, 0), immortal("shape"))
    with when(shape != 0):
        # A reference of our own, since another thread may forget the calls meanwhile.
        calls.value = call("PyObject_GetItem", I64, by_shape, shape)
        _release(shape)
    with when(calls.value == 0):
        is_ordinary = call("PyErr_ExceptionMatches", I32, immortal(Exception))
        _leave_if(is_ordinary == 0, 0)
        call("PyErr_Clear", I32)
    with when(calls.value != 0):
        # An operand can be allocated and then read, and three more objects are made.
        owned = memory.stack_words(1 + 2 * MAX_OPERANDS + 3)
        for index in loop(0, length_of(calls.value)):
            remembered = word(items_of(calls.value), index)
            its_options = Words(items_of(remembered), CheckedCall._fields)["options"]
            with when(call(same, I64, options, its_options) != 0):
                memory.store(owned, as_value(0))
                result = call(attempt, I64, remembered, out, inputs, count - 2, owned)
                is_final = result != id(None)
                with when(is_final):
                    _shared(result)
                    _release(calls.value)
                for slot in loop(0, word(owned, 0)):
                    _release(word(owned, slot + 1))
                _leave_if(is_final, result)
        _release(calls.value)
    with when(otherwise == id(None)):
        leave(_shared(otherwise))
    leave(_invoke(otherwise, arguments, count))


@compiler.compiled_once
def _factory() -> Callable[[object], Callable[..., Any]]:
    source, name = Program(supported_targets()[-1], Effort.NONE), compiler.unique_name("repeat")
    with source.function("same", I64, [I64, I64]) as same:
        same.linkage = "internal"
        _emit_same(Value(same, POINTER), *(Value(argument, I64) for argument in same.args))
    kinds = [I64, I64, POINTER, I64, POINTER]
    with source.function("attempt", I64, kinds) as attempt:
        attempt.linkage = "internal"
        _emit_attempt(*map(Value, attempt.args, kinds))
    kinds = [I64, POINTER, I64]
    with source.function(name, I64, kinds) as function:
        bound, arguments, count = map(Value, function.args, kinds)
        _emit_repeat(bound, arguments, count, Value(same, POINTER), Value(attempt, POINTER))
    return builtin_factory(b"repeat", compiler.load(source, name, python_imports(source)))
