"""Finding the innermost loops in AArch64 assembly, and what is wasteful in them."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spinkernels.export.bundle import emit_functions, plan_functions
from spinkernels.export.product import most_tokens
from spinkernels.export.targets import export_target
from spinkernels.kernels.linear.layout import GROUP, PANEL
from spinkernels.ops.attention import NO_WINDOW, page_of, plan_attend
from spinkernels.ops.plans import planning_for
from spinkernels.runtime import compiler
from spinkernels.runtime.plan import Spec
from spinkernels.simd.kernel import emit_kernel
from spinkernels.simd.program import Program
from tests.products import exact_case

_VECTOR = re.compile(r"\bq\d+\b|\bv\d+\.(16b|8b|8h|4h|4s|2s|2d)")
_VECTOR_ON_STACK = re.compile(r"(ld|st)(r|ur|p)\s+[qds]\d+,.*\[sp")
_SCALAR_FLOAT = re.compile(r"(f(?!mov)\w+|[su]cvtf)\s+\w*[hsdwx]\d+,")
_DOT = re.compile(r"sdot|smmla|smull\s+v")
_WIDENING = re.compile(r"fcvtl")
_LANE_MOVE = re.compile(
    r"([su]?mov|fmov)\s+[wx]\d+, [vsd]\d|(mov|ins)\s+v\d+\.[bhsd]\[\d+\], [wx]|(ld|st)1\s.*\}\[\d"
)


class Loop(NamedTuple):
    instructions: list[str]

    def matching(self, pattern):
        return [line for line in self.instructions if pattern.match(line)]

    @property
    def vector_instructions(self):
        return sum(bool(_VECTOR.search(line)) for line in self.instructions)

    @property
    def spills(self):
        """Vectors that go to the stack or come back from it."""
        return self.matching(_VECTOR_ON_STACK)

    @property
    def scalar_fallbacks(self):
        """Arithmetic on single floats, lanes moved one by one, and calls."""
        calls = re.compile(r"blr?\s")
        return self.matching(_SCALAR_FLOAT) + self.matching(_LANE_MOVE) + self.matching(calls)


class Kernel(NamedTuple):
    stages: str
    size: int | tuple[int, ...]
    dtype: str
    options: dict

    def function(self, target):
        options = dict(self.options)
        passed = options.pop("runtime_parameters", ())
        with planning_for(target):
            request = self.stages, self.size, self.dtype, "kernel", passed, None, options
            return plan_functions(*request)[0]

    def __str__(self):
        size = "x".join(map(str, self.size)) if isinstance(self.size, tuple) else self.size
        details = [f"{k}={v}" for k, v in self.options.items() if k != "runtime_parameters"]
        return ", ".join([self.stages, str(size), self.dtype, *details])


_PASSED = {"runtime_parameters": ["weight"]}
_FLOATS = ("float32", "float16", "bfloat16")
KERNELS = [
    *(Kernel("hadamard", n, "float32", {}) for n in (128, 576, 2048, 5120, 8192, 11008, 14336)),
    *(Kernel("hadamard", 4096, dtype, {}) for dtype in _FLOATS),
    Kernel("hadamard_int16", 4096, "int16", {}),
    Kernel("hadamard_int16", 8192, "int16", {"convention": "executorch"}),
    *(Kernel("glu", 8192, dtype, {}) for dtype in _FLOATS),
    Kernel("swiglu", 4096, "float32", {}),
    Kernel("geglu", 4096, "float32", {}),
    *(Kernel("layer_norm", 4096, d, {"runtime_parameters": ["weight", "bias"]}) for d in _FLOATS),
    Kernel("rms_norm", 4096, "float32", _PASSED),
    *(
        Kernel(op, 4096, "float32", {"bits": b})
        for op in ("quantize", "dequantize")
        for b in (8, 4)
    ),
    *(Kernel("transpose", (128, 128), dtype, {}) for dtype in ("uint8", "float16", "float32")),
    Kernel("swiglu+hadamard+quantize", 8192, "float32", {}),
]


def hot_loops(kernel, **features):
    """The innermost loops that touch floats or vectors. The others only count tiles."""
    target = export_target("aarch64-linux-gnu", "cortex-a76")
    target = replace(target, features=replace(target.features, **features))
    loops = _loops_of(kernel.function(target), target)
    return [loop for loop in loops if loop.vector_instructions or loop.scalar_fallbacks]


def product_loop(cpu, bits, tokens):
    """The microkernel that so many tokens get, and the multiply-adds in one turn of it."""
    target = export_target("aarch64-linux-gnu", cpu)
    _, weight, _ = exact_case(None, 1, 256, 4096, bits, extreme=True)
    options = {"weight": weight}
    function = Kernel("linear", 4096, "float32", options | _PASSED).function(target)
    forms = function.products.forms
    form = next((form for form in forms if most_tokens(form) >= tokens), forms[-1])
    alone = replace(function, products=replace(function.products, forms=(form,)))
    loops = [loop for loop in _loops_of(alone, target) if loop.matching(_DOT)]
    # A second one takes the pairs of a last tile.
    assert len(loops) == 1 + form.kernel.has_tails
    loop = max(loops, key=lambda loop: len(loop.matching(_DOT)))
    return loop, form.kernel.panels * PANEL * GROUP * form.kernel.tokens


def attention_loops(tokens, sharing, size):
    """Its two matrix products, for scores and for values."""
    target = export_target("aarch64-linux-gnu", "cortex-a76")
    q = Spec((1, tokens, sharing, size), np.dtype(np.float32))
    cache = Spec((page_of(size, "float16").cache_bytes(tokens, 1),), np.dtype(np.uint8))
    problem = plan_attend(q, cache, Spec((1,), np.dtype(np.int64)), 1, "float16", NO_WINDOW)
    emit_kernel(program := Program(target), "kernel", problem.kernel, problem.signature)
    return [loop for loop in inner_loops(compiler.assembly(program)) if loop.matching(_WIDENING)]


def _loops_of(function, target):
    with planning_for(target):
        program, _ = emit_functions([function], target)
    return inner_loops(compiler.assembly(program))


def inner_loops(assembly):
    """Each stretch from a label to a branch back to it that holds no other such stretch."""
    lines = [line.strip() for line in assembly.splitlines()]
    labels, spans = {}, []
    for number, line in enumerate(lines):
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = number
        elif (jump := re.match(r"(?:b\.\w+|[ct]bn?z)\s.*?(\.LBB\w+)", line)) and jump[1] in labels:
            spans.append((labels[jump[1]], number))
    innermost = [a for a in spans if not any(a != b and a[0] <= b[0] < b[1] <= a[1] for b in spans)]
    return [
        Loop([line for line in lines[start : stop + 1] if line and line[0] not in "./"])
        for start, stop in innermost
    ]
