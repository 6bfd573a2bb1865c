"""Building the problem for a chain of row stages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..kernels.pipeline import INPUT_NAMES, RowLoop, RowStage, scoped
from ..runtime.plan import Problem, Spec
from ..simd.elements import BF16, compute_type
from ..simd.target import CACHE_LINE
from .checks import element_of
from .plans import current_target

# Independent elements are shared out in pieces of about this many.
_PIECE = 4096
_LONGEST_STREAMED_ROW_BYTES = 256 * 1024
# In a shorter row, a stage for far arrays spends more on the row's ends than it saves.
_SHORTEST_FAR_ROW = 256


@dataclass(frozen=True)
class Step:
    """A stage with the values that it runs on."""

    stage: RowStage
    arguments: Mapping[str, int | float] = field(default_factory=dict)
    parameters: Mapping[str, Spec | None] = field(default_factory=dict)
    side_outputs: Mapping[str, Spec] = field(default_factory=dict)
    #: What takes the stage's place if it is the last, and the arrays are far from the caches.
    far: RowStage | None = None
    #: A Hadamard's length, or else 0. It can stream one row's result between the steps of the next.
    transform_length: int = 0


def is_streamed(moved_bytes: int, row_bytes: int, item_bytes: int) -> bool:
    """Whether result rows of this size are stored past the caches, unless the call is in place."""
    fits = 16 * CACHE_LINE <= row_bytes <= _LONGEST_STREAMED_ROW_BYTES
    return fits and current_target().tuning.streams(moved_bytes, item_bytes)


def _streams_gradually(steps: Sequence[Step], item_bytes: int) -> bool:
    tuning = current_target().tuning
    is_lone_wide_transform = len(steps) == 1 and item_bytes >= 4
    pays = tuning.streams_in_every_pass or (
        tuning.streams_as_it_computes and is_lone_wide_transform
    )
    return pays and steps[-1].transform_length * item_bytes >= tuning.shortest_gradual_bytes


def rows_problem(
    steps: Sequence[Step],
    inputs: Sequence[Spec],
    out: Spec,
    *,
    rows: int,
    length: int,
    batch_axes: Sequence[int],
    period: int | None = None,
    halves_input: bool = False,
    packing: int = 1,
) -> Problem:
    """Run `steps` on each of `rows` rows, which have `length` elements as the stages see them.

    `period` says that a row can be cut at any multiple of it.
    """
    names = INPUT_NAMES[len(inputs)]
    operands: dict[str, Spec | None] = dict(zip(names, inputs, strict=True))
    outputs = {"out": out}
    arguments: dict[str, int | float] = {"length": length}
    items = rows
    if period is not None:
        piece = min(length, max(period, _PIECE // period * period))
        pieces = -(-length // piece) if length else 0
        arguments = {"length": piece, "row_length": length, "pieces": pieces}
        items, length = rows * pieces, piece

    tuning = current_target().tuning
    row_bytes = length * out.dtype.itemsize
    moved = out.nbytes + sum(spec.nbytes for spec in inputs)
    streams = is_streamed(moved, row_bytes, inputs[0].dtype.itemsize)
    arguments["moved_bytes"] = moved
    is_gradual = streams and _streams_gradually(steps, out.dtype.itemsize)
    spare_rows = streams + is_gradual
    arguments["spare_bytes"] = spare_rows * (math.ceil(row_bytes / CACHE_LINE) + 1) * CACHE_LINE

    for position, step in enumerate(steps):
        arguments |= {scoped(position, name): value for name, value in step.arguments.items()}
        operands |= {scoped(position, name): spec for name, spec in step.parameters.items()}
        outputs |= step.side_outputs

    elements = tuple(element_of(spec.dtype) for spec in inputs)
    # Signs are only ever ±1, so they cannot bring in a NaN.
    weights = [s for step in steps for n, s in step.parameters.items() if s and n != "signs"]
    stages = [step.stage for step in steps]
    is_far = moved > tuning.near_bytes and length >= _SHORTEST_FAR_ROW
    if (is_far and tuning.streams_as_it_computes) or (streams and tuning.streams_from_gates):
        stages[-1] = steps[-1].far or stages[-1]
    kernel = RowLoop(
        stages=tuple(stages),
        inputs=elements,
        output=element_of(out.dtype),
        compute=compute_type(*elements, element_of(out.dtype)),
        halves_input=halves_input,
        cuts_rows=period is not None,
        packing=packing,
        streams_gradually=is_gradual,
        short_parameters=all(element_of(spec.dtype) == BF16 for spec in weights),
    )
    has_work = any(spec.size for spec in outputs.values())
    return Problem(
        kernel if has_work else None,
        items,
        operands,
        outputs,
        arguments,
        batched=names,
        batch_axes=tuple(batch_axes),
        in_place=not halves_input and all(x == out for x in inputs),
    )
