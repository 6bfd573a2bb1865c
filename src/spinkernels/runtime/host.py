"""What this machine can run, and the target that kernels are compiled for on it."""

import ctypes
import os
import platform
import sys
from dataclasses import replace
from functools import cache

from ..simd.target import TARGETS, Target
from .compiler import binding, compiled_once

TARGET_VARIABLE = "SPINKERNELS_TARGET"

_AVX2 = {"sse2", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
#: The extensions that each target needs, by LLVM's names.
_NEEDS = {
    "baseline": {"sse2"},
    "avx2": _AVX2,
    "avx2-vnni": _AVX2 | {"avxvnni"},
    "avx512": _AVX512,
    "avx512-vnni": _AVX512 | {"avx512vnni"},
    "neon": {"neon"},
    "neon-dotprod": {"neon", "dotprod"},
    "neon-i8mm": {"neon", "dotprod", "i8mm"},
}
# Linux's AT_HWCAP and AT_HWCAP2, and the bit in each.
_ARM_ON_LINUX = {"dotprod": (16, 20), "i8mm": (26, 13)}
_ARM_ON_MACOS = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}


# Even these calls hold a lock inside llvmlite, which a fork must not catch held.
@compiled_once
def cpu_name() -> str:
    return str(binding().get_host_cpu_name())


def llvm_version() -> str:
    return ".".join(map(str, binding().llvm_version_info))


def arm_extensions(system: str = sys.platform) -> set[str]:
    """Those that the operating system has switched on. LLVM does not report them."""
    found = {"neon"}
    if system in ("linux", "android"):
        read = ctypes.CDLL(None).getauxval
        read.restype, read.argtypes = ctypes.c_ulong, [ctypes.c_ulong]
        found |= {name for name, (word, bit) in _ARM_ON_LINUX.items() if read(word) >> bit & 1}
    elif system in ("darwin", "ios"):
        for name, key in _ARM_ON_MACOS.items():
            value, size = ctypes.c_int(0), ctypes.c_size_t(4)
            arguments = ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
            if ctypes.CDLL(None).sysctlbyname(key, *arguments) == 0 and value.value:
                found.add(name)
    return found


def targets_for(extensions: set[str]) -> list[Target]:
    """The targets that a CPU with these extensions can run, the best one last."""
    return [target for name, target in TARGETS.items() if _NEEDS[name] <= extensions]


@compiled_once
def supported_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, the best one last."""
    triple = binding().get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return tuple(replace(target, triple=triple) for target in targets_for(arm_extensions()))
    if not triple.startswith("x86_64"):
        raise RuntimeError(f"spinkernels runs on x86-64 and AArch64, not on {platform.machine()}")
    reported = binding().get_host_cpu_features()
    present = {"sse2", *(name for name, is_present in reported.items() if is_present)}
    *lower, best = (replace(target, triple=triple) for target in targets_for(present))
    # Naming the CPU gives LLVM its scheduling model. The extensions are listed too, because a
    # virtual machine may hide some that the name implies.
    if lower:
        best = replace(best.on_cpu(cpu_name()), extensions=reported.flatten())
    # A lower target takes this CPU's tuning, but not its name, which implies every extension.
    return (*(replace(target, tuning=target.on_cpu(cpu_name()).tuning) for target in lower), best)


def emulating(target: Target) -> Target:
    """`target`'s own code paths and tuning, in instructions that this CPU has."""
    host = supported_targets()[-1]
    # Plain IR cannot stand in for these.
    features = replace(
        target.features,
        fma=target.features.fma and host.features.fma,
        converts_float16=target.features.converts_float16 and host.features.converts_float16,
        streams_stores=target.features.streams_stores and host.features.streams_stores,
    )
    return replace(host, name=target.name, features=features, tuning=target.tuning, emulated=True)


@cache
def default_target() -> Target:
    """The best target, or the one that SPINKERNELS_TARGET names."""
    supported = {target.name: target for target in supported_targets()}
    name = os.environ.get(TARGET_VARIABLE, "").strip().lower()
    if not name:
        return supported_targets()[-1]
    if name not in supported:
        problem = "cannot run on this CPU" if name in TARGETS else "is not a target"
        raise ValueError(f"{TARGET_VARIABLE}={name} {problem}: choose from {', '.join(supported)}")
    return supported[name]
