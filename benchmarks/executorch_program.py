"""Time a SpinQuant feed-forward .pte in the ExecuTorch runtime, on our kernel and on its own.

    python -m benchmarks.executorch_program [--cpu NAME]

A runtime holds one kernel for an operator, so each gets a process, and the two take turns.
"""

import argparse
import ctypes
import importlib
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from executorch.extension.pybindings import portable_lib

from spinkernels.export import export_kernel
from spinkernels.runtime.host import cpu_name
from tests.export import programs
from tests.export.native import HOST

from .timing import ROUNDS, best_times, format_time

# Widths and hidden sizes. The second is Llama 3 8B's hidden size, in a narrower block.
BLOCKS = [(2048, 8192), (1024, 14336)]
TOKENS = [1, 128]
EXECUTORCH_KERNELS = "executorch.extension.llm.custom_ops.custom_ops"

_loaded = {}


def _start_worker(library):
    if library is None:
        importlib.import_module(EXECUTORCH_KERNELS)
    else:
        ctypes.CDLL(library)
    portable_lib._unsafe_reset_threadpool(1)


def _load(path, x):
    module, inputs = portable_lib._load_for_executorch(path), [torch.from_numpy(x)]
    _loaded["run"] = lambda: module.forward(inputs)
    return _loaded["run"]()[0].numpy()


def _one_round():
    return best_times(_loaded, rounds=1)["run"]


def _compare(workers, function, x, path, rounds):
    """Each worker's best time, once its result has been checked against eager PyTorch."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    # As on a phone, XNNPACK does the matrix products.
    path.write_bytes(programs.lowered(function, [x], partitioner=[XnnpackPartitioner()]))
    for worker in workers:
        result = torch.from_numpy(worker.submit(_load, str(path), x.numpy()).result())
        torch.testing.assert_close(result, function(x), rtol=1e-4, atol=1e-4)
    times = [[worker.submit(_one_round).result() for worker in workers] for _ in range(rounds)]
    return map(min, zip(*times, strict=True))


def _cases():
    for width, hidden in BLOCKS:
        block = programs.FeedForward(width, hidden).requires_grad_(False)
        for tokens in TOKENS:
            transform = torch.ops.llama.fast_hadamard_transform
            yield f"transform alone, {hidden}", transform, torch.randn(tokens, hidden)
            yield f"feed-forward, {width} → {hidden}", block, torch.randn(tokens, width)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", default=cpu_name(), help="the CPU to export for (default: this)")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    importlib.import_module(EXECUTORCH_KERNELS)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        export_kernel(
            "hadamard",
            size=[hidden for _, hidden in BLOCKS],
            convention="executorch",
            target=HOST,
            cpu=arguments.cpu,
            name="fht",
            directory=directory,
            executorch="llama",
        )
        library = str(programs.build_library(directory, ["fht"], "Release"))
        spawn = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(1, spawn, _start_worker, [None]) as theirs,
            ProcessPoolExecutor(1, spawn, _start_worker, [library]) as ours,
        ):
            print(f"float32, one thread, exported for {arguments.cpu}.\n")
            print(
                "| Program | Tokens | ExecuTorch's kernel | Ours | Ratio |\n|---|--:|--:|--:|--:|"
            )
            for index, (label, function, x) in enumerate(_cases()):
                path = directory / f"{index}.pte"
                before, after = _compare([theirs, ours], function, x, path, arguments.rounds)
                times = f"{format_time(before)} | {format_time(after)} | {before / after:.2f}"
                print(f"| {label} | {len(x)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
