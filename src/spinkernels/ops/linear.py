"""The product with a quantised weight. One kernel rounds the tokens, and a second multiplies."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from ..kernels.hadamard.rows import HadamardRows
from ..kernels.linear.layout import GROUP, PANEL, token_bytes
from ..kernels.linear.product import MOST_BLOCK_TOKENS, Product
from ..kernels.linear.saturation import could_saturate, safe_token_bytes
from ..kernels.linear.scattering import scattered_token_bytes
from ..kernels.linear.tokens import TokenRecords
from ..kernels.pipeline import RowLoop
from ..runtime.plan import Problem, Spec
from ..simd.elements import U8, Element, compute_type
from ..weights.packing import packed_layout
from . import checks
from .arrays import Array, as_array
from .backends import backend_for
from .hadamard import Settings, hadamard_step
from .operation import Operation
from .plans import current_target
from .rows import Step, rows_problem
from .weights import QuantizedWeight

_BYTE = np.dtype(np.uint8)
# This many multiplications take about as long as another kernel does to move a byte.
_PRODUCTS_PER_BYTE = 16
# With fewer tiles of rows than this, threads share out the tokens as well.
_ENOUGH_TILES = 16


def linear(x: Any, w: QuantizedWeight, bias: Any = None, *, out: Any = None) -> Any:
    """Close to `x @ weight.T + bias`, where `w` is `quantize_weight(weight)`.

    Each row of `x` is rotated like the weight and rounded to 8 bits.
    """
    if type(w) is not QuantizedWeight:
        check_weight(w, "w")
    if type(x) is not ndarray:
        if backend := backend_for(x):
            return backend.run_linear(x, w, bias, out)
        x = as_array(x, "x")
    rounding, signs, rows, columns, bits, codes, group_scales, row_scales = w.for_linear
    tokens, options = TOKENS.call(rounding, None, x, signs), (rows, columns, bits, x.dtype)
    return PRODUCT.call(options, out, tokens, codes, group_scales, row_scales, bias)


def multiply(tokens: Array, w: QuantizedWeight, bias: Any, dtype: checks.DType, out: Any) -> Any:
    """`linear`'s second kernel alone, for tokens that were rounded from `dtype`."""
    options = w.shape[0], w.basis.columns, w.bits, dtype
    return PRODUCT.call(options, out, tokens, *w.packed, bias)


def check_weight(w: object, name: str) -> None:
    if not isinstance(w, QuantizedWeight):
        raise TypeError(
            f"{name} must be the QuantizedWeight that quantize_weight returns, "
            f"not {type(w).__name__}"
        )


def bias_spec(bias: Spec | None, rows: int) -> Spec | None:
    if bias is None:
        return None
    if bias.shape != (rows,):
        raise ValueError(f"bias has shape {bias.shape}; the weight's rows need shape {(rows,)}")
    return Spec(bias.shape, checks.float_dtype(bias.dtype, "bias"))


def tokens_step(
    shape: tuple[int, ...], width: int, columns: int, block: int | None, compute: Element
) -> Step:
    """The stage that rounds floats of `shape`, for a weight of this width and basis."""
    if checks.last_axis(shape) != width:
        raise ValueError(f"x has rows of length {shape[-1]}, but the weight has K = {width}")
    stage = TokenRecords(columns, columns != width, None)
    if block is None:
        return Step(stage, parameters={"signs": None})
    signs = Spec((columns,), checks.FLOAT32)
    step = hadamard_step(Settings(block=block), columns, signs, compute)
    assert isinstance(step.stage, HadamardRows)
    return replace(step, stage=replace(stage, rotation=step.stage))


def tokens_problem(
    steps: Sequence[Step], inputs: Sequence[Spec], floats: Spec, *, halves_input: bool = False
) -> Problem:
    """Run `steps`, the last of which is a `tokens_step` on rows like those of `floats`."""
    last = steps[-1].stage
    assert isinstance(last, TokenRecords)
    *batch, length = floats.shape
    problem = rows_problem(
        steps,
        inputs,
        floats,
        rows=math.prod(batch),
        length=length,
        batch_axes=range(len(batch)),
        halves_input=halves_input,
    )
    records, kernel = _records(batch, last.columns), problem.kernel
    if isinstance(kernel, RowLoop):
        kernel = replace(kernel, output=U8, writes_records=True)
    return replace(
        problem,
        kernel=kernel,
        outputs={"out": records},
        arguments={**problem.arguments, "spare_bytes": 0, "record_bytes": records.shape[-1]},
        in_place=False,
    )


def _records(batch: Sequence[int], columns: int) -> Spec:
    return Spec((*batch, token_bytes(columns, current_target().features)), _BYTE)


def plan_tokens(
    x: Spec, signs: Spec | None, width: int, columns: int, block: int | None
) -> Problem:
    x = Spec(x.shape, checks.float_dtype(x.dtype, "x"))
    step = tokens_step(x.shape, width, columns, block, compute_type(checks.element_of(x.dtype)))
    return tokens_problem([step], [x], x)


class _Tiling(NamedTuple):
    """The fields of a `Product`, and the tokens in a block."""

    panels: int
    tokens: int
    staged: bool
    has_tails: bool
    block: int


def _tiling(count: int, rows: int, bits: int, record_bytes: int, longest_block: int) -> _Tiling:
    tuning = current_target().tuning
    panels, tokens = tuning.staged_tile
    # Whole bytes need no unpacking, so staging them pays only later.
    most_direct = tuning.most_direct_tokens * (2 if bits == 8 else 1)
    if count <= most_direct:
        few = min(1 << (count - 1).bit_length(), tokens)
        least = tuning.eight_bit_streams if few == tokens and bits == 8 else 1
        streams = max(tuning.weight_streams, least)
        # Only a tile that some count repeats can be left half full.
        has_tails = 2 < few == tokens < most_direct
        return _Tiling(min(streams, panels * tokens // few), few, False, has_tails, max(count, 1))
    # A block's tokens are read again for every tile of rows, so they should stay in the cache.
    longest = min(max(tuning.token_block_bytes // record_bytes, 8 * tokens), longest_block)
    if rows < _ENOUGH_TILES * panels * PANEL:
        longest = min(longest, 8 * tokens)
    blocks = -(-count // (longest - longest % tokens))
    return _Tiling(panels, tokens, True, tokens > 2, -(-count // (blocks * tokens)) * tokens)


def product_problem(
    batch: tuple[int, ...],
    rows: int,
    columns: int,
    bits: int,
    dtype: checks.DType,
    bias: Spec | None = None,
    adds: bool = False,
    model_bytes: int = 0,
    longest_block: int = MOST_BLOCK_TOKENS,
) -> Problem:
    """`batch` is the shape of the tokens, without their last axis.

    `model_bytes` of weights are read before this one is needed again.
    """
    count = math.prod(batch)
    records, bias = _records(batch, columns), bias_spec(bias, rows)
    out = Spec((*batch, rows), checks.float_dtype(dtype, "x"))
    weight = {name: Spec(*spec) for name, spec in packed_layout(rows, columns, bits).items()}
    tiling = _tiling(count, rows, bits, records.shape[-1], longest_block)
    panels, tokens, staged, has_tails, block = tiling
    elements = checks.element_of(out.dtype), bias and checks.element_of(bias.dtype)
    largest_cached = current_target().tuning.largest_cached_model_bytes or math.inf
    is_uncached = model_bytes > largest_cached and not staged
    kernel = Product(bits, *elements, panels, tokens, staged, has_tails, is_uncached)
    spare_bytes = scattered_token_bytes(columns // GROUP) if kernel.scatters_token else 0
    if could_saturate(current_target().features, bits):
        spare_bytes = block * safe_token_bytes(records.shape[-1], columns // GROUP)
    return Problem(
        kernel if out.size else None,
        -(-rows // (panels * PANEL)) * -(-count // block),
        {"tokens": records, **weight, "bias": bias},
        {"out": out},
        {
            "rows": rows,
            "groups": columns // GROUP,
            "token_bytes": records.shape[-1],
            "count": count,
            "block": block,
            "adds": adds,
            "spare_bytes": spare_bytes,
        },
        batched=("tokens",),
        batch_axes=tuple(range(len(batch))),
        arithmetic_cost=count * rows * columns // _PRODUCTS_PER_BYTE,
    )


def _plan_product(
    tokens: Spec, _codes: Spec, _groups: Spec, _rows: Spec, bias: Spec | None, *options: Any
) -> Problem:
    rows, columns, bits, dtype = options
    batch = tokens.shape[:-1]
    return product_problem(batch, rows, columns, bits, dtype, bias)


TOKENS = Operation(plan_tokens, "x", "signs?")
PRODUCT = Operation(_plan_product, "tokens", "codes", "group_scales", "row_scales", "bias?")
