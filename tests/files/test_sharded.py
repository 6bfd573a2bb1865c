import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.files.commands import attempt, refused, run

INDEX = "model.safetensors.index.json"
TENSORS = {name: np.arange(6.0).reshape(2, 3) + i for i, name in enumerate(["a", "../b", "c"])}
SHARDS = {"a": "one.safetensors", "../b": "two.safetensors", "c": "two.safetensors"}
OLD = {name: x.tolist() for name, x in TENSORS.items()}
NEW = {name: x.T.tolist() for name, x in TENSORS.items()}


def write_index(weight_map):
    index = {"metadata": {"total_size": 144, "total_parameters": 18}, "weight_map": weight_map}
    Path("in", INDEX).write_text(json.dumps(index))


@pytest.fixture(autouse=True)
def checkpoint(in_empty_folder):
    Path("in").mkdir()
    for shard in set(SHARDS.values()):
        tensors = {name: x for name, x in TENSORS.items() if SHARDS[name] == shard}
        save_file(tensors, f"in/{shard}", {"format": "pt"})
    write_index(SHARDS)


def load(index):
    places = json.loads(Path(index).read_text())["weight_map"]
    return {name: load_file(Path(index).parent / s)[name].tolist() for name, s in places.items()}


@pytest.mark.parametrize("source", ["in", f"in/{INDEX}"])
def test_to_a_new_folder(source):
    run("transpose", source, "out", "--tensor", "[ac]")
    assert load(f"out/{INDEX}") == NEW | {"../b": OLD["../b"]}
    assert sorted(os.listdir()) == ["in", "out"]
    assert sorted(os.listdir("out")) == sorted(os.listdir("in"))
    assert "already exists" in refused("transpose", source, "out")


def test_to_another_index_in_the_same_folder():
    run("transpose", "in", "in/t.safetensors.index.json")
    assert load("in/t.safetensors.index.json") == NEW
    assert load(f"in/{INDEX}") == OLD


def test_another_index_never_takes_the_shards_of_the_input():
    run("transpose", "in", "in/t.safetensors.index.json")
    os.rename("in/t.safetensors.index.json", "in/u.safetensors.index.json")
    assert "replace the input's" in refused(
        "transpose", "in/u.safetensors.index.json", "in/t.safetensors.index.json", "--force"
    )


def test_quantised_index_lists_the_parts_and_merges_into_one_file():
    run("quantize", "in", "q", "--bits", 16)
    index = json.loads(Path("q", INDEX).read_text())
    assert index["metadata"] == {"total_size": 3 * (12 + 8), "total_parameters": 18}
    assert index["weight_map"]["c.scales"] == "two.safetensors"
    run("dequantize", "q", "y.safetensors")
    for name, x in TENSORS.items():
        np.testing.assert_allclose(load_file("y.safetensors")[name], x, atol=2e-4)


def test_in_place_replaces_linked_shards_and_not_what_they_point_to():
    os.rename("in/one.safetensors", "blob")
    os.symlink("../blob", "in/one.safetensors")
    before = Path("blob").read_bytes()
    run("transpose", "in", "in", "--force")
    assert load(f"in/{INDEX}") == NEW
    assert Path("blob").read_bytes() == before
    assert sorted(os.listdir("in")) == [INDEX, "one.safetensors", "two.safetensors"]


def test_in_place_without_hard_links(monkeypatch):
    def unsupported(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", unsupported)
    run("transpose", "in", "in", "--force")
    assert load(f"in/{INDEX}") == NEW
    assert len(os.listdir("in")) == 3


def test_in_place_is_whole_wherever_it_stops(monkeypatch):
    """Each sync is a point between two steps. What it sees is what a kill there would leave."""
    shutil.copytree("in", "original")
    seen = []
    for stop_at in itertools.count():
        calls = itertools.count()

        def sync(_, stop_at=stop_at, calls=calls):
            seen.append(load(f"in/{INDEX}"))
            if next(calls) == stop_at:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "fsync", sync)
        status, _ = attempt("transpose", "in", "in", "--force")
        seen.append(load(f"in/{INDEX}"))
        assert not list(Path("in").glob("*.partial"))
        if seen[-1] == OLD:
            assert sorted(os.listdir("in")) == sorted(os.listdir("original"))
        if status == 0:
            break
        shutil.rmtree("in")
        shutil.copytree("original", "in")
    assert stop_at >= 8
    assert all(state in (OLD, NEW) for state in seen)


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../one.safetensors", "beside the index"),
        ("/one.safetensors", "beside the index"),
        ("..\\one.safetensors", "beside the index"),
        ("C:one.safetensors", "beside the index"),
        ("..", "beside the index"),
        ("gone.safetensors", "gone.safetensors: No such file"),
        ("two.safetensors", "does not hold it"),
        (3, "weight_map"),
    ],
)
def test_bad_index(shard, cause):
    write_index(SHARDS | {"a": shard})
    message = refused("transpose", "in", "out")
    assert INDEX in message
    assert cause in message


def test_failure_leaves_no_new_folder(monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    assert "out: No space left" in refused("transpose", "in", "out")


@pytest.mark.parametrize("name", ["index.fp16.json", "fp16.index.json"])
def test_a_variant(name):
    variant = f"model.safetensors.{name}"
    os.rename(f"in/{INDEX}", f"in/{variant}")
    run("transpose", "in", "out")
    run("transpose", f"in/{variant}", f"in/t.safetensors.{name}")
    assert load(f"out/{variant}") == load(f"in/t.safetensors.{name}") == NEW
    assert "name the file to read" in refused("transpose", "in", "again")


def test_a_folder_with_one_file():
    Path("hub").mkdir()
    save_file(TENSORS, "blob")
    os.symlink("../blob", "hub/model.safetensors")
    for out in ("out", "y.safetensors", "hub", "in"):
        run("transpose", "hub", out, "--force")
    assert os.listdir("in") == os.listdir("out") == ["model.safetensors"]
    for path in ("out/model.safetensors", "y.safetensors", "hub/model.safetensors"):
        assert {name: x.tolist() for name, x in load_file(path).items()} == NEW
    assert load_file("blob")["a"].tolist() == OLD["a"]


def test_a_lone_shard_is_not_taken_for_the_checkpoint():
    Path("part").mkdir()
    save_file(TENSORS, "part/model-00001-of-00002.safetensors")
    assert "no index" in refused("transpose", "part", "out")


def test_force_removes_the_old_shards_that_no_index_needs():
    Path("out").mkdir()
    for name in ("stale", "shared", "adapter"):
        save_file(TENSORS, f"out/{name}.safetensors")
    old = {"a": "stale.safetensors", "c": "shared.safetensors"}
    Path("out", INDEX).write_text(json.dumps({"weight_map": old}))
    other = {"weight_map": {"c": "shared.safetensors"}}
    Path("out/other.safetensors.index.json").write_text(json.dumps(other))
    run("transpose", "in", "out", "--force")
    assert load(f"out/{INDEX}") == NEW
    left = {path.stem for path in Path("out").glob("*.safetensors")}
    assert left == {"one", "two", "shared", "adapter"}
