"""The public interface as a flat mapping of facts, so that a release can be compared with today."""

import argparse
import importlib
import inspect
import re

import torch

import spinkernels as sk
from spinkernels import cli
from spinkernels.export.bundle import plan_functions
from spinkernels.export.header import header
from spinkernels.export.targets import export_target

_MODULES = ["", ".reference", ".export", ".models", ".torch", ".torch.fast_hadamard_transform"]
_COMMANDS = ["demo", "info", "run", "rotate", "export"]
_OPERATORS = [
    *["hadamard", "hadamard_transposed", "hadamard_int16", "glu", "swiglu", "geglu", "layer_norm"],
    *["native_layer_norm", "rms_norm", "transpose_copy", "t_copy", "permute_copy", "quantize"],
    *["dequantize", "fused", "fused_quantize"],
]
# What is exported, its dtypes, and its options.
_EXPORTS = [
    ("hadamard", ["float16", "bfloat16", "float32", "float64", "complex64"], {}),
    ("hadamard_int16", "int16", {}),
    ("glu", "float32", {"out_dtype": "float16"}),
    *((op, "float32", {}) for op in ("swiglu", "geglu", "layer_norm", "transpose")),
    ("permute", "uint8", {"axes": (0, 1)}),
    ("native_layer_norm", "float16", {"runtime": ["weight", "bias"]}),
    ("rms_norm", "float32", {"runtime": ["weight"]}),
    *((op, "float32", {"bits": bits}) for op in ("quantize", "dequantize") for bits in (16, 8, 4)),
    ("swiglu+hadamard+quantize", "float32", {}),
    ("glu+rms_norm+layer_norm", "float32", {"runtime": ["weight", "bias"]}),
]
#: A new argument that is marked so would break an old caller.
REQUIRED = "required"


def _public(module):
    defined = (n for n, v in vars(module).items() if getattr(v, "__module__", 0) == module.__name__)
    return getattr(module, "__all__", None) or [n for n in defined if not n.startswith("_")]


def _arguments(owner, function):
    yield owner, "callable"
    for position, argument in enumerate(inspect.signature(function).parameters.values()):
        place = position if argument.kind is argument.POSITIONAL_OR_KEYWORD else argument.kind.name
        is_variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        has_default = is_variadic or argument.default is not argument.empty
        default = "any number" if is_variadic else f"default {argument.default!r}"
        yield f"{owner} | {argument.name}", f"{place}, {default if has_default else REQUIRED}"


def _python():
    for suffix in _MODULES:
        module = importlib.import_module(f"spinkernels{suffix}")
        for name in _public(module):
            value, owner = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value):
                yield from _arguments(owner, value)
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if inspect.isfunction(method) and (member == "__call__" or member[0] != "_"):
                    yield from _arguments(f"{owner}.{member}", method)
    yield "spinkernels.Pipeline.stages", repr(sk.fuse(sk.GLU(), sk.Hadamard(block=2)).stages)


def _flags():
    for command in _COMMANDS:
        actions = cli._parser(command)._actions
        (commands,) = (a for a in actions if isinstance(a, argparse._SubParsersAction))
        owner = f"spinkernels {command}"
        yield owner, "command"
        actions = commands.choices[command]._actions
        positionals = [action for action in actions if not action.option_strings]
        for action in actions:
            need = REQUIRED if action.required else f"default {action.default!r}"
            for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
                yield f"{owner} | {flag}", f"nargs {action.nargs}, {need}"
                for choice in action.choices or ():
                    yield f"{owner} | {flag} {choice}", "choice"


def _operators():
    for name in _OPERATORS:
        for overload in ("default", "out"):
            schema = getattr(getattr(torch.ops.spinkernels, name), overload)._schema
            owner = f"torch.ops.spinkernels.{name}.{overload}"
            yield owner, f"{len(schema.returns)} results"
            for position, argument in enumerate(schema.arguments):
                place = "keyword" if argument.kwarg_only else position
                has_default = argument.has_default_value()
                need = f"default {argument.default_value!r}" if has_default else REQUIRED
                yield f"{owner} | {argument.name}", f"{place}, {argument.real_type}, {need}"


def _c_declarations():
    target = export_target("aarch64-linux-gnu", None)
    for stages, dtype, given in _EXPORTS:
        options = {name: value for name, value in given.items() if name != "runtime"}
        functions = plan_functions(stages, 64, dtype, "f", given.get("runtime", ()), None, options)
        text = header("f", target, functions, {function.name: 0 for function in functions})
        declared = re.findall(r"^(int .*;|#define \w+_BYTES)", text, re.MULTILINE)
        yield f"C: {stages} {given}", " ".join(declared)
    for number, meaning in re.findall(r"^ \*   (\d)  (\w+ \w+|\w+)", text, re.MULTILINE):
        yield f"C: status {number}", meaning


def surface():
    """A key with " | " is an argument of the key before that."""
    return dict([*_python(), *_flags(), *_operators(), *_c_declarations()])


def _is_now_optional(was, now):
    return was.endswith(REQUIRED) and now.startswith(was.removesuffix(REQUIRED) + "default ")


def breaks(released, today):
    """What would stop a program that was written against `released`."""
    changed = [
        f"{key}: was {fact}, is {today.get(key, 'gone')}"
        for key, fact in released.items()
        if today.get(key) != fact and not _is_now_optional(fact, today.get(key, ""))
    ]
    demanded = [
        f"{key}: is new and {REQUIRED}"
        for key, fact in today.items()
        if key not in released and key.split(" | ")[0] in released and fact.endswith(REQUIRED)
    ]
    return changed + demanded
