"""Planning rope and attention. They serve `spinkernels.llm`, and are not public."""

import numpy as np

from ..kernels.attention.pages import BLOCK, Append, Page
from ..kernels.attention.tiles import MOST_BANDS, MOST_HEADS, STRANDS, Attend
from ..kernels.rope import Rope
from ..runtime.plan import Problem, Spec
from ..runtime.threads import get_num_threads
from ..simd.elements import BY_NAME
from .arrays import Array
from .checks import FLOAT32
from .operation import Operation
from .plans import current_target

# Queries that share each key. With four vectors of scores each, six fill AVX-512's registers.
_PROMPT_ROWS, _MOST_ROWS = 6, 8
# Large tiles are faster, but threads need a few each to finish together.
_TILES_FOR_A_FURTHER_THREAD = 4
# This many multiplications take about as long as another kernel does to move a byte.
_PRODUCTS_PER_BYTE = 4
# Sharing a tile moves its strands between cores, so this much idleness is left as it is.
_IDLE_SHARE = 1 / 16
#: A window that no context reaches.
NO_WINDOW = 1 << 40


def page_of(head_size: int, element: str) -> Page:
    return Page(head_size, BY_NAME[element])


def sixteen_bit_element() -> str:
    """The one in which this target attends faster."""
    return "int16" if current_target().features.pmaddwd else "float16"


def plan_rope(x: Spec, cos: Spec, sin: Spec) -> Problem:
    """`x` is (tokens, heads, head size), and the cosines and sines (tokens, half a head)."""
    tokens, heads, size = x.shape
    inputs = {"x": x, "cos": cos, "sin": sin}
    return Problem(Rope(size), tokens, inputs, {"out": x}, {"heads": heads})


def _counts(x: Spec, kv_heads: int) -> dict[str, int]:
    sequences, count, *_ = x.shape
    return {"heads": sequences * kv_heads, "heads_each": kv_heads, "count": count}


def plan_append(k: Spec, v: Spec, position: Spec, cache_bytes: int, element: str) -> Problem:
    sequences, _, heads, size = k.shape
    page, rows = page_of(size, element), Spec(k.shape, FLOAT32)
    cache = Spec((cache_bytes,), np.dtype(np.uint8))
    inputs = {"k": rows, "v": rows, "position": position}
    return Problem(Append(page), sequences * heads, inputs, {"cache": cache}, _counts(k, heads))


def plan_attend(
    q: Spec,
    cache: Spec,
    position: Spec,
    kv_heads: int,
    element: str,
    window: int,
    sharers: int | None = None,
) -> Problem:
    """So many threads, if `sharers` is given, share one token's tiles rather than stand idle."""
    q, counts, page = Spec(q.shape, FLOAT32), _counts(q, kv_heads), page_of(q.shape[-1], element)
    heads, sharing, threads = counts["heads"], q.shape[2] // kv_heads, sharers or get_num_threads()
    # One token has tiles of equal size. Every larger count shares one kernel.
    queries = counts["count"] * sharing
    if is_alone := counts["count"] == 1:
        band = tile = -(-sharing // -(-sharing // _MOST_ROWS))
    else:
        band, fewest = _PROMPT_ROWS, 1 + _TILES_FOR_A_FURTHER_THREAD * (threads - 1)
        tile = band * min(max(heads * queries // (band * fewest), 1), MOST_BANDS)
    tiles = -(-queries // tile)
    leaves_idle = -(heads * tiles) % threads > heads * tiles * _IDLE_SHARE
    is_shared = sharers is not None and is_alone and leaves_idle
    kernel, groups, outputs = Attend(page, band, is_alone, is_shared), heads, {"out": q}
    if is_shared:
        outputs["tiles"] = Spec((heads * tiles, kernel.tile_bytes), np.dtype(np.uint8))
    # A head with several tiles stays alone, so that its pages are still near for the next one.
    elif tiles == 1:
        groups = min(threads * -(-heads // (threads * MOST_HEADS)), heads)
    positions = cache.size // (heads * page.nbytes) * BLOCK
    return Problem(
        kernel,
        groups * tiles * (STRANDS if is_shared else 1),
        {"q": q, "cache": cache, "position": position},
        outputs,
        {**counts, "sharing": sharing, "tile": tile, "groups": groups, "window": window},
        arithmetic_cost=q.size * positions // _PRODUCTS_PER_BYTE,
    )


def attention(
    q: Array, k: Array, v: Array, cache: Array, position: int, element: str, window: int
) -> Array:
    """Add the keys and values to the cache's pages at `position`, and attend to all so far.

    The three arrays are (sequences, tokens, heads, head size). `k` and `v` may have fewer heads.
    """
    sequences, count, heads, size = k.shape
    needed = page_of(size, element).cache_bytes(position + count, sequences * heads)
    if position < 0 or cache.size < needed:
        raise RuntimeError("the cache has no room for the tokens; this is a bug in spinkernels")
    where = np.array([position], np.int64)
    _APPEND.call((cache.size, element), cache, k, v, where)
    attended: Array = _ATTEND.call((heads, element, window), None, q, cache, where)
    return attended


_APPEND = Operation(plan_append, "k", "v", "position")
_ATTEND = Operation(plan_attend, "q", "cache", "position")
