"""EnvPool: Gymnasium's MuJoCo tasks, dm_control and Playground's robots, in C++ on the CPU."""

import os
import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import envpool
import gymnasium as gym
import numpy as np
import optree
from envpool.registration import registry

from runtools.sims.base import Adapter, small_seed
from runtools.sweep.local import count_cores

GO1_MODELS = "mujoco/playground/assets/mujoco_playground/_src/locomotion/go1/xmls"


def list_tasks() -> list[str]:
    return [task for task in envpool.list_all_envs() if "/" not in task]


def control_period(task: str, config: dict[str, Any]) -> float:
    """The seconds of a step. Only Playground's robots say it: the others have it in their model."""
    if "ctrl_dt" in config:
        return config["ctrl_dt"]
    family, spec, *_ = registry.specs[task]
    if family not in ("envpool.mujoco.gym", "envpool.mujoco.dmc"):
        is_classic = family == "envpool.classic_control" and task in gym.registry
        return 1 / gym.make(task).metadata["render_fps"] if is_classic else 0.02
    kind = family.rpartition(".")[2]
    name = Path(config.get("xml_file", "")).stem or spec.removeprefix("Dmc").removesuffix("EnvSpec")
    models = Path(config["base_path"], "mujoco", f"assets_{kind}").glob("*.xml")
    by_name = {file.stem.replace("_", "").lower(): file for file in models}
    option = ElementTree.parse(by_name[name.replace("_", "").lower()]).find("option")
    timestep = 0.002 if option is None else float(option.get("timestep", 0.002))  # MuJoCo's default
    return timestep * config["frame_skip"]


def describe_go1(config: dict[str, Any]) -> dict[str, Any]:
    """Of its joystick tasks, which hold each joint at its default + action_scale * action."""
    folder = Path(config["base_path"], GO1_MODELS)
    motors = ElementTree.parse(folder / "go1_mjx_feetonly.xml").findall("actuator/position")
    scene = ElementTree.parse(folder / "scene_mjx_feetonly_flat_terrain.xml")
    (home,) = scene.findall("keyframe/key[@name='home']")
    return {
        "joint_names": [motor.attrib["joint"] for motor in motors],
        "default_joint_pos": [float(angle) for angle in home.attrib["ctrl"].split()],
        "joint_stiffness": [config["kp"]] * len(motors),
        "joint_damping": [config["kd"]] * len(motors),
    }


class EnvPool(Adapter):
    """A pool takes its seed when it is made, so a reset with a seed makes a new one."""

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        spread_limits: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_envs, render_mode, spread_limits)
        threads = int(os.environ.get("OMP_NUM_THREADS", count_cores()))  # which a sweep sets
        self.task, self.options = task, {"num_threads": min(threads, num_envs)} | options
        if render_mode:
            self.options["render_mode"] = render_mode
        self.pool, self.is_seeded = self.make_pool(1, 0), False
        with warnings.catch_warnings(action="ignore"):  # on the precision of its own bounds
            self.set_spaces(self.pool.reset()[0], self.pool.action_space, actor_obs="state")
        self.metadata["render_fps"] = 1 / control_period(task, self.pool.config)

    def make_pool(self, size: int, seed: int) -> Any:
        return envpool.make_gymnasium(self.task, num_envs=size, seed=seed, **self.options)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None or not self.is_seeded:
            self.close_extras()
            self.pool, self.is_seeded = self.make_pool(self.num_envs, small_seed(seed)), True
        limit = self.pool.config["max_episode_steps"]
        clocks = self.draw_clocks(seed, limit)
        self.is_short, self.steps_left = clocks > 0, limit - clocks
        return self.pool.reset()

    def step(self, actions: np.ndarray) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.pool.step(actions)
        self.steps_left -= 1
        truncated = truncated | (self.is_short & (self.steps_left == 0))
        info |= self.mark_cut_episodes(terminated, truncated)
        ended = np.flatnonzero(terminated | truncated).astype(np.int32)
        if len(ended):  # left alone, it would spend the next step on this

            def with_starts(last: np.ndarray, first: np.ndarray) -> np.ndarray:
                merged = last.copy()
                merged[ended] = first
                return merged

            info |= {"final_obs": obs, "final_info": dict(info)}
            obs = optree.tree_map(with_starts, obs, self.pool.reset(ended)[0])
        return obs, rewards, terminated, truncated, info

    def describe_robot(self) -> dict[str, Any]:
        """EnvPool names a task's model only in C++, so the Go1's alone is known here."""
        config = self.pool.config
        about = {"action_scale": config["action_scale"]} if "action_scale" in config else {}
        return about | describe_go1(config) if self.task.startswith("Go1Joystick") else about

    def render(self) -> Any:
        """Only the first env."""
        return tuple(self.pool.render())

    def close_extras(self, **options: Any) -> None:
        if self.pool is not None:
            self.pool.close()
            self.pool = None  # which frees its memory
