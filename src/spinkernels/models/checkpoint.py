"""Reading and writing checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from .architectures import check_activation, check_mlps
from .record import read_record
from .rotation import install_r4

Source: TypeAlias = str | os.PathLike[str]

# The options of `from_pretrained` that say where the config is.
_LOCATION_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


def load(path: Source, **options: Any) -> Any:
    """The rotated model in a folder or hub repository. `options` go to `from_pretrained`."""
    config = read_config(path, **{key: options[key] for key in _LOCATION_OPTIONS if key in options})
    record = read_record(config)
    if record is None:
        raise ValueError(f"{path} is not a rotated checkpoint; load it with transformers")
    if "R4" not in record.blocks:
        return read_model(path, **options)
    check_activation(record)
    loaded = read_model(path, hidden_act=record.activation, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    check_mlps(model)
    install_r4(model, record)
    return loaded


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    """The libraries report a damaged file with many classes of error, some of them bare."""
    try:
        yield
    except (OSError, ValueError, TypeError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{source} cannot be loaded: {error}") from error


def read_config(source: Source, **options: Any) -> Any:
    # transformers would report a mistyped path as a malformed hub name.
    looks_local = os.path.isabs(source) or os.fspath(source).startswith(".")
    if (looks_local or os.path.exists(source)) and not os.path.isdir(source):
        raise NotADirectoryError(f"{source} is not a folder; give a checkpoint folder or hub name")
    with _reading(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **options)


def read_model(source: Source, *, output_loading_info: bool = False, **options: Any) -> Any:
    # Given a config object, transformers would refuse the options that override its fields.
    options = {"trust_remote_code": False, **options}
    with _reading(source):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, output_loading_info=True, **options
        )
    model, info = loaded
    # transformers only warns, and fills them with random numbers.
    if missing := sorted(info["missing_keys"]):
        raise ValueError(
            f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}"
        )
    return loaded if output_loading_info else model


def read_tokenizer(source: Source) -> Any:
    """The checkpoint's tokenizer, or None for a folder that has none."""
    if os.path.isdir(source) and not any(
        name.startswith(("tokenizer", "vocab", "tekken")) for name in os.listdir(source)
    ):
        return None
    with _reading(source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def cast_weights(model: Any, dtype: str) -> None:
    """Unlike `model.to`, this keeps the rotary frequencies in float32, as loading does."""
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(f"the weights cannot be written: {error}") from error
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
