"""The binding, built by its own CMake file and loaded into the real ExecuTorch runtime."""

import contextlib
import pickle
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import spinkernels as sk
import spinkernels.torch
from spinkernels.export import export_kernel
from spinkernels.export.bundle import plan_functions
from spinkernels.export.executorch import OPERATORS, stages_argument
from spinkernels.torch.chains import describe
from spinkernels.torch.schemas import SCHEMAS
from tests.export import programs
from tests.export.native import HOST, run
from tests.support import ROOT

INVALID_ARGUMENT = "0x12"
SIGNS = np.random.default_rng(0).choice([-1, 1], 96)
BASE = -sk.hadamard_matrix(12)
WEIGHT = torch.linspace(0.5, 2, 96)
FEED_FORWARD = sk.fuse(sk.SwiGLU(), sk.Hadamard(signs=SIGNS), sk.Quantize(bits=4, group=32))
NORMALISE = sk.fuse(sk.RMSNorm(weight=WEIGHT), sk.Hadamard(block=32))
BYTES = sk.quantize_weight(np.sin(np.arange(480.0)).reshape(5, 96), 8, rotate=False)
PASSED = {"runtime_parameters": ["weight"]}

EXPORTS = {
    "fht": ("hadamard", [128, 448], {"convention": "executorch", "dtype": ["float32", "float16"]}),
    "forward": ("hadamard", 96, {"signs": SIGNS}),
    "integers": ("hadamard_int16", 96, {}),
    "gated": ("glu", 96, {"out_dtype": "bfloat16"}),
    "swish": ("swiglu", 96, {}),
    "gelu": ("geglu", 96, {"approximate": "tanh"}),
    "layer": ("layer_norm", 96, PASSED),
    "statistics": ("native_layer_norm", (3, 96), {"normalized_shape": (3, 96), "eps": 0.1}),
    "rms": ("rms_norm", 96, PASSED),
    "matrix": ("transpose", 96, {}),
    "matrices": ("transpose", (3, 96), {}),
    "narrow": ("quantize", 96, {"bits": 4, "group": 32}),
    "widen": ("dequantize", 96, {"bits": 4, "group": 32}),
    "rounded": ("fake_quantize", 96, {"bits": 4, "group": 32}),
    "feed_forward": (FEED_FORWARD, 96, {}),
    "online": ("swiglu+hadamard", 96, {}),
    "normalise": (NORMALISE, 96, PASSED),
    "bytes": ("linear", 96, {"weight": BYTES, "runtime_parameters": ["weight", "bias"]}),
    "backward": ("hadamard", 96, {"inverse": True, "scale": 0.3, "base": BASE, "block": 48}),
}


def every_operator(x, up, integers):
    q, fused = sk.quantize(x, 4, group=32), FEED_FORWARD(x, up)
    return (
        sk.hadamard(x, signs=torch.tensor(SIGNS.tolist())),
        sk.hadamard(x, 2, inverse=True, scale=0.3, base=torch.tensor(BASE.tolist()), block=48),
        sk.hadamard_int16(integers),
        sk.glu(x, dtype=torch.bfloat16).float(),
        sk.swiglu(x, up),
        sk.geglu(x, up, approximate="tanh"),
        sk.layer_norm(x, weight=WEIGHT),
        *sk.native_layer_norm(x, (3, 96), eps=0.1),
        sk.rms_norm(x, WEIGHT),
        sk.t_copy(x.reshape(-1, 96)),
        sk.transpose_copy(x, -1, 1),
        sk.permute_copy(x, (0, 2, 1)),
        *(q.values, q.scales, sk.dequantize(q)),
        sk.fake_quantize(x, 4, group=32),
        *(fused.values, fused.scales),
        NORMALISE(x),
        # As `rotate` spells R4.
        sk.fuse(sk.SwiGLU(), sk.Hadamard(block=96))(x, up),
        sk.hadamard(x, signs=torch.tensor(SIGNS.tolist()), block=96),
        sk.linear(x, BYTES, WEIGHT[:5]),
    )


def manuals_example(directory):
    """Run it for this machine, and return its variables."""
    page = (ROOT / "docs" / "deploying.md").read_text().partition("\n## ExecuTorch")[2]
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    code = code.replace('"aarch64-linux-android", cpu="dotprod"', repr(HOST))
    names = {"sk": sk, "export_kernel": export_kernel, "__name__": __name__}
    with contextlib.chdir(directory):
        exec(code.replace('"kernels"', '"."'), names)
    return names


def quantised_and_exact(manual, x):
    gate, up, down = manual["floats"]
    return manual["block"](x), (torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each program's outputs or error, and what eager PyTorch gives."""
    directory = tmp_path_factory.mktemp("executorch")
    for name, (stages, size, options) in EXPORTS.items():
        where = {"target": HOST, "name": name, "directory": directory}
        export_kernel(stages, size=size, executorch=True, **where, **options)
    torch.manual_seed(0)
    sk.torch.register_executorch_op()
    x, block = torch.randn(2, 3, 96), programs.FeedForward(32, 448)
    manual = manuals_example(directory)
    names = ["up", "down", "gate"]
    library = programs.build_library(directory, [*EXPORTS, *names])

    fht, rows = torch.ops.llama.fast_hadamard_transform, torch.export.Dim("rows", max=64)
    channels_last = torch.randn(1, 3, 2, 128).to(memory_format=torch.channels_last)
    requests = {
        "block": (block, [torch.randn(2, 5, 32)]),
        "seed": (
            sk.torch.Linear(sk.quantize_weight(torch.ones(448, 64), seed=1)),
            [torch.ones(64)],
        ),
        "half": (fht, [torch.randn(3, 128).half()]),
        "every": (every_operator, [x, torch.randn_like(x), (x * 999).short()]),
        "size": (fht, [torch.randn(3, 256)]),
        "dtype": (fht, [torch.randn(3, 128).double()]),
        "layout": (fht, [channels_last]),
        "option": (lambda x: sk.geglu(x, x), [x]),
        "signs": (lambda x: sk.hadamard(x, signs=torch.tensor((-SIGNS).tolist())), [x]),
        "chain": (sk.fuse(sk.RMSNorm(weight=WEIGHT), sk.Hadamard()), [x]),
    }
    calls = {name: (programs.lowered(*request), request[1]) for name, request in requests.items()}
    dynamic = programs.lowered(fht, [torch.randn(8, 128)], [{0: rows}])
    calls["dynamic"] = dynamic, [torch.randn(3, 128)]
    requests["dynamic"] = fht, calls["dynamic"][1]
    for tokens in (1, 40):
        inputs = [torch.randn(tokens, 64)]
        calls[f"{tokens} tokens"] = (directory / "block.pte").read_bytes(), inputs
        requests[f"{tokens} tokens"] = partial(quantised_and_exact, manual), inputs

    # A fresh process, since ExecuTorch's own kernel must not have been registered in it.
    (directory / "calls").write_bytes(pickle.dumps(calls))
    run(
        sys.executable, Path(programs.__file__).with_name("runner.py"), library, directory, cwd=ROOT
    )
    results = pickle.loads((directory / "results").read_bytes())
    with torch.no_grad():
        return {name: (results[name], f(*inputs)) for name, (f, inputs) in requests.items()}


def test_a_spinquant_feed_forward_block_matches_eager_pytorch(outcomes):
    (got,), expected = outcomes["block"]
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_whole_quantised_block_runs_on_our_kernels(outcomes, tokens):
    (got,), (eager, unquantised) = outcomes[f"{tokens} tokens"]
    # A last bit that differs between targets can round an activation the other way.
    assert (got - eager).norm() < 0.002 * eager.norm()
    assert (got - unquantised).norm() < 0.2 * unquantised.norm()


@pytest.mark.parametrize("name", ["half", "dynamic"])
def test_other_listed_sizes_and_dtypes_and_a_changing_batch(outcomes, name):
    (got,), expected = outcomes[name]
    torch.testing.assert_close(got, expected)


def test_every_spinkernels_operator(outcomes):
    torch.testing.assert_close(*map(list, outcomes["every"]))


@pytest.mark.parametrize("name", ["size", "dtype", "layout", "option", "signs", "chain", "seed"])
def test_what_was_not_exported_is_an_invalid_argument(outcomes, name):
    assert INVALID_ARGUMENT in outcomes[name][0]


def test_beside_executorchs_own_kernel_ours_takes_only_its_sizes(tmp_path):
    where = {"size": 128, "target": HOST, "name": "fht", "directory": tmp_path}
    export_kernel("hadamard", executorch="llama", **where)
    # Only the object and the header change, so its results show which kernel ran.
    export_kernel("hadamard", scale=-(128**-0.5), **where)
    library = programs.build_library(
        tmp_path, ["fht"], options=["-DSPINKERNELS_BESIDE_CUSTOM_OPS=ON"]
    )
    sk.torch.register_executorch_op()
    inputs = {-1: torch.randn(2, 3, 128), 1: torch.randn(3, 256)}
    fht = torch.ops.llama.fast_hadamard_transform
    calls = {sign: (programs.lowered(fht, [x]), [x]) for sign, x in inputs.items()}
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    runner = Path(programs.__file__).with_name("runner.py")
    run(sys.executable, runner, library, tmp_path, "beside", cwd=ROOT)
    results = pickle.loads((tmp_path / "results").read_bytes())
    for sign, x in inputs.items():
        torch.testing.assert_close(results[sign], [sign * sk.hadamard(x)])


def test_the_binding_knows_the_schemas():
    for name in SCHEMAS.keys() - {"hadamard_transposed"}:
        schema = torch._C.parse_schema(SCHEMAS[name].out)
        assert OPERATORS[f"spinkernels::{name}.out"].split() == [a.name for a in schema.arguments]


def test_the_binding_describes_a_chain_as_programs_do():
    pipeline = sk.fuse(
        sk.GLU(dtype="float16"),
        sk.LayerNorm(normalized_shape=(96,), bias=WEIGHT, eps=0.5),
        sk.Hadamard(signs=SIGNS, base=BASE, scale=2, inverse=True),
        sk.RMSNorm(weight=WEIGHT),
        sk.Quantize(group=8),
    )
    (function,) = plan_functions(pipeline, 192, "float32", "chain", ["bias"])
    passed = plan_functions(pipeline, 192, "float32", "chain", ["weight", "bias"])[0]
    assert stages_argument(passed) == describe(pipeline) != stages_argument(function)


@pytest.mark.parametrize(
    ("size", "options", "operator"),
    [
        (64, {}, "llama::fast_hadamard_transform.out"),
        (448, {"convention": "executorch"}, "llama::fast_hadamard_transform.out"),
        (448, {}, "spinkernels::hadamard.out"),
        (64, {"scale": 1}, "spinkernels::hadamard.out"),
        (64, {"executorch": "spinkernels"}, "spinkernels::hadamard.out"),
    ],
)
def test_llama_is_registered_only_where_it_computes_the_same(tmp_path, size, options, operator):
    where = {"target": "aarch64-linux-android", "name": "k", "directory": tmp_path}
    paths = export_kernel("hadamard", size=size, **where, **{"executorch": True, **options})
    assert [path.name for path in paths] == ["k.o", "k.h", "k_executorch.cpp", "k.cmake"]
    assert f'name = "{operator}"' in paths[2].read_text()
