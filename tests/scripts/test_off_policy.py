"""The buffer and the loop that SAC and TD3 share, against known answers."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import toy_envs
from helpers import (
    OFF_POLICY,
    curves,
    flags,
    new_agent,
    new_learner,
    over,
    read,
    refusal,
    sac,
    settings,
    train,
    train_until,
    values,
    weights,
)

pytestmark = over(OFF_POLICY)
CRITICS, ACTOR = 0, 1  # the optimiser's groups


def stored_rows():
    return torch.cat(read("run/checkpoint.pt")["buffer"]["pieces"])


def optimiser_steps(group):
    optimizer = read("run/checkpoint.pt")["learner"]["optimizer"]
    (steps,) = {
        int(optimizer["state"][i]["step"]) for i in optimizer["param_groups"][group]["params"]
    }
    return steps


def first_moments(learner, group):
    parameters = learner.optimizer.param_groups[group]["params"]
    return torch.cat([learner.optimizer.state[each]["exp_avg"].flatten() for each in parameters])


def test_the_buffer_holds_true_transitions_with_actions_between_minus_one_and_one(script):
    train(script, "--num_envs 1 --buffer_size 1e6")
    rows = stored_rows()
    assert rows.shape == (256, 10) and rows.dtype == torch.float32
    assert rows[:7, 0].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert rows[:7, 3].tolist() == [1, 2, 3, 4, 5, 1, 2]
    assert (rows[:, 8] == 3).all() and not rows[:, 9].any()
    played = np.array([action for kind, action in toy_envs.EVENTS if kind == "step"])[:256]
    centre, half = (toy_envs.HIGH + toy_envs.LOW) / 2, (toy_envs.HIGH - toy_envs.LOW) / 2
    assert played == pytest.approx(centre + half * rows[:, 6:8].numpy(), abs=1e-6)
    assert (rows[:64, 6:8].amin(0) < -0.8).all() and (rows[:64, 6:8].amax(0) > 0.8).all()


@given(st.integers(1, 3), st.integers(1, 12), st.integers(1, 15))
def test_samples_are_the_latest_steps_also_after_wrapping_and_loading(script, envs, size, steps):
    args = settings(script, f"--num_envs {envs} --buffer_size {size}")
    saved, loaded = (script.ReplayBuffer(args, script.Env(args), torch.device("cpu")) for _ in "ab")
    numbers = np.arange((steps + 1) * envs).reshape(-1, envs, 1)
    for step in numbers[:-1]:
        saved.add(step + np.zeros(10))
    state = saved.state_dict()
    assert sum(map(len, state["pieces"])) == len(saved) <= steps * envs
    loaded.load_state_dict(state | {"pieces": [torch.tensor(piece) for piece in state["pieces"]]})
    loaded.add(numbers[-1] + np.zeros(10))
    kept = -(-size // envs) * envs
    assert set(loaded.sample(1000).flatten().tolist()) == set(numbers.ravel()[-kept:])


def test_a_checkpoint_holds_only_the_filled_rows(script):
    train_until(script, 128, "--total_time_steps 1e6")
    assert len(stored_rows()) == 128 and os.path.getsize("run/checkpoint.pt") < 100_000


def test_a_time_limit_bootstraps_from_the_last_observation(script):
    text = "--env_id toy_envs:Fork-v0 --gamma 0.5 --activation tanh"
    text += " --alpha 1e-6 --autotune False" * (script is sac)
    fast = "--learning_rate 0.02 --lr_schedule 1 0 --tau 0.1 --updates_per_step 1 --batch_size 32"
    train(script, f"{text} {fast} --total_time_steps 400")
    _, agent = new_agent(script, text)
    agent.load_state_dict(read("run/checkpoint.pt")["agent"])
    q = script.q_values(agent.critics, torch.eye(2), torch.zeros(2, 2), 2)
    assert q.flatten().tolist() == pytest.approx([0.5, 1, 0.5, 1], abs=0.04)


@pytest.mark.parametrize(
    ("envs", "every", "ratio", "updates"),
    [(1, 1, 1, 36), (4, 1, 1, 36), (5, 1, 0.25, 9), (2, 10, 2, 60), (1, 1, 0.1, 3)],
)
def test_the_update_ratio_holds(script, envs, every, ratio, updates):
    text = f"--num_envs {envs} --train_every {every} --updates_per_step {ratio} --policy_delay 3"
    train(script, f"{text} --total_time_steps 100")
    assert (optimiser_steps(CRITICS), optimiser_steps(ACTOR)) == (updates, updates // 3)


def test_each_network_has_its_own_rate_on_the_schedule(script):
    train(script, "--actor_lr 0.01 --critic_lr 0.02 --lr_schedule 1 0 --total_time_steps 200")
    groups = read("run/checkpoint.pt")["learner"]["optimizer"]["param_groups"]
    rates = [groups[ACTOR]["lr"], groups[CRITICS]["lr"]]
    assert rates == pytest.approx([0.01 * 4 / 200, 0.02 * 4 / 200])
    assert values("charts/learning_rate") == pytest.approx([0.01 * 104 / 200, 0.01 * 4 / 200])


def test_each_network_has_its_own_gradient_limit(script):
    learner, _ = new_learner(script, "--actor_grad_norm 1e-4 --critic_grad_norm 1e-2")
    learner.gradient_step(True, learner.buffer.sample(8))
    for group, limit in (ACTOR, 1e-4), (CRITICS, 1e-2):
        assert first_moments(learner, group).norm().item() == pytest.approx(0.1 * limit, rel=1e-4)


def test_both_critics_and_the_actor_learn_from_the_weights_before_the_step(script):
    learner, _ = new_learner(script, "--learning_rate 0.5")
    learner.update(0, 1)  # only sets the rates
    agent, rows = learner.agent, learner.buffer.sample(8)
    before = agent.critics[0].weight.clone()
    torch.manual_seed(5)
    loss, _ = script.compute_loss(
        learner.args, agent, learner.buffer.unpack(rows, agent.obs_moments), True
    )
    expected = torch.cat([g.flatten() for g in torch.autograd.grad(loss, agent.actor.parameters())])
    torch.manual_seed(5)
    learner.gradient_step(True, rows)
    torch.testing.assert_close(10 * first_moments(learner, ACTOR), expected)
    assert ((agent.critics[0].weight - before).abs().amax((1, 2)) > 0.4).tolist() == [True, True]


def test_the_normaliser_comes_from_the_warm_up_alone(script):
    train(script, "--norm_obs", length=32)
    assert weights("run")["obs_moments.count"] == 64
    assert weights("run")["obs_moments.mean"][0] == pytest.approx(7.5)
    assert stored_rows()[:64, 0].max() == 15  # kept, and raw


def test_options_resume_exactly_after_the_buffer_wraps(script):
    text = "--env_id Hopper-v5 --buffer_size 70 --norm_obs --layer_norm --policy_delay 3"
    text += " --train_every 6 --lr_schedule 1 0.1" + " --noise ou" * (script is not sac)
    for step in 32, 96, 196:
        train_until(script, step, f"{text} --resume")
    train(script, f"{text} --resume")
    train(script, f"{text} --run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


def test_it_learns_to_aim(script):
    text = "--env_id toy_envs:Aim-v0 --learning_rate 0.005 --updates_per_step 1 --batch_size 64"
    text += " --critic_sizes 32 32 --learning_starts 300 --total_time_steps 900 --eval_episodes 8"
    assert train(script, text)["eval_return"] > -0.3


@pytest.mark.parametrize(
    ("typed", "env_kwargs", "said"),
    [
        ("", {"bound": "inf"}, "finite bounds"),
        ("--buffer_size 1e13 --total_time_steps 1e13", {}, "GB: lower --buffer_size"),
        ("--batch_size 1e12", {}, "--batch_size must be a whole number from 1 to"),
        ("--total_time_steps 64", {}, "lower --learning_starts (64)"),
        ("--norm_obs --learning_starts 0", {}, "raise --learning_starts"),
    ],
)
def test_settings_that_cannot_work(script, typed, env_kwargs, said):
    assert said in refusal(script, flags(script, typed, **env_kwargs))
    assert os.listdir() == []
