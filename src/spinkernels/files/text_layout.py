"""Where the numbers are in a text file, as its first lines show. In doubt a line is data."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The start of a very wide row shows what kind of row it is.
_TELLING_CHARACTERS, _TELLING_CELLS = 2000, 100


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?P<mark>[{grouping} '])\d{{3}}(?:(?P=mark)\d{{3}})*"
    finite = rf"(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[ed][+-]?\d+)?"
    return re.compile(rf"[+-]?(?:{finite}|nan|inf|infinity)", re.IGNORECASE | re.ASCII)


#: For each decimal mark.
NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
# Minus signs, spaces and apostrophes as word processors set them, and marks of no width. The bytes
# of Windows' code pages are not UTF-8, so they arrive as \udc80 to \udcff.
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\udc96\xa0\u202f\u2009\udca0’\udc92", "---    ''", "\ufeff\u200b\x1a"
)
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_LETTER = r"(?:[^\W\d_]|[\udc81-\udcff])"
_DATE_OR_RULE = re.compile(
    rf"\d{{1,4}}([-/.])\d\d\1\d{{2,4}}([ T]\d.*)?|(19|20)\d\d {_LETTER}{{4}}.*|[-=_*]{{3,}}"
)
# A number with a unit or a currency, or a stand-in for a missing one.
_FAILED_NUMBER = re.compile(r"(?i)\W*\d.*|\S{1,3} -?\d+[.,]\d+|n[/.]?a\.?|null|none|#\S+")


class Line(NamedTuple):
    number: int
    text: str


class Row(NamedTuple):
    line: Line
    cells: list[str]


class Dialect(NamedTuple):
    """What the user has said about a file. The rest is worked out."""

    delimiter: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None


def lines_of(first_number: int, block: str) -> list[Line]:
    texts = block.translate(_TYPOGRAPHY | _FULL_WIDTH).split("\n")
    return [Line(number, text) for number, text in enumerate(texts, first_number)]


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in NUMBERS.values())


def _is_word(cell: str) -> bool:
    is_numeric = _is_number(cell) or _FAILED_NUMBER.fullmatch(cell)
    return bool(_DATE_OR_RULE.fullmatch(cell) or (re.search(_LETTER, cell) and not is_numeric))


def _is_numeric(text: str) -> bool:
    digits = re.sub(r"(?i)nan|inf(inity)?|(?<=[\d.,])[ed](?=[-+\d])", "0", text)
    return bool(re.search(r"\d", digits) and not re.search(_LETTER, digits) and not _is_word(text))


def _split(lines: Sequence[Line], delimiter: str) -> Iterator[Row]:
    texts = (text.replace("\t", " ").strip() if delimiter == " " else text for _, text in lines)
    reader = csv.reader((f"{t}\n" for t in texts), delimiter=delimiter, skipinitialspace=True)
    consumed = 0
    try:
        for cells in reader:
            # A header's quoted cell may span lines, but a stray quote must not swallow data.
            later = (c.partition("\n")[2] for c in cells) if reader.line_num > consumed + 1 else ()
            if any(
                _is_number(c.strip()) for text in later for c in re.split(f"[\n{delimiter}]", text)
            ):
                raise csv.Error("a quotation mark is not closed")
            yield Row(lines[consumed], [cell.strip() for cell in cells])
            consumed = reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {lines[consumed].number}: {error}") from None


def _find_delimiter(lines: Sequence[Line], suffix: str, decimal: str | None) -> str:
    # A title may hold any mark, so lines of numbers decide.
    lines = [Line(number, text[:_TELLING_CHARACTERS]) for number, text in lines]
    numeric = [line for line in lines if _is_numeric(line.text)] or lines
    bare = [re.sub(r'"[^"]*"', "0", line.text).strip() for line in numeric]

    def seen(pattern: str) -> bool:
        return any(re.search(pattern, text) for text in bare)

    for delimiter in ";|":
        if 2 * sum(delimiter in text for text in bare) > len(bare):
            return delimiter
    if seen("\t") and not seen(",\t"):
        return " " if suffix == ".txt" and seen(r"\d +[-+.\d]") else "\t"
    if decimal == "," or not seen(",") or (seen(r"\d +[-+]?\d") and not seen(r", |[.,]\d*,")):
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


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells[:_TELLING_CELLS] if cell]


def _is_heading(row: Row, width: int) -> bool:
    cells = _filled(row)
    numbers, words = sum(map(_is_number, cells)), sum(map(_is_word, cells))
    if not cells or re.match(r"[-+]?\d*[.,]\d+(\s|$)", cells[0]):
        return False
    if len(cells) < width and not numbers:
        # Too short for a row, so even "12 layers" is a title.
        return words > 0 or bool(re.search(rf"\s{_LETTER}{{4}}", cells[0]))
    return words > numbers or (words == numbers and len(cells) < width and _is_word(cells[0]))


def _counts_columns(cells: Sequence[str]) -> bool:
    """Whether these are the column names that pandas gives by default."""
    return all(cell == str(index) for index, cell in enumerate(cells))


def _count_headings(rows: Sequence[Row]) -> int:
    numeric = (row for row in reversed(rows) if all(map(_is_number, _filled(row))))
    width = len(_filled(next(numeric, rows[-1])))
    count = next((i for i, row in enumerate(rows) if not _is_heading(row, width)), None)
    if count is None:
        first, last = rows[0].line.number, rows[-1].line.number
        raise ValueError(f"no line from {first} to {last} is a row of numbers")
    (corner, *names), later = rows[count].cells, rows[count + 1 :]
    return count + bool(later and not corner and _counts_columns(names) and later[0].cells[0])


def _header_doubts(header: Row, data: Sequence[Row], delimiter: str) -> Iterator[str]:
    """A row of another width hints at a wrong delimiter, as in 1,5,2,5 under a,b."""
    first, number = data[0], header.line.number
    named, filled = (max(i for i, c in enumerate(r.cells, 1) if c) for r in (header, first))
    # A title, unlike a header, has one cell, the spaces of prose, or a gap below it.
    spaced = f"{delimiter} "
    is_prose = delimiter == " " or (spaced in header.line.text and spaced not in first.line.text)
    is_title = len(_filled(header)) < 2 or is_prose or first.line.number > number + 1
    if not is_title and (named > len(first.cells) or filled > len(header.cells)):
        raise ValueError(
            f"line {first.line.number} has {filled} values, but the header on line {number} has "
            f"{named}; if that is a title, pass --skip-lines {number}"
        )
    # R, and a printed DataFrame, number their rows in a column that the header leaves out.
    if named == filled - 1 and [row.cells[0] for row in data[:2]] in (["0", "1"], ["1", "2"]):
        yield "column 1 has no name and may number the rows, but it is read as data"


def _first_row_doubts(first: Row, *later: Row) -> Iterator[str]:
    """pandas' default header is a row of numbers. It shows most clearly above fractions."""
    if later and _counts_columns(_filled(first)):
        (number, _), cells = first
        doubt = f"line {number} may be data, or the numbers of the columns"
        advice = f"pass --skip-lines {number - 1} to keep it, or --skip-lines {number}"
        has_fractions = any(re.search("[.,]", cell) for row in later for cell in _filled(row))
        if number == 1 and len(cells) > 1 and all(cells) and has_fractions:
            raise ValueError(f"{doubt}; {advice}")
        yield f"{doubt}, and is read as data; {advice}"


def _spacing_doubts(data: Sequence[Row]) -> Iterator[str]:
    """One column with spaces between its thousands, as in 1 234,5, looks like several."""
    spaced = next((row for row in data if len(row.cells) > 1), None)
    if spaced and all(_is_number(row.line.text.strip()) for row in data):
        doubt = (
            f"line {spaced.line.number}: {spaced.line.text.strip()!r:.40} is {len(spaced.cells)} "
            "numbers, or one with spaced thousands; pass --delimiter space, or semicolon for one"
        )
        if any(len(row.cells) != len(spaced.cells) for row in data):
            raise ValueError(doubt)
        yield f"{doubt}. It is read as {len(spaced.cells)}."


class Layout:
    """Found from the first lines. With `dialect.skip_lines`, none of them is a heading."""

    def __init__(self, lines: Sequence[Line], suffix: str, dialect: Dialect) -> None:
        plain = [line for line in lines if not re.match(r"\s*(#|$)|```", line.text)]
        delimiter, end = dialect.delimiter, 0
        # Excel's way to name the delimiter.
        if plain and (declared := re.fullmatch(r'"?sep=([,;\t| ])"?', plain[0].text)):
            delimiter, end = delimiter or declared[1], plain.pop(0).number
        self.delimiter = delimiter or _find_delimiter(plain, suffix, dialect.decimal)
        rows = [row for row in _split(plain, self.delimiter) if any(row.cells)]
        if not rows:
            raise ValueError("it holds no numbers")
        count = _count_headings(rows) if dialect.skip_lines is None else 0
        header, data = rows[count - 1].cells if count else [], rows[count:]
        #: What the user should hear if the file is read this way.
        self.remarks: list[str] = []
        if self.delimiter == " " and not delimiter:
            self.remarks += _spacing_doubts(data)
        if count:
            self.remarks += _header_doubts(rows[count - 1], data, self.delimiter)
            end = rows[count - 1].line.number + "".join(header).count("\n")
        used = {i for row in data for i, cell in enumerate(row.cells) if cell}
        named = {i for i, name in enumerate(header) if name}
        self.first_row, self.headings = data[0], [line for line in lines if line.number <= end]
        self.labels: int | None = None
        if len(header) == len(data[0].cells) and used - named <= {min(named) - 1}:
            # An empty corner is how pandas and R mark a column of row labels.
            if used - named:
                self.labels = min(named) - 1
                self.remarks += [f"skipped column {min(named)} as row labels, as it has no name"]
            # A column with a name is missing data if it is empty, and is not just a margin.
            used = named
        elif dialect.skip_lines is None:
            self.remarks += _first_row_doubts(*data)
        self.columns = range(min(used), min(max(used) + 1, len(data[0].cells)))

    def rows(self, lines: Sequence[Line]) -> Iterator[Row]:
        kept = [line for line in lines if line.text.strip() and not self._is_comment(line.text)]
        return _split(kept, self.delimiter)

    def _is_comment(self, text: str) -> bool:
        """A spreadsheet's errors start with # too: #N/A, #WERT!, #Н/Д. They are cells."""
        if not text.lstrip().startswith("#"):
            return text.startswith("```")
        first, *rest = filter(None, map(str.strip, text.split(self.delimiter.strip(" ") or None)))
        if not re.fullmatch(r"#(N/A.*|[^\s=:]{2,})", first) or _is_number(first[1:]):
            return True
        if re.search(r"(?i)[!?]$|#n/", first) or (rest and self.delimiter != " "):
            return any(map(_is_word, rest))
        return not first.isupper() or 1 + len(rest) != len(self.columns) or any(map(_is_word, rest))

    def find_decimal(self, number: int, block: str) -> str | None:
        """The first number that can be read in only one way decides. None if none has a mark."""
        if "." not in block and ('"' if self.delimiter == "," else ",") not in block:
            return None
        undecided = []
        for (line, _), cells in self.rows(lines_of(number, block)):
            for cell in (c for c in cells[self.columns.start :] if "," in c or "." in c):
                fits = [decimal for decimal, pattern in NUMBERS.items() if pattern.fullmatch(cell)]
                if len(fits) == 1:
                    return fits[0]
                undecided += [(line, cell)] * bool(fits)
        if not undecided:
            return None
        line, cell = max(undecided, key=lambda place: "," in place[1])
        doubt = (
            f"line {line}: the mark in {cell!r} is for decimals or for thousands; "
            "pass --decimal point or --decimal comma"
        )
        # Semicolons come from the places where 1.234 is over a thousand, and tabs from anywhere.
        if "," in cell or self.delimiter == ";":
            raise ValueError(doubt)
        self.remarks += [f"{doubt}. It is read as decimals."] * (self.delimiter == "\t")
        return "."
