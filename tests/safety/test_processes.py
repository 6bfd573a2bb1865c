"""Threads, forks and exits, each in a fresh interpreter. A hang fails by timing out."""

import os
import subprocess
import sys
import textwrap

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
import multiprocessing, os, sys, threading, time
import numpy as np

def work(length=4096):
    import spinkernels as sk
    from spinkernels.runtime import payoff
    payoff._MOST_DEBT_SECONDS = float("inf")
    sk.set_num_threads(2)
    y = sk.hadamard(np.ones((256, length), np.float32), scale=1)
    assert (y[:, 0] == length).all() and not y[:, 1:].any()
    return True

def in_forked_child(function):
    if not (child := os.fork()):
        os._exit(0 if function() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def run(tmp_path):
    def run_script(body):
        script = tmp_path / "script.py"
        main = textwrap.indent(textwrap.dedent(body), "    ")
        script.write_text(f"{PRELUDE}\nif __name__ == '__main__':\n{main}\n    print('done')")
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr

    return run_script


def test_eight_threads_make_their_first_calls_at_once(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor
        from spinkernels.runtime.compiler import compilation_count
        barrier = threading.Barrier(8)

        def first_calls(index):
            barrier.wait()
            return all(work(1024 << (index + turn) % 4) for turn in range(40))

        assert all(ThreadPoolExecutor(8).map(first_calls, range(8)))
        assert compilation_count() == 4
    """)


@needs_fork
def test_fork_after_threaded_use(run):
    run("""
        work()
        in_forked_child(lambda: work() and work(2048) and not in_forked_child(work))
        work()
    """)


@needs_fork
@pytest.mark.parametrize("imported_first", [True, False])
def test_fork_after_torch_has_used_openmp(run, imported_first):
    run(f"""
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        if {imported_first}:
            work()
        in_forked_child(work)
    """)


@needs_fork
def test_fork_during_a_compilation_or_a_call(run):
    run("""
        import spinkernels
        busy = threading.Thread(target=lambda: [work(2 << k % 13) for k in range(200)])
        busy.start()
        while busy.is_alive():
            in_forked_child(work)
    """)


def test_spawn(run):
    run("""
        work()
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            assert all(pool.map(work, [1024, 4096]))
    """)


def test_a_data_loader_with_workers(run):
    run("""
        import torch
        torch.set_num_threads(2)
        work()
        loader = torch.utils.data.DataLoader([4096] * 6, None, collate_fn=work, num_workers=2)
        assert list(loader) == [True] * 6
    """)


@pytest.mark.parametrize("pause", [0, 0.3])
def test_exit_while_threads_compile_and_run(run, pause):
    run(f"""
        work()

        def forever(lengths):
            while True:
                for length in lengths:
                    work(length)

        for lengths in [4096], [4096], [1 << k for k in range(1, 14)]:
            threading.Thread(target=forever, args=[lengths], daemon=True).start()
        time.sleep({pause})
    """)
