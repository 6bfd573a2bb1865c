"""Choosing a copy's plane, and the method that suits its shape."""

from collections.abc import Iterator

from ..kernels.channel_lines import MOST_CHANNELS
from ..kernels.tiles import (
    LONG_RUN_BYTES,
    SQUARE_BYTES,
    Method,
    block_shape,
    channel_counts,
    general_methods,
)
from ..simd.target import CACHE_LINE, CACHE_WAYS, CONFLICTING_STRIDE
from .lines import half_lines_pay, half_lines_tile, in_lines, is_prefetched
from .patterns import is_small, plane_of_patterns
from .planes import (
    NO_AXIS,
    Axis,
    Plane,
    current_tuning,
    square_tile,
    stretched_tile,
    take_nearest_in_source,
    tile_bytes,
)
from .plans import current_target

# The tile of `Tuning.bands_short_runs`, and the lengths of run that gain from it.
_BAND_OF_RUNS, _BANDED_RUN_BYTES = (32, 8), range(32, 512)
# Where one side has up to so many runs, only the shorter ones gain.
_FEW_RUNS, _BANDED_RUN_BYTES_IF_FEW = 16, range(32, 256)
# An inner loop below this length gives way to the longest axis, and among equals the densest.
_SHORT_LOOP = 8
# With fewer pixels, the overlapping last vector and the items after it cost too much.
_MANY_PIXELS = 1024
# So do those of `CopyChannelLines`, where a channel has fewer bytes than this.
_SHORTEST_PERMUTED_BYTES = 2048


def _tile_of_runs(rows: Axis, columns: Axis, run_bytes: int) -> tuple[int, int]:
    if run_bytes < LONG_RUN_BYTES:
        return square_tile(rows, columns, run_bytes)
    if current_tuning().prefetches_result_rows:
        # Long runs need not fit the cache, but the hardware prefetches only a few source rows.
        return square_tile(rows, columns, run_bytes // 4)
    # Runs of whole cache lines gain nothing from tiling, so one array is taken in order.
    return stretched_tile(rows, columns, 1, 4 * tile_bytes() // run_bytes)


def _plane_of_runs(rows: Axis, columns: Axis, run_bytes: int, moved_bytes: int) -> Plane:
    has_few = min(rows.size, columns.size) <= _FEW_RUNS
    banded = _BANDED_RUN_BYTES_IF_FEW if has_few else _BANDED_RUN_BYTES
    if current_tuning().bands_short_runs and run_bytes in banded:
        return Plane(
            Method.RUNS, rows, columns, stretched_tile(rows, columns, *_BAND_OF_RUNS), run_bytes
        )
    least_bytes = current_tuning().runs_follow_source_bytes
    may_follow_source = least_bytes is not None and moved_bytes >= least_bytes
    if may_follow_source and run_bytes >= LONG_RUN_BYTES and 1 < rows.size <= columns.size:
        # With the source in order, the result is written as fewer streams than would be read.
        rows, columns = columns, rows
    return Plane(Method.RUNS, rows, columns, _tile_of_runs(rows, columns, run_bytes), run_bytes)


def _channel_methods(rows: Axis, columns: Axis, size: int) -> Iterator[tuple[Method, bool]]:
    """Those for short pixels that adjoin in one array, and whether each beats `Method.SQUARES`."""
    is_wide = current_target().features.vector_bytes > SQUARE_BYTES
    if size < rows.out_stride == columns.size * size < CACHE_LINE:
        method = Method.MIX if columns.size in channel_counts(size) else Method.MIX_SQUARES
        yield method, size >= 4 or (is_wide and rows.size >= _MANY_PIXELS)
    if size < columns.source_stride == rows.size * size < CACHE_LINE:
        method = Method.SEPARATE if rows.size in channel_counts(size) else Method.SEPARATE_SQUARES
        yield method, is_wide and columns.size >= _MANY_PIXELS


def _pixels_in_tile(channels: int, size: int) -> int:
    """Whole cache lines of each channel."""
    return tile_bytes() // (channels * CACHE_LINE) * CACHE_LINE // size


def _plane_of_channel_lines(rows: Axis, columns: Axis, size: int) -> Plane | None:
    is_transpose = rows.source_stride == columns.out_stride == size
    # Not every AVX-512 can permute bytes.
    if not (current_tuning().transposes_channel_lines and is_transpose and 1 < size < SQUARE_BYTES):
        return None
    mixes = columns.size < rows.size
    channels, pixels = (columns, rows) if mixes else (rows, columns)
    adjoin = (rows.out_stride if mixes else columns.source_stride) == channels.size * size
    # Fewer channels have shuffles of their own, or else would fill half of each vector.
    gains = max(channel_counts(size).stop, 3) <= channels.size <= MOST_CHANNELS
    if not (adjoin and gains and pixels.size * size >= _SHORTEST_PERMUTED_BYTES):
        return None
    # It passes over a tile once, so the tile need not fit the cache.
    length = 4 * _pixels_in_tile(channels.size, size)
    if mixes:
        return Plane(Method.MIX_PERMUTED, rows, columns, (length, channels.size))
    return Plane(Method.SEPARATE_PERMUTED, rows, columns, (channels.size, length))


def _transposing_method(rows: Axis, columns: Axis, size: int) -> Method | None:
    if not rows.source_stride == columns.out_stride == size < SQUARE_BYTES:
        return None
    methods = general_methods(size, current_tuning())
    is_crowded = rows.size >= CACHE_WAYS and rows.out_stride % (4 * CONFLICTING_STRIDE) == 0
    if is_crowded and Method.BANDS in methods:
        # A band leaves a line half written in every row, and these all fall in one cache set.
        methods.remove(Method.BANDS)
    for method, beats_squares in _channel_methods(rows, columns, size):
        methods.insert(methods.index(Method.SQUARES) + (not beats_squares), method)
    for method in methods:
        least_rows, least_columns = block_shape(size, method, current_tuning())
        if rows.size >= least_rows and columns.size >= least_columns:
            return method
    return None


def choose_plane(axes: list[Axis], size: int, moved_bytes: int) -> Plane:
    """Take the axes of the plane out of `axes`."""
    columns = axes.pop() if axes else Axis(1, size, size)
    if columns.source_stride == columns.out_stride == size:
        run_bytes = columns.size * size
        if not axes or run_bytes > tile_bytes():
            tile = 1, 4 * tile_bytes() // size
            return Plane(Method.CONTIGUOUS, NO_AXIS, columns, tile, run_bytes=size)
        columns = axes.pop()
        rows = take_nearest_in_source(axes)
        return _plane_of_runs(rows, columns, run_bytes, moved_bytes)

    rows = take_nearest_in_source(axes)
    if in_channel_lines := _plane_of_channel_lines(rows, columns, size):
        return in_channel_lines
    method = _transposing_method(rows, columns, size) or Method.ELEMENTS
    if axes and method not in (Method.MIX, Method.SEPARATE) and is_small(rows, columns, size):
        return plane_of_patterns(rows, columns, axes, size)
    if method == Method.ELEMENTS and columns.size < _SHORT_LOOP:
        axes += rows, columns
        longest = max(axes, key=lambda a: (a.size, -abs(a.source_stride) - abs(a.out_stride)))
        columns = axes.pop(axes.index(longest))
        rows = take_nearest_in_source(axes)
    plane = Plane(method, rows, columns, square_tile(rows, columns, size))
    if method == Method.MIX_SQUARES:
        plane = plane._replace(tile=(_pixels_in_tile(columns.size, size), columns.size))
    if method == Method.SEPARATE_SQUARES:
        tile = rows.size, _pixels_in_tile(rows.size, size)
        plane = plane._replace(tile=tile, prefetches=is_prefetched(moved_bytes))
    if method == Method.BANDS:
        plane = plane._replace(prefetches=columns.source_stride == rows.size * size)
    if method == Method.LINES:
        plane = in_lines(plane, size, moved_bytes)
    if method != Method.ELEMENTS and half_lines_pay(plane, size, moved_bytes):
        return Plane(Method.HALF_LINES, rows, columns, half_lines_tile(rows, moved_bytes))
    return plane
