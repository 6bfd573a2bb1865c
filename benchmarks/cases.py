"""The table of cases: what is timed, against whom, and the ratio to reach."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch

import spinkernels as sk
from spinkernels import reference
from spinkernels.matrices.conventions import find_base
from spinkernels.ops.arrays import spec_of
from spinkernels.ops.norms import LAYER_NORM

from . import limits, peers
from .peers import tensor

f32, f16, bf16 = np.float32, np.float16, ml_dtypes.bfloat16
# A gate's rows of this length, with their results, fit the first-level cache.
_SHORT_ROW = 2048
# A row of this size has left every cache before its last pass.
_FAR_BYTES = 32 << 20


@dataclass
class Contest:
    """The contenders for one case, on the same data."""

    #: Takes `out`, which may be None.
    ours: Callable
    out: object
    expected: np.ndarray
    moved_bytes: int
    peers: dict = field(default_factory=dict)
    #: Timed and listed, but not what the goal is set against.
    others: dict = field(default_factory=dict)
    #: What a peer's result must be multiplied by, where it scales differently.
    gains: dict = field(default_factory=dict)
    #: Parts of our work, run alone. A plain copy is added to every case's.
    limits: dict = field(default_factory=dict)


def random(shape, dtype):
    values = np.random.default_rng(0).standard_normal(shape, f32)
    return (values * 30 if np.dtype(dtype).kind in "iu" else values).astype(dtype)


def hadamard(shape, dtype):
    x, out, length = random(shape, dtype), np.empty(shape, dtype), shape[-1]
    contest = Contest(lambda out: sk.hadamard(x, out=out), out, reference.hadamard(x), 2 * x.nbytes)
    if base := find_base(length, "executorch"):
        operator, source, result = peers.executorch_hadamard().out, tensor(x), tensor(out)
        contest.peers["ExecuTorch"] = lambda: operator(source, out=result)
        contest.gains["ExecuTorch"] = 1 / math.sqrt(base.order)
    else:
        contest.peers["ATen matmuls"] = peers.two_matmuls(x, out)
    if length.bit_count() == 1 and dtype == f32:
        contest.peers["fht-cpu"] = peers.fht_cpu(x, out)
        contest.gains["fht-cpu"] = 1 / math.sqrt(length)
    if x[0].nbytes < _FAR_BYTES:
        contest.limits["in cache"] = limits.in_cache([sk.Hadamard()], x)
    else:
        contest.limits["two trips"] = limits.two_trips(x, out)
    return contest


def glu(shape, dtype, *, programs=True):
    x = random(shape, dtype)
    out = np.empty((shape[0], shape[1] // 2), dtype)
    source, result, aten = tensor(x), tensor(out), torch._C._nn.glu
    contest = Contest(lambda out: sk.glu(x, out=out), out, reference.glu(x), x.nbytes + out.nbytes)
    contest.peers["ATen"] = lambda: aten(source, -1, out=result)
    if x.size % _SHORT_ROW == 0:
        contest.limits["in cache"] = limits.in_cache([sk.GLU()], x.reshape(-1, _SHORT_ROW))
    if programs:
        contest.peers["ExecuTorch"] = peers.executorch_program(torch.nn.functional.glu, source)
    return contest


def layer_norm(shape, dtype, *, programs=True):
    x, out, sizes = random(shape, dtype), np.empty(shape, dtype), shape[-1:]
    weight, bias = (random(sizes, f32) / 4 + offset for offset in (1, 0))
    weight, bias = weight.astype(dtype), bias.astype(dtype)
    contest = Contest(
        lambda out: sk.layer_norm(x, sizes, weight, bias, out=out),
        out,
        reference.layer_norm(x, weight, bias),
        2 * x.nbytes,
    )
    contest.limits["no statistics"] = limits.affine(x, weight, bias, out)
    # One row at a time is no limit for a kernel that takes batches.
    if not LAYER_NORM.planner(spec_of(x), None, None, None, 0.0).turns:
        contest.limits["in cache"] = limits.in_cache([sk.LayerNorm(weight=weight, bias=bias)], x)
    source, w, b = map(tensor, (x, weight, bias))
    # ATen's out= form allocates and then copies, so this is its fastest.
    contest.peers["ATen"] = lambda: torch.native_layer_norm(source, sizes, w, b, 1e-5)[0]
    if dtype != bf16:
        contest.peers["ONNX Runtime"] = peers.onnx_runtime(
            "LayerNormalization", [x, weight, bias], out
        )
    # For half types ExecuTorch's result is wrong at these lengths.
    if programs and dtype == f32:
        contest.peers["ExecuTorch"] = peers.executorch_program(
            lambda x, w, b: torch.native_layer_norm(x, sizes, w, b, 1e-5)[0], source, w, b
        )
    return contest


def transpose(shape, dtype, axes=(1, 0), *, programs=True):
    x = random(shape, dtype)
    view = x.transpose(axes)
    out = np.empty(view.shape, dtype)
    source, result = tensor(x).permute(axes), tensor(out)
    contest = Contest(lambda out: sk.permute_copy(x, axes, out=out), out, view, 2 * x.nbytes)
    contest.peers = {
        "ONNX Runtime": peers.onnx_runtime("Transpose", [x], out, perm=axes),
        "ATen": lambda: result.copy_(source),
        "NumPy": lambda: (np.copyto(out, view), out)[1],
    }
    if x.ndim == 2:
        contest.peers["OpenCV"] = peers.opencv_transpose(x, out)
        if dtype == f32 and all(side % 256 == 0 for side in shape):
            contest.limits["lines"] = limits.transposed_lines(x)
    if programs:
        program = peers.executorch_program(lambda x: torch.permute_copy(x, axes), tensor(x))
        contest.peers["ExecuTorch"] = program
    return contest


def fused(shape, dtype):
    gate, up = random((2, *shape), dtype)
    stages = [sk.SwiGLU(), sk.Hadamard(), sk.Quantize(bits=8)]
    step = sk.fuse(*stages)
    expected = reference.quantize(reference.hadamard(reference.swiglu(gate, up)))[0]
    contest = Contest(
        lambda out: step(gate, up, out=out), step(gate, up), expected, 2 * gate.nbytes + gate.size
    )
    g, u, operator = tensor(gate), tensor(up), peers.executorch_hadamard()
    gated, rotated, integers = (
        torch.empty(shape),
        torch.empty(shape),
        torch.empty(shape, dtype=torch.int8),
    )

    def in_turn():
        torch.ops.aten.silu.out(g, out=gated).mul_(u)
        operator.out(gated, out=rotated)
        scales = torch.abs(rotated, out=gated).amax(-1, keepdim=True).div_(127)
        return integers.copy_(rotated.div_(scales).round_())

    @torch.compile(fullgraph=True)
    def compiled(g, u):
        y = operator(torch.nn.functional.silu(g) * u)
        return (y / (y.abs().amax(-1, keepdim=True) / 127)).round().to(torch.int8)

    between = np.empty(shape, dtype)
    contest.peers["ATen + ExecuTorch"] = in_turn
    contest.limits["in cache"] = limits.in_cache(stages, gate, up)
    contest.others = {
        "torch.compile": lambda: compiled(g, u),
        "our three calls": lambda: sk.quantize(
            sk.hadamard(sk.swiglu(gate, up, out=between), out=between)
        ),
    }
    return contest


@dataclass(frozen=True)
class Case:
    build: Callable
    shape: tuple
    dtype: type
    #: The fastest peer's time over ours.
    goal: float
    axes: tuple | None = None

    @property
    def label(self):
        axes = f" to {self.axes}" if self.axes else ""
        shape = "×".join(map(str, self.shape))
        return f"{self.build.__name__} {np.dtype(self.dtype).name} {shape}{axes}"

    def contest(self):
        return self.build(self.shape, self.dtype, *([self.axes] if self.axes else []))


CASES = [
    *(Case(hadamard, shape, f32, 2.2) for shape in [(4096, 128), (128, 4096), (64, 8192)]),
    Case(hadamard, (32, 14336), f32, 14),
    Case(hadamard, (128, 4096), f16, 150),
    *(Case(hadamard, shape, f32, 3) for shape in [(512, 576), (64, 4864), (32, 11008)]),
    Case(hadamard, (1, 1 << 24), f32, 1.7),
    Case(glu, (128, 8192), f32, 3),
    *(Case(glu, (128, 8192), dtype, 2.5) for dtype in (bf16, f16)),
    *(Case(layer_norm, shape, f32, 2) for shape in [(128, 4096), (512, 768)]),
    *(Case(layer_norm, (128, 4096), dtype, 2.2) for dtype in (bf16, f16)),
    Case(layer_norm, (1500, 64), bf16, 2),
    *(Case(transpose, shape, f32, 3) for shape in [(512, 768), (1024, 1024)]),
    Case(hadamard, (1, 4096), f32, 2.5),
    Case(glu, (1, 8192), f32, 2.5),
    Case(layer_norm, (1, 4096), f32, 2.5),
    Case(fused, (128, 8192), f32, 4),
    *(Case(transpose, (1024, 1024), dtype, 1) for dtype in (np.int8, f16, np.float64)),
    *(Case(transpose, shape, f32, 1.5) for shape in [(1000, 1001), (723, 1085), (100_000, 6)]),
    Case(transpose, (100_000, 6), np.int8, 1.5),
    Case(transpose, (8, 512, 12, 64), f32, 1, (0, 2, 1, 3)),
    Case(transpose, (8, 3, 224, 224), f32, 1, (0, 2, 3, 1)),
    *(
        Case(transpose, shape, f32, 1, (0, 2, 3, 1))
        for shape in [(8, 64, 56, 56), (64, 64, 56, 56), (64, 2048, 7, 7)]
    ),
]
