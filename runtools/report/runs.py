"""Reading runs from folders: ours, and plain TensorBoard ones."""

import hashlib
import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from runtools.events import EventFiles
from runtools.files import load_tensors
from runtools.folders import experiments, steps_done
from runtools.report import waves
from runtools.secrets import without_secrets

NEWEST_FORMAT = 2
RETURN = "charts/episodic_return"
LENGTH = "charts/episodic_length"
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
    env_models: str = ""  # the digest of what that env compiled
    mujoco_versions: list[str] = field(default_factory=list)
    envs: int = 1  # that ran side by side
    lengths: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # of their episodes
    has_secret: bool = False  # which is then in its folder's name too

    def curve_to_draw(self, tag: str, bins: int) -> np.ndarray:
        """Bins that are long enough for two episodes of each env show no waves as they are."""
        curve = self.curves[tag]
        if not (is_of_episodes(tag) and len(curve) and len(self.lengths)):
            return curve
        is_coarse = self.steps / bins >= 2 * self.envs * self.lengths[:, 2].max()
        return curve if is_coarse else waves.latest_of_each_env(curve, self.lengths, self.envs)

    def final_mean(self, curve: np.ndarray) -> float | None:
        """Of a tag of episodes: over the last tenth, or of each env's latest if that is thin."""
        recent = curve[curve[:, 0] > 0.9 * self.steps, 0]
        is_thin = len(self.lengths) and not waves.has_two_of_each(recent, curve[:, 0], self.envs)
        if is_thin and len(curve) and (len(recent) or self.train_return is not None):
            return float(waves.latest_of_each_env(curve, self.lengths, self.envs)[-1, 2])
        return mean_of_last_tenth(curve, self.steps)

    def final_value(self, tag: str) -> float | None:
        curve = self.curves[tag]
        if is_of_episodes(tag):  # of which one says little
            return self.final_mean(curve)
        return float(curve[-1, 2]) if len(curve) else None


def is_of_episodes(tag: str) -> bool:
    return tag.startswith(("info/", "charts/episodic_"))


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
        settings=without_secrets(args),
        changed=[key for key in args if f",{key}=" in config["name"]],
        env_version=env.get("hash", "") if env.get("files") else "",
        env_models=env.get("models", ""),
        envs=args.get("num_envs", 1),
    )
    run.has_secret = run.settings != args
    if run.envs > 1:
        lengths = events.curve(LENGTH)
        run.lengths = lengths[lengths[:, 0] <= steps]
    versions = config.get("versions", {})
    if "mujoco" in versions:
        run.mujoco_versions = config.get("mujoco_versions", [versions["mujoco"]])
    if changes := config["changes"]:
        run.settings["changed_at"] = changes
        run.changed.append("changed_at")
    if "upgraded_from" in config and result and has_curriculum(folder):
        run.experiment += "+"  # its seeds that finished before the upgrade started theirs afresh
        run.settings["evaluated_at"] = "training_level"
        run.changed.append("evaluated_at")
    if run.train_return is not None and not (events.cut_off or events.damaged):
        returns = curves[RETURN] if RETURN in curves else events.curve(RETURN)
        correct_older_result(run, returns[returns[:, 0] <= steps], config)
    return run


def correct_older_result(run: Run, returns: np.ndarray, config: dict[str, Any]) -> None:
    """Earlier releases took the last tenth however thin it was, and format 1 older episodes too."""
    of_last_tenth = mean_of_last_tenth(returns, run.steps)
    if of_last_tenth is None:
        if len(returns) and (config["format"] == 1 or "upgraded_from" in config):
            run.train_return = None
    elif math.isclose(of_last_tenth, run.train_return or 0, rel_tol=1e-5):
        if (mean := run.final_mean(returns)) != of_last_tenth:
            run.train_return = mean


def has_curriculum(folder: Path) -> bool:
    """Whether its last evaluation got the env's state from training. Format 1 gave it none."""
    file = folder / "policy.pt"
    return file.exists() and bool(load_tensors(file).get("env_state"))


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
    task, seed = flags.pop("env_id", task), flags.pop("seed", seed)
    name = flags.get("exp_name", name)
    experiment = hashlib.sha256(repr([name, *sorted(flags.items())]).encode()).hexdigest()[:8]
    ends = [int(curve[:, 0].max()) for curve in [returns, *curves.values()] if len(curve)]
    steps = max([steps_done(folder), *ends])
    if not steps and not ends:
        raise ValueError("it holds no points")
    finished = steps >= 0.95 * float(flags.get("total_timesteps", 0))
    score = mean_of_last_tenth(returns, steps)
    return Run(folder, task, name, experiment, seed, curves, steps, finished, score)
