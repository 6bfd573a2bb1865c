"""Finding the innermost loops in AArch64 assembly, and what is wasteful in them."""

import re
from typing import NamedTuple

from spinkernels.export.bundle import emit_functions, plan_functions
from spinkernels.export.targets import export_target
from spinkernels.runtime import compiler

_VECTOR = re.compile(r"\bq\d+\b|\bv\d+\.(16b|8b|8h|4h|4s|2s|2d)")
_VECTOR_ON_STACK = re.compile(r"(ld|st)(r|ur|p)\s+[qd]\d+,.*\[sp")
_SCALAR_FLOAT = re.compile(r"(f(?!mov)\w+|[su]cvtf)\s+\w*[hsdwx]\d+,")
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
        marked = (line for line in self.instructions if re.search("Spill|Reload", line))
        return [line for line in marked if _VECTOR.search(line) or _VECTOR_ON_STACK.match(line)]

    @property
    def scalar_fallbacks(self):
        """Arithmetic on single floats, lanes moved one by one, and calls."""
        calls = re.compile(r"blr?\s")
        return self.matching(_SCALAR_FLOAT) + self.matching(_LANE_MOVE) + self.matching(calls)


def neon_assembly(stages, size, dtype, cpu="cortex-a76", runtime_parameters=(), **options):
    functions = plan_functions(stages, size, dtype, "kernel", runtime_parameters, None, options)
    program, _ = emit_functions(functions, export_target("aarch64-linux-gnu", cpu))
    return compiler.assembly(program)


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
