"""The plot of `quality.py`: a column for each model, and a row for each kind of bytes."""

from pathlib import Path

from harness import hub
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

SIZES = {"bytes": "File size, MB", "per_call": "Weights read per call, MB"}
COLOURS = {"c4w": "tab:green", "lut3 and lut4": "tab:blue", "llama.cpp": "tab:orange"}
STYLES = {
    "prose": {"marker": "o", "linestyle": "-"},
    "chat": {"marker": "o", "linestyle": ":", "markerfacecolor": "white"},
}


def _series(name: str) -> str | None:
    if name.startswith("lut"):
        return "lut3 and lut4"
    if name.startswith(("IQ", "Q")):
        return "llama.cpp"
    return name if name in COLOURS else None


def _panel(axes: Axes, rows: dict[str, dict], size: str) -> None:
    for series, colour in COLOURS.items():
        own = {name: row for name, row in rows.items() if _series(name) == series}
        for kind, style in STYLES.items():
            points = [(row[size] / 1e6, row[kind]["kl"]) for row in own.values() if kind in row]
            if points:
                axes.plot(*zip(*sorted(points), strict=True), color=colour, **style)
        for name, row in own.items() if series == "llama.cpp" else ():
            place = row[size] / 1e6, row["prose"]["kl"]
            axes.annotate(name, place, (4, 4), textcoords="offset points", fontsize=7)
    axes.margins(0.3)
    axes.set(xlabel=SIZES[size], ylim=0)


def plot(found: dict[str, dict[str, dict]], path: Path) -> None:
    figure = Figure(figsize=(3 * len(found), 6), layout="constrained")
    grid = figure.subplots(len(SIZES), len(found), squeeze=False)
    for column, (model, rows) in zip(grid.T, found.items(), strict=True):
        column[0].set_title(hub(model).split("/")[1], fontsize=10)
        for axes, size in zip(column, SIZES, strict=True):
            _panel(axes, rows, size)
    figure.supylabel("KL to float32 (lower is better)", fontsize=10)
    keys = [Line2D([], [], color=colour, label=name) for name, colour in COLOURS.items()]
    keys += [Line2D([], [], color="grey", label=kind, **style) for kind, style in STYLES.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=100)
