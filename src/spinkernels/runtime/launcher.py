"""The entry from Python into a kernel: a builtin function, emitted in IR like the kernels.

    launch(block, team, *operands) -> bool

Through ctypes, finding and checking the arrays would cost more than a short row does. The launcher
reads NumPy's array struct instead. If every operand is just what the block describes, it runs the
kernel; if not it returns False, having written nothing, and Python takes the general path.

An operand is an array, or None where the block expects nothing. A second builtin also takes
integers, as addresses that its caller vouches for. `team` is None, or else the bytes of
`TEAM_FIELDS`, to release the GIL and share the work out.
"""

import ctypes
from collections.abc import Callable

import numpy as np

from ..simd import memory
from ..simd.control import Repeat, Variable, leave, loop, when
from ..simd.elements import I32, I64, POINTER
from ..simd.program import Effort, Program
from ..simd.target import PAGE_BYTES
from ..simd.values import Index, Value, as_value, maximum, minimum
from . import compiler
from .cpython import HEADER_BYTES, builtin_factory, contents_of, type_of, word
from .host import supported_targets
from .native import Words, call, python_imports

MAX_OPERANDS = 32

#: A block starts with these words. One `OPERAND_FIELDS` record for each operand follows. The
#: fields "arguments" and "shape" count words from the block's start.
BLOCK_FIELDS = ("kernel", "items", "scratch_bytes", "arguments", "operands", "first_output")
OPERAND_FIELDS = ("dtype", "rank", "shape", "bytes", "may_be_output")
#: `run` has the signature of GOMP_parallel.
TEAM_FIELDS = ("run", "threads", "chunk")

_JOB_FIELDS = ("kernel", "operands", "arguments", "items", "chunk", "scratch", "scratch_bytes",
               "threads", "next_thread")  # fmt: skip
# PyArrayObject after the object header. It is part of NumPy's stable ABI.
_ARRAY_FIELDS = ("data", "rank", "shape", "strides", "base", "dtype", "flags")
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_SCRATCH_ALIGNMENT = 128


def _return(result: object) -> None:
    address = as_value(id(result)).to(POINTER)
    call("Py_IncRef", I32, address)
    leave(address)


def _require(condition: Value) -> None:
    with when(~condition, likely=False):
        _return(False)


def _operand_record(block: Words, index: Index) -> Words:
    return Words(block.end.advance(index * len(OPERAND_FIELDS), I64), OPERAND_FIELDS)


def _checked_address(operand: Value, index: Index, block: Words, trusting: Value) -> Value:
    expected = _operand_record(block, index)
    pointer = operand.to(POINTER)
    kind = type_of(operand)
    address = Variable(as_value(0))
    with when(kind == id(np.ndarray)):
        array = Words(pointer.advance(HEADER_BYTES), _ARRAY_FIELDS)
        flags = (as_value(index) >= block["first_output"]).to(I64) * _WRITEABLE | _C_CONTIGUOUS
        _require(
            (array["dtype"] == expected["dtype"])
            & (array["rank"].to(I32).to(I64) == expected["rank"])
            & (array["flags"] & flags == flags)
        )
        for axis in loop(0, expected["rank"]):
            size = word(array["shape"].to(POINTER), axis)
            _require(size == word(block.address, expected["shape"] + axis))
        address.value = array["data"]
    is_address = trusting & (kind == id(int))
    with when(is_address):
        address.value = call("PyLong_AsVoidPtr", I64, pointer)
    absent = (operand == id(None)) & (expected["dtype"] == 0)
    _require((kind == id(np.ndarray)) | is_address | absent)
    return address.value


def _require_no_overlap(addresses: Value, block: Words) -> None:
    for output in loop(block["first_output"], block["operands"]):
        start, size = word(addresses, output), _operand_record(block, output)["bytes"]
        for index in loop(0, output):
            other, other_start = _operand_record(block, index), word(addresses, index)
            apart = (start + size <= other_start) | (other_start + other["bytes"] <= start)
            in_place = (start == other_start) & (size == other["bytes"])
            in_place &= output == block["first_output"]
            _require(apart | (in_place & (other["may_be_output"] != 0)))


def _share(job: Words, thread: Index) -> Words:
    """A thread's scratch follows the count of the items claimed from its share."""
    return Words((job["scratch"] + thread * job["scratch_bytes"]).to(POINTER), ["claimed"])


def _emit_work(job: Words) -> None:
    """Do a share of the items, the same on each call so that its data is in this core's cache.

    Then claim chunks from the other shares, so that a late thread delays nobody.
    """
    threads, me = job["threads"], job.atomic("add", "next_thread", 1)
    scratch = _share(job, me).address.advance(_SCRATCH_ALIGNMENT)
    size = (job["items"] + threads - 1) // threads
    for turn in loop(0, threads):
        owner = (me + turn) % threads
        stop = minimum((owner + 1) * size, job["items"])
        with Repeat() as claims:
            begin = owner * size + _share(job, owner).atomic("add", "claimed", job["chunk"])
            claims.stop_if(begin >= stop)
            end = minimum(begin + job["chunk"], stop)
            call(job["kernel"], I32, job["operands"], job["arguments"], begin, end, scratch)
            # Asking again would fetch the count back from any thread that has looked at it since.
            claims.stop_if(end == stop)


def _emit_launch(trusting: Value, objects: Value, count: Value, work: Value) -> None:
    block = Words(contents_of(word(objects, 0)), BLOCK_FIELDS)
    _require(count - 2 == block["operands"])
    addresses = memory.stack_words(MAX_OPERANDS)
    for index in loop(0, block["operands"]):
        address = _checked_address(word(objects, index + 2), index, block, trusting)
        memory.store(addresses.advance(index, I64), address)
    _require_no_overlap(addresses, block)
    with when(block["items"] == 0):
        _return(True)

    has_team = word(objects, 1) != id(None)
    team = Words(contents_of(word(objects, 1)), TEAM_FIELDS)
    threads = Variable(as_value(1))
    with when(has_team):
        threads.value = maximum(team["threads"], 1)
    scratch_bytes = (block["scratch_bytes"] + (_SCRATCH_ALIGNMENT - 1)) & -_SCRATCH_ALIGNMENT
    # Prefetches run past the end of a thread's scratch, and would keep taking the next one's lines.
    scratch_bytes += ((scratch_bytes > 0) & (threads.value > 1)).to(I64) * PAGE_BYTES
    scratch_bytes += has_team.to(I64) * _SCRATCH_ALIGNMENT
    allocation = Variable(as_value(0))
    with when(scratch_bytes > 0):
        size = threads.value * scratch_bytes + _SCRATCH_ALIGNMENT
        allocation.value = call("PyMem_Malloc", I64, size)
        with when(allocation.value == 0, likely=False):
            leave(call("PyErr_NoMemory", POINTER))
    scratch = (allocation.value + (_SCRATCH_ALIGNMENT - 1)) & -_SCRATCH_ALIGNMENT
    arguments = block.address.advance(block["arguments"], I64)

    with when(~has_team):
        call(block["kernel"], I32, addresses, arguments, 0, block["items"], scratch)
    with when(has_team):
        job = Words(memory.stack_words(len(_JOB_FIELDS)), _JOB_FIELDS)
        job["kernel"], job["items"], job["chunk"] = block["kernel"], block["items"], team["chunk"]
        job["operands"], job["arguments"] = addresses, arguments
        job["scratch"], job["scratch_bytes"] = scratch, scratch_bytes
        job["threads"], job["next_thread"] = threads.value, 0
        for thread in loop(0, threads.value):
            _share(job, thread)["claimed"] = 0
        thread_state = call("PyEval_SaveThread", I64)
        with when(threads.value == 1):
            call(work, I32, job.address)
        with when(threads.value > 1):
            call(team["run"], I32, work, job.address, threads.value, 0)
        call("PyEval_RestoreThread", I32, thread_state)
    call("PyMem_Free", I32, allocation.value)
    _return(True)


def _check_array_layout() -> None:
    probe = np.empty((2, 3), np.float32)
    words = (ctypes.c_int64 * len(_ARRAY_FIELDS)).from_address(id(probe) + HEADER_BYTES)
    seen = dict(zip(_ARRAY_FIELDS, words, strict=True))
    if (seen["data"], seen["dtype"]) != (probe.ctypes.data, id(probe.dtype)):
        raise RuntimeError(f"spinkernels does not know the array layout of NumPy {np.__version__}")


@compiler.compiled_once
def launchers() -> tuple[Callable[..., bool], Callable[..., bool]]:
    """The builtin for arrays, and the one that takes addresses too."""
    _check_array_layout()
    source, name = Program(supported_targets()[-1], Effort.NONE), compiler.unique_name("launch")
    with source.function("work", None, [POINTER]) as work:
        work.linkage = "internal"
        _emit_work(Words(Value(work.args[0], POINTER), _JOB_FIELDS))
    with source.function(name, POINTER, [POINTER, POINTER, I64]) as function:
        bound_self, objects, count = function.args
        trusting = Value(bound_self, POINTER).to(I64) == id(True)
        _emit_launch(trusting, Value(objects, POINTER), Value(count, I64), Value(work, POINTER))
    builtin = builtin_factory(b"launch", compiler.load(source, name, python_imports(source)))
    return builtin(False), builtin(True)
