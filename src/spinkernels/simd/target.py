"""What kernels are compiled for: the facts of an instruction set, and a tuning chosen for it."""

from dataclasses import dataclass, replace
from typing import Literal

from .elements import Element
from .tuning import (
    ARM_TUNING,
    AVX2_TUNING,
    AVX2_VNNI_TUNING,
    AVX512_TUNING,
    DOTPROD_TUNING,
    INTEL_AVX2_TUNING,
    ZEN4_TUNING,
    ZEN5_TUNING,
    Tuning,
)

CACHE_LINE = 64
#: The hardware prefetcher stops at every multiple of this.
PAGE_BYTES = 4096
#: Rows a multiple of this many bytes apart compete for the same few cache sets.
CONFLICTING_STRIDE = 1024
#: The lines in a set, in most first-level caches.
CACHE_WAYS = 8
# How LLVM's names for other CPUs with AVX2 begin. Intel's have nothing in common.
_NOT_INTEL = ("znver", "bdver", "x86-64", "generic")


@dataclass(frozen=True)
class Features:
    """What the CPU can do. Nothing here is a matter of choice."""

    family: Literal["x86", "arm"]
    vector_bytes: int = 16
    #: Vector registers. They bound the radix of a pass that stays out of memory.
    registers: int = 16
    #: Whether multiply-add is one instruction.
    fma: bool = False
    #: Whether float16 converts in hardware. Without it LLVM would call a library function.
    converts_float16: bool = False
    #: Whether stores can bypass the caches, which saves reading a large result before writing it.
    streams_stores: bool = False
    #: Arm's multiply-add overwrites its addend, so each of Horner's steps first copies a constant.
    fma_overwrites_addend: bool = False
    #: Whether the minimum and maximum instructions keep a NaN from either side.
    min_max_keep_nan: bool = False
    #: Whether the high half of a 32-bit product is one vector instruction.
    multiplies_high: bool = False
    #: x86's, which multiplies twice as many int16 as a multiply-add does floats.
    pmaddwd: bool = False
    #: x86's `vpdpbusd`, at the full vector width.
    vnni: bool = False
    #: Arm's `sdot`.
    dotprod: bool = False
    #: Arm's `smmla`.
    i8mm: bool = False


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    #: The CPU and its extensions, as LLVM spells them.
    cpu: str
    extensions: str
    features: Features
    tuning: Tuning
    #: Write special instructions out in plain IR, so that another CPU can run this target's code.
    emulated: bool = False

    def lanes(self, element: Element) -> int:
        return self.features.vector_bytes // element.size

    def on_cpu(self, cpu: str) -> "Target":
        """This instruction set, scheduled and tuned for the CPU that LLVM calls `cpu`."""
        if cpu.startswith("znver") and self.tuning == AVX512_TUNING:
            return replace(self, cpu=cpu, tuning=ZEN4_TUNING if cpu == "znver4" else ZEN5_TUNING)
        if self.tuning == AVX2_TUNING and not cpu.startswith(_NOT_INTEL):
            return replace(self, cpu=cpu, tuning=INTEL_AVX2_TUNING)
        return replace(self, cpu=cpu)

    def extended(self, name: str, extension: str) -> "Target":
        """This target with one more of the dot instructions, which LLVM calls `extension`."""
        return replace(
            self,
            name=f"{self.name.partition('-')[0]}-{name}",
            extensions=f"{self.extensions},+{extension}".lstrip(","),
            features=replace(self.features, **{name: True}),  # type: ignore[arg-type]
        )


_X86 = "x86_64-unknown-linux-gnu"
_SSE2 = Features("x86", streams_stores=True, pmaddwd=True)
_AVX2 = replace(_SSE2, vector_bytes=32, fma=True, converts_float16=True)
_NEON = Features(
    "arm",
    registers=32,
    fma=True,
    converts_float16=True,
    fma_overwrites_addend=True,
    min_max_keep_nan=True,
    multiplies_high=True,
)

BASELINE = Target("baseline", _X86, "x86-64", "", _SSE2, Tuning())
AVX2 = Target("avx2", _X86, "x86-64-v3", "", _AVX2, AVX2_TUNING)
AVX512 = Target(
    "avx512", _X86, "x86-64-v4", "", replace(_AVX2, vector_bytes=64, registers=32), AVX512_TUNING
)
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", _NEON, ARM_TUNING)
AVX2_VNNI = replace(AVX2.extended("vnni", "avxvnni"), tuning=AVX2_VNNI_TUNING)
AVX512_VNNI = AVX512.extended("vnni", "avx512vnni")
NEON_DOTPROD = replace(NEON.extended("dotprod", "dotprod"), tuning=DOTPROD_TUNING)
NEON_I8MM = NEON_DOTPROD.extended("i8mm", "i8mm")

#: Within a family, the better targets come later.
TARGETS = {
    target.name: target
    for target in (BASELINE, AVX2, AVX2_VNNI, AVX512, AVX512_VNNI, NEON, NEON_DOTPROD, NEON_I8MM)
}
