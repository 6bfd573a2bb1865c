"""Print the coefficient tables of `spinkernels.simd.functions`. Needs mpmath."""

import mpmath as mp

mp.mp.dps = 60
HALF_LN2 = mp.log(2) / 2


def show(name, coefficients, error):
    print(f"{name}: error {mp.nstr(error, 2)}\n    {tuple(float(c) for c in coefficients)}")


def fit_exp(degree, reach=HALF_LN2):
    """exp(r) = 1 + r·p(r), so that exp(0) is exactly 1."""
    highest_first, error = mp.chebyfit(
        lambda r: mp.expm1(r) / r if r else mp.mpf(1), [-reach, reach], degree, error=True
    )
    show(
        f"exp on ±{float(reach):.3f}, degree {degree}", [1, *reversed(highest_first)], error * reach
    )


def fit_power_of_two(degree):
    """2^f = 1 + f·p(f) on [0, 1], so that 2^0 is exactly 1."""
    highest_first, error = mp.chebyfit(
        lambda f: (2**f - 1) / f if f else mp.log(2), [0, 1], degree, error=True
    )
    show(f"power of two, degree {degree}", [1, *reversed(highest_first)], error / 2)


def fit_normal_tail(degree, largest):
    """Φ(-x) = exp(-x²/2)·t·p(2t - 1) with t = 4/(4 + x), for x up to where it underflows."""

    def remainder(u):
        t = (u + 1) / 2
        x = 4 / t - 4
        return mp.ncdf(-x) * mp.exp(x * x / 2) / t

    interval = [mp.mpf(8) / (4 + largest) - 1, 1]
    highest_first, error = mp.chebyfit(remainder, interval, degree + 1, error=True)
    show(f"normal tail, degree {degree}", reversed(highest_first), error)


if __name__ == "__main__":
    for exp_degree in (3, 4, 6, 11):
        fit_exp(exp_degree)
    fit_exp(3, HALF_LN2 / 16)
    fit_power_of_two(3)
    fit_power_of_two(4)
    fit_normal_tail(9, largest=14)
    fit_normal_tail(22, largest=39)
