"""TD3's losses, delays and noise."""

import numpy as np
import pytest
import torch

from helpers import new_collector, new_learner, one_critic, settings, step_and_store, td3


@pytest.mark.parametrize(("critics", "noise"), [(2, 0.2), (3, 2), (1, 0)])
def test_each_network_gets_the_gradient_of_its_own_loss_alone(critics, noise):
    text = f"--gamma 0.9 --num_critics {critics} --target_noise {noise} --pre_tanh_reg {noise}"
    learner, batch = new_learner(td3, text)
    agent, (obs, next_obs, action, reward, terminated) = learner.agent, batch
    torch.manual_seed(1)
    loss, _ = td3.compute_loss(learner.args, agent, batch, True)

    torch.manual_seed(1)
    jitter = (noise * torch.randn(len(obs), 2)).clip(-0.5, 0.5)
    next_action = (agent.target_actor(next_obs).tanh() + jitter).clip(-1, 1)
    next_q = [one_critic(agent.target_critics, i, next_obs, next_action) for i in range(critics)]
    smallest = torch.tensor([min(each) for each in zip(*next_q, strict=True)])
    target = reward + torch.where(terminated > 0, 0, 0.9 * smallest)
    errors = [one_critic(agent.critics, i, obs, action) - target for i in range(critics)]
    own_q = one_critic(agent.critics, 0, obs, agent.actor(obs).tanh())
    for network, own_loss in [
        (agent.critics, sum((error**2).mean() for error in errors) / critics),
        (agent.actor, noise * (agent.actor(obs) ** 2).mean() - own_q.mean()),
    ]:
        gradients = (
            torch.autograd.grad(x, network.parameters(), retain_graph=True)
            for x in (loss, own_loss)
        )
        torch.testing.assert_close(*gradients)


def test_target_noise_is_drawn_for_each_sample_and_clipped_twice():
    action = torch.tensor([0.0, 0.9]).repeat(5000, 1)
    noisy = td3.smooth(settings(td3), action)
    assert noisy[:, 0].std().item() == pytest.approx(0.2, abs=0.01)
    assert noisy.amax(0).tolist() == [0.5, 1] and noisy.amin(0).tolist() == pytest.approx(
        [-0.5, 0.4]
    )


def test_actor_and_targets_move_every_second_update():
    learner, _ = new_learner(td3, "--tau 0.25 --updates_per_step 1")
    agent = learner.agent
    networks = agent.actor, agent.critics, agent.target_actor, agent.target_critics
    now = [network[0].weight for network in networks]
    before = [weight.clone() for weight in now]
    learner.update(64, 65)
    assert list(map(torch.equal, now, before)) == [True, False, True, True]
    learner.update(65, 66)
    assert not torch.equal(now[0], before[0])
    for i in 0, 1:
        torch.testing.assert_close(now[i + 2], 0.75 * before[i + 2] + 0.25 * now[i])


def played_noise(text, steps):
    """[steps, samples], from an actor that always says 0."""
    collector = new_collector(td3, f"--num_envs 200 --total_time_steps {200 * steps} {text}")
    for parameter in collector.policy.agent.actor.parameters():
        parameter.data.zero_()
    for _ in range(steps):
        step_and_store(collector, warm_up=False)
    return collector.buffer.rows[:, 6:8].reshape(steps, -1).numpy()


def test_gaussian_noise_follows_its_schedule():
    noise = played_noise("--exploration_noise 0.2 0", 4)
    assert noise.std(1) == pytest.approx([0.2, 0.15, 0.1, 0.05], rel=0.1)
    assert abs(np.corrcoef(noise[:2])[0, 1]) < 0.15


def test_ou_noise_has_no_mean_and_restarts_with_each_episode():
    noise = played_noise("--noise ou", 6)
    assert abs(noise.mean()) < 0.02
    assert np.polyfit(noise[3], noise[4], 1)[0] == pytest.approx(0.85, abs=0.08)
    assert abs(np.polyfit(noise[4], noise[5], 1)[0]) < 0.08
