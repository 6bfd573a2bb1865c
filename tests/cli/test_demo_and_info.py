import re

import numpy as np

from spinkernels.cli import demo, main


def test_the_demo_checks_the_kernels_and_shows_the_rotation(capsys):
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert output.count("  ok\n") == 8
    plain, rotated = map(float, re.findall(r"([\d.]+)%", output))
    assert rotated < plain / 5


def test_the_demo_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr(demo, "glu", lambda x, out=None: np.zeros((128, 4096), np.float32))
    assert main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_info(capsys):
    assert main(["info"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"CPU", "target", "threads", "numpy", "llvmlite"} <= set(names)


def test_info_explains_a_size(capsys):
    assert main(["info", "--size", "11008"]) == 0
    default, executorch, spinquant = capsys.readouterr().out.splitlines()
    assert "172 x 2^6; order 172 by Williamson" in default
    assert "not supported: use block=256, or pad to 14336" in executorch
    assert "Williamson" in spinquant
    assert main(["info", "--size", "0"]) == 2
