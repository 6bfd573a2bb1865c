"""`spinkernels export`: write a kernel as an object file and a C header."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from ..export import export_kernel
from ..ops.fuse import fuse
from .ops import CHAIN_HELP, Request, add_op_options, parse_ops, stages_of

_LINEAR_HELP = (
    "linear, alone or last, multiplies by the --weight FILE[:NAME] that spinkernels.save wrote, "
    "and adds any --bias"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stages", metavar="STAGES", help=f"{CHAIN_HELP}. {_LINEAR_HELP}")
    listed: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--size",
        metavar="N",
        help="the length of an input row, or its shape as in 64x128; several give a function each. "
        "Only linear can do without",
        **listed,
    )
    parser.add_argument(
        "--dtype", metavar="NAME", help="the input's type (default: float32), or several", **listed
    )
    parser.add_argument("--out-dtype", metavar="NAME", help="glu: the result's type")
    parser.add_argument(
        "--target",
        required=True,
        metavar="TRIPLE",
        help="such as aarch64-linux-android, arm64-apple-ios or x86_64-linux-gnu",
    )
    parser.add_argument(
        "--cpu",
        metavar="NAME",
        help="neon, dotprod, i8mm, avx2, avx2-vnni, avx512, avx512-vnni, or a name that LLVM knows "
        "(default: the triple's baseline)",
    )
    parser.add_argument("--name", required=True, help="the name of the C function and its files")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="where to write")
    parser.add_argument(
        "-f",
        "--force",
        action="store_true",
        help="accepted, but not needed: export replaces its files, and says so",
    )
    parser.add_argument(
        "--runtime-parameters",
        default=[],
        metavar="NAME",
        help="weight, bias or both: pointers that the caller passes, not arrays in the object",
        **listed,
    )
    parser.add_argument(
        "--parameter-dtype", metavar="NAME", help="their type (default: the input's)"
    )
    parser.add_argument(
        "--executorch",
        nargs="?",
        const=True,
        default=False,
        choices=("llama", "spinkernels"),
        help="also write a binding and a CMake file, for llama::fast_hadamard_transform or the "
        "spinkernels operators (default: llama where it computes the same)",
    )
    add_op_options(parser, omit=["dtype"])


def run(arguments: argparse.Namespace) -> None:
    stages, options = _stages_and_options(arguments)
    earlier = set(Path(arguments.output).glob("*"))
    paths = export_kernel(
        stages,
        size=[_shape(text) for text in _split(arguments.size)] if arguments.size else None,
        dtype=_split(arguments.dtype) if arguments.dtype else None,
        target=arguments.target,
        cpu=arguments.cpu,
        name=arguments.name,
        directory=arguments.output,
        executorch=arguments.executorch,
        runtime_parameters=_split(arguments.runtime_parameters),
        parameter_dtype=arguments.parameter_dtype,
        **options,
    )
    for path in paths:
        print(path)
    if replaced := [str(path) for path in paths if path in earlier]:
        print(f"spinkernels export: replaced {', '.join(replaced)}", file=sys.stderr)


def _stages_and_options(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    if re.fullmatch(r"dequantize(:[^+]*)?", arguments.stages):
        # With no file to read them from, dequantize needs the options of quantize.
        (quantize,) = parse_ops(arguments.stages.removeprefix("de"), arguments)
        ops = [Request("dequantize", quantize.options)]
    else:
        ops = parse_ops(arguments.stages, arguments, linear=True)
    if any(op.name == "linear" and "weight" not in op.options for op in ops):
        raise ValueError(
            "linear needs --weight FILE. If the caller passes the weight, give one with the same "
            "shape, bits and seed, and add --runtime-parameters weight"
        )
    first = ops[0]
    if arguments.out_dtype is not None:
        if first.name != "glu":
            raise ValueError(f"--out-dtype is not an option of {arguments.stages}; it is for glu")
        first.options["out_dtype" if len(ops) == 1 else "dtype"] = arguments.out_dtype
    return (first.name, first.options) if len(ops) == 1 else (fuse(*stages_of(ops)), {})


def _split(words: list[str]) -> list[str]:
    return [item for word in words for item in word.split(",")]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(x\d+)*", text):
        raise ValueError(
            f"--size must be a length such as 4096 or a shape such as 64x128, not {text!r}"
        )
    return tuple(map(int, text.split("x")))
