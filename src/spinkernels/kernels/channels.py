"""Transposes with one short side, as between NCHW and NHWC images.

That side counts the channels, and the other the pixels. In one of the two arrays the pixels adjoin,
each with all its channels. A tile has every channel.
"""

from itertools import chain

from ..simd import memory
from ..simd.control import loop, when
from ..simd.elements import U32, UNSIGNED, Element
from ..simd.program import features, tuning
from ..simd.shuffles import transpose_squares
from ..simd.target import CACHE_LINE
from ..simd.values import Value, concatenate, minimum
from .tiles import (
    SQUARE_BYTES,
    Axis,
    Method,
    Tile,
    block_shape,
    last_pixels,
    prefetch_pixels,
    store_to_row,
)

# For this many channels, the shuffles that LLVM chooses for AVX2 take twice as long as ours.
_SLOWLY_SEPARATED = 4


def separate(tile: Tile, size: int, channels: int) -> None:
    element, (_, pixels) = UNSIGNED[8 * size], block_shape(size, Method.SEPARATE, tuning())
    for pixel in tile.columns.steps(pixels):
        source = tile.source.advance(pixel * channels, element)
        for channel, row in enumerate(_separated(source, element, pixels, channels)):
            out = tile.out.advance(channel * tile.rows.out_stride).advance(pixel, element)
            store_to_row(out, row)


def _separated(source: Value, element: Element, pixels: int, channels: int) -> list[Value]:
    """Two squares' width of each channel."""
    if channels != _SLOWLY_SEPARATED or features().vector_bytes != 2 * SQUARE_BYTES:
        mixed = memory.load(source, element, pixels * channels)
        return [mixed.shuffle(range(channel, mixed.width, channels)) for channel in range(channels)]
    side = pixels // 2
    places = (source.advance(i * SQUARE_BYTES) for i in range(2 * channels))
    pieces = [memory.load(place, element, side) for place in places]
    # Each half of a vector is sorted by channel, so that a channel's run is one wider element.
    order = sorted(range(pixels), key=lambda lane: (lane // side, lane % channels))
    runs = [concatenate(pieces[i::channels]).shuffle(order).view(U32) for i in range(channels)]
    return [row.view(element) for row in transpose_squares(runs)]


def mix(tile: Tile, size: int, channels: int) -> None:
    element, (pixels, _) = UNSIGNED[8 * size], block_shape(size, Method.MIX, tuning())
    for pixel in tile.rows.steps(pixels):
        source = tile.source.advance(pixel, element)
        planes = [
            memory.load(source.advance(channel * tile.columns.source_stride), element, pixels)
            for channel in range(channels)
        ]
        padding = planes[:1] * ((1 << (channels - 1).bit_length()) - channels)
        lanes = (i % channels * pixels + i // channels for i in range(pixels * channels))
        mixed = concatenate(planes + padding).shuffle(lanes)
        memory.store(tile.out.advance(pixel * channels, element), mixed)


def _split_off_last(pixels: Axis, size: int) -> tuple[Axis, Axis]:
    """The last few pixels go one item at a time, since their squares would pass the end."""
    return pixels.split_off_last(last_pixels(size), features().vector_bytes // size)


def separate_in_squares(tile: Tile, size: int, prefetches: Value | None = None) -> None:
    """A pixel's last square also reads the next pixels' channels, and drops them."""
    side, lanes, channels = SQUARE_BYTES // size, features().vector_bytes // size, tile.rows.stop
    pixels, last = _split_off_last(tile.columns, size)
    lead = pixels.paying_lead(tile.out, size, lanes, tile.rows.out_stride)
    # Half a square takes half the shuffles, and unlike a whole one of bytes it fits 16 registers.
    together = min(side, features().registers // 2)
    for first in loop(0, channels, together):
        for pixel in pixels.steps(lanes, lead):
            source, out = tile.corners(size, first, pixel)
            if prefetches is not None and tuning().pixels_ahead_bytes:
                # Each pass over the tile fetches its share of the next one.
                with when(prefetches):
                    coming = tile.corners(size, 0, pixel + (pixels.stop - pixels.start))[0]
                    prefetch_pixels(coming.advance(first * CACHE_LINE), together)
            for i, row in enumerate(tile.squares(size, source, 0, lanes, side)[:together]):
                with when(first + i < channels):
                    store_to_row(out.advance(i * tile.rows.out_stride), row)
    tile._replace(columns=last).copy_items(size)


def mix_in_squares(tile: Tile, size: int) -> None:
    """A pixel's last square also writes to the next pixels, so squares go from last to first.

    A thread's last store to any byte is then right, even where two threads' tiles overlap.
    """
    element, side = UNSIGNED[8 * size], SQUARE_BYTES // size
    lanes, channels = features().vector_bytes // size, tile.columns.stop
    pixels, last = _split_off_last(tile.rows, size)
    lead = pixels.paying_lead(tile.source, size, lanes, tile.columns.source_stride)
    for done in loop(0, channels, side):
        first = (channels - 1) // side * side - done
        sources = [
            tile.source.advance(minimum(first + i, channels - 1) * tile.columns.source_stride)
            for i in range(side)
        ]
        for pixel in pixels.steps(lanes, lead):
            planes = [memory.load(at.advance(pixel, element), element, lanes) for at in sources]
            squares = zip(*(row.split(side) for row in transpose_squares(planes)), strict=True)
            out = tile.out.advance(pixel * pixels.out_stride).advance(first, element)
            for i, piece in enumerate(chain.from_iterable(squares)):
                memory.store(out.advance(i * pixels.out_stride), piece)
    tile._replace(rows=last).copy_items(size)
