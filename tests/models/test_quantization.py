"""`models.quantize`, against the float models."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune

import spinkernels as sk
from spinkernels.models import accelerate, quantization, quantize, rotate
from spinkernels.torch import Linear
from tests.models.tiny import (
    TOKENS,
    assert_close_in_norm,
    assert_same_weights,
    logits,
    tiny_model,
    weights,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def no_dequantising(monkeypatch):
    monkeypatch.setattr(Linear, "_dequantized", lambda _: pytest.fail("it read the floats"))


def gpt2():
    config = transformers.GPT2Config(vocab_size=97, n_embd=48, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=97, num_hidden_layers=1, **sizes)
    return transformers.BertForMaskedLM(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=97, d_model=48, d_ff=80, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def float_layers(model):
    return [n for n, m in model.named_modules() if isinstance(m, nn.Linear | transformers.Conv1D)]


@pytest.mark.usefixtures("no_dequantising")
@pytest.mark.parametrize("make", [gpt2, bert, t5])
def test_every_layer_is_swapped_and_a_tied_embedding_stays_exact(make):
    model = make()
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if make is t5 else {})
    expected, table = model(**inputs).logits, model.get_input_embeddings().weight.clone()
    assert quantize(model) is model
    assert float_layers(model) == []
    assert torch.equal(model.get_input_embeddings().weight, table)
    assert_close_in_norm(model(**inputs).logits, expected, 0.03)
    other = quantize(make(), 4)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(**inputs).logits, model(**inputs).logits)


def test_stock_transformers_refuses_a_quantised_checkpoint(tmp_path):
    model = quantize(tiny_model(tie_word_embeddings=False))
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    other = quantize(type(model)(model.config).eval())
    other.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(other), logits(model))


def test_it_combines_with_rotate_accelerate_half_types_and_generate():
    model = tiny_model()
    expected = logits(model)
    accelerate(quantize(rotate(model)), quiet=True)
    assert_close_in_norm(logits(model), expected, 0.06)
    with pytest.warns(UserWarning, match="keep their bits"):
        assert torch.equal(logits(quantize(model, 4)), logits(model))
    assert model.generate(TOKENS, min_new_tokens=2, max_new_tokens=2).shape == (2, 15)
    assert_close_in_norm(logits(model.bfloat16()), expected.bfloat16(), 0.1)
    assert model.lm_head.weight.dtype == torch.bfloat16


@pytest.mark.usefixtures("no_dequantising")
@pytest.mark.parametrize("calibrates", [False, True])
@torch.no_grad()
def test_torchs_transformer_which_reads_weights_itself(calibrates):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 40, 32), torch.arange(40) >= torch.tensor([[40], [30]])
    expected = model(x, None, padding)
    quantize(model, calibration=[(x, None, padding)] if calibrates else None)
    assert float_layers(model) == []
    assert_close_in_norm(model(x, None, padding)[~padding], expected[~padding], 0.02)


def test_a_layers_weight_reads_as_floats_and_refuses_writes():
    layer, x = nn.Linear(40, 7), torch.randn(3, 40)
    expected = torch.from_numpy(sk.dequantize(sk.quantize_weight(layer.weight, 8)))
    weight = quantize(layer).weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((7, 40), torch.float32, "cpu")
    torch.testing.assert_close(torch.cat([weight, weight.T.T]), expected.repeat(2, 1))
    assert torch.equal(F.linear(x, weight, bias=layer.bias), layer(x))
    compiled = torch.compile(lambda x: x @ layer.weight.T, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), x @ expected.T)
    for write in (nn.init.normal_, lambda w: w.mul_(2), lambda w: w.__setitem__(0, 1)):
        with pytest.raises(TypeError, match="read-only"):
            write(weight)
    transposed = transformers.Conv1D(7, 40)
    expected = transposed.weight.detach().clone()
    assert_close_in_norm(quantize(transposed).weight, expected, 0.011)


def test_hooks_shared_layers_and_tied_layers_are_kept():
    first, second, calls = nn.Linear(24, 24), nn.Linear(24, 24), []
    second.weight, bias = first.weight, first.bias
    model, x = nn.Sequential(first, second, first), torch.randn(3, 24)
    expected = model(x)
    with first.register_forward_hook(lambda *_: calls.append(1)):
        assert_close_in_norm(quantize(model)(x), expected, 0.02)
    assert calls == [1, 1]
    assert first.codes is second.codes
    assert first.bias is bias
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))


def test_adapters_train_around_it():
    model, adapter = quantize(nn.Sequential(nn.Linear(24, 24), nn.Linear(24, 5))), nn.Linear(8, 24)
    x = torch.randn(6, 8)
    floats = F.linear(adapter(x), model[1].weight @ model[0].weight)
    gradients = (torch.autograd.grad(y.sum(), adapter.weight) for y in (model(adapter(x)), floats))
    torch.testing.assert_close(*gradients)


def test_unusual_layers_stay_float_with_a_warning():
    class Doubling(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    pruned = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model, x = nn.Sequential(Doubling(8, 8), pruned, normed, nn.Linear(8, 8)), torch.randn(4, 8)
    expected = model(x)
    with pytest.warns(UserWarning, match="stay float.*: 0, 1, 2$"):
        quantize(model)
    assert float_layers(model) == ["0", "1", "2"]
    assert_close_in_norm(model(x), expected, 0.02)


def test_calibration_is_gptq_on_each_layers_inputs(monkeypatch):
    model = nn.Sequential(nn.Linear(64, 48), nn.Dropout(), nn.Linear(48, 32))
    # Small integers, so that the sums do not depend on how the rows are batched.
    x = (torch.randint(-2, 3, (60, 6)) @ torch.randint(-2, 3, (6, 64))).float()
    calibrated = quantize(copy.deepcopy(model), 4, iter([x[:20], (x[20:40],), {"input": x[40:]}]))
    assert all(module.training and not module._forward_pre_hooks for module in calibrated)
    assert torch.equal(calibrated[0].codes, Linear.from_float(model[0], 4, x.T @ x).codes)
    monkeypatch.setattr(quantization, "_HESSIAN_BYTES", 1)
    in_passes, nearest = quantize(copy.deepcopy(model), 4, x), quantize(copy.deepcopy(model), 4)
    errors = [(m.eval()(x) - model.eval()(x)).norm() for m in (calibrated, in_passes, nearest)]
    assert max(errors[:2]) < 0.5 * errors[2]


def test_an_error_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    before, x = weights(model), torch.randn(4, 8)
    for arguments, error, message in [
        ((5,), ValueError, "^bits must be 4 or 8"),
        ((8.0,), TypeError, "^bits"),
        ((8, []), ValueError, "no batches"),
        ((8, ["some text"]), TypeError, "tokenizer"),
        ((8, 3), TypeError, "must hold batches"),
        ((8, [x, x[:, 1:]]), RuntimeError, "shapes cannot be multiplied"),
        ((8, [x / 0]), ValueError, "^0: hessian"),
    ]:
        with pytest.raises(error, match=message):
            quantize(model, *arguments)
    assert_same_weights(model, before)
    assert not model[0]._forward_pre_hooks
    model[1].weight.data[2, 3] = torch.nan
    with pytest.raises(ValueError, match=r"^1: weight\[2, 3\] is nan"):
        quantize(model)
    with pytest.raises(ValueError, match="0 is on meta"):
        quantize(model.to("meta"))
    assert float_layers(model) == ["0", "1"]
    with pytest.raises(TypeError, match="Module, not str"):
        quantize("a/name")


def test_quantising_again_with_other_bits_is_not_passed_over():
    model = quantize(nn.Sequential(nn.Linear(8, 8)))
    with pytest.warns(UserWarning, match="keep their bits: 0 has 8, not 4"):
        quantize(model, bits=4)
    assert model[0].bits == 8
