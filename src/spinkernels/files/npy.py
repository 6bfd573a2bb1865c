"""NumPy's .npy format. NumPy parses the header, and the data is left in the file."""

import io
import re
import struct
import warnings

import numpy as np
from numpy.lib import format as npy_format

from ..ops.checks import FLOAT_DTYPES, named_dtype
from ..runtime.plan import Spec
from .contents import Draft, Workshop
from .stored import File, Stored, checked_spec

_LONGEST_HEADER = 10_000
_LENGTH_FIELDS = {(1, 0): "<H", (2, 0): "<I", (3, 0): "<I"}
PICKLE_START = re.compile(rb"\x80[\x02-\x05]")
PICKLE_REFUSAL = "pickles are never loaded, as they can run code; save plain arrays of numbers"


def _take(file: File, count: int, end: int) -> bytes:
    if file.tell() + count > end:
        raise ValueError("truncated: the file ends inside its header")
    return file.read(count)


def _read_header(file: File, end: int) -> tuple[Spec, bool]:
    magic = _take(file, npy_format.MAGIC_LEN, end)
    if PICKLE_START.match(magic):
        raise ValueError(f"it is a pickle, and {PICKLE_REFUSAL}")
    if not magic.startswith(npy_format.MAGIC_PREFIX):
        raise ValueError("not in the .npy format: it does not start with \\x93NUMPY")
    version = magic[-2], magic[-1]
    if version not in _LENGTH_FIELDS:
        raise ValueError(f"unknown .npy version {version[0]}.{version[1]}")
    field = struct.Struct(_LENGTH_FIELDS[version])
    (length,) = field.unpack(_take(file, field.size, end))
    if length > _LONGEST_HEADER:
        raise ValueError(f"the header claims {length:,} bytes; the limit is {_LONGEST_HEADER:,}")
    header = _take(file, length, end)
    if re.search(rb"bfloat16|float8_", header):
        # NumPy knows these names once ml_dtypes is imported.
        named_dtype("bfloat16")
    try:
        # NumPy has no public reader for version 3, which is version 2 in UTF-8.
        if version == (3, 0):
            header = header.decode().encode("latin-1", "backslashreplace")
        with warnings.catch_warnings(action="ignore"):
            as_version_2 = io.BytesIO(struct.pack("<I", len(header)) + header)
            shape, fortran, dtype = npy_format.read_array_header_2_0(as_version_2, len(header))
    except Exception as error:
        # The header goes through Python's tokenizer and parser, which raise many types.
        raise ValueError(f"the header is damaged: {error!s:.200}") from None
    if dtype.hasobject:
        raise ValueError(f"it holds pickled Python objects, and {PICKLE_REFUSAL}")
    if dtype.subdtype:
        raise ValueError(f"the header is damaged: {dtype} is not the type of an element")
    # np.save writes bfloat16 as two opaque bytes.
    dtype = FLOAT_DTYPES["bfloat16"] if dtype == np.dtype("V2") else dtype
    return checked_spec(shape, dtype), fortran


def read(file: File, end: int) -> Stored:
    """The array between the file's position and `end`."""
    spec, fortran = _read_header(file, end)
    held = end - file.tell()
    if held != spec.nbytes:
        cause = "truncated" if held < spec.nbytes else "more follows the array"
        raise ValueError(
            f"{cause}: the header claims {spec.nbytes:,} bytes of data, and there are {held:,}"
        )
    return Stored.at(file, file.tell(), spec, range(len(spec.shape))[::-1] if fortran else None)


class _Escaped:
    """Keeps field names within the Latin-1 that NumPy's public header writer needs."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __repr__(self) -> str:
        return ascii(self._value)


def header(spec: Spec) -> bytes:
    if spec.dtype.name.startswith("float8"):
        raise ValueError(f"NumPy's formats cannot hold {spec.dtype}; write .safetensors")
    buffer, descr = io.BytesIO(), _Escaped(npy_format.dtype_to_descr(spec.dtype))
    fields = {"descr": descr, "fortran_order": False, "shape": spec.shape}
    npy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def write(file: File, draft: Draft, workshop: Workshop) -> None:
    name, spec = draft.only_spec("a .npy file")
    workshop.fill(draft, {name: Stored.at(file, file.write(header(spec)), spec)})
