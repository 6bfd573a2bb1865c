import ctypes
import os
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import spinkernels as sk
from spinkernels.runtime import pool
from spinkernels.runtime.cpus import (
    cgroup_quotas,
    default_thread_count,
    most_threads_at_once,
    physical_cores,
)


@pytest.mark.parametrize(("setting", "threads"), [("3", 3), (" 5,2", 5)])
def test_omp_num_threads_sets_the_default(monkeypatch, setting, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert default_thread_count() == threads


@pytest.mark.parametrize("setting", ["", "0", "many"])
def test_otherwise_the_cpus_do(monkeypatch, setting):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1}, raising=False)
    assert default_thread_count() == 1
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("spinkernels.runtime.cpus.cgroup_quotas", lambda *_: [7, 5])
    assert default_thread_count() == 5


def test_hyperthreads_count_once(tmp_path):
    for cpu, siblings in enumerate(["0,2", "1,3", "0,2", "1,3"]):
        (tmp_path / f"cpu{cpu}/topology").mkdir(parents=True)
        (tmp_path / f"cpu{cpu}/topology/thread_siblings_list").write_text(siblings)
    counts = [physical_cores(cpus, tmp_path) for cpus in ({0, 1, 2, 3}, {0, 2}, {0, 1}, {8, 9})]
    assert counts == [2, 1, 2, 2]


@pytest.mark.parametrize(
    ("name", "value", "pins"),
    [
        ("OMP_PROC_BIND", "true", True),
        ("OMP_PROC_BIND", "FALSE", False),
        ("KMP_AFFINITY", "granularity=fine,compact,1,0", True),
        ("KMP_AFFINITY", "disabled", False),
    ],
)
def test_the_mask_counts_unless_openmp_has_pinned_the_thread(monkeypatch, name, value, pins):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    monkeypatch.setattr("spinkernels.runtime.cpus.cgroup_quotas", lambda *_: [])
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(get_num_threads=lambda: 6))
    assert default_thread_count() == (6 if pins else 1)
    assert most_threads_at_once() == (os.cpu_count() if pins else 1)


def test_cgroup_quotas_of_both_versions(tmp_path):
    for name, text in {
        "membership": "0::/a/b\n3:cpu,cpuacct:/\n2:memory:/a",
        "a/b/cpu.max": "max 100000",
        "a/cpu.max": "250000 100000",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_quotas(tmp_path / "membership", tmp_path)) == [3, 1]


def test_set_num_threads(set_threads):
    set_threads(5)
    for bad, error in [(0, ValueError), (10**6, ValueError), (1.5, TypeError)]:
        with pytest.raises(error, match="n must be"):
            sk.set_num_threads(bad)
    assert sk.get_num_threads() == 5


@pytest.mark.parametrize("threads", [2, 5])
def test_the_pool_returns_only_once_every_worker_has(threads):
    """In turn, the caller is still polling when they finish, or has gone to sleep."""
    everyone, caller, finished = threading.Barrier(threads, timeout=60), threading.get_ident(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_int64)
    def work(microseconds):
        everyone.wait()
        if threading.get_ident() != caller:
            time.sleep(microseconds / 1e6)
        finished.append(microseconds)

    run = ctypes.CFUNCTYPE(None, type(work), *[ctypes.c_int64] * 2)(pool.runner(threads))
    for microseconds in (0, 50_000, 100, 200, 400) * 3:
        run(work, microseconds, threads)
        assert finished == [microseconds] * threads
        finished.clear()


def test_a_large_call_releases_the_gil():
    x = np.ones((1024, 1024), np.float32)
    sk.hadamard(x, out=x)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    interval = sys.getswitchinterval()
    # With no forced switch, the other thread runs only if a call lets go.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(5000):
            if ran:
                break
            sk.hadamard(x, out=x)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()
