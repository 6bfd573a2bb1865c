"""`spinkernels compress`."""

import argparse
from pathlib import Path

from .language import add_model, keep_logs_clean, read_text
from .signals import unwinding_on_termination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to create")
    parser.add_argument(
        "--bits",
        type=int,
        choices=[4, 8],
        default=4,
        help="4 mixes widths within the bytes of llama.cpp's Q4_0 (default: 4)",
    )
    parser.add_argument(
        "--text", metavar="FILE", type=Path, help="calibrate on this, not the model's own samples"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="picks the rotation and the samples (default: 0)"
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace a model at OUT")


def run(arguments: argparse.Namespace) -> None:
    text = None if arguments.text is None else read_text(arguments.text)
    keep_logs_clean()
    from .. import llm
    from ..llm.source import local_path

    out = local_path(arguments.out).resolve()
    if text is not None and arguments.text.resolve().is_relative_to(out):
        raise ValueError(f"{arguments.out} holds {arguments.text}; choose another folder")
    options = {name: getattr(arguments, name) for name in ("bits", "seed", "force")}
    with unwinding_on_termination():
        before, after, kl = llm.compress(
            arguments.model, arguments.out, text=text, progress=True, **options
        )
    print(f"Saved {arguments.out}: {before / 1e6:.1f} MB before, {after / 1e6:.1f} MB after.")
    print(f"KL from the original: {kl:.4f} nats a token, on samples that it was not calibrated on.")
