"""Choosing how a large transpose visits its cache lines, by its strides and its size."""

import math

from ..kernels.tiles import (
    LONG_RUN_BYTES,
    Method,
    block_shape,
    general_methods,
    has_half_lines,
    has_whole_lines,
    has_wide_lines,
    staged_row_bytes,
)
from ..simd.target import CACHE_LINE, CONFLICTING_STRIDE, PAGE_BYTES
from .planes import Axis, Plane, current_tuning, tile_bytes

# Beyond the caches, a tile reads a page from each source row and writes a few lines to each other.
_STREAMED_TILE_BYTES = 4096, 256
# These take its place with `Tuning.avoids_short_streams`.
_STREAMED_SQUARE_BYTES, _FAR_HALF_LINES_TILE = (1024, 1024), (512, 128)
_BUFFERED_TILE = 64, 128
# Its side with `Tuning.writes_longer_runs`, where all the result's rows share one cache set.
_ONE_SET_RUN_BYTES = 512
# Strips are long in the source's rows. A far one reads only a few of those at a time.
_NEAR_STRIP_BYTES, _FAR_STRIP = (4096, 128), (1024, 64)
_SHORTEST_STRIP = 256
# A far result whose rows compete for cache sets takes bands: bytes of each source row, and rows.
_FAR_BAND = 1024, 32
# The tiles of `Method.WHOLE_LINES` are such strips too: a height and widths, in cache lines.
_WHOLE_LINES_HEIGHT = 256
_NEAR_WHOLE_LINES, _FAR_WHOLE_LINES = 4, 8
# An array whose rows compete for cache sets is best taken in order: the result by a tile of this
# many lines, and the source by one of this many rows.
_CROWDED_RESULT_LINES, _CROWDED_SOURCE_ROWS = 64, 16
# A tile along a crowded source takes up to so many bytes from each of so many of its rows.
_ALONG_SOURCE_TILE = 512, 256
# With fewer of the result's rows open, it visits too little of each of the source's.
_FEWEST_OPEN_ROWS = 32
_SHORT_SOURCE_ROW = 4 * CACHE_LINE
_HALF_LINES_TILE = 128, 512
# In a shorter row, the steps of `Method.HALF_LINES` that overlap at its ends cost too much.
_FEWEST_HALF_LINES_COLUMNS = 64
# Diagonals gain where either stride is a multiple of this, and there are more than a few columns.
_DIAGONALS_STRIDE, _FEW_DIAGONAL_COLUMNS = 256, 32
# They are short, except beyond this many bytes moved, where only a crowded source gains.
_NEAR_DIAGONALS_BYTES = 9 * 1024 * 1024
# A tile, and the length of its diagonals, which cross all of it if they are longer.
_DIAGONALS, _TALL_DIAGONALS, _FAR_DIAGONALS = ((32, 512), 64), ((64, 64), 128), ((256, 512), 1024)
# A wider staged tile would not fit the first-level cache.
_WIDEST_STAGED_TILE = 128
# Result rows shorter than this share pages.
_LONGEST_COMPACT_ROW = 2048
# At a multiple of this stride, a tile's 64 rows fill their cache sets.
_CROWDED_STRIDE = 512
# At a multiple of this one, 16 rows do.
_FILLING_STRIDE = 2048
# At a multiple of this one, 32 rows in a huge page overfill a set of the second-level cache.
_ONE_SET_STRIDE = 64 * 1024
# Threads get about equal work from this many tiles down a plane.
_ROW_SHARES = 16


def _staging_pays(rows: Axis, columns: Axis, size: int, moved_bytes: int) -> bool:
    """It takes arrays that have left the second-level cache."""
    cache = current_tuning().second_cache_bytes
    _, width = block_shape(size, Method.STAGED, current_tuning())
    if columns.size < max(current_tuning().streams_followed, width):
        return False
    if columns.source_stride % CONFLICTING_STRIDE == 0:
        most_bytes = math.inf if size < 8 else current_tuning().most_staged_wide_bytes
        return cache < moved_bytes <= most_bytes
    # It suits a crowded result too, where a square's rows are fewer than the ways of a cache set.
    is_crowded = size == 4 and rows.out_stride % (size * CONFLICTING_STRIDE) == 0
    return is_crowded and moved_bytes > current_tuning().unstaged_crowded_bytes


def _spreads(stride: int) -> bool:
    """Whether rows this far apart fall in many cache sets."""
    return stride % _CROWDED_STRIDE != 0


def _gives_way_to_crowded_source(columns: Axis, size: int, moved_bytes: int) -> bool:
    """Whether `Method.LINES` beats whole and half lines. Far away, the misses matter more."""
    is_crowded = _as_caches_see(columns.source_stride, size) % PAGE_BYTES == 0
    return current_tuning().avoids_crowded_source and is_crowded and not is_prefetched(moved_bytes)


def _whole_lines_width(rows: Axis, columns: Axis, size: int, moved_bytes: int) -> int | None:
    """The width of a tile in cache lines, where `Method.WHOLE_LINES` is the best."""
    out_stride, source_stride = rows.out_stride, columns.source_stride
    is_wide = min(rows.size, columns.size) * size >= CACHE_LINE
    if not (has_whole_lines(size, current_tuning()) and is_wide):
        return None
    if _gives_way_to_crowded_source(columns, size, moved_bytes):
        return None
    usual = _FAR_WHOLE_LINES if is_prefetched(moved_bytes) else _NEAR_WHOLE_LINES
    if _spreads(out_stride):
        is_source_crowded = source_stride % _FILLING_STRIDE == 0
        return _CROWDED_SOURCE_ROWS * size // CACHE_LINE if is_source_crowded else usual
    # Where a block's lines on either side outnumber the ways of one set, staging is faster.
    if source_stride % PAGE_BYTES == 0 or (size == 4 and out_stride % PAGE_BYTES == 0):
        return None
    return usual if is_prefetched(moved_bytes) else _CROWDED_RESULT_LINES


def _whole_lines_tile(rows: Axis, columns: Axis, size: int, lines: int) -> tuple[int, int]:
    """It is short enough for threads to take whole rows of the result.

    Threads that divide a row both write the cache line at which they meet. On Zen 5 that takes
    up to five times as long as one thread does.
    """
    line = CACHE_LINE // size
    filling = tile_bytes() // (min(lines * line, columns.size) * size)
    height = min(max(rows.size // _ROW_SHARES, filling, 1), _WHOLE_LINES_HEIGHT * line)
    return height + -height % line, lines * line


def is_prefetched(moved_bytes: int) -> bool:
    return moved_bytes > (current_tuning().prefetched_transpose_bytes or math.inf)


def _has_short_half_lines(rows: Axis) -> bool:
    return 2 * CACHE_LINE <= rows.out_stride <= current_tuning().short_half_lines_bytes


def half_lines_pay(plane: Plane, size: int, moved_bytes: int) -> bool:
    """Whether `Method.HALF_LINES` beats the method of this true transpose."""
    height, width = block_shape(size, Method.HALF_LINES, current_tuning())
    is_wide = plane.columns.size >= _FEWEST_HALF_LINES_COLUMNS or plane.columns.size == width
    is_wide |= _has_short_half_lines(plane.rows) and plane.columns.size >= 2 * width
    fits = has_half_lines(size, current_tuning()) and is_wide and plane.rows.size >= height
    if (
        not fits
        or plane.method in (Method.BANDS, Method.HALF_LINES)
        or plane.streams
        or plane.diagonal
    ):
        return False
    is_skewed = _as_caches_see(plane.rows.out_stride, size) % CACHE_LINE != 0
    if current_tuning().half_lines_only_skewed and not is_skewed:
        return False
    if _gives_way_to_crowded_source(plane.columns, size, moved_bytes):
        return False
    if plane.follows_source and current_tuning().follows_crowded_source:
        return False
    if moved_bytes <= current_tuning().second_cache_bytes:
        return True
    # Further away, it is not worth giving up a buffer, prefetches or either array taken in order.
    is_plain = plane.method != Method.STAGED and not (plane.buffered or plane.follows_source)
    is_compact = plane.rows.out_stride < _LONGEST_COMPACT_ROW
    suits_result = current_tuning().half_lines_only_skewed or not is_compact
    return is_plain and suits_result and not is_prefetched(moved_bytes)


def half_lines_tile(rows: Axis, moved_bytes: int) -> tuple[int, int]:
    """Each of its rows has a line in flight, so crowded ones come few at a time."""
    height, width = _HALF_LINES_TILE
    if _has_short_half_lines(rows):
        return height // 4, width
    if _spreads(rows.out_stride):
        return height, width
    # A far source must still be read several lines at a time.
    return height // (2 if moved_bytes > current_tuning().second_cache_bytes else 8), width


def _as_caches_see(stride: int, size: int) -> int:
    """Rows of 1023 or 1025 elements compete for the same sets as rows of 1024 do."""
    period = min(size, 2) * CONFLICTING_STRIDE
    nearest = round(stride / period) * period
    return nearest if nearest and abs(stride - nearest) <= 2 * size else stride


def _in_far_bands(plane: Plane, size: int) -> Plane | None:
    """For a result whose rows compete for cache sets, where a miss may go to memory.

    Its tiles meet at cache lines, so unlike a narrow matrix's bands they leave few half written.
    """
    tile = _FAR_BAND[0] // size, _FAR_BAND[1]
    fits = Method.BANDS in general_methods(size, current_tuning()) and plane.rows.size >= tile[0]
    # The true stride here: over a whole band, rows that nearly compete drift into other sets.
    pays = fits and not _spreads(plane.rows.out_stride)
    return plane._replace(method=Method.BANDS, tile=tile) if pays else None


def _in_near_strips(plane: Plane, size: int, moved_bytes: int) -> Plane:
    height, width = (span // size for span in _NEAR_STRIP_BYTES)
    has_left_cache = moved_bytes > current_tuning().second_cache_bytes
    prefetches = current_tuning().prefetches_strips and has_left_cache
    return plane._replace(tile=(height, width), prefetches=prefetches)


def _in_wide_lines(plane: Plane, size: int, moved_bytes: int) -> Plane | None:
    """For a crowded result within `near_bytes`, unless a buffer or the usual strip is as fast."""
    out_stride = _as_caches_see(plane.rows.out_stride, size)
    source_stride = _as_caches_see(plane.columns.source_stride, size)
    is_aligned, shares_one_set = out_stride == plane.rows.out_stride, out_stride % PAGE_BYTES == 0
    wide = plane._replace(method=Method.WIDE_LINES)
    if source_stride % CONFLICTING_STRIDE == 0:
        pays = is_aligned and not shares_one_set and source_stride % _FILLING_STRIDE != 0
        wide = _in_near_strips(wide, size, moved_bytes)
    elif shares_one_set:
        pays = is_aligned and moved_bytes > current_tuning().unstaged_crowded_bytes
    else:
        pays = out_stride % _FILLING_STRIDE == 0
    if not (
        pays and has_wide_lines(size, current_tuning()) and plane.rows.size * size >= LONG_RUN_BYTES
    ):
        return None
    # Wide blocks take half as long again once other programs crowd the third-level cache.
    if moved_bytes > current_tuning().near_bytes // 2:
        return _in_far_bands(plane, size)
    return wide


def _in_crowded_strips(plane: Plane, size: int, moved_bytes: int) -> Plane | None:
    """Where rows compete for cache sets, a way that beats the usual strips and the buffers."""
    rows, columns = plane.rows, plane.columns
    # A step of smaller elements takes more source rows than a cache set has ways.
    if not current_tuning().transposes_in_strips or size < 4 or columns.size < _FAR_STRIP[1]:
        return None
    is_far = moved_bytes > current_tuning().near_bytes
    if not _spreads(_as_caches_see(rows.out_stride, size)):
        return _in_far_bands(plane, size) if is_far else _in_wide_lines(plane, size, moved_bytes)
    source_spreads = _spreads(_as_caches_see(columns.source_stride, size))
    if source_spreads or moved_bytes <= current_tuning().second_cache_bytes:
        return None
    # Along the source, only a step's rows are in the cache at once.
    is_compact = rows.out_stride < _LONGEST_COMPACT_ROW and not is_far
    tile = (plane.tile[0], columns.size) if is_compact else _FAR_STRIP
    return plane._replace(tile=tile, follows_source=True)


def _along_source(plane: Plane, size: int) -> Plane | None:
    """For few or crowded source rows. The first cache keeps a line of each result row in a tile."""
    rows, columns = plane.rows, plane.columns
    if size == 4 and columns.size * size < CACHE_LINE and _spreads(rows.out_stride):
        # Crowded or not: the other way round, the inner loop would take only a step or two.
        return plane._replace(follows_source=True)
    is_crowded = _as_caches_see(columns.source_stride, size) % _FILLING_STRIDE == 0
    is_wide = size >= 4 and columns.size > _CROWDED_SOURCE_ROWS
    period = math.gcd(_as_caches_see(rows.out_stride, size), PAGE_BYTES)
    room = current_tuning().first_cache_bytes // period
    if not (is_crowded and is_wide and room >= _FEWEST_OPEN_ROWS):
        return None
    tile = min(room, _ALONG_SOURCE_TILE[0] // size), _ALONG_SOURCE_TILE[1]
    return plane._replace(tile=tile, follows_source=True)


def _in_diagonals(plane: Plane, size: int, moved_bytes: int) -> Plane | None:
    """For rows that compete for cache sets. Along a row or a column, so would whole blocks."""
    rows, columns = plane.rows, plane.columns
    source_stride, out_stride = columns.source_stride, rows.out_stride
    is_crowded = source_stride % _DIAGONALS_STRIDE == 0 or out_stride % _DIAGONALS_STRIDE == 0
    is_aligned = out_stride % CACHE_LINE == 0 and has_whole_lines(size, current_tuning())
    if not (is_crowded and is_aligned and columns.size > _FEW_DIAGONAL_COLUMNS):
        return None
    source_has_one_set = source_stride % PAGE_BYTES == 0
    if size == 4 and out_stride % PAGE_BYTES == 0:
        # A block of whole lines would store more of them than the set has ways.
        fits = has_half_lines(size, current_tuning()) and rows.size * size >= _SHORT_SOURCE_ROW
        tile = _HALF_LINES_TILE
        halves = plane._replace(method=Method.HALF_LINES, tile=tile, diagonal=2 * tile[0])
        return halves if fits and not (source_has_one_set or is_prefetched(moved_bytes)) else None
    tile, length = _DIAGONALS if size == 4 and not source_has_one_set else _TALL_DIAGONALS
    if moved_bytes > _NEAR_DIAGONALS_BYTES:
        if source_stride % _FILLING_STRIDE:
            return None
        tile, length = _FAR_DIAGONALS
    return plane._replace(method=Method.WHOLE_LINES, tile=tile, diagonal=length)


def _streams_lines(plane: Plane, size: int, moved_bytes: int) -> bool:
    """Whether `StreamedCopy` pays. In a result's short rows with gaps, many lines are partial."""
    is_far = moved_bytes > (current_tuning().streamed_lines_bytes or math.inf)
    row_bytes, takes_short = plane.columns.size * size, current_tuning().streams_short_rows
    # With a single line of each source row, there are too few seams to fill a block.
    least_source_bytes = CACHE_LINE + size if takes_short else _SHORT_SOURCE_ROW
    suits_source = plane.rows.size * size >= least_source_bytes
    adjoin = row_bytes == plane.rows.out_stride
    suits_result = (takes_short and adjoin) or row_bytes >= _LONGEST_COMPACT_ROW
    # For single bytes it would take too long to compile.
    suits_size = size > 2 or (size == 2 and plane.columns.source_stride % _ONE_SET_STRIDE != 0)
    is_aligned = plane.rows.out_stride % CACHE_LINE == 0
    return is_far and suits_source and suits_result and suits_size and is_aligned


def _streamed_lines_tile(plane: Plane, size: int) -> tuple[int, int]:
    lines = current_tuning().streamed_lines_together
    if plane.rows.size * size < _SHORT_SOURCE_ROW:
        # Such rows share pages, so a tile can read more of them side by side.
        lines *= 2
    return PAGE_BYTES // size, lines * CACHE_LINE // size


def _beyond_the_caches(plane: Plane, size: int) -> Plane:
    rows, spans = plane.rows, _STREAMED_TILE_BYTES
    if current_tuning().avoids_short_streams and size >= 4:
        fits = (
            has_half_lines(size, current_tuning())
            and plane.columns.size >= _FEWEST_HALF_LINES_COLUMNS
        )
        if fits and _spreads(_as_caches_see(rows.out_stride, size)):
            return plane._replace(method=Method.HALF_LINES, tile=_FAR_HALF_LINES_TILE)
        if rows.size * size > _SHORT_SOURCE_ROW:
            spans = _STREAMED_SQUARE_BYTES
    return plane._replace(tile=(spans[0] // size, spans[1] // size), buffered=True, streams=True)


def in_lines(plane: Plane, size: int, moved_bytes: int) -> Plane:
    """Choose a true transpose's direction, and a buffer where the caches need one."""
    rows, columns = plane.rows, plane.columns
    # Where only the source's rows nearly compete, a buffer costs as much as it saves.
    if (out_stride := _as_caches_see(rows.out_stride, size)) != rows.out_stride:
        rows = rows._replace(out_stride=out_stride)
        columns = columns._replace(source_stride=_as_caches_see(columns.source_stride, size))
    is_streamed = moved_bytes > current_tuning().streaming_transpose_bytes
    if _streams_lines(plane, size, moved_bytes):
        tile = _streamed_lines_tile(plane, size)
        return plane._replace(method=Method.WHOLE_LINES, tile=tile, streams=True)
    if is_streamed and rows.out_stride > _STREAMED_TILE_BYTES[1]:
        return _beyond_the_caches(plane, size)
    if current_tuning().transposes_in_diagonals and (
        in_diagonals := _in_diagonals(plane, size, moved_bytes)
    ):
        return in_diagonals
    if current_tuning().writes_longer_runs and size < 4 and out_stride % PAGE_BYTES == 0:
        return plane._replace(tile=(_ONE_SET_RUN_BYTES // size,) * 2, buffered=True)
    if current_tuning().follows_crowded_source and (along_source := _along_source(plane, size)):
        return along_source
    if lines := _whole_lines_width(rows, columns, size, moved_bytes):
        tile = _whole_lines_tile(rows, columns, size, lines)
        # In short rows, most prefetches would fall beyond the end.
        prefetches = is_prefetched(moved_bytes) and rows.size * size > _SHORT_SOURCE_ROW
        return plane._replace(method=Method.WHOLE_LINES, tile=tile, prefetches=prefetches)
    if in_crowded_strips := _in_crowded_strips(plane, size, moved_bytes):
        return in_crowded_strips
    if _staging_pays(rows, columns, size, moved_bytes):
        lines = 8 if moved_bytes > 4 * current_tuning().second_cache_bytes else 4
        tile = staged_row_bytes(size) // size, min(lines * CACHE_LINE // size, _WIDEST_STAGED_TILE)
        prefetches = moved_bytes > current_tuning().unprefetched_staging_bytes
        return plane._replace(method=Method.STAGED, tile=tile, prefetches=prefetches)
    has_room = rows.size >= _SHORTEST_STRIP and columns.size >= _FAR_STRIP[1]
    in_strips = current_tuning().transposes_in_strips and has_room
    is_far = moved_bytes > current_tuning().near_bytes
    # The true stride here: over a whole strip, rows that nearly compete drift into other sets.
    result_spreads = _spreads(plane.rows.out_stride)
    if in_strips and is_far and result_spreads:
        return plane._replace(tile=_FAR_STRIP, follows_source=True)
    # A tile's result then stays in the first cache, and the source is read as a few plain streams.
    is_compact = rows.out_stride < _LONGEST_COMPACT_ROW and result_spreads
    # That also serves a few crowded source rows, for which a buffer would be up to 4 times slower.
    is_source_crowded = columns.source_stride % (size * CONFLICTING_STRIDE) == 0
    if is_compact and (columns.size > current_tuning().streams_followed or is_source_crowded):
        return plane._replace(follows_source=True)
    # At such a stride, a block's cache lines outnumber the ways of the sets that they fall in.
    strides = (rows.out_stride, columns.source_stride)
    if size < 8 and any(stride % (size * CONFLICTING_STRIDE) == 0 for stride in strides):
        return plane._replace(tile=_BUFFERED_TILE, buffered=True)
    if in_strips and not is_far:
        return _in_near_strips(plane, size, moved_bytes)
    return plane._replace(prefetches=is_prefetched(moved_bytes))
