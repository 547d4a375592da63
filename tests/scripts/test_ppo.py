"""PPO's loss and each of its options."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

from helpers import (
    as_policy,
    curves,
    flags,
    new_agent,
    new_rollout,
    ppo,
    read,
    refusal,
    settings,
    train,
    train_until,
    values,
    weights,
)

AIM = "--env_id toy_envs:Aim-v0"
SCALES = ["none", "baseline", "popart", "value_rescale", "symlog"]


def collect(text="", **env_kwargs):
    learner, collector, rollout = new_rollout(ppo, text, **env_kwargs)
    return learner, collector.scale_rewards(rollout)


def reference_heads(agent, batch, actions):
    """(log-probability, entropy) for each head, from torch.distributions."""
    outputs, action = agent.actor(batch.obs), batch.action

    def gaussian(size):
        normal = Normal(outputs[:, :size], agent.log_std.exp())
        return torch.stack([normal.log_prob(action[:, :size]).sum(-1), normal.entropy().sum(-1)])

    def choice(start, end):
        options = Categorical(logits=outputs[:, start:end])
        return torch.stack([options.log_prob(action[:, start:end].argmax(-1)), options.entropy()])

    if actions == "multi":
        return [choice(0, 3) + choice(3, 7)]
    if actions == "tuple":
        return [gaussian(1), choice(1, 4)]
    return [gaussian(2) if actions == "box" else choice(0, 3)]


@pytest.mark.parametrize("actions", ["box", "discrete", "multi", "tuple"])
def test_each_head_has_one_clipped_ratio(actions):
    learner, rollout = collect(f"{AIM} --c_1 0 --c_2 0.1 --norm_adv False", actions=actions)
    agent, batch = learner.agent, learner.prepare(rollout)
    old = [head[0].detach() for head in reference_heads(agent, batch, actions)]
    for parameter in agent.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    expected = 0
    for (log_prob, entropy), before in zip(
        reference_heads(agent, batch, actions), old, strict=True
    ):
        ratio = (log_prob - before).exp()
        held = torch.where(batch.advantage > 0, ratio.clamp(max=1.2), ratio.clamp(min=0.8))
        assert 0 < (held != ratio).sum() < len(ratio)
        expected -= (held * batch.advantage).mean() + 0.1 * entropy.mean()
    loss, _ = ppo.compute_loss(learner.args, agent, batch)
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(x, agent.actor.parameters()) for x in (loss, expected))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("moved", [0, 0.15])
def test_loss_and_gradient_match_a_reference_without_ties(moved):
    """An unmoved agent has a tie in every sample, of both the ratio's clip and the value's."""
    learner, rollout = collect("--c_2 0.1")
    agent, batch = learner.agent, learner.prepare(rollout)
    for parameter in agent.parameters():
        parameter.data += moved * torch.randn_like(parameter)
    normal = Normal(agent.actor(batch.obs), agent.log_std.exp())
    ratios = (normal.log_prob(batch.action).sum(-1) - batch.log_prob.flatten()).exp()
    advantages = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    columns = ratios, advantages, agent.critic(batch.obs)[:, 0], batch.value, batch.target
    expected = -0.1 * normal.entropy().sum(-1).mean()
    for r, a, value, old, target in zip(*columns, strict=True):
        held = value if abs(value - old) < 0.2 else old + math.copysign(0.2, value.item() - old)
        error = max((value - target) ** 2, (held - target) ** 2)  # Python's: it picks one
        expected += (0.5 * error / 2 - (min(r, 1.2) if a > 0 else max(r, 0.8)) * a) / len(ratios)
    loss, _ = ppo.compute_loss(learner.args, agent, batch)
    torch.testing.assert_close(loss, expected)
    ours, theirs = (torch.autograd.grad(x, agent.parameters()) for x in (loss, expected))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("actions", ["box", "tuple"])
def test_approx_kl_and_clipfrac_of_known_ratios(actions):
    learner, rollout = collect(AIM, actions=actions)
    batch, ratios = learner.prepare(rollout), [0.5, 0.9, 1.1, 1.3]
    batch = batch._replace(log_prob=(batch.log_prob.t() - torch.tensor(ratios * 16).log()).t())
    metrics = ppo.summarise([ppo.compute_loss(learner.args, learner.agent, batch)[1]])
    heads = 2 if actions == "tuple" else 1
    kl = heads * np.mean([ratio - 1 - math.log(ratio) for ratio in ratios])
    assert metrics["losses/approx_kl"] == pytest.approx(kl, rel=1e-4)
    assert metrics["losses/clipfrac"] == 0.5
    assert metrics["others/ratio_deviation"] == pytest.approx(0.25)


def test_discrete_actions_are_drawn_from_the_softmax():
    args, agent = new_agent(ppo, AIM, actions="discrete")
    agent.actor[-1].bias.data = torch.tensor([0.1, 0.3, 0.6]).log()
    policy = as_policy(ppo, args, agent)
    picks = policy(
        np.zeros((20_000, 1), np.float32), agent.layout.draw_noise(20_000).numpy()
    ).argmax(1)
    assert np.bincount(picks) / 20_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.01)


@pytest.mark.parametrize(
    ("actions", "least"),
    [("discrete", 0), ("multi", 0), ("binary", 0), ("tuple", -0.1), ("dict", -0.1)],
)
def test_it_learns_with_each_action_space(actions, least):
    text = f"{AIM} --learning_rate 0.02 --total_time_steps 4096 --eval_episodes 8"
    assert train(ppo, text, actions=actions)["eval_return"] >= least


@pytest.mark.parametrize("kind", SCALES)
@given(st.floats(-1e6, 1e6, width=32))
def test_value_scales_round_trip(kind, number):
    scale = ppo.ValueScale(kind)
    scale.follow(
        torch.zeros(2),
        torch.tensor([1.0, 9.0]),
        torch.nn.Sequential(torch.nn.Linear(1, 1)).requires_grad_(False),
    )
    expected = {
        "none": number,
        "baseline": number / 4,
        "popart": (number - 5) / 4,
        "value_rescale": np.sign(number) * (math.sqrt(abs(number) + 1) - 1) + 0.01 * number,
        "symlog": np.sign(number) * math.log(1 + abs(number)),
    }[kind]
    scaled = scale.scale(torch.tensor([number]))
    assert scaled.item() == pytest.approx(expected, rel=1e-5, abs=1e-6)
    assert scale.unscale(scaled).item() == pytest.approx(number, rel=1e-5, abs=1e-6)


@torch.no_grad()
def test_popart_preserves_outputs_while_its_moments_move():
    _, agent = new_agent(ppo, "--value_norm popart")
    scale, obs = agent.value_scale, torch.randn(9, 3)
    before = scale.unscale(agent.value(obs))
    for returns in [torch.full((50,), 2.0)] + [30 + 5 * torch.randn(50) for _ in range(80)]:
        scale.follow(returns, returns, agent.critic)
        torch.testing.assert_close(scale.unscale(agent.value(obs)), before, atol=1e-3, rtol=0)
    assert [x.item() for x in scale.shift_and_size()] == pytest.approx([30, 5], abs=0.4)


@pytest.mark.parametrize("kind", SCALES)
def test_gae_runs_on_unscaled_values(kind):
    text = (
        f"--env_id toy_envs:Fork-v0 --gamma 0.5 --no_norm_reward --no_norm_obs --value_norm {kind}"
    )
    train(ppo, f"{text} --learning_rate 0.02 --total_time_steps 2048 --recompute_adv")
    _, agent = new_agent(ppo, text)
    agent.load_state_dict(read("run/checkpoint.pt")["agent"])
    unscaled = agent.value_scale.unscale(agent.value(torch.eye(2)))
    assert unscaled.tolist() == pytest.approx([0.5, 1], abs=0.03)
    moved = {"baseline": 31 * 64, "popart": 640}.get(kind, 0)  # once a rollout, not once an epoch
    assert agent.value_scale.moments.count == moved


def test_a_scheduled_deviation_replaces_the_tuned_one():
    train(ppo, "--tuned --action_std 0.5")
    assert read("run/checkpoint.pt")["agent"]["log_std"].exp().numpy() == pytest.approx(0.5)


@pytest.mark.parametrize(("target", "epochs"), [(0, 1), (99, 5)])
def test_target_kl_ends_all_remaining_epochs(target, epochs):
    train(ppo, f"--target_kl {target} --update_epochs 5 --learning_rate 0.01")
    assert read("run/checkpoint.pt")["optimizer"]["state"][1]["step"] == 3 * epochs * 4


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "rmsprop"])
def test_each_optimiser_takes_its_rates_and_decay(optimizer):
    text = f"--optimizer {optimizer} --learning_rate 0 --value_lr 0.01 --lr_schedule 1 3 1 --c_1 0"
    learner, rollout = collect(f"{text} --weight_decay 0.5")
    actor, critic = learner.agent.actor[0].weight, learner.agent.critic[0].weight
    before = actor.clone(), critic.clone()
    learner.update(rollout, 0.25)
    assert [g["lr"].item() for g in learner.optimizer.param_groups] == pytest.approx([0, 0.02])
    assert torch.equal(actor, before[0]) and critic.norm() < 0.95 * before[1].norm()
    assert torch.allclose(critic, before[1] * 0.99**8) == (optimizer == "adamw")


def test_a_scheduled_deviation_is_played_and_not_learned():
    train(ppo, "--action_std 0.9 0.1 --c_2 1")
    expected = [2 * Normal(0, std).entropy().item() for std in (0.7, 0.5, 0.3)]
    assert values("losses/entropy") == pytest.approx(expected, abs=1e-5)


def test_a_tanh_mean_spans_uneven_bounds():
    args, agent = new_agent(ppo, "--tanh_mean")
    agent.actor[-1].bias.data = torch.tensor([-20.0, 0.0])
    policy = as_policy(ppo, args, agent)
    assert policy(np.zeros((1, 3)), np.zeros((1, 2)))[0] == pytest.approx([-0.4, 4])
    assert agent.distribution(torch.zeros(3))[0].tolist() == pytest.approx([-0.4, 4])
    assert policy.args[0]["heads"][0]["kind"] == "squash"


def test_stochastic_evaluation_samples_and_leaves_training_alone():
    plain = train(ppo, AIM)
    sampled = train(ppo, f"{AIM} --stochastic_eval --eval_every 64 --run_dir sampled")
    assert sampled["eval_return"] != plain["eval_return"] and weights("sampled") == weights("run")


@pytest.mark.parametrize("order", [1, 2])
def test_rewards_are_shaped_by_the_dimension_of_the_episode_so_far(order):
    _, rollout = collect()
    rng = np.random.default_rng(0)
    states, rewards = rng.normal(0.5, 1, (32, 4, 3)).cumsum(0), rng.normal(size=(32, 4))
    states[:, 2], states[:, 3] = np.arange(32)[:, None], 5  # a straight line, and standing still
    ended = np.zeros((32, 4), bool)
    ended[19, 0] = True
    shaper = ppo.VariationShaper(settings(ppo, f"--transient_steps 4 --variation_order {order}"), 3)
    halves = [
        rollout._replace(next_obs=states[t], rewards=rewards[t], ended=ended[t])
        for t in (slice(16), slice(16, 32))
    ]
    shaped = np.concatenate([shaper.shape(half)[0].rewards for half in halves])
    for t, env in np.ndindex(32, 4):
        x = states[(20 if env == 0 and t > 19 else 0) + 4 : t + 1, env]
        dimension = 2 if len(x) < 3 else 1
        if len(x) >= 3 and env < 2:
            near, far = (np.mean(np.abs(x[lag:] - x[:-lag]) ** order) for lag in (1, 2))
            dimension = np.clip(2 - np.log2(far / near) / order, 1, 2)
        reward = rewards[t, env]
        assert shaped[t, env] == pytest.approx(
            reward / dimension if reward > 0 else reward * dimension
        )


@pytest.mark.parametrize(
    "options",
    [
        "--env_id Hopper-v5 --value_norm popart --optimizer rmsprop --value_lr 1e-3 --tanh_mean",
        "--env_id Hopper-v5 --postprocessor variation_dim --transient_steps 2 --action_std 1 0.2",
        "--env_id CartPole-v1 --recompute_adv --target_kl 1e-6 --value_norm baseline",
    ],
)
def test_options_resume_exactly_with_any_workers(options):
    train_until(ppo, 128, options)
    train(ppo, f"{options} --resume --num_workers 3")
    train(ppo, f"{options} --run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


def test_shaping_leaves_logged_returns_raw():
    train(ppo, "--postprocessor variation_dim --norm_reward False")
    assert set(values("charts/episodic_return")) == {15} and set(values("charts/dimension")) == {2}


@pytest.mark.parametrize(
    ("typed", "env_kwargs", "said"),
    [
        (AIM, {"actions": "two_boxes"}, "may hold one Box"),
        ("--env_id CartPole-v1 --tanh_mean", {}, "--tanh_mean and --action_std need a Box"),
        ("--tanh_mean", {"bound": "inf"}, "--tanh_mean needs finite bounds"),
        ("--action_std 0.5 --init_log_std -1", {}, "leave out --init_log_std"),
        ("--lr_schedule 3e-4 0", {}, "--lr_schedule holds factors"),
    ],
)
def test_options_that_cannot_work_are_refused_by_name(typed, env_kwargs, said):
    assert said in refusal(ppo, flags(ppo, typed, **env_kwargs))
    assert os.listdir() == []


def test_the_rate_follows_the_divergence_within_its_bounds():
    rate = ppo.AdaptiveRate(ppo.Args(desired_kl=0.01, learning_rate=6e-3))
    optimizer, found = torch.optim.Adam([torch.zeros(1)], torch.tensor(0.0)), []
    for kl in [0.006, 0.019, 0.004, 0.004, 0.021] + [1] * 20:
        rate.follow(torch.tensor(kl), optimizer)
        found.append(optimizer.param_groups[0]["lr"].item())
    assert [*found[:5], found[-1]] == pytest.approx([6e-3, 6e-3, 9e-3, 1e-2, 1e-2 / 1.5, 1e-5])


def test_a_rate_that_follows_the_divergence_is_logged_and_resumes_exactly():
    text = "--env_id toy_envs:Drift-v0 --desired_kl 1e-4"
    train_until(ppo, 128, text)
    train(ppo, f"{text} --resume")
    train(ppo, f"{text} --run_dir whole")
    assert weights("run") == weights("whole")
    assert values("charts/learning_rate")[-1] == read("run/checkpoint.pt")["rate"]["rate"] > 3e-4
    assert "leave out --lr_schedule" in refusal(ppo, flags(ppo, f"{text} --value_lr 1e-3"))
