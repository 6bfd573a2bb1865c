"""The results for whole models, as tables and a chart."""

from importlib import metadata

from spinkernels.cli.info import machine_facts

from .answers import prompts
from .report import DOCS, fill_in, table

_OURS, _THEIRS = "#2b6cb0", "#8a8f98"


def _speed_row(model, threads, length, share, prompt, rate, their_prompt, their_rate, *fork):
    return [
        model,
        f"{length:,}",
        str(threads),
        f"{prompt:.0f} against {their_prompt:.0f}",
        f"**{prompt / their_prompt:.1f}**",
        f"{rate:.1f} against {their_rate:.1f}",
        f"**{rate / their_rate:.2f}**",
        f"{share:.0%}",
        f"{prompt / fork[0]:.2f}, {rate / fork[1]:.2f}" if fork else "",
    ]


def _short_row(model, threads, rate, their_rate, *fork):
    rates = f"{rate:.0f} against {their_rate:.0f}"
    over_fork = f"{rate / fork[0]:.2f}" if fork else ""
    return [model, str(threads), rates, f"**{rate / their_rate:.1f}**", over_fork]


def _busy_row(model, *rates):
    one, two, many, theirs = zip(rates[::2], rates[1::2], strict=True)
    pairs = (two, one), (many, one), (two, theirs)
    return [model, *(f"{a[0] / b[0]:.2f}, {a[1] / b[1]:.2f}" for a, b in pairs)]


def _start_row(model, first, later, uncompressed, theirs, size):
    times = first, later, uncompressed, theirs
    return [model, *(f"{t:.1f} s" if t else "" for t in times), f"{size / 1e6:.0f} MB"]


def write(results):
    """`results` holds, for each model and each part of the benchmark, its rows."""

    def rows(*parts):
        return [(m, *row) for p in parts for m, kept in results.items() for row in kept.get(p, [])]

    facts, version = machine_facts(), metadata.version("llama-cpp-python")
    cpu = f"CPU: {facts['CPU']}, target {facts['target'].split()[0]}."
    machine = f"{cpu} llama-cpp-python {version}."
    speeds = ["Model", "Prompt", "Threads", "Prompt, tokens a second", "Ratio"]
    speeds += ["Tokens a second after it", "Ratio", "Of a plain read", "Over ik_llama.cpp"]
    steps = ["Model", "After", "Products", "Attention", "Norms, gate and rounding", "Other"]
    starts = ["Model", "First start", "Later starts", "Uncompressed, later", "llama.cpp"]
    starts += ["Peak memory beyond weights and cache"]
    answers = ([m, *(f"{ratio:.2f}" for ratio in ratios)] for m, *ratios in rows("answers"))
    rates = (_speed_row(*row) for row in rows("speed", "long"))
    tables = {
        "speed": f"{machine}\n\n{table(speeds, rates)}",
        "short": table(
            ["Model", "Threads", "Tokens a second", "Ratio", "Over ik_llama.cpp"],
            (_short_row(*row) for row in rows("short")),
        ),
        "busy": table(
            ["Model", "Two threads over one", "16 threads over one", "Two over llama.cpp's two"],
            (_busy_row(*row) for row in rows("busy")),
        ),
        "answers": f"{cpu}\n\n{table(['Model', *prompts('')], answers)}",
        "quality": table(
            ["Model", "Method", "MB", "KL"],
            ([m, how, f"{size / 1e6:.1f}", f"{kl:.4f}"] for m, how, size, kl in rows("quality")),
        ),
        "start": f"{cpu}\n\n{table(starts, (_start_row(*row) for row in rows('start')))}",
        "profile": table(
            steps,
            ([m, f"{n:,}", *(f"{t:.2f} ms" for t in times)] for m, n, *times in rows("profile")),
        ),
    }
    # A part that was not measured keeps the table that it has.
    fill_in(**{part: text for part, text in tables.items() if rows(part)})
    model, kept = next(iter(results.items()))
    if "quality" in kept and rows("speed"):
        _draw(model, kept, rows("speed"))


def _draw(model, kept, speeds):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    errors, rates = figure.subplots(1, 2, width_ratios=[4, 3])
    for method, size, kl in kept["quality"]:
        colour = _OURS if method.startswith("spinkernels") else _THEIRS
        errors.scatter(size / 1e6, kl, color=colour)
        label = method.removeprefix("llama.cpp ").replace("importance matrix", "imatrix")
        # Q4_0 with an importance matrix and IQ4_NL without one nearly coincide.
        rise = 1 if "imatrix" in label else -7
        side = {"xytext": (6, rise)} if size < 130e6 else {"xytext": (-6, rise), "ha": "right"}
        errors.annotate(label, (size / 1e6, kl), textcoords="offset points", color=colour, **side)
    errors.set(yscale="log", xlabel="Weights, MB", ylabel="KL from float32, nats a token")
    errors.yaxis.set_major_formatter("{x:g}")
    errors.set_title(f"Error against size, {model} (grey: llama.cpp)", loc="left")
    most = max(threads for _, threads, *_ in speeds)
    bars = {
        f"{name}, {phase}": row[index] / row[index + 2]
        for index, phase in enumerate(["prompt", "answer"])
        for name, threads, _, _, *row in speeds
        if threads == most
    }
    rates.bar_label(rates.barh(list(bars), bars.values(), color=_OURS), fmt="%.1f×", padding=3)
    rates.axvline(1, color="black", linewidth=0.8)
    rates.invert_yaxis()
    rates.margins(x=0.1)
    rates.set_title(f"Speed over llama.cpp's Q4_0, {most} threads", loc="left")
    for axes in (errors, rates):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "language-models.png", dpi=100)
