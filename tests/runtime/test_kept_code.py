import os
import pkgutil
from dataclasses import dataclass, fields, is_dataclass, replace
from importlib import import_module

import numpy as np
import pytest

from spinkernels import kernels, matrices, simd
from spinkernels.runtime import compiler, kept_code
from spinkernels.runtime.host import supported_targets
from spinkernels.runtime.plan import Plan, Problem, Spec
from spinkernels.simd import memory
from spinkernels.simd.elements import F32, F64
from spinkernels.simd.kernel import Signature
from spinkernels.simd.program import Effort, program
from spinkernels.simd.values import as_value
from tests.support import run_python

BEST = supported_targets()[-1]
posix = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs owners and modes")


@dataclass(eq=False)
class Store:
    """No two are equal, so each is loaded anew, as it would be in another process."""

    number: int
    effort: Effort = Effort.FULL

    def emit(self, call):
        program().effort = self.effort
        memory.store(call.address("out"), as_value(self.number))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPINKERNELS_CACHE", str(tmp_path / "new" / "kernels"))
    return tmp_path / "new" / "kernels"


@pytest.fixture
def is_compiled(monkeypatch):
    """Run a kernel, check its result, and say whether LLVM had to compile it."""
    object_code, programs = compiler.object_code, []

    def counting(program, *arguments, **options):
        programs.append(program)
        return object_code(program, *arguments, **options)

    def run(kernel, target=BEST):
        out, programs[:] = np.zeros(1, np.int64), []
        assert Plan(Problem(kernel, 1, {}, {"out": Spec((1,), out.dtype)}), target).run(out)
        assert out[0] == kernel.number
        return any("kernel" in f.name for each in programs for f in each.module.functions)

    monkeypatch.setattr(compiler, "object_code", counting)
    return run


def test_kept_code_is_found_in_any_order(folder, is_compiled):
    assert [is_compiled(Store(n)) for n in (1, 2, 2, 1, 1)] == [True, True, False, False, False]
    assert len(list(folder.iterdir())) == 2


def test_code_is_not_shared_between_cpus_or_compilers(folder, is_compiled, monkeypatch):
    lowest = supported_targets()[0]
    assert is_compiled(Store(1), lowest)
    assert is_compiled(Store(1), replace(lowest, cpu=""))
    assert is_compiled(Store(1), replace(lowest, extensions=f"{lowest.extensions},+crc32"))
    assert is_compiled(Store(1), replace(lowest, tuning=replace(lowest.tuning, near_bytes=1)))
    assert is_compiled(Store(1, Effort.NONE), lowest)
    assert not is_compiled(Store(1), lowest)
    monkeypatch.setattr("llvmlite.__version__", "0.1")
    assert is_compiled(Store(1), lowest)
    monkeypatch.setattr("llvmlite.binding.llvm_version_info", (1, 0, 0))
    assert is_compiled(Store(1), lowest)


def test_a_kept_kernel_is_not_emitted_and_has_its_scratch(folder):
    emitted = []

    @dataclass(eq=False)
    class WithScratch:
        def emit(self, call):
            emitted.append(self)
            call.scratch(F32, 32)
            call.scratch(F64, call.integer("length"))

    signatures = [Signature(operands, ("length",)) for operands in [(), (), ("x",)]]
    loaded = [compiler.load_kernel(WithScratch(), signature, BEST) for signature in signatures]
    assert [each.scratch for each in loaded] == [(128, 8)] * 3
    assert len(emitted) == 2


def test_a_records_repr_holds_all_that_tells_it_from_others():
    records = [
        kind
        for package in (kernels, matrices, simd)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for kind in vars(import_module(found.name)).values()
        if is_dataclass(kind) and getattr(kind, "__module__", None) == found.name
        if isinstance(kind, type) and kind.__dataclass_params__.eq
    ]
    assert len({kind.__qualname__ for kind in records}) == len(records) > 40
    for kind in records:
        assert hasattr(kind.__repr__, "__wrapped__"), f"{kind} needs the repr that dataclass writes"
        assert all(field.repr for field in fields(kind)), kind


DAMAGE = {
    "emptied": lambda own, other: b"",
    "cut short": lambda own, other: own[:-1],
    "one bit": lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
    "another kernel's": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_replaced(folder, is_compiled, damage):
    is_compiled(Store(1))
    (own,) = folder.iterdir()
    is_compiled(Store(2))
    (other,) = set(folder.iterdir()) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert [is_compiled(Store(1)), is_compiled(Store(1))] == [True, False]


@posix
@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_a_file_that_others_may_write_is_not_run(folder, is_compiled, mode):
    before = os.umask(0)
    try:
        is_compiled(Store(1))
    finally:
        os.umask(before)
    (path,) = folder.iterdir()
    assert [each.stat().st_mode & 0o777 for each in (folder, path)] == [0o700, 0o600]
    path.chmod(mode)
    assert [is_compiled(Store(1)), is_compiled(Store(1))] == [True, False]


@posix
def test_another_users_file_is_not_run(folder, is_compiled, monkeypatch):
    is_compiled(Store(1))
    monkeypatch.setattr("os.geteuid", lambda me=os.geteuid: me() + 1)
    assert is_compiled(Store(1))


def test_a_folder_that_cannot_be_made_costs_one_warning(folder, is_compiled):
    folder.parent.touch()
    with pytest.warns(UserWarning, match="set SPINKERNELS_CACHE") as caught:
        compiled = [is_compiled(Store(1)), is_compiled(Store(1))]
    assert (compiled, len(caught)) == ([True, True], 1)
    assert not kept_code.keeps_code()
    assert str(folder) in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_as_an_error_the_warning_comes_once_too(folder, is_compiled):
    folder.parent.touch()
    with pytest.raises(UserWarning):
        is_compiled(Store(1))
    assert is_compiled(Store(1))


@posix
def test_a_folder_may_be_named_from_home(tmp_path, is_compiled, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SPINKERNELS_CACHE", "~/kernels")
    is_compiled(Store(1))
    assert len(list(tmp_path.glob("kernels/*"))) == 1


def test_an_empty_name_keeps_nothing(tmp_path, is_compiled, monkeypatch):
    monkeypatch.setattr("spinkernels.runtime.kept_code._default_folder", str(tmp_path))
    monkeypatch.setenv("SPINKERNELS_CACHE", "")
    monkeypatch.chdir(tmp_path)
    assert is_compiled(Store(1))
    assert not any(tmp_path.iterdir())


def test_the_kernels_alone_write_no_file(tmp_path):
    env = {**os.environ, "HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    del env["SPINKERNELS_CACHE"]
    assert run_python("import spinkernels as sk; print(sk.hadamard([1] * 4)[0])", env) == "2.0\n"
    assert not any(tmp_path.iterdir())
