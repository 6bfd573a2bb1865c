"""The native sequence under threads, forks and interrupts."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from spinkernels import llm
from tests.llm.folders import VOCABULARY
from tests.support import assert_same_bits, run_python

PROMPTS = np.random.default_rng(0).integers(VOCABULARY, size=(6, 90))


def token_by_token(model, ids):
    cache = model.new_cache()
    return np.vstack([model.logits(piece, cache) for piece in np.split(ids, range(60, 90))])


@pytest.mark.usefixtures("threads_for_any_job")
@pytest.mark.parametrize("threads", [2, 16])
def test_threads_share_a_model_each_with_its_own_cache(model, set_threads, threads):
    set_threads(1)
    expected = [model.logits(ids) for ids in PROMPTS]
    set_threads(threads)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        for got, wanted in zip(
            pool.map(token_by_token, [model] * 6, PROMPTS), expected, strict=True
        ):
            assert_same_bits(got, wanted)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
@pytest.mark.parametrize("most_cpus", [1, 1024])
def test_layers_get_no_more_threads_than_the_process_has_cpus(compressed, most_cpus):
    cpus = sorted(os.sched_getaffinity(0))[:most_cpus]
    source = f"""
        import os
        os.sched_setaffinity(0, {cpus})
        from spinkernels import llm, set_num_threads
        set_num_threads(1024)
        (model := llm.load({str(compressed)!r})).logits([1, 2, 3])
        print(*(threads for _, threads in model._idle_layers))
    """
    assert int(run_python(source)) == len(cpus)


def test_callers_that_overlap_each_keep_their_layers(compressed):
    model = llm.load(compressed)

    def two_at_once():
        borrow = partial(model._layers_for, 1, 1, model.new_cache())
        with borrow() as first, borrow() as second:
            return {first, second}

    built = two_at_once()
    assert len(built) == 2
    assert two_at_once() == built


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and interval timers")
def test_interrupts_forks_and_idleness_without_torch(compressed):
    source = f"""
        import os, signal, sys, time
        import numpy as np
        import spinkernels as sk
        from spinkernels import llm
        from spinkernels.runtime import payoff, threads

        payoff._MOST_DEBT_SECONDS = float("inf")
        threads.BYTES_PER_THREAD = threads.LARGE_JOB_BYTES = threads._WORTH_WAKING_BYTES = 1
        llm.model._MOST_THREADS = 3
        sk.set_num_threads(3)
        model, ids = llm.load({str(compressed)!r}), list(range(150))
        cache = model.new_cache()
        model.logits(ids[:10], cache)
        expected = model.logits(ids[10:], cache)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(1, 40):
            try:
                signal.setitimer(signal.ITIMER_REAL, turn * 1e-4)
                while True:
                    del cache.ids[10:]
                    model.logits(ids[10:], cache)
            except KeyboardInterrupt:
                assert len(cache) in (10, 150)
        del cache.ids[10:]
        model.logits(ids[10:20], cache)
        if not (child := os.fork()):
            same = np.array_equal(model.logits(ids[20:], cache), expected[10:])
            del cache.ids[:]
            model.logits(ids[::-1], cache)
            os._exit(not same)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(model.logits(ids[20:], cache), expected[10:])
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05
        list(model.chat([dict(role="user", content="Hi")], max_tokens=2))
        print({{"torch", "transformers"}} & set(sys.modules))
    """
    assert run_python(source) == "set()\n"
