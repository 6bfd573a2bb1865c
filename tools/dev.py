"""Set up a virtual environment in the checkout, and run something in it.

python3 tools/dev.py chat [ARGS]    downloads a small model and talks to it; ARGS go to the command
python3 tools/dev.py demo           needs only the core dependencies
python3 tools/dev.py install        what test and lint need; they do it themselves otherwise
python3 tools/dev.py test [ARGS]    ARGS go to pytest
python3 tools/dev.py test-oldest    the kernels on the oldest NumPy and llvmlite that we accept
python3 tools/dev.py lint
python3 tools/dev.py benchmark [ARGS]
python3 tools/dev.py benchmark-llm --text FILE --work FOLDER
"""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OLDEST = ["numpy==2.0.*", "llvmlite==0.45.*", "ml_dtypes==0.5.*", "pytest", "hypothesis"]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# These need neither torch nor SciPy, and reach every kernel and conversion.
OLDEST_TESTS = [
    "tests/simd",
    "tests/runtime",
    "tests/ops/test_fuse.py",
    "tests/ops/test_hadamard_int16.py",
    "tests/ops/test_transpose.py",
]


def run(*command):
    if status := subprocess.call(command, cwd=ROOT):
        sys.exit(status)


def environment(name, *requirements):
    """The folder of programs in an environment that has the requirements."""
    programs = ROOT / name / ("Scripts" if os.name == "nt" else "bin")
    wanted = (ROOT / "pyproject.toml").read_bytes() + repr((ROOT, requirements)).encode()
    installed = ROOT / name / f"installed-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if not installed.exists():
        print(f"Installing into {name} ...", file=sys.stderr)
        if not list(programs.glob("pip*")):
            venv.create(ROOT / name, with_pip=True)
        run(programs / "python", "-m", "pip", "install", "--quiet", *requirements)
        installed.touch()
    return programs


def development():
    return environment(".venv", "--editable", ".[dev]")


def main(task="", *arguments):
    if task == "chat":
        program = environment(".venv", "--editable", ".[llm]") / "spinkernels"
        # Ctrl-C is the command's to handle: it stops an answer.
        signal.signal(signal.SIGINT, lambda *_: None)
        run(program, "chat", CHAT_MODEL, *arguments)
    elif task == "demo":
        run(environment(".venv", "--editable", ".") / "spinkernels", "demo")
    elif task == "install":
        development()
    elif task == "test":
        # Every core has a worker, so threads that spin while they wait only take another's time.
        os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
        # Hundreds of tests start a process, which would otherwise compile the source again.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        workers = "--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"
        run(development() / "pytest", *workers, *arguments)
    elif task == "test-oldest":
        programs = environment(".venv-oldest", "--editable", ".", "pytest-xdist", *OLDEST)
        run(programs / "pytest", "--numprocesses=2", *(arguments or OLDEST_TESTS))
    elif task == "lint":
        programs = development()
        run(programs / "ruff", "check", ".")
        run(programs / "ruff", "format", "--check", ".")
        run(programs / "mypy")
        run(programs / "lint-imports")
    elif task == "benchmark":
        programs = environment(".venv", "--editable", ".[benchmark]")
        run(programs / "python", "-m", "benchmarks", *arguments)
    elif task == "benchmark-llm":
        programs = environment(".venv", "--editable", ".[benchmark-llm]")
        run(programs / "python", "-m", "benchmarks.language_models", *arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
