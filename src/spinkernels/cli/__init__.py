"""The command line. Each command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .. import __version__, startup

_COMMANDS = {
    "chat": "talk to a language model",
    "compress": "make a language model about a third of its size",
    "evaluate": "measure a language model's error and speed on a text",
    "demo": "check and time the kernels on transformer-shaped data",
    "info": "show the CPU, target and versions, describe a file, or explain a Hadamard length",
    "run": "apply an op or a fused chain to a file",
    "rotate": "apply SpinQuant's rotations to a Hugging Face model",
    "export": "write a kernel as an object file and a C header",
}
_EXAMPLES = {
    "chat": [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        'smol-4bit --prompt "Why is the sky blue?"',
        'smol-4bit --system "Answer in one sentence." --temperature 0',
    ],
    "compress": ["HuggingFaceTB/SmolLM2-360M-Instruct smol-4bit", "./checkpoint small --bits 8"],
    "evaluate": ["smol-4bit --against HuggingFaceTB/SmolLM2-360M-Instruct --text book.txt"],
    "demo": [""],
    "info": ["", "q.safetensors", "--size 11008"],
    "run": [
        "hadamard x.npy y.npy --block 64",
        "hadamard+quantize model.safetensors q.safetensors --tensor '*_proj.weight' --bits 4",
        "dequantize q.safetensors back.safetensors --undo",
    ],
    "rotate": ["HuggingFaceTB/SmolLM2-135M-Instruct smol-rotated --rotations R1,R2"],
    "export": ["swiglu+hadamard --size 1024 --target aarch64-linux-android --name step -o build"],
}
_USAGE_ERROR = 2
# What a shell reports for a program that SIGPIPE ended.
_READER_LEFT = 141


def _showing(examples: Sequence[str]) -> dict[str, Any]:
    """The options of a parser whose help ends with these."""
    lines = (f"  spinkernels {example}".rstrip() for example in examples)
    epilog = "\n".join(["examples:", *lines]) if examples else None
    return {"epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="spinkernels",
        description="Small, fast language models on a CPU, and the kernels behind them.",
        **_showing(["chat HuggingFaceTB/SmolLM2-135M-Instruct", "demo", "run --help"]),
    )
    parser.add_argument("--version", action="version", version=f"spinkernels {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        examples = _showing([f"{name} {words}" for words in _EXAMPLES.get(name, [])])
        command = commands.add_parser(name, help=summary, description=summary, **examples)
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
    # A stream that was closed, as by `2>&-`, is None.
    nowhere = partial(open, os.devnull, "w", errors="replace")
    sys.stdout, sys.stderr = sys.stdout or nowhere(), sys.stderr or nowhere()
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    finally:
        _drop_unread_output()


def _run(argv: Sequence[str]) -> int:
    arguments = _parser(argv[0] if argv else None).parse_args(argv)
    try:
        startup.finish()
        status = int(arguments.run(arguments) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        return _READER_LEFT
    except (ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        status, message = _USAGE_ERROR, " ".join(str(error).split()) or type(error).__name__
    except KeyboardInterrupt:
        status, message = startup.INTERRUPTED, "interrupted"
    with suppress(OSError):
        print(f"spinkernels {arguments.command}: {message}", file=sys.stderr)
    return status


def _drop_unread_output() -> None:
    """As after `| head`. Python flushes once more as it leaves, and would complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
