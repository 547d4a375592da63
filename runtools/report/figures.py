"""The report's pictures."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtools.cli import need
from runtools.report import stats
from runtools.report.groups import Group
from runtools.report.tables import write_csv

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


class Layout(NamedTuple):
    """How the curves are drawn."""

    y_labels: dict[str, str]  # for each tag
    x_axis: str = "steps"  # or seconds
    x_label: str = "Environment steps"
    points: int = POINTS
    size: Sequence[float] = ()
    order: Sequence[str] = ()


def add_legend(figure: Any, lines: dict[str, Any], may_grow: bool) -> None:
    """Below the panels and no wider than the figure, in as many columns as fit."""
    width, height = figure.get_size_inches()
    rows = figure.axes[0].get_gridspec().nrows
    backend = need("matplotlib.backends.backend_agg", "plots")
    renderer = backend.FigureCanvasAgg(figure).get_renderer()
    for font in [9] if may_grow else [9, 8, 7, 6]:
        letters = min(70, int((width - 0.6) * 72 / (0.6 * font)))
        names = [textwrap.fill(label, max(letters, 8)) for label in lines]
        for columns in range(min(len(lines), 8), 0, -1):
            figure.legends.clear()
            place = {"loc": "outside lower center", "ncols": columns, "frameon": False}
            legend = figure.legend(lines.values(), names, fontsize=font, **place)
            extent = legend.get_window_extent(renderer)
            if extent.width < (width - 0.1) * figure.dpi:
                break
        needed = extent.height / figure.dpi
        if not may_grow and needed < 0.35 * height:
            return
    # A height that was given is kept, unless the legend would leave the curves no room.
    figure.set_figheight(height + needed if may_grow else max(height, needed + 1.3 * rows))


def draw_panel(
    axes: Any, group: Group, tag: str, layout: Layout, style: dict[str, Any]
) -> list[Any]:
    """One group's mean and interval. It returns its points: seeds, x and an estimate."""
    column = int(layout.x_axis == "seconds")
    curves = [run.curve_to_draw(tag, layout.points)[:, [column, 2]] for run in group.runs]
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return []
    grid, values = align(curves, layout.points)
    mean, interval = stats.mean(values)
    axes.plot(grid, mean, marker="o" if grid[0] == grid[-1] else "", **style)
    if interval is not None:
        axes.fill_between(grid, *interval, color=style["color"], alpha=0.18, lw=0)
    intervals = [None] * len(grid) if interval is None else interval.T
    points = zip(grid.tolist(), mean, intervals, strict=True)
    return [[len(curves), x, stats.Estimate(value, ends)] for x, value, ends in points]


def draw_curves(groups: list[Group], layout: Layout, stem: Path) -> None:
    """A panel for each task, in a row for each tag. It also writes its points as a CSV file."""
    tasks = in_order({group.task for group in groups}, layout.order)
    labels = in_order({group.label for group in groups}, layout.order)
    tags, size = list(layout.y_labels), layout.size
    columns = len(tasks) if len(tags) > 1 or len(tasks) <= 3 else 2 if len(tasks) == 4 else 3
    if size and len(tags) == 1:
        columns = min(columns, max(1, int(size[0] / 1.5)))
    rows = len(tags) * math.ceil(len(tasks) / columns)
    figure = new_figure(*(size or (max(3.3 * columns, 4.5), 2.5 * rows)))
    lines, drawn = {}, []
    for place, (tag, task) in enumerate(product(tags, tasks)):
        axes = figure.add_subplot(rows, columns, place + 1)
        for group in (group for group in groups if group.task == task):
            for *point, estimate in draw_panel(
                axes, group, tag, layout, look(labels.index(group.label))
            ):
                lines[group.label] = axes.lines[-1]
                estimates = [estimate if each == tag else None for each in tags]
                drawn.append([task, group.label, *point, *estimates])
        if tag == tags[0]:
            axes.set_title(textwrap.fill(task, int(12 * figure.get_figwidth() / columns)))
        axes.set(xlabel=layout.x_label if tag == tags[-1] else "", xlim=(0, None))
        axes.set_ylabel(layout.y_labels[tag] if place % columns == 0 else "")
        axes.xaxis.set_major_formatter(need("matplotlib.ticker", "plots").EngFormatter(sep=""))
        axes.locator_params(nbins=5 if figure.get_figwidth() > 2.2 * columns else 3)
    add_legend(figure, {label: lines[label] for label in labels if label in lines}, not size)
    save(figure, stem, crop=not size)
    header = ["Task", "Method", "Seeds", layout.x_axis.capitalize(), *layout.y_labels.values()]
    write_csv(stem, header, drawn)


class Bar(NamedTuple):
    name: str
    method: int  # its place among the curves, which gives its colour
    estimate: stats.Estimate


def draw_intervals(panels: dict[str, list[Bar]], stem: Path) -> None:
    """Each estimate is a dot on its interval. Its name stands above, and takes no width."""
    names = [[textwrap.wrap(bar.name, 85) for bar in bars] for bars in panels.values()]
    heights = [sum(len(lines) + 1 for lines in panel) + 0.3 for panel in names]  # in lines of text
    figure = new_figure(5.5, 0.17 * sum(heights) + 0.6 * len(panels))
    column = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, bars), panel in zip(column, panels.items(), names, strict=True):
        row = -0.4
        for (_, method, (value, interval)), lines in zip(bars, panel, strict=True):
            row, colour = row + len(lines) + 1, look(method)["color"]
            place = {"transform": axes.get_yaxis_transform(), "va": "bottom", "fontsize": 8}
            axes.text(0.01, row - 0.35, "\n".join(lines), **place)
            axes.plot(value, row, "o", color=colour)
            if interval is not None:
                axes.plot(
                    interval, [row, row], color=colour, lw=6, alpha=0.3, solid_capstyle="butt"
                )
        low, high = axes.get_xlim()  # reference scores may be passed
        axes.set(title=title, xlim=(min(low, -0.02), max(high, 1.02)), ylim=(row + 0.7, -0.2))
        axes.set_yticks([])
        axes.spines["left"].set_visible(False)
    column[-1].set_xlabel("Bars are 95% intervals")
    save(figure, stem)
