import os
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import spinkernels as sk
from spinkernels.ops.plans import using_target
from spinkernels.runtime.host import supported_targets

_SEEDED = {
    "derandomize": True,
    "database": None,
    "deadline": None,
    "suppress_health_check": list(HealthCheck),
}
settings.register_profile("quick", max_examples=60, **_SEEDED)
settings.register_profile("long", max_examples=5000, **_SEEDED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

_LOWEST, _BEST = supported_targets()[0], supported_targets()[-1]
# float32 lanes. LLVM splits vectors that are too wide for the host.
_TARGETS = {
    "4 lanes": _LOWEST,
    "8 lanes": replace(_BEST, vector_bytes=32, registers=16),
    "16 lanes": replace(_BEST, vector_bytes=64, registers=32),
}


@pytest.fixture(params=_TARGETS)
def every_width(request):
    with using_target(_TARGETS[request.param]):
        yield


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
