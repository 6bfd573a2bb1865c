"""Checkpoints that are several safetensors files and an index, as Hugging Face saves them."""

import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from .. import atomic
from . import safetensors
from .contents import Contents, Draft, Workshop, blaming, is_text_map, json_object, listed

INDEX_SUFFIX = ".safetensors.index.json"
# A variant's name goes on either side of "index": model.safetensors.index.fp16.json.
_INDEX_NAME = re.compile(r"(.*)\.safetensors(\.[\w-]+)?\.index(\.[\w-]+)?\.json", re.DOTALL)
USUAL_FILE = "model.safetensors"
Index = dict[str, Any]


def is_index(path: Path) -> bool:
    return bool(_INDEX_NAME.fullmatch(path.name))


def _stem(index_path: Path) -> str:
    """That of the same checkpoint as one file: model, or model.fp16."""
    return _INDEX_NAME.sub(r"\1\2\3", index_path.name)


def find_weights(folder: Path) -> Path:
    """The folder's index, or else its one file of tensors. Variants come second, as in loaders."""
    names = sorted(path.name for path in folder.iterdir())
    if USUAL_FILE in names:
        # Saving one file over shards, transformers deletes them but leaves their index.
        names = [name for name in names if not _has_lost_its_shards(folder / name)]
    found = (
        [name for name in names if name.endswith(INDEX_SUFFIX)]
        or [name for name in names if name == USUAL_FILE]
        or [name for name in names if _INDEX_NAME.fullmatch(name)]
        or [name for name in names if name.endswith(".safetensors")]
    )
    if len(found) != 1:
        held = listed(dict.fromkeys(found)) or f"no *.safetensors or *{INDEX_SUFFIX}"
        raise ValueError(f"the folder holds {held}; name the file to read")
    if re.search(r"-\d+-of-0*([2-9]|[1-9]\d+)\b", found[0]):
        raise ValueError(f"the folder holds the shard {found[0]}, but no index or other shard")
    return folder / found[0]


def _has_lost_its_shards(path: Path) -> bool:
    shards = _indexed(path) if path.name == f"{USUAL_FILE}.index.json" else []
    return bool(shards) and not any(path.with_name(shard).exists() for shard in shards)


def parse_index(text: bytes) -> Index:
    index = json_object(text, "the index")
    if not is_text_map(index.get("weight_map")):
        raise ValueError("the index needs a weight_map from tensor names to file names")
    for shard in shard_names(index):
        # Windows has both separators and drives, so its rules are the stricter.
        if PureWindowsPath(shard).name != shard or not shard.endswith(".safetensors"):
            raise ValueError(f"the shard {shard!r} must be a .safetensors file beside the index")
    return index


def shard_names(index: Index) -> list[str]:
    return sorted(set(index["weight_map"].values()))


def check_shards(index: Index, shards: Mapping[str, Contents]) -> None:
    for name, shard in index["weight_map"].items():
        if name not in shards[shard].tensors:
            raise ValueError(f"the index puts tensor {name!r} in {shard}, which does not hold it")


def renamed_shards(drafts: Mapping[str, Draft], index_path: Path) -> dict[str, Draft]:
    """Named after their index, so that two checkpoints can share a folder."""
    stem = _stem(index_path)
    return {
        f"{stem}-{number:05}-of-{len(drafts):05}.safetensors": draft
        for number, draft in enumerate(drafts.values(), 1)
    }


def _write_index(path: Path, original: Index, drafts: Mapping[str, Draft]) -> None:
    places = {name: shard for shard, draft in drafts.items() for name in draft.specs}
    index = original | {"weight_map": dict(sorted(places.items()))}
    metadata = original.get("metadata")
    if isinstance(metadata, dict) and "total_size" in metadata:
        total = sum(spec.nbytes for draft in drafts.values() for spec in draft.specs.values())
        index["metadata"] = metadata | {"total_size": total}
    with atomic.new_file(path, force=True) as file:
        file.write(json.dumps(index, indent=2).encode() + b"\n")


def _indexed(index_path: Path) -> list[str]:
    """The shards of the index on disk, if there is a sound one."""
    try:
        return shard_names(parse_index(index_path.read_bytes())) if index_path.is_file() else []
    except ValueError:
        return []


def _drop_unless_indexed(folder: Path, shards: Iterable[str]) -> None:
    """Ask the disk which are in use, since an interrupt can come on either side of a rename."""
    with suppress(OSError):
        in_use = {name for path in folder.iterdir() if is_index(path) for name in _indexed(path)}
        for name in set(shards) - in_use:
            (folder / name).unlink(missing_ok=True)


def write_unsharded(
    path: Path, draft: Draft, workshop: Workshop, *, force: bool, close_inputs: Callable[[], None]
) -> None:
    """A folder's one file. It takes the place of a sharded checkpoint of the same name."""
    indexes = [p for p in path.parent.iterdir() if is_index(p) and _stem(p) == path.stem]
    for index_path in indexes:
        with blaming(index_path.name):
            atomic.check_replaceable(index_path, force=force)
    with blaming(path.name), atomic.new_file(path, force=force) as file:
        safetensors.write(file, draft, workshop)
        close_inputs()
    for index_path in indexes:
        old = set(_indexed(index_path)) - {path.name}
        index_path.unlink()
        _drop_unless_indexed(path.parent, old)


def write(
    index_path: Path,
    index: Index,
    drafts: Mapping[str, Draft],
    workshop: Workshop,
    *,
    force: bool,
    close_inputs: Callable[[], None],
) -> None:
    """At every moment, the index names a whole checkpoint: the old one or the new."""
    folder = index_path.parent
    single = folder / f"{_stem(index_path)}.safetensors"
    if single.name not in drafts and single.exists():
        raise ValueError(f"{single}: loaders would read it and not the shards; move it away first")
    for name in (index_path.name, *drafts):
        with blaming(name):
            atomic.check_replaceable(folder / name, force=force)
    with ExitStack() as cleanup:
        written = {name: atomic.temporary_name(folder / name, cleanup) for name in drafts}
        for name, draft in drafts.items():
            with atomic.durable_file(written[name], folder / name) as file:
                safetensors.write(file, draft, workshop)
        close_inputs()
        with blaming(index_path.name):
            atomic.check_replaceable(index_path, force=force)

        # Several files cannot be replaced in one step. So the index first moves to the new shards
        # under spare names, which frees the usual names for them.
        tag = secrets.token_hex(4)
        spare = {name: (folder / name).with_suffix(f".{tag}.safetensors") for name in drafts}
        passing = [*_indexed(index_path), *(path.name for path in spare.values())]
        cleanup.callback(_drop_unless_indexed, folder, passing)
        for name in drafts:
            atomic.publish(written[name], spare[name])
        _write_index(index_path, index, {spare[name].name: drafts[name] for name in drafts})
        try:
            for name in drafts:
                os.link(spare[name], written[name])
        except OSError:
            # Without hard links the spare names stay, and the old shards go.
            for name in drafts:
                (folder / name).unlink(missing_ok=True)
            return
        for name in drafts:
            atomic.publish(written[name], folder / name)
        _write_index(index_path, index, drafts)
