"""What the adapters share."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Adapter(VectorEnv):
    """It resets an env in the step that ends its episode, and `final_obs` is a whole batch."""

    def __init__(self, num_envs: int, render_mode: str | None, spread_limits: bool) -> None:
        self.num_envs, self.render_mode, self.spread_limits = num_envs, render_mode, spread_limits
        self.is_short: Any = False  # for each env, whether its episode has an early time limit
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": ["rgb_array"]}

    def draw_clocks(self, seed: int | None, limit: int) -> np.ndarray:
        """The steps that each env's first episode counts as played, of the `limit` that it has.

        Spread out, they let a rollout hold every part of an episode. An evaluation's are all 0:
        only the seeds of training have their top bit set.
        """
        if self.spread_limits and seed is not None and seed >= 2**31:
            return np.random.default_rng(seed).integers(limit, size=self.num_envs)
        return np.zeros(self.num_envs, int)

    def mark_cut_episodes(self, terminated: Any, truncated: Any) -> dict[str, Any]:
        """The part of a step's info that keeps them off the curves."""
        is_cut = self.is_short & truncated & ~terminated
        self.is_short = self.is_short & ~(terminated | truncated)
        return {"is_unlogged": is_cut}

    def describe_robot(self) -> dict[str, Any]:
        """What a robot's program must know besides the policy, for rl-play --export."""
        return {}

    def set_spaces(self, obs: Any, actions: gym.Space, actor_obs: str) -> None:
        """From a batch of observations. `actor_obs` is the key of what a robot could sense."""
        self.single_observation_space, self.single_action_space = space_of(obs), actions
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)
        if isinstance(obs, Mapping) and actor_obs in obs:
            self.metadata["actor_obs"] = [actor_obs]


def space_of(obs: Any) -> gym.Space:
    """Of one env. A list keeps the keys in the simulator's order, where a dict would be sorted."""
    if isinstance(obs, Mapping):
        return gym.spaces.Dict([(key, space_of(part)) for key, part in obs.items()])
    return gym.spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]))


def small_seed(seed: int | None) -> int:
    """As an int32, with room for an offset for each env, and apart from evaluations' seeds."""
    if seed is None:
        return small_seed(2**31 + int(np.random.default_rng().integers(2**28)))
    return seed if seed < 2**30 + 2**29 else 2**29 + seed % 2**28
