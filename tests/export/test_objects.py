"""The format, symbols and instructions of the objects, including those that cannot run here."""

import re

import pytest

from spinkernels.export import export_kernel
from spinkernels.export.targets import export_target
from tests.export.cases import cases
from tests.export.native import run, tool

MOST_STACK_BYTES = 8192
NEON, SSE, AVX2, AVX512 = r"fadd(\.4s|\s+v\d+\.4s)", r"\taddps", r"vaddps.*%ymm", r"vaddps.*%zmm"
TARGETS = [
    ("aarch64-linux-gnu", None, "elf64-littleaarch64", NEON, r"\bz\d+\.|\b[xw]18\b"),
    ("aarch64-linux-android", None, "elf64-littleaarch64", NEON, r"\bz\d+\.|\b[xw]18\b"),
    ("arm64-apple-macos", None, "mach-o arm64", NEON, r"\b[xw]18\b"),
    ("arm64-apple-ios", None, "mach-o arm64", NEON, r"\b[xw]18\b"),
    ("x86_64-linux-gnu", None, "elf64-x86-64", SSE, r"\tv[a-z]+\s.*mm\d"),
    ("x86_64-linux-android", None, "elf64-x86-64", SSE, r"\tv[a-z]+\s.*mm\d"),
    ("x86_64-apple-macos", None, "mach-o 64-bit x86-64", SSE, r"\tv[a-z]+\s.*mm\d"),
    ("x86_64-linux-gnu", "avx2", "elf64-x86-64", AVX2, r"%zmm"),
    ("x86_64-linux-gnu", "avx512", "elf64-x86-64", AVX512, r"\tcall"),
]


def llvm(name, *arguments):
    return run(tool(f"llvm-{name}"), *arguments).decode()


def stack_bytes(listing):
    """An upper bound, for an object with one function."""
    x86 = re.findall(r"subq\s+\$(\w+), %rsp", listing)
    arm = re.findall(r"sub\s+\w+, sp, #(\w+)(, lsl #12)?", listing)
    sizes = [int(size, 0) for size in x86] + [int(n, 0) << 12 * bool(shift) for n, shift in arm]
    return sum(sizes[:2]) + 256


def assert_self_contained(path):
    symbols = [line.split()[-2:] for line in llvm("nm", path).splitlines()]
    assert [name.lstrip("_") for kind, name in symbols if kind.isupper() and kind != "U"] == [
        path.stem
    ]
    assert {name.lstrip("_") for kind, name in symbols if kind == "U"} <= {"memcpy", "memset"}
    # Nothing is writable, so threads can share a function.
    assert not re.search(r"\s(\.|__)(data|bss)", llvm("objdump", "--section-headers", path))


@pytest.mark.parametrize(
    ("target", "cpu", "form", "wanted", "forbidden"),
    TARGETS,
    ids=[f"{t[0]}-{t[1]}" for t in TARGETS],
)
def test_format_symbols_and_instructions(tmp_path, target, cpu, form, wanted, forbidden):
    where = {"target": target, "cpu": cpu, "name": "step", "directory": tmp_path}
    path, _ = export_kernel("swiglu+hadamard+quantize", size=14336, dtype="float16", **where)
    listing = llvm("objdump", "--disassemble", "--no-show-raw-insn", path)
    assert f"file format {form}" in listing
    assert re.search(wanted, listing)
    assert not re.search(forbidden, listing)
    assert stack_bytes(listing) <= MOST_STACK_BYTES
    assert_self_contained(path)
    if form.startswith("elf"):
        assert re.search(r"\.note\.GNU-stack.* 00 +0 +0 +1", llvm("readelf", "--sections", path))
        assert not re.search(r"ABS(32|64)|UABS|X86_64_(32|64)", llvm("readelf", "--relocs", path))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "cpu"), [row[:2] for row in TARGETS])
def test_every_op_is_self_contained_on_every_target(tmp_path, target, cpu):
    for name, case in cases().items():
        path, _ = case.export(name, tmp_path, target=target, cpu=cpu)
        assert_self_contained(path)
        assert stack_bytes(llvm("objdump", "--disassemble", path)) <= MOST_STACK_BYTES, name


@pytest.mark.parametrize(
    ("target", "platform", "version"),
    [
        ("arm64-apple-darwin", "macos", "11.0"),
        ("aarch64-apple-darwin24.1.0", "macos", "11.0"),
        ("arm64-apple-macosx13.3", "macos", "13.3"),
        ("arm64-apple-ios", "ios", "12.0"),
        ("arm64-apple-ios17-simulator", "iossim", "17.0"),
    ],
)
def test_apple_objects_name_their_platform_and_oldest_system(tmp_path, target, platform, version):
    path, _ = export_kernel("hadamard", size=8, target=target, name="k", directory=tmp_path)
    commands = llvm("objdump", "--macho", "--private-headers", path)
    assert re.search(rf"platform {platform}\w*\s+sdk \S+\s+minos {version}", commands)


@pytest.mark.parametrize(
    ("cpu", "tuning"),
    [("sandybridge", "baseline"), ("znver2", "avx2"), ("skylake-avx512", "avx512")],
)
def test_a_named_cpu_gets_the_widest_kernels_that_it_runs(cpu, tuning):
    target = export_target("x86_64-linux-gnu", cpu)
    assert (target.name, target.cpu) == (tuning, cpu)


def arm_listing(folder, stages="rms_norm+hadamard+quantize", target="aarch64-linux-android", **how):
    path, _ = export_kernel(stages, size=1536, target=target, name="k", directory=folder, **how)
    return llvm("objdump", "--disassemble", "--no-show-raw-insn", "--mattr=+sve2,+v8.5a", path)


@pytest.mark.parametrize("cpu", ["cortex-a710", "cortex-x2", "cortex-a710+sve"])
def test_sve_is_used_only_when_asked_for(tmp_path, cpu):
    listing = arm_listing(tmp_path, cpu=cpu, dtype=["float16", "float64"])
    assert bool(re.search(r"\b[zp]\d+[./]", listing)) == cpu.endswith("+sve")


@pytest.mark.parametrize("target", ["aarch64-linux-android", "aarch64-linux-gnu"])
def test_arm_linux_objects_protect_branches_and_suit_an_early_a53(tmp_path, target):
    listing = arm_listing(tmp_path, "transpose", target)
    assert re.search(r"<k>:\n.*\t(bti\s+c|paciasp)", listing)
    assert "BTI, PAC" in llvm("readelf", "--notes", tmp_path / "k.o")
    assert not re.search(r"\t(ld|st)\w+\t.*\n.*\t[su]?m(add|sub)l?\tx", listing)
    assert "+fix-cortex-a53-835769" in export_target(target, "cortex-a76").extensions
