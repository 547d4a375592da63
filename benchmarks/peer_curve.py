"""Train rsl_rl as a finished PPO run was trained, and draw both curves of training returns.

    pip install ".[envpool,peers,plots]"
    python benchmarks/peer_curve.py go1_1 go1_peer.png

rsl_rl gets the run's EnvPool task, seed, batch, budget, networks, discounts, entropy bonus and
starting noise. The rest is its default, such as a rate that follows a KL of 0.01.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

from runtools.events import EventFiles
from runtools.report import figures


class Envs:
    """Our adapter as rsl_rl wants it. It keeps the step and the return of each whole episode."""

    cfg, device = None, "cpu"

    def __init__(self, flags: dict[str, Any]) -> None:
        self.num_envs = flags["num_envs"]
        self.batch: Any = gym.make_vec(flags["env_id"], self.num_envs, **flags["env_kwargs"])
        self.num_actions = gym.spaces.flatdim(self.batch.single_action_space)
        self.obs = self.batch.reset(seed=2**31 + 1000 * flags["seed"])[0]
        self.steps, self.scores = 0, np.zeros(self.num_envs)
        self.episodes: list[tuple[int, float]] = []

    def get_observations(self) -> Any:
        groups = {key: torch.tensor(part).float() for key, part in self.obs.items()}
        return TensorDict(groups, [self.num_envs])

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        space = self.batch.single_action_space
        outcome = self.batch.step(actions.numpy().clip(space.low, space.high))
        self.obs, rewards, terminated, truncated, info = outcome
        ended = terminated | truncated
        self.steps += self.num_envs
        self.scores += rewards
        self.episodes += [(self.steps, x) for x in self.scores[ended & ~info["is_unlogged"]]]
        self.scores[ended] = 0
        extras = {"time_outs": torch.tensor(truncated & ~terminated)}
        return self.get_observations(), torch.tensor(rewards).float(), torch.tensor(ended), extras


def train_rsl_rl(flags: dict[str, Any]) -> np.ndarray:
    torch.manual_seed(flags["seed"])
    torch.set_num_threads(flags["torch_threads"] or torch.get_num_threads())
    envs = Envs(flags)
    network = {"class_name": "MLPModel", "activation": flags["activation"]}
    network["obs_normalization"] = flags["norm_obs"]
    noise = {"class_name": "GaussianDistribution", "init_std": math.exp(flags["init_log_std"])}
    config = {
        "actor": network | {"hidden_dims": flags["hidden_sizes"], "distribution_cfg": noise},
        "critic": network | {"hidden_dims": flags["critic_sizes"]},
        "obs_groups": {"actor": envs.batch.metadata["actor_obs"], "critic": list(envs.obs)},
        "num_steps_per_env": flags["num_steps"],
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": flags["update_epochs"],
            "num_mini_batches": flags["num_mini_batches"],
            "gamma": flags["gamma"],
            "lam": flags["gae_lambda"],
            "entropy_coef": flags["c_2"],
        },
    }
    iterations = flags["total_time_steps"] // (flags["num_envs"] * flags["num_steps"])
    OnPolicyRunner(envs, config).learn(iterations)
    return np.array(envs.episodes)


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("run", type=Path, help="the folder of a run on one of EnvPool's robots")
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    flags = json.loads((args.run / "config.json").read_bytes())["args"]
    if flags["init_from"]:
        parser.error("rsl_rl starts from nothing: name a run without --init_from")
    curves = {"PPO": EventFiles(args.run).curve("charts/episodic_return")[:, [0, 2]]}
    start = time.process_time()
    curves["rsl_rl"] = train_rsl_rl(flags)
    print(f"rsl_rl took {(time.process_time() - start) / 60:.1f} minutes of CPU time.")

    figure = figures.new_figure(4.5, 2.8)
    axes = figure.subplots()
    axes.set(xlabel="Environment steps, in millions", ylabel="Training return")
    for index, (name, curve) in enumerate(curves.items()):
        steps, (returns,) = figures.align([curve], points=20)
        axes.plot(steps / 1e6, returns, label=name, **figures.look(index))
        last = curve[curve[:, 0] > 0.9 * flags["total_time_steps"], 1]
        print(f"{name}: {last.mean():.1f} over the {len(last)} episodes of the last tenth")
    axes.legend()
    figure.savefig(args.picture)


if __name__ == "__main__":
    main()
