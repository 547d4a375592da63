"""The trials of a search, their scores, and the file that keeps them."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any

from runtools.cli import ToolError
from runtools.files import write_whole
from runtools.folders import SEARCH_FILE, read_json

OURS = {".lock", ".partial", f"{SEARCH_FILE}.partial"}  # in a folder whose search never started
FEWEST_PEERS = 4  # to call a run hopeless
EARLIEST, LATEST = 0.25, 0.8  # the shares of its budget between which a run may be stopped
MARGIN = 0.1  # of the span of all returns. Early on, runs differ by little more than noise
# The last words of a run that says nothing about its settings.
MACHINE_FAULT = re.compile(
    "killed by signal|died with exit code -|No space left|quota exceeded|File too large|"
    "cannot write"
)


@dataclass
class Run:
    task: str
    seed: int
    state: str = "open"  # then finished, stopped or failed
    evaluations: list[list[float]] = field(default_factory=list)  # step and return
    seconds: float = 0.0
    error: str = ""

    @property
    def score(self) -> float:
        return self.evaluations[-1][1] if self.state != "failed" else -math.inf

    def best_before(self, step: float) -> float | None:
        return max((value for when, value in self.evaluations if when < step), default=None)


@dataclass
class Trial:
    """Some settings, with one run on each task. In the confirmation, with several."""

    name: str
    settings: dict[str, Any]
    runs: list[Run]

    @property
    def state(self) -> str:
        states = {run.state for run in self.runs}
        return next(x for x in ("failed", "open", "stopped", "finished") if x in states)


def is_hopeless(run: Run, others: list[Run], every: int, budget: int) -> bool:
    """Its best evaluation is well below what half of the others had reached by then."""
    step = run.evaluations[-1][0] if run.evaluations else 0
    if not EARLIEST * budget <= step <= LATEST * budget:
        return False
    begins = step // every * every  # batches of other sizes are evaluated at slightly other steps
    peers = [x for x in others if x.task == run.task and x.state != "failed" and x.evaluations]
    peers = [x for x in peers if x.state != "open" or x.evaluations[-1][0] >= begins]
    theirs = [value for x in peers if (value := x.best_before(begins + every)) is not None]
    if len(theirs) < FEWEST_PEERS:
        return False
    seen = [value for peer in peers for _, value in peer.evaluations]
    best = max(value for _, value in run.evaluations)
    return best < median(theirs) - MARGIN * (max(seen) - min(seen))


def rank(trials: list[Trial]) -> dict[str, float]:
    """The share of the ended trials that each beats, averaged over tasks, whatever their scales."""
    good = [trial for trial in trials if trial.state in ("finished", "stopped")]
    ranks = {trial.name: 0.0 for trial in trials if trial.state == "failed"}
    failures, ended = len(ranks), len(ranks) + len(good)
    for trial in good:
        pairs = [(x.score, y.score) for z in good for x, y in zip(trial.runs, z.runs, strict=True)]
        wins = sum(1 if ours > theirs else 0.5 * (ours == theirs) for ours, theirs in pairs)
        ranks[trial.name] = (failures + wins / len(trial.runs)) / ended
    return ranks


def choose_finalists(trials: list[Trial], start: dict[str, Any], count: int) -> list[Trial]:
    """Settings that were tried several times get the mean of their ranks."""
    ranks, chosen = rank(trials), list[Trial]()

    def merit(trial: Trial) -> tuple[bool, float]:
        alike = [ranks[other.name] for other in trials if other.settings == trial.settings]
        return trial.state == "finished", fmean(alike)

    for trial in sorted((x for x in trials if x.state != "failed"), key=merit, reverse=True):
        if trial.settings not in [start, *(other.settings for other in chosen)]:
            chosen.append(trial)
    return chosen[:count]


def read_trial(stored: dict[str, Any]) -> Trial:
    runs = [Run(**run) for run in stored["runs"]]
    for run in runs:
        if run.state == "failed" and MACHINE_FAULT.search(run.error):  # as an older search has it
            run.state, run.error = "open", ""
    return Trial(stored["name"], stored["settings"], runs)


class Record:
    """All that a search has done. Optuna's study is made anew from it for each trial."""

    def __init__(self, folder: Path, identity: dict[str, Any]) -> None:
        self.folder, self.identity = folder, identity
        stored = read_json(folder / SEARCH_FILE)
        if "identity" not in stored and {x.name for x in folder.glob("*")} - OURS:
            raise ToolError(f"{folder} has no {SEARCH_FILE} of a search: choose another --out")
        for part, now in identity.items():
            if stored.get("trials") and stored["identity"].get(part) != now:
                raise ToolError(
                    f"{folder.parent} holds a search with another {part}: "
                    "undo that change, or choose another --out"
                )
        self.seconds: float = stored.get("seconds", 0.0)
        self.trials = list(map(read_trial, stored.get("trials", [])))
        self.confirmations = {x["name"]: read_trial(x) for x in stored.get("confirmations", [])}

    def save(self) -> None:
        content = {"format": 1, "identity": self.identity, "seconds": self.seconds}
        content["trials"] = [asdict(trial) for trial in self.trials]
        content["confirmations"] = [asdict(trial) for trial in self.confirmations.values()]
        write_whole(
            self.folder / SEARCH_FILE, lambda file: file.write(json.dumps(content).encode())
        )
