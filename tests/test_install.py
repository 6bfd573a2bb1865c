"""The built wheel, installed outside the checkout, works with no compiler and no torch."""

import os
import subprocess
import sys
import venv

import pytest

from tests.llm.folders import save_model
from tests.support import ROOT


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_runs_the_demo_and_with_its_extra_a_model(tmp_path, source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*-py3-none-any.whl")
    else:
        # Older pips refuse an extra's URL that names no host.
        requirement = f"git+{ROOT.as_uri()}".replace("file://", "file://localhost", 1)
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    subprocess.run([programs / "python", "-m", "pip", "install", "-q", requirement], check=True)

    def run(*command):
        bare = {**os.environ, "PATH": str(programs), "PYTHONPATH": ""}
        return subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)

    assert "No module named 'torch'" in run(programs / "python", "-c", "import torch").stderr
    demo = run(programs / "spinkernels", "demo")
    assert (demo.returncode, demo.stdout.count("  ok\n")) == (0, 8), demo.stderr
    assert "target" in run(programs / "python", "-m", "spinkernels", "info").stdout

    model = save_model(tmp_path / "model", max_position_embeddings=48)
    compress = programs / "spinkernels", "compress", model, "small"
    assert "pip install '.[llm]'" in run(*compress).stderr
    extra = f"spinkernels[llm] @ {requirement if source == 'git' else requirement.as_uri()}"
    subprocess.run([programs / "python", "-m", "pip", "install", "-q", extra], check=True)
    assert "No module named 'torch'" in run(programs / "python", "-c", "import torch").stderr
    assert "Saved small" in run(*compress).stdout
    chat = run(programs / "spinkernels", "chat", "small", "--prompt", "Hi", "--max-tokens", "9")
    assert chat.returncode == 0, chat.stderr
