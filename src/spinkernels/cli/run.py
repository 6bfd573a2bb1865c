"""`spinkernels run`: apply an op, or a fused chain, to a file."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..files import formats, jobs, text
from ..files.contents import Contents, Workshop, blaming
from ..files.drafts import Action, make_drafts
from ..files.quantized import Scheme, described
from ..files.tiles import Job
from ..ops.fuse import fuse
from ..ops.quantize import Quantized
from ..ops.stages import Hadamard
from .ops import CHAIN_HELP, OPS, Request, add_op_options, parse_ops, stages_of
from .signals import unwinding_on_termination


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("op", metavar="OP", help=CHAIN_HELP)
    parser.add_argument(
        "input",
        metavar="IN",
        type=Path,
        help=".npy, .npz, .safetensors, .csv, .tsv or .txt; or a sharded checkpoint's index "
        "or folder",
    )
    parser.add_argument("output", metavar="OUT", type=Path, help="its suffix picks the format")
    parser.add_argument("-f", "--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--tensor",
        metavar="GLOB",
        action="append",
        default=[],
        help="take only these tensors, and copy the rest; may be repeated",
    )
    parser.add_argument(
        "--up",
        metavar="FILE[:TENSOR]",
        help="swiglu, geglu: the second input (default: IN's last axis is the gate and then up)",
    )
    parser.add_argument(
        "--undo",
        action="store_true",
        help="dequantize: also undo each tensor's recorded rotation, and give it its old dtype",
    )
    add_op_options(parser)
    group = parser.add_argument_group("text input, where it is ambiguous")
    group.add_argument("--delimiter", choices=text.DELIMITERS)
    group.add_argument("--decimal", choices=text.DECIMALS)
    group.add_argument("--skip-lines", type=int, metavar="N", help="the data starts after line N")


def _dialect(arguments: argparse.Namespace) -> text.Dialect:
    dialect = text.Dialect(
        text.DELIMITERS.get(arguments.delimiter),
        text.DECIMALS.get(arguments.decimal),
        arguments.skip_lines,
    )
    if dialect != text.Dialect() and not formats.is_text(arguments.input):
        raise ValueError("--delimiter, --decimal and --skip-lines are only for text input")
    if (dialect.skip_lines or 0) < 0:
        raise ValueError(f"--skip-lines must not be negative, not {dialect.skip_lines}")
    return dialect


def _suit_text_to_op(contents: Contents, op: str) -> None:
    """Text records neither its dtype, nor whether one column is a matrix or a vector."""
    ((name, tensor),) = contents.tensors.items()
    if op == "hadamard-int16":
        values, limits = tensor.read(), np.iinfo(np.int16)
        fits = (values == np.rint(values)) & (limits.min <= values) & (values <= limits.max)
        if not fits.all():
            row, column = np.argwhere(~fits)[0]
            raise ValueError(
                f"row {row + 1}, column {column + 1}: {values[row, column]} is not an int16"
            )
        tensor = formats.in_memory(values.astype(np.int16))
    if tensor.shape[1] == 1 and not OPS[op].order:
        tensor = replace(tensor, shape=tensor.shape[:1], strides=tensor.strides[:1])
    contents.tensors[name] = tensor


def _dequantizing(options: dict[str, Any], *, undoes: bool) -> Action:
    told: list[str] = []

    def job(name: str, stored: tuple[Quantized, Scheme]) -> Job:
        q, scheme = stored
        if undoes:
            return jobs.undo_job(q, scheme, **options)
        if not told and (stages := scheme.stages) and all(isinstance(s, Hadamard) for s in stages):
            told.append(name)
            print(
                f"spinkernels run: tensors such as {name!r} stay rotated; with --undo, exactly "
                "those are rotated back",
                file=sys.stderr,
            )
        return jobs.op_job(OPS["dequantize"], options, q)

    return Action(job, dequantizes=True)


def _action(
    ops: Sequence[Request], arguments: argparse.Namespace, files: ExitStack, scratch: Path
) -> Action:
    first, last, up = ops[0], ops[-1], arguments.up
    if up is not None and first.name not in ("swiglu", "geglu"):
        raise ValueError(f"--up is for swiglu and geglu, not {first.name}")
    if [op.name for op in ops] == ["dequantize"]:
        return _dequantizing(first.options, undoes=arguments.undo)
    if arguments.undo:
        raise ValueError(f"--undo is for dequantize, not {arguments.op}")
    if len(ops) == 1:
        job_for = partial(jobs.op_job, OPS[first.name], first.options)
    else:
        job_for = partial(jobs.pipeline_job, fuse(*stages_of(ops)))
    scheme = None
    if last.name == "quantize":
        scheme = Scheme(**last.options, chain=described(stages_of(ops[:-1])))
    action = Action(lambda _name, tensor: job_for(tensor), scheme)
    if up is None:
        return action
    path, up_name = formats.split_reference(up)
    source = formats.open_source(path, files, scratch=scratch)
    is_alone = sum(len(shard.tensors) for shard in source.shards.values()) == 1
    if formats.is_text(path):
        _suit_text_to_op(source.shards[path.name], first.name)

    def gated_job(name: str, gate: Any) -> Job:
        return job_for(gate, up=source.tensor(up_name or (None if is_alone else name)))

    return replace(action, make_job=gated_job)


def run(arguments: argparse.Namespace) -> None:
    ops, out = parse_ops(arguments.op, arguments), arguments.output
    scratch = formats.scratch_folder(out)
    with unwinding_on_termination(), ExitStack() as files:
        action = _action(ops, arguments, files, scratch)
        source = formats.open_source(arguments.input, files, _dialect(arguments), scratch)
        with blaming(source.path):
            if formats.is_text(source.path):
                _suit_text_to_op(source.shards[source.path.name], ops[0].name)
            drafts = make_drafts(source.shards, action, arguments.tensor)
        total = sum(spec.nbytes for draft in drafts.values() for spec in draft.specs.values())
        bar = tqdm(total=total, desc=out.name, unit="B", unit_scale=True, disable=None, leave=False)
        with bar, blaming(out):
            workshop = Workshop(scratch, lambda amount: bar.update(int(amount)))
            formats.write_output(
                out, source, drafts, workshop, force=arguments.force, close_inputs=files.close
            )
