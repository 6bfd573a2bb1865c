"""The operator `linear` on CPU tensors, with its checks.

It takes a quantised weight as plain arguments: the three packed arrays, the rotation's signs, and
`bits`, `width` and `block`. The rows and the padded columns follow from the arrays' shapes.
"""

from typing import Any

from torch import Tensor

from ..kernels.linear.layout import COLUMN_MULTIPLE, GROUP, LARGEST_SCALE, MOST_COLUMNS
from ..ops import checks
from ..ops.linear import PRODUCT, TOKENS
from ..ops.operation import Operation
from ..runtime.plan import Problem, Spec
from .eager import Runner
from .views import numpy_dtype


def _require(name: str, given: Spec | None, wanted: Spec | None) -> None:
    if given != wanted:
        spelt = [s and f"{s.dtype} of shape {tuple(s.shape)}" for s in (given, wanted)]
        raise ValueError(f"the weight is damaged: its {name} are {spelt[0]}, not {spelt[1]}")


def _plan_tokens(x: Spec, signs: Spec | None, *options: Any) -> Problem:
    width, columns, block = options
    if not 1 <= width <= columns <= MOST_COLUMNS or columns % COLUMN_MULTIPLE:
        raise ValueError(f"the weight is damaged: it has K = {width} and {columns} packed columns")
    # For float64 rows, the signs come back here widened.
    dtype = checks.FLOAT64 if signs and signs.dtype == checks.FLOAT64 else checks.FLOAT32
    _require("signs", signs, None if block is None else Spec((columns,), dtype))
    return TOKENS.planner(x, signs, *options)


def _plan_product(*arguments: Any) -> Problem:
    _, codes, group_scales, row_scales, _, _, _, bits, _ = arguments
    if bits not in LARGEST_SCALE:
        raise ValueError(f"bits must be 4 or 8, not {bits}")
    problem = PRODUCT.planner(*arguments)
    parts = {"codes": codes, "group_scales": group_scales, "row_scales": row_scales}
    for name, given in parts.items():
        _require(name, given, problem.inputs[name])
    return problem


# The NumPy forms trust a `QuantizedWeight`, but an operator can be passed any tensors.
ROUNDING = Runner(Operation(_plan_tokens, *TOKENS.input_names))
MULTIPLYING = Runner(Operation(_plan_product, *PRODUCT.input_names))


def rows_and_columns(codes: Any, row_scales: Any) -> tuple[Any, Any]:
    if codes.ndim != 4 or row_scales.ndim != 1:
        raise ValueError("the weight is damaged: its codes need 4 axes, and its row_scales 1")
    return row_scales.shape[0], codes.shape[1] * GROUP


def repeat(form: tuple[Any, ...], out: Any, x: Any, *arrays: Any) -> Any:
    """The result if `on_cpu` has seen a call just like this one, else None.

    `form` is the rows, columns, bits, width and block. Ask only if not `is_observed()`.
    """
    (rows, columns, bits, width, block), (codes, groups, scales, signs, bias) = form, arrays
    tokens = ROUNDING.repeat_unobserved((width, columns, block), None, x, signs)
    if tokens is None:
        return None
    options = rows, columns, bits, numpy_dtype(x.dtype)
    return MULTIPLYING.repeat_unobserved(options, out, tokens, codes, groups, scales, bias)


def on_cpu(x: Tensor, *arguments: Any, out: Any = None) -> Any:
    """The weight's parts and the bias may also be NumPy arrays."""
    codes, group_scales, row_scales, signs, bias, bits, width, block = arguments
    rows, columns = rows_and_columns(codes, row_scales)
    tokens = ROUNDING.run((width, columns, block), None, x, signs)
    options = rows, columns, bits, numpy_dtype(x.dtype)
    return MULTIPLYING.run(options, out, tokens, codes, group_scales, row_scales, bias)
