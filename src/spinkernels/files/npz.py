"""NumPy's .npz format. A zip member cannot be read out of order, so each goes through scratch."""

import io
import json
import shutil
import zipfile
from contextlib import suppress
from dataclasses import replace

import numpy as np

from . import npy
from .contents import Contents, Draft, Workshop, blaming, is_text_map, json_object
from .stored import File, Stored
from .tiles import scratch_file

#: The member that holds metadata, as a JSON object in a 0-d string.
METADATA = "__metadata__"
_COPY_BYTES = 1 << 20
_LONGEST_NAME = 0xFFFF - len(".npy")


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo, scratch: File) -> Stored:
    start = scratch.seek(0, io.SEEK_END)
    with archive.open(member) as source:
        shutil.copyfileobj(source, scratch, _COPY_BYTES)
    end = scratch.tell()
    scratch.seek(start)
    return npy.read(scratch, end)


def _take_metadata(tensors: dict[str, Stored]) -> dict[str, str]:
    """A member of that name in any other form is the user's own, and stays a tensor."""
    member = tensors.get(METADATA)
    if member and member.shape == () and member.dtype.kind == "U":
        with suppress(ValueError):
            encoding = "utf-32-be" if member.dtype.str[0] == ">" else "utf-32-le"
            metadata = json_object(member.read().tobytes().decode(encoding), METADATA)
            if is_text_map(metadata):
                del tensors[METADATA]
                return metadata
    return {}


def read(file: File, scratch: File) -> Contents:
    tensors = {}
    try:
        if file.read(4) not in (b"PK\3\4", b"PK\5\6"):
            raise zipfile.BadZipFile("it does not start as a zip file does")
        with zipfile.ZipFile(file) as archive:
            members = [m for m in archive.infolist() if m.file_size or not m.filename.endswith("/")]
            for member in members:
                name = member.filename.removesuffix(".npy")
                with blaming(f"member {member.filename!r}"):
                    if name in tensors:
                        raise ValueError("it appears twice")
                    tensors[name] = _extract(archive, member, scratch)
    except (OSError, ValueError, MemoryError):
        raise
    except Exception as error:
        # Each decompressor has its own class of error, and Python can be built without any.
        raise ValueError(f"truncated, damaged or not a .npz archive: {error}") from None
    metadata = _take_metadata(tensors)
    compressed = any(member.compress_type != zipfile.ZIP_STORED for member in members)
    return Contents(tensors, metadata, compressed=compressed)


def write(file: File, draft: Draft, workshop: Workshop) -> None:
    specs = draft.specs
    headers = {name: npy.header(spec) for name, spec in specs.items()}
    if draft.metadata and METADATA in specs:
        raise ValueError(f"a tensor is named {METADATA!r}, which is where the metadata goes")
    if any("\0" in name for name in specs):
        raise ValueError("a tensor's name holds a NUL, which a zip archive cannot store")
    if too_long := [name for name in specs if len(name.encode()) > _LONGEST_NAME]:
        raise ValueError(
            f"the name {too_long[0][:40]!r}... has over {_LONGEST_NAME:,} bytes, which a zip "
            "archive cannot store; write .safetensors"
        )
    method = zipfile.ZIP_DEFLATED if draft.compressed else zipfile.ZIP_STORED
    with zipfile.ZipFile(file, "w", method) as archive:
        for names, job in draft.jobs:
            with scratch_file(workshop.scratch) as scratch:
                targets, offset = {}, 0
                for name in names:
                    targets[name] = Stored.at(scratch, offset, specs[name])
                    offset += specs[name].nbytes
                workshop.fill(replace(draft, jobs=[(names, job)]), targets)
                scratch.seek(0)
                for name in names:
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        member.write(headers[name])
                        for left in range(specs[name].nbytes, 0, -_COPY_BYTES):
                            member.write(scratch.read(min(left, _COPY_BYTES)))
        if draft.metadata:
            with archive.open(f"{METADATA}.npy", "w") as member:
                np.save(member, np.array(json.dumps(draft.metadata)), allow_pickle=False)
