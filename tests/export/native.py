"""Linking exported objects into a C program, and running it on an emulated CPU."""

import platform
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from spinkernels.runtime.host import supported_targets

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic-errors"]
HOST = f"{platform.machine()}-{'apple-macos' if sys.platform == 'darwin' else 'linux-gnu'}"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, timeout=300, **options)
    assert done.returncode == 0, (done.returncode, done.stderr.decode(errors="replace")[-3000:])
    return done.stdout


class Machine(NamedTuple):
    architecture: str
    cpu: str | None
    #: qemu's name for the oldest processor that must run the code, or None for this one.
    emulated: str | None

    @property
    def target(self):
        return f"{self.architecture}-linux-gnu"

    @property
    def options(self):
        return {"target": self.target, "cpu": self.cpu}

    def require(self):
        tool(f"{self.target}-gcc")
        if self.emulated:
            tool(f"qemu-{self.architecture}")
        elif self.cpu not in [target.name for target in supported_targets()]:
            pytest.skip(f"this CPU has no {self.cpu}")

    def build(self, program, *sources):
        flags = ["-std=c99", *STRICT, "-static", "-Wl,--fatal-warnings", f"-I{program.parent}"]
        run(tool(f"{self.target}-gcc"), *flags, *sources, "-lm", "-o", program)

    def run(self, program, data=b"", env=None):
        emulator = [f"qemu-{self.architecture}", "-cpu", self.emulated] if self.emulated else []
        return run(*emulator, program, input=data, env=env)


NEON = Machine("aarch64", None, "cortex-a53")
CORTEX_A76 = Machine("aarch64", "cortex-a76", "cortex-a76")
DOTPROD = Machine("aarch64", "dotprod", "cortex-a76")
# No named core of qemu 7.2 has i8mm. Its pointer authentication is slow to emulate.
I8MM = Machine("aarch64", "i8mm", "max,sve=off,pauth=off")
# An Opteron of 2003: it stops at SSE2.
SSE2 = Machine("x86_64", None, "Opteron_G1")
# qemu 7.2 faults on lanes that a masked load leaves out, so these tails need a real CPU.
AVX2 = Machine("x86_64", "avx2", None)
AVX512 = Machine("x86_64", "avx512", None)
AVX2_VNNI = Machine("x86_64", "avx2-vnni", None)
AVX512_VNNI = Machine("x86_64", "avx512-vnni", None)

# Every buffer ends at a page that cannot be touched, so reading or writing past one is a crash.
_DRIVER = r"""
#define _DEFAULT_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define PAGE 65536
#define POISON 0xFF

void *buffer(size_t size) {
    size_t room = (size / PAGE + 1) * PAGE;
    char *start = mmap(0, room + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, PAGE, PROT_NONE)) exit(10);
    memset(start + room - size - 1, POISON, size + 1);
    return start + room - size;
}

void *input(size_t size) {
    void *data = buffer(size);
    if (fread(data, 1, size, stdin) != size) exit(11);
    return data;
}

/* Scratch starts one byte into a cache line, the worst place, so a margin follows it. */
#define MARGIN 63

void check_margin(const unsigned char *margin) {
    for (int i = 0; i < MARGIN; i++) if (margin[i] != POISON) exit(14);
}

void output(const void *data, size_t size) {
    if (((const unsigned char *)data)[-1] != POISON) exit(12);
    fwrite(data, 1, size, stdout);
}
"""


class Call(NamedTuple):
    """`results` give the shapes and dtypes of the outputs."""

    function: str
    inputs: list
    results: list
    rows: int


def _statement(call):
    buffers = [f"*a{i} = input({x.nbytes})" for i, x in enumerate(call.inputs)]
    buffers += [f"*r{i} = buffer({y.nbytes})" for i, y in enumerate(call.results)]
    pointers = ", ".join(re.findall(r"\*(\w+) =", " ".join(buffers)))
    scratch = f"{call.function.upper()}_SCRATCH_BYTES"
    outputs = "".join(f"output(r{i}, {y.nbytes}); " for i, y in enumerate(call.results))
    return (
        f"{{ void {', '.join(buffers)};\n"
        f"  unsigned char *scratch = buffer({scratch} + MARGIN);\n"
        f"  if ({call.function}({pointers}, {call.rows}, scratch)) return 13;\n"
        f"  check_margin(scratch + {scratch}); {outputs}}}"
    )


def run_calls(machine, directory, calls, env=None):
    """Link every object in the directory into one program. Return each call's outputs."""
    includes = [f'#include "{header.name}"' for header in directory.glob("*.h")]
    main = ["int main(void) {", *map(_statement, calls), "return 0;", "}", ""]
    (directory / "driver.c").write_text("\n".join([_DRIVER, *includes, *main]))
    machine.build(directory / "driver", directory / "driver.c", *directory.glob("*.o"))
    data = b"".join(x.tobytes() for call in calls for x in call.inputs)
    written, offset, results = machine.run(directory / "driver", data, env), 0, []
    for call in calls:
        results.append([])
        for like in call.results:
            results[-1].append(np.ndarray(like.shape, like.dtype, written, offset))
            offset += like.nbytes
    assert offset == len(written)
    return results
