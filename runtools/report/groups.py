"""Grouping the seeds of each experiment, and labelling the groups."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from tqdm import tqdm

from runtools.cli import ToolError
from runtools.folders import walk
from runtools.report.runs import Run, read_folder

TITLES = {
    "spo_continuous": "SPO",
    "ppo_continuous": "PPO",
    "sac": "SAC",
    "td3": "TD3",
    "ars": "ARS",
    "recurrent_ppo": "Recurrent PPO",
    "ppo_lagrangian": "PPO-Lagrangian",
    "flash_sac": "FlashSAC",
    "tqc": "TQC",
}


@dataclass
class Group:
    task: str
    label: str
    runs: list[Run]
    short_label: str = ""  # without the default values of settings that others vary

    def scores(self, kind: str) -> np.ndarray:
        """Empty unless every run has one."""
        scores = [run.train_return if kind == "train" else run.eval_return for run in self.runs]
        return np.array([] if None in scores else scores, float)

    def final_values(self, tag: str) -> np.ndarray:
        values = [run.final_value(tag) for run in self.runs]
        return np.array([] if None in values else values, float)


def read_runs(roots: Sequence[Path], tags: list[str], notes: list[str]) -> list[Run]:
    found = walk(roots)
    folders = [x for x, files in found if any(y.startswith("events.out.tfevents.") for y in files)]
    if not folders:
        raise ToolError(f"there is no run in {', '.join(map(str, roots))}")
    runs = []
    for folder in tqdm(sorted(folders), "Reading", unit="run", disable=None):
        try:
            own, remarks = read_folder(folder, tags)
        except (ValueError, KeyError, TypeError, BadZipFile) as error:
            notes.append(f"{folder} cannot be read ({error}): left out.")
            continue
        for run in own:
            if run.has_secret:  # from here on, the folder is only named
                run.folder = folder = Path(re.sub(r"env_kwargs=[^/\\]*", "…", str(run.folder)))
        runs += own
        notes += [f"{folder} {remark}." for remark in remarks]
    return runs


def name_tasks(runs: list[Run], kwargs_as_tasks: bool) -> None:
    """Two versions of a user's env are two tasks. A run that names no version goes by the id."""
    versions: dict[str, set[str]] = defaultdict(set)
    models: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        models[run.env_version] |= {run.env_models} - {""}  # an older run does not know its own
    for run in runs:
        if len(models[run.env_version]) > 1 and run.env_models:
            run.env_version = hashlib.sha256(
                f"{run.env_version}{run.env_models}".encode()
            ).hexdigest()[:8]
        if kwargs_as_tasks and (kwargs := run.settings.get("env_kwargs")):
            run.task += " " + ", ".join(f"{key}={kwargs[key]}" for key in sorted(kwargs))
            run.changed = [key for key in run.changed if key != "env_kwargs"]
        if run.env_version:
            versions[run.task].add(run.env_version)
    for run in runs:
        if run.env_version and len(versions[run.task]) > 1:
            run.task += f" (env-{run.env_version})"


def without_version(task: str) -> str:
    return re.sub(r" \(env-\w{8}\)$", "", task)


def read_groups(
    roots: Sequence[Path], tags: list[str], unfinished: bool, kwargs_as_tasks: bool = False
) -> tuple[list[Group], list[str]]:
    """The groups, and a note on each run or group that needs one."""
    notes: list[str] = []
    runs = read_runs(roots, tags, notes)
    for run in runs:
        if not run.finished:
            use = "in the curves, but not the scores" if unfinished else "left out"
            notes.append(f"{run.folder} is unfinished, at step {run.steps:,}: {use}.")
    runs = [run for run in runs if run.finished or unfinished]
    name_tasks(runs, kwargs_as_tasks)
    experiments: dict[tuple[str, ...], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        seeds = experiments[run.task, run.experiment, run.name]
        if run.seed in seeds:
            run, left = sorted([seeds[run.seed], run], key=lambda x: (not x.finished, -x.steps))
            notes.append(f"{left.folder} repeats the seed of {run.folder}: left out.")
        seeds[run.seed] = run
    members = [list(seeds.values()) for seeds in experiments.values()]
    firsts = [each[0] for each in members]
    labels = zip(members, choose_labels(firsts, True), choose_labels(firsts), strict=True)
    groups = [Group(each[0].task, label, each, short) for each, label, short in labels]
    return sorted(groups, key=lambda group: (group.task, group.label)), notes


def remark_on(group: Group) -> list[str]:
    """Where its runs differ in more than the seed."""
    notes, name = [], f"{group.label} on {group.task}"
    lengths = [run.steps for run in group.runs]
    if min(lengths) < 0.98 * max(lengths):
        span = f"{min(lengths):,} to {max(lengths):,} steps"
        notes.append(f"{name} has runs of {span}: the shortest ends its curve.")
    versions = sorted({version for run in group.runs for version in run.mujoco_versions})
    if len(versions) > 1:
        notes.append(f"{name} mixes MuJoCo {' and '.join(versions)}, whose steps can differ.")
    for run in group.runs:
        missing = [tag for tag, curve in run.curves.items() if not len(curve)]
        notes += [f"{run.folder} has no {tag}: not in the curve." for tag in missing]
    return notes


def show(value: object) -> str:
    """As in a run's name."""
    return re.sub(r"[^\w.,=+-]+", "_", str(value).replace(", ", "_")).strip("._")


def varied_defaults(run: Run, runs: list[Run]) -> list[str]:
    """The settings that it has at their defaults, and that a grid varies in others of its name."""
    kin, varied = [other for other in runs if other.name == run.name], []
    for key in {key for other in kin for key in other.changed} - set(run.changed):
        plain = [other for other in kin if key in other.settings and key not in other.changed]
        tasks = {other.task for other in kin if key in other.changed}
        values = {show(other.settings[key]) for other in plain}
        if len(values) == 1 and "" not in values and any(other.task in tasks for other in plain):
            varied.append(key)
    return varied


def choose_labels(runs: list[Run], with_defaults: bool = False) -> list[str]:
    """Settings that all share are dropped, and digests are added only to tell two apart."""
    shown = []
    for run in runs:
        keys = run.changed + (varied_defaults(run, runs) if with_defaults else [])
        shown.append([f"{key}={show(x)}" for key, x in run.settings.items() if key in keys])
    ours = [set(each) for each, run in zip(shown, runs, strict=True) if run.script]
    shared = set.intersection(*ours) if ours else set()
    labels, scripts = [], defaultdict(set)
    for run, settings in zip(runs, shown, strict=True):
        title = TITLES.get(run.name, run.name)
        labels.append(", ".join([title, *(each for each in settings if each not in shared)]))
        scripts[labels[-1]].add(run.script or run.experiment)
    for i, run in enumerate(runs):
        if len(scripts[labels[i]]) > 1:
            labels[i] += f" ({run.script.removesuffix('.py') or run.experiment})"
    places = [(run.task, label) for run, label in zip(runs, labels, strict=True)]
    return [
        f"{label} ({run.experiment})" if places.count((run.task, label)) > 1 else label
        for label, run in zip(labels, runs, strict=True)
    ]
