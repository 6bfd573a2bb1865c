"""A model's config.json, in the spelling of transformers 4 or 5, reduced to what the decoder needs.

The architectures differ only in these fields.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.linear.layout import MOST_COLUMNS
from ..ops.attention import NO_WINDOW

TABLE, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
#: A layer's products, with those that share an input together.
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
OUTPUT, GATE_UP, DOWN = ("self_attn.o_proj",), ("mlp.gate_proj", "mlp.up_proj"), ("mlp.down_proj",)

_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
#: For each model_type: its class, and what transformers assumes for a key that is left out.
_ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
# Far beyond any real model. They keep a damaged config from asking for endless work.
_MOST_LAYERS, _LARGEST_HEAD, _MOST_POSITIONS = 1024, 1024, 1 << 30


def in_layer(index: int, name: str) -> str:
    return f"model.layers.{index}.{name}"


@dataclass(frozen=True, eq=False)
class Config:
    vocabulary: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    eps: float
    #: For each layer, how many positions a token sees.
    windows: tuple[int, ...]
    #: Rope's angle for each pair in a head, at position 1.
    frequencies: NDArray[np.float32]
    is_tied: bool
    #: The products that have a bias.
    biased: tuple[str, ...]
    #: Whether each head of the queries and keys has an RMS norm.
    norms_heads: bool

    def __deepcopy__(self, _: object) -> "Config":
        """A model knows its caches by it, so a copy of both together must still match."""
        return self

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def head_name(self) -> str:
        return TABLE if self.is_tied else HEAD

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        sizes = [(queries, self.width), *[(keys, self.width)] * 2, (self.width, queries)]
        sizes += [*[(self.inner_width, self.width)] * 2, (self.width, self.inner_width)]
        products = dict(zip(QKV + OUTPUT + GATE_UP + DOWN, sizes, strict=True))
        layer: dict[str, tuple[int, ...]] = {f"{n}.weight": size for n, size in products.items()}
        layer |= {f"{name}.bias": products[name][:1] for name in self.biased}
        layer |= {f"{n}_layernorm.weight": (self.width,) for n in ("input", "post_attention")}
        if self.norms_heads:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_size,) for name in "qk"}
        return {
            **dict.fromkeys([TABLE, self.head_name], (self.vocabulary, self.width)),
            **{in_layer(i, name): size for i in range(self.layers) for name, size in layer.items()},
            FINAL_NORM: (self.width,),
        }


def _count(settings: dict[str, Any], key: str, most: int, default: int | None = None) -> int:
    value = default if settings.get(key) is None else settings[key]
    if type(value) is not int or not 1 <= value <= most:
        raise ValueError(f"{key} is {value!r:.40}; it must be a whole number from 1 to {most:,}")
    return value


def _positive(settings: dict[str, Any], key: str, default: float | None = None) -> float:
    value: Any = settings.get(key, default)
    if type(value) not in (int, float) or not 1e-30 < value < 1e30:
        raise ValueError(f"{key} is {value!r:.40}; it must be a positive number")
    return float(value)


def _flag(settings: dict[str, Any], key: str) -> bool:
    if not isinstance(value := settings.get(key), bool | None):
        raise ValueError(f"{key} is {value!r:.40}; it must be true or false")
    return bool(value)


def _refuse_unsupported(settings: dict[str, Any]) -> None:
    kind, classes = settings.get("model_type"), settings.get("architectures")
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise ValueError(
            f"the architecture {kind!r:.40} is not supported; {', '.join(_ARCHITECTURES)} are"
        )
    if classes and classes != [_ARCHITECTURES[kind][0]]:
        raise ValueError(f"{classes!r:.80} is not supported; {_ARCHITECTURES[kind][0]} is")
    if settings.get("auto_map"):
        raise ValueError("the model has code of its own (auto_map), which is never run")
    if settings.get("is_causal") not in (None, True):
        raise ValueError("attention in both directions (is_causal is off) is not supported")
    if (scheme := settings.get("quantization_config") or settings.get("quantization")) is not None:
        method = scheme.get("quant_method", scheme) if isinstance(scheme, dict) else scheme
        raise ValueError(f"the checkpoint is already quantised ({method!r:.60}); use the original")
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ValueError(f"the activation {activation!r:.80} is not supported; silu is")


def _frequencies(settings: dict[str, Any], head_size: int) -> NDArray[np.float32]:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ValueError(f"the rope settings {given!r:.80} are not supported")
    rope = settings | given
    if rope.get("partial_rotary_factor") not in (None, 1) or rope.get("rope_interleaved"):
        raise ValueError("rope with partial_rotary_factor or rope_interleaved is not supported")
    # In float32, like the definition that the model was trained with.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / head_size
    frequencies = 1 / np.float32(_positive(rope, "rope_theta", 10000)) ** exponents
    kind = given.get("rope_type", given.get("type", "default"))
    if kind == "linear":
        frequencies /= _positive(rope, "factor")
    elif kind == "llama3":
        # Slow pairs are stretched by the factor, fast ones are not, and those between are blended.
        low, high = (_positive(rope, f"{end}_freq_factor") for end in ("low", "high"))
        key, context = "original_max_position_embeddings", rope["max_position_embeddings"]
        # For this key alone, transformers prefers the one outside the rope's settings.
        trained = _count(settings if settings.get(key) else given, key, _MOST_POSITIONS, context)
        turns = frequencies * (trained / (2 * math.pi))
        kept = np.clip((turns - low) / max(high - low, 1e-30), 0, 1)
        frequencies *= kept + (1 - kept) / _positive(rope, "factor")
    elif kind != "default":
        raise ValueError(
            f"the rope type {kind!r:.40} is not supported; default, linear, llama3 are"
        )
    return np.asarray(frequencies, np.float32)


def _windows(settings: dict[str, Any], layers: int) -> tuple[int, ...]:
    kind, types = settings["model_type"], settings.get("layer_types")
    if types and not (isinstance(types, list) and all(t in _LAYER_TYPES for t in types)):
        raise ValueError(f"layer_types {types!r:.80} may list only {' and '.join(_LAYER_TYPES)}")
    slides = kind == "mistral" or (kind != "llama" and _flag(settings, "use_sliding_window"))
    if not slides or settings["sliding_window"] is None:
        return (NO_WINDOW,) * layers
    window = _count(settings, "sliding_window", _MOST_POSITIONS)
    if types is None:
        if kind == "mistral":
            return (window,) * layers
        if type(first := settings.get("max_window_layers", 28)) is not int:
            raise ValueError(f"max_window_layers is {first!r:.40}; it must be a whole number")
        return tuple(window if index >= first else NO_WINDOW for index in range(layers))
    if not types or len(types) != layers:
        raise ValueError(f"layer_types must have an entry for each of {layers} layers")
    return tuple(window if name == "sliding_attention" else NO_WINDOW for name in types)


def read_config(settings: dict[str, Any]) -> Config:
    """Whatever the decoder would get wrong is refused by name."""
    _refuse_unsupported(settings)
    kind = settings["model_type"]
    settings = _ARCHITECTURES[kind][1] | settings
    width = _count(settings, "hidden_size", MOST_COLUMNS)
    heads = _count(settings, "num_attention_heads", width)
    kv_heads = _count(settings, "num_key_value_heads", heads, heads)
    head_size = _count(
        settings, "head_dim", min(_LARGEST_HEAD, MOST_COLUMNS // heads), width // heads
    )
    if heads % kv_heads or head_size % 2:
        raise ValueError(
            f"{heads} heads of size {head_size} cannot share {kv_heads} keys: "
            "num_key_value_heads must divide num_attention_heads, and head_dim be even"
        )
    biased: tuple[str, ...] = QKV if kind == "qwen2" else ()
    if kind in ("llama", "qwen3") and _flag(settings, "attention_bias"):
        biased += QKV + OUTPUT
    if kind == "llama" and _flag(settings, "mlp_bias"):
        biased += GATE_UP + DOWN
    return Config(
        vocabulary=_count(settings, "vocab_size", _MOST_POSITIONS),
        width=width,
        inner_width=_count(settings, "intermediate_size", MOST_COLUMNS),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=_count(settings, "max_position_embeddings", _MOST_POSITIONS),
        eps=_positive(settings, "rms_norm_eps", 1e-6),
        windows=_windows(settings, _count(settings, "num_hidden_layers", _MOST_LAYERS)),
        frequencies=_frequencies(settings, head_size),
        is_tied=_flag(settings, "tie_word_embeddings"),
        biased=biased,
        norms_heads=kind == "qwen3",
    )
