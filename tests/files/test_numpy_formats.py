import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy_format

import spinkernels as sk
from spinkernels import reference
from tests.files.commands import refused, run, safetensors_bytes
from tests.support import assert_half_ulp, assert_same_bits, bfloat16, run_python

X = np.arange(24.0).reshape(3, 8)


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    npy_format.write_array(buffer, array, version)
    return buffer.getvalue()


def claiming(shape, descr="<f8", data=None):
    buffer = io.BytesIO()
    npy_format.write_array_header_1_0(
        buffer, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return buffer.getvalue() + (X.tobytes() if data is None else data)


class Tripwire:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_header_version(version):
    Path("x.npy").write_bytes(npy_bytes(np.asfortranarray(X.astype(">f4")), version))
    run("transpose", "x.npy", "y.npy")
    assert_same_bits(np.load("y.npy"), X.T.astype(">f4"))


@pytest.mark.parametrize("dtype", [[("температура", "f4"), ("n", "i4")], "U3", "M8[s]", "c16", "?"])
def test_transpose_keeps_any_dtype(dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    Path("x.npy").write_bytes(npy_bytes(x, (3, 0)))
    run("transpose", "x.npy", "y.npy")
    assert_same_bits(np.load("y.npy"), x.T)


def test_bfloat16_as_numpy_saves_it():
    np.save("x.npy", X.astype(bfloat16))
    run("hadamard", "x.npy", "y.npy")
    assert_half_ulp(np.load("y.npy").view(bfloat16), reference.hadamard(X))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_passes_the_rest_through(save):
    rest = {"names": np.array(["a", "bc"]), "../step": np.array(7), "big": X.astype(">f2").T}
    rest["__metadata__"] = np.array("the user's own")
    save("x.npz", w1=X, w2=-X, **rest)
    run("hadamard", "x.npz", "y.npz", "--tensor", "w*")
    with np.load("y.npz") as got, np.load("x.npz") as given:
        assert got.files == given.files
        assert got.zip.infolist()[0].compress_type == given.zip.infolist()[0].compress_type
        np.testing.assert_allclose(got["w2"], reference.hadamard(-X), atol=1e-13)
        for name, array in rest.items():
            assert_same_bits(got[name], array)


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


OBJECTS = npy_bytes(np.array([Tripwire()]))
GOOD_ZIP = zipped(a=npy_bytes(X))
BAD_FILES = {
    "empty.npy": (b"", "empty"),
    "header.npy": (npy_bytes(X)[:40], "truncated"),
    "data.npy": (npy_bytes(X)[:-1], "truncated: the header claims 192 bytes"),
    "two.npy": (npy_bytes(X) * 2, "more follows the array"),
    "huge.npy": (claiming((1 << 40, 8)), "truncated"),
    "overflow.npy": (claiming((1 << 70, 0)), "too large"),
    "negative.npy": (claiming((-3, -8)), "not a list of sizes"),
    "garbled.npy": (npy_bytes(X).replace(b"(3, 8)", b"(3, 8("), "damaged"),
    "future.npy": (npy_bytes(X).replace(b"NUMPY\1", b"NUMPY\7"), "version 7.0"),
    "text.npy": (b"1,2,3,4\n5,6,7,8\n", "not in the .npy format"),
    "objects.npy": (OBJECTS, "pickle"),
    "pickle.npy": (pickle.dumps(Tripwire()), "pickle"),
    "pickle.safetensors": (pickle.dumps(Tripwire()), "pickle"),
    "model.pt": (GOOD_ZIP, "pickle"),
    "objects.npz": (zipped(a=OBJECTS), "pickle"),
    "cut.npz": (GOOD_ZIP[:-30], "truncated"),
    "checksum.npz": (GOOD_ZIP.replace(X[1].tobytes(), X[2].tobytes()), "CRC"),
    "huge.npz": (zipped(a=claiming((1 << 40, 8))), "member 'a': truncated"),
    "nothing.npz": (zipped(), "no tensor"),
    "x.h5": (b"data", "format is unknown"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file_is_named_with_its_cause(name):
    data, cause = BAD_FILES[name]
    Path(name).write_bytes(data)
    _, named, message = refused("hadamard", name, "y.npz").partition(f"{name}: ")
    assert named
    assert cause in message


def test_a_bare_python_reads_bfloat16_by_name_and_needs_no_lzma():
    Path("x.npy").write_bytes(claiming(X.shape, "bfloat16", X.astype(bfloat16).tobytes()))
    with zipfile.ZipFile("x.npz", "w", zipfile.ZIP_LZMA) as archive:
        archive.writestr("x.npy", npy_bytes(X))
    printed = run_python(f"""
        import os, sys
        sys.modules["_lzma"] = sys.modules["lzma"] = None
        sys.modules.pop("zipfile", None)
        sys.stderr = sys.stdout
        from spinkernels.cli import main
        os.chdir({os.getcwd()!r})
        assert main(["run", "transpose", "x.npy", "y.npz"]) == 0
        assert main(["run", "transpose", "x.npz", "z.npy"]) == 2
    """)
    assert "(missing) lzma module" in printed
    assert_same_bits(np.load("y.npz")["x"].view(bfloat16), X.T.astype(bfloat16))


def test_a_member_is_judged_by_its_contents_and_not_its_name():
    np.savez("x.npz", **{"x.pkl": X})
    run("transpose", "x.npz", "y.npz")
    assert_same_bits(np.load("y.npz")["x.pkl"], X.T)
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(X))
    assert "it is a pickle" in refused("transpose", "x.npz", "z.npz")


def test_what_is_past_a_limit_is_refused_at_once():
    Path("empty.npy").write_bytes(claiming((0, 10**15), data=b""))
    assert "rows of no numbers" in refused("transpose", "empty.npy", "y.csv")
    np.save("x.npy", X)
    np.save("base.npy", np.zeros((1028, 1028), np.int8))
    assert "the limit is 1024" in refused("hadamard", "x.npy", "y.npy", "--base", "base.npy")
    with pytest.raises(ValueError, match="order 1 to 1024"):
        sk.hadamard(X, base=np.broadcast_to(np.int8(1), (10**7, 10**7)))
    header = json.dumps({"n" * 70_000: {"dtype": "U8", "shape": [1, 1], "data_offsets": [0, 1]}})
    Path("long.safetensors").write_bytes(safetensors_bytes(header, b"1"))
    assert "zip archive cannot store" in refused("transpose", "long.safetensors", "y.npz")
