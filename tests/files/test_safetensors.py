"""The safetensors library reads what we write, and we read what it writes."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file

from spinkernels import reference
from tests.files.commands import refused, run, safetensors_bytes
from tests.support import assert_half_ulp, assert_same_bits, bfloat16

X = np.arange(24, dtype=np.float32).reshape(3, 8)
METADATA = {"format": "pt", "note": "naïve ✓"}


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def raw(path):
    return dict(safetensors.deserialize(Path(path).read_bytes()))


def test_chosen_tensors_change_and_the_rest_pass_through():
    types = "bool uint8 int8 int16 uint16 int32 int64 float16 float64 complex64 float8_e4m3fn"
    types += " float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    tensors = {
        name: torch.ones(3, 8, dtype=torch.uint8).view(getattr(torch, name))
        for name in types.split()
    }
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "odd": torch.ones(3).char()}
    chosen = {"a.weight": torch.tensor(X).bfloat16(), "b[0]": torch.tensor(X).bfloat16()}
    safetensors.torch.save_file(tensors | chosen, "x.safetensors", METADATA)
    run("hadamard", "x.safetensors", "y.safetensors", "--tensor", "*.weight", "--tensor", "b[0]")
    before, after = raw("x.safetensors"), raw("y.safetensors")
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in tensors)
    assert metadata_of("y.safetensors") == METADATA
    for name in chosen:
        got = safetensors.torch.load_file("y.safetensors")[name].view(torch.int16).numpy()
        assert_half_ulp(got.view(bfloat16), reference.hadamard(X))
    assert "no op takes its dtype, F4" in refused(
        "transpose", "x.safetensors", "z.safetensors", "--tensor", "float4*"
    )


def test_conversion_through_npz_keeps_the_metadata():
    save_file({"a": X, "b": X.astype(bfloat16)}, "x.safetensors", METADATA)
    run("transpose", "x.safetensors", "y.npz")
    run("transpose", "y.npz", "z.safetensors")
    assert raw("z.safetensors") == raw("x.safetensors")
    assert metadata_of("z.safetensors") == METADATA


def test_big_endian_input_is_stored_little_endian():
    np.save("x.npy", X.astype(">f4"))
    run("transpose", "x.npy", "y.safetensors")
    assert_same_bits(load_file("y.safetensors")["x"], X.T)


def test_up_is_matched_by_name():
    save_file({"a": X, "b": X}, "gate.safetensors")
    save_file({"b": X + 1, "a": X + 2}, "up.safetensors")
    run("swiglu", "gate.safetensors", "y.safetensors", "--up", "up.safetensors")
    np.testing.assert_allclose(load_file("y.safetensors")["a"], reference.swiglu(X, X + 2), 1e-6)


def test_mistakes_name_the_tensor():
    save_file({"a": X, "b": X[:, :7].copy(), "a.scales": X}, "x.safetensors")
    files = "x.safetensors", "y.safetensors"
    assert "x.safetensors: tensor 'b': length 7" in refused("hadamard", *files)
    assert "'c*' matches none" in refused("hadamard", *files, "--tensor", "a", "--tensor", "c*")
    assert "two tensors named 'a.scales'" in refused("quantize", *files, "--tensor", "a")


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return json.dumps({"dtype": dtype, "shape": shape, "data_offsets": offsets})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\1\0", "truncated"),
        (struct.pack("<Q", 1 << 60) + b"{}", "the header claims"),
        (safetensors_bytes("{"), "not valid JSON"),
        (safetensors_bytes("[" * 100_000), "not valid JSON"),
        (safetensors_bytes("[]"), "not a JSON object"),
        (safetensors_bytes('{"a":1}'), "tensor 'a': its entry needs"),
        (safetensors_bytes('{"__metadata__":{"a":1}}'), "strings"),
        (safetensors_bytes(f'{{"a":{entry()}}}', bytes(7)), "truncated"),
        (safetensors_bytes(f'{{"a":{entry()}}}', bytes(9)), "more follows"),
        (safetensors_bytes(f'{{"a":{entry("F33")}}}', bytes(8)), "'F33' is unknown"),
        (safetensors_bytes(f'{{"a":{entry(shape=[3])}}}', bytes(8)), "needs 12 bytes"),
        (safetensors_bytes(f'{{"a":{entry(shape=[-1, -2])}}}', bytes(8)), "not a list of sizes"),
        (safetensors_bytes(f'{{"a":{entry(offsets=[-8, 0])}}}'), "overlaps"),
        (safetensors_bytes(f'{{"a":{entry()},"b":{entry()}}}', bytes(8)), "overlaps"),
        (safetensors_bytes(f'{{"a":{entry()},"a":{entry()}}}', bytes(8)), "appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_file_is_named_with_its_cause(data, cause):
    Path("x.safetensors").write_bytes(data)
    message = refused("hadamard", "x.safetensors", "y.safetensors")
    assert "x.safetensors: " in message
    assert cause in message
