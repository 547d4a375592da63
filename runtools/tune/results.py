"""What a search leaves in --out."""

import json
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from runtools.cli import as_word
from runtools.report.stats import mean_with_interval
from runtools.report.tables import markdown_table, show, write_csv
from runtools.tune.figures import draw_progress, draw_settings
from runtools.tune.plan import RETURN, Plan
from runtools.tune.trials import Trial, rank
from runtools.tune.verdict import Verdict, judge, returns_of

FILES = ["best.json", "summary.md", "trials.csv"]
FILES += ["progress.png", "progress.pdf", "settings.png", "settings.pdf"]


def write_trials(plan: Plan, trials: list[Trial], stem: Path) -> None:
    header = ["trial", "seed", "state", *plan.start, "share of trials beaten"]
    score = "return" if plan.tag == RETURN else plan.tag
    header += [f"{task} {part}" for task in plan.tasks for part in (score, "steps")]
    rows, ranks = [], rank(trials)
    for number, trial in enumerate(trials, 1):
        row: list[Any] = [number, trial.runs[0].seed, trial.state]
        row += [x if isinstance(x, int | float) else as_word(x) for x in trial.settings.values()]
        row.append(round(ranks[trial.name], 4))
        for run in trial.runs:
            has_score = run.state in ("finished", "stopped")
            row += [run.score, int(run.evaluations[-1][0])] if has_score else ["", ""]
        rows.append([*row, "; ".join(run.error for run in trial.runs if run.error)])
    write_csv(stem, [*header, "error"], rows)


def conclusion(verdict: Verdict, start: Trial, tasks: int) -> str:
    if verdict.winner.state == "failed":
        return "Nothing is confirmed: each of these settings failed on a fresh seed."
    if verdict.winner is start:
        return "The start wins: what the search found is not clearly better than the start."
    if verdict.gain is None:
        return f"The winner is {verdict.winner.name}, and the start failed, so no gain is measured."
    unit = " standard deviations of a task's runs" if tasks > 1 else ""
    how = "clearly better" if verdict.is_clear else "not clearly better"
    gain = f"it gains {show(verdict.gain)}{unit}"
    return f"The winner, {verdict.winner.name}, is {how} than the start: {gain}."


def write_results(plan: Plan, trials: list[Trial], candidates: list[Trial], folder: Path) -> str:
    """It returns the summary. The first candidate is the start."""
    tasks = list(plan.tasks)
    verdict, rows, returns = judge(candidates, len(tasks)), [], {}
    for trial in candidates:
        cells: list[Any] = ["failed"] * len(tasks)
        if trial.state == "finished":
            scores = returns_of(trial, len(tasks)).T
            cells = list(map(mean_with_interval, scores))
            returns[trial.name] = dict(zip(tasks, scores.tolist(), strict=True))
        rows.append([trial.name, *map(as_word, trial.settings.values()), *cells])
    flags = plan.flags_for(tasks[0], verdict.winner.settings)
    command = shlex.join([sys.executable, str(plan.tasks[tasks[0]].script), *flags])
    best: dict[str, Any] = {"settings": verdict.winner.settings, "command": command}
    best |= {"winner": verdict.winner.name, "clearly_better": verdict.is_clear}
    best |= {"start": plan.start, "tag": plan.tag, "confirmed_returns": returns}
    (folder / "best.json").write_text(json.dumps(best, indent=2) + "\n")

    counts = Counter(trial.state for trial in trials)
    summary = (
        f"Of {len(trials)} trials, {counts['finished']} finished, {counts['stopped']} were stopped "
        f"early and {counts['failed']} failed.\n{plan.measure} on "
        f"{len(candidates[0].runs) // len(tasks)} fresh seeds, with Student's 95% intervals:\n\n"
        f"{markdown_table(['', *plan.start, *tasks], rows)}\n"
        f"{conclusion(verdict, candidates[0], len(tasks))}\n\n    {command}\n"
    )
    (folder / "summary.md").write_text(summary, encoding="utf-8")
    write_trials(plan, trials, folder / "trials")
    draw_progress(trials, verdict.winner, folder / "progress")
    draw_settings(plan, trials, verdict.winner, folder / "settings")
    return summary
