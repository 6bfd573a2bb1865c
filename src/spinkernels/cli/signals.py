"""Cleaning up when a command is told to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """By default these signals end Python at once, which would leave the partial output."""

    def stop(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):
                number = getattr(signal, name, None)
                # Under nohup, the signal is ignored and must stay so.
                if number and signal.getsignal(number) == signal.SIG_DFL:
                    restore.callback(signal.signal, number, signal.signal(number, stop))
        yield
