import gc
import math
import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import spinkernels as sk
from spinkernels.ops.plans import using_target
from spinkernels.runtime import payoff
from spinkernels.runtime.host import emulating, supported_targets
from spinkernels.simd.target import TARGETS
from spinkernels.simd.tuning import AVX2_TUNING, INTEL_AVX2_TUNING

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=60, **_SEEDED)
settings.register_profile("long", max_examples=5000, **_SEEDED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# The tests compile for themselves, and leave the user's cache alone.
os.environ["SPINKERNELS_CACHE"] = ""
# Beside other tests threads seldom pay, but a test that asks for them must get them.
payoff._MOST_DEBT_SECONDS = payoff._MOST_LOSSES = math.inf

_TUNED = [*TARGETS.values(), *map(TARGETS["avx512-vnni"].on_cpu, ["znver4", "znver5"])]
# Those that the host lacks run with their special instructions written out.
_TARGETS = {(t.name, t.tuning): t for t in (*map(emulating, _TUNED), *supported_targets())}
# Targets that differ only in their dot instruction give the same code for every other op.
# LLVM splits vectors that are too wide for the host.
_WIDEST = [emulating(target) for target in _TUNED if target.features.vector_bytes == 64]
_BEST_OF_EACH_WIDTH = {t.features.vector_bytes: t for t in supported_targets()}
_OWN_AVX2 = [t for t in supported_targets() if t.name == "avx2"]
_AVX2 = [replace(t, tuning=each) for t in _OWN_AVX2 for each in (AVX2_TUNING, INTEL_AVX2_TUNING)]
_WIDTHS = {t.tuning.measured_on: t for t in (*_WIDEST, *_AVX2, *_BEST_OF_EACH_WIDTH.values())}


def _label(target):
    return f"{target.name}, tuned on {target.tuning.measured_on}"


@pytest.fixture(params=list(_WIDTHS.values()), ids=_label)
def every_width(request):
    """Each vector width, with its own target's features and each of its tunings."""
    with using_target(request.param):
        yield


@pytest.fixture(params=list(_TARGETS.values()), ids=_label)
def every_target(request):
    with using_target(request.param):
        yield request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    before = sk.get_num_threads()
    yield sk.set_num_threads
    sk.set_num_threads(before)


@pytest.fixture
def threads_for_any_job(monkeypatch):
    """A tiny job would otherwise never be worth a second thread, or a break."""
    for name in ("BYTES_PER_THREAD", "LARGE_JOB_BYTES", "_WORTH_WAKING_BYTES"):
        monkeypatch.setattr(f"spinkernels.runtime.threads.{name}", 1)
    monkeypatch.setattr("spinkernels.runtime.sequence._GRAIN_COST", 1)
    monkeypatch.setattr("spinkernels.runtime.sequence._COST_BETWEEN_BREAKS", 50_000)


def pytest_collection_finish():
    """Every full collection would otherwise walk all that torch and transformers have imported."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every tool, so there a skipped test is a failed one."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"
    return report
