"""Making ExecuTorch programs, and a library of bindings that its Python runtime can load."""

import os
import sys
from pathlib import Path

import executorch.exir
import torch

from tests.export.native import run, tool

_PROJECT = """\
cmake_minimum_required(VERSION 3.19)
project(kernels CXX)
find_package(executorch CONFIG REQUIRED)
{includes}
add_library(kernels MODULE)
set_property(TARGET kernels APPEND PROPERTY LINK_LIBRARIES {targets})
target_compile_options(kernels PRIVATE -Wall -Wextra -Werror)
# Two files compile far sooner than many, and still show that bindings share their operators.
set_target_properties(kernels PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
"""


class FeedForward(torch.nn.Module):
    """Llama's, with SpinQuant's online rotation before the down projection."""

    def __init__(self, width, hidden):
        super().__init__()
        self.gate, self.up = (torch.nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        hidden = torch.nn.functional.silu(self.gate(x)) * self.up(x)
        return self.down(torch.ops.llama.fast_hadamard_transform(hidden))


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def lowered(function, inputs, dynamic_shapes=None, partitioner=None):
    """The contents of a .pte file."""
    shapes = dynamic_shapes and (tuple(dynamic_shapes),)
    program = torch.export.export(_Function(function), tuple(inputs), dynamic_shapes=shapes)
    edge = executorch.exir.to_edge_transform_and_lower(program, partitioner=partitioner)
    return edge.to_executorch().buffer


def build_library(directory, names, build_type="", options=()):
    """Build the exports of these names, through the CMake files that came with them."""
    includes = "\n".join(f"include({name}.cmake)" for name in names)
    targets = " ".join(f"{name}_executorch" for name in names)
    (directory / "CMakeLists.txt").write_text(_PROJECT.format(includes=includes, targets=targets))
    configuration = Path(executorch.exir.__file__).parents[1] / "share" / "cmake"
    # ExecuTorch's configuration asks whichever python3 it finds for the wheel's file names.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = [f"-Dexecutorch_DIR={configuration}", f"-DCMAKE_BUILD_TYPE={build_type}", *options]
    build = directory / "build"
    run(tool("cmake"), "-S", directory, "-B", build, *options, env={**os.environ, "PATH": path})
    run(tool("cmake"), "--build", build, "--parallel", "2")
    return build / "libkernels.so"
