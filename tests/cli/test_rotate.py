import shutil
import signal

import pytest
import torch
import transformers
from matplotlib.image import imread
from tokenizers import Tokenizer, models, pre_tokenizers

from spinkernels.cli import main
from spinkernels.models import checkpoint, load, rotate
from tests.models.tiny import assert_close_in_norm, assert_same_weights, logits, tiny_model, weights
from tests.support import run_python

WORDS = [f"w{index}" for index in range(97)]


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    tiny_model(tie_word_embeddings=True).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refused(tmp_path, capsys):
    """Check that a command fails with one line, and changes no file."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def check(message, *arguments):
        before = files()
        assert command(*arguments) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]
        assert files() == before

    return check


def command(*arguments):
    return main(["rotate", *map(str, arguments)])


def test_the_default_needs_load(source, out, capsys):
    original = (source / "model.safetensors").read_bytes()
    assert command(source, out) == 0
    printed = capsys.readouterr()
    assert "Rotating layers" in printed.err
    assert "Load it with spinkernels.models.load" in printed.out
    assert_close_in_norm(logits(load(out)), logits(tiny_model(tie_word_embeddings=True)))
    assert transformers.AutoTokenizer.from_pretrained(out)("w5 w9")["input_ids"] == [5, 9]
    assert (source / "model.safetensors").read_bytes() == original
    assert sorted(out.parent.iterdir()) == [out, source]


def test_options_without_r4(source, out):
    out.mkdir()
    assert command(source, out, "--rotations=r1, r2", "--seed=5", "--dtype=bfloat16") == 0
    expected = rotate(tiny_model(tie_word_embeddings=True), ("R1", "R2"), seed=5).bfloat16()
    assert_same_weights(transformers.AutoModelForCausalLM.from_pretrained(out), weights(expected))


def test_report(source, out, tmp_path, capsys):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(WORDS * 3))
    assert command(source, out, "--report", text) == 0
    printed = capsys.readouterr().out
    rows = {words[0]: words[1:] for line in printed.splitlines() if (words := line.split())}
    assert "On 256 tokens" in printed
    assert float(rows["float"][0]) == pytest.approx(float(rows["float"][1]), rel=1e-4)
    assert 0 == float(rows["float"][3]) < float(rows["W8A8"][3]) < float(rows["W8A4"][3])
    assert float(rows["W8A8"][2]) < float(rows["W4A8"][2])
    assert imread(out / "outliers.png").std() > 0
    assert_same_weights(load(out), weights(rotate(tiny_model(tie_word_embeddings=True))))


def test_bad_text(source, out, tmp_path, refused):
    text = tmp_path / "text.txt"
    refused("No such file", source, out, "--report", text)
    text.write_bytes(b"\xff\xfe")
    refused("is not UTF-8 text", source, out, "--report", text)
    text.write_text("")
    refused("2 tokens or more", source, out, "--report", text)


def test_a_folder_without_a_tokenizer(out, tmp_path, refused):
    tiny_model().save_pretrained(tmp_path / "bare")
    refused("needs a tokenizer", tmp_path / "bare", out, "--report", __file__)
    assert command(tmp_path / "bare", out) == 0


def test_only_force_replaces_a_checkpoint(source, out, refused):
    shutil.copytree(source, out)
    (out / "stale.safetensors").touch()
    refused("pass --force", source, out)
    assert command(source, out, "--force") == 0
    assert load(out).config.spinkernels_rotation["seed"] == 0
    assert not (out / "stale.safetensors").exists()


def test_force_replaces_nothing_else(source, out, refused):
    refused("which is in use", source, source, "--force")
    refused("which is in use", source, source.parent, "--force")
    refused("is a file", source, source / "config.json", "--force")
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    refused("holds files but no checkpoint", source, out, "--force")
    shutil.copy(source / "config.json", out)
    refused("holds files but no checkpoint", source, out, "--force")
    (out / "data.bin").touch()
    for config in ('{"port": 80}', '["model_type"]', "not JSON"):
        (out / "config.json").write_text(config)
        refused("holds files but no checkpoint", source, out, "--force")


def test_a_failed_save_keeps_the_old_checkpoint(source, out, refused, monkeypatch):
    def save_half(model, tokenizer, folder):
        model.config.save_pretrained(folder)
        raise OSError("No space left on device")

    shutil.copytree(source, out)
    monkeypatch.setattr(checkpoint, "save", save_half)
    refused("No space left", source, out, "--force")


def test_termination_leaves_no_partial_folder(source, out, monkeypatch):
    def terminate(model, tokenizer, folder):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(checkpoint, "save", terminate)
    with pytest.raises(SystemExit):
        command(source, out)
    assert list(out.parent.iterdir()) == [source]


def test_bad_models(source, out, tmp_path, refused):
    refused("absent is not a folder", tmp_path / "absent", out)
    refused("choose one or more", source, out, "--rotations=R3")
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    refused("'gpt2' cannot be rotated", tmp_path / "gpt2", out)
    rotate(tiny_model()).save_pretrained(tmp_path / "rotated")
    refused("already rotated", tmp_path / "rotated", out)
    tiny_model().model.save_pretrained(tmp_path / "headless")
    refused("LlamaModel cannot be rotated", tmp_path / "headless", out)
    tiny_model().config.save_pretrained(tmp_path / "headless")
    refused("lm_head.weight", tmp_path / "headless", out)
    (source / "model.safetensors").write_bytes(b"cut short")
    refused("cannot be loaded", source, out)


def test_a_classifier_is_not_turned_into_a_language_model(out, tmp_path, refused):
    config = tiny_model(tie_word_embeddings=True).config
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path / "classifier")
    refused("LlamaForSequenceClassification cannot be rotated", tmp_path / "classifier", out)


def test_a_missing_extra_is_named(out):
    printed = run_python(f"""
        import sys
        sys.modules["torch"], sys.stderr = None, sys.stdout
        from spinkernels.cli import main
        assert main(["rotate", "model", {str(out)!r}]) == 2
    """)
    assert "pip install 'spinkernels[models]'" in printed


@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_by_name(out):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert command(name, out, "--dtype=float32") == 0
    tokens = transformers.AutoTokenizer.from_pretrained(out)("Paris is", return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_close_in_norm(load(out)(**tokens).logits, original(**tokens).logits, 1e-4)
