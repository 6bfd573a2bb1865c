"""What the header promises, as seen from C and C++."""

import pytest

from spinkernels.export import export_kernel
from tests.export import native

_CHECKS = r"""
#include <assert.h>
#include <pthread.h>
#include <string.h>

#include "table.h"
#include "table.h"
#include "halve.h"
#include "norm.h"

enum { SIZE = 1024, NULL_POINTER = 1, BAD_ROWS = 2, OVERLAP = 3 };
static float x[3 * SIZE], y[3 * SIZE], expected[3 * SIZE], zeros[3 * SIZE];
static char scratch[TABLE_SCRATCH_BYTES];

static void *repeat(void *unused) {
    char own[TABLE_SCRATCH_BYTES];
    float result[2 * SIZE];
    for (int i = 0; i < 200; i++) {
        assert(table(x, result, 2, own) == 0 && !memcmp(result, expected, sizeof result));
    }
    return unused;
}

int main(void) {
    int (*transform)(const float *, float *, int64_t, void *) = table;
    for (int i = 0; i < 3 * SIZE; i++) x[i] = (float)(i % 13 + 1);

    assert(transform(0, y, 1, scratch) == NULL_POINTER);
    assert(transform(x, 0, 1, scratch) == NULL_POINTER);
    assert(transform(x, y, 1, 0) == NULL_POINTER);
    assert(norm(x, 0, y, 1, scratch) == NULL_POINTER);
    assert(transform(x, y, -1, scratch) == BAD_ROWS);
    assert(transform(x, y, INT64_MAX / 4096 + 1, scratch) == BAD_ROWS);
    assert(transform(0, 0, 0, 0) == 0 && transform(x, y, 0, scratch) == 0);
    assert(transform(y + 1, y, 1, scratch) == OVERLAP);
    assert(transform(y, y + 2 * SIZE - 1, 2, scratch) == OVERLAP);
    assert(transform(x, y, 1, y + SIZE - 1) == OVERLAP);
    assert(transform(x, y, 1, x) == OVERLAP);
    assert(halve(y, y, 1, scratch) == OVERLAP);
    assert(norm(x, y, y, 1, scratch) == OVERLAP);
    assert(!memcmp(y, zeros, sizeof y));

    assert(transform(x, expected, 2, scratch) == 0 && expected[0] != 0);
    memcpy(y, x, sizeof y);
    assert(transform(y, y, 2, scratch) == 0 && !memcmp(y, expected, 2 * SIZE * sizeof *y));
    assert(transform(y, y + SIZE, 1, scratch) == 0);
    assert(norm(x, x, y, 1, scratch) == 0);

    pthread_t other;
    assert(pthread_create(&other, 0, repeat, 0) == 0);
    repeat(0);
    return pthread_join(other, 0);
}
"""


def _export(directory, target):
    where = {"size": 1024, "directory": directory, "target": target}
    # The kernels' own constants are called "table" too.
    export_kernel("hadamard", name="table", signs=[1, -1] * 512, **where)
    export_kernel("glu", name="halve", **where)
    export_kernel("rms_norm", name="norm", runtime_parameters=["weight"], **where)
    (directory / "checks.c").write_text(_CHECKS)
    return [directory / "checks.c", *directory.glob("*.o")]


@pytest.mark.parametrize("machine", [native.NEON, native.SSE2], ids=["neon", "sse2"])
def test_bad_arguments_working_in_place_and_threads(machine, tmp_path):
    machine.require()
    machine.build(tmp_path / "checks", "-pthread", *_export(tmp_path, machine.target))
    machine.run(tmp_path / "checks")


def test_the_same_from_cpp_with_the_objects_in_a_shared_library(tmp_path):
    compiler = native.tool("c++")
    source, *objects = _export(tmp_path, native.HOST)
    library = tmp_path / "libkernels.so"
    native.run(compiler, "-shared", *objects, "-o", library)
    program = tmp_path / "checks"
    as_cpp = ["-x", "c++", source, "-x", "none"]
    native.run(compiler, "-std=c++11", *native.STRICT, "-pthread", *as_cpp, library, "-o", program)
    native.run(program)


def test_the_header_documents_each_argument(tmp_path):
    _, header = export_kernel(
        "rms_norm+hadamard+quantize",
        size=[64, 96],
        dtype="bfloat16",
        bits=4,
        runtime_parameters=["weight"],
        parameter_dtype="float32",
        target="aarch64-linux-android",
        name="step",
        directory=tmp_path,
    )
    text = " ".join(header.read_text().split())
    for expected in [
        "int step_96(const uint16_t *x, const float *weight, uint8_t *values, float *scales, "
        "int64_t rows, void *scratch);",
        "fuse(RMSNorm(), Hadamard(), Quantize(bits=4))",
        "values output, [rows][48] of uint8",
        "weight parameter, [96] of float32",
        "aarch64-unknown-linux-android, CPU generic",
        "#define STEP_64_SCRATCH_BYTES",
        "#define STEP_SCRATCH_BYTES",
    ]:
        assert expected in text
