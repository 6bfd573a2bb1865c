"""The signature of every operator in `torch.ops.spinkernels`, which follows its function's.

Exported programs store these, so an argument can only ever be added, last and with a default.
Each operator also has an `.out` overload, which is the form that ExecuTorch calls.
"""

import json
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from ..ops.declarations import OPS, Keyword, Op
from ..ops.operation import Options
from .views import requested_dtype

NAMESPACE = "spinkernels"
_TYPES = {"array": "Tensor", "dtype": "ScalarType", "ints": "int[]"}


class SchemaArgument(NamedTuple):
    name: str
    type: str
    default: Any = None
    is_required: bool = True

    def __str__(self) -> str:
        # A schema cannot spell a dtype, so there None stands for the default.
        default = None if self.type == "ScalarType?" else self.default
        spelt = json.dumps(default) if isinstance(default, str) else default
        return f"{self.type} {self.name}" + ("" if self.is_required else f"={spelt}")


class Schema:
    """`outputs` are the results, by the names that they have as arguments of `.out`."""

    def __init__(
        self, name: str, arguments: Sequence[SchemaArgument], outputs: Sequence[str]
    ) -> None:
        self.name, self.arguments, self.outputs = name, arguments, outputs
        declared = ", ".join(map(str, arguments))
        self.functional = f"{name}({declared}) -> {_returns(['Tensor'] * len(outputs))}"
        types = [f"Tensor({alias}!)" for alias in "abc"[: len(outputs)]]
        outs = ", ".join(map(" ".join, zip(types, outputs, strict=True)))
        self.out = f"{name}.out({declared}, *, {outs}) -> {_returns(types)}"
        tensors = [i for i, argument in enumerate(arguments) if "Tensor" in argument.type]
        self._pickers = (
            picker([i for i in range(len(arguments)) if i not in tensors]),
            picker(tensors),
        )

    def options_and_tensors(self, arguments: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [pick(tuple(arguments)) for pick in self._pickers]


class OpSchema(Schema):
    """It also converts between its own order of arguments and that of `Operation.call`."""

    def __init__(self, name: str, op: Op) -> None:
        inputs = [SchemaArgument(name, "Tensor") for name in op.inputs]
        super().__init__(name, inputs + [_argument(*k) for k in op.keywords.items()], op.outputs)
        self.op = op
        names, arrays = [*op.inputs, *op.keywords], op.inputs + op.parameters
        self._lists = [i for i, each in enumerate(self.arguments) if each.type.endswith("[]")]
        self._options_of = picker([names.index(name) for name in op.options])
        self._arrays_of = picker([names.index(name) for name in arrays])
        #: Where each argument is, among the options followed by the arrays.
        self.places = [(op.options + arrays).index(name) for name in names]

    def split(self, arguments: tuple[Any, ...]) -> tuple[Options, tuple[Any, ...]]:
        for index in self._lists:
            if isinstance(arguments[index], list):
                arguments = (*arguments[:index], tuple(arguments[index]), *arguments[index + 1 :])
        return self._options_of(arguments), self._arrays_of(arguments)


def picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """`itemgetter`, which is several times as fast as a loop, but always giving a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def respelt(option: Any, kind: str, x: Any) -> Any:
    """A valid option for the input `x`, in the one spelling that the dispatcher takes."""
    if kind.endswith("[]"):
        if option is None:
            return x.shape[-1:]
        is_sequence = isinstance(option, (tuple, Sequence)) or getattr(option, "ndim", 0) > 0
        return list(option) if is_sequence else [option]
    if option is None:
        return None
    if kind.startswith("ScalarType"):
        return requested_dtype(option)
    if kind == "bool":
        return bool(option)
    return float(option) if kind.startswith("float") else option


def _returns(types: list[str]) -> str:
    return types[0] if len(types) == 1 else f"({', '.join(types)})"


def _argument(name: str, keyword: Keyword) -> SchemaArgument:
    if name == "normalized_shape":
        return SchemaArgument(name, "SymInt[]")
    kind, default, is_required = keyword
    is_optional = kind == "dtype" or (default is None and not is_required)
    return SchemaArgument(name, _TYPES.get(kind, kind) + "?" * is_optional, default, is_required)


OP_SCHEMAS = {
    name: OpSchema(name, op)
    # The transpose of the matrix that `hadamard` applies for the same arguments is its gradient.
    for name, op in (OPS | {"hadamard_transposed": OPS["hadamard"]}).items()
}
# `up` is given after SwiGLU or GeGLU. `ops/descriptions.py` explains the last two.
_FUSED = [
    SchemaArgument("x", "Tensor"),
    SchemaArgument("up", "Tensor?"),
    SchemaArgument("parameters", "Tensor[]"),
    SchemaArgument("stages", "str"),
]
# `product.py` explains these.
_LINEAR = [
    *(SchemaArgument(name, "Tensor") for name in ("x", "codes", "group_scales", "row_scales")),
    *(SchemaArgument(name, "Tensor?") for name in ("signs", "bias")),
    *(SchemaArgument(name, "int") for name in ("bits", "width")),
    SchemaArgument("block", "int?"),
]
SCHEMAS: dict[str, Schema] = {
    **OP_SCHEMAS,
    "fused": Schema("fused", _FUSED, ["out"]),
    # A pipeline that ends in Quantize.
    "fused_quantize": Schema("fused_quantize", _FUSED, ["values", "scales"]),
    "linear": Schema("linear", _LINEAR, ["out"]),
}
