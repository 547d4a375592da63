"""What every script does with envs, observations and evaluations."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import toy_envs
from helpers import (
    SCRIPTS,
    as_policy,
    curves,
    new_agent,
    over,
    read,
    settings,
    spo,
    train,
    values,
    weights,
)


def reset_seeds():
    return [seed for kind, seed in toy_envs.EVENTS if kind == "reset"]


@over(SCRIPTS)
def test_every_counted_step_is_a_real_one_and_returns_are_raw(script):
    result = train(script, length=4)
    evaluated = 2 * 4
    assert sum(kind == "step" for kind, _ in toy_envs.EVENTS) - evaluated == result["steps"] == 256
    steps, scores = zip(*curves("run")["charts/episodic_return"], strict=True)
    assert scores == (12,) * 64 and values("charts/episodic_length") == [4] * 64
    assert list(steps) == sorted(set(steps)) and steps[-1] == 256
    assert (result["train_return"], result["eval_return"], result["eval_std"]) == (12, 12, 0)


@over(SCRIPTS)
def test_actions_reach_uneven_bounds_and_stay_inside(script):
    wide = {"spo": "--init_log_std 2", "ppo": "--init_log_std 2", "ars": "--noise 3"}
    train(script, wide.get(script.ALGORITHM, ""))
    actions = np.array([action for kind, action in toy_envs.EVENTS if kind == "step"])
    assert (actions >= toy_envs.LOW).all() and (actions <= toy_envs.HIGH).all()
    reached = (np.array([actions.min(0), actions.max(0)]) - toy_envs.LOW) / [0.5, 4]
    assert reached == pytest.approx(np.array([[0, 0], [1, 1]]), abs=0.05)


@over(SCRIPTS)
def test_observations_are_flattened_in_the_spaces_order(script):
    env = script.Env(settings(script, "--env_id toy_envs:Nested-v0"))
    env.reset(0)
    assert env.obs.tolist() == [0, 1, 4, 5]
    assert train(script, "--env_id toy_envs:Nested-v0")["eval_return"] == 15


@over(SCRIPTS)
def test_two_seeds_share_no_episode_and_evaluation_uses_its_own(script):
    seeds = []
    for seed in 1, 2:
        toy_envs.EVENTS.clear()
        train(script, f"--seed {seed} --run_dir {seed}")
        *training, first, second = reset_seeds()
        assert (first, second) == (0, 1) and min(training) >= 2**31
        seeds.append(set(training))
    assert len(seeds[0]) > 20 and not seeds[0] & seeds[1]
    assert weights("1") != weights("2")


@over(SCRIPTS)
def test_evaluating_never_changes_training(script):
    train(script, "--env_id Hopper-v5 --norm_obs --eval_every 0", max_episode_steps=8)
    train(
        script, "--env_id Hopper-v5 --norm_obs --eval_every 64 --run_dir often", max_episode_steps=8
    )
    assert len(values("eval/episodic_return", "often")) > len(values("eval/episodic_return")) == 1
    assert weights("run") == weights("often")


@over(SCRIPTS)
@pytest.mark.parametrize(("length", "rate"), [(5, 1), (4, 0)])
def test_success_is_logged_where_the_env_reports_it(script, length, rate):
    train(script, length=length)
    assert values("eval/success_rate") == [rate]


@over(SCRIPTS)
def test_the_policy_file_alone_gives_the_evaluation_return(script):
    """Plays the file as docs/runs.md describes it."""
    result = train(script, "--env_id Pendulum-v1 --norm_obs --activation tanh --eval_episodes 1")
    policy = read("run/policy.pt")
    (network,), (head,) = policy["networks"], policy["heads"]
    assert network["mean"].abs().sum() > 0
    env = gym.make(policy["env_id"])
    obs, score = env.reset(seed=0)[0], 0
    for _ in range(200):
        x = (torch.tensor(obs) - network["mean"]) / network["std"]
        x = x.clamp(-network["clip"], network["clip"])
        for layer in network["layers"]:
            x = layer["weight"] @ x + layer["bias"] if layer["kind"] == "linear" else x.tanh()
        x = x[: len(head["low"])]
        if head["kind"] == "squash":
            x = head["low"] + (x.tanh() + 1) / 2 * (head["high"] - head["low"])
        obs, reward, *_ = env.step(x.clamp(head["low"], head["high"]).numpy())
        score += reward
    assert score == pytest.approx(result["eval_return"], rel=1e-4)


# The harness is identical in every script (test_copies.py), so one copy stands for all below.


@given(st.lists(st.integers(1, 20), min_size=1, max_size=5), st.floats(-1e6, 1e6))
def test_merged_moments_equal_those_of_all_the_data(sizes, offset):
    rng, moments = np.random.default_rng(0), spo.Moments(2)
    parts = [rng.normal(offset + 3 * i, 1, (size, 2)) for i, size in enumerate(sizes)]
    for part in parts:
        moments.merge(part)
    assert moments.mean.numpy() == pytest.approx(np.concatenate(parts).mean(0), rel=1e-12)
    assert moments.var.numpy() == pytest.approx(np.concatenate(parts).var(0), rel=1e-7)


def test_a_constant_coordinate_is_not_blown_up():
    moments = spo.Moments(2, clip=10)
    moments.merge(np.array([[7, -1], [7 + 1e-8, 1]]))
    assert moments(torch.tensor([7.5, 50])).tolist() == [0.5, 10]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda module, inputs, output: -output)
    return layer


KNOWN = [nn.Tanh(), nn.ReLU(), nn.ELU(), nn.SiLU(), nn.Sequential(nn.Linear(8, 8), nn.Tanh())]
UNKNOWN = [nn.LayerNorm(8), nn.ELU(0.3), Doubling(8, 8), nn.Linear(8, 8, bias=False), hooked()]


@pytest.mark.parametrize("layer", KNOWN + UNKNOWN, ids=lambda layer: type(layer).__name__)
def test_the_numpy_actor_is_the_torch_actor_for_any_number_of_rows(layer):
    args, agent = new_agent(spo)
    agent.actor = nn.Sequential(nn.Linear(3, 8), layer, nn.Linear(8, 2))
    agent.obs_moments.merge(torch.randn(50, 3))
    assert bool(spo.describe(agent, spo.Env(args), [])) == (layer in KNOWN)
    obs, noise = 20 * torch.randn(7, 3), torch.randn(7, 2)
    policy = as_policy(spo, args, agent) if layer in KNOWN else partial(spo.act_in_torch, agent)
    actions = policy(obs.numpy(), noise.numpy())
    assert actions == pytest.approx(agent.act(obs, noise).detach().numpy(), abs=1e-5)
    assert np.array_equal(actions[:3], policy(obs[:3].numpy(), noise[:3].numpy()))
