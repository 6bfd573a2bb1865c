"""Programs and files that date from release 0.1.0 keep working."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch

import spinkernels as sk
from spinkernels import reference
from spinkernels.cli import main
from spinkernels.models import load, rotate
from spinkernels.torch.chains import describe
from tests.released import samples
from tests.released.samples import BIAS, DATA, SIGNS, UP, WEIGHT, X
from tests.released.surface import breaks, surface
from tests.support import unpacked

_GATED = reference.rms_norm(reference.swiglu(X, UP), WEIGHT, 0.25)
_HALVED = reference.layer_norm(reference.glu(np.hstack([X, UP])), WEIGHT, BIAS, 0.5)
_INVERSE = {"convention": "spinquant", "inverse": True, "scale": 0.5, "signs": SIGNS, "block": 12}
# The inputs, the weights and biases, and the result.
CALLS = {
    "swiglu": ([X, UP], [WEIGHT], reference.hadamard(_GATED, **_INVERSE)),
    "glu": (
        [np.hstack([X, UP])],
        [WEIGHT, BIAS],
        reference.hadamard(_HALVED, base=sk.hadamard_matrix(12)[::-1]),
    ),
    "geglu": ([X, UP], [], reference.geglu(X, UP, approximate="tanh")),
}


def stored(name):
    return json.loads((DATA / name).read_text())


def assert_result(got, expected):
    if not isinstance(got, sk.Quantized):
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-13)
        return
    values, scales = reference.quantize(expected, 4, 8)
    assert (got.bits, got.group) == (4, 8)
    np.testing.assert_array_equal(unpacked(got), values)
    np.testing.assert_array_equal(got.scales, scales)


def test_nothing_in_the_interface_is_removed_or_changed():
    assert breaks(stored("interface.json"), surface()) == []


@pytest.mark.parametrize(
    ("today", "count"),
    [
        ({"f": "callable", "f | x": "0, required", "f | y": "1, default 2"}, 0),
        ({"f": "callable", "f | x": "0, required", "g": "callable", "g | x": "0, required"}, 0),
        ({"f": "callable", "f | x": "0, default 2"}, 0),
        ({"f": "callable"}, 1),
        ({"f": "callable", "f | x": "1, required"}, 1),
        ({"f": "callable", "f | x": "0, required", "f | y": "1, required"}, 1),
    ],
)
def test_only_optional_additions_pass(today, count):
    assert len(breaks({"f": "callable", "f | x": "0, required"}, today)) == count


@pytest.mark.parametrize("convention", samples.CONVENTIONS)
def test_every_length_keeps_its_matrix(convention):
    released, today = stored("matrices.json")[convention], samples.matrix_digests(convention)
    assert {length: today.get(length) for length in released} == released


@pytest.mark.parametrize("name", CALLS)
def test_a_pickled_pipeline_runs(name):
    inputs, _, expected = CALLS[name]
    pipeline = pickle.loads((DATA / "pipelines.pickle").read_bytes())[name]
    assert repr(pipeline) == repr(samples.pipelines()[name])
    assert_result(pipeline(*inputs), expected)


def test_a_pickled_quantized_opens():
    assert_result(pickle.loads((DATA / "quantized.pickle").read_bytes()), X)


@pytest.mark.parametrize("name", CALLS)
def test_an_exported_programs_description_runs(name):
    inputs, parameters, expected = CALLS[name]
    text = stored("descriptions.json")[name]
    # ExecuTorch's bindings compare the text itself.
    assert describe(samples.pipelines()[name]) == text
    x, up = [*map(torch.from_numpy, inputs), None][:2]
    arguments = x, up, list(map(torch.from_numpy, parameters)), text
    if name == "geglu":
        parts = torch.ops.spinkernels.fused_quantize(*arguments)
        assert_result(sk.Quantized(*(part.numpy() for part in parts), 4, 8), expected)
    else:
        assert_result(torch.ops.spinkernels.fused(*arguments).numpy(), expected)


@pytest.mark.parametrize("name", samples.QUANTISED)
def test_a_quantised_file_opens(name, tmp_path):
    out = tmp_path / "y.npy"
    assert main(["run", "dequantize", str(DATA / name), str(out), "--dtype", "float64"]) == 0
    expected = reference.dequantize(*reference.quantize(X, *samples.QUANTISED[name]))
    np.testing.assert_array_equal(np.load(out), expected)


def test_a_rotation_record_means_the_same(tmp_path):
    samples.wavy_model().save_pretrained(tmp_path)
    shutil.copy(DATA / "config.json", tmp_path)
    with np.load(DATA / "rotation.npz") as released, torch.no_grad():
        logits = load(tmp_path)(samples.TOKENS).logits
        np.testing.assert_allclose(logits, released["logits"], rtol=0, atol=1e-4)


def test_a_seed_gives_the_same_rotation():
    rows = samples.first_rows(rotate(samples.wavy_model(), seed=3))
    with np.load(DATA / "rotation.npz") as released:
        assert rows.keys() == released.keys() - {"logits"}
        for name, row in rows.items():
            np.testing.assert_allclose(row, released[name], rtol=0, atol=1e-5)
