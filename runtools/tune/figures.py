"""The pictures of a search. They show the trials' own scores, which chose the finalists."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from runtools.cli import as_word
from runtools.report.figures import COLOURS, new_figure, save
from runtools.tune.plan import Plan
from runtools.tune.space import Axis
from runtools.tune.trials import Trial, rank

LOOKS: dict[str, dict[str, Any]] = {
    "finished": {"color": COLOURS[0], "label": "finished"},
    "stopped": {"edgecolor": "#777777", "facecolor": "none", "label": "stopped early"},
    "failed": {"color": COLOURS[1], "marker": "x", "label": "failed"},
}


def score_trials(trials: list[Trial]) -> tuple[np.ndarray, str]:
    """And what the scores are. A failed trial is drawn below the others."""
    if len(trials[0].runs) > 1:
        ranks = rank(trials)
        return np.array([ranks[trial.name] for trial in trials]), "Share of trials beaten"
    scores = np.array([trial.runs[0].score for trial in trials])
    known = scores[np.isfinite(scores)]
    return np.maximum(scores, known.min() - 0.1 * (np.ptp(known) or 1)), "Last evaluation"


def scatter(panel: Any, trials: list[Trial], winner: Trial, x: np.ndarray, y: np.ndarray) -> None:
    for state, look in LOOKS.items():
        if chosen := [i for i, trial in enumerate(trials) if trial.state == state]:
            panel.scatter(x[chosen], y[chosen], s=18, **look)
    if won := [i for i, trial in enumerate(trials) if trial.name == winner.name]:
        star = {"marker": "*", "color": COLOURS[4], "edgecolor": "black", "linewidth": 0.5}
        panel.scatter(x[won], y[won], s=130, label="won the confirmation", **star)


def add_legend(figure: Any) -> None:
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    columns = int(figure.get_figwidth() / 1.6)
    place = "outside lower center"
    figure.legend(entries.values(), entries, loc=place, ncols=columns, frameon=False)


def draw_progress(trials: list[Trial], winner: Trial, stem: Path) -> None:
    (scores, meaning), numbers = score_trials(trials), np.arange(1, len(trials) + 1)
    figure = new_figure(5.5, 3.4)
    panel = figure.subplots()
    scatter(panel, trials, winner, numbers, scores)
    best = np.maximum.accumulate(scores)
    panel.step(numbers, best, where="post", color=COLOURS[2], zorder=0, label="best so far")
    panel.set(xlabel="Trial", ylabel=meaning, title="The search, on one seed for each trial")
    panel.locator_params("x", integer=True)
    add_legend(figure)
    save(figure, stem)


def draw_axis(panel: Any, axis: Axis, start: Any) -> None:
    panel.set_xlabel(axis.name)
    if axis.is_log:  # whose usual labels are maths, which the style leaves as text
        panel.set_xscale("log")
        places = [float(f"{x:.2g}") for x in np.geomspace(axis.values[0], axis.values[1], 3)]
        panel.set_xticks(places, [f"{place:g}" for place in places])
        panel.tick_params("x", which="minor", labelbottom=False)
    if axis.is_range:
        is_shown = isinstance(start, int | float) and (start > 0 or not axis.is_log)
    else:
        is_shown, words = start in axis.values, [as_word(value) for value in axis.values]
        slant = {"rotation": 30, "ha": "right"} if len("".join(words)) > 24 else {}
        panel.set_xticks(range(len(words)), words, **slant)
        panel.set_xlim(-0.5, len(words) - 0.5)
    if is_shown:
        panel.axvline(axis.position(start), color="black", linestyle=":", label="the start")


def draw_settings(plan: Plan, trials: list[Trial], winner: Trial, stem: Path) -> None:
    scores, meaning = score_trials(trials)
    columns = min(len(plan.axes), 3)
    rows = math.ceil(len(plan.axes) / columns)
    figure = new_figure(max(2.8 * columns, 4.5), 2.5 * rows + 0.6)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    apart = np.random.default_rng(0).uniform(-0.15, 0.15, len(trials))
    for panel, axis in zip(panels, plan.axes, strict=False):
        x = np.array([axis.position(trial.settings[axis.name]) for trial in trials])
        scatter(panel, trials, winner, x if axis.is_range else x + apart, scores)
        draw_axis(panel, axis, plan.start[axis.name])
    for panel in panels[::columns]:
        panel.set_ylabel(meaning)
    for panel in panels[len(plan.axes) :]:
        panel.remove()
    add_legend(figure)
    save(figure, stem)
