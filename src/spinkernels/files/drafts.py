"""Deciding what the output holds: which tensors an op takes, and what its results are called."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from . import quantized
from .contents import Contents, Draft, blaming, listed
from .tiles import Job, copy_job


@dataclass(frozen=True)
class Action:
    """What happens to each chosen tensor."""

    #: From the tensor's name and its `Stored`, or its `Quantized` and `Scheme` where `dequantizes`.
    make_job: Callable[[str, Any], Job]
    #: How the result is quantised, if it is.
    scheme: quantized.Scheme | None = None
    dequantizes: bool = False

    def output_names(self, name: str, job: Job) -> Sequence[str]:
        if self.scheme:
            return quantized.part_names(name)
        return (name, f"{name}.mean", f"{name}.rstd")[: len(job.outputs)]


def _candidates(contents: Contents, action: Action) -> dict[str, Any]:
    """The parts of a quantised tensor mean nothing alone, so only `dequantize` takes them."""
    found = quantized.quantized_tensors(contents)
    if action.dequantizes:
        return found
    parts = {part for name in found for part in quantized.part_names(name)}
    for name in quantized.weight_descriptions(contents.metadata):
        parts.update(quantized.weight_part_names(name))
    return {name: tensor for name, tensor in contents.tensors.items() if name not in parts}


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _draft(contents: Contents, chosen: dict[str, Any], action: Action, *, named: bool) -> Draft:
    schemes = quantized.read_schemes(contents.metadata)
    made = {}
    for name, tensor in chosen.items():
        with blaming(f"tensor {name!r}") if named else nullcontext():
            if name in contents.packed:
                raise ValueError(f"no op takes its dtype, {contents.packed[name].dtype}")
            job = action.make_job(name, tensor)
        made[name] = action.output_names(name, job), job
    consumed = set(chosen)
    if action.dequantizes:
        consumed = {part for name in chosen for part in quantized.part_names(name)}
        schemes = {name: scheme for name, scheme in schemes.items() if name not in chosen}
        made = {quantized.part_names(name)[0]: entry for name, entry in made.items()}
    elif action.scheme:
        schemes |= {name: action.scheme._replace(dtype=x.dtype.name) for name, x in chosen.items()}
    jobs = [
        made.get(name) or ([name], copy_job(tensor))
        for name, tensor in contents.tensors.items()
        if name in made or name not in consumed
    ]
    metadata = quantized.with_schemes(contents.metadata, schemes)
    return Draft(jobs, metadata, contents.packed, contents.compressed)


def make_drafts(
    shards: dict[str, Contents], action: Action, patterns: Sequence[str]
) -> dict[str, Draft]:
    """A draft for each shard. With no patterns, the action takes every tensor that it can."""
    candidates = {shard: _candidates(contents, action) for shard, contents in shards.items()}
    everything = {name: None for tensors in candidates.values() for name in tensors}
    kind = "quantised tensor" if action.dequantizes else "tensor that is not quantised"
    if not everything:
        if any(quantized.weight_descriptions(shard.metadata) for shard in shards.values()):
            raise ValueError("it holds quantised weights, which `run` only copies; use sk.load")
        raise ValueError(f"it holds no {kind}")
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in everything):
            raise ValueError(f"--tensor {pattern!r} matches none of {listed(everything)}")
    drafts = {}
    for shard, tensors in candidates.items():
        chosen = {
            name: tensor
            for name, tensor in tensors.items()
            if not patterns or any(_matches(name, pattern) for pattern in patterns)
        }
        drafts[shard] = _draft(shards[shard], chosen, action, named=len(everything) > 1)
    _check_unique(name for draft in drafts.values() for names, _ in draft.jobs for name in names)
    return drafts


def _check_unique(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"the result would hold two tensors named {name!r}")
        seen.add(name)


def merged(drafts: Iterable[Draft]) -> Draft:
    """The shards as one file."""
    whole = Draft([], {}, {}, compressed=False)
    schemes: dict[str, quantized.Scheme] = {}
    for draft in drafts:
        schemes |= quantized.read_schemes(draft.metadata)
        for key, value in quantized.with_schemes(draft.metadata, {}).items():
            if whole.metadata.setdefault(key, value) != value:
                raise ValueError(f"the shards differ in their metadata {key!r}; write a folder")
        whole.jobs += draft.jobs
        whole.packed |= draft.packed
        whole.compressed |= draft.compressed
    whole.metadata = quantized.with_schemes(whole.metadata, schemes)
    return whole
