"""The ops as the command line spells them: their names, their options, and chains of them."""

import argparse
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..files.formats import read_array
from ..files.store import read_weight
from ..matrices.conventions import CONVENTIONS, LARGEST_ORDER
from ..ops.checks import FLOAT_DTYPES
from ..ops.declarations import Keyword, Op, ops_by_short_name
from ..ops.stages import STAGES, Linear, Stage

OPS = {name.replace("_", "-"): op for name, op in ops_by_short_name().items()}
CHAIN_HELP = (
    f"one of {', '.join(OPS)}; or a fused chain such as swiglu+hadamard+quantize. "
    "An option goes to each op that takes it, and hadamard:block=64:inverse gives one op its own"
)


class Request(NamedTuple):
    """An op as the user asked for it."""

    name: str
    #: Only the options that were given, so that the defaults are the library's.
    options: dict[str, Any]


def _keywords(op: Op) -> dict[str, Keyword]:
    if op.order:
        return {"axes": Keyword("ints", None, is_required=False)}
    # A file records how its tensors are quantised.
    return {"dtype": op.keywords["dtype"]} if op.name == "dequantize" else op.keywords


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(word) for word in text.replace(",", " ").split())


#: The options that each op takes.
_Options: TypeAlias = Mapping[str, Collection[str]]
_TAKEN_BY = {name: _keywords(op) for name, op in OPS.items()}
_KINDS = {name: each.kind for keywords in _TAKEN_BY.values() for name, each in keywords.items()}
# How each kind of value is parsed, and shown in the help.
_FORMS: dict[str, tuple[Callable[[str], Any], dict[str, Any]]] = {
    "int": (int, {"metavar": "N"}),
    "float": (float, {"metavar": "X"}),
    "bool": (lambda _: True, {"action": "store_const", "const": ""}),
    "str": (str, {"metavar": "NAME"}),
    "dtype": (str, {"metavar": "NAME"}),
    "ints": (_integers, {"metavar": "N,N", "nargs": "+"}),
    "array": (lambda reference: read_array(reference, vector=True), {"metavar": "FILE[:TENSOR]"}),
}
_HELP = {
    "axis": "the axis to work along",
    "convention": f"the matrices and scale: {', '.join(CONVENTIONS)}",
    "inverse": "undo the transform that has the same other options",
    "scale": "the factor in front of the matrix",
    "signs": "a vector of 1 and -1, as long as the axis",
    "block": "transform each run of N elements on its own",
    "base": "your own base matrix",
    "approximate": "the form of GELU: none or tanh",
    "normalized_shape": "the trailing sizes (default: the last)",
    "weight": "the factor after normalising",
    "bias": "the term added last",
    "eps": "added to the variance",
    "axes": "the two to swap (default: the last two), or the new order",
    "bits": "16, 8 or 4",
    "group": "the elements that share a scale (default: a row)",
    "dtype": f"the result's type: {', '.join(FLOAT_DTYPES)}",
}
# Keeps these options apart from a command's own, which may have the same names.
_DESTINATION = "op_{}"


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _takers(option: str) -> list[str]:
    return [op for op, keywords in _TAKEN_BY.items() if option in keywords]


def _help(option: str) -> str:
    takers = _takers(option)
    text = f"{', '.join(takers)}: {_HELP.get(option, 'as in the Python function')}"
    defaults = {op: _TAKEN_BY[op][option].default for op in takers}
    are_alike = len(set(defaults.values())) == 1
    shown = [str(d) if are_alike else f"{d} for {op}" for op, d in defaults.items() if d]
    return f"{text} (default: {', '.join(dict.fromkeys(shown))})" if shown else text


def add_op_options(parser: argparse.ArgumentParser, *, omit: Collection[str] = ()) -> None:
    """Add the options of every op, apart from those that `omit` names."""
    group = parser.add_argument_group("options of the ops")
    for name, kind in _KINDS.items():
        if name not in omit:
            destination, form = _DESTINATION.format(name), _FORMS[kind][1]
            group.add_argument(_flag(name), dest=destination, help=_help(name), **form)


def _value(op: str, name: str, given: str | list[str]) -> Any:
    text = given if isinstance(given, str) else ",".join(given)
    if _KINDS[name] == "bool" and text:
        raise ValueError(f"{_flag(name)} takes no value, but got {text!r}")
    try:
        if (op, name) == ("linear", "weight"):
            return read_weight(text)
        if name == "base":
            return read_array(text, longest=LARGEST_ORDER)
        return _FORMS[_KINDS[name]][0](text)
    except ValueError as error:
        raise ValueError(f"{_flag(name)}: {error}") from None


def _parse_op(text: str, offered: Collection[str], taken_by: _Options) -> Request:
    # A colon that no option follows is part of a value, as in FILE:TENSOR.
    any_setting = "|".join(
        name.replace("_", "[-_]") + ("(?:[=:]|$)" if kind == "bool" else "=")
        for name, kind in _KINDS.items()
    )
    spelling, *settings = re.split(f":(?={any_setting})", text.strip())
    name = spelling.lower().replace("_", "-").removesuffix("-copy")
    if name not in taken_by:
        raise ValueError(f"{spelling!r} is not an op; the ops are {', '.join(taken_by)}")
    options = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        option = key.replace("-", "_")
        if option not in taken_by[name] or option not in offered:
            raise ValueError(f"{name} takes no option {key!r}")
        options[option] = _value(name, option, value)
    return Request(name, options)


def parse_ops(chain: str, arguments: argparse.Namespace, *, linear: bool = False) -> list[Request]:
    """The ops of a chain, each with the options from `add_op_options` that it takes.

    With `linear` that is an op too, and it keeps --weight and --bias from the norms.
    """
    taken_by: _Options = {**_TAKEN_BY, **({"linear": ("weight", "bias")} if linear else {})}
    offered = {
        name: getattr(arguments, _DESTINATION.format(name))
        for name in _KINDS
        if hasattr(arguments, _DESTINATION.format(name))
    }
    # The plus of an exponent, as in scale=1e+3, joins nothing.
    ops = [_parse_op(text, offered, taken_by) for text in re.split(r"\+(?!\d)", chain)]
    for name, given in offered.items():
        if given is None:
            continue
        takers = [op for op in ops if name in taken_by[op.name]]
        if not takers:
            others = ", ".join(_takers(name))
            raise ValueError(f"{_flag(name)} is not an option of {chain}; it is for {others}")
        takers = [op for op in takers if op.name == "linear"] or takers
        value = _value(takers[0].name, name, given)
        for op in takers:
            op.options.setdefault(name, value)
    return ops


def stages_of(ops: Sequence[Request]) -> list[Stage]:
    """The stages to pass to `fuse`."""
    stages = []
    for name, options in ops:
        kind = Linear if name == "linear" else STAGES.get(OPS[name].name)
        if kind is None:
            fusable = ", ".join(STAGES).replace("_", "-")
            raise ValueError(f"{name} cannot be fused; a chain is made of {fusable}")
        keywords = dict(options)
        if keywords.pop("axis", -1) != -1:
            raise ValueError("a fused chain works along the last axis; leave --axis out")
        stages.append(kind(**keywords))
    return stages
