"""Turn run folders into learning curves, a table of final returns and a comparison of methods.

    rl-report runs --out report
    rl-report runs/Hopper-v4 old_cleanrl_runs --out report --x seconds

Only seeds of one task, script text and settings are averaged. Bands and brackets are the range of
two or three seeds, and from four up a 95% interval.
"""

import argparse
import csv
import tempfile
from collections.abc import Sequence
from fnmatch import fnmatch
from itertools import combinations, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from runtools.cli import Parser, ToolError, need, run_command, whole_number
from runtools.outputs import OutFolder
from runtools.report import figures, stats
from runtools.report.groups import Group, read_groups, remark_on, without_version
from runtools.report.runs import RETURN
from runtools.report.tables import Table, as_markdown, write_tables

RETURNS = {RETURN: "Training return", "eval/episodic_return": "Evaluation return"}
Y_LABELS = RETURNS | {
    "eval/success_rate": "Success rate",
    "others/ratio_deviation": "Mean of |ratio - 1|",
}
MOST_PAIRED = 6  # with more methods, only the best is compared with each other one


def inches(text: str) -> float:
    if not 1 <= float(text) <= 40:
        raise argparse.ArgumentTypeError("must be from 1 to 40 inches")
    return float(text)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-report", __doc__)
    add = parser.add_argument_group("runs").add_argument
    add("folders", type=Path, nargs="*", metavar="FOLDER", help="searched to any depth")
    add("--unfinished", action="store_true", help="also draw runs that have not finished")
    patterns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "NAME"}
    add("--only", **patterns, help="take only these tasks or labels; * stands for any text")
    add("--exclude", **patterns, help="leave out these tasks or labels")
    add("--kwargs_as_tasks", action="store_true", help="--env_kwargs tell tasks apart, not methods")
    add = parser.add_argument_group("report").add_argument
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    add("--tag", nargs="+", action="extend", help=f"a row of panels each (default: {RETURN})")
    add("--xlabel", metavar="TEXT", help="in place of the usual one")
    add("--ylabel", nargs="+", action="extend", metavar="TEXT", help="one for each tag")
    add("--x", type=str.lower, choices=["steps", "seconds"], default="steps", help="default: steps")
    add(
        "--score",
        type=str.lower,
        choices=["train", "eval"],
        default="train",
        help="the return that is compared (default: train)",
    )
    add(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "NEW"),
        help="repeatable; labels that get one name are merged",
    )
    add("--order", **patterns, help="labels and tasks that come first, after --rename")
    add("--bins", type=whole_number(1, 10_000), default=50, help="fewer are smoother (default: 50)")
    add("--size", type=inches, nargs=2, default=[], metavar=("WIDTH", "HEIGHT"), help="in inches")
    add(
        "--reference", type=Path, metavar="CSV", help="columns task, low and high, to scale returns"
    )
    args = parser.read(argv)
    first, *others = args.tag or [RETURN]
    args.folders += [Path(word) for word in others if Path(word).is_dir()]  # --tag TAG runs
    args.tag = list(dict.fromkeys([first, *(word for word in others if not Path(word).is_dir())]))
    if not args.folders:
        parser.error("name a folder of runs")
    if args.ylabel and len(args.ylabel) != len(args.tag):
        parser.error(f"--ylabel needs one text for each tag ({len(args.tag)}), each in quotes")
    return args


def select(groups: list[Group], only: list[str], exclude: list[str]) -> list[Group]:
    """Patterns that name tasks narrow the tasks, and the others the methods."""

    def matches(names: list[str], patterns: list[str]) -> bool:
        return any(x == y or fnmatch(x.lower(), y.lower()) for x in names for y in patterns)

    labels, tasks = [g.label for g in groups], [g.task for g in groups]
    tasks += [without_version(task) for task in tasks]
    for pattern in only + exclude:
        if not matches(tasks + labels, [pattern]):
            raise ToolError(f"{pattern} matches none of {'; '.join(sorted({*tasks, *labels}))}")
    for_tasks = [pattern for pattern in only if matches(tasks, [pattern])]
    for_labels = [pattern for pattern in only if pattern not in for_tasks]
    chosen = [g for g in groups if matches([g.task, without_version(g.task)], for_tasks or ["*"])]
    chosen = [g for g in chosen if matches([g.label], for_labels or ["*"])]
    chosen = [g for g in chosen if not matches([g.task, without_version(g.task), g.label], exclude)]
    if not chosen:
        raise ToolError("--only and --exclude leave no run")
    return chosen


def rename(groups: list[Group], names: dict[str, str]) -> list[str]:
    """It returns a note on each merge."""
    labels = {group.label for group in groups}
    if unknown := set(names) - labels - {group.short_label for group in groups}:
        raise ToolError(f"--rename {unknown.pop()}: the labels are {'; '.join(sorted(labels))}")
    merged, notes = dict[tuple[str, str], Group](), []
    for group in groups:
        old = group.label
        group.label = names.get(old, names.get(group.short_label, old))
        if (first := merged.setdefault((group.task, group.label), group)) is not group:
            repeats = len({run.seed for run in first.runs} & {run.seed for run in group.runs})
            first.runs += group.runs
            notes.append(
                f"--rename merges {old} into {group.label} on {group.task}"
                + (f", where {repeats} of its seeds now count twice." if repeats else ".")
            )
    groups[:] = [merged[key] for key in sorted(merged)]
    return notes


def read_reference(file: Path, tasks: set[str]) -> dict[str, tuple[float, float]]:
    """Each task's two returns that are scaled to 0 and 1."""
    lines = file.read_text("utf-8-sig", errors="replace").lower().splitlines()
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines)]
    header = next((row for row in rows if {"task", "low", "high"} <= set(row)), None)
    if not header:
        raise ToolError(f"{file} needs the header task,low,high, with commas between its columns")
    by_name, reference = {task.lower(): task for task in tasks}, {}
    for row in rows:
        cells = dict(zip(header, row, strict=False))
        if task := by_name.get(cells.get("task", "")):
            if any(cell and not name for name, cell in zip_longest(header, row)):
                raise ToolError(f"{file}: {task} has a cell too many: write 3200, not 3,200")
            try:
                low, high = float(cells.get("low", "")), float(cells.get("high", ""))
            except ValueError as error:
                raise ToolError(f"{file}: {task} needs two plain numbers: {error}") from error
            if not -np.inf < low < high < np.inf or task in reference:
                raise ToolError(f"{file}: {task} needs one row, with a low and a higher return")
            reference[task] = low, high
    if missing := sorted(tasks - reference.keys()):
        raise ToolError(f"{file} has no row for {missing[0]}")
    return reference


def final_returns(groups: list[Group], args: argparse.Namespace, out: Path) -> str:
    """A row for each group, with a column for each tag that is no return; and then a grid."""
    rows, others = [], [tag for tag in args.tag if tag not in RETURNS]
    grid = {}
    for group in groups:
        scores = [group.scores("train"), group.scores("eval"), *map(group.final_values, others)]
        means = [stats.mean(each) if len(each) else None for each in scores]
        steps = min(run.steps for run in group.runs)
        rows.append([group.task, group.label, len(group.runs), steps, *means])
        grid[group.task, group.label] = means[args.score == "eval"]
    header = ["Task", "Method", "Seeds", "Steps", *RETURNS.values()]
    header += [Y_LABELS.get(tag, tag) for tag in others]
    brackets = stats.describe_brackets([len(group.runs) for group in groups])
    tasks = figures.in_order({task for task, _ in grid}, args.order)
    labels = figures.in_order({label for _, label in grid}, args.order)
    by_task = [[task, *(grid.get((task, label)) for label in labels)] for task in tasks]
    measure = "Evaluation return" if args.score == "eval" else "Training return"
    return write_tables(
        out / "returns",
        Table(header, rows, f"Means over seeds. {brackets}"),
        Table(["Task", *labels], by_task, f"{measure}, as the mean over seeds. {brackets}"),
    )


def compare(
    groups: list[Group],
    kind: str,
    out: Path,
    notes: list[str],
    reference: Any = None,
    drawn: Sequence[str] = (),
) -> str:
    """For the methods that have scores on every task. `drawn` are the curves' labels, in order."""
    scores = {(g.label, g.task): g.scores(kind) for g in groups if len(g.scores(kind))}
    tasks, labels = sorted({g.task for g in groups}), sorted({g.label for g in groups})
    complete = [label for label in labels if all((label, task) in scores for task in tasks)]
    if len(labels) > 1:
        lacking = [label for label in labels if label not in complete]
        notes += [f"{label} lacks a score on a task: not compared." for label in lacking]
    if len(complete) < (1 if reference else 2):  # a method cannot be scaled by itself
        return ""
    scaled: dict[str, list[np.ndarray]] = {label: [] for label in complete}
    for task in tasks:
        every = np.concatenate([scores[label, task] for label in complete])
        low, high = reference[without_version(task)] if reference else (every.min(), every.max())
        low, high = (low, high) if high > low else (low - 1, high + 1)  # a tie is a half
        for label in complete:
            scaled[label].append((scores[label, task] - low) / (high - low))
    means = {label: stats.interquartile_mean(scaled[label]) for label in complete}
    ranked = sorted(complete, key=lambda label: -means[label].value)
    pairs = list(combinations(ranked, 2))
    if len(ranked) > MOST_PAIRED:
        pairs = pairs[: len(ranked) - 1]
        notes.append(f"With over {MOST_PAIRED} methods, only the best is compared with the others.")
    places = {label: [*drawn, label].index(label) for label in complete}
    panels = {
        "Interquartile mean of the scaled return": [
            figures.Bar(label, places[label], mean) for label, mean in means.items()
        ],
        "Probability of improvement": [
            figures.Bar(
                f"{x} over {y}", places[x], stats.probability_of_improvement(scaled[x], scaled[y])
            )
            for x, y in pairs
        ],
    }
    panels = {title: bars for title, bars in panels.items() if bars}
    figures.draw_intervals(panels, out / "comparison")
    rows = [[title, bar.name, bar.estimate] for title, bars in panels.items() for bar in bars]
    ends = f"the worst run's {kind}_return is scaled to 0 and the best to 1"
    ends = "the reference's low return is scaled to 0 and its high to 1" if reference else ends
    caption = f"On each task, {ends}. In brackets: 95% intervals, which one seed does not give."
    return write_tables(out / "comparison", Table(["Measure", "Method", "Estimate"], rows, caption))


def choose_groups(args: argparse.Namespace) -> tuple[list[Group], list[str]]:
    """Those that the flags ask for, in their order, and the notes on them."""
    groups, notes = read_groups(args.folders, args.tag, args.unfinished, args.kwargs_as_tasks)
    if not groups:
        raise ToolError(f"no run can be used (--unfinished draws unfinished ones): {notes[0]}")
    groups = select(groups, args.only, args.exclude)
    for tag in args.tag:
        if not any(len(run.curves[tag]) for group in groups for run in group.runs):
            raise ToolError(f"--tag {tag} is in none of the runs")
    notes += rename(groups, dict(args.rename))
    names = {group.task for group in groups} | {group.label for group in groups}
    if unknown := set(args.order) - names:
        raise ToolError(f"--order {unknown.pop()}: the names are {'; '.join(sorted(names))}")
    places = figures.in_order(names, args.order)
    groups.sort(key=lambda group: (places.index(group.task), places.index(group.label)))
    return groups, notes + [note for group in groups for note in remark_on(group)]


def write_report(args: argparse.Namespace, out: Path) -> str:
    groups, notes = choose_groups(args)
    tasks = {without_version(group.task) for group in groups}
    reference = args.reference and read_reference(args.reference, tasks)
    y_labels = args.ylabel or [Y_LABELS.get(tag, tag) for tag in args.tag]
    x_label = args.xlabel or {"steps": "Environment steps", "seconds": "Seconds"}[args.x]
    by_tag = dict(zip(args.tag, y_labels, strict=True))
    layout = figures.Layout(by_tag, args.x, x_label, args.bins, args.size, args.order)
    figures.draw_curves(groups, layout, out / "curves")

    finished = [Group(g.task, g.label, [run for run in g.runs if run.finished]) for g in groups]
    tables = []
    if finished := [group for group in finished if group.runs]:
        tables.append(final_returns(finished, args, out))
        drawn = figures.in_order({group.label for group in groups}, args.order)
        tables.append(compare(finished, args.score, out, notes, reference, drawn))
    listed = "".join(f"- {as_markdown(note)}\n" for note in notes)
    (out / "report.md").write_text("\n".join(filter(None, [*tables, listed])), encoding="utf-8")
    return "\n".join(filter(None, [*tables, "".join(f"- {note}\n" for note in notes)]))


def report(argv: Sequence[str]) -> None:
    args = parse(argv)
    for module in "matplotlib", "scipy":
        need(module, "plots")
    with tempfile.TemporaryDirectory() as scratch:
        text = write_report(args, Path(scratch))
        OutFolder(args.out, "rl-report").fill_from(Path(scratch))
    print(f"{text}\nThe figures and tables are in {args.out}")


def main() -> None:
    run_command(report)
