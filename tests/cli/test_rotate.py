import json
import shutil
import signal
import sys

import pytest
import torch
import transformers
from matplotlib.image import imread
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import spinkernels.models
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
    capsys.readouterr()
    assert command(source, out) == 0
    printed = capsys.readouterr()
    assert printed.err == ""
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
    printed, log = capsys.readouterr()
    assert "Measuring" not in log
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
    def save_half(model, original, folder):
        model.config.save_pretrained(folder)
        raise OSError("No space left on device")

    shutil.copytree(source, out)
    monkeypatch.setattr(checkpoint, "save", save_half)
    refused("No space left", source, out, "--force")


def test_termination_leaves_no_partial_folder(source, out, monkeypatch):
    def terminate(model, original, folder):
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


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(config))
    return config


def test_a_look_alike_is_refused_by_name(source, out, refused):
    edit_config(source, architectures=["LlavaLlamaForCausalLM"])
    refused("LlavaLlamaForCausalLM cannot be rotated", source, out)
    edit_config(source, architectures=["LlamaForCausalLM"], auto_map={"AutoModel": "mine.Model"})
    refused("auto_map is {'AutoModel': 'mine.Model'}", source, out)
    edit_config(source, drop=["auto_map"])
    tensors = {name: t.clone() for name, t in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"projector.weight": torch.ones(2)}, source / "model.safetensors")
    refused("such as projector.weight", source, out)


def test_all_but_the_weights_stay_as_the_source_has_them(source, out):
    old_keys = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2.0}}
    config = edit_config(source, ["rope_parameters", "dtype"], torch_dtype="float32", **old_keys)
    kept = ["tokenizer.model", "LICENSE.txt", "Notice", "chat_template.jinja"]
    for name in (*kept, "consolidated.pth"):
        (source / name).write_text(name)
    assert command(source, out, "--rotations=R1", "--dtype=float16") == 0
    saved = json.loads((out / "config.json").read_text())
    assert saved.pop("spinkernels_rotation")["blocks"] == {"R1": 80}
    assert saved == config | {"torch_dtype": "float16", "tie_word_embeddings": False}
    for name in (*kept, "tokenizer_config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not (out / "consolidated.pth").exists()
    assert (out / "model.safetensors").stat().st_mode == (out / "Notice").stat().st_mode
    expected = logits(transformers.AutoModelForCausalLM.from_pretrained(source))
    assert_close_in_norm(logits(load(out, dtype=torch.float32)), expected, 3e-3)


def test_a_convention_and_no_matplotlib(source, out, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "spinkernels.models.report", raising=False)
    monkeypatch.delattr(spinkernels.models, "report", raising=False)
    refused("matplotlib", source, out, "--report", __file__)
    assert command(source, out, "--rotations=R4", "--convention=executorch", "-f") == 0
    assert load(out).config.spinkernels_rotation["convention"] == "executorch"
    assert_close_in_norm(logits(load(out)), logits(tiny_model(tie_word_embeddings=True)))


def test_a_missing_extra_is_named(out):
    printed = run_python(f"""
        import sys
        sys.modules["torch"], sys.stderr = None, sys.stdout
        from spinkernels.cli import main
        assert main(["rotate", "model", {str(out)!r}]) == 2
    """)
    assert "pip install '.[models]'" in printed


@pytest.mark.slow
@torch.no_grad()
def test_a_real_model_by_name(out):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert command(name, out, "--dtype=float32") == 0
    tokens = transformers.AutoTokenizer.from_pretrained(out)("Paris is", return_tensors="pt")
    original = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_close_in_norm(load(out)(**tokens).logits, original(**tokens).logits, 1e-4)
