"""What native threads ask of the system's scheduler, for when they outnumber the free cores.

These have been timed only on Linux, so elsewhere they do nothing.
"""

import ctypes
import sys
import time

from ..simd import memory
from ..simd.elements import I32
from ..simd.values import Value, constant
from .compiler import function_address
from .native import call

_IS_LINUX = sys.platform == "linux"


def in_libc(name: str) -> int:
    """The address to give the function below whose parameter has this name."""
    return function_address(getattr(ctypes.CDLL(None), name)) if _IS_LINUX else 0


def give_way(sched_yield: Value) -> None:
    """To any thread that waits for this core. Unlike a sleep, it interrupts nobody when it ends."""
    if _IS_LINUX:
        call(sched_yield, I32)


def end_time_slice_if_due(clock_gettime: Value) -> None:
    """Lose the core now, rather than at the next timer tick, if this thread's time slice is over.

    Reading a thread's CPU time makes Linux 6.6 and later check that. It takes half a microsecond,
    and unlike `give_way` it keeps the thread's fair share.
    """
    if _IS_LINUX:
        clock, unread = constant(time.CLOCK_THREAD_CPUTIME_ID, I32), memory.stack_words(2)
        call(clock_gettime, I32, clock, unread)
