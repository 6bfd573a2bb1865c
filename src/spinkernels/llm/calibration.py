"""What a model is calibrated on: its own samples or a text, and the Hessians that those give."""

from collections.abc import Callable

import numpy as np

from ..ops.arrays import Array
from ..ops.attention import sixteen_bit_element
from .cache import Cache, int8_where_safe
from .decoder import Decoder
from .sampling import draw
from .tokenizer import Tokenizer

# Many short samples are more varied than a few long ones, and drift less into English.
SEQUENCES, LENGTH = 128, 128
# One sample in this many begins as a conversation does.
_CHAT_EVERY = 4
# Tokenising takes about 150 bytes of memory for each character, so a long text is cut to excerpts.
_EXCERPT = 8_000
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
_PHRASES = _OTHER_LANGUAGES * 3


def openings(
    count: int, vocabulary: int, tokenizer: Tokenizer | None, rng: np.random.Generator
) -> list[list[int]]:
    """How each sample begins: with a random token, a chat up to the user's first word, or a phrase.

    The phrases, in other languages, take the last places of a batch that has room for them all.
    """
    begin = _begin(tokenizer) if tokenizer else []
    starts = [[*begin, int(token)] for token in rng.integers(vocabulary, size=count)]
    if tokenizer and (ids := _chat_opening(tokenizer)):
        starts[::_CHAT_EVERY] = [ids] * len(starts[::_CHAT_EVERY])
    if tokenizer and count > len(_PHRASES):
        for place, phrase in enumerate(_PHRASES, count - len(_PHRASES)):
            # A tokenizer may drop every character of a script that it lacks.
            if ids := tokenizer.encode(phrase, special_tokens=False):
                starts[place] = [*begin, *ids]
    check_ids([token for start in starts for token in start], vocabulary)
    return starts


def usual_opening(tokenizer: Tokenizer) -> list[int]:
    """Tokens that most prompts begin with, and that a text does not hold."""
    return _begin(tokenizer) + _chat_opening(tokenizer)


def _begin(tokenizer: Tokenizer) -> list[int]:
    """The token that comes before any text. Some tokenizers add one only after it, or none."""
    added = tokenizer.encode("", special_tokens=True)[:1]
    return added if tokenizer.encode("a", special_tokens=True)[:1] == added else []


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
    """Up to `SEQUENCES` runs of tokens, spread evenly over the text, and begun as prompts are."""
    if len(text) > SEQUENCES * _EXCERPT:
        firsts = np.linspace(0, len(text) - _EXCERPT, SEQUENCES, dtype=np.intp)
        text = "".join(text[first : first + _EXCERPT] for first in firsts)
    ids = tokenizer.encode(text, special_tokens=False)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens; calibration needs at least {length}")
    begin, count = _begin(tokenizer), min(SEQUENCES, len(ids) // length)
    check_ids(begin + ids, vocabulary)
    taken = length - len(begin)
    starts = np.linspace(0, len(ids) - taken, count, dtype=np.intp)
    return np.array([begin + ids[start : start + taken] for start in starts])


def hessian_of(inputs: Array) -> Array:
    """`inputs.T @ inputs`, as if there had been more tokens, whose channels were unrelated.

    Few tokens for their width leave directions that seem unused, and GPTQ would move its errors
    there. So for each channel, this adds one token with the channels' own sizes, and one with the
    median size in all. At two tokens to a channel, that cuts the error by a sixth.
    """
    tokens, width = inputs.shape
    hessian: Array = inputs.T @ inputs
    energies = hessian.diagonal()
    hessian[np.diag_indices(width)] += width / tokens * (energies + np.median(energies))
    return hessian
