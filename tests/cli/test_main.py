import json

import numpy as np
from safetensors.numpy import save_file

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
