"""Ctrl-C and the garbage collector, while the command is starting.

Python imports the whole package, and NumPy with it, before it calls the command's `main`. So the
package imports this first. It does nothing in any other program.
"""

import gc
import os
import signal
import sys

INTERRUPTED = 130


def _is_the_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    # Until the module is found, only the interpreter's own arguments name it.
    name = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if program == "-m" else program
    return os.path.basename(name) in ("spinkernels", "spinkernels.exe")


# Asked now, since `python -m` changes `sys.argv` once it has found the module.
_IS_THE_COMMAND = _is_the_command()


def _stop(_number: int, _frame: object) -> None:
    # Nothing is written yet, and an exception inside an extension's import would be garbled.
    os.write(2, b"spinkernels: interrupted\n")
    os._exit(INTERRUPTED)


def finish() -> None:
    """From here on, Ctrl-C raises KeyboardInterrupt again, and new garbage is collected."""
    if signal.getsignal(signal.SIGINT) is _stop:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if _IS_THE_COMMAND:
        gc.freeze()
        gc.enable()


if _IS_THE_COMMAND:
    # What is imported stays alive. Searching it for garbage costs a short command a fifth.
    gc.disable()
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _stop)
