"""The instruction sets that kernels are compiled for, and the tuning choices that go with each."""

from dataclasses import dataclass

from .elements import Element

CACHE_LINE = 64
#: Rows a multiple of this many bytes apart compete for the same few cache sets.
CONFLICTING_STRIDE = 1024
#: When a call moves more bytes than this, its result would leave the caches before it was read.
STREAMING_BYTES = 48 * 1024 * 1024


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: str = ""
    vector_bytes: int = 16
    #: Vector registers. They bound the radix of a pass that stays out of memory.
    registers: int = 16
    #: Whether multiply-add is one instruction.
    has_fma: bool = False
    #: Whether float16 converts in hardware. Without it LLVM would call a library function.
    converts_float16: bool = False
    #: To swap a vector's halves LLVM picks vpermpd, which is two operations on AMD cores. Given
    #: two sources it picks vperm2f128, which is one.
    swaps_halves_from_two: bool = False
    #: On AMD cores multiply-adds compete with both shuffles and stores, but hardly with additions.
    #: So each pass of a Hadamard transform takes one stage between lanes, not the first all three.
    spreads_shuffles: bool = False
    #: LLVM lets some chains of an unrolled polynomial run ahead, and AMD's scheduler, which looks
    #: at fewer instructions than LLVM assumes, then finds too little to do.
    interleaves_chains: bool = False
    #: A store that straddles cache lines costs two, and with wide vectors every other one does.
    aligns_stores: bool = False
    #: On AMD cores, narrowing to float16 straight into memory takes twice as long as in two steps.
    converts_in_registers: bool = False
    #: Whether a masked store is cheap. AVX2's is slow on AMD cores, and elsewhere LLVM would branch
    #: for each lane.
    masks_stores: bool = False
    #: Whether stores can bypass the caches, which saves reading a large result before writing it.
    streams_stores: bool = False
    #: x86 reads operands from memory and has separate ports for stores, so a few spills cost less
    #: than a further pass. On Arm each takes a turn on the vector pipes.
    spills_cheaply: bool = True
    #: Arm's multiply-add overwrites its addend, so each of Horner's steps first copies a constant.
    fma_overwrites_addend: bool = False
    #: Whether the minimum and maximum instructions keep a NaN from either side.
    min_max_keep_nan: bool = False
    #: Whether the high half of a 32-bit product is one vector instruction.
    multiplies_high: bool = False
    #: Whether the instructions in `avx2.py` are there, and the best choice.
    has_avx2_integers: bool = False

    def lanes(self, element: Element) -> int:
        return self.vector_bytes // element.size


_X86 = "x86_64-unknown-linux-gnu"

BASELINE = Target("baseline", _X86, "x86-64", streams_stores=True)
AVX2 = Target(
    "avx2",
    _X86,
    "x86-64-v3",
    vector_bytes=32,
    has_fma=True,
    converts_float16=True,
    aligns_stores=True,
    swaps_halves_from_two=True,
    spreads_shuffles=True,
    has_avx2_integers=True,
    converts_in_registers=True,
    interleaves_chains=True,
    streams_stores=True,
)
AVX512 = Target(
    "avx512",
    _X86,
    "x86-64-v4",
    vector_bytes=64,
    registers=32,
    has_fma=True,
    converts_float16=True,
    aligns_stores=True,
    masks_stores=True,
    streams_stores=True,
)
NEON = Target(
    "neon",
    "aarch64-unknown-linux-gnu",
    "generic",
    "+neon",
    registers=32,
    has_fma=True,
    converts_float16=True,
    spills_cheaply=False,
    fma_overwrites_addend=True,
    min_max_keep_nan=True,
    multiplies_high=True,
)

TARGETS = {target.name: target for target in (BASELINE, AVX2, AVX512, NEON)}
