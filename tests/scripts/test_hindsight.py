"""--her in SAC and TD3."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    OFF_POLICY,
    curves,
    flags,
    new_collector,
    over,
    read,
    refusal,
    step_and_store,
    train,
    train_until,
    values,
    weights,
)
from runtools import play

pytestmark = over(OFF_POLICY)
BITS = "--env_id toy_envs:Bits-v0 --her future"
DESIRED, ACHIEVED = slice(0, 4), slice(5, 9)  # of a flat observation of Bits


def play_and_note(collector, steps):
    """For each transition, in the order of storing: its episode, as a list, and its place there."""
    places, episodes = [], [[] for _ in collector.envs]

    def noting(env, step):
        def noted(action):
            obs, episode = env.obs, episodes[env.index]
            next_obs, reward, terminated, ended, _ = outcome = step(action)
            episode.append((obs, next_obs, action, reward, terminated, ended))
            places.append((episode, len(episode) - 1))
            episodes[env.index] = [] if ended else episode
            return outcome

        return noted

    for env in collector.envs:
        env.step = noting(env, env.step)
    for _ in range(steps):
        step_and_store(collector, warm_up=True)
    return places


def relabel_by_hand(args, episode, t, whether, how_far):
    obs, next_obs, action, reward, terminated, _ = episode[t]
    has_ended, score = episode[-1][-1], sum(step[3] for step in episode)
    succeeded = has_ended and args.her_success_score is not None and score > args.her_success_score
    if whether < args.her_ratio and not succeeded:
        later = episode[t:]
        chosen = later[-1] if args.her == "final" else later[int(how_far * len(later))]
        obs, next_obs, goal = obs.copy(), next_obs.copy(), chosen[1][ACHIEVED]
        obs[DESIRED] = next_obs[DESIRED] = goal
        terminated = next_obs[ACHIEVED].tolist() == goal.tolist()
        reward = 0 if terminated else -1
    return [*obs, *next_obs, *action, reward, terminated]


@given(
    envs=st.integers(1, 3),
    size=st.integers(1, 30),
    steps=st.integers(1, 30),
    her=st.sampled_from(["future", "final"]),
    score=st.sampled_from(["none", -3, 0]),
    quirk=st.sampled_from([None, "single"]),
    seed=st.integers(0, 99),
)
def test_relabelling_equals_a_slow_reference(script, envs, size, steps, her, score, quirk, seed):
    text = f"--num_envs {envs} --buffer_size {size} --her {her} --her_success_score {score}"
    collector = new_collector(script, f"{BITS} {text} --seed {seed}", quirk=quirk)
    places, buffer = play_and_note(collector, steps), collector.buffer
    held = torch.arange(len(places))[-len(buffer) :].repeat(4)
    whether, how_far = torch.rand(2, len(held))
    expected = [
        relabel_by_hand(collector.args, *places[number], float(u), float(v))
        for number, u, v in zip(held, whether, how_far, strict=True)
    ]
    stored = buffer.rows[: len(buffer)].clone()
    relabelled = buffer.relabel(held % len(buffer.rows), whether, how_far)
    assert relabelled.tolist() == np.float32(expected).tolist()
    assert torch.equal(buffer.rows[: len(buffer)], stored)


def test_the_ratio_is_relabelled_and_each_later_step_is_as_likely(script):
    collector = new_collector(script, f"{BITS} --num_envs 1 --her_ratio 0.6", bits=40, length=3)
    play_and_note(collector, 3)
    stored, rows = collector.buffer.rows[:3], collector.buffer.sample(9000)
    goals = rows[rows[:, 40] == 0, :40]  # of the first step
    choices = torch.cat([stored[:1, :40], stored[:, 122:162]])
    assert len(choices.unique(dim=0)) == 4
    shares = [(goals == choice).all(1).float().mean() for choice in choices]
    assert shares == pytest.approx([0.4, 0.2, 0.2, 0.2], abs=0.03)


def test_a_fall_stays_terminal_under_any_goal(script):
    collector = new_collector(script, f"{BITS} --her_ratio 1", bits=40, quirk="falls")
    play_and_note(collector, 9)
    buffer = collector.buffer
    buffer.goals.terminated = lambda achieved, desired: np.zeros(len(achieved), np.float32)
    rows = buffer.sample(200)
    assert rows[:, -1].equal((rows[:, 40] == 2).float()) and rows[:, -1].any()

    env = script.DemonstratedGoals(script.make_env(collector.args), np.ones((1, 40), np.int8))
    env.reset(seed=0)
    assert [bool(env.step(np.zeros(40))[2]) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("task", "options", "said"),
    [
        ("Dot", {"ends": True}, "has no compute_terminated"),
        ("Bits", {"quirk": "late_bonus"}, "A step's reward is not compute_reward's"),
        ("Dot", {}, ""),
        ("Bits", {"quirk": "falls"}, ""),
    ],
)
def test_what_relabelling_would_get_wrong_is_said_once(script, task, options, said, capsys):
    train(script, f"--env_id toy_envs:{task}-v0 --her future", **options)
    notices = [line for line in capsys.readouterr().out.splitlines() if "--her" in line]
    assert len(notices) == bool(said) and all(said in line for line in notices)


def test_the_normaliser_keeps_moving_with_a_floor_and_a_clip(script):
    train(script, BITS, length=1)
    (network,) = read("run/policy.pt")["networks"]
    assert weights("run")["obs_moments.count"] == 2 * 256
    assert network["clip"] == 5 and network["std"][4] == pytest.approx(0.01)  # always 0


@pytest.mark.parametrize("typed", ["--update_norm_obs", "--norm_obs --norm_reward"])
def test_other_normalising_flags_merge_no_observation_again(script, typed):
    train(script, f"{BITS} {typed}", length=1)
    assert weights("run")["obs_moments.count"] == 2 * 256  # as it is, and with its achieved goal


def test_it_resumes_exactly_after_the_buffer_wraps(script):
    text = f"{BITS} --buffer_size 50 --her_success_score -2"
    for step in 32, 100, 196:
        train_until(script, step, f"{text} --resume")
    train(script, f"{text} --resume")
    train(script, f"{text} --run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


def test_an_episode_that_cannot_be_replayed_gets_no_goals_from_the_next(script):
    text, env = f"{BITS} --num_envs 1 --total_time_steps 90", {"bits": 40, "length": 50}
    train_until(script, 20, text, quirk="unrepeatable", **env)
    train(script, f"{text} --resume", quirk="unrepeatable", **env)
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    assert rows[:, -1].tolist() == [*range(19, -1, -1), *range(49, -1, -1), *[np.inf] * 20]


def test_it_learns_to_reach_goals_and_plays_them(script, capsys):
    text = "--env_id toy_envs:Dot-v0 --total_time_steps 1500 --learning_starts 900 --gamma 0.5"
    text += " --updates_per_step 1 --batch_size 64 --hidden_sizes 32 --critic_sizes 64 64"
    train(script, f"{text} --learning_rate 0.005 --eval_episodes 10 --her future")
    (success,) = values("eval/success_rate")
    assert success >= 0.7
    play.play(["run"])
    assert f"success rate {success:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("typed", "quirk", "said"),
    [
        ("--her future --env_id Pendulum-v1", None, "needs an env with compute_reward"),
        ("--her final --env_id toy_envs:Nested-v0", None, "needs an env with compute_reward"),
        (BITS, "info", "calls compute_reward with an empty info, and got KeyError('cost')"),
        (BITS, "effort", "a term that depends on the action"),
        (BITS, "bonus", "the rewards that the env's steps do"),
        ("--her future --env_id toy_envs:Centimetres-v0", None, "a wrapper changes the goals"),
        (f"{BITS} --goals_from_demos", None, "needs --her and --demos"),
    ],
)
def test_envs_and_settings_that_cannot_work(script, typed, quirk, said):
    assert said in refusal(script, flags(script, typed, **({"quirk": quirk} if quirk else {})))
    assert os.listdir() == []
