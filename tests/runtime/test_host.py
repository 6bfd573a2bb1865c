import ctypes
from types import SimpleNamespace

import pytest

from spinkernels.runtime import host
from spinkernels.simd.target import TARGETS

AVX2 = {"sse2", "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("extensions", "names"),
    [
        (AVX2 - {"f16c"}, "baseline"),
        (AVX2 | {"avxvnni"}, "baseline avx2 avx2-vnni"),
        (AVX2 | {"avx512vnni"}, "baseline avx2"),
        (AVX512 | {"avx512vnni"}, "baseline avx2 avx512 avx512-vnni"),
        ({"neon", "i8mm"}, "neon"),
        ({"neon", "dotprod", "i8mm"}, "neon neon-dotprod neon-i8mm"),
    ],
)
def test_a_target_needs_all_its_extensions(extensions, names):
    assert [target.name for target in host.targets_for(extensions)] == names.split()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({16: 0x8FF, 26: 0}, {"neon"}),  # Cortex-A53
        ({16: 0x119FFF, 26: 0}, {"neon", "dotprod"}),  # Cortex-A76
        ({16: 0x119FFF, 26: 0x2000}, {"neon", "dotprod", "i8mm"}),
    ],
)
def test_arm_extensions_come_from_the_kernel(monkeypatch, words, expected):
    library = SimpleNamespace(getauxval=lambda word: words[word])
    monkeypatch.setattr(ctypes, "CDLL", lambda _: library)
    assert host.arm_extensions("linux") == expected


@pytest.mark.parametrize(
    ("name", "cpu", "measured_on"),
    [
        ("avx512-vnni", "znver4", "AMD Zen 4"),
        ("avx512-vnni", "znver5", "AMD Zen 5"),
        ("avx512-vnni", "znver6", "AMD Zen 5"),
        ("avx512-vnni", "sapphirerapids", "Intel Ice Lake"),
        # A virtual machine can hide AVX-512.
        ("avx2", "znver4", "AMD Zen 3"),
        ("avx2", "x86-64-v3", "AMD Zen 3"),
        ("avx2", "skylake", "Intel Ice Lake without AVX-512"),
        ("avx2-vnni", "alderlake", "Intel Ice Lake without AVX-512"),
    ],
)
def test_the_tuning_follows_the_cpu(name, cpu, measured_on):
    assert TARGETS[name].on_cpu(cpu).tuning.measured_on == measured_on
