"""Playing a batched env as a run's evaluation does: the first episode of each of its envs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from runtools.play.dataset import Episode
from runtools.play.video import Video
from runtools.policy import Policy


def to_host(batch: Any) -> Any:
    """A copy, since envs reuse their arrays."""
    if isinstance(batch, Mapping):
        return {key: to_host(part) for key, part in batch.items()}
    if isinstance(batch, torch.Tensor):
        return batch.numpy(force=True).copy()
    return batch.copy() if isinstance(batch, np.ndarray) else batch


def row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: row(part, index) for key, part in batch.items()}
    return batch[index]


def info_of(info: dict[str, Any], index: int) -> dict[str, Any]:
    """Gymnasium marks under _key the envs that gave a key."""
    arrays = {key: x for key, x in info.items() if isinstance(x, np.ndarray) and x.ndim}
    given = [key for key in arrays if f"_{key}" not in info or info[f"_{key}"][index]]
    return {key: arrays[key][index] for key in given if index < len(arrays[key])}


def play_batch(
    env: VectorEnv,
    policy: Policy,
    generator: torch.Generator | None,
    seed: int,
    longest: int,
    film: Video | None,
) -> list[Episode]:
    is_same_step = env.metadata.get("autoreset_mode") in (AutoresetMode.SAME_STEP, "SameStep")
    obs: Any = env.reset(seed=seed)[0]
    example = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
    obs = to_host(obs)
    episodes = [Episode(seed, [row(obs, i)]) for i in range(env.num_envs)]
    while playing := [i for i, x in enumerate(episodes) if not (x.terminated or x.truncated)]:
        if film and 0 in playing:
            film.step()
        actions = policy.batch([row(obs, i) for i in range(env.num_envs)], generator)
        given: Any = actions.copy()
        if torch.is_tensor(example):
            given = torch.from_numpy(given).to(example.device)
        obs, rewards, terminated, truncated, info = map(to_host, env.step(given))
        for i in playing:
            episode, is_final = episodes[i], is_same_step and (terminated[i] or truncated[i])
            episode.actions.append(actions[i])
            episode.observations.append(row(info["final_obs"] if is_final else obs, i))
            episode.rewards.append(float(rewards[i].item()))
            episode.terminated = bool(terminated[i])
            episode.truncated = bool(truncated[i]) or len(episode.rewards) == longest
            if episode.terminated or episode.truncated:
                episode.info = info_of(info.get("final_info", info) if is_final else info, i)
    return episodes
