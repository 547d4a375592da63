"""Turn run folders into learning curves, a table of final returns and a comparison across tasks.

    rl-report runs --out report
    rl-report runs/Hopper-v4 old_cleanrl_runs --out report --x seconds

Only seeds of one task, script text and settings are averaged. Bands and intervals are 95%
bootstrap intervals over those seeds.
"""

import argparse
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from runtools import figures, stats
from runtools.cli import Parser, ToolError, need, run_command
from runtools.runs import RETURN, Group, read_groups
from runtools.tables import write_tables

RETURNS = {RETURN: "Training return", "eval/episodic_return": "Evaluation return"}
Y_LABELS = RETURNS | {
    "eval/success_rate": "Success rate",
    "others/ratio_deviation": "Mean of |ratio - 1|",
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-report", __doc__)
    add = parser.add_argument_group("runs").add_argument
    add("folders", type=Path, nargs="+", metavar="FOLDER", help="searched to any depth")
    add("--unfinished", action="store_true", help="also draw runs that have not finished")
    add = parser.add_argument_group("report").add_argument
    add("--out", type=Path, default=Path("report"), metavar="DIR", help="default: report")
    add("--tag", default=RETURN, help=f"the curve to draw (default: {RETURN})")
    add("--x", type=str.lower, choices=["steps", "seconds"], default="steps", help="default: steps")
    add(
        "--score",
        type=str.lower,
        choices=["train", "eval"],
        default="train",
        help="the return that is compared across tasks (default: train)",
    )
    add(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "NEW"),
        help="repeatable",
    )
    return parser.read(argv)


def rename(groups: list[Group], names: dict[str, str]) -> None:
    labels = {group.label for group in groups}
    if unknown := set(names) - labels:
        raise ToolError(f"--rename {unknown.pop()}: the labels are {'; '.join(sorted(labels))}")
    for group in groups:
        group.label = names.get(group.label, group.label)
    groups.sort(key=lambda group: (group.task, group.label))
    if len({(group.task, group.label) for group in groups}) < len(groups):
        raise ToolError("--rename gives two experiments on one task the same label")


def final_returns(groups: list[Group], tag: str, out: Path) -> str:
    """A tag that is no return gets a column too, with the last value of each run."""
    rows, others = [], [] if tag in RETURNS else [Y_LABELS.get(tag, tag)]
    for group in groups:
        scores = [group.scores(kind) for kind in ("train", "eval")]
        scores += [group.last_values()] if others else []
        means = [stats.mean(each) if len(each) else None for each in scores]
        steps = min(run.steps for run in group.runs)
        rows.append([group.task, group.label, len(group.runs), steps, *means])
    header = ["Task", "Method", "Seeds", "Steps", *RETURNS.values(), *others]
    return write_tables(out / "returns", header, rows)


def across_tasks(groups: list[Group], kind: str, out: Path, notes: list[str]) -> str:
    """For the methods that have scores on every task."""
    scores = {(g.label, g.task): g.scores(kind) for g in groups if len(g.scores(kind))}
    tasks, labels = sorted({g.task for g in groups}), sorted({g.label for g in groups})
    complete = [label for label in labels if all((label, task) in scores for task in tasks)]
    if len(tasks) > 1:
        notes += [
            f"{x} lacks a task: not compared across tasks." for x in labels if x not in complete
        ]
    if len(tasks) < 2 or not complete:
        return ""
    scaled: dict[str, list[np.ndarray]] = {label: [] for label in complete}
    for task in tasks:
        every = np.concatenate([scores[label, task] for label in complete])
        middle, span = (every.min() + every.max()) / 2, np.ptp(every) or 1
        for label in complete:
            scaled[label].append(0.5 + (scores[label, task] - middle) / span)
    means = {label: stats.interquartile_mean(scaled[label]) for label in complete}
    ranked = sorted(complete, key=lambda label: -means[label].value)
    chances = {
        f"{x} over {y}": stats.probability_of_improvement(scaled[x], scaled[y])
        for x, y in combinations(ranked, 2)
    }
    panels = {
        "Interquartile mean of the scaled return": means,
        "Probability of improvement": chances,
    }
    panels = {title: estimates for title, estimates in panels.items() if estimates}
    figures.draw_intervals(panels, out / "comparison")
    rows = [[title, name, value] for title in panels for name, value in panels[title].items()]
    table = write_tables(out / "comparison", ["Measure", "Method", "Estimate"], rows)
    return (
        f"{table}\nOn each task, the worst run's {kind}_return is scaled to 0 and the best to 1.\n"
    )


def report(argv: Sequence[str]) -> None:
    args = parse(argv)
    need("matplotlib", "plots")
    groups, notes = read_groups(args.folders, args.tag, args.unfinished)
    if not groups:
        raise ToolError(f"no run can be used (--unfinished draws unfinished ones): {notes[0]}")
    if not any(len(run.curve) for group in groups for run in group.runs):
        raise ToolError(f"--tag {args.tag} is in none of the runs")
    rename(groups, dict(args.rename))
    args.out.mkdir(parents=True, exist_ok=True)
    figures.draw_curves(groups, args.x, Y_LABELS.get(args.tag, args.tag), args.out / "curves")

    finished = [Group(g.task, g.label, [run for run in g.runs if run.finished]) for g in groups]
    parts = []
    if finished := [group for group in finished if group.runs]:
        parts = [
            final_returns(finished, args.tag, args.out),
            across_tasks(finished, args.score, args.out, notes),
        ]
    text = "\n".join(filter(None, [*parts, "".join(f"- {note}\n" for note in notes)]))
    (args.out / "report.md").write_text(text, encoding="utf-8")
    print(f"{text}\nThe figures and tables are in {args.out}")


def main() -> None:
    run_command(report)


if __name__ == "__main__":
    main()
