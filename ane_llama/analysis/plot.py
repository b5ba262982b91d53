"""The sweep's plot: perplexity against cache size, and beside it recall."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from ane_llama.analysis.sweep_rows import Baseline, Row
from ane_llama.files import replacing


def plot(rows: Sequence[Row], baseline: Baseline, title: str, path: Path) -> None:
    panels = 1 if baseline.recall is None else 2
    figure = Figure(figsize=(3.5 + 3.5 * panels, 4.2), dpi=120, layout="constrained")
    figure.suptitle(_drawable(title), parse_math=False)
    left, *others = figure.subplots(1, panels, squeeze=False)[0]
    _draw(left, "perplexity", ".1f", rows, baseline)
    left.set(ylabel="perplexity (lower is better)", yscale="log")
    left.yaxis.set_minor_locator(NullLocator())
    left.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    left.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    for right in others:
        _draw(right, "recall", ".2f", rows, baseline)
        right.set(ylabel="share of facts recalled", ylim=(-0.05, 1.12))
    with replacing(path) as partial_file:
        figure.savefig(partial_file, format=path.suffix[1:].lower())


def _drawable(text: str) -> str:
    """A file's name may hold characters that no font has, and that would spoil an SVG."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _draw(axes: Axes, figure: str, form: str, rows: Sequence[Row], baseline: Baseline) -> None:
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for row in rows:
        policy = f"{row.eviction}, " if row.eviction else ""
        curves[f"{policy}n_sinks {row.n_sinks}"][row.cache_size] = getattr(row, figure)
    for label, curve in curves.items():
        sizes = sorted(curve)
        axes.plot(sizes, [curve[size] for size in sizes], marker="o", label=label)
        for point in curve.items():
            text = format(point[1], form)
            axes.annotate(text, point, (0, 7), textcoords="offset points", ha="center")
    level = getattr(baseline, figure)
    axes.axhline(level, color="grey", linestyle="--", label=f"{baseline.label}: {level:{form}}")
    axes.set(xlabel="cache_size (tokens)", xscale="log")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(sorted({row.cache_size for row in rows}))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.margins(0.07, 0.12)
    axes.grid(alpha=0.3)
    axes.legend()
