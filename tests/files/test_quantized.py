"""The stored format of quantised tensors. Users keep these files, so a version never changes."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import spinkernels as sk
from spinkernels import reference
from spinkernels.cli import main
from tests.files.commands import attempt, refused, run, safetensors_bytes
from tests.files.test_safetensors import metadata_of, raw
from tests.support import assert_same_bits

RECORD = '{"version": 1, "tensors": {"w": {"bits": 4, "group": 2}}}'
RECORD_2 = (
    '{"version": 2, "tensors": {"w": {"bits": 4, "group": 2, "dtype": "float16", "chain": 0}}, '
    '"chains": [{"version": 1, "stages": []}]}'
)
DTYPES = {"a": np.float32, "b": np.float16, "c": np.float64, "d": np.float32}
FLOATS = np.array([[3.5, -0.5, -14, 4]], np.float32)


def version_1_file(record=RECORD, scales="w.scales"):
    header = {
        "__metadata__": {"spinkernels.quantized": record},
        scales: {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
        "w.values": {"dtype": "U8", "shape": [1, 2], "data_offsets": [8, 10]},
    }
    # The integers 7, -1, -7 and 2.
    data = struct.pack("<2f", 0.5, 2) + b"\xf7\x29"
    Path("q.safetensors").write_bytes(safetensors_bytes(json.dumps(header), data))


def test_version_1_is_read():
    version_1_file()
    run("dequantize", "q.safetensors", "w.safetensors")
    assert_same_bits(load_file("w.safetensors")["w"], FLOATS)
    assert metadata_of("w.safetensors") is None


def test_version_1_is_read_from_npz():
    arrays = {"w.values": np.uint8([[0xF7, 0x29]]), "w.scales": np.float32([[0.5, 2]])}
    np.savez("q.npz", __metadata__=json.dumps({"spinkernels.quantized": RECORD}), **arrays)
    run("dequantize", "q.npz", "w.npy")
    assert_same_bits(np.load("w.npy"), FLOATS)


def test_version_2_is_written():
    version_1_file()
    np.save("w.npy", FLOATS.astype(np.float16))
    run("quantize", "w.npy", "ours.safetensors", "--bits", 4, "--group", 2)
    assert raw("ours.safetensors") == raw("q.safetensors")
    assert metadata_of("ours.safetensors") == {"spinkernels.quantized": RECORD_2}


def test_version_2_is_read():
    stage = {"stage": "Hadamard", "convention": "default", "inverse": False, "scale": 0.25}
    stage |= {"signs": "+--+", "block": 2, "base": None}
    version_1_file(RECORD_2.replace("[]", json.dumps([stage])))
    run("dequantize", "q.safetensors", "w.npy", "--undo")
    assert_same_bits(np.load("w.npy"), np.float16([[6, -8, 20, -36]]))


@pytest.fixture
def mixed(rng):
    """A file in which each tensor has another history."""
    x = {name: rng.standard_normal((3, 24)).astype(dtype) for name, dtype in DTYPES.items()}
    save_file(x, "x.safetensors")
    np.save("signs.npy", rng.choice([-1, 1], 24))
    chain = "hadamard:signs=signs.npy+hadamard:block=12:scale=3+quantize"
    run(chain, "x.safetensors", "q.npz", "--tensor", "a", "--bits", 16)
    run("hadamard+quantize", "q.npz", "q.npz", "-f", "--tensor", "b", "--bits", 16, "--group", 8)
    run("quantize", "q.npz", "q.safetensors", "--tensor", "c", "--bits", 16)
    return x


def test_one_command_undoes_exactly_what_was_applied(mixed):
    run("dequantize", "q.safetensors", "y.safetensors", "--undo")
    for back in (load_file("y.safetensors"), sk.load("q.safetensors", undo=True)):
        assert_same_bits(back["d"], mixed["d"])
        for name, x in mixed.items():
            np.testing.assert_allclose(back[name], x, atol=2e-4, rtol=1e-3, strict=True)
    run("dequantize", "q.npz", "y.npz", "--undo", "--tensor", "b", "--dtype", "float64")
    assert sk.load("y.npz")["b"].dtype == np.float64
    assert_same_bits(sk.load("y.npz", undo=True)["a"], back["a"])


def test_without_undo_the_rotation_stays_and_is_named(mixed):
    status, said = attempt("dequantize", "q.safetensors", "y.safetensors")
    assert (status, said.count("--undo")) == (0, 1)
    expected = reference.hadamard(mixed["b"])
    np.testing.assert_allclose(load_file("y.safetensors")["b"], expected, atol=2e-4)
    np.testing.assert_allclose(sk.dequantize(sk.load("q.safetensors")["b"]), expected, atol=2e-4)


def test_what_cannot_be_undone_is_refused():
    version_1_file()
    assert "does not record" in refused("dequantize", "q.safetensors", "y.npy", "--undo")
    np.save("x.npy", FLOATS)
    run("rms-norm+hadamard+quantize", "x.npy", "q.npz")
    assert "RMSNorm, which cannot be undone" in refused("dequantize", "q.npz", "y.npy", "--undo")
    assert "--undo is for dequantize" in refused("hadamard", "x.npy", "y.npy", "--undo")


def described(path, capsys):
    assert main(["info", path]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_info_describes_each_tensor(mixed, capsys):
    assert described("q.safetensors", capsys)[1:] == [
        "b 3x24 16 bits, groups of 8, from float16 by hadamard + quantize",
        "c 3x24 16 bits, a scale for each row, from float64 by quantize",
        "d 3x24 float32",
        "4 tensors in 780 bytes",
    ]
    assert "hadamard(scale=3.0, block=12)" in described("q.npz", capsys)[0]
    version_1_file()
    assert described("q.safetensors", capsys)[0] == "w 1x4 4 bits, groups of 2, origin not recorded"
    assert main(["info", "absent.npy"]) == 2


def test_weights_and_quantised_tensors_share_a_file(rng, capsys):
    x = rng.standard_normal((4, 256))
    saved = {"w": sk.quantize_weight(x, seed=5), "q": sk.quantize(x, 4), "x": x}
    sk.save("all.safetensors", saved)
    line = described("all.safetensors", capsys)[1]
    assert line == "w 4x256 4 bits, a weight for linear, rotated in blocks of 256 with seed 5"
    run("transpose", "all.safetensors", "y.npz")
    loaded = sk.load("y.npz")
    assert_same_bits(loaded["x"], x.T)
    for name in "wq":
        assert_same_bits(sk.dequantize(loaded[name]), sk.dequantize(saved[name]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"record": RECORD.replace('"version": 1', '"version": 3')}, "format version 3"),
        ({"record": RECORD_2.replace('"chain": 0', '"chain": 1')}, "its chain is 1"),
        ({"record": RECORD_2.replace("[]", '[{"stage": "Spin"}]')}, "does not describe"),
        ({"record": RECORD.replace('"bits": 4', '"bits": 3')}, "bits must be"),
        ({"record": RECORD.replace('"bits": 4', '"bits": 8')}, "8 bits need int8"),
        ({"record": RECORD.replace('"group": 2', '"group": 4')}, "must be (1, 1)"),
        ({"record": RECORD.replace('"group"', '"zero"')}, "bits and group"),
        ({"record": "{"}, "not valid JSON"),
        ({"scales": "other"}, "lost its part 'w.scales'"),
    ],
)
def test_unknown_or_damaged_record_is_refused(damage, cause):
    version_1_file(**damage)
    assert cause in refused("dequantize", "q.safetensors", "w.npy")
    assert main(["info", "q.safetensors"]) == 2


def test_tensors_keep_their_own_schemes_and_other_ops_leave_them_alone():
    path = "x.safetensors"
    save_file(dict.fromkeys("abc", FLOATS), path, {"format": "pt"})
    run("quantize", path, path, "-f", "--tensor", "a", "--bits", 4, "--group", 2)
    run("quantize", path, path, "-f", "--tensor", "b", "--bits", 16)
    run("transpose", path, path, "-f")
    run("dequantize", path, path, "-f", "--tensor", "a")
    assert load_file(path).keys() == {"a", "b.values", "b.scales", "c"}
    run("dequantize", path, path, "-f")
    got = load_file(path)
    assert_same_bits(got["a"], FLOATS)
    np.testing.assert_allclose(got["b"], FLOATS, atol=14 / 32767)
    assert_same_bits(got["c"], FLOATS.T)
    assert metadata_of(path) == {"format": "pt"}
