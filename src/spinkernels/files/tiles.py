"""Running a job on stored arrays in bounded memory, and in time proportional to their size."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryFile
from typing import TypeAlias

from ..ops.arrays import Array
from ..runtime.plan import Spec
from .stored import File, Shape, Stored

#: What one tile of every input and output takes together.
TILE_BYTES = 64 << 20
#: With shorter reads or writes than this, an extra pass that reorders the array is quicker.
SHORTEST_RUN_BYTES = 1024


@dataclass(frozen=True)
class Pass:
    """`function` turns a tile of each input into a tile of each output.

    All have one rank, and their tiles cover the same fraction of each axis.
    """

    function: Callable[..., Sequence[Array]]
    inputs: Sequence[Stored]
    outputs: Sequence[Spec]
    #: The first input is cut only at multiples of these sizes.
    grain: Shape


@dataclass(frozen=True)
class TwoPasses:
    """`second` takes the one result of `first`, and gives the output's bytes in any shape."""

    first: Pass
    second: Callable[[Stored], Pass]
    outputs: Sequence[Spec]


Job: TypeAlias = Pass | TwoPasses


def copy_job(source: Stored) -> Pass:
    return Pass(lambda tile: [tile], [source], [source.spec], (1,) * len(source.shape))


def scratch_file(folder: Path | None) -> File:
    """A file that disappears however the process ends."""
    return TemporaryFile(dir=folder)


def _part(operand: Stored, whole: Shape, start: Sequence[int], tile: Sequence[int]) -> Stored:
    first, shape = [], []
    for length, size, index, extent in zip(operand.shape, whole, start, tile, strict=True):
        first.append(index * length // size)
        shape.append(min(extent, size - index) * length // size)
    return operand.window(first, shape)


def _tile_shape(operands: Sequence[Stored], grain: Shape) -> list[int]:
    """Grow the grain, always lengthening the shortest run of any operand."""
    whole, tile = operands[0].shape, list(grain)
    origin, total_bytes = [0] * len(whole), sum(operand.spec.nbytes for operand in operands)
    while tuple(tile) != whole:
        # Scales and statistics are small, so their runs matter little.
        large = [o for o in operands if o.spec.nbytes * 16 >= total_bytes] or operands
        neediest = min(large, key=lambda o: _part(o, whole, origin, tile).run_bytes)
        axis = next(a for a in reversed(neediest.order) if tile[a] < whole[a])
        grown = [*tile[:axis], min(2 * tile[axis], whole[axis]), *tile[axis + 1 :]]
        if total_bytes * math.prod(grown) > TILE_BYTES * math.prod(whole):
            break
        tile = grown
    return tile


def _tiles(operands: Sequence[Stored], tile: Sequence[int]) -> Iterator[list[Stored]]:
    whole = operands[0].shape
    for start in product(*(range(0, n, step) for n, step in zip(whole, tile, strict=True))):
        yield [_part(operand, whole, start, tile) for operand in operands]


def _run_tile(job: Pass, parts: Sequence[Stored]) -> None:
    results = job.function(*(part.read() for part in parts[: len(job.inputs)]))
    for part, result in zip(parts[len(job.inputs) :], results, strict=True):
        part.write(result)


def run_job(
    job: Job, targets: Sequence[Stored], scratch: Path, advance: Callable[[float], object]
) -> None:
    """Fill `targets`. The amounts passed to `advance` add up to their size in bytes."""
    if isinstance(job, Pass):
        _run_pass(job, targets, scratch, advance)
        return
    (target,) = targets
    with scratch_file(scratch) as file:
        between = Stored.at(file, 0, job.first.outputs[0])
        share = target.spec.nbytes / between.spec.nbytes / 2
        _run_pass(job.first, [between], scratch, lambda done: advance(done * share))
        second = job.second(between)
        reshaped = Stored.at(target.file, target.offset, second.outputs[0])
        _run_pass(second, [reshaped], scratch, lambda done: advance(done / 2))


def _run_pass(
    job: Pass, targets: Sequence[Stored], scratch: Path, advance: Callable[[float], object]
) -> None:
    operands, whole = [*job.inputs, *targets], job.inputs[0].shape
    out_bytes = sum(target.spec.nbytes for target in targets)
    if not job.inputs[0].spec.nbytes:
        _run_tile(job, operands)
        advance(out_bytes)
        return
    tile = _tile_shape(operands, job.grain)
    first = next(_tiles(operands, tile))
    # If an axis that must stay whole is long and has a large stride, a tile is many tiny pieces of
    # the file. Such an operand goes through a scratch file in which that axis comes last.
    order = sorted(range(len(whole)), key=lambda axis: job.grain[axis] > 1)
    scattered = [
        index
        for index, part in enumerate(first)
        if max(job.grain, default=1) > 1
        and part.run_bytes < min(SHORTEST_RUN_BYTES, part.spec.nbytes)
    ]
    passes = 1 + len(scattered)

    def reorder(source: Stored, target: Stored) -> None:
        share = out_bytes / target.spec.nbytes / passes
        _run_pass(copy_job(source), [target], scratch, lambda done: advance(done * share))

    with ExitStack() as files:
        used = list(operands)
        for index in scattered:
            file = files.enter_context(scratch_file(scratch))
            used[index] = Stored.at(file, 0, operands[index].spec, order)
            if index < len(job.inputs):
                reorder(operands[index], used[index])
        for parts in _tiles(used, _tile_shape(used, job.grain) if scattered else tile):
            _run_tile(job, parts)
            advance(out_bytes * parts[0].spec.size / math.prod(whole) / passes)
        for index in scattered:
            if index >= len(job.inputs):
                reorder(used[index], operands[index])
