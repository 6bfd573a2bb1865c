"""What the forms of the transform share: the matrix, and the arithmetic on each side of it."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...simd.elements import F32, F64, I16, I32, I64, Element
from ...simd.functions import rounding_constant
from ...simd.kernel import Invocation
from ...simd.program import features, target, tuning
from ...simd.target import CACHE_WAYS
from ...simd.values import Value, clamp, constant, fma, maximum
from .base import BasePass
from .butterflies import Butterflies, powers_of_two
from .sums import Load, Store

#: A later pass may start at any multiple of this, since a stage that waits for one stays within it.
#: It is also NumPy's alignment.
NARROW_BYTES = 16
_INT16_LIMIT = 32767
# Sums of this many int16 values are exact in float32, and in int32.
_EXACT_IN_FLOAT32 = 1 << 9
_EXACT_IN_INT32 = (1 << 16) - 1
# For each number of lanes, the stages that those of 1 and 2 follow.
_WAITS_UNTIL_AFTER = {8: {1: 32, 2: 256}, 16: {1: 512, 2: 2048}}


@dataclass(frozen=True)
class Transform:
    length: int
    #: B's entries as int8, row by row. Empty for a plain power of two.
    base: bytes
    #: "float", or how an exact integer transform is brought back to int16.
    arithmetic: Literal["float", "nearest", "executorch"] = "float"
    #: Whether the operand "signs" multiplies the input or the result.
    signs: Literal["input", "output"] | None = None
    #: Whether the numbers are real, and computed in float32. See `stages`.
    is_real_float32: bool = False

    @property
    def order(self) -> int:
        return math.isqrt(len(self.base)) or 1

    @property
    def power(self) -> int:
        """The length of the Sylvester factor."""
        return self.length // self.order

    @property
    def matrix(self) -> NDArray[np.int8]:
        return np.frombuffer(self.base, np.int8).reshape(self.order, self.order)

    @property
    def stages(self) -> list[int]:
        """The distances of H's butterflies, in the order in which every form applies them.

        Where the target spreads shuffles, two stages between lanes wait for later passes. With 8
        lanes that gives 4, 8, 16, 32, 1, 64, 128, 256, 2, 512, and so on.
        """
        stages = powers_of_two(1, self.power)
        has_later_passes = self.power > widest_radix() * target().lanes(F32)
        if not (self.is_real_float32 and tuning().spreads_shuffles and has_later_passes):
            return stages
        waits = _WAITS_UNTIL_AFTER[target().lanes(F32)]
        return sorted(stages, key=lambda stage: (waits.get(stage, stage), -stage))

    @property
    def headroom(self) -> int:
        """A power of two that is taken out before B and put back after it.

        With the scale applied first, no butterfly exceeds the largest result. B's partial sums can,
        by up to the square root of its order.
        """
        return 1 << math.ceil(math.log2(self.order) / 2)

    def loaded_type(self, compute: Element) -> Element:
        """The type of the first butterflies. Floats negate lanes more cheaply than integers."""
        if self.arithmetic == "float":
            return compute
        return F32 if self.length <= _EXACT_IN_INT32 else F64

    def work_type(self, compute: Element) -> Element:
        """The type of values between passes."""
        if self.arithmetic != "float" and _EXACT_IN_FLOAT32 < self.length <= _EXACT_IN_INT32:
            return I32
        return self.loaded_type(compute)

    def entry_scale(self, scale: Value, compute: Element) -> Value | None:
        return (scale / self.headroom).to(compute) if self.arithmetic == "float" else None

    def finish(self, total: Value) -> Value:
        """A result, from the output of the last pass."""
        if self.arithmetic == "float":
            return total * self.headroom if self.headroom > 1 else total
        rounded = self._nearest(total) if self.arithmetic == "nearest" else self._executorch(total)
        # Clamping to int16's own range first is the pattern of a saturating pack instruction.
        return maximum(clamp(rounded, -_INT16_LIMIT - 1, _INT16_LIMIT).to(I16), -_INT16_LIMIT)

    def _nearest(self, total: Value) -> Value:
        element, scale = self.loaded_type(F32), 1 / math.sqrt(self.length)
        shift = constant(rounding_constant(element), element)
        if element == F64:
            return (clamp(total * scale, -_INT16_LIMIT, _INT16_LIMIT) + shift).signed_bits.to(I32)
        if not features().fma:
            # This product is exact, so every target rounds once and gives the same bits.
            product = total.to(F32).to(F64) * float(np.float32(scale))
            return (product + rounding_constant(F64)).signed_bits.to(I32)
        return fma(total.to(F32), scale, shift).signed_bits - shift.signed_bits

    def _executorch(self, total: Value) -> Value:
        shift, odd = divmod(self.power.bit_length() - 1, 2)
        if odd and features().multiplies_high and self.length <= _EXACT_IN_INT32:
            # Rounded up, this multiplier errs by less than 1/577 on any total that does not
            # saturate. Adding 1 to a negative quotient turns its floor into a truncation.
            total = total.to(I32)
            total = (total.to(I64) * math.ceil(408 / 577 * 2**31) >> 31).to(I32) - (total >> 31)
        elif odd:
            # Exact quotients are multiples of 1/577, so this nudge only lifts those that are whole.
            total = total.to(F64) * (408 / 577 * (1 + 2.0**-50))
        if self.length > _EXACT_IN_INT32:
            saturating = 2.0 ** (15 + shift)
            total = clamp(total, -saturating, saturating)
        return total.to(I32 if shift < 16 else I64) >> shift


class StageQueue:
    """Hands the transform's stages to the passes, in order."""

    def __init__(self, transform: Transform, parts: int, lanes: int, paired: bool) -> None:
        self._waiting = [stage * parts for stage in transform.stages]
        self._points, self._paired = transform.power * parts, paired
        # The lowest index bit tells the vectors of a pair apart, and the next ones their lanes.
        self._lanes = powers_of_two(1 << paired, lanes << paired)

    def take(self, nearest: int, points: int) -> Butterflies:
        """For a pass that finishes `points`, from blocks of `nearest`.

        Stages between lanes fit any pass, so each is left for the next one where the order allows.
        """
        vectors = [stage for stage in powers_of_two(nearest, points) if stage not in self._lanes]
        in_reach = list(takewhile(lambda stage: stage < points, self._waiting))
        needed = vectors if points < self._points else in_reach
        count = max((i + 1 for i, stage in enumerate(in_reach) if stage in needed), default=0)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        # A later pass holds a pair as one wide vector.
        lanes = [*self._lanes, 1] if self._paired and nearest > 1 else self._lanes
        return Butterflies(taken, lanes, vectors)


def radices(count: int, widest: int) -> list[int]:
    """Split a power of two into the fewest passes, as evenly as possible, the widest first."""
    bits = count.bit_length() - 1
    passes = -(-bits // (widest.bit_length() - 1))
    return [1 << (bits + index) // passes for index in reversed(range(passes))]


def unpadded_radices(count: int) -> list[int]:
    """`radices`, where the parts that a pass combines fall in the same cache sets.

    The first pass's are near enough together to spread over several, so it may be wider.
    """
    widest, ways = widest_radix(), min(widest_radix(), CACHE_WAYS)
    if count < widest:
        return radices(count, ways)
    return min(radices(count, ways), [widest, *radices(count // widest, ways)], key=len)


def widest_radix() -> int:
    """Half the registers hold a pass's vectors, which leaves room for butterflies and constants."""
    return features().registers // 2


@dataclass(frozen=True)
class ButterflyPass:
    """A pass of radix 2, 4, 8 or 16, with the interface of `BasePass`."""

    butterflies: Butterflies
    width: int

    @property
    def radix(self) -> int:
        return 1 << len(self.butterflies.vectors)

    def apply(self, load: Load, store: Store) -> None:
        for index, value in enumerate(self.butterflies.from_memory(load)):
            store(index, value)


Pass = ButterflyPass | BasePass


def base_pass(call: Invocation, transform: Transform, element: Element, columns: int) -> list[Pass]:
    """The pass for B, if there is one, over `columns` adjacent columns."""
    return [BasePass(call, transform.matrix, element, columns)] if transform.base else []
