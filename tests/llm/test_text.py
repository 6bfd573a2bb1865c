"""Tokenising, templates, sampling and streaming."""

import json
import shutil

import numpy as np
import pytest
import transformers

from spinkernels import llm
from spinkernels.llm.sampling import Sampler, _nucleus
from spinkernels.llm.source import find_folder
from spinkernels.llm.tokenizer import Tokenizer
from tests.llm import folders
from tests.llm.folders import copied, edit_json

MESSAGES = [{"role": "system", "content": "Sé <brief>"}, {"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 12}


def greedy_ids(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(model.logits(ids)[-1].argmax()))
    return ids[-count:]


@pytest.mark.parametrize("make", [folders.byte_tokenizer, folders.fallback_tokenizer])
def test_streamed_pieces_join_to_the_decoded_text(checkpoint, tmp_path, rng, make):
    folder, theirs = copied(checkpoint, tmp_path), make()
    theirs.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(find_folder(folder))
    ids = theirs.encode("bé漢b🙂b", add_special_tokens=False).ids
    pieces = list(tokenizer.stream(ids))
    assert "".join(pieces) == "bé漢b🙂b"
    assert len(pieces) >= 3
    for _ in range(2000):
        jumbled = rng.choice([*ids, *range(6)], rng.integers(12)).tolist()
        assert "".join(tokenizer.stream(jumbled)) == theirs.decode(jumbled)
        whole = theirs.decode([*ids, 1, *jumbled])
        assert "bé漢b🙂b" + "".join(tokenizer.stream(jumbled, after=[*ids, 1])) == whole


def test_a_continuation_keeps_its_first_space_and_an_answer_does_not(
    checkpoint, tmp_path, monkeypatch
):
    folder, theirs = copied(checkpoint, tmp_path), folders.fallback_tokenizer()
    theirs.save(str(folder / "tokenizer.json"))
    monkeypatch.setattr(Sampler, "__call__", lambda self, logits: theirs.token_to_id("▁a"))
    model = llm.load(folder)
    for prompt in ("b", "b漢", [theirs.token_to_id("b"), 1]):
        assert "".join(model.generate(prompt, max_tokens=2)) == " a a"
    assert "".join(model.generate([0], max_tokens=2)) == "a a"
    assert "".join(model.chat(MESSAGES, max_tokens=2)) == "a a"


def test_chat_ids_equal_those_of_transformers(checkpoint, model):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert model.encode(MESSAGES) == expected
    assert expected.count(0) == 1
    assert model.encode("Hi") == theirs("Hi")["input_ids"]
    answer = greedy_ids(model, expected, 12)
    assert "".join(model.chat(MESSAGES, **GREEDY)) == theirs.decode(answer, True)


NEW_TOKENS = {"260": {"content": "[user]", "special": True}, "259": {"content": "brief"}}


@pytest.mark.parametrize(
    ("settings", "older"),
    [
        ({"eot_token": "<end>"}, {}),
        ({"extra_special_tokens": {"eot_token": "<end>"}}, {}),
        ({}, {"eos_token": {"content": "<end>"}}),
        ({"added_tokens_decoder": {}}, {"eos_token": "<end>"}),
        ({"added_tokens_decoder": NEW_TOKENS}, {}),
    ],
)
def test_tokens_are_named_and_added_as_in_transformers(compressed, tmp_path, settings, older):
    folder, template = copied(compressed, tmp_path), "{{ eot_token }}{{ pad_token }}"
    edit_json(
        folder / "tokenizer_config.json", chat_template=template + folders.TEMPLATE, **settings
    )
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert llm.load(folder).encode(MESSAGES) == expected
    assert Tokenizer(find_folder(folder)).end_ids == ({1, 2} if older else {1})


def test_a_token_that_only_the_older_file_names_or_that_has_no_id(compressed, model, tmp_path):
    folder = copied(compressed, tmp_path)
    edit_json(folder / "tokenizer_config.json", "bos_token", added_tokens_decoder={})
    (folder / "special_tokens_map.json").write_text('{"bos_token": "<s>", "unk_token": "<brief>"}')
    assert llm.load(folder).encode(MESSAGES) == model.encode(MESSAGES)


def test_a_named_token_of_the_vocabulary_is_never_split(checkpoint, tmp_path):
    folder = copied(checkpoint, tmp_path)
    folders.fallback_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", pad_token="▁a")
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = Tokenizer(find_folder(folder)).encode("b▁a", special_tokens=False)
    assert ids == theirs.encode("b▁a", add_special_tokens=False) == [5, 4]


def test_a_loaded_model_no_longer_needs_its_folder(checkpoint, model, tmp_path):
    folder = copied(checkpoint, tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    loaded = llm.load(folder)
    shutil.rmtree(folder)
    assert loaded.encode(MESSAGES) == model.encode("Hi", special_tokens=False)


def test_files_as_windows_saves_them(compressed, model, tmp_path):
    folder = copied(compressed, tmp_path)
    (folder / "chat_template.jinja").write_text(folders.TEMPLATE)
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert llm.load(folder).encode(MESSAGES) == model.encode(MESSAGES)


@pytest.mark.parametrize(
    "place", ["generation_config.json", "config.json", "tokenizer_config.json"]
)
def test_every_end_token_stops_the_answer(compressed, model, tmp_path, place):
    answer, folder = greedy_ids(model, model.encode("Hi"), 4), copied(compressed, tmp_path)
    tokenizer = folders.byte_tokenizer()
    if place == "tokenizer_config.json":
        edit_json(folder / place, eos_token={"content": tokenizer.id_to_token(answer[-1])})
    else:
        edit_json(folder / place, eos_token_id=[2, answer[-1]])
    expected = tokenizer.decode(answer[: answer.index(answer[-1])])
    assert "".join(llm.load(folder).generate("Hi", **GREEDY)) == expected


def test_a_conversation_reuses_its_cache(model, monkeypatch):
    cache, run, lengths = model.new_cache(), model.logits, []
    list(model.chat(MESSAGES, cache=cache, **GREEDY))
    longer = [*MESSAGES, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "?"}]
    expected = "".join(model.chat(longer, **GREEDY))
    monkeypatch.setattr(
        model, "logits", lambda x, *a, **k: lengths.append(len(x)) or run(x, *a, **k)
    )
    assert "".join(model.chat(longer, cache=cache, **GREEDY)) == expected
    assert lengths[0] <= len(model.encode(longer)) - len(model.encode(MESSAGES))


def test_a_cache_that_is_used_in_the_middle_of_an_answer(model):
    cache, pieces = model.new_cache(), []
    for piece in model.generate("Hi", cache=cache, **GREEDY):
        pieces.append(piece)
        model.logits([7], cache)
    assert len(pieces) > 1
    assert pieces == list(model.generate("Hi", **GREEDY))


def test_a_prompt_or_an_answer_past_the_context(model):
    with pytest.raises(ValueError, match=r"201 tokens.*context is 160"):
        model.generate("a" * 200)
    with pytest.raises(ValueError, match=r"161 tokens.*context is 160"):
        list(model.generate("a" * 157, temperature=0))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_runs_in_a_sandbox(compressed, tmp_path, template, message):
    folder = copied(compressed, tmp_path)
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=f"chat template failed.*{message}"):
        llm.load(folder).chat(MESSAGES)


def test_a_list_of_templates_and_none(compressed, model, tmp_path):
    path = copied(compressed, tmp_path) / "tokenizer_config.json"
    named = [
        {"name": "tool_use", "template": "x"},
        {"name": "default", "template": folders.TEMPLATE},
    ]
    for templates in (named, {entry["name"]: entry["template"] for entry in named}):
        edit_json(path, chat_template=templates)
        assert llm.load(path.parent).encode(MESSAGES) == model.encode(MESSAGES)
    path.write_text(json.dumps({}))
    with pytest.raises(ValueError, match="no chat template"):
        llm.load(path.parent).chat(MESSAGES)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0.5, "top_k": 9}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 9, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1e-320, "top_k": 9}, [0, 1, 0, 0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_sampling_follows_the_distribution(options, expected):
    sampler = Sampler(**{"temperature": 1, "top_k": 0, "top_p": 1, "seed": 0} | options)
    logits = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))
    shares = np.bincount([sampler(logits) for _ in range(4000)], minlength=4) / 4000
    assert np.abs(shares - expected).max() < 0.025
    assert ((shares == 0) == (np.array(expected) == 0)).all()


@pytest.mark.parametrize("top_k", [0, 4])
def test_top_p_stops_at_a_share_that_is_exactly_reached(top_k):
    sampler = Sampler(temperature=1, top_k=top_k, top_p=0.5, seed=0)
    assert {sampler(np.zeros(4, np.float32)) for _ in range(100)} == {0, 1}


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 0}])
@pytest.mark.parametrize(("place", "value"), [(77, np.nan), (77, np.inf), (slice(None), -np.inf)])
def test_logits_that_are_not_finite_are_refused(rng, options, place, value):
    logits = rng.standard_normal(100, np.float32)
    logits[place] = value
    with pytest.raises(ValueError, match="logits are not finite"):
        Sampler(**options)(logits)


@pytest.mark.parametrize("top_p", [1e-20, 0.3, 0.9, 0.9999])
def test_top_p_keeps_what_a_full_sort_would(rng, top_p):
    normal = rng.standard_normal(4999)
    masked = np.where(normal > 2.5, normal, -np.inf)
    for logits in (normal, 6 * normal, normal.round(), masked, np.zeros(4999)):
        order = sorted(range(len(logits)), key=lambda i, logits=logits: -logits[i])
        totals = np.exp(logits[order]).cumsum()
        count = 1 + (totals < top_p * totals[-1]).sum()
        assert _nucleus(logits, np.exp(logits), top_p).tolist() == order[:count]


def test_a_seed_repeats_and_bad_options_are_refused_at_once(model):
    answers = [
        "".join(model.generate("Hi", temperature=1, max_tokens=20, seed=s)) for s in (1, 1, 2)
    ]
    assert answers[0] == answers[1] != answers[2]
    assert list(model.generate("Hi", max_tokens=0)) == []
    for name, value in [("temperature", -1), ("top_k", -1), ("top_p", 0), ("max_tokens", -1)]:
        with pytest.raises(ValueError, match=name):
            model.generate("Hi", **{name: value})
    for messages in ("Hi", [{"role": "user"}], ["Hi"]):
        with pytest.raises(TypeError, match="messages"):
            model.chat(messages)
    with pytest.raises(TypeError, match="special_tokens must be"):
        model.encode("Hi", special_tokens=None)
    with pytest.raises(ValueError, match="not valid Unicode"):
        model.generate("\udc80")
