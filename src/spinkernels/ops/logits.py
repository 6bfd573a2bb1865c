"""Refining and ranking float32 logits. These serve `spinkernels.llm`, and are not public.

NumPy could do both, but a model's weights push its code out of the caches at every token. Each of
its calls then takes about as long as one of these kernels does.
"""

import math

import numpy as np

from ..kernels.logits import AddToColumns, Likeliest
from ..runtime.plan import Problem, Spec
from .arrays import Array
from .checks import FLOAT32
from .operation import Operation

_ID = np.dtype(np.int64)


def add_to_columns(logits: Array, ids: Array, more: Array, out: Array) -> None:
    """`out[...] = logits`, and then `out[..., ids] += more`. `out` may be `logits`.

    An id that is negative or past the row is passed over.
    """
    _ADD.call((), out, logits, ids, more)


def likeliest(logits: Array, count: int) -> tuple[list[int], list[float]]:
    """The ids and values of a row's `count` largest, as a stable sort ranks them. NaNs lead."""
    ids, values = _LIKELIEST.call((count,), None, logits)
    return ids.tolist(), values.tolist()


def _plan_add(logits: Spec, ids: Spec, more: Spec) -> Problem:
    (*batch, length), (count,) = logits.shape, ids.shape
    assert more.shape == (*batch, count)
    rows = Spec(logits.shape, FLOAT32)
    return Problem(
        AddToColumns(),
        math.prod(batch),
        {"logits": rows, "ids": Spec(ids.shape, _ID), "more": Spec(more.shape, FLOAT32)},
        {"out": rows},
        {"length": length, "count": count},
        batched=("logits", "more"),
        batch_axes=tuple(range(len(batch))),
        in_place=True,
    )


def _plan_likeliest(logits: Spec, count: int) -> Problem:
    (length,) = logits.shape
    count = min(count, length)
    return Problem(
        Likeliest() if count else None,
        1,
        {"logits": Spec(logits.shape, FLOAT32)},
        {"ids": Spec((count,), _ID), "values": Spec((count,), FLOAT32)},
        {"length": length, "count": count},
    )


_ADD = Operation(_plan_add, "logits", "ids", "more")
_LIKELIEST = Operation(_plan_likeliest, "logits")
