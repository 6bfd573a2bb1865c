"""Matrices as spreadsheets and people save them. What could mean two things is refused."""

import codecs
import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ops.arrays import Array
from .contents import Draft, Workshop
from .stored import File, Stored

#: The delimiter that each suffix is written with.
SUFFIXES = {".csv": ",", ".tsv": "\t", ".txt": " "}
DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "space": " ", "pipe": "|"}
DECIMALS = {"point": ".", "comma": ","}


@dataclass(frozen=True)
class Dialect:
    """What the user has said about a file. The rest is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None


class _Line(NamedTuple):
    number: int
    text: str


class _Row(NamedTuple):
    line: int
    cells: list[str]


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?P<mark>[{grouping} '’])\d{{3}}(?:(?P=mark)\d{{3}})*"
    finite = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[ed][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{finite}|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_TO_PYTHON = {
    ".": str.maketrans("dD", "ee", ", '’"),
    ",": str.maketrans("dD,", "ee.", ". '’"),
}
# Minus signs and spaces as word processors set them, and marks of no width.
_TYPOGRAPHY = str.maketrans("\u2212\u2013\xa0\u202f\u2009", "--   ", "\ufeff\u200b\x1a")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_WORD = re.compile(r"[^\W\d_]{2,}")
# An exponent's does not count.
_LETTER = re.compile(r"(?<![\d.])[^\W\d_]|[^\W\d_](?![-+\d])")
_DATE_OR_RULE = re.compile(r"\d{1,4}([-/.])\d\d\1\d{2,4}([ T]\d\d?:[\d:]+)?|[-=_*]{3,}")
# A cell that was meant as a number, or stands for a missing one.
_FAILED_NUMBER = re.compile(r"[-+($€£]*[.,]?\d\S*|n/?a|null|none|#\S+|[-?]+", re.IGNORECASE)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        if encoding:
            raise ValueError(f"truncated or damaged {encoding} text") from None
        # Digits are the same in every other encoding, and a title is not kept.
        text = data.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError("it holds binary data, not text")
    return text.translate(_TYPOGRAPHY | _FULL_WIDTH)


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())


def _is_comment(text: str) -> bool:
    if text.startswith("```"):
        return True
    # A spreadsheet's errors, such as #N/A and #DIV/0!, are cells.
    return text.lstrip().startswith("#") and not re.match(r"\s*#(N/A|[A-Z/0]+[!?]|##+[,;\t])", text)


def _find_delimiter(lines: Sequence[_Line], suffix: str, decimal: str | None) -> str:
    # A title may hold any mark, so lines of numbers decide.
    numeric = [
        line
        for line in lines
        if re.search(r"\d|nan|inf", line.text, re.IGNORECASE)
        and not _WORD.search(re.sub("(?i)nan|inf(inity)?", "", line.text))
    ] or lines
    bare = [re.sub(r'"[^"]*"', "0", line.text).strip(" ") for line in numeric]
    for delimiter in ";|":
        if 2 * sum(delimiter in text for text in bare) > len(bare):
            return delimiter
    if any("\t" in text.strip() for text in bare) and not any(",\t" in text for text in bare):
        aligned = suffix == ".txt" and any(re.search(r"\d +[-+.\d]", text) for text in bare)
        return " " if aligned else "\t"
    if decimal == "," or not any("," in text for text in bare):
        return " "
    if any(re.search(r"\d +[-+]?\d", text) for text in bare) and not any(
        re.search(r", |\.\d*,|,\d*,", text) for text in bare
    ):
        return " "
    if decimal is None and all(re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", t) for t in bare):
        # In a .csv file this is two columns of integers, unless something speaks against it.
        above = [line.text for line in lines if line.number < numeric[0].number]
        in_doubt = suffix != ".csv" or (bool(above) and "," not in above[-1])
        for line, text in zip(numeric, bare, strict=True):
            if "," in text and (in_doubt or re.search(r",0\d|^-0,|[eE]", text)):
                raise ValueError(
                    f"line {line.number}: {text!r} is two numbers, or one with a decimal comma; "
                    "pass --delimiter comma or --decimal comma"
                )
    return ","


def _split(lines: Sequence[_Line], delimiter: str) -> list[_Row]:
    texts = (
        line.text.replace("\t", " ").strip() if delimiter == " " else line.text for line in lines
    )
    reader = csv.reader((f"{t}\n" for t in texts), delimiter=delimiter, skipinitialspace=True)
    rows, consumed = [], 0
    try:
        for cells in reader:
            rows.append(_Row(lines[consumed].number, [cell.strip() for cell in cells]))
            consumed = reader.line_num
            # A header's quoted cell may span lines, but a stray quote must not swallow data.
            if any(_is_number(c.strip()) for cell in cells for c in _later_cells(cell, delimiter)):
                raise ValueError(f"line {rows[-1].line}: a quotation mark is not closed")
    except csv.Error as error:
        raise ValueError(f"line {lines[consumed].number}: {error}") from None
    return [row for row in rows if any(row.cells)]


def _later_cells(cell: str, delimiter: str) -> list[str]:
    return cell.partition("\n")[2].replace("\n", delimiter).split(delimiter)


def _is_word(cell: str) -> bool:
    if _DATE_OR_RULE.fullmatch(cell):
        return True
    return (
        bool(_LETTER.search(cell)) and not _is_number(cell) and not _FAILED_NUMBER.fullmatch(cell)
    )


def _is_heading(row: _Row, width: int) -> bool:
    """In doubt a row is data, so that a mistake in it is reported and not dropped."""
    cells = [cell for cell in row.cells if cell]
    numbers, words = sum(map(_is_number, cells)), sum(map(_is_word, cells))
    return words > numbers or (words == numbers and len(cells) < width and _is_word(cells[0]))


def _counts_columns(cells: Sequence[str]) -> bool:
    """Whether these are the column names that pandas gives by default."""
    return list(cells) == [str(index) for index in range(len(cells))]


def _without_headings(rows: list[_Row]) -> list[_Row]:
    numeric = (row for row in reversed(rows) if all(_is_number(c) for c in row.cells if c))
    width = sum(map(bool, next(numeric, rows[-1]).cells))
    start = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), len(rows))
    if start == len(rows):
        raise ValueError(f"no line from {rows[0].line} to {rows[-1].line} is a row of numbers")
    first, later = rows[start], rows[start + 1 :]
    if later and not first.cells[0] and _counts_columns(first.cells[1:]) and later[0].cells[0]:
        start += 1
    elif (
        start == 0
        and len(first.cells) > 1
        and _counts_columns(first.cells)
        and any(re.search("[.,]", cell) for row in later for cell in row.cells)
    ):
        raise ValueError(
            f"line {first.line} may be data, or the numbers of the columns; "
            f"pass --skip-lines {first.line - 1} to keep it, or --skip-lines {first.line}"
        )
    header, data = rows[start - 1].cells if start else [], rows[start:]
    # An empty corner is how pandas and R mark a column of row labels.
    if len(header) == len(data[0].cells) > 1 and not header[0] and all(header[1:]):
        header, data = header[1:], [_Row(row.line, row.cells[1:]) for row in data]
    if len(header) == len(data[0].cells) and all(header):
        # A column with a name is missing data if it is empty, and is not just a margin.
        _check_numbers(data[0], 1, is_first=True)
    return data


def _check_numbers(row: _Row, first_column: int, *, is_first: bool) -> None:
    for column, cell in enumerate(row.cells, first_column):
        if not _is_number(cell):
            cause = f"{cell!r:.40} is not a number" if cell else "the cell is empty"
            advice = f"; if the line is a heading, pass --skip-lines {row.line}" * is_first
            raise ValueError(f"line {row.line}, column {column}: {cause}{advice}")


def _rectangle(rows: Sequence[_Row]) -> list[_Row]:
    """Without the empty columns on either side."""
    used = [column for row in rows for column, cell in enumerate(row.cells) if cell]
    if not used:
        raise ValueError("it holds no numbers")
    columns = slice(min(used), max(used) + 1)
    rows = [_Row(row.line, row.cells[columns]) for row in rows]
    for row in rows:
        _check_numbers(row, columns.start + 1, is_first=row is rows[0])
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, "
                f"but line {rows[0].line} has {len(rows[0].cells)}"
            )
    return rows


def _find_decimal(rows: Sequence[_Row], delimiter: str, given: str | None) -> str:
    marked = [(row.line, c) for row in rows for c in row.cells if "," in c or "." in c]
    against = {
        decimal: next(((line, c) for line, c in marked if not pattern.fullmatch(c)), None)
        for decimal, pattern in _NUMBERS.items()
    }
    if given:
        if misfit := against[given]:
            raise ValueError(f"line {misfit[0]}: {misfit[1]!r} does not have the decimal {given!r}")
        return given
    comma, point = against["."], against[","]
    if comma and point:
        raise ValueError(
            f"line {comma[0]} has a decimal comma in {comma[1]!r}, "
            f"but line {point[0]} has a decimal point in {point[1]!r}"
        )
    if comma or point:
        return "," if comma else "."
    # Semicolons come from the places where 1.234 is over a thousand.
    for line, cell in marked:
        if "," in cell or delimiter == ";":
            raise ValueError(
                f"line {line}: the mark in {cell!r} is for decimals or for thousands; "
                "pass --decimal point or --decimal comma"
            )
    return "."


def _value(cell: str, decimal: str, line: int) -> float:
    value = float(cell.translate(_TO_PYTHON[decimal]))
    if math.isinf(value) and cell[-1].lower() not in "fy":
        raise ValueError(f"line {line}: {cell!r:.40} is too large for float64")
    return value


def parse(data: bytes, suffix: str, dialect: Dialect) -> Array:
    """The float64 matrix."""
    texts = re.split(r"\r\n|\r|\n", _decode(data))
    lines = [_Line(number, text) for number, text in enumerate(texts, 1)][dialect.skip_lines :]
    lines = [line for line in lines if line.text.strip() and not _is_comment(line.text)]
    delimiter = dialect.delimiter
    # Excel's way to name the delimiter.
    if lines and (declared := re.fullmatch(r'"?sep=([,;\t| ])"?', lines[0].text)):
        delimiter, lines = delimiter or declared[1], lines[1:]
    delimiter = delimiter or _find_delimiter(lines, suffix, dialect.decimal)
    rows = _split(lines, delimiter)
    rows = _rectangle(_without_headings(rows) if rows and dialect.skip_lines is None else rows)
    decimal = _find_decimal(rows, delimiter, dialect.decimal)
    return np.array([[_value(cell, decimal, row.line) for cell in row.cells] for row in rows])


def write(file: File, draft: Draft, workshop: Workshop, suffix: str) -> None:
    name, spec = draft.only_spec("a text file")
    is_real = spec.dtype.kind in "biuf" or "float" in spec.dtype.name
    if len(spec.shape) > 2 or not is_real:
        raise ValueError(
            f"a text file holds a matrix of real numbers, but the result is {spec.dtype} "
            f"of shape {spec.shape}; write .npy"
        )
    result = Stored.at(io.BytesIO(), 0, spec)
    workshop.fill(draft, {name: result})
    matrix = result.read()
    for row in matrix if matrix.ndim == 2 else matrix.reshape(-1, 1):
        # Each float has the fewest digits that give its exact value back in float64.
        values = row if row.dtype.kind in "iu" else row.astype(np.float64)
        file.write(SUFFIXES[suffix].join(map(repr, values.tolist())).encode() + b"\n")
