"""Which matrix each convention uses for a length.

Users store data that these matrices have rotated, so a length that works never changes its matrix.
"""

import math
from functools import cache

from .constructions import (
    DOUBLED_PALEY_1,
    PALEY_1,
    PALEY_2_BLOCK,
    PALEY_2_INTERLEAVED,
    SYLVESTER,
    WILLIAMSON,
    WILLIAMSON_ROWS,
    Construction,
    is_prime,
)

CONVENTIONS = ("default", "executorch", "spinquant")
LARGEST_ORDER = 1024

_FIXED_ORDERS = {
    "executorch": {28: WILLIAMSON},
    # In order of preference: 40 comes before 20.
    "spinquant": {
        **dict.fromkeys((172, 156, 52), WILLIAMSON),
        **dict.fromkeys((140, 108, 60, 44), PALEY_1),
        **dict.fromkeys((36, 28), PALEY_2_BLOCK),
        40: DOUBLED_PALEY_1,
        **dict.fromkeys((20, 12), PALEY_1),
    },
}


def _default_construction(order: int) -> str | None:
    if order == 12:
        return PALEY_2_INTERLEAVED
    if order in WILLIAMSON_ROWS:
        return WILLIAMSON
    if is_prime(order - 1):
        return PALEY_1
    if order % 8 == 4 and is_prime(order // 2 - 1):
        return PALEY_2_BLOCK
    return None


@cache
def _bases(convention: str) -> list[Construction]:
    """The convention's base matrices, the preferred one first."""
    if convention == "default":
        names = {order: _default_construction(order) for order in range(4, LARGEST_ORDER + 1, 4)}
    else:
        names = dict(_FIXED_ORDERS[convention])
    others = (Construction(name, order) for order, name in names.items() if name)
    return [Construction(SYLVESTER, 1), *others]


def check_convention(convention: object) -> None:
    if not isinstance(convention, str) or convention not in CONVENTIONS:
        choices = ", ".join(map(repr, CONVENTIONS))
        raise ValueError(f"convention must be one of {choices}, not {convention!r}")


def is_order_times_power_of_two(length: int, order: int) -> bool:
    return length % order == 0 and (length // order).bit_count() == 1


def find_base(length: int, convention: str) -> Construction | None:
    """The base matrix B of B ⊗ H for this length, or None where the convention has none."""
    fitting = (b for b in _bases(convention) if is_order_times_power_of_two(length, b.order))
    return next(fitting, None)


def largest_block(length: int, convention: str) -> int:
    """The largest supported length that divides this one."""
    orders = (base.order for base in _bases(convention) if length % base.order == 0)
    return max(order * (length // order & -(length // order)) for order in orders)


def next_length(length: int, convention: str) -> int:
    """The smallest supported length above this one."""
    return min(base.order << (length // base.order).bit_length() for base in _bases(convention))


def require_base(length: int, convention: str, what: str = "length") -> Construction:
    """Like `find_base`, but an unsupported length is an error that says what to use instead."""
    base = find_base(length, convention)
    if base is not None:
        return base
    others = [repr(other) for other in CONVENTIONS if find_base(length, other)]
    raise ValueError(
        f"{what} {length} has no Hadamard matrix in the {convention!r} convention: "
        f"use block={largest_block(length, convention)}, or pad to the next supported length, "
        f"{next_length(length, convention)}"
        + (f", or use convention={' or '.join(others)}" if others else "")
    )


def default_scale(length: int, order: int, convention: str) -> float:
    """ExecuTorch leaves its base matrix unscaled, and checkpoints depend on that gain."""
    return 1 / math.sqrt(length // order if convention == "executorch" else length)
