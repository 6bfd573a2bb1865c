from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from spinkernels.models import rotate
from spinkernels.models.evaluation import Evaluation, Evaluator, Outliers, Score, token_windows
from spinkernels.models.report import table
from tests.models.tiny import TOKENS, assert_same_weights, logits, tiny_model, weights


def rounded(x, bits, group):
    groups = x.unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / scale).round() * scale).flatten(-2)


@pytest.mark.parametrize(("scheme", "weight_bits", "bits"), [("W4A8", 4, 8), ("W8A4", 8, 4)])
@torch.no_grad()
def test_scores_match_plain_torch(scheme, weight_bits, bits):
    model = tiny_model(hidden_size=64, intermediate_size=96)
    scores = Evaluator(model, TOKENS.split(1)).evaluate("").scores
    assert scores["float"].divergence == 0
    assert scores["float"].perplexity == pytest.approx(
        float(model(TOKENS, labels=TOKENS).loss.exp()), rel=1e-5
    )
    p = logits(model)[:, :-1].double().softmax(-1)
    for linear in (m for m in model.model.layers.modules() if isinstance(m, nn.Linear)):
        group = 32 if weight_bits == 4 else linear.in_features
        linear.weight.copy_(rounded(linear.weight, weight_bits, group))
        linear.register_forward_pre_hook(lambda m, x: rounded(x[0], bits, m.in_features))
    q = logits(model)[:, :-1].double().softmax(-1)
    expected = float((p * (p / q).log()).sum(-1).mean())
    assert scores[scheme].divergence == pytest.approx(expected, rel=0.02)


def test_the_model_is_left_as_it_was():
    model = tiny_model().bfloat16()
    before, expected = weights(model), logits(model)
    Evaluator(model, TOKENS.split(1)).evaluate("")
    assert_same_weights(model, before)
    assert torch.equal(logits(model), expected)


def test_outliers_are_relative_to_each_token():
    outliers = Outliers()
    outliers(None, (torch.tensor([[[0.0, -6, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]]]),))
    assert outliers.channel_peaks.tolist() == [1, 2, 1, 1]
    assert outliers.peak_to_rms == 1


def test_the_table_says_when_rotation_does_not_help():
    def evaluation(*divergences):
        names = ["float", "W8A8", "W4A8", "W8A4"]
        return Evaluation({n: Score(9, d) for n, d in zip(names, divergences, strict=True)}, {})

    lines = table(evaluation(0, 0.03, 0.3, 5), evaluation(0, 0.005, 0.6, 4.9)).splitlines()
    assert [line.split(maxsplit=5)[5] for line in lines[3:6]] == [
        "helps",
        "makes it worse",
        "does not help",
    ]
    assert lines[-1] == "Rotation does not help this model at W4A8, W8A4."


@pytest.mark.slow
def test_the_published_figures():
    licence = Path("/usr/share/common-licenses/GPL-3")
    if not licence.exists():
        pytest.skip("needs Debian's copy of the GPL-3")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    evaluator = Evaluator(model, token_windows(tokenizer, licence.read_text(), model.config))
    before = evaluator.evaluate("before").scores
    rotate(model)
    after = evaluator.evaluate("after").scores
    assert before["float"].perplexity == pytest.approx(18.46, abs=0.01)
    assert after["float"].perplexity == pytest.approx(18.46, abs=0.01)
    # Measured with dense matrices and other random signs.
    for scheme, expected in {"W8A8": (0.030, 0.005), "W8A4": (5.4, 0.58)}.items():
        got = (before[scheme].divergence, after[scheme].divergence)
        assert got == pytest.approx(expected, rel=0.15)
