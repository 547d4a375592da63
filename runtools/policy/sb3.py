"""A Stable-Baselines3 agent in the terms of a policy file."""

import json
import math
import re
from collections import Counter
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from runtools.cli import ToolError

KINDS = {nn.Tanh: "tanh", nn.ReLU: "relu", nn.ELU: "elu", nn.SiLU: "silu"}
# Wrappers that only watch, or that do what a policy file does itself.
HARMLESS = {"Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}
HARMLESS |= {"RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection"}
HARMLESS |= {"VecNormalize", "VecMonitor", "VecCheckNan", "VecVideoRecorder"}


def describe_task(envs: Any, env_id: str) -> dict[str, str]:
    """The id and arguments that make the agent's env again."""
    if envs is None:
        return {"env_id": env_id, "env_kwargs": "{}"}

    def wrappers(env: Any) -> Counter[str]:
        return Counter(re.findall(r"<(\w+)(?=<.*<)", str(env)))  # <Outer<Inner<Env<id>>>>

    added = wrappers(envs.env_method("__str__", indices=0)[0])
    spec, kwargs = envs.get_attr("spec")[0], {}
    while hasattr(envs, "venv"):
        added[type(envs).__name__] += 1
        envs = envs.venv
    if spec and spec.id in gym.registry:
        plain = gym.spec(spec.id)
        kwargs = {
            k: x
            for k, x in spec.kwargs.items()
            if k != "render_mode" and x is not plain.kwargs.get(k)
        }
        if spec.max_episode_steps != plain.max_episode_steps:
            kwargs["max_episode_steps"] = spec.max_episode_steps or -1
        with closing(gym.make(spec.id, **kwargs)) as env:
            added -= wrappers(env)  # those that its id brings
    is_that_env = not env_id or not spec or env_id.rpartition(":")[2] == spec.id
    if lost := sorted(x for x in added.keys() - HARMLESS if is_that_env or x.startswith("Vec")):
        raise ToolError(
            f"from_sb3 cannot carry over the wrapper {', '.join(lost)}: register an env that has "
            "it, and give its id as env_id"
        )
    try:
        text = json.dumps(kwargs if is_that_env else {})
    except TypeError as error:
        raise ToolError(f"a policy file cannot hold the env's arguments: {error}") from error
    return {"env_id": env_id or (spec.id if spec else ""), "env_kwargs": text}


def describe_sb3(model: Any, vec_normalize: Any) -> dict[str, Any]:
    policy, name = model.policy, type(model).__name__
    actor = getattr(policy, "actor", policy)
    extractor = getattr(actor, "pi_features_extractor", None) or getattr(
        actor, "features_extractor", None
    )
    is_mlp = type(extractor).__name__ == "FlattenExtractor" and not hasattr(policy, "lstm_actor")
    if not is_mlp or model.use_sde or not isinstance(model.observation_space, gym.spaces.Box):
        raise ToolError(
            "from_sb3 takes an MLP of PPO, A2C, SAC, TD3 or ARS on Box observations, without gSDE"
        )
    head = describe_actions(model.action_space)
    if hasattr(policy, "action_net") and not hasattr(policy, "mlp_extractor"):  # ARS
        modules = list(policy.action_net)
        if policy.squash_output:
            modules, head["kind"] = modules[:-1], "squash"
        layers = describe_layers(modules)
    elif hasattr(policy, "action_net"):  # PPO and A2C
        layers = describe_layers([*policy.mlp_extractor.policy_net, policy.action_net])
        if head["kind"] == "clip":
            head["log_std"] = plain(policy.log_std)
    elif hasattr(actor, "latent_pi"):  # SAC
        *layers, mean, log_std = describe_layers([*actor.latent_pi, actor.mu, actor.log_std])
        layers.append(
            mean | {key: torch.cat([mean[key], log_std[key]]) for key in ("weight", "bias")}
        )
        head |= {"kind": "squash", "log_std_range": [-20.0, 2.0]}
    elif hasattr(actor, "mu"):  # TD3, whose last layer is the tanh
        layers, head["kind"] = describe_layers(list(actor.mu)[:-1]), "squash"
    else:
        raise ToolError(f"from_sb3 does not know the policy of {name}")

    size = gym.spaces.flatdim(model.observation_space)
    network = {"mean": torch.zeros(size), "std": torch.ones(size), "clip": math.inf}
    if vec_normalize is not None and vec_normalize.norm_obs:
        moments = vec_normalize.obs_rms
        network["mean"] = plain(moments.mean.ravel())
        network["std"] = plain(np.sqrt(moments.var.ravel() + vec_normalize.epsilon))
        network["clip"] = float(vec_normalize.clip_obs)
    if actor.normalize_images and is_image(model.observation_space):
        if vec_normalize is not None and vec_normalize.norm_obs:  # then SB3 divides once more
            raise ToolError("from_sb3 cannot carry over both VecNormalize and normalize_images")
        network["std"] = torch.full((size,), 255.0)
    networks = [network | {"layers": layers}]
    return {"algorithm": f"sb3 {name}", "networks": networks, "heads": [head | {"key": None}]}


def is_image(space: Any) -> bool:
    """As Stable-Baselines3 tells one, which it divides by 255."""
    has_bytes = space.dtype == np.uint8 and np.all(space.low == 0) and np.all(space.high == 255)
    return bool(len(space.shape) == 3 and has_bytes)


def describe_actions(space: Any) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Box):
        return {"kind": "clip", "low": torch.tensor(space.low), "high": torch.tensor(space.high)}
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        raise ToolError(f"a policy file cannot hold the action space {space}")
    sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return {"kind": "argmax", "sizes": np.ravel(sizes).tolist(), "start": torch.tensor(space.start)}


def describe_layers(modules: list[Any]) -> list[dict[str, Any]]:
    layers: list[dict[str, Any]] = []
    for module in modules:
        if type(module) is nn.Linear:
            bias = torch.zeros(module.out_features) if module.bias is None else module.bias
            layers.append({"kind": "linear", "weight": plain(module.weight), "bias": plain(bias)})
        elif type(module) in KINDS and getattr(module, "alpha", 1) == 1:
            layers.append({"kind": KINDS[type(module)]})
        else:
            raise ToolError(f"a policy file cannot hold the layer {module}")
    return layers


def plain(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
