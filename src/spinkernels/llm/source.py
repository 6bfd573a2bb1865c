"""Finding a model's folder, on disk or on the hub, and checking it before any work is done."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..files import companions
from ..files.contents import blaming, json_object, listed
from ..files.formats import open_source
from ..files.sharded import USUAL_FILE
from ..files.stored import Stored
from ..ops.arrays import Array
from ..ops.checks import FLOAT_DTYPES
from ..ops.magnitudes import row_peaks
from .config import HEAD, TABLE, Config, read_config

Source: TypeAlias = str | os.PathLike[str]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

#: The config's key, and the file of weights, that mark a compressed model.
RECORD_KEY, COMPRESSED_WEIGHTS = "spinkernels_compression", "spinkernels.safetensors"

_USUAL_INDEX = f"{USUAL_FILE}.index.json"
_WEIGHT_FILES = [USUAL_FILE, "model-*.safetensors", _USUAL_INDEX]
_TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
]
# Old checkpoints stored this buffer, which follows from the config.
_IGNORED_SUFFIX = "rotary_emb.inv_freq"


class Folder(NamedTuple):
    path: Path
    #: config.json, as it is stored and as the decoder needs it.
    settings: dict[str, Any]
    config: Config
    #: The tokenizer's files. They are read now, since the folder may change before they are needed.
    text_files: dict[str, bytes]

    @property
    def is_compressed(self) -> bool:
        return RECORD_KEY in self.settings


def local_path(name: Source) -> Path:
    """With ~ expanded. `Path.expanduser` would raise a RuntimeError for an unknown user."""
    return Path(os.path.expanduser(name))


def find_folder(source: Source) -> Folder:
    """A model on the hub is refused by its config, before its weights are fetched."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a folder or a hub name, not {type(source).__name__}")
    if (path := local_path(source)).is_dir():
        return _read_folder(path)
    name = os.fspath(source)
    if path.exists() or path.is_absolute() or name.startswith((".", "~")) or name.count("/") != 1:
        raise NotADirectoryError(f"{name} is not a folder, nor a hub name such as owner/model")
    _read_folder(_download(name, ["config.json"]))
    wanted = ["config.json", COMPRESSED_WEIGHTS, *_WEIGHT_FILES, *companions.PATTERNS]
    return _read_folder(_download(name, wanted))


def _download(name: str, patterns: list[str]) -> Path:
    # It takes as long to import as everything else together, and a folder does not need it.
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        # Offline, the cache may hold the model without some of its companions.
        cached = getattr(error, "snapshot_path", None)
        if cached and any(Path(cached).glob("*.safetensors")):
            return Path(cached)
        # The hub's client and its transport have many classes of error, with no common base.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise OSError(f"{name} is not a folder, and cannot be downloaded: {cause}") from error


def _read_folder(path: Path) -> Folder:
    if not (path / "config.json").is_file():
        raise FileNotFoundError(f"{path} has no config.json, so it is not a model's folder")
    texts = {name: (path / name).read_bytes() for name in _TEXT_FILES if (path / name).is_file()}
    with blaming(path / "config.json"):
        settings = json_object((path / "config.json").read_bytes(), "it")
        folder = Folder(path, settings, read_config(settings), texts)
        named = settings.get("transformers_weights")
        # A compressed model keeps its source's settings, but has a file of its own.
        if not folder.is_compressed and named not in (None, USUAL_FILE, _USUAL_INDEX):
            raise ValueError(f"transformers_weights names {named!r:.60}; {USUAL_FILE} is read")
        return folder


def check_tensors(expected: Shapes, shapes: Shapes) -> None:
    if missing := {name: None for name in expected if name not in shapes}:
        raise ValueError(f"the model is incomplete: it lacks {listed(missing, 3)}")
    if extra := {name: None for name in shapes if name not in expected}:
        raise ValueError(f"the model has tensors that its architecture lacks: {listed(extra, 3)}")
    for name, wanted in expected.items():
        if shapes[name] != wanted:
            raise ValueError(f"{name} has shape {shapes[name]}, but the config says {wanted}")


class Checkpoint(Mapping[str, Array]):
    """An uncompressed model's tensors. Each is read when it is asked for, and is not kept."""

    def __init__(self, tensors: dict[str, Stored]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        """A vector as float32, and a matrix in its stored type, which is often half the size."""
        tensor = self._tensors[name].read()
        if not np.isfinite(row_peaks(tensor.reshape(-1, tensor.shape[-1]))).all():
            raise ValueError(f"the model is damaged: {name} holds a NaN or an infinity")
        return tensor if tensor.ndim == 2 else tensor.astype(np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.spec.nbytes for tensor in self._tensors.values())


@contextmanager
def open_checkpoint(folder: Folder) -> Iterator[Checkpoint]:
    if not any(folder.path.glob("*.safetensors*")):
        pickled = [
            p.name for suffix in ("bin", "pt", "pth") for p in folder.path.glob(f"*.{suffix}")
        ]
        cause = f"; {pickled[0]} is pickled, which could run code" if pickled else ""
        raise FileNotFoundError(f"{folder.path} has no weights in .safetensors files{cause}")
    with ExitStack() as files:
        shards = open_source(folder.path, files).shards
        if USUAL_FILE not in shards and (folder.path / USUAL_FILE).exists():
            raise ValueError(
                f"{folder.path} holds both {USUAL_FILE} and shards; remove whichever is out of date"
            )
        tensors = {
            name: tensor
            for shard in shards.values()
            for name, tensor in shard.tensors.items()
            if not name.endswith(_IGNORED_SUFFIX)
        }
        with blaming(folder.path):
            if folder.config.is_tied and HEAD in tensors:
                head = tensors.pop(HEAD)
                table = tensors.setdefault(TABLE, head)
                if table is not head and not np.array_equal(table.read(), head.read()):
                    raise ValueError(f"tie_word_embeddings is set, but {HEAD} differs from {TABLE}")
            for name, tensor in tensors.items():
                if tensor.dtype.name not in FLOAT_DTYPES and name in folder.config.shapes:
                    raise ValueError(f"{name} is {tensor.dtype}: the model is already quantised")
            shapes = {name: tensor.shape for name, tensor in tensors.items()}
            check_tensors(folder.config.shapes, shapes)
        yield Checkpoint(tensors)
