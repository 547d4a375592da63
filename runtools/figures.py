"""The report's pictures."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runtools import stats
from runtools.cli import need
from runtools.runs import Group
from runtools.tables import write_csv

POINTS = 50
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444"]  # Okabe-Ito
STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "text.parse_math": False,  # a name with $ stays text
    "pdf.fonttype": 42,  # which publishers ask for
    "savefig.dpi": 200,
}


def align(curves: list[np.ndarray], points: int = POINTS) -> tuple[np.ndarray, np.ndarray]:
    """Curves of (x, value) rows on one grid, over the span that they all cover."""
    end, means = min(curve[:, 0].max() for curve in curves), []
    for curve in curves:
        _, bins = np.unique(np.ceil(curve[:, 0] / max(end, 1e-9) * points), return_inverse=True)
        means.append([np.bincount(bins, column) / np.bincount(bins) for column in curve.T])
    start, stop = max(x[0] for x, _ in means), min(x[-1] for x, _ in means)
    grid = np.linspace(min(start, stop), stop, 2 * points)
    return grid, np.array([np.interp(grid, x, values) for x, values in means])


def in_order(names: Iterable[str], order: Sequence[str]) -> list[str]:
    """Those in `order` first, and then the rest by the alphabet."""
    return sorted(names, key=lambda name: ([*order, name].index(name), name))


def look(index: int) -> dict[str, Any]:
    dashes = ["-", "--", ":", "-."][index // len(COLOURS) % 4]
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": dashes}


def new_figure(width: float, height: float) -> Any:
    need("matplotlib", "plots").rcParams.update(STYLE)
    return need("matplotlib.figure", "plots").Figure((width, height), layout="constrained")


def save(figure: Any, stem: Path, crop: bool = True) -> None:
    for suffix in ".png", ".pdf":
        figure.savefig(stem.with_suffix(suffix), bbox_inches="tight" if crop else None)


def draw_curves(
    groups: list[Group],
    x_axis: str,
    y_label: str,
    stem: Path,
    points: int = POINTS,
    size: Sequence[float] = (),
    order: Sequence[str] = (),
) -> None:
    """It also writes what it draws as a CSV file."""
    tasks, labels = (
        in_order({getattr(g, key) for g in groups}, order) for key in ("task", "label")
    )
    columns = len(tasks) if len(tasks) <= 3 else 2 if len(tasks) == 4 else 3
    rows, lines = math.ceil(len(tasks) / columns), {}
    width = size[0] if size else max(3.3 * columns, 4.5)
    legend_columns = min(len(labels), max(1, int(13 * width / (max(map(len, labels)) + 8))))
    height = size[1] if size else 2.5 * rows + 0.25 * math.ceil(len(labels) / legend_columns)
    figure, drawn = new_figure(width, height), []
    for place, task in enumerate(tasks):
        axes = figure.add_subplot(rows, columns, place + 1, title=task)
        for group in (group for group in groups if group.task == task):
            curves = [run.curve[:, [int(x_axis == "seconds"), 2]] for run in group.runs]
            if curves := [curve for curve in curves if len(curve)]:
                grid, values = align(curves, points)
                average, style = stats.mean(values), look(labels.index(group.label))
                for i, x in enumerate(grid):
                    interval = None if average.interval is None else average.interval[:, i]
                    estimate = stats.Estimate(average.value[i], interval)
                    drawn.append([task, group.label, len(curves), float(x), estimate])
                marker = "o" if grid[0] == grid[-1] else ""
                (lines[group.label],) = axes.plot(grid, average.value, marker=marker, **style)
                if average.interval is not None:
                    axes.fill_between(
                        grid, *average.interval, color=style["color"], alpha=0.18, lw=0
                    )
        axes.set(xlabel=f"Environment {x_axis}" if x_axis == "steps" else "Seconds", xlim=(0, None))
        axes.set_ylabel(y_label if place % columns == 0 else "")
        axes.xaxis.set_major_formatter(need("matplotlib.ticker", "plots").EngFormatter(sep=""))
        axes.locator_params(nbins=5)
    names = [textwrap.fill(label, 70) for label in in_order(lines, order)]
    handles = [lines[label] for label in in_order(lines, order)]
    figure.legend(handles, names, loc="outside lower center", ncols=legend_columns, frameon=False)
    save(figure, stem, crop=not size)
    write_csv(stem, ["Task", "Method", "Seeds", x_axis.capitalize(), y_label], drawn)


def draw_intervals(panels: dict[str, dict[str, stats.Estimate]], stem: Path) -> None:
    """Each panel has a title, and a dot and a bar for each of its estimates."""
    heights = [len(estimates) + 1 for estimates in panels.values()]
    figure = new_figure(5.5, 0.3 * sum(heights) + 0.5 * len(panels))
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, estimates) in zip(column, panels.items(), strict=True):
        for row, (value, interval) in enumerate(estimates.values()):
            axes.plot(value, row, "o", color=COLOURS[0])
            if interval is not None:
                axes.plot(
                    interval, [row, row], color=COLOURS[0], lw=6, alpha=0.3, solid_capstyle="butt"
                )
        axes.set_yticks(range(len(estimates)), [textwrap.fill(name, 45) for name in estimates])
        low, high = axes.get_xlim()  # reference scores may be passed
        axes.set(
            title=title, xlim=(min(low, -0.02), max(high, 1.02)), ylim=(len(estimates) - 0.5, -0.5)
        )
    save(figure, stem)
