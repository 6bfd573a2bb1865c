"""`save` and `load` of quantised weights."""

import errno
import os

import numpy as np
import pytest
import safetensors.numpy

import spinkernels as sk
from tests.mutations import mutated
from tests.support import assert_same_bits


@pytest.fixture
def saved(tmp_path, rng):
    tensors = {
        "four": sk.quantize_weight(rng.standard_normal((5, 70)), seed=9),
        "eight": sk.quantize_weight(rng.standard_normal((17, 64)), 8, rotate=False),
        "bias": rng.standard_normal(5),
    }
    sk.save(tmp_path / "w.safetensors", tensors)
    return tmp_path / "w.safetensors", tensors


def test_a_round_trip(saved):
    path, tensors = saved
    loaded = sk.load(str(path))
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert type(loaded[name]) is type(tensor)
        assert_same_bits(np.asarray(loaded[name]), np.asarray(tensor))
    assert_same_bits(safetensors.numpy.load_file(path)["four.codes"], tensors["four"].packed.codes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'version\\": 1', b'version\\": 2', "version 2.*upgrade spinkernels"),
        (b'seed\\": 9', b'seed\\": 8', "'four'.*checksum"),
        (b"[5, 70]", b"[6, 70]", "row_scales are float32 of shape"),
        (b'bits\\": 4', b'bits\\": 3', "description is damaged"),
        (b"four.codes", b"four.coded", "is missing"),
    ],
)
def test_a_damaged_or_newer_file(saved, old, new, message):
    path, _ = saved
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=message):
        sk.load(path)


def test_a_mutated_file_gives_an_error_or_the_same_weights(saved, rng):
    path, tensors = saved
    original, refused = path.read_bytes(), 0
    for _ in range(1500):
        path.write_bytes(mutated(original, rng))
        try:
            loaded = sk.load(path)
        except ValueError:
            refused += 1
            continue
        for name, value in loaded.items():
            if isinstance(value, sk.QuantizedWeight):
                assert_same_bits(sk.dequantize(value), sk.dequantize(tensors[name]))
    assert refused > 1200


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    path, tensors = saved
    before = path.read_bytes()
    for bad, kind, message in [
        (tensors["four"], TypeError, "must be like"),
        ({1: tensors["four"]}, TypeError, "name must be a string"),
        ({**tensors, "four.codes": [1]}, ValueError, "two tensors"),
        ({"text": np.array(["a"])}, ValueError, "cannot hold"),
    ]:
        with pytest.raises(kind, match=message):
            sk.save(path, bad)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        sk.save(path, tensors)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
