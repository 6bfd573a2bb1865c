"""Between text and token ids: the tokenizer, the chat template, and the end tokens."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

import tokenizers
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..files.contents import blaming, json_object
from .source import Folder

Messages = Sequence[Mapping[str, Any]]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _settings_in(folder: Folder, name: str) -> dict[str, Any]:
    with blaming(folder.path / name):
        return json_object(folder.text_files.get(name, "{}"), "it")


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """What a template knows as bos_token, eos_token and so on."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        named |= settings[key] if isinstance(settings.get(key), dict) else {}
    spelled = {name: t.get("content") if isinstance(t, dict) else t for name, t in named.items()}
    return {name: text for name, text in spelled.items() if isinstance(text, str)}


class Tokenizer:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        if (definition := folder.text_files.get("tokenizer.json")) is None:
            raise FileNotFoundError(f"{folder.path} has no tokenizer.json, which text needs")
        try:
            # As a string it would take four times its size, at the peak of a model's memory.
            self._tokenizer = tokenizers.Tokenizer.from_buffer(definition.removeprefix(BOM_UTF8))
        except Exception as error:  # The library raises the bare class.
            raise ValueError(f"{folder.path / 'tokenizer.json'} is damaged: {error}") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = own = _settings_in(folder, "tokenizer_config.json")
        older = _settings_in(folder, "special_tokens_map.json")
        # As in transformers, the older file decides unless the config is of the newer kind.
        self._special = _named_tokens(older | own if "added_tokens_decoder" in own else own | older)
        self._add_missing_tokens(own.get("added_tokens_decoder") or {})
        self.end_ids = self._read_end_ids(own, older)

    def _add_missing_tokens(self, added: Any) -> None:
        """A fine-tuned model may list its new tokens in the config alone."""
        known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        try:
            listed = [added[index] for index in sorted(added, key=int)]
            # A named token is never split either, but is not given an id that no model has learnt.
            texts = (
                t for t in self._special.values() if self._tokenizer.token_to_id(t) is not None
            )
            named = [{"content": text, "special": True} for text in texts]
            for token in listed + named:
                if token["content"] not in known:
                    known.add(token["content"])
                    options = {name: token[name] for name in _TOKEN_OPTIONS if name in token}
                    self._tokenizer.add_tokens([tokenizers.AddedToken(token["content"], **options)])
        except (LookupError, TypeError, ValueError):
            path = self._folder.path / "tokenizer_config.json"
            raise ValueError(f"{path}: added_tokens_decoder must map ids to tokens") from None

    def _read_end_ids(self, *token_settings: dict[str, Any]) -> set[int]:
        generation = _settings_in(self._folder, "generation_config.json")
        names = (_named_tokens(settings).get("eos_token", "") for settings in token_settings)
        ends = list(map(self._tokenizer.token_to_id, names))
        for settings in (generation, self._folder.settings):
            given = settings.get("eos_token_id")
            ends += given if isinstance(given, list) else [given]
        if odd := [end for end in ends if not isinstance(end, int | None)]:
            raise ValueError(f"{self._folder.path}: eos_token_id holds {odd[0]!r:.40}, not an id")
        return {end for end in ends if end is not None}

    def encode(self, text: str, *, special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=special_tokens).ids)

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Pieces that join to exactly the decoding of all the ids, each once it is certain.

        SentencePiece drops the space that begins a text, but not where it continues `after`.
        """
        # The previous piece's tokens are decoded again, since a token's text can depend on them.
        window = list(islice(filter(self._is_whole_text, reversed(after)), 1))
        sent = len(window)

        def unsent() -> str:
            decode = self._tokenizer.decode
            return str(decode(window)[len(decode(window[:sent])) :])

        for token in ids:
            window.append(token)
            if self._ends_bytes(token) and (piece := unsent()) and not piece.endswith("\ufffd"):
                yield piece
                window = window[sent:]
                sent = len(window)
        if piece := unsent():
            yield piece

    def _ends_bytes(self, token: int) -> bool:
        """A run of byte tokens is decoded as a whole, and so is not final until it has ended."""
        is_byte = _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(token) or "")
        return not is_byte and bool(self._tokenizer.decode([token, token]))

    def _is_whole_text(self, token: int) -> bool:
        return self._ends_bytes(token) and "\ufffd" not in self._tokenizer.decode([token])

    @cached_property
    def template(self) -> str | None:
        if (stored := self._folder.text_files.get("chat_template.jinja")) is not None:
            with blaming(self._folder.path / "chat_template.jinja"):
                return stored.decode("utf-8-sig")
        template = self._settings.get("chat_template")
        if isinstance(template, dict):
            template = template.get("default")
        elif isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next((t.get("template") for t in named if t.get("name") == "default"), None)
        return template if isinstance(template, str) else None

    def render(self, messages: Messages) -> str:
        """The conversation as the model saw it in training, up to where its answer begins."""
        if self.template is None:
            raise ValueError(f"{self._folder.path} has no chat template; use an instruction model")
        variables = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            return str(self._compiled.render(messages=messages, **variables, **self._special))
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template failed: {error}") from None

    @cached_property
    def _compiled(self) -> Any:
        """With the settings and helpers that templates are written for."""
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda x, **k: json.dumps(x, **{"ensure_ascii": False, **k})
        helpers = {"raise_exception": _refuse, "strftime_now": lambda s: datetime.now().strftime(s)}
        return sandbox.from_string(self.template or "", helpers)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class _GenerationTag(Extension):
    """Templates mark the assistant's part with it, for training. Here it is only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def checked_messages(messages: object) -> Messages:
    example = '[{"role": "user", "content": "Hello"}]'
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list such as {example}, not {type(messages).__name__}")
    if not messages:
        raise ValueError(f"messages is empty; give a list such as {example}")
    for index, message in enumerate(messages):
        keys = ("role", "content")
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(k), str) for k in keys
        ):
            raise TypeError(f'messages[{index}] needs a "role" and a "content" that are strings')
    return messages
