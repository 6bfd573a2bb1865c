"""Parts of a kernel's work, run alone, to show which of them binds it."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product, starmap

import numpy as np

from spinkernels.kernels.linear.layout import GROUP, LINE, PANEL
from spinkernels.kernels.linear.methods import method_for
from spinkernels.kernels.linear.microkernel import Microkernel
from spinkernels.kernels.pipeline import RowLoop
from spinkernels.ops.arrays import allocate, spec_of
from spinkernels.ops.fuse import plan_stages
from spinkernels.ops.hadamard import HADAMARD_INT16
from spinkernels.ops.plans import current_target, plan_for
from spinkernels.ops.rows import Step, rows_problem
from spinkernels.ops.stages import parameters_of
from spinkernels.runtime.plan import Problem, Spec
from spinkernels.simd import memory, streaming
from spinkernels.simd.control import Variable, loop, when
from spinkernels.simd.elements import I32, U16
from spinkernels.simd.program import Effort, features, program, target, tuning
from spinkernels.simd.rows import Span, vectors_aligned_to
from spinkernels.simd.streaming import copy_lines
from spinkernels.simd.target import PAGE_BYTES
from spinkernels.simd.values import constant, fma

from .timing import fastest

_PIECE = 4096
_RESULT = Spec((64,), np.dtype(np.int32))


@dataclass(frozen=True)
class _Read:
    streams: int
    bytes_ahead: int

    def emit(self, call):
        seen, piece = Variable(constant(0, I32, 64)), _PIECE // self.streams
        for start in loop(call.begin * piece, call.end * piece, 256):
            for stream in range(self.streams):
                address = call.address("x").advance(call.integer("items") * piece * stream + start)
                for line in range(0, 256, LINE) if self.bytes_ahead else ():
                    memory.prefetch(address.advance(line + self.bytes_ahead))
                seen.value |= memory.load(address, I32, 64)
        memory.store(call.address("out"), seen.value)


def plain_read(array):
    """A function that reads the array's bytes, on as many threads as spinkernels is set to."""
    x = array.reshape(-1).view(np.uint8)
    items, inputs = x.size // _PIECE, {"x": Spec(x.shape, x.dtype)}
    kernels = starmap(_Read, product((1, 2, 4), (0, 1024, 2048)))
    problems = (Problem(k, items, inputs, {"out": _RESULT}, {"items": items}) for k in kernels)
    return fastest(partial(plan_for(p).run, x, np.empty(*_RESULT)) for p in problems)


@dataclass(frozen=True)
class _Dots:
    """The many-token microkernel on operands that never leave the first-level cache."""

    bits: int

    def emit(self, call):
        program().effort = Effort.LIGHT
        panels, tokens = tuning().staged_tile
        method, lanes = method_for(features(), self.bits, tokens, staged=True), target().lanes(I32)
        count, x = panels * PANEL // lanes, call.address("x")
        sums = call.scratch(I32, tokens * panels * PANEL)

        def operands(_group):
            memory.forget_loads()
            return lambda step: [
                memory.load(x.advance(4 * lanes * (step * count + i)), U16, 2 * lanes)
                for i in range(count)
            ]

        places = [x.advance(LINE * token) for token in range(tokens)]
        microkernel = Microkernel(method, panels * PANEL, tokens, operands, lambda _: places)
        microkernel.add_run(sums, 0, call.end - call.begin)
        parts = (sums[Span(at, lanes)] for at in range(0, sums.length, lanes))
        memory.store(call.address("out"), sum(parts))


def peak_dots(products, bits):
    """A function that does this many multiplications and nothing else."""
    panels, tokens = current_target().tuning.staged_tile
    x = allocate(Spec((1 << 16,), np.dtype(np.uint8)), aligned=True)
    x[:] = np.random.default_rng(0).integers(0, 256, x.size)
    items = products // (panels * PANEL * tokens * GROUP)
    problem = Problem(_Dots(bits), items, {"x": Spec(x.shape, x.dtype)}, {"out": _RESULT})
    return partial(plan_for(problem).run, x, np.empty(*_RESULT))


@dataclass(frozen=True)
class _FirstRow(RowLoop):
    def _locate(self, call, item):
        return super()._locate(call, 0)


def in_cache(stages, *inputs):
    """A function that runs the stages once for each row, but on one aligned row that stays near."""
    parameters = [array for stage in stages for array in parameters_of(stage).values()]
    specs = [None if array is None else spec_of(array) for array in (*inputs, *parameters)]
    return _on_first_row(plan_stages(stages, *specs), inputs, parameters)


def int16_in_cache(x, convention):
    """`in_cache` for `hadamard_int16`, which is no stage."""
    return _on_first_row(HADAMARD_INT16.planner(spec_of(x), -1, convention), [x], [])


def _on_first_row(problem, inputs, parameters):
    problem = replace(problem, kernel=_FirstRow(**vars(problem.kernel)))
    aligned = [allocate(spec_of(x), aligned=True) for x in inputs]
    for copy, x in zip(aligned, inputs, strict=True):
        copy[...] = x
    outputs = [allocate(spec, aligned=True) for spec in problem.outputs.values()]
    return partial(plan_for(problem).run, *aligned, *parameters, *outputs)


@dataclass(frozen=True)
class _Affine:
    def emit(self, scope, inputs, out):
        (x,) = inputs
        weight, bias = (scope.parameter(name, x.element, x.length) for name in ("weight", "bias"))
        for i in vectors_aligned_to(out, x, weight, bias):
            out[i] = fma(x[i], weight[i], bias[i])


def affine(x, weight, bias, out):
    """A function that computes x·weight + bias: a layer norm's last step, with no statistics."""
    step = Step(_Affine(), parameters={"weight": spec_of(weight), "bias": spec_of(bias)})
    rows, length = x.shape
    problem = rows_problem(
        [step], [spec_of(x)], spec_of(out), rows=rows, length=length, batch_axes=[0]
    )
    return partial(plan_for(problem).run, x, weight, bias, out)


@dataclass(frozen=True)
class _Lines:
    """A transpose's loads and stores, a whole cache line at a time, with nothing rearranged."""

    shape: tuple
    size: int
    tile: tuple
    follows_source: bool
    rows_ahead: int

    def emit(self, call):
        (rows, columns), (height, width), size = self.shape, self.tile, self.size
        down, across = rows // height, columns // width
        for tile in loop(call.begin, call.end):
            if self.follows_source:
                row, column = tile // across * height, tile % across * width
            else:
                row, column = tile % down * height, tile // down * width
            source = call.address("x").advance((row * columns + column) * size)
            out = call.address("out").advance((column * rows + row) * size)
            for step in loop(0, height * width, unrolled := max(height, width)):
                first = source.advance(step // width * (columns * size))
                first_out = out.advance(step // height * (rows * size))
                for at in range(0, unrolled, LINE // size):
                    line = first.advance((at // width * columns + at % width) * size)
                    if self.rows_ahead:
                        memory.prefetch(line.advance(self.rows_ahead * columns * size))
                    place = (at // height * rows + at % height) * size
                    copy_lines(line, first_out.advance(place), LINE)


def transposed_lines(x):
    """The fastest of many tilings of `_Lines`, on aligned arrays. x's sides are whole tiles."""
    source, out = (allocate(spec_of(x), aligned=True) for _ in range(2))
    source[...] = x
    tiles = [(32, 64), (32, 256), (64, 64), (64, 128), (128, 32), (128, 64)]
    runs = []
    for tile, *options in product(tiles, (False, True), (0, 8)):
        kernel, items = _Lines(x.shape, x.itemsize, tile, *options), x.size // (tile[0] * tile[1])
        problem = Problem(kernel, items, {"x": spec_of(x)}, {"out": spec_of(x)})
        runs.append(partial(plan_for(problem).run, source, out))
        out[...] = 0
        runs[-1]()
        assert np.array_equal(np.sort(out, None), np.sort(x, None)), "a line was left out"
    return fastest(runs)


def plain_copy(moved_bytes):
    """NumPy's copy of as many bytes as a case reads and writes.

    It takes the fastest of a few distances between the arrays within their pages. At some, Zen 3
    takes nine times as long.
    """
    size = moved_bytes // 2
    rooms = (np.ones(size + 2 * PAGE_BYTES, np.uint8) for _ in range(2))
    source, result = (room[-room.ctypes.data % PAGE_BYTES :] for room in rooms)
    starts = range(0, PAGE_BYTES, PAGE_BYTES // 4)
    return fastest(partial(np.copyto, result[at:][:size], source[:size]) for at in starts)


def two_trips(x, out):
    """A function that passes from the input to the result, and then over the result."""
    return lambda: np.negative(np.negative(x, out=out), out=out)


@dataclass(frozen=True)
class _Strips:
    """Each strip of columns into scratch and out past the caches, with no arithmetic."""

    rows: int
    row_bytes: int
    strip_bytes: int
    rows_ahead: int
    #: Whether each row of a strip goes out just as the next strip's takes its place.
    rolls: bool

    def emit(self, call):
        size, held = self.strip_bytes, call.scratch(U16, self.rows * self.strip_bytes // 2).address

        def read(strip, row):
            x = call.address("x").advance(strip * size + row * self.row_bytes)
            for line in range(0, size, LINE):
                memory.prefetch(x.advance(self.rows_ahead * self.row_bytes + line), cache_level=2)
            copy_lines(x, held.advance(row * size), size)

        def write(strip, row):
            out = call.address("out").advance(strip * size + row * self.row_bytes)
            streaming.stream(held.advance(row * size), out, size)

        for strip in loop(call.begin, call.end + 1):
            steps = (strip > call.begin, write, strip - 1), (strip < call.end, read, strip)
            for together in [steps] if self.rolls else zip(steps):
                for row in loop(0, self.rows):
                    for exists, move, which in together:
                        with when(exists):
                            move(which, row)
        memory.finish_streaming()


def columns_moved(x):
    """The fastest way to bring each column's elements together: in strips, or in two trips."""
    source, out = (allocate(spec_of(x), aligned=True) for _ in range(2))
    source[...] = x
    runs = [two_trips(source, out)]
    for size, *options in product((256, 512, 1024, 2048), (4, 16), (False, True)):
        kernel = _Strips(len(x), x[0].nbytes, size, *options)
        problem = Problem(kernel, x[0].nbytes // size, {"x": spec_of(x)}, {"out": spec_of(x)})
        runs.append(partial(plan_for(problem).run, source, out))
        out[...] = 0
        runs[-1]()
        assert np.array_equal(out, x), "a strip was left out"
    return fastest(runs)
