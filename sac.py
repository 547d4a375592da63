# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium[mujoco]>=1.1,<2", "mujoco<3.12", "numpy", "tensorboard", "tqdm"
# ]
# ///
"""Soft Actor-Critic (SAC) with a value network (arXiv 1801.01290, temperature from 1812.05905).

    python sac.py --env_id HalfCheetah-v4
    python sac.py --env_id Pendulum-v1 --autotune False --alpha 0.1 --total_time_steps 2e4 --seed 2
    tensorboard --logdir runs

SAC keeps its steps in a replay buffer. From random batches of them, two critics learn what an
action is worth, a value network learns what a state is worth, entropy included, and the actor
seeks actions that the warier critic likes. `compute_loss` adds the losses, and `train` is the loop.
"""

import argparse
import copy
import difflib
import hashlib
import importlib.util
import json
import math
import os
import random
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from types import UnionType
from typing import IO, Any, Literal, NamedTuple, NoReturn, Self, get_args, get_origin

if __name__ == "__main__":  # Ctrl-C during the slow imports prints no traceback
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.tensorboard.summary import text as text_summary
from tqdm import tqdm

ALGORITHM = "sac"

# --- Settings -------------------------------------------------------------------------------------


def flag(
    default: Any, text: str, low: float = 0, high: float = 1e15, group: str = "", tuned: Any = None
) -> Any:
    """A setting with its help text and its range. `group` starts a new section of --help."""
    about = {"text": text, "low": low, "high": high, "group": group}
    if tuned is not None:  # its default under --tuned: Args picks one of the two
        about |= {"text": f"{text}; tuned: {tuned}", "defaults": (default, tuned)}
        default = None
    return field(default_factory=lambda: copy.copy(default), metadata=about)


@dataclass
class Args:
    env_id: str = flag("HalfCheetah-v4", "a Gymnasium id, or module:Name-v0", group="task")
    env_kwargs: dict[str, Any] = flag({}, "a JSON object for gym.make")
    seed: int = flag(1, "every random stream derives from it")
    total_time_steps: int = flag(1_000_000, "env steps, warm-up included", low=1)

    alpha: float = flag(0.2, "the temperature: entropy's weight", low=1e-9, group="SAC", tuned=0.01)
    autotune: bool = flag(True, "tune it toward --target_entropy")
    policy_delay: int = flag(1, "updates of the critics for each one of the actor", low=1, tuned=2)
    mean_reg: float = flag(0.0, "a penalty on the squared mean, before tanh")
    std_reg: float = flag(0.0, "a penalty on the squared standard deviation")
    pre_tanh_reg: float = flag(0.0, "a penalty on the squared action, before tanh")

    num_envs: int = flag(1, "envs that run side by side", low=1, group="experience")
    buffer_size: int = flag(1_000_000, "the latest steps that are kept", low=1)
    learning_starts: int = flag(5000, "warm-up steps, with random actions", tuned=2000)
    norm_obs: bool = flag(False, "standardise observations by the moments of the warm-up")

    gamma: float = flag(0.99, "the discount", high=1, group="update")
    tau: float = flag(0.005, "how far an update moves a target to its network", high=1, tuned=0.02)
    batch_size: int = flag(256, "samples in one update", low=1, tuned=128)
    updates_per_step: float = flag(1.0, "updates for each env step, of all envs together", low=1e-9)
    train_every: int = flag(1, "env steps between bursts of updates", low=1)
    learning_rate: float = flag(3e-4, "Adam's step size", tuned=2e-3)
    actor_lr: float | None = flag(None, "the actor's own rate")
    critic_lr: float | None = flag(None, "the critics' own rate")
    lr_schedule: tuple[float, ...] = flag((1.0,), "factors on the rates", tuned=(1.0, 1.0, 0.1))
    actor_grad_norm: float | None = flag(None, "longer gradients are scaled to it", low=1e-9)
    critic_grad_norm: float | None = flag(None, "the same for the critics", low=1e-9)

    hidden_sizes: tuple[int, ...] = flag(
        (256, 256), "the actor's layers", low=1, group="networks", tuned=(128, 128)
    )
    critic_sizes: tuple[int, ...] = flag((256, 256), "the critics' layers", low=1, tuned=(128, 128))
    activation: Literal["tanh", "relu", "elu", "silu"] = flag("relu", "after each hidden layer")
    layer_norm: bool = flag(False, "normalise the critics' hidden layers", tuned=True)
    init_from: str = flag("", "start from the weights of this run folder or policy file")

    her: Literal["none", "future", "final"] = flag(
        "none", "relabel samples with a goal that was achieved later", group="hindsight"
    )
    her_ratio: float = flag(0.8, "the share of samples that is relabelled", high=1)
    her_success_score: float | None = flag(None, "better episodes keep their goal", low=-1e15)
    goals_from_demos: bool = flag(False, "train toward the last states of the demonstrations")

    demos: str = flag("", "a Minari dataset's id or folder", group="demonstrations")
    demo_batch_size: int = flag(32, "samples of it that join each batch", low=1)
    rl_weight: float = flag(0.001, "with --demos: the weight of the actor's usual loss")
    bc_weight: float = flag(1.0, "with --demos: the weight of its distance to their actions")
    q_filter: bool = flag(True, "count only actions that the critic prefers to the actor's")

    eval_every: int = flag(10_000, "steps between evaluations; 0: at the end", group="evaluation")
    eval_episodes: int = flag(10, "episodes in one evaluation", low=1)
    keep_policies: bool = flag(False, "keep the policy of every evaluation")
    reward_stop: float | None = flag(None, "stop when two evaluations in a row reach it", low=-1e15)

    exp_name: str = flag(Path(__file__).stem, "starts the folder's name", group="run folder")
    run_dir: str = flag("", "a folder in place of runs/<env>/<name>-<hash>/seed_<n>")
    resume: bool = flag(False, "continue the run in the folder, or start it")
    overwrite: bool = flag(False, "replace the run in the folder")
    checkpoint_secs: float = flag(300.0, "seconds between checkpoints; 0 saves none")
    track: bool = flag(False, "mirror the curves to Weights & Biases")

    cuda: bool = flag(True, "keep the buffer and update on the GPU, if any", group="machine")
    cuda_graphs: bool = flag(False, "record the update once as a CUDA graph, and replay it")
    torch_deterministic: bool = flag(True, "on a GPU, use only repeatable kernels")
    torch_threads: int | None = flag(None, "unset: one for each core, up to 4", low=1, high=1024)

    tuned: bool = flag(False, "take the defaults marked tuned", group="learning sooner")
    n_step: int = flag(1, "rewards in a target, before the value", low=1, high=100, tuned=2)
    norm_reward: bool = flag(False, "divide rewards by the discounted return's std", tuned=True)
    update_norm_obs: bool = flag(False, "standardise observations by moving moments", tuned=True)
    target_entropy: float = flag(-1.0, "for each action dimension", low=-100, high=0.69)
    num_critics: int = flag(2, "the smallest of their values counts", low=1, high=100)
    delay_value: bool = flag(False, "--policy_delay holds for V's loss too", tuned=True)

    log_info: tuple[str, ...] = flag((), "keys of `info` to log as episodes end", group="your env")

    def __post_init__(self) -> None:
        for setting in fields(self):
            if "defaults" in setting.metadata and getattr(self, setting.name) is None:
                plain, tuned = setting.metadata["defaults"]
                setattr(self, setting.name, tuned if self.tuned else plain)


# --- The method. Actions are between -1 and 1, and are stretched only for the env. ----------------

LOG_STD_RANGE = -20.0, 2.0


def feedforward(
    sizes: Sequence[int], activation: str, linear: Any = nn.Linear, layer_norm: bool = False
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=True) if activation == "relu" else ACTIVATIONS[activation]())
    return nn.Sequential(*layers, linear(sizes[-2], sizes[-1]))


class Sample(NamedTuple):
    """Actions drawn from the actor, one in each row."""

    action: Tensor
    log_prob: Tensor
    mean: Tensor
    std: Tensor
    pre_tanh: Tensor


class Agent(nn.Module):
    """The networks. Training, evaluation and export follow any edit here."""

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        self.action_space = env.action_space
        obs_size, action_size = env.obs_size, gym.spaces.flatdim(env.action_space)
        critic = partial(feedforward, activation=args.activation, layer_norm=args.layer_norm)
        twins = partial(StackedLinear, args.num_critics)
        self.actor = feedforward([obs_size, *args.hidden_sizes, 2 * action_size], args.activation)
        self.critics = critic([obs_size + action_size, *args.critic_sizes, 1], linear=twins)
        self.value = critic([obs_size, *args.critic_sizes, 1])
        self.target_value = copy.deepcopy(self.value).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.obs_moments, self.return_moments = choose_moments(args, obs_size)

    def distribution(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation before tanh, at normalised observations."""
        mean, log_std = self.actor(obs).chunk(2, -1)
        return mean, log_std.clamp(*LOG_STD_RANGE)

    def sample(self, obs: Tensor, noise: Tensor) -> Sample:
        """From standard normal noise [samples, actions]. Evaluation passes zeros."""
        mean, log_std = self.distribution(obs)
        std = log_std.exp()
        pre_tanh = mean + std * noise
        log_prob = tanh_gaussian_log_prob(noise, log_std, pre_tanh)
        return Sample(pre_tanh.tanh(), log_prob, mean, std, pre_tanh)

    def act(self, raw_obs: Tensor, noise: Tensor) -> Tensor:
        return self.sample(self.obs_moments(raw_obs), noise).action


def tanh_gaussian_log_prob(noise: Tensor, log_std: Tensor, pre_tanh: Tensor) -> Tensor:
    """Of tanh(pre_tanh), where pre_tanh = mean + std * noise."""
    gaussian = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1
    log_slope = 2 * (math.log(2) - pre_tanh - nn.functional.softplus(-2 * pre_tanh))
    return (gaussian - log_slope).sum(-1)


def q_values(critics: nn.Module, obs: Tensor, action: Tensor, count: int) -> Tensor:
    """What each of the first `count` critics says: [count, samples]."""
    return critics(torch.cat([obs, action], -1).expand(count, -1, -1)).squeeze(-1)


class Transitions(NamedTuple):
    """Samples to learn from, one in each row."""

    obs: Tensor  # normalised
    next_obs: Tensor  # where an episode ends, its last observation
    action: Tensor
    reward: Tensor
    terminated: Tensor  # 1 or 0, and 0 at a time limit. With --n_step, see NStepBuffer.


def critic_loss(args: Args, agent: Agent, batch: Transitions) -> tuple[Tensor, Tensor]:
    """Each Q(s, a) moves toward r + gamma * target V(s'). The Qs are returned too."""
    with torch.no_grad():
        next_value = agent.target_value(batch.next_obs).squeeze(-1)
        target = batch.reward + args.gamma * (1 - batch.terminated) * next_value
    q = q_values(agent.critics, batch.obs, batch.action, args.num_critics)
    return mse_loss(q, target.expand_as(q)), q


def soft_value(args: Args, agent: Agent, obs: Tensor, fresh: Sample) -> Tensor:
    """The smallest Q of a fresh action, plus alpha times its surprise."""
    with frozen(agent.critics) as critics:
        q = q_values(critics, obs, fresh.action, args.num_critics)
    return q.min(0).values - agent.log_alpha.detach().exp() * fresh.log_prob


def value_loss(agent: Agent, obs: Tensor, soft: Tensor) -> Tensor:
    """V(s) moves toward the soft value."""
    return 0.5 * mse_loss(agent.value(obs).squeeze(-1), soft.detach())


def actor_loss(args: Args, fresh: Sample, soft: Tensor) -> Tensor:
    """The actor raises the soft value."""
    return penalised(args, fresh, -soft.mean())


def temperature_loss(args: Args, agent: Agent, entropy: Tensor, action_size: int) -> Tensor:
    """Alpha falls while the entropy is above its target, and rises while it is below."""
    return agent.log_alpha * (entropy - args.target_entropy * action_size)


def compute_loss(
    args: Args, agent: Agent, batch: Transitions, with_actor: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of the losses, each of which reaches only its own network, and metrics to log."""
    q_loss, q = critic_loss(args, agent, batch)
    metrics = {"losses/qf_loss": q_loss, "losses/qf1_values": q[0]}
    if args.delay_value and not with_actor:
        return q_loss, metrics

    with torch.set_grad_enabled(with_actor):
        fresh = agent.sample(batch.obs, torch.randn_like(batch.action))
        soft = soft_value(args, agent, batch.obs, fresh)
    v_loss = value_loss(agent, batch.obs, soft)
    metrics["losses/vf_loss"] = v_loss
    if not with_actor:
        return q_loss + v_loss, metrics

    policy_loss = actor_loss(args, fresh, soft)
    if args.demos:
        action = mode(args, agent, batch)
        policy_loss, cloning = add_cloning(args, agent, batch, action, policy_loss)
        metrics |= cloning
    entropy, action_size = -fresh.log_prob.detach().mean(), batch.action.shape[-1]
    alpha_loss = temperature_loss(args, agent, entropy, action_size) if args.autotune else 0
    metrics |= {"losses/actor_loss": policy_loss, "losses/entropy": entropy}
    metrics["losses/alpha"] = agent.log_alpha.detach().exp()
    return q_loss + v_loss + policy_loss + alpha_loss, metrics


# --- Experience -----------------------------------------------------------------------------------


class ReplayBuffer:
    """The latest transitions as float32 rows. Step t of env i is in row t * num_envs + i."""

    extra_columns = 0

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        self.widths = [2 * env.obs_size, gym.spaces.flatdim(env.action_space), 1, 1]
        self.rows = allocate_rows(args, sum(self.widths) + self.extra_columns, device)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *columns: Any) -> None:
        """One step of every env, in the order of Transitions' fields."""
        rows, start = np.column_stack(columns).astype(np.float32), self.added % len(self.rows)
        self.rows[start : start + len(rows)] = torch.from_numpy(rows)
        self.added += len(rows)

    def end_episode(self, index: int, length: int, score: float) -> None:
        """The latest step of env `index` has ended its episode. Only options need to know."""

    def sample(self, count: int) -> Tensor:
        indices = torch.randint(len(self), (count,), device=self.rows.device)
        return self.rows.index_select(0, indices)

    def unpack(self, rows: Tensor, normalise: Callable[[Tensor], Tensor]) -> Transitions:
        both_obs, action, reward, terminated = rows.split(self.widths, -1)
        obs, next_obs = normalise(both_obs.view(len(rows), 2, -1)).unbind(1)
        return Transitions(obs, next_obs, action, reward[:, 0], terminated[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "pieces": to_pieces(self.rows[: len(self)])}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        from_pieces(self.rows, state["pieces"])


class Collector:
    """Steps the envs. That costs far less than an update, so they stay in this process."""

    def __init__(self, args: Args, agent: Agent, buffer: ReplayBuffer) -> None:
        self.args, self.agent, self.buffer = args, agent, buffer
        self.envs = EnvList(args, range(args.num_envs))
        self.policy: Policy | None = None
        self.normalisers = Normalisers(args, agent)
        self.shape = args.num_envs, gym.spaces.flatdim(agent.action_space)

    def explore(self, obs: np.ndarray) -> np.ndarray:
        self.policy = up_to_date(self.policy, self.agent)
        return self.policy(obs, torch.randn(self.shape).numpy())

    def step(self, warm_up: bool) -> list["Episode"]:
        """Step every env into the buffer, and report the episodes that end."""
        with rewindable(self):
            obs = self.envs.observe()
            actions = 2 * torch.rand(self.shape).numpy() - 1 if warm_up else self.explore(obs)
            next_obs, rewards, terminated, ended, episodes = self.envs.step(actions)
        self.buffer.add(obs, next_obs, actions, rewards, terminated)
        for index, episode in zip(np.flatnonzero(ended).tolist(), episodes, strict=True):
            self.buffer.end_episode(index, episode.length, episode.score)
        self.normalisers.see(obs, rewards, ended, warm_up)
        return episodes

    def state_dict(self) -> dict[str, Any]:
        return {"envs": self.envs.save()} | self.normalisers.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.normalisers.load_state_dict(state)
        for index in self.envs.restore(state["envs"]):  # an episode that was not replayed has ended
            self.buffer.end_episode(index, state["envs"][index]["length"], -math.inf)

    def close(self) -> None:
        self.envs.close()


# --- The update -----------------------------------------------------------------------------------


def move_target(target: nn.Module, network: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.lerp_(new.detach(), tau)


def updates_due(args: Args, steps: int) -> int:
    """How many updates a run has made by this step. Counting from the start keeps any ratio."""
    bursts = max(steps - args.learning_starts, 0) // args.train_every
    return int(bursts * args.train_every * args.updates_per_step + 1e-6)


class Learner:
    """Improves the agent on batches from the buffer."""

    def __init__(
        self, args: Args, agent: Agent, buffer: ReplayBuffer, demos: ReplayBuffer | None = None
    ) -> None:
        self.args, self.agent, self.buffer, self.demos = args, agent, buffer, demos
        critics = [*agent.critics.parameters(), *agent.value.parameters()]
        actor = parameters_but(agent, [*critics, agent.log_alpha])
        self.descents = {
            "critics": Descent(args, critics, args.critic_lr, args.critic_grad_norm),
            "actor": Descent(args, actor, args.actor_lr, args.actor_grad_norm),
            "alpha": Descent(args, [agent.log_alpha], None, None),
        }
        self.step = as_graph(args, buffer.rows.device, self.gradient_step)
        self.latest: dict[str, Tensor] = {}

    def gradient_step(self, with_actor: bool, rows: Tensor) -> dict[str, Tensor]:
        args, agent = self.args, self.agent
        batch = self.buffer.unpack(rows, agent.obs_moments)
        if agent.return_moments:  # --norm_reward
            batch = batch._replace(reward=batch.reward / agent.return_moments.std.float())
        loss, metrics = compute_loss(args, agent, batch, with_actor)
        loss.backward()  # once, before anything steps
        self.descents["critics"].step()
        move_target(agent.target_value, agent.value, args.tau)
        if with_actor:
            self.descents["actor"].step()
            self.descents["alpha"].step()
        return {tag: x.detach() for tag, x in (metrics | {"losses/total": loss}).items()}

    def update(self, before: int, after: int) -> dict[str, float]:
        """Make the updates that fall due between two steps. Every 100 steps, report on them."""
        args = self.args
        factor = interpolate(args.lr_schedule, before / args.total_time_steps)
        for descent in self.descents.values():
            descent.scale_rate(factor)
        counts = range(updates_due(args, before), updates_due(args, after))
        actor_turns = [(count + 1) % args.policy_delay == 0 for count in counts]
        for with_actor in actor_turns:
            rows = self.buffer.sample(args.batch_size)
            if self.demos:
                rows = torch.cat([rows, self.demos.sample(args.demo_batch_size)])
            self.latest |= self.step(with_actor, rows)
        vars(self.agent)["actor_rested"] = not any(actor_turns)  # spares a GPU the next copy
        diverged = not math.isfinite(self.latest.get("losses/total", 0))
        if diverged or (self.latest and after // 100 > before // 100):
            for descent in self.descents.values():
                descent.flush_denormals()
            rate = self.descents["actor"].rate * factor
            return summarise([self.latest]) | {"charts/learning_rate": rate}
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return self.latest

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.latest = state


def train(args: Args) -> dict[str, Any]:
    """Train to the end of the budget, and return what result.json holds."""
    with open_run(args) as run:
        agent = Agent(args, run.env).to(run.device)
        load_initial_weights(args, agent)
        buffer, demos, collector = choose_experience(args, agent, run)
        learner = Learner(args, agent, buffer, demos)
        run.start(Policy, agent=agent, buffer=buffer, collector=collector, learner=learner)

        while run.has_room_for(args.num_envs):
            warm_up = run.steps < args.learning_starts
            episodes = collector.step(warm_up)
            metrics = learner.update(run.steps, run.steps + args.num_envs)
            run.advance(args.num_envs, episodes, metrics, warm_up)
        return run.finish()


# --- Options: the plain method passes through these unchanged. You may stop reading. --------------


def choose_experience(
    args: Args, agent: Agent, run: "Run"
) -> tuple[ReplayBuffer, ReplayBuffer | None, Collector]:
    """The buffer, the demonstrations and the collector that the flags ask for."""
    if args.her == "none":
        buffer = (NStepBuffer if args.n_step > 1 else ReplayBuffer)(args, run.env, run.device)
        demos = load_demos(args, run.env, buffer) if args.demos else None
        return buffer, demos, run.enter_context(closing(Collector(args, agent, buffer)))
    with closing(Env(args)) as env:  # an open one, to try its goals
        buffer = HindsightBuffer(args, env, run.device)
        demos = load_demos(args, env, buffer) if args.demos else None
    return buffer, demos, run.enter_context(closing(HindsightCollector(args, agent, buffer, demos)))


def penalised(args: Args, fresh: Sample, loss: Tensor) -> Tensor:
    """--mean_reg, --std_reg and --pre_tanh_reg."""
    weights = args.mean_reg, args.std_reg, args.pre_tanh_reg
    for weight, size in zip(weights, [fresh.mean, fresh.std, fresh.pre_tanh], strict=True):
        if weight:
            loss = loss + weight * size.square().mean()
    return loss


# Learning sooner


def choose_moments(args: Args, obs_size: int) -> tuple["Moments", "Moments | None"]:
    """Of the observations, and with --norm_reward of the discounted return."""
    keep_moving = args.update_norm_obs or args.her != "none"
    obs_moments = Moments(obs_size, **(GOAL_SCALING if keep_moving else {}))
    return obs_moments, Moments(1) if args.norm_reward else None


class Normalisers:
    """--norm_obs, --update_norm_obs and --norm_reward: moves the agent's moments.

    After the warm-up they move every 100 steps, which costs far less than at each.
    """

    def __init__(self, args: Args, agent: Agent) -> None:
        self.args, self.agent = args, agent
        self.returns = np.zeros(args.num_envs)  # discounted, of each env's episode so far
        self.unmerged: list[np.ndarray] = []  # rows of an observation and a return

    def see(self, obs: np.ndarray, rewards: Any, ended: Any, warm_up: bool) -> None:
        args, agent = self.args, self.agent
        moves_obs = args.update_norm_obs or (warm_up and args.norm_obs and not args.init_from)
        if not (moves_obs or args.norm_reward):
            return
        returns = args.gamma * self.returns + rewards
        self.returns = np.where(ended, 0, returns)
        self.unmerged = [*self.unmerged, *np.column_stack([obs, returns])]
        if warm_up or len(self.unmerged) >= 100:
            seen, self.unmerged = np.array(self.unmerged), []
            if moves_obs:
                agent.obs_moments.merge(seen[:, :-1])
            if agent.return_moments:
                agent.return_moments.merge(seen[:, -1])

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self.returns, "unmerged": self.unmerged}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.returns = np.asarray(state.get("returns", self.returns))
        self.unmerged = [row.numpy() for row in state.get("unmerged", [])]


class NStepBuffer(ReplayBuffer):
    """--n_step: a row takes in the later steps of its episode as they come, up to n in all.

    After k steps it holds their discounted rewards and the last observation. Its `terminated` is
    1 - gamma^(k-1) * (1 - terminated), so the plain target discounts the value by gamma^k.
    """

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        super().__init__(args, env, device)
        self.gamma, self.obs_size = args.gamma, env.obs_size
        steps = min(args.n_step, len(self.rows) // args.num_envs)
        # The host's copy of the latest rows, newest first, and each episode's length so far.
        self.latest = np.zeros((steps, args.num_envs, self.rows.shape[1]), np.float32)
        self.lengths = np.zeros(args.num_envs, int)

    def add(self, *columns: Any) -> None:
        latest, next_obs = self.latest, slice(self.obs_size, 2 * self.obs_size)
        for step in np.column_stack(columns).reshape(-1, *latest.shape[1:]):
            latest[1:], latest[0] = latest[:-1], step
            for age in range(1, len(latest)):
                grows, weight = self.lengths >= age, self.gamma**age
                new = step[grows]
                latest[age, grows, next_obs] = new[:, next_obs]
                latest[age, grows, -2] += weight * new[:, -2]
                latest[age, grows, -1] = 1 - weight * (1 - new[:, -1])
            self.lengths += 1
            self.added += len(step)
            rows = np.concatenate(latest[::-1])[-self.added :]
            places = torch.arange(self.added - len(rows), self.added, device=self.rows.device)
            self.rows.index_copy_(0, places % len(self.rows), torch.from_numpy(rows).to(self.rows))

    def end_episode(self, index: int, length: int, score: float) -> None:
        self.lengths[index] = 0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"latest": self.latest, "lengths": self.lengths}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.latest, self.lengths = state["latest"].numpy(), state["lengths"].numpy()


# Hindsight

GOAL_SCALING = {"clip": 5.0, "floor": 0.01}  # of any normaliser that keeps moving


class Goals:
    """Where an env's goals are in a flat observation, and what it makes of other goals."""

    def __init__(self, env: "Env") -> None:
        spaces = getattr(env.obs_space, "spaces", None)
        keys = "achieved_goal", "desired_goal"
        if not (
            isinstance(spaces, dict)
            and all(
                isinstance(spaces.get(k), gym.spaces.Box | gym.spaces.MultiBinary) for k in keys
            )
            and spaces["achieved_goal"].shape == spaces["desired_goal"].shape
            and env.env.has_wrapper_attr("compute_reward")
        ):
            raise RunError(
                "--her needs an env with compute_reward, and with achieved_goal and desired_goal "
                "arrays of one shape in its observations, such as gymnasium_robotics:FetchReach-v4"
            )
        edges = pairwise([0, *accumulate(map(gym.spaces.flatdim, spaces.values()))])
        places = {key: slice(*edge) for key, edge in zip(spaces, edges, strict=True)}
        self.achieved, self.desired = places["achieved_goal"], places["desired_goal"]
        self.space = spaces["desired_goal"]

        trial, rewards = self.try_goals(env)
        self.reward, self.terminated = batched(env, "compute_reward", *trial), None
        if env.env.has_wrapper_attr("compute_terminated"):
            self.terminated = batched(env, "compute_terminated", *trial)
        if not np.allclose(self.reward(*trial)[: len(rewards)], rewards, atol=1e-4):
            raise RunError(
                "--her needs compute_reward to give the rewards that the env's steps do, from the "
                "two goals alone: a term that depends on the action or on `info` would be lost"
            )

    def try_goals(self, env: "Env") -> tuple[tuple[np.ndarray, np.ndarray], list[float]]:
        """The goals after some first steps, then the same as if reached; and the steps' rewards."""
        seen, rewards, rng = [], [], np.random.default_rng(0)
        for seed in range(8):
            env.reset(seed)
            _, reward, *_ = env.step(rng.uniform(-1, 1, env.action_space.shape))
            rewards.append(reward)
            seen.append(env.obs)
        obs = np.array(seen + seen)
        obs[len(seen) :, self.desired] = obs[len(seen) :, self.achieved]
        return self.split(obs), rewards

    def ended_otherwise(self, next_obs: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """Where a real termination was not the real goal's doing, such as a fall."""
        otherwise = terminated > 0
        if otherwise.any() and self.terminated:
            otherwise[otherwise.copy()] = self.terminated(*self.split(next_obs[otherwise])) == 0
        return otherwise

    def doubt(self, next_obs: np.ndarray, reward: float, terminated: float) -> str:
        """What one real step shows that relabelling would get wrong."""
        if terminated and not self.terminated:
            return (
                "This env terminates, and has no compute_terminated. If success ends an episode, "
                "add one: without it, --her leaves relabelled successes not terminal."
            )
        if not np.isclose(self.reward(*self.split(next_obs[None]))[0], reward, 1e-4, 1e-4):
            return "A step's reward is not compute_reward's, so --her relabels with other rewards."
        return ""

    def split(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The achieved and desired goals of flat observations, as the env has them."""
        goals = np.array([obs[:, self.achieved], obs[:, self.desired]], self.space.dtype)
        achieved, desired = goals.reshape(2, len(obs), *self.space.shape)
        return achieved, desired


def batched(env: "Env", name: str, achieved: np.ndarray, desired: np.ndarray) -> Callable[..., Any]:
    """An env's function of two goals, for many at once. Not every env's takes a batch: the mazes'
    compute_terminated gives one wrong answer for it. So it is tried on these goals first."""
    function = env.env.get_wrapper_attr(name)

    def at_once(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.full(len(achieved), function(achieved, desired, {}), np.float32)

    def one_by_one(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        pairs = zip(achieved, desired, strict=True)
        return np.array([function(*pair, {}) for pair in pairs], np.float32).ravel()

    try:
        expected = one_by_one(achieved, desired)
    except Exception as error:
        raise RunError(f"--her calls {name} with an empty info, and got {error!r}") from error
    with suppress(Exception):
        if np.allclose(at_once(achieved, desired), expected):
            return at_once
    say(f"This env's {name} takes no batch of goals, so it is called for each, which is slower.")
    return one_by_one


class HindsightBuffer(ReplayBuffer):
    """--her (arXiv 1707.01495): samples pretend that a goal achieved later was the desired one.

    A last column holds how many steps of its episode follow a row: infinity until the episode has
    ended, and -1 if it is not to be relabelled.
    """

    extra_columns = 1
    last_goals: np.ndarray  # of demonstrations

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        super().__init__(args, env, device)
        self.args, self.goals, self.obs_size = args, Goals(env), env.obs_size
        self.doubts = {""}  # that have been told

    def add(self, *columns: Any) -> None:
        super().add(*columns, np.full(len(columns[0]), np.inf))

    def end_episode(self, index: int, length: int, score: float) -> None:
        envs, enough = self.args.num_envs, self.args.her_success_score
        steps_left = torch.arange(min(length, len(self.rows) // envs), device=self.rows.device)
        indices = (self.added - envs * (steps_left + 1) + index) % len(self.rows)
        self.rows[indices, -1] = -1 if enough is not None and score > enough else steps_left.float()
        if length:
            last = to_numpy(self.rows[indices[0]])
            *_, reward, terminated, _ = last
            doubt = self.goals.doubt(last[self.obs_size :], reward, terminated)
            if doubt not in self.doubts:
                self.doubts.add(doubt)
                say(doubt)

    def sample(self, count: int) -> Tensor:
        indices = torch.randint(len(self), (count,), device=self.rows.device)
        return self.relabel(indices, *torch.rand(2, count, device=self.rows.device))

    def relabel(self, indices: Tensor, whether: Tensor, how_far: Tensor) -> Tensor:
        """These rows, some with new goals. `whether` and `how_far` are random, from 0 to 1."""
        args, goals, capacity = self.args, self.goals, len(self.rows)
        rows, steps_left = self.rows.index_select(0, indices).tensor_split([-1], 1)

        # Rows are overwritten oldest first, so all the later steps of a row's episode are held.
        steps_since = (self.added - 1 - indices) % capacity // args.num_envs
        ahead = steps_left[:, 0].clamp(min=0).minimum(steps_since)
        ahead = how_far * (ahead + 1) if args.her == "future" else ahead
        later = self.rows.index_select(0, (indices + args.num_envs * ahead.long()) % capacity)

        new = rows.clone()
        obs, next_obs = new[:, : self.obs_size], new[:, self.obs_size :]
        goal = later[:, self.obs_size :][:, goals.achieved]  # after that step, not before it
        obs[:, goals.desired] = next_obs[:, goals.desired] = goal
        pairs = goals.split(to_numpy(next_obs))
        *_, reward, terminated = new.split(self.widths, -1)
        reward[:, 0] = torch.from_numpy(goals.reward(*pairs))
        if goals.terminated:
            real = to_numpy(rows)
            otherwise = goals.ended_otherwise(real[:, self.obs_size :], real[:, -1])
            terminated[:, 0] = torch.from_numpy(np.maximum(goals.terminated(*pairs), otherwise))
        return torch.where((whether[:, None] < args.her_ratio) & (steps_left >= 0), new, rows)

    def teach(self, moments: "Moments", rows: Tensor) -> None:
        """Move the normaliser. It must cover achieved goals too, since they become desired ones."""
        obs = rows[:, : self.obs_size].repeat(2, 1)
        obs[: len(rows), self.goals.desired] = rows[:, self.goals.achieved]
        moments.merge(obs)


class HindsightCollector(Collector):
    """Keeps the normaliser moving, and takes --goals_from_demos."""

    buffer: HindsightBuffer

    def __init__(self, args: Args, agent: Agent, buffer: Any, demos: Any) -> None:
        super().__init__(args, agent, buffer)
        if demos:
            buffer.teach(agent.obs_moments, demos.rows)
        for env in self.envs if args.goals_from_demos else []:
            env.env = DemonstratedGoals(env.env, demos.last_goals)
            env.restart()

    def step(self, warm_up: bool) -> list["Episode"]:
        buffer, start = self.buffer, self.buffer.added % len(self.buffer.rows)
        episodes = super().step(warm_up)
        buffer.teach(self.agent.obs_moments, buffer.rows[start : start + len(self.envs)])
        return episodes


class DemonstratedGoals(gym.Wrapper):
    """--goals_from_demos: each episode's goal is where one of the demonstrations ended."""

    def __init__(self, env: gym.Env, choices: np.ndarray) -> None:
        super().__init__(env)
        self.choices = choices

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.goal = np.random.default_rng([seed or 0, 1]).choice(self.choices)
        return obs | {"desired_goal": self.goal}, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        obs, _, terminated, truncated, info = self.env.step(action)
        question, cannot_go_on = (obs["achieved_goal"], self.goal, info), terminated or truncated
        reward = self.get_wrapper_attr("compute_reward")(*question)
        if self.has_wrapper_attr("compute_terminated"):
            ends = self.get_wrapper_attr("compute_terminated")
            otherwise = terminated and not ends(obs["achieved_goal"], obs["desired_goal"], info)
            terminated = otherwise or ends(*question)
        return obs | {"desired_goal": self.goal}, reward, terminated, cannot_go_on, info


# Demonstrations


def read_demos(args: Args, env: "Env") -> list[tuple[np.ndarray, ...]]:
    """--demos: each episode of a Minari dataset, in the order of Transitions' fields."""

    def layout(space: Any) -> Any:
        if isinstance(space, gym.spaces.Dict):
            return {key: layout(part) for key, part in space.items()}
        return gym.spaces.flatdim(space)

    minari, space = import_extra("minari", "--demos"), env.action_space
    path = Path(args.demos).expanduser()
    path = path if path.exists() else minari.storage.get_dataset_path(args.demos)
    path = path / "data" if (path / "data").is_dir() else path
    if not (path / "metadata.json").is_file():
        raise RunError(f"--demos {args.demos} is neither the id nor the folder of a Minari dataset")
    try:
        # Without its spaces, Minari would run whatever the dataset names as its env.
        about = json.loads((path / "metadata.json").read_bytes())
        dataset = (
            about["observation_space"] and about["action_space"] and minari.MinariDataset(path)
        )
        episodes = [episode for episode in dataset if len(episode)]
    except Exception as error:
        raise RunError(f"--demos {args.demos} is cut off or damaged: {error!r}") from error
    if not episodes:
        raise RunError(f"--demos {args.demos} is empty")
    if layout(dataset.observation_space) != layout(env.obs_space):
        raise RunError(
            f"--demos {args.demos} has observations of size {layout(dataset.observation_space)}, "
            f"and {args.env_id} of {layout(env.obs_space)}"
        )
    theirs = dataset.action_space
    if not is_continuous(theirs) or gym.spaces.Box(theirs.low, theirs.high) != gym.spaces.Box(
        space.low, space.high
    ):
        raise RunError(f"--demos {args.demos} has the actions {theirs}, and {args.env_id} {space}")

    columns: list[tuple[np.ndarray, ...]] = []
    for episode in episodes:
        steps = iterate(batch_space(dataset.observation_space), episode.observations)
        obs = np.array([gym.spaces.flatten(env.obs_space, step) for step in steps])
        actions = 2 * (episode.actions - space.low) / (space.high - space.low).clip(1e-9) - 1
        actions = actions.reshape(len(actions), -1).clip(-1, 1)
        columns.append((obs[:-1], obs[1:], actions, episode.rewards, episode.terminations))
        if not all(len(x) == len(episode) and np.isfinite(x).all() for x in columns[-1]):
            raise RunError(
                f"--demos {args.demos}: episode {episode.id} is cut off or not finite. It needs "
                "one more observation than it has actions, rewards and terminations"
            )
    return columns


def load_demos(args: Args, env: "Env", buffer: ReplayBuffer) -> ReplayBuffer:
    """A buffer of the same kind that holds just the demonstrations, and is never added to."""
    episodes = read_demos(args, env)
    steps = sum(len(obs) for obs, *_ in episodes)
    sizes = replace(args, num_envs=1, buffer_size=steps, total_time_steps=steps)
    demos = type(buffer)(sizes, env, buffer.rows.device)
    for obs, next_obs, actions, rewards, terminated in episodes:
        demos.add(obs, next_obs, actions, rewards, terminated)
        demos.end_episode(0, len(obs), rewards.sum())
    if isinstance(demos, HindsightBuffer):
        demos.last_goals, _ = demos.goals.split(np.array([each[1][-1] for each in episodes]))
    return demos


def add_cloning(
    args: Args, agent: Agent, batch: Transitions, action: Tensor, actor_loss: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """--demos (arXiv 1709.10089): pull the actor's action toward the demonstrated one, wherever
    the first critic prefers that. The demonstrations are the last rows of the batch."""
    obs, shown, own = (x[-args.demo_batch_size :] for x in (batch.obs, batch.action, action))
    passes = torch.ones(len(obs), device=obs.device)
    if args.q_filter:
        with torch.no_grad():
            shown_q, own_q = (q_values(agent.critics, obs, each, 1)[0] for each in (shown, own))
        passes = (shown_q > own_q).float()
    cloning_loss = (passes * (own - shown).square().sum(-1)).mean()
    metrics = {"losses/bc_loss": cloning_loss, "losses/q_filter_share": passes.mean()}
    return args.rl_weight * actor_loss + args.bc_weight * cloning_loss, metrics


def mode(args: Args, agent: Agent, batch: Transitions) -> Tensor:
    """The actor's action without noise, at the demonstrations' observations."""
    obs, shown = batch.obs[-args.demo_batch_size :], batch.action[-args.demo_batch_size :]
    return agent.sample(obs, torch.zeros_like(shown)).action


# --- Plumbing: nothing about the method. You may stop reading. ------------------------------------
#
# The parts above use these names:
#   Env                   a Gymnasium env with flat observations: obs_size, action_space
#   Moments               a running mean and standard deviation. Calling it normalises
#   ACTIVATIONS           the layer for each --activation
#   Policy                plays Agent.act on the CPU, in NumPy for as long as that gives the same
#   up_to_date            the Policy of the agent as it is now
#   EnvList, Episode      the envs, stepped together, and the record of an episode that ended
#   StackedLinear         one layer of all the critics, in one product
#   frozen                lets gradients through a network, and gives its weights none
#   Descent               Adam on some parameters. parameters_but gives all the others
#   allocate_rows         the buffer's memory, which to_pieces and from_pieces save and load
#   rewindable            marks where a stop or a failure can save the run as it just was
#   as_graph              replays a step as a CUDA graph, with --cuda_graphs
#   summarise             reduces the metrics of many steps to numbers
#   load_initial_weights  --init_from
#   interpolate           a schedule's value at some share of the run
#   open_run              checks the settings and the env, and gives the Run: its folder, curves,
#                         evaluations and checkpoints. These hold all that run.start is given

FORMAT = 1  # of config.json and of every .pt file
LONGEST_EPISODE = 100_000  # steps that an evaluation plays, and that a checkpoint can replay
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
NUMPY_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class RunError(Exception):
    """A mistake or a failure that one line explains."""


def is_from_user(error: BaseException | None) -> bool:
    """Whether it passed through code that is neither this script's nor its libraries'."""
    known = {__name__, "gymnasium", "mujoco", "numpy", "torch", *sys.stdlib_module_names}
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    modules = {frame.f_globals.get("__name__", "") for frame, _ in frames} - known
    return any(module.partition(".")[0] not in known | {"tensorboard"} for module in modules)


def is_out_of_memory(error: BaseException) -> bool:
    on_the_cpu = isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    return on_the_cpu or isinstance(error, MemoryError | torch.OutOfMemoryError)


def say(message: str) -> None:
    tqdm.write(message)
    sys.stdout.flush()


# Settings that cannot work


def check_settings(args: Args, env: "Env") -> None:
    space = env.action_space
    if not is_continuous(space) or not has_finite_range(space.low, space.high):
        raise RunError(
            f"--env_id {args.env_id} has the action space {space}, and {ALGORITHM.upper()} needs a "
            "Box of floats with finite bounds: ppo_continuous.py takes other actions"
        )
    critics = (args.num_critics + 1) * count_weights(env, args.critic_sizes)
    weights = count_weights(env, args.hidden_sizes) + critics
    check_memory(16 * weights, "--hidden_sizes or --critic_sizes")
    check_memory(100_000 * args.num_envs, "--num_envs")
    width = 4 * env.obs_size + sum(args.hidden_sizes) + 4 * sum(args.critic_sizes)
    check_memory(4 * width * args.batch_size, "--batch_size")
    check_memory(4 * width * args.demo_batch_size, "--demo_batch_size")
    last_step = args.total_time_steps // args.num_envs * args.num_envs
    if updates_due(args, last_step) < args.policy_delay:
        raise RunError(
            f"--total_time_steps {args.total_time_steps} ends before the actor's first update: "
            f"raise it, or lower --learning_starts ({args.learning_starts}) or --train_every"
        )
    if args.norm_obs and args.learning_starts < 2 and not args.init_from:
        raise RunError("--norm_obs takes its moments from the warm-up: raise --learning_starts")
    if args.n_step > 1 and args.her != "none":
        raise RunError("--her relabels one reward, and --n_step adds several: give --n_step 1")
    if args.goals_from_demos and (args.her == "none" or not args.demos):
        raise RunError("--goals_from_demos needs --her and --demos")
    check_lr_schedule(args.lr_schedule)


def check_lr_schedule(schedule: Sequence[float]) -> None:
    if schedule and max(schedule) <= 0.01:
        raise RunError("--lr_schedule holds factors on the learning rate, such as 1 0.1, not rates")


def count_weights(env: "Env", sizes: Sequence[int]) -> int:
    return sum(inputs * outputs for inputs, outputs in pairwise([env.obs_size, *sizes]))


def check_memory(needed: int, flags: str) -> None:
    if sys.platform == "win32":  # which refuses an allocation that it cannot honour
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    if needed > memory:
        raise RunError(
            f"these settings need at least {needed / 1e9:,.1f} GB of memory, and there are "
            f"{memory / 1e9:,.1f} GB: lower {flags}"
        )


# Tensors and updates


class Moments(nn.Module):
    """A running mean and standard deviation. Calling it standardises and clips."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, size: int, clip: float = math.inf, floor: float = 0.0) -> None:
        super().__init__()
        self.clip, self.floor, self.merges = clip, floor, 0
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("var", torch.ones(size, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        if self.floor:
            return self.var.sqrt().clamp(min=self.floor)
        return torch.where(self.var < 1e-14, 1, self.var.sqrt())  # constants stay unscaled

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.float()).div_(self.std.float()).clamp_(-self.clip, self.clip)

    def merge(self, samples: np.ndarray | Tensor) -> None:
        rows = torch.as_tensor(samples).reshape(-1, len(self.mean)).to(self.mean, copy=True)
        mean = rows.mean(0)
        self.merge_moments(len(rows), mean, rows.sub_(mean).square_().mean(0))

    def merge_moments(self, count: int, mean: Tensor, var: Tensor) -> None:
        self.count += count
        self.merges += 1
        share, shift = count / self.count, mean - self.mean
        self.mean += share * shift
        self.var.copy_((1 - share) * (self.var + share * shift**2) + share * var)


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def interpolate(schedule: Sequence[float], progress: float) -> float:
    """A schedule's values are spread evenly over the run, and joined by straight lines."""
    return float(np.interp(progress * (len(schedule) - 1), range(len(schedule)), schedule))


def stretch(unit: Any, low: Any, high: Any) -> Any:
    """From between -1 and 1 to between the bounds."""
    return low + (unit + 1) / 2 * (high - low)


def has_finite_range(low: np.ndarray, high: np.ndarray) -> bool:
    """Bounds of 3e38 stand for none, and overflow in `stretch`."""
    with np.errstate(all="ignore"):
        return bool(np.isfinite((high - low).astype(np.float32)).all())


def summarise(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each tag's mean over the updates, or its extreme if the tag is named min_ or max_."""
    summary: list[Tensor] = []
    for tag in history[0]:
        values = torch.stack([metrics[tag] for metrics in history]).float()
        reduce = values.min if "/min_" in tag else values.max if "/max_" in tag else values.mean
        summary.append(reduce().to(summary[0].device) if summary else reduce())
    return dict(zip(history[0], torch.stack(summary).tolist(), strict=True))  # one wait for a GPU


def parameters_but(module: nn.Module, others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    taken = set(others)
    return [parameter for parameter in module.parameters() if parameter not in taken]


def flatten_parameters(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Make the parameters, and their gradients, views of one vector that is stepped in one call."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    flat: Any = torch.cat([parameter.detach().flatten() for parameter in parameters])
    flat.grad = torch.zeros_like(flat)
    sizes = [parameter.numel() for parameter in parameters]
    pieces = zip(parameters, flat.split(sizes), flat.grad.split(sizes), strict=True)
    flat.views = [(each, data.view_as(each), grad.view_as(each)) for each, data, grad in pieces]
    for parameter, data, grad in flat.views:
        parameter.data, parameter.grad = data, grad
    return flat


def gather(vectors: Iterable[Tensor]) -> None:
    """Bring back into flat vectors what an edit has cut from them, as Module.zero_grad does."""
    for parameter, data, grad in (view for each in vectors for view in getattr(each, "views", [])):
        if parameter.grad is not grad:
            parameter.grad = grad.zero_() if parameter.grad is None else grad.copy_(parameter.grad)
        if parameter.data_ptr() != data.data_ptr():
            parameter.data = data.copy_(parameter.data)


def flat_optimizer(
    args: Args, vectors: Sequence[Any], kind: Any = None, **options: Any
) -> torch.optim.Optimizer:
    """Adam, or another kind, with a group for each flat vector."""

    def zero_grad(set_to_none: bool = True) -> None:  # None would cut the views
        gather(vectors)
        for vector in vectors:
            vector.grad.zero_()

    kind = kind or partial(torch.optim.Adam, fused=True)
    groups = [{"params": vector, "lr": rate_tensor(vector.device)} for vector in vectors]
    optimizer = kind(groups, capturable=args.cuda_graphs and vectors[0].is_cuda, **options)
    optimizer.register_step_pre_hook(lambda *_: gather(vectors))
    optimizer.zero_grad = zero_grad
    return optimizer


def rate_tensor(device: torch.device) -> Tensor:
    """A learning rate to fill in place: a CUDA graph would keep a float's first value."""
    return torch.zeros((), device=device)


def clip_gradient(vectors: Sequence[Any], longest: float) -> Tensor:
    """Shorten the joint gradient to at most `longest`, and return the length that it had."""
    gather(vectors)
    norm = torch.stack([vector.grad @ vector.grad for vector in vectors]).sum().sqrt()
    for vector in vectors:
        vector.grad /= (norm / longest).clamp(min=1)
    return norm


class Descent:
    """Adam on some parameters, with their own rate and gradient limit."""

    def __init__(
        self,
        args: Args,
        parameters: Iterable[nn.Parameter],
        rate: float | None,
        limit: float | None,
    ) -> None:
        self.rate, self.limit = args.learning_rate if rate is None else rate, limit
        self.weights = flatten_parameters(parameters)
        self.optimizer = flat_optimizer(args, [self.weights])

    def scale_rate(self, factor: float) -> None:
        self.optimizer.param_groups[0]["lr"].fill_(self.rate * factor)

    def flush_denormals(self) -> None:
        """A dead unit's moments decay into numbers that halve Adam's speed on Intel CPUs."""
        for state in self.optimizer.state.values():
            for moment in (each for each in state.values() if torch.is_tensor(each) and each.ndim):
                moment.copy_(moment.hardshrink(1e-30))

    def step(self) -> None:
        if self.limit is not None:
            clip_gradient([self.weights], self.limit)
        self.optimizer.step()
        self.weights.grad.zero_()  # type: ignore[union-attr]


class StackedLinear(nn.Module):
    """One linear layer of each of several critics, computed in one product."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:  # [critics, samples, inputs]
        if len(x) < len(self.weight):  # only the first are asked
            return torch.baddbmm(self.bias[: len(x)], x, self.weight[: len(x)])
        return torch.baddbmm(self.bias, x, self.weight)


@contextmanager
def frozen(module: nn.Module) -> Iterator[nn.Module]:
    """Gradients pass through the module, and none is computed for its weights."""
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in learning:
        parameter.requires_grad = False
    try:
        yield module
    finally:
        for parameter in learning:
            parameter.requires_grad = True


def allocate_rows(args: Args, width: int, device: torch.device) -> Tensor:
    steps = math.ceil(min(args.buffer_size, args.total_time_steps) / args.num_envs)
    shape = steps * args.num_envs, width
    if device.type == "cpu" or args.checkpoint_secs:  # a checkpoint passes through the host
        check_memory(4 * math.prod(shape), "--buffer_size")
    return torch.empty(shape, device=device)  # a page costs nothing until it is written


def to_pieces(rows: Tensor) -> list[np.ndarray]:
    """Pieces of 64 MB. Saving them takes no copy of a CPU buffer."""
    return [to_numpy(piece) for piece in rows.split(math.ceil(2**24 / rows.shape[1]))]


def from_pieces(rows: Tensor, pieces: list[Tensor]) -> None:
    start = 0
    while pieces:  # each piece is freed as it moves, so nothing is held twice
        piece = pieces.pop(0)
        rows[start : start + len(piece)] = piece
        start += len(piece)


class CudaGraph:
    """Calls a function three times, records its kernels on the fourth, and then replays them."""

    def __init__(self, function: Callable[..., dict[str, Tensor]]) -> None:
        self.function, self.calls = function, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> dict[str, Tensor]:
        self.calls += 1
        if self.calls <= 3:  # lets the optimiser and cuBLAS allocate, on the recording's stream
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.function(*inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if self.calls == 4:
            self.inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.outputs = self.function(*self.inputs)
        for recorded, tensor in zip(self.inputs, inputs, strict=True):
            recorded.copy_(tensor)
        self.graph.replay()
        return {tag: tensor.clone() for tag, tensor in self.outputs.items()}


def as_graph(args: Args, device: torch.device, step: Callable[..., Any]) -> Callable[..., Any]:
    """With --cuda_graphs, a graph of `step` for each value of the plain arguments that it starts
    with. The others are tensors."""
    graphs: dict[Any, CudaGraph] = {}

    def replay(*inputs: Any) -> dict[str, Tensor]:
        plain = tuple(each for each in inputs if not isinstance(each, Tensor))
        if plain not in graphs:
            graphs[plain] = CudaGraph(partial(step, *plain))
        return graphs[plain](*inputs[len(plain) :])

    return replay if args.cuda_graphs and device.type == "cuda" else step


# Playing: Agent.act, and its twin in NumPy


class Network:
    """A normaliser and a module in NumPy, where a few rows cost far less than in torch."""

    def __init__(self, moments: Moments, module: nn.Module) -> None:
        self.read(moments)
        self.layers = describe_layers(module)  # on the CPU, these share the module's memory
        self.module: nn.Module | None = None
        with suppress(Exception), torch.no_grad():
            obs = self.mean + self.std * np.cos(np.arange(len(self.mean), dtype=np.float32))[None]
            outputs, rows = self(obs), torch.as_tensor(obs, device=moments.mean.device)
            if self.agrees(obs, outputs, to_numpy(module(moments(rows)))):
                return
        self.module = module if moments.mean.is_cpu else copy.deepcopy(module).cpu()

    def read(self, moments: Moments) -> None:
        self.mean, self.std = to_numpy(moments.mean.float()), to_numpy(moments.std.float())
        self.clip, self.merges = float(moments.clip), moments.merges

    def normalise(self, obs: np.ndarray) -> np.ndarray:
        x = (obs - self.mean) / self.std
        return np.minimum(np.maximum(x, -self.clip), self.clip) if self.clip < math.inf else x

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        # Rows go through one by one: a product of many rounds differently for each row count.
        x = self.normalise(obs[:, None])
        if self.module is not None:
            with torch.no_grad():
                return torch.cat([self.module(row) for row in torch.from_numpy(x)]).numpy()
        for layer in self.layers:
            if layer["kind"] == "linear":
                x = x @ layer["weight"].T + layer["bias"]
            else:
                x = NUMPY_ACTIVATIONS[layer["kind"]](x)
        return x[:, 0]

    def agrees(self, obs: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> bool:
        """To within rounding, which grows with the inputs."""
        slack = 1e-3 + 1e-5 * np.abs(self.normalise(obs)).max()
        return ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-3, slack, equal_nan=True)

    def describe(self) -> dict[str, Any] | None:
        description = {"mean": self.mean, "std": self.std, "clip": self.clip, "layers": self.layers}
        return description if self.module is None else None


def describe_layers(module: nn.Module) -> list[dict[str, Any]]:
    """Only exact types are known: a subclass may compute anything."""
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in describe_layers(child)]
    if type(module) is nn.Linear and module.bias is not None:
        return [
            {"kind": "linear", "weight": to_numpy(module.weight), "bias": to_numpy(module.bias)}
        ]
    for name, activation in ACTIVATIONS.items():
        if type(module) is activation and getattr(module, "alpha", 1) == 1:
            return [{"kind": name}]
    return [{"kind": "unknown"}]


class CheckedPolicy:
    """The agent as it is now, on the CPU: what training and evaluations play.

    Agent.act defines it. A twin in NumPy plays in its place for as long as the two agree, and only
    a twin can be described in a policy file. Policy, below, is the twin: it never needs an edit.
    """

    network: Network

    def __init__(self, agent: Agent) -> None:
        on_cpu = all(parameter.is_cpu for parameter in agent.parameters())
        self.agent: Any = agent if on_cpu else copy.deepcopy(agent).cpu()
        self.notes, self.calls = vars(agent), 0  # where all of an agent's policies keep the verdict
        if "has_twin" not in self.notes:
            self.notes["has_twin"] = True
            if not self.agrees_on_random_weights():
                self.drop_twin()
        self.has_twin = self.notes["has_twin"]
        if self.has_twin:
            self.build_twin(self.agent)

    def __call__(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        if self.has_twin:
            actions, self.calls = self.twin(obs, noise), self.calls + 1
            if self.calls % 100 != 1 or self.agent is None or self.confirm(obs, noise, actions):
                return actions
        noises = [None] * len(obs) if noise is None else noise[:, None]
        rows = zip(obs[:, None], noises, strict=True)
        return np.concatenate([self.through_torch(self.agent, *row) for row in rows])

    def through_torch(self, agent: Agent, obs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        training = [module for module in agent.modules() if module.training]
        try:
            for module in training:
                vars(module)["training"] = False
            with torch.no_grad():
                return to_numpy(self.act(agent, torch.tensor(obs), noise))
        finally:
            for module in training:
                vars(module)["training"] = True

    def confirm(self, obs: np.ndarray, noise: np.ndarray | None, actions: np.ndarray) -> bool:
        """Whether the twin's actions were the agent's. If not, it plays no more."""
        if not self.network.agrees(obs, actions, self.through_torch(self.agent, obs, noise)):
            self.drop_twin()
        return self.has_twin

    def agrees_on_random_weights(self) -> bool:
        """A new agent's outputs are near zero, where most edits make no difference."""
        with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            agent = copy.deepcopy(self.agent)
            for bias in [0.3, 3.0, 10.0] * 2:
                for each in agent.parameters():
                    each.normal_(0, each.shape[-1] ** -0.5 if each.ndim > 1 else bias)
                for moments in (each for each in agent.modules() if isinstance(each, Moments)):
                    moments.mean.normal_()
                    moments.var.uniform_(0.5, 2)
                self.build_twin(agent)
                obs = torch.randn(16, len(self.network.mean)) * torch.logspace(-1, 1, 16)[:, None]
                rows, noise = obs.numpy(), self.draw_noise(16)
                pair = self.twin(rows, noise), self.through_torch(agent, rows, noise)
                description = self.describe_twin()
                has_gaps = None in [*description["networks"], *description.values()]
                if has_gaps or not self.network.agrees(rows, *pair):
                    return False
            return True
        return False

    def drop_twin(self) -> None:
        if self.notes["has_twin"]:
            say(
                "Agent.act is not what its NumPy twin computes, so it plays through torch, which "
                "is slower. Its policy files hold the weights: use rl-play --use_script."
            )
        self.has_twin = self.notes["has_twin"] = False

    def describe(self) -> dict[str, Any]:
        """This policy's part of the policy file."""
        return self.describe_twin() if self.has_twin else {}

    def __getstate__(self) -> dict[str, Any]:
        """What a worker gets: the twin, or else the agent."""
        agent = None if self.has_twin else copy.deepcopy(self.agent)
        return vars(self) | {"agent": agent, "notes": {}}

    def act(self, agent: Any, obs: Tensor, noise: np.ndarray | None) -> Tensor:
        zeros = torch.zeros(len(obs), self.noise_size)
        return agent.act(obs, zeros if noise is None else torch.tensor(noise))

    def draw_noise(self, *shape: int) -> np.ndarray:
        return torch.randn(*shape, self.noise_size).numpy()

    noise_size: int
    build_twin: Callable[..., None]
    twin: Callable[..., np.ndarray]
    describe_twin: Callable[..., dict[str, Any]]


class Policy(CheckedPolicy):
    def __init__(self, agent: Agent) -> None:
        self.space, self.noise_size = agent.action_space, gym.spaces.flatdim(agent.action_space)
        super().__init__(agent)

    def build_twin(self, agent: Agent) -> None:
        self.network = Network(agent.obs_moments, agent.actor)

    def twin(self, obs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        mean, log_std = self.network(obs).reshape(len(obs), 2, -1).swapaxes(0, 1)
        std = np.exp(log_std.clip(*LOG_STD_RANGE))
        return np.tanh(mean if noise is None else mean + std * noise)

    def describe_twin(self) -> dict[str, Any]:
        head = {"kind": "squash", "key": None, "low": self.space.low, "high": self.space.high}
        head["log_std_range"] = LOG_STD_RANGE
        return {"networks": [self.network.describe()], "heads": [head]}


def up_to_date(policy: Policy | None, agent: Agent) -> Policy:
    """On the CPU a policy shares the agent's weights. From a GPU they come in one transfer."""
    if policy is None:
        return Policy(agent)
    ours, moments = policy.agent, agent.obs_moments
    rested = vars(agent).get("actor_rested") and ours.obs_moments.merges == moments.merges
    if ours is not agent and not rested:
        names = ["actor", "obs_moments"] if policy.has_twin else [""]  # torch may read any part
        modules = [[each.get_submodule(name) for name in names] for each in (ours, agent)]
        targets, sources = ([x for m in each for x in m.state_dict().values()] for each in modules)
        joined = torch.cat([source.flatten().double() for source in sources]).cpu()
        for target, piece in zip(targets, joined.split([x.numel() for x in targets]), strict=True):
            target.copy_(piece.view_as(target))
        for target, source in zip(ours.modules(), agent.modules(), strict=True):
            vars(target).update({k: v for k, v in vars(source).items() if type(v) in (int, float)})
    if policy.has_twin and policy.network.merges != moments.merges:
        policy.network.read(ours.obs_moments)
    return policy


# Envs


ENV_PACKAGES = [
    (r"Fetch|Hand[A-Z]|\w+Maze_", "gymnasium_robotics", "gymnasium-robotics"),
    (r"dm_control/", "shimmy", '"shimmy[dm-control]" "mujoco<3.12"'),
]


def look_in_working_folder(args: Args) -> None:
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not look here by itself


def make_env(args: Args) -> gym.Env:
    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    look_in_working_folder(args)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs)
    except Exception as error:
        name = args.env_id.rpartition(":")[2]
        nearest = difflib.get_close_matches(name, gym.registry.keys() - {name}, n=1)
        for pattern, module, packages in ENV_PACKAGES:
            if re.match(pattern, name) and module not in sys.modules:
                advice = f"pip install {packages}, and write {module}:{name}"
                raise RunError(f"cannot make --env_id {args.env_id}: {advice}") from error
        if isinstance(error, gym.error.UnregisteredEnv) and nearest:
            raise RunError(f"--env_id {name} does not exist: did you mean {nearest[0]}?") from error
        cause = f"{type(error).__name__}: {error}"
        is_bad_key = any(f"keyword argument '{key}'" in cause for key in args.env_kwargs)
        is_plain = is_bad_key or isinstance(error, gym.error.Error | ModuleNotFoundError)
        if not is_plain and (is_from_user(error) or is_from_user(error.__context__)):
            traceback.print_exception(error)
        if type(error) is ImportError and nearest:  # a version that Gymnasium has retired
            cause += f" The nearest other id is {nearest[0]}."
        kwargs = f" with --env_kwargs {json.dumps(args.env_kwargs)}" if args.env_kwargs else ""
        raise RunError(f"cannot make --env_id {args.env_id}{kwargs}: {cause}") from error


def to_env_action(space: Any, action: np.ndarray) -> Any:
    return clip_to(space, stretch(action.reshape(space.shape), space.low, space.high))


def clip_to(space: Any, action: np.ndarray) -> np.ndarray:
    """Half the cost of np.clip, which counts at every step."""
    return np.minimum(
        np.maximum(action.reshape(space.shape), space.low), space.high, dtype=space.dtype
    )


def is_continuous(space: gym.Space) -> bool:
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


class Env:
    """A Gymnasium env that takes flat actions, and gives flat, finite float32 observations."""

    def __init__(self, args: Args) -> None:
        self.env = make_env(args)
        mujoco.set_mjcb_time(None)  # making an env starts MuJoCo's profiler: a tenth of each step
        self.log_info = args.log_info
        self.obs_space: Any = self.env.observation_space
        self.action_space: Any = self.env.action_space
        if not self.obs_space.is_np_flattenable:
            raise RunError(f"--env_id {args.env_id} has observations of no fixed size")
        self.obs_size = gym.spaces.flatdim(self.obs_space)

    def layers(self) -> list[Any]:
        """The wrappers from the outside in, and then the env itself."""
        layers: list[Any] = [self.env]
        while isinstance(layers[-1], gym.Wrapper):
            layers.append(layers[-1].env)
        return layers

    def reset(self, seed: int) -> None:
        self.length, self.score = 0, 0.0
        obs, self.info = self.env.reset(seed=seed)
        self.observe(obs, 0.0)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """The next observation, the reward, and whether the episode terminated, and ended."""
        env_action = to_env_action(self.action_space, action)
        obs, reward, terminated, truncated, self.info = self.env.step(env_action)
        self.length += 1
        reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        self.observe(obs, reward)
        return self.obs, reward, bool(terminated), bool(terminated or truncated)

    def observe(self, obs: Any, reward: float) -> None:
        try:
            if type(self.obs_space) is not gym.spaces.Box:
                obs = gym.spaces.flatten(self.obs_space, obs)
            self.obs = np.array(obs, np.float32).reshape(self.obs_size)  # the env may reuse its own
        except (ValueError, TypeError, LookupError) as error:
            raise RunError(f"an observation does not fit {self.obs_space}: {error}") from error
        self.score += reward
        if not (math.isfinite(reward) and math.isfinite(np.vdot(self.obs, self.obs))):  # one call
            cause = "observation" if math.isfinite(reward) else "reward"
            raise RunError(f"the env's {cause} is NaN or overflows at episode step {self.length}")

    def read_info(self) -> dict[str, float]:
        """The numbers that --log_info asks for."""
        numbers = {}
        for key in self.log_info:
            with suppress(KeyError, TypeError, ValueError):
                numbers[key] = float(np.asarray(self.info[key]).item())
        return numbers

    def with_memory(self) -> list[Any]:
        methods = "state_dict", "load_state_dict"
        return [each for each in self.layers() if all(hasattr(each, name) for name in methods)]

    def get_memory(self) -> list[Any]:
        """What the env and its wrappers carry between episodes, as a curriculum does."""
        with suppress(UnstorableError):  # which check_env has told
            return [pack(each.state_dict()) for each in self.with_memory()]
        return []

    def set_memory(self, memory: list[Any]) -> None:
        for each, packed in zip(self.with_memory(), memory, strict=False):
            each.load_state_dict(unpack(packed))

    def close(self) -> None:
        self.env.close()


class Episode(NamedTuple):
    step: int  # of the whole run, when the episode ended
    score: float
    length: int


class EpisodeWithInfo(Episode):
    info: dict[str, float]


def with_info(episode: Episode, info: dict[str, float]) -> Episode:
    result = EpisodeWithInfo(*episode)
    result.info = info
    return result


class UnstorableError(Exception):
    """Names a type that a checkpoint could hold only as a pickle."""


def pack(value: Any) -> list[Any]:
    """A copy that a checkpoint can hold, and from which `unpack` gives the same types."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array", [value.tobytes().hex(), value.dtype.str, list(value.shape)]]
    if isinstance(value, dict):
        return ["dict", [pack(item) for item in value.items()]]
    if type(value) in (list, tuple):
        return [type(value).__name__, [pack(item) for item in value]]
    if value is None or type(value) in (bool, int, float, str, Tensor):
        return ["plain", copy.deepcopy(value)]
    raise UnstorableError(type(value).__name__)


def unpack(packed: list[Any]) -> Any:
    kind, value = packed
    if kind == "plain":
        return copy.deepcopy(value)
    if kind == "array":
        digits, dtype, shape = value
        return np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)[()]
    return {"dict": dict, "list": list, "tuple": tuple}[kind](map(unpack, value))


def say_not_exact(cause: str) -> None:
    say(f"{cause}: resuming is not exact. An env with a curriculum needs state_dict.")


class TrainingEnv(Env):
    """An env that is saved as its episode's seed and actions, and restored by replaying them."""

    def __init__(self, args: Args, index: int) -> None:
        super().__init__(args)
        self.args, self.index = args, index
        self.episodes = self.past_steps = 0
        self.previous: dict[str, Any] = {}
        self.restart()

    def restart(self) -> None:
        self.actions = np.empty(0)  # with room to spare, so that state_dict needs no copy
        self.memory = self.get_memory()
        self.reset(derive_seed(self.args.seed, self.index, self.episodes))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        if self.length < LONGEST_EPISODE:
            if self.length == len(self.actions):
                self.actions = np.tile(self.actions if self.length else action, (4, 1))
            self.actions[self.length] = action
        return super().step(action)

    def next_episode(self) -> Episode:
        """Start a new episode, and report the one that ended."""
        self.previous = self.state_dict()
        self.episodes += 1
        self.past_steps += self.length
        step = (self.past_steps - 1) * self.args.num_envs + self.index + 1
        episode = with_info(Episode(step, self.score, self.length), self.read_info())
        self.restart()
        return episode

    def state_dict(self) -> dict[str, Any]:
        state = {"episodes": self.episodes, "past_steps": self.past_steps, "length": self.length}
        actions = self.actions[: min(self.length, LONGEST_EPISODE)]
        replay = {"actions": actions, "obs": self.obs, "score": self.score, "memory": self.memory}
        # An episode without a step cannot show that the env has changed, but the one before can.
        return state | replay | {"previous": {} if self.length else self.previous}

    def replay(self, state: dict[str, Any]) -> bool:
        """Whether the saved actions lead to the saved observation."""
        self.episodes, self.past_steps = state["episodes"], state["past_steps"]
        self.set_memory(state.get("memory", []))
        self.restart()
        for action in np.asarray(state["actions"]):
            *_, ended = self.step(action)
            if ended:
                break
        return self.length == state["length"] and np.array_equal(self.obs, state["obs"])

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay the saved episode, and tell whether it goes on."""
        self.previous, name = state.get("previous", {}), f"env {self.index}"
        if (before := self.previous) and before["length"] <= LONGEST_EPISODE:
            if not self.replay(before) or self.score != before["score"]:
                say_not_exact(f"The latest episode of {name} does not repeat")
        if self.replay(state):
            if self.score != state.get("score", self.score):
                say_not_exact(f"The episode of {name} gives other rewards than it did")
                self.score = state["score"]
            return True
        cause = "is too long to replay" if state["length"] > LONGEST_EPISODE else "does not repeat"
        say_not_exact(f"The episode of {name} {cause}, so a new one starts")
        self.length = state["length"]
        self.next_episode()
        self.previous = {}
        return False


class EnvList(list[TrainingEnv]):
    """Envs that are stepped together."""

    def __init__(self, args: Args, indices: Iterable[int]) -> None:
        with ExitStack() as unless_one_fails:
            unless_one_fails.callback(self.close)
            self.extend(TrainingEnv(args, index) for index in indices)
            unless_one_fails.pop_all()

    def observe(self) -> np.ndarray:
        return np.array([env.obs for env in self])

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        """The four columns of Env.step, and the episodes that ended. New ones have then begun."""
        outcomes = [env.step(action) for env, action in zip(self, actions, strict=True)]
        next_obs, rewards, terminated, ended = zip(*outcomes, strict=True)
        episodes = [env.next_episode() for env, end in zip(self, ended, strict=True) if end]
        return next_obs, rewards, terminated, ended, episodes

    def save(self) -> list[dict[str, Any]]:
        return [env.state_dict() for env in self]

    def restore(self, states: list[dict[str, Any]]) -> list[int]:
        """It returns the envs whose episodes do not go on."""
        return [env.index for env in self if not env.load_state_dict(states[env.index])]

    def close(self) -> None:
        for env in self:
            env.close()


def evaluate(
    args: Args, policy: Callable[[np.ndarray], np.ndarray], infos: list[Any] | None = None
) -> tuple[list[float], ...]:
    """Each episode's return, and its success where the env reports it. Episode i has seed i.

    What --log_info asks for is added to `infos`.
    """
    scores, successes = [], []
    with closing(Env(args)) as env:
        for seed in range(args.eval_episodes):
            env.reset(seed)
            ended = False
            while not ended and env.length < LONGEST_EPISODE:
                *_, ended = env.step(policy(env.obs[None])[0])
            scores.append(env.score)
            if infos is not None:
                infos.append(env.read_info())
            if (success := env.info.get("is_success", env.info.get("success"))) is not None:
                successes.append(float(success))
    return scores, successes


BROKEN_CONTRACTS = {  # what Python says, and what that means
    r"keyword argument '(seed|options)'": "reset must take the keywords seed and options",
    r"unpack \(expected 2|unpack non-iterable": "reset must return (observation, info)",
    r"unpack \(expected 5": "step must return (observation, reward, terminated, truncated, info)",
    r"array of size 1|float\(\) argument": "reward must be one number",
}


def try_env(args: Args, env: Env) -> list[Any]:
    """Some first steps, always with the same seed and actions."""
    rng, size = np.random.default_rng(0), gym.spaces.flatdim(env.action_space)
    try:
        if not isinstance(start := env.env.reset(seed=2**31), tuple | list) or len(start) != 2:
            raise RunError(f"{args.env_id}'s reset must return (observation, info)")
        env.length, env.score, env.info = 0, 0.0, {}
        env.observe(start[0], 0.0)
        seen, ended = list[Any]([env.obs.tolist()]), False
        while not ended and env.length < (5 if hasattr(env.info, "get") else LONGEST_EPISODE):
            obs, reward, _, ended = env.step(rng.uniform(-1, 1, size).astype(np.float32))
            seen += [obs.tolist(), reward]
    except (TypeError, ValueError) as error:
        for pattern, meaning in BROKEN_CONTRACTS.items():
            if re.search(pattern, str(error)) and not is_from_user(error):
                raise RunError(f"{args.env_id}'s {meaning}") from error
        raise
    if not hasattr(env.info, "get"):
        raise RunError(f"{args.env_id}'s step must return a dict as its info, not {env.info!r}")
    return seen


def check_env(args: Args) -> Env:
    """Try the settings and the env's contract. It returns the env, closed."""
    with closing(Env(args)) as env:
        check_settings(args, env)
        first = try_env(args, env)
        repeats = try_env(args, env) == first
        try:
            pack([each.state_dict() for each in env.with_memory()])
        except UnstorableError as error:
            say(f"The env's state_dict is not saved: it holds a {error}, which is no plain value.")
    if not repeats:  # a new env does repeat, if the cause was a curriculum
        with closing(Env(args)) as fresh:
            if try_env(args, fresh) != first:
                say(
                    f"{args.env_id} gives other steps for the same seed, so its runs do not repeat "
                    "or resume exactly: draw from self.np_random, after super().reset(seed=seed)."
                )
    return env


# The machine


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def derive_seed(seed: int, *stream: int) -> int:
    """The seed of one stream of a run. Its top bit is set, so it is no evaluation's seed."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0]) | 2**31


def seed_globals(seed: int, process: int) -> None:
    """For envs that draw from NumPy's or Python's global generator."""
    np.random.seed(derive_seed(seed, 2**31, process))
    random.seed(derive_seed(seed, 2**31 + 1, process))


def set_up_torch(args: Args) -> torch.device:
    torch.manual_seed(derive_seed(args.seed))
    torch.set_num_threads(args.torch_threads or min(count_cores(), 4))
    if os.environ.get("MUJOCO_GL", "").lower() == "osmesa":  # whose LLVM clashes with triton's
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    # Once it has freed a block this large, glibc reuses smaller ones and stops paging them in.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    if args.cuda and getattr(args, "can_use_gpu", True) and torch.cuda.is_available():
        return set_up_gpu(args)
    return torch.device("cpu")


def set_up_gpu(args: Args) -> torch.device:
    # cuBLASLt may read a bias as if it were aligned to 16 bytes, and a flat vector's views are not.
    os.environ.setdefault("DISABLE_ADDMM_CUDA_LT", "1")
    if args.torch_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        options: Any = torch.utils.deterministic
        options.fill_uninitialized_memory = False  # or each new tensor costs a kernel
    torch.backends.cudnn.deterministic = args.torch_deterministic
    torch.use_deterministic_algorithms(args.torch_deterministic, warn_only=True)
    try:
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:  # such as a build of torch that has no kernels for this card
        cause = str(error).partition("\n")[0]
        raise RunError(f"torch finds a GPU and cannot use it ({cause}): add --no_cuda") from error
    return torch.device("cuda")


# Files


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file to write, which takes the place of `path` only once it is whole."""
    temporary = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(exist_ok=True)
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps the OSError
        raise RunError(f"cannot write {path}: {error.__context__ or error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def save(path: Path, content: dict[str, Any]) -> None:
    def portable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: portable(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [portable(item) for item in value]
        return torch.as_tensor(value).cpu() if isinstance(value, np.ndarray | Tensor) else value

    with replacing(path) as file:
        torch.save(portable({"format": FORMAT, "algorithm": ALGORITHM} | content), file)


def load(path: Path) -> dict[str, Any]:
    """What a run stored in a .pt file or in config.json."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch does not look at its checksums
                if archive.testzip():
                    raise zipfile.BadZipFile
            content = torch.load(path, map_location="cpu", weights_only=True)
        newer = content["format"] > FORMAT
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = "is cut off, damaged or not a run's file" if path.exists() else "does not exist"
        raise RunError(f"{path} {cause}") from error
    if newer:
        raise RunError(f"{path} has format {content['format']}: it needs a newer script")
    return content


def restore(part: Any, state: Any, source: Path) -> None:
    if isinstance(part, torch.optim.Optimizer):  # its settings belong to this device
        state["param_groups"] = part.state_dict()["param_groups"]
    try:
        part.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()
        raise RunError(f"{source} does not fit this script, env and sizes: {cause}") from error


def load_initial_weights(args: Args, agent: nn.Module) -> None:
    if source := find_initial_file(args):
        content, kept = load(source), kept_weights(args)
        check_source(args, source, content, always=["activation", "tanh_mean"])
        own = {name: tensor for name, tensor in agent.state_dict().items() if name in kept}
        restore(agent, content.get("agent", {}) | own, source)


def find_initial_file(args: Args) -> Path | None:
    folder, path = run_folder(args), Path(args.init_from).expanduser()
    if not args.init_from or (args.resume and (folder / "checkpoint.pt").exists()):
        return None
    own_copy = [folder / "init_from.pt"] * args.resume
    for file in *own_copy, path / "policy.pt", path / "checkpoint.pt", path / "init_from.pt", path:
        if file.is_file():
            return file
    raise RunError(f"--init_from {path} is neither a run folder with weights nor a policy file")


def is_given(args: Args, name: str) -> bool:
    """Whether the user chose this setting, on the command line or in Python."""
    typed = name in vars(args).get("typed", ())
    return typed or getattr(args, name, None) != getattr(default_args(args), name, None)


def kept_weights(args: Args) -> list[str]:
    """Those that a given flag sets, in place of --init_from."""
    flags = {"alpha": "log_alpha", "init_log_std": "log_std"} if args.init_from else {}
    return [weights for name, weights in flags.items() if is_given(args, name)]


def check_source(args: Args, source: Path, content: Any, always: Sequence[str] = ()) -> None:
    """Refuse a given flag that the networks of --init_from contradict."""
    theirs: dict[str, Any] = {}
    with suppress(RunError, KeyError):
        theirs |= load(source.with_name("config.json"))["args"]
    for network in content.get("networks", [])[:1]:
        *hidden, _ = (layer for layer in network["layers"] if layer["kind"] == "linear")
        if hidden:
            theirs["activation"] = network["layers"][1]["kind"]
        theirs["hidden_sizes"] = [len(layer["bias"]) for layer in hidden]
        theirs["norm_obs"] = bool(network["mean"].any())
        theirs["tanh_mean"] = content["heads"][0]["kind"] == "squash"
    ours = learning_settings(args)
    for name in "activation", "tanh_mean", "hidden_sizes", "norm_obs":
        differs = name in ours and theirs.get(name, ours[name]) != ours[name]
        if differs and (name in always or is_given(args, name)):
            raise RunError(f"{source} was trained with --{name} {theirs[name]}, not {ours[name]}")


def import_extra(module: str, needed_by: str) -> Any:
    try:
        return __import__(module)
    except ImportError as error:
        raise RunError(f"{needed_by} needs a package: pip install {module}") from error


# The run folder

SCRIPT = Path(__file__).read_text(encoding="utf-8")
RUN_FILES = "result.json checkpoint.pt policy.pt best_policy.pt policies/step_*.pt".split()
RUN_FILES += ["events.out.tfevents.*", "script-????????.py"]
# Every other flag is a learning setting: it names the folder, and cannot change on --resume.
BOOKKEEPING = "exp_name run_dir resume overwrite checkpoint_secs track keep_policies".split()
BOOKKEEPING += "eval_every eval_episodes cuda cuda_graphs torch_deterministic".split()
BOOKKEEPING += ["torch_threads", "num_workers", "log_info"]


def learning_settings(args: Args) -> dict[str, Any]:
    settings = json.loads(json.dumps(asdict(args)))  # as config.json holds them
    settings["env_kwargs"] = json.loads(json.dumps(settings["env_kwargs"], sort_keys=True))
    return {name: value for name, value in settings.items() if name not in BOOKKEEPING}


def digest(*things: Any) -> str:
    return hashlib.sha256(json.dumps(things, sort_keys=True).encode()).hexdigest()[:8]


MODEL_SUFFIXES = ".xml", ".mjcf", ".urdf", ".yaml", ".yml", ".toml"  # not what an env may write


def env_files(args: Args) -> dict[str, Path]:
    """The user's own module and model files, under the names that their copies get."""
    files, name = {}, args.env_id.rpartition(":")[0]
    if not name and (spec := gym.registry.get(args.env_id)):  # a program may have registered it
        name = getattr(spec.entry_point, "__module__", str(spec.entry_point).partition(":")[0])
    look_in_working_folder(args)
    with suppress(ValueError, AttributeError, TypeError):  # no such module: make_env will say so
        module: Any = name != "__main__" and importlib.util.find_spec(name.partition(".")[0])
        root = Path(next(iter(module.submodule_search_locations or [module.origin])))
        is_installed = {"site-packages", "dist-packages"} & set(root.parts)
        is_installed |= {module.name} & sys.stdlib_module_names  # as for a functools.partial
        for file in [] if is_installed else sorted(root.rglob("*.py")) or [root]:
            place = file.relative_to(root.parent).as_posix()
            if file.is_file() and not re.search(r"/(\.|(env|script)-\w{8}\b)", place):
                files[place] = file.resolve()
    for key, value in args.env_kwargs.items():
        if isinstance(value, str) and value.lower().endswith(MODEL_SUFFIXES):
            files |= {f"{safe_name(key)}.files/{x}": file for x, file in model_files(value).items()}
    return files


def model_files(name: str) -> dict[str, Path]:
    """A file, and then all that MuJoCo would include, by their places in a common folder."""
    found = [model] if (model := Path(name).expanduser().resolve()).is_file() else []
    for file in found:
        for each in re.findall(rb"<include\s+file=[\"'](.*?)[\"']", file.read_bytes()):
            other = (model.parent / os.fsdecode(each)).resolve()
            found += [other] if other.is_file() and other not in found else []
    root = os.path.commonpath([model.parent, *(file.parent for file in found)])
    return {file.relative_to(root).as_posix(): file for file in found}


def env_digest(args: Args) -> str:
    return digest(sorted(file.read_bytes().hex() for file in env_files(args).values()))


def copy_env(args: Args, folder: Path) -> dict[str, Any]:
    """It returns the record of the copies, for config.json and the policy files."""
    files, name = env_files(args), f"env-{env_digest(args)}"
    for place, file in files.items():
        if not (folder / name / place).exists():
            (folder / name / place).parent.mkdir(parents=True, exist_ok=True)
            with replacing(folder / name / place) as target:
                target.write(file.read_bytes())
    with suppress(RunError, KeyError):  # a resume may have imported the copy
        if (before := load(folder / "config.json")["env"])["folder"] == name:
            return before
    return {"folder": name, "files": {place: str(file) for place, file in files.items()}}


def script_name() -> str:
    return f"script-{digest(SCRIPT)}.py"


def experiment_hash(args: Args) -> str:
    settings = learning_settings(args) | {"seed": None}
    return digest(SCRIPT, settings, kept_weights(args), env_digest(args))


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]+", "_", text).encode()[:120].decode(errors="ignore").strip("._")


def default_args(args: Args) -> Args:
    picks = {"env_id", "seed", "init_from", "tuned"} & vars(args).keys()  # some pick other defaults
    return Args(**{key: getattr(args, key) for key in picks})


def experiment_name(args: Args) -> str:
    defaults = learning_settings(default_args(args)) | {"init_from": "", "tuned": False}
    name = args.exp_name
    for key, value in learning_settings(args).items():
        if value != defaults[key]:
            name += f",{key}={safe_name(str(value).replace(', ', '_'))}"
    return name


def run_folder(args: Args) -> Path:
    if args.run_dir:
        return Path(args.run_dir).expanduser()
    experiment = f"{safe_name(experiment_name(args))}-{experiment_hash(args)}"
    return Path("runs", safe_name(args.env_id), experiment, f"seed_{args.seed}")


def lock_folder(folder: Path) -> sqlite3.Connection:
    """SQLite's lock is the portable one in the standard library. It ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = sqlite3.connect(folder / ".lock", timeout=0.2)  # rl-runs may be looking
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except (OSError, sqlite3.Error) as error:
        cause = "another process is training there" if "is locked" in str(error) else error
        raise RunError(f"cannot use {folder}: {cause}; choose another --run_dir") from error
    return lock


def check_folder(args: Args, folder: Path) -> dict[str, Any] | None:
    """Refuse to harm what the folder holds. Return its run's result, if that is final."""
    if not (folder / "config.json").exists():
        if others := [file for pattern in RUN_FILES for file in folder.glob(pattern)]:
            raise RunError(f"{others[0]} is not from one of our runs: choose another --run_dir")
        return None
    config = load(folder / "config.json")
    if args.resume == args.overwrite:
        raise RunError(
            f"{folder} already holds a run: add one of --resume (to continue it), --overwrite "
            "(to replace it) or another --exp_name or --run_dir"
        )
    if args.overwrite:
        return None
    if config["algorithm"] != ALGORITHM:
        raise RunError(f"--resume: {folder} holds a run of {config['algorithm']}")
    before = learning_settings(Args(env_id=args.env_id)) | config["args"]
    longer = args.total_time_steps > before["total_time_steps"]
    for name, value in learning_settings(args).items():
        if value != before[name] and not (name == "total_time_steps" and longer):
            raise RunError(f"--resume cannot change --{name} from {before[name]} to {value}")
    if config["script"] != script_name():
        say(f"Warning: the script has changed since this run's {folder / config['script']}")
    if (env := config.get("env")) and env["folder"] != f"env-{env_digest(args)}":
        say(f"Warning: the env's files have changed since this run's {folder / env['folder']}")
    if not (folder / "result.json").exists():
        return None
    if longer and not (folder / "checkpoint.pt").exists():
        raise RunError(
            f"{folder} has no checkpoint to train further: start from it with --init_from"
        )
    with suppress(ValueError, TypeError, KeyError):
        if (result := json.loads((folder / "result.json").read_bytes()))["steps"]:
            return None if longer else result
    raise RunError(f"{folder / 'result.json'} is cut off or damaged: remove it, and resume")


def point_to_neighbour(args: Args, folder: Path) -> None:
    """An edit, an upgrade or another budget gives a new folder, and that is never silent."""
    ours = learning_settings(args) | {"exp_name": args.exp_name}
    defaults, budget = learning_settings(default_args(args)), ours.pop("total_time_steps")
    files = set(folder.parent.parent.glob(f"*/{folder.name}/config.json")) - {
        folder / "config.json"
    }
    for file in [] if args.run_dir else sorted(files, key=os.path.getmtime, reverse=True):
        with suppress(RunError, KeyError):
            theirs = defaults | load(file)["args"]
            if all(theirs[name] == value for name, value in ours.items()):
                words = ["python", __file__, "--resume", "--run_dir", str(file.parent)]
                words += ["--total_time_steps", str(budget)] * (budget > theirs["total_time_steps"])
                return say(
                    "This starts from step 0, beside a run of another script text, env or budget. "
                    f"To continue that one: {shlex.join(words)}"
                )


def clear_folder(args: Args, folder: Path) -> None:
    """For a start from step 0. Weights go only where --overwrite asks for that."""
    if source := find_initial_file(args):  # which may be one of the files that go
        content = load(source)
        save(folder / "init_from.pt", {"agent": content["agent"]} if "rng" in content else content)
    elif args.overwrite:
        (folder / "init_from.pt").unlink(missing_ok=True)
    cut_curves(folder, {})
    files = [file for x in RUN_FILES for file in folder.glob(x) if not file.match("events.*")]
    if args.resume and any(file.suffix == ".pt" for file in files):
        aside = folder / f"set_aside_{time.time_ns() // 10**6}"
        for file in files:
            os.renames(file, aside / file.relative_to(folder))
        shutil.copy(folder / "config.json", aside)
        say(f"There is no checkpoint, so the run starts again. Its policies are now in {aside}")
    for file in files:
        file.unlink(missing_ok=True)


def write_config(args: Args, folder: Path, device: torch.device) -> None:
    commit = None
    if shutil.which("git"):
        git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--verify", "HEAD"]
        commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() or None
    versions = {module.__name__: module.__version__ for module in (torch, gym, mujoco, np)}
    script = script_name()
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "name": experiment_name(args),
        "hash": experiment_hash(args),
        "script": script,
        "args": asdict(args),
        "typed": sorted(vars(args).get("typed", ())),
        "cwd": os.getcwd(),
        "env": copy_env(args, folder),
        "versions": versions | {"python": sys.version.split()[0]},
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "git_commit": commit,
    }
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    write_text(folder / script, SCRIPT)


# Curves, evaluations and checkpoints


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    steady_steps: int = 0  # without start-up, warm-up, evaluation and saving
    steady_seconds: float = 0.0
    episodes: list[Any] = field(default_factory=list)  # [step, return] over the last tenth
    evaluations: list[Any] = field(default_factory=list)  # [step, mean, std]
    event_sizes: dict[str, int] = field(default_factory=dict)


def cut_curves(folder: Path, sizes: dict[str, int]) -> None:
    """Files are emptied and not removed: a TensorBoard that is watching one would stall."""
    for file in folder.glob("events.out.tfevents.*"):
        os.truncate(file, min(sizes.get(file.name, 0), file.stat().st_size))


class Curves:
    """The TensorBoard file, and its mirror at Weights & Biases."""

    def __init__(self, args: Args, folder: Path, steps: int) -> None:
        # Records are written directly: SummaryWriter costs several times as much for each point.
        self.file = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.write(file_version="brain.Event:2")
        for _ in range(2):  # TensorBoard forgets the points from here on, but not at a first START
            self.write(step=steps and steps + 1, session_log=SessionLog(status=SessionLog.START))
        rows = "".join(f"\n|{name}|`{value}`|" for name, value in asdict(args).items())
        self.write(summary=text_summary("hyperparameters", "|flag|value|\n|-|-|" + rows))
        self.file.flush()
        self.tracker = None
        if args.track:  # the first file that still holds points names the run over all its starts
            first = min(x.name for x in folder.glob("events.out.tfevents.*") if x.stat().st_size)
            options = {"name": str(folder), "group": experiment_hash(args), "config": asdict(args)}
            options |= {"id": digest(first), "resume": "allow", "dir": str(folder)}
            self.tracker = import_extra("wandb", "--track").init(**options)
            self.tracker.define_metric("*", step_metric="global_step")

    def close(self) -> None:
        self.file.close()
        if self.tracker:  # a stop is no failure
            self.tracker.finish(exit_code=int(isinstance(sys.exception(), Exception)))

    def write(self, **content: Any) -> None:
        self.file.write(Event(wall_time=time.time(), **content).SerializeToString())

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self.write(step=step, summary=Summary(value=values))
        if self.tracker:
            self.tracker.log(metrics | {"global_step": step})


class Evaluator:
    """Evaluations and policy files."""

    def __init__(self, run: "Run", make_policy: Callable[[Any], Any], agent: Agent) -> None:
        self.run, self.make_policy, self.agent = run, make_policy, agent

    def evaluate(self) -> None:
        run, earlier = self.run, self.run.progress.evaluations
        with rewindable(), torch.random.fork_rng(devices=[]):  # it never changes what is learned
            torch.default_generator.manual_seed(0)
            had_twin = getattr(policy := self.make_policy(self.agent), "has_twin", False)
            scores, successes = evaluate(run.args, policy, infos := list[dict[str, float]]())
        if had_twin and not policy.has_twin:  # so some of those actions were not the agent's
            return self.evaluate()
        found = {key: [info[key] for info in infos if key in info] for key in run.args.log_info}
        found |= {"episodic_return": scores} | ({"success_rate": successes} if successes else {})
        means = {f"eval/{key}": float(np.mean(each)) for key, each in found.items() if each}
        run.log(means, run.steps)
        mean = means["eval/episodic_return"]
        names = ["policy.pt"] + ["best_policy.pt"] * all(mean > best for _, best, _ in earlier)
        names += [f"policies/step_{run.steps}.pt"] * run.args.keep_policies
        earlier.append([run.steps, mean, float(np.std(scores))])
        self.save_policy(*names)

    def save_policy(self, *names: str) -> None:
        run, args = self.run, self.run.args
        content = self.make_policy(self.agent).describe()
        content |= {"env_id": args.env_id, "env_kwargs": json.dumps(args.env_kwargs)}
        content |= {"steps": run.steps, "agent": self.agent.state_dict(), "script": script_name()}
        wrappers = run.env.layers()[:-1] if hasattr(run, "env") else []
        content |= {"wrappers": [type(each).__name__ for each in wrappers], "env": run.env_record}
        for step, mean, _ in run.progress.evaluations[-1:]:
            if step == run.steps:
                content |= {"eval_return": mean, "eval_episodes": args.eval_episodes}
        for name in names:
            save(run.folder / name, content)


class Checkpoints:
    """Saves and loads the parts of a run: anything with state_dict and load_state_dict."""

    def __init__(self, run: "Run", parts: dict[str, Any]) -> None:
        self.run, self.parts, self.path = run, parts, run.folder / "checkpoint.pt"
        for name, descent in getattr(parts.get("learner"), "descents", {}).items():
            parts[f"{name}_optimizer"] = descent.optimizer
        self.due = time.perf_counter() + (run.args.checkpoint_secs or math.inf)

    def save(self, rewind: "Rewind | None" = None) -> None:
        run, start, agent = self.run, time.perf_counter(), self.parts["agent"]
        if not all(tensor.isfinite().all() for tensor in agent.state_dict().values()):
            raise RunError("the weights are NaN or infinite: try a lower learning rate")
        STOP.is_saving = True
        run.evaluator.save_policy("policy.pt")
        if run.args.checkpoint_secs:
            save(self.path, self.gather(rewind) | {"has_twin": vars(agent).get("has_twin", True)})
        STOP.is_saving = False
        end = time.perf_counter()
        pause = max(
            run.args.checkpoint_secs or math.inf, 50 * (end - start)
        )  # under 2% of the time
        self.due = end + pause

    def gather(self, rewind: "Rewind | None") -> dict[str, Any]:
        run, (rng, rewound, earlier) = self.run, rewind or (torch.get_rng_state(), None, None)
        run.curves.file.flush()
        events = run.folder.glob("events.out.tfevents.*")
        run.progress.event_sizes = {file.name: file.stat().st_size for file in events}
        state = {
            name: earlier if x is rewound else x.state_dict() for name, x in self.parts.items()
        }
        cuda_rng = torch.cuda.get_rng_state() if run.device.type == "cuda" else None
        return state | {"progress": vars(run.progress), "rng": rng, "cuda_rng": cuda_rng}

    def load(self) -> None:
        run, state = self.run, load(self.path)
        state = {name: {} for name, x in self.parts.items() if hasattr(x, "is_optional")} | state
        if missing := sorted({*self.parts, "progress"} - state.keys()):
            raise RunError(f"{self.path} is no checkpoint of this script: it has no {missing[0]}")
        if not state.get("has_twin", True):
            vars(self.parts["agent"])["has_twin"] = False
        for name, part in self.parts.items():
            restore(part, state.pop(name), self.path)
        run.progress = Progress(**state["progress"])
        torch.set_rng_state(state["rng"])
        if run.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"])
        (run.folder / "result.json").unlink(missing_ok=True)
        cut_curves(run.folder, run.progress.event_sizes)  # later points will be logged again


# Stopping


def stop_signals() -> list[int]:
    """With those for a closed terminal, unless under nohup, and for Windows' Ctrl-Break."""
    others = [getattr(signal, name) for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    heard = [number for number in others if signal.getsignal(number) != signal.SIG_IGN]
    return [signal.SIGINT, signal.SIGTERM, *heard]


class Rewind(NamedTuple):
    """What puts a run back to its last whole state."""

    rng: Tensor
    part: Any
    state: Any


class Stop(threading.local):
    """A signal ends the run at once where it can be rewound, and otherwise after its update."""

    number, time, is_saving = 0, math.inf, False
    rewind: Rewind | None = None

    def listen(self, stack: ExitStack) -> None:
        vars(self).clear()
        stack.callback(vars(self).clear)
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, self.request))

    def request(self, number: int, frame: object) -> None:
        if not self.number:
            self.number, self.time = number, time.perf_counter()
            with suppress(OSError):  # not print, which the signal may have interrupted
                os.write(2, b"\nStopping, and saving first. Ctrl-C again stops without saving.\n")
            if self.rewind:
                self.exit()
        elif time.perf_counter() > self.time + 1:  # `timeout` and `make` pass one Ctrl-C on twice
            if number == signal.SIGINT or (number == signal.SIGTERM and not self.is_saving):
                self.number = number
                self.exit()

    def exit(self) -> NoReturn:
        raise KeyboardInterrupt if self.number == signal.SIGINT else SystemExit(128 + self.number)


STOP = Stop()


@contextmanager
def rewindable(part: Any = None) -> Iterator[None]:
    """Inside, envs run, and only `part` changes. Its state_dict must be one that stays as it is."""
    STOP.rewind = Rewind(torch.get_rng_state(), part, part and part.state_dict())
    if STOP.number:
        STOP.exit()
    yield
    STOP.rewind = None  # after an exception it stays, for Run.__exit__


class Output:
    """A stream that falls silent once it cannot be written, so that a dead pipe costs no run."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream or open(os.devnull, "w")

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.stream, name)
        return partial(self.attempt, method) if name in ("write", "flush") else method

    def attempt(self, method: Callable[..., Any], *text: str) -> Any:
        try:
            return method(*text)
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())


# The run


@contextmanager
def open_run(args: Args, make_workers: Callable[[Args], Any] | None = None) -> Iterator["Run"]:
    """Its folder is first touched by Run.start, so a mistake before that leaves nothing behind."""
    check_args(args)
    outputs: list[Any] = [Output(sys.stdout), Output(sys.stderr)]
    with redirect_stdout(outputs[0]), redirect_stderr(outputs[1]), ExitStack() as stack:
        workers = stack.enter_context(closing(make_workers(args))) if make_workers else None
        run = stack.push(Run(args, set_up_torch(args)))
        seed_globals(args.seed, 0)
        run.env, run.workers = check_env(args), workers
        yield run


class Run(ExitStack):
    """Counts a run's steps, and calls on its curves, evaluator and checkpoints when it is time."""

    env: Env  # closed: it tells the spaces
    workers: Any
    stride = 1  # the steps that the loop last asked room for

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.folder = args, device, run_folder(args)
        self.progress, self.clock, self.request_stop = Progress(), time.perf_counter(), STOP.request
        self.unseen_keys = list(args.log_info)
        if args.track:
            import_extra("wandb", "--track")

    def __enter__(self) -> Self:
        """Take the folder. If its run has finished, `result` is set, and there is no more room."""
        with ExitStack() as unless_refused:
            unless_refused.callback(lock_folder(self.folder).close)
            self.result = check_folder(self.args, self.folder)
            self.push(unless_refused.pop_all())
        if self.result:
            self.report(self.result)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        rewind, STOP.rewind = STOP.rewind, None
        with ExitStack() as stack:
            stack.callback(super().__exit__, kind, error, traceback)
            if error is None or not hasattr(self, "bar"):
                return
            if rewind:
                self.checkpoints.save(rewind)
                self.bar.close()
                advice = "add --resume to continue"
                advice = advice if self.args.checkpoint_secs else "only its policy is saved"
                say(f"Stopped at step {self.steps:,} in {self.folder}: {advice}.")
            if STOP.number:  # which may also have ended a worker or a simulator
                STOP.exit()
            if isinstance(error, RunError) or (rewind and isinstance(error, SystemExit)):
                cause = error if isinstance(error, RunError) else "the env called sys.exit"
                raise RunError(f"{cause}; the run stopped after step {self.steps}") from error

    @property
    def steps(self) -> int:
        return self.progress.steps

    def start(self, make_policy: Callable[[Any], Any], **parts: Any) -> None:
        """Open the run. Checkpoints hold `parts`: anything with state_dict and load_state_dict."""
        args, folder = self.args, self.folder
        if not hasattr(self, "result"):
            self.__enter__()
        if self.result:
            return
        self.evaluator = Evaluator(self, make_policy, parts["agent"])
        self.checkpoints = Checkpoints(self, parts)
        if args.resume and self.checkpoints.path.exists():
            self.checkpoints.load()
        else:
            clear_folder(args, folder)
            point_to_neighbour(args, folder)
        write_config(args, folder, self.device)
        self.env_record = load(folder / "config.json")["env"]
        self.curves = self.enter_context(closing(Curves(args, folder, self.steps)))
        place = "the GPU" if self.device.type == "cuda" else "the CPU"
        place += " (no GPU found)" if args.cuda and not torch.cuda.is_available() else ""
        say(f"Training on {place} from step {self.steps:,}, in {folder}")
        pause = 0.5 if sys.stderr.isatty() else 30  # keeps log files short
        style: dict[str, Any] = {"unit": "step", "unit_scale": True, "mininterval": pause}
        self.bar = self.enter_context(
            tqdm(total=args.total_time_steps, initial=self.steps, **style)
        )
        STOP.listen(self)
        self.lap()
        self.evaluate_if_due()  # one that a stop cut short

    def has_room_for(self, steps: int) -> bool:
        self.stride, goal = steps, self.args.reward_stop
        latest = self.progress.evaluations[-2:]
        if goal is not None and len(latest) == 2 and all(mean >= goal for _, mean, _ in latest):
            return False
        return not self.result and self.steps + steps <= self.args.total_time_steps

    def advance(
        self, steps: int, episodes: Sequence[Episode], figures: dict[str, float], warm_up: bool
    ) -> None:
        """Count and log some steps. Then evaluate, save or stop, if it is time to."""
        progress = self.progress
        for tag, value in figures.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                raise RunError(f"{tag} is {value}: try a lower learning rate")
        progress.steps += steps
        self.log_episodes(episodes)
        seconds = self.lap()
        if not warm_up:
            progress.steady_steps += steps
            progress.steady_seconds += seconds
        if figures:
            self.log(figures | {"charts/SPS": self.speed()}, self.steps)
        self.bar.update(self.steps - self.bar.n)
        if self.has_room_for(self.stride):  # `finish` saves before the last evaluation
            self.evaluate_if_due()
        self.curves.file.flush()
        self.stop_if_asked()
        if self.clock >= self.checkpoints.due:
            self.save_checkpoint()

    def log(self, figures: dict[str, float], step: int) -> None:
        self.curves.log(figures, step)

    def log_episodes(self, episodes: Sequence[Episode]) -> None:
        recent = self.progress.episodes
        for episode in episodes:
            (step, score, length), info = episode, getattr(episode, "info", {})
            metrics = {"charts/episodic_return": score, "charts/episodic_length": length}
            self.log(metrics | {f"info/{key}": value for key, value in info.items()}, step)
            while self.unseen_keys:
                if (key := self.unseen_keys.pop()) not in info:
                    say(f"--log_info {key}: the first episode's last info has no such number.")
            recent.append([step, score])
            while recent[0][0] <= 0.9 * step:
                del recent[0]
        if episodes:
            average = np.mean([score for _, score in recent[-20:]])
            self.bar.set_postfix_str(f"return {average:,.1f}", refresh=False)

    def lap(self) -> float:
        before, self.clock = self.clock, time.perf_counter()
        self.progress.seconds += self.clock - before
        return self.clock - before

    def speed(self) -> float:
        return self.progress.steady_steps / max(self.progress.steady_seconds, 1e-9)

    def evaluate_if_due(self) -> None:
        every, evaluations = self.args.eval_every, self.progress.evaluations
        if every and self.steps // every > (evaluations[-1][0] if evaluations else 0) // every:
            self.evaluate()

    def evaluate(self) -> None:
        self.evaluator.evaluate()
        self.lap()

    def save_checkpoint(self) -> None:
        self.checkpoints.save()
        self.lap()

    def stop_if_asked(self) -> None:
        if STOP.number:
            with rewindable():  # which raises, and __exit__ saves
                pass

    def finish(self) -> dict[str, Any]:
        if self.result:
            return self.result
        progress = self.progress
        if not progress.evaluations or progress.evaluations[-1][0] != self.steps:
            self.save_checkpoint()  # an env may crash the process
            self.evaluate()
        self.save_checkpoint()
        self.curves.file.flush()
        scores = [score for step, score in progress.episodes if step > 0.9 * self.steps]
        scores = scores or [score for _, score in progress.episodes]
        result = {
            "steps": self.steps,
            "seconds": progress.seconds,
            "sps": self.speed(),
            "train_return": float(np.mean(scores)) if scores else None,
            "eval_return": progress.evaluations[-1][1],
            "eval_std": progress.evaluations[-1][2],
        }
        write_text(self.folder / "result.json", json.dumps(result, indent=2) + "\n")
        self.bar.total = self.steps
        self.bar.close()
        self.stop_if_asked()
        self.report(result)
        return result

    def report(self, result: dict[str, Any]) -> None:
        say(f"Evaluation return {result['eval_return']:,.1f} after {result['steps']:,} steps.")
        say(f"See the finished run with: tensorboard --logdir {shlex.quote(str(self.folder))}")


# The command line


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message} (see --help)")


def build_parser() -> Parser:
    """A flag for each field of Args. It gathers words, which `convert` turns into values."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(usage="%(prog)s [flags]", description=__doc__, formatter_class=layout)
    parser.allow_abbrev, parser.argument_default = False, argparse.SUPPRESS
    group: Any = parser
    defaults = asdict(Args())
    for setting in fields(Args):
        name, kind, default = setting.name, setting.type, defaults[setting.name]
        if setting.metadata.get("group"):
            group = parser.add_argument_group(setting.metadata["group"])
        shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
        shown = "unset" if shown in (None, "") else shown
        text = f"{setting.metadata.get('text', '')} (default: {shown})"
        options: dict[str, Any] = {"metavar": "X", "help": text.replace("%", "%%")}
        if kind is bool:
            options |= {"metavar": "True|False", "nargs": "?", "const": "true"}
            negation = {"action": "store_const", "const": "false", "help": argparse.SUPPRESS}
            group.add_argument(f"--no_{name}", dest=name, **negation)
        elif get_origin(kind) is tuple:
            options["nargs"] = "+"
        elif get_origin(kind) is Literal:
            options["metavar"] = "|".join(get_args(kind))
        aliases = ["--total_timesteps"] if name == "total_time_steps" else []
        group.add_argument(f"--{name}", *aliases, **options)
    return parser


def convert(text: Any, kind: Any, low: float, high: float) -> Any:
    """The value that a user's words mean. A ValueError says what was expected."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if str(text).lower() == "none" else convert(text, inner[0], low, high)
    if origin is tuple:
        words = re.split(r"[\s,]+", " ".join(text).strip("[](), "))
        return tuple(convert(word, inner[0], low, high) for word in words)
    if origin is Literal or kind is bool:
        truth = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
        choices = truth if kind is bool else {choice: choice for choice in inner}
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[text.lower()]
    if origin is dict:
        with suppress(ValueError):
            if isinstance(value := json.loads(text), dict):
                return value
        raise ValueError("""a JSON object, such as '{"size": 0.5, "noisy": false}'""")
    if kind in (int, float):
        with suppress(ValueError):
            if low <= (number := float(text)) <= high and kind(number) == number:
                return kind(number)
        raise ValueError(f"a {'whole ' * (kind is int)}number from {low:g} to {high:g}")
    return kind(text)


def read_setting(setting: Any, text: Any) -> Any:
    low, high = (setting.metadata.get(*end) for end in (("low", -1e15), ("high", 1e15)))
    text = re.sub(r"^ (?=-\.?\d)", "", text) if isinstance(text, str) else text
    try:
        return convert(text, setting.type, low, high)
    except ValueError as error:
        raise RunError(f"--{setting.name} must be {error}, not {text!r}") from None


def check_args(args: Args) -> None:
    """Settings that come from Python are read as if they had been typed."""
    for setting in (each for each in fields(args) if each.metadata):
        value, kind = getattr(args, setting.name), get_origin(setting.type) or setting.type
        if value is None and kind in (str, bool):
            setattr(args, setting.name, kind())
        elif kind is tuple:
            words = list(map(str, np.ravel(value)))
            setattr(args, setting.name, read_setting(setting, words) if words else ())
        elif not (kind is dict and isinstance(value, dict)):
            setattr(args, setting.name, read_setting(setting, str(value)))


def parse_args(argv: Sequence[str] | None = None) -> Args:
    words = sys.argv[1:] if argv is None else map(str, argv)
    words = [re.sub(r"(?<=^--)[\w-]+", lambda m: m[0].lower().replace("-", "_"), w) for w in words]
    words = [re.sub(r"^(?=-\.?\d)", " ", word) for word in words]  # argparse takes -1e3 for a flag
    given, unknown = build_parser().parse_known_args(words)
    settings = {setting.name: setting for setting in fields(Args)}
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].split("=")[0].lstrip("-"), settings, n=1)
        advice = f"did you mean --{nearest[0]}?" if nearest else "see --help"
        raise RunError(f"{unknown[0]} is not a flag: {advice}")
    values = {name: read_setting(settings[name], text) for name, text in vars(given).items()}
    if "env_id" in values and values["env_id"] not in gym.registry:
        by_lower_case = {env_id.lower(): env_id for env_id in gym.registry}
        values["env_id"] = by_lower_case.get(values["env_id"].lower(), values["env_id"])
    stored, typed = stored_flags(values)
    args = Args(**stored | values)
    vars(args)["typed"] = {*values, *typed}
    return args


def stored_flags(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """For --resume --run_dir: the run's own flags, and which of them were typed."""
    file = Path(values.get("run_dir", "")).expanduser() / "config.json"
    if not (values.get("resume") and values.get("run_dir") and file.exists()):
        return {}, []
    if (config := load(file)).get("algorithm") != ALGORITHM:  # which check_folder will say
        return {}, []
    names = config["args"].keys() & vars(Args()).keys() - {"overwrite"}
    stored = {name: config["args"][name] for name in names}
    stored = {name: tuple(x) if isinstance(x, list) else x for name, x in stored.items()}
    return stored, config.get("typed", [])


def main() -> None:
    try:
        train(parse_args())
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, RunError) or (isinstance(error, OSError) and not is_from_user(error)):
            sys.exit(f"error: {cause}")
        if is_out_of_memory(error) and not is_from_user(error):
            sys.exit(f"error: out of memory: lower the buffer's or the networks' size ({cause})")
        raise
    except KeyboardInterrupt:  # a shell loop stops only if its command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
