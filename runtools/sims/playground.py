"""MuJoCo Playground: tasks on MJX, whose JAX arrays reach torch without a copy."""

import json
import math
import os
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import torch
from mujoco_playground import registry, wrapper

from runtools.sims.base import Adapter, small_seed

SUCCESS_METRICS = "success", "reward/success"
DRAWN = "qpos", "qvel", "mocap_pos", "mocap_quat", "xfrc_applied"  # all that a frame needs


def list_tasks() -> list[str]:
    return list(registry.ALL_ENVS)


class Remembering(wrapper.Wrapper):
    """Keeps what Playground's training wrapper loses: the last observation, and a brief success."""

    def reset(self, rng: jax.Array) -> Any:
        state = self.env.reset(rng)
        state.info.update(final_obs=state.obs, has_succeeded=jnp.zeros_like(state.done, bool))
        return state

    def step(self, state: Any, action: jax.Array) -> Any:
        kept = {key: state.info[key] for key in ("final_obs", "has_succeeded")}
        state = self.env.step(state, action)
        for key in SUCCESS_METRICS:
            kept["has_succeeded"] |= state.metrics.get(key, 0) > 0
        state.info.update(kept, final_obs=state.obs)
        return state


def step_wrapped(wrapped: Any, state: Any, actions: jax.Array) -> tuple[Any, Any]:
    """The next state, and the step as Gymnasium has it."""
    state = wrapped.step(state, actions)
    ended, truncated = state.done > 0, state.info["truncation"] > 0
    info = state.metrics | {"final_obs": state.info["final_obs"]}
    if state.metrics.keys() & set(SUCCESS_METRICS):
        info["is_success"] = state.info["has_succeeded"]
    state.info["has_succeeded"] &= ~ended
    return state, (state.obs, state.reward, ended & ~truncated, truncated, info)


class Compiled(NamedTuple):
    task: Any
    repeat: int  # of each action
    limit: int  # in actions
    reset: Any
    step: Any


@cache
def compile_task(name: str, options: str, device: Any, bodies: tuple[int, int] | None) -> Compiled:
    """Once for all of a run's evaluations. `bodies` is the seed and count of randomised models."""
    overrides, config = json.loads(options), registry.get_default_config(name)
    task = registry.load(name, config, overrides)
    length, repeat = (
        overrides.get(x, config.get(x, 1)) for x in ("episode_length", "action_repeat")
    )
    randomise = None
    if bodies:
        if not (randomiser := registry.get_domain_randomizer(name)):
            raise TypeError(f"unexpected keyword domain_randomization: {name} has no randomiser")
        randomise = partial(
            randomiser, rng=jax.random.split(jax.random.PRNGKey(bodies[0]), bodies[1])
        )
    wrapped = wrapper.wrap_for_brax_training(task, length, repeat, randomise)
    episodes = wrapped.env  # inside the wrapper that resets, and around the one that batches
    episodes.env = Remembering(episodes.env)
    functions = wrapped.reset, partial(step_wrapped, wrapped)
    return Compiled(task, repeat, math.ceil(length / repeat), *map(jax.jit, functions))


def to_torch(arrays: Any) -> Any:
    return jax.tree.map(torch.from_dlpack, arrays)


class Playground(Adapter):
    """Inside Playground's own training wrapper, where each env starts every episode from one state.

    `options` change the task's config, such as `episode_length` or `impl`.
    """

    def __init__(
        self,
        task: str,
        num_envs: int,
        render_mode: str | None = None,
        device: str = "auto",
        domain_randomization: bool = False,
        spread_limits: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(num_envs, render_mode, spread_limits)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
        self.device = jax.devices(None if device == "auto" else device)[0]
        self.task, self.options = task, json.dumps(options, sort_keys=True)
        self.randomises = domain_randomization
        self.compile(seed=0)
        actions = gym.spaces.Box(-1, 1, (self.compiled.task.action_size,))
        with jax.default_device(self.device):
            shapes = jax.eval_shape(self.compiled.reset, self.keys(seed=0))
        self.set_spaces(shapes.obs, actions, actor_obs="state")
        self.metadata["render_fps"] = 1 / (self.compiled.task.dt * self.compiled.repeat)

    def compile(self, seed: int) -> None:
        bodies = (seed + 1, self.num_envs) if self.randomises else None
        with jax.default_device(self.device):
            self.compiled = compile_task(self.task, self.options, self.device, bodies)

    def keys(self, seed: int) -> jax.Array:
        keys = jax.random.split(jax.random.PRNGKey(seed), self.num_envs)
        return jax.device_put(keys, self.device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        clocks, seed = self.draw_clocks(seed, self.compiled.limit), small_seed(seed)
        self.compile(seed)
        self.state = self.compiled.reset(self.keys(seed))
        self.state.info["steps"] += clocks * self.compiled.repeat
        self.is_short = to_torch(self.state.info["steps"] > 0)
        return to_torch(self.state.obs), {}

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        # Torch copies them, because from_dlpack(copy=True) crashes on a GPU.
        given = jnp.from_dlpack(torch.as_tensor(actions).clone().contiguous())
        self.state, outcome = self.compiled.step(self.state, given)
        obs, rewards, terminated, truncated, info = to_torch(outcome)
        info |= self.mark_cut_episodes(terminated, truncated)
        return obs, rewards, terminated, truncated, info

    def describe_robot(self) -> dict[str, Any]:
        """The motors' joints in the order of the actions, and what the task says of them."""
        task = self.compiled.task
        model, config = task.mj_model, registry.get_default_config(self.task).to_dict()
        about: dict[str, Any] = {
            "actuator_names": [model.actuator(i).name for i in range(model.nu)]
        }
        if (model.actuator_trntype == 0).all():  # each drives a joint
            about["joint_names"] = [model.joint(i).name for i in model.actuator_trnid[:, 0]]
        if model.actuator_biasprm[:, 1].all():  # each holds a position
            about["joint_stiffness"] = model.actuator_gainprm[:, 0].tolist()
        if (pose := getattr(task, "_default_pose", None)) is not None:
            about["default_joint_pos"] = np.asarray(pose).tolist()
        if scale := (config | json.loads(self.options)).get("action_scale"):
            about["action_scale"] = scale
        return about

    def render(self) -> Any:
        """Only the first env."""
        task, data = self.compiled.task, self.state.data
        first = data.replace(**{name: getattr(data, name)[0] for name in DRAWN})
        cameras = [task.mj_model.camera(i).name for i in range(task.mj_model.ncam)]
        camera = "track" if "track" in cameras else None
        return (task.render(self.state.replace(data=first), 480, 640, camera),)
