"""`spinkernels info`."""

import argparse
import platform
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from .. import __version__
from ..files.summary import summary
from ..matrices import conventions
from ..ops import checks
from ..ops.plans import current_target
from ..runtime import host
from ..runtime.threads import get_num_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "file", metavar="FILE", nargs="?", type=Path, help="list the tensors of a file or folder"
    )
    subject.add_argument("--size", type=int, metavar="N", help="explain the Hadamard length N")


def run(arguments: argparse.Namespace) -> None:
    if arguments.file:
        print("\n".join(summary(arguments.file)))
        return
    size = arguments.size
    facts = (
        machine_facts() if size is None else _size_facts(checks.positive_integer(size, "--size"))
    )
    for name, value in facts.items():
        print(f"{name:<12} {value}")


def machine_facts() -> dict[str, str]:
    target = current_target()
    available = ", ".join(supported.name for supported in host.supported_targets())
    return {
        "spinkernels": __version__,
        "CPU": f"{host.cpu_name()} ({platform.machine()}, {platform.system()})",
        "target": f"{target.name} (can run: {available})",
        "features": _settings(target.features),
        "tuning": _settings(target.tuning),
        "threads": str(get_num_threads()),
        "Python": platform.python_version(),
        **{name: metadata.version(name) for name in ("numpy", "ml_dtypes", "llvmlite")},
        "LLVM": host.llvm_version(),
    }


def _settings(record: Any) -> str:
    """A dataclass's flags that are set, and its other fields."""
    shown = (
        name if value is True else f"{name}={value}"
        for name, value in asdict(record).items()
        if value is not False
    )
    return ", ".join(shown)


def _size_facts(size: int) -> dict[str, str]:
    return {name: _describe(size, name) for name in conventions.CONVENTIONS}


def _describe(size: int, convention: str) -> str:
    base = conventions.find_base(size, convention)
    if base is None:
        return (
            f"not supported: use block={conventions.largest_block(size, convention)}, "
            f"or pad to {conventions.next_length(size, convention)}"
        )
    power = f"2^{(size // base.order).bit_length() - 1}"
    scale = f"scale 1/sqrt({round(conventions.default_scale(size, base.order, convention) ** -2)})"
    if base.order == 1:
        return f"{size} = {power}; {base.name}; {scale}"
    return f"{size} = {base.order} x {power}; order {base.order} by {base.name}; {scale}"
