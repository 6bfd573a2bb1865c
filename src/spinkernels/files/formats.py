"""Reading and writing whichever format a path names."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from .. import atomic
from ..ops.arrays import Array, spec_of
from . import npy, npz, safetensors, sharded, text
from .contents import Contents, Draft, Workshop, blaming, listed
from .drafts import merged
from .stored import File, Stored
from .tiles import scratch_file

_WRITERS = {".npy": npy.write, ".npz": npz.write, ".safetensors": safetensors.write}
_SUFFIXES = (*_WRITERS, *text.SUFFIXES)
_KNOWN = f"{', '.join(_SUFFIXES)} or {sharded.INDEX_SUFFIX}"
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt")


@dataclass
class Source:
    """An open input. A single file counts as one shard."""

    path: Path
    shards: dict[str, Contents]
    index: sharded.Index | None = None
    #: Whether the user named the folder, and so may name a folder for the output.
    is_folder: bool = False

    def tensor(self, name: str | None) -> Stored:
        """The tensor of this name, or with None the only one."""
        tensors = {
            key: tensor
            for shard in self.shards.values()
            for key, tensor in shard.tensors.items()
            if key not in shard.packed
        }
        if name is None and len(tensors) == 1:
            return next(iter(tensors.values()))
        if name is None or name not in tensors:
            cause = "name one as FILE:TENSOR" if name is None else f"none is named {name!r}"
            raise ValueError(f"{self.path} holds the tensors {listed(tensors)}; {cause}")
        return tensors[name]


def is_text(path: Path) -> bool:
    return path.suffix.lower() in text.SUFFIXES


def in_memory(array: Array) -> Stored:
    return Stored.at(io.BytesIO(array.tobytes()), 0, spec_of(array))


def _open(path: Path, files: ExitStack) -> tuple[File, int]:
    # Opening a pipe would wait for ever, and it could not be read out of order.
    if path.exists() and not path.is_file():
        raise ValueError("not a regular file")
    file = files.enter_context(path.open("rb"))
    size = os.fstat(file.fileno()).st_size
    if not size:
        raise ValueError("the file is empty")
    return file, size


def _read_file(
    path: Path, files: ExitStack, dialect: text.Dialect, scratch: Path | None
) -> Contents:
    file, size = _open(path, files)
    suffix, start = path.suffix.lower(), file.read(9)
    file.seek(0)
    # The length that starts a safetensors file can look like a pickle, but a brace follows it.
    if suffix in _PICKLE_SUFFIXES or (npy.PICKLE_START.match(start) and start[8:] != b"{"):
        raise ValueError(f"it is a pickle, and {npy.PICKLE_REFUSAL}")
    if suffix == ".npy":
        return Contents({path.stem: npy.read(file, size)})
    if suffix == ".npz":
        return npz.read(file, files.enter_context(scratch_file(scratch)))
    if suffix == ".safetensors":
        return safetensors.read(file, size)
    if suffix in text.SUFFIXES:
        say = partial(print, f"{path}:", file=sys.stderr)
        return Contents({path.stem: text.read(file, suffix, dialect, say)})
    raise ValueError(f"its format is unknown; the name must end in {_KNOWN}")


def open_source(
    path: Path, files: ExitStack, dialect: text.Dialect | None = None, scratch: Path | None = None
) -> Source:
    """The tensors can be read until `files` closes."""
    dialect = dialect or text.Dialect()
    with blaming(path):
        if is_folder := path.is_dir():
            path = sharded.find_weights(path)
    with blaming(path):
        if not sharded.is_index(path):
            contents = _read_file(path, files, dialect, scratch)
            return Source(path, {path.name: contents}, None, is_folder)
        index = sharded.parse_index(_open(path, files)[0].read())
        shards = {}
        for name in sharded.shard_names(index):
            with blaming(name):
                shards[name] = _read_file(path.parent / name, files, dialect, scratch)
        sharded.check_shards(index, shards)
        return Source(path, shards, index, is_folder)


def split_reference(reference: str) -> tuple[Path, str | None]:
    """The parts of FILE or FILE:TENSOR. Either may hold colons of its own."""
    for colon in re.finditer(":", reference):
        if (path := Path(reference[: colon.start()])).suffix and path.is_file():
            return path, reference[colon.end() :]
    return Path(reference), None


def read_array(reference: str, *, vector: bool = False, longest: int | None = None) -> Array:
    """Load FILE or FILE:TENSOR. With `vector`, one row or column of text has one axis.

    An array with an axis over `longest` is refused unread.
    """
    path, name = split_reference(reference)
    with ExitStack() as files:
        tensor = open_source(path, files).tensor(name)
        if longest and max(tensor.shape, default=0) > longest:
            raise ValueError(f"{path} has shape {tensor.shape}; the limit is {longest} on a side")
        array = tensor.read()
    return array.ravel() if vector and is_text(path) and 1 in array.shape else array


def scratch_folder(out: Path) -> Path:
    """The folder that the output goes to, or that its new folder does."""
    folder = out if out.is_dir() else out.parent
    if not folder.is_dir():
        raise FileNotFoundError(f"{out}: there is no folder {folder}")
    return folder


def _write_file(out: Path, draft: Draft, workshop: Workshop, file: File) -> None:
    suffix = out.suffix.lower()
    if draft.packed and suffix != ".safetensors":
        raise ValueError(f"only .safetensors can hold the packed tensors {listed(draft.packed)}")
    if suffix in text.SUFFIXES:
        text.write(file, draft, workshop, suffix)
    else:
        _WRITERS[suffix](file, draft, workshop)


def _checkpoint_files(index_path: Path, shards: Mapping[str, object]) -> Iterator[Path]:
    return (index_path.parent.resolve() / name for name in (index_path.name, *shards))


def _write_checkpoint(
    out: Path,
    source: Source,
    drafts: Mapping[str, Draft],
    workshop: Workshop,
    *,
    force: bool,
    close_inputs: Callable[[], None],
) -> None:
    """`out` is an index, or a folder."""
    with ExitStack() as cleanup:
        new_folder = None
        if sharded.is_index(out):
            path = out
        elif out.is_dir():
            path = out / source.path.name
        elif os.path.lexists(out):
            raise ValueError("it exists, and is not a folder")
        else:
            new_folder = atomic.temporary_name(out, cleanup)
            new_folder.mkdir()
            path = new_folder / source.path.name
        if path.name != source.path.name:
            drafts = sharded.renamed_shards(drafts, path)
            ours, theirs = (
                set(_checkpoint_files(*checkpoint))
                for checkpoint in ((path, drafts), (source.path, source.shards))
            )
            if ours & theirs:
                raise ValueError("its shards would replace the input's; choose another name")
        how: dict[str, Any] = {"force": force, "close_inputs": close_inputs}
        if sharded.is_index(path):
            sharded.write(path, source.index or {}, drafts, workshop, **how)
        else:
            sharded.write_unsharded(path, drafts[path.name], workshop, **how)
        if new_folder:
            atomic.publish(new_folder, out)


def write_output(
    out: Path,
    source: Source,
    drafts: Mapping[str, Draft],
    workshop: Workshop,
    *,
    force: bool,
    close_inputs: Callable[[], None],
) -> None:
    """A draft for each of the source's shards, as whatever `out` names."""
    if out.suffix.lower() in _SUFFIXES:
        # A symbolic link stays, and what it points to is replaced.
        with atomic.new_file(Path(os.path.realpath(out)), force=force) as file:
            _write_file(out, merged(drafts.values()), workshop, file)
            # Windows cannot replace a file that is open.
            close_inputs()
    elif source.index is not None or source.is_folder:
        _write_checkpoint(out, source, drafts, workshop, force=force, close_inputs=close_inputs)
    else:
        raise ValueError(f"the name must end in one of {', '.join(_SUFFIXES)}")
