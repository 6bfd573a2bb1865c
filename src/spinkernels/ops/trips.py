"""Planning a long Hadamard, or one across rows, as a few plain trips through memory.

H of length a·b is H of length a on neighbours, and then H of length b between those results. Each
trip is nearly as fast as a copy, and threads can share it even where there is only one row.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..kernels.hadamard.columns import STREAMED_STRIP_BYTES
from ..kernels.hadamard.rolling import RollingColumns
from ..kernels.hadamard.rolling_blocks import RollingBlocks, rolling_block_bytes
from ..kernels.hadamard.rows import HadamardRows
from ..kernels.hadamard.transform import radices
from ..kernels.hadamard.trips import HadamardTrip
from ..kernels.pipeline import scoped
from ..runtime.plan import Problem, Spec
from ..runtime.threads import get_num_threads
from ..simd.elements import Element, compute_type
from ..simd.kernel import Kernel
from ..simd.target import CACHE_LINE, PAGE_BYTES
from . import checks
from .plans import current_target
from .rows import Step, rows_problem

# A trip of two passes combines at most this many rows.
_MOST_ROWS, _WIDEST_RADIX = 256, 16
# For `Tuning.takes_plain_trips`. More would overfill a cache set, and spill from 16 registers.
_FEW_ROWS = 8
# Up to this many rows, a rolling trip takes hardly longer than a copy.
_MOST_FIRST_ROWS = 64
# A row of its panel. Longer ones push the panel out of the first-level cache.
_PANEL_ROW_BYTES = 512
# A panel of `_MOST_ROWS` or more has left it anyway, and memory serves longer runs faster.
_WIDE_PANEL_ROW_BYTES = 2048
# With a shorter row than this, a panel of more than two passes gains nothing on two threads.
_TALL_PANEL_ROW_BYTES = 1024
# With fewer in a row, too many of the strips are at an end.
_FEWEST_STRIPS = 4
# A row is cut for idle threads from this many blocks on. A near one's have this size.
_FEWEST_SHARED_BLOCKS, _NEAR_BLOCK_BYTES = 8, 128 * 1024
# From this many, a far one is cut for one thread too. A shorter one gains less with a given result
# than it loses with a new one, whose pages the system has just brought into the caches. A row of
# one block needs no second trip, so it always gains.
_FEWEST_FAR_BLOCKS = 64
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
    tuning = current_target().tuning
    pays = tuning.transforms_in_trips and (tuning.prefers_trips or _is_far(x, element))
    if not ((pays or tuning.takes_plain_trips) and is_plain):
        return ()
    # Between trips the sums are in the result, where a half type would round them.
    is_wide = element == compute_type(element)
    if inner == 1:
        return (_along_rows if pays else _in_parts)(step, x, element) if is_wide else ()
    length, pitch = transform.length, inner * step.stage.parts
    if length == 1 or not _fills_strips(pitch * element.size):
        return ()
    if not pays:
        return [_plain_trip(x, element, length, pitch, scale)] if length <= _FEW_ROWS else ()
    turns = _across_rows(x, element, length, pitch, scale)
    return turns if is_wide or len(turns) == 1 else ()


def _in_parts(step: Step, x: Spec, element: Element) -> Sequence[Problem]:
    """The one kernel's passes, with the last on its own so that threads can share a row."""
    assert isinstance(step.stage, HadamardRows)
    length = step.stage.transform.length
    if not _is_shared(x, length, _NEAR_BLOCK_BYTES // x.dtype.itemsize):
        return ()
    part = length // _FEW_ROWS
    last = _plain_trip(x, element, _FEW_ROWS, part * step.stage.parts, 1.0)
    return [_on_blocks(step, x, element, part), last]


def _is_shared(x: Spec, length: int, block: int) -> bool:
    """The one kernel cannot share a row between threads."""
    return x.size // length < get_num_threads() and length >= _FEWEST_SHARED_BLOCKS * block


def _fills_strips(pitch_bytes: int) -> bool:
    return pitch_bytes >= _FEWEST_STRIPS * _PANEL_ROW_BYTES and pitch_bytes % CACHE_LINE == 0


def _along_rows(step: Step, x: Spec, element: Element) -> Sequence[Problem]:
    assert isinstance(step.stage, HadamardRows)
    length, is_far = step.stage.transform.length, _is_far(x, element)
    block_bytes = rolling_block_bytes(current_target().features) if is_far else _NEAR_BLOCK_BYTES
    block = block_bytes // x.dtype.itemsize
    is_shared, parts = _is_shared(x, length, block), step.stage.parts
    if is_far and (is_shared or length == block or length >= _FEWEST_FAR_BLOCKS * block):
        kernel = RollingBlocks(replace(step.stage.transform, length=block), parts, element)
        arguments = {"streams": True, scoped(0, "scale"): step.arguments["scale"]}
        first = _turn(kernel, x.size // block, x, arguments)
        # In place, the one kernel has no result to fetch, and is a tenth faster than two trips.
        first = replace(first, in_place=is_shared or length == block)
    elif is_shared:
        # Each thread has too few blocks for `RollingBlocks` to overlap.
        first = _on_blocks(step, x, element, block)
    else:
        return ()
    return [first, *_later_trips(x, element, length // block, block * parts)]


def _across_rows(
    x: Spec, element: Element, length: int, pitch: int, scale: float
) -> Sequence[Problem]:
    tuning = current_target().tuning
    # Trips take the stages in order, and the bits must not depend on the kernel. Along a row that
    # is no obstacle: every stage that `Transform.stages` puts off is within the first block.
    if tuning.spreads_shuffles:
        return ()
    if _MOST_ROWS < length <= tuning.tallest_panel_bytes // _TALL_PANEL_ROW_BYTES:
        return [_tall_trip(x, element, length, pitch, scale)]
    is_bound_by_memory = _is_far(x, element) and get_num_threads() > _MOST_THREADS
    has_narrow_strips = length * STREAMED_STRIP_BYTES > tuning.widened_strip_bytes
    several_pay = (tuning.prefers_trips or has_narrow_strips) and not is_bound_by_memory
    if length > _MOST_ROWS and not several_pay:
        return ()
    most_first = _MOST_FIRST_ROWS if tuning.prefers_trips else _MOST_ROWS
    first = length if length <= _MOST_ROWS else min(length // _WIDEST_RADIX, most_first)
    trip = _plain_trip if first <= _WIDEST_RADIX else _rolling_trip
    later = _later_trips(x, element, length // first, pitch * first)
    return [trip(x, element, first, pitch, scale), *later]


def _is_far(x: Spec, element: Element) -> bool:
    return current_target().tuning.streams(2 * x.nbytes, element.size)


def _has_wide_panel(x: Spec, element: Element, length: int, pitch: int) -> bool:
    """Whether a trip rolls, with `_WIDE_PANEL_ROW_BYTES`. With fewer rows, that gains nothing."""
    is_long = pitch * element.size >= _FEWEST_STRIPS * _WIDE_PANEL_ROW_BYTES
    suits = is_long and length == _WIDEST_RADIX**2
    return current_target().tuning.streams_trips_in_place and suits and _is_far(x, element)


def _inputs(x: Spec) -> dict[str, Spec | None]:
    return {"x": x, scoped(0, "signs"): None}


def _turn(kernel: Kernel, items: int, x: Spec, arguments: Mapping[str, int | float]) -> Problem:
    return Problem(kernel, items, _inputs(x), {"out": x}, arguments, batched=("x",), in_place=True)


def _on_blocks(step: Step, x: Spec, element: Element, block: int) -> Problem:
    """The one kernel, for transforms of this shorter length."""
    assert isinstance(step.stage, HadamardRows)
    stage = replace(step.stage, transform=replace(step.stage.transform, length=block))
    step, period = replace(step, stage=stage, transform_length=block), block * stage.parts
    real = Spec((x.nbytes // element.size,), checks.dtype_of(element))
    problem = rows_problem(
        [step], [real], real, rows=1, length=real.size, batch_axes=(), period=period
    )
    return replace(problem, inputs=_inputs(x), outputs={"out": x})


def _later_trips(x: Spec, element: Element, length: int, pitch: int) -> list[Problem]:
    turns = []
    for rows in radices(length, _MOST_ROWS):
        trip = _rolling_trip if _has_wide_panel(x, element, rows, pitch) else _plain_trip
        turns.append(trip(x, element, rows, pitch, 1.0))
        pitch *= rows
    return turns


def _plain_trip(x: Spec, element: Element, length: int, pitch: int, scale: float) -> Problem:
    passes, compute = tuple(radices(length, _WIDEST_RADIX)), compute_type(element)
    # Two passes rely on the hardware's prefetcher, which follows a page.
    width = PAGE_BYTES // element.size
    if len(passes) == 1:
        fitting = current_target().tuning.first_cache_bytes // 2 // (length * compute.size)
        width = min(fitting, width)
    kernel = HadamardTrip(passes, element, compute, width)
    return _in_strips(kernel, x, element, length, pitch, math.ceil(pitch / width) + 1, scale)


def _rolling_trip(x: Spec, element: Element, length: int, pitch: int, scale: float) -> Problem:
    is_wide = _has_wide_panel(x, element, length, pitch)
    row_bytes = _WIDE_PANEL_ROW_BYTES if is_wide else _PANEL_ROW_BYTES
    return _in_panels(x, element, radices(length, _WIDEST_RADIX), row_bytes, pitch, scale)


def _tall_trip(x: Spec, element: Element, length: int, pitch: int, scale: float) -> Problem:
    """Memory hides only the outer two passes, so those are the widest."""
    passes = [_WIDEST_RADIX, *radices(length // _WIDEST_RADIX**2, _WIDEST_RADIX), _WIDEST_RADIX]
    has_room = length * _WIDE_PANEL_ROW_BYTES <= current_target().tuning.tallest_panel_bytes
    is_wide = has_room and pitch * element.size >= _FEWEST_STRIPS * _WIDE_PANEL_ROW_BYTES
    row_bytes = _WIDE_PANEL_ROW_BYTES if is_wide else _TALL_PANEL_ROW_BYTES
    return _in_panels(x, element, passes, row_bytes, pitch, scale)


def _in_panels(
    x: Spec, element: Element, passes: Sequence[int], row_bytes: int, pitch: int, scale: float
) -> Problem:
    compute = compute_type(element)
    kernel = RollingColumns(tuple(passes), element, compute, row_bytes // compute.size)
    strips = math.ceil(pitch / kernel.width)
    return _in_strips(kernel, x, element, math.prod(passes), pitch, strips, scale)


def _in_strips(
    kernel: Kernel, x: Spec, element: Element, length: int, pitch: int, strips: int, scale: float
) -> Problem:
    outer, streams = x.nbytes // (element.size * length * pitch), _is_far(x, element)
    arguments = {"inner": pitch, "strips": strips, "streams": streams, scoped(0, "scale"): scale}
    return _turn(kernel, outer * strips, x, arguments)
