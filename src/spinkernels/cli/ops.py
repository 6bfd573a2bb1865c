"""The ops as the command line spells them: their names, their options, and chains of them."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from ..files.formats import read_array
from ..matrices.conventions import CONVENTIONS
from ..ops.checks import FLOAT_DTYPES
from ..ops.stages import GLU, GeGLU, Hadamard, LayerNorm, Quantize, RMSNorm, Stage, SwiGLU

_LAYER_NORM_OPTIONS = ("normalized_shape", "weight", "bias", "eps")
#: The options that each op takes, named as the keywords of its function.
OPS = {
    "hadamard": ("axis", "convention", "inverse", "scale", "signs", "block", "base"),
    "hadamard-int16": ("axis", "convention"),
    "glu": ("axis", "dtype"),
    "swiglu": (),
    "geglu": ("approximate",),
    "layer-norm": _LAYER_NORM_OPTIONS,
    "native-layer-norm": _LAYER_NORM_OPTIONS,
    "rms-norm": ("weight", "eps"),
    "transpose": ("axes",),
    "permute": ("axes",),
    "quantize": ("bits", "group"),
    "dequantize": ("dtype",),
}
#: The ops that can be chained.
STAGES: dict[str, type[Stage]] = {
    "hadamard": Hadamard,
    "glu": GLU,
    "swiglu": SwiGLU,
    "geglu": GeGLU,
    "layer-norm": LayerNorm,
    "rms-norm": RMSNorm,
    "quantize": Quantize,
}
CHAIN_HELP = (
    f"one of {', '.join(OPS)}; or a fused chain such as swiglu+hadamard+quantize. "
    "An option goes to each op that takes it, and hadamard:block=64:inverse gives one op its own"
)


class Op(NamedTuple):
    name: str
    #: Only the options that were given, so that the defaults are the library's.
    options: dict[str, Any]


class _Option(NamedTuple):
    #: None for a flag.
    parse: Callable[[str], Any] | None
    metavar: str
    help: str


def _integers(text: str) -> tuple[int, ...]:
    return tuple(int(word) for word in text.replace(",", " ").split())


def _vector(reference: str) -> Any:
    return read_array(reference, vector=True)


_OPTIONS = {
    "axis": _Option(int, "N", "the axis to work along (default: the last)"),
    "convention": _Option(str, "NAME", f"the matrices and scale: {', '.join(CONVENTIONS)}"),
    "inverse": _Option(None, "", "undo the transform that has the same other options"),
    "scale": _Option(float, "X", "the factor in front of the matrix"),
    "signs": _Option(_vector, "FILE[:TENSOR]", "a vector of 1 and -1, as long as the axis"),
    "block": _Option(int, "N", "transform each run of N elements on its own"),
    "base": _Option(read_array, "FILE[:TENSOR]", "your own base matrix"),
    "approximate": _Option(str, "NAME", "the form of GELU: none (default) or tanh"),
    "normalized_shape": _Option(_integers, "N,N", "the trailing sizes (default: the last)"),
    "weight": _Option(_vector, "FILE[:TENSOR]", "the factor after normalising"),
    "bias": _Option(_vector, "FILE[:TENSOR]", "the term added last"),
    "eps": _Option(float, "X", "added to the variance (default: 1e-5, or 1e-6 for rms-norm)"),
    "axes": _Option(_integers, "N,N", "the two to swap (default: the last two), or the new order"),
    "bits": _Option(int, "N", "16, 8 (default) or 4"),
    "group": _Option(int, "N", "the elements that share a scale (default: a row)"),
    "dtype": _Option(str, "NAME", f"the result's type: {', '.join(FLOAT_DTYPES)}"),
}
# Keeps these options apart from a command's own, which may have the same names.
_DESTINATION = "op_{}"


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def add_op_options(parser: argparse.ArgumentParser, *, omit: Collection[str] = ()) -> None:
    """Add the options of every op, apart from those that `omit` names."""
    group = parser.add_argument_group("options of the ops")
    for name, option in _OPTIONS.items():
        if name in omit:
            continue
        form: dict[str, Any] = {"metavar": option.metavar}
        if option.parse is None:
            form = {"action": "store_const", "const": ""}
        elif option.parse is _integers:
            form["nargs"] = "+"
        takers = ", ".join(op for op, options in OPS.items() if name in options)
        group.add_argument(
            _flag(name), dest=_DESTINATION.format(name), help=f"{takers}: {option.help}", **form
        )


def _value(name: str, given: str | list[str]) -> Any:
    option, text = _OPTIONS[name], given if isinstance(given, str) else ",".join(given)
    if option.parse is None:
        if text:
            raise ValueError(f"{_flag(name)} takes no value, but got {text!r}")
        return True
    try:
        return option.parse(text)
    except ValueError as error:
        raise ValueError(f"{_flag(name)}: {error}") from None


def _parse_op(text: str, offered: Collection[str]) -> Op:
    # A colon that no option follows is part of a value, as in FILE:TENSOR.
    any_option = "|".join(name.replace("_", "[-_]") for name in _OPTIONS)
    spelling, *settings = re.split(rf":(?=(?:{any_option})=|inverse(?::|$))", text.strip())
    name = spelling.lower().replace("_", "-").removesuffix("-copy")
    if name not in OPS:
        raise ValueError(f"{spelling!r} is not an op; the ops are {', '.join(OPS)}")
    options = {}
    for setting in settings:
        key, _, value = setting.partition("=")
        option = key.replace("-", "_")
        if option not in OPS[name] or option not in offered:
            raise ValueError(f"{name} takes no option {key!r}")
        options[option] = _value(option, value)
    return Op(name, options)


def parse_ops(chain: str, arguments: argparse.Namespace) -> list[Op]:
    """The ops of a chain, each with the options from `add_op_options` that it takes."""
    offered = {
        name: getattr(arguments, _DESTINATION.format(name))
        for name in _OPTIONS
        if hasattr(arguments, _DESTINATION.format(name))
    }
    # The plus of an exponent, as in scale=1e+3, joins nothing.
    ops = [_parse_op(text, offered) for text in re.split(r"\+(?!\d)", chain)]
    for name, given in offered.items():
        if given is None:
            continue
        takers = [op for op in ops if name in OPS[op.name]]
        if not takers:
            others = ", ".join(op for op, options in OPS.items() if name in options)
            raise ValueError(f"{_flag(name)} is not an option of {chain}; it is for {others}")
        value = _value(name, given)
        for op in takers:
            op.options.setdefault(name, value)
    return ops


def stages_of(ops: Sequence[Op]) -> list[Stage]:
    """The stages to pass to `fuse`."""
    stages = []
    for name, options in ops:
        if name not in STAGES:
            raise ValueError(f"{name} cannot be fused; a chain is made of {', '.join(STAGES)}")
        keywords = dict(options)
        if keywords.pop("axis", -1) != -1:
            raise ValueError("a fused chain works along the last axis; leave --axis out")
        stages.append(STAGES[name](**keywords))
    return stages
