"""PPO-Lagrangian keeps to its limit."""

import numpy as np
import pytest
import torch

import toy_envs
from helpers import (
    assert_same_run,
    flags,
    new_rollout,
    ppo,
    refusal,
    train,
    train_until,
    values,
    variant,
    weights,
)
from runtools import policy


def test_ppo_lagrangian_keeps_to_a_limit_that_plain_ppo_breaks():
    def mean_cost(folder):
        env, act = toy_envs.Tolls(), policy.load(folder)
        obs, costs = env.reset()[0], []
        for _ in range(5):
            obs, *_, info = env.step(act(obs))
            costs.append(info["cost"])
        return np.mean(costs)

    text = (
        "--env_id toy_envs:Tolls-v0 --learning_rate 0.01 --total_time_steps 6400 --init_log_std -2"
    )
    train(ppo, f"{text} --run_dir plain")
    result = train(variant("ppo_lagrangian"), f"{text} --cost_limit 0.4")
    assert mean_cost("plain") > 1.5 and 0.3 < mean_cost("run") < 0.44
    assert result["eval_return"] > 2.5  # which one speed throughout would earn at that cost


def test_ppo_lagrangian_counts_the_last_steps_cost_and_resumes_exactly():
    copy, text = variant("ppo_lagrangian"), "--env_id toy_envs:Tolls-v0"
    _, _, rollout = new_rollout(copy, text)
    speeds = rollout.actions[..., 0].clip(0, 1)
    assert rollout.info("cost") == pytest.approx(np.where(rollout.ended, 4, 1) * speeds**2)
    assert rollout.info("cost")[rollout.ended].any()
    train_until(copy, 128, text)
    train(copy, f"{text} --resume --num_workers 2")
    train(copy, f"{text} --run_dir whole")
    assert_same_run("run", "whole")
    assert weights("run")["multiplier"] > 0


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ppo_lagrangian_keeps_to_its_limit_on_a_batch_too(mode):
    text = "--env_id toy_batches:Synced-v0 --learning_rate 0.01 --total_time_steps 6400"
    train(
        variant("ppo_lagrangian"),
        f"{text} --init_log_std -2 --cost_limit 0.4",
        kind="Tolls",
        mode=mode,
    )
    assert np.mean(values("charts/cost")[-20:]) == pytest.approx(0.4, abs=0.08)


def test_a_method_stops_where_the_env_lacks_its_info():
    assert "needs info['cost']" in refusal(variant("ppo_lagrangian"), flags(ppo))


def test_the_advantage_weighs_the_costs_discounted_sum_by_the_multiplier(monkeypatch):
    script = variant("ppo_lagrangian")
    for critic in "value", "cost_value":
        monkeypatch.setattr(script.Agent, critic, lambda _, obs: torch.zeros(len(obs)))
    text = "--env_id toy_envs:Tolls-v0 --num_steps 5 --gamma 0.5 --gae_lambda 1"
    learner, _, rollout = new_rollout(script, text)
    learner.agent.multiplier.fill_(3)
    batch, to_come = (
        learner.prepare(rollout),
        np.triu(0.5 ** (np.arange(5) - np.arange(5)[:, None])),
    )
    costs = to_come @ rollout.info("cost")
    assert batch.cost_target.numpy() == pytest.approx(costs.ravel())
    expected = (to_come @ rollout.rewards - 3 * costs) / 4
    assert batch.advantage.numpy() == pytest.approx(expected.ravel(), abs=1e-6)
