"""Matrices as spreadsheets and people save them. No line is skipped without a word."""

import io
import json
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TextIO

import numpy as np

from ..ops.arrays import Array
from ..runtime.plan import Spec
from .contents import Draft, Workshop
from .stored import File, Stored
from .text_layout import NUMBERS, Layout, Line, lines_of
from .text_layout import Dialect as Dialect

#: The delimiter that each suffix is written with.
SUFFIXES = {".csv": ",", ".tsv": "\t", ".txt": " "}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|"}
DECIMALS = {"point": ".", "comma": ","}
_TO_PYTHON = {".": str.maketrans("dD", "ee", ", '"), ",": str.maketrans("dD,", "ee.", ". '")}
_BLOCK_CHARACTERS, _FEW_LINES = 1 << 17, 8


def _blocks(stream: TextIO, skip: int) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first."""
    number, blanks = 1 + sum(1 for _ in islice(stream, skip)), 0
    while block := stream.read(_BLOCK_CHARACTERS) + "".join(islice(stream, _FEW_LINES)):
        if "\0" in block:
            raise ValueError("it holds binary data, not text")
        # Blank lines wait for the next block: only at the end of the file are they no cells.
        text = block.rstrip("\n")
        if text:
            yield number - blanks, "\n" * blanks + text
        blanks = len(block) - len(text) - 1 if text else blanks + len(block)
        number += block.count("\n")


def _plain_values(block: str, layout: Layout, decimal: str) -> Array | None:
    """NumPy's reading, which is far quicker, or None if any line needs a closer look."""
    if decimal == ",":
        if "." in block or layout.delimiter == ",":
            return None
        block = block.replace(",", ".")
    if "#" in block or not block.strip():
        return None
    lines, width = block.split("\n"), len(layout.first_row.cells)
    others = dict.fromkeys([*range(layout.columns.start), *range(layout.columns.stop, width)], len)
    try:
        delimiter = layout.delimiter.strip(" ") or None
        table = np.loadtxt(lines, delimiter=delimiter, converters=others, quotechar='"', ndmin=2)
    except ValueError:
        return None
    # In a single column, a blank line may be an empty cell.
    if table.shape != (len(lines) - lines.count("") * (width > 1), width) or np.isinf(table).any():
        return None
    margins = table[:, [column for column in others if column != layout.labels]]
    return None if margins.any() else table[:, layout.columns.start : layout.columns.stop]


def _value(cell: str, decimal: str) -> float:
    if not NUMBERS[decimal].fullmatch(cell):
        mark = f" with the decimal {decimal!r}" * any(p.fullmatch(cell) for p in NUMBERS.values())
        raise ValueError(f"{cell!r:.40} is not a number{mark}" if cell else "the cell is empty")
    value = float(cell.translate(_TO_PYTHON[decimal]))
    if math.isinf(value) and cell[-1].lower() not in "fy":
        raise ValueError(f"{cell!r:.40} is too large for float64")
    return value


def _checked_values(lines: list[Line], layout: Layout, decimal: str, skipped: list[Line]) -> Array:
    first, values, is_one_column = layout.first_row.line.number, [], layout.columns.stop == 1
    unread = {n: text for n, text in lines if text or (is_one_column and n > first)}
    # A lone "" is no empty row: it is how pandas writes a missing value.
    for (number, _), cells in (r for r in layout.rows(lines) if any(r.cells) or r.cells == [""]):
        del unread[number]
        used = [i for i, cell in enumerate(cells) if i in layout.columns or cell]
        used = [column for column in used if column != layout.labels]
        try:
            for column in used:
                values.append(_value(cells[column], decimal))
        except ValueError as error:
            advice = f"; if the line is a heading, pass --skip-lines {number}" * (number <= first)
            raise ValueError(f"line {number}, column {column + 1}: {error}{advice}") from None
        if len(used) != len(layout.columns) or len(cells) < layout.columns.stop:
            raise ValueError(
                f"line {number} has {len(used)} values, but line {first} has {len(layout.columns)}"
            )
    skipped += map(Line._make, unread.items())
    return np.array(values, np.float64)


def _named(lines: Sequence[Line]) -> str:
    names = [f"line {number} ({text[:30]!r})" for number, text in lines[:_FEW_LINES]]
    return ", ".join(names) + f" and {len(lines) - _FEW_LINES} more" * (len(lines) > _FEW_LINES)


def read(file: File, suffix: str, dialect: Dialect, say: Callable[[str], object]) -> Stored:
    """The float64 matrix. `say` is told what was left out, and what is in doubt."""
    # This tells UTF-8, 16 and 32 apart. Every other encoding has the same digits as UTF-8.
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    data, skipped, decimal = io.BytesIO(), list[Line](), dialect.decimal
    with io.TextIOWrapper(file, encoding, "surrogateescape") as stream:
        blocks = _blocks(stream, dialect.skip_lines or 0)
        start, head = next(blocks, (1, ""))
        layout = Layout(lines_of(start, head), suffix, dialect)
        count = len(layout.headings)
        for number, block in chain([(start + count, head.split("\n", count)[-1])], blocks):
            decimal = decimal or layout.find_decimal(number, block)
            values = _plain_values(block, layout, decimal or ".")
            if values is None:
                values = _checked_values(lines_of(number, block), layout, decimal or ".", skipped)
            data.write(values.tobytes())
    if headings := [line for line in layout.headings if line.text.strip()]:
        say(f"skipped as headings: {_named(headings)}")
    if skipped:
        say(f"skipped as comments or empty rows (a missing value is nan): {_named(skipped)}")
    for remark in layout.remarks:
        say(remark)
    width, dtype = len(layout.columns), np.dtype(np.float64)
    return Stored.at(data, 0, Spec((data.tell() // dtype.itemsize // width, width), dtype))


def write(file: File, draft: Draft, workshop: Workshop, suffix: str) -> None:
    name, spec = draft.only_spec("a text file")
    is_real = spec.dtype.kind in "biuf" or "float" in spec.dtype.name
    if len(spec.shape) > 2 or not is_real:
        raise ValueError(
            f"a text file holds a matrix of real numbers, but the result is {spec.dtype} "
            f"of shape {spec.shape}; write .npy"
        )
    if len(spec.shape) == 2 and spec.shape[0] and not spec.size:
        raise ValueError(f"a text file cannot hold rows of no numbers, {spec.shape}; write .npy")
    result = Stored.at(io.BytesIO(), 0, spec)
    workshop.fill(draft, {name: result})
    matrix = result.read()
    for row in matrix if matrix.ndim == 2 else matrix.reshape(-1, 1):
        # Each float has the fewest digits that give its exact value back in float64.
        values = row if row.dtype.kind in "iu" else row.astype(np.float64)
        file.write(SUFFIXES[suffix].join(map(repr, values.tolist())).encode() + b"\n")
