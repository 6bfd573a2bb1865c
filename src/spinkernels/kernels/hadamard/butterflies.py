"""Sylvester's H on values that are in registers."""

from collections.abc import Sequence

from ...simd import memory
from ...simd.program import target
from ...simd.values import Value, constant, fma

_HALF_OF_AVX2 = 16


def sum_and_difference(a: Value, b: Value) -> tuple[Value, Value]:
    return a + b, a - b


def within_vector(vector: Value, distance: int) -> Value:
    """Butterflies between lanes `distance` apart: one shuffle and one multiply-add by ±1."""
    lanes, twin = range(vector.width), vector
    if target().swaps_halves_from_two and distance * vector.element.size == _HALF_OF_AVX2:
        twin = memory.opaque(vector)
    partners = [(lane ^ distance) + bool(lane & distance) * vector.width for lane in lanes]
    signs = constant([-1 if lane & distance else 1 for lane in lanes], vector.element)
    return fma(vector, signs, vector.shuffle(partners, twin))


def across_vectors(vectors: Sequence[Value], nearest: int = 1) -> list[Value]:
    """Butterflies between a power of two of vectors, lane by lane, from `nearest` apart upwards."""
    results = list(vectors)
    for distance in powers_of_two(nearest, len(results)):
        for low in (index for index in range(len(results)) if not index & distance):
            high = low + distance
            results[low], results[high] = sum_and_difference(results[low], results[high])
    return results


def powers_of_two(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
