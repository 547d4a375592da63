"""mjlab: robots on MuJoCo Warp, with torch tensors on a GPU or the CPU."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import is_dataclass
from typing import Any

import gymnasium as gym
import mjlab.tasks  # noqa: F401  which registers them
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers.curriculum_manager import NullCurriculumManager
from mjlab.rl.exporter_utils import get_base_metadata
from mjlab.tasks import registry
from torch.utils._pytree import tree_map

from runtools.sims.base import Adapter, small_seed


def list_tasks() -> list[str]:
    return registry.list_tasks()


def set_fields(config: Any, changes: dict[str, Any]) -> None:
    """A field is named by its path, with dots or with dicts inside dicts."""
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        fields = config if isinstance(config, dict) else vars(config)
        if name not in fields:
            raise TypeError(f"unexpected keyword {name}: the config has {', '.join(fields)} there")
        has_fields = isinstance(fields[name], dict) or is_dataclass(fields[name])
        if rest or (isinstance(value, dict) and has_fields):
            set_fields(fields[name], {rest: value} if rest else value)
        else:
            fields[name] = tuple(value) if isinstance(fields[name], tuple) else value


class Mjlab(Adapter):
    """It randomises a model when it is built, so a reset with a seed builds a new one.

    Its actions mostly have no bounds. SAC and TD3 need some: give `action_bound`.
    `changes` set any field of the task's config.
    """

    simulator: Any = None

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        device: str = "auto",
        action_bound: float = math.inf,
        max_episode_steps: int = 0,
        spread_limits: bool = True,
        **changes: Any,
    ) -> None:
        super().__init__(num_envs, render_mode, spread_limits)
        self.task, self.max_episode_steps, self.changes = task, max_episode_steps, changes
        self.steps = 0  # mjlab's common_step_counter, which its curricula follow
        if device in ("", "auto"):
            device = "cuda:0" if torch.cuda.is_available() else "cpu"
        self.device = torch.device(device)
        self.generators = [torch.default_generator]
        if self.device.type == "cuda":
            torch.cuda.init()
            self.generators.append(torch.cuda.default_generators[self.device.index or 0])
        self.is_seeded, self.random_states = False, list[torch.Tensor]()
        obs = self.build(1, 0)
        shape = self.simulator.single_action_space.shape
        bound = min(action_bound, registry.load_rl_cfg(task).clip_actions or math.inf)
        actions = gym.spaces.Box(-bound, bound, shape)
        self.set_spaces(obs, actions, actor_obs="actor")
        self.metadata["render_fps"] = 1 / self.simulator.step_dt

    @contextmanager
    def own_random_stream(self) -> Iterator[None]:
        """mjlab draws from torch's global generators, which belong to the learner."""
        theirs = [generator.get_state() for generator in self.generators]
        for generator, state in zip(self.generators, self.random_states, strict=True):
            generator.set_state(state)
        try:
            yield
        finally:
            self.random_states = [generator.get_state() for generator in self.generators]
            for generator, state in zip(self.generators, theirs, strict=True):
                generator.set_state(state)

    def build(self, size: int, seed: int) -> Any:
        """It returns the first observations."""
        self.close_extras()
        config = registry.load_env_cfg(self.task)
        set_fields(config, self.changes)
        ground = config.scene.terrain and config.scene.terrain.terrain_generator
        if ground and ground.seed is None:  # or it draws one from NumPy's global generator
            ground.seed = seed
        config.scene.num_envs, config.seed = size, None  # a seed would reseed the learner too
        config.auto_reset = False  # which would lose the final observation
        if self.max_episode_steps:
            step = config.sim.mujoco.timestep * config.decimation
            config.episode_length_s = (self.max_episode_steps - 0.5) * step  # it rounds up
        fresh = [torch.Generator(each.device).manual_seed(seed) for each in self.generators]
        self.random_states = [generator.get_state() for generator in fresh]
        with self.own_random_stream(), redirect_stdout(io.StringIO()):  # pages of tables
            self.simulator = ManagerBasedRlEnv(config, str(self.device), self.render_mode)
            return self.resume_curricula() if self.steps else self.simulator.reset()[0]

    def resume_curricula(self) -> Any:
        """Move them to their stage, and reset without judging an episode that was never played."""
        simulator, curricula = self.simulator, self.simulator.curriculum_manager
        simulator.common_step_counter = self.steps
        curricula.compute(env_ids=torch.zeros(0, dtype=torch.long, device=self.device))
        simulator.curriculum_manager = NullCurriculumManager()
        obs, _ = simulator.reset()
        simulator.curriculum_manager = curricula
        return obs

    def state_dict(self) -> dict[str, int]:
        return {"common_step_counter": self.steps}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """It takes effect at the next reset with a seed."""
        self.steps = state["common_step_counter"]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None or not self.is_seeded:
            self.is_seeded = True
            obs = self.build(self.num_envs, small_seed(seed))
        else:
            with self.own_random_stream():
                obs, _ = self.simulator.reset()
        if not self.simulator.cfg.is_finite_horizon:  # where the limit is part of the task
            clocks = self.draw_clocks(seed, self.simulator.max_episode_length)
            self.simulator.episode_length_buf[:] = torch.from_numpy(clocks)
        self.is_short = self.simulator.episode_length_buf > 0
        return obs, {}

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with self.own_random_stream():
            *outcome, extras = self.simulator.step(torch.as_tensor(actions))
            log, self.steps = dict(extras["log"]), self.simulator.common_step_counter
            final, rewards, terminated, truncated = tree_map(torch.clone, outcome)
            obs, ended = final, (terminated | truncated).nonzero()[:, 0]
            if len(ended):  # a reset draws new noise for the others' observations too
                starts, extras = self.simulator.reset(env_ids=ended)
                log |= extras["log"]  # means over the episodes that have just ended
                obs = tree_map(lambda x, new: x.index_copy(0, ended, new[ended]), final, starts)
        info = {"final_obs": final, "log": log} | self.mark_cut_episodes(terminated, truncated)
        if self.simulator.cfg.is_finite_horizon:
            terminated = terminated | truncated
        return obs, rewards, terminated, truncated, info

    def describe_robot(self) -> dict[str, Any]:
        """What mjlab's own exporter gives, where the task has a robot that it can describe."""
        simulator, observations = self.simulator, self.simulator.observation_manager
        sizes = [math.prod(shape) for shape in observations.group_obs_term_dim["actor"]]
        about = {
            "observation_names": observations.active_terms["actor"],
            "observation_sizes": sizes,
        }
        if "robot" in simulator.scene.entities and "joint_pos" in simulator.cfg.actions:
            about |= get_base_metadata(simulator, run_path=self.task)
            del about["run_path"]
        if motion := simulator.cfg.commands.get("motion"):
            about |= {"anchor_body_name": motion.anchor_body_name, "body_names": motion.body_names}
        return about

    def render(self) -> Any:
        return (self.simulator.render(),)

    def close_extras(self, **options: Any) -> None:
        if self.simulator is not None:
            self.simulator.close()
            self.simulator = None
