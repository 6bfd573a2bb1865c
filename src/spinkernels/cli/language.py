"""What the commands for language models share."""

import argparse
import os
import sys
from pathlib import Path


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a folder, or a name on the Hugging Face hub"
    )


def add_loading_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bits",
        type=int,
        choices=[4, 8],
        default=8,
        help="what an uncompressed MODEL is rounded to as it loads (default: 8)",
    )
    parser.add_argument(
        "--kv-bits", type=int, choices=[8, 16], default=16, help="of the cache (default: 16)"
    )


def keep_logs_clean() -> None:
    """The hub's progress bars would litter a redirected log, and its advice is not ours."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
