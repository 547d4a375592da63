"""SPO's loss, against the formulas written another way."""

import pytest
import torch
from torch.distributions import Normal, kl_divergence

from helpers import curves, new_rollout, settings, spo, train


def moved_agent_and_batch(text):
    """A batch from one policy, and an agent so far from it that only some states are penalised."""
    learner, collector, rollout = new_rollout(spo, text)
    args, agent, batch = (
        learner.args,
        learner.agent,
        learner.prepare(collector.scale_rewards(rollout)),
    )
    for parameter in agent.parameters():
        parameter.data += 0.06 * torch.randn_like(parameter)
    return args, agent, batch


def reference_loss(args, agent, batch, through_kl=True):
    old, new = (
        Normal(batch.mean, batch.log_std.exp()),
        Normal(agent.actor(batch.obs), agent.log_std.exp()),
    )
    ratios = (new.log_prob(batch.action) - old.log_prob(batch.action)).exp().prod(-1)
    divergences = kl_divergence(old, new).sum(-1)
    advantages = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    terms = []
    for r, a, d in zip(ratios, advantages, divergences, strict=True):
        k = 1 if d <= args.kld_max else args.kld_max / (d if through_kl else d.detach())
        if args.objective == "ratio":
            terms.append(r * a - abs(a) / (2 * args.epsilon) * (r - 1) ** 2)
        else:
            terms.append(r * a * (k if a > 0 else 2 - k))
    value = agent.critic(batch.obs)[:, 0]
    held = batch.value + (value - batch.value).clamp(-0.2, 0.2)
    errors = torch.stack([value - batch.target, held - batch.target]).square().amax(0)
    entropy = new.entropy().sum(-1).mean()
    return -torch.stack(terms).mean() + args.c_1 * errors.mean() / 2 - args.c_2 * entropy


def gradient(loss, agent):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, agent.parameters())])


@pytest.mark.parametrize("objective", ["kl", "ratio"])
def test_loss_and_gradient_match_the_reference(objective):
    args, agent, batch = moved_agent_and_batch(
        f"--objective {objective} --c_2 0.1 --init_log_std -0.3"
    )
    loss, _ = spo.compute_loss(args, agent, batch)
    expected = reference_loss(args, agent, batch)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradient(loss, agent), gradient(expected, agent))


def test_the_gradient_flows_through_the_divergence():
    args, agent, batch = moved_agent_and_batch("")
    divergences = spo.compute_loss(args, agent, batch)[1]["charts/average_kld"]
    args.kld_max = divergences.mean().item()
    ours = gradient(spo.compute_loss(args, agent, batch)[0], agent)
    torch.testing.assert_close(
        ours, gradient(reference_loss(args, agent, batch), agent), atol=1e-4, rtol=1e-4
    )
    assert (ours - gradient(reference_loss(args, agent, batch, False), agent)).abs().max() > 0.1


@pytest.mark.parametrize("kld_max", [0.02, 0.003, 0.07, 0.41])
def test_an_unmoved_policy_has_exactly_no_penalty(kld_max):
    kld, advantage = torch.zeros(2, requires_grad=True), torch.tensor([0.3, -0.7])
    objective = spo.spo_objective(
        settings(spo, f"--kld_max {kld_max}"), torch.ones(2), advantage, kld
    )
    assert torch.equal(objective, advantage)
    assert torch.autograd.grad(objective.sum(), kld)[0].tolist() == [0, 0]


def test_the_ratio_objective_peaks_at_epsilon():
    ratio = torch.tensor([1.2, 0.8], requires_grad=True)
    objective = spo.spo_objective(
        settings(spo, "--objective ratio"), ratio, torch.tensor([3, -2]), None
    )
    assert torch.autograd.grad(objective.sum(), ratio)[0].tolist() == pytest.approx(
        [0, 0], abs=1e-5
    )


def test_tags():
    train(spo)
    last = {tag: points[-1][1] for tag, points in curves("run").items()}
    assert last["others/min_kld"] < last["charts/average_kld"] < last["others/max_kld"]
    assert {"losses/policy_loss", "losses/value_loss", "others/explained_variance"} < set(last)
    assert last["losses/entropy"] == pytest.approx(2 * Normal(0, 1).entropy().item(), abs=0.02)
