"""A model's kernels are kept from one process to the next."""

import os
import sys

import pytest

from spinkernels import llm
from spinkernels.runtime import kept_code
from tests.support import run_python

LOGITS = """
    import spinkernels as sk
    from spinkernels import llm
    sk.set_num_threads(2)
    model = llm.load({source!r}, kv_bits={kv_bits})
    cache = model.new_cache()
    for ids in range(50), range(4), [7]:
        print(model.logits(ids, cache).tobytes().hex())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="its cache folder does not follow HOME")
@pytest.mark.parametrize(("source", "kv_bits"), [("compressed", 16), ("checkpoint", 8)])
def test_a_second_process_compiles_no_kernel(source, kv_bits, request, tmp_path):
    script = LOGITS.format(source=str(request.getfixturevalue(source)), kv_bits=kv_bits)

    def run(user, hash_seed):
        (home := tmp_path / user).mkdir(exist_ok=True)
        env = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home)}
        del env["SPINKERNELS_CACHE"]
        logits = run_python(script, env | {"PYTHONHASHSEED": hash_seed})
        paths = list(home.rglob("spinkernels/*"))
        return logits, {p.name: p.read_bytes() for p in paths}, {p: p.stat().st_ino for p in paths}

    first = run("one", "1")
    assert len(first[1]) > 8
    assert run("one", "2") == first
    # Code that held a process's address would differ, under the same name.
    assert run("other", "3")[:2] == first[:2]


@pytest.mark.skipif(sys.platform == "win32", reason="its cache folder does not follow HOME")
def test_a_user_without_a_home_keeps_nothing(compressed, monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.setattr(kept_code, "_default_folder", "")
    assert llm.load(compressed).nbytes
    assert not kept_code._default_folder
