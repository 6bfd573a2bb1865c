"""Sylvester's H on values that are in registers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from ...simd import avx2, memory
from ...simd.elements import I16, I32
from ...simd.program import tuning
from ...simd.values import Value, constant, fma

_HALF_OF_AVX2 = 16


def powers_of_two(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]


def _partners(vector: Value, distance: int) -> Value:
    twin = vector
    if tuning().swaps_halves_from_two and distance * vector.element.size == _HALF_OF_AVX2:
        twin = memory.opaque(vector)
    lanes = range(vector.width)
    return vector.shuffle([(i ^ distance) + bool(i & distance) * vector.width for i in lanes], twin)


def _within_vector(vector: Value, partners: Value, distance: int) -> Value:
    signs = [-1 if lane & distance else 1 for lane in range(vector.width)]
    return fma(vector, constant(signs, vector.element), partners)


def _between_vectors(vectors: Sequence[Value], distance: int, *, multiplies: bool) -> list[Value]:
    """With `multiplies`, each sum is a multiply-add by 1, which has the same bits."""
    results = list(vectors)
    for low in (index for index in range(len(results)) if not index & distance):
        a, b = results[low], results[low + distance]
        # The difference comes first, so that the multiply-add need not copy what it overwrites.
        results[low + distance] = a - b
        if multiplies and a.element.kind == "float":
            results[low] = fma(b, memory.opaque(constant([1] * a.width, a.element)), a)
        else:
            results[low] = a + b
    return results


def eight_integers(address: Value) -> Value:
    """H of the eight int16 at `address`, in int32, as a product with the matrix itself.

    Each pair is broadcast as it is loaded, so this takes no shuffle and no conversion.
    """

    def term(first: int) -> Value:
        pair = memory.load(address.advance(first, I16), I32).splat(8).view(I16)
        entries = [
            (-1) ** (row & column).bit_count() for row in range(8) for column in (first, first + 1)
        ]
        return avx2.multiply_pairs(pair, constant(entries, I16))

    return (term(0) + term(2)) + (term(4) + term(6))


@dataclass(frozen=True)
class Butterflies:
    """Some of H's stages, on vectors that are in registers together.

    A stage is named by its distance: how far apart in the row the elements are that it combines.
    Between vectors it is one addition for each; between lanes, a shuffle and a multiply-add by ±1.
    """

    stages: Sequence[int]
    #: The distance that each bit of a lane's index stands for, and each bit of a vector's.
    lanes: Sequence[int]
    vectors: Sequence[int]

    def __call__(self, vectors: Sequence[Value]) -> list[Value]:
        return self._apply(self.stages, vectors)

    def _multiplies(self, stage: int) -> bool:
        """Two stages between lanes leave the multipliers time for only every other stage's sums."""
        is_busy = sum(each in self.lanes for each in self.stages) > 1
        return tuning().adds_on_multipliers and not (is_busy and self.vectors.index(stage) % 2)

    def _apply(self, stages: Sequence[int], vectors: Sequence[Value]) -> list[Value]:
        if len(vectors) > tuning().vectors_in_step and len(vectors).bit_count() == 1:
            # Each half goes on its own as far as the stage that joins them.
            half = len(vectors) // 2
            joining = self.vectors[half.bit_length() - 1 :]
            apart = list(takewhile(lambda stage: stage not in joining, stages))
            vectors = self._apply(apart, vectors[:half]) + self._apply(apart, vectors[half:])
            stages = stages[len(apart) :]
        # Stage by stage, so that neighbouring instructions do not wait for each other.
        for stage in stages:
            if stage in self.lanes:
                distance = 1 << self.lanes.index(stage)
                vectors = [_within_vector(v, _partners(v, distance), distance) for v in vectors]
            else:
                distance = 1 << self.vectors.index(stage)
                vectors = _between_vectors(vectors, distance, multiplies=self._multiplies(stage))
        return list(vectors)

    def from_memory(self, load: Callable[[int], Value]) -> list[Value]:
        indices = range(1 << len(self.vectors))
        if not (self.stages[0] in self.lanes and tuning().spills_cheaply):
            return self([load(index) for index in indices])
        # Loaded twice, each vector is an operand in memory, and takes no instruction of its own.
        apart = 1 << self.lanes.index(self.stages[0])
        partners = [_partners(load(index), apart) for index in indices]
        memory.forget_loads()
        rest = replace(self, stages=self.stages[1:])
        return rest([_within_vector(load(i), partners[i], apart) for i in indices])


def across_vectors(vectors: Sequence[Value]) -> list[Value]:
    """H of these vectors, in each lane on its own."""
    stages = powers_of_two(1, len(vectors))
    return Butterflies(stages, [], stages)(vectors)
