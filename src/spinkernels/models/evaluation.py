"""Measuring what simulated quantisation costs a model, and where its outliers are."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm.auto import tqdm

from .. import dequantize, quantize

WINDOWS, WINDOW_TOKENS = 4, 512
FLOAT = "float"
#: The bits of the weights and of the activations.
SCHEMES = {"W8A8": (8, 8), "W4A8": (4, 8), "W8A4": (8, 4)}
#: The 4-bit weights that share a scale. At 8 bits a whole output channel does.
WEIGHT_GROUP = 32
#: The linear layers whose inputs are observed, one for each rotation.
SITES = {
    "attention input (R1)": "self_attn.q_proj",
    "output projection input (R2)": "self_attn.o_proj",
    "down projection input (R4)": "mlp.down_proj",
}


class Score(NamedTuple):
    perplexity: float
    #: KL(reference ‖ model) in nats, averaged over tokens.
    divergence: float


class Outliers:
    """The inputs of one linear layer. As a forward pre-hook, it accumulates them."""

    def __init__(self) -> None:
        self._peaks: list[Tensor] = []
        self._ratios: list[Tensor] = []

    def __call__(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        tokens = inputs[0].flatten(0, -2).abs()
        relative = (tokens / tokens.square().mean(-1, keepdim=True).sqrt()).nan_to_num(0)
        self._peaks.append(relative.amax(0))
        self._ratios.append(relative.amax(-1))

    @property
    def channel_peaks(self) -> Tensor:
        """Each channel's largest magnitude, in units of its token's rms."""
        return torch.stack(self._peaks).amax(0)

    @property
    def peak_to_rms(self) -> float:
        """The mean over tokens of max|x| / rms(x), which sets the error of per-token rounding."""
        return float(torch.cat(self._ratios).mean())


@dataclass(frozen=True)
class Evaluation:
    #: For FLOAT and each of SCHEMES.
    scores: dict[str, Score]
    #: For each of SITES, layer by layer, without quantisation.
    outliers: dict[str, list[Outliers]]


def token_windows(tokenizer: Any, text: str, config: Any) -> list[Tensor]:
    """The start of `text`, as up to WINDOWS batches of one sequence."""
    length = min(WINDOW_TOKENS, config.max_position_embeddings)
    ids = tokenizer(text, truncation=True, max_length=WINDOWS * length)["input_ids"]
    if len(ids) < 2:
        raise ValueError(f"the report needs a text of 2 tokens or more, and this has {len(ids)}")
    return [window[None] for window in torch.split(torch.tensor(ids), length) if len(window) > 1]


class Evaluator:
    """Scores a model, as it is at each call, against the predictions that it made at first."""

    def __init__(self, model: Any, windows: Sequence[Tensor]) -> None:
        self._model, self._windows = model, windows
        self._reference: list[Tensor] = []

    def evaluate(self, description: str) -> Evaluation:
        passes = (1 + len(SCHEMES)) * len(self._windows)
        with _in_float32(self._model), tqdm(desc=description, total=passes, disable=None) as bar:
            with _observed(self._model) as outliers:
                scores = {FLOAT: self._score(bar)}
            for name, bits in SCHEMES.items():
                with _quantised(self._model, *bits):
                    scores[name] = self._score(bar)
        return Evaluation(scores, outliers)

    @torch.no_grad()
    def _score(self, bar: Any) -> Score:
        loss = divergence = 0.0
        for index, window in enumerate(self._windows):
            predicted = self._model(window, use_cache=False).logits[0, :-1].log_softmax(-1)
            if index == len(self._reference):
                self._reference.append(predicted)
            loss += float(functional.nll_loss(predicted, window[0, 1:], reduction="sum"))
            reference = self._reference[index]
            divergence += float(
                functional.kl_div(predicted, reference, reduction="sum", log_target=True)
            )
            bar.update()
        tokens = sum(window.numel() - 1 for window in self._windows)
        # Rounding can take a divergence of zero just below it.
        return Score(math.exp(loss / tokens), max(divergence / tokens, 0.0))


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Widen half weights, so that half arithmetic adds no error of its own. Nothing is lost."""
    halves = {weight: weight.dtype for weight in model.parameters() if weight.itemsize < 4}
    try:
        for weight in halves:
            weight.data = weight.data.float()
        yield
    finally:
        for weight, dtype in halves.items():
            weight.data = weight.data.to(dtype)


@contextmanager
def _observed(model: Any) -> Iterator[dict[str, list[Outliers]]]:
    outliers = defaultdict(list)
    with ExitStack() as hooks:
        for site, path in SITES.items():
            for layer in model.model.layers:
                outliers[site].append(observer := Outliers())
                hooks.enter_context(layer.get_submodule(path).register_forward_pre_hook(observer))
        yield dict(outliers)


@contextmanager
def _quantised(model: Any, weight_bits: int, activation_bits: int) -> Iterator[None]:
    """Round the weights and inputs of the decoder's linear layers at each call, keeping no copy."""

    def forward(linear: nn.Linear, x: Tensor) -> Tensor:
        group = math.gcd(WEIGHT_GROUP, linear.in_features) if weight_bits == 4 else None
        weight = dequantize(quantize(linear.weight, weight_bits, group=group))
        return functional.linear(dequantize(quantize(x, activation_bits)), weight, linear.bias)

    linears = [module for module in model.model.layers.modules() if isinstance(module, nn.Linear)]
    for linear in linears:
        vars(linear)["forward"] = partial(forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del vars(linear)["forward"]
