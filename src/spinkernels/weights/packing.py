"""Between a matrix of integers and the bytes that `kernels.linear.layout` describes."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..kernels.linear.layout import (
    COLUMN_MULTIPLE,
    EACH_BYTE,
    GROUP,
    LARGEST_SCALE,
    LINE,
    PANEL,
    PIECES,
    QUAD,
    QUADS,
    code_offset,
)

Bytes = NDArray[np.uint8]
#: The shape and dtype of each of `Packed`'s arrays.
Layout = dict[str, tuple[tuple[int, ...], Any]]

# A quad's four bytes are handled together, as one of these.
_WORD = np.dtype("<u4")


class Rounded(NamedTuple):
    """weight[n, k] is about row_scales[n] · group_scales[n, k // 32] · codes[n, k]."""

    codes: NDArray[np.int8]
    group_scales: Bytes
    row_scales: NDArray[np.float32]


class Packed(NamedTuple):
    codes: Bytes
    #: At 8 bits it is empty.
    group_scales: Bytes
    row_scales: NDArray[np.float32]


def packed_layout(rows: int, columns: int, bits: int) -> Layout:
    panels, pairs = -(-rows // PANEL), 0 if bits == 8 else columns // COLUMN_MULTIPLE
    return {
        "codes": ((panels, columns // GROUP, bits, LINE), np.dtype(np.uint8)),
        "group_scales": ((panels, pairs, PANEL), np.dtype(np.uint8)),
        "row_scales": ((rows,), np.dtype(np.float32)),
    }


def _in_panels(array: NDArray[Any]) -> NDArray[Any]:
    """(rows, ...) as (panels, ..., PANEL), with zeros for the missing rows."""
    if missing := -len(array) % PANEL:
        array = np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1))
    return np.moveaxis(array.reshape(len(array) // PANEL, PANEL, *array.shape[1:]), 1, -1)


def pack_into(packed: Packed, rounded: Rounded, bits: int) -> None:
    rows, groups = rounded.group_scales.shape
    unsigned = np.ascontiguousarray(rounded.codes).view(np.uint8) + np.uint8(code_offset(bits))
    quads = _in_panels(unsigned.view(_WORD).reshape(rows, groups, QUADS))
    lines = packed.codes.view(_WORD)
    packed.row_scales[...] = rounded.row_scales
    if bits == 8:
        lines[...] = quads
        return
    lines[...] = 0
    for quad, pieces in enumerate(PIECES[bits]):
        for line, shift, mask in pieces:
            lines[:, :, line] |= (quads[:, :, quad] & mask * EACH_BYTE) << shift
    scales = _in_panels(rounded.group_scales - 1)
    packed.group_scales[...] = scales[:, ::2] | scales[:, 1::2] << 4


def unpack(packed: Packed, rows: NDArray[np.intp], bits: int) -> Rounded:
    """The listed rows, none of them negative."""
    panel, lane = np.divmod(rows, PANEL)
    quads = lines = packed.codes.view(_WORD)[panel, :, :, lane]
    count, groups, _ = lines.shape
    scales = np.ones((count, groups), np.uint8)
    if bits != 8:
        quads = np.zeros((count, groups, QUADS), _WORD)
        for quad, pieces in enumerate(PIECES[bits]):
            for line, shift, mask in pieces:
                quads[..., quad] |= lines[..., line] >> shift & mask * EACH_BYTE
        pairs = packed.group_scales[panel, :, lane]
        scales[:, ::2] += pairs & LARGEST_SCALE[bits] - 1
        scales[:, 1::2] += pairs >> 4 & LARGEST_SCALE[bits] - 1
    unsigned = np.ascontiguousarray(quads).view(np.uint8).reshape(count, groups * QUADS * QUAD)
    codes = (unsigned - np.uint8(code_offset(bits))).view(np.int8)
    return Rounded(codes, scales, packed.row_scales[rows])
