"""Exported objects, linked into one C program and run on emulated CPUs."""

from dataclasses import replace

import numpy as np
import pytest

from spinkernels.export import targets
from spinkernels.simd.tuning import AVX512_TUNING, ZEN5_TUNING
from tests.export import native
from tests.export.cases import cases, transpose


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


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_matrix_lower_than_the_block_that_was_planned(tmp_path, dtype):
    """These widths get every method between them, and AVX2's tuning has all of those."""
    native.AVX2.require()
    sizes, heights = (1, 3, 4, 6, 15, 40, 1024), (1, 2, 3, 4, 7, 8, 15, 16, 17, 700)
    calls, matrices = [], []
    for size in sizes:
        matrices += (same_size := [transpose(size, dtype, rows) for rows in heights])
        same_size[0].export(name := f"by_{size}", tmp_path, **native.AVX2.options)
        calls += [native.Call(name, case.inputs, case.results, case.rows) for case in same_size]
    for case, outputs in zip(matrices, native.run_calls(native.AVX2, tmp_path, calls), strict=True):
        case.check(*outputs)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_crowded_matrix_takes_any_height_with_zen_5s_tuning(tmp_path, monkeypatch, dtype):
    native.AVX2.require()
    level = replace(targets._X86_LEVELS["avx2"], tuning=ZEN5_TUNING)
    monkeypatch.setitem(targets._X86_LEVELS, "avx2", level)
    matrices = [transpose(1024, dtype, rows) for rows in (*range(1, 35), 63, 64, 65, 700)]
    matrices[0].export("crowded", tmp_path, **native.AVX2.options)
    calls = [native.Call("crowded", case.inputs, case.results, case.rows) for case in matrices]
    for case, outputs in zip(matrices, native.run_calls(native.AVX2, tmp_path, calls), strict=True):
        case.check(*outputs)


def test_a_matrix_so_wide_that_its_plan_streams_takes_any_height(tmp_path, monkeypatch):
    native.AVX2.require()
    level = replace(targets._X86_LEVELS["avx2"], tuning=AVX512_TUNING)
    monkeypatch.setitem(targets._X86_LEVELS, "avx2", level)
    matrices = [transpose(8192, np.float32, rows) for rows in (3, 35, 64)]
    matrices[0].export("wide", tmp_path, **native.AVX2.options)
    calls = [native.Call("wide", case.inputs, case.results, case.rows) for case in matrices]
    results = native.run_calls(native.AVX2, tmp_path, calls)
    for case, outputs in zip(matrices, results, strict=True):
        case.check(*outputs)
