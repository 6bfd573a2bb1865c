"""The tokens that a model is calibrated on: its own samples, or a text."""

from collections.abc import Callable

import numpy as np

from ..ops.arrays import Array
from ..ops.attention import sixteen_bit_element
from .cache import Cache, int8_where_safe
from .decoder import Decoder
from .sampling import draw
from .tokenizer import Tokenizer

SEQUENCES, LENGTH = 64, 256
# One sample in this many begins as a conversation does.
_CHAT_EVERY = 4
# Tokenising takes about 150 bytes of memory for each character, so a long text is cut to excerpts.
_EXCERPT = 16_000
_PLACEHOLDER = "\N{OBJECT REPLACEMENT CHARACTER}"
# Left alone, a model writes nearly all English and code. GPTQ would then move its errors to where
# they harm other languages, whose KL would be over half as large again.
_OTHER_LANGUAGES = (
    "Als wir am nächsten Morgen",
    "Il y a plusieurs raisons pour lesquelles",
    "Según los datos de la última",
    "Dopo la fine della guerra, gli",
    "Não é possível dizer se os",
    "Volgens de onderzoekers is het",
    "Efter många år i utlandet flyttade hon",
    "În ultimii ani, tot mai mulți",
    "W małym mieście nad rzeką mieszkał",
    "Když jsme se večer vrátili domů,",
    "Bu nedenle şehirde yaşayan",
    "Menurut laporan yang diterbitkan",
    "Trong những năm gần đây,",
    "В последние годы всё больше",
    "Щоб приготувати цю страву, потрібно",
    "Την επόμενη μέρα, οι κάτοικοι",
    "随着时间的推移，人们",
    "這個問題可以從三個方面",
    "私たちが毎日使っている",
    "그 다음 날 아침에 우리는",
    "في السنوات الأخيرة،",
    "در این مقاله به بررسی",
    "पिछले कुछ वर्षों में",
    "เมื่อหลายปีก่อน มี",
)


def openings(
    count: int, vocabulary: int, tokenizer: Tokenizer | None, rng: np.random.Generator
) -> list[list[int]]:
    """How each sample begins: with a random token, a chat up to the user's first word, or a phrase.

    The phrases, in other languages, take the last places of a batch that is mostly not theirs.
    """
    begin = tokenizer.encode("", special_tokens=True)[:1] if tokenizer else []
    starts = [[*begin, int(token)] for token in rng.integers(vocabulary, size=count)]
    if tokenizer and (ids := _chat_opening(tokenizer)):
        starts[::_CHAT_EVERY] = [ids] * len(starts[::_CHAT_EVERY])
    if tokenizer and count > 2 * len(_OTHER_LANGUAGES):
        for place, phrase in enumerate(_OTHER_LANGUAGES, count - len(_OTHER_LANGUAGES)):
            # A tokenizer may drop every character of a script that it lacks.
            if ids := tokenizer.encode(phrase, special_tokens=False):
                starts[place] = [*begin, *ids]
    check_ids([token for start in starts for token in start], vocabulary)
    return starts


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    """Empty without a template, or with one that wants more than a user's message."""
    try:
        chat = tokenizer.render([{"role": "user", "content": _PLACEHOLDER}])
    except ValueError:
        return []
    return tokenizer.encode(chat.partition(_PLACEHOLDER)[0], special_tokens=False)


def check_ids(ids: list[int], vocabulary: int) -> None:
    if max(ids) >= vocabulary:
        raise ValueError(f"the tokenizer gives id {max(ids)}, and the model has {vocabulary} ids")


def sample(
    decoder: Decoder,
    starts: list[list[int]],
    length: int,
    rng: np.random.Generator,
    advance: Callable[[], object],
) -> Array:
    """Continue them all to `length` tokens, at temperature 1 and as one batch."""
    elements = int8_where_safe(decoder.config, decoder.weights, sixteen_bit_element())
    cache = Cache(decoder.config, elements, len(starts))
    cache.reserve(length)
    ids = np.empty((len(starts), length), np.intp)
    ids[:, 0] = [start[0] for start in starts]
    for position in range(1, length):
        hidden = decoder.forward(ids[:, position - 1, None], cache, position - 1)
        logits = decoder.logits(hidden)[:, 0]
        if not np.isfinite(logits.max()):
            raise ValueError("the model's logits are not finite; its weights may be damaged")
        ids[:, position] = [
            start[position] if position < len(start) else draw(row, rng)
            for start, row in zip(starts, logits, strict=True)
        ]
        advance()
    return ids


def windows_of(text: str, tokenizer: Tokenizer, length: int, vocabulary: int) -> Array:
    """Up to `SEQUENCES` runs of tokens, spread evenly over the text."""
    if len(text) > SEQUENCES * _EXCERPT:
        firsts = np.linspace(0, len(text) - _EXCERPT, SEQUENCES, dtype=np.intp)
        text = "".join(text[first : first + _EXCERPT] for first in firsts)
    ids = tokenizer.encode(text, special_tokens=False)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens; calibration needs at least {length}")
    check_ids(ids, vocabulary)
    starts = np.linspace(0, len(ids) - length, min(SEQUENCES, len(ids) // length), dtype=np.intp)
    return np.array([ids[start : start + length] for start in starts])
