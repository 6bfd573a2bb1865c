"""From the triple and the CPU that a user names to the target that kernels are tuned for."""

import difflib
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

from llvmlite import ir

from ..simd.program import Program
from ..simd.target import AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, BASELINE, NEON, TARGETS, Target

_ARCHITECTURES = {"aarch64": "aarch64", "arm64": "aarch64", "x86_64": "x86_64", "amd64": "x86_64"}
_LINUX = re.compile(
    r"(?:(?:unknown|pc|none)-)?linux(?:-(?P<environment>gnu|musl|android(?:\d\d)?))?"
)
_APPLE = re.compile(
    r"apple-(?P<system>darwin|macosx?|ios)(?P<version>\d\d(?:\.\d\d?){0,2})?"
    r"(?P<simulator>-simulator)?"
)
# Apple's linker wants a minimum version in each object, and objects that ask for a newer system
# than the program does draw a warning.
_OLDEST_APPLE = {"macos": "11.0", "ios": "12.0", "ios-simulator": "14.0"}
_EXAMPLES = (
    "aarch64-linux-gnu, aarch64-linux-android, arm64-apple-macos, arm64-apple-ios, "
    "arm64-apple-ios-simulator, x86_64-linux-gnu, x86_64-linux-android or x86_64-apple-macos"
)
_BRANCH_PROTECTION = ('"branch-target-enforcement"', '"sign-return-address"="non-leaf"')
# How LLVM merges a module flag.
_MINIMUM = 8
_X86_LEVELS = {name: each for name, each in TARGETS.items() if each.features.family == "x86"}
# By their own names, and without "neon-".
_ARM_LEVELS = {
    spelling: each
    for name, each in TARGETS.items()
    if each.features.family == "arm"
    for spelling in (name, name.removeprefix("neon-"))
}

# LLVM has no call that checks a CPU's name: it prints a warning and may then abort the process.
# So another process compiles a sample, whose instructions also show what the CPU can do.
_PROBE = r"""
import sys
import llvmlite.binding as llvm

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(sys.argv[2])
print(machine.emit_assembly(llvm.parse_assembly('''
define <32 x i16> @add(<32 x i16> %a, <32 x i16> %b) {
  %sum = add <32 x i16> %a, %b
  ret <32 x i16> %sum
}
declare float @llvm.fmuladd.f32(float, float, float)
define float @widen(half %a, float %b) {
  %wide = fpext half %a to float
  %result = call float @llvm.fmuladd.f32(float %wide, float %b, float %b)
  ret float %result
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
''' + ''.join(f'''
define i32 @dot_{widening}(<16 x i8> %a, <16 x i8> %b) {{
  %wide_a = {widening} <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}}
''' for widening in ('sext', 'zext')))))
"""


def export_target(triple: str, cpu: str | None = None) -> Target:
    """Without `cpu`, the target runs on every processor that the triple's system supports."""
    if not isinstance(triple, str):
        raise TypeError(f"target must be a triple such as 'aarch64-linux-android', not {triple!r}")
    if not isinstance(cpu, str | None):
        raise TypeError(f"cpu must be a name such as 'cortex-a76', not {cpu!r}")
    triple, cpu = _full_triple(triple), cpu and cpu.lower()
    if triple.startswith("x86_64"):
        return replace(_x86_target(triple, cpu), triple=triple)
    return _arm_target(triple, cpu)


def _arm_target(triple: str, given: str | None) -> Target:
    name = _oldest_arm_cpu(triple) if given is None else given.removesuffix("+sve")
    if name in _ARM_LEVELS:
        cpu, level = _oldest_arm_cpu(triple), _ARM_LEVELS[name]
    elif given is None:
        cpu, level = name, _ARM_LEVELS["dotprod"] if name == "apple-m1" else NEON
    else:
        # usdot comes with smmla.
        sample = _sample_assembly(triple, name).split()
        dots = {word.partition(".")[0] for word in sample} & {"sdot", "usdot"}
        cpu, level = name, _ARM_LEVELS[["neon", "dotprod", "i8mm"][len(dots)]]
    # Android and Apple keep x18 for themselves. Leaving it alone everywhere costs nothing.
    extensions = [level.extensions, "+reserve-x18"]
    # Most phones whose cores have SVE have it switched off.
    extensions += ["-sve", "-sme"] if given in (None, name) else ["+sve"]
    if "-linux-" in triple:
        # Early Cortex-A53s can miscompute a 64-bit multiply-add that follows a load or a store.
        extensions.append("+fix-cortex-a53-835769")
    return replace(level, triple=triple, cpu=cpu, extensions=",".join(extensions))


def protect_branches(program: Program) -> None:
    """Add BTI and PAC on Arm Linux, where one object without them turns them off for the program.

    Older cores run the added instructions as no-ops.
    """
    if not program.target.triple.startswith("aarch64-unknown-linux"):
        return
    word = ir.IntType(32)
    for flag in ("branch-target-enforcement", "sign-return-address"):
        program.module.add_named_metadata("llvm.module.flags", [word(_MINIMUM), flag, word(1)])
    for function in program.module.functions:
        if not function.is_declaration:
            # llvmlite's own `add` knows no attributes in quotes.
            set.update(function.attributes, _BRANCH_PROTECTION)


def _full_triple(given: str) -> str:
    """LLVM reads a triple by position: it would take aarch64-linux-android for a bare machine."""
    first, _, rest = given.partition("-")
    architecture = _ARCHITECTURES.get(first)
    if architecture and (linux := _LINUX.fullmatch(rest)):
        return f"{architecture}-unknown-linux-{linux['environment'] or 'gnu'}"
    if architecture and (apple := _APPLE.fullmatch(rest)):
        system, simulator = "ios" if apple["system"] == "ios" else "macos", apple["simulator"] or ""
        if oldest := _OLDEST_APPLE.get(system + simulator):
            # The number after "darwin" is the kernel's version, not the system's.
            version = oldest if apple["system"] == "darwin" else apple["version"] or oldest
            return f"{architecture.replace('aarch64', 'arm64')}-apple-{system}{version}{simulator}"
    raise ValueError(f"target {given!r} is not supported; use {_EXAMPLES}")


def _oldest_arm_cpu(triple: str) -> str:
    if "-apple-" not in triple:
        return NEON.cpu
    return "apple-m1" if "macos" in triple or "simulator" in triple else "apple-a7"


def _x86_target(triple: str, cpu: str | None) -> Target:
    if cpu is None:
        return BASELINE
    for name, level in _X86_LEVELS.items():
        # A level comes before its extended form, which has the same CPU.
        if cpu in (name, level.cpu):
            return level
    sample = _sample_assembly(triple, cpu)
    has_avx2 = re.search(r"vpaddw.*%[yz]mm", sample) and "vfmadd" in sample and "vcvt" in sample
    has_avx512 = has_avx2 and re.search(r"vpaddw.*%zmm", sample)
    wide, narrow = (AVX512_VNNI, AVX2_VNNI) if "vpdpbusd" in sample else (AVX512, AVX2)
    return (wide if has_avx512 else narrow if has_avx2 else BASELINE).on_cpu(cpu)


def _probe(triple: str, cpu: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-P", "-c", _PROBE, triple, cpu]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@cache
def _known_cpus(triple: str) -> list[str]:
    listing = _probe(triple, "help").stderr
    names = re.findall(r"^ +(\S+) +- Select the", listing, re.MULTILINE)
    if not names:
        raise OSError(f"LLVM could not list its CPUs: {listing[-200:]}")
    return names


@cache
def _sample_assembly(triple: str, cpu: str) -> str:
    if cpu != "help" and re.fullmatch(r"[\w.-]+", cpu):
        probe = _probe(triple, cpu)
        if probe.returncode == 0 and "not a recognized processor" not in probe.stderr:
            return probe.stdout
    others = [name for name in _known_cpus(triple) if name != cpu]
    usual = _X86_LEVELS if triple.startswith("x86_64") else ["dotprod", "i8mm", "cortex-a76"]
    suggestions = difflib.get_close_matches(cpu, others, cutoff=0.7) or usual
    raise ValueError(
        f"cpu {cpu!r} is not a 64-bit CPU that LLVM knows for {triple}; "
        f"try {', '.join(suggestions)}, or leave it out for the baseline"
    )
