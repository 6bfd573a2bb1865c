"""The exported product. These are the tests that execute Arm's dot instructions."""

import re
import threading
from dataclasses import replace

import numpy as np
import pytest

import spinkernels as sk
from spinkernels import reference
from spinkernels.export import export_kernel
from spinkernels.export.targets import export_target
from spinkernels.ops.plans import current_target, planning_for, using_target
from spinkernels.simd.target import AVX512_VNNI, BASELINE, NEON_I8MM
from spinkernels.weights.packing import Packed
from tests.export import native
from tests.export.test_objects import MOST_STACK_BYTES, assert_self_contained, llvm, stack_bytes
from tests.products import exact_case

SLOW = pytest.mark.slow
# Every form, whole and partial tiles, and more than one block.
COUNTS = [1, 2, 3, 4, 5, 8, 9, 32, 65, 71]


def passed(w):
    return [array for array in w.packed if array.size]


def check_exactly(machine, folder, cases):
    """Each weight has the first one's shape, and is passed at run time."""
    machine.require()
    request = {"dtype": "float64", "runtime_parameters": ["weight"], **machine.options}
    export_kernel("linear", weight=cases[0][1], name="product", directory=folder, **request)
    calls = [native.Call("product", [x, *passed(w)], [y], len(x)) for x, w, y in cases]
    for (got,), (x, _, y) in zip(native.run_calls(machine, folder, calls), cases, strict=True):
        np.testing.assert_array_equal(got, y, f"{len(x)} tokens")
    return llvm("objdump", "--disassemble", "--mattr=+i8mm,+dotprod", folder / "product.o")


@pytest.mark.parametrize("bits", [4, 5, 8])
@pytest.mark.parametrize(
    ("machine", "instructions"),
    [
        pytest.param(native.NEON, set(), id="neon"),
        pytest.param(native.DOTPROD, {"sdot"}, id="dotprod"),
        pytest.param(native.I8MM, {"sdot", "smmla"}, id="i8mm"),
        pytest.param(native.SSE2, set(), id="sse2", marks=SLOW),
        pytest.param(native.AVX2, set(), id="avx2", marks=SLOW),
        pytest.param(native.AVX2_VNNI, set(), id="avx2-vnni", marks=SLOW),
        pytest.param(native.AVX512_VNNI, set(), id="avx512-vnni", marks=SLOW),
    ],
)
def test_the_integers_are_exact_up_to_the_longest_row(tmp_path, machine, instructions, bits):
    rng = np.random.default_rng(bits)
    cases = [exact_case(rng, n, 19, 1 << 17, bits, extreme=True) for n in (1, 2, 4, 9)]
    listing = check_exactly(machine, tmp_path, cases)
    assert set(re.findall(r"\b(sdot|smmla)\b", listing)) == instructions
    cases = [exact_case(rng, n, 37, 1216, bits, extreme=False) for n in COUNTS]
    check_exactly(machine, tmp_path, cases)


def relative_errors(got, expected):
    difference = got.astype(np.float64) - expected
    return np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize("machine", [native.I8MM, native.SSE2], ids=["i8mm", "sse2"])
def test_rotated_weights_alone_and_ending_chains(tmp_path, machine):
    machine.require()
    rng = np.random.default_rng(0)
    w = sk.quantize_weight(rng.standard_normal((21, 100)), seed=3)
    other = sk.quantize_weight(rng.standard_normal((21, 100)), seed=3)
    gate, up = rng.standard_normal((2, 6, 6, 100), np.float32)
    gain, bias = rng.standard_normal(100, np.float32), rng.standard_normal(21, np.float32)
    where = {"directory": tmp_path, **machine.options}
    export_kernel("swiglu+linear", weight=w, bias=bias, size=(6, 100), name="stored", **where)
    chain = sk.fuse(sk.GLU(dtype="float16"), sk.RMSNorm(weight=gain), sk.Linear(weight=w))
    export_kernel(chain, runtime_parameters=["weight", "bias"], name="given", **where)

    halves = np.concatenate([gate[0], up[0]], axis=-1)
    halves[1], halves[2, 7] = 0, np.nan
    calls = [
        native.Call("stored", [gate, up], [np.empty((6, 6, 21), np.float32)], 6),
        native.Call("given", [halves, gain, *passed(other), bias], [np.empty((6, 21), "f2")], 6),
    ]
    (stored,), (given,) = native.run_calls(machine, tmp_path, calls)
    expected = reference.swiglu(gate, up) @ sk.dequantize(w, "float64").T + bias
    assert relative_errors(stored, expected).max() < 0.015
    normalised = reference.rms_norm(reference.glu(halves), gain)
    expected = normalised @ sk.dequantize(other, "float64").T + bias
    assert np.delete(relative_errors(given, expected), 2).max() < 0.015
    np.testing.assert_array_equal(given[1], bias.astype(np.float16))
    assert np.isnan(given[2]).all()

    text = " ".join(
        (tmp_path / "given.h").read_text().replace("*\n", "").replace(" * ", " ").split()
    )
    assert (
        "int given(const float *x, const float *weight, const uint8_t *codes, const uint8_t "
        "*group_scales, const float *row_scales, const float *bias, uint16_t *y, int64_t rows, "
    ) in text
    assert "bits=4, seed=3" in text
    assert_self_contained(tmp_path / "stored.o")
    assert stack_bytes(llvm("objdump", "--disassemble", tmp_path / "stored.o")) <= MOST_STACK_BYTES


@pytest.mark.parametrize(
    ("triple", "cpu", "wanted", "forbidden"),
    [
        ("x86_64-linux-gnu", "avx2-vnni", r"vpdpbusd.*%ymm", r"%zmm"),
        ("x86_64-linux-gnu", "avx512-vnni", r"vpdpbusd.*%zmm", r"\tcall"),
        ("arm64-apple-ios", "i8mm", r"smmla", r"\b[xw]18\b"),
    ],
)
def test_objects_that_cannot_run_here(tmp_path, triple, cpu, wanted, forbidden):
    where = {"target": triple, "cpu": cpu, "name": "k", "directory": tmp_path}
    path, _ = export_kernel("linear", weight=sk.quantize_weight(np.ones((300, 1024))), **where)
    listing = llvm("objdump", "--disassemble", *["--mattr=+i8mm"] * (cpu == "i8mm"), path)
    assert re.search(wanted, listing)
    assert not re.search(forbidden, listing)
    assert stack_bytes(listing) <= MOST_STACK_BYTES
    assert_self_contained(path)


@pytest.mark.parametrize(
    ("triple", "cpu", "name"),
    [
        ("aarch64-linux-android", None, "neon"),
        ("aarch64-linux-android", "NEON", "neon"),
        ("aarch64-linux-android", "neon-i8mm", "neon-i8mm"),
        ("aarch64-linux-android", "cortex-a73", "neon"),
        ("aarch64-linux-android", "cortex-a76", "neon-dotprod"),
        ("aarch64-linux-android", "cortex-a710", "neon-i8mm"),
        ("arm64-apple-ios", None, "neon"),
        ("arm64-apple-macos", None, "neon-dotprod"),
        ("x86_64-linux-gnu", "x86-64-v4", "avx512"),
        ("x86_64-linux-gnu", "avx2-vnni", "avx2-vnni"),
        ("x86_64-linux-gnu", "alderlake", "avx2-vnni"),
        ("x86_64-linux-gnu", "znver4", "avx512-vnni"),
    ],
)
def test_a_cpu_gets_the_dot_instructions_that_it_has(triple, cpu, name):
    assert export_target(triple, cpu).name == name


@pytest.mark.parametrize("stages", ["linear", "transpose"])
def test_an_object_does_not_depend_on_the_machine_that_exports_it(tmp_path, stages):
    w = sk.quantize_weight(np.ones((3, 64)))
    request = {"weight": w} if stages == "linear" else {"size": (700, 1024)}
    written = []
    for host in (BASELINE, AVX512_VNNI):
        with using_target(host):
            where = {"name": "k", "directory": tmp_path, **native.DOTPROD.options}
            written.append([p.read_bytes() for p in export_kernel(stages, **request, **where)])
    assert written[0] == written[1]


def test_a_weight_is_stored_once_and_up_to_a_limit(tmp_path):
    w = sk.quantize_weight(np.ones((1024, 1024)))
    where = {"name": "k", "directory": tmp_path, **native.NEON.options}
    path, _ = export_kernel("linear", weight=w, dtype=["float32", "float16"], **where)
    assert w.nbytes < path.stat().st_size < 1.2 * w.nbytes
    repeated = (np.broadcast_to(array, (512, *array.shape)) for array in w.packed)
    with pytest.raises(ValueError, match="at most 256 MiB; name it as a run-time parameter"):
        export_kernel("linear", weight=replace(w, packed=Packed(*repeated)), **where)


def test_other_threads_keep_their_target_during_an_export():
    seen = [current_target()]
    with planning_for(NEON_I8MM):
        thread = threading.Thread(target=lambda: seen.append(current_target()))
        thread.start()
        thread.join()
        assert current_target() is NEON_I8MM
    assert seen == [current_target()] * 2
