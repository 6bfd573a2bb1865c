"""The command line. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import re
import sys
from collections.abc import Sequence

from .. import __version__, startup

_COMMANDS = {
    "demo": "check and time the kernels on transformer-shaped data",
    "info": "show the CPU, target, threads and versions, or explain a Hadamard length",
    "run": "apply an op or a fused chain to a file",
    "rotate": "apply SpinQuant's rotations to a Hugging Face model",
    "export": "write a kernel as an object file and a C header",
}
_USAGE_ERROR = 2


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spinkernels", description="Fast CPU kernels for rotated, quantised transformers."
    )
    parser.add_argument("--version", action="version", version=f"spinkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, so that none slows another's start.
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            # argparse would take values such as -1e-3 and -1,0 for unknown options.
            command._negative_number_matcher = re.compile(r"-\.?\d")
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on standard error, and exit status 2."""
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser(argv[0] if argv else None).parse_args(argv)
    try:
        startup.finish()
        return int(arguments.run(arguments) or 0)
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        message = " ".join(str(error).split()) or type(error).__name__
        print(f"spinkernels {arguments.command}: {message}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        print(f"spinkernels {arguments.command}: interrupted", file=sys.stderr)
        return startup.INTERRUPTED
