"""Finding runs in folders, and grouping the seeds of each experiment."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from runtools.cli import ToolError
from runtools.events import EventFiles
from runtools.folders import steps_done, walk

RETURN = "charts/episodic_return"
SB3_TAGS = {RETURN: "rollout/ep_rew_mean", "eval/episodic_return": "eval/mean_reward"}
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
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Group:
    task: str
    label: str
    runs: list[Run]
    short_label: str = ""  # without the default values of settings that others vary

    def scores(self, kind: str) -> np.ndarray:
        scores = [getattr(run, f"{kind}_return") for run in self.runs]
        return np.array([] if None in scores else scores, float)

    def last_values(self) -> np.ndarray:
        values = [run.curve[-1, 2] for run in self.runs if len(run.curve)]
        return np.array(values if len(values) == len(self.runs) else [])


def find_folders(roots: Sequence[Path]) -> list[Path]:
    found = [
        folder
        for folder, files in walk(roots)
        if any(file.startswith("events.out.tfevents.") for file in files)
    ]
    if not found:
        raise ToolError(f"there is no run in {', '.join(map(str, roots))}")
    return sorted(found)


def read_curve(events: EventFiles, tag: str) -> np.ndarray:
    curve = events.curve(tag)
    return curve if len(curve) or tag not in SB3_TAGS else events.curve(SB3_TAGS[tag])


def read_run(folder: Path, tag: str) -> Run:
    events = EventFiles(folder)
    read = read_ours if (folder / "config.json").exists() else read_plain
    run = read(folder, events, read_curve(events, tag))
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
    steps = result.get("steps", steps_done(folder))
    origin = config["args"]["env_id"], config["name"], config["script"], config["hash"]
    scores = result.get("train_return"), result.get("eval_return")
    args = config["args"]
    return Run(folder, *origin, str(args["seed"]), curve, steps, *scores, finished, [], args)


def read_plain(folder: Path, events: EventFiles, curve: np.ndarray) -> Run:
    """CleanRL names a folder task__script__seed__time. Others are grouped by their parent."""
    flags, parts = events.flags(), re.fullmatch(r"(.+)__(.+)__(\d+)__\d+", folder.resolve().name)
    task, name, seed = (
        parts.groups() if parts else ("unknown task", folder.resolve().parent.name, folder.name)
    )
    returns = events.curve(RETURN)
    if not len(returns) and len(returns := events.curve(SB3_TAGS[RETURN])):
        if numbered := re.fullmatch(r"(.+)_(\d+)", folder.resolve().name):  # such as PPO_1
            task, (name, seed) = folder.resolve().parent.name, numbered.groups()
    task, name, seed = (
        flags.pop("env_id", task),
        flags.get("exp_name", name),
        flags.pop("seed", seed),
    )
    script = hashlib.sha256(repr([name, *sorted(flags.items())]).encode()).hexdigest()[:8]
    last = returns[:, 0].max(initial=0)
    score = float(returns[returns[:, 0] > 0.9 * last, 2].mean()) if last else None
    steps = int(max(last, curve[:, 0].max(initial=0))) or steps_done(folder)
    if not steps and not len(curve):
        raise ValueError("it holds no points")
    finished = steps >= 0.95 * float(flags.get("total_timesteps", 0))
    return Run(folder, task, name, script, script, seed, curve, steps, score, None, finished, [])


def read_groups(
    roots: Sequence[Path], tag: str, unfinished: bool, kwargs_as_tasks: bool = False
) -> tuple[list[Group], list[str]]:
    """The groups, and a note on each run or group that needs one."""
    experiments, notes = defaultdict[tuple[str, ...], dict[str, Run]](dict), []
    for folder in tqdm(find_folders(roots), "Reading", unit="run", disable=None):
        try:
            run = read_run(folder, tag)
        except (ValueError, KeyError, TypeError) as error:
            notes.append(f"{folder} cannot be read ({error}): left out.")
            continue
        notes += [f"{folder} {remark}." for remark in run.remarks]
        if kwargs_as_tasks and (kwargs := run.settings.get("env_kwargs")):
            run.task += " " + ", ".join(f"{key}={kwargs[key]}" for key in sorted(kwargs))
            run.name = ",".join(x for x in run.name.split(",") if not x.startswith("env_kwargs="))
        seeds = experiments[run.task, run.experiment, run.settings.get("exp_name", "")]
        if not run.finished:
            use = "in the curves, but not the scores" if unfinished else "left out"
            notes.append(f"{folder} is unfinished, at step {run.steps:,}: {use}.")
        if run.seed in seeds and (run.finished or unfinished):
            kept, left = sorted([seeds[run.seed], run], key=lambda x: (not x.finished, -x.steps))
            seeds[run.seed] = kept
            notes.append(f"{left.folder} repeats the seed of {kept.folder}: left out.")
        elif run.finished or unfinished:
            seeds[run.seed] = run
    members = [list(seeds.values()) for seeds in experiments.values() if seeds]
    firsts = [runs[0] for runs in members]
    labels = zip(members, choose_labels(firsts, True), choose_labels(firsts), strict=True)
    groups = [Group(runs[0].task, label, runs, short) for runs, label, short in labels]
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


def add_defaults(runs: list[Run], parts: list[list[str]]) -> None:
    """Where a grid varies a setting, the runs at its default get that value in their name."""
    varied = defaultdict(list)
    for run, (name, *rest) in zip(runs, parts, strict=True):
        for key in (each.partition("=")[0] for each in rest):
            varied[name, key].append(run.task)
    for (name, key), tasks in sorted(varied.items()):
        plain = [
            (run, own)
            for run, own in zip(runs, parts, strict=True)
            if own[0] == name and key in run.settings and f",{key}=" not in run.name
        ]
        values = {re.sub(r"[^\w.+-]+", "_", str(run.settings[key])).strip("_") for run, _ in plain}
        if len(values) == 1 and "" not in values and any(run.task in tasks for run, _ in plain):
            for run, own in plain:  # in the order of the flags, as in the other names
                earlier = list(run.settings)[: list(run.settings).index(key)]
                place = 1 + sum(each.partition("=")[0] in earlier for each in own[1:])
                own.insert(place, f"{key}={min(values)}")


def choose_labels(runs: list[Run], with_defaults: bool = False) -> list[str]:
    """Settings that all share are dropped, and digests are added only to tell two apart."""
    parts = [run.name.split(",") for run in runs]
    if with_defaults:
        add_defaults(runs, parts)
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
