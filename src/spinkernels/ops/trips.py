"""Planning a long Hadamard, or one across rows, as a few plain trips through memory.

H of length a·b is H of length a on neighbours, and then H of length b between those results. Each
trip is nearly as fast as a copy, and threads can share it even where there is only one row.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..kernels.hadamard.rows import HadamardRows
from ..kernels.hadamard.transform import Transform, radices
from ..kernels.hadamard.trips import HadamardTrip
from ..kernels.pipeline import scoped
from ..runtime.plan import Problem, Spec
from ..runtime.threads import get_num_threads
from ..simd.elements import Element, compute_type
from ..simd.target import CACHE_LINE, PAGE_BYTES
from . import checks
from .plans import current_target
from .rows import Step, rows_problem

# A trip combines at most this many rows. Then its strips need twice the least width, and with more
# rows they would be far too large for the first-level cache.
_MOST_ROWS, _NARROWEST_STRIP_BYTES = 128, 256
# Its two passes then suffice, whatever the registers.
_WIDEST_RADIX = 16
# In a shorter row, too many of the strips are at an end.
_SHORTEST_PITCH_BYTES = 2048
# A shorter transform is finished in the second-level cache, which is cheaper than another trip.
_SHORTEST_CUT_BYTES = 1024 * 1024
# Its first trip is fastest on the shorter blocks, and takes the longer ones to save a trip.
_FIRST_BLOCK_BYTES, _LONGEST_FIRST_BLOCK_BYTES = 16 * 1024, 128 * 1024
# More cores than this would be bound by memory's bandwidth, where the fewest trips win.
_MOST_THREADS = 8


def plan_trips(step: Step, x: Spec, inner: int, element: Element) -> Sequence[Problem]:
    """For `Problem.turns`, or none where one kernel is better. `inner` counts the later axes."""
    assert isinstance(step.stage, HadamardRows)
    transform, parts, tuning = step.stage.transform, step.stage.parts, current_target().tuning
    is_plain = not (transform.base or transform.signs) and transform.arithmetic == "float"
    # Trips take the stages in order, and the bits must not depend on the kernel. In a row, every
    # stage that `Transform.stages` puts off is within the first block.
    is_in_order = inner == 1 or not tuning.spreads_shuffles
    if not (tuning.transforms_in_trips and is_plain and is_in_order):
        return ()
    turns, pitch, left, scale = [], inner * parts, transform.length, step.arguments["scale"]
    if inner == 1 and left * x.dtype.itemsize >= _SHORTEST_CUT_BYTES:
        block = _first_block(left, x.dtype.itemsize)
        turns = [_on_blocks(step, replace(transform, length=block), x, element)]
        pitch, left, scale = block * parts, left // block, 1.0
    pitch_bytes = pitch * element.size
    if left == 1 or pitch_bytes < _SHORTEST_PITCH_BYTES or pitch_bytes % CACHE_LINE:
        return ()
    for length in radices(left, _MOST_ROWS):
        turns.append(_trip(x, element, length, pitch, scale))
        pitch, scale = pitch * length, 1.0
    return turns if len(turns) == 1 or _several_pay(x, transform, inner, element) else ()


def _is_far(x: Spec, element: Element) -> bool:
    return current_target().tuning.streams(2 * x.nbytes, element.size)


def _several_pay(x: Spec, transform: Transform, inner: int, element: Element) -> bool:
    """A plan outlasts a change in the number of threads, which then costs only speed."""
    # Between trips the sums are in the result, where a half type would round them.
    if element != compute_type(element):
        return False
    if inner == 1 and x.size // transform.length < get_num_threads():
        return True
    return get_num_threads() <= _MOST_THREADS if _is_far(x, element) else inner > 1


def _first_block(length: int, item_bytes: int) -> int:
    shortest, longest = _FIRST_BLOCK_BYTES // item_bytes, _LONGEST_FIRST_BLOCK_BYTES // item_bytes
    return longest if shortest * _MOST_ROWS < length <= longest * _MOST_ROWS else shortest


def _on_blocks(step: Step, transform: Transform, x: Spec, element: Element) -> Problem:
    assert isinstance(step.stage, HadamardRows)
    stage = replace(step.stage, transform=transform)
    real = Spec((x.nbytes // element.size,), checks.dtype_of(element))
    problem = rows_problem(
        [Step(stage, step.arguments, transform_length=transform.length)],
        [real],
        real,
        rows=1,
        length=real.size,
        batch_axes=(),
        period=transform.length * stage.parts,
    )
    return replace(problem, inputs={"x": x}, outputs={"out": x})


def _trip(x: Spec, element: Element, length: int, pitch: int, scale: float) -> Problem:
    compute = compute_type(element)
    fitting = current_target().tuning.first_cache_bytes // 2 // (length * compute.size)
    narrowest = _NARROWEST_STRIP_BYTES * (2 if length == _MOST_ROWS else 1)
    width = min(max(fitting * element.size, narrowest), PAGE_BYTES) // element.size
    kernel = HadamardTrip(tuple(radices(length, _WIDEST_RADIX)), element, compute, width)
    strips, outer = math.ceil(pitch / width) + 1, x.nbytes // (element.size * length * pitch)
    streams = _is_far(x, element)
    arguments = {"inner": pitch, "strips": strips, "streams": streams, scoped(0, "scale"): scale}
    operands = {"x": x}, {"out": x}
    return Problem(kernel, outer * strips, *operands, arguments, batched=("x",), in_place=True)
