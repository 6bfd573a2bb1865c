"""Kept code follows the code that is running, however the package's files change around it."""

import compileall
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import spinkernels
from tests.support import run_python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs links and times of change")

# The modules that keep code, around one that stands for every kernel.
MODULES = ["atomic.py", "source_files.py", "runtime/kept_code.py"]
PROGRAM = """
    import importlib, os, sys
    sys.path.insert(0, {root!r})
    sys.dont_write_bytecode = not {writes_bytecode}
    from copied.runtime import kept_code, kernel
    def run(request="same"):
        compiled = []
        def compile():
            compiled.append(request)
            return kernel.CODE
        code = kept_code.kept_or_compiled(lambda: request, compile)
        return code.decode() + (" compiled" if compiled else " found")
    {before}
    print(run(), end="")
"""


def install(root, code):
    (package := root / "copied" / "runtime").mkdir(parents=True)
    for name in MODULES:
        shutil.copyfile(Path(spinkernels.__file__).parent / name, package.parent / name)
    (package.parent / "__init__.py").write_text("from . import source_files")
    (package / "__init__.py").touch()
    (package / "kernel.py").write_text(f"CODE = b'{code}'")
    return package / "kernel.py"


@pytest.fixture
def run(tmp_path):
    env = {**os.environ, "SPINKERNELS_CACHE": str(tmp_path / "kept")}
    env.pop("PYTHONPYCACHEPREFIX", None)

    def run(root, before="", writes_bytecode=True):
        root = str(tmp_path / root)
        program = PROGRAM.format(root=root, before=before, writes_bytecode=writes_bytecode)
        return run_python(program, env)

    return run


def test_installations_share_code_only_with_the_same_source(tmp_path, run):
    for root, code in ("a", "old"), ("b", "new"), ("c", "old"):
        install(tmp_path / root, code)
    assert [run(root) for root in "abca"] == ["old compiled", "new compiled"] + ["old found"] * 2


def test_a_time_in_the_future_and_an_editors_lock_do_no_harm(tmp_path, run):
    kernel = install(tmp_path / "a", "old")
    os.utime(kernel, (2**32, 2**32))
    kernel.with_name(".#kernel.py").symlink_to("nowhere")
    assert [run("a"), run("a")] == ["old compiled", "old found"]


@pytest.mark.parametrize("first", ["None", "run('another')"])
@pytest.mark.parametrize(
    "change", ["os.replace({new!r}, {old!r})", "open({old!r}, 'w').write(NEW)"]
)
def test_an_upgrade_under_a_process_leaves_no_old_code(tmp_path, run, first, change):
    old, new = install(tmp_path / "a", "old"), install(tmp_path / "b", "newer")
    change = change.format(old=str(old), new=str(new))
    assert run("a", f"NEW = {new.read_text()!r}; {first}; {change}") == "old compiled"
    assert run("a") == "newer compiled"


def test_a_swapped_folder_leaves_no_old_code(tmp_path, run):
    for root, code in ("current", "old"), ("next", "new"):
        install(tmp_path / root, code)
    swap = f"os.chdir({str(tmp_path)!r}); os.rename('current', 'x'); os.rename('next', 'current')"
    assert run("current", swap) == "old compiled"
    assert run("current") == "new compiled"


def test_a_reloaded_module_does_not_find_the_old_code(tmp_path, run):
    kernel = install(tmp_path / "a", "old")
    edit = f"open({str(kernel)!r}, 'w').write('CODE = b\"newer\"')"
    assert run("a", f"run(); {edit}; importlib.reload(kernel)") == "newer compiled"


@pytest.fixture
def stale(tmp_path, run):
    """A module that was edited behind Python's back, so that its old bytecode still runs."""
    kernel = install(tmp_path / "a", "old")
    times = kernel.stat()
    run("a")
    kernel.write_text("CODE = b'new'")
    os.utime(kernel, ns=(times.st_atime_ns, times.st_mtime_ns))
    return kernel


def test_stale_bytecode_does_not_outlive_its_file(stale, run):
    assert run("a") == "old compiled"
    shutil.rmtree(stale.with_name("__pycache__"))
    assert run("a") == "new compiled"


def test_nor_if_that_is_deleted_under_a_process(stale, run):
    folder = str(stale.with_name("__pycache__"))
    assert run("a", f"import shutil; shutil.rmtree({folder!r})") == "old compiled"
    assert run("a") == "new compiled"


def test_nor_if_it_stays_when_the_source_is_touched(stale, run):
    assert run("a") == "old compiled"
    os.utime(stale, (1, 1))
    assert run("a", writes_bytecode=False) == "new compiled"


def test_modules_without_source_count_too(tmp_path, run):
    for root, code in ("a", "old"), ("b", "new"):
        kernel = install(tmp_path / root, code)
        compileall.compile_file(kernel, legacy=True, quiet=1)
        kernel.unlink()
    assert [run(root) for root in "aba"] == ["old compiled", "new compiled", "old found"]


def test_a_zipped_program_keeps_nothing(tmp_path, run):
    install(root := tmp_path / "a", "old")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in root.rglob("*.py"):
            archive.write(path, path.relative_to(root))
    assert run("a.zip") == "old compiled"
    assert not (tmp_path / "kept").exists()
