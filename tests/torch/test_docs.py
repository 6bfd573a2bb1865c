import re

from tests.support import ROOT, run_python


def test_examples_run():
    page = (ROOT / "docs/pytorch.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    # Importing ExecuTorch is slow, and `test_executorch_op.py` covers it.
    script = ["import sys; sys.modules['executorch'] = None", *examples, "print(tuple(y.shape))"]
    assert run_python("\n".join(script)).strip() == "(4, 14336)"
