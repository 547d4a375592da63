"""SAC's losses, against the formulas written another way."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from helpers import (
    as_policy,
    assert_same_run,
    new_agent,
    new_learner,
    one_critic,
    play_live,
    sac,
    train,
    train_until,
    values,
    weights,
)


def tanh_gaussian(mean, log_std):
    squash = TanhTransform(cache_size=1)
    return TransformedDistribution(Normal(mean, log_std.exp()), squash), squash


@pytest.mark.parametrize("centre", [0, 3, 12, -60])
def test_log_probability_matches_torch_also_at_saturation(centre):
    mean, log_std, noise = torch.randn(3, 50, 4)
    pre_tanh = mean + centre + log_std.exp() * noise
    distribution, squash = tanh_gaussian(mean.double() + centre, log_std.double())
    expected = distribution.log_prob(squash(pre_tanh.double())).sum(-1)
    ours = sac.tanh_gaussian_log_prob(noise, log_std, pre_tanh)
    torch.testing.assert_close(ours, expected.float(), atol=1e-3, rtol=1e-5)


def test_each_network_gets_the_gradient_of_its_own_loss_alone():
    learner, batch = new_learner(sac, "--gamma 0.9 --mean_reg 0.1 --std_reg 0.2 --pre_tanh_reg 0.3")
    agent, (obs, next_obs, action, reward, terminated) = learner.agent, batch
    gap = sac.q_values(agent.critics, obs, action, 2).diff(dim=0).mean()
    agent.critics[-1].bias.data[0] += gap.detach()  # so that each critic is sometimes the smaller
    torch.manual_seed(1)
    loss, _ = sac.compute_loss(learner.args, agent, batch, True)

    torch.manual_seed(1)
    mean, log_std = agent.actor(obs).chunk(2, -1)
    pre_tanh = mean + log_std.exp() * torch.randn(len(obs), 2)
    distribution, squash = tanh_gaussian(mean, log_std)
    fresh = squash(pre_tanh)
    log_prob = distribution.log_prob(fresh).sum(-1)
    q1, q2 = (one_critic(agent.critics, i, obs, fresh) for i in (0, 1))
    assert 0 < (q1 < q2).sum() < len(obs)
    soft = torch.minimum(q1, q2) - 0.2 * log_prob
    target = reward + torch.where(terminated > 0, 0, 0.9 * agent.target_value(next_obs)[:, 0])
    penalties = 0.1 * mean**2 + 0.2 * log_std.exp() ** 2 + 0.3 * pre_tanh**2
    q_errors = [one_critic(agent.critics, i, obs, action) - target for i in (0, 1)]
    for parameters, own_loss in [
        (agent.critics.parameters(), (q_errors[0] ** 2 + q_errors[1] ** 2).mean() / 2),
        (agent.value.parameters(), ((agent.value(obs)[:, 0] - soft) ** 2).mean() / 2),
        (agent.actor.parameters(), penalties.mean() - soft.mean()),
        ([agent.log_alpha], -(agent.log_alpha * (log_prob - 2)).mean()),
    ]:
        parameters = list(parameters)
        gradients = (
            torch.autograd.grad(x, parameters, retain_graph=True) for x in (loss, own_loss)
        )
        torch.testing.assert_close(*gradients)


def test_without_a_value_network_the_target_is_the_soft_value_by_slow_critics():
    learner, batch = new_learner(sac, "--gamma 0.9 --no_value_network")
    agent, (obs, next_obs, action, reward, terminated) = learner.agent, batch
    gap = sac.q_values(agent.target_critics, next_obs, action, 2).diff(dim=0).mean()
    agent.target_critics[-1].bias.data[0] += gap
    torch.manual_seed(1)
    loss, metrics = sac.compute_loss(learner.args, agent, batch, False)

    torch.manual_seed(1)
    mean, log_std = agent.actor(next_obs).chunk(2, -1)
    distribution, squash = tanh_gaussian(mean, log_std)
    fresh = squash(mean + log_std.exp() * torch.randn(len(obs), 2))
    q1, q2 = (one_critic(agent.target_critics, i, next_obs, fresh) for i in (0, 1))
    assert 0 < (q1 < q2).sum() < len(obs)
    soft = torch.minimum(q1, q2) - 0.2 * distribution.log_prob(fresh).sum(-1)
    target = reward + torch.where(terminated > 0, 0, 0.9 * soft)
    errors = torch.stack([one_critic(agent.critics, i, obs, action) - target for i in (0, 1)])
    torch.testing.assert_close(loss, (errors**2).mean())
    loss.backward()
    moved = {name.partition(".")[0] for name, x in agent.named_parameters() if x.grad is not None}
    assert moved == {"critics"} and "losses/vf_loss" not in metrics


def test_a_run_without_a_value_network_resumes_exactly_and_starts_another():
    train(sac, "--no_value_network --run_dir whole")
    train_until(sac, 128, "--no_value_network")
    train(sac, "--resume")
    assert_same_run("run", "whole")
    train(sac, "--init_from whole --learning_rate 0 --tau 0 --overwrite")
    assert weights("run") == weights("whole")


@pytest.mark.parametrize(("network", "text"), [("value", ""), ("critics", "--no_value_network")])
def test_the_target_follows_its_network(network, text):
    learner, _ = new_learner(sac, f"--tau 0.25 {text}")
    target, value = (getattr(learner.agent, x)[0].weight for x in (f"target_{network}", network))
    before = target.clone()
    learner.gradient_step(False, learner.buffer.sample(8))
    torch.testing.assert_close(target, 0.75 * before + 0.25 * value)


def test_alpha_is_tuned_and_saved_or_stays_fixed():
    train(sac, "--alpha 0.5 --learning_rate 0.01")
    assert min(values("losses/entropy")) > -2 and weights("run")["log_alpha"] < math.log(0.4)
    train(sac, "--alpha 0.5 --learning_rate 0.01 --autotune False --overwrite")
    assert weights("run")["log_alpha"] == pytest.approx(math.log(0.5))


def test_it_plays_the_distribution_that_it_learns():
    args, agent = new_agent(sac)
    obs, noise = torch.randn(5, 3), torch.randn(5, 2)
    mean, log_std = agent.actor(obs).detach().chunk(2, -1)
    expected = (mean + log_std.exp() * noise).tanh()
    for policy in partial(play_live, sac, agent), as_policy(sac, args, agent):
        assert np.allclose(policy(obs.numpy(), noise.numpy()), expected, atol=1e-6)
