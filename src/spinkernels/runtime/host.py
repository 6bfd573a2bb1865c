"""What this machine can run, and the target that kernels are compiled for on it."""

import os
import platform
from dataclasses import replace
from functools import cache

from ..simd.target import AVX2, AVX512, BASELINE, NEON, TARGETS, Target
from .compiler import binding, compiled_once

TARGET_VARIABLE = "SPINKERNELS_TARGET"

_AVX2_FEATURES = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


# Even these calls hold a lock inside llvmlite, which a fork must not catch held.
@compiled_once
def cpu_name() -> str:
    return str(binding().get_host_cpu_name())


def llvm_version() -> str:
    return ".".join(map(str, binding().llvm_version_info))


@compiled_once
def supported_targets() -> tuple[Target, ...]:
    """The targets that this CPU can run, the best one last."""
    triple = binding().get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return (replace(NEON, triple=triple),)
    if not triple.startswith("x86_64"):
        raise RuntimeError(f"spinkernels runs on x86-64 and AArch64, not on {platform.machine()}")
    features = binding().get_host_cpu_features()
    needs = {BASELINE: (), AVX2: _AVX2_FEATURES, AVX512: _AVX512_FEATURES}
    *lower, best = (
        replace(target, triple=triple)
        for target, names in needs.items()
        if all(features.get(name) for name in names)
    )
    # Naming the CPU gives LLVM its scheduling model. The features are listed too, because a
    # virtual machine may hide some that the name implies.
    tuned = replace(best, cpu=cpu_name(), features=features.flatten()) if lower else best
    return (*lower, tuned)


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
