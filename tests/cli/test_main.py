import numpy as np

from spinkernels.cli import main


def test_any_negative_number_is_a_value(tmp_path):
    source, result = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(source, np.array([3.0, 1.0]))
    assert main(["run", "hadamard", str(source), str(result), "--scale", "-5e-1"]) == 0
    assert np.load(result).tolist() == [-2, -1]
