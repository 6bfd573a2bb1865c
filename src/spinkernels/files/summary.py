"""What `spinkernels info FILE` prints. It reads headers, and no tensor of a safetensors file."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..ops.quantize import DEQUANTIZE
from ..ops.weights import read_description
from . import formats, quantized, store
from .contents import Contents, blaming


def summary(path: Path) -> list[str]:
    """A line for each tensor, and one for them all."""
    with ExitStack() as files:
        if formats.is_text(path):
            shards = list(formats.open_source(path, files).shards.values())
        else:
            shards = store.open_shards(path, files)
        with blaming(path):
            rows = sorted(row for shard in shards for row in _rows(shard))
    size = sum(tensor.spec.nbytes for shard in shards for tensor in shard.tensors.values())
    names, shapes = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    lines = [f"{name:<{names}}  {shape:>{shapes}}  {kind}" for name, shape, kind in rows]
    return [*lines, f"{len(rows)} tensor{'s' * (len(rows) != 1)} in {size:,} bytes"]


def _row(name: str, shape: Sequence[int], kind: str) -> tuple[str, str, str]:
    return name if name.isprintable() else repr(name), "x".join(map(str, shape)) or "scalar", kind


def _rows(contents: Contents) -> Iterator[tuple[str, str, str]]:
    parts = set[str]()
    for name, (q, scheme) in quantized.quantized_tensors(contents).items():
        parts.update(quantized.part_names(name))
        with blaming(f"quantised tensor {name!r}"):
            problem = DEQUANTIZE.planner(q.values.spec, q.scales.spec, q.bits, q.group, "float32")
            steps = [
                f"{type(s).__name__.lower()}({repr(s).partition('(')[2]}" for s in scheme.stages
            ]
        groups = f"groups of {q.group}" if q.group else "a scale for each row"
        ops = " + ".join([*steps, "quantize"]).replace("()", "")
        origin = f"from {scheme.dtype} by {ops}" if scheme.chain else "origin not recorded"
        yield _row(name, problem.outputs["out"].shape, f"{q.bits} bits, {groups}, {origin}")
    for name, description in quantized.weight_descriptions(contents.metadata).items():
        parts.update(own := quantized.weight_part_names(name))
        with blaming(f"weight {name!r}"):
            shape, bits, (_, block, seed) = read_description(description)
            if lost := [part for part in own if part not in contents.tensors]:
                raise ValueError(f"it has lost its part {lost[0]!r}")
        basis = f"rotated in blocks of {block} with seed {seed}" if block else "not rotated"
        yield _row(name, shape, f"{bits} bits, a weight for linear, {basis}")
    for name in contents.tensors.keys() - parts:
        tensor = contents.tensors[name]
        dtype, sizes = contents.packed.get(name, (str(tensor.dtype), tensor.shape))
        yield _row(name, sizes, dtype)
