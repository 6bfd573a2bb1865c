"""Transposing in registers."""

from collections.abc import Sequence

from .values import Value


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
