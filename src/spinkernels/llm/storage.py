"""A compressed model's folder. docs/formats.md describes it."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..files import store
from ..files.companions import copy_companions
from ..files.contents import blaming
from ..ops.weights import QuantizedWeight
from .config import Config
from .refinement import REFINED_IDS, check_refined_ids, refinement_shapes
from .source import COMPRESSED_WEIGHTS, RECORD_KEY, Folder, check_tensors

#: Version 1 had no refinement.
VERSION = 2


def _checksum(weights: Mapping[str, Any]) -> int:
    """Of the norms, the biases and the refined ids. Each matrix has its own."""
    names = sorted(name for name, value in weights.items() if isinstance(value, np.ndarray))
    return zlib.crc32(b"".join(weights[name].tobytes() for name in names))


def write_compressed(
    path: Path, original: Folder, weights: Mapping[str, Any], recipe: Mapping[str, Any]
) -> None:
    """`recipe` is kept for people to read."""
    store.save(path / COMPRESSED_WEIGHTS, weights)
    if hasattr(os, "posix_fadvise"):
        # Writing leaves the file cached in small pages, and a mapping would have to use those.
        with open(path / COMPRESSED_WEIGHTS, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    record = {"version": VERSION, **recipe, "vectors_crc32": _checksum(weights)}
    settings = original.settings | {RECORD_KEY: record}
    (path / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    copy_companions(original.path, path)


def _check_shapes(config: Config, weights: Mapping[str, Any]) -> None:
    expected = config.shapes
    if (ids := weights.get(REFINED_IDS)) is not None:
        check_refined_ids(config, ids)
        expected = expected | refinement_shapes(config, len(ids)) | {REFINED_IDS: ids.shape}
    check_tensors(expected, {name: value.shape for name, value in weights.items()})


def map_compressed(folder: Folder) -> dict[str, Any]:
    record, path = folder.settings[RECORD_KEY], folder.path / COMPRESSED_WEIGHTS
    version = record.get("version") if isinstance(record, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{folder.path} has format version {version}, and this release reads version "
            f"{VERSION}; upgrade spinkernels"
        )
    if type(version) is not int or version < 1:
        raise ValueError(f"{folder.path}: {RECORD_KEY} in config.json is damaged")
    if not path.is_file():
        raise FileNotFoundError(f"{folder.path} is incomplete: it lacks {COMPRESSED_WEIGHTS}")
    weights = store.load_mapped(path)
    with blaming(path):
        _check_shapes(folder.config, weights)
        bases: dict[int, object] = {}
        for name, value in weights.items():
            if isinstance(value, QuantizedWeight):
                # Products that share an input share its rotation.
                is_right = bases.setdefault(value.shape[1], value.basis) == value.basis
            else:
                is_right = name == REFINED_IDS or (value.ndim == 1 and value.dtype == np.float32)
            if not is_right:
                raise ValueError(
                    f"the model is damaged: {name} is not in the form that it should be"
                )
        if record.get("vectors_crc32") != _checksum(weights):
            raise ValueError("the model is damaged: the checksum of its vectors does not match")
    return weights
