"""Exported objects, linked into one C program and run on emulated CPUs."""

import pytest

from tests.export import native
from tests.export.cases import cases


@pytest.mark.parametrize(
    "machine",
    [
        pytest.param(native.NEON, id="neon"),
        pytest.param(native.SSE2, id="sse2"),
        pytest.param(native.CORTEX_A76, id="cortex-a76", marks=pytest.mark.slow),
        pytest.param(native.AVX2, id="avx2", marks=pytest.mark.slow),
    ],
)
def test_every_op_and_dtype(machine, tmp_path, subtests):
    machine.require()
    calls = []
    for name, case in cases().items():
        case.export(name, tmp_path, **machine.options)
        calls.append(native.Call(name, case.inputs, case.results, case.rows))
    results = native.run_calls(machine, tmp_path, calls)
    for (name, case), outputs in zip(cases().items(), results, strict=True):
        with subtests.test(name):
            case.check(*outputs)
