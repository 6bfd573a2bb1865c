"""`compress`, `chat` and `evaluate`."""

import io
import json
import os
import re
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from spinkernels import llm
from spinkernels.cli import main
from spinkernels.llm.calibration import windows_of
from spinkernels.llm.evaluation import first_ids, quality
from spinkernels.llm.tokenizer import Tokenizer
from tests.llm.folders import VOCABULARY, copied, fallback_tokenizer
from tests.support import ROOT

GREEDY = ["--temperature", "0", "--max-tokens", "8"]


def run(capsys, *words):
    status = main(list(map(str, words)))
    return status, *capsys.readouterr()


def answer(model, *turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
    return "".join(model.chat(messages, temperature=0, max_tokens=8))


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def readline(self):
        if (line := super().readline()) == "^C\n":
            raise KeyboardInterrupt
        return line


def test_compress_reports_progress_sizes_and_kl(checkpoint, tmp_path, capsys):
    words = "compress", checkpoint, tmp_path / "out", "--bits", 8
    status, out, err = run(capsys, *words)
    assert status == 0
    assert re.search(r"0\.\d MB before, 0\.\d MB after.*\nKL from the original: 0\.\d{4}", out)
    assert re.search(r"Sampling +\d+% after 00:\d\d, about 00:\d\d left\n", err)
    assert "\r" not in err
    status, _, err = run(capsys, *words)
    assert (status, err.count("\n"), "--force" in err) == (2, 1, True)
    assert run(capsys, *words, "-f")[0] == 0


def test_a_prompt_given_or_piped(compressed, model, capsys, monkeypatch):
    status, out, err = run(capsys, "chat", compressed, "--prompt", "a\nb", *GREEDY)
    assert (status, out) == (0, answer(model, "a\nb") + "\n")
    assert re.fullmatch(r"\[[\d.]+ tokens a second\]\n", err)
    monkeypatch.setattr("sys.stdin", io.StringIO("a\nb\n"))
    assert run(capsys, "chat", compressed, *GREEDY)[:2] == (0, out)


@pytest.mark.parametrize(("tokens", "rate"), [(8, "4.0"), (2, "0.1")])
def test_the_rate_leaves_out_loading_kernels(compressed, capsys, monkeypatch, tokens, rate):
    now = [0.0]

    def chat(self, messages, cache, **_):
        for seconds in [10, 10, *[0.25] * 6][:tokens]:
            cache.ids.append(0)
            now[0] += seconds
            yield "a"

    monkeypatch.setattr(llm.Model, "chat", chat)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    assert run(capsys, "chat", compressed, "--prompt", "a")[2] == f"[{rate} tokens a second]\n"


def test_a_pipe_is_read_as_a_file_is(compressed, model, capsys, monkeypatch):
    def piping(data):
        pipe = data and io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n")
        monkeypatch.setattr("sys.stdin", pipe)
        return run(capsys, "chat", compressed, *GREEDY)

    assert piping("é\r\nb\r\n".encode("utf-8-sig"))[:2] == (0, answer(model, "é\nb") + "\n")
    assert "not UTF-8" in piping("a".encode("utf-16"))[2]
    assert "prompt is empty" in piping(None)[2]


@contextmanager
def unread(stream):
    reader, writer = os.pipe()
    os.close(reader)
    buffering = 1 if stream == "sys.stderr" else -1
    with open(writer, "w", buffering) as pipe, pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, pipe)
        yield


def test_a_reader_that_leaves_is_no_error(compressed, capsys):
    for words in (
        ["chat", compressed, "--prompt", "a", *GREEDY],
        ["evaluate", compressed, "--text", compressed / "LICENSE"],
        ["info"],
    ):
        with unread("sys.stdout"):
            assert run(capsys, *words) == (141, "", "")


def test_help_and_mistakes_that_nobody_reads(tmp_path):
    with unread("sys.stdout"), pytest.raises(SystemExit, match="0"):
        main(["--help"])
    with unread("sys.stderr"):
        assert main(["chat", str(tmp_path), "--prompt", "a"]) == 2


def test_a_compression_outlives_the_reader_of_its_progress(checkpoint, tmp_path, capsys):
    with unread("sys.stderr"):
        assert run(capsys, "compress", checkpoint, tmp_path / "out", "--bits", 8)[0] == 0
    assert llm.load(tmp_path / "out").nbytes


def test_answers_reach_a_file_in_utf8_with_standard_error_closed(compressed, monkeypatch):
    monkeypatch.setattr(llm.Model, "chat", lambda *_, **__: iter(["こんにちは"]))
    monkeypatch.setattr("sys.stdout", file := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr("sys.stderr", None)
    assert main(["chat", str(compressed), "--prompt", "a"]) == 0
    assert file.buffer.getvalue().decode().strip() == "こんにちは"
    sys.stderr.close()


def test_a_long_text_is_not_tokenised_whole(checkpoint, model, tmp_path, capsys, monkeypatch):
    text, encode, lengths = "".join(map(str, range(500_000))), Tokenizer.encode, []
    assert first_ids(model, text, 3000) == model.encode(text[:3000], special_tokens=False)
    (path := tmp_path / "long.txt").write_text(text)

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", counting)
    assert run(capsys, "evaluate", checkpoint, "--text", path, "--tokens", 16)[0] == 0
    assert max(lengths) < 2000
    windows = windows_of(text, model._tokenizer, 100, VOCABULARY)
    assert max(lengths) < len(text) / 2
    ends = [model.encode(end) for end in (text[:99], text[-99:])]
    assert (windows.shape, windows[[0, -1]].tolist()) == ((128, 100), ends)


def test_a_conversation_survives_ctrl_c_and_a_full_context(compressed, model, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", Terminal(f"a\n^C\n\n{'x' * 200}\nb\n/new\nb\n"))
    status, out, err = run(capsys, "chat", compressed, *GREEDY)
    first = answer(model, "a")
    assert (status, out) == (
        0,
        f"{first}\n{answer(model, 'a', first, 'b')}\n{answer(model, 'b')}\n",
    )
    assert "context is 160; type /new" in err


def test_evaluate_agrees_with_torch(compressed, checkpoint, model, tmp_path, capsys):
    text = "Grüße aus der Küche. " * 5
    (tmp_path / "a.txt").write_text(text, encoding="utf-8-sig")
    words = "evaluate", compressed, "--against", checkpoint, "--text", tmp_path / "a.txt"
    results = json.loads(run(capsys, *words, "--json")[1])
    ids = model.encode(text, special_tokens=False)
    ours, theirs = (
        torch.tensor(m.logits(ids)).double() for m in (model, llm.load(checkpoint, bits=None))
    )
    loss = torch.nn.functional.cross_entropy(ours[:-1], torch.tensor(ids[1:]))
    pair = ours.log_softmax(1), theirs.softmax(1)
    expected = {
        "tokens": len(ids),
        "perplexity": np.exp(loss.item()),
        "kl": torch.nn.functional.kl_div(*pair, reduction="batchmean").item(),
        "top1_agreement": (ours.argmax(1) == theirs.argmax(1)).double().mean().item(),
        "bytes": model.nbytes,
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert results["tokens_per_second"] > 0
    assert "top-1 agreement" in run(capsys, *words)[1]


def test_evaluate_refuses_another_tokenizer(compressed, checkpoint, tmp_path, capsys):
    other = copied(checkpoint, tmp_path)
    fallback_tokenizer().save(str(other / "tokenizer.json"))
    words = "evaluate", compressed, "--against", other, "--text", other / "LICENSE"
    assert "tokenizers differ" in run(capsys, *words)[2]
    (other / "tokenizer.json").unlink()
    assert run(capsys, *words)[0] == 0


def test_a_mistake_is_one_line(compressed, tmp_path, capsys):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    for message, *words in [
        ("not a folder", "chat", tmp_path / "absent", "--prompt", "a"),
        ("prompt is empty", "chat", compressed, "--prompt", " "),
        ("top_p must be", "chat", tmp_path / "absent", "--prompt", "a", "--top-p", 2),
        ("gives 0 tokens", "evaluate", compressed, "--text", tmp_path / "empty.txt"),
        ("not UTF-8", "compress", compressed, tmp_path / "out", "--text", tmp_path / "latin.txt"),
    ]:
        status, out, err = run(capsys, *words)
        assert (status, out, err.count("\n"), message in err) == (2, "", 1, True), err


def test_a_real_model_answers_sensibly(capsys):
    words = "--prompt", "What is the capital of France?", "--temperature", 0
    assert "Paris" in run(capsys, "chat", "HuggingFaceTB/SmolLM2-135M-Instruct", *words)[1]


OTHER_LANGUAGES = [
    "Der Gemeinderat hat am Dienstag entschieden, das alte Schwimmbad nicht abzureißen. "
    "Stattdessen soll es in den kommenden drei Jahren umgebaut werden. Viele Anwohner hatten "
    "zuvor Unterschriften gesammelt, weil ihre Kinder sonst in die nächste Stadt fahren müssten.",
    "Поезд задержался на два часа из-за сильного снегопада. Пассажиры ждали в тёплом зале, "
    "пили чай и звонили родным. Только к полуночи пути расчистили, и состав отправился на север.",
    "这座小城靠近海边，夏天的游客很多。每天清晨，渔民把刚捕到的鱼送到市场，"
    "附近的饭馆就开始准备午饭。到了冬天，街上安静下来，许多商店也提前关门。",
]


@pytest.mark.slow
def test_a_real_model_keeps_its_quality(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert llm.compress(name, tmp_path / "out").bytes_after <= 90e6
    for text in ("docs/architecture.md", "src/spinkernels/llm/config.py"):
        words = "evaluate", tmp_path / "out", "--against", name, "--text", ROOT / text, "--json"
        assert json.loads(run(capsys, *words)[1])["kl"] <= 0.035
    original = llm.load(name, bits=None)
    runs = [original.encode(text) for text in OTHER_LANGUAGES]
    assert quality(llm.load(tmp_path / "out"), original, runs)["kl"] <= 0.06
