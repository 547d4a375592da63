"""What holds for the adapter of any simulator."""

import gymnasium as gym
import numpy as np
import torch

from helpers import ppo, train, values
from runtools.play.batched import to_host


def flat(obs):
    obs = to_host(obs)
    return np.hstack(list(obs.values())) if isinstance(obs, dict) else obs


def steady_actions(env, obs):
    example = next(iter(obs.values())) if isinstance(obs, dict) else obs
    actions = np.full(env.action_space.shape, 0.5, np.float32)
    return torch.tensor(actions) if torch.is_tensor(example) else actions


def play_three_steps(task, seed, **options):
    """The first observations, and the last step."""
    env = gym.make_vec(f"runtools.sims:{task}", 2, spread_limits=False, **options)
    start = env.reset(seed=seed)[0]
    start, actions = flat(start), steady_actions(env, start)
    for _ in range(3):
        outcome = env.step(actions)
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


def check_spread_limits(task, limit):
    """Only a training batch's first episodes are cut, and only whole ones are logged."""
    env = gym.make_vec(f"runtools.sims:{task}", 32, **{limit: 4})
    for seed, first_lengths in (0, {4}), (2**31, {1, 2, 3, 4}):
        actions = steady_actions(env, env.reset(seed=seed)[0])
        ends = np.array([to_host(env.step(actions)[3]) for _ in range(8)])
        assert set(ends.argmax(0) + 1) == first_lengths
        assert (ends[:4].sum(0) == 1).all() and (ends[4:] == ends[:4]).all()
    env.close()
    text = f"--env_id runtools.sims:{task} --num_envs 32 --num_steps 4 --total_time_steps 256"
    train(ppo, text, **{limit: 4})
    lengths = values("charts/episodic_length")
    assert set(lengths) == {4} and 32 < len(lengths) < 64
