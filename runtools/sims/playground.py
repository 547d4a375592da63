"""MuJoCo Playground: tasks on MJX, whose JAX arrays reach torch without a copy."""

import json
import os
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import torch
from mujoco_playground import registry

from runtools.sims.base import Adapter, small_seed


def list_tasks() -> list[str]:
    return list(registry.ALL_ENVS)


class Compiled(NamedTuple):
    task: Any
    episode_length: int
    reset: Any
    step: Any
    restart: Any


def restart(task: Any, state: Any, ended: jax.Array, keys: jax.Array) -> Any:
    """Playground's own wrapper would go back to one cached first state."""

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(ended.reshape(-1, *[1] * (new.ndim - 1)), new, old)

    return jax.tree.map(choose, jax.vmap(task.reset)(keys), state)


@cache
def compile_task(name: str, options: str) -> Compiled:
    """Once for all of a run's evaluations."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    config = registry.get_default_config(name)
    overrides = {"impl": "jax"} | json.loads(options)
    task = registry.load(name, config, overrides)
    length = overrides.get("episode_length", config.episode_length)
    functions = jax.vmap(task.reset), jax.vmap(task.step), partial(restart, task)
    return Compiled(task, length, *map(jax.jit, functions))


def to_torch(arrays: Any) -> Any:
    return jax.tree.map(torch.from_dlpack, arrays)


class Playground(Adapter):
    """`options` change the task's config, such as `episode_length`."""

    def __init__(
        self, task: str, num_envs: int, render_mode: str | None = None, **options: Any
    ) -> None:
        super().__init__(num_envs, render_mode)
        self.compiled = compile_task(task, json.dumps(options, sort_keys=True))
        self.key = jax.random.PRNGKey(small_seed(None))
        actions = gym.spaces.Box(-1, 1, (self.compiled.task.action_size,))
        shapes = jax.eval_shape(self.compiled.reset, self.draw_keys())
        self.set_spaces(shapes.obs, actions, actor_obs="state")
        self.metadata["render_fps"] = 1 / self.compiled.task.dt

    def draw_keys(self) -> jax.Array:
        self.key, key = jax.random.split(self.key)
        return jax.random.split(key, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.key = jax.random.PRNGKey(small_seed(seed))
        self.state = self.compiled.reset(self.draw_keys())
        self.lengths = jnp.zeros(self.num_envs, int)
        return to_torch(self.state.obs), {}

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        # Torch copies them, because from_dlpack(copy=True) crashes on a GPU.
        given = jnp.from_dlpack(torch.as_tensor(actions).clone().contiguous())
        self.state = last = self.compiled.step(self.state, given)
        self.lengths += 1
        terminated, truncated = last.done > 0, self.lengths >= self.compiled.episode_length
        if (ended := terminated | truncated).any():
            self.state = self.compiled.restart(last, ended, self.draw_keys())
            self.lengths *= ~ended
        info = last.metrics | {"final_obs": last.obs}
        return to_torch((self.state.obs, last.reward, terminated, truncated, info))

    def render(self) -> Any:
        """Only the first env."""
        task, first = self.compiled.task, jax.tree.map(lambda x: x[0], self.state)
        cameras = [task.mj_model.camera(i).name for i in range(task.mj_model.ncam)]
        return (task.render(first, 480, 640, "track" if "track" in cameras else None),)
