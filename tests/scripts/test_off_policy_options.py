"""The options of SAC and TD3 that learn more in a minute."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    ALL_OPTIONS,
    OFF_POLICY,
    ROOT,
    curves,
    flags,
    new_agent,
    new_learner,
    one_critic,
    over,
    read,
    refusal,
    sac,
    settings,
    train,
    train_until,
    weights,
)

GOES_ON, TIME_LIMIT, TERMINATES = range(3)


def target_by_hand(steps, t, n, gamma):
    """The sum of rewards, the observation after them, and the weight of its value."""
    total = 0
    for k, (_, next_obs, reward, end) in enumerate(steps[t : t + n]):
        total, after = total + gamma**k * reward, next_obs
        if end != GOES_ON:
            break
    return total, after, 0 if end == TERMINATES else gamma ** (k + 1)


@over([sac])
@given(
    envs=st.integers(1, 3),
    size=st.integers(1, 30),
    length=st.integers(1, 25),
    n=st.integers(1, 5),
    seed=st.integers(0, 99),
)
def test_n_step_targets_equal_a_slow_reference(script, envs, size, length, n, seed):
    args = settings(script, f"--num_envs {envs} --buffer_size {size} --n_step {n} --gamma 0.9")
    buffer = script.NStepBuffer(args, script.Env(args), torch.device("cpu"))
    rng, played = np.random.default_rng(seed), [[] for _ in range(envs)]
    for _ in range(length):
        (obs, next_obs), rewards = rng.normal(size=(2, envs, 3)), rng.normal(size=envs)
        ends = rng.choice(3, envs, p=[0.7, 0.15, 0.15])
        buffer.add(obs, next_obs, obs[:, :2], rewards, ends == TERMINATES)
        for index, step in enumerate(zip(obs, next_obs, rewards, ends, strict=True)):
            played[index].append(step)
            if ends[index] != GOES_ON:
                buffer.end_episode(index, 0, 0)
    for number in range(length * envs)[-len(buffer) :]:
        t, index = divmod(number, envs)
        row = buffer.unpack(buffer.rows[[number % len(buffer.rows)]], lambda obs: obs)
        total, after, weight = target_by_hand(played[index], t, n, 0.9)
        obs = played[index][t][0]
        stored = [*row.obs[0], *row.action[0], *row.next_obs[0], row.reward[0]]
        assert stored == pytest.approx([*obs, *obs[:2], *after, total], abs=1e-5)
        assert 0.9 * (1 - row.terminated.item()) == pytest.approx(weight, abs=1e-6)


@over(OFF_POLICY)
def test_a_runs_sums_stop_at_each_episodes_end_also_where_it_cannot_be_replayed(script):
    text = "--n_step 3 --gamma 0.5 --num_envs 1 --total_time_steps 80"
    train_until(script, 8, text, repeatable=False)
    train(script, f"{text} --resume", repeatable=False)
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    whole, cut = [5.25, 5.25, 5.25, 4.5, 3], [5.25, 4.5, 3]
    assert rows[:13, -2].tolist() == whole + cut + whole


@over(OFF_POLICY)
def test_rewards_are_stored_raw_and_sampled_on_the_latest_scale(script, monkeypatch):
    seen, compute_loss = [], script.compute_loss

    def noting(args, agent, batch, with_actor):
        seen.append(batch.reward)
        return compute_loss(args, agent, batch, with_actor)

    monkeypatch.setattr(script, "compute_loss", noting)
    assert train(script, "--norm_reward --gamma 0.5", length=3)["train_return"] == 9
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    assert set(rows[:, -2].tolist()) == {3}
    for rewards, steps in (seen[0], 16), (seen[-1], 41):  # of each env, when the moments last moved
        assert rewards.tolist() == pytest.approx([3 / np.resize([3, 4.5, 5.25], steps).std()] * 8)


@over(OFF_POLICY)
def test_moving_moments_have_a_floor_and_are_the_ones_that_play(script):
    train(script, "--update_norm_obs --total_time_steps 264", length=100)
    (network,) = read("run/policy.pt")["networks"]
    assert network["mean"][0] == pytest.approx(32.5) and network["std"][2] == pytest.approx(0.01)
    assert weights("run")["obs_moments.count"] == 264 and network["clip"] == 5


@pytest.mark.parametrize(("script", "options"), ALL_OPTIONS)
def test_they_resume_exactly(script, options):
    text = f"--env_id Hopper-v5 --buffer_size 70 {options}"
    for step in 32, 96, 196:
        train_until(script, step, f"{text} --resume")
    train(script, f"{text} --resume")
    train(script, f"{text} --run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


@over(OFF_POLICY)
def test_n_step_is_refused_with_hindsight(script):
    assert "--n_step 1" in refusal(script, flags(script, "--her future --n_step 2"))


@pytest.mark.parametrize("count", [1, 3])
def test_sacs_soft_value_takes_the_smallest_of_any_number_of_critics(count):
    learner, batch = new_learner(sac, f"--num_critics {count}")
    agent = learner.agent
    fresh = agent.sample(batch.obs, torch.randn(64, 2))
    q = torch.stack([one_critic(agent.critics, i, batch.obs, fresh.action) for i in range(count)])
    log_prob = torch.randn(64)
    soft = sac.soft_value(learner.args, agent, batch.obs, fresh.action, log_prob)
    torch.testing.assert_close(soft, q.amin(0) - 0.2 * log_prob)
    assert len(sac.critic_loss(learner.args, agent, batch)[1]) == count


def test_alpha_rests_at_the_target_entropy_of_each_dimension():
    args, agent = new_agent(sac, "--target_entropy -0.5")
    losses = [sac.temperature_loss(args, agent, torch.tensor(x), 6) for x in (-4.0, -3.0)]
    assert [torch.autograd.grad(loss, agent.log_alpha)[0] for loss in losses] == [-1, 0]


def test_a_delayed_value_gets_a_gradient_only_with_the_actor():
    plain, batch = new_learner(sac, "")
    delayed = settings(sac, "--delay_value")

    def gradients(args, with_actor):
        torch.manual_seed(1)
        loss, _ = sac.compute_loss(args, plain.agent, batch, with_actor)
        biases = [plain.agent.critics[-1].bias, plain.agent.value[-1].bias]
        return torch.autograd.grad(loss, biases, allow_unused=True)

    torch.testing.assert_close(gradients(delayed, True), gradients(plain.args, True))
    (q, v), (plain_q, plain_v) = gradients(delayed, False), gradients(plain.args, False)
    assert v is None and plain_v.any() and q.equal(plain_q)


@over(OFF_POLICY)
def test_tuned_changes_defaults_and_never_what_was_given(script):
    tuned = script.parse_args(["--tuned"])
    assert tuned == script.Args(tuned=True)
    assert (tuned.critic_sizes, tuned.layer_norm, tuned.norm_reward) == ((128, 128), True, True)
    assert script.Definition(tuned).name == f"{script.__name__},tuned=True"

    mixed = script.parse_args("--batch_size 256 --tuned --no_layer_norm".split())
    assert mixed == replace(tuned, batch_size=256, layer_norm=False)
    name = f"{script.__name__},tuned=True,batch_size=256,layer_norm=False"
    assert script.Definition(mixed).name == name


def test_the_manual_lists_exactly_what_tuned_changes():
    page = (ROOT / "docs/sac_td3.md").read_text().partition("## Tuned settings")[2]
    rows = re.findall(r"(?m)^\| `(--\w+)` \|(.*)\|(.*)\|(.*)\|$", page.partition("\n## ")[0])
    for column, script in enumerate(OFF_POLICY, 2):
        typed = " ".join(f"{row[0]} {row[column]}" for row in rows if row[column].strip())
        assert replace(script.parse_args(typed.split()), tuned=True) == script.Args(tuned=True)


def test_tuned_keeps_the_temperature_of_the_run_that_it_starts_from():
    train(sac, "--tuned")
    train(sac, "--tuned --init_from run --autotune False --run_dir next")
    assert weights("next")["log_alpha"] == weights("run")["log_alpha"] != np.float32(np.log(0.01))


def test_momentum_moves_a_delayed_value_between_its_losses():
    learner, _ = new_learner(sac, "--delay_value --policy_delay 2 --updates_per_step 1")
    learner.update(64, 66)
    before = learner.agent.value[0].weight.clone(), learner.agent.actor[0].weight.clone()
    learner.update(66, 67)
    assert not learner.agent.value[0].weight.equal(before[0])
    assert learner.agent.actor[0].weight.equal(before[1])
