"""Two small tasks for the variants. In this folder, they are --env_id tasks:NAME."""

from typing import Any

import gymnasium as gym
import numpy as np


def blind_pendulum(**options: Any) -> gym.Env:
    """Pendulum without its velocity, which only a memory can tell."""
    angle = gym.spaces.Box(-1, 1, (2,))
    pendulum = gym.make("Pendulum-v1", **options)
    return gym.wrappers.TransformObservation(pendulum, lambda obs: obs[:2], angle)


class SpeedLimit(gym.Wrapper):
    """HalfCheetah, where each step at over 2 m/s costs 1."""

    def __init__(self, **options: Any) -> None:
        super().__init__(gym.make("HalfCheetah-v5", **options))

    def step(self, action: np.ndarray) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"cost": float(abs(info["x_velocity"]) > 2)}


gym.register("BlindPendulum-v0", blind_pendulum)
gym.register("SpeedLimit-v0", lambda **options: SpeedLimit(**options))
