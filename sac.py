# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.1,<2", "numpy", "tensorboard", "tqdm"]
# ///
"""Soft Actor-Critic (SAC) with a value network (arXiv 1801.01290, temperature from 1812.05905).

    python sac.py --env_id HalfCheetah-v4
    python sac.py --env_id Pendulum-v1 --autotune False --alpha 0.1 --total_time_steps 2e4 --seed 2
    tensorboard --logdir runs

SAC keeps its steps in a replay buffer. From random batches of them, two critics learn what an
action is worth, a value network learns what a state is worth, entropy included, and the actor
seeks actions that the warier critic likes. The method is `compute_loss`, and the loop is `train`.
"""

import argparse
import copy
import difflib
import hashlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from types import UnionType
from typing import IO, Any, Literal, NamedTuple, NoReturn, Self, get_args, get_origin

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils.tensorboard.summary import text as text_summary
from tqdm import tqdm

ALGORITHM = "sac"

# --- Settings -------------------------------------------------------------------------------------


def flag(default: Any, text: str, low: float = 0, high: float = 1e15, group: str = "") -> Any:
    """A setting with its help text and its range. `group` starts a new section of --help."""
    about = {"text": text, "low": low, "high": high, "group": group}
    return field(default_factory=lambda: copy.copy(default), metadata=about)


@dataclass
class Args:
    env_id: str = flag("HalfCheetah-v4", "a Gymnasium id, or module:Name-v0", group="task")
    env_kwargs: dict[str, Any] = flag({}, "a JSON object for gym.make")
    seed: int = flag(1, "every random stream derives from it")
    total_time_steps: int = flag(1_000_000, "env steps, warm-up included", low=1)

    alpha: float = flag(0.2, "the temperature: the weight of entropy", low=1e-9, group="SAC")
    autotune: bool = flag(True, "tune it toward an entropy of -1 for each action dimension")
    policy_delay: int = flag(1, "updates of the critics for each one of the actor", low=1)
    mean_reg: float = flag(0.0, "a penalty on the squared mean, before tanh")
    std_reg: float = flag(0.0, "a penalty on the squared deviation")
    pre_tanh_reg: float = flag(0.0, "a penalty on the squared action, before tanh")

    num_envs: int = flag(1, "envs that play side by side", low=1, group="experience")
    buffer_size: int = flag(1_000_000, "the latest steps that are kept", low=1)
    learning_starts: int = flag(5000, "warm-up steps, with random actions")
    norm_obs: bool = flag(False, "standardise observations by the moments of the warm-up")

    gamma: float = flag(0.99, "the discount", high=1, group="update")
    tau: float = flag(0.005, "how far a target moves toward its network in an update", high=1)
    batch_size: int = flag(256, "samples in one update", low=1)
    updates_per_step: float = flag(1.0, "updates for each env step, of all envs together", low=1e-9)
    train_every: int = flag(1, "env steps between bursts of updates", low=1)
    learning_rate: float = flag(3e-4, "Adam's step size")
    actor_lr: float | None = flag(None, "the actor's own rate")
    critic_lr: float | None = flag(None, "the critics' own rate")
    lr_schedule: tuple[float, ...] = flag((1.0,), "factors on the rates, spread over the run")
    actor_grad_norm: float | None = flag(None, "longer gradients are scaled to it", low=1e-9)
    critic_grad_norm: float | None = flag(None, "the same for the critics", low=1e-9)

    hidden_sizes: tuple[int, ...] = flag((256, 256), "the actor's layers", low=1, group="networks")
    critic_sizes: tuple[int, ...] = flag((256, 256), "the critics' layers", low=1)
    activation: Literal["tanh", "relu", "elu", "silu"] = flag("relu", "after each hidden layer")
    layer_norm: bool = flag(False, "normalise the critics' hidden layers")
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
    torch_deterministic: bool = flag(True, "use repeatable GPU kernels")
    torch_threads: int | None = flag(None, "unset: one for each core, up to 4", low=1, high=1024)


# --- The method. Actions are between -1 and 1 everywhere but in `to_env_action`. ------------------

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


def q_values(critics: nn.Module, obs: Tensor, action: Tensor, count: int) -> Tensor:
    """What each of the first `count` critics says: [count, samples]."""
    return critics(torch.cat([obs, action], -1).expand(count, -1, -1)).squeeze(-1)


@contextmanager
def frozen(module: nn.Module) -> Iterator[nn.Module]:
    """Gradients pass through the module, and none is computed for its weights."""
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in learning:
        parameter.requires_grad = False
    yield module
    for parameter in learning:
        parameter.requires_grad = True


class Agent(nn.Module):
    """The actor gives a mean and a log deviation for each action. It may be any module."""

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        self.action_space = env.action_space
        obs_size, action_size = env.obs_size, gym.spaces.flatdim(env.action_space)
        critic = partial(feedforward, activation=args.activation, layer_norm=args.layer_norm)
        twins = partial(StackedLinear, 2)
        self.actor = feedforward([obs_size, *args.hidden_sizes, 2 * action_size], args.activation)
        self.critics = critic([obs_size + action_size, *args.critic_sizes, 1], linear=twins)
        self.value = critic([obs_size, *args.critic_sizes, 1])
        self.target_value = copy.deepcopy(self.value).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.obs_moments = Moments(obs_size, **({} if args.her == "none" else GOAL_SCALING))


def tanh_gaussian_log_prob(noise: Tensor, log_std: Tensor, pre_tanh: Tensor) -> Tensor:
    """Of tanh(pre_tanh), where pre_tanh = mean + std * noise."""
    gaussian = -0.5 * (noise * noise + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(x)^2), in a form that stays exact where tanh rounds to 1
    log_slope = 2 * (math.log(2) - pre_tanh - nn.functional.softplus(-2 * pre_tanh))
    return (gaussian - log_slope).sum(-1)


class Transitions(NamedTuple):
    """Samples to learn from, one in each row."""

    obs: Tensor  # normalised
    next_obs: Tensor  # where an episode ends, its last observation
    action: Tensor
    reward: Tensor
    terminated: Tensor  # 1 or 0. A time limit is 0: the state after it still has a value.


def compute_loss(
    args: Args, agent: Agent, batch: Transitions, with_actor: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The sum of the losses, each of which reaches only its own network, and figures to log."""
    # Q(s, a) moves toward r + gamma * target V(s').
    next_value = agent.target_value(batch.next_obs).squeeze(-1)
    q_target = batch.reward + args.gamma * (1 - batch.terminated) * next_value
    q = q_values(agent.critics, batch.obs, batch.action, 2)
    q_loss = mse_loss(q, q_target.expand_as(q))

    # The soft value of a fresh action: the smaller Q, plus alpha times its surprise.
    with torch.set_grad_enabled(with_actor), frozen(agent.critics) as critics:
        mean, log_std = agent.actor(batch.obs).chunk(2, -1)
        log_std = log_std.clamp(*LOG_STD_RANGE)
        std, noise = log_std.exp(), torch.randn_like(mean)
        pre_tanh = mean + std * noise
        log_prob = tanh_gaussian_log_prob(noise, log_std, pre_tanh)
        alpha = agent.log_alpha.detach().exp()
        fresh_q = q_values(critics, batch.obs, pre_tanh.tanh(), 2)
        soft_value = fresh_q.min(0).values - alpha * log_prob

    # V(s) moves toward it.
    value_loss = 0.5 * mse_loss(agent.value(batch.obs).squeeze(-1), soft_value.detach())
    figures = {"losses/qf_loss": q_loss, "losses/qf1_values": q[0], "losses/vf_loss": value_loss}
    if not with_actor:
        return q_loss + value_loss, figures

    # The actor raises it.
    actor_loss = -soft_value.mean()
    for weight, size in (args.mean_reg, mean), (args.std_reg, std), (args.pre_tanh_reg, pre_tanh):
        if weight:
            actor_loss = actor_loss + weight * size.square().mean()
    if args.demos:
        actor_loss, cloning = add_cloning(args, agent, batch, mean.tanh(), actor_loss)
        figures |= cloning

    # Alpha falls while the entropy is above its target, and rises while it is below.
    entropy, target_entropy = -log_prob.detach().mean(), -mean.shape[-1]
    alpha_loss = agent.log_alpha * (entropy - target_entropy) if args.autotune else 0
    figures |= {"losses/actor_loss": actor_loss, "losses/entropy": entropy, "losses/alpha": alpha}
    return q_loss + value_loss + actor_loss + alpha_loss, figures


# --- Collecting experience ------------------------------------------------------------------------


class Policy:
    """The agent's actor as it is now, on the CPU: what plays in training and in evaluations."""

    def __init__(self, agent: Agent) -> None:
        self.network = Network(agent.obs_moments, agent.actor)
        self.space = agent.action_space

    def __call__(self, obs: np.ndarray, noise: np.ndarray | None = None) -> np.ndarray:
        mean, log_std = self.network(obs).reshape(len(obs), 2, -1).swapaxes(0, 1)
        std = np.exp(log_std.clip(*LOG_STD_RANGE))
        return np.tanh(mean if noise is None else mean + std * noise)

    def describe(self) -> dict[str, Any]:
        """This policy's part of the policy file."""
        head = {"kind": "squash", "key": None, "low": self.space.low, "high": self.space.high}
        head["log_std_range"] = LOG_STD_RANGE
        return {"networks": [self.network.describe()], "heads": [head]}


def to_env_action(space: Any, action: np.ndarray) -> Any:
    return clip_to(space, stretch(action.reshape(space.shape), space.low, space.high))


class ReplayBuffer:
    """The latest transitions as float32 rows. Step t of env i is in row t * num_envs + i."""

    extra_columns = 0

    def __init__(self, args: Args, env: "Env", device: torch.device) -> None:
        self.widths = [2 * env.obs_size, gym.spaces.flatdim(env.action_space), 1, 1]
        steps = math.ceil(min(args.buffer_size, args.total_time_steps) / args.num_envs)
        shape = steps * args.num_envs, sum(self.widths) + self.extra_columns
        if device.type == "cpu":
            check_memory(4 * math.prod(shape), "--buffer_size")
        self.rows = torch.empty(shape, device=device)  # a page costs nothing until it is written
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, *columns: Any) -> None:
        """One step of every env, in the order of Transitions' fields."""
        rows, start = np.column_stack(columns).astype(np.float32), self.added % len(self.rows)
        self.rows[start : start + len(rows)] = torch.from_numpy(rows)
        self.added += len(rows)

    def sample(self, count: int) -> Tensor:
        indices = torch.randint(len(self), (count,), device=self.rows.device)
        return self.rows.index_select(0, indices)

    def unpack(self, rows: Tensor, normalise: Callable[[Tensor], Tensor]) -> Transitions:
        both_obs, action, reward, terminated = rows.split(self.widths, -1)
        obs, next_obs = normalise(both_obs.view(len(rows), 2, -1)).unbind(1)
        return Transitions(obs, next_obs, action, reward[:, 0], terminated[:, 0])

    def state_dict(self) -> dict[str, Any]:
        """The filled rows, in pieces of 64 MB. Saving them takes no copy of a CPU buffer."""
        pieces = self.rows[: len(self)].split(math.ceil(2**24 / self.rows.shape[1]))
        return {"added": self.added, "pieces": [to_numpy(piece) for piece in pieces]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added, start = state["added"], 0
        while state["pieces"]:  # each piece is freed as it moves, so nothing is held twice
            piece = state["pieces"].pop(0)
            self.rows[start : start + len(piece)] = piece
            start += len(piece)


class Collector:
    """The envs. A step costs far less than an update, so they stay in this process."""

    def __init__(self, args: Args, agent: Agent, buffer: ReplayBuffer) -> None:
        self.args, self.agent, self.buffer = args, agent, buffer
        self.envs = [TrainingEnv(args, index) for index in range(args.num_envs)]
        self.policy: Policy | None = None  # made after the warm-up, when the normaliser is final
        self.shape = args.num_envs, gym.spaces.flatdim(agent.action_space)

    def explore(self, obs: np.ndarray) -> np.ndarray:
        if self.policy is None or not self.policy.network.shares_weights:
            self.policy = Policy(self.agent)
        return self.policy(obs, torch.randn(self.shape).numpy())

    def step(self, warm_up: bool) -> list["Episode"]:
        """Step every env into the buffer, and report the episodes that end."""
        obs = np.array([env.obs for env in self.envs])
        actions = 2 * torch.rand(self.shape).numpy() - 1 if warm_up else self.explore(obs)
        outcomes = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        next_obs, rewards, terminated, ended = zip(*outcomes, strict=True)
        self.buffer.add(obs, next_obs, actions, rewards, terminated)
        if warm_up and self.args.norm_obs and not self.args.init_from:
            self.agent.obs_moments.merge(obs)
        return [env.next_episode() for env in self.envs if ended[env.index]]

    def state_dict(self) -> dict[str, Any]:
        return {"envs": [env.state_dict() for env in self.envs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env in self.envs:
            env.load_state_dict(state["envs"][env.index])

    def close(self) -> None:
        for env in self.envs:
            env.close()


# --- The update -----------------------------------------------------------------------------------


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
        group = {"params": self.weights, "lr": rate_tensor(self.weights.device)}
        graphs = args.cuda_graphs and self.weights.is_cuda
        self.optimizer = torch.optim.Adam([group], fused=True, capturable=graphs)

    def scale_rate(self, factor: float) -> None:
        self.optimizer.param_groups[0]["lr"].fill_(self.rate * factor)

    def step(self) -> None:
        if self.limit is not None:
            clip_gradient([self.weights], self.limit)
        self.optimizer.step()
        self.weights.grad.zero_()  # type: ignore[union-attr]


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
        self.descents = {
            "critics": Descent(args, critics, args.critic_lr, args.critic_grad_norm),
            "actor": Descent(args, agent.actor.parameters(), args.actor_lr, args.actor_grad_norm),
            "alpha": Descent(args, [agent.log_alpha], None, None),
        }
        wrap: Any = CudaGraph if args.cuda_graphs and buffer.rows.is_cuda else lambda step: step
        self.steps = [wrap(partial(self.gradient_step, with_actor)) for with_actor in (False, True)]
        self.latest: dict[str, Tensor] = {}

    def gradient_step(self, with_actor: bool, rows: Tensor) -> dict[str, Tensor]:
        args, agent = self.args, self.agent
        batch = self.buffer.unpack(rows, agent.obs_moments)
        loss, figures = compute_loss(args, agent, batch, with_actor)
        loss.backward()  # once, before anything steps
        self.descents["critics"].step()
        move_target(agent.target_value, agent.value, args.tau)
        if with_actor:
            self.descents["actor"].step()
            self.descents["alpha"].step()
        return {tag: x.detach() for tag, x in (figures | {"losses/total": loss}).items()}

    def update(self, before: int, after: int) -> dict[str, float]:
        """Make the updates that fall due between two steps. Every 100 steps, report on them."""
        args = self.args
        factor = interpolate(args.lr_schedule, before / args.total_time_steps)
        for descent in self.descents.values():
            descent.scale_rate(factor)
        for count in range(updates_due(args, before), updates_due(args, after)):
            with_actor = (count + 1) % args.policy_delay == 0
            rows = self.buffer.sample(args.batch_size)
            if self.demos:
                rows = torch.cat([rows, self.demos.sample(args.demo_batch_size)])
            self.latest |= self.steps[with_actor](rows)
        diverged = not math.isfinite(self.latest.get("losses/total", 0))
        if diverged or (self.latest and after // 100 > before // 100):
            rate = self.descents["actor"].rate * factor
            return summarise([self.latest]) | {"charts/learning_rate": rate}
        return {}

    def state_dict(self) -> dict[str, Tensor]:
        return self.latest

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.latest = state


# --- Training -------------------------------------------------------------------------------------


def train(args: Args) -> dict[str, Any]:
    """Train to the end of the budget, and return what result.json holds."""
    device = set_up_torch(args)
    with closing(Env(args)) as env:
        check_settings(args, env)
        agent = Agent(args, env).to(device)
        buffer = (ReplayBuffer if args.her == "none" else HindsightBuffer)(args, env, device)
        demos = load_demos(args, env, buffer) if args.demos else None
    load_initial_weights(args, agent)

    with Run(args, device) as run:
        if run.result:
            return run.result
        kind = Collector if args.her == "none" else partial(HindsightCollector, demos=demos)
        collector = run.enter_context(closing(kind(args, agent, buffer)))
        learner = Learner(args, agent, buffer, demos)
        adams = {f"{name}_optimizer": each.optimizer for name, each in learner.descents.items()}
        run.start(Policy, agent=agent, buffer=buffer, collector=collector, learner=learner, **adams)

        while run.has_room_for(args.num_envs):
            warm_up = run.steps < args.learning_starts
            episodes = collector.step(warm_up)
            figures = learner.update(run.steps, run.steps + args.num_envs)
            run.advance(args.num_envs, episodes, figures, warm_up)
        return run.finish()


def check_settings(args: Args, env: "Env") -> None:
    space = env.action_space
    if not is_continuous(space) or not space.is_bounded():
        raise RunError(
            f"--env_id {args.env_id} has the action space {space}, and {ALGORITHM.upper()} needs a "
            "Box of floats with finite bounds: ppo_continuous.py takes other actions"
        )
    weights = count_weights(env, args.hidden_sizes) + 3 * count_weights(env, args.critic_sizes)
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
    if args.goals_from_demos and (args.her == "none" or not args.demos):
        raise RunError("--goals_from_demos needs --her and --demos")
    check_lr_schedule(args.lr_schedule)


# --- Hindsight and demonstrations: only --her and --demos use these. You may stop reading. --------


GOAL_SCALING = {"clip": 5.0, "floor": 0.01}  # of the normaliser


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
            raise RunError("--her needs compute_reward to give the rewards that the env's steps do")

    def try_goals(self, env: "Env") -> tuple[tuple[np.ndarray, np.ndarray], list[float]]:
        """The goals after some first steps, then the same as if reached; and the steps' rewards."""
        seen, rewards = [], []
        for seed in range(8):
            env.reset(seed)
            rewards.append(env.step(np.zeros(env.action_space.shape))[1])
            seen.append(env.obs)
        obs = np.array(seen + seen)
        obs[len(seen) :, self.desired] = obs[len(seen) :, self.achieved]
        return self.split(obs), rewards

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

    def add(self, *columns: Any) -> None:
        super().add(*columns, np.full(len(columns[0]), np.inf))

    def end_episode(self, index: int, length: int, score: float) -> None:
        """The latest step of env `index` has ended its episode."""
        envs, enough = self.args.num_envs, self.args.her_success_score
        steps_left = torch.arange(min(length, len(self.rows) // envs), device=self.rows.device)
        indices = (self.added - envs * (steps_left + 1) + index) % len(self.rows)
        self.rows[indices, -1] = -1 if enough is not None and score > enough else steps_left.float()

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
        new[:, -2] = torch.from_numpy(goals.reward(*pairs))
        if goals.terminated:
            new[:, -1] = torch.from_numpy(goals.terminated(*pairs))
        return torch.where((whether[:, None] < args.her_ratio) & (steps_left >= 0), new, rows)

    def teach(self, moments: "Moments", rows: Tensor) -> None:
        """Move the normaliser. It must cover achieved goals too, since they become desired ones."""
        obs = rows[:, : self.obs_size].repeat(2, 1)
        obs[: len(rows), self.goals.desired] = rows[:, self.goals.achieved]
        moments.merge(obs)


class HindsightCollector(Collector):
    """Tells the buffer where episodes end, and keeps the normaliser moving."""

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
        ended = [env.index for env in self.envs if env.length == 0]
        for index, episode in zip(ended, episodes, strict=True):
            buffer.end_episode(index, episode.length, episode.score)
        buffer.teach(self.agent.obs_moments, buffer.rows[start : start + len(self.envs)])
        self.policy = None  # which holds a copy of the normaliser
        return episodes

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for env, saved in zip(self.envs, state["envs"], strict=True):
            if env.episodes > saved["episodes"]:  # it could not be replayed, so it has ended
                self.buffer.end_episode(env.index, saved["length"], -math.inf)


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
            terminated = self.get_wrapper_attr("compute_terminated")(*question)
        return obs | {"desired_goal": self.goal}, reward, terminated, cannot_go_on, info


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
        if isinstance(demos, HindsightBuffer):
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
    figures = {"losses/bc_loss": cloning_loss, "losses/q_filter_share": passes.mean()}
    return args.rl_weight * actor_loss + args.bc_weight * cloning_loss, figures


# --- Plumbing: the same in every script, and nothing about the method. You may stop reading. ------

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


def say(message: str) -> None:
    tqdm.write(message)
    sys.stdout.flush()


class Moments(nn.Module):
    """A running mean and deviation. Calling it standardises and clips."""

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, size: int, clip: float = math.inf, floor: float = 0.0) -> None:
        super().__init__()
        self.clip, self.floor = clip, floor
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
        share, shift = count / self.count, mean - self.mean
        self.mean += share * shift
        self.var.copy_((1 - share) * (self.var + share * shift**2) + share * var)


class Network:
    """A normaliser and a module, copied to NumPy, where a few rows cost far less than in torch."""

    def __init__(self, moments: Moments, module: nn.Module) -> None:
        self.mean, self.std = to_numpy(moments.mean.float()), to_numpy(moments.std.float())
        self.clip = float(moments.clip)
        self.layers = describe_layers(module)
        known = all(layer["kind"] != "unknown" for layer in self.layers)
        self.module = None if known else copy.deepcopy(module).cpu()
        self.shares_weights = known and moments.mean.is_cpu  # then it follows the module's steps

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        # Rows go through one by one: a product of many rounds differently for each row count.
        x = (obs[:, None] - self.mean) / self.std
        if self.clip < math.inf:
            x = np.minimum(np.maximum(x, -self.clip), self.clip)
        if self.module is not None:
            with torch.no_grad():
                return torch.cat([self.module(row) for row in torch.from_numpy(x)]).numpy()
        for layer in self.layers:
            if layer["kind"] == "linear":
                x = x @ layer["weight"].T + layer["bias"]
            else:
                x = NUMPY_ACTIVATIONS[layer["kind"]](x)
        return x[:, 0]

    def describe(self) -> dict[str, Any] | None:
        description = {"mean": self.mean, "std": self.std, "clip": self.clip, "layers": self.layers}
        return description if self.module is None else None


def describe_layers(module: nn.Module) -> list[dict[str, Any]]:
    """Only exact types are known: a subclass or a hook may compute anything."""
    if module._forward_hooks or module._forward_pre_hooks:
        return [{"kind": "unknown"}]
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


def to_numpy(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True)


def flatten_parameters(parameters: Iterable[nn.Parameter]) -> Tensor:
    """Make the parameters, and their gradients, views of one vector that is stepped in one call."""
    parameters = [parameter for parameter in parameters if parameter.requires_grad]
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    flat.grad = torch.zeros_like(flat)
    sizes = [parameter.numel() for parameter in parameters]
    for parameter, data, grad in zip(
        parameters, flat.split(sizes), flat.grad.split(sizes), strict=True
    ):
        parameter.data, parameter.grad = data.view_as(parameter), grad.view_as(parameter)
    return flat


def rate_tensor(device: torch.device) -> Tensor:
    """A learning rate to fill in place: a CUDA graph would keep a float's first value."""
    return torch.zeros((), device=device)


def clip_gradient(vectors: Sequence[Any], longest: float) -> Tensor:
    """Shorten the joint gradient to at most `longest`, and return the length that it had."""
    norm = torch.stack([vector.grad @ vector.grad for vector in vectors]).sum().sqrt()
    for vector in vectors:
        vector.grad /= (norm / longest).clamp(min=1)
    return norm


def interpolate(schedule: Sequence[float], progress: float) -> float:
    """A schedule's values are spread evenly over the run, and joined by straight lines."""
    return float(np.interp(progress * (len(schedule) - 1), range(len(schedule)), schedule))


def check_lr_schedule(schedule: Sequence[float]) -> None:
    if schedule and max(schedule) <= 0.01:
        raise RunError("--lr_schedule holds factors on the learning rate, such as 1 0.1, not rates")


def stretch(unit: Any, low: Any, high: Any) -> Any:
    """From between -1 and 1 to between the bounds."""
    return low + (unit + 1) / 2 * (high - low)


def summarise(history: list[dict[str, Tensor]]) -> dict[str, float]:
    """Each tag's mean over the updates, or its extreme if the tag is named min_ or max_."""
    summary = {}
    for tag in history[0]:
        values = torch.stack([figures[tag] for figures in history]).float()
        reduce = values.min if "/min_" in tag else values.max if "/max_" in tag else values.mean
        summary[tag] = reduce().item()
    return summary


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


# Envs


def make_env(args: Args) -> gym.Env:
    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    if ":" in args.env_id and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # an installed command does not look here by itself
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(args.env_id, **{"disable_env_checker": True} | args.env_kwargs)
    except Exception as error:
        name = args.env_id.rpartition(":")[2]
        nearest = difflib.get_close_matches(name, gym.registry.keys() - {name}, n=1)
        if re.match(r"Fetch|Hand[A-Z]|\w+Maze_", name) and "gymnasium_robotics" not in sys.modules:
            advice = f"pip install gymnasium-robotics, and write gymnasium_robotics:{name}"
            raise RunError(f"cannot make --env_id {args.env_id}: {advice}") from error
        if isinstance(error, gym.error.UnregisteredEnv) and nearest:
            raise RunError(f"--env_id {name} does not exist: did you mean {nearest[0]}?") from error
        cause = f"{type(error).__name__}: {error}"
        if type(error) is ImportError and nearest:  # a version that Gymnasium has retired
            cause += f" The nearest other id is {nearest[0]}."
        kwargs = f" with --env_kwargs {json.dumps(args.env_kwargs)}" if args.env_kwargs else ""
        raise RunError(f"cannot make --env_id {args.env_id}{kwargs}: {cause}") from error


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
        self.obs_space: Any = self.env.observation_space
        self.action_space: Any = self.env.action_space
        if not self.obs_space.is_np_flattenable:
            raise RunError(f"--env_id {args.env_id} has observations of no fixed size")
        self.obs_size = gym.spaces.flatdim(self.obs_space)

    def reset(self, seed: int) -> None:
        self.length, self.score = 0, 0.0
        obs, self.info = self.env.reset(seed=seed)
        self.observe(obs, 0.0)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        """The next observation, the reward, and whether the episode terminated, and ended."""
        env_action = to_env_action(self.action_space, action)
        obs, reward, terminated, truncated, self.info = self.env.step(env_action)
        self.length += 1
        self.observe(obs, reward := float(reward))
        return self.obs, reward, bool(terminated), bool(terminated or truncated)

    def observe(self, obs: Any, reward: float) -> None:
        if type(self.obs_space) is not gym.spaces.Box:
            obs = gym.spaces.flatten(self.obs_space, obs)
        self.obs = np.array(obs, np.float32).ravel()  # a copy: the env may reuse its array
        self.score += reward
        if not (math.isfinite(reward) and math.isfinite(np.vdot(self.obs, self.obs))):  # one call
            cause = "observation" if math.isfinite(reward) else "reward"
            raise RunError(f"the env's {cause} is NaN or overflows at episode step {self.length}")

    def close(self) -> None:
        self.env.close()


class Episode(NamedTuple):
    step: int  # of the whole run, when the episode ended
    score: float
    length: int


class TrainingEnv(Env):
    """An env that is saved as its episode's seed and actions, and restored by replaying them."""

    def __init__(self, args: Args, index: int) -> None:
        super().__init__(args)
        self.args, self.index = args, index
        self.episodes = self.past_steps = 0
        self.restart()

    def restart(self) -> None:
        self.actions: list[np.ndarray] = []
        self.reset(derive_seed(self.args.seed, self.index, self.episodes))

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool]:
        if self.length < LONGEST_EPISODE:
            self.actions.append(action)
        return super().step(action)

    def next_episode(self) -> Episode:
        """Start a new episode, and report the one that ended."""
        self.episodes += 1
        self.past_steps += self.length
        step = (self.past_steps - 1) * self.args.num_envs + self.index + 1
        episode = Episode(step, self.score, self.length)
        self.restart()
        return episode

    def state_dict(self) -> dict[str, Any]:
        counts = {"episodes": self.episodes, "past_steps": self.past_steps, "length": self.length}
        return counts | {"actions": np.array(self.actions), "obs": self.obs}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay the saved episode, and tell whether it goes on."""
        self.episodes, self.past_steps = state["episodes"], state["past_steps"]
        self.restart()
        for action in state["actions"].numpy():
            if self.step(action)[-1]:
                break
        if self.length == state["length"] and np.array_equal(self.obs, state["obs"].numpy()):
            return True
        cause = "is too long to replay" if state["length"] > LONGEST_EPISODE else "does not repeat"
        say(f"The episode of env {self.index} {cause}, so a new one starts: resuming is not exact.")
        self.length = state["length"]
        self.next_episode()
        return False


def evaluate(args: Args, policy: Callable[[np.ndarray], np.ndarray]) -> tuple[list[float], ...]:
    """Each episode's return, and its success where the env reports it. Episode i has seed i."""
    scores, successes = [], []
    with closing(Env(args)) as env:
        for seed in range(args.eval_episodes):
            env.reset(seed)
            ended = False
            while not ended and env.length < LONGEST_EPISODE:
                *_, ended = env.step(policy(env.obs[None])[0])
            scores.append(env.score)
            if (success := env.info.get("is_success", env.info.get("success"))) is not None:
                successes.append(float(success))
    return scores, successes


# The machine


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def derive_seed(seed: int, *stream: int) -> int:
    """The seed of one stream of a run. Its top bit is set, so it is no evaluation's seed."""
    return int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0]) | 2**31


def set_up_torch(args: Args) -> torch.device:
    torch.manual_seed(derive_seed(args.seed))
    torch.set_num_threads(args.torch_threads or min(count_cores(), 4))
    # Once it has freed a block this large, glibc reuses smaller ones and stops paging them in.
    torch.empty(30 * 2**20, dtype=torch.uint8)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def count_weights(env: Env, sizes: Sequence[int]) -> int:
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
            content = torch.load(path, map_location="cpu", weights_only=True)
        newer = content["format"] > FORMAT
    except Exception as error:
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
        restore(agent, load(source).get("agent", {}), source)


def find_initial_file(args: Args) -> Path | None:
    if not args.init_from or (args.resume and (run_folder(args) / "checkpoint.pt").exists()):
        return None
    path = Path(args.init_from).expanduser()
    for file in path / "policy.pt", path / "checkpoint.pt", path:
        if file.is_file():
            return file
    raise RunError(f"--init_from {path} is neither a run folder with weights nor a policy file")


# The run folder

SCRIPT = Path(__file__).read_text(encoding="utf-8")
RUN_FILES = "result.json checkpoint.pt policy.pt best_policy.pt policies/step_*.pt".split()
RUN_FILES += ["events.out.tfevents.*", "script-????????.py"]
# Every other flag is a learning setting: it names the folder, and cannot change on --resume.
BOOKKEEPING = "exp_name run_dir resume overwrite checkpoint_secs track keep_policies".split()
BOOKKEEPING += "eval_every eval_episodes cuda cuda_graphs torch_deterministic".split()
BOOKKEEPING += ["torch_threads", "num_workers"]


def learning_settings(args: Args) -> dict[str, Any]:
    settings = json.loads(json.dumps(asdict(args)))  # as config.json holds them
    return {name: value for name, value in settings.items() if name not in BOOKKEEPING}


def digest(*things: Any) -> str:
    return hashlib.sha256(json.dumps(things, sort_keys=True).encode()).hexdigest()[:8]


def experiment_hash(args: Args) -> str:
    return digest(SCRIPT, learning_settings(args) | {"seed": None})


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.,=+-]+", "_", text).encode()[:120].decode(errors="ignore").strip("._")


def experiment_name(args: Args) -> str:
    picks = {"env_id", "seed", "init_from", "tuned"} & vars(args).keys()  # some pick other defaults
    plain = Args(**{key: getattr(args, key) for key in picks})
    defaults = learning_settings(plain) | {"init_from": "", "tuned": False}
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
        lock = sqlite3.connect(folder / ".lock", timeout=0)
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
    if config["script"] != f"script-{digest(SCRIPT)}.py":
        say(f"Warning: the script has changed since this run's {folder / config['script']}")
    if not (folder / "result.json").exists():
        return None
    if longer and not (folder / "checkpoint.pt").exists():
        raise RunError(
            f"{folder} has no checkpoint to train further: start from it with --init_from"
        )
    return None if longer else json.loads((folder / "result.json").read_bytes())


def write_config(args: Args, folder: Path, device: torch.device) -> None:
    commit = None
    if shutil.which("git"):
        git = ["git", "-C", str(Path(__file__).parent), "rev-parse", "--verify", "HEAD"]
        commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() or None
    versions = {module.__name__: module.__version__ for module in (torch, gym, mujoco, np)}
    script = f"script-{digest(SCRIPT)}.py"
    config = {
        "format": FORMAT,
        "algorithm": ALGORITHM,
        "name": experiment_name(args),
        "hash": experiment_hash(args),
        "script": script,
        "args": asdict(args),
        "versions": versions | {"python": sys.version.split()[0]},
        "device": torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        "git_commit": commit,
    }
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
    write_text(folder / script, SCRIPT)


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    steady_steps: int = 0  # without start-up, warm-up, evaluation and saving
    steady_seconds: float = 0.0
    episodes: list[Any] = field(default_factory=list)  # [step, return] over the last tenth
    evaluations: list[Any] = field(default_factory=list)  # [step, mean, deviation]
    event_sizes: dict[str, int] = field(default_factory=dict)


class Run(ExitStack):
    """A run's folder, curves, evaluations and checkpoints."""

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.folder = args, device, run_folder(args)
        self.progress, self.stop_signal, self.stop_time = Progress(), 0, math.inf
        self.clock = self.saved_at = time.perf_counter()
        self.save_every = args.checkpoint_secs or math.inf
        self.wandb = import_extra("wandb", "--track") if args.track else None
        self.has_policy_file = True

    def __enter__(self) -> Self:
        with ExitStack() as unless_refused:
            unless_refused.callback(lock_folder(self.folder).close)
            self.result = check_folder(self.args, self.folder)
            self.push(unless_refused.pop_all())
        if self.result:
            self.report(self.result)
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, RunError) and hasattr(self, "bar"):
            raise RunError(f"{error}; the run stopped after step {self.steps}") from error

    @property
    def steps(self) -> int:
        return self.progress.steps

    def start(self, make_policy: Callable[[Any], Any], **parts: Any) -> None:
        """Open the run. Checkpoints hold `parts`: anything with state_dict and load_state_dict."""
        args, folder = self.args, self.folder
        self.make_policy, self.parts = make_policy, parts
        if args.resume and (folder / "checkpoint.pt").exists():
            self.load_checkpoint(folder / "checkpoint.pt")
        else:
            for file in [file for pattern in RUN_FILES for file in folder.glob(pattern)]:
                file.unlink()
        write_config(args, folder, self.device)
        self.open_curves()
        place = "the GPU" if self.device.type == "cuda" else "the CPU"
        place += " (no GPU found)" if args.cuda and not torch.cuda.is_available() else ""
        say(f"Training on {place} from step {self.steps:,}, in {folder}")
        pause = 0.5 if sys.stderr.isatty() else 30  # keeps log files short
        style: dict[str, Any] = {"unit": "step", "unit_scale": True, "mininterval": pause}
        self.bar = self.enter_context(
            tqdm(total=args.total_time_steps, initial=self.steps, **style)
        )
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self.callback(signal.signal, number, signal.signal(number, self.request_stop))
        self.lap()

    def open_curves(self) -> None:
        # Records are written directly: SummaryWriter costs several times as much for each point.
        name = f"events.out.tfevents.{time.time_ns()}"
        self.events = self.enter_context(closing(RecordWriter((self.folder / name).open("wb"))))
        self.write_event(file_version="brain.Event:2")
        rows = "".join(f"\n|{name}|`{value}`|" for name, value in asdict(self.args).items())
        self.write_event(summary=text_summary("hyperparameters", "|flag|value|\n|-|-|" + rows))
        if self.wandb:
            group, config = experiment_hash(self.args), asdict(self.args)
            options = {"name": str(self.folder), "group": group, "config": config}
            self.tracker = self.enter_context(self.wandb.init(dir=self.folder, **options))
            self.tracker.define_metric("*", step_metric="global_step")

    def write_event(self, **content: Any) -> None:
        self.events.write(Event(wall_time=time.time(), **content).SerializeToString())

    def log(self, figures: dict[str, float], step: int) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        self.write_event(step=step, summary=Summary(value=values))
        if self.wandb:
            self.tracker.log(figures | {"global_step": step})

    def has_room_for(self, steps: int) -> bool:
        goal, latest = self.args.reward_stop, self.progress.evaluations[-2:]
        if goal is not None and len(latest) == 2 and all(mean >= goal for _, mean, _ in latest):
            return False
        return self.steps + steps <= self.args.total_time_steps

    def advance(
        self, steps: int, episodes: Sequence[Episode], figures: dict[str, float], warm_up: bool
    ) -> None:
        """Count and log some steps. Then evaluate, save or stop, if it is time to."""
        progress, every = self.progress, self.args.eval_every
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
        if every and self.steps // every > (self.steps - steps) // every:
            self.evaluate()
        self.events.flush()
        self.stop_if_asked()
        if self.clock - self.saved_at >= self.save_every:
            self.save_checkpoint()

    def log_episodes(self, episodes: Sequence[Episode]) -> None:
        recent = self.progress.episodes
        for step, score, length in episodes:
            self.log({"charts/episodic_return": score, "charts/episodic_length": length}, step)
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

    def evaluate(self) -> None:
        with torch.random.fork_rng(devices=[]):  # evaluating never changes what is learned
            torch.default_generator.manual_seed(0)
            scores, successes = evaluate(self.args, self.make_policy(self.parts["agent"]))
        mean, earlier = float(np.mean(scores)), self.progress.evaluations
        self.log({"eval/episodic_return": mean}, self.steps)
        if successes:
            self.log({"eval/success_rate": float(np.mean(successes))}, self.steps)
        self.save_policy("policy.pt")
        if all(mean > best for _, best, _ in earlier):
            self.save_policy("best_policy.pt")
        if self.args.keep_policies:
            self.save_policy(f"policies/step_{self.steps}.pt")
        earlier.append([self.steps, mean, float(np.std(scores))])
        self.lap()

    def save_policy(self, name: str) -> None:
        agent, args = self.parts["agent"], self.args
        policy = self.make_policy(agent).describe()
        if None not in [*policy["networks"], *policy.values()]:
            task = {"env_id": args.env_id, "env_kwargs": json.dumps(args.env_kwargs)}
            origin = {"steps": self.steps, "agent": agent.state_dict()}
            save(self.folder / name, task | policy | origin)
        elif self.has_policy_file:
            self.has_policy_file = False
            say("The policy format cannot describe this actor, so no policy file is written.")

    def save_checkpoint(self) -> None:
        if not self.args.checkpoint_secs:
            return
        self.events.flush()
        events = self.folder.glob("events.out.tfevents.*")
        self.progress.event_sizes = {file.name: file.stat().st_size for file in events}
        state = {name: part.state_dict() for name, part in self.parts.items()}
        if not all(tensor.isfinite().all() for tensor in state["agent"].values()):
            raise RunError("the weights are NaN or infinite: try a lower learning rate")
        state |= {"progress": vars(self.progress), "rng": torch.get_rng_state()}
        state["cuda_rng"] = torch.cuda.get_rng_state() if self.device.type == "cuda" else None
        self.save_policy("policy.pt")
        save(self.folder / "checkpoint.pt", state)
        self.save_every = max(self.args.checkpoint_secs, 50 * self.lap())  # under 2% of the time
        self.saved_at = self.clock

    def load_checkpoint(self, path: Path) -> None:
        state = load(path)
        for name, part in self.parts.items():
            restore(part, state.pop(name), path)
        self.progress = Progress(**state["progress"])
        torch.set_rng_state(state["rng"])
        if self.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"])
        (self.folder / "result.json").unlink(missing_ok=True)
        for file in self.folder.glob("events.out.tfevents.*"):  # later points will be logged again
            if file.name in self.progress.event_sizes:
                os.truncate(file, min(self.progress.event_sizes[file.name], file.stat().st_size))
            else:
                file.unlink()

    def request_stop(self, number: int, frame: object) -> None:
        # `timeout` and `make` pass one Ctrl-C on twice. A later one means "now".
        if number == signal.SIGINT and time.perf_counter() > self.stop_time + 1:
            raise KeyboardInterrupt
        self.stop_signal, self.stop_time = number, time.perf_counter()

    def stop_if_asked(self) -> None:
        if self.stop_signal:
            self.save_checkpoint()
            self.bar.close()
            advice = "add --resume to continue" if self.args.checkpoint_secs else "nothing is saved"
            say(f"Stopped at step {self.steps:,} in {self.folder}: {advice}.")
            if self.stop_signal == signal.SIGINT:
                raise KeyboardInterrupt
            sys.exit(128 + self.stop_signal)

    def finish(self) -> dict[str, Any]:
        progress = self.progress
        if not progress.evaluations or progress.evaluations[-1][0] != self.steps:
            self.evaluate()
        self.save_checkpoint()
        self.events.flush()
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


def import_extra(module: str, needed_by: str) -> Any:
    try:
        return __import__(module)
    except ImportError as error:
        raise RunError(f"{needed_by} needs a package: pip install {module}") from error


# The command line


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message} (see --help)")


def build_parser() -> Parser:
    """A flag for each field of Args. It gathers words, which `convert` turns into values."""
    layout = argparse.RawDescriptionHelpFormatter
    parser = Parser(usage="%(prog)s [flags]", description=__doc__, formatter_class=layout)
    parser.allow_abbrev, parser.argument_default = False, argparse.SUPPRESS
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e3 is a value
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


def parse_args(argv: Sequence[str] | None = None) -> Args:
    words = sys.argv[1:] if argv is None else map(str, argv)
    words = [re.sub(r"(?<=^--)[\w-]+", lambda m: m[0].lower().replace("-", "_"), w) for w in words]
    given, unknown = build_parser().parse_known_args(words)
    settings = {setting.name: setting for setting in fields(Args)}
    if unknown:
        nearest = difflib.get_close_matches(unknown[0].split("=")[0].lstrip("-"), settings, n=1)
        advice = f"did you mean --{nearest[0]}?" if nearest else "see --help"
        raise RunError(f"{unknown[0]} is not a flag: {advice}")
    values = {}
    for name, text in vars(given).items():
        low, high = (settings[name].metadata.get(*end) for end in (("low", -1e15), ("high", 1e15)))
        try:
            values[name] = convert(text, settings[name].type, low, high)
        except ValueError as error:
            raise RunError(f"--{name} must be {error}, not {text!r}") from None
    if "env_id" in values and values["env_id"] not in gym.registry:
        by_lower_case = {env_id.lower(): env_id for env_id in gym.registry}
        values["env_id"] = by_lower_case.get(values["env_id"].lower(), values["env_id"])
    return Args(**values)


def main() -> None:
    try:
        train(parse_args())
    except (RunError, OSError, MemoryError, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {' '.join(str(error).split()) or 'out of memory'}")
    except KeyboardInterrupt:  # a shell loop stops only if its command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
