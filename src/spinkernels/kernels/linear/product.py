"""The loops of the product, which every method shares."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ...simd import memory
from ...simd.control import Variable, loop, when
from ...simd.elements import F32, I32, U16, Element, compute_type
from ...simd.kernel import Invocation
from ...simd.program import Effort, features, program, tuning
from ...simd.rows import Row, Span, vectors
from ...simd.values import Index, Value, as_value, fma, minimum, where
from .layout import (
    LINE,
    PANEL,
    QUADS,
    TOKEN_GROUPS,
    TOKEN_SCALE,
    TOKEN_SUM,
    PackedGroup,
    token_group_bytes,
)
from .methods import Operands, method_for
from .microkernel import Microkernel
from .saturation import SafeTokens, could_saturate
from .scattering import ScatteredToken

#: A staged item has at most this many tokens, whose partial sums wait in scratch.
MOST_BLOCK_TOKENS = 256
# The addresses of this many tokens and one panel leave x86 no registers for further counters.
_TOKENS_THAT_CROWD_REGISTERS = 8


@dataclass(frozen=True)
class Product:
    """out[token, row] = token scale · row scale · Σ integer · code · group scale + bias[row].

    Operands: "tokens", "codes", "group_scales", "row_scales", "bias" and "out". Arguments: "rows",
    "groups", "token_bytes", "count" of tokens, "block", the tokens in an item, and "adds", which
    adds the result to "out" as a residual connection does. An item is one tile's rows for one
    block. A tile that reaches past the last row or token repeats it.
    """

    bits: int
    output: Element
    bias: Element | None
    #: The microkernel's tile.
    panels: int
    tokens: int
    #: Whether weights are unpacked once into scratch for a block's tiles, or by each in registers.
    staged: bool
    #: Whether a last tile of tokens that is at most half full is multiplied in pairs.
    has_tails: bool = False
    #: Whether no cache would keep the weight until it is next needed.
    is_uncached: bool = False

    @property
    def scatters_token(self) -> bool:
        """Only a single token gets a tile of one. At 8 bits it is too slow a stream to matter."""
        return self.is_uncached and self.tokens == 1 and self.bits != 8

    def emit(self, call: Invocation) -> None:
        program().effort = Effort.LIGHT
        _Writer(self, call).emit()


def _spans(row: Row) -> Iterable[Span]:
    if isinstance(row.length, Value):
        return vectors(row, unroll=1)
    return (Span(start, row.lanes) for start in range(0, row.length, row.lanes))


def _prefetch_all(start: Value, size: Index) -> None:
    """Wherever they begin in a cache line."""
    for offset in loop(0, size + LINE, LINE):
        memory.prefetch(start.advance(offset), cache_level=2)


class _Writer:
    def __init__(self, kernel: Product, call: Invocation) -> None:
        self.kernel, self.call = kernel, call
        self.method = method_for(features(), kernel.bits, kernel.tokens, staged=kernel.staged)
        self.tile_rows = kernel.panels * PANEL
        self.tiles = (call.integer("rows") + (self.tile_rows - 1)) // self.tile_rows
        self.groups = call.integer("groups")
        self.panel_bytes = self.groups * (kernel.bits * LINE)
        waiting = (MOST_BLOCK_TOKENS if kernel.staged else 0) + kernel.tokens
        self.sums = call.scratch(I32, waiting * self.tile_rows)
        self.safe_tokens = SafeTokens(call) if could_saturate(features(), kernel.bits) else None
        self.scattered = ScatteredToken(call) if kernel.scatters_token else None

    def emit(self) -> None:
        call, tiles = self.call, self.tiles
        # A division would take as long as a short row does.
        block = Variable(as_value(0))
        with when(call.begin >= tiles):
            block.value = call.begin // tiles
        for item in loop(call.begin, call.end):
            block.value += (item >= (block.value + 1) * tiles).to(block.value.element)
            first = block.value * call.integer("block")
            stop = minimum(first + call.integer("block"), call.integer("count"))
            if self.safe_tokens:
                self.safe_tokens.prepare(first, stop)
            emit_item = self._staged_item if self.kernel.staged else self._direct_item
            emit_item(item - block.value * tiles, first, stop)

    def _panel(self, tile: Value, member: Index) -> Value:
        """A direct tile's panels lie far apart, since memory gives more to several long streams."""
        if self.kernel.staged:
            return tile * self.kernel.panels + member
        return tile + member * self.tiles

    def _panels(self, tile: Value) -> list[tuple[Value, Value]]:
        """Where each panel's codes and scales begin."""
        last = (self.call.integer("rows") - 1) // PANEL
        indices = (minimum(self._panel(tile, i), last) for i in range(self.kernel.panels))
        return [
            (
                self.call.address("codes").advance(index * self.panel_bytes),
                self.call.address("group_scales").advance(index * self.groups * (PANEL // 2)),
            )
            for index in indices
        ]

    def _unpack(self, panels: list[tuple[Value, Value]], group: Index) -> Operands:
        each = [self.method.operands(PackedGroup(self.kernel.bits, *p, group)) for p in panels]
        return lambda step: [register for operands in each for register in operands(step)]

    def _unpack_and_prefetch(self, panels: list[tuple[Value, Value]], group: Index) -> Operands:
        if self.kernel.tokens >= _TOKENS_THAT_CROWD_REGISTERS and len(panels) == 1:
            group = memory.opaque_integer(as_value(group))
        bits, unpacked = self.kernel.bits, self._unpack(panels, group)
        ahead = tuning().weights_ahead_bytes // len(panels)
        for _, scales in panels if bits != 8 else ():
            memory.prefetch(scales.advance(group * (PANEL // 2) + ahead // 8))
        starts = [codes.advance(group * (bits * LINE) + ahead) for codes, _ in panels]
        for start in starts if self.kernel.is_uncached else ():
            memory.prefetch_page_table(start)
        lines = [start.advance(line * LINE) for line in range(bits) for start in starts]
        steps = QUADS if tuning().spreads_weight_prefetches else 1
        prefetch = memory.prefetch_once if self.kernel.is_uncached else memory.prefetch

        def operands(step: int) -> list[Value]:
            for index, line in enumerate(lines):
                if index * steps // len(lines) == step:
                    prefetch(line)
            return unpacked(step)

        return operands

    def _direct_item(self, tile: Value, first: Value, stop: Value) -> None:
        """A few tokens are bound by memory, so the weight is read once, in order."""
        panels = self._panels(tile)
        prefetches = self.kernel.tokens > 1 or tuning().prefetches_for_one_token
        operands = partial(self._unpack_and_prefetch if prefetches else self._unpack, panels)
        for token in loop(first, stop, self.kernel.tokens):
            for microkernel, sums in self._microkernels(operands, self.sums, token, stop):
                microkernel.add_run(sums, 0, self.groups)
            self._add_remainders(self.sums, panels, token, stop)
            for member in loop(0, self.kernel.panels):
                sums = self.sums.part(member * PANEL, PANEL)
                self._finish(sums, self._panel(tile, member) * PANEL, token, stop)

    def _staged_item(self, tile: Value, first: Value, stop: Value) -> None:
        """Many tokens are bound by the dot instruction, so a run of groups is unpacked once."""
        panels, width = self._panels(tile), features().vector_bytes
        step_bytes = self.kernel.panels * LINE
        group_bytes = self.method.steps * step_bytes
        # Runs of equal length, since a short last one would be mostly overhead.
        longest = tuning().staged_weight_bytes // group_bytes
        runs = (self.groups + (longest - 1)) // longest
        run = (self.groups + runs - 1) // runs
        staging = self.call.scratch(U16, longest * group_bytes // 2).address
        row_scales = self.call.address("row_scales").advance(tile * self.tile_rows, F32)
        _prefetch_all(row_scales, self.tile_rows * F32.size)
        for start in loop(0, self.groups, run):
            end = minimum(start + run, self.groups)
            for group in loop(start, end):
                unpacked, slot = self._unpack(panels, group), (group - start) * group_bytes
                for step in range(self.method.steps):
                    for index, register in enumerate(unpacked(step)):
                        place = staging.advance(slot + (step * step_bytes + index * width))
                        memory.store(place, register)
            # Each tile of tokens fetches a share of the weights that are unpacked next.
            following = where(
                end < self.groups,
                end * (self.kernel.bits * LINE),
                self.panel_bytes * self.kernel.panels,
            )
            # Their scales are too slow a stream for the hardware to prefetch.
            for _, scales in panels if self.kernel.bits != 8 else ():
                coming = scales.advance(following // (self.kernel.bits * LINE) * (PANEL // 2))
                _prefetch_all(coming, run * (PANEL // 2))
            for token in loop(first, stop, self.kernel.tokens):
                share = self._share((token - first) // self.kernel.tokens)
                wanted = [codes.advance(following + share * run * LINE) for codes, _ in panels]
                operands = partial(self._staged_operands, staging, start, wanted)
                sums = self.sums.part((token - first) * self.tile_rows, self.tile_rows)
                if tuning().prefetches_result_rows:
                    with when(end == self.groups):
                        self._prefetch_results(tile, token + self.kernel.tokens, stop)
                for microkernel, its_sums in self._microkernels(operands, sums, token, stop):
                    microkernel.add_run(its_sums, start, end)
                with when(end == self.groups):
                    self._add_remainders(sums, panels, token, stop)
                    self._finish(sums, tile * self.tile_rows, token, stop)

    def _share(self, tile: Value) -> Value:
        """The first that a tile of tokens prefetches. A run has one for each bit of a code."""
        count = tuning().staged_prefetches
        return minimum(tile * count, self.kernel.bits - count)

    def _prefetch_results(self, tile: Value, first: Index, stop: Value) -> None:
        output, rows = self.kernel.output, self.call.integer("rows")
        for token in loop(first, minimum(first + self.kernel.tokens, stop)):
            row = self.call.address("out").advance(token * rows + tile * self.tile_rows, output)
            for offset in range(0, self.tile_rows * output.size, LINE):
                memory.prefetch(row.advance(offset), cache_level=2)

    def _staged_operands(
        self, staging: Value, start: Index, wanted: list[Value], group: Index
    ) -> Operands:
        each = tuning().staged_prefetches * LINE
        for lines in wanted:
            for offset in range(0, each, LINE):
                memory.prefetch(lines.advance((group - start) * each + offset), cache_level=2)
        width, step_bytes = features().vector_bytes, self.kernel.panels * LINE
        slot = staging.advance((group - start) * (self.method.steps * step_bytes))
        return lambda step: [
            memory.load(slot.advance(step * step_bytes + offset), U16, width // 2)
            for offset in range(0, step_bytes, width)
        ]

    def _token(self, index: Index) -> Value:
        return self.call.address("tokens").advance(index * self.call.integer("token_bytes"))

    def _tile_tokens(self, first: Index, count: int) -> Callable[[Index], list[Value]]:
        """For a group, where each token's integers lie."""
        if scattered := self.scattered:
            return lambda group: [scattered.place(group)]
        last, group_bytes = self.call.integer("count") - 1, token_group_bytes(features())
        address = self.safe_tokens.address if self.safe_tokens else self._token
        tokens = [address(minimum(first + i, last)) for i in range(count)]
        return lambda group: [t.advance(group * group_bytes).advance(TOKEN_GROUPS) for t in tokens]

    def _microkernels(
        self, operands: Callable[[Index], Operands], sums: Row, first: Index, stop: Value
    ) -> Iterator[tuple[Microkernel, Row]]:
        """Those that multiply the tile of tokens from `first`, each with its part of `sums`."""
        whole, rows = self.kernel.tokens, self.tile_rows

        def starting_at(token: Index, count: int) -> tuple[Microkernel, Row]:
            places, own = self._tile_tokens(token, count), sums.part((token - first) * rows, rows)
            return Microkernel(self.method, rows, count, operands, places), own

        if not self.kernel.has_tails:
            yield starting_at(first, whole)
            return
        is_tail = stop - first <= whole // 2
        with when(~is_tail, likely=True):
            yield starting_at(first, whole)
        with when(is_tail):
            for token in loop(first, stop, 2):
                yield starting_at(token, 2)

    def _add_remainders(
        self, sums: Row, panels: list[tuple[Value, Value]], first: Index, stop: Value
    ) -> None:
        if self.safe_tokens:
            for token in loop(first, minimum(first + self.kernel.tokens, stop)):
                own = sums.part((token - first) * self.tile_rows, self.tile_rows)
                self.safe_tokens.add_remainders(token, [codes for codes, _ in panels], own)

    def _finish(self, sums: Row, start: Value, first: Index, stop: Value) -> None:
        """Turn the sums into results, for as many rows from `start` as `sums` is long."""
        kernel, call = self.kernel, self.call
        compute, rows = compute_type(kernel.output), call.integer("rows")
        # Adding zeros costs less than compiling a second kernel for the residual connections.
        zeros = memory.table(bytes(self.tile_rows * kernel.output.size))

        def write(length: Index) -> None:
            def part(name: str, element: Element, offset: Index = 0) -> Row:
                return Row(call.address(name), element, 0, compute).part(offset + start, length)

            row_scales = part("row_scales", F32)
            for token in loop(first, minimum(first + kernel.tokens, stop)):
                record, out = self._token(token), part("out", kernel.output, token * rows)
                scale = memory.load(record.advance(TOKEN_SCALE), compute)
                excess = memory.load(record.advance(TOKEN_SUM), I32) * self.method.offset
                totals = sums.part((token - first) * self.tile_rows, length)
                before = replace(out, address=where(call.integer("adds") != 0, out.address, zeros))
                for i in _spans(out):
                    bias = part("bias", kernel.bias)[i] if kernel.bias else 0.0
                    # The scales meet first, so that nothing overflows unless the result does.
                    y = fma((totals[i] - excess).to(compute), row_scales[i] * scale, bias)
                    out[i] = before[i] + y

        is_whole = rows - start >= sums.length
        with when(is_whole, likely=True):
            write(sums.length)
        with when(~is_whole & (start < rows)):
            write(rows - start)
