"""Reading and writing checkpoints."""

import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from ..files import companions
from .architectures import check_activation, check_mlps
from .record import CONFIG_KEY, read_record
from .rotation import R4_MARKER, install_r4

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
    wants_info = options.pop("output_loading_info", False)
    if "R4" not in record.blocks:
        model, info = _read_model(path, **options)
        return (model, info) if wants_info else model
    check_activation(record)
    with _expecting_r4_markers():
        model, info = _read_model(path, hidden_act=record.activation, **options)
    info["unexpected_keys"] = {key for key in info["unexpected_keys"] if R4_MARKER not in key}
    check_mlps(model)
    install_r4(model, record)
    return (model, info) if wants_info else model


@contextmanager
def _expecting_r4_markers() -> Iterator[None]:
    """The model is stock while it loads, so transformers would report the markers as unexpected."""

    def has_more_to_say(entry: logging.LogRecord) -> bool:
        rows = re.findall(r".*\|.*(?:UNEXPECTED|MISSING|MISMATCH|CONVERSION)", entry.getMessage())
        return not rows or any(R4_MARKER not in row for row in rows)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(has_more_to_say)
    try:
        yield
    finally:
        logger.removeFilter(has_more_to_say)


@contextmanager
def _reading(source: Source) -> Iterator[None]:
    """The libraries report a damaged file with many classes of error, some of them bare."""
    try:
        yield
    except (OSError, ValueError, TypeError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{source} cannot be loaded: {error}") from error


def hide_progress_bars() -> None:
    """Those of transformers and of the hub's downloads, which would litter a log."""
    disable_progress_bar()  # type: ignore[no-untyped-call]


def read_config(source: Source, **options: Any) -> Any:
    # transformers would report a mistyped path as a malformed hub name.
    looks_local = os.path.isabs(source) or os.fspath(source).startswith(".")
    if (looks_local or os.path.exists(source)) and not os.path.isdir(source):
        raise NotADirectoryError(f"{source} is not a folder; give a checkpoint folder or hub name")
    with _reading(source):
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **options)


def _read_model(source: Source, **options: Any) -> tuple[Any, dict[str, Any]]:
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
    return model, info


def read_whole_model(source: Source) -> Any:
    """The model, if saving it again would lose none of the checkpoint's tensors."""
    model, info = _read_model(source)
    if extra := sorted(info["unexpected_keys"]):
        raise ValueError(
            f"{source} has {len(extra)} tensors that a stock {type(model).__name__} lacks, and "
            f"that would be lost, such as {extra[0]}"
        )
    return model


def read_tokenizer(source: Path) -> Any:
    """The folder's tokenizer, or None if it has none."""
    if not any(name.startswith(("tokenizer", "vocab", "tekken")) for name in os.listdir(source)):
        return None
    with _reading(source):
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def cast_weights(model: Any, dtype: str) -> None:
    """Unlike `model.to`, this keeps the rotary frequencies in float32, as loading does."""
    for weight in model.parameters():
        weight.data = weight.data.to(getattr(torch, dtype))


def local_folder(source: Source) -> Path:
    """A folder with the checkpoint's config, and whichever it has of the files that are kept."""
    if os.path.isdir(source):
        return Path(source)
    with _reading(source):
        try:
            return Path(
                snapshot_download(str(source), allow_patterns=["config.json", *companions.PATTERNS])
            )
        except OSError as error:
            # Offline, the cache may hold the model without its licence.
            if not (cached := getattr(error, "snapshot_path", None)):
                raise
            print(f"Keeping only the files that are cached. {error}", file=sys.stderr)
            return Path(cached)


def save(model: Any, original: Path, folder: Path) -> None:
    """Write new weights, and keep the rest as it is in `original`.

    transformers would write the config and the tokenizer in its own newest dialect, from which
    older versions and other runtimes silently lose such settings as `rope_theta`.
    """
    try:
        model.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(f"the weights cannot be written: {error}") from error
    # safetensors makes files that only their owner can read.
    for weights in folder.glob("*.safetensors"):
        with suppress(OSError):
            shutil.copymode(folder / "config.json", weights)
    config, new = (json.loads((f / "config.json").read_bytes()) for f in (original, folder))
    config |= {key: new[key] for key in (CONFIG_KEY, "hidden_act", "tie_word_embeddings")}
    dtype_keys = config.keys() & {"dtype", "torch_dtype"} or {"dtype"}
    config |= dict.fromkeys(dtype_keys, new["dtype"])
    # It names the original's file of weights.
    config.pop("transformers_weights", None)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    companions.copy_companions(original, folder)
