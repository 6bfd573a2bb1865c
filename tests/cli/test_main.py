import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import spinkernels
from spinkernels import cli
from spinkernels.cli import main


def test_any_negative_number_is_a_value(tmp_path):
    source, result = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(source, np.array([3.0, 1.0]))
    assert main(["run", "hadamard", str(source), str(result), "--scale", "-5e-1"]) == 0
    assert np.load(result).tolist() == [-2, -1]


def test_shards_are_not_written_where_an_old_single_file_would_hide_them(tmp_path, capsys):
    source, result = tmp_path / "in", tmp_path / "out"
    for folder, name in ((source, "part.safetensors"), (result, "model.safetensors")):
        folder.mkdir()
        save_file({"w": np.ones(4, np.float32)}, folder / name)
    index = {"weight_map": {"w": "part.safetensors"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert main(["run", "hadamard", str(source), str(result), "--force"]) == 2
    assert "loaders would read it" in capsys.readouterr().err
    assert [path.name for path in result.iterdir()] == ["model.safetensors"]


@pytest.mark.parametrize("how", [["-m", "spinkernels", "info"], ["bin/spinkernels"], ["other.py"]])
def test_ctrl_c_while_the_package_is_imported(tmp_path, how):
    (tmp_path / "bin").mkdir()
    for script in ("bin/spinkernels", "other.py"):
        (tmp_path / script).write_text("from spinkernels.cli import main")
    # It is found before the real one, so the signal comes in the middle of the import.
    (tmp_path / "numpy.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    source = str(Path(spinkernels.__file__).parents[1])
    done = subprocess.run(
        [sys.executable, *how],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), source])},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        capture_output=True,
        text=True,
    )
    if how == ["other.py"]:
        assert "KeyboardInterrupt" in done.stderr
    else:
        assert (done.returncode, done.stderr) == (130, "spinkernels: interrupted\n")


@pytest.mark.parametrize("how", [["-m", "spinkernels"], ["bin/spinkernels"], ["other.py"]])
def test_only_the_command_spares_its_imports_the_collector(tmp_path, how):
    (tmp_path / "bin").mkdir()
    for script in ("bin/spinkernels", "other.py"):
        (tmp_path / script).write_text("from spinkernels.cli import main; main()")
    report = "lambda: print(gc.isenabled(), gc.get_freeze_count() > 10_000)"
    (tmp_path / "sitecustomize.py").write_text(f"import atexit, gc; atexit.register({report})")
    source = str(Path(spinkernels.__file__).parents[1])
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), source])}
    output = subprocess.check_output([sys.executable, *how, "info"], cwd=tmp_path, env=env)
    assert output.split()[-2:] == [b"True", b"False" if how == ["other.py"] else b"True"]


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help_has_an_example_that_parses_and_both_spellings_of_force(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert ("--force" in text) == ("-f, --force" in text)
    examples = text.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert cli._parser(command).parse_args(shlex.split(example)[1:]).command == command
