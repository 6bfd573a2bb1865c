"""Running `spinkernels run` inside the test's process."""

import io
from contextlib import redirect_stderr
from pathlib import Path

from spinkernels.cli import main


def attempt(*words):
    """The exit status, and what went to standard error."""
    with redirect_stderr(io.StringIO()) as errors:
        status = main(["run", *map(str, words)])
    return status, errors.getvalue()


def run(*words):
    assert attempt(*words) == (0, "")


def snapshot(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refused(*words):
    """The one line of the refusal, which must leave the current folder as it was."""
    before = snapshot()
    status, message = attempt(*words)
    assert (status, message.count("\n")) == (2, 1), message
    assert snapshot() == before
    return message


def safetensors_bytes(header, data=b""):
    text = header.encode()
    return len(text).to_bytes(8, "little") + text + data
