"""What holds for the adapter of any simulator."""

import gymnasium as gym
import numpy as np
import torch

from runtools.play.batched import to_host


def flat(obs):
    obs = to_host(obs)
    return np.hstack(list(obs.values())) if isinstance(obs, dict) else obs


def play_three_steps(task, seed, **options):
    """The first observations, and the last step."""
    env = gym.make_vec(f"runtools.sims:{task}", 2, **options)
    start = env.reset(seed=seed)[0]
    example = next(iter(start.values())) if isinstance(start, dict) else start
    start, actions = flat(start), np.full(env.action_space.shape, 0.5, np.float32)
    for _ in range(3):
        outcome = env.step(torch.tensor(actions) if torch.is_tensor(example) else actions)
    env.close()
    return start, outcome


def check_seeds_and_final_observations(task, limit):
    """An episode that `limit` cuts at three steps ends where a longer one is after three."""
    random_state = torch.get_rng_state()
    start, (goes_on, *_) = play_three_steps(task, 2**31 + 1)
    again, (obs, _, terminated, truncated, info) = play_three_steps(task, 2**31 + 1, **{limit: 3})
    other, _ = play_three_steps(task, 2**31 + 1000)  # EnvPool gives env i the seed + i
    assert np.array_equal(start, again) and not np.array_equal(*start)
    assert not any(np.array_equal(x, y) for x in start for y in other)
    assert truncated.all() and not terminated.any()
    np.testing.assert_allclose(flat(info["final_obs"]), flat(goes_on), atol=1e-6)
    assert not np.allclose(flat(obs), flat(goes_on))  # a new episode has begun
    assert np.allclose(flat(obs), start) == task.startswith("playground/")  # as its authors run it
    assert torch.get_rng_state().equal(random_state)
