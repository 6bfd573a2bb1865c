"""The C header that goes with an object file."""

import textwrap
from collections.abc import Mapping, Sequence

from .. import __version__
from ..ops.weights import QuantizedWeight
from ..runtime.plan import Spec
from ..simd.target import Target
from .functions import Argument, Function
from .wrapper import Status

_C_TYPES = {
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
    "bool": "uint8_t",
    **{f"{kind}{bits}": f"{kind}{bits}_t" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
#: The element types that C can point to.
DTYPE_NAMES = tuple(_C_TYPES)
_MEANINGS = {
    Status.OK: "Success. With no rows, no pointer is looked at.",
    Status.NULL_POINTER: "A pointer is null.",
    Status.BAD_ROWS: "rows is negative, or more than memory can hold.",
    Status.OVERLAP: "An output or the scratch overlaps another argument.",
}


def scratch_macro(function: Function) -> str:
    return f"{function.name.upper()}_SCRATCH_BYTES"


def header(
    name: str, target: Target, functions: Sequence[Function], scratch_bytes: Mapping[str, int]
) -> str:
    guard = f"SPINKERNELS_{name.upper()}_H"
    introduction = [
        f"Written by spinkernels {__version__}. Link with the {name}.o that was written with it.",
        f"Target: {target.triple}, CPU {target.cpu} ({target.name} kernels).",
        "",
        "Arrays are dense and row-major, and need no particular alignment. A function runs on the",
        "calling thread, allocates nothing and keeps no state, so threads may call it at once,",
        "each with its own scratch. After an error it has written nothing. It returns:",
        *(f"  {status.value}  {meaning}" for status, meaning in _MEANINGS.items()),
    ]
    parts = [
        f"{_comment(introduction)}\n#ifndef {guard}\n#define {guard}",
        "#include <stdint.h>",
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *(_declaration(function, scratch_bytes[function.name]) for function in functions),
    ]
    if len(functions) > 1:
        parts.append(
            f"/* Enough for any of the functions above. */\n"
            f"#define {name.upper()}_SCRATCH_BYTES {max(scratch_bytes.values())}"
        )
    return "\n\n".join([*parts, "#ifdef __cplusplus\n}\n#endif", "#endif"]) + "\n"


def _comment(lines: Sequence[str]) -> str:
    return "\n".join(["/*", *(f" * {line}".rstrip() for line in lines), " */"])


def _declaration(function: Function, scratch_bytes: int) -> str:
    rows = {argument.name: _describe(function, argument) for argument in function.arguments}
    rows["scratch"] = f"{scratch_macro(function)} bytes of working memory, with any contents"
    width = max(map(len, rows))
    lines = [
        *textwrap.wrap(f"spinkernels.{function.recipe}", 96),
        function.recipe.formula,
        "",
        *(f"{name:{width}}  {description}" for name, description in rows.items()),
    ]
    if function.stored:
        lines += ["", f"Stored in the object: {', '.join(function.stored)}."]
    if function.recipe.linear and "weight" not in function.stored:
        lines += ["", *textwrap.wrap(_passed_weight(function.recipe.linear.weight), 96)]
    pointers = [
        f"{'' if a.role == 'output' else 'const '}{_C_TYPES[a.spec.dtype.name]} *{a.name}"
        for a in function.arguments
    ]
    return (
        f"{_comment(lines)}\n"
        f"int {function.name}({', '.join(pointers)}, int64_t rows, void *scratch);\n"
        f"#define {scratch_macro(function)} {scratch_bytes}"
    )


def _passed_weight(weight: QuantizedWeight) -> str:
    rotation = "rotate=False" if weight.basis.block is None else f"seed={weight.basis.seed}"
    return (
        f"The weight's arrays are those that spinkernels.save writes, for any weight of shape "
        f"{weight.shape} that was quantised with bits={weight.bits}, {rotation}. Another seed "
        "cannot be detected, and gives wrong results. For speed, align codes to 64 bytes."
    )


def _describe(function: Function, argument: Argument) -> str:
    sizes = [*([] if argument.shared else ["rows"]), *map(str, argument.spec.shape)]
    if function.moves_rows and argument.role == "output":
        sizes.reverse()
    text = f"{argument.role}, [{']['.join(sizes)}] of {argument.spec.dtype.name}"
    if note := _encoding(argument.spec, is_quantised=argument.name == "values"):
        text += f" ({note})"
    if same := [a.name for a in function.arguments if function.may_coincide(a, argument)]:
        text += f"; may be the same pointer as {' or '.join(same)}"
    return text


def _encoding(spec: Spec, *, is_quantised: bool) -> str:
    if is_quantised and spec.dtype.name == "uint8":
        return "two signed 4-bit values, the even one in the low bits"
    if spec.dtype.kind == "c":
        return "real part, then imaginary"
    return "as bits" if spec.dtype.name.endswith("float16") else ""
