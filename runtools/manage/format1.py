"""A checkpoint of format 1, in the layout of format 2.

Format 1 held Adam's moments as one vector for many parameters, and SAC and TD3 had an optimiser
for each network. The earliest checkpoints lack some keys.
"""

import math
from typing import Any

import torch

State = dict[str, Any]


def parameter_groups(algorithm: str, args: State, agent: State) -> list[list[str]]:
    """The names of the parameters in each of an optimiser's groups, in their order."""

    def of(*modules: str) -> list[str]:
        return [name for module in modules for name in agent if name.split(".")[0] == module]

    if algorithm in ("sac", "td3"):
        groups = [of("critics", "value"), of("actor"), of("log_alpha")]
        return [group for group in groups if group]
    actor = of("actor") if args.get("action_std") else of("log_std", "actor")
    return [actor + of("critic")] if args.get("value_lr") is None else [actor, of("critic")]


def split_optimizer(vectors: list[State], groups: list[list[str]], agent: State) -> State:
    """From the state of each group's vector to that of each parameter."""
    state, count = {}, 0
    for vector, names in zip(vectors, groups, strict=True):
        sizes = [agent[name].numel() for name in names]
        for place, name in enumerate(names):
            if vector:  # or it has made no step yet
                moments = {key: x.split(sizes)[place] for key, x in vector.items() if key != "step"}
                moments = {key: x.reshape(agent[name].shape).clone() for key, x in moments.items()}
                state[count] = moments | {"step": vector["step"].clone()}
            count += 1
    return {"state": state, "param_groups": []}  # a script sets those itself


def convert_env(old: State) -> State:
    new = {key: old[key] for key in ("episodes", "past_steps", "length", "obs")}
    new |= {"actions": old["actions"].float().flatten(), "score": old.get("score", math.nan)}
    new |= dict.fromkeys(["start_state", "env_state"], old.get("memory", []))
    return new | {"previous": convert_env(old["previous"]) if old.get("previous") else {}}


def convert(old: State, args: State) -> State:
    algorithm, agent, progress = old["algorithm"], old["agent"], dict(old["progress"])
    progress["steady_seconds"] = max(progress["steady_seconds"], 1e-9)
    progress["episodes"] = [x for x in progress["episodes"] if x[0] > 0.9 * progress["steps"]]
    new = {"format": 2, "progress": progress, "recent_obs": torch.empty(0)}
    for key in "algorithm", "agent", "rng", "cuda_rng", "shaper", "buffer", "optimizer":
        if old.get(key) is not None:
            new[key] = old[key]
    if algorithm == "ars":
        env = {"env_state": old.get("trials", {}).get("memory", [])}
        return new | {"collector": {"envs": [env], "latest": {}}}

    collector = old["collector"] | {"envs": list(map(convert_env, old["collector"]["envs"]))}
    new["collector"], groups = collector, parameter_groups(algorithm, args, agent)
    if algorithm in ("spo", "ppo"):
        vectors = [old["optimizer"]["state"].get(index, {}) for index in range(len(groups))]
        return new | {"optimizer": split_optimizer(vectors, groups, agent)}

    names = ["critics_optimizer", "actor_optimizer", "alpha_optimizer"][: len(groups)]
    optimizer = split_optimizer([old[name]["state"].get(0, {}) for name in names], groups, agent)
    returns = collector.pop("returns", torch.zeros(args["num_envs"], dtype=torch.float64))
    new["normalisers"] = {"returns": returns, "unmerged": collector.pop("unmerged", [])}
    return new | {"learner": {"optimizer": optimizer, "latest": old["learner"]}}
