"""Batched envs whose right answers are known. Scripts load them as toy_batches:Name-v0."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

import toy_envs

SEEDS = []


class Ladder(VectorEnv):
    """Env i observes [step, i] and pays step + 1. Its episodes take `length` + i % 3 steps: an even
    env terminates, and an odd one runs out of time. A step that only resets pays 1000.

    It always hands out the same arrays.
    """

    single_observation_space = spaces.Box(0, 9999, (2,))
    single_action_space = spaces.Box(-2, 1, (1,))

    def __init__(
        self, num_envs, mode="NextStep", device=None, length=2, final=True, render_mode=None
    ):
        self.num_envs, self.device, self.final = num_envs, device, final
        self.metadata = {"autoreset_mode": AutoresetMode(mode), "render_fps": 10}
        self.index = torch.arange(num_envs, device=device)
        self.lengths, self.obs = length + self.index % 3, torch.zeros(num_envs, 2, device=device)
        self.obs[:, 1] = self.index

    def give(self, tensor):
        return tensor if self.device else tensor.numpy()

    def reset(self, *, seed=None, options=None):
        SEEDS.append(seed)
        self.obs[:, 0], self.ended = 0, self.index < 0
        return self.give(self.obs), {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) == bool(self.device)
        assert self.device or (
            actions.dtype == np.float32 and -2 <= actions.min() <= actions.max() <= 1
        )
        actions *= 0
        self.obs[:, 0] = torch.where(self.ended, 0, self.obs[:, 0] + 1)
        rewards, ended = (
            torch.where(self.ended, 1000, self.obs[:, 0]),
            self.obs[:, 0] == self.lengths,
        )
        is_even = self.index % 2 == 0
        info = {"height": self.give(self.obs[:, 0].clone()), "is_success": self.give(is_even)}
        if self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP:
            self.ended = ended
        else:
            info = {
                "final_info": info,
                "final_obs": self.give(self.obs.clone()) if self.final else None,
            }
            self.obs[:, 0] *= ~ended
        return *map(self.give, (self.obs, rewards, ended & is_even, ended & ~is_even)), info

    def render(self):
        return [np.full((16, 16, 3), 40 * int(step), np.uint8) for step in self.obs[:, 0]]


class Spied(toy_envs.Aim):
    """Aim, with an entry that only a simulator would know."""

    observation_space = spaces.Dict(
        [
            ("secret", spaces.Box(-9, 9, (2,))),
            ("side", spaces.Box(-1, 1, (1,))),
            ("one", spaces.Box(0, 1, (1,))),
        ]
    )

    def __init__(self, actions="box", hides=False):
        super().__init__(actions)
        self.metadata = {"render_modes": []} | ({"actor_obs": ["side"]} if hides else {})

    def spy(self, side):
        return {
            "one": np.ones(1, np.float32),
            "side": side,
            "secret": self.np_random.normal(size=2).astype("f"),
        }

    def reset(self, seed=None, options=None):
        return self.spy(super().reset(seed)[0]), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return self.spy(obs), *rest


def gymnasiums_own(num_envs, kind="Spied", mode="SameStep", **options):
    maker = Spied if kind == "Spied" else getattr(toy_envs, kind)
    return SyncVectorEnv([lambda: maker(**options)] * num_envs, copy=False, autoreset_mode=mode)


gym.register("Spied-v0", Spied)
gym.register("Ladder-v0", vector_entry_point=Ladder)
gym.register("Synced-v0", vector_entry_point=gymnasiums_own)
