"""One record for each op. The command line, files, Dask, export and torch all work from it."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ..runtime.plan import Problem, Spec
from .arrays import Array, as_array, spec_of
from .operation import Operation, Options

#: Under torch, the sizes can be symbolic.
Shape: TypeAlias = Sequence[Any]
Kind: TypeAlias = Literal["int", "float", "bool", "str", "ints", "dtype", "array"]

#: By the name of the function.
OPS: dict[str, "Op"] = {}


class Keyword(NamedTuple):
    """An argument that is the same for every row."""

    kind: Kind
    #: None where it is required.
    default: Any
    is_required: bool


@dataclass(frozen=True, eq=False)
class Op:
    """Making one adds it to `OPS`. The defaults suit an op that maps each row to a row like it.

    The signature of `function` starts with the inputs that hold rows. The rest, apart from `out`,
    are its keywords. Those that `operation` has as optional inputs are its parameters, and the
    others are its options, which the planner takes in the same order.

    The rules `axes` and `grain` are passed every keyword by name, and `shapes` every option.
    """

    function: Callable[..., Any]
    operation: Operation
    #: A sentence for C headers.
    formula: str
    outputs: tuple[str, ...] = ("out",)
    #: The axes that it works along. It can be cut anywhere along the others.
    axes: Callable[..., Sequence[int]] = lambda axis=-1, **_: [axis]
    #: Along `axes` it can be cut at multiples of this, or not at all if that is None.
    grain: Callable[..., int | None] = lambda **_: None
    #: Those of the outputs, from that of the first input, or None if it is the same. The call has
    #: been checked.
    shapes: Callable[..., list[Shape]] | None = None
    #: For a transpose, the new order of the axes, from the rank and the options. It
    #: takes the place of the three rules above.
    order: Callable[..., list[int]] | None = None
    #: The arrays that hold ±1, and so are never learned, each with the check of its entries.
    entry_checks: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @property
    def name(self) -> str:
        return self.function.__name__.removeprefix("_")

    @cached_property
    def inputs(self) -> list[str]:
        """The arguments that hold rows."""
        count = len(self.operation.input_names) - len(self.parameters)
        return list(inspect.signature(self.function).parameters)[:count]

    @cached_property
    def parameters(self) -> list[str]:
        return [name[:-1] for name in self.operation.input_names if name.endswith("?")]

    @cached_property
    def options(self) -> list[str]:
        return [name for name in self.keywords if name not in self.parameters]

    @cached_property
    def keywords(self) -> dict[str, Keyword]:
        arguments = list(inspect.signature(self.function).parameters.values())[len(self.inputs) :]
        return {a.name: _keyword(a) for a in arguments if a.name != "out"}

    @property
    def defaults(self) -> dict[str, Any]:
        return {name: keyword.default for name, keyword in self.keywords.items()}

    def bind(self, **given: Any) -> "BoundOp":
        """It checks the entries of arrays. The planner checks the rest."""
        keywords = self.defaults | given
        for name, check in self.entry_checks.items():
            if keywords[name] is not None:
                keywords[name] = check(keywords[name])
        return BoundOp(
            self.operation,
            tuple(keywords[name] for name in self.options),
            tuple(keywords[name] for name in self.parameters),
        )


@dataclass(frozen=True, eq=False)
class BoundOp:
    """An op or a pipeline with all its keywords, which now needs only rows."""

    operation: Operation
    options: Options
    parameters: tuple[Any, ...]

    def problem(self, *inputs: Spec) -> Problem:
        arrays = (p if p is None else as_array(p, "a parameter") for p in self.parameters)
        specs = (None if array is None else spec_of(array) for array in arrays)
        return self.operation.planner(*inputs, *specs, *self.options)

    def __call__(self, *inputs: Array) -> Any:
        """The result, or a tuple where there are several."""
        return self.operation.call(self.options, None, *inputs, *self.parameters)


def _keyword(argument: inspect.Parameter) -> Keyword:
    is_required, annotation = argument.default is argument.empty, argument.annotation
    choices = get_args(annotation) if isinstance(annotation, types.UnionType) else [annotation]
    kind: Kind
    if annotation is Any:
        kind = "dtype" if argument.name == "dtype" else "array"
    else:
        kind = "ints" if Sequence[int] in choices else choices[0].__name__
    return Keyword(kind, None if is_required else argument.default, is_required)


def ops_by_short_name() -> dict[str, Op]:
    """As `run` and `export` name them. There a transpose takes `axes`, which covers `t_copy`."""
    return {name.removesuffix("_copy"): OPS[name] for name in sorted(OPS) if name != "t_copy"}
