"""What a file holds, and what one is going to hold, whatever its format."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.plan import Spec
from .stored import Shape, Stored
from .tiles import Job, run_job


class Packed(NamedTuple):
    """A safetensors type that NumPy lacks. The tensor is held as its bytes, and only copied."""

    dtype: str
    shape: Shape


@dataclass
class Contents:
    """The tensors of a file, or of one shard."""

    tensors: dict[str, Stored]
    metadata: dict[str, str] = field(default_factory=dict)
    packed: dict[str, Packed] = field(default_factory=dict)
    compressed: bool = False


@dataclass
class Draft:
    """A file whose layout is known, and whose data is still to be computed."""

    #: Each job, with the names of its outputs.
    jobs: list[tuple[Sequence[str], Job]]
    metadata: dict[str, str]
    packed: dict[str, Packed]
    compressed: bool

    @property
    def specs(self) -> dict[str, Spec]:
        return {
            name: spec
            for names, job in self.jobs
            for name, spec in zip(names, job.outputs, strict=True)
        }

    def only_spec(self, kind: str) -> tuple[str, Spec]:
        """The one tensor, for a format that holds no more."""
        specs = self.specs
        if len(specs) != 1:
            raise ValueError(
                f"{kind} holds one array, but the result has {len(specs)} ({listed(specs)}); "
                "write .safetensors or .npz"
            )
        return next(iter(specs.items()))


class Workshop(NamedTuple):
    """Where drafts are filled in."""

    #: The folder for scratch files. The system's own may be held in memory.
    scratch: Path
    #: Told of each amount of output, in bytes.
    advance: Callable[[float], object]

    def fill(self, draft: Draft, targets: Mapping[str, Stored]) -> None:
        for names, job in draft.jobs:
            run_job(job, [targets[name] for name in names], self.scratch, self.advance)


def listed(names: Mapping[str, object], most: int = 5) -> str:
    return ", ".join([*map(repr, list(names)[:most]), *["..."] * (len(names) > most)])


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Name the file or tensor that an error is about."""
    try:
        yield
    except OSError as error:
        raise OSError(f"{culprit}: {error.strerror or error}") from error
    except MemoryError as error:
        raise MemoryError(f"{culprit}: {str(error) or 'out of memory'}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"{culprit}: {error}") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key!r} appears twice")
        # JSON can spell half of a surrogate pair, which could not be written back.
        (key + value if isinstance(value, str) else key).encode()
        entries[key] = value
    return entries


def _integer(text: str) -> float:
    # As in the safetensors library, -0 is a float, and so not a size.
    return -0.0 if text == "-0" else int(text)


def json_object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_unique_keys, parse_int=_integer)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not a JSON object")
    return value


def is_text_map(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(entry, str) for entry in value.values())
