"""The loop that SPO and PPO share, against known answers."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

from helpers import (
    ON_POLICY,
    flags,
    new_agent,
    new_rollout,
    over,
    read,
    refusal,
    train,
    values,
    weights,
)

pytestmark = over(ON_POLICY)


def collect(script, text="", **env_kwargs):
    learner, _, rollout = new_rollout(script, text, **env_kwargs)
    return learner, rollout


@pytest.mark.parametrize("bootstrap", [True, False])
def test_gae_equals_the_sum_that_defines_it(script, bootstrap):
    learner, rollout = collect(script, f"--gamma 0.9 --bootstrap_truncation {bootstrap}")
    rng = np.random.default_rng(0)
    rewards, value, next_value = rng.normal(size=(3, 16, 4))
    terminated, truncated = rng.random((2, 16, 4)) < 0.2
    ended = terminated | truncated
    expected = np.zeros((16, 4))
    for start, env in np.ndindex(16, 4):
        for t in range(start, 16):
            terminal = terminated[t, env] or (truncated[t, env] and not bootstrap)
            future = 0 if terminal else 0.9 * next_value[t, env]
            expected[start, env] += (0.9 * 0.95) ** (t - start) * (
                rewards[t, env] + future - value[t, env]
            )
            if ended[t, env]:
                break
    rollout = rollout._replace(rewards=rewards, terminated=terminated, ended=ended)
    advantages = script.gae(
        learner.args, rollout, *torch.tensor(np.array([value, next_value])).flatten(1)
    )
    assert advantages.numpy() == pytest.approx(expected.ravel())


@pytest.mark.parametrize("longest", [0.1, 100])
def test_gradients_are_clipped_as_torch_clips_them(script, longest):
    ours, theirs = ([nn.Parameter(torch.zeros(size)) for size in (3, (2, 4), 1)] for _ in range(2))
    for own, other in zip(ours[:2], theirs[:2], strict=True):  # the last has no gradient
        own.grad = torch.randn_like(own)
        other.grad = own.grad.clone()
    norm = script.clip_gradient(ours, longest)
    torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(theirs, longest))
    torch.testing.assert_close([x.grad for x in ours[:2]], [x.grad for x in theirs[:2]])


@pytest.mark.parametrize(("bootstrap", "value_of_a"), [(True, 0.5), (False, 0)])
def test_a_time_limit_bootstraps_from_the_last_observation(script, bootstrap, value_of_a):
    text = "--env_id toy_envs:Fork-v0 --gamma 0.5 --no_norm_reward --no_norm_obs"
    text += f" --learning_rate 0.02 --total_time_steps 2048 --bootstrap_truncation {bootstrap}"
    train(script, text)
    _, agent = new_agent(script, text)
    agent.load_state_dict(read("run/checkpoint.pt")["agent"])
    assert agent.value(torch.eye(2)).tolist() == pytest.approx([value_of_a, 1], abs=0.03)


@pytest.mark.parametrize("recompute", [True, False])
def test_recomputing_changes_advantages_and_never_the_old_policy(script, recompute):
    learner, rollout = collect(script, f"--recompute_adv {recompute} --num_mini_batches 1")
    seen, step = [], learner.step
    learner.step = lambda *minibatch: seen.append(script.Batch(*minibatch)) or step(*minibatch)
    learner.update(rollout, 0)
    first, second = seen
    assert torch.equal(first.log_prob.sort(0)[0], second.log_prob.sort(0)[0])
    assert torch.equal(first.advantage.sort()[0], second.advantage.sort()[0]) != recompute


def test_a_rollout_has_true_last_observations_and_no_reset_steps(script):
    _, rollout = collect(script, "--norm_reward False")
    assert rollout.obs[:7, 0, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert rollout.next_obs[:7, 0, 0].tolist() == [1, 2, 3, 4, 5, 1, 2]
    assert rollout.ended[:, 0].nonzero()[0].tolist() == [4, 9, 14]
    assert (rollout.rewards == 3).all() and not rollout.terminated.any()


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return(script):
    _, collector, rollout = new_rollout(script, "--gamma 0.5", length=3)
    collector.scale_rewards(rollout)
    rollout, _ = collector.collect(torch.from_numpy(rollout.noise))
    expected = np.full((16, 4), 3 / np.resize([3, 4.5, 5.25], 32).std())
    assert collector.scale_rewards(rollout).rewards == pytest.approx(expected)


def test_next_values_are_those_of_the_next_observations(script):
    learner, rollout = collect(script)
    agent = learner.agent
    obs, next_obs = (agent.obs_moments(learner.as_rows(x)) for x in (rollout.obs, rollout.next_obs))
    expected = agent.value(obs), agent.value(next_obs)
    torch.testing.assert_close(learner.values(agent.value, rollout, obs), expected)


def test_log_probabilities_are_of_the_unclipped_action_with_one_deviation(script):
    learner, rollout = collect(script, "--init_log_std 1 --num_steps 512")
    batch = learner.prepare(rollout)
    assert batch.action.std(0).tolist() == pytest.approx([np.e, np.e], rel=0.05)
    expected = Normal(learner.agent.actor(batch.obs), np.e).log_prob(batch.action).sum(-1)
    torch.testing.assert_close(batch.log_prob.flatten(), expected)


def test_minibatches_are_shuffled_whole_rows_of_one_size(script):
    learner, rollout = collect(script, "--num_mini_batches 21 --learning_rate 0")
    batch, seen, step = learner.prepare(rollout), [], learner.step
    learner.step = lambda *minibatch: seen.append(script.Batch(*minibatch)) or step(*minibatch)
    learner.update(rollout, 0)
    assert [len(minibatch.obs) for minibatch in seen] == [3] * 42
    actions = torch.cat([minibatch.action for minibatch in seen])
    rows = [batch.action.tolist().index(action) for action in actions.tolist()]
    assert len(set(rows[:63])) == 63 and set(rows) == set(range(64))
    assert rows[:63] not in (rows[63:], sorted(rows[:63]))
    for column, *parts in zip(batch, *seen, strict=True):
        assert torch.equal(column[rows], torch.cat(parts))


def test_the_schedule_reaches_one_lasting_optimiser(script):
    train(script, "--learning_rate 0.004")
    assert values("charts/learning_rate") == pytest.approx([0.003, 0.002, 0.001])
    optimizer = read("run/checkpoint.pt")["optimizer"]
    assert optimizer["param_groups"][0]["lr"].item() == pytest.approx(0.001)
    assert optimizer["state"][0]["step"] == 3 * 2 * 4


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped(script):
    value, old, target = torch.tensor([[1.0, 1.0, 0.1], [0, 0, 0], [2, -1, 1]])
    assert script.value_loss(value, old, target, True) == pytest.approx((1.8**2 + 4 + 0.81) / 6)
    assert script.value_loss(value, old, target, False) == pytest.approx((1 + 4 + 0.81) / 6)


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0.1, 0.05], [-0.45, -0.475]), ([0.0, 0.0], [-0.5, -0.5]), ([0.5, -0.5], [0, -0.75])],
)
def test_only_a_value_that_gained_over_the_clip_loses_its_gradient(script, values, expected):
    """Inside the clip both errors are equal, and torch's gradient at a tie varies by version."""
    value = torch.tensor(values, requires_grad=True)
    script.value_loss(value, torch.zeros(2), torch.ones(2), True).backward()
    assert value.grad.tolist() == pytest.approx(expected)


def test_the_explained_variance_is_of_the_returns_before_the_update(script):
    learner, rollout = collect(script, "--env_id Pendulum-v1 --gamma 0 --no_norm_reward")
    value = (
        learner.agent.value(learner.agent.obs_moments(learner.as_rows(rollout.obs)))
        .detach()
        .numpy()
    )
    rewards = rollout.rewards.ravel()  # without a discount, these are the returns
    expected = 1 - np.var(rewards - value) / np.var(rewards)
    metrics = learner.update(rollout, 0)
    assert abs(expected) > 0.01
    for tag in "losses/explained_variance", "others/explained_variance":
        assert metrics[tag] == pytest.approx(expected, abs=1e-5)


def test_initialisation_is_orthogonal_with_the_published_gains(script):
    _, agent = new_agent(script)
    for layer, gain in (agent.actor[0], 2**0.5), (agent.actor[-1], 0.01), (agent.critic[-1], 1):
        singular_values = torch.linalg.svdvals(layer.weight).tolist()
        assert singular_values == pytest.approx([gain] * len(singular_values), rel=1e-4)
        assert not layer.bias.any()


def test_the_normaliser_sees_each_observation_once(script):
    train(script, length=4)
    state = weights("run")
    assert state["obs_moments.count"] == 256
    assert state["obs_moments.mean"][::2] == pytest.approx([1.5, 7])
    assert state["obs_moments.var"][::2] == pytest.approx([1.25, 0])


def test_playing_one_policy_and_learning_another_is_refused(script, monkeypatch):
    def with_dropout(sizes, *_):
        return nn.Sequential(nn.Linear(sizes[0], sizes[-1]), nn.Dropout())

    monkeypatch.setattr(script, "mlp", with_dropout)
    assert "not the one that learns" in refusal(script, flags(script))


def test_it_learns_to_aim(script):
    text = "--env_id toy_envs:Aim-v0 --learning_rate 0.02 --total_time_steps 4096 --eval_episodes 8"
    assert train(script, text)["eval_return"] > -0.15
