"""Making a policy's env."""

import copy
import difflib
import importlib
import os
import re
import sys
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from runtools.cli import ToolError
from runtools.own_files import look_in

PACKAGES = [
    (r"Fetch|Hand[A-Z]|\w+Maze_", "gymnasium_robotics", '".[robotics]"'),
    (r"dm_control/", "shimmy", '".[dm_control]"'),
]


def make_env(env_id: str, count: int = 1, /, **options: Any) -> Any:
    """One env, or a batch of `count` if the id has only a vector_entry_point."""
    import mujoco  # only now, because importing it fixes the OpenGL backend

    mujoco.set_mju_user_warning(warnings.warn)  # its own handler writes MUJOCO_LOG.TXT
    if not env_id:
        raise ToolError("the policy file names no env: give --env_id")
    if ":" in env_id:
        look_in(os.getcwd())
    if env_id not in gym.registry:
        env_id = {known.lower(): known for known in gym.registry}.get(env_id.lower(), env_id)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            module, _, name = env_id.rpartition(":")
            if module:
                importlib.import_module(module)
            if name in gym.registry and gym.spec(name).entry_point is None:
                return gym.make_vec(name, count, **copy.deepcopy(options))
            return gym.make(env_id, **{"disable_env_checker": True} | copy.deepcopy(options))
    except Exception as error:
        name = env_id.rpartition(":")[2]
        for pattern, module, packages in PACKAGES:
            if re.match(pattern, name) and module not in sys.modules:
                advice = f"in the checkout, pip install {packages}, and write {module}:{name}"
                raise ToolError(f"cannot make {env_id}: {advice}") from error
        nearest = difflib.get_close_matches(name, gym.registry, n=1)
        unknown = isinstance(error, gym.error.UnregisteredEnv) and nearest
        cause = f"did you mean {nearest[0]}?" if unknown else f"{type(error).__name__}: {error}"
        raise ToolError(f"cannot make {env_id}: {cause}") from error


def layers_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, and the env itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def spaces_of(env: Any) -> tuple[gym.Space, gym.Space]:
    """Of one env's observations and actions."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def load_env_state(env: Any, states: list[Any]) -> None:
    """Give the env and its wrappers what training had carried between episodes: a curriculum."""
    stateful = [
        layer for layer in layers_of(env) if {"state_dict", "load_state_dict"} <= {*dir(layer)}
    ]
    for layer, packed in zip(stateful, states, strict=False):
        saved = unpack(packed)
        if isinstance(env, gym.vector.VectorEnv):
            saved = resize(saved, layer.state_dict(), env.num_envs)
        layer.load_state_dict(saved)


def unpack(packed: list[Any]) -> object:
    """The inverse of the scripts' `pack`."""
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


def name_inputs(space: gym.Space) -> list[str]:
    """The entries of a Dict in their order, with those of an inner one as key/inner."""
    entries = space.items() if isinstance(space, gym.spaces.Dict) else []
    return [f"{key}/{x}".rstrip("/") for key, part in entries for x in name_inputs(part) or [""]]
