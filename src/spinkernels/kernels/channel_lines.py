"""Transposes with up to eight channels, a cache line of each channel at a time.

A block is 16 bytes of each channel. Where pixels adjoin, it lies in one vector or in two. A permute
sorts it so that each quarter of a vector holds one channel, and four blocks then exchange their
quarters. The permutes' indices come from a table, so that no count of channels costs a compilation.

A block's last vector reaches into the next block. Mixing stores blocks in order, so the
right values come last, even where two threads' tiles overlap.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..simd import memory
from ..simd.control import when
from ..simd.elements import U16, U32, Element
from ..simd.kernel import Invocation
from ..simd.shuffles import permuted, transpose_quarters
from ..simd.target import CACHE_LINE
from ..simd.values import Value, minimum
from .tiles import SQUARE_BYTES, Axis, Tile, prefetch_pixels, tiles

_QUARTERS = CACHE_LINE // SQUARE_BYTES
MOST_CHANNELS = 2 * _QUARTERS


@dataclass(frozen=True)
class CopyChannelLines:
    """A tile has every channel. The plane has at least two cache lines of each."""

    size: int
    #: Whether the pixels adjoin in the result, or else in the source.
    mixes: bool

    @property
    def _lane(self) -> Element:
        return U16 if self.size == 2 else U32

    def emit(self, call: Invocation) -> None:
        channels = call.integer("columns" if self.mixes else "rows")
        for indices in self._indices(channels):
            for tile in tiles(call, self.size):
                (self._mix if self.mixes else self._separate)(tile, channels, indices)

    def _separate(self, tile: Tile, channels: Value, indices: Sequence[Value]) -> None:
        pixels, last = self._split_off_last(tile.columns)
        step, stride = CACHE_LINE // self.size, tile.rows.out_stride
        for pixel in pixels.steps(step, pixels.paying_lead(tile.out, self.size, step, stride)):
            source, out = tile.corners(self.size, 0, pixel)
            blocks = [list(map(self._load, block)) for block in _blocks(source, channels, indices)]
            halves = ([permuted(block, half) for block in blocks] for half in indices)
            lines = [line for half in halves for line in transpose_quarters(half)]
            for channel, line in enumerate(lines):
                always_exists = channel <= len(lines) - _QUARTERS
                with nullcontext() if always_exists else when(channels > channel):
                    memory.store(out.advance(channel * stride), line)
                    prefetch_pixels(source.advance(channel * CACHE_LINE), 1)
        tile._replace(columns=last).copy_items(self.size)

    def _mix(self, tile: Tile, channels: Value, indices: Sequence[Value]) -> None:
        pixels, last = self._split_off_last(tile.rows)
        step, stride = CACHE_LINE // self.size, tile.columns.source_stride
        # Quarters beyond the channels repeat the last one.
        offsets = [minimum(i, channels - 1) * stride for i in range(_QUARTERS * len(indices))]
        for pixel in pixels.steps(step, pixels.paying_lead(tile.source, self.size, step, stride)):
            source, out = tile.corners(self.size, pixel, 0)
            lines = [self._load(source.advance(offset)) for offset in offsets]
            prefetch_pixels(out, len(lines))
            firsts = range(0, len(lines), _QUARTERS)
            halves = [transpose_quarters(lines[first : first + _QUARTERS]) for first in firsts]
            for places, *block in zip(_blocks(out, channels, indices), *halves, strict=True):
                for place, half in zip(places, indices, strict=True):
                    memory.store(place, permuted(block, half))
        tile._replace(rows=last).copy_items(self.size)

    def _split_off_last(self, pixels: Axis) -> tuple[Axis, Axis]:
        """A last block's pixels go one item at a time, since its vectors would pass the end."""
        return pixels.split_off_last(SQUARE_BYTES // self.size, CACHE_LINE // self.size)

    def _load(self, address: Value) -> Value:
        return memory.load(address, self._lane, CACHE_LINE // self._lane.size)

    def _indices(self, channels: Value) -> Iterator[list[Value]]:
        """One for each of a block's vectors. The caller's body is emitted for one, and for two."""
        row = memory.table(self._table().tobytes()).advance(channels * (2 * CACHE_LINE))
        for vectors, is_chosen in (1, channels <= _QUARTERS), (2, channels > _QUARTERS):
            with when(is_chosen):
                yield [self._load(row.advance(i * CACHE_LINE)) for i in range(vectors)]

    def _table(self) -> NDArray[np.unsignedinteger]:
        """Two vectors of indices for each count of channels, from none on."""
        pixels, lane_bytes = SQUARE_BYTES // self.size, self._lane.size
        table = np.zeros((MOST_CHANNELS + 1, 2 * CACHE_LINE // lane_bytes), f"<u{lane_bytes}")
        for channels, row in enumerate(table):
            shape = (channels, pixels) if self.mixes else (pixels, channels)
            lanes = np.arange(channels * SQUARE_BYTES // lane_bytes)
            by_element = lanes.reshape(*shape, self.size // lane_bytes)
            row[: lanes.size] = by_element.swapaxes(0, 1).ravel()
        return table


def _blocks(first: Value, channels: Value, indices: Sequence[Value]) -> list[list[Value]]:
    """Where the vectors of four blocks lie, among pixels that adjoin."""
    starts = (first.advance(block * SQUARE_BYTES * channels) for block in range(_QUARTERS))
    return [[start.advance(i * CACHE_LINE) for i in range(len(indices))] for start in starts]
