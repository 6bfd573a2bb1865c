"""Arrays that lie in a file.

They are read and written with ordinary calls. Through a memory map, a full disk or a file that
shrinks would be a SIGBUS instead of an error.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import IO, TypeAlias

import numpy as np

from ..ops.arrays import Array, allocate
from ..ops.checks import DType
from ..ops.layout import contiguous_strides, copy_into
from ..runtime.plan import Spec

File: TypeAlias = IO[bytes]
Shape: TypeAlias = tuple[int, ...]

_NUMPY_MAX_RANK = 64


def checked_spec(shape: object, dtype: DType) -> Spec:
    """The spec of a shape that a header claims."""
    if not isinstance(shape, list | tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"the shape {shape!r:.80} is not a list of sizes")
    if (
        len(shape) > _NUMPY_MAX_RANK
        or math.prod(n or 1 for n in (*shape, dtype.itemsize)) > sys.maxsize
    ):
        raise ValueError(f"the header claims the shape {shape!r:.80}, which is too large")
    return Spec(tuple(shape), dtype)


@dataclass(frozen=True)
class Stored:
    """A strided view of a file's bytes."""

    file: File
    offset: int
    shape: Shape
    dtype: DType
    strides: Shape

    @classmethod
    def at(
        cls, file: File, offset: int, spec: Spec, order: Sequence[int] | None = None
    ) -> "Stored":
        """A dense array. `order` lists its axes from the slowest to the fastest; None is C's."""
        order = range(len(spec.shape)) if order is None else order
        strides = contiguous_strides(Spec(tuple(spec.shape[axis] for axis in order), spec.dtype))
        by_axis = tuple(stride for _, stride in sorted(zip(order, strides, strict=True)))
        return cls(file, offset, spec.shape, spec.dtype, by_axis)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])

    def transposed(self, axes: Sequence[int]) -> "Stored":
        shape, strides = (tuple(v[axis] for axis in axes) for v in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def split(self, axis: int, sizes: Shape) -> "Stored":
        """With `axis` as several, of these sizes."""
        steps = (self.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes)))
        shape = (*self.shape[:axis], *sizes, *self.shape[axis + 1 :])
        strides = (*self.strides[:axis], *steps, *self.strides[axis + 1 :])
        return replace(self, shape=shape, strides=strides)

    def window(self, start: Sequence[int], shape: Sequence[int]) -> "Stored":
        skipped = sum(index * stride for index, stride in zip(start, self.strides, strict=True))
        return replace(self, offset=self.offset + skipped, shape=tuple(shape))

    @property
    def run_bytes(self) -> int:
        """The length of each unbroken stretch of the file that this view covers."""
        return self._runs()[0]

    def _runs(self) -> tuple[int, list[int]]:
        """The bytes in a run, and the axes that step from run to run."""
        run_bytes, outer = self.dtype.itemsize, [a for a in self.order if self.shape[a] > 1]
        while outer and self.strides[outer[-1]] == run_bytes:
            run_bytes *= self.shape[outer.pop()]
        return run_bytes, outer

    def _seek_each_run(self, dense: Array) -> Iterator[memoryview]:
        if not dense.nbytes:
            return
        run_bytes, outer = self._runs()
        data = dense.reshape(-1).view(np.uint8).data
        steps = [range(0, self.shape[a] * self.strides[a], self.strides[a]) for a in outer]
        for run, distances in enumerate(product(*steps)):
            self.file.seek(self.offset + sum(distances))
            yield data[run * run_bytes : (run + 1) * run_bytes]

    def read(self) -> Array:
        """The elements, laid out in memory as they are in the file."""
        order = self.order
        dense = allocate(self.transposed(order).spec)
        for run in self._seek_each_run(dense):
            if self.file.readinto(run) != len(run):  # type: ignore[attr-defined]
                raise ValueError(f"{self.file.name} became shorter while it was being read")
        return dense.transpose([order.index(axis) for axis in range(len(order))])

    def write(self, array: Array) -> None:
        assert array.shape == self.shape
        dense = array.transpose(self.order)
        if not dense.flags.c_contiguous or dense.dtype != self.dtype:
            source, dense = dense, allocate(Spec(dense.shape, self.dtype))
            copy_into(dense, source)
        for run in self._seek_each_run(dense):
            self.file.write(run)
