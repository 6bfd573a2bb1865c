"""With no Arm core to time, these keep the NEON code free of what is known to be slow."""

import pytest

from benchmarks import neon_estimates
from tests.export import native
from tests.export.hot_loops import KERNELS, attention_loops, hot_loops, inner_loops, product_loop

# GELU's two polynomials have more constants than there are registers left, so a few are reloaded.
MOST_RELOADS = {"geglu": 8}


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_hot_loops_are_vector_code_that_stays_in_registers(kernel):
    loops = hot_loops(kernel)
    assert loops
    for loop in loops:
        assert loop.scalar_fallbacks == []
        assert all(line.startswith("ld") for line in loop.spills), loop.spills
        assert len(loop.spills) <= MOST_RELOADS.get(kernel.stages, 0), loop.spills


@pytest.mark.parametrize(
    ("cpu", "bits", "tokens", "fewest_products"),
    [
        ("neon", 4, 1, 2.75),
        ("neon", 4, 128, 4.25),
        ("dotprod", 4, 1, 4.25),
        ("dotprod", 5, 1, 3.25),
        ("dotprod", 5, 4, 6.1),
        ("dotprod", 4, 4, 7),
        ("dotprod", 4, 128, 11),
        ("i8mm", 4, 128, 16),
    ],
)
def test_the_product_does_little_but_multiply(cpu, bits, tokens, fewest_products):
    loop, products = product_loop(cpu, bits, tokens)
    assert loop.spills == loop.scalar_fallbacks == []
    assert products / len(loop.instructions) >= fewest_products


@pytest.mark.parametrize(("tokens", "sharing", "size"), [(128, 1, 64), (1, 3, 64), (1, 4, 128)])
def test_attention_multiplies_in_registers(tokens, sharing, size):
    scores, values = attention_loops(tokens, sharing, size)
    assert scores.spills == values.spills == []


def test_spills_are_noticed_when_kernels_assume_too_many_registers():
    assert any(loop.spills for loop in hot_loops(KERNELS[0]._replace(size=4096), registers=128))


def test_each_kind_of_waste_is_noticed():
    (loop,) = inner_loops("""
    .LBB0_1:
        fadd s0, s1, s2
    .LBB0_2:
        str q1, [sp, #16]
        fmul v0.4s, v0.4s, v1.4s
        fcvt s0, h0
        mov v0.s[1], w8
        bl expf
        b.lo .LBB0_2
        cbnz x8, .LBB0_1
    """)
    assert (len(loop.spills), len(loop.scalar_fallbacks)) == (1, 3)


def test_the_estimate_covers_every_instruction_of_a_row(tmp_path):
    native.CORTEX_A76.require()
    kernel = KERNELS[0]._replace(size=1024)
    instructions = neon_estimates.executed(kernel, tmp_path)
    butterflies = sum(line.startswith(("fadd", "fsub", "fmla", "fmls")) for line in instructions)
    assert butterflies == 1024 // 4 * 10
    cycles, _ = neon_estimates.simulate(native.tool("llvm-mca"), instructions, 1)
    assert cycles >= butterflies / 2
