"""Each peer's fastest way to run a case, as a function of no arguments that returns the result."""

import logging
import math
import warnings
from functools import cache

import ml_dtypes
import numpy as np
import torch

import spinkernels as sk
from spinkernels.matrices.conventions import require_base


def tensor(x):
    """The same memory as a tensor, so that every contender has the same alignment."""
    if x.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


@cache
def executorch_hadamard():
    import executorch.extension.pybindings.portable_lib  # isort: skip
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    return torch.ops.llama.fast_hadamard_transform


def executorch_program(function, *inputs):
    """`function` exported to a .pte, and run by the ExecuTorch runtime."""
    from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
    from executorch.exir.passes import MemoryPlanningPass
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    class Module(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        # Without this, glu would be decomposed and ExecuTorch's kernel never reached.
        config = EdgeCompileConfig(
            _check_ir_validity=False, preserve_ops=[torch.ops.aten.glu.default]
        )
        edge = to_edge(torch.export.export(Module(), inputs), compile_config=config)
        # The runtime then reads the inputs where they lie.
        planning = MemoryPlanningPass(alloc_graph_input=False)
        contents = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning)).buffer
    logging.disable(logging.NOTSET)
    program = _load_for_executorch_from_buffer(contents)
    return lambda keep=contents: program.forward(inputs, clone_outputs=False)[0]


def onnx_runtime(operator, inputs, out, constants=(), domain="", **attributes):
    """One ONNX node on one thread, with its inputs and its output bound in advance."""
    import onnxruntime
    from onnx import helper, numpy_helper

    def declare(name, x):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )

    named = {f"x{index}": x for index, x in enumerate(inputs)}
    stored = [numpy_helper.from_array(x, f"c{index}") for index, x in enumerate(constants)]
    operands = [*named, *(constant.name for constant in stored)]
    node = helper.make_node(operator, operands, ["y"], domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "case", [declare(*x) for x in named.items()], [declare("y", out)], stored
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for name, x in named.items():
        binding.bind_cpu_input(name, x)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)
    return lambda: (session.run_with_iobinding(binding), out)[1]


def fht_cpu(x, out):
    """Its result is unscaled, which is less work than ours."""
    from fht_cpu import fht

    return lambda: fht(x, out=out, num_threads=1)


def opencv_transpose(x, out):
    import cv2

    cv2.setNumThreads(1)
    return lambda: cv2.transpose(x, out)


def two_matmuls(x, out):
    """B·X·H on each row viewed as (m, 2^k), with the scale folded into H."""
    length = x.shape[-1]
    base = require_base(length, "default")
    power = length // base.order
    left = torch.tensor(base.matrix(), dtype=torch.float32)
    right = torch.tensor(sk.hadamard_matrix(power) / math.sqrt(length), dtype=torch.float32)
    rows, between = tensor(x).view(-1, power), torch.empty(x.size // power, power)
    stacked, result = between.view(-1, base.order, power), tensor(out).view(-1, base.order, power)
    lefts = left.expand(len(stacked), -1, -1)

    def run():
        torch.mm(rows, right, out=between)
        torch.bmm(lefts, stacked, out=result)
        return out

    return run
