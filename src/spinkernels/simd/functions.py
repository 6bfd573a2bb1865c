"""Transcendental functions as polynomials: on a vector, `llvm.exp` becomes scalar library calls.

tools/fit_polynomials.py prints the tables.
"""

import math
from collections.abc import Sequence

from . import avx512
from .elements import BF16, F16, F32, F64, U32, Element
from .memory import side_by_side
from .program import features, tuning
from .shuffles import look_up
from .values import Value, clamp, constant, fma, minimum, where

# exp on ±ln(2)/2, lowest power first, with the least degree that each result type cannot tell
# from the exact function. Relative errors: 2e-4, 8e-6, 6e-9 and 9e-18.
# fmt: off
_EXP = {
    BF16: (1.0, 1.0, 0.5037648285660421, 0.1674189866950506),
    F16: (1.0, 0.9999849286318738, 0.49999748990027465, 0.16767011875167742, 0.041833804078406464),
    F32: (
        1.0, 1.00000001077157, 0.5000000013457727, 0.16666505260408124, 0.04166646500604005,
        0.008369148490856347, 0.0013933641031986701,
    ),
    F64: (
        1.0, 1.0, 0.5000000000000006, 0.1666666666666667, 0.04166666666657314,
        0.008333333333326141, 0.0013888888932488599, 0.00019841269874800493,
        2.4801504346997686e-05, 2.7557255425746435e-06, 2.7626357241447223e-07,
        2.510520637395701e-08,
    ),
}
# The same on a sixteenth of that range. Relative error: 2e-9.
_SHORT_EXP = (1.0, 1.0, 0.5000146624343743, 0.16666959914371368)
# 2^f on [0, 1], for the half types. Relative errors: 2e-4 and 7e-6.
_POWER_OF_TWO = {
    BF16: (1.0, 0.6935192649912002, 0.23357875600051303, 0.0724739270189335),
    F16: (1.0, 0.6931339926201519, 0.24064704812114832, 0.053441029270731175, 0.012763113885719626),
}
# p in Φ(-x) = exp(-x²/2)·t·p(2t - 1), where t = 4/(4 + x).
_NORMAL_TAIL = {
    F32: (
        0.18882128458069306, 0.1519741545705673, 0.09678417102144314, 0.04663067122749698,
        0.015101672182451318, 0.0018823126757746566, -0.0008815459250975092,
        -0.00039307946986064075, 5.0315432571011686e-05, 3.0046100275360904e-05,
    ),
    F64: (
        0.18882128260393788, 0.15197416049297294, 0.09678435018555472, 0.04663046448992354,
        0.015099143722674867, 0.0018850472413982648, -0.0008699230905606333,
        -0.0004077046104725899, 3.333606350476228e-05, 5.777370457984405e-05,
        -4.769666329153394e-07, -8.786045289440243e-06, 1.7875139898040247e-07,
        1.479723182940809e-06, -1.56283026011967e-07, -2.549512129533793e-07,
        6.592062144101906e-08, 3.856580134192769e-08, -1.9095205133726126e-08,
        -3.644648336759115e-09, 3.4810059983754273e-09, -1.8173863697566723e-11,
        -2.413356355057126e-10,
    ),
}
# fmt: on

_LN2 = math.log(2)
# ln 2 as a short head, whose product with any exponent is exact, and the rest.
_LN2_HEAD = 0.693145751953125
_LN2_REST = 1.4286068203094172321e-06
# By luck, ln 2 in float32 is too large by 1.02 times this power of two. So an exponent that is
# counted in it is its own correction, and a subtraction spares a multiply-add.
_LN2_EXCESS = 2.0**-29
_MANTISSA_BITS = {F32: 23, F64: 52}
_EXPONENT_BIAS = {F32: 127, F64: 1023}
_STEP_BITS = 4
# From here on, 1 + exp(-x) is 1 in float32.
_SATURATED_GATE = 20.0
# From here on, exp(-x) is 0 in float16 even after it has been scaled by 2^60.
_NEGLIGIBLE_FROM = 64.0


def polynomial(x: Value, coefficients: Sequence[float], rough: Value | None = None) -> Value:
    """`rough` is nearly `x` and is ready sooner. That is enough for the highest power."""
    if features().fma_overwrites_addend and len(coefficients) > 5:
        # Taking the terms in pairs halves the copies of constants. The last step is Horner's,
        # since it decides the rounding error.
        constant_term, *others = coefficients
        pairs = [others[at : at + 2] for at in range(0, len(others), 2)]
        terms = [fma(x, pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
        square, total = x * x, terms[-1]
        for term in reversed(terms[:-1]):
            total = fma(total, square, term)
        return fma(total, x, constant_term)
    total = side_by_side(fma(x if rough is None else rough, coefficients[-1], coefficients[-2]))
    for coefficient in reversed(coefficients[:-2]):
        total = side_by_side(fma(total, x, coefficient))
    return total


def rounding_constant(element: Element) -> float:
    """Adding this rounds to an integer, ties to even, and leaves it in the low mantissa bits."""
    return 1.5 * 2.0 ** _MANTISSA_BITS[element]


def rint(x: Value) -> Value:
    """The nearest integer, ties to even, for magnitudes below 2^22."""
    return x + rounding_constant(x.element) - rounding_constant(x.element)


def _exp_in_parts(x: Value, precision: Element) -> tuple[Value, Value]:
    """exp(-x) as a factor near 1 and a power of two, which is 0 or infinity out of range."""
    bias = _EXPONENT_BIAS[x.element]
    x = side_by_side(clamp(x, -(bias + 1) * _LN2, bias * _LN2))
    # The exponent is counted in this unit. Its bits are the same in any.
    unit = _LN2_EXCESS if x.element == F32 else 1
    shift = (rounding_constant(x.element) + bias) * unit
    biased = fma(x, -unit / _LN2, shift)
    exponent = side_by_side(biased - shift)
    power = side_by_side((biased.bits << _MANTISSA_BITS[x.element]).view(x.element))
    if x.element == F32 and features().fma:
        rough = side_by_side(fma(exponent, _LN2 / unit, x))
        remainder = side_by_side(rough - exponent) if precision == F32 else rough
    else:
        rough = remainder = fma(exponent, _LN2_REST / unit, fma(exponent, _LN2_HEAD / unit, x))
    alternating = [c * (-1) ** degree for degree, c in enumerate(_EXP[precision])]
    return polynomial(remainder, alternating, rough), power


def exp_of_negated(x: Value, precision: Element = F32) -> Value:
    """exp(-x). It is exactly 1 at 0, and exactly 0 far enough above."""
    if tuning().scales_exp and precision in _POWER_OF_TWO:
        return where(x > _NEGLIGIBLE_FROM, 0.0, _exp_by_scaling(x, precision))
    factor, power = _exp_in_parts(x, precision)
    return factor * power


def _exp_by_scaling(x: Value, precision: Element) -> Value:
    """exp(-x) for a half type, which can spare the 7 bits at most that rounding the product costs.

    It is twenty times slower in a lane that underflows, unless a mask discards that lane.
    """
    exponent = x * (-1 / _LN2)
    return avx512.scaled(polynomial(avx512.fraction(exponent), _POWER_OF_TWO[precision]), exponent)


def one_over_sigmoid(x: Value, precision: Element) -> Value:
    """1 + exp(-x), accurate enough for a result of type `precision`."""
    if tuning().looks_up_exp and x.element == precision == F32:
        return _one_over_sigmoid_by_table(x)
    if tuning().scales_exp and precision in _POWER_OF_TWO:
        return _exp_by_scaling(minimum(x, _SATURATED_GATE), precision) + 1.0
    factor, power = _exp_in_parts(x, precision)
    return fma(factor, power, 1.0)


def _one_over_sigmoid_by_table(x: Value) -> Value:
    """As `_exp_in_parts`, but the exponent goes in sixteenths, whose powers are looked up."""
    steps, bias, unit = 1 << _STEP_BITS, _EXPONENT_BIAS[F32], _LN2_EXCESS
    x = minimum(x, _SATURATED_GATE)
    shift = (rounding_constant(F32) / steps + bias) * unit
    # The power stays finite. Beyond it the remainder grows, and the result overflows as it should.
    biased = minimum(fma(x, -unit / _LN2, shift), shift + (bias + 1 - 1 / steps) * unit)
    exponent = biased - shift
    rough = fma(exponent, _LN2 / unit, x)
    remainder = rough - exponent

    def as_exponent(count: Value) -> Value:
        return count << _MANTISSA_BITS[F32] - _STEP_BITS

    # Each entry leaves out what the exponent's own bits will add to it.
    powers = constant([2 ** (step / steps) for step in range(steps)], F32)
    table = powers.bits - as_exponent(constant(range(bias * steps, (bias + 1) * steps), U32))
    power = (look_up(table.view(F32), biased).bits + as_exponent(biased.bits)).view(F32)
    slope = polynomial(rough, [c * (-1) ** degree for degree, c in enumerate(_SHORT_EXP)][1:])
    # In this order only the last sum rounds at the size of a large power.
    return fma(power * remainder, slope, 1.0) + power


def quotient(x: Value, divisor: Value, precision: Element) -> Value:
    """x / divisor for a result of type `precision`, in a loop that the divider would limit."""
    if tuning().scales_exp and precision == BF16:
        # This errs by a sixtieth of the result's last place.
        return x * avx512.rough_reciprocal(divisor)
    return x / divisor


def normal_cdf(x: Value, precision: Element) -> Value:
    """Φ(x). It keeps its relative accuracy far into the lower tail, unlike 1 + erf."""
    t = 4.0 / (abs(x) + 4.0)
    factor, power = _exp_in_parts(x * x * 0.5, precision)
    tail = polynomial(fma(t, 2.0, -1.0), _NORMAL_TAIL[x.element]) * t * factor * power
    return where(x < 0, tail, 1.0 - tail)


def normal_density(x: Value) -> Value:
    factor, power = _exp_in_parts(x * x * 0.5, x.element)
    return factor * (1 / math.sqrt(2 * math.pi)) * power


def sigmoid_and_slope(x: Value) -> tuple[Value, Value]:
    """Both keep their relative accuracy in both tails, which s·(1 - s) would not."""
    factor, power = _exp_in_parts(abs(x), x.element)
    upper = 1.0 / fma(factor, power, 1.0)
    lower = factor * power * upper
    return where(x < 0, lower, upper), lower * upper
