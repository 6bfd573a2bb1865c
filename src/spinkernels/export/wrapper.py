"""The exported function: it checks its arguments, and then runs the kernel that the JIT would.

The kernel is inlined, so that every size and option becomes a constant.
"""

import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial, reduce
from itertools import combinations
from typing import NamedTuple

from llvmlite import ir

from ..kernels.hadamard.columns import HadamardNarrowRows
from ..kernels.pipeline import RowLoop
from ..runtime.plan import Problem
from ..simd import memory
from ..simd.control import leave, loop, when
from ..simd.elements import I32, I64, POINTER, U64
from ..simd.kernel import emit_kernel
from ..simd.program import Program, builder
from ..simd.target import CACHE_LINE
from ..simd.values import Index, Value, as_value, constant, minimum
from .functions import Argument, Function
from .matrix import fit_to_height, matrix_problem
from .product import Products, most_tokens

# More than any address space holds, and little enough that no address computation wraps.
_MOST_BYTES = 1 << 56


class Status(IntEnum):
    """What an exported function returns. Deployed programs compare with these numbers."""

    OK = 0
    NULL_POINTER = 1
    BAD_ROWS = 2
    OVERLAP = 3


def emit_function(program: Program, function: Function, table: Callable[[bytes], Value]) -> int:
    """Add the function to the program, and return the bytes of scratch that it needs.

    `table` stores a constant array in the program.
    """
    problem = matrix_problem(function.row) if function.moves_rows else function.problem
    parameters = [*[POINTER] * len(function.arguments), I64, POINTER]
    # Opened first, so that none of the kernel's tables can take its name.
    with program.function(function.name, I32, parameters) as exported:
        problems = [problem, *(function.products.forms if function.products else ())]
        kernels, sizes = zip(*(_emit_inlined(program, function, p) for p in problems), strict=True)
        # The kernels take turns in one scratch, which a block of rounded tokens follows. A line to
        # spare means that the caller need not align it.
        working: int = math.ceil(max(sizes) / CACHE_LINE) * CACHE_LINE
        records = function.products.records_bytes if function.products else 0
        scratch_bytes = working + records + CACHE_LINE
        *pointers, rows, unaligned = map(Value, exported.args, parameters)
        addresses = dict(zip(function.arguments, pointers, strict=True))
        _check(function, addresses, rows, _Range(unaligned, scratch_bytes))
        aligned = unaligned.advance(-unaligned.to(I64) & (CACHE_LINE - 1))
        launch, *forms = (_Launch(*each, aligned) for each in zip(kernels, problems, strict=True))
        stored = {name: table(array.tobytes()) for name, array in function.constants.items()}
        operands = partial(_operands, stored, addresses)
        if function.products:
            _run_product(function.products, launch, forms, operands, rows, aligned.advance(working))
        else:
            _run(function, launch, operands, rows)
        leave(constant(Status.OK, I32))
    return scratch_bytes


def _emit_inlined(program: Program, caller: Function, problem: Problem) -> tuple[ir.Function, int]:
    """The kernel, and the bytes of its scratch."""
    assert problem.kernel is not None
    interrupted, name = program.builder, program.module.get_unique_name(f"{caller.name}.kernel")
    kernel, scratch = emit_kernel(program, name, problem.kernel, problem.signature)
    program.builder = interrupted
    kernel.linkage = "private"
    kernel.attributes.add("alwaysinline")
    return kernel, problem.scratch_bytes(scratch)


class _Range(NamedTuple):
    address: Value
    size: Index

    @property
    def start(self) -> Value:
        return self.address.to(U64)

    def overlaps(self, other: "_Range") -> Value:
        stop, other_stop = (r.address.advance(r.size).to(U64) for r in (self, other))
        return (self.start < other_stop) & (other.start < stop)


def _leave_if(status: Status, *conditions: Value) -> None:
    with when(reduce(operator.or_, conditions), likely=False):
        leave(constant(status, I32))


def _check(
    function: Function, addresses: Mapping[Argument, Value], rows: Value, scratch: _Range
) -> None:
    widest = max(argument.spec.nbytes for argument in addresses)
    _leave_if(Status.BAD_ROWS, rows < 0, rows > _MOST_BYTES // widest)
    # An empty array often has no address.
    _leave_if(Status.OK, rows == 0)
    ranges = {
        argument: _Range(address, argument.spec.nbytes * (1 if argument.shared else rows))
        for argument, address in addresses.items()
    }
    _leave_if(Status.NULL_POINTER, *(r.start == 0 for r in (*ranges.values(), scratch)))
    clashes = [scratch.overlaps(other) for other in ranges.values()]
    for first, second in combinations(ranges, 2):
        if second.role == "output":
            clash = ranges[first].overlaps(ranges[second])
            if function.may_coincide(first, second):
                clash &= ranges[first].start != ranges[second].start
            clashes.append(clash)
    _leave_if(Status.OVERLAP, *clashes)


class _Launch(NamedTuple):
    kernel: ir.Function
    problem: Problem
    scratch: Value

    def call(self, operands: Mapping[str, Value], items: Index, **changed: Value) -> None:
        signature, words = self.problem.signature, self.problem.argument_words()
        pointers = memory.stack_words(len(signature.operands))
        for slot, name in enumerate(signature.operands):
            if name in operands:
                memory.store(pointers.advance(slot, I64), operands[name])
        if changed:
            arguments = memory.stack_words(len(words))
            for slot, (name, word) in enumerate(zip(signature.arguments, words, strict=True)):
                memory.store(arguments.advance(slot, I64), changed.get(name, as_value(word)))
        else:
            arguments = memory.table(struct.pack(f"<{len(words)}q", *words))
        values = pointers, arguments, as_value(0), as_value(items), self.scratch
        builder().call(self.kernel, [value.ir for value in values])


def _operands(
    stored: dict[str, Value], addresses: Mapping[Argument, Value], index: Index, parts: int = 1
) -> dict[str, Value]:
    """For the row at `index`, or for that part where each row has several."""
    moved = {
        argument.operand: address.advance(index * (argument.spec.nbytes // parts))
        for argument, address in addresses.items()
        if not argument.shared
    }
    return stored | {argument.operand: address for argument, address in addresses.items()} | moved


def _run_product(
    products: Products,
    rounding: _Launch,
    forms: Sequence[_Launch],
    operands: Callable[..., dict[str, Value]],
    rows: Value,
    records: Value,
) -> None:
    """Round a block of tokens into `records`, and multiply by the form that suits so many."""
    tokens = rows * products.tokens_in_row
    for first in loop(0, tokens, products.block):
        count, fewest = minimum(tokens - first, products.block), 1
        block = operands(first, products.tokens_in_row)
        rounding.call(block | {"out": records}, count)
        for form in forms:
            most = most_tokens(form.problem)
            with when((count >= fewest) & (count <= most)):
                form.call(block | {"tokens": records}, form.problem.items, count=count)
            fewest = most + 1


def _run(
    function: Function, launch: _Launch, operands: Callable[..., dict[str, Value]], rows: Value
) -> None:
    if function.moves_rows:
        items, changed = fit_to_height(launch.problem, function.row, rows)
        launch.call(operands(0), items, **changed)
    elif isinstance(launch.problem.kernel, RowLoop | HadamardNarrowRows):
        # One row's items follow the last row's, so a single call can take all the rows, and
        # prefetch or vectorise across them.
        launch.call(operands(0), rows * launch.problem.items)
    else:
        for row in loop(0, rows):
            launch.call(operands(row), launch.problem.items)
