import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

from spinkernels.models import accelerate, modules, swapped_modules
from tests.models.tiny import FAMILIES, TOKENS, assert_close_in_norm, logits, tiny_model


def aten_ops(function, *inputs):
    with torch.no_grad(), torch.profiler.profile() as profile:
        function(*inputs)
    return {event.name.removeprefix("aten::") for event in profile.events()}


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_names_and_parameters_are_kept(family, capsys):
    model = tiny_model(family)
    expected, parameters = logits(model), dict(model.named_parameters())
    assert {"rsqrt", "silu"} <= aten_ops(model, TOKENS)
    assert accelerate(model) is model
    assert not {"rsqrt", "silu"} & aten_ops(model, TOKENS)
    assert_close_in_norm(logits(model), expected)
    assert list(model.state_dict()) == list(parameters)
    assert all(parameters[name] is weight for name, weight in model.named_parameters())
    norms = 9 if family == "Qwen3" else 5
    report = capsys.readouterr().err
    assert f"{norms} {family}RMSNorm" in report
    assert f"2 {family}MLP" in report
    swapped = swapped_modules(model)
    assert len(swapped) == norms + 2
    assert all(isinstance(model.get_submodule(name), was) for name, was in swapped.items())


@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh", "swish", "relu"])
def test_other_activations(activation):
    model = tiny_model(hidden_act=activation)
    expected = logits(model)
    assert_close_in_norm(logits(accelerate(model)), expected)
    assert ("model.layers.0.mlp" in swapped_modules(model)) == (activation != "relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("make", "op"),
    [
        (lambda: nn.LayerNorm(64), "layer_norm"),
        (lambda: nn.LayerNorm((8, 64), eps=1e-3, bias=False), "layer_norm"),
        (lambda: nn.RMSNorm(64), "rms_norm"),
        (lambda: nn.RMSNorm(64, eps=0.0), "rms_norm"),
        (lambda: nn.GLU(1), "glu"),
    ],
)
@torch.no_grad()
def test_torch_modules(make, op, dtype):
    torch.manual_seed(0)
    module = make().to(dtype)
    for weight in module.parameters():
        weight.normal_()
    # Small values, so that a wrong epsilon shows.
    x = (torch.randn(modules.SINGLE_OP_ELEMENTS // 512, 8, 64) / 100).to(dtype)
    expected = module(x)
    assert_close_in_norm(accelerate(module)(x), expected, 4 * torch.finfo(dtype).eps)
    assert op not in aten_ops(module, x)


@pytest.mark.parametrize(
    "module", [nn.LayerNorm(64, elementwise_affine=False), nn.RMSNorm((8, 64)), nn.LayerNorm(64)]
)
@torch.no_grad()
def test_calls_that_stay_with_torch(module):
    x = torch.randn(1, 8, 64)
    expected = module(x)
    assert torch.equal(accelerate(module)(x), expected)
    assert module.to("meta")(x.to("meta")).is_meta


def test_mixed_dtypes_keep_their_result_type():
    norm = tiny_model().model.norm
    x = torch.randn(3, 80).bfloat16()
    with torch.no_grad():
        expected = norm(x)
        torch.testing.assert_close(accelerate(norm)(x), expected, rtol=0, atol=0)


def test_autocast():
    model = tiny_model()
    with torch.autocast("cpu", torch.bfloat16):
        expected = logits(model)
        assert_close_in_norm(logits(accelerate(model)), expected, 0.05)


def test_unknown_modules_are_left_alone(capsys):
    class Custom(nn.LayerNorm):
        pass

    patched, pruned = nn.LayerNorm(4), prune.identity(nn.LayerNorm(4), "bias")
    patched.forward = torch.neg
    model = nn.Sequential(Custom(4), patched, pruned)
    accelerate(model)
    assert [type(module) for module in model] == [Custom, nn.LayerNorm, nn.LayerNorm]
    assert "swapped nothing" in capsys.readouterr().err
    with pytest.raises(TypeError, match="not str"):
        accelerate("a name")


@pytest.mark.parametrize("name", ["weight", "bias"])
@torch.no_grad()
def test_pruning_afterwards_takes_effect(name):
    stock = nn.LayerNorm(64)
    stock.bias.fill_(2)
    fast = accelerate(copy.deepcopy(stock))
    for module in (stock, fast):
        prune.custom_from_mask(module, name, torch.arange(64) % 2)
    x = torch.randn(modules.SINGLE_OP_ELEMENTS // 64, 64)
    assert torch.equal(fast(x), stock(x))


@torch.no_grad()
def test_export_with_dynamic_shapes_sees_only_torch_ops():
    model = accelerate(nn.Sequential(nn.LayerNorm(64), nn.RMSNorm(64), nn.GLU()))
    x = torch.randn(modules.SINGLE_OP_ELEMENTS // 64, 64)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert "spinkernels" not in str(program.graph)
    assert_close_in_norm(program.module()(x[:3]), model(x)[:3])


def test_twice_and_quietly(capsys):
    model = accelerate(tiny_model(), quiet=True)
    swapped = swapped_modules(model)
    assert swapped_modules(accelerate(model, quiet=True)) == swapped
    assert capsys.readouterr().err == ""


def test_hooks_still_run():
    model, seen = tiny_model(), []
    first, second = (layer.mlp for layer in model.model.layers)
    model.model.norm.register_forward_hook(lambda *_: seen.append("norm"))
    first.act_fn.register_forward_hook(lambda *_: seen.append("earlier"))
    accelerate(model)
    second.act_fn.register_forward_pre_hook(lambda *_: seen.append("later"))
    logits(model)
    assert seen == ["earlier", "later", "norm"]


def test_gradients_are_unchanged():
    gradients = []
    for model in (tiny_model(), accelerate(tiny_model())):
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_copies_checkpoints_and_compilation(tmp_path):
    model = accelerate(tiny_model(num_hidden_layers=1))
    model.save_pretrained(tmp_path)
    for twin in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path),
        torch.compile(model, fullgraph=True, backend="eager"),
    ):
        assert_close_in_norm(logits(twin), logits(model))


@pytest.mark.parametrize(
    ("name", "swaps"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 91),
        pytest.param("google-bert/bert-base-uncased", 25, marks=pytest.mark.slow),
        pytest.param("openai-community/gpt2", 25, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_real_models(name, swaps, monkeypatch):
    # So that the kernels run on a text this short.
    monkeypatch.setattr(modules, "SINGLE_OP_ELEMENTS", 0)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        "A rotation spreads each outlier over the whole row. " * 16, return_tensors="pt"
    )
    expected = model(**tokens).last_hidden_state
    assert len(swapped_modules(accelerate(model))) == swaps
    assert not {"rsqrt", "layer_norm"} & aten_ops(lambda: model(**tokens))
    assert_close_in_norm(model(**tokens).last_hidden_state, expected)
