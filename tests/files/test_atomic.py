"""Whatever ends a run, the input and any earlier output survive."""

import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from spinkernels.files import tiles
from tests.files.commands import attempt, refused, run, snapshot
from tests.support import assert_same_bits

X = np.arange(4096.0).reshape(32, 128)
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals, limits and file modes")
SIGNAL_AFTER_ONE_TILE = """
import signal
from spinkernels.files import tiles
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
tiles.TILE_BYTES, run_tile = 4096, tiles._run_tile
tiles._run_tile = lambda *arguments: (run_tile(*arguments), signal.raise_signal(signal.{}))
"""
# Writes then fail part of the way through, as they do on a full disk.
LIMIT_FILE_SIZE = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))"


@pytest.fixture(autouse=True)
def earlier_files(in_empty_folder):
    np.save("x.npy", X)
    for suffix in ("npy", "npz", "safetensors", "csv"):
        Path(f"y.{suffix}").write_bytes(b"earlier output")


def transpose_in_child(prelude, out):
    command = f"['run', 'transpose', 'x.npy', '{out}', '--force']"
    script = f"from spinkernels.cli import main\n{prelude}\nraise SystemExit(main({command}))"
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=99
    )


@posix
@pytest.mark.parametrize(
    ("name", "out"), [("SIGINT", "x.npy"), ("SIGTERM", "y.npz"), ("SIGHUP", "new.safetensors")]
)
def test_signal_leaves_everything_as_it_was(name, out):
    before = snapshot()
    done = transpose_in_child(SIGNAL_AFTER_ONE_TILE.format(name), out)
    assert done.returncode == 128 + getattr(signal, name)
    assert "Traceback" not in done.stderr
    assert snapshot() == before


@posix
def test_kill_leaves_the_input_when_it_is_the_output():
    before = snapshot()
    done = transpose_in_child(SIGNAL_AFTER_ONE_TILE.format("SIGKILL"), "x.npy")
    assert done.returncode == -signal.SIGKILL
    assert {path: data for path, data in snapshot().items() if path.suffix != ".partial"} == before


@posix
@pytest.mark.parametrize("out", ["x.npy", "y.npz", "y.safetensors", "y.csv"])
def test_failed_write_is_one_line(out):
    before = snapshot()
    done = transpose_in_child(LIMIT_FILE_SIZE, out)
    assert (done.returncode, done.stderr) == (2, f"spinkernels run: {out}: File too large\n")
    assert snapshot() == before


@posix
def test_in_place_keeps_permissions_and_links():
    os.chmod("x.npy", 0o640)
    os.symlink("x.npy", "link.npy")
    assert "--force" in refused("transpose", "x.npy", "x.npy")
    run("transpose", "x.npy", "link.npy", "--force")
    assert_same_bits(np.load("x.npy"), X.T)
    assert stat.S_IMODE(os.stat("x.npy").st_mode) == 0o640
    assert Path("link.npy").is_symlink()


@posix
def test_new_file_has_the_usual_permissions():
    run("transpose", "x.npy", "new.npy")
    assert os.stat("new.npy").st_mode == os.stat("x.npy").st_mode


def test_folder_is_never_replaced():
    os.mkdir("folder.npy")
    assert "not a regular file" in refused("transpose", "x.npy", "folder.npy", "--force")


def before_each_tile(monkeypatch, action):
    run_tile = tiles._run_tile
    monkeypatch.setattr(tiles, "_run_tile", lambda *arguments: (action(), run_tile(*arguments)))


def test_file_that_appears_meanwhile_is_kept(monkeypatch):
    before_each_tile(monkeypatch, lambda: Path("new.npy").write_text("theirs"))
    assert attempt("transpose", "x.npy", "new.npy")[0] == 2
    assert Path("new.npy").read_text() == "theirs"


def test_input_that_shrinks_meanwhile(monkeypatch):
    before_each_tile(monkeypatch, lambda: os.truncate("x.npy", 1000))
    status, message = attempt("transpose", "x.npy", "new.npy")
    assert status == 2
    assert "x.npy became shorter" in message
    assert not Path("new.npy").exists()
