"""Worker threads for when no OpenMP runtime is at hand, emitted in IR.

They are started and woken through Python's portable thread primitives, but run no Python and never
take the GIL. A sleeping worker therefore cannot hold up the interpreter's exit.
"""

import ctypes
import os
import threading
from collections.abc import Callable

from ..simd import memory
from ..simd.control import Repeat, Variable, leave, loop, when
from ..simd.elements import I32, I64, POINTER
from ..simd.program import Program
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, constant
from . import compiler, scheduler
from .cpython import keep_forever
from .host import supported_targets
from .native import Words, call, python_imports

MAX_THREADS = 1024

# A cache line can take 0.2 µs to pass between cores, so all that a worker needs is in one. Each
# record is padded to two, since x86 fetches them in pairs.
_RECORD_BYTES = 2 * CACHE_LINE
_POOL_FIELDS = ("in_use",)
_WORKER_FIELDS = ("state", "function", "job", "asleep", "wake_lock", "done_lock")
# A worker is "awaited" while it works and the caller sleeps.
_IDLE, _CALLED, _WORKING, _AWAITED = range(4)
# Sleeping and waking cost tens of microseconds, so each side first polls, for about as long as
# Python takes between two tokens of an answer. With their pauses, these take 0.3 ms on Zen 5.
_POLLS = 10_000
# The two may be on one core, so each gives way so many times in all.
_TIMES_TO_GIVE_WAY = 10


def _wait_for(lock: Value) -> None:
    call("PyThread_acquire_lock", I32, lock, constant(True, I32))


def _release(lock: Value) -> None:
    call("PyThread_release_lock", I32, lock)


def _worker(pool: Words, index: Index) -> Words:
    return Words(pool.address.advance((index + 1) * _RECORD_BYTES), _WORKER_FIELDS)


def _count_poll(polls: Variable) -> Value:
    """Give way now and then, and say whether it is time to sleep."""
    memory.pause()
    polls.value += 1
    with when(polls.value % (_POLLS // _TIMES_TO_GIVE_WAY) == 0):
        scheduler.give_way(as_value(scheduler.in_libc("sched_yield")))
    return polls.value > _POLLS


def _emit_serve(pool: Words, index: Value) -> None:
    worker = _worker(pool, index)
    with Repeat():
        polls = Variable(as_value(0))
        with Repeat() as polling:
            polling.stop_if(worker.atomic_load("state") == _CALLED)
            with when(_count_poll(polls)):
                worker.atomic("xchg", "asleep", 1)
                # Whoever clears "asleep" decides: the caller by releasing the lock, or we by
                # staying awake for a call that came just now.
                with when(worker.atomic_load("state") == _CALLED):
                    polling.stop_if(worker.replace("asleep", 1, 0))
                _wait_for(worker["wake_lock"])
                polls.value = as_value(0)
        with when(worker.replace("state", _CALLED, _WORKING)):
            call(worker["function"], I32, worker["job"])
            with when(worker.atomic("xchg", "state", _IDLE) == _AWAITED):
                _release(worker["done_lock"])


def _emit_run(pool: Words, function: Value, job: Value, threads: Value) -> None:
    # While another Python thread has the workers, the cores are busy anyway.
    with when(~pool.replace("in_use", 0, 1)):
        call(function, I32, job)
        leave()
    helpers = threads - 1
    for index in loop(0, helpers):
        worker = _worker(pool, index)
        worker["function"], worker["job"] = function, job
        worker.atomic("xchg", "state", _CALLED)
        with when(worker.atomic_load("asleep") != 0), when(worker.replace("asleep", 1, 0)):
            _release(worker["wake_lock"])
    call(function, I32, job)
    for index in loop(0, helpers):
        _wait_until_idle(_worker(pool, index))
    pool.atomic("xchg", "in_use", 0)


def _wait_until_idle(worker: Words) -> None:
    polls = Variable(as_value(0))
    with Repeat() as polling:
        state = worker.atomic_load("state")
        polling.stop_if(state == _IDLE)
        # A worker that has not begun is called off, not waited for.
        with when(state == _CALLED):
            worker.replace("state", _CALLED, _IDLE)
        with when(_count_poll(polls)), when(worker.replace("state", _WORKING, _AWAITED)):
            _wait_for(worker["done_lock"])


# Never freed, since a worker may be polling it while the interpreter exits.
_memory = ctypes.create_string_buffer((MAX_THREADS + 1) * _RECORD_BYTES)
keep_forever(_memory)
_POOL_ADDRESS = ctypes.addressof(_memory) + -ctypes.addressof(_memory) % _RECORD_BYTES
_workers = 0
_starting = threading.Lock()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _workers, _starting
    _workers, _starting = 0, threading.Lock()
    ctypes.memset(_memory, 0, ctypes.sizeof(_memory))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def _load(stem: str, parameters: int, emit: Callable[..., None]) -> int:
    source, name = Program(supported_targets()[-1]), compiler.unique_name(stem)
    with source.function(name, None, [I64] * parameters) as function:
        pool = Words(as_value(_POOL_ADDRESS).to(POINTER), _POOL_FIELDS)
        emit(pool, *(Value(argument, I64) for argument in function.args))
    return compiler.load(source, name, python_imports(source))


@compiler.compiled_once
def _entry_points() -> tuple[int, int]:
    return _load("run", 3, _emit_run), _load("serve", 1, _emit_serve)


def _python_api(name: str, result: type, *arguments: int) -> int:
    prototype = ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * len(arguments))
    return prototype((name, ctypes.pythonapi))(*arguments) or 0


def held_lock() -> int:
    """The address of a new lock that is already taken."""
    lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
    if not lock:
        raise MemoryError("the system has no lock to spare")
    _python_api("PyThread_acquire_lock", ctypes.c_int, lock, 1)
    return lock


def _start_worker(serve: int, index: int) -> bool:
    address = _POOL_ADDRESS + (index + 1) * _RECORD_BYTES
    record = (ctypes.c_int64 * len(_WORKER_FIELDS)).from_address(address)
    for field in ("wake_lock", "done_lock"):
        record[_WORKER_FIELDS.index(field)] = held_lock()
    return _python_api("PyThread_start_new_thread", ctypes.c_long, serve, index) != -1


def runner(threads: int) -> int:
    """The address of a function like GOMP_parallel, with workers started for `threads` in all.

    If the system refuses a thread, its share is simply claimed by the others.
    """
    global _workers
    run, serve = _entry_points()
    if _workers < threads - 1:
        with _starting:
            while _workers < threads - 1 and _start_worker(serve, _workers):
                _workers += 1
    return run
