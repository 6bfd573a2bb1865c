import keyword
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "compress_embeddings.py"


def test_the_example_reports_recall(tmp_path, monkeypatch, capsys):
    sentences = tmp_path / "sentences.txt"
    sentences.write_text("\n".join(f"What does {word} mean?" for word in keyword.kwlist))
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(sentences)])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    rows = [line[14:].split() for line in capsys.readouterr().out.splitlines()[2:4]]
    assert [row[0] for row in rows] == ["196", "240"]
    assert all(0.8 < float(recall) <= 1 for row in rows for recall in row[1:3])
    assert next(example["docstring_summaries"]())
