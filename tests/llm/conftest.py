import pytest
from safetensors.numpy import load_file, save_file

from spinkernels import llm
from tests.llm.folders import SPECIAL, save_model


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny Llama with a byte-level tokenizer. Copy it before changing it."""
    path = save_model(tmp_path_factory.mktemp("checkpoint")) / "model.safetensors"
    weights = load_file(path)
    # The compressed model differs between CPUs, and on none may it end an answer by chance.
    weights["lm_head.weight"][SPECIAL.index("</s>")] = 0
    save_file(weights, path, {"format": "pt"})
    return path.parent


@pytest.fixture(scope="session")
def compressed(tmp_path_factory, checkpoint):
    folder = tmp_path_factory.mktemp("compressed") / "model"
    llm.compress(checkpoint, folder)
    return folder


@pytest.fixture(scope="session")
def model(compressed):
    return llm.load(compressed)


@pytest.fixture
def threads_for_any_job(threads_for_any_job, monkeypatch):
    """The layers get as many as a test asks for, however few CPUs there are."""
    monkeypatch.setattr("spinkernels.llm.model._MOST_THREADS", 1024)
