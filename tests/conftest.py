import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import spinkernels as sk
from spinkernels.ops.plans import using_target
from spinkernels.runtime.host import emulating, supported_targets
from spinkernels.simd.target import TARGETS

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=60, **_SEEDED)
settings.register_profile("long", max_examples=5000, **_SEEDED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

_NATIVE = {target.name: target for target in supported_targets()}
# Targets that differ only in their dot instruction give the same code for every other op.
_BEST_OF_EACH_WIDTH = {t.features.vector_bytes: t for t in supported_targets()}
# LLVM splits vectors that are too wide for the host.
_WIDEST = [emulating(TARGETS["avx512"].on_cpu(cpu)) for cpu in ("icelake-server", "znver4")]
_WIDTHS = list({t.tuning: t for t in (*_WIDEST, *_BEST_OF_EACH_WIDTH.values())}.values())


@pytest.fixture(params=_WIDTHS, ids=lambda t: f"{t.name}, {t.tuning.measured_on}")
def every_width(request):
    """Each vector width, with its own target's features and each of its tunings."""
    with using_target(request.param):
        yield


@pytest.fixture(params=TARGETS)
def every_target(request):
    """Those that the host lacks run with their special instructions written out."""
    target = _NATIVE.get(request.param) or emulating(TARGETS[request.param])
    with using_target(target):
        yield target


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def set_threads():
    before = sk.get_num_threads()
    yield sk.set_num_threads
    sk.set_num_threads(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every tool, so there a skipped test is a failed one."""
    report = yield
    if report.skipped and os.environ.get("CI") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr[-1]}"
    return report
