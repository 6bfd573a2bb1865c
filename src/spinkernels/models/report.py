"""Showing a model before and after its rotation: a table, and a plot of activation outliers."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .evaluation import FLOAT, SCHEMES, SITES, Evaluation

# Another seed can move a divergence by this factor.
_NOISE = 1.2


def _verdict(before: float, after: float) -> str:
    if after * _NOISE < before:
        return "helps"
    return "makes it worse" if after > before * _NOISE else "does not help"


def table(before: Evaluation, after: Evaluation) -> str:
    lines = [
        f"{'':6}{'perplexity':>24}{'KL from the float model':>26}",
        f"{'':6}{'before':>12}{'after':>12}{'before':>13}{'after':>13}   rotation",
    ]
    unhelped = []
    for name in (FLOAT, *SCHEMES):
        old, new = before.scores[name], after.scores[name]
        verdict = "" if name == FLOAT else _verdict(old.divergence, new.divergence)
        lines.append(
            f"{name:6}{old.perplexity:12.2f}{new.perplexity:12.2f}"
            f"{old.divergence:13.4f}{new.divergence:13.4f}   {verdict}".rstrip()
        )
        if verdict not in ("", "helps"):
            unhelped.append(name)
    if unhelped:
        lines += ["", f"Rotation does not help this model at {', '.join(unhelped)}."]
    return "\n".join(lines)


def save_plot(before: Evaluation, after: Evaluation, title: str, path: Path) -> None:
    # A bare Figure needs no display, and leaves pyplot's state alone.
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(f"Activation outliers in {title}", parse_math=False)
    for site, (by_layer, by_channel) in zip(SITES, figure.subplots(2, len(SITES)).T, strict=True):
        ratios = [layer.peak_to_rms for layer in before.outliers[site]]
        worst = ratios.index(max(ratios))
        for label, evaluation in (("before", before), ("after", after)):
            layers = evaluation.outliers[site]
            by_layer.plot([layer.peak_to_rms for layer in layers], marker=".", label=label)
            by_channel.plot(layers[worst].channel_peaks.numpy(), linewidth=0.7, label=label)
        by_layer.set(title=site, xlabel="layer", ylabel="max |x| / rms, mean over tokens")
        by_channel.set(
            title=f"layer {worst}, the worst before rotation",
            xlabel="channel",
            ylabel="|x| / rms, largest over tokens",
        )
        for axes in (by_layer, by_channel):
            axes.set_ylim(bottom=0)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        by_layer.legend()
    figure.savefig(path, dpi=110)
