"""Reading runs from folders: ours, and plain TensorBoard ones."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from runtools.events import EventFiles
from runtools.folders import experiments, steps_done

NEWEST_FORMAT = 2
RETURN = "charts/episodic_return"
SB3_TAGS = {RETURN: "rollout/ep_rew_mean", "eval/episodic_return": "eval/mean_reward"}


@dataclass
class Run:
    folder: Path
    task: str
    name: str  # of the script, or --exp_name
    experiment: str  # the same for seeds of one experiment, and no others
    seed: str
    curves: dict[str, np.ndarray]  # for each tag, rows of step, seconds and value
    steps: int
    finished: bool
    train_return: float | None
    eval_return: float | None = None
    script: str = ""  # tells apart two texts of one of our scripts
    settings: dict[str, Any] = field(default_factory=dict)
    changed: list[str] = field(default_factory=list)  # the settings that are not at their defaults
    env_version: str = ""  # of a user's env
    mujoco_versions: list[str] = field(default_factory=list)

    def final_value(self, tag: str) -> float | None:
        """One episode says little, so a tag of episodes gives its mean over the last tenth."""
        curve = self.curves[tag]
        if tag.startswith(("info/", "charts/episodic_")):
            return mean_of_last_tenth(curve, self.steps)
        return float(curve[-1, 2]) if len(curve) else None


def mean_of_last_tenth(curve: np.ndarray, steps: float) -> float | None:
    values = curve[curve[:, 0] > 0.9 * steps, 2]
    return float(values.mean()) if len(values) else None


def read_curve(events: EventFiles, tag: str) -> np.ndarray:
    curve = events.curve(tag)
    return curve if len(curve) or tag not in SB3_TAGS else events.curve(SB3_TAGS[tag])


def read_folder(folder: Path, tags: list[str]) -> tuple[list[Run], list[str]]:
    """A run for each result that the folder holds, or for its unfinished one; and remarks."""
    events = EventFiles(folder)
    curves = {tag: read_curve(events, tag) for tag in tags}
    config = folder / "config.json"
    if config.exists() and "hash" in json.loads(config.read_bytes()):
        if (folder / "result.json").exists():
            json.loads((folder / "result.json").read_bytes())  # raises if it is damaged
        *earlier, latest = experiments(folder)
        runs = []
        for number, each in enumerate([*earlier, latest]):
            if each["result"] or each is latest:
                changes = [before["changed_at"] for before in earlier[:number]]
                runs.append(read_ours(folder, each | {"changes": changes}, events, curves))
    else:
        runs = [read_plain(folder, events, curves)]
    remarks = {
        "was resumed": len(events.files) > 1,
        "has a cut-off event file, read up to the cut": events.cut_off,
        "has damaged points in an event file, which are left out": events.damaged,
    }
    return runs, [remark for remark, holds in remarks.items() if holds]


def read_ours(
    folder: Path, config: dict[str, Any], events: EventFiles, curves: dict[str, np.ndarray]
) -> Run:
    if config["format"] > NEWEST_FORMAT:
        raise ValueError(f"format {config['format']} needs a newer onefile-rl")
    args, result, env = config["args"], config["result"] or {}, config.get("env", {})
    steps = result.get("steps") or steps_done(folder)
    run = Run(
        folder,
        task=args["env_id"],
        name=args.get("exp_name", config["name"]),
        experiment=config["hash"],
        seed=str(args["seed"]),
        curves={tag: curve[curve[:, 0] <= steps] for tag, curve in curves.items()},
        steps=steps,
        finished=bool(result),
        train_return=result.get("train_return"),
        eval_return=result.get("eval_return"),
        script=config.get("upgraded_from", config["script"]),
        settings=dict(args),
        changed=[key for key in args if f",{key}=" in config["name"]],
        env_version=env.get("hash", "") if env.get("files") else "",
    )
    versions = config.get("versions", {})
    if "mujoco" in versions:
        run.mujoco_versions = config.get("mujoco_versions", [versions["mujoco"]])
    if changes := config["changes"]:
        run.settings["changed_at"] = changes
        run.changed.append("changed_at")
    if config["format"] == 1 or "upgraded_from" in config:  # which fell back on older episodes
        returns = curves[RETURN] if RETURN in curves else events.curve(RETURN)
        is_whole = len(returns) and not (events.cut_off or events.damaged)
        if is_whole and mean_of_last_tenth(returns[returns[:, 0] <= steps], steps) is None:
            run.train_return = None
    return run


def read_plain(folder: Path, events: EventFiles, curves: dict[str, np.ndarray]) -> Run:
    """CleanRL names a folder task__script__seed__time. Others are grouped by their parent."""
    place, flags, returns = folder.resolve(), events.flags(), events.curve(RETURN)
    task, name, seed = "unknown task", place.parent.name, folder.name
    if parts := re.fullmatch(r"(.+)__(.+)__(\d+)__\d+", place.name):
        task, name, seed = parts.groups()
    if not len(returns):
        returns = events.curve(SB3_TAGS[RETURN])
        if len(returns) and (parts := re.fullmatch(r"(.+)_(\d+)", place.name)):  # such as PPO_1
            task, name, seed = place.parent.name, parts[1], parts[2]
    task, seed, name = (
        flags.pop("env_id", task),
        flags.pop("seed", seed),
        flags.get("exp_name", name),
    )
    experiment = hashlib.sha256(repr([name, *sorted(flags.items())]).encode()).hexdigest()[:8]
    ends = [int(curve[:, 0].max()) for curve in [returns, *curves.values()] if len(curve)]
    steps = max([steps_done(folder), *ends])
    if not steps and not ends:
        raise ValueError("it holds no points")
    finished = steps >= 0.95 * float(flags.get("total_timesteps", 0))
    score = mean_of_last_tenth(returns, steps)
    return Run(folder, task, name, experiment, seed, curves, steps, finished, score)
