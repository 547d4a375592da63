"""Finding runs in folders, and grouping the seeds of each experiment."""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from tqdm import tqdm

from runtools.cli import ToolError
from runtools.events import EventFiles

RETURN = "charts/episodic_return"
TITLES = {
    "spo_continuous": "SPO",
    "ppo_continuous": "PPO",
    "sac": "SAC",
    "td3": "TD3",
    "ars": "ARS",
}


@dataclass
class Run:
    folder: Path
    task: str
    name: str  # the script, and its settings that differ from their defaults
    script: str  # tells apart two texts of one script
    experiment: str  # the same for seeds of one experiment, and no others
    seed: str
    curve: np.ndarray  # rows of step, seconds and value
    steps: int
    train_return: float | None
    eval_return: float | None
    finished: bool
    remarks: list[str]


@dataclass
class Group:
    task: str
    label: str
    runs: list[Run]

    def scores(self, kind: str) -> np.ndarray:
        scores = [getattr(run, f"{kind}_return") for run in self.runs]
        return np.array([] if None in scores else scores, float)

    def last_values(self) -> np.ndarray:
        values = [run.curve[-1, 2] for run in self.runs if len(run.curve)]
        return np.array(values if len(values) == len(self.runs) else [])


def find_folders(roots: Sequence[Path]) -> list[Path]:
    found = {}
    for root in roots:
        if not root.is_dir():
            raise ToolError(f"{root} is not a folder")
        for folder, _, files in os.walk(root, followlinks=True):
            if any(file.startswith("events.out.tfevents.") for file in files):
                found[Path(folder).resolve()] = Path(folder)
    if not found:
        raise ToolError(f"there is no run in {', '.join(map(str, roots))}")
    return sorted(found.values())


def read_run(folder: Path, tag: str) -> Run:
    events = EventFiles(folder)
    read = read_ours if (folder / "config.json").exists() else read_plain
    run = read(folder, events, events.curve(tag))
    run.remarks += ["was resumed"] * (len(events.files) > 1)
    run.remarks += ["has a cut-off event file, read up to the cut"] * events.cut_off
    run.remarks += ["has damaged points in an event file, which are left out"] * events.damaged
    return run


def read_ours(folder: Path, events: EventFiles, curve: np.ndarray) -> Run:
    config = json.loads((folder / "config.json").read_bytes())
    if "hash" not in config:
        return read_plain(folder, events, curve)
    if config["format"] > 1:
        raise ValueError(f"format {config['format']} needs a newer onefile-rl")
    finished = (folder / "result.json").exists()
    result = json.loads((folder / "result.json").read_bytes()) if finished else {}
    steps = result.get("steps", int(curve[:, 0].max(initial=0)))
    origin = config["args"]["env_id"], config["name"], config["script"], config["hash"]
    scores = result.get("train_return"), result.get("eval_return")
    return Run(folder, *origin, str(config["args"]["seed"]), curve, steps, *scores, finished, [])


def read_plain(folder: Path, events: EventFiles, curve: np.ndarray) -> Run:
    """CleanRL names a folder task__script__seed__time. Others are grouped by their parent."""
    flags, parts = events.flags(), re.fullmatch(r"(.+)__(.+)__(\d+)__\d+", folder.resolve().name)
    task, name, seed = (
        parts.groups() if parts else ("unknown task", folder.resolve().parent.name, folder.name)
    )
    task, name, seed = (
        flags.pop("env_id", task),
        flags.get("exp_name", name),
        flags.pop("seed", seed),
    )
    script = hashlib.sha256(repr([name, *sorted(flags.items())]).encode()).hexdigest()[:8]
    returns = events.curve(RETURN)
    steps = int(returns[:, 0].max(initial=0))
    score = float(returns[returns[:, 0] > 0.9 * steps, 2].mean()) if steps else None
    finished = steps >= 0.95 * float(flags.get("total_timesteps", 0))
    return Run(folder, task, name, script, script, seed, curve, steps, score, None, finished, [])


def read_groups(roots: Sequence[Path], tag: str, unfinished: bool) -> tuple[list[Group], list[str]]:
    """The groups, and a note on each run or group that needs one."""
    experiments, notes = defaultdict[tuple[str, str], dict[str, Run]](dict), []
    for folder in tqdm(find_folders(roots), "Reading", unit="run", disable=None):
        try:
            run = read_run(folder, tag)
        except (ValueError, KeyError, TypeError) as error:
            notes.append(f"{folder} cannot be read ({error}): left out.")
            continue
        notes += [f"{folder} {remark}." for remark in run.remarks]
        seeds = experiments[run.task, run.experiment]
        if not run.finished:
            use = "in the curves, but not the scores" if unfinished else "left out"
            notes.append(f"{folder} is unfinished, at step {run.steps:,}: {use}.")
        if run.seed in seeds and (run.finished or unfinished):
            notes.append(f"{folder} repeats the seed of {seeds[run.seed].folder}: left out.")
        elif run.finished or unfinished:
            seeds[run.seed] = run
    members = [list(seeds.values()) for seeds in experiments.values() if seeds]
    labels = choose_labels([runs[0] for runs in members])
    groups = [Group(runs[0].task, label, runs) for runs, label in zip(members, labels, strict=True)]
    for group in groups:
        lengths = [run.steps for run in group.runs]
        if min(lengths) < 0.98 * max(lengths):
            span = f"{min(lengths):,} to {max(lengths):,} steps"
            notes.append(
                f"{group.label} on {group.task} has runs of {span}: the shortest ends its curve."
            )
        notes += [
            f"{run.folder} has no {tag}: not in the curve."
            for run in group.runs
            if not len(run.curve)
        ]
    return sorted(groups, key=lambda group: (group.task, group.label)), notes


def choose_labels(runs: list[Run]) -> list[str]:
    """Settings that all share are dropped, and digests are added only to tell two apart."""
    parts = [run.name.split(",") for run in runs]
    ours = [
        set(each[1:]) for each, run in zip(parts, runs, strict=True) if run.script != run.experiment
    ]
    shared = set.intersection(*ours) if ours else set()
    labels = [
        ", ".join([TITLES.get(name, name), *(s for s in rest if s not in shared)])
        for name, *rest in parts
    ]
    scripts = defaultdict(set)
    for label, run in zip(labels, runs, strict=True):
        scripts[label].add(run.script)
    labels = [
        f"{label} ({run.script.removesuffix('.py')})" if len(scripts[label]) > 1 else label
        for label, run in zip(labels, runs, strict=True)
    ]
    places = [(run.task, label) for run, label in zip(runs, labels, strict=True)]
    return [
        f"{label} ({run.experiment})" if places.count((run.task, label)) > 1 else label
        for label, run in zip(labels, runs, strict=True)
    ]
