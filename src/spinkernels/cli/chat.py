"""`spinkernels chat`. Standard output gets the answers, and nothing else."""

import argparse
import io
import sys
import time
from contextlib import suppress
from typing import Any

from .language import add_loading_options, add_model, keep_logs_clean

_SAMPLING = ("max_tokens", "temperature", "top_k", "top_p", "seed")
_START_OVER = "/new"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", help="answer this and leave (default: ask, or read a pipe)")
    parser.add_argument("--system", help="an instruction that comes before the conversation")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="in an answer (default: 512)")
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 0.3)"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="choose among this many, 0 for all (default: 40)"
    )
    parser.add_argument(
        "--top-p", type=float, metavar="P", help="and among this share of them (default: 0.9)"
    )
    parser.add_argument("--seed", type=int, help="makes the answers repeatable")
    add_loading_options(parser)


def run(arguments: argparse.Namespace) -> None:
    keep_logs_clean()
    from .. import llm
    from ..llm.sampling import Sampler

    options = {n: getattr(arguments, n) for n in _SAMPLING if getattr(arguments, n) is not None}
    # A bad option is refused before a download, and not after it.
    Sampler(**options)
    prompt = arguments.prompt
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped_text() if sys.stdin else ""
    if prompt is not None and not prompt.strip():
        raise ValueError("the prompt is empty")
    model = llm.load(arguments.model, bits=arguments.bits, kv_bits=arguments.kv_bits)
    opening = [] if arguments.system is None else [_message("system", arguments.system)]
    options["cache"] = model.new_cache()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # An answer can hold any character, and the system's encoding for a file may not.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    if prompt is None:
        _converse(model, opening, options)
    else:
        _answer(model, [*opening, _message("user", prompt)], options, [])


def _piped_text() -> str:
    """Read as a file is, so that neither a byte-order mark nor CRLF reaches the model."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        return sys.stdin.read().strip()
    except UnicodeDecodeError:
        raise ValueError("the piped prompt is not UTF-8 text; save it as UTF-8") from None


def _ask() -> str:
    try:
        # `input` puts its prompt on standard output.
        if sys.stdout.isatty():
            return input("> ")
        _tell("> ", end="")
        return input()
    except (EOFError, KeyboardInterrupt):
        _tell("")
        raise


def _enable_line_editing() -> None:
    """Without it a terminal cuts a long line short, and each pasted line is a turn of its own."""
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _tell(text: str, end: str = "\n") -> None:
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)


def _answer(model: Any, messages: list[Any], options: dict[str, Any], pieces: list[str]) -> None:
    """`pieces` collects the answer, so that the caller has it even after an interrupt."""
    # The rate is from the second piece if more follow, since that one waits for its kernels.
    cache, starts = options["cache"], list[tuple[float, int]]()
    try:
        for piece in model.chat(messages, **options):
            if len(starts) < 2:
                starts.append((time.perf_counter(), len(cache)))
            pieces.append(piece)
            print(piece, end="", flush=True)
    finally:
        if starts:
            print(flush=True)
    if usable := [start for start in starts if start[1] < len(cache)]:
        began, before = usable[-1]
        _tell(f"[{(len(cache) - before) / (time.perf_counter() - began):.1f} tokens a second]")


def _converse(model: Any, opening: list[dict[str, str]], options: dict[str, Any]) -> None:
    # A model with no tokenizer or no template is refused before anything is typed.
    model.encode([*opening, _message("user", "")])
    _tell(f"Ctrl-C stops an answer, {_START_OVER} starts over, and Ctrl-D leaves.")
    if sys.stdout.isatty():
        _enable_line_editing()
    messages = opening
    while True:
        pieces: list[str] = []
        try:
            if (line := _ask().strip()) == _START_OVER:
                messages = opening
            elif line:
                _answer(model, [*messages, _message("user", line)], options, pieces)
        except EOFError:
            return
        except KeyboardInterrupt:
            _tell("[stopped]")
        except ValueError as error:
            _tell(f"{error}; type {_START_OVER} to start over")
        if pieces:
            messages = [*messages, _message("user", line), _message("assistant", "".join(pieces))]
