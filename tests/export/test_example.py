import re
import shlex

import pytest

from spinkernels.cli import main
from tests.export import native
from tests.support import ROOT

EXAMPLE = ROOT / "examples" / "feed_forward.c"


def test_the_example_builds_and_runs_by_its_own_commands(tmp_path, monkeypatch):
    native.NEON.require()
    listed = re.findall(r"^ \*   (.*)", EXAMPLE.read_text().replace("\\\n *", ""), re.MULTILINE)
    export, build, start = map(shlex.split, listed)
    (tmp_path / "examples").symlink_to(EXAMPLE.parent)
    monkeypatch.chdir(tmp_path)
    assert main(export[1:]) == 0
    native.run(*build, *native.STRICT)
    lengths = re.findall(r"length (\S+) before, (\S+) after", native.run(*start).decode())
    assert len(lengths) == 2
    for before, after in lengths:
        assert float(after) == pytest.approx(float(before), rel=2e-3)
        assert float(before) > 10


def test_the_manual_shows_the_example_as_it_is():
    code = EXAMPLE.read_text().partition("*/\n")[2]
    assert code in (ROOT / "docs" / "deploying.md").read_text()


def test_the_manuals_exports_run_and_declare_what_it_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (ROOT / "docs" / "deploying.md").read_text().partition("\n## ExecuTorch")[0]
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})
    for command in re.findall(r"^spinkernels (.*linear.*)", manual.replace("\\\n", ""), re.M):
        assert main(shlex.split(command)) == 0
    names = {path.stem for path in tmp_path.glob("build/*.o")}
    assert names == {"rotate", "norm", "step", "down", "any_down"}
    for name in ("down", "any_down"):
        shown = re.search(rf"^int {name}\([^;]*;", manual, re.M)[0]
        assert " ".join(shown.split()) in (tmp_path / "build" / f"{name}.h").read_text()
