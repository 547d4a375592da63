"""Playing a batched env as a run's evaluation does."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv

from runtools.play.dataset import Episode
from runtools.play.infos import per_env, read_infos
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


class Player:
    """Keeps each env's episodes, from a reset on."""

    def __init__(self, env: VectorEnv, seed: int, longest: int, keys: list[str]) -> None:
        self.env, self.seed, self.longest, self.keys = env, seed, longest, keys
        mode = env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode) if mode else None
        obs: Any = env.reset(seed=seed)[0]
        example = next(iter(obs.values())) if isinstance(obs, Mapping) else obs
        self.device = example.device if isinstance(example, torch.Tensor) else None
        self.obs = to_host(obs)
        self.ended: list[list[Episode]] = [[] for _ in range(env.num_envs)]
        self.playing: list[Episode | None] = [self.new_episode(i) for i in range(env.num_envs)]

    def new_episode(self, index: int) -> Episode:
        return Episode(self.seed, [row(self.obs, index)])

    def step(self, policy: Policy, generator: torch.Generator | None) -> None:
        count = self.env.num_envs
        actions = policy.batch([row(self.obs, i) for i in range(count)], generator)
        given: Any = actions.copy()
        if self.device:
            given = torch.from_numpy(given).to(self.device)
        self.obs, *numbers, info = map(to_host, self.env.step(given))
        rewards, terminated, truncated = (per_env(x, count, "reward or end") for x in numbers)
        if self.mode is None and info.get("final_obs") is not None:
            self.mode = AutoresetMode.SAME_STEP
        is_same_step = self.mode is AutoresetMode.SAME_STEP
        for i, episode in enumerate(self.playing):
            if episode is None:  # this step has only reset the env
                self.playing[i] = self.new_episode(i)
                continue
            is_final = is_same_step and (terminated[i] or truncated[i])
            episode.actions.append(actions[i])
            episode.observations.append(row(info["final_obs"] if is_final else self.obs, i))
            episode.rewards.append(float(rewards[i]))
            episode.terminated = bool(terminated[i])
            episode.truncated = bool(truncated[i]) or len(episode.rewards) == self.longest
            if episode.terminated or episode.truncated:
                final = info.get("final_info")
                episode.info = read_infos(info if final is None else final, self.keys, count)[i]
                self.ended[i].append(episode)
                self.playing[i] = self.new_episode(i) if is_same_step else None


def play_batch(
    env: VectorEnv,
    policy: Policy,
    generator: torch.Generator | None,
    seed: int,
    longest: int,
    film: Video | None,
    keys: list[str],
) -> list[Episode]:
    """Each env's first episode, or its second if the batch starts its clocks at random."""
    player = Player(env, seed, longest, keys)

    def play(number: int) -> list[Episode]:
        while min(map(len, player.ended)) <= number:
            if film and not player.ended[0]:
                film.step()
            player.step(policy, generator)
        return [episodes[number] for episodes in player.ended]

    first = play(0)
    limits = [len(x.rewards) for x in first if not x.terminated and len(x.rewards) < longest]
    if len(limits) == 1 or len(set(limits)) > 1:
        second = play(1)
        if max(len(episode.rewards) for episode in second) > min(limits):
            return second
    return first
