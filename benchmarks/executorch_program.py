"""Time a rotated 4-bit feed-forward block in the ExecuTorch runtime, on our kernels and on its own.

    python -m benchmarks.executorch_program [--cpu NAME] [--folder DIR]

Its own are XNNPACK's 4-bit weights with 8-bit activations, lowered as its Llama exporter does, and
its Hadamard. A runtime holds one kernel for an operator, so each side gets a process, and the
programs take turns.
"""

import argparse
import copy
import ctypes
import importlib
import multiprocessing
import pickle
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from executorch.extension.pybindings import portable_lib

import spinkernels as sk
import spinkernels.torch
from spinkernels.export import export_kernel
from spinkernels.runtime.host import cpu_name

from .timing import ROUNDS, best_times, format_time

# Widths and hidden sizes: Llama 3.2 1B's, and Llama 3 8B's hidden size in a narrower block.
BLOCKS = [(2048, 8192), (1024, 14336)]
TOKENS = [1, 128]
# The weights that share a scale in XNNPACK. 32 is as in ours, and 128 is the exporter's default.
GROUPS = [32, 128]
EXECUTORCH_KERNELS = "executorch.extension.llm.custom_ops.custom_ops"
# Rounding a block's three weights to 4 bits costs about 0.2. A wrong program gives 1 or more.
_MOST_ERROR = 0.3


class Case(NamedTuple):
    """Files of programs that compute nearly the same."""

    label: str
    ours: str
    theirs: dict[str, str]
    x: np.ndarray
    expected: np.ndarray


class QuantisedFeedForward(torch.nn.Module):
    """A `FeedForward` on our kernels. `linear` rotates its own input, so no transform is left."""

    def __init__(self, block):
        super().__init__()
        # The block's transform moves into the last weight, whose rows get its transpose.
        weight, transform = (
            block.down.weight.detach(),
            partial(sk.hadamard, convention="executorch"),
        )
        (down,) = torch.func.vjp(transform, weight)[1](weight)
        self.weights = [sk.quantize_weight(w) for w in (block.gate.weight, block.up.weight, down)]
        self.gate, self.up, self.down = map(sk.torch.Linear, self.weights)

    def forward(self, x):
        return self.down(sk.swiglu(self.gate(x), self.up(x)))

    def export(self, prefix, **where):
        """Export the kernels that it needs, and return their names."""
        _, up, down = self.weights
        passed = {"runtime_parameters": ["weight"], "executorch": True, **where}
        export_kernel("linear", weight=up, name=f"{prefix}_up", **passed)
        export_kernel("linear", weight=down, name=f"{prefix}_down", **passed)
        export_kernel("swiglu", size=len(up), name=f"{prefix}_gate", executorch=True, **where)
        return [f"{prefix}_{part}" for part in ("up", "down", "gate")]


def _on_xnnpack(block, group):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    block = copy.deepcopy(block)
    options = {"weight_dtype": torch.int4, "weight_granularity": PerGroup(group)}
    quantize_(block, Int8DynamicActivationIntxWeightConfig(**options))
    return unwrap_tensor_subclass(block)


def prepare(folder, cpu):
    """Write the programs, the library of our kernels, and the list of cases."""
    from executorch.extension.llm.export.partitioner_lib import get_xnnpack_partitioner

    from tests.export import programs
    from tests.export.native import HOST

    def write(name, function, x, partitioner=None):
        file = f"{name}_{'x'.join(map(str, x.shape))}.pte"
        (folder / file).write_bytes(programs.lowered(function, [x], partitioner=partitioner))
        return file

    importlib.import_module(EXECUTORCH_KERNELS)
    torch.manual_seed(0)
    where = {"target": HOST, "cpu": cpu, "directory": folder}
    transform, sizes = torch.ops.llama.fast_hadamard_transform, [hidden for _, hidden in BLOCKS]
    request = {"size": sizes, "convention": "executorch", "executorch": "llama"}
    export_kernel("hadamard", name="fht", **request, **where)
    # The quantised products first, and then whatever else XNNPACK can take.
    xnnpack = [get_xnnpack_partitioner(only_products) for only_products in (True, False)]
    names, cases = ["fht"], []
    for width, hidden in BLOCKS:
        block = programs.FeedForward(width, hidden).requires_grad_(False)
        for layer in block.children():
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        ours = QuantisedFeedForward(block)
        names += ours.export(f"block{hidden}", **where)
        peers = {group: _on_xnnpack(block, group) for group in GROUPS}
        for tokens in TOKENS:
            x = torch.randn(tokens, width)
            theirs = {
                f"groups of {group}": write(f"xnnpack{group}", peer, x, xnnpack)
                for group, peer in peers.items()
            }
            label, file = f"block, {width} → {hidden}", write("ours", ours, x)
            cases.append(Case(label, file, theirs, x.numpy(), block(x).numpy()))
        for tokens in TOKENS:
            x = torch.randn(tokens, hidden)
            label, file = f"transform alone, {hidden}", write("transform", transform, x)
            cases.append(Case(label, file, {"": file}, x.numpy(), transform(x).numpy()))
    library = programs.build_library(folder, names, "Release")
    (folder / "cases").write_bytes(pickle.dumps((cpu, library, list(map(tuple, cases)))))


_loaded = {}


def _start_worker(library):
    if library is None:
        importlib.import_module(EXECUTORCH_KERNELS)
    else:
        ctypes.CDLL(library)
    portable_lib._unsafe_reset_threadpool(1)


def _load(slot, path, x):
    module, inputs = portable_lib._load_for_executorch(str(path)), [torch.from_numpy(x)]
    _loaded[slot] = lambda: module.forward(inputs)
    return _loaded[slot]()[0].numpy()


def _one_round(slot):
    return best_times({slot: _loaded[slot]}, rounds=1)[slot]


def _measure(contenders, case, rounds):
    """Each one's best time, and its relative error against eager float32."""
    errors = []
    for slot, (worker, path) in enumerate(contenders):
        result = worker.submit(_load, slot, path, case.x).result()
        errors.append(np.linalg.norm(result - case.expected) / np.linalg.norm(case.expected))
        assert errors[-1] < (_MOST_ERROR if case.label.startswith("block") else 1e-5), path
    turns = [
        [worker.submit(_one_round, slot).result() for slot, (worker, _) in enumerate(contenders)]
        for _ in range(rounds)
    ]
    return list(zip(np.min(turns, axis=0), errors, strict=True))


def compare(folder, rounds):
    cpu, library, cases = pickle.loads((folder / "cases").read_bytes())
    print(f"One thread, exported for {cpu}.\n")
    print("| Program | Tokens | ExecuTorch's own | Ours | Ratio | Errors |")
    print("|---|--:|--:|--:|--:|--:|")
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, _start_worker, [None]) as theirs,
        ProcessPoolExecutor(1, spawn, _start_worker, [library]) as ours,
    ):
        for case in map(Case._make, cases):
            contenders = [(ours, folder / case.ours)]
            contenders += [(theirs, folder / file) for file in case.theirs.values()]
            (after, our_error), *others = _measure(contenders, case, rounds)
            for variant, (before, error) in zip(case.theirs, others, strict=True):
                label = f"{case.label}, {variant}" if variant else case.label
                times = f"{format_time(before)} | {format_time(after)} | {before / after:.2f}"
                errors = f"{error:.3f}, {our_error:.3f}" if variant else ""
                print(f"| {label} | {len(case.x)} | {times} | {errors} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cpu", default=cpu_name(), help="the CPU to export for (default: this)")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--folder", type=Path, help="keep the programs here, or use those it has")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).resolve()
        if not (folder / "cases").exists():
            prepare(folder, arguments.cpu)
        compare(folder, arguments.rounds)


if __name__ == "__main__":
    main()
