"""Planning a long Hadamard, or one across rows, as a few plain trips through memory.

H of length a·b is H of length a on neighbours, and then H of length b between those results. Each
trip is nearly as fast as a copy, and threads can share it even where there is only one row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..kernels.hadamard.columns import STREAMED_STRIP_BYTES
from ..kernels.hadamard.rows import HadamardRows
from ..kernels.hadamard.transform import radices
from ..kernels.hadamard.trips import HadamardTrip
from ..kernels.pipeline import scoped
from ..runtime.plan import Problem, Spec
from ..runtime.threads import get_num_threads
from ..simd.elements import Element, compute_type
from ..simd.target import CACHE_LINE, PAGE_BYTES
from . import checks
from .plans import current_target
from .rows import Step, rows_problem

# One trip combines at most this many rows, in two passes. Its strips then need twice the least
# width, and no longer fit the first-level cache.
_MOST_ROWS, _WIDEST_RADIX, _NARROWEST_STRIP_BYTES = 128, 16, 256
# A later trip works in place on rows that are a large power of two apart. In huge pages those all
# fall in the same sets of the second-level cache, and 64 rows take twice as long as 32.
_MOST_LATER_ROWS = 32
# In a shorter row, too many of the strips are at an end.
_SHORTEST_PITCH_BYTES = 2048
# A long row's first trip transforms blocks of this size. It is cut from eight of them on.
_FIRST_BLOCK_BYTES, _SHORTEST_CUT_BYTES = 128 * 1024, 1024 * 1024
# More cores than this would be bound by memory's bandwidth, where the fewest trips win.
_MOST_THREADS = 8


def plan_trips(step: Step, x: Spec, inner: int, element: Element) -> Sequence[Problem]:
    """A problem for each trip, as `Problem.turns`, or none where one kernel is better.

    `inner` is the size of the later axes. A plan outlasts a change in the number of threads, which
    then costs only speed.
    """
    assert isinstance(step.stage, HadamardRows)
    transform, scale = step.stage.transform, step.arguments["scale"]
    is_plain = not (transform.base or transform.signs) and transform.arithmetic == "float"
    if not (current_target().tuning.transforms_in_trips and is_plain):
        return ()
    if inner == 1:
        turns = _along_rows(step, x, element)
    else:
        turns = _across_rows(x, element, transform.length, inner * step.stage.parts, scale)
    # Between trips the sums are in the result, where a half type would round them.
    return turns if len(turns) == 1 or element == compute_type(element) else ()


def _along_rows(step: Step, x: Spec, element: Element) -> Sequence[Problem]:
    """Trips are no faster than the one kernel, but it cannot share a row between threads."""
    assert isinstance(step.stage, HadamardRows)
    length, block = step.stage.transform.length, _FIRST_BLOCK_BYTES // x.dtype.itemsize
    if length * x.dtype.itemsize < _SHORTEST_CUT_BYTES or x.size // length >= get_num_threads():
        return ()
    lengths = radices(length // block, _MOST_LATER_ROWS)
    later = _trips(x, element, lengths, block * step.stage.parts, 1.0)
    return [_on_blocks(step, block, x, element), *later]


def _across_rows(
    x: Spec, element: Element, length: int, pitch: int, scale: float
) -> Sequence[Problem]:
    tuning, pitch_bytes = current_target().tuning, pitch * element.size
    fits = length > 1 and pitch_bytes >= _SHORTEST_PITCH_BYTES and pitch_bytes % CACHE_LINE == 0
    # Trips take the stages in order, and the bits must not depend on the kernel. Along a row that
    # is no obstacle: every stage that `Transform.stages` puts off is within the first block.
    if not fits or tuning.spreads_shuffles:
        return ()
    if length <= _MOST_ROWS:
        return _trips(x, element, [length], pitch, scale)
    if _is_far(x, element) and get_num_threads() > _MOST_THREADS:
        return ()
    if length <= _MOST_ROWS // 2 * _MOST_LATER_ROWS:
        return _trips(x, element, radices(length, _MOST_ROWS // 2), pitch, scale)
    # Three trips beat the one kernel only where its strip outgrows the second-level cache.
    if length * STREAMED_STRIP_BYTES > tuning.second_cache_bytes:
        return _trips(x, element, radices(length, _MOST_LATER_ROWS), pitch, scale)
    return ()


def _inputs(x: Spec) -> dict[str, Spec | None]:
    return {"x": x, scoped(0, "signs"): None}


def _is_far(x: Spec, element: Element) -> bool:
    return current_target().tuning.streams(2 * x.nbytes, element.size)


def _trips(
    x: Spec, element: Element, lengths: Sequence[int], pitch: int, scale: float
) -> list[Problem]:
    turns = []
    for length in lengths:
        turns.append(_trip(x, element, length, pitch, scale))
        pitch, scale = pitch * length, 1.0
    return turns


def _on_blocks(step: Step, block: int, x: Spec, element: Element) -> Problem:
    assert isinstance(step.stage, HadamardRows)
    stage = replace(step.stage, transform=replace(step.stage.transform, length=block))
    real = Spec((x.nbytes // element.size,), checks.dtype_of(element))
    problem = rows_problem(
        [replace(step, stage=stage, transform_length=block)],
        [real],
        real,
        rows=1,
        length=real.size,
        batch_axes=(),
        period=block * stage.parts,
    )
    return replace(problem, inputs=_inputs(x), outputs={"out": x})


def _trip(x: Spec, element: Element, length: int, pitch: int, scale: float) -> Problem:
    compute = compute_type(element)
    fitting = current_target().tuning.first_cache_bytes // 2 // (length * compute.size)
    narrowest = _NARROWEST_STRIP_BYTES * (2 if length == _MOST_ROWS else 1)
    width = min(max(fitting * element.size, narrowest), PAGE_BYTES) // element.size
    kernel = HadamardTrip(tuple(radices(length, _WIDEST_RADIX)), element, compute, width)
    strips, outer = math.ceil(pitch / width) + 1, x.nbytes // (element.size * length * pitch)
    streams = _is_far(x, element)
    arguments = {"inner": pitch, "strips": strips, "streams": streams, scoped(0, "scale"): scale}
    operands = _inputs(x), {"out": x}
    return Problem(kernel, outer * strips, *operands, arguments, batched=("x",), in_place=True)
