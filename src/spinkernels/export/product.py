"""The product with a quantised weight, for a count of tokens that is only known at run time."""

import math
from dataclasses import dataclass
from itertools import groupby, takewhile

from ..kernels.linear.product import MOST_BLOCK_TOKENS
from ..ops import checks
from ..ops.linear import product_problem
from ..ops.weights import QuantizedWeight
from ..runtime.plan import Problem, Spec


@dataclass(frozen=True)
class Products:
    """The kernels that `linear` chooses between, for up to a block of tokens."""

    #: Each is planned for the most tokens that it takes, and the fewest come first.
    forms: tuple[Problem, ...]
    #: More than one where the size is a shape.
    tokens_in_row: int

    @property
    def block(self) -> int:
        return most_tokens(self.forms[-1])

    @property
    def records_bytes(self) -> int:
        """Of a block's rounded tokens."""
        records = self.forms[-1].inputs["tokens"]
        assert records is not None
        return records.nbytes


def most_tokens(form: Problem) -> int:
    return form.outputs["out"].shape[0]


def plan_products(
    weight: QuantizedWeight, row: Spec, dtype: checks.DType, bias: Spec | None
) -> Products:
    """`dtype` is the result's."""
    if not len(weight):
        raise ValueError("weight has no rows, so there is nothing to export")
    problems = (
        product_problem((count,), len(weight), weight.basis.columns, weight.bits, dtype, bias)
        for count in range(1, MOST_BLOCK_TOKENS + 1)
    )
    # With a single block, the arguments for the most tokens serve fewer, apart from the count.
    single = takewhile(lambda p: p.integer("block") >= most_tokens(p), problems)
    forms = (list(alike)[-1] for _, alike in groupby(single, lambda p: p.kernel))
    return Products(tuple(forms), math.prod(row.shape[:-1]))
