"""Copying between two layouts that keep some elements together, in runs of "run_bytes"."""

from dataclasses import dataclass

from ..simd import memory
from ..simd.control import loop, when
from ..simd.elements import BOOL
from ..simd.kernel import Invocation
from ..simd.program import Effort, program, tuning
from ..simd.streaming import copiers, copy_lines
from ..simd.target import CACHE_LINE
from ..simd.values import Value, constant
from .tiles import LONG_RUN_BYTES, Method, Tile, tiles


@dataclass(frozen=True)
class CopyRuns:
    """The "method" is `Method.RUNS`, or `Method.CONTIGUOUS` with an element for a run."""

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        method, run_bytes = call.integer("method"), call.integer("run_bytes")
        for tile in tiles(call):
            with when(method == Method.CONTIGUOUS):
                start, stop = tile.columns.start * run_bytes, tile.columns.stop * run_bytes
                memory.memcpy(tile.source.advance(start), tile.out.advance(start), stop - start)
            with when(method == Method.RUNS):
                _copy_runs(tile, run_bytes)


def _copy_runs(tile: Tile, run_bytes: Value) -> None:
    prefetches = constant(False, BOOL)
    if tuning().prefetches_result_rows:
        prefetches = run_bytes >= LONG_RUN_BYTES
        with when(prefetches):
            for source, out in tile.items():
                # The end of each line of the next run.
                for end in loop(run_bytes + CACHE_LINE - 1, 2 * run_bytes, CACHE_LINE):
                    memory.prefetch(out.advance(end))
                copy_lines(source, out, run_bytes)
    with when(~prefetches):
        for move in copiers(run_bytes):
            for source, out in tile.items():
                move(source, out)
