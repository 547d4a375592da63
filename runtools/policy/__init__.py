"""Policy files, whose format is in docs/runs.md.

    policy = runtools.policy.load("runs/Hopper-v4/sac-1a2b3c4d/seed_1")
    action = policy(observation)

The arithmetic is that of the scripts' evaluations, operation for operation: a rounding error grows
into another return within one episode.
"""

import json
import math
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate

from runtools.cli import ToolError
from runtools.files import load_tensors
from runtools.own_files import USE_SCRIPT, OwnFiles, run_folder_of
from runtools.policy.envs import make_env, name_inputs, spaces_of
from runtools.policy.sb3 import describe_sb3, describe_task
from runtools.policy.script import ScriptAgent

FORMAT, CHECKPOINT_FORMAT = 1, 2
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
}


class Policy:
    """Call it on one observation or on several. With a torch.Generator, it samples."""

    takes_inputs_by_name = True

    def __init__(self, content: dict[str, Any], file: Path = Path("policy.pt")) -> None:
        self.algorithm, self.env_id = content["algorithm"], content["env_id"]
        self.own_files = OwnFiles(run_folder_of(file), content.get("env", {}))
        self.env_kwargs = self.own_files.with_models(json.loads(content["env_kwargs"]))
        self.networks, self.heads = to_numpy(content["networks"]), to_numpy(content["heads"])
        self.gate = to_numpy(content.get("gate"))
        self.obs_size = len(self.networks[0]["mean"])
        self.inputs: dict[str, int] = self.networks[0].get("inputs", {})  # --actor_obs, and sizes
        self.input_names: list[str] | None = content.get("input_names")
        self.wrappers = content.get("wrappers", [])  # of the env that it was trained on
        self.evaluation = content.get("eval_return", 0.0), content.get("eval_episodes", 0)
        self.env_state = content.get("env_state", [])

    def make_env(self, env_id: str, count: int = 1, /, **options: Any) -> Any:
        self.own_files.find_module(env_id)
        return make_env(env_id, count, **options)

    @cached_property
    def observation_space(self) -> gym.Space:
        """Only observations that are not arrays need it: they are flattened in its order."""
        with closing(self.make_env(self.env_id, **self.env_kwargs)) as env:
            self.check_inputs(spaces_of(env)[0])
            return spaces_of(env)[0]

    def check_inputs(self, space: gym.Space) -> None:
        """Refuse entries in another order. Those of --actor_obs are taken by name."""
        learned, given = self.input_names or [], name_inputs(space)
        if self.inputs and self.takes_inputs_by_name:
            learned, given = (
                [name for key in self.inputs for name in names if f"{name}/".startswith(f"{key}/")]
                for names in (learned, given)
            )
        if learned and given and learned != given:
            raise ToolError(
                f"the policy has learned on the inputs {learned}, and the env gives {given}"
            )

    @property
    def can_sample(self) -> bool:
        return all({"log_std", "log_std_range", "sizes"} & set(head) for head in self.heads)

    def is_coded(self, obs: Any) -> bool:
        """Whether it needs its space to be flattened, as a Dict or a MultiDiscrete does."""
        if not isinstance(obs, np.ndarray | list):
            return True
        is_whole_numbers = np.asarray(obs).dtype.kind in "iu"
        if not is_whole_numbers or np.size(obs) == self.obs_size:
            return False
        space = self.observation_space
        return not isinstance(space, gym.spaces.Box) and space.contains(obs)

    def flatten(self, obs: Any) -> np.ndarray:
        if self.inputs and isinstance(obs, dict):  # which needs no other entries
            obs = np.concatenate([self.flatten_entry(key, obs[key]) for key in self.inputs])
        elif self.is_coded(obs):
            obs = gym.spaces.flatten(self.observation_space, obs)
        flat = np.array(obs, np.float32).ravel()
        if len(flat) != self.obs_size:
            raise ToolError(f"the policy takes {self.obs_size} numbers, and got {len(flat)}")
        return flat

    def flatten_entry(self, key: str, value: Any) -> Any:
        if isinstance(value, np.ndarray | list) and np.size(value) == self.inputs[key]:
            return np.ravel(value)
        spaces: Any = self.observation_space
        return gym.spaces.flatten(spaces[key], value)

    def __call__(self, obs: Any, generator: torch.Generator | None = None) -> Any:
        if self.is_several(obs):
            return self.batch(obs, generator)
        return self.act(self.flatten(obs), generator)

    def is_several(self, obs: Any) -> bool:
        if isinstance(obs, dict) and self.inputs:
            return any(np.size(obs[key]) > size for key, size in self.inputs.items())
        if isinstance(obs, dict):  # a vector env's, if its arrays have a dimension more
            space: Any = self.observation_space
            boxes = [key for key in obs if space[key].shape is not None]
            return any(np.size(obs[key]) > math.prod(space[key].shape) for key in boxes)
        if isinstance(obs, list) and obs and isinstance(obs[0], dict):
            return True
        with suppress(ValueError):  # a Tuple observation may be ragged
            shape = np.shape(obs) if isinstance(obs, np.ndarray | list) else ()
            if len(shape) > 1 and shape[0] != 1:
                return math.prod(shape[1:]) == self.obs_size or self.is_coded(obs[0])
        return False

    def batch(self, observations: Any, generator: torch.Generator | None = None) -> Any:
        """Actions stacked as a vector env takes them, also for a batch of one."""
        if isinstance(observations, dict) and self.inputs:
            rows = zip(*(observations[key] for key in self.inputs), strict=True)
            observations = [dict(zip(self.inputs, row, strict=True)) for row in rows]
        elif isinstance(observations, dict | tuple):
            observations = iterate(batch_space(self.observation_space), observations)
        actions = [self.act(self.flatten(obs), generator) for obs in observations]
        if actions and isinstance(actions[0], dict):
            return {key: np.array([action[key] for action in actions]) for key in actions[0]}
        is_tuple = actions and isinstance(actions[0], tuple)
        return tuple(map(np.array, zip(*actions, strict=True))) if is_tuple else np.array(actions)

    def act(self, flat: np.ndarray, generator: torch.Generator | None) -> Any:
        expert = forward(self.gate, flat).argmax() if self.gate else 0
        outputs, parts = forward(self.networks[expert], flat), {}
        for head in self.heads:
            decode = choose if head["kind"] == "argmax" else steer
            parts[head["key"]] = decode(head, outputs, generator)
            outputs = outputs[count_outputs(head) :]
        if None in parts:
            return parts[None]
        return tuple(parts[key] for key in sorted(parts)) if 0 in parts else parts


class ScriptPolicy(Policy):
    """A policy that acts, and makes its env, through its run's own copy of the script."""

    takes_inputs_by_name = False  # its normaliser is of whole observations

    def __init__(self, file: Path, content: dict[str, Any]) -> None:
        self.source = source = ScriptAgent(file, content)
        self.algorithm, self.heads = content["algorithm"], source.heads
        self.env_id, self.env_kwargs = source.args.env_id, source.args.env_kwargs
        self.observation_space, self.inputs = source.env.obs_space, source.inputs
        self.obs_size = sum(self.inputs.values()) or source.env.obs_size
        self.wrappers, self.input_names = [], content.get("input_names")
        self.check_inputs(self.observation_space)
        self.evaluation = content.get("eval_return", 0.0), content.get("eval_episodes", 0)
        self.env_state = content.get("env_state", [])

    @property
    def can_sample(self) -> bool:
        return self.source.can_sample

    def make_env(self, env_id: str, count: int = 1, /, **options: Any) -> Any:
        return self.source.make_env(env_id, count, **options)

    def act(self, flat: np.ndarray, generator: torch.Generator | None) -> Any:
        return self.source.act(flat, generator)


def count_outputs(head: dict[str, Any]) -> int:
    return sum(head["sizes"]) if head["kind"] == "argmax" else head["low"].size


def forward(network: dict[str, Any], obs: np.ndarray) -> np.ndarray:
    x = (obs[None, None] - network["mean"]) / network["std"]
    x = x.clip(-network["clip"], network["clip"])
    for layer in network["layers"]:
        if layer["kind"] == "linear":
            x = x @ layer["weight"].T + layer["bias"]
        else:
            x = ACTIVATIONS[layer["kind"]](x)
    return x[0, 0]


def steer(head: dict[str, Any], outputs: np.ndarray, generator: torch.Generator | None) -> Any:
    low, high = head["low"].ravel(), head["high"].ravel()
    action = outputs[: len(low)]
    noise = None if generator is None else torch.randn(len(low), generator=generator).numpy()
    if noise is not None and "log_std_range" in head:
        action = action + np.exp(outputs[len(low) :].clip(*head["log_std_range"])) * noise
    if head["kind"] == "squash":
        action = low + (np.tanh(action) + 1) / 2 * (high - low)
    if noise is not None and "log_std" in head:
        action = action + np.exp(head["log_std"]) * noise
    return action.clip(low, high).astype(low.dtype).reshape(head["low"].shape)


def choose(head: dict[str, Any], outputs: np.ndarray, generator: torch.Generator | None) -> Any:
    logits = outputs[: count_outputs(head)]
    if generator is not None:  # Gumbel noise
        logits = logits - torch.empty(len(logits)).exponential_(generator=generator).log().numpy()
    picks = [each.argmax() for each in np.split(logits, np.cumsum(head["sizes"])[:-1])]
    return head["start"] + np.array(picks, head["start"].dtype).reshape(head["start"].shape)


def to_numpy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: to_numpy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    return value.numpy() if isinstance(value, torch.Tensor) else value


def load(path: str | Path, best: bool = False, use_script: bool = False) -> Policy:
    """The policy in a file, or a run folder's latest or best one.

    With `use_script`, the folder's copy of the script rebuilds the agent. That runs its code.
    """
    file = Path(path).expanduser()
    if file.is_dir():
        file /= "best_policy.pt" if best else "policy.pt"
    elif best:
        raise ToolError(f"--best needs a run folder, and {file} is none")
    if not file.exists():
        raise ToolError(f"{file} does not exist: give a run's seed_<n> folder, or a policy file")
    try:
        content = load_tensors(file)
        is_newer = content["format"] > (CHECKPOINT_FORMAT if "progress" in content else FORMAT)
        is_weights = "script" in content and "networks" not in content
        if not (is_newer or is_weights or use_script):
            policy = Policy(content, file)
            policy(np.zeros(policy.obs_size))  # a part that is missing shows now
            return policy
    except Exception as error:
        raise ToolError(f"{file} is cut off, damaged or not a policy file") from error
    if is_newer:
        raise ToolError(f"{file} has format {content['format']}: it needs a newer onefile-rl")
    if not use_script:
        raise ToolError(f"{file} holds the weights of an edited agent: {USE_SCRIPT}")
    return ScriptPolicy(file, content)


def from_sb3(
    model: Any, vec_normalize: Any = None, path: str | Path = "policy.pt", env_id: str = ""
) -> Path:
    """Write a loaded Stable-Baselines3 MLP agent as a new policy file that acts the same."""
    envs = model.get_env() or getattr(vec_normalize, "venv", None)
    task = describe_task(envs, env_id)
    content = describe_sb3(model, vec_normalize or model.get_vec_normalize_env())
    with Path(path).open("xb") as file:
        torch.save({"format": FORMAT, "steps": int(model.num_timesteps)} | task | content, file)
    return Path(path)
