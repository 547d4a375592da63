# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "gymnasium[mujoco]>=1.1,<2", "numpy", "tensorboard", "tqdm"]
# ///
"""Augmented Random Search (ARS, arXiv 1803.07055), from zero or to fine-tune any policy file.

    python ars.py --env_id Swimmer-v5 --total_time_steps 2e6
    python ars.py --env_id Hopper-v4 --init_from runs/Hopper-v4/<a run of any script>/seed_1
    tensorboard --logdir runs

ARS needs no gradient. It perturbs the weights both ways along random directions, runs an episode
with each, and steps along the directions that did best.

The file reads in this order:

    Settings    `Args`, with a line for each flag
    The method  `ars_step`, and the `Agent`
    Experience  how each perturbed policy plays its `Trial`
    The update  `update`, and `train`, which is the loop
    Options     fine-tuning, experts and regular gaits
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
import multiprocessing.connection
import os
import pickle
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
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import Field, InitVar, asdict, dataclass, field, fields, replace
from functools import cache, partial
from itertools import accumulate, compress, pairwise, product
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_origin

if __name__ == "__main__":  # Ctrl-C during the slow imports prints no traceback
    signal.signal(signal.SIGINT, signal.SIG_DFL)
with open(__file__, encoding="utf-8") as own_file:  # before them too, in case of an edit meanwhile
    SCRIPT = own_file.read()

import gymnasium as gym
import mujoco
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.wrappers import OrderEnforcing, TimeLimit
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils.tensorboard.summary import text as text_summary
from tqdm import tqdm

ALGORITHM = "ars"
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}
State = dict[str, Any]  # what a file holds: arrays, numbers and text, in lists and dicts
Rows = np.ndarray | Tensor  # a batched simulator's stay on the device

# --- Settings -------------------------------------------------------------------------------------


BY_TASK = "step_size", "noise", "num_directions", "top_directions", "shift"
TASK_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "HalfCheetah": ((0.02,), (0.03,), 32, 4, 0.0),
    "Hopper": ((0.01,), (0.025,), 8, 4, 1.0),
    "Walker2d": ((0.03,), (0.025,), 40, 30, 1.0),
    "Ant": ((0.015,), (0.025,), 60, 20, 1.0),
    "Humanoid": ((0.02,), (0.0075,), 230, 230, 5.0),
    "Swimmer": ((0.05,), (0.1,), 8, 4, 0.0),
    "other tasks": ((0.02,), (0.03,), 16, 8, 0.0),
    "fine-tuning": ((0.02, 0.002), (0.025, 0.0025), 64, 64, 0.0),
}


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
    total_time_steps: int = flag(10_000_000, "env steps; the last iteration is played out", low=1)

    step_size: tuple[float, ...] = flag(None, "a schedule", group="ARS (by task: see above)")
    noise: tuple[float, ...] = flag(None, "a schedule of the perturbations' size", low=1e-9)
    num_directions: int = flag(
        None, "directions in an iteration, each played both ways", low=1, high=1e4
    )
    top_directions: int = flag(None, "the best of them, which make the step", low=1)
    shift: float = flag(None, "taken off each step's reward in training", low=-1e15)

    norm_obs: bool = flag(True, "standardise observations (V2); False is V1", group="policy")
    hidden_sizes: tuple[int, ...] = flag(
        (), "layers of an MLP in place of a linear policy", low=1, high=1e4
    )
    activation: Literal["tanh", "relu", "elu", "silu"] = flag("tanh", "after each hidden layer")
    init_from: str = flag("", "fine-tune this run folder or policy file, of any script")
    trainable: Literal["last", "all"] = flag(None, "the layers to search; last when fine-tuning")
    num_experts: int = flag(1, "policies that a learned gate switches between", low=1, high=1000)

    postprocessor: Literal["none", "variation_dim", "mesh_dim", "mesh_dim_upper"] = flag(
        "none", "divide returns by this dimension of the trajectory", group="gait"
    )
    variation_order: float = flag(1.0, "variation_dim: the power of the distances", low=0.1, high=8)
    transient_steps: int = flag(200, "mesh_dim: steps of each episode to leave out")

    eval_every: int = flag(500_000, "steps between evaluations; 0: at the end", group="evaluation")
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

    cuda: bool = flag(True, "train the experts' gate on the GPU, if any", group="machine")
    torch_deterministic: bool = flag(True, "on a GPU, use only repeatable kernels")
    torch_threads: int | None = flag(None, "unset: one for each core, up to 4", low=1, high=1024)
    num_workers: int | None = flag(None, "processes that step envs; unset: one a core", high=1024)

    num_envs, tf32 = 1, False  # no flags of ARS, but the harness asks
    typed: InitVar[list[str] | None] = None  # the names of the settings that the user gave

    def __post_init__(self, typed: list[str] | None) -> None:
        self.typed = read_settings(self, typed)  # type: ignore[attr-defined]


# --- The method -----------------------------------------------------------------------------------


def ars_step(directions: np.ndarray, returns: np.ndarray, top: int, size: float) -> np.ndarray:
    """The change of the weights, from directions [n, weights] and their returns [n, (+, -)]."""
    best = np.argsort(-returns.max(1), kind="stable")[:top]
    if len(best) == 0 or np.ptp(returns[best]) == 0:
        return np.zeros(directions.shape[1])
    plus, minus = returns[best].T
    return size / (len(best) * returns[best].std()) * (plus - minus) @ directions[best]


def mlp(sizes: Sequence[int], activation: str) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


class Expert(nn.Module):
    """A network with its own normaliser. Plain ARS has one."""

    def __init__(self, network: nn.Sequential, obs_moments: "Moments", outputs: int = 0) -> None:
        super().__init__()
        self.network, self.obs_moments = network, obs_moments
        self.outputs = outputs  # if set, only so many rows of the last layer are searched

    def forward(self, raw_obs: Tensor) -> Tensor:
        return self.network(self.obs_moments(raw_obs))

    def searched(self) -> list[Tensor]:
        last = set(self.network[-1].parameters()) if self.outputs else set()
        free = [each for each in self.parameters() if each.requires_grad]
        return [each.data[: self.outputs] if each in last else each.data for each in free]

    def get_weights(self) -> np.ndarray:
        return to_numpy(torch.cat([tensor.flatten() for tensor in self.searched()]))

    def set_weights(self, weights: np.ndarray) -> None:
        tensors = self.searched()
        pieces = torch.tensor(weights).split([tensor.numel() for tensor in tensors])
        for tensor, piece in zip(tensors, pieces, strict=True):
            tensor.copy_(piece.view_as(tensor))


def new_expert(args: Args, env: "Env") -> Expert:
    network = mlp([env.obs_size, *args.hidden_sizes, env.action_size], args.activation)
    weight, bias = network[-1].parameters()
    nn.init.zeros_(weight)
    nn.init.zeros_(bias).requires_grad = bool(args.hidden_sizes)  # a linear policy has no bias
    return Expert(network, Moments(env.obs_size))


class Agent(nn.Module):
    """The policy. Training, evaluation and export follow any edit here."""

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        self.action_space = env.action_space
        self.iteration = nn.Buffer(torch.tensor(0))
        self.experts, self.gate, self.squash = choose_experts(args, env)  # plain: one new_expert
        for index, expert in enumerate(self.experts):
            self.add_module(f"expert_{index}", expert)

    def act(self, raw_obs: Tensor, noise: Tensor | None = None) -> Tensor:
        """Actions [samples, actions]. ARS explores in the weights, and ignores the noise."""
        outputs = self.experts[0](raw_obs)
        return switch_and_squash(self, raw_obs, outputs)

    def alone(self, index: int) -> "Agent":
        """A copy to play on the CPU, which always asks this expert."""
        agent = copy.deepcopy(self).cpu().eval()
        agent.experts, agent.gate = [agent.experts[index]], None
        return agent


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


# --- Experience -----------------------------------------------------------------------------------


class Plan(NamedTuple):
    """One episode of one perturbed expert, yet to be played."""

    policy: "Policy"
    seed: int
    scale: tuple[np.ndarray, np.ndarray]  # the expert's mean and std of observations


class Trial(NamedTuple):
    """That episode, played."""

    score: float  # the env's own return
    fitness: float  # after the shift and the postprocessor
    dimension: float
    length: int
    mean: np.ndarray  # of the observations
    var: np.ndarray
    states: np.ndarray  # all of them for a gate, or else a few
    actions: np.ndarray
    info: dict[str, float]
    env_state: list[Any]  # after it


def plan_trials(
    args: Args, run: "Run", agent: Agent, noise: float
) -> tuple[np.ndarray, list[Plan]]:
    """Directions [experts, directions, weights], and a plan for each sign of each of them."""
    iteration, plans = int(agent.iteration), []
    rng = np.random.default_rng(derive_seed(args.seed, iteration))
    shape = args.num_experts, args.num_directions, len(agent.experts[0].get_weights())
    directions = rng.standard_normal(shape, np.float32)
    for index, expert in enumerate(agent.experts):
        lone, weights = agent.alone(index), expert.get_weights()
        scale = to_numpy(expert.obs_moments.mean.float()), to_numpy(expert.obs_moments.std.float())
        lone.experts[0].set_weights(weights + noise * directions[index, 0])  # zeros hide an edit
        is_plain = bool(describe(lone, run.env, run.recent_obs))
        for i, direction in enumerate(directions[index]):
            seed = derive_seed(args.seed, iteration, i)  # the same for both signs and all experts
            for size in noise, -noise:
                lone.experts[0].set_weights(weights + size * direction)
                plans.append(Plan(quick_policy(lone, run.env, is_plain), seed, scale))
    return directions, plans


def play(env: "Env", args: Args, plan: Plan, env_state: list[Any]) -> Trial:
    visited, actions, no_noise = [], [], np.zeros((1, env.action_size), np.float32)
    env.set_state(env_state)
    env.reset(plan.seed)
    ended = False
    while not ended and env.length < LONGEST_EPISODE:
        visited.append(env.obs)
        actions.append(plan.policy(env.obs[None], no_noise)[0])
        next_obs, reward, terminated, ended, info = env.step(actions[-1])

    states = np.array(visited, np.float64)
    fitness, dimension = env.score - args.shift * env.length, math.nan
    if args.postprocessor != "none":
        fitness, dimension = shape_return(args, fitness, states, *plan.scale)
    return Trial(
        score=env.score,
        fitness=fitness,
        dimension=dimension,
        length=env.length,
        mean=states.mean(0),
        var=states.var(0),
        states=np.array(states if args.num_experts > 1 else states[::100], np.float32),
        actions=np.array(actions),
        info=env.read_info(),
        env_state=env.get_state(),
    )


class Collector:
    """Plays trials on the workers, which each take the next when they are free.

    If the env has state_dict, all of an iteration's episodes start from one state, and the first
    of them passes its state on. So the result does not depend on who plays which.
    """

    def __init__(self, args: Args, workers: "Workers") -> None:
        self.args, self.workers = args, workers
        self.env_state = workers.map(Env.get_state, [()] * workers.shares)[0]
        self.latest: State = {}  # an episode, with which a resume checks the env

    def collect(self, plans: list[Plan]) -> list[Trial]:
        trials = self.workers.map(play, [(self.args, plan, self.env_state) for plan in plans])
        self.latest = {"seed": plans[-1].seed, "actions": trials[-1].actions}
        self.latest |= {"score": trials[-1].score, "env_state": self.env_state}
        self.env_state = trials[0].env_state
        return trials

    def state_dict(self) -> State:
        return {"envs": [{"env_state": self.env_state}], "latest": self.latest}

    def load_state_dict(self, state: State) -> None:
        self.env_state = state["envs"][0]["env_state"] or self.env_state
        self.latest = state["latest"]
        if self.latest and not self.workers.map(repeats, [(self.latest,)])[0]:
            say("The latest episode does not repeat: resuming is not exact.")


# --- The update -----------------------------------------------------------------------------------


def merge_moments(moments: Moments, trials: list[Trial]) -> None:
    """Of each trial but those in which the simulator has diverged."""
    reaches = np.array([trial.mean + np.sqrt(trial.var) for trial in trials])
    is_wild = moments.is_wild(torch.tensor(reaches).view(-1, len(moments.mean))).any(1)
    for trial in compress(trials, ~is_wild):
        moments.merge_moments(trial.length, torch.tensor(trial.mean), torch.tensor(trial.var))


def update(
    args: Args, agent: Agent, directions: np.ndarray, trials: list[Trial], step_size: float
) -> tuple[np.ndarray, list[Trial]]:
    """Step each expert on the seeds that it won. Return each seed's winner and best trial."""
    places = np.arange(len(trials)).reshape(args.num_experts, args.num_directions, 2)
    returns = np.array([trial.fitness for trial in trials])[places]
    winners = returns.max(2).argmax(0)  # a lone expert wins every seed
    for index, expert in enumerate(agent.experts):
        won = winners == index
        step = ars_step(directions[index, won], returns[index, won], args.top_directions, step_size)
        expert.set_weights(expert.get_weights() + step)
        if args.norm_obs and not args.init_from:
            merge_moments(expert.obs_moments, [trials[place] for place in places[index, won].flat])
    agent.iteration.add_(1)
    best = [places[winner, i, returns[winner, i].argmax()] for i, winner in enumerate(winners)]
    return winners, [trials[place] for place in best]


def report(args: Args, run: "Run", trials: list[Trial], metrics: dict[str, float]) -> None:
    """The curves count an iteration's episodes one after another."""
    episodes, steps = [], 0
    for trial in trials:
        steps += trial.length
        episodes.append(Episode(run.steps + steps, trial.score, trial.length, trial.info))
    if args.postprocessor != "none":
        metrics["charts/dimension"] = float(np.mean([trial.dimension for trial in trials]))
    obs = np.concatenate([trial.states for trial in trials])
    warm_up = run.steps == 0 and steps < args.total_time_steps
    run.advance(steps, obs, episodes, metrics, warm_up)


def train(args: Args) -> State:
    """Train to the end of the budget, and return what result.json holds."""
    args = replace(args)  # checks any setting that was changed after Args(...)
    with ExitStack() as cleanup:
        workers = Workers(args, cleanup, 2 * args.num_directions * args.num_experts)
        has_gate = args.num_experts > 1  # which alone has a gradient step for a GPU
        run = Run(args, cleanup, set_up_torch(replace(args, cuda=args.cuda and has_gate), cleanup))
        agent = Agent(args, run.env)
        collector = Collector(args, workers)
        gate = GateLearner(agent.gate, run.device) if agent.gate else None
        parts = {"optimizer": gate.optimizer} if gate else {}
        task, taken = find_task(asdict(args)), as_flags(asdict(args))
        say(f"With the defaults for {task} where none was given: {taken}")
        run.start(agent=agent, collector=collector, **parts)
        if args.init_from and not run.result and not run.progress.evaluations:
            run.evaluate()  # the return to beat

        while run.continues(1):
            progress = run.steps / args.total_time_steps
            noise = interpolate(args.noise, progress)
            step_size = interpolate(args.step_size, progress)
            directions, plans = plan_trials(args, run, agent, noise)
            trials = collector.collect(plans)
            with run.changing():  # a stop waits for the end of this block
                winners, best = update(args, agent, directions, trials, step_size)
                metrics = {"charts/learning_rate": step_size, "charts/noise": noise}
                if gate:
                    metrics |= gate.update([trial.states for trial in best], winners)
                report(args, run, trials, metrics)
        return run.finish()


# --- Options --------------------------------------------------------------------------------------


def choose_experts(args: Args, env: "Env") -> tuple[list[Expert], Expert | None, bool]:
    """The experts, their gate, and whether their outputs are squashed into the bounds."""
    if args.init_from:
        experts, gate, squash = load_experts(args, env)
    else:
        experts = [new_expert(args, env) for _ in range(args.num_experts)]
        gate, squash = None, False
    if args.num_experts > 1 and gate is None:
        gate = Expert(mlp([env.obs_size, 32, 32, args.num_experts], "relu"), Moments(env.obs_size))
    if args.trainable == "last":
        for expert in experts:
            expert.network[:-1].requires_grad_(False)
    return experts, gate, squash


def switch_and_squash(agent: Agent, raw_obs: Tensor, outputs: Tensor) -> Tensor:
    """Take the outputs of the expert that a gate picks, and squash them as --init_from's did."""
    if agent.gate:
        picked = agent.gate(raw_obs).argmax(-1, keepdim=True)
        for index, expert in enumerate(agent.experts[1:], 1):
            outputs = torch.where(picked == index, expert(raw_obs), outputs)
    if not agent.squash:
        return outputs
    space = agent.action_space
    low, high = outputs.new_tensor(space.low.ravel()), outputs.new_tensor(space.high.ravel())
    return stretch(outputs[:, : len(low)].tanh(), low, high)


def load_experts(args: Args, env: "Env") -> tuple[list[Expert], Expert | None, bool]:
    """--init_from: a policy file's networks, its gate, and whether it squashes its outputs."""
    source = find_source(asdict(args))
    policy = load(source)
    if "networks" not in policy:
        raise RunError(
            f"--init_from needs a policy file that describes its networks, and {source} is a "
            "checkpoint or holds an edited agent's weights"
        )
    env.check_inputs(policy, source)
    networks, (head, *other_heads) = policy["networks"], policy["heads"]
    if networks[0].get("columns") not in (None, list(range(env.obs_size))):
        raise RunError(f"{source} was trained with --actor_obs, and ARS sees whole observations")
    sizes = len(networks[0]["mean"]), head["low"].numel() if "low" in head else 0
    if other_heads or sizes != (env.obs_size, env.action_size):
        raise RunError(f"{source} is for {policy['env_id']}, and does not fit {args.env_id}")
    if len(networks) not in (1, args.num_experts):
        raise RunError(f"{source} holds {len(networks)} experts: add --num_experts {len(networks)}")
    if head["kind"] == "squash":
        check_finite_bounds(env.action_space, str(source))
    layers, theirs = networks[0]["layers"], State()
    theirs["hidden_sizes"] = tuple(len(x["bias"]) for x in layers[:-1] if x["kind"] == "linear")
    theirs["activation"] = layers[1]["kind"] if len(layers) > 1 else args.activation
    theirs["norm_obs"] = bool(networks[0]["mean"].any())
    for name, value in theirs.items():
        if (ours := getattr(args, name)) != value and is_given(args, name):
            raise RunError(f"{source} was trained with --{name} {value}, not {ours}")
    experts = [
        rebuild(networks[i % len(networks)], env.action_size) for i in range(args.num_experts)
    ]
    gate = rebuild(policy["gate"], args.num_experts) if policy.get("gate") else None
    return experts, gate, head["kind"] == "squash"


def rebuild(description: State, outputs: int) -> Expert:
    """The inverse of describe_network. Further outputs, such as SAC's stds, are left alone."""
    moments = Moments(len(description["mean"]), description["clip"])
    moments.merge_moments(1, description["mean"].double(), description["std"].double() ** 2)
    network = nn.Sequential()
    for layer in description["layers"]:
        if layer["kind"] == "linear":
            network.append(nn.Linear(*reversed(layer["weight"].shape)))
            network[-1].load_state_dict({"weight": layer["weight"], "bias": layer["bias"]})
        else:
            network.append(ACTIVATIONS[layer["kind"]]())
    return Expert(network, moments, outputs)


class GateLearner:
    """--num_experts: teaches the gate which expert won from each state."""

    def __init__(self, gate: Expert, device: torch.device) -> None:
        self.gate, self.device = gate.to(device), device
        self.optimizer = torch.optim.Adam(gate.parameters(), 1e-3, fused=True)

    def update(self, states: list[np.ndarray], winners: np.ndarray) -> dict[str, float]:
        obs = torch.from_numpy(np.concatenate(states)).to(self.device)
        labels = torch.from_numpy(winners.repeat([len(each) for each in states])).to(self.device)
        self.gate.obs_moments.merge(obs)
        obs, history = self.gate.obs_moments(obs), []
        for _ in range(5):
            for rows in torch.randperm(len(obs)).to(self.device).split(64):
                loss = nn.functional.cross_entropy(self.gate.network(obs[rows]), labels[rows])
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                history.append({"losses/gate_loss": loss.detach()})
        return summarise(history)


def variation_dimension(states: np.ndarray, order: float) -> float:
    """1 for a smooth path, 1.5 for a random walk, 2 for noise."""
    near, far = (np.mean(np.abs(states[lag:] - states[:-lag]) ** order) for lag in (1, 2))
    return float(np.clip(2 - np.log2(max(far / near, 1e-9)) / order, 1, 2)) if near else 1.0


def mesh_dimension(states: np.ndarray, upper: bool) -> float:
    """How fast the number of visited cells grows as the cells shrink."""

    def count_distinct(rows: np.ndarray) -> int:
        return len({row.tobytes() for row in rows + 0.0})  # adding 0 turns -0 into 0

    def count_cells(power: int) -> int:
        return count_distinct(np.round(states / (0.01 * 1.5**power)))

    counts, plateau = {0: count_cells(0)}, 0.8 * count_distinct(states)
    while counts[coarsest := max(counts)] > 1:
        counts[coarsest + 1] = count_cells(coarsest + 1)
    while counts[finest := min(counts)] < plateau:
        counts[finest - 1] = count_cells(finest - 1)
    powers = [power for power in sorted(counts) if counts[power] < plateau]
    if len(powers) < 2:
        return 0.0
    x, y = math.log(1.5) * np.array(powers), -np.log([counts[power] for power in powers])
    return float((np.diff(y) / np.diff(x)).max() if upper else np.polyfit(x, y, 1)[0])


def shape_return(
    args: Args, score: float, states: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> tuple[float, float]:
    """--postprocessor: a return that favours regular gaits, and the episode's dimension."""
    if args.postprocessor == "variation_dim":
        largest, measure = 2.0, partial(variation_dimension, order=args.variation_order)
    else:
        states = (states[args.transient_steps :] - mean) / std
        largest = max(1, states.shape[1] / 2)
        measure = partial(mesh_dimension, upper=args.postprocessor == "mesh_dim_upper")
    dimension = measure(states) if len(states) >= 3 else largest
    factor = min(max(dimension, 1), largest)
    return score / factor if score > 0 else score * factor, dimension


# --- What the harness asks of this script ---------------------------------------------------------


def check_settings(args: Args, env: "Env") -> None:
    if env.is_batched:
        raise RunError(f"{args.env_id} is a batched env, and ARS needs a seed for each episode")
    check_box(args, env.action_space)
    if args.top_directions > args.num_directions:
        raise RunError(f"--top_directions cannot pass --num_directions ({args.num_directions})")


def count_outputs(space: gym.Space) -> int:
    return gym.spaces.flatdim(space)


def to_env_action(space: Box, action: np.ndarray) -> np.ndarray:
    return clip_to(space, action)


def open_envs(args: Args, cleanup: ExitStack, worker: int, workers: int) -> "Env":
    """Each worker has one, on which it plays any trial."""
    return cleanup.enter_context(closing(Env(args)))


def repeats(env: "Env", episode: State) -> bool:
    """Whether an episode's actions still give its return."""
    env.set_state(episode["env_state"])
    env.reset(episode["seed"])
    for action in np.asarray(episode["actions"]):
        _, _, _, ended, _ = env.step(action)
        if ended:
            break
    return env.score == episode["score"]


def play_evaluation(run: "Run", env: "Env", policy: "Policy") -> list["Episode"]:
    """Episode i starts from seed i."""
    return run.parts["collector"].workers.evaluate(run, env, policy)


def describe_actor(agent: Agent, env: "Env") -> State:
    head = {"key": None, "low": env.action_space.low, "high": env.action_space.high}
    head["kind"] = "squash" if agent.squash else "clip"
    networks = [describe_network(each.obs_moments, each.network) for each in agent.experts]
    description: State = {"networks": networks, "heads": [head]}
    if agent.gate:
        description["gate"] = describe_network(agent.gate.obs_moments, agent.gate.network)
    return description


def act_in_numpy(description: State, obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    networks, head = description["networks"], description["heads"][0]
    if "gate" in description:
        picked = zip(run_network(description["gate"], obs).argmax(1), obs[:, None], strict=True)
        outputs = np.concatenate([run_network(networks[index], row) for index, row in picked])
    else:
        outputs = run_network(networks[0], obs)
    if head["kind"] == "clip":
        return outputs
    low, high = head["low"].ravel(), head["high"].ravel()
    return stretch(np.tanh(outputs[:, : len(low)]), low, high)


def act_linearly(
    weight: np.ndarray, mean: np.ndarray, obs: np.ndarray, noise: np.ndarray
) -> np.ndarray:
    return weight.dot(obs[0] - mean)[None]


def quick_policy(agent: Agent, env: "Env", is_plain: bool) -> "Policy":
    """For one trial. All the cost of a linear policy is NumPy's for each call, so it makes two."""
    if not is_plain:
        return partial(act_in_torch, copy.deepcopy(agent))
    description = describe_actor(agent, env)
    network = description["networks"][0]
    first, *others = network["layers"]
    if others or first["bias"].any() or agent.squash or network["clip"] < math.inf:
        return partial(act_in_numpy, description)
    return partial(act_linearly, first["weight"] / network["std"], network["mean"])


def find_task(given: State) -> str:
    """The row of TASK_DEFAULTS that applies."""
    if given.get("init_from"):
        return "fine-tuning"
    name = re.sub(r".*[:/]|-v\d+$", "", given.get("env_id", "HalfCheetah"))
    return name if name in TASK_DEFAULTS else "other tasks"


def default_flags(given: State) -> State:
    defaults = {each.name: each.metadata.get("default", each.default) for each in fields(Args)}
    defaults |= dict(zip(BY_TASK, TASK_DEFAULTS[find_task(given)], strict=True))
    directions = given.get("num_directions", defaults["num_directions"])
    top = math.ceil(defaults["top_directions"] * directions / defaults["num_directions"])
    trainable = "last" if given.get("init_from") else "all"
    return defaults | {"top_directions": top, "trainable": trainable}


def as_flags(values: State) -> str:
    words = {name: " ".join(f"{x:g}" for x in np.ravel(values[name])) for name in BY_TASK}
    return " ".join(f"--{name} {word}" for name, word in words.items())


__doc__ = f"{__doc__}\nDefaults by task:\n" + "\n".join(
    f"  {task:12} {as_flags(dict(zip(BY_TASK, row, strict=True)))}"
    for task, row in TASK_DEFAULTS.items()
)


SHAPING_FLAGS: list[str] = []  # none, since --init_from rebuilds the networks from their layers


def other_inputs(args: Args) -> object:
    """What else defines a run of this script."""
    return None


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


# Workers

# Not SIGTERM, which Slurm sends to all of a job's processes while the run still needs its envs.
END_WORKER = getattr(signal, "SIGUSR1", signal.SIGTERM)


class Workers:
    """Processes that each keep some envs, and run jobs on them. Without any, this one does."""

    def __init__(self, args: Args, cleanup: ExitStack, most: int) -> None:
        count = min(count_cores() if args.num_workers is None else args.num_workers, most)
        if count == 1 and args.num_workers is None:
            count = 0
        self.shares = max(count, 1)
        self.own_envs = cache(partial(open_envs, args, cleanup, 0, 1))
        self.processes: dict[Any, multiprocessing.Process] = {}  # by their pipes
        cleanup.callback(self.close)
        for number in range(count):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.Process(target=serve, args=(args, theirs, number, count))
            process.start()
            self.processes[ours] = process
            theirs.close()  # so that a worker's death reads as the end of its pipe

    def map(self, function: Callable[..., object], jobs: Sequence[tuple]) -> list[Any]:
        """`function(envs, *job)` for each job. Worker i takes job i, then any that is left."""
        if not self.processes:
            return [function(self.own_envs(), *job) for job in jobs]
        waiting, free = deque(enumerate(jobs)), deque(self.processes)
        busy: dict[Any, int] = {}
        results: list[Any] = [None] * len(jobs)
        while waiting or busy:
            try:
                while waiting and free:
                    pipe = free.popleft()
                    busy[pipe], job = waiting.popleft()
                    pipe.send_bytes(pickle.dumps((function, job), protocol=5))
                ready: list[Any] = multiprocessing.connection.wait(list(busy), timeout=1)
                for pipe in ready:
                    results[busy.pop(pipe)] = result = pickle.loads(pipe.recv_bytes())
                    if isinstance(result, RunError):
                        raise result
                    free.append(pipe)
            except (EOFError, OSError):
                self.processes[pipe].join()
            for process in self.processes.values():  # a pipe stays open if its env has forked
                if not process.is_alive():
                    raise RunError(f"a worker process died with exit code {process.exitcode}")
        return results

    def evaluate(self, run: "Run", env: Env, policy: Policy) -> list[Episode]:
        """Episodes that may depend on those before are played in turn, on `env`."""
        seeds = range(run.args.eval_episodes)
        if not self.processes or env.stateful or not run.episodes_repeat or env is run.env:
            return play_episodes(env, policy, seeds)
        shares = np.array_split(seeds, min(self.shares, len(seeds)))
        jobs = [(policy, share.tolist()) for share in shares]
        return [episode for share in self.map(play_episodes, jobs) for episode in share]

    def close(self) -> None:
        for process in self.processes.values():
            if process.pid and process.is_alive():
                os.kill(process.pid, END_WORKER)  # it closes its envs
        deadline = time.monotonic() + 5
        for pipe, process in self.processes.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            pipe.close()


def serve(args: Args, pipe: multiprocessing.connection.Connection, number: int, count: int) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), END_WORKER)
        time.sleep(5)
        os._exit(1)

    def on_signal(received: int, frame: object) -> None:
        if received == END_WORKER:  # the others are the parent's to answer
            signal.signal(received, lambda *_: None)  # a second would cut the closing short
            sys.exit(128 + received)

    for each in END_WORKER, *stop_signals():
        signal.signal(each, on_signal)
    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    seed_globals(args.seed, number + 1)
    with ExitStack() as cleanup:
        own_envs = cache(partial(open_envs, args, cleanup, number, count))  # at the first job
        evaluation_env = cache(lambda: cleanup.enter_context(closing(Env(args))))
        while True:
            function, job = pickle.loads(pipe.recv_bytes())
            try:
                envs = evaluation_env() if function is play_episodes else own_envs()
                result = function(envs, *job)
            except RunError as error:
                result = error
            pipe.send_bytes(pickle.dumps(result, protocol=5))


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


def is_given(args: Args, name: str) -> bool:
    is_usual = getattr(args, name) == default_flags(asdict(args))[name]
    return name in args.typed or not is_usual  # type: ignore[attr-defined]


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
