"""The sweep's plot: perplexity against cache size."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from ane_llama.analysis.sweep import Row
from ane_llama.files import replacing


def plot(rows: Sequence[Row], baseline: Row, baseline_label: str, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for n_sinks in sorted({row.n_sinks for row in rows}):
        points = sorted({row.cache_size: row.perplexity for row in rows if row.n_sinks == n_sinks}.items())
        axes.plot(*zip(*points, strict=True), marker="o", label=f"n_sinks {n_sinks}")
        for size, perplexity in points:
            axes.annotate(f"{perplexity:.1f}", (size, perplexity), (0, 7), textcoords="offset points", ha="center")
    axes.axhline(
        baseline.perplexity, color="grey", linestyle="--", label=f"{baseline_label}: {baseline.perplexity:.1f}"
    )
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    axes.set(xlabel="cache_size (tokens)", ylabel="perplexity (lower is better)", xscale="log", yscale="log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(sorted({row.cache_size for row in rows}))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.margins(0.07, 0.12)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial_file:
        figure.savefig(partial_file, format=path.suffix[1:].lower())
