"""The sweep's plot: perplexity against cache size, and beside it recall."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from ane_llama.analysis.sweep import Row
from ane_llama.files import replacing


def _draw(
    axes: Axes, key: str, form: str, rows: Sequence[Row], baseline: Row, baseline_label: str
) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        policy = f"{row.eviction}, " if row.eviction else ""
        curves[f"{policy}n_sinks {row.n_sinks}"][row.cache_size] = getattr(row, key)
    for label, values in curves.items():
        points = sorted(values.items())
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
        for size, value in points:
            axes.annotate(
                f"{value:{form}}", (size, value), (0, 7), textcoords="offset points", ha="center"
            )
    level = getattr(baseline, key)
    axes.axhline(level, color="grey", linestyle="--", label=f"{baseline_label}: {level:{form}}")
    axes.set(xlabel="cache_size (tokens)", xscale="log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(sorted({row.cache_size for row in rows}))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.margins(0.07, 0.12)
    axes.grid(alpha=0.3)
    axes.legend()


def plot(rows: Sequence[Row], baseline: Row, baseline_label: str, title: str, path: Path) -> None:
    panels = 1 + (baseline.recall is not None)
    figure = Figure(figsize=(3.5 + 3.5 * panels, 4.2), dpi=120, layout="constrained")
    figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)
    left, *others = figure.subplots(1, panels, squeeze=False)[0]
    _draw(left, "perplexity", ".1f", rows, baseline, baseline_label)
    left.set(ylabel="perplexity (lower is better)", yscale="log")
    left.yaxis.set_minor_locator(NullLocator())
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    left.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    for right in others:
        _draw(right, "recall", ".2f", rows, baseline, baseline_label)
        right.set(ylabel="share of facts recalled", ylim=(-0.05, 1.12))
    with replacing(path) as partial_file:
        figure.savefig(partial_file, format=path.suffix[1:].lower())
