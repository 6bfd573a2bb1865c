"""Planning rope and attention. They serve `spinkernels.llm`, and are not public."""

from dataclasses import replace

import numpy as np

from ..kernels.attention import BLOCK, STRANDS, Append, Attend, Page
from ..kernels.rope import Rope
from ..runtime.plan import Problem, Spec
from ..simd.elements import BY_NAME
from .arrays import Array
from .checks import FLOAT32
from .operation import Operation

# Queries that share each key. With four vectors of scores each, six fill AVX-512's registers.
_PROMPT_ROWS, _MOST_ROWS = 6, 8
# This many multiplications take about as long as another kernel does to move a byte.
_PRODUCTS_PER_BYTE = 4
# Sharing a tile moves its strands between cores, so this much idleness is left as it is.
_IDLE_SHARE = 1 / 16
#: A window that no context reaches.
NO_WINDOW = 1 << 40


def page_of(head_size: int, element: str) -> Page:
    return Page(head_size, BY_NAME[element])


def plan_rope(x: Spec, cos: Spec, sin: Spec) -> Problem:
    """`x` is (tokens, heads, head size), and the cosines and sines (tokens, half a head)."""
    tokens, heads, size = x.shape
    inputs = {"x": x, "cos": cos, "sin": sin}
    return Problem(Rope(size), tokens, inputs, {"out": x}, {"heads": heads})


def _counts(x: Spec, cache: Spec) -> dict[str, int]:
    sequences, count, *_ = x.shape
    heads = cache.shape[1]
    return {"heads": heads, "heads_each": heads // sequences, "count": count}


def plan_append(k: Spec, v: Spec, position: Spec, blocks: int, element: str) -> Problem:
    sequences, _, heads, size = k.shape
    page, rows = page_of(size, element), Spec(k.shape, FLOAT32)
    cache = Spec((blocks, sequences * heads, page.nbytes), np.dtype(np.uint8))
    inputs = {"k": rows, "v": rows, "position": position}
    return Problem(Append(page), sequences * heads, inputs, {"cache": cache}, _counts(k, cache))


def plan_attend(q: Spec, cache: Spec, position: Spec, element: str, window: int) -> Problem:
    q, counts = Spec(q.shape, FLOAT32), _counts(q, cache)
    sharing = q.shape[2] // counts["heads_each"]
    # One token has tiles of equal size. Every larger count shares one kernel.
    rows = -(-sharing // -(-sharing // _MOST_ROWS)) if counts["count"] == 1 else _PROMPT_ROWS
    return Problem(
        Attend(page_of(q.shape[-1], element), rows, counts["count"] == 1),
        counts["heads"] * -(-counts["count"] * sharing // rows),
        {"q": q, "cache": cache, "position": position},
        {"out": q},
        {**counts, "sharing": sharing, "window": window},
        arithmetic_cost=q.size * cache.shape[0] * BLOCK // _PRODUCTS_PER_BYTE,
    )


def shared_between(problem: Problem, threads: int) -> Problem:
    """`plan_attend`'s, in finer items if its own would leave a thread idle. See `shares_tiles`."""
    assert isinstance(problem.kernel, Attend)
    if -problem.items % threads <= problem.items * _IDLE_SHARE:
        return problem
    kernel = replace(problem.kernel, shares_tiles=True)
    tiles = Spec((problem.items, kernel.tile_bytes), np.dtype(np.uint8))
    outputs = {**problem.outputs, "tiles": tiles}
    return replace(problem, kernel=kernel, items=problem.items * STRANDS, outputs=outputs)


def attention(
    q: Array, k: Array, v: Array, cache: Array, position: int, element: str, window: int
) -> Array:
    """Add the keys and values to the cache's pages at `position`, and attend to all so far.

    The three arrays are (sequences, tokens, heads, head size). `k` and `v` may have fewer heads.
    """
    if not 0 <= position <= len(cache) * BLOCK - q.shape[1]:
        raise RuntimeError("the cache has no room for the tokens; this is a bug in spinkernels")
    where = np.array([position], np.int64)
    _APPEND.call((len(cache), element), cache, k, v, where)
    attended: Array = _ATTEND.call((element, window), None, q, cache, where)
    return attended


_APPEND = Operation(plan_append, "k", "v", "position")
_ATTEND = Operation(plan_attend, "q", "cache", "position")
