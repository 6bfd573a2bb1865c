"""`torch.compile` and `torch.export`, through the public functions."""

import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim

import spinkernels as sk
import spinkernels.torch as skt
from tests.support import run_python
from tests.torch.cases import CASES, SIGNS, assert_matches, leaves, randn

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            skt.LayerNorm(48), skt.GLU(), skt.Hadamard(signs=SIGNS), skt.RMSNorm(24)
        )
        self.weight = torch.nn.Parameter(randn(24, dtype=torch.float32))
        self.first = sk.fuse(sk.RMSNorm(weight=self.weight), sk.Hadamard())
        self.second = sk.fuse(sk.SwiGLU(), sk.Hadamard(block=4))

    def forward(self, x):
        y = self.layers(x)
        return self.second(self.first(y), y)


def operators_in(program):
    return [str(node.target) for node in program.graph.nodes if "spinkernels" in str(node.target)]


@every_case
def test_one_graph_serves_every_batch(case):
    counter = CompileCounterWithBackend("eager")
    compiled = torch.compile(Calls(case.ours), backend=counter, fullgraph=True, dynamic=True)
    for batch in (11, 13):
        inputs = case.inputs(batch=batch)
        assert_matches(compiled(inputs), case, inputs)
        case.ours(*inputs)
    assert counter.frame_count == 1


@every_case
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict):
    batch, inputs = Dim("batch"), case.inputs()
    dynamic = tuple({0: batch} if i < case.batched else None for i in range(len(inputs)))
    program = torch.export.export(
        Calls(case.ours), (inputs,), dynamic_shapes=(dynamic,), strict=strict
    )
    assert len(operators_in(program)) == 1
    inputs = case.inputs(batch=6)
    assert_matches(program.module()(inputs), case, inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_row_length_dynamic(strict):
    module = Calls(lambda x: sk.quantize(sk.layer_norm(sk.hadamard(x), x.shape[-1:])))
    dynamic = (({0: Dim("batch"), 1: Dim("length")},),)
    program = torch.export.export(module, ((randn(3, 8),),), dynamic_shapes=dynamic, strict=strict)
    got, expected = program.module()((randn(5, 56),)), module((randn(5, 56),))
    assert torch.equal(sk.dequantize(got), sk.dequantize(expected))
    with pytest.raises(ValueError, match="length 7"):
        program.module()((randn(5, 7),))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_pipelines_stay_fused_and_can_be_saved(strict):
    model, x, file = Block(), randn(3, 48, dtype=torch.float32), io.BytesIO()
    program = torch.export.export(model, (x,), strict=strict)
    assert operators_in(program.run_decompositions()).count("spinkernels.fused.default") == 2
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    with torch.no_grad():
        assert torch.equal(loaded(x), model(x))


def test_inductor_with_dynamic_shapes():
    """A graph of our operators alone, which leaves Inductor no C++ to compile."""

    def function(x, weight):
        y, _, rstd = sk.native_layer_norm(sk.hadamard(x), None, weight)
        return sk.quantize(sk.glu(y)).values, rstd

    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for inputs in [(randn(3, 24), randn(24)), (randn(5, 56), randn(56))]:
        torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_training(backend):
    model, x = Block(), randn(3, 48, dtype=torch.float32).requires_grad_()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    got, expected = (
        torch.autograd.grad(m(x).square().sum(), [x, *model.parameters()])
        for m in (compiled, model)
    )
    torch.testing.assert_close(got, expected)


def test_each_pipeline_gets_its_own_graph():
    compiled = torch.compile(lambda step, x: step(x), backend="eager", fullgraph=True)
    x = randn(3, 24)
    for step in (sk.fuse(sk.Hadamard(signs=SIGNS)), sk.fuse(sk.Hadamard(signs=-SIGNS))):
        assert torch.equal(compiled(step, x), step(x))


def test_other_arguments_compile():
    step, signs = sk.fuse(sk.Hadamard(), sk.Quantize(bits=4)), SIGNS.numpy()

    def function(x, out):
        sk.hadamard(x, signs=signs, out=out)
        sk.rms_norm(out, [0.1] * 24, out=out)
        integers = sk.hadamard_int16(sk.quantize(x, 16).values)
        return sk.glu(x, dtype="float16"), sk.dequantize(step(x), torch.bfloat16), integers

    x, out, expected_out = randn(3, 24), randn(3, 24), randn(3, 24)
    got = torch.compile(function, backend="aot_eager", fullgraph=True)(x, out)
    expected = function(x, expected_out)
    torch.testing.assert_close([*leaves(got), out], [*expected, expected_out], rtol=0, atol=0)


def test_strict_export_stores_numpy_arguments():
    weight, bias, x = randn(8).numpy(), randn(8, seed=1).float().numpy(), randn(3, 8)
    module = Calls(lambda x: sk.layer_norm(x, 8, weight, bias))
    program = torch.export.export(module, ((x,),), strict=True)
    assert torch.equal(program.module()((x,)), module((x,)))


def test_rows_that_depend_on_data():
    module = Calls(lambda x: sk.rms_norm(sk.hadamard(x[x[:, 0] > 0])))
    program = torch.export.export(module, ((randn(6, 8),),))
    x = randn(6, 8, seed=1)
    assert torch.equal(program.module()((x,)), module((x,)))


@pytest.mark.parametrize(
    "traced",
    [
        "torch.compile(Model(), backend='eager', fullgraph=True)",
        pytest.param("torch.export.export(Model(), (x,)).module()", marks=pytest.mark.slow),
    ],
)
def test_the_first_tensor_ever_seen_is_being_traced(traced):
    script = f"""
        import torch, spinkernels as sk
        class Model(torch.nn.Module):
            def forward(self, x):
                return sk.hadamard(x)
        torch._dynamo.config.error_on_recompile = True
        x = torch.ones(4)
        model = {traced}
        print(model(x).tolist(), model(-x).tolist()[0])
    """
    assert run_python(script).strip() == "[2.0, 0.0, 0.0, 0.0] -2.0"
