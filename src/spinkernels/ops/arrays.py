"""From whatever a caller passes to NumPy arrays, without copying."""

import ctypes
import mmap
import reprlib
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..runtime.plan import Spec
from ..simd.target import CACHE_LINE
from .checks import FLOAT_DTYPES

Array: TypeAlias = NDArray[Any]

# Below this size, aligning a result costs more than its split cache lines do.
_ALIGNED_FROM_BYTES = 64 * 1024
_DLPACK_CPU = 1


def as_array(value: Any, name: str) -> Array:
    if type(value) is np.ndarray:
        return value
    _refuse_masked_or_sparse(value, name)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        return _from_dlpack(value, name)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a regular array: {error}") from None
    if array.dtype == object and not isinstance(value, np.ndarray):
        odd = next((item for item in array.flat if np.asarray(item).dtype == object), value)
        raise TypeError(
            f"{name} must be an array, a tensor or nested lists of numbers that fit 64 bits, "
            f"not {type(odd).__name__} {reprlib.repr(odd)}"
        )
    return array


def _refuse_masked_or_sparse(value: object, name: str) -> None:
    masked, sparse = sys.modules.get("numpy.ma"), sys.modules.get("scipy.sparse")
    if masked and isinstance(value, masked.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(value) instead")
    if sparse and sparse.issparse(value):
        raise TypeError(f"{name} is a sparse array; pass {name}.toarray() instead")


def _from_dlpack(value: Any, name: str) -> Array:
    try:
        device = (
            value.__dlpack_device__()[0] if hasattr(value, "__dlpack_device__") else _DLPACK_CPU
        )
        if device != _DLPACK_CPU:
            raise BufferError("it is on another device; move it to the CPU first")
        producer = _Bfloat16AsUnsigned(value)
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError, ValueError) as error:
        raise TypeError(f"{name}, a {type(value).__name__}, cannot be read: {error}") from None
    if getattr(value, "is_neg", bool)():
        raise TypeError(f"{name} is a lazily negated tensor; pass {name}.resolve_neg() instead")
    return array.view(FLOAT_DTYPES["bfloat16"]) if producer.relabelled else array


class _Bfloat16AsUnsigned:
    """NumPy refuses DLPack's bfloat16, so this relabels it as uint16 on the way through."""

    # Where the type code lies in DLManagedTensor and in DLManagedTensorVersioned.
    _CODE_OFFSETS = ((b"dltensor", 20), (b"dltensor_versioned", 52))
    _UNSIGNED, _BFLOAT = 1, 4

    def __init__(self, producer: Any) -> None:
        self._producer = producer
        self.relabelled = False

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._producer.__dlpack__(**options)
        for capsule_name, offset in self._CODE_OFFSETS:
            if _capsule_call("PyCapsule_IsValid", ctypes.c_int, capsule, capsule_name):
                tensor = _capsule_call(
                    "PyCapsule_GetPointer", ctypes.c_void_p, capsule, capsule_name
                )
                code = ctypes.c_uint8.from_address(tensor + offset)
                if code.value == self._BFLOAT:
                    code.value, self.relabelled = self._UNSIGNED, True
        return capsule


def _capsule_call(function: str, result: type, capsule: object, name: bytes) -> Any:
    prototype = ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)
    return prototype((function, ctypes.pythonapi))(capsule, name)


def spec_of(array: Array) -> Spec:
    return Spec(array.shape, array.dtype)


def address_of(array: Array) -> int:
    return array.ctypes.data


def allocate(spec: Spec, *, aligned: bool = False) -> Array:
    """An uninitialised array. A large or `aligned` one starts on a cache line, unlike NumPy's."""
    return allocator(spec, aligned=aligned)()


def allocator(spec: Spec, *, aligned: bool = False) -> Callable[[], Array]:
    """A function that does what `allocate` does, with the sizes worked out beforehand."""
    size = spec.nbytes
    if size < _ALIGNED_FROM_BYTES and not aligned:
        return partial(np.empty, *spec)
    return partial(_on_a_cache_line, *spec, size + CACHE_LINE)


def _on_a_cache_line(shape: tuple[int, ...], dtype: np.dtype[Any], room: int) -> Array:
    buffer: Any = np.empty(room, np.uint8)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % CACHE_LINE
    return np.ndarray(shape, dtype, buffer, start)


def in_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    """They make streaming from memory a tenth faster. Only some Linux kernels have them."""
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """For another allocator's memory, which is about to be filled. A refusal does no harm."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, size = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)


def checked_output(out: object, spec: Spec, name: str) -> Array:
    """`out` as a plain array that can take a result of this shape and dtype."""
    _refuse_masked_or_sparse(out, name)
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name} must be a NumPy array, like the result, not {type(out).__name__}")
    if out.dtype != spec.dtype and (out.dtype.isnative or out.dtype.newbyteorder() != spec.dtype):
        raise TypeError(f"{name} has dtype {out.dtype}, but the result has dtype {spec.dtype}")
    if out.shape != spec.shape:
        raise ValueError(f"{name} has shape {out.shape}, but the result has shape {spec.shape}")
    array = np.asarray(out)
    if _overlaps_itself(array):
        raise ValueError(
            f"{name} overlaps itself (strides {out.strides}); each element needs its own memory"
        )
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only; pass a writable array, or leave it out")
    return array


def _overlaps_itself(array: Array) -> bool:
    if array.flags.forc or array.size == 0:
        return False
    # Two elements that overlap first differ along some axis, and can be slid back to index 0.
    for _ in range(array.ndim):
        if np.shares_memory(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def may_overlap(a: Array, b: Array) -> bool:
    """Exact for ordinary views, such as the two halves of each row; else it errs towards True."""
    try:
        return bool(np.shares_memory(a, b, 10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def same_memory(a: Array, b: Array) -> bool:
    """Whether two arrays have the same elements at the same addresses."""
    layouts = [(address_of(x), x.shape, x.strides, x.itemsize) for x in (a, b)]
    return layouts[0] == layouts[1]
