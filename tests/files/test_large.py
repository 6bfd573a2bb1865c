"""Files far larger than the memory that is used. The slow test needs 17 GB of disk."""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.format import open_memmap, write_array_header_1_0

from spinkernels import reference
from spinkernels.files import tiles
from spinkernels.files.stored import Stored
from tests.files.commands import run
from tests.support import assert_hadamard_close, assert_same_bits, bfloat16, run_python


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(4096, 256), (256, 4096), (8, 16, 8192)])
@pytest.mark.parametrize("command", ["hadamard", "hadamard --axis 0", "transpose", "glu"])
def test_tiles_are_small_and_reads_are_long(monkeypatch, command, shape, order):
    """Short reads, or reading anything twice, would make the time grow faster than the file."""
    monkeypatch.setattr(tiles, "TILE_BYTES", 1 << 18)
    monkeypatch.setattr(tiles, "SHORTEST_RUN_BYTES", 256)
    x, read, tiles_read = np.ones(shape, np.float32, order), Stored.read, []
    np.save("x.npy", x)
    monkeypatch.setattr(Stored, "read", lambda tile: (tiles_read.append(tile), read(tile))[1])
    op, *options = command.split()
    run(op, "x.npy", "y.npy", *options)
    assert max(tile.spec.nbytes for tile in tiles_read) <= tiles.TILE_BYTES
    assert sum(tile.spec.nbytes for tile in tiles_read) <= 3 * x.nbytes
    assert sum(tile.spec.nbytes // tile.run_bytes for tile in tiles_read) <= x.nbytes / 128


@pytest.mark.parametrize("dtype", [bfloat16, np.float32, np.int8, np.complex128])
@pytest.mark.parametrize(
    ("length", "options"),
    [(4096, {}), (12 * 512, {"inverse": True}), (28 * 256, {"convention": "executorch"})],
)
def test_line_longer_than_a_tile(monkeypatch, rng, dtype, length, options):
    monkeypatch.setattr(tiles, "TILE_BYTES", 1 << 12)
    x = (rng.standard_normal((2 * length, 2)) * 9).astype(dtype)
    np.save("x.npy", x)
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    run("hadamard", "x.npy", "y.npy", "--axis", 0, "--block", length, *flags)
    got = np.load("y.npy").view(np.float64 if dtype is np.int8 else dtype)
    assert_hadamard_close(got, reference.hadamard(x, 0, block=length, **options), axis=0)


def run_within_500_mb(*words):
    printed = run_python(
        f"""
        import os, re
        from spinkernels.cli import main
        os.chdir({str(Path.cwd())!r})
        assert main(["run", *{words!r}, "--force"]) == 0
        print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        """,
        timeout=1800,
    )
    peak = int(printed) * 1024
    print(*words, f"peak resident memory: {peak / 1e6:.0f} MB")
    assert peak < 500e6


@pytest.fixture
def files_deleted():
    yield
    for path in Path().iterdir():
        path.unlink()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.usefixtures("files_deleted")
def test_4_gb_file_in_under_500_mb(rng):
    x = open_memmap("x.npy", "w+", np.float32, (1 << 17, 1 << 13))
    for rows in np.split(x, 64):
        rng.random(dtype=np.float32, out=rows)
    x.flush()
    rows, columns = [0, 70_001, -1], [0, 5_003, -1]

    def result():
        return np.load("y.npy", mmap_mode="r")

    run_within_500_mb("hadamard", "x.npy", "y.npy")
    assert_hadamard_close(result()[rows], reference.hadamard(x[rows]))
    run_within_500_mb("hadamard", "x.npy", "y.npy", "--axis", "0")
    assert_hadamard_close(result()[:, columns], reference.hadamard(x[:, columns], 0))
    Path("y.npy").unlink()
    run_within_500_mb("transpose", "x.npy", "t.safetensors")
    run_within_500_mb("permute", "t.safetensors", "y.npy", "--axes", "0,1")
    assert_same_bits(result()[columns], x[:, columns].T)
    assert_same_bits(result()[:, rows], x[rows].T)

    # As one line. Row 0 of Sylvester's matrix is all ones, so the first results come from sums.
    Path("t.safetensors").unlink()
    Path("y.npy").unlink()
    with open("x.npy", "r+b") as file:
        write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (x.size,)})
        assert file.tell() == x.offset
    run_within_500_mb("hadamard", "x.npy", "y.npy")
    expected = reference.hadamard(x.sum(0, np.float64)) / len(x) ** 0.5
    assert_hadamard_close(result()[: x.shape[1]], expected)
