import re
from pathlib import Path

import numpy as np
import pytest

from spinkernels import reference
from spinkernels.files import text as text_format
from tests.files.commands import attempt, refused, run
from tests.support import assert_same_bits

MATRIX = [[1.5, -2.25], [1234.5, 8]]
ERROR_CELLS = ["#NV", "#WERT!", "#¡VALOR!", "#N/D", "#NOM?", "#Н/Д", "#PUUTTUU", "#DIV/0!", "#n/a"]
SAME_MATRIX = {
    "clean.csv": "1.5,-2.25\n1234.5,8\n",
    "excel.csv": "\ufeff1.5,-2.25\r\n1234.5,8\r\n",
    "old mac.csv": "1.5,-2.25\r1234.5,8",
    "spaced.csv": "\n 1.5, -2.25 \n\n1234.5 ,+8e0\n\n",
    "header.csv": "x1,x2\n1.5,-2.25\n1234.5,8\n",
    "title.csv": "Run 3; weights, final\n2024-03-01\n,\na,b\n1.5,-2.25\n1234.5,8\n",
    "two-line header.csv": '"mass\n(kg)",b\n1.5,-2.25\n1234.5,8\n',
    "margins.csv": ",,,\n,1.5,-2.25,\n,1234.5,8,\n,,,\n",
    "pandas.csv": ",0,1\n0,1.5,-2.25\n1,1234.5,8\n",
    "labels.csv": '"","a","b"\n"p",1.5,-2.25\n"q",1234.5,8\n',
    "german.csv": "Größe;Wert\n1,5;-2,25\n1.234,5;8\n".encode("cp1252"),
    "french.csv": "sep=;\n1,5;\u22122,25\n1\u202f234,5;8\n",
    "quoted.csv": '"1,5","-2,25"\n"1234,5",8\n',
    "thousands.csv": '1.5,-2.25\n"1,234.5",8\n',
    "full width.csv": "１．５,-2.25\n1234.5,8\n",
    "clean.tsv": "first one\tsecond\n1.5\t-2.25\n1234.5\t8\n",
    "commas.tsv": "1,5\t-2,25\n1234,5\t8\n",
    "unicode.txt": "a\tb\r\n1.5\t-2.25\r\n1234.5\t8\r\n".encode("utf-16"),
    "aligned.txt": "# saved\nResults for run 3\n-------\n     1.5  -2.25\n  1234.5      8\n",
    "commas.txt": "1,5 -2,25\n1234,5 8\n",
    "fortran.txt": "0.15D+01 -0.225D+01\n0.12345D+04 0.8D+01\n",
    "no mark.txt": "1.5\t-2.25\n1234.5\t8\n".encode("utf-16-be"),
    "wide.csv": "1.5,-2.25\n1234.5,8\n".encode("utf-32"),
    "windows.csv": "1,5;\u20132,25\n1\xa0234,5;8\n".encode("cp1252"),
    "swiss.csv": "1.5;-2.25\n1’234.5;8\n".encode("cp1252"),
    "russian.csv": "Вес;Рост\n1,5;-2,25\n1234,5;8\n".encode("cp1251"),
    "japanese.csv": "質量,値\n1.5,-2.25\n1234.5,8\n".encode("cp932"),
    "prose.csv": "Weights, layer 3, final\n1.5,-2.25\n1234.5,8\n",
    "counted.csv": "12 layers,\n1.5,-2.25\n1234.5,8\n",
    "two-line label.csv": ',a,b\n"p\nq",1.5,-2.25\nr,1234.5,8\n',
    "labels and margin.csv": ",a,b,\n0,1.5,-2.25,\n1,1234.5,8,\n",
    "comments.csv": "#DATA\n#A,B\n1.5,-2.25\n#7,9\n#note,\n1234.5,8\n#####\n",
    "pasted.txt": "```\n1.5,-2.25\n1234.5,8\n```\n",
}


def save(name, text):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def read(name, text, *options):
    return read_aloud(name, text, *options)[0]


def read_aloud(name, text, *options):
    """The matrix, and what was said on standard error."""
    status, said = attempt("transpose", save(name, text), "y.npy", "--force", *options)
    assert status == 0, said
    return np.load("y.npy").T.tolist(), said


@pytest.mark.parametrize("name", SAME_MATRIX)
def test_every_spelling_gives_the_same_matrix(name):
    assert read(name, SAME_MATRIX[name]) == MATRIX


@pytest.mark.parametrize(
    ("name", "text", "cause", "options", "meant"),
    [
        ("x.csv", "1,234;5\n", "line 1: the mark in '1,234'", "--decimal comma", [[1.234, 5]]),
        ("x.csv", "\n1.234;5\n", "line 2: the mark in '1.234'", "--decimal comma", [[1234, 5]]),
        ("x.tsv", "1,234\t5\n", "line 1: the mark in '1,234'", "--decimal point", [[1234, 5]]),
        ("x.csv", "1,5\n2,05\n", "line 2: '2,05' is two", "--decimal comma", [[1.5], [2.05]]),
        ("x.csv", "Wert\n0,5\n2,25\n", "line 2: '0,5' is two", "--decimal comma", [[0.5], [2.25]]),
        ("x.csv", "Counts\n1,5\n", "line 2: '1,5' is two", "--delimiter comma", [[1, 5]]),
        ("x.txt", "1,5\n2,5\n", "line 1: '1,5' is two", "--delimiter comma", [[1, 5], [2, 5]]),
        (
            "x.csv",
            "2,5\n1\xa0234,5\n",
            "line 2: '1 234,5'",
            "--delimiter semicolon",
            [[2.5], [1234.5]],
        ),
        ("x.csv", "0,1\n2.5,3\n", "line 1 may be data", "--skip-lines 1", [[2.5, 3]]),
        ("x.csv", "0,1\n2.5,3\n", "line 1 may be data", "--skip-lines 0", [[0, 1], [2.5, 3]]),
        ("x.csv", "a,2024\n2.5,3\n", "line 1, column 1: 'a'", "--skip-lines 1", [[2.5, 3]]),
    ],
)
def test_ambiguity_names_the_line_and_an_option_settles_it(name, text, cause, options, meant):
    message = refused("transpose", save(name, text), "y.npy")
    assert f"{name}: {cause}" in message
    assert options.split()[0] in message
    assert read(name, text, *options.split()) == meant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1,2,3\n\n4,5\n", "line 3 has 2 values, but line 1 has 3"),
        ("1,,3\n4,5,6\n", "line 1, column 2: the cell is empty"),
        ("a,b,c\n1,2,\n4,5,\n", "line 2, column 3: the cell is empty"),
        ("1,2,3\n4,5,six\n", "line 2, column 3: 'six'"),
        ("1,2x,3\n4,5,6\n", "line 1, column 2: '2x'"),
        ("1 2 3\n4,5,6\n7,8,9\n", "line 1, column 1"),
        ("1e2;2;3\n4,5,6\n7,8,9\n", "line 1, column 1"),
        ("NA,NA\n4,5\n", "line 1, column 1: 'NA'"),
        ("#N/A,2\n4,5\n", "line 1, column 1: '#N/A'"),
        ("1,2\nTotal,3\n", "line 2, column 1: 'Total'"),
        ('"title\n1,2\n3,4"\n5,6\n', "line 1: a quotation mark"),
        ("1,5;2\n3.5;4\n", "line 2, column 1: '3.5' is not a number with the decimal ','"),
        *((f"1;2\n{cell};3\n4;5", "line 2, column 1: '#") for cell in [*ERROR_CELLS, "#####"]),
        *((f"1\n{cell}\n4", "line 2, column 1: '#") for cell in ERROR_CELLS),
        *((f"{cell} 2\n3 4", "line 1, column 1: '#") for cell in ERROR_CELLS),
        ("1;2\n#NV;#NV\n", "line 2, column 1: '#NV'"),
        ('1.5\n""\n2.5\n', "line 2, column 1: the cell is empty"),
        ('a\n""\n2.5\n', "line 2, column 1: the cell is empty"),
        ('1.5\n2.5\n""\n', "line 3, column 1: the cell is empty"),
        ("a,b\n1,5,2,5\n", "line 2 has 4 values, but the header on line 1 has 2"),
        ("a;b;c\n1;2\n", "line 2 has 2 values, but the header on line 1 has 3"),
        ("a,b,\n1,,\n2,,\n", "line 2, column 2: the cell is empty"),
        ("1.5 kg,2.5 kg\n3,4\n", "line 1, column 1: '1.5 kg'"),
        ("a;b\n15 kg;2 m\n3;4\n", "line 2, column 1: '15 kg'"),
        ("USD 1.50,USD 2.50\n3,4\n", "line 1, column 1: 'USD 1.50'"),
        ("~1 ms,<2 ms\n3,4\n", "line 1, column 1: '~1 ms'"),
        ("1.5 kg net\n3\n", "line 1, column 2: 'kg'"),
        ("1e999,2\n", "line 1, column 1: '1e999' is too large"),
        ("a,b\n", "no line from 1 to 1"),
        ("\n\n", "it holds no numbers"),
        (b"\x93NUMPY\1\0", "it holds binary data"),
    ],
)
def test_mistake_is_never_skipped(text, cause):
    assert f"x.csv: {cause}" in refused("transpose", save("x.csv", text), "y.npy")


@pytest.mark.parametrize(
    ("text", "matrix", "words"),
    [
        ("0\n1.5\n2.5\n", [[0], [1.5], [2.5]], "line 1 may be data.*--skip-lines 1"),
        ("0,1,2\n4,5,6\n", [[0, 1, 2], [4, 5, 6]], "line 1 may be data.*--skip-lines 1"),
        ("Run\n0;1\n4,5;6\n", [[0, 1], [4.5, 6]], "line 2 may be data.*--skip-lines 2"),
        ("1,2\n,\n3,4\n", [[1, 2], [3, 4]], "empty rows.*line 2 "),
        ("1\t2\n3\t4\n\t\n", [[1, 2], [3, 4]], "empty rows.*line 3 "),
        ("1\n\n3\n", [[1], [3]], "empty rows.*line 2 "),
        ("1,2\n#3,4\n", [[1, 2]], "comments.*line 2 "),
        ("Title\n\na,b\n1,2\n", [[1, 2]], "headings: line 1 .*line 3 "),
        ("1\t3.000\n", [[1, 3]], "line 1: the mark in '3.000'"),
        ("1\u202f234,5\n2 000\n", [[1, 234.5], [2, 0]], "line 1: '1 234,5' .*spaced thousands"),
        (",a\n7,2\n", [[2]], "column 1 as row labels"),
        ('"a"\n"1" 5\n"2" 6\n', [[1, 5], [2, 6]], "column 1 .* may number the rows"),
    ],
)
def test_what_is_skipped_or_in_doubt_is_said(text, matrix, words):
    found, said = read_aloud("x.csv", text)
    assert found == matrix
    assert re.search(f"^x.csv: .*{words}", said, re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "options"), [("1,2\n\n3,4\n", []), ("1\n2\n\n", []), ("0\n1\n", ["--skip-lines=0"])]
)
def test_a_clear_file_draws_no_word(text, options):
    assert read_aloud("x.csv", text, *options)[1] == ""


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_format, "_BLOCK_CHARACTERS", 50)


@pytest.mark.parametrize("form", ["{};{}", '"{}";"{}"', ";{};{};", "{} {}"])
def test_a_long_file_whose_decimal_shows_late(small_blocks, form):
    rows = [[i + 1, -i] for i in range(90)] + [[1.5, 2.25]] + [[1.125, 7]] * 40
    text = "\n".join(form.format(*row).replace(".", ",") for row in rows)
    assert read("x.csv", text) == rows


@pytest.mark.parametrize(
    "line", ["a,1,,", "a,1,2,3", "a,1,1e999,", "a,1,#NV,", "a,1", '"a\n1,2",1,2,']
)
def test_a_late_line_is_checked_as_an_early_one_is(small_blocks, line):
    text = ",x,y,\n" + "a,1,2,\n" * 70 + line + "\nb,3,4,\n" * 9
    assert "line 72" in refused("transpose", save("x.csv", text), "y.npy")


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t"), ("txt", " ")])
def test_text_output_is_exact(rng, suffix, delimiter):
    x = rng.standard_normal((3, 4)) * 10.0 ** rng.integers(-300, 300, (3, 4))
    x[0] = np.nan, np.inf, -np.inf, -0.0
    np.save("x.npy", x)
    run("transpose", "x.npy", f"y.{suffix}")
    assert_same_bits(np.loadtxt(f"y.{suffix}", delimiter=delimiter), x.T)
    run("transpose", f"y.{suffix}", "z.npy")
    assert_same_bits(np.load("z.npy"), x)


def test_one_column_is_a_vector():
    run("hadamard", save("x.txt", "1\n2\n3\n4\n"), "y.txt")
    np.testing.assert_allclose(np.loadtxt("y.txt"), reference.hadamard([1, 2, 3, 4]))


def test_int16_from_text():
    run("hadamard-int16", save("x.csv", "2,4,6,8\n"), "y.csv")
    assert Path("y.csv").read_text() == "10,-2,-4,0\n"
    assert "column 2: 40000.0" in refused("hadamard-int16", save("x.csv", "2,40000\n"), "z.csv")


def test_a_blank_cell_is_named_wherever_it_falls_in_a_long_column(small_blocks):
    for place in range(20, 45):
        cells = ["1.5"] * 60
        cells[place] = ""
        found, said = read_aloud("x.csv", "\n".join(cells))
        assert found == [[1.5]] * 59
        assert f"line {place + 1} " in said
