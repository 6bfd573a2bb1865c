import numpy as np
import pytest

import spinkernels as sk
from spinkernels.export import export_kernel

GOOD = {"stages": "hadamard", "size": 64, "target": "aarch64-linux-gnu", "name": "kernel"}
LINEAR = {"stages": "linear", "weight": sk.quantize_weight(np.ones((3, 64)))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": "riscv64-linux-gnu"}, "'riscv64-linux-gnu' is not supported; use aarch64"),
        ({"target": "x86_64-pc-windows-msvc"}, "not supported"),
        ({"target": "arm64-apple-macos-simulator"}, "not supported"),
        ({"target": None}, "target must be a triple"),
        ({"cpu": "cortex-a67"}, "'cortex-a67' is not a 64-bit CPU.*try cortex-a"),
        ({"cpu": "native"}, "'native' is not"),
        ({"cpu": "help"}, "'help' is not"),
        ({"cpu": ""}, "'' is not"),
        ({"cpu": "pentium3", "target": "x86_64-linux-gnu"}, "'pentium3' is not a 64-bit CPU"),
        ({"stages": "fft"}, "'fft' is not an op; choose from .*hadamard"),
        ({"stages": "hadamard+transpose"}, "'transpose' is not a stage"),
        ({"stages": "quantize+hadamard"}, "can only be last"),
        ({"stages": sk.hadamard}, "stages must be a name"),
        ({"stages": sk.Hadamard(), "block": 8}, "holds its own options"),
        *(({"name": name}, "not a C identifier") for name in ["", "2x", "a-b", "../a", "é", "a\n"]),
        *(({"name": name}, "reserved") for name in ["int", "class", "memcpy", "_Bool", "int64_t"]),
        *(({"name": name}, "reserved") for name in ["INT8_MAX", "UINT64_C", "SIZE_MAX"]),
        *(({"name": name}, "C library") for name in ["tanh", "abs", "erff", "free", "math"]),
        ({"size": 0}, "size must be at least 1"),
        ({"size": 64.0}, "size must be an integer"),
        ({"size": []}, "empty list"),
        ({"size": 1 << 62}, "too large"),
        ({"size": [64, 6]}, "6"),
        ({"dtype": "int32"}, "dtype for hadamard must be one of float16"),
        ({"stages": "hadamard_int16", "dtype": np.float32}, "must be one of int16"),
        ({"bits": 4}, "hadamard has no option bits; it has signs"),
        ({"stages": "glu+hadamard", "eps": 1}, "has no option eps"),
        ({"axis": 0}, "counts the rows"),
        ({"signs": [1, -1]}, "signs has length 2"),
        ({"signs": [2] * 64}, "every entry must be 1 or -1"),
        ({"stages": "permute"}, "permute needs axes"),
        ({"stages": "permute", "size": (2, 3), "axes": (2, 1, 0)}, "moves only in a matrix"),
        ({"stages": "transpose", "axes": (0, 1, 2)}, "swaps two axes"),
        ({"stages": "rms_norm", "runtime_parameters": ["bias"]}, "'bias' cannot.*has weight"),
        ({"stages": "rms_norm", "parameter_dtype": "float32"}, "none is named"),
        ({"stages": "rms_norm", "weight": np.ones(64), "executorch": True}, "passes weight itself"),
        ({"size": 448, "executorch": "llama"}, 'with the convention "executorch"'),
        ({"size": None}, r"hadamard\(\) needs a size"),
        ({"stages": "linear"}, "linear needs a weight"),
        ({"stages": "linear", "weight": np.ones((3, 64))}, "must be the QuantizedWeight"),
        (LINEAR | {"size": 65}, "length 65, but the weight has K = 64"),
        (LINEAR | {"weight": LINEAR["weight"][:0]}, "weight has no rows"),
        (LINEAR | {"bias": np.ones(4)}, r"bias has shape \(4,\)"),
        (LINEAR | {"bits": 4}, "linear has no option bits; it has weight, bias"),
        (LINEAR | {"dtype": "int8"}, "dtype for linear must be one of"),
        (LINEAR | {"stages": "linear+hadamard"}, "can only be last"),
        (LINEAR | {"runtime_parameters": ["signs"]}, "'signs' cannot.*has weight, bias"),
        (LINEAR | {"executorch": True}, "passes weight itself"),
        (LINEAR | {"stages": "glu+linear", "size": 128, "executorch": True}, "operator of its own"),
        ({"executorch": "aten"}, "executorch must be"),
    ],
)
def test_a_bad_request_names_its_cause_and_writes_nothing(tmp_path, capfd, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        export_kernel(**GOOD | change, directory=tmp_path / "new")
    assert not any(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


def test_a_file_that_cannot_be_written_leaves_the_others_as_they_were(tmp_path):
    (tmp_path / "kernel.o").write_text("old")
    (tmp_path / "kernel.h").mkdir()
    with pytest.raises(OSError, match=r"kernel\.h is a directory"):
        export_kernel(**GOOD, directory=tmp_path)
    with pytest.raises(OSError, match="must be a directory"):
        export_kernel(**GOOD, directory=tmp_path / "kernel.o")
    assert (tmp_path / "kernel.o").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 2
