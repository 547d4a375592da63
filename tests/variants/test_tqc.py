"""TQC's target and loss, against the paper's formulas and sb3-contrib's loss."""

import pytest
import torch
from sb3_contrib.common.utils import quantile_huber_loss

from helpers import flags, new_learner, refusal, train, variant


def test_the_target_drops_the_pools_largest_and_the_loss_is_the_quantile_huber_loss():
    tqc = variant("tqc")
    learner, batch = new_learner(tqc, "--num_critics 3 --num_quantiles 5 --gamma 0.9")
    agent, noise = learner.agent, torch.randn(64, 2, generator=torch.manual_seed(1))
    mean, log_std = agent.distribution(batch.next_obs)
    gaussian = torch.distributions.Normal(mean.double(), log_std.exp().double())
    policy = torch.distributions.TransformedDistribution(
        gaussian, torch.distributions.TanhTransform()
    )
    action = (mean + log_std.exp() * noise).double().tanh()
    ahead = agent.target_critics(torch.cat([batch.next_obs, action.float()], 1).expand(3, -1, -1))
    kept = torch.tensor([sorted(ahead[:, i].flatten().tolist())[:9] for i in range(64)])
    soft = kept - agent.log_alpha.exp() * policy.log_prob(action).sum(1, keepdim=True)
    targets = batch.reward[:, None] + 0.9 * (1 - batch.terminated[:, None]) * soft
    estimates = agent.critics(torch.cat([batch.obs, batch.action], 1).expand(3, -1, -1))
    expected = quantile_huber_loss(estimates.transpose(0, 1), targets[:, None], None, False)
    torch.manual_seed(1)
    loss, _ = tqc.critic_loss(learner.args, agent, batch)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
    soft = tqc.soft_value(learner.args, agent, batch.obs, batch.action, torch.zeros(64))
    torch.testing.assert_close(soft, estimates.mean((0, 2)))


def test_it_learns_and_refuses_to_drop_every_quantile():
    tqc = variant("tqc")
    text = "--env_id toy_envs:Aim-v0 --total_time_steps 1200 --learning_rate 0.01 --alpha 0.01"
    assert train(tqc, f"{text} --batch_size 32 --critic_sizes 32 32")["eval_return"] > -0.25
    assert "must be under" in refusal(tqc, flags(tqc, "--num_quantiles 2"))
