"""`spinkernels rotate`: apply SpinQuant's rotations to a Hugging Face model, and save it."""

import argparse
import re
import sys
from pathlib import Path

from .. import atomic
from ..matrices.conventions import CONVENTIONS
from .language import read_text
from .signals import unwinding_on_termination

_PLOT_NAME = "outliers.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name or a folder")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to create")
    parser.add_argument(
        "--rotations",
        type=lambda names: re.findall(r"[^,\s]+", names.upper()),
        default="R1,R2,R4",
        help="which to apply; without R4, stock transformers loads OUT (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the random signs (default: 0)")
    parser.add_argument(
        "--convention",
        choices=CONVENTIONS,
        default="default",
        help="whose Hadamard matrices; executorch makes R4 match ExecuTorch's operator",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the saved weights (default: MODEL's)",
    )
    parser.add_argument(
        "--report",
        metavar="TEXT_FILE",
        type=Path,
        help="print perplexity and KL divergence on this text under simulated quantisation, "
        f"before and after, and plot activation outliers in OUT/{_PLOT_NAME}",
    )
    parser.add_argument("-f", "--force", action="store_true", help="replace a checkpoint at OUT")


def run(arguments: argparse.Namespace) -> None:
    text = None if arguments.report is None else read_text(arguments.report)
    inputs = [Path(path) for path in (arguments.model, arguments.report) if path]
    with (
        unwinding_on_termination(),
        atomic.new_folder(arguments.out, force=arguments.force, inputs=inputs) as folder,
    ):
        summary = _rotate_into(folder, arguments, text)
    print(summary)


def _rotate_into(folder: Path, arguments: argparse.Namespace, text: str | None) -> str:
    """Write the checkpoint, and return what to print once it is in place."""
    # Imported here, so that --help is instant and works without the extra.
    from ..models import architectures, checkpoint, evaluation, rotate
    from ..models.record import new_record

    if text is not None:
        from ..models import report

    if not sys.stderr.isatty():
        checkpoint.hide_progress_bars()

    # Whatever the config can rule out is refused before the weights are fetched.
    source = arguments.model
    config = checkpoint.read_config(source)
    architectures.check_config(config)
    architectures.check_saved_class(config)
    record = new_record(config, arguments.rotations, arguments.seed, arguments.convention)
    architectures.check_activation(record)
    original = checkpoint.local_folder(source)
    tokenizer = None if text is None else checkpoint.read_tokenizer(original)
    if text is not None and tokenizer is None:
        raise ValueError(f"--report needs a tokenizer, and {source} has none")
    windows = [] if text is None else evaluation.token_windows(tokenizer, text, config)

    model = checkpoint.read_whole_model(source)
    evaluator = evaluation.Evaluator(model, windows)
    before = evaluator.evaluate("Measuring before") if windows else None
    if arguments.dtype:
        # Rounding to the new type comes last, so that it happens once.
        checkpoint.cast_weights(model, "float32")
    options = {"convention": arguments.convention, "progress": sys.stderr.isatty()}
    rotate(model, arguments.rotations, arguments.seed, **options)
    if arguments.dtype:
        checkpoint.cast_weights(model, arguments.dtype)

    lines = []
    if before is not None:
        after = evaluator.evaluate("Measuring after")
        report.save_plot(before, after, source, folder / _PLOT_NAME)
        tokens = sum(window.numel() for window in windows)
        lines += [f"On {tokens} tokens of {arguments.report}:", "", report.table(before, after), ""]
        lines += [f"Activation outliers are plotted in {arguments.out / _PLOT_NAME}."]
    checkpoint.save(model, original, folder)
    applied = ", ".join(f"{name} (length {block})" for name, block in record.blocks.items())
    loader = "spinkernels.models.load" if "R4" in record.blocks else "transformers"
    return "\n".join([*lines, f"Saved {arguments.out} with {applied}. Load it with {loader}."])
