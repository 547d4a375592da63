"""ARS's step, fine-tuning, experts and dimensions."""

import os
import shutil
import signal
from contextlib import ExitStack

import numpy as np
import pytest
import torch

import toy_envs
from helpers import (
    GRADIENT_SCRIPTS,
    ars,
    as_policy,
    curves,
    flags,
    new_agent,
    over,
    ppo,
    read,
    refusal,
    settings,
    train,
    train_until,
    values,
    weights,
)

MIRROR = "--env_id toy_envs:Mirror-v0 --num_directions 8 --top_directions 8 --eval_episodes 10"
MIRROR += " --step_size 0.1 0.01 --noise 0.1 --norm_obs False"


def test_the_step_ascends_along_the_best_directions_and_divides_by_their_number():
    returns = np.array([[9.0, 1], [2, 3], [3, 7], [0, 4]])
    step = ars.ars_step(np.eye(4), returns, top=2, size=0.5)
    assert step == pytest.approx(0.5 / (2 * np.std([9, 1, 3, 7])) * np.array([8, 0, -4, 0]))


def test_tied_returns_take_no_step():
    assert not ars.ars_step(np.eye(3), np.full((3, 2), 0.1), top=3, size=1).any()
    assert not ars.ars_step(np.zeros((0, 3)), np.zeros((0, 2)), top=3, size=1).any()
    train(ars)
    assert weights("run")["expert_0.network.0.weight"] == [[0, 0, 0]] * 2


def plan(args, agent, noise):
    run = ars.Run(args, ExitStack(), torch.device("cpu"))
    return ars.plan_trials(args, run, agent, noise)


def test_both_signs_and_all_experts_play_the_same_seed_with_seeded_directions():
    args, agent = new_agent(ars, "--num_experts 2")
    directions, plans = plan(args, agent, 0.5)
    nudged = np.array([[each.policy(row[None], None)[0] for row in np.eye(3)] for each in plans])
    expected = np.stack([directions, -directions], 2) / 2
    assert np.array_equal(nudged.swapaxes(1, 2).reshape(2, 4, 2, 6), expected)
    seeds = np.array([each.seed for each in plans])
    assert len(set(seeds)) == 4 and (seeds.reshape(2, 4, 2) == seeds[:8:2, None]).all()
    assert not np.array_equal(*directions)
    assert np.array_equal(directions, plan(args, agent, 0.5)[0])
    agent.iteration += 1
    assert not np.array_equal(directions, plan(args, agent, 0.5)[0])


def test_the_reported_return_is_of_the_policy_and_not_of_its_best_nudge():
    result = train(ars, "--env_id toy_envs:Aim-v0 --step_size 0 --noise 0.5")
    assert result["eval_return"] == -1.5 < max(values("charts/episodic_return"))


def test_the_shift_counts_in_training_alone_and_workers_return_moments():
    args, agent = new_agent(ars, "--shift 1")
    trial = ars.play(ars.Env(args), args, plan(args, agent, 0.1)[1][0], [])
    assert (trial.score, trial.fitness, len(trial.states)) == (15, 10, 1)
    assert (trial.mean[0], trial.var[0]) == (2, 2)
    result = train(ars, "--shift 1")
    assert (result["train_return"], result["eval_return"]) == (15, 15)


@pytest.mark.parametrize(("version", "count"), [("--norm_obs", 280), ("--norm_obs False", 0)])
def test_only_v2_has_a_normaliser(version, count):
    train(ars, version)
    assert weights("run")["expert_0.obs_moments.count"] == count


def test_defaults_follow_the_task_and_are_shown(capsys):
    humanoid = ars.parse_args(["--env_id", "Humanoid-v5", "--noise", "0.5"])
    assert (humanoid.noise, humanoid.top_directions, humanoid.shift) == ((0.5,), 230, 5)
    for task in "InvertedPendulum-v5", "HumanoidStandup-v5", "mine:Other-v0":
        assert ars.parse_args(["--env_id", task]).shift == 0
    assert ars.parse_args(["--env_id", "Hopper-v4", "--shift", "0"]).shift == 0
    train(ars, "--env_id Hopper-v4")
    taken = "--step_size 0.01 --noise 0.025 --num_directions 4 --top_directions 2 --shift 1"
    assert capsys.readouterr().out.startswith(
        f"With the defaults for Hopper where none was given: {taken}"
    )
    assert "--num_directions 230" in ars.build_parser().format_help()


@pytest.mark.parametrize("change", ["none", "bias", "clip", "squash", "layers"])
def test_trials_act_as_the_evaluated_policy_does(change):
    args, agent = new_agent(ars, "--hidden_sizes 4" * (change == "layers"))
    rng, (expert,) = np.random.default_rng(0), agent.experts
    expert.set_weights(rng.normal(size=len(expert.get_weights())))
    expert.obs_moments.merge(rng.normal(5, 0.3, (9, 3)))
    expert.network[-1].bias.data += change == "bias"
    expert.obs_moments.clip = 2 if change == "clip" else np.inf
    agent.squash = change == "squash"
    obs, noise = np.float32([[4, 5.2, 5]]), np.zeros((1, 2))
    quick = ars.quick_policy(agent, ars.Env(args), is_plain=True)
    assert quick(obs, noise) == pytest.approx(ars.act_in_torch(agent, obs, noise), abs=1e-5)


def test_an_mlp_starts_at_zero_with_seeded_hidden_layers():
    first, again, other = (
        new_agent(ars, f"--hidden_sizes 8 --seed {seed}")[1] for seed in (1, 1, 2)
    )
    assert not first.act(torch.ones(1, 3)).any()
    first, again, other = (
        agent.experts[0].get_weights().tolist() for agent in (first, again, other)
    )
    assert first == again != other and len(first) == 4 * 8 + 9 * 2


@pytest.mark.parametrize("policy", ["", "--hidden_sizes 4"])
def test_it_learns(policy):
    text = (
        f"--env_id InvertedPendulum-v5 --total_time_steps 6000 --step_size 0.1 --noise 0.1 {policy}"
    )
    assert train(ars, text, max_episode_steps=50)["eval_return"] == 50


def test_ctrl_c_within_an_iteration_is_answered_and_resumes_exactly(monkeypatch):
    def interrupted(*job, play=ars.play):
        if sum(kind == "step" for kind, _ in toy_envs.EVENTS) == 50:
            signal.raise_signal(signal.SIGINT)
        return play(*job)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ars, "play", interrupted)
        train(ars)
    assert sum(kind == "step" for kind, _ in toy_envs.EVENTS) == 50
    assert read("run/checkpoint.pt")["progress"]["steps"] == 40
    train(ars, "--resume")
    train(ars, "--run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


@over([*GRADIENT_SCRIPTS, ars])
@pytest.mark.parametrize("trainable", ["last", "all"])
def test_fine_tuning_starts_at_the_very_return(script, trainable):
    own = {ppo: "--tanh_mean", ars: "--hidden_sizes 8"}.get(script, "")
    result = train(script, f"--env_id Hopper-v5 --norm_obs --run_dir first {own}")
    train(ars, f"--env_id Hopper-v5 --init_from first --trainable {trainable}")
    assert read("run/checkpoint.pt")["progress"]["evaluations"][0][:2] == [0, result["eval_return"]]
    (before,), (after,) = (read(f"{run}/policy.pt")["networks"] for run in ("first", "run"))
    assert before["mean"].equal(after["mean"]) and before["std"].equal(after["std"])
    kept = [before["layers"][i]["weight"].equal(after["layers"][i]["weight"]) for i in (0, -1)]
    assert kept == [trainable == "last", False]


def test_fine_tuning_resumes_without_its_source():
    train(ppo, "--env_id Hopper-v5 --run_dir first")
    text = "--env_id Hopper-v5 --init_from first --total_time_steps 2000"
    train(ars, f"{text} --run_dir whole")
    train_until(ars, 1, text)
    shutil.rmtree("first")
    train(ars, f"{text} --resume --num_workers 2")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--init_from first --env_id Hopper-v5", "does not fit Hopper-v5"),
        ("--init_from first/checkpoint.pt", "needs a policy file"),
        ("--init_from first", "add --num_experts 2"),
        ("--top_directions 5", "--top_directions cannot pass --num_directions"),
        ("--num_directions 1e12", "--num_directions must be a whole number from 1 to"),
    ],
)
def test_settings_that_cannot_work(typed, said):
    train(ars, "--run_dir first --num_experts 2")
    assert said in refusal(ars, flags(ars, typed))
    assert os.listdir() == ["first"]


def test_an_expert_learns_only_from_the_seeds_that_it_won():
    args, agent = new_agent(ars, "--num_experts 3")
    returns = np.array(
        [[[9, 1], [0, 0], [0, 0], [0, 0]], [[2, 3], [5, 1], [1, 7], [2, 1]], [[-1, -2]] * 4]
    )
    trials = [
        ars.Trial(0, score, 0, 1, np.zeros(3), np.ones(3), *[None] * 4) for score in returns.flat
    ]
    winners, best = ars.update(args, agent, np.tile(np.eye(4, 6), (3, 1, 1)), trials, 1.0)
    assert winners.tolist() == [0, 1, 1, 1] and [trial.fitness for trial in best] == [9, 5, 7, 2]
    first, second, third = (expert.get_weights() for expert in agent.experts)
    assert first == pytest.approx([2, 0, 0, 0, 0, 0])
    assert second == pytest.approx(np.array([0, 4, -6, 0, 0, 0]) / (2 * np.std([5, 1, 1, 7])))
    assert not third.any()


def test_two_experts_and_a_gate_solve_what_one_linear_policy_cannot():
    assert train(ars, f"{MIRROR} --total_time_steps 2e4 --run_dir one")["eval_return"] < -5
    result = train(ars, f"{MIRROR} --total_time_steps 2e4 --num_experts 2")
    assert result["eval_return"] > -0.5
    args, from_file = new_agent(ars, f"{MIRROR} --num_experts 2 --init_from run/policy.pt")
    episodes = ars.play_episodes(ars.Env(args), as_policy(ars, args, from_file), range(2))
    assert np.mean([episode.score for episode in episodes]) == result["eval_return"]


def test_a_gate_that_the_format_cannot_describe_leaves_the_weights(monkeypatch):
    def edited(sizes, activation, plain=ars.mlp):
        network = plain(sizes, activation)
        return network.insert(1, ars.nn.PReLU()) if len(sizes) > 2 else network

    monkeypatch.setattr(ars, "mlp", edited)
    train(ars, "--num_experts 2")
    assert "gate.network.1.weight" in read("run/policy.pt")["agent"]
    assert "needs a policy file" in refusal(ars, flags(ars, "--num_experts 2 --init_from run"))


def test_experts_resume_exactly_with_any_workers():
    text = "--env_id Hopper-v5 --num_experts 2 --postprocessor mesh_dim --transient_steps 5"
    text += " --total_time_steps 1000"
    train_until(ars, 1, text, max_episode_steps=20)
    train(ars, f"{text} --resume --num_workers 3", max_episode_steps=20)
    train(ars, f"{text} --run_dir whole", max_episode_steps=20)
    assert weights("run") == weights("whole") and curves("run") == curves("whole")
    assert {"charts/dimension", "losses/gate_loss"} < set(curves("run"))


RNG = np.random.default_rng(0)
TIME = np.linspace(0, 1, 20_000)[:, None]
LINE = TIME * [3, 1] + 0.2
CIRCLE = np.hstack([np.cos(2 * np.pi * TIME), np.sin(2 * np.pi * TIME)])
SQUARE = RNG.uniform(0, 3, (200_000, 2))  # the estimate nears 2 slowly, from below
WALK = RNG.normal(size=(20_000, 2)).cumsum(0)


@pytest.mark.parametrize("order", [1, 2])
def test_variation_dimension(order):
    for states, known in (LINE, 1), (CIRCLE, 1), (WALK, 1.5), (SQUARE, 2), (0 * LINE, 1):
        assert ars.variation_dimension(states, order) == pytest.approx(known, abs=0.02)


@pytest.mark.parametrize(("states", "known"), [(LINE, 1), (CIRCLE, 1), (SQUARE, 2), (0 * LINE, 0)])
def test_mesh_dimension(states, known):
    dimension = ars.mesh_dimension(states, upper=False)
    assert dimension == pytest.approx(known, rel=0.15)
    assert ars.mesh_dimension(states, upper=True) >= dimension


@pytest.mark.parametrize(
    ("kind", "states", "dimension", "factor"),
    [
        ("variation_dim", WALK, 1.5, 1.5),
        ("variation_dim", LINE[:2], 2, 2),
        ("mesh_dim", np.zeros((202, 6)), 3, 3),  # too short
        (
            "mesh_dim",
            np.vstack([SQUARE[:200], np.zeros((50, 2))]),
            0,
            1,
        ),  # still, after the transient
    ],
)
def test_shaping_favours_a_low_dimension_for_either_sign(kind, states, dimension, factor):
    for score, shaped in (6, 6 / factor), (-6, -6 * factor):
        result = ars.shape_return(settings(ars, f"--postprocessor {kind}"), score, states, 0, 1)
        assert result == pytest.approx((shaped, dimension), rel=0.02)
