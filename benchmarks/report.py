"""Results as Markdown tables and a chart."""

import re
from pathlib import Path

from .timing import format_time

DOCS = Path(__file__).parent.parent / "docs"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _verdict(met):
    return "met" if met else "**missed**"


def case_row(result):
    times = sorted((result.peers | result.others).items(), key=lambda named: named[1])
    by_copy = result.met and result.ratio < result.goal
    return [
        result.label,
        format_time(result.ours),
        format_time(result.allocating),
        ", ".join(f"{name} {format_time(seconds)}" for name, seconds in times),
        f"**{result.ratio:.2f}**",
        f"{result.to_copy:.2f}",
        "{1:.2f}, {0}".format(*result.limit),
        f"{result.goal}: {'met, as near a copy' if by_copy else _verdict(result.met)}",
    ]


def figure_row(figure):
    bound = "≥" if figure.at_least else "≤"
    goal = (
        "" if figure.goal is None else f"{bound} {figure.goal}{figure.unit}: {_verdict(figure.met)}"
    )
    return [figure.label, f"{figure.value:.3g}{figure.unit}", goal]


def fill_in(**sections):
    """Replace what stands between each section's markers."""
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, contents in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
        if start not in text:
            raise ValueError(f"{page} has no {start}")
        text = re.sub(f"{start}.*{end}", f"{start}\n{contents}\n{end}", text, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def write_docs(machine, results, figures):
    header = ["Case", "Ours, `out=`", "Allocating", "Peers", "Ratio", "Over a copy", "Limit"]
    # The last column, the goal, is only for the terminal.
    cases = (case_row(result)[:-1] for result in results)
    others = (figure_row(figure)[:-1] for figure in figures)
    sections = {
        "cases": f"{machine}\n\n{table(header, cases)}",
        "further": table(["Figure", "Measured"], others),
    }
    fill_in(**sections)
    _draw_chart(results, DOCS / "performance.png")


def _draw_chart(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.25 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    labels, ratios = [result.label for result in results], [result.ratio for result in results]
    axes.barh(labels, [ratio - 1 for ratio in ratios], left=1, color="#2b6cb0")
    rivals = [min(result.peers, key=result.peers.get) for result in results]
    notes = [f"{ratio:.1f}× {rival}" for ratio, rival in zip(ratios, rivals, strict=True)]
    for row, (ratio, note) in enumerate(zip(ratios, notes, strict=True)):
        axes.text(1.03 * max(ratio, 1), row, note, fontsize=8, verticalalignment="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set(xlim=(0.95 * min(0.9, *ratios), 4 * max(ratios)), ylim=(len(results) - 0.4, -0.6))
    axes.set_xlabel("Speed over the fastest peer, one thread (log scale)")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=110)
