"""Run pickled programs in the ExecuTorch runtime: runner.py LIBRARY DIRECTORY [beside]."""

import ctypes
import pickle
import sys
from pathlib import Path

from executorch.extension.pybindings import portable_lib


def outcome(program, inputs):
    try:
        return portable_lib._load_for_executorch_from_buffer(program).forward(inputs)
    except RuntimeError as error:
        return str(error)


if __name__ == "__main__":
    library, directory = sys.argv[1], Path(sys.argv[2])
    assert "llama::fast_hadamard_transform.out" not in portable_lib._get_operator_names()
    ctypes.CDLL(library)
    if sys.argv[3:]:
        # It registers ExecuTorch's own kernel.
        import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    calls = pickle.loads((directory / "calls").read_bytes())
    results = {name: outcome(*call) for name, call in calls.items()}
    (directory / "results").write_bytes(pickle.dumps(results))
