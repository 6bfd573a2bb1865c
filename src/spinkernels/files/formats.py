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

from .. import atomic
from ..ops.arrays import Array, spec_of
from . import npy, npz, safetensors, sharded, text
from .contents import Contents, Draft, Workshop, blaming, listed
from .stored import File, Stored
from .tiles import scratch_file

_WRITERS = {".npy": npy.write, ".npz": npz.write, ".safetensors": safetensors.write}
_SUFFIXES = (*_WRITERS, *text.SUFFIXES)
_KNOWN = f"{', '.join(_SUFFIXES)} or {sharded.INDEX_SUFFIX}"
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt")
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]")


@dataclass
class Source:
    """An open input. A single file counts as one shard."""

    path: Path
    shards: dict[str, Contents]
    index: sharded.Index | None = None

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
    if suffix in _PICKLE_SUFFIXES or (_PICKLE_START.match(start) and start[8:] != b"{"):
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
        if path.is_dir():
            path = sharded.find_index(path)
    with blaming(path):
        if not path.name.endswith(sharded.INDEX_SUFFIX):
            return Source(path, {path.name: _read_file(path, files, dialect, scratch)})
        index = sharded.parse_index(_open(path, files)[0].read())
        shards = {}
        for name in sharded.shard_names(index):
            with blaming(name):
                shards[name] = _read_file(path.parent / name, files, dialect, scratch)
        sharded.check_shards(index, shards)
        return Source(path, shards, index)


def split_reference(reference: str) -> tuple[Path, str | None]:
    """The parts of FILE or FILE:TENSOR. Either may hold colons of its own."""
    for colon in re.finditer(":", reference):
        if (path := Path(reference[: colon.start()])).suffix and path.is_file():
            return path, reference[colon.end() :]
    return Path(reference), None


def read_array(reference: str, *, vector: bool = False) -> Array:
    """Load FILE or FILE:TENSOR. With `vector`, one row or column of text has one axis."""
    path, name = split_reference(reference)
    with ExitStack() as files:
        array = open_source(path, files).tensor(name).read()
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


def write_checkpoint(
    out: Path,
    source: Source,
    drafts: Mapping[str, Draft],
    workshop: Workshop,
    *,
    force: bool,
    close_inputs: Callable[[], None],
) -> None:
    """`out` is an index, or a folder for one."""
    assert source.index is not None
    with ExitStack() as cleanup:
        new_folder = None
        if out.name.endswith(sharded.INDEX_SUFFIX):
            index_path = out
        elif out.is_dir():
            index_path = out / source.path.name
        elif os.path.lexists(out):
            raise ValueError("it exists, and is not a folder")
        else:
            new_folder = atomic.temporary_name(out, cleanup)
            new_folder.mkdir()
            index_path = new_folder / source.path.name
        if index_path.name != source.path.name:
            drafts = sharded.renamed_shards(drafts, index_path)
            ours, theirs = (
                set(_checkpoint_files(*checkpoint))
                for checkpoint in ((index_path, drafts), (source.path, source.shards))
            )
            if ours & theirs:
                raise ValueError("its shards would replace the input's; choose another name")
        sharded.write(
            index_path, source.index, drafts, workshop, force=force, close_inputs=close_inputs
        )
        if new_folder:
            atomic.publish(new_folder, out)


def names_one_file(out: Path) -> bool:
    return out.suffix.lower() in _SUFFIXES


def write_single(
    out: Path, draft: Draft, workshop: Workshop, *, force: bool, close_inputs: Callable[[], None]
) -> None:
    if not names_one_file(out):
        raise ValueError(f"the name must end in one of {', '.join(_SUFFIXES)}")
    # A symbolic link stays, and what it points to is replaced.
    with atomic.new_file(Path(os.path.realpath(out)), force=force) as file:
        _write_file(out, draft, workshop, file)
        # Windows cannot replace a file that is open.
        close_inputs()
