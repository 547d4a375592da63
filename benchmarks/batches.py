"""The contestants on batched envs: the peers on EnvPool, bare EnvPool, and a toy batch."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

STEPS, EPOCHS, MINIBATCHES, LAYERS = 24, 5, 4, [128, 128]  # the usual batch of a robot's PPO


def flags(job: dict[str, Any]) -> list[str]:
    layers = str(job.get("layers", LAYERS))
    shape = f"--num_steps {STEPS} --update_epochs {EPOCHS} --num_mini_batches {MINIBATCHES}"
    words = [*shape.split(), "--hidden_sizes", layers, "--critic_sizes", layers]
    if job["env_id"] == "batches:Toy-v0" and job["cuda"]:
        words += ["--env_kwargs", '{"device": "cuda"}']
    return [*words, "--num_envs", str(job["envs"])]


class Toy(VectorEnv):
    """A quadruped's sizes, next to no work, and episodes of 100 steps."""

    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (48,))
    single_action_space = gym.spaces.Box(-1, 1, (12,))

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        self.device = device
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.obs = torch.zeros(self.num_envs, 48, device=self.device)
        self.times = torch.arange(self.num_envs, device=self.device)
        return self.obs, {}

    def step(self, actions: torch.Tensor) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        self.times += 1
        final, ended = 0.9 * self.obs + actions.repeat(1, 4), self.times % 100 == 0
        self.obs = final * ~ended[:, None]
        return self.obs, -final[:, 0].abs(), ended & False, ended, {"final_obs": final}


gym.register("Toy-v0", vector_entry_point="batches:Toy")


def make_pool(job: dict[str, Any]) -> Any:
    """The peers get EnvPool as it comes: they train on the step that resets an env."""
    import envpool

    return envpool.make_gymnasium(job["env_id"].rpartition("/")[2], num_envs=job["envs"], seed=1)


def bare_pool(job: dict[str, Any]) -> float:
    pool, rng = make_pool(job), np.random.default_rng(1)
    noise = rng.normal(size=(STEPS, job["envs"], *pool.action_space.shape)).clip(-1, 1)
    pool.reset()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < job["seconds"]:
        for actions in noise:
            pool.step(actions)
        steps += STEPS * job["envs"]
    return steps / (time.perf_counter() - start)


def train_rsl_rl(job: dict[str, Any], tick: Callable[[int], None]) -> None:
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    where, is_toy = "cuda" if job["cuda"] else "cpu", job["env_id"] == "batches:Toy-v0"
    pool = Toy(job["envs"], where) if is_toy else make_pool(job)
    actions_of_one: Any = pool.single_action_space if is_toy else pool.action_space
    torch.backends.cuda.matmul.allow_tf32 = True  # as Isaac Lab's and mjlab's scripts set it

    def as_groups(obs: Any) -> Any:
        return TensorDict({"all": torch.as_tensor(obs).float()}, [len(obs)])

    class Envs:
        num_envs, num_actions = job["envs"], actions_of_one.shape[0]
        cfg, steps, device = None, 0, where if is_toy else "cpu"

        def get_observations(self) -> Any:
            return as_groups(pool.reset()[0])

        def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
            if self.steps and self.steps % STEPS == 0:
                tick(self.steps * self.num_envs)
            self.steps += 1
            given: Any = actions.clamp(-1, 1)
            obs, rewards, terminated, truncated, _ = pool.step(given if is_toy else given.numpy())
            ended, extras = terminated | truncated, {"time_outs": torch.as_tensor(truncated)}
            return as_groups(obs), torch.as_tensor(rewards).float(), torch.as_tensor(ended), extras

    network: dict[str, Any] = {"class_name": "MLPModel", "hidden_dims": job.get("layers", LAYERS)}
    network |= {"activation": "tanh", "obs_normalization": True}
    ppo: dict[str, Any] = {"class_name": "PPO", "schedule": "fixed", "learning_rate": 3e-4}
    ppo |= {"num_learning_epochs": EPOCHS, "num_mini_batches": MINIBATCHES}
    config: dict[str, Any] = {"algorithm": ppo, "num_steps_per_env": STEPS, "save_interval": 10**6}
    config["actor"] = network | {"distribution_cfg": {"class_name": "GaussianDistribution"}}
    config |= {"critic": network, "obs_groups": {"actor": ["all"], "critic": ["all"]}}
    torch.set_num_threads(job["threads"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # it is still logging
        OnPolicyRunner(Envs(), config, folder, where).learn(10**6)


def train_sb3(job: dict[str, Any], callback: Any) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecEnv, VecNormalize

    pool = make_pool(job)

    class Envs(VecEnv):
        def reset(self) -> Any:
            return pool.reset()[0]

        def step_async(self, actions: np.ndarray) -> None:
            self.actions = actions

        def step_wait(self) -> Any:
            obs, rewards, terminated, truncated, _ = pool.step(self.actions)
            return obs, rewards, terminated | truncated, [{} for _ in obs]

        def get_attr(self, *arguments: Any, **options: Any) -> Any:
            return [None]

        close = set_attr = env_method = env_is_wrapped = get_attr

    envs = VecNormalize(Envs(job["envs"], pool.observation_space, pool.action_space))
    settings: dict[str, Any] = {"n_steps": STEPS, "batch_size": STEPS * job["envs"] // MINIBATCHES}
    settings |= {"n_epochs": EPOCHS, "policy_kwargs": {"net_arch": LAYERS}}
    torch.set_num_threads(job["threads"])
    model = PPO("MlpPolicy", envs, device="cuda" if job["cuda"] else "cpu", **settings)
    model.learn(10**9, callback)
