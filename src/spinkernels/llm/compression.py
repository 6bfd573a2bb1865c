"""Compressing a checkpoint: GPTQ, layer by layer, on what the layers already rounded give."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import atomic
from ..ops import checks
from ..ops.arrays import Array
from ..ops.attention import sixteen_bit_element
from ..ops.norms import rms_norm
from ..ops.rounding import rotated_feedback, round_weight
from ..weights.basis import basis_for
from ..weights.gptq import Feedback
from . import calibration
from .cache import Cache
from .config import FINAL_NORM, TABLE, Config, in_layer
from .decoder import Decoder
from .evaluation import divergences
from .memory import zeros_end_to_end
from .model import Model, load
from .nearest import rounded_to_nearest
from .progress import Progress
from .refinement import REFINED_IDS, commonest, refine, refined_count, refinement_of
from .sampling import generator
from .source import (
    COMPRESSED_WEIGHTS,
    Checkpoint,
    Source,
    find_folder,
    local_path,
    open_checkpoint,
)
from .storage import write_compressed
from .tokenizer import Tokenizer
from .widths import checked_bits, choose_widths

# Samples that only measure the result.
_HELD_OUT = 8
# About the share of the time that each phase takes, for the estimate of what is left.
_SAMPLING_SHARE, _LAYERS_SHARE = 0.3, 0.62


class Summary(NamedTuple):
    """What `compress` returns. The sizes are of the weights."""

    bytes_before: int
    bytes_after: int
    #: KL(original ‖ compressed) of the next token, in nats, on samples that did not calibrate it.
    kl: float


def compress(
    source: Source,
    out: str | os.PathLike[str],
    *,
    bits: int = 4,
    text: str | None = None,
    seed: int = 0,
    force: bool = False,
    progress: bool = False,
) -> Summary:
    """Write the model at `source` to the new folder `out`, which appears whole or not at all.

    It is calibrated on its own samples, or on `text`. `force` replaces a model at `out`.
    """
    bits, seed, rng = checked_bits(bits), checks.integer(seed, "seed"), generator(seed)
    if not isinstance(text, str | None):
        raise TypeError(f"text must be the text itself, as a string, not {type(text).__name__}")
    with atomic.new_folder(local_path(out), force=force, inputs=[local_path(source)]) as new:
        folder = find_folder(source)
        if folder.is_compressed:
            raise ValueError(f"{source} is already compressed; start from the original")
        with open_checkpoint(folder) as checkpoint, closing(Progress(progress)) as bar:
            has_tokenizer = text is not None or "tokenizer.json" in folder.text_files
            tokenizer = Tokenizer(folder) if has_tokenizer else None
            ids, held_out = _tokens(folder.config, checkpoint, tokenizer, text, rng, bar)
            opening = calibration.usual_opening(tokenizer) if tokenizer else []
            weights = _rounded(folder.config, checkpoint, ids, opening, bits, seed, bar)
            recipe = {"bits": bits, "seed": seed, "calibration_tokens": ids.size}
            write_compressed(new, folder, weights, recipe)
            del weights
            bar.advance("Checking", 0)
            kl = _divergence(folder.config, checkpoint, load(new), held_out)
            bar.advance("Done", 1)
            return Summary(checkpoint.nbytes, (new / COMPRESSED_WEIGHTS).stat().st_size, kl)


def _tokens(
    config: Config,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    text: str | None,
    rng: np.random.Generator,
    bar: Progress,
) -> tuple[Array, Array]:
    """Those to calibrate on, and those to measure on."""
    length, given = min(calibration.LENGTH, config.context), None
    if tokenizer and text is not None:
        given = calibration.windows_of(text, tokenizer, length, config.vocabulary)
    count = _HELD_OUT + (calibration.SEQUENCES if given is None else 0)
    starts = calibration.openings(count, config.vocabulary, tokenizer, rng)
    bar.advance("Reading", 0)
    decoder = Decoder(config, rounded_to_nearest(config, checkpoint, 8))
    advance = partial(bar.advance, "Sampling", _SAMPLING_SHARE / length)
    samples = calibration.sample(decoder, starts, length, rng, advance)
    return samples[_HELD_OUT:] if given is None else given, samples[:_HELD_OUT]


class _RoundingDecoder(Decoder):
    """It rounds each matrix when it first has that matrix's input."""

    def __init__(self, config: Config, checkpoint: Checkpoint, bits: int, seed: int) -> None:
        self._checkpoint, self._seed = checkpoint, seed
        self._widths = choose_widths(config, bits, refined_count(config))
        self.rounded: dict[str, Any] = {
            n: checkpoint[n] for n in checkpoint if n not in self._widths
        }
        super().__init__(config, self.rounded)

    def round(self, names: Sequence[str], inputs: Array | None) -> Feedback | None:
        width = self.config.shapes[names[0]][1]
        basis, feedback = basis_for(width, rotate=True, seed=self._seed), None
        if inputs is not None:
            feedback = rotated_feedback(calibration.hessian_of(inputs.reshape(-1, width)), basis)
        for name in names:
            matrix = self._checkpoint[name]
            self.rounded[name] = round_weight(matrix, self._widths[name], basis, feedback)
        return feedback

    def round_tables(self, ids: Array, opening: list[int], hidden: Array) -> None:
        """A tied table is rounded last, for its use as the head."""
        config, rounded = self.config, self.rounded
        normed = rms_norm(hidden, rounded[FINAL_NORM], config.eps)
        inputs = {TABLE: None, config.head_name: normed}
        feedbacks = {name: self.round([name], x) for name, x in inputs.items()}
        head = rounded[config.head_name]
        rounded[REFINED_IDS] = common = commonest(config, ids, opening, normed, head)
        for name, feedback in feedbacks.items():
            matrix = self._checkpoint[name]
            rounded[refinement_of(name)] = refine(matrix, rounded[name], common, feedback)

    def project(self, x: Array, names: Sequence[str]) -> list[Array]:
        self.round([f"{name}.weight" for name in names], x)
        return super().project(x, names)


def _through_layers(
    config: Config, decoder_for: Callable[[int], Decoder], hidden: Array, element: str
) -> Array:
    """All the tokens go through one layer before the next, so one layer's pages are enough."""
    sequences, tokens, _ = hidden.shape
    cache = Cache(config, [element] * config.layers, sequences)
    (pages,) = zeros_end_to_end(cache.layer_bytes(tokens)[:1])
    for index in range(config.layers):
        hidden = decoder_for(index).layer(index, hidden, cache, pages, 0)
    return hidden


def _rounded(
    config: Config,
    checkpoint: Checkpoint,
    ids: Array,
    opening: list[int],
    bits: int,
    seed: int,
    bar: Progress,
) -> dict[str, Any]:
    decoder = _RoundingDecoder(config, checkpoint, bits, seed)

    def decoder_for(index: int) -> Decoder:
        bar.advance("Rounding", _LAYERS_SHARE / config.layers)
        return decoder

    embedded = np.asarray(checkpoint[TABLE][ids], np.float32)
    hidden = _through_layers(config, decoder_for, embedded, sixteen_bit_element())
    decoder.round_tables(ids, opening, hidden)
    # In the order of the layers, with the refinement last.
    return dict.fromkeys(config.shapes) | decoder.rounded


def _divergence(config: Config, checkpoint: Checkpoint, compressed: Model, ids: Array) -> float:
    """Against the float32 model, of which only one layer is in memory at a time."""

    def in_float32(*prefixes: str) -> Decoder:
        names = (name for name in checkpoint if name.startswith(prefixes))
        return Decoder(config, {name: np.asarray(checkpoint[name], np.float32) for name in names})

    embedded = np.asarray(checkpoint[TABLE][ids], np.float32)
    hidden = _through_layers(config, lambda i: in_float32(in_layer(i, "")), embedded, "float32")
    head = in_float32(FINAL_NORM, config.head_name)
    pairs = zip(hidden, ids, strict=True)
    return float(np.mean([divergences(head.logits(h), compressed.logits(run)) for h, run in pairs]))
