import numpy as np
import pytest

import spinkernels as sk
from spinkernels.cli import main
from spinkernels.export import export_kernel

SIGNS = np.resize(np.float32([1, -1, -1]), 64)
WEIGHT = sk.quantize_weight(np.arange(192.0).reshape(3, 64))
TARGET = "aarch64-linux-android"


@pytest.fixture(autouse=True)
def inputs(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("inputs"))
    np.save("signs.npy", SIGNS)
    sk.save("one.safetensors", {"w": WEIGHT, "b": SIGNS[:3]})
    sk.save("two.safetensors", {"v": WEIGHT[:2], "w": WEIGHT})
    sk.save("floats.safetensors", {"w": np.ones((3, 64))})


def export(words, directory):
    common = ["--target", TARGET, "--name", "kernel", "-o", str(directory)]
    stages, *options = words.split()
    return main(["export", stages, *common, *options])


@pytest.mark.parametrize(
    ("words", "stages", "keywords"),
    [
        ("hadamard --size 64 --dtype bfloat16", sk.Hadamard(), {"dtype": "bfloat16"}),
        (
            "hadamard --size 64 --signs signs.npy --inverse",
            sk.Hadamard(signs=SIGNS, inverse=True),
            {},
        ),
        (
            "hadamard --size 64,128 --size 8 --executorch",
            "hadamard",
            {"size": [64, 128, 8], "executorch": True},
        ),
        ("hadamard --size 64 --dtype int16", "hadamard_int16", {}),
        (
            "hadamard-int16 --size 64 --convention executorch",
            "hadamard_int16",
            {"convention": "executorch"},
        ),
        ("glu --size 64 --out-dtype float16", sk.GLU(dtype=np.float16), {}),
        (
            "layer_norm --size 64 --runtime-parameters weight,bias",
            "layer_norm",
            {"runtime_parameters": ["weight", "bias"]},
        ),
        ("dequantize --size 64 --bits 4 --group 8", "dequantize", {"bits": 4, "group": 8}),
        ("transpose --size 8x9 --dtype uint8", "transpose", {"size": (8, 9), "dtype": np.uint8}),
        ("permute --size 2x3 --axes 0 2 1", "permute", {"size": (2, 3), "axes": (0, 2, 1)}),
        (
            "swiglu+hadamard:block=32+quantize --size 64 --bits 4",
            "swiglu+hadamard+quantize",
            {"block": 32, "bits": 4},
        ),
        ("linear --weight one.safetensors --cpu i8mm", sk.Linear(weight=WEIGHT), {"cpu": "i8mm"}),
        (
            "layer-norm:weight=signs.npy+linear --weight two.safetensors:w --cpu dotprod "
            "--bias one.safetensors:b",
            sk.fuse(sk.LayerNorm(weight=SIGNS), sk.Linear(weight=WEIGHT, bias=SIGNS[:3])),
            {"cpu": "dotprod"},
        ),
    ],
)
def test_the_command_writes_what_python_does(tmp_path, capsys, words, stages, keywords):
    assert export(words, tmp_path / "a" / "b") == 0
    where = {"size": 64, "target": TARGET, "name": "kernel", "directory": tmp_path / "python"}
    expected = export_kernel(stages, **where | keywords)
    written = [tmp_path / "a" / "b" / path.name for path in expected]
    assert capsys.readouterr().out.split() == list(map(str, written))
    assert [path.read_bytes() for path in written] == [path.read_bytes() for path in expected]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("fft --size 64", "'fft' is not an op"),
        ("hadamard --size 64 --target sparc", "'sparc' is not supported"),
        ("hadamard --size 64 --cpu znver3", "'znver3' is not a 64-bit CPU"),
        ("hadamard --size 64 --name my-kernel", "not a C identifier"),
        ("hadamard --size big", "--size must be a length"),
        ("hadamard --size 64 --bits 4", "--bits is not an option"),
        ("hadamard --size 64 --out-dtype float16", "it is for glu"),
        ("hadamard", "needs a size"),
        ("linear --size 64", "linear needs --weight FILE"),
        ("linear --weight none.safetensors", "none.safetensors"),
        ("linear --weight signs.npy", "signs.npy holds no quantised weight"),
        ("linear --weight floats.safetensors", "holds no quantised weight"),
        ("linear --weight two.safetensors", "'v', 'w'; name one as FILE:NAME"),
        ("linear --weight one.safetensors:b", "none is named 'b'"),
        ("linear --weight one.safetensors --bits 8", "--bits is not an option"),
        ("linear --weight one.safetensors --cpu avx2", "try dotprod, i8mm"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, capfd, words, cause):
    assert export(words, tmp_path / "new") == 2
    output, error = capfd.readouterr()
    assert (output, error.count("\n")) == ("", 1)
    assert cause in error
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["", "-f", "--force"])
def test_replacing_a_file_draws_a_word(tmp_path, capsys, flag):
    assert export(f"hadamard --size 8 {flag}", tmp_path) == 0
    assert capsys.readouterr().err == ""
    assert export(f"hadamard --size 8 {flag}", tmp_path) == 0
    assert f"replaced {tmp_path / 'kernel.o'}, {tmp_path / 'kernel.h'}" in capsys.readouterr().err
