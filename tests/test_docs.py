"""The Python examples in the README and the core pages run, in order, page by page."""

import re

import pytest

import spinkernels as sk
from tests.support import ROOT


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/conventions.md", "docs/language-models.md"]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example, names)


def test_the_reference_page_covers_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in sk.__all__ if not re.search(rf"\b{name}\b", page)] == []


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for link in re.findall(r"\]\((?!http|#)([^)#\s]+)", page.read_text("utf-8")):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
