"""The stored format of quantised tensors. Users keep these files, so version 1 never changes."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.files.commands import refused, run, safetensors_bytes
from tests.files.test_safetensors import metadata_of, raw
from tests.support import assert_same_bits

RECORD = '{"version": 1, "tensors": {"w": {"bits": 4, "group": 2}}}'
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


def test_version_1_is_written():
    version_1_file()
    np.save("w.npy", FLOATS)
    run("quantize", "w.npy", "ours.safetensors", "--bits", 4, "--group", 2)
    assert raw("ours.safetensors") == raw("q.safetensors")
    assert metadata_of("ours.safetensors") == metadata_of("q.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"record": RECORD.replace('"version": 1', '"version": 2')}, "format version 2"),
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
