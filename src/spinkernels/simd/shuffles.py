"""Moving lanes in registers."""

from collections.abc import Sequence

from .elements import F32, I32, U16, U32
from .program import builder, call_declared, features, target
from .values import Value, concatenate, constant

# The instructions for one vector and for two.
_PERMUTES = {
    F32: ("permvar.sf", "vpermi2var.ps"),
    U16: ("permvar.hi", "vpermi2var.hi"),
    U32: ("permvar.si", "vpermi2var.d"),
}


def transpose_squares(vectors: Sequence[Value]) -> list[Value]:
    """View n vectors as n-by-n squares side by side, and transpose each square.

    With squares 16 bytes wide, every shuffle is one instruction on every target.
    """
    side, width = len(vectors), vectors[0].width
    squares = range(0, width, side)
    zips = [
        [square + start + i // 2 + i % 2 * width for square in squares for i in range(side)]
        for start in (0, side // 2)
    ]
    rows = list(vectors)
    for _ in range(side.bit_length() - 1):
        halves = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [upper.shuffle(lanes, lower) for upper, lower in halves for lanes in zips]
    return rows


def transpose_quarters(vectors: Sequence[Value]) -> list[Value]:
    """Transpose four vectors as a square of their quarters. On AVX-512 it takes eight shuffles."""
    rows = list(vectors)
    for _ in range(2):
        evens, odds = zip(unzip_quarters(*rows[:2]), unzip_quarters(*rows[2:]), strict=True)
        rows = [*evens, *odds]
    return rows


def unzip_quarters(first: Value, second: Value) -> list[Value]:
    """The even quarters of two vectors, and then the odd ones."""
    quarter = first.width // 4
    return [
        first.shuffle((n * quarter + i for n in range(odd, 8, 2) for i in range(quarter)), second)
        for odd in (0, 1)
    ]


def look_up(table: Value, indices: Value) -> Value:
    """For each lane, the one of 16 float32 entries that its low four bits pick. For AVX-512."""
    return concatenate([permuted([table], part) for part in indices.view(I32).split(table.width)])


def permuted(vectors: Sequence[Value], indices: Value) -> Value:
    """For each lane, the one that its index's low bits pick from one or two 64-byte vectors.

    That is one instruction on AVX-512.
    """
    first, *second = vectors
    if indices.width == first.width and features().vector_bytes == 64 and not target().emulated:
        name = f"llvm.x86.avx512.{_PERMUTES[first.element][len(second)]}.512"
        operands = [vector.ir for vector in (first, indices, *second)]
        return first.like(call_declared(name, first.ir.type, operands))
    emit, table, picked = builder(), concatenate(vectors), constant(0, first.element, indices.width)
    for lane in range(indices.width):
        entry = emit.extract_element(table.ir, (indices.lane(lane) & table.width - 1).ir)
        picked = picked.like(emit.insert_element(picked.ir, entry, I32.llvm(lane)))
    return picked
