"""Played episodes as a Minari dataset."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import concatenate, create_empty_array

from runtools.cli import ToolError, need
from runtools.policy.envs import spaces_of


@dataclass
class Episode:
    seed: int
    observations: list[Any]  # one more than there are actions
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = field(default_factory=dict)  # of the last step


def check_new_id(dataset_id: str) -> None:
    minari = need("minari", "minari")
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError) as error:
        raise ToolError(f"--record {dataset_id} is not an id such as hopper/mine-v0") from error
    if (path := minari.storage.get_dataset_path(dataset_id)).exists():
        raise ToolError(f"--record {dataset_id} already exists in {path}: choose another id")


def write_dataset(dataset_id: str, env: gym.Env, episodes: list[Episode], algorithm: str) -> str:
    """Return the folder that holds it."""
    minari = need("minari", "minari")
    observations, actions = spaces_of(env)

    def stack(space: gym.Space, items: list[Any]) -> Any:
        arrays: Any = create_empty_array(space, len(items))
        return concatenate(space, items, arrays)

    buffers = [
        minari.data_collector.EpisodeBuffer(
            seed=episode.seed,
            observations=stack(observations, episode.observations),
            actions=stack(actions, episode.actions),
            rewards=episode.rewards,
            terminations=[False] * (len(episode.rewards) - 1) + [episode.terminated],
            truncations=[False] * (len(episode.rewards) - 1) + [episode.truncated],
        )
        for episode in episodes
    ]
    task: dict[str, Any] = {"observation_space": observations, "action_space": actions}
    with suppress(ValueError, TypeError):  # registered by its class, which a dataset cannot name
        if isinstance(env, gym.Env) and env.spec and env.spec.to_json():
            task = {"env": env}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is (set to )?None")  # an author, a link and so on
        minari.create_dataset_from_buffers(dataset_id, buffers, algorithm_name=algorithm, **task)
    return str(minari.storage.get_dataset_path(dataset_id))
