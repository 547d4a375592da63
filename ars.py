# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "torch>=2.11", "gymnasium[mujoco]>=1.1,<2", "mujoco<3.12", "numpy", "tensorboard", "tqdm"
# ]
# ///
"""Augmented Random Search (ARS, arXiv 1803.07055), from zero or to fine-tune any policy file.

    python ars.py --env_id Swimmer-v5 --total_time_steps 2e6
    python ars.py --env_id Hopper-v4 --init_from runs/Hopper-v4/<a run of any script>/seed_1
    tensorboard --logdir runs

ARS needs no gradient. It perturbs the weights both ways along random directions, runs an episode
with each, and steps along the directions that did best. The method is `ars_step`, and the loop is
`train`.
"""

import argparse
import copy
import difflib
import hashlib
import importlib.util
import json
import math
import multiprocessing.connection
import os
import pickle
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
from dataclasses import asdict, dataclass, field, fields
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import IO, Any, Literal, NamedTuple, NoReturn, Self, get_args, get_origin

if __name__ == "__main__":  # Ctrl-C during the slow imports prints no traceback
    signal.signal(signal.SIGINT, signal.SIG_DFL)

import gymnasium as gym
import mujoco
import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor, nn
from torch.utils.tensorboard.summary import text as text_summary
from tqdm import tqdm

ALGORITHM = "ars"

# --- Settings -------------------------------------------------------------------------------------

# The named tasks' rows, but for Swimmer's, come from the ARS authors and RL Baselines3 Zoo.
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


def flag(default: Any, text: str, low: float = 0, high: float = 1e15, group: str = "") -> Any:
    """A setting with its help text and its range. `group` starts a new section of --help."""
    about = {"text": text, "low": low, "high": high, "group": group}
    return field(default_factory=lambda: copy.copy(default), metadata=about)


@dataclass
class Args:
    env_id: str = flag("HalfCheetah-v4", "a Gymnasium id, or module:Name-v0", group="task")
    env_kwargs: dict[str, Any] = flag({}, "a JSON object for gym.make")
    seed: int = flag(1, "every random stream derives from it")
    total_time_steps: int = flag(10_000_000, "env steps; the last iteration is played out", low=1)

    step_size: tuple[float, ...] = flag((), "a schedule", group="ARS (by task: see above)")
    noise: tuple[float, ...] = flag((), "a schedule of the perturbations' size", low=1e-9)
    num_directions: int = flag(None, "directions in an iteration, each played both ways", low=1)
    top_directions: int = flag(None, "the best of them, which make the step", low=1)
    shift: float = flag(None, "taken off each step's reward in training", low=-1e15)

    norm_obs: bool = flag(True, "standardise observations (V2); False is V1", group="policy")
    hidden_sizes: tuple[int, ...] = flag((), "layers of an MLP in place of a linear policy", low=1)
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

    exp_name: str = flag(Path(__file__).stem, "starts the folder's name", group="run folder")
    run_dir: str = flag("", "a folder in place of runs/<env>/<name>-<hash>/seed_<n>")
    resume: bool = flag(False, "continue the run in the folder, or start it")
    overwrite: bool = flag(False, "replace the run in the folder")
    checkpoint_secs: float = flag(300.0, "seconds between checkpoints; 0 saves none")
    track: bool = flag(False, "mirror the curves to Weights & Biases")

    cuda: bool = flag(True, "train the experts' gate on the GPU, if any", group="machine")
    torch_deterministic: bool = flag(True, "on a GPU, use only repeatable kernels")
    torch_threads: int | None = flag(None, "unset: one for each core, up to 4", low=1, high=1024)
    num_workers: int | None = flag(None, "processes that step envs; unset: one for each core")

    log_info: tuple[str, ...] = flag((), "keys of `info` to log as episodes end", group="your env")

    def __post_init__(self) -> None:
        row = dict(zip(BY_TASK, TASK_DEFAULTS[self.task], strict=True))
        directions = self.num_directions or row["num_directions"]
        row["top_directions"] = math.ceil(
            row["top_directions"] * directions / row["num_directions"]
        )
        row["trainable"] = "last" if self.init_from else "all"
        for name, value in row.items():
            if getattr(self, name) in (None, ()):
                setattr(self, name, value)

    @property
    def can_use_gpu(self) -> bool:
        return self.num_experts > 1

    @property
    def task(self) -> str:
        """The row of TASK_DEFAULTS that applies."""
        name = re.sub(r".*[:/]|-v\d+$", "", self.env_id)
        return "fine-tuning" if self.init_from else name if name in TASK_DEFAULTS else "other tasks"


# --- The method -----------------------------------------------------------------------------------


def ars_step(directions: np.ndarray, returns: np.ndarray, top: int, size: float) -> np.ndarray:
    """The change of the weights, from directions [n, weights] and their returns [n, (+, -)]."""
    best = np.argsort(-returns.max(1), kind="stable")[:top]
    if len(best) == 0 or np.ptp(returns[best]) == 0:
        return np.zeros(directions.shape[1])
    plus, minus = returns[best].T
    return size / (len(best) * returns[best].std()) * (plus - minus) @ directions[best]


def perceptron(sizes: Sequence[int], activation: str) -> nn.Sequential:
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
    sizes = [env.obs_size, *args.hidden_sizes, gym.spaces.flatdim(env.action_space)]
    network = perceptron(sizes, args.activation)
    weight, bias = network[-1].parameters()
    nn.init.zeros_(weight)
    nn.init.zeros_(bias).requires_grad = bool(args.hidden_sizes)  # a linear policy has no bias
    return Expert(network, Moments(env.obs_size))


class Agent(nn.Module):
    """The policy. Training, evaluation and export follow any edit here."""

    iteration: Tensor

    def __init__(self, args: Args, env: "Env") -> None:
        super().__init__()
        self.action_space = env.action_space
        self.register_buffer("iteration", torch.tensor(0))
        self.experts, self.gate, self.squash = choose_experts(args, env)  # plain: one new_expert
        for index, expert in enumerate(self.experts):
            self.add_module(f"expert_{index}", expert)

    def act(self, raw_obs: Tensor, only: int | None = None) -> Tensor:
        """Actions [samples, actions]. A trial asks `only` the expert that it perturbed."""
        outputs = self.experts[only or 0](raw_obs)
        return switch_and_squash(self, raw_obs, outputs, only)


# --- Experience -----------------------------------------------------------------------------------


class Trial(NamedTuple):
    """One episode of one perturbed expert."""

    score: float  # the env's own return
    fitness: float  # after the shift and the postprocessor
    dimension: float
    length: int
    mean: np.ndarray  # of the observations
    var: np.ndarray
    states: np.ndarray  # empty without a gate, which alone needs them


class TrialPlayer:
    """An env and a copy of the agent. Each worker holds one, and plays an episode at a time."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.args, self.agent, self.env = args, copy.deepcopy(agent), Env(args)

    def play(self, index: int, weights: np.ndarray, moments: np.ndarray, seed: int) -> Trial:
        args, env, expert = self.args, self.env, self.agent.experts[index]
        expert.set_weights(weights)
        expert.obs_moments.mean, expert.obs_moments.var = torch.tensor(moments)
        policy = Policy(self.agent, only=index)
        act, visited, ended = quick_actor(policy), [], False
        env.reset(seed)
        while not ended and env.length < LONGEST_EPISODE:
            visited.append(env.obs)
            *_, ended = env.step(act(env.obs))

        states = np.array(visited, np.float64)
        fitness, dimension = env.score - args.shift * env.length, math.nan
        if args.postprocessor != "none":
            fitness, dimension = shape_return(args, fitness, states, policy.network)
        for_gate = (states if args.num_experts > 1 else states[:0]).astype(np.float32)
        moments_seen = states.mean(0), states.var(0)
        return Trial(env.score, fitness, dimension, env.length, *moments_seen, for_gate)

    def close(self) -> None:
        self.env.close()


def plan_trials(args: Args, agent: Agent, noise: float) -> tuple[np.ndarray, list[tuple[Any, ...]]]:
    """Directions [experts, directions, weights], and a job for each sign of each of them."""
    iteration, jobs = int(agent.iteration), []
    rng = np.random.default_rng(derive_seed(args.seed, iteration))
    shape = args.num_experts, args.num_directions, len(agent.experts[0].get_weights())
    directions = rng.standard_normal(shape, np.float32)
    for index, expert in enumerate(agent.experts):
        weights = expert.get_weights()
        moments = np.array([to_numpy(expert.obs_moments.mean), to_numpy(expert.obs_moments.var)])
        for i, direction in enumerate(directions[index]):
            seed = derive_seed(args.seed, iteration, i)  # the same for both signs and all experts
            jobs += [(index, weights + size * direction, moments, seed) for size in (noise, -noise)]
    return directions, jobs


# --- The update -----------------------------------------------------------------------------------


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
            for trial in (trials[place] for place in places[index, won].flat):
                mean, var = torch.tensor(trial.mean), torch.tensor(trial.var)
                expert.obs_moments.merge_moments(trial.length, mean, var)
    agent.iteration += 1
    best = [places[winner, i, returns[winner, i].argmax()] for i, winner in enumerate(winners)]
    return winners, [trials[place] for place in best]


def train(args: Args) -> dict[str, Any]:
    """Train to the end of the budget, and return what result.json holds."""
    with open_run(args, TrialPool) as run:
        agent = Agent(args, run.env)
        gate = start(args, run, agent)

        while run.has_room_for(1):
            progress = run.steps / args.total_time_steps
            noise = interpolate(args.noise, progress)
            step_size = interpolate(args.step_size, progress)
            directions, jobs = plan_trials(args, agent, noise)
            trials = run.workers.play(run, jobs)
            winners, best = update(args, agent, directions, trials, step_size)
            metrics = {"charts/learning_rate": step_size, "charts/noise": noise}
            if gate:
                metrics |= gate.update([trial.states for trial in best], winners)
            report(args, run, trials, metrics)
        return run.finish()


# --- Options: plain ARS passes through these unchanged. You may stop reading. ---------------------


def choose_experts(args: Args, env: "Env") -> tuple[list[Expert], Expert | None, bool]:
    """The experts, their gate, and whether their outputs are squashed into the bounds."""
    if args.init_from:
        experts, gate, squash = load_experts(args, env)
    else:
        experts, gate, squash = (
            [new_expert(args, env) for _ in range(args.num_experts)],
            None,
            False,
        )
    if args.num_experts > 1 and gate is None:
        classifier = perceptron([env.obs_size, 32, 32, args.num_experts], "relu")
        gate = Expert(classifier, Moments(env.obs_size))
    for expert in experts if args.trainable == "last" else []:
        expert.network[:-1].requires_grad_(False)
    return experts, gate, squash


def switch_and_squash(agent: Agent, raw_obs: Tensor, outputs: Tensor, only: int | None) -> Tensor:
    """Take the outputs of the expert that a gate picks, and squash them as --init_from's did."""
    if agent.gate and only is None:
        picked = agent.gate(raw_obs).argmax(-1, keepdim=True)
        for index, expert in enumerate(agent.experts[1:], 1):
            outputs = torch.where(picked == index, expert(raw_obs), outputs)
    if not agent.squash:
        return outputs
    space = agent.action_space
    low, high = torch.tensor(space.low.ravel()), torch.tensor(space.high.ravel())
    return stretch(outputs[:, : len(low)].tanh(), low, high)


def load_experts(args: Args, env: "Env") -> tuple[list[Expert], Expert | None, bool]:
    """--init_from: a policy file's networks, its gate, and whether it squashes its outputs."""
    own = [run_folder(args) / name for name in ("init_from.pt", "policy.pt")]
    source = find_initial_file(args) or (own[0] if own[0].exists() else own[1])
    policy, actions = load(source), gym.spaces.flatdim(env.action_space)
    if "networks" not in policy:
        raise RunError(
            f"--init_from needs a policy file that describes its networks, and {source} is a "
            "checkpoint or holds an edited agent's weights"
        )
    networks, (head, *other_heads) = policy["networks"], policy["heads"]
    sizes = len(networks[0]["mean"]), head["low"].numel() if "low" in head else 0
    if other_heads or sizes != (env.obs_size, actions):
        raise RunError(f"{source} is for {policy['env_id']}, and does not fit {args.env_id}")
    if len(networks) not in (1, args.num_experts):
        raise RunError(f"{source} holds {len(networks)} experts: add --num_experts {len(networks)}")
    if head["kind"] == "squash" and not has_finite_range(
        env.action_space.low, env.action_space.high
    ):
        raise RunError(f"{source} needs finite bounds, and the actions are {env.action_space}")
    if find_initial_file(args):
        check_source(args, source, policy)
    experts = [rebuild(networks[i % len(networks)], actions) for i in range(args.num_experts)]
    gate = rebuild(policy["gate"], args.num_experts) if policy.get("gate") else None
    return experts, gate, head["kind"] == "squash"


def rebuild(description: dict[str, Any], outputs: int) -> Expert:
    """The inverse of Network.describe. Further outputs, such as SAC's stds, are left alone."""
    moments = Moments(len(description["mean"]), description["clip"])
    moments.merge_moments(1, description["mean"].double(), description["std"].double() ** 2)
    network = nn.Sequential()
    for layer in description["layers"]:
        if layer["kind"] == "linear":
            linear = nn.Linear(*reversed(layer["weight"].shape))
            linear.load_state_dict({"weight": layer["weight"], "bias": layer["bias"]})
        network.append(linear if layer["kind"] == "linear" else ACTIVATIONS[layer["kind"]]())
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
    args: Args, score: float, states: np.ndarray, network: "Network"
) -> tuple[float, float]:
    """--postprocessor: a return that favours regular gaits, and the episode's dimension."""
    if args.postprocessor == "variation_dim":
        largest, measure = 2.0, partial(variation_dimension, order=args.variation_order)
    else:
        states = (states[args.transient_steps :] - network.mean) / network.std
        largest = max(1, states.shape[1] / 2)
        measure = partial(mesh_dimension, upper=args.postprocessor == "mesh_dim_upper")
    dimension = measure(states) if len(states) >= 3 else largest
    factor = min(max(dimension, 1), largest)
    return score / factor if score > 0 else score * factor, dimension


# --- Plumbing: nothing about the method. You may stop reading. ------------------------------------
#
# The parts above use these names:
#   Env                   a Gymnasium env with flat observations: obs_size, action_space
#   Moments               a running mean and standard deviation. Calling it normalises
#   ACTIVATIONS           the layer for each --activation
#   Policy                plays Agent.act on the CPU, in NumPy for as long as that gives the same
#   quick_actor           the fastest form of a Policy
#   TrialPool             the workers, which each take the next episode when they are free
#   LONGEST_EPISODE       where an episode that does not end is cut
#   derive_seed           the seed of one random stream of a run
#   to_numpy              a tensor as an array
#   start, report         open the run, and log an iteration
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
    if not is_continuous(env.action_space):
        raise RunError(
            f"--env_id {args.env_id} has the action space {env.action_space}, and ARS needs a Box "
            "of floats: ppo_continuous.py also takes discrete actions"
        )
    if args.top_directions > args.num_directions:
        raise RunError(f"--top_directions cannot pass --num_directions ({args.num_directions})")
    check_memory(16 * args.num_experts * count_weights(env, args.hidden_sizes), "--hidden_sizes")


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
    noise_size = 0

    def __init__(self, agent: Agent, only: int | None = None) -> None:
        self.space, self.squash, self.only = agent.action_space, agent.squash, only
        super().__init__(agent)
        if not self.has_twin:  # the postprocessor reads the normaliser
            self.network = Network(self.agent.experts[only or 0].obs_moments, nn.Sequential())

    def act(self, agent: Any, obs: Tensor, noise: np.ndarray | None) -> Tensor:
        return agent.act(obs, self.only)

    def build_twin(self, agent: Agent) -> None:
        experts = agent.experts if self.only is None else [agent.experts[self.only]]
        self.networks = [Network(expert.obs_moments, expert.network) for expert in experts]
        gate, self.network = agent.gate if self.only is None else None, self.networks[0]
        self.gate = Network(gate.obs_moments, gate.network) if gate else None

    def twin(self, obs: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if self.gate:
            picked = zip(self.gate(obs).argmax(1), obs[:, None], strict=True)
            outputs = np.concatenate([self.networks[index](row) for index, row in picked])
        else:
            outputs = self.network(obs)
        if not self.squash:
            return outputs
        low, high = self.space.low.ravel(), self.space.high.ravel()
        return stretch(np.tanh(outputs[:, : len(low)]), low, high)

    def describe_twin(self) -> dict[str, Any]:
        kind = "squash" if self.squash else "clip"
        head = {"kind": kind, "key": None, "low": self.space.low, "high": self.space.high}
        policy = {"networks": [network.describe() for network in self.networks], "heads": [head]}
        return policy | ({"gate": self.gate.describe()} if self.gate else {})


def quick_actor(policy: Policy) -> Callable[[np.ndarray], np.ndarray]:
    """From one observation to its action. NumPy's cost for each call is all the cost of a linear
    policy, so that gets a form with only two calls."""
    network, layers = policy.network, policy.network.layers
    is_linear = policy.has_twin and len(layers) == 1 and not layers[0]["bias"].any()
    if not is_linear or policy.squash or network.clip < math.inf:
        return lambda obs: policy(obs[None])[0]
    weight, mean = layers[0]["weight"] / network.std, network.mean
    return lambda obs: weight.dot(obs - mean)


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
    return clip_to(space, action)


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


# Workers


class PoolPlayer(TrialPlayer):
    def play_from(self, memory: list[Any], *job: Any) -> tuple[Trial, list[Any], dict[str, float]]:
        self.env.set_memory(memory)
        return self.play(*job), self.env.get_memory(), self.env.read_info()

    def get_memory(self) -> list[Any]:
        return self.env.get_memory()


class TrialPool:
    """The workers, which each take the next episode when they are free.

    If the env has state_dict, all of an iteration's episodes start from one state, and the first
    of them passes its state on. So the result does not depend on who plays which.
    """

    agent: Agent
    is_optional = True  # in a checkpoint

    def __init__(self, args: Args) -> None:
        count = count_workers(args.num_workers, 2 * args.num_directions * args.num_experts)
        self.args, self.workers = args, Workers([object] * max(count, 1), count == 0, args.seed)
        self.state: dict[str, Any] = {}
        self.has_players, self.infos = False, list[dict[str, float]]()

    def map(self, jobs: Sequence[Any]) -> Iterator[Any]:
        if not self.has_players:
            Policy(self.agent)  # judges the twin once, for all the copies
            self.workers.rebuild(partial(PoolPlayer, self.args, copy.deepcopy(self.agent).cpu()))
            self.has_players = True
        (memory,) = [self.state["memory"]] if self.state else self.workers.map("get_memory", [()])
        return self.workers.map("play_from", [(memory, *job) for job in jobs])

    def play(self, run: "Run", jobs: list[tuple[Any, ...]]) -> list[Trial]:
        results = []
        with rewindable():  # nothing has changed yet, so --resume plays these again
            for trial, *rest in self.map(jobs):
                results.append((trial, *rest))
                run.bar.update(trial.length)
                run.stop_if_asked()
        trials, memories, self.infos = map(list, zip(*results, strict=True))
        self.state = {"memory": memories[0], "job": jobs[-1], "score": trials[-1].score}
        return trials

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state
        if state and not state["memory"]:
            index, weights, moments, seed = state["job"]
            ((trial, *_),) = self.map([(index, weights.numpy(), moments.numpy(), seed)])
            if trial.score != state["score"]:
                say_not_exact("The latest episode gives other rewards than it did")

    def close(self) -> None:
        self.workers.close()


class Host:
    """Builds an object when it is first needed, and calls its methods."""

    def __init__(self, build: Callable[[], Any]) -> None:
        self.build, self.guest = build, None

    def call(self, method: str, job: tuple[Any, ...]) -> Any:
        if method == "rebuild":
            self.build, self.guest = job[0], None
            return None
        self.guest = self.guest or self.build()
        return getattr(self.guest, method)(*job)

    def close(self) -> None:
        guest, self.guest = self.guest, None
        if guest is not None and hasattr(guest, "close"):
            guest.close()


class Workers:
    """Processes that each build one object and call its methods on request.

    They start before this one has made an env or touched a GPU: threads do not survive a fork.
    """

    def __init__(
        self, builders: Sequence[Callable[[], Any]], in_process: bool, seed: int = 0
    ) -> None:
        self.local = Host(builders[0]) if in_process else None
        self.processes: dict[Any, multiprocessing.Process] = {}
        for number, build in enumerate([] if in_process else builders, 1):
            ours, theirs = multiprocessing.Pipe()
            task = theirs, build, seed, number
            self.processes[ours] = multiprocessing.Process(target=serve, args=task)
            self.processes[ours].start()
            theirs.close()  # so that a worker's death reads as the end of its pipe

    def map(self, method: str, jobs: Sequence[tuple[Any, ...]]) -> Iterator[Any]:
        """Results in order. Worker i starts with job i, and takes the next one when it is free."""
        if self.local:
            yield from (self.local.call(method, job) for job in jobs)
            return
        free, waiting = list(self.processes), list(enumerate(jobs))
        busy, results = dict[Any, int](), dict[int, Any]()
        for wanted in range(len(jobs)):
            while wanted not in results:
                self.check_alive()  # a dead worker's pipe stays open if its env has forked
                try:
                    while free and waiting:
                        pipe, (index, job) = free.pop(0), waiting.pop(0)
                        pipe.send_bytes(pickle.dumps((method, job), protocol=5))
                        busy[pipe] = index
                    ready: list[Any] = multiprocessing.connection.wait(list(busy), timeout=1)
                    for pipe in ready[:1]:
                        results[busy.pop(pipe)] = pickle.loads(pipe.recv_bytes())
                        free.append(pipe)
                except (EOFError, OSError):
                    self.processes[pipe].join(timeout=5)
                    self.check_alive()
                    raise
            if isinstance(results[wanted], RunError):
                raise results[wanted]
            yield results.pop(wanted)

    def rebuild(self, build: Callable[[], Any]) -> None:
        list(self.map("rebuild", [(build,)] * max(len(self.processes), 1)))

    def check_alive(self) -> None:
        for process in self.processes.values():
            if not process.is_alive():
                raise RunError(f"a worker process died with exit code {process.exitcode}")

    def close(self) -> None:
        if self.local:
            self.local.close()
        for process in self.processes.values():
            process.terminate()  # it closes its envs
        deadline = time.monotonic() + 5
        for pipe, process in self.processes.items():
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
            pipe.close()


def serve(pipe: Any, build: Callable[[], Any], seed: int = 0, process: int = 1) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(5)
        os._exit(1)

    def on_signal(number: int, frame: object) -> None:  # an env's children would inherit SIG_IGN
        if number == signal.SIGTERM:  # the others are the parent's to answer
            signal.signal(number, lambda *_: None)
            sys.exit(128 + number)

    for number in stop_signals():
        signal.signal(number, on_signal)
    threading.Thread(target=end_with_parent, daemon=True).start()
    torch.set_num_threads(1)
    seed_globals(seed, process)
    with closing(Host(build)) as host:
        while True:
            method, job = pickle.loads(pipe.recv_bytes())
            try:
                result = host.call(method, job)
            except RunError as error:
                result = error
            pipe.send_bytes(pickle.dumps(result, protocol=5))


def count_workers(requested: int | None, most: int) -> int:
    if requested is not None:
        return min(requested, most)
    useful = min(count_cores(), most)
    return useful if useful > 1 else 0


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


def start(args: Args, run: Run, agent: Agent) -> GateLearner | None:
    episodes = 2 * args.num_directions * args.num_experts
    check_memory(6 * episodes * (100 + len(agent.experts[0].get_weights())), "--num_directions")
    taken = as_flags(getattr(args, name) for name in BY_TASK)
    say(f"With the defaults for {args.task} where none was given: {taken}")
    say("ARS has no gradient step to put on a GPU: only a gate between experts goes there.")
    gate = GateLearner(agent.gate, run.device) if agent.gate else None
    run.workers.agent, parts = agent, {"optimizer": gate.optimizer} if gate else {}
    run.start(Policy, agent=agent, trials=run.workers, **parts)
    if args.init_from and not run.result and not run.progress.evaluations:
        run.evaluate()  # the return to beat
    return gate


def report(args: Args, run: "Run", trials: list[Trial], figures: dict[str, float]) -> None:
    """The curves count an iteration's episodes one after another."""
    episodes, steps = [], 0
    infos = run.workers.infos if hasattr(run, "workers") else [{}] * len(trials)
    for trial, info in zip(trials, infos, strict=True):
        steps += trial.length
        episodes.append(with_info(Episode(run.steps + steps, trial.score, trial.length), info))
    if args.postprocessor != "none":
        figures["charts/dimension"] = float(np.mean([trial.dimension for trial in trials]))
    starting_up = run.steps == 0 and steps < args.total_time_steps
    run.advance(steps, episodes, figures, warm_up=starting_up)


# The command line


def as_flags(values: Iterable[Any]) -> str:
    words = (" ".join(f"{number:g}" for number in np.ravel(value)) for value in values)
    return " ".join(f"--{name} {word}" for name, word in zip(BY_TASK, words, strict=True))


__doc__ = f"{__doc__}\nDefaults by task:\n"
__doc__ += "\n".join(f"  {task:12} {as_flags(row)}" for task, row in TASK_DEFAULTS.items())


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
