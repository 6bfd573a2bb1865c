"""The binding that makes exported functions into ExecuTorch operators.

A program passes an operator's options at run time, while a function has them compiled in. So the
binding is a list of conditions for each function, and a call goes to the one whose conditions hold.
"""

import json
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import __version__
from ..kernels.pipeline import scoped
from ..ops import checks, descriptions
from ..ops.arrays import as_array, spec_of
from ..ops.declarations import OPS
from ..ops.norms import normalized_sizes
from ..ops.weights import QuantizedWeight
from ..runtime.plan import Spec
from .executorch_templates import BINDING, CMAKE
from .functions import Argument, Function
from .header import scratch_macro
from .recipes import recipe_for, row_axis

LLAMA_OPERATOR = "llama::fast_hadamard_transform.out"
#: The arguments of each operator, in the order of its schema.
OPERATORS = {
    LLAMA_OPERATOR: "x out",
    "spinkernels::fused.out": "x up parameters stages out",
    "spinkernels::fused_quantize.out": "x up parameters stages values scales",
    "spinkernels::linear.out": "x codes group_scales row_scales signs bias bits width block out",
    **{
        f"spinkernels::{name}.out": " ".join([*op.inputs, *op.keywords, *op.outputs])
        for name, op in OPS.items()
    },
}
_SCALAR_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
    "bool": "Bool",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "uint8": "Byte",
    "uint16": "UInt16",
    "uint32": "UInt32",
    "uint64": "UInt64",
}


class Entry(NamedTuple):
    """A function, as one of the kernels behind an operator."""

    operator: str
    function: Function


def binding_files(name: str, functions: Sequence[Function], namespace: Any) -> dict[str, str]:
    """The C++ source and the CMake file, by file name."""
    entries = _entries(functions, namespace)
    operators = list(dict.fromkeys(entry.operator for entry in entries))
    common = {"name": name, "version": __version__, "operators": ", ".join(operators)}
    source = BINDING.substitute(
        common,
        declarations="\n\n".join(map(_declaration, operators)),
        registrations="\n\n".join(_EntryWriter(entry).source() for entry in entries),
    )
    return {f"{name}_executorch.cpp": source, f"{name}.cmake": CMAKE.substitute(common)}


def _entries(functions: Sequence[Function], namespace: Any) -> list[Entry]:
    if namespace is not True and namespace not in ("llama", "spinkernels"):
        raise ValueError(f'executorch must be "llama", "spinkernels" or a bool, not {namespace!r}')
    if functions[0].recipe.linear and functions[0].recipe.op != "linear":
        raise ValueError(
            "in an ExecuTorch program linear is an operator of its own, so export it apart from "
            "the stages before it"
        )
    if stored := [kind for kind in functions[0].stored if kind != "signs"]:
        raise ValueError(
            f"an ExecuTorch program passes {stored[0]} itself, so it cannot be stored in the "
            "object; name it as a run-time parameter instead"
        )
    different = [function for function in functions if not _is_executorch_transform(function)]
    if namespace != "spinkernels" and not different:
        return [Entry(LLAMA_OPERATOR, function) for function in functions]
    if namespace == "llama":
        raise ValueError(
            f"{different[0].recipe} on {different[0].row.dtype} rows of shape "
            f"{different[0].row.shape} is not what {LLAMA_OPERATOR} computes; export hadamard "
            'for real floats, with the convention "executorch" and no other option'
        )
    return [Entry(f"spinkernels::{op}.out", each) for each in functions for op in _ops(each)]


def _is_executorch_transform(function: Function) -> bool:
    """It compares problems, not options, since at a power of two all conventions agree."""
    if function.recipe.op != "hadamard" or function.row.dtype.name not in checks.FLOAT_DTYPES:
        return False
    try:
        theirs = recipe_for("hadamard", {"convention": "executorch"}).problem(function.row, [None])
    except ValueError:
        return False
    return function.problem == theirs


def _ops(function: Function) -> list[str]:
    op = function.recipe.op
    if op == "fused" and "scales" in function.problem.outputs:
        return ["fused_quantize"]
    if not function.recipe.permutation(function.row):
        return [op]
    moved, ops = _moved_axes(function), ["permute_copy"]
    if len(moved) == 2:
        ops.append("transpose_copy")
    if moved == [-2, -1] and len(function.row.shape) <= 2:
        ops.append("t_copy")
    return ops


def _order_from_end(function: Function) -> list[int]:
    order = function.recipe.permutation(function.row)
    return [axis - len(order) for axis in (order if function.moves_rows else order[1:])]


def _moved_axes(function: Function) -> list[int]:
    order = _order_from_end(function)
    return [place for place, axis in enumerate(order, -len(order)) if axis != place]


def _tag(operator: str) -> str:
    return operator.replace("::", "_").replace(".", "_")


def _declaration(operator: str) -> str:
    arguments = ", ".join(f'"{name}"' for name in OPERATORS[operator].split())
    guard = f"SPINKERNELS_BINDING_V1_{_tag(operator).upper()}"
    return (
        f"#ifndef {guard}\n#define {guard}\n"
        f"struct {_tag(operator)} {{\n"
        f'  static constexpr const char* name = "{operator}";\n'
        f"  static constexpr const char* arguments[] = {{{arguments}}};\n"
        "};\n#endif"
    )


def _braced(numbers: Iterable[int]) -> str:
    return f"{{{', '.join(map(str, numbers))}}}"


def _scalar_type(dtype: checks.DType) -> str:
    return f"ScalarType::{_SCALAR_TYPES[dtype.name]}"


def _typed(spec: Spec) -> str:
    return f"{_scalar_type(spec.dtype)}, {_braced(spec.shape)}"


def _string_literal(text: str) -> str:
    """In pieces, since compilers limit the length of one."""
    return "\n    ".join(json.dumps(text[at : at + 80]) for at in range(0, len(text), 80))


def stages_argument(function: Function) -> str:
    """What a program that runs this chain passes as `stages`."""
    passed = {argument.operand for argument in function.having("parameter")}
    return descriptions.write(function.recipe.chain, lambda *where: scoped(*where) in passed)


def _spellings_of_stages(function: Function) -> list[str]:
    """A block as long as the row means no block. `rotate` names R4's, and an export need not."""
    length = function.row.shape[-1] // (2 if function.recipe.halves_rows else 1)
    given = stages_argument(function)
    unnamed, named = '"block": null,', f'"block": {length},'
    return list(
        dict.fromkeys([given, given.replace(unnamed, named), given.replace(named, unnamed)])
    )


class _EntryWriter:
    """Goes through an operator's arguments, and says what each must be."""

    def __init__(self, entry: Entry) -> None:
        self.operator, self.function = entry
        self.options = self.function.recipe.options
        op = OPS.get(self.function.recipe.op)
        self._kinds = {name: keyword.kind for name, keyword in op.keywords.items()} if op else {}
        self._tables: list[str] = []
        #: Where each of the function's pointers is among the operator's arguments.
        self._indices: dict[Argument, str] = {}

    def source(self) -> str:
        names = OPERATORS[self.operator].split()
        conditions = [c for index, name in enumerate(names) for c in self._conditions(index, name)]
        function, tag = self.function, _tag(self.operator)
        indices = ", ".join(self._indices[argument] for argument in function.arguments)
        conditions.append(f"call.run(::{function.name}, {scratch_macro(function)}, {indices})")
        body = [*self._tables, "return " + " &&\n       ".join(conditions) + ";"]
        return (
            f"const Registration<{tag}> {tag}_{function.name}([](Call& call) {{\n"
            + textwrap.indent("\n".join(body), "  ")
            + "\n});"
        )

    def _conditions(self, index: int, name: str) -> Iterator[str]:
        function = self.function
        first, *others = function.having("input")
        outputs = function.having("output")
        if index == 0:
            self._indices[first] = "0"
            yield f"call.is_batch({_typed(first.spec)})"
            if function.moves_rows or self.operator == "spinkernels::t_copy.out":
                yield "call.has_rank(2)"
        elif (position := index - len(OPERATORS[self.operator].split()) + len(outputs)) >= 0:
            yield self._output(index, outputs[position])
        elif function.recipe.linear:
            yield self._of_linear(index, name, function.recipe.linear.weight)
        elif name in ("up", "scales"):
            yield self._tensor(str(index), others[0]) if others else f"call.is_none({index})"
        elif self._kinds.get(name) == "array":
            passed = (a for a in function.having("parameter") if a.name == name)
            yield self._parameter(str(index), name, self.options[name], next(passed, None))
        elif name == "parameters":
            yield from self._stage_parameters(index)
        elif name != "axis1":
            yield self._option(index, name)

    def _output(self, index: int, argument: Argument) -> str:
        if not self.function.moves_rows:
            return self._tensor(str(index), argument)
        self._indices[argument] = str(index)
        return f"call.is_transposed_output({index}, {_scalar_type(argument.spec.dtype)})"

    def _tensor(self, index: str, argument: Argument) -> str:
        self._indices[argument] = index
        return f"call.is_{argument.role}({index}, {_typed(argument.spec)})"

    def _parameter(self, index: str, name: str, stored: Any, passed: Argument | None) -> str:
        if passed is not None:
            return self._tensor(index, passed)
        if stored is None:
            return f"call.is_none({index})"
        signs, table = as_array(stored, name), f"{name}{len(self._tables)}"
        entries = textwrap.fill(", ".join(str(int(sign)) for sign in signs.flat), 96)
        self._tables.append(f"static const int8_t {table}[] = {{\n{entries}}};")
        return f"call.is_signs({index}, {_braced(signs.shape)}, {table})"

    def _of_linear(self, index: int, name: str, weight: QuantizedWeight) -> str:
        numbers = {"bits": weight.bits, "width": weight.shape[1], "block": weight.basis.block}
        if (number := numbers.get(name)) is not None:
            return f"call.is_int({index}, {number})"
        if name == "group_scales" and not (empty := weight.packed.group_scales).size:
            return f"call.is_parameter({index}, {_typed(spec_of(empty))})"
        passed = (a for a in self.function.having("parameter") if a.name == name)
        stored = weight.signs if name == "signs" else None
        return self._parameter(str(index), name, stored, next(passed, None))

    def _stage_parameters(self, index: int) -> Iterator[str]:
        passed = self.function.having("parameter")
        yield f"call.is_list({index}, {len(passed)})"
        for position, argument in enumerate(passed):
            yield self._tensor(f"call.item({position})", argument)

    def _option(self, index: int, name: str) -> str:
        function = self.function
        match name:
            case "axis":
                return f"call.is_axis({index}, {row_axis(self.options[name], function.row)})"
            case "axis0":
                return f"call.is_axis_pair({index}, {', '.join(map(str, _moved_axes(function)))})"
            case "axes":
                return f"call.is_permutation({index}, {_braced(_order_from_end(function))})"
            case "normalized_shape":
                sizes = normalized_sizes(self.options[name], function.row.shape)
                return f"call.is_ints({index}, {_braced(sizes)})"
            case "stages":
                texts = map(_string_literal, _spellings_of_stages(function))
                return "(" + " ||\n  ".join(f"call.is_string({index}, {t})" for t in texts) + ")"
            case "block":
                length = function.row.shape[row_axis(self.options["axis"], function.row)]
                if self.options[name] in (None, length):
                    return f"(call.is_none({index}) || call.is_int({index}, {length}))"
            case "dtype":
                return self._result_dtype(index)
        value = self.options[name]
        if value is None:
            return f"call.is_none({index})"
        match self._kinds[name]:
            case "float":
                return f"call.is_double({index}, {float(value)!r})"
            case "bool":
                return f"call.is_bool({index}, {str(bool(value)).lower()})"
            case "str":
                return f'call.is_string({index}, "{value}")'
        return f"call.is_int({index}, {int(value)})"

    def _result_dtype(self, index: int) -> str:
        dtype = self.function.problem.outputs["out"].dtype
        implied = self.function.row.dtype if self.function.recipe.op == "glu" else checks.FLOAT32
        named = f"call.is_dtype({index}, {_scalar_type(dtype)})"
        return f"(call.is_none({index}) || {named})" if dtype == implied else named
