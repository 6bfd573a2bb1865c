import os
import re
from dataclasses import replace

import pytest

import spinkernels as sk
from spinkernels.ops.plans import using_target
from spinkernels.runtime import compiler
from spinkernels.runtime.host import supported_targets
from spinkernels.simd import memory
from spinkernels.simd.elements import F32, POINTER
from spinkernels.simd.program import Program
from spinkernels.simd.target import BASELINE, NEON, TARGETS
from spinkernels.simd.values import Value, intrinsic
from tests.support import FLOATS, run_python


@pytest.mark.parametrize(
    "target",
    [
        BASELINE,
        replace(NEON, triple="arm64-apple-macosx11"),
        replace(BASELINE, triple="x86_64-pc-windows-msvc-elf"),
    ],
    ids=lambda target: target.triple,
)
def test_an_object_with_a_library_call_is_refused(target):
    program = Program(target)
    with program.function("f", None, [POINTER]) as function:
        address = Value(function.args[0], POINTER)
        memory.store(address, intrinsic("exp", memory.load(address, F32)))
    with pytest.raises(RuntimeError, match="calls expf"):
        compiler.object_code(program)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "mark"),
    [("baseline", "%xmm"), ("avx2", "%ymm"), ("avx512", "%zmm"), ("neon", "fmla\tv")],
)
def test_one_source_gives_vector_code_for_every_target(name, mark, dtype):
    step = sk.fuse(sk.SwiGLU(), sk.LayerNorm(), sk.Hadamard(), sk.Quantize())
    with using_target(TARGETS[name]):
        listing = step.assembly(768, dtype)
    assert mark in listing
    assert set(re.findall(r"\t(?:callq|bl)\t(\w+)", listing)) <= {"memcpy"}


@pytest.mark.parametrize(("name", "register"), [("avx2", "%ymm"), ("avx512", "%zmm")])
def test_vectors_are_spilled_to_aligned_slots(name, register):
    with using_target(TARGETS[name]):
        listing = sk.fuse(sk.Hadamard()).assembly(14336)
    moves = set(re.findall(rf"\t(\w+)\t{register}\d+, -?\d*\(%rsp\)", listing))
    assert moves
    assert all(move.startswith(("vmovap", "vmovdqa")) for move in moves), moves


REPORT_TARGET = """
    import spinkernels as sk
    from spinkernels.ops.plans import current_target
    try:
        print(sk.hadamard([1, 1, 1, 1])[0], current_target().name)
    except ValueError as error:
        print(error)
"""


def test_the_environment_picks_the_target():
    lowest = supported_targets()[0].name
    foreign = "avx2" if lowest == "neon" else "neon"
    for name, expected in [
        (lowest, f"2.0 {lowest}"),
        (foreign, f"SPINKERNELS_TARGET={foreign} cannot run on this CPU: choose from {lowest}"),
        ("mmx", "is not a target"),
    ]:
        assert expected in run_python(REPORT_TARGET, {**os.environ, "SPINKERNELS_TARGET": name})


def test_importing_and_calling_loads_no_optional_library():
    source = """
        import sys, spinkernels
        spinkernels.hadamard([1, 2])
        print({"torch", "dask", "transformers", "scipy"} & set(sys.modules))
    """
    assert run_python(source) == "set()\n"
