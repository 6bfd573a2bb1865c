"""Sylvester's H on values that are in registers."""

from collections.abc import Sequence

from ...simd import memory
from ...simd.program import target
from ...simd.values import Value, constant, fma


def sum_and_difference(a: Value, b: Value) -> tuple[Value, Value]:
    if a.element.kind == "float" and target().subtracts_with_fma:
        return a + b, fma(b, memory.opaque(-1, a.element), a)
    return a + b, a - b


def within_vector(vector: Value, distance: int) -> Value:
    """Butterflies between lanes `distance` apart: one shuffle and one multiply-add by ±1."""
    lanes = range(vector.width)
    signs = constant([-1 if lane & distance else 1 for lane in lanes], vector.element)
    return fma(vector, signs, vector.shuffle(lane ^ distance for lane in lanes))


def across_vectors(vectors: Sequence[Value]) -> list[Value]:
    """The whole transform of a power of two of vectors, lane by lane."""
    if len(vectors) == 1:
        return list(vectors)
    half = len(vectors) // 2
    low, high = across_vectors(vectors[:half]), across_vectors(vectors[half:])
    sums, differences = zip(*map(sum_and_difference, low, high), strict=True)
    return [*sums, *differences]


def powers_of_two(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
