"""Every op and option of `spinkernels run`, on .npy files that are cut into many tiles."""

import os
import subprocess
import sys

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.files import tiles
from tests.cases import CASES
from tests.files.commands import refused, run
from tests.support import assert_same_bits, run_python

_RNG = np.random.default_rng(0)
X, UP = _RNG.standard_normal((2, 12, 8, 32))
WEIGHT, BIAS = _RNG.standard_normal((2, 32))
SIGNS = _RNG.choice([-1, 1], 32)
BASE = -sk.hadamard_matrix(4)
GATE_HALF, UP_HALF = np.split(X, 2, -1)
# What only the command line can say.
SPELLINGS = {
    "hadamard --base extra.npz:base": lambda: reference.hadamard(X, base=BASE),
    "swiglu": lambda: reference.swiglu(GATE_HALF, UP_HALF),
    "geglu --approximate tanh": lambda: reference.geglu(GATE_HALF, UP_HALF, approximate="tanh"),
    "layer_norm --weight weight.txt --bias extra.npz:bias --eps 0.5": lambda: reference.layer_norm(
        X, WEIGHT, BIAS, 0.5
    ),
    "layer-norm --normalized-shape 8,32": lambda: reference.native_layer_norm(X, 2)[0],
    "transpose": lambda: X.swapaxes(1, 2),
    "transpose --axes -1 0": lambda: X.swapaxes(0, 2),
    "permute --axes 2,0,1": lambda: X.transpose(2, 0, 1),
    "swiglu+hadamard": lambda: reference.hadamard(reference.swiglu(GATE_HALF, UP_HALF)),
    "hadamard:block=8:scale=1e+1+rms-norm:weight=extra.npz:bias+hadamard --block 16": lambda: (
        reference.hadamard(
            reference.rms_norm(reference.hadamard(X, block=8, scale=10), BIAS), block=16
        )
    ),
}
LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("up.npy", UP)
    np.save("signs.npy", SIGNS)
    np.savetxt("weight.txt", WEIGHT)
    np.savez("extra.npz", bias=BIAS, base=BASE)


@pytest.fixture(params=[(1 << 26, 1024), (3000, 1), (3000, 64), (1, 1024)], ids=str)
def every_tiling(request, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_BYTES", request.param[0])
    monkeypatch.setattr(tiles, "SHORTEST_RUN_BYTES", request.param[1])


def spelt(name, value):
    flag = "--" + name.replace("_", "-")
    if isinstance(value, np.ndarray):
        np.save(f"{name}.npy", value)
        return [flag, f"{name}.npy"]
    return [flag] if value is True else [flag, *np.ravel(value)]


@pytest.mark.usefixtures("every_tiling")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_op_matches_the_reference_in_every_layout(case):
    x, *others = case.inputs()
    op, keywords = case.op, case.keywords | dict(zip(["up"], others, strict=False))
    if op in ("t_copy", "transpose_copy"):
        op, keywords = "transpose", {"axes": tuple(keywords.values()) or (0, 1)}
    options = [word for name, value in keywords.items() for word in spelt(name, value)]
    for layout in LAYOUTS.values():
        np.save("x.npy", layout(x))
        if op == "native_layer_norm":
            run(op, "x.npy", "y.npz", "--force", *options)
            with np.load("y.npz") as results:
                case.check(*results.values())
        else:
            run(op, "x.npy", "y.npy", "--force", *options)
            case.check(np.load("y.npy"))


@pytest.mark.usefixtures("every_tiling")
@pytest.mark.parametrize("case", SPELLINGS)
def test_spelling_matches_the_reference_in_every_layout(case):
    op, *options = case.split()
    expected = SPELLINGS[case]()
    for layout in LAYOUTS.values():
        np.save("x.npy", layout(X))
        run(op, "x.npy", "y.npy", "--force", *options)
        got = np.load("y.npy")
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)


@pytest.mark.usefixtures("every_tiling")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 8), (16, 4)])
def test_quantize_and_back(layout, bits, group):
    np.save("x.npy", LAYOUTS[layout](X))
    run("quantize", "x.npy", "q.npz", "--bits", bits, *(["--group", group] if group else []))
    run("dequantize", "q.npz", "y.npy", "--dtype", "float64")
    q = sk.quantize(X, bits, group=group)
    with np.load("q.npz") as stored:
        assert_same_bits(stored["x.values"], q.values)
        assert_same_bits(stored["x.scales"], q.scales)
    assert_same_bits(np.load("y.npy"), sk.dequantize(q, "float64"))
    assert np.abs(np.load("y.npy") - X).max() <= 0.5001 * q.scales.max()


@pytest.mark.usefixtures("every_tiling")
def test_chain_that_ends_in_quantize():
    run("swiglu+hadamard+quantize", "x.npy", "q.safetensors", "--up", "up.npy", "--bits", 16)
    run("dequantize", "q.safetensors", "y.npy")
    expected = reference.hadamard(reference.swiglu(X, UP))
    assert np.abs(np.load("y.npy") - expected).max() <= np.abs(expected).max() / 32767


@pytest.mark.usefixtures("every_tiling")
def test_native_layer_norm_adds_the_statistics():
    run("native-layer-norm", "x.npy", "y.npz")
    with np.load("y.npz") as got:
        np.testing.assert_allclose(got["x"], reference.layer_norm(X), atol=1e-13)
        np.testing.assert_allclose(got["x.mean"], X.mean(-1, keepdims=True))
        np.testing.assert_allclose(got["x.rstd"], (X.var(-1, keepdims=True) + 1e-5) ** -0.5)


@pytest.mark.usefixtures("every_tiling")
def test_hadamard_int16():
    x = (X * 1000).astype(np.int16)
    np.save("x.npy", x)
    run("hadamard-int16", "x.npy", "y.npy", "--axis", 1)
    assert np.load("y.npy").dtype == np.int16
    assert np.abs(np.load("y.npy") - reference.hadamard(x, 1)).max() <= 0.51


def test_glu_takes_a_dtype():
    run("glu", "x.npy", "y.npy", "--dtype", "float16")
    assert_same_bits(np.load("y.npy"), reference.glu(X).astype(np.float16))


@pytest.mark.parametrize("shape", [(), (0,), (0, 4), (3, 0), (1, 1)])
@pytest.mark.parametrize("op", ["hadamard", "transpose"])
def test_empty_and_single_element_arrays(op, shape):
    x = np.full(shape, 3.0)
    np.save("x.npy", x)
    run(op, "x.npy", "y.npy")
    assert_same_bits(np.load("y.npy"), x.T if op == "transpose" else x)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fft x.npy y.npy", "'fft' is not an op"),
        ("hadamard+ x.npy y.npy", "'' is not an op"),
        ("glu x.npy y.npy --bits 4", "--bits is not an option of glu"),
        ("glu:bits=4 x.npy y.npy", "glu takes no option 'bits'"),
        ("hadamard x.npy y.npy --block four", "--block: "),
        ("hadamard x.npy y.npy --block 5", "x.npy: block 5 has no Hadamard matrix"),
        ("hadamard x.npy y.npy --axis 3", "x.npy: axis 3 is out of bounds"),
        ("hadamard x.npy y.npy --signs none.npy", "none.npy: No such file"),
        ("hadamard x.npy y.npy --signs extra.npz", "name one as FILE:TENSOR"),
        ("hadamard x.npy y.npy --signs weight.txt", "must be 1 or -1"),
        ("hadamard x.npy y.npy --up up.npy", "--up is for swiglu and geglu"),
        ("hadamard x.npy y.npy --decimal comma", "only for text input"),
        ("hadamard+glu x.npy y.npy", "a gate can only be first"),
        ("hadamard+transpose x.npy y.npy", "transpose cannot be fused"),
        ("glu+hadamard x.npy y.npy --axis 0", "along the last axis"),
        ("hadamard-int16 x.npy y.npy", "x.npy: x has dtype float64"),
        ("swiglu x.npy y.npy --up signs.npy", "they must be equal"),
        ("permute x.npy y.npy", "permute needs --axes"),
        ("transpose x.npy y.npy --axes 0,1,2", "transpose swaps two"),
        ("quantize x.npy y.npy", "write .safetensors or .npz"),
        ("dequantize x.npy y.npy", "x.npy: it holds no quantised tensor"),
        ("hadamard x.npy y.csv", "a text file holds a matrix"),
        ("hadamard x.npy y.bin", "y.bin: the name must end in"),
        ("hadamard x.npy no/y.npy", "there is no folder no"),
        ("hadamard x.npy up.npy", "up.npy: it already exists; pass --force"),
        ("hadamard missing.npy y.npy", "missing.npy: No such file"),
    ],
)
def test_mistake_is_one_line(command, cause):
    assert cause in refused(*command.split())


def test_a_file_of_weights_is_named_as_such():
    sk.save("w.safetensors", {"w": sk.quantize_weight(np.ones((2, 3)))})
    assert "quantised weights" in refused("dequantize", "w.safetensors", "y.npy")


def test_needs_no_optional_library():
    run_python(f"""
        import os, sys
        os.chdir({os.getcwd()!r})
        sys.modules.update(dict.fromkeys(["torch", "safetensors", "dask", "transformers"]))
        from spinkernels.cli import main
        assert main(["run", "transpose", "x.npy", "y.safetensors"]) == 0
        assert main(["run", "transpose", "y.safetensors", "y.npy"]) == 0
    """)
    assert_same_bits(np.load("y.npy"), X)


def test_progress_bar_on_a_terminal():
    termios = pytest.importorskip("termios")
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-m", "spinkernels", "run", "transpose", "x.npy", "y.npy"]
    try:
        subprocess.run(command, stderr=terminal, check=True, timeout=120)
        assert b"y.npy:   0%|" in os.read(screen, 4096)
    finally:
        os.close(screen)
        os.close(terminal)
