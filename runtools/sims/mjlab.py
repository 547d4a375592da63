"""mjlab: robots on MuJoCo Warp, with torch tensors on a GPU or the CPU."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import gymnasium as gym
import mjlab.tasks  # noqa: F401  which registers them
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks import registry
from torch.utils._pytree import tree_map

from runtools.sims.base import Adapter, small_seed


def list_tasks() -> list[str]:
    return registry.list_tasks()


class Mjlab(Adapter):
    """It randomises a model when it is built, so a reset with a seed builds a new one.

    Its actions have no bounds. SAC and TD3 need some: give `action_bound`.
    """

    simulator: Any = None

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        device: str = "",
        action_bound: float = math.inf,
        max_episode_steps: int = 0,
    ) -> None:
        super().__init__(num_envs, render_mode)
        self.task, self.max_episode_steps = task, max_episode_steps
        self.device = torch.device(device or ("cuda:0" if torch.cuda.is_available() else "cpu"))
        self.generators = [torch.default_generator]
        if self.device.type == "cuda":
            torch.cuda.init()
            self.generators.append(torch.cuda.default_generators[self.device.index or 0])
        self.is_seeded, self.random_states = False, list[torch.Tensor]()
        obs = self.build(1, 0)
        shape = self.simulator.single_action_space.shape
        actions = gym.spaces.Box(-action_bound, action_bound, shape)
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
        config.scene.num_envs, config.seed = size, None  # a seed would reseed the learner too
        config.auto_reset = False  # which would lose the final observation
        if self.max_episode_steps:
            step = config.sim.mujoco.timestep * config.decimation
            config.episode_length_s = (self.max_episode_steps - 0.5) * step  # it rounds up
        fresh = [torch.Generator(each.device).manual_seed(seed) for each in self.generators]
        self.random_states = [generator.get_state() for generator in fresh]
        with self.own_random_stream(), redirect_stdout(io.StringIO()):  # pages of tables
            self.simulator = ManagerBasedRlEnv(config, str(self.device), self.render_mode)
            return self.simulator.reset()[0]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None or not self.is_seeded:
            self.is_seeded = True
            return self.build(self.num_envs, small_seed(seed)), {}
        with self.own_random_stream():
            return self.simulator.reset()[0], {}

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with self.own_random_stream():
            outcome = self.simulator.step(torch.as_tensor(actions))[:4]
            final, rewards, terminated, truncated = tree_map(torch.clone, outcome)
            obs, ended = final, (terminated | truncated).nonzero()[:, 0]
            if len(ended):  # a reset draws new noise for the others' observations too
                starts = self.simulator.reset(env_ids=ended)[0]
                obs = tree_map(lambda x, new: x.index_copy(0, ended, new[ended]), final, starts)
        if self.simulator.cfg.is_finite_horizon:
            terminated = terminated | truncated
        return obs, rewards, terminated, truncated, {"final_obs": final}

    def render(self) -> Any:
        return (self.simulator.render(),)

    def close_extras(self, **options: Any) -> None:
        if self.simulator is not None:
            self.simulator.close()
            self.simulator = None
