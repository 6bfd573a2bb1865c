"""Estimate the NEON kernels' cycles on a Cortex-A76-class core, without one.

    python -m benchmarks.neon_estimates [--mca llvm-mca-19] [--loops] [--only-product]

qemu lists the instructions that one row executes, and llvm-mca schedules that list. It assumes that
every load hits the first-level cache and that every branch is predicted. The product runs too
many instructions to list, so its innermost loops are scheduled instead.
"""

import argparse
import itertools
import os
import re
import tempfile
from pathlib import Path

import numpy as np

from spinkernels.export import export_kernel
from spinkernels.simd.target import NEON
from tests.export import native
from tests.export.hot_loops import KERNELS, hot_loops, product_loop

# LLVM schedules "cortex-a76" with its model of the A57, whose vector pipes are half as wide. The
# Neoverse N1 is the A76's server version, and has a model of its own in newer releases.
MODELLED_CPU = "neoverse-n1"
# Each form of the product, and a core that has it. The N2 is the Cortex-A710's server version.
PRODUCT_MODELS = {"neon": MODELLED_CPU, "dotprod": MODELLED_CPU, "i8mm": "neoverse-n2"}
PRODUCT_TOKENS = [1, 2, 4, 128]
_NAME = "kernel"


def simulate(mca, instructions, iterations, cpu=MODELLED_CPU):
    """Cycles for one iteration, and the name of the model that gave them."""
    # llvm-mca follows no branch, so any target will do.
    text = re.sub(r"\.LBB\w+|(0x)?[0-9a-f]+ <.*>", ".", "\n".join(instructions))
    options = ["-mtriple=aarch64", f"-mcpu={cpu}", f"-iterations={iterations}"]
    report = native.run(mca, *options, "-instruction-info=false", input=text.encode()).decode()
    cycles = int(re.search(r"Total Cycles:\s+(\d+)", report)[1])
    return cycles / iterations, re.search(r"- (\w+)Unit", report)[1]


def one_row(kernel):
    """A call on random data."""
    function, rng = kernel.function(NEON), np.random.default_rng(0)
    arrays = [rng.standard_normal(a.spec.shape).astype(a.spec.dtype) for a in function.arguments]
    outputs = len(function.having("output"))
    return native.Call(_NAME, arrays[:-outputs], arrays[-outputs:], 1)


def executed(kernel, directory):
    """The instructions that the exported function runs for one row, in order."""
    machine, trace = native.CORTEX_A76, directory / "trace"
    request = {"size": kernel.size, "dtype": kernel.dtype, **kernel.options, **machine.options}
    export_kernel(kernel.stages, name=_NAME, directory=directory, **request)
    # qemu 8.1 renamed the first of these to the second.
    tracing = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1", "QEMU_LOG": "exec,nochain"}
    environment = {**os.environ, **tracing, "QEMU_LOG_FILENAME": str(trace)}
    native.run_calls(machine, directory, [one_row(kernel)], env=environment)
    options = [f"--disassemble-symbols={_NAME}", "--no-show-raw-insn", f"--mcpu={machine.cpu}"]
    listing = native.run(native.tool("llvm-objdump"), *options, directory / "driver").decode()
    code = dict(re.findall(r"^ *([0-9a-f]+):\s+(.*)", listing, re.MULTILINE))
    addresses = re.findall(r"\[\w+/0*(\w+)/", trace.read_text())
    return [code[address] for address in addresses if address in code]


def print_products(mca):
    """Multiply-adds for each cycle of the innermost loop, and in brackets its spills."""
    print(f"| `--cpu` | Bits | Model | Tokens: {' | '.join(map(str, PRODUCT_TOKENS))} |")
    print("|---|--:|---|" + "--:|" * len(PRODUCT_TOKENS))
    for (cpu, core), bits in itertools.product(PRODUCT_MODELS.items(), (4, 5, 8)):
        cells = []
        for tokens in PRODUCT_TOKENS:
            loop, products = product_loop(cpu, bits, tokens)
            cycles, model = simulate(mca, loop.instructions, 50, core)
            cells.append(f"{products / cycles:.1f} ({len(loop.spills)})")
        print(f"| {cpu} | {bits} | {model} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mca", default="llvm-mca", help="version 19 has the model; 14 does not")
    parser.add_argument("--loops", action="store_true", help="also estimate each hot loop")
    parser.add_argument("--only-product", action="store_true", help="skip the other kernels")
    arguments = parser.parse_args()
    _, model = simulate(arguments.mca, ["fadd v0.4s, v1.4s, v2.4s"], 1)
    print(f"Estimates, not measurements: llvm-mca with its {model} model.\n")
    print_products(arguments.mca)
    if arguments.only_product:
        return
    print("\n| Kernel | Instructions | Cycles | Cycles per element | Spills | Scalar fallbacks |")
    print("|---|--:|--:|--:|--:|--:|")
    for kernel in KERNELS:
        with tempfile.TemporaryDirectory() as directory:
            instructions = executed(kernel, Path(directory))
        cycles, _ = simulate(arguments.mca, instructions, 1)
        loops = hot_loops(kernel)
        totals = f"{len(instructions):,} | {cycles:,.0f} | {cycles / np.prod(kernel.size):.2f}"
        spills = sum(len(loop.spills) for loop in loops)
        fallbacks = sum(len(loop.scalar_fallbacks) for loop in loops)
        print(f"| {kernel} | {totals} | {spills} | {fallbacks} |", flush=True)
        for loop in loops if arguments.loops else []:
            cycles, _ = simulate(arguments.mca, loop.instructions, 50)
            waste = f"{len(loop.spills)} | {len(loop.scalar_fallbacks)}"
            print(f"| ↳ one turn of a loop | {len(loop.instructions)} | {cycles:.0f} | | {waste} |")


if __name__ == "__main__":
    main()
