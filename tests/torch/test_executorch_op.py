"""Each test has its own process, since a registration cannot be undone and a bad one aborts."""

import pytest

from tests.support import run_python

START = """
import sys
import pytest, torch
import spinkernels as sk
from spinkernels.torch import register_executorch_op
"""
IMPORT_EXECUTORCH = """
import executorch.extension.pybindings.portable_lib
import executorch.extension.llm.custom_ops.custom_ops
"""
REGISTER = "register_executorch_op(); register_executorch_op()\n"
CHECK = """
op = torch.ops.llama.fast_hadamard_transform
torch.manual_seed(0)
x = torch.randn(3, 56)
expected = x @ torch.from_numpy(sk.hadamard_matrix(56, convention="executorch")).float().T / 2**0.5
torch.testing.assert_close(op(x), expected)
torch.testing.assert_close(op(x.T.contiguous().T), expected)
for out in (torch.empty(0), torch.empty(3, 56), torch.empty(5, 56), torch.empty(1, 1)):
    assert op.out(x, out=out) is out
    torch.testing.assert_close(out, expected)
# ExecuTorch's own kernel raises neither.
with pytest.raises(ValueError, match="length 12"):
    op(torch.ones(12))
with pytest.raises(TypeError, match="int64"):
    op.out(torch.arange(4), out=torch.empty(4))
assert op(x.to("meta")).shape == x.shape
assert torch.autograd.gradcheck(op, x[0].double().requires_grad_(), check_forward_ad=True)
"""
RUN_ON_EXECUTORCH = """
from executorch.exir import to_edge
from executorch.runtime import Runtime

class Model(torch.nn.Sequential):
    def forward(self, x):
        return op(super().forward(x))

model = Model(torch.nn.Linear(56, 56))
program = to_edge(torch.export.export(model, (x,))).to_executorch()
(y,) = Runtime.get().load_program(program.buffer).load_method("forward").execute([x])
torch.testing.assert_close(y, model(x))
"""
OWN_OPERATORS = """
class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(56))
        self.step = sk.fuse(sk.RMSNorm(weight=self.weight), sk.Hadamard())

    def forward(self, x):
        return sk.quantize(sk.hadamard(sk.layer_norm(self.step(x), 56, self.weight))).values

plan = to_edge(torch.export.export(Own(), (x,))).to_executorch().executorch_program.execution_plan
used = {f"{operator.name}.{operator.overload}" for operator in plan[0].operators}
names = ("fused", "layer_norm", "hadamard", "quantize")
assert used == {f"spinkernels::{name}.out" for name in names}, used
"""


@pytest.mark.parametrize(
    "steps",
    [
        ["sys.modules['executorch'] = None", REGISTER, CHECK],
        [REGISTER, IMPORT_EXECUTORCH, CHECK, RUN_ON_EXECUTORCH, OWN_OPERATORS],
        [IMPORT_EXECUTORCH, REGISTER, CHECK],
    ],
    ids=["without ExecuTorch", "before ExecuTorch", "after ExecuTorch"],
)
def test_registration(steps):
    script = "\n".join([START, *steps, "print('done')"])
    assert run_python(script, timeout=300).endswith("done\n")
