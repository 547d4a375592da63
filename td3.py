# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.1,<2", "numpy", "tensorboard", "tqdm"]
# ///
"""Twin Delayed DDPG (TD3, arXiv 1802.09477), and DDPG as a setting of it.

    python td3.py --env_id HalfCheetah-v4
    python td3.py --env_id Pendulum-v1 --num_critics 1 --policy_delay 1 --target_noise 0  # DDPG
    tensorboard --logdir runs

TD3 keeps its steps in a replay buffer. From random batches of them, two critics learn what an
action is worth, both from the warier of their targets, and a deterministic actor seeks the action
that the first critic likes best.

The file reads in this order:

    Settings    `Args`, with a line for each flag
    The method  `Agent`, and the losses, which `compute_loss` adds
    Experience  the `ReplayBuffer`, and the `Collector` that fills it
    The update  `Learner`, and `train`, which is the loop
    Options     batched simulators, normalisers and --n_step; then --her and --demos
    Harness     what it asks of this script, and below that line all that you may skip
"""

import argparse
import ast
import copy
import errno
import hashlib
import importlib.util
import inspect
import json
import math
import os
import random
import re
import shlex
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import Field, InitVar, asdict, dataclass, field, fields, replace
from functools import cache, partial
from itertools import accumulate, pairwise, product, zip_longest
from pathlib import Path
from types import FrameType, UnionType
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_origin

if __name__ == "__main__":  # Ctrl-C during the slow imports prints no traceback
    signal.signal(signal.SIGINT, signal.SIG_DFL)
with open(__file__, encoding="utf-8") as own_file:  # before them too, in case of an edit meanwhile
    SCRIPT = own_file.read()

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.tensorboard.summary import text as text_summary
from tqdm import tqdm

ALGORITHM = "td3"
SEAL = "f95ed57d60440394"  # the digest of this file's text, as it was released
IS_EDITED = hashlib.sha256(SCRIPT.replace(SEAL, "").encode()).hexdigest()[:16] != SEAL
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
State = dict[str, Any]  # what a file holds: arrays, numbers and text, in lists and dicts
Rows = np.ndarray | Tensor  # a batched simulator's stay on the device

# --- Settings -------------------------------------------------------------------------------------


def flag(
    default: Any, text: str, low: float = 0, high: float = 1e15, group: str = "", tuned: Any = None
) -> Any:
    """A setting with its help text and its range. `group` starts a new section of --help."""
    about = {"default": default, "tuned": tuned, "text": text, "group": group}
    return field(default=None, metadata=about | {"range": (low, high)})  # None means "not given"


@dataclass
class Args:
    env_id: str = flag("HalfCheetah-v4", "a Gymnasium id, or module:Name-v0", group="task")
    env_kwargs: dict[str, Any] = flag({}, "a JSON object for gym.make")
    seed: int = flag(1, "every random stream derives from it")
    total_time_steps: int = flag(1_000_000, "env steps, warm-up included", low=1)
    tuned: bool = flag(False, "take the defaults marked tuned, which learn sooner")

    num_critics: int = flag(2, "the smallest of their values is the target", 1, 100, group="TD3")
    policy_delay: int = flag(2, "updates of the critics for each of the actor and targets", low=1)
    target_noise: float = flag(0.2, "the std of the noise on the target's action")
    target_noise_clip: float = flag(0.5, "the most of that noise")
    exploration_noise: tuple[float, ...] = flag(
        (0.1,), "a schedule of the noise's std in training", tuned=(0.3, 0.1)
    )
    noise: Literal["gaussian", "ou"] = flag("gaussian", "ou keeps 85% of the last step's noise")
    pre_tanh_reg: float = flag(0.0, "a penalty on the squared action, before tanh", tuned=1e-4)

    num_envs: int = flag(1, "envs that run side by side", low=1, high=1e5, group="experience")
    buffer_size: int = flag(1_000_000, "the latest steps that are kept", low=1)
    learning_starts: int = flag(5000, "warm-up steps, with random actions", tuned=2000)
    norm_obs: bool = flag(False, "standardise observations by the moments of the warm-up")
    update_norm_obs: bool = flag(False, "standardise observations by moving moments", tuned=True)
    norm_reward: bool = flag(False, "divide rewards by the discounted return's std", tuned=True)

    gamma: float = flag(0.99, "the discount", high=1, group="update")
    n_step: int = flag(1, "rewards in a target, before the value", low=1, high=100, tuned=2)
    tau: float = flag(0.005, "how far an update moves a target to its network", high=1, tuned=0.02)
    batch_size: int = flag(256, "samples in one update", low=1, high=1e6, tuned=128)
    updates_per_step: float = flag(1.0, "updates for each env step, of all envs together", low=1e-9)
    train_every: int = flag(1, "env steps between bursts of updates", low=1)
    learning_rate: float = flag(3e-4, "Adam's step size", tuned=2e-3)
    actor_lr: float | None = flag(None, "the actor's own rate")
    critic_lr: float | None = flag(None, "the critics' own rate")
    lr_schedule: tuple[float, ...] = flag((1.0,), "factors on the rates", tuned=(1.0, 1.0, 0.1))
    actor_grad_norm: float | None = flag(None, "longer gradients are scaled to it", low=1e-9)
    critic_grad_norm: float | None = flag(None, "the same for the critics", low=1e-9)

    hidden_sizes: tuple[int, ...] = flag(
        (256, 256), "the actor's layers", low=1, high=1e4, group="networks", tuned=(128, 128)
    )
    critic_sizes: tuple[int, ...] = flag(
        (256, 256), "the critics' layers", low=1, high=1e4, tuned=(128, 128)
    )
    activation: Literal["tanh", "relu", "elu", "silu"] = flag("relu", "after each hidden layer")
    layer_norm: bool = flag(False, "normalise the critics' hidden layers", tuned=True)
    actor_obs: tuple[str, ...] = flag((), "the keys of a Dict observation that the actor sees")
    init_from: str = flag("", "start from the weights of this run folder or policy file")

    her: Literal["none", "future", "final"] = flag(
        "none", "relabel samples with a goal that was achieved later", group="hindsight"
    )
    her_ratio: float = flag(0.8, "the share of samples that is relabelled", high=1)
    her_success_score: float | None = flag(None, "better episodes keep their goal", low=-1e15)
    goals_from_demos: bool = flag(False, "train toward the last states of the demonstrations")

    demos: str = flag("", "a Minari dataset's id or folder", group="demonstrations")
    demo_batch_size: int = flag(32, "samples of it that join each batch", low=1, high=1e6)
    rl_weight: float = flag(0.001, "with --demos: the weight of the actor's usual loss")
    bc_weight: float = flag(1.0, "with --demos: the weight of its distance to their actions")
    q_filter: bool = flag(True, "count only actions that the critic prefers to the actor's")

    eval_every: int = flag(10_000, "steps between evaluations; 0: at the end", group="evaluation")
    eval_episodes: int = flag(10, "episodes in one evaluation", low=1)
    keep_policies: bool = flag(False, "keep the policy of every evaluation")
    reward_stop: float | None = flag(None, "stop when two evaluations in a row reach it", low=-1e15)
    log_info: tuple[str, ...] = flag((), "keys of `info` to log as episodes end")

    exp_name: str = flag(Path(__file__).stem, "starts the folder's name", group="run folder")
    run_dir: str = flag("", "a folder in place of runs/<env>/<name>-<hash>/seed_<n>")
    resume: bool = flag(False, "continue the run in the folder, or start it")
    overwrite: bool = flag(False, "replace the run in the folder")
    checkpoint_secs: float = flag(300.0, "seconds between checkpoints; 0 saves none")
    track: bool = flag(False, "mirror the curves to Weights & Biases")

    cuda: bool = flag(True, "keep the buffer and update on the GPU, if any", group="machine")
    cuda_graphs: bool = flag(not IS_EDITED, "record the GPU's work once, and replay it")
    tf32: bool = flag(False, "on a GPU, multiply faster, with 10 bits of mantissa")
    compile: bool = flag(False, "run torch.compile on the loss; it needs a C++ compiler")
    torch_deterministic: bool = flag(True, "on a GPU, use only repeatable kernels")
    torch_threads: int | None = flag(None, "unset: one for each core, up to 4", low=1, high=1024)

    typed: InitVar[list[str] | None] = None  # the names of the settings that the user gave

    def __post_init__(self, typed: list[str] | None) -> None:
        self.typed = read_settings(self, typed)  # type: ignore[attr-defined]


# --- The method -----------------------------------------------------------------------------------


def mlp(
    sizes: Sequence[int],
    activation: str,
    linear: Callable[[int, int], nn.Module] = nn.Linear,
    layer_norm: bool = False,
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
        layers.append(nn.ReLU(inplace=True) if activation == "relu" else ACTIVATIONS[activation]())
    return nn.Sequential(*layers, linear(sizes[-2], sizes[-1]))


class StackedLinear(nn.Module):
    """One linear layer of each of several critics, computed in one product."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear starts
        self.weight = nn.Parameter(torch.empty(count, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:  # [critics, samples, inputs]
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if len(x) < len(weight):  # only the first are asked
            weight, bias = weight[: len(x)], bias[: len(x)]
        if weight.shape[-1] == 1:  # for one output, this takes half the time of a matrix product
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.baddbmm(bias, x, weight)


class Agent(nn.Module):
    """The networks. Training, evaluation and export follow any edit here."""

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        obs_size, action_size = env.obs_size, env.action_size
        critic = partial(mlp, activation=args.activation, layer_norm=args.layer_norm)
        twins = partial(StackedLinear, args.num_critics)
        view = ActorView(args, env)  # all of an observation, without --actor_obs
        self.actor = mlp([view.size, *args.hidden_sizes, action_size], args.activation)
        self.actor = view.before(self.actor)
        self.critics = critic([obs_size + action_size, *args.critic_sizes, 1], linear=twins)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.obs_moments, self.return_moments = choose_moments(args, obs_size)

    def action(self, obs: Tensor, target: bool = False) -> tuple[Tensor, Tensor]:
        """The actor's or its target's, after tanh and before it, at normalised observations."""
        pre_tanh = (self.target_actor if target else self.actor)(obs)
        return pre_tanh.tanh(), pre_tanh

    def act(self, raw_obs: Tensor, noise: Tensor) -> Tensor:
        """With exploration noise [samples, actions]. Evaluation passes zeros."""
        action, _ = self.action(self.obs_moments(raw_obs))
        return (action + noise).clamp(-1, 1)


def smooth(args: Args, action: Tensor) -> Tensor:
    """A nearby action, so that the target cannot rest on a narrow peak of the critics."""
    noise = args.target_noise * torch.randn_like(action)
    return (action + noise.clamp(-args.target_noise_clip, args.target_noise_clip)).clamp(-1, 1)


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
    """Each Q(s, a) moves toward r + gamma * the smallest target Q. The Qs are returned too."""
    with torch.no_grad():
        next_action, _ = agent.action(batch.next_obs, target=True)
        next_action = smooth(args, next_action)
        next_q = q_values(agent.target_critics, batch.next_obs, next_action, args.num_critics)
        target = batch.reward + args.gamma * (1 - batch.terminated) * next_q.amin(0)
    q = q_values(agent.critics, batch.obs, batch.action, args.num_critics)
    return mse_loss(q, target.expand_as(q)), q


def actor_loss(agent: Agent, obs: Tensor, action: Tensor) -> Tensor:
    """The actor raises the first critic's value of its action."""
    with frozen(agent.critics) as critics:
        return -q_values(critics, obs, action, 1).mean()


def compute_loss(
    args: Args, agent: Agent, batch: Transitions, with_actor: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of the losses, each of which reaches only its own network, and metrics to log."""
    q_loss, q = critic_loss(args, agent, batch)
    metrics = {"losses/qf_loss": q_loss, "losses/qf1_values": q[0]}
    if not with_actor:
        return q_loss, metrics

    action, pre_tanh = agent.action(batch.obs)
    policy_loss = actor_loss(agent, batch.obs, action)
    if args.pre_tanh_reg:  # where tanh is flat, the critic's gradient cannot bring an action back
        policy_loss = policy_loss + args.pre_tanh_reg * pre_tanh.square().mean()
    if args.demos:
        policy_loss, cloning = add_cloning(args, agent, batch, action, policy_loss)
        metrics |= cloning
    return q_loss + policy_loss, metrics | {"losses/actor_loss": policy_loss}


class Moments(nn.Module):
    """A running mean and standard deviation. Calling it standardises and clips."""

    def __init__(self, size: int, clip: float = math.inf, floor: float = 0.0) -> None:
        super().__init__()
        self.clip, self.floor = clip, floor
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(size, dtype=torch.float64))
        self.var = nn.Buffer(torch.ones(size, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        if self.floor:
            return self.var.sqrt().clamp(min=self.floor)
        return torch.where(self.var < 1e-14, 1, self.var.sqrt())  # constants stay unscaled

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean.float()).div_(self.std.float()).clamp_(-self.clip, self.clip)

    def is_wild(self, rows: Tensor) -> Tensor:
        """Where a simulator has diverged: rare numbers, a thousand times as far out as is usual."""
        distance = (rows - self.mean).abs()
        others = (self.count + 10 * len(rows)).clamp(max=100)  # so that few rows can hold a rarity
        usual = (distance.sqrt().sum(0) / (len(rows) + others)) ** 2  # which one hardly moves
        usual = usual.maximum(self.std)
        return distance > 1000 * usual.clamp(min=usual.mean().clamp(min=1))  # for inputs at rest

    def merge(self, samples: Rows) -> None:
        rows = send(samples, self.mean.device).reshape(-1, len(self.mean)).double()
        rows = torch.where(self.is_wild(rows), self.mean, rows)
        mean = rows.mean(0)
        self.merge_moments(len(rows), mean, rows.sub_(mean).square_().mean(0))

    def merge_moments(self, count: int, mean: Tensor, var: Tensor) -> None:
        self.count.add_(count)
        share, shift = count / self.count, mean - self.mean
        self.mean.add_(share * shift)
        self.var.copy_((1 - share) * (self.var + share * shift**2) + share * var)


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


# --- Experience -----------------------------------------------------------------------------------


def side_by_side(*columns: Rows) -> Tensor:
    """One row for each env, on the device of the first column."""
    if isinstance(columns[0], Tensor):
        return torch.column_stack([send(column, columns[0].device) for column in columns])
    return torch.from_numpy(np.column_stack(columns))


class ReplayBuffer:
    """The latest transitions as float32 rows, in the order of their steps and then of the envs."""

    extra_columns = 0

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        self.widths = [2 * env.obs_size, env.action_size, 1, 1]
        self.rows = allocate_rows(args, sum(self.widths) + self.extra_columns, device)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *columns: Rows, is_real: np.ndarray | None = None) -> None:
        """One step of every env, in the order of Transitions' fields."""
        rows = side_by_side(*columns).float()
        rows = rows if is_real is None else select(rows, is_real)
        self.write(self.added, rows)
        self.added += len(rows)

    def write(self, number: int, rows: Tensor) -> None:
        """From the place of the row that was added as `number`, round the end if need be."""
        start = number % len(self.rows)
        room = len(self.rows) - start
        if len(rows) > room:
            self.write(0, rows[room:])
            rows = rows[:room]
        self.rows[start : start + len(rows)].copy_(rows, non_blocking=True)

    def end_episode(self, index: int, length: int, score: float) -> None:
        """The latest step of env `index` has ended its episode. Only options need to know."""

    def sample(self, count: int) -> Tensor:
        indices = torch.randint(len(self), (count,), device=self.rows.device)
        return self.rows.index_select(0, indices)

    def unpack(self, rows: Tensor, normalise: Callable[[Tensor], Tensor]) -> Transitions:
        both_obs, action, reward, terminated = rows.split(self.widths, -1)
        obs, next_obs = normalise(both_obs.view(len(rows), 2, -1)).unbind(1)
        return Transitions(obs, next_obs, action, reward[:, 0], terminated[:, 0])

    def state_dict(self) -> State:
        """In pieces of 64 MB, as arrays: torch would save the whole of a tensor's storage."""
        pieces = self.rows[: len(self)].split(math.ceil(2**24 / self.rows.shape[1]))
        return {"added": self.added, "pieces": [to_numpy(piece) for piece in pieces]}

    def load_state_dict(self, state: State) -> None:
        self.added, start = state["added"], 0
        while state["pieces"]:  # each piece is freed as it moves, so nothing is held twice
            piece = torch.as_tensor(state["pieces"].pop(0))
            self.rows[start : start + len(piece)] = piece
            start += len(piece)


class Steps(NamedTuple):
    """One step of every env, as arrays [envs, ...]."""

    is_real: np.ndarray  # False for an env of a batch that only reset in this step
    obs: Rows
    actions: Rows
    next_obs: Rows
    rewards: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray  # terminated, or cut by a time limit


class Collector:
    """Steps the envs. That costs far less than an update, so they stay in this process."""

    device = torch.device("cpu")  # of the noise

    def __init__(
        self, args: Args, run: "Run", agent: Agent, buffer: ReplayBuffer, envs: list["TrainingEnv"]
    ) -> None:
        self.args, self.buffer, self.envs = args, buffer, envs
        self.policy, self.queue = LivePolicy(run, agent), QueuedActions(run.device)
        self.shape = args.num_envs, buffer.widths[1]  # of a step's actions
        self.noise = torch.zeros(self.shape)

    def draw_noise(self) -> Tensor:
        args = self.args
        std = interpolate(args.exploration_noise, self.buffer.added / args.total_time_steps)
        noise = std * torch.randn(self.shape, device=self.device)
        if args.noise == "ou":  # Ornstein-Uhlenbeck with theta 0.15, anew in each episode
            noise += 0.85 * self.noise * torch.tensor([[env.length > 0] for env in self.envs])
        self.noise = noise
        return noise

    def draw_actions(self) -> Tensor:
        return 2 * torch.rand(self.shape, device=self.device) - 1

    def queue_actions(self) -> None:
        """Have the agent choose the next step's actions, if it has not yet."""
        if self.envs and self.queue.actions is None:
            obs = torch.from_numpy(np.array([env.obs for env in self.envs]))
            self.queue.put(self.policy(obs, self.draw_noise()))

    def step(self, warm_up: bool) -> tuple[Steps, list["Episode"]]:
        """Step every env. It returns the steps to store, and the episodes that ended."""
        if not warm_up:
            self.queue_actions()
        actions = self.draw_actions().numpy() if warm_up else self.queue.fetch()
        obs, outcomes, episodes = np.array([env.obs for env in self.envs]), [], []
        for env, action in zip(self.envs, actions, strict=True):
            next_obs, reward, terminated, ended, info = env.step(action)
            outcomes.append((next_obs, reward, terminated, ended))
            if ended:
                episodes.append(env.next_episode())
        columns = [np.array(column) for column in zip(*outcomes, strict=True)]
        return Steps(np.ones(len(obs), bool), obs, actions, *columns), episodes

    def store(self, steps: Steps, episodes: list["Episode"]) -> None:
        self.buffer.add(steps.obs, steps.next_obs, steps.actions, steps.rewards, steps.terminated)
        for index, episode in zip(np.flatnonzero(steps.ended).tolist(), episodes, strict=True):
            self.buffer.end_episode(index, episode.length, episode.score)

    def state_dict(self) -> State:
        envs = [env.state_dict() for env in self.envs]
        return {"envs": envs, "queued": self.queue.actions, "noise": self.noise}

    def load_state_dict(self, state: State) -> None:
        self.noise = state["noise"]
        self.queue.actions = state.get("queued")
        for env, saved in zip(self.envs, state["envs"], strict=True):
            if not env.load_state_dict(saved):  # an episode that cannot be replayed has ended
                self.buffer.end_episode(env.index, saved["length"], -math.inf)
                self.queue.actions = None


# --- The update -----------------------------------------------------------------------------------


def updates_due(args: Args, steps: int) -> int:
    """How many updates a run has made by this step. Counting from the start keeps any ratio."""
    bursts = max(steps - args.learning_starts, 0) // args.train_every
    return int(bursts * args.train_every * args.updates_per_step + 1e-6)


class Learner:
    """Improves the agent on batches from the buffer."""

    def __init__(
        self, args: Args, run: "Run", agent: Agent, buffer: ReplayBuffer, demos: ReplayBuffer | None
    ) -> None:
        self.args, self.agent, self.buffer, self.demos = args, agent, buffer, demos
        critics = list(agent.critics.parameters())
        adam = partial(torch.optim.Adam, fused=True)
        self.optimizer = make_optimizer(args, adam, [critics, parameters_but(agent, critics)])
        given = args.critic_lr, args.actor_lr
        self.rates = [args.learning_rate if rate is None else rate for rate in given]
        self.followed = [*agent.actor.parameters(), *critics]
        self.targets = [*agent.target_actor.parameters(), *agent.target_critics.parameters()]
        self.move_targets = get_ema_multi_avg_fn(1 - args.tau)
        steps = [partial(self.gradient_step, with_actor) for with_actor in (False, True)]
        # Only the latest metrics are kept, unless an edit keeps more.
        self.steps = [as_graph(run, self, step, copies=IS_EDITED) for step in steps]
        self.compute_loss = compiled(run, compute_loss)
        self.factor = math.nan  # on the rates, as they were last set
        self.latest: dict[str, Tensor] = {}

    def gradient_step(self, with_actor: bool, rows: Tensor) -> dict[str, Tensor]:
        args, agent = self.args, self.agent
        batch = self.buffer.unpack(rows, agent.obs_moments)
        if agent.return_moments:  # --norm_reward
            batch = batch._replace(reward=batch.reward / agent.return_moments.std.float())
        loss, metrics = self.compute_loss(args, agent, batch, with_actor)
        self.optimizer.zero_grad()
        loss.backward()  # once, before anything steps
        self.descend()
        if with_actor:
            self.move_targets(self.targets, self.followed, None)
        return {tag: x.detach() for tag, x in (metrics | {"losses/total": loss}).items()}

    def descend(self) -> None:
        """A step of Adam for each parameter that has a gradient."""
        limits = self.args.critic_grad_norm, self.args.actor_grad_norm
        for group, limit in zip(self.optimizer.param_groups, limits, strict=False):
            if limit is not None:
                clip_grad_norm_(group["params"], limit, foreach=True)
        self.optimizer.step()

    def update(self, before: int, after: int) -> dict[str, float]:
        """Make the updates that fall due between two steps. Now and then, report on them."""
        args = self.args
        factor = interpolate(args.lr_schedule, before / args.total_time_steps)
        if factor != self.factor:
            self.factor = factor
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"].fill_(rate * factor)
        for count in range(updates_due(args, before), updates_due(args, after)):
            rows = self.buffer.sample(args.batch_size)
            if self.demos:
                rows = torch.cat([rows, self.demos.sample(args.demo_batch_size)])
            with_actor = (count + 1) % args.policy_delay == 0
            self.latest |= self.steps[with_actor](rows)
        if not self.latest:
            return {}
        loss, period = self.latest["losses/total"], max(100, 10 * args.num_envs)
        has_diverged = loss.is_cpu and not math.isfinite(loss)  # to ask a GPU would be a wait
        if after // period == before // period and not has_diverged:
            return {}
        return summarise([self.latest]) | {"charts/learning_rate": self.rates[1] * factor}

    def state_dict(self) -> State:
        return {"optimizer": self.optimizer.state_dict(), "latest": self.latest}

    def load_state_dict(self, state: State) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.latest = state["latest"]


def train(args: Args) -> State:
    """Train to the end of the budget, and return what result.json holds."""
    args = replace(args)  # checks any setting that was changed after Args(...)
    with ExitStack() as cleanup:
        run = Run(args, cleanup, set_up_torch(args, cleanup))
        share_cores(cleanup)
        speed_up_products(args, run)
        agent = Agent(args, run.env).to(run.device)
        load_initial_weights(args, run, agent)
        buffer = choose_buffer(args)(args, run.env, run.device)
        demos = load_demos(args, run.env, buffer) if args.demos else None
        collector = choose_collector(args, run, agent, buffer, demos)
        normalisers = Normalisers(args, agent, buffer, demos)
        learner = Learner(args, run, agent, buffer, demos)
        parts = {"buffer": buffer, "collector": collector, "normalisers": normalisers}
        run.start(agent=agent, learner=learner, **parts)

        while run.continues(args.num_envs):
            warm_up = run.steps < args.learning_starts
            steps, episodes = collector.step(warm_up)
            with run.changing():  # a stop waits for the end of this block
                steps = normalisers.tame(steps)
                collector.store(steps, episodes)
                normalisers.update(steps, warm_up)
                if run.device.type == "cuda" and not warm_up:
                    collector.queue_actions()  # first, so that the envs step while the GPU updates
                metrics = learner.update(run.steps, run.steps + args.num_envs)
                run.advance(args.num_envs, steps.obs, episodes, metrics, warm_up)
        return run.finish()


# --- Options --------------------------------------------------------------------------------------


def choose_buffer(args: Args) -> type[ReplayBuffer]:
    if args.her != "none":
        return HindsightBuffer
    return NStepBuffer if args.n_step > 1 else ReplayBuffer


def choose_collector(
    args: Args, run: "Run", agent: Agent, buffer: ReplayBuffer, demos: ReplayBuffer | None
) -> Collector:
    if run.env.is_batched:
        return BatchCollector(args, run, agent, buffer)
    return Collector(args, run, agent, buffer, open_envs(args, run.cleanup, demos))


class BatchCollector(Collector):
    """For a batched simulator, whose observations reach the buffer without leaving the device."""

    def __init__(self, args: Args, run: "Run", agent: Agent, buffer: ReplayBuffer) -> None:
        super().__init__(args, run, agent, buffer, [])
        self.device, self.batch = run.device, open_batch(args, run)

    def step(self, warm_up: bool) -> tuple[Steps, list["Episode"]]:
        batch = self.batch
        batch.step(self.draw_actions() if warm_up else self.policy(batch.obs, self.draw_noise()))
        (*columns, info), episodes = batch.fetch()
        return Steps(*(column[0] for column in columns)), episodes

    def store(self, steps: Steps, episodes: list["Episode"]) -> None:
        columns = steps.obs, steps.next_obs, steps.actions, steps.rewards, steps.terminated
        self.buffer.add(*columns, is_real=steps.is_real)
        for index in np.flatnonzero(steps.ended).tolist():
            self.buffer.end_episode(index, 0, 0.0)

    def state_dict(self) -> State:
        return self.batch.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.batch.load_state_dict(state)
        for index in range(self.args.num_envs):
            self.buffer.end_episode(index, 0, 0.0)


class ActorView(nn.Module):
    """--actor_obs: takes the columns that the actor may see from flat observations."""

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        spaces = env.obs_space.spaces if isinstance(env.obs_space, gym.spaces.Dict) else {}
        keys = args.actor_obs or env.env.metadata.get("actor_obs", ())
        if unknown := [key for key in keys if key not in spaces]:
            raise RunError(f"--actor_obs {unknown[0]}: the observation's keys are {list(spaces)}")
        owners = np.repeat(list(spaces), [gym.spaces.flatdim(x) for x in spaces.values()])
        columns = [i for key in dict.fromkeys(keys) for i in np.flatnonzero(owners == key)]
        self.sizes = {key: gym.spaces.flatdim(spaces[key]) for key in keys}
        self.size = len(columns) or env.obs_size
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        return obs.index_select(-1, self.columns)

    def before(self, actor: nn.Module) -> Any:
        return nn.Sequential(self, actor) if self.sizes else actor


def choose_moments(args: Args, obs_size: int) -> tuple["Moments", "Moments | None"]:
    """Of the observations, and with --norm_reward of the discounted return."""
    obs_moments = Moments(obs_size)
    if args.update_norm_obs or args.her != "none":  # moments that keep moving
        obs_moments = Moments(obs_size, clip=5.0, floor=0.01)
    return obs_moments, Moments(1) if args.norm_reward else None


class Normalisers:
    """--norm_obs, --update_norm_obs, --norm_reward and --her: moves the agent's moments."""

    def __init__(
        self, args: Args, agent: Agent, buffer: ReplayBuffer, demos: ReplayBuffer | None
    ) -> None:
        self.args, self.agent = args, agent
        self.goals = buffer.goals if isinstance(buffer, HindsightBuffer) else None
        self.returns = np.zeros(args.num_envs)  # discounted, of each env's episode so far
        self.unmerged: list[Tensor] = []  # rows of an observation and a return
        self.count = 0  # of those rows
        self.largest: State = {}  # the largest observation and reward so far, at least 100
        self.say_once = cache(say)
        if self.goals and demos and not args.init_from:
            shown = to_numpy(demos.rows[:, : len(agent.obs_moments.mean)])
            agent.obs_moments.merge(self.goals.with_achieved(shown))

    def tame(self, steps: Steps) -> Steps:
        """A diverged simulator's numbers become 0. In the buffer, one would swamp an update."""
        for name in "obs", "next_obs", "rewards":
            values = getattr(steps, name)
            if name not in self.largest:
                self.largest[name] = abs(values).max() + 100
            sizes, largest = abs(values), self.largest[name]
            if isinstance(values, Tensor) or sizes.max() > largest:  # to ask a GPU would be a wait
                is_usual = sizes <= 1000 * largest
                self.largest[name] = (sizes * is_usual).max().clip(min=largest)
                steps = steps._replace(**{name: values * is_usual})
                if name == "rewards" and not is_usual.all():
                    self.say_once("A reward over 1,000 times any before it is learned as 0.")
        return steps

    def update(self, steps: Steps, warm_up: bool) -> None:
        args, agent = self.args, self.agent
        moves_obs = args.update_norm_obs or (warm_up and args.norm_obs and not args.init_from)
        if self.goals:
            agent.obs_moments.merge(self.goals.with_achieved(np.asarray(steps.obs)))
            moves_obs = False
        if not (moves_obs or args.norm_reward):
            return
        returns = args.gamma * self.returns + steps.rewards
        self.returns = np.where(steps.ended, 0, returns)
        self.unmerged.append(select(side_by_side(steps.obs, returns), steps.is_real))
        self.count += len(self.unmerged[-1])
        if self.count >= (1 if warm_up else 100):  # which costs less than at every step
            seen = torch.cat([send(rows, self.unmerged[-1].device) for rows in self.unmerged])
            self.unmerged, self.count = [], 0
            if moves_obs:
                agent.obs_moments.merge(seen[:, :-1])
            if agent.return_moments:
                agent.return_moments.merge(seen[:, -1])

    def state_dict(self) -> State:
        largest = {name: float(size) for name, size in self.largest.items()}
        return {"returns": self.returns, "unmerged": self.unmerged, "largest": largest}

    def load_state_dict(self, state: State) -> None:
        self.returns, self.largest = np.asarray(state["returns"]), state.get("largest", {})
        self.unmerged = [torch.atleast_2d(rows) for rows in state["unmerged"]]
        self.count = sum(map(len, self.unmerged))


class NStepBuffer(ReplayBuffer):
    """--n_step: a row takes in the later steps of its episode as they come, up to n in all.

    After k steps it holds their discounted rewards and the last observation. Its `terminated` is
    1 - gamma^(k-1) * (1 - terminated), so the plain target discounts the value by gamma^k.
    """

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        super().__init__(args, env, device)
        self.gamma, self.obs_size = args.gamma, env.obs_size
        steps = min(args.n_step, len(self.rows) // args.num_envs)
        self.lengths = np.zeros(args.num_envs, int)  # of each env's episode so far
        # The steps whose rows may still grow, newest first: each one's number, rows and is_real.
        self.latest: deque[tuple[int, Tensor, np.ndarray]] = deque(maxlen=steps - 1)
        self.every_env = np.ones(args.num_envs, bool)

    def add(self, *columns: Rows, is_real: np.ndarray | None = None) -> None:
        is_real = self.every_env if is_real is None else is_real
        steps, envs = side_by_side(*columns), len(is_real)
        for step in steps.split(envs) if len(steps) > envs else [steps]:  # --demos adds many
            for age, (number, rows, was_real) in enumerate(self.latest, 1):
                if self.lengths.max() >= age:
                    self.grow(rows, step, age)
                    self.write(number, select(rows, was_real))
            rows = step.float()
            self.latest.appendleft((self.added, rows, is_real))
            self.write(self.added, select(rows, is_real))
            self.added += int(is_real.sum())
            self.lengths += is_real

    def grow(self, rows: Any, new: Any, age: int) -> None:
        """Take a new step into those rows, of `age` steps before, that are of its episode."""
        grows: Any = self.lengths[:, None] >= age
        if rows.is_cpu:  # where each of NumPy's calls takes a quarter of the time
            rows, new = rows.numpy(), new.numpy()
        else:
            grows = send(grows, rows.device)
        next_obs, weight = slice(self.obs_size, 2 * self.obs_size), self.gamma**age
        rows[:, next_obs] = grows * new[:, next_obs] + ~grows * rows[:, next_obs]
        rows[:, -2:-1] += grows * (weight * new[:, -2:-1])
        rows[:, -1:] = grows * (1 - weight * (1 - new[:, -1:])) + ~grows * rows[:, -1:]

    def end_episode(self, index: int, length: int, score: float) -> None:
        self.lengths[index] = 0

    def state_dict(self) -> State:
        return super().state_dict() | {"lengths": self.lengths}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.lengths, envs = np.asarray(state["lengths"]), len(self.lengths)
        for age in range(1, (self.latest.maxlen or 0) + 1):
            number = self.added - age * envs
            rows = self.rows[number % len(self.rows) :][:envs].to("cpu", copy=True)
            self.latest.append((number, rows, self.every_env))


# --- Hindsight and demonstrations -----------------------------------------------------------------


class Goals:
    """Where an env's goals are in a flat observation, and what it makes of other goals."""

    def __init__(self, env: "Env") -> None:
        spaces: State = env.obs_space.spaces if isinstance(env.obs_space, gym.spaces.Dict) else {}
        goals = spaces.get("achieved_goal"), spaces.get("desired_goal")
        shapes = [goal.shape for goal in goals if isinstance(goal, Box | MultiBinary)]
        has_goals = len(shapes) == 2 and shapes[0] == shapes[1]
        if not (has_goals and env.env.has_wrapper_attr("compute_reward")):
            raise RunError(
                "--her needs an env with compute_reward, and with achieved_goal and desired_goal "
                "arrays of one shape in its observations, such as gymnasium_robotics:FetchReach-v4"
            )
        edges = pairwise([0, *accumulate(map(gym.spaces.flatdim, spaces.values()))])
        places = {key: slice(*edge) for key, edge in zip(spaces, edges, strict=True)}
        self.achieved, self.desired = places["achieved_goal"], places["desired_goal"]
        self.space = spaces["desired_goal"]

        obs, rewards = self.try_steps(env)
        trial = self.split(self.with_achieved(obs))
        self.reward, self.terminated = batched(env, "compute_reward", *trial), None
        if env.env.has_wrapper_attr("compute_terminated"):
            self.terminated = batched(env, "compute_terminated", *trial)
        if not np.allclose(self.reward(*self.split(obs)), rewards, atol=1e-4):
            raise RunError(
                "--her needs compute_reward to give the rewards that the env's steps do, from the "
                "two goals alone: a term that depends on the action or on `info` would be lost"
            )

    def try_steps(self, env: "Env") -> tuple[np.ndarray, list[float]]:
        """The observations and rewards of some first steps."""
        owner = next(layer for layer in env.layers if "compute_reward" in dir(layer))
        own_step, own_outcomes = owner.step, []

        def watched_step(action: np.ndarray) -> object:
            outcome = own_step(action)
            own_outcomes.append(copy.deepcopy(outcome[0]))
            return outcome

        seen, rewards, rng = [], [], np.random.default_rng(0)
        owner.step = watched_step
        for seed in range(8):
            env.reset(seed)
            obs, reward, *_ = env.step(rng.uniform(-1, 1, env.action_size))
            seen.append(obs)
            rewards.append(reward)
            own = own_outcomes[-1]
            if isinstance(own, dict) and "achieved_goal" in own:
                if not np.allclose(np.ravel(own["achieved_goal"]), obs[self.achieved], atol=1e-5):
                    raise RunError(
                        "--her: a wrapper changes the goals, and compute_reward is inside it"
                    )
        del owner.step
        return np.array(seen), rewards

    def split(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The achieved and desired goals of flat observations, as the env has them."""
        goals = np.array([obs[:, self.achieved], obs[:, self.desired]], self.space.dtype)
        achieved, desired = goals.reshape(2, len(obs), *self.space.shape)
        return achieved, desired

    def with_achieved(self, obs: np.ndarray) -> np.ndarray:
        """Each row twice: as if its achieved goal had been desired, and as it is."""
        both = np.concatenate([obs, obs])
        both[: len(obs), self.desired] = obs[:, self.achieved]
        return both

    def ended_otherwise(self, next_obs: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """Where a real termination was not the real goal's doing, such as a fall."""
        otherwise = terminated > 0
        if otherwise.any() and self.terminated:
            otherwise[terminated > 0] = self.terminated(*self.split(next_obs[otherwise])) == 0
        return otherwise


GoalFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]


def batched(env: "Env", name: str, achieved: np.ndarray, desired: np.ndarray) -> GoalFunction:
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

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        super().__init__(args, env, device)
        self.args, self.goals, self.obs_size = args, Goals(env), env.obs_size
        self.last_goals = np.empty(0)  # where each demonstration ended, if it holds those
        self.say_once = cache(say)

    def add(self, *columns: Rows, is_real: np.ndarray | None = None) -> None:
        super().add(*columns, np.full(len(columns[0]), np.inf))

    def end_episode(self, index: int, length: int, score: float) -> None:
        envs, enough = self.args.num_envs, self.args.her_success_score
        steps_left = torch.arange(min(length, len(self.rows) // envs), device=self.rows.device)
        indices = (self.added - envs * (steps_left + 1) + index) % len(self.rows)
        self.rows[indices, -1] = -1 if enough is not None and score > enough else steps_left.float()
        if length:
            self.check_last_step(to_numpy(self.rows[indices[0]]))

    def check_last_step(self, row: np.ndarray) -> None:
        *_, reward, terminated, _ = row
        if terminated and not self.goals.terminated:
            self.say_once(
                "This env terminates, and has no compute_terminated. If success ends an episode, "
                "add one: without it, --her leaves relabelled successes not terminal."
            )
        computed = self.goals.reward(*self.goals.split(row[None, self.obs_size :]))
        if not np.allclose(computed, reward, 1e-4, 1e-4):
            self.say_once("A step's reward is not compute_reward's, so --her relabels with others.")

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


class DemonstratedGoals(gym.Wrapper):
    """--goals_from_demos: each episode's goal is where one of the demonstrations ended."""

    def __init__(self, env: gym.Env, choices: np.ndarray) -> None:
        super().__init__(env)
        self.choices = choices

    def reset(
        self, *, seed: int | None = None, options: State | None = None
    ) -> tuple[State, State]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.goal = np.random.default_rng([seed or 0, 1]).choice(self.choices)
        return obs | {"desired_goal": self.goal}, info

    def step(self, action: np.ndarray) -> tuple[State, float, bool, bool, State]:
        obs, _, terminated, truncated, info = self.env.step(action)
        achieved, cannot_go_on = obs["achieved_goal"], terminated or truncated
        reward = self.get_wrapper_attr("compute_reward")(achieved, self.goal, info)
        if self.has_wrapper_attr("compute_terminated"):
            ends = self.get_wrapper_attr("compute_terminated")
            otherwise = terminated and not ends(achieved, obs["desired_goal"], info)
            terminated = otherwise or ends(achieved, self.goal, info)
        return obs | {"desired_goal": self.goal}, reward, terminated, cannot_go_on, info


MINARI = '"minari[hdf5]" pillow'  # what pip needs to read a dataset


def find_demos(args: Args) -> Path:
    path = Path(args.demos).expanduser()
    if not path.exists():
        path = import_extra("minari", MINARI).storage.get_dataset_path(args.demos)
    path = path / "data" if (path / "data").is_dir() else path
    if not (path / "metadata.json").is_file():
        raise RunError(f"--demos {args.demos} is neither the id nor the folder of a Minari dataset")
    return path


def digest_demos(args: Args) -> str:
    if not args.demos:
        return ""
    files = sorted(filter(Path.is_file, find_demos(args).rglob("*")))
    return digest([digest(file.read_bytes()) for file in files])


def check_demos(args: Args, env: "Env", dataset: Any, task: str) -> None:
    def sizes(space: gym.Space) -> object:
        if isinstance(space, gym.spaces.Dict):
            return {key: sizes(part) for key, part in space.items()}
        return gym.spaces.flatdim(space)

    names = {spec.name for spec in gym.registry.values()}
    theirs, ours = (re.sub(r".*[:/]|-v\d+$", "", each) for each in (task, args.env_id))
    if theirs != ours and {theirs, ours} <= names and not find_env_files(args.env_id, []):
        raise RunError(f"--demos {args.demos} was recorded on {task}, not on {args.env_id}")
    if sizes(dataset.observation_space) != sizes(env.obs_space):
        raise RunError(
            f"--demos {args.demos} has observations of size {sizes(dataset.observation_space)}, "
            f"and {args.env_id} of {sizes(env.obs_space)}"
        )
    shown, space = dataset.action_space, env.action_space
    if not isinstance(shown, Box) or Box(shown.low, shown.high) != Box(space.low, space.high):
        raise RunError(f"--demos {args.demos} has the actions {shown}, and {args.env_id} {space}")


def read_demos(args: Args, env: "Env") -> Iterator[tuple[np.ndarray, ...]]:
    """--demos: each episode of a Minari dataset, in the order of Transitions' fields."""
    minari, path, space = import_extra("minari", MINARI), find_demos(args), env.action_space
    try:  # without its spaces, Minari would run whatever the dataset names as its env
        about = json.loads((path / "metadata.json").read_bytes())
        has_spaces = about["observation_space"] and about["action_space"]
        dataset = has_spaces and minari.MinariDataset(path)
        episodes = [episode for episode in dataset if len(episode)]
        task = json.loads(about.get("env_spec") or "{}").get("id", "")
    except ImportError as error:
        raise RunError(f"--demos lacks a package ({error}): pip install {MINARI}") from error
    except Exception as error:
        raise RunError(f"--demos {args.demos} is cut off or damaged: {error!r}") from error
    if not episodes:
        raise RunError(f"--demos {args.demos} is empty")
    check_demos(args, env, dataset, task)
    for episode in episodes:
        steps = iterate(batch_space(dataset.observation_space), episode.observations)
        obs = np.array([gym.spaces.flatten(env.obs_space, step) for step in steps])
        actions = 2 * (episode.actions - space.low) / (space.high - space.low) - 1
        if np.abs(actions).max() > 1.1:
            raise RunError(
                f"--demos {args.demos}: episode {episode.id} has actions far outside {space}"
            )
        actions = actions.reshape(len(actions), -1).clip(-1, 1)
        columns = obs[:-1], obs[1:], actions, episode.rewards, episode.terminations
        if not all(len(x) == len(episode) and np.isfinite(x).all() for x in columns):
            raise RunError(
                f"--demos {args.demos}: episode {episode.id} is cut off or not finite. It needs "
                "one more observation than it has actions, rewards and terminations"
            )
        yield columns


def load_demos(args: Args, env: "Env", buffer: ReplayBuffer) -> ReplayBuffer:
    """A buffer of the same kind that holds just the demonstrations, and is never added to."""
    episodes = list(read_demos(args, env))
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


# --- What the harness asks of this script ---------------------------------------------------------


def check_settings(args: Args, env: "Env") -> None:
    check_box(args, env.action_space)
    check_finite_bounds(env.action_space, ALGORITHM.upper())
    if env.is_batched and (args.her != "none" or args.noise == "ou"):
        raise RunError("--her and --noise ou do not work on a batched env")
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


def count_outputs(space: gym.Space) -> int:
    return gym.spaces.flatdim(space)


def to_env_action(space: Box, action: np.ndarray) -> np.ndarray:
    return clip_to(space, stretch(action.reshape(space.shape), space.low, space.high))


def batch_decoder(space: Any, device: torch.device) -> Callable[[Tensor], Tensor]:
    """to_env_action for a batch, in torch."""
    low, high = torch.tensor(np.array([space.low, space.high]), device=device).float()
    return lambda actions: stretch(actions.reshape(-1, *low.shape), low, high).clamp(low, high)


def open_envs(args: Args, cleanup: ExitStack, demos: ReplayBuffer | None) -> list["TrainingEnv"]:
    envs = [cleanup.enter_context(closing(TrainingEnv(args, i))) for i in range(args.num_envs)]
    if args.goals_from_demos and isinstance(demos, HindsightBuffer):
        for env in envs:
            env.env = DemonstratedGoals(env.env, demos.last_goals)
            env.restart()
    return envs


def play_evaluation(run: "Run", env: "Env", policy: "Policy") -> list["Episode"]:
    """Episode i starts from seed i."""
    if env.is_batched:
        return evaluate_batch(env, policy)
    return play_episodes(env, policy, range(run.args.eval_episodes))


def describe_actor(agent: Agent, env: "Env") -> State:
    space = env.action_space
    head = {"kind": "squash", "key": None, "low": space.low, "high": space.high}
    return {"networks": [describe_with_view(agent)], "heads": [head]}


def act_in_numpy(description: State, obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return (np.tanh(run_network(description["networks"][0], obs)) + noise).clip(-1, 1)


def default_flags(given: State) -> State:
    """The values of the flags that are left out, beside those that are given."""
    defaults = {}
    for setting in fields(Args):
        about = setting.metadata
        defaults[setting.name] = about.get("default", setting.default)
        if given.get("tuned") and about.get("tuned") is not None:
            defaults[setting.name] = about["tuned"]
    return defaults


# --init_from brings these with the networks that they shaped.
SHAPING_FLAGS = "hidden_sizes critic_sizes activation layer_norm num_critics actor_obs".split()
SHAPING_FLAGS += "norm_obs update_norm_obs norm_reward".split()


def kept_weights(args: Args) -> list[str]:
    """Those that a flag sets, in place of --init_from."""
    return []


def other_inputs(args: Args) -> object:
    """What else defines a run of this script."""
    return digest_demos(args)


# --- The harness: nothing about the method. You may stop reading. ---------------------------------

FORMAT = 2  # of config.json and checkpoint.pt
LONGEST_EPISODE = 100_000  # steps that an evaluation plays, and that a checkpoint can replay
MOST_LOGGED = 256  # envs of a batch: their episodes tell as much as those of thousands
SUCCESS_KEYS = "is_success", "success"  # of an episode's last info


class RunError(Exception):
    """A mistake or a failure that one line explains."""


def say(message: str) -> None:
    with suppress(OSError), tqdm.external_write_mode():  # the terminal may have closed
        print(message, flush=True)


def check_lr_schedule(schedule: Sequence[float]) -> None:
    if schedule and max(schedule) <= 0.01:
        raise RunError("--lr_schedule holds factors on the learning rate, such as 1 0.1, not rates")


def check_box(args: Args, space: gym.Space) -> None:
    problem = f"--env_id {args.env_id} has the actions {space}"
    if not isinstance(space, Box) or space.dtype.kind != "f":
        raise RunError(
            f"{problem}, which are no Box of floats. ppo_continuous.py also takes discrete "
            "actions: declare whole numbers as Discrete or MultiDiscrete"
        )
    if np.any(space.low == space.high):
        raise RunError(f"{problem}, and one has no range: in MuJoCo, give each motor a ctrlrange")


def check_finite_bounds(space: Box, needed_by: str) -> None:
    if np.abs([space.low, space.high]).max() > 1e38:  # the largest float32 also stands for none
        raise RunError(f"{needed_by} needs finite bounds, and the actions are {space}")


# Tensors and updates


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def send(array: Rows, device: torch.device) -> Tensor:
    """To a device, without waiting for the work that a GPU has queued."""
    return torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")


def select(rows: Rows, mask: np.ndarray) -> Tensor:
    """rows[mask] for a mask on the host, without waiting for a GPU."""
    rows = torch.as_tensor(rows).flatten(0, mask.ndim - 1)
    return rows if mask.all() else rows.index_select(0, send(np.flatnonzero(mask), rows.device))


def interpolate(schedule: Sequence[float], progress: float) -> float:
    """A schedule's values are spread evenly over the run, and joined by straight lines."""
    return float(np.interp(progress * (len(schedule) - 1), range(len(schedule)), schedule))


Array = TypeVar("Array", np.ndarray, Tensor)


def stretch(unit: Array, low: Array, high: Array) -> Array:
    """From between -1 and 1 to between the bounds."""
    return low + (unit + 1) / 2 * (high - low)


def summarise(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each tag's mean over the updates, or its extreme if the tag is named min_ or max_."""
    summary = []
    for tag in history[0]:
        values = torch.stack([metrics[tag] for metrics in history]).float()
        reduce = values.min if "/min_" in tag else values.max if "/max_" in tag else values.mean
        summary.append(reduce())
    together = torch.stack([send(number, summary[0].device) for number in summary])
    return dict(zip(history[0], together.tolist(), strict=True))


def parameters_but(module: nn.Module, others: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    taken = set(others)
    return [each for each in module.parameters() if each.requires_grad and each not in taken]


def make_optimizer(
    args: Args, kind: Callable[..., torch.optim.Optimizer], groups: list[list[nn.Parameter]]
) -> torch.optim.Optimizer:
    """Its rates are tensors to fill in place: a CUDA graph would keep a float's first value."""
    device = groups[0][0].device
    with_rates = [{"params": group, "lr": torch.zeros((), device=device)} for group in groups]
    optimizer = kind(with_rates, capturable=args.cuda_graphs and device.type == "cuda")
    settings = {"param_groups": optimizer.state_dict()["param_groups"]}  # for today's device
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state | settings)
    return optimizer


def speed_up_products(args: Args, run: "Run") -> None:
    """On AMD's CPUs oneDNN multiplies wide layers faster than MKL. Torch uses it only where it may
    round to bfloat16. For these CPUs it does not, and a trial makes sure."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    products = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    width = max(args.critic_sizes, default=0)
    if is_amd and run.device.type == "cpu" and args.batch_size * width**2 >= 2**23:
        undo = partial(setattr, products, "fp32_precision", products.fp32_precision)
        run.cleanup.callback(undo)
        products.fp32_precision = "bf16"
        fine = torch.full((256, 256), 1 + 2**-20)
        if not (fine @ torch.eye(256)).equal(fine):
            undo()


def allocate_rows(args: Args, width: int, device: torch.device) -> Tensor:
    steps = math.ceil(min(args.buffer_size, args.total_time_steps) / args.num_envs)
    needed, memory = 4 * steps * args.num_envs * width, count_memory()
    if needed > memory and (device.type == "cpu" or args.checkpoint_secs):  # saved through the host
        raise RunError(
            f"the buffer needs {needed / 1e9:,.1f} GB of memory, and there are {memory / 1e9:,.1f} "
            "GB: lower --buffer_size"
        )
    return torch.empty(steps * args.num_envs, width, device=device)  # pages cost nothing until used


def compiled(run: "Run", function: Callable[..., Any]) -> Callable[..., Any]:
    if not run.args.compile:
        return function
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(1, device=run.device))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise RunError(f"--compile needs a C++ compiler, and on a GPU Triton ({cause})") from error
    return torch.compile(function, dynamic=False)


# CUDA graphs. A replay runs kernels and no Python, so it freezes every number, branch and draw.

GRAPH_RULES = (
    "keep all that changes in tensors and change those in place, draw with torch, and use no "
    ".item(), mask, tensor from a list, or branch on a counter or a coin; give optimisers "
    "capturable=True and torch.distributions validate_args=False"
)


Method = Callable[..., Any]


def as_graph(run: "Run", owner: object, method: Method, copies: bool = True) -> Method:
    """For tensors from any device. Without `copies`, a result holds only until the next call."""
    if run.device.type == "cpu":
        return method
    if run.args.cuda_graphs:
        graph = CudaGraph(run, owner, method)
        return (lambda *inputs: tree_map(torch.clone, graph(*inputs))) if copies else graph
    if "cuda_graphs" not in run.args.typed:  # type: ignore[attr-defined]
        run.say_once(f"This script is edited. --cuda_graphs is many times faster: {GRAPH_RULES}.")
    return lambda *inputs: method(*(send(each, run.device) for each in inputs))


class CudaGraph:
    """Calls a method three times, records its kernels on the fourth, and then replays them."""

    def __init__(self, run: "Run", owner: object, method: Method) -> None:
        self.run, self.owner, self.method, self.calls = run, owner, method, 0
        self.graph, self.stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self.gradients: dict[Tensor, Tensor | None] = {}  # for an edit that reads them afterwards
        self.expected: Kernels | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        self.calls += 1
        if self.calls <= 4:
            self.inputs = [send(each, self.run.device).clone() for each in inputs]
        if self.calls <= 3:  # lets the optimiser and cuBLAS allocate, on the recording's stream
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.method(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return outputs
        if self.calls == 4:
            self.outputs = self.record(self.graph, nullcontext())
        if IS_EDITED and self.calls == 4:
            self.run.checks.append(self.check)
            if torch.is_grad_enabled():
                self.gradients = {each: each.grad for each in self.run.parts["agent"].parameters()}
        if IS_EDITED and self.calls.bit_count() == 1:  # at calls 4, 8, 16, ...
            self.check()
        for recorded, tensor in zip(self.inputs, inputs, strict=True):
            recorded.copy_(tensor, non_blocking=True)
        self.graph.replay()
        set_gradients(self.gradients)
        return self.outputs

    def record(self, graph: torch.cuda.CUDAGraph, listener: Any) -> Any:
        """Only the method's Python runs, and none of its kernels."""
        try:
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                with listener:
                    return self.method(*self.inputs)
        except RuntimeError as error:
            first = error.__context__ or error  # ending a broken recording fails too
            lines = own_lines(traceback.walk_tb(first.__traceback__))
            raise self.refusal(f"cannot record line {lines[-1]}") from error

    def check(self) -> None:
        """Record again, to see that an edited script still asks for the same kernels."""
        agent, kernels = self.run.parts["agent"], Kernels()
        owners = [self.owner, self.run.args, *agent.modules()]
        before, gradients = python_state(owners), {each: each.grad for each in agent.parameters()}
        with torch.compiler.set_stance("force_eager"):
            self.record(torch.cuda.CUDAGraph(), kernels)
        set_gradients(gradients)
        if changed := python_state(owners) - before:
            raise self.refusal(f"would freeze {min(changed)[0]}")
        self.expected = self.expected or kernels
        for was, now in zip_longest(self.expected.calls, kernels.calls):
            if was != now:
                raise self.refusal(f"would not follow a change at line {(now or was)[0]}")

    def refusal(self, cause: str) -> RunError:
        return RunError(f"--cuda_graphs {cause}. Add --no_cuda_graphs, or {GRAPH_RULES}")


class Kernels(TorchDispatchMode):
    """Lists what a call asks of the GPU: each kernel, with all that a graph would hold fixed."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[int, str]] = []
        self.made: set[int] = set()  # the addresses of results, which are new at each call
        self.kept: list[Tensor] = []  # so that no later tensor gets one of the other addresses

    def describe(self, x: object) -> object:
        if not isinstance(x, Tensor):
            return x
        if x.is_cpu:
            return x.tolist()
        if address(x) in self.made:
            return x.shape, x.storage_offset()
        self.kept.append(x.detach())
        return x.shape, x.data_ptr(), x.requires_grad

    def __torch_dispatch__(self, kernel: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = tree_leaves((args, kwargs))
        if kernel.namespace != "profiler":
            lines = own_lines(traceback.walk_stack(inspect.currentframe()))
            caller = lines[1] if len(lines) > 1 else 0  # the backward pass has its own thread
            self.calls.append((caller, f"{kernel} {[self.describe(x) for x in inputs]}"))
        result = kernel(*args, **kwargs or {})
        self.made |= set(map(address, tree_leaves(result))) - set(map(address, inputs))
        return result


def set_gradients(gradients: dict[Tensor, Tensor | None]) -> None:
    for weights, gradient in gradients.items():
        weights.grad = gradient


def address(x: object) -> int:
    return x.untyped_storage().data_ptr() if isinstance(x, Tensor) else 0


def own_lines(frames: Iterable[tuple[FrameType, int]]) -> list[int]:
    return [line for frame, line in frames if frame.f_globals is globals()]


def python_state(owners: list[object]) -> set[tuple[str, str]]:
    """The numbers and generators of this file and of some objects, by name."""
    state = {("random", str(random.getstate())), ("np.random", str(np.random.get_state()))}
    for variables in globals(), *map(vars, owners):
        for name, value in variables.items():
            if isinstance(value, np.random.Generator):
                state.add((name, str(value.bit_generator.state)))
            elif isinstance(value, int | float | Tensor):
                state.add((name, str(address(value) or value)))
    return state


class LivePolicy:
    """Agent.act on the agent's device, in eval mode."""

    def __init__(self, run: "Run", agent: Agent) -> None:
        plain = nn.Sequential, nn.Linear, nn.LayerNorm, *ACTIVATIONS.values()
        self.with_modes = [module for module in agent.modules() if type(module) not in plain]
        self.agent, self.graph = agent, as_graph(run, self, self.act, copies=False)

    @torch.no_grad()
    def __call__(self, obs: Tensor, noise: Tensor) -> Tensor:
        return self.graph(obs, noise)

    @torch.no_grad()
    def act(self, obs: Tensor, noise: Tensor) -> Tensor:
        training = [module for module in self.with_modes if module.training]
        for module in training:  # agent.eval() would add a twentieth to a step of SAC
            module.training = False
        actions = self.agent.act(obs, noise)
        for module in training:
            module.training = True
        return actions


class QueuedActions:
    """Actions on their way to the host, which can be fetched while the GPU does later work."""

    def __init__(self, device: torch.device) -> None:
        self.arrival = torch.cuda.Event() if device.type == "cuda" else None
        self.actions: Tensor | None = None

    def put(self, actions: Tensor) -> None:
        self.actions = actions.to("cpu", non_blocking=True)
        if self.arrival:
            self.arrival.record()

    def fetch(self) -> np.ndarray:
        assert self.actions is not None
        if self.arrival:
            self.arrival.synchronize()
        actions, self.actions = self.actions.numpy(), None
        if not math.isfinite(actions.sum()):
            raise RunError("the actions are NaN: try a lower learning rate")
        return actions


# Policies, from observations and noise to actions. A plain actor is described as arrays, which a
# policy file holds and NumPy plays several times as fast as torch. Rows go through one by one,
# because a product of many rounds differently for each row count, and so for each --num_workers.

Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]
NUMPY_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


def describe_network(moments: Moments, network: nn.Module) -> State:
    layers = []
    for layer in (module for module in network.modules() if not list(module.children())):
        weights = {name: to_numpy(each).copy() for name, each in layer.named_parameters()}
        layers.append({"kind": type(layer).__name__.lower(), **weights})
    mean, std = to_numpy(moments.mean.float()), to_numpy(moments.std.float())
    return {"mean": mean, "std": std, "clip": float(moments.clip), "layers": layers}


def run_network(network: State, obs: np.ndarray) -> np.ndarray:
    if "columns" in network:  # --actor_obs
        obs = obs[:, network["columns"]]
    x = ((obs[:, None] - network["mean"]) / network["std"]).clip(-network["clip"], network["clip"])
    for layer in network["layers"]:
        if layer["kind"] == "linear":
            x = x @ layer["weight"].T + layer["bias"]
        else:
            x = NUMPY_ACTIVATIONS[layer["kind"]](x)
    return x[:, 0]


def describe_with_view(agent: Agent) -> State:
    """The actor's network. After an ActorView, its normaliser has only those columns too."""
    network = describe_network(agent.obs_moments, agent.actor)
    view = next(agent.actor.children(), None)
    if isinstance(view, ActorView):
        columns = view.columns.tolist()
        network |= {"columns": columns, "inputs": view.sizes, "layers": network["layers"][1:]}
        network |= {"mean": network["mean"][columns], "std": network["std"][columns]}
    return network


@torch.no_grad()
def act_in_torch(agent: Agent, obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    rows = zip(torch.tensor(obs).split(1), torch.tensor(noise).split(1), strict=True)
    return torch.cat([agent.act(*row) for row in rows]).numpy()


@torch.no_grad()
def check_agent(agent: Agent, env: "Env") -> None:
    """Refuse an Agent.act that remembers its calls, which no worker, resume or export would."""
    trial, actions = copy.deepcopy(agent).cpu().eval(), []
    with torch.random.fork_rng(devices=[]):
        for weights in trial.parameters():  # zeros would hide it
            weights.add_(0.1 * torch.randn_like(weights))
        first, other = torch.randn(2, 1, env.obs_size)
        for obs in first, other, first:
            torch.default_generator.manual_seed(0)
            actions.append(trial.act(obs.clone(), torch.zeros(1, env.action_size)).clone())
    if not torch.allclose(actions[0], actions[2], equal_nan=True):
        raise RunError("Agent.act keeps state between calls: keep it in a wrapper of the env")


def describe(agent: Agent, env: "Env", real_obs: Iterable[np.ndarray]) -> State:
    """The actor as a policy file holds it, or nothing if an edit makes Agent.act do otherwise.

    An edit can break the description in any way. That hides nothing: the agent itself then plays.
    """
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        description, rng = describe_actor(agent, env), np.random.default_rng(0)
        network = description["networks"][0]
        wide = np.geomspace(0.1, 100, 64)[:, None] * rng.standard_normal((64, env.obs_size))
        seen = network.get("columns", slice(None))
        wide[:, seen] = network["mean"] + network["std"] * wide[:, seen]
        obs = np.vstack([wide, *real_obs])
        noise = rng.standard_normal((len(obs), env.action_size))
        # Both play in float64, so that no edit passes for rounding.
        exact = copy.deepcopy(agent).cpu().double().eval()
        expected = exact.act(torch.tensor(obs), torch.tensor(noise)).numpy()
        described = act_in_numpy(map_arrays(description, lambda x: x.astype(float)), obs, noise)
        if np.allclose(described, expected, rtol=1e-9, atol=1e-9):
            return description
    return {}


# Envs


def make_env(args: Args, count: int = 1) -> Any:
    """One env, or a batch of `count` if the id has only a vector_entry_point."""
    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    warnings.filterwarnings("ignore", ".*is out of date")
    module, _, name = args.env_id.rpartition(":")
    kwargs = copy.deepcopy(args.env_kwargs)  # an env may change them
    try:
        if module:
            importlib.import_module(module)
        if name in gym.registry and gym.spec(name).entry_point is None:
            if not args.cuda and gym.spec(name).kwargs.get("device") == "auto":
                kwargs.setdefault("device", "cpu")
            return gym.make_vec(name, count, **kwargs)
        return gym.make(name, **{"disable_env_checker": True} | kwargs)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        is_plain = isinstance(error, gym.error.Error | ModuleNotFoundError) or "keyword" in cause
        if module and not is_plain:  # it may be in the user's own code
            traceback.print_exc()
        raise RunError(f"cannot make --env_id {args.env_id}: {cause}") from error


def clip_to(space: Box, action: np.ndarray) -> np.ndarray:
    return action.reshape(space.shape).clip(space.low, space.high, dtype=space.dtype)


def find_holder(info: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """`info` or the dict inside it that has the key, as Isaac Lab's "log" does. Else nothing."""
    if key in info:
        return info
    inner = (find_holder(part, key) for part in info.values() if isinstance(part, Mapping))
    return next(filter(None, inner), {})


def as_numbers(values: Any, count: int, name: str) -> Tensor:
    """One for each of `count` envs, from an array of any kind. A lone number stands for all."""
    try:
        numbers = values if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
        return numbers.reshape(-1).expand(count)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RunError(f"the env's {name} must be one number for each env: {error}") from error


def name_inputs(space: gym.Space) -> list[str]:
    """The entries of a Dict in their order, with those of an inner one as key/inner."""
    entries = space.items() if isinstance(space, gym.spaces.Dict) else []
    return [f"{key}/{x}".rstrip("/") for key, part in entries for x in name_inputs(part) or [""]]


class Env:
    """A Gymnasium env that takes flat actions, and gives flat, finite float32 observations."""

    name = "the env"

    def __init__(self, args: Args, count: int = 1) -> None:
        self.args, self.env = args, make_env(args, count)
        self.is_batched = isinstance(self.env, gym.vector.VectorEnv)
        prefix = "single_" if self.is_batched else ""
        self.obs_space = getattr(self.env, f"{prefix}observation_space")
        self.action_space = getattr(self.env, f"{prefix}action_space")
        if not (self.obs_space.is_np_flattenable and self.action_space.is_np_flattenable):
            raise RunError(f"--env_id {args.env_id} has observations or actions of no fixed size")
        self.obs_size = gym.spaces.flatdim(self.obs_space)
        self.input_names = name_inputs(self.obs_space)
        self.action_size = count_outputs(self.action_space)
        self.layers: list[Any] = [self.env]  # the wrappers from the outside in, and the env itself
        while isinstance(self.layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
            self.layers.append(self.layers[-1].env)
        self.stateful = [x for x in self.layers if {"state_dict", "load_state_dict"} <= {*dir(x)}]

    def reset(self, seed: int) -> None:
        self.length, self.score = 0, 0.0
        obs, self.info = self.env.reset(seed=seed)
        self.observe(obs)
        space = self.env.action_space
        if space is not self.action_space and space != self.action_space:
            raise RunError(f"the env has changed its actions to {space}: set them in its __init__")

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, State]:
        """The next observation, the reward, whether the episode terminated, and ended, and info."""
        env_action = to_env_action(self.action_space, action)
        obs, reward, terminated, truncated, self.info = self.env.step(env_action)
        reward = float(reward.item() if isinstance(reward, np.ndarray) else reward)
        self.length += 1
        self.score += reward
        self.observe(obs, terminated)
        return self.obs, reward, bool(terminated), bool(terminated or truncated), self.info

    def observe(self, obs: object, is_terminal: bool = False) -> None:
        """No value is taken of a terminal observation, so for a NaN the one before stands in."""
        try:
            flat = obs if type(self.obs_space) is Box else gym.spaces.flatten(self.obs_space, obs)
            flat = np.array(flat, np.float32).reshape(self.obs_size)  # envs reuse theirs
        except (ValueError, TypeError, LookupError) as error:
            raise RunError(f"an observation does not fit {self.obs_space}: {error}") from error
        self.is_nan = not math.isfinite(np.vdot(flat, flat))
        if not math.isfinite(self.score) or (self.is_nan and not is_terminal):
            cause = f"{self.name}'s {'observation' if math.isfinite(self.score) else 'reward'}"
            raise RunError(f"{cause} is NaN or overflows at episode step {self.length}")
        if not self.is_nan:
            self.obs: np.ndarray = flat

    def read_number(self, key: str) -> float:
        """From the latest info, or NaN if that does not give it."""
        value = find_holder(self.info or {}, key).get(key)
        return math.nan if value is None else as_numbers(value, 1, f"info[{key!r}]").double().item()

    def read_info(self) -> dict[str, float]:
        """The numbers that --log_info asks for, and those that tell how an episode ended."""
        numbers = {key: self.read_number(key) for key in (*self.args.log_info, *SUCCESS_KEYS)}
        given = {key: number for key, number in numbers.items() if not math.isnan(number)}
        return given | {"ends_in_nan": self.is_nan}

    def check_inputs(self, stored: State, source: Path) -> None:
        ours, theirs = self.input_names, stored.get("input_names")
        if ours and theirs and ours != theirs:
            raise RunError(f"{source} has learned on the inputs {theirs}, and the env gives {ours}")

    def get_state(self) -> list[Any]:
        """What the env and its wrappers carry between episodes, as a curriculum does."""
        states = [layer.state_dict() for layer in self.stateful]
        try:
            return [pack(state) for state in states]
        except TypeError as error:
            say(f"The env's state_dict is not saved: it holds a {error}, which is no plain value.")
            self.stateful = []
            return []

    def set_state(self, state: list[Any]) -> None:
        for layer, packed in zip(self.stateful, state, strict=False):
            saved = unpack(packed)
            if self.is_batched:
                saved = resize(saved, layer.state_dict(), self.env.num_envs)
            layer.load_state_dict(saved)

    def close(self) -> None:
        self.env.close()


def pack(value: object) -> list[Any]:
    """A copy that needs no pickle, and from which `unpack` gives the same types."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return ["array", [value.tobytes().hex(), value.dtype.str, list(value.shape)]]
    if isinstance(value, dict):
        return ["dict", [pack(item) for item in value.items()]]
    if type(value) is list or type(value) is tuple:
        return [type(value).__name__, [pack(item) for item in value]]
    if value is None or type(value) in (bool, int, float, str, Tensor):
        return ["plain", copy.deepcopy(value)]
    raise TypeError(type(value).__name__)


def unpack(packed: list[Any]) -> object:
    kind, value = packed
    if kind == "plain":
        return copy.deepcopy(value)
    if kind == "array":
        digits, dtype, shape = value
        return np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)[()]
    return {"dict": dict, "list": list, "tuple": tuple}[kind](map(unpack, value))


def resize(saved: Any, own: Any, count: int) -> Any:
    """A batch's state, for one of `count` envs. Its own state shows what is there for each env."""
    if isinstance(saved, dict) and isinstance(own, dict):
        return {key: resize(part, own.get(key), count) for key, part in saved.items()}
    has_rows = isinstance(own, list) or getattr(own, "ndim", 0) > 0
    if not (has_rows and len(own) == count != len(saved)):
        return saved
    rows = [i % len(saved) for i in range(count)]
    return [saved[i] for i in rows] if isinstance(saved, list) else saved[rows]


class Episode(NamedTuple):
    step: int  # of the whole run, when the episode ended
    score: float
    length: int
    info: dict[str, float]


class TrainingEnv(Env):
    """An env that is saved as its episode's actions, and restored by replaying them."""

    def __init__(self, args: Args, index: int) -> None:
        super().__init__(args)
        self.index, self.episodes, self.past_steps = index, 0, 0
        self.name, self.previous = f"env {index}", State()
        self.restart()

    def restart(self) -> None:
        self.actions, self.start_state = bytearray(), self.get_state()
        self.reset(derive_seed(self.args.seed, self.index, self.episodes))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, State]:
        if self.length < LONGEST_EPISODE:
            self.actions += np.asarray(action, np.float32).tobytes()
        return super().step(action)

    def next_episode(self) -> Episode:
        """Start a new episode, and report the one that ended."""
        self.previous = self.state_dict() if self.length <= LONGEST_EPISODE else {}
        self.episodes += 1
        self.past_steps += self.length
        step = (self.past_steps - 1) * self.args.num_envs + self.index + 1
        episode = Episode(step, self.score, self.length, self.read_info())
        self.restart()
        return episode

    def state_dict(self) -> State:
        state: State = {"episodes": self.episodes, "past_steps": self.past_steps}
        state |= {"start_state": self.start_state, "env_state": self.get_state()}
        state |= {"length": self.length, "obs": self.obs, "score": self.score}
        state["actions"] = np.frombuffer(self.actions.copy(), np.float32)
        # An episode without a step cannot show that the env has changed, but the one before can.
        return state | {"previous": {} if self.length else self.previous}

    def replay(self, state: State) -> bool:
        """Whether the saved actions lead to the saved observation."""
        self.episodes, self.past_steps = state["episodes"], state["past_steps"]
        self.set_state(state["start_state"])
        self.restart()
        for action in np.asarray(state["actions"]).reshape(-1, self.action_size):
            _, _, _, ended, _ = self.step(action)
            if ended:
                break
        repeats = self.length == state["length"] and np.array_equal(self.obs, state["obs"])
        if not repeats or abs(self.score - state["score"]) > 0:
            say(f"The latest episode of env {self.index} does not repeat: resuming is not exact.")
            self.score = state["score"]
        return repeats

    def load_state_dict(self, state: State) -> bool:
        """Whether the saved episode goes on. If it cannot, a new one starts."""
        self.previous = state["previous"]
        if self.previous:
            self.replay(self.previous)
        if self.replay(state):
            return True
        self.length = state["length"]
        self.next_episode()
        self.previous = {}
        return False


def check_env(env: Env) -> None:
    """Refuse an env that breaks Gymnasium's contract."""
    kinds = {kind.__name__ for layer in env.layers for kind in type(layer).__mro__}
    if kinds & {"NormalizeObservation", "NormalizeReward"}:
        raise RunError("no policy file holds a Normalize wrapper: use --norm_obs or --norm_reward")
    if env.is_batched:
        return
    own = next(layer for layer in env.layers if not isinstance(layer, TimeLimit | OrderEnforcing))
    try:
        inspect.signature(own.reset).bind(seed=0, options=None)
    except TypeError:
        raise RunError("the env's reset must take the keywords seed and options") from None
    start = own.reset(seed=2**31)
    if not isinstance(start, tuple | list) or len(start) != 2:
        raise RunError("the env's reset must return (observation, info)")
    outcome = own.step(to_env_action(env.action_space, np.zeros(env.action_size)))
    if len(outcome) != 5:
        raise RunError("step must return (observation, reward, terminated, truncated, info)")
    if np.size(outcome[1]) != 1:
        raise RunError("the env's reward must be one number")


def first_steps(env: Env, seed: int) -> list[list[float]]:
    """Each observation with its reward, always after the same actions."""
    env.reset(seed)
    seen, ended, rng = [[*env.obs, 0.0]], False, np.random.default_rng(0)
    # Five steps, but an env may give its first info as late as the episode's end.
    while not ended and env.length < (LONGEST_EPISODE if env.info is None else 5):
        obs, reward, _, ended, info = env.step(rng.uniform(-1, 1, env.action_size))
        seen.append([*obs, reward])
    if not isinstance(info, Mapping):
        raise RunError(f"the env's step must return a dict as its info, not {info!r}")
    env.read_info()
    return seen


def try_seeds(args: Args, play: Callable[[Env, int], list[Any]]) -> tuple[list[Any], bool]:
    """An env's first steps, and whether it gives them again from the same seed."""

    def on_a_new_env(*seeds: int) -> list[Any]:
        with closing(Env(args, args.eval_episodes)) as env:
            return [play(env, seed) for seed in seeds]

    first, again = on_a_new_env(2**31, 2**31)
    # A curriculum changes an env's second episode too, but a new env then follows its seed.
    if first != again and (on_a_new_env(2**31) != [first] or on_a_new_env(2**31 + 1) == [first]):
        say(
            f"{args.env_id} gives other steps for the same seed, so its runs do not repeat or "
            "resume exactly: draw from self.np_random, after super().reset(seed=seed)."
        )
    return first, first == again


def play_episodes(env: Env, policy: Policy, seeds: Iterable[int]) -> list[Episode]:
    episodes, no_noise = [], np.zeros((1, env.action_size), np.float32)
    for seed in seeds:
        env.reset(seed)
        ended = False
        while not ended and env.length < LONGEST_EPISODE:
            _, _, _, ended, _ = env.step(policy(env.obs[None], no_noise)[0])
        episodes.append(Episode(0, env.score, env.length, env.read_info()))
    return episodes


def measure(args: Args, episodes: list[Episode]) -> dict[str, list[float]]:
    """What an evaluation logs of each episode, by name."""
    measured = {key: [x.info[key] for x in episodes if key in x.info] for key in args.log_info}
    told = [[each.info[key] for key in SUCCESS_KEYS if key in each.info] for each in episodes]
    if any(told):  # then silence is a failure
        measured["success_rate"] = [each[0] if each else 0.0 for each in told]
    return measured | {"episodic_return": [episode.score for episode in episodes]}


# Batched simulators


class BatchedEnv:
    """Steps a VectorEnv with flat tensors on a device, where observations and actions stay."""

    def __init__(self, env: Env, device: torch.device, seed: int, keys: Sequence[str] = ()) -> None:
        self.env, self.device, self.size = env, device, env.env.num_envs
        mode = env.env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode) if mode else None
        if self.mode is AutoresetMode.DISABLED:
            raise RunError("a batched env must reset itself: its autoreset_mode is DISABLED")
        self.to_env_actions = batch_decoder(env.action_space, device)
        self.keys = [*keys, *env.args.log_info, *SUCCESS_KEYS, "is_unlogged"]
        self.blank = torch.full((self.size,), math.nan, dtype=torch.float64, device=device)
        self.is_logged = np.random.default_rng(0).permutation(self.size) < MOST_LOGGED
        self.reset(seed, steps=0)

    def reset(self, seed: int, steps: int) -> None:
        try:
            obs, _ = self.env.env.reset(seed=seed)
        except (OverflowError, TypeError, ValueError):  # on JAX, a seed must often fit an int32
            obs, _ = self.env.env.reset(seed=seed // 2)
        example = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
        self.env_device = example.device if isinstance(example, Tensor) else None  # None: NumPy
        self.obs, self.steps = self.flatten(self.env.obs_space, obs), steps
        self.is_real = torch.ones(self.size, dtype=torch.bool, device=self.device)
        self.scores, self.lengths = np.zeros(self.size), np.zeros(self.size, int)
        self.pending: list[tuple[Tensor, ...]] = []

    def flatten(self, space: gym.Space, obs: Any) -> Tensor:
        """A copy, since envs reuse their arrays."""
        if isinstance(space, gym.spaces.Dict):
            return torch.cat([self.flatten(part, obs[key]) for key, part in space.items()], 1)
        if not isinstance(space, Box) or math.prod(obs.shape) != self.size * space.low.size:
            raise RunError(f"a batch's observations must fit a Box or a Dict of them, not {space}")
        return send(obs, self.device).to(torch.float32, copy=True).reshape(self.size, -1)

    def column(self, values: Any, name: str) -> Tensor:
        return send(as_numbers(values, self.size, name), self.device)

    def step(self, actions: Tensor) -> None:
        given, dtype = self.to_env_actions(actions), self.env.action_space.dtype
        moved = given.to(self.env_device) if self.env_device else to_numpy(given).astype(dtype)
        obs, rewards, terminated, truncated, info = self.env.env.step(moved)
        terminated = self.column(terminated, "terminated").bool()
        ended = terminated | self.column(truncated, "truncated").bool()
        was_real, last_obs = self.is_real, self.obs
        next_obs = self.obs = self.flatten(self.env.obs_space, obs)
        if self.mode is None and info.get("final_obs") is not None:
            self.mode = AutoresetMode.SAME_STEP
        if self.mode is AutoresetMode.SAME_STEP:
            next_obs = torch.where(ended[:, None], self.final_obs(info), next_obs)
        # No value is taken of a terminal observation, so for a NaN the one before stands in.
        ends_in_nan = terminated & ~next_obs.norm(dim=1).isfinite()
        next_obs = torch.where(ends_in_nan[:, None], last_obs, next_obs)
        if self.mode is not AutoresetMode.SAME_STEP:  # the next step only resets those envs
            self.is_real, self.obs = ~ended, next_obs
        numbers = [self.column(rewards, "reward"), was_real, terminated, ended, ends_in_nan]
        numbers += [self.read_info(info, key, ended) for key in self.keys]
        self.pending.append((last_obs, actions.clone(), next_obs, torch.stack(numbers)))

    def final_obs(self, info: State) -> Tensor:
        space, final = self.env.obs_space, info.get("final_obs")
        if final is None:
            return self.blank.float()[:, None]  # which shows if an episode has ended
        if isinstance(final, np.ndarray) and final.dtype == object:  # None where one goes on
            blank = np.zeros(self.env.obs_size)
            rows = [blank if obs is None else gym.spaces.flatten(space, obs) for obs in final]
            return send(np.array(rows, np.float32), self.device)
        return self.flatten(space, final)

    def read_info(self, info: State, key: str, ended: Tensor) -> Tensor:
        """NaN where an env gives no such number."""

        def read(source: Mapping[str, Any]) -> Tensor:
            holder, name = find_holder(source, key), f"info[{key!r}]"
            numbers = self.column(holder[key], name) if holder else self.blank
            if f"_{key}" in holder:  # Gymnasium's mark of the envs that gave it
                return numbers.where(self.column(holder[f"_{key}"], name).bool(), self.blank)
            return numbers

        final = info.get("final_info")
        if isinstance(final, np.ndarray | list):  # a dict for each env, as in Gymnasium 0.29
            final = {key: [find_holder(each or {}, key).get(key) for each in final]}
        return read(info) if final is None else read(final).where(ended, read(info))

    def fetch(self) -> tuple[list[Any], list[Episode]]:
        """The latest steps as [steps, envs, ...], and the episodes that ended in them.

        The columns are is_real, obs, actions, next_obs, rewards, terminated, ended and info.
        """
        obs, actions, next_obs, numbers = map(torch.stack, zip(*self.pending, strict=True))
        self.pending = []
        norms = torch.stack([rows.norm(dim=-1) for rows in (obs, actions, next_obs)], 1)
        table = to_numpy(torch.cat([norms, numbers], 1))  # [steps, columns, envs], in one wait
        rewards, infos = table[:, 3], table[:, 8:].swapaxes(1, 2)
        is_real, terminated, ended, ends_in_nan = table[:, 4:8].swapaxes(0, 1).astype(bool)
        rewards[~is_real] = 0
        if faults := np.argwhere(~np.isfinite(table[:, :4])).tolist():
            t, column, env = faults[0]
            cause = ["observation", "action", "observation or final_obs", "reward"][column]
            step = self.steps + t * self.size + env + 1
            raise RunError(f"the {cause} of env {env} is NaN, missing or too large at step {step}")

        episodes = []
        for t in range(len(table)):
            self.scores += rewards[t]
            self.lengths += is_real[t]
            for env in np.flatnonzero(ended[t] & (self.is_logged | ends_in_nan[t])).tolist():
                named = zip(self.keys, infos[t, env].tolist(), strict=True)
                info = {key: number for key, number in named if not math.isnan(number)}
                info["ends_in_nan"] = bool(ends_in_nan[t, env])
                info["is_unlogged"] = info.get("is_unlogged") or not self.is_logged[env]
                info["is_truncated"] = not terminated[t, env]
                score, length = float(self.scores[env]), int(self.lengths[env])
                episodes.append(Episode(self.steps + env + 1, score, length, info))
            self.scores[ended[t]] = self.lengths[ended[t]] = 0
            self.steps += self.size
        return [is_real, obs, actions, next_obs, rewards, terminated, ended, infos], episodes

    def state_dict(self) -> State:
        return {"envs": [{"env_state": self.env.get_state()}], "steps": self.steps}

    def load_state_dict(self, state: State) -> None:
        """No simulator's episodes can be restored, so new ones start."""
        self.env.set_state(state["envs"][0]["env_state"])
        self.reset(derive_seed(self.env.args.seed, state["steps"]), state["steps"])


def first_steps_of_a_batch(env: Env, seed: int) -> list[Any]:
    batch, rng = BatchedEnv(env, torch.device("cpu"), seed), np.random.default_rng(0)
    for actions in rng.uniform(-1, 1, (5, batch.size, env.action_size)):
        batch.step(torch.from_numpy(actions).float())
    (_, obs, _, _, rewards, *_), _ = batch.fetch()
    return [obs.tolist(), rewards.tolist()]


def open_batch(args: Args, run: "Run", keys: Sequence[str] = ()) -> BatchedEnv:
    try_seeds(args, first_steps_of_a_batch)
    env = run.cleanup.enter_context(closing(Env(args, args.num_envs)))
    batch = BatchedEnv(env, run.device, derive_seed(args.seed, 0), keys)
    run.env_device = batch.env_device or torch.device("cpu")
    return batch


def evaluate_batch(env: Env, policy: Policy) -> list[Episode]:
    """Each env's first episode, or its second if the batch starts its clocks at random."""
    batch = BatchedEnv(env, torch.device("cpu"), seed=0)
    batch.is_logged[:] = True
    played: list[list[Episode]] = [[] for _ in range(batch.size)]
    no_noise = np.zeros((batch.size, env.action_size), np.float32)

    def play(number: int) -> list[Episode]:
        most_steps = (number + 1) * LONGEST_EPISODE * batch.size
        while min(map(len, played)) <= number and batch.steps < most_steps:
            batch.step(torch.from_numpy(policy(batch.obs.numpy(), no_noise)))
            for episode in batch.fetch()[1]:
                played[(episode.step - 1) % batch.size].append(episode)
        cut = [Episode(0, score, LONGEST_EPISODE, {}) for score in batch.scores]
        return [own[number] if own[number:] else cut[i] for i, own in enumerate(played)]

    first = play(0)
    limits = [episode.length for episode in first if episode.info.get("is_truncated")]
    if len(limits) == 1 or len(set(limits)) > 1:
        second = play(1)
        if max(episode.length for episode in second) > min(limits):
            return second
    return first


# The machine


def cgroup_limits(*names: str) -> list[list[int]]:
    """The numbers in these files, for each cgroup of a container or a job that we are inside."""
    limits, groups = [], Path("/proc/self/cgroup")
    lines = groups.read_text().splitlines() if groups.exists() else []
    for _, controller, place in (line.split(":", 2) for line in lines):
        own = Path("/sys/fs/cgroup", controller, place.lstrip("/"))
        for folder in [own, *own.parents]:
            with suppress(OSError, ValueError):  # no such file, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                limits.append([int(word) for word in words])
    return limits


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = cgroup_limits("cpu.max") + cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([cores] + [math.ceil(quota / period) for quota, period in quotas if quota > 0])


def count_memory() -> float:
    if sys.platform == "win32":  # which refuses an allocation that it cannot honour
        return math.inf
    limits = cgroup_limits("memory.max") + cgroup_limits("memory.limit_in_bytes")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed] + [limit for (limit,) in limits])


def share_cores(cleanup: ExitStack) -> None:
    """Torch's threads spin while they wait, which is fast in a lone run and ruinous beside others.

    OpenMP lets them sleep while it has more threads than there are cores. So spare ones idle for as
    long as this run has to queue for a core. That changes no result.
    """
    record, threads = Path("/proc/thread-self/schedstat").resolve(), torch.get_num_threads()
    ended = threading.Event()

    def is_crowded() -> bool:
        before = int(record.read_text().split()[1])  # nanoseconds spent in the queue
        return not ended.wait(1) and int(record.read_text().split()[1]) - before > 1.5e8

    def watch() -> None:
        while not ended.is_set():
            with ThreadPoolExecutor(1) as spare:  # they end with the thread that starts them
                if is_crowded():
                    spare.submit(torch.set_num_threads, (os.cpu_count() or 1) + 1)
                    spare.submit(torch.ones, 10**5)
                    spare.submit(torch.set_num_threads, threads)
                    while is_crowded():
                        pass

    if threads > 1 and record.exists():
        threading.Thread(target=watch).start()
        cleanup.callback(ended.set)


def stop_signals() -> list[int]:
    """Ctrl-C, a kill, a closed terminal (unless under nohup) and Windows' Ctrl-Break."""
    others = [getattr(signal, name, signal.SIGTERM) for name in ("SIGHUP", "SIGBREAK")]
    heard = [number for number in others if signal.getsignal(number) != signal.SIG_IGN]
    return list({signal.SIGINT, signal.SIGTERM, *heard})


def derive_seed(seed: int, *stream: int) -> int:
    """The seed of one stream of a run. Its top bit is set, so it is no evaluation's seed."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0]) | 2**31


def seed_globals(seed: int, process: int) -> None:
    """For envs that draw from NumPy's or Python's global generator."""
    np.random.seed(derive_seed(seed, 2**31, process))
    random.seed(derive_seed(seed, 2**31 + 1, process))


def switch(cleanup: ExitStack, owner: object, name: str, value: object) -> None:
    """Set one of torch's process-wide switches, until the run ends."""
    cleanup.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def set_up_torch(args: Args, cleanup: ExitStack) -> torch.device:
    torch.manual_seed(derive_seed(args.seed))
    cleanup.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(args.torch_threads or min(count_cores(), 4))
    if os.environ.get("MUJOCO_GL", "").lower() == "osmesa":  # whose LLVM clashes with Triton's
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    # Once it has freed a block this large, glibc reuses smaller ones and stops paging them in.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    if not (args.cuda and torch.cuda.is_available()):
        # Before each step, optimisers ask the GPU whether it records a graph, which starts CUDA.
        question = "_accelerator_graph_capture_health_check"
        switch(cleanup, torch.optim.Optimizer, question, lambda _: None)
        return torch.device("cpu")
    if native := getattr(torch.backends, "python_native", None):  # torch 2.14's needs a C compiler
        switch(cleanup, native.triton, "enabled", False)
    switch(cleanup, torch.backends.cuda.matmul, "allow_tf32", args.tf32)
    if args.torch_deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which cuBLAS reads once
        switch(cleanup, torch.utils.deterministic, "fill_uninitialized_memory", False)
        cleanup.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        torch.ones(1, device="cuda").sum().item()
    except RuntimeError as error:  # such as a build of torch that has no kernels for this card
        cause = str(error).partition("\n")[0]
        raise RunError(f"torch finds a GPU and cannot use it ({cause}): add --no_cuda") from error
    return torch.device("cuda")


# Files


def write(path: Path, content: bytes | State) -> None:
    """The new file takes the place of the old one only once it is whole."""
    temporary = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as file:
            if isinstance(content, bytes):
                file.write(content)
            elif path.suffix == ".json":
                file.write(json.dumps(content, indent=2).encode() + b"\n")
            else:
                torch.save(map_arrays(content, lambda array: torch.as_tensor(array).cpu()), file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        temporary.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save buries it
        raise RunError(f"cannot write {path}: {cause or error}") from error


def map_arrays(value: Any, function: Callable[[Any], object]) -> Any:
    """A copy in plain dicts and lists, with `function` of each array and tensor."""
    if isinstance(value, dict):
        return {key: map_arrays(item, function) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [map_arrays(item, function) for item in value]
    if isinstance(value, np.ndarray | Tensor):
        return function(value)
    return value.item() if isinstance(value, np.generic) else value


def kinds_of(value: Any, key: str) -> Any:
    """What `write` forgets of a state, and `as_saved` brings back. It refuses all other types."""
    if type(value) in (dict, OrderedDict):
        return {name: kinds_of(item, f"{key}[{name!r}]") for name, item in value.items()}
    if type(value) in (list, tuple, deque):
        items = [kinds_of(item, key) for item in value]
        return [type(value).__name__, getattr(value, "maxlen", None), items]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        return value.dtype.name
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor):
        return "cuda" if getattr(value, "is_cuda", False) else None
    raise RunError(f"a checkpoint cannot hold {key}, a {type(value).__name__}: give plain values")


def as_saved(value: Any, kind: Any, device: torch.device) -> Any:
    if isinstance(kind, dict):
        return {name: as_saved(item, kind.get(name), device) for name, item in value.items()}
    if isinstance(kind, list):
        items = [as_saved(*pair, device) for pair in zip(value, kind[2], strict=True)]
        if kind[0] == "deque":
            return deque(items, maxlen=kind[1])
        return tuple(items) if kind[0] == "tuple" else items
    if kind == "cuda":
        return value.to(device)
    return np.asarray(value, kind)[()] if kind else value


def load(path: Path, *needed: str) -> State:
    """What a run stored in a .json or .pt file, which must have the `needed` keys."""
    try:
        if path.suffix == ".json":
            content = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:  # torch does not look at its checksums
                if archive.testzip():
                    raise zipfile.BadZipFile
            content = torch.load(path, map_location="cpu", weights_only=True)
        is_newer = content.get("format", 0) > FORMAT
    except Exception as error:
        cause = str(error).partition(". ")[0]
        raise RunError(f"{path} is cut off, damaged or not a run's file ({cause})") from error
    if is_newer:
        raise RunError(f"{path} has format {content['format']}: it needs a newer script")
    if missing := [key for key in needed if key not in content]:
        raise RunError(f"{path} is not the file that is needed here: it has no {missing[0]}")
    return content


def restore(part: Any, state: State, source: Path) -> None:
    try:
        part.load_state_dict(state)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1]
        raise RunError(f"{source} does not fit this script, env and sizes: {cause}") from error


def import_extra(module: str, packages: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RunError(f"a flag needs {module}: pip install {packages}") from error


# The experiment. What defines a run is read once, and a change to it makes another experiment.

# Every other flag is a learning setting: it names the folder, and cannot change on --resume.
BOOKKEEPING = "exp_name run_dir resume overwrite checkpoint_secs track keep_policies".split()
BOOKKEEPING += "eval_every eval_episodes cuda cuda_graphs torch_deterministic".split()
BOOKKEEPING += ["torch_threads", "num_workers", "log_info"]
FILE_NAME = re.compile(r'"[^"]*\.(?:xml|mjcf|urdf|yaml|yml|toml)"', re.IGNORECASE)  # in JSON
SECRET = re.compile(  # in JSON or Python: text under a key that names one, or a URL's password
    r"(?:(?:api|access|secret|private)[_-]?key|token|secret|pass(?:word|wd|phrase)|credential|"
    r"""authorization)s?["']?\s*(?::\s*str\s*)?[:=]\s*\[?["']"""
    r"""(?![^"']*\.(?:json|toml|xml|ya?ml)["'])[^"']|://[^/\s:@]*:[^/\s@{]+@""",
    re.IGNORECASE,
)


def learning_settings(args: Args) -> State:
    ignored = set(BOOKKEEPING)
    if args.reward_stop is not None:  # then the evaluations decide where the run ends
        ignored -= {"eval_every", "eval_episodes"}
    return {name: value for name, value in asdict(args).items() if name not in ignored}


def without_file_names(value: object) -> str:
    """As JSON. Models and config files count by their contents, wherever they are."""
    return FILE_NAME.sub('""', json.dumps(value, sort_keys=True))


def digest(*things: object) -> str:
    text = json.dumps(things, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]+", "_", text).encode()[:120].decode(errors="ignore").strip("._")


def find_modules(name: str, found: dict[str, Path]) -> None:
    """Add a module of the user's, its packages, and all of theirs that these name. Nothing runs."""
    parts = name.split(".")
    if parts[0] in {"", "__main__", "runtools", *sys.stdlib_module_names}:
        return
    try:
        spec: Any = importlib.util.find_spec(parts[0])
        root = Path(next(iter(spec.submodule_search_locations or [spec.origin]))).parent
    except (ValueError, AttributeError, TypeError):  # there is none, or it is from no file
        return
    if {"site-packages", "dist-packages"} & set(root.parts):
        return
    for stem in accumulate(parts, "{}/{}".format):
        for place in f"{stem}.py", f"{stem}/__init__.py":
            if place not in found and (root / place).is_file():
                found[place] = (root / place).resolve()
                for other in named_modules(found[place], package=place.split("/")[:-1]):
                    find_modules(other, found)


def named_modules(file: Path, package: list[str]) -> Iterator[str]:
    """Those that a file imports, or names in a string such as an entry point's "module:Name"."""
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*above, node.module, x.name])) for x in node.names)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:\S+", str(node.value)):
            yield str(node.value).partition(":")[0]


def is_model(file: Path) -> bool:
    is_xml = file.suffix.lower() in (".xml", ".mjcf", ".urdf")
    return is_xml and re.search(rb"<mujoco|<robot", file.read_bytes()) is not None


def with_its_parts(found: list[Path]) -> list[Path]:
    """Add all that MuJoCo may read for a model. mju_getXMLDependencies errs on some includes."""
    models = list(filter(is_model, found))
    text = "".join(model.read_text("utf-8", errors="replace") for model in models)
    folders = [".", *re.findall(r"""dir\s*=\s*["'](.*?)["']""", text)]  # such as meshdir
    names = re.findall(r"""\bfile\w*\s*=\s*["'](.*?)["']""", text)
    places = product({model.parent for model in models}, folders, names)
    new = {Path(os.path.abspath(Path(*place))) for place in places} - set(found)
    parts = sorted(filter(Path.is_file, new))
    return with_its_parts(found + parts) if parts else found


def find_env_files(env_id: str, named: list[Path]) -> dict[str, Path]:
    """The user's modules, and the models and config files `named`, by their copies' places."""
    module, files = env_id.rpartition(":")[0], dict[str, Path]()
    if not module and (spec := gym.registry.get(env_id)):  # a program may have registered it
        module = getattr(spec.entry_point, "__module__", str(spec.entry_point).partition(":")[0])
    find_modules(module, files)
    for number, file in enumerate(named):
        if file.is_file():
            kind, needed = "model" if is_model(file) else "config", with_its_parts([file])
            root = os.path.commonpath([each.parent for each in needed])
            files |= {f"{kind}-{number}/{x.relative_to(root).as_posix()}": x for x in needed}
    return files


def digest_models(args: Args) -> str:
    """Of what a new env has compiled, wherever its code found the MuJoCo models."""
    try:
        env = Env(args)
    except RunError:  # as with a half-edited model. The run's own env tells the cause
        return ""
    saved = []
    with closing(env):
        for model in (value for layer in env.layers for value in vars(layer).values()):
            if isinstance(model, mujoco.MjModel):
                saved.append(np.zeros(mujoco.mj_sizeModel(model), np.uint8))
                mujoco.mj_saveModel(model, None, saved[-1])
    return digest(saved) if saved else ""


def find_source(flags: State) -> Path:
    """The policy file of --init_from. A run that is resumed by its --run_dir has its own copy."""
    own_copy = Path(flags.get("run_dir", ""), "init_from.pt").expanduser()
    if flags.get("resume") and flags.get("run_dir") and own_copy.is_file():
        return own_copy
    path = Path(flags["init_from"]).expanduser()
    if not (path.is_file() or (path / "policy.pt").is_file()):
        raise RunError(f"--init_from {path} is neither a policy file nor a run folder with one")
    return path if path.is_file() else path / "policy.pt"


class Definition:
    """The script, the learning settings, and the contents of the files that they name."""

    def __init__(self, args: Args) -> None:
        self.args, kwargs = args, json.dumps(args.env_kwargs, sort_keys=True)
        is_stored = args.resume and Path(args.run_dir, "config.json").expanduser().exists()
        if SECRET.search(kwargs) and not (args.run_dir and is_stored):
            raise RunError(
                "--env_kwargs holds a key, token or password, which would go into the run's name "
                "and files: have the env read it from a config file or an environment variable"
            )
        names = FILE_NAME.findall(kwargs)
        named = [Path(os.path.abspath(os.path.expanduser(json.loads(name)))) for name in names]
        self.files = find_env_files(args.env_id, named)
        self.contents = {place: file.read_bytes() for place, file in self.files.items()}
        by_folder = [(os.path.dirname(place), digest(x)) for place, x in self.contents.items()]
        self.env_hash = digest(sorted(by_folder))
        self.models = digest_models(args) if self.files else ""
        if self.models and self.models != digest_models(args):  # each env draws its own
            self.models = ""
        self.source = find_source(asdict(args)).read_bytes() if args.init_from else b""

        settings, self.name = learning_settings(args), args.exp_name
        usual = default_flags(settings) | {"env_id": args.env_id, "seed": args.seed}
        for name, value in settings.items():
            if value != usual[name]:
                self.name += f",{name}={safe_name(str(value).replace(', ', '_'))}"
        settings |= {"seed": None, "init_from": digest(self.source), "other": other_inputs(args)}
        built_in = [name for name, file in zip(names, named, strict=True) if not file.is_file()]
        self.hash = digest(
            SCRIPT, without_file_names(settings), built_in, self.env_hash, self.models
        )
        experiment = Path("runs", safe_name(args.env_id), f"{safe_name(self.name)}-{self.hash}")
        self.folder = Path(args.run_dir or experiment / f"seed_{args.seed}").expanduser()

    def env_is_unchanged(self) -> bool:
        now = {place: file.read_bytes() for place, file in self.files.items() if file.is_file()}
        has_its_models = not self.models or self.models == digest_models(self.args)
        return now == self.contents and has_its_models


def run_folder(args: Args) -> Path:
    return Definition(replace(args)).folder


def load_initial_weights(args: Args, run: "Run", agent: Agent) -> None:
    """--init_from. The agent then acts as the source did, or the run is refused."""
    if not args.init_from or (args.resume and (run.folder / "checkpoint.pt").exists()):
        return
    path = find_source(asdict(args))
    source = load(path, "agent", "env_id")
    run.env.check_inputs(source, path)
    for name, theirs in source.get("settings", {}).items():
        if digest(theirs) != digest(ours := getattr(args, name, theirs)):
            raise RunError(f"{path} was trained with --{name} {theirs}, not {ours}")
    kept = {name: agent.state_dict()[name] for name in kept_weights(args)}
    restore(agent, source["agent"] | kept, path)
    if "networks" in source and how_it_acts(describe(agent, run.env, [])) != how_it_acts(source):
        raise RunError(f"{path} would act otherwise: give the flags that it was trained with")


def how_it_acts(policy: State) -> object:
    kinds = [head["kind"] for head in policy.get("heads", [])]
    return kinds, map_arrays(policy.get("networks"), lambda array: array.tolist())


# The run folder

RUN_FILES = "result.json checkpoint.pt policy.pt best_policy.pt policies/step_*.pt".split()
EVENT_FILES = "events.out.tfevents.*"


def find_files(folder: Path, patterns: list[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def lock(file: Path, cleanup: ExitStack) -> bool:
    """SQLite's lock is the portable one in the standard library. It ends with the process."""
    with suppress(sqlite3.Error):
        database = cleanup.enter_context(closing(sqlite3.connect(file, timeout=0.2)))
        database.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        return True
    return False


def take_folder(folder: Path, cleanup: ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not lock(folder / ".lock", cleanup):  # some clusters' file systems lock no file at all
            with tempfile.TemporaryDirectory(dir=folder) as scratch, ExitStack() as trial:
                if lock(Path(scratch, ".lock"), trial):
                    raise OSError("another process is training there")
    except OSError as error:
        raise RunError(f"cannot use {folder}: {error}; choose another --run_dir") from error


def check_folder(args: Args, folder: Path) -> State:
    """Refuse to harm what the folder holds. Return the config and result of a run to resume."""
    if not (folder / "config.json").exists():
        if others := find_files(folder, [*RUN_FILES, EVENT_FILES]):
            raise RunError(f"{others[0]} is not from one of our runs: choose another --run_dir")
        return {}
    config = load(folder / "config.json", "format", "algorithm", "args")
    if args.resume == args.overwrite:
        raise RunError(f"{folder} holds a run: add either --resume, --overwrite or an --exp_name")
    if args.overwrite:
        return {}
    if config["algorithm"] != ALGORITHM:
        raise RunError(f"--resume: {folder} holds a run of {config['algorithm']}")
    for name, value in learning_settings(args).items():
        before = config["args"].get(name, value)
        if name != "total_time_steps" and without_file_names(before) != without_file_names(value):
            raise RunError(f"--resume cannot change --{name} from {before} to {value}")
    file = folder / "result.json"
    result = load(file, "steps", "eval_return") if file.exists() else None
    is_earlier = result in [each["result"] for each in config.get("earlier", [])]
    return config | {"result": None if is_earlier else result}


def find_result(args: Args, config: State) -> State:
    """The result that the run has already reached with this budget, if it has."""
    for each in [*config.get("earlier", []), config]:
        if each["result"] and each["args"]["total_time_steps"] == args.total_time_steps:
            if each["args"]["eval_episodes"] != args.eval_episodes:
                raise RunError("--eval_episodes: this run has finished; use rl-play --episodes")
            return each["result"]
    if args.total_time_steps < (budget := config["args"]["total_time_steps"]):
        raise RunError(f"--resume cannot lower --total_time_steps from {budget}")
    return {}


def clear_folder(args: Args, definition: Definition) -> None:
    """For a start from step 0. Weights go only where --overwrite asks for that."""
    folder = definition.folder
    if args.resume and find_files(folder, RUN_FILES):
        raise RunError(f"{folder} has no checkpoint: use it in --init_from, or --overwrite it")
    if args.init_from:  # first, since its source may be one of the files that go
        write(folder / "init_from.pt", definition.source)
    elif args.overwrite:
        (folder / "init_from.pt").unlink(missing_ok=True)
    for file in find_files(folder, [*RUN_FILES, "script-????????.py"]):
        file.unlink()


def record_experiment(args: Args, definition: Definition, before: State, steps: int) -> State:
    """Copy what defines the run into its folder, and return what config.json says of that."""
    folder, script = definition.folder, f"script-{digest(SCRIPT)}.py"
    env = {"folder": f"env-{definition.env_hash}", "hash": definition.env_hash}
    env["models"] = definition.models
    write(folder / script, SCRIPT.encode())
    for place, content in definition.contents.items():
        has_secret = place.endswith(".py") and SECRET.search(content.decode(errors="replace"))
        if not (has_secret or place.startswith("config-")):  # which may hold one too
            write(folder / env["folder"] / place, content)
    config: State = {"format": FORMAT, "algorithm": ALGORITHM, "name": definition.name}
    config |= {"hash": definition.hash, "definition": definition.hash, "script": script}
    config |= {"args": asdict(args), "cwd": os.getcwd(), "earlier": []}
    config["env"] = env | {"files": {place: str(file) for place, file in definition.files.items()}}
    if before:  # it goes on as another experiment, and keeps what the earlier one reached
        if before["result"]:
            write(folder / f"policies/step_{steps}.pt", (folder / "policy.pt").read_bytes())
            steps = before["args"]["total_time_steps"]  # alike for all seeds, wherever each ended
        config["hash"] = digest(before["hash"], steps, definition.hash)
        config["earlier"] = [*before["earlier"], before | {"changed_at": steps, "earlier": []}]
    return config


def record_start(args: Args, device: torch.device, before: State) -> State:
    """What config.json says of the latest start."""
    versions = {module.__name__: module.__version__ for module in (torch, gym, mujoco, np)}
    about: State = {"versions": versions | {"python": sys.version.split()[0]}}
    about["typed"] = args.typed  # type: ignore[attr-defined]
    about["mujoco_versions"] = sorted({mujoco.__version__, *before.get("mujoco_versions", [])})
    about["device"] = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--verify", "--quiet", "HEAD"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL)
        return about | {"git_commit": commit.strip()}
    return about | {"git_commit": None}


class Curves:
    """The TensorBoard file, and its mirror at Weights & Biases."""

    def __init__(self, args: Args, folder: Path, steps: int, experiment: str) -> None:
        # Records are written directly: SummaryWriter costs several times as much for each point.
        path = folder / f"events.out.tfevents.{time.time_ns()}"
        self.file = RecordWriter(path.open("wb", buffering=0))
        self.write(file_version="brain.Event:2")
        start = SessionLog(status=SessionLog.START)
        for _ in range(2):  # TensorBoard forgets the points from here on, but not at a first START
            self.write(step=steps + 1 if steps else 0, session_log=start)
        rows = "".join(f"\n|{name}|`{value}`|" for name, value in asdict(args).items())
        self.write(summary=text_summary("hyperparameters", "|flag|value|\n|-|-|" + rows))
        self.tracker = None
        if args.track:  # the first file that still holds points names the run over all its starts
            first = min(file.name for file in folder.glob(EVENT_FILES) if file.stat().st_size)
            options = {"name": str(folder), "group": experiment, "config": asdict(args)}
            options |= {"id": digest(first), "resume": "allow", "dir": str(folder)}
            self.tracker = import_extra("wandb", "wandb").init(**options)
            self.tracker.define_metric("*", step_metric="global_step")

    def write(self, **content: object) -> None:
        self.file.write(Event(wall_time=time.time(), **content).SerializeToString())

    def log(self, metrics: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self.write(step=step, summary=Summary(value=values))
        if self.tracker:
            self.tracker.log(metrics | {"global_step": step})

    def close(self) -> None:
        self.file.close()
        if self.tracker:  # a stop is no failure
            self.tracker.finish(exit_code=int(isinstance(sys.exception(), Exception)))


# The run


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    steady_steps: int = 0  # without start-up, warm-up, evaluation and saving
    steady_seconds: float = 1e-9
    episodes: deque[tuple[int, float]] = field(default_factory=deque)  # step, return: last tenth
    evaluations: list[tuple[int, float, float]] = field(default_factory=list)  # step, mean, std
    event_sizes: dict[str, int] = field(default_factory=dict)  # at the checkpoint
    latest: dict[int, tuple[int, float]] = field(default_factory=dict)  # each env's last episode
    longest: int = 0  # of all episodes
    ends_in_nan: int = 0
    held: tuple[int, float | None] = 0, None  # until that step, train_return is this

    def train_return(self, envs: int) -> float | None:
        """Envs start together, so their long episodes end in waves, which a tenth can miss."""
        counts = Counter((step - 1) % envs for step, _ in self.episodes)
        logged = min(envs, MOST_LOGGED)
        if sum(count >= 2 for count in counts.values()) >= logged:
            return float(np.mean([score for _, score in self.episodes]))
        if self.steps < self.held[0] and self.held[1] is not None:
            return self.held[1]
        if len(self.latest) < logged:
            return None
        ends, scores = zip(*self.latest.values(), strict=True)
        is_overdue = self.steps - max(ends) > (self.longest + 1) * envs
        return None if is_overdue and not self.episodes else float(np.mean(scores))


class Run:
    """A run's folder, curves, evaluations and checkpoints. A mistake before `start` leaves none."""

    curves: Curves
    bar: tqdm

    def __init__(self, args: Args, cleanup: ExitStack, device: torch.device) -> None:
        self.args, self.cleanup = args, cleanup
        self.device = self.env_device = device  # a batched simulator may say otherwise
        self.definition = Definition(args)
        self.folder = self.definition.folder
        if args.track:
            import_extra("wandb", "wandb")
        seed_globals(args.seed, 0)
        self.env = cleanup.enter_context(closing(Env(args, args.eval_episodes)))
        check_settings(args, self.env)
        check_env(self.env)
        self.recent_obs: deque[np.ndarray] = deque(maxlen=64)
        if not self.env.is_batched:  # open_batch tries those
            steps, self.episodes_repeat = try_seeds(args, first_steps)
            self.recent_obs.extend(np.array(steps, np.float32)[:, :-1])
        self.checks: list[Callable[[], None]] = []  # which must pass before anything is saved
        self.parts: State = {}
        self.config: State = {}
        self.result: State = {}
        self.snapshot: State = {}  # of what changes while envs play, from before they did
        self.progress, self.clock, self.next_save = Progress(), time.perf_counter(), math.inf
        self.signal, self.is_consistent = 0, True
        self.say_once = cache(say)

    @property
    def steps(self) -> int:
        return self.progress.steps

    def start(self, **parts: Any) -> None:
        """Take the folder. Checkpoints hold `parts`, which have state_dict and load_state_dict."""
        args, folder, self.parts = self.args, self.folder, parts
        check_agent(self.parts["agent"], self.env)
        for name, part in self.parts.items():  # this also has the workers make their envs
            kinds_of(part.state_dict(), name)
        if not self.definition.env_is_unchanged():
            raise RunError("the env's files have changed while the run started: start it again")
        take_folder(folder, self.cleanup)
        before = check_folder(args, folder)
        self.result = find_result(args, before) if before else {}
        if self.result:
            return
        self.prepare_folder(before)
        self.open_logs()
        self.take_snapshot()
        self.next_save = time.perf_counter() + (args.checkpoint_secs or math.inf)
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
        self.cleanup.push(self.save_if_stopped)

    def prepare_folder(self, before: State) -> None:
        """Load its checkpoint or clear it, and record the experiment that goes on there."""
        args, folder = self.args, self.folder
        if before and (folder / "checkpoint.pt").exists():
            if before["format"] < FORMAT:
                command = shlex.join(["rl-runs", str(folder), "--upgrade"])
                raise RunError(f"{folder} is from an earlier release: first run {command}")
            self.load_checkpoint()
        else:
            clear_folder(args, self.definition)
            before = {}
        for file in folder.glob(EVENT_FILES):  # a watching TensorBoard stalls on a removed file
            os.truncate(file, min(self.progress.event_sizes.get(file.name, 0), file.stat().st_size))
        if before.get("definition") == self.definition.hash:
            self.config = {key: value for key, value in before.items() if key != "result"}
            self.config["args"] |= {x: getattr(args, x) for x in asdict(args) if x in BOOKKEEPING}
        else:
            self.config = record_experiment(args, self.definition, before, self.steps)
        write(folder / "config.json", self.config | record_start(args, self.device, before))

    def open_logs(self) -> None:
        args, folder = self.args, self.folder
        self.curves = Curves(args, folder, self.steps, self.config["hash"])
        self.cleanup.callback(self.curves.close)
        place = "the GPU" if self.device.type == "cuda" else "the CPU"
        place += " (no GPU found)" if args.cuda and not torch.cuda.is_available() else ""
        if self.env_device.type != self.device.type:
            place += f", with the simulator on {self.env_device},"
        say(f"Training on {place} from step {self.steps:,}, in {folder}")
        style: State = {"unit": "step", "unit_scale": True, "disable": sys.stderr is None}
        style["mininterval"] = 0.5 if os.isatty(2) else 30  # keeps log files short
        self.bar = tqdm(total=args.total_time_steps, initial=self.steps, **style)
        self.cleanup.callback(self.bar.close)

    def continues(self, steps: int) -> bool:
        """Whether so many more steps are to come. It evaluates and saves first, if that is due."""
        args, evaluations = self.args, self.progress.evaluations
        if self.result or self.steps + steps > args.total_time_steps:
            return False
        self.bar.update(self.steps - self.bar.n)
        latest = evaluations[-1][0] if evaluations else 0
        if args.eval_every and self.steps // args.eval_every > latest // args.eval_every:
            self.evaluate()
        if time.perf_counter() >= self.next_save:
            self.save_checkpoint()
        self.lap()
        means = [mean for _, mean, _ in evaluations[-2:]]
        return args.reward_stop is None or len(means) < 2 or min(means) < args.reward_stop

    @contextmanager
    def changing(self) -> Iterator[None]:
        """The run changes only in here, and a signal waits. Anywhere else, it can be saved."""
        self.is_consistent = False
        yield
        self.is_consistent = True  # an exception leaves the last checkpoint as it is
        if self.signal:
            self.stop()

    def advance(
        self, steps: int, obs: Rows, episodes: list[Episode], metrics: State, warm_up: bool
    ) -> None:
        """Count and log the steps that were just learned from, at the end of a `changing` block."""
        for tag, value in metrics.items():
            if tag.startswith("losses/") and not math.isfinite(value):
                raise RunError(f"{tag} is {value} at step {self.steps}: try a lower learning rate")
        progress, seconds = self.progress, self.lap()
        progress.steps += steps
        if not warm_up:
            progress.steady_steps += steps
            progress.steady_seconds += seconds
        for episode in episodes:
            self.log_episode(episode)
        while progress.episodes and progress.episodes[0][0] <= 0.9 * self.steps:
            progress.episodes.popleft()
        if metrics:
            speed = progress.steady_steps / progress.steady_seconds
            self.curves.log(metrics | {"charts/SPS": speed}, self.steps)
        if metrics or isinstance(obs, np.ndarray):  # a GPU is waited for only with the metrics
            rows = obs.reshape(-1, self.env.obs_size)
            sample = torch.as_tensor(rows[:: len(rows) // 64 + 1])
            self.recent_obs.extend(to_numpy(sample).copy())
        self.take_snapshot()

    def log_episode(self, episode: Episode) -> None:
        progress, (step, score, length, info) = self.progress, episode
        if info.get("ends_in_nan"):
            progress.ends_in_nan += 1
            self.curves.log({"charts/episodes_ended_by_nan": progress.ends_in_nan}, step)
        if info.get("is_unlogged"):
            return
        about = {"charts/episodic_return": score, "charts/episodic_length": length}
        for key in self.args.log_info:
            if key in info:
                about[f"info/{key}"] = info[key]
            elif not progress.latest:
                say(f"--log_info {key}: the first episode's last info has no such key.")
        self.curves.log(about, step)
        self.bar.set_postfix_str(f"return {score:,.1f}", refresh=False)
        progress.episodes.append((step, score))
        progress.latest[(step - 1) % self.args.num_envs] = step, score
        progress.longest = max(progress.longest, length)

    def take_snapshot(self) -> None:
        collector = self.parts["collector"].state_dict()
        self.snapshot = {"collector": collector, "rng": torch.get_rng_state()}

    def lap(self) -> float:
        before, self.clock = self.clock, time.perf_counter()
        self.progress.seconds += self.clock - before
        return self.clock - before

    def policy(self, agent: Agent) -> Policy:
        """The agent as it is now, to play on the CPU."""
        if description := describe(agent, self.env, self.recent_obs):
            return partial(act_in_numpy, description)
        self.say_once("This agent plays through torch, which is slower. Use rl-play --use_script.")
        return partial(act_in_torch, copy.deepcopy(agent).cpu().eval())

    def evaluate(self, is_last: bool = False) -> None:
        args, evaluations = self.args, self.progress.evaluations
        if is_last or not evaluations:  # an env may crash, and no policy should lack a checkpoint
            self.save_checkpoint()
        with ExitStack() as stack, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            env = self.env  # made at the start: a new one would read files that have been edited
            if self.definition.env_is_unchanged():
                env = stack.enter_context(closing(Env(args, args.eval_episodes)))
            env.set_state(self.snapshot["collector"]["envs"][0]["env_state"])
            measured = measure(args, play_evaluation(self, env, self.policy(self.parts["agent"])))
        means = {f"eval/{key}": float(np.mean(each)) for key, each in measured.items() if each}
        mean, std = means["eval/episodic_return"], float(np.std(measured["episodic_return"]))
        with self.changing():
            self.check()
            self.curves.log(means, self.steps)
            is_best = all(mean > earlier for _, earlier, _ in evaluations)
            evaluations.append((self.steps, mean, std))
            self.save_policy("policy.pt")
            if is_best:
                self.save_policy("best_policy.pt")
            if args.keep_policies:
                self.save_policy(f"policies/step_{self.steps}.pt")

    def check(self) -> None:
        if not all(each.isfinite().all() for each in self.parts["agent"].state_dict().values()):
            raise RunError("the weights are NaN or infinite: try a lower learning rate")
        for check in self.checks:
            check()

    def save_policy(self, name: str) -> None:
        args, agent, evaluations = self.args, self.parts["agent"], self.progress.evaluations
        content = describe(agent, self.env, self.recent_obs)
        content |= {"format": 1, "algorithm": ALGORITHM, "steps": self.steps, "env_id": args.env_id}
        content |= {"agent": agent.state_dict(), "script": self.config["script"]}
        content["settings"] = {name: getattr(args, name) for name in SHAPING_FLAGS}
        content |= {"env": self.config["env"], "input_names": self.env.input_names}
        content["env_kwargs"] = json.dumps(self.config["args"]["env_kwargs"])
        content["env_state"] = self.snapshot["collector"]["envs"][0]["env_state"]
        content["wrappers"] = [type(layer).__name__ for layer in self.env.layers[:-1]]
        if evaluations and evaluations[-1][0] == self.steps:
            content |= {"eval_return": evaluations[-1][1], "eval_episodes": args.eval_episodes}
        write(self.folder / name, content)

    def save_checkpoint(self, message: str = "") -> None:
        start, every = time.perf_counter(), self.args.checkpoint_secs
        with self.changing():
            self.check()
            if every:
                events = self.folder.glob(EVENT_FILES)
                self.progress.event_sizes = {file.name: file.stat().st_size for file in events}
                state = {k: x.state_dict() for k, x in self.parts.items() if k not in self.snapshot}
                state |= self.snapshot
                state["kinds"] = {name: kinds_of(state[name], name) for name in self.parts}
                state |= {"format": FORMAT, "algorithm": ALGORITHM}
                state["input_names"] = self.env.input_names
                state |= {"progress": vars(self.progress), "recent_obs": np.array(self.recent_obs)}
                if self.device.type == "cuda":
                    state["cuda_rng"] = torch.cuda.get_rng_state()
                write(self.folder / "checkpoint.pt", state)
            self.save_policy("policy.pt")
            if message:
                say(message)
        end = time.perf_counter()
        self.next_save = end + max(every or math.inf, 50 * (end - start))  # under 2% of the time

    def load_checkpoint(self) -> None:
        path = self.folder / "checkpoint.pt"
        state = load(path, "progress", "recent_obs", *self.parts)
        self.env.check_inputs(state, path)
        for name, part in self.parts.items():
            kinds = state.get("kinds", {}).get(name)
            restore(part, as_saved(state.pop(name), kinds, self.device), path)
        self.progress = progress = Progress(**state["progress"])
        progress.episodes, envs = deque(progress.episodes), self.args.num_envs
        for step, score in progress.episodes:  # an older checkpoint has only these
            progress.latest[(step - 1) % envs] = step, score
        if self.env.is_batched:  # its episodes start anew, and the short ones end first
            progress.held = self.steps + 2 * progress.longest * envs, progress.train_return(envs)
        self.recent_obs = deque(state["recent_obs"].numpy(), maxlen=64)
        torch.set_rng_state(state["rng"])
        if self.device.type == "cuda" and "cuda_rng" in state:
            torch.cuda.set_rng_state(state["cuda_rng"])

    def on_signal(self, number: int, frame: object) -> None:
        if not self.signal:  # a second one must not interrupt the save
            self.signal = number
            if self.is_consistent:
                self.stop()

    def stop(self) -> NoReturn:
        raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def save_if_stopped(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error and self.is_consistent and not self.result:
            advice = "add --resume to go on" if self.args.checkpoint_secs else "its policy is saved"
            self.save_checkpoint(f"Stopped at step {self.steps:,} in {self.folder}: {advice}.")
            if isinstance(error, SystemExit):  # a signal's would have been raised again by now
                raise RunError("the env called sys.exit") from error

    def finish(self) -> State:
        progress, result = self.progress, self.result
        if not result:
            if not progress.evaluations or progress.evaluations[-1][0] != self.steps:
                self.evaluate(is_last=True)
            self.lap()
            self.save_checkpoint()
            with self.changing():
                result |= {"steps": self.steps, "seconds": progress.seconds}
                result["sps"] = progress.steady_steps / progress.steady_seconds
                result["train_return"] = progress.train_return(self.args.num_envs)
                _, result["eval_return"], result["eval_std"] = progress.evaluations[-1]
                write(self.folder / "result.json", result)
            self.bar.total = self.bar.n = self.steps
            self.bar.close()
        say(f"Evaluation return {result['eval_return']:,.1f} after {result['steps']:,} steps.")
        say(f"See the finished run with: tensorboard --logdir {shlex.quote(str(self.folder))}")
        return result


# The command line


def convert(value: Any, kind: Any, low: float, high: float) -> object:
    """What typed words, or a Python value, mean. A ValueError says what was expected."""
    origin, inner, word = get_origin(kind), get_args(kind), str(value).lower()
    if origin is UnionType:
        return None if word == "none" else convert(value, inner[0], low, high)
    if origin is tuple:
        words = re.findall(r"[^\s,()[\]]+", " ".join(map(str, np.ravel(value))))
        return tuple(convert(each, inner[0], low, high) for each in words)
    if origin is Literal or kind is bool:
        truth = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
        choices = truth if kind is bool else {choice: choice for choice in inner}
        if word not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return choices[word]
    if origin is dict:
        with suppress(ValueError, TypeError):
            content = json.loads(value) if isinstance(value, str) else copy.deepcopy(value)
            if json.dumps(content).startswith("{"):
                return content
        raise ValueError("""a JSON object, such as '{"size": 0.5, "noisy": false}'""")
    if kind in (int, float):
        with suppress(ValueError):
            if low <= (number := float(word)) <= high and kind(number) == number:
                return kind(number)
        whole = "whole " if kind is int else ""
        raise ValueError(f"a {whole}number from {low:g} to {high:g}")
    return kind(value)


def read_setting(setting: Field, value: object) -> object:
    try:
        return convert(value, setting.type, *setting.metadata.get("range", (-1e15, 1e15)))
    except ValueError as error:
        raise RunError(f"--{setting.name} must be {error}, not {value!r}") from None


def read_settings(args: Args, typed: list[str] | None) -> list[str]:
    """Check the given settings, and return their names.

    The others come from the run to resume, from --init_from or from the defaults, in that order.
    """
    given = {}
    for setting in fields(args):
        if getattr(args, setting.name) is not setting.default:
            given[setting.name] = read_setting(setting, getattr(args, setting.name))
    flags, config = dict(given), Path(str(given.get("run_dir")), "config.json").expanduser()
    typed = list(given) if typed is None else typed
    if given.get("resume") and given.get("run_dir") and config.exists():
        if (stored := load(config, "algorithm", "args"))["algorithm"] == ALGORITHM:
            flags = default_flags({}) | stored["args"]  # --tuned sets no flag that the run lacks
            flags |= {"overwrite": False} | given
            typed = typed + stored.get("typed", [])
            if "cuda_graphs" not in typed:  # its default is this script's, not the earlier one's
                flags.pop("cuda_graphs", None)
    if flags.get("init_from"):
        with suppress(RunError):  # a program may make its Args before it trains the source
            shaped = load(find_source(flags)).get("settings", {})
            flags = {name: shaped[name] for name in SHAPING_FLAGS if name in shaped} | flags
    flags = default_flags(flags) | flags
    for setting in fields(args):
        setattr(args, setting.name, read_setting(setting, flags[setting.name]))
    if args.env_id not in gym.registry:
        by_lower_case = {env_id.lower(): env_id for env_id in gym.registry}
        args.env_id = by_lower_case.get(args.env_id.lower(), args.env_id)
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not look here by itself
    return sorted(set(typed))


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message} (see --help)")


def build_parser() -> Parser:
    """A flag for each field of Args. It only gathers words, which Args reads."""

    def show(value: object) -> str:
        return " ".join(map(str, np.ravel(np.array(value, object)))) or "unset"

    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(usage="%(prog)s [flags]", description=__doc__, formatter_class=layout)
    parser.allow_abbrev, parser.argument_default = False, argparse.SUPPRESS
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e3 is taken for a flag
    add, defaults = parser.add_argument, default_flags({})
    for setting in fields(Args):
        name, kind, about = setting.name, setting.type, setting.metadata
        if about.get("group"):
            add = parser.add_argument_group(about["group"]).add_argument
        tuned = "" if about.get("tuned") is None else f"; tuned: {show(about['tuned'])}"
        text = f"{about.get('text', '')} (default: {show(defaults[name])}{tuned})"
        options: State = {"metavar": "X", "help": text.replace("%", "%%")}
        if kind is bool:
            options |= {"metavar": "True|False", "nargs": "?", "const": "true"}
            add(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
        elif get_origin(kind) is tuple:
            options["nargs"] = "+"
        elif get_origin(kind) is Literal:
            options["metavar"] = "|".join(get_args(kind))
        aliases = ["--total_timesteps"] if name == "total_time_steps" else []
        add(f"--{name}", *aliases, **options)
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    def with_underscores(name: re.Match[str]) -> str:
        return name[0].lower().replace("-", "_")

    words = sys.argv[1:] if argv is None else map(str, argv)
    words = [re.sub(r"(?<=^--)[\w-]+", with_underscores, word) for word in words]
    return Args(**vars(build_parser().parse_args(words)))


def main() -> None:
    try:
        train(parse_args())
    except Exception as error:
        cause = " ".join(str(error).split())
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in cause:
            sys.exit(f"error: out of memory: lower the buffer's or the networks' size ({cause})")
        is_full = getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if isinstance(error, RunError) or is_full:
            sys.exit(f"error: {cause}")
        raise
    except KeyboardInterrupt:  # a shell loop stops only if its command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
