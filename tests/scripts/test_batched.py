"""Batched envs, and --actor_obs."""

import json
import os

import imageio.v3 as imageio
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils._pytree import tree_leaves_with_path

import toy_batches
from helpers import (
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    ON_POLICY,
    ars,
    curves,
    flags,
    new_agent,
    over,
    ppo,
    read,
    refusal,
    sac,
    spo,
    td3,
    train,
    train_until,
    values,
    weights,
)
from runtools import play, policy, report
from runtools.report.runs import RETURN

LADDER = "--env_id toy_batches:Ladder-v0 --eval_episodes 3"
SYNCED = "--env_id toy_batches:Synced-v0"
each_kind = pytest.mark.parametrize(
    "kind",
    [
        {"mode": mode, "device": device}
        for mode in ("NextStep", "SameStep")
        for device in (None, "cpu")
    ],
    ids=lambda kind: f"{kind['mode']}-{'torch' if kind['device'] else 'numpy'}",
)


def length_of(env):
    return 2 + env % 3


@over(GRADIENT_SCRIPTS)
@each_kind
def test_returns_lengths_and_infos_are_those_of_the_episodes(script, kind):
    result = train(script, f"{LADDER} --log_info height", **kind)
    logged, pause = curves("run"), kind["mode"] == "NextStep"
    ends = [
        (t, env)
        for t in range(1, 65)
        for env in range(4)
        if (t + pause) % (length_of(env) + pause) == 0
    ]
    lengths = [(4 * (t - 1) + env + 1, length_of(env)) for t, env in ends]
    assert logged["charts/episodic_length"] == logged["info/height"] == lengths
    assert logged[RETURN] == [(step, n * (n + 1) / 2) for step, n in lengths]
    played = play.play(["run"])
    assert played["returns"] == [3, 6, 10] and result["eval_return"] == played["mean_return"]
    assert values("eval/height") == [played["height"]] == [3]
    assert values("eval/success_rate") == pytest.approx([2 / 3]) == [played["success_rate"]]


def spy_on_batches(script, monkeypatch):
    seen = []

    def noting(args, agent, batch, *rest, compute_loss=script.compute_loss):
        seen.append(batch)
        return compute_loss(args, agent, batch, *rest)

    monkeypatch.setattr(script, "compute_loss", noting)
    return seen


@over(ON_POLICY)
@each_kind
def test_advantages_bootstrap_from_the_last_observation_and_skip_resets(script, kind, monkeypatch):
    seen = spy_on_batches(script, monkeypatch)
    monkeypatch.setattr(script.Agent, "value", lambda self, obs: 10 * obs[:, 0] + 0 * self.log_std)
    text = f"{LADDER} --no_norm_obs --no_norm_reward --gamma 0.5 --gae_lambda 1 --num_steps 60"
    train(script, f"{text} --total_time_steps 480", **kind)  # 60 steps hold whole episodes
    assert {len(batch.obs) for batch in seen} == {60}
    found = {
        (*obs, x)
        for batch in seen
        for obs, x in zip(batch.obs.tolist(), batch.advantage.tolist(), strict=True)
    }
    expected = set()
    for env in range(4):
        target = 10 * length_of(env) * (env % 2)
        for step in reversed(range(length_of(env))):
            target = step + 1 + 0.5 * target
            expected.add((step, env, target - 10 * step))
    assert found == expected


@over(OFF_POLICY)
@each_kind
@pytest.mark.parametrize("n", [1, 3])
def test_replay_rows_are_the_true_transitions_also_after_wrapping(script, kind, n):
    train(
        script, f"{LADDER} --n_step {n} --gamma 0.5 --total_time_steps 240 --buffer_size 70", **kind
    )
    buffer = read("run/checkpoint.pt")["buffer"]
    assert buffer["added"] == (240 if kind["mode"] == "SameStep" else 40 + 45 + 48 + 40)
    (rows,) = buffer["pieces"]
    for step, env, after, same, action, reward, terminated in rows.tolist():
        assert step < length_of(env) and after == min(step + n, length_of(env)) and same == env
        assert reward == sum(0.5**k * (step + 1 + k) for k in range(int(after - step)))
        falls = after == length_of(env) and env % 2 == 0
        assert 1 - terminated == 0.5 ** (after - step - 1) * (not falls) and action != 0


@over(GRADIENT_SCRIPTS)
def test_normalisers_see_no_reset_step(script):
    moving = "--num_steps 60" if script in ON_POLICY else "--norm_obs --learning_starts 240"
    train(script, f"{LADDER} {moving} --norm_reward --gamma 0 --total_time_steps 480")
    state = weights("run")
    assert state["obs_moments.count"] == 173 * (2 if script in ON_POLICY else 1)
    assert state["return_moments.mean"][0] == pytest.approx(333 / 173, abs=0.03)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_own_batches_give_the_true_values(mode):
    text = f"{SYNCED} --gamma 0.5 --no_norm_reward --no_norm_obs"
    train(ppo, f"{text} --learning_rate 0.02 --total_time_steps 2048", kind="Fork", mode=mode)
    _, agent = new_agent(ppo, text, kind="Fork")
    agent.load_state_dict(read("run/policy.pt")["agent"])
    assert agent.value(torch.eye(2)).tolist() == pytest.approx([0.5, 1], abs=0.03)


def test_ppo_learns_discrete_actions_on_a_batch():
    text = f"{SYNCED} --learning_rate 0.02 --total_time_steps 2048 --eval_episodes 8"
    assert train(ppo, text, actions="discrete", hides=True)["eval_return"] == 0
    assert play.play(["run"])["mean_return"] == 0


@over(GRADIENT_SCRIPTS)
def test_a_resume_keeps_the_learner_and_starts_new_episodes(script):
    text = f"{LADDER} --total_time_steps 512" + " --tuned --learning_starts 64" * (script is sac)
    toy_batches.SEEDS.clear()
    train_until(script, 192, text)
    before, seeds = read("run/checkpoint.pt"), set(toy_batches.SEEDS)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Run, "continues", lambda *_: 1 / 0)  # which saves what it has loaded
        train(script, f"{text} --resume")
    after = read("run/checkpoint.pt")
    kept = {"agent", "rng", "optimizer", "learner"} & before.keys()
    torch.testing.assert_close(
        *([as_tensors(x[key]) for key in kept] for x in (before, after)), rtol=0, atol=0
    )
    assert 2**31 <= toy_batches.SEEDS[-1] not in seeds
    assert train(script, f"{text} --resume")["steps"] == 512
    steps, returns = zip(*curves("run")[RETURN], strict=True)
    assert set(returns) == {3, 6, 10} and list(steps) == sorted(set(steps)) and steps[-1] > 500
    report.report(["run"])


def as_tensors(state):
    """But for the rates, which each update sets."""
    leaves = tree_leaves_with_path(state)
    return [x for path, x in leaves if torch.is_tensor(x) and "param_groups" not in str(path)]


def test_thousands_of_envs_log_a_sample_of_their_episodes():
    train(ppo, f"{LADDER} --num_envs 3000 --num_steps 6 --total_time_steps 36000", mode="SameStep")
    assert np.mean(values(RETURN)) == pytest.approx((6 * 3 + 4 * 6 + 3 * 10) / 13, rel=0.05)
    assert len(values(RETURN)) == pytest.approx(256 * 13 / 3, rel=0.05)


@pytest.mark.parametrize(
    ("script", "typed", "options", "said"),
    [
        (ars, "", {}, "ARS needs a seed for each episode"),
        (sac, "--her future", {}, "--her does not work on a batched env"),
        (td3, "--noise ou", {}, "--noise ou do not work"),
        (ppo, "--postprocessor variation_dim", {}, "--postprocessor does not work"),
        (ppo, SYNCED, {"actions": "multi"}, "must be a Box or a Discrete"),
        (spo, "--num_steps 1 --num_envs 8", {}, "--num_steps 2 or more"),
        (spo, "", {"mode": "Disabled"}, "must reset itself"),
        (spo, "--actor_obs side", {}, "the observation's keys are []"),
        (sac, f"{SYNCED} --actor_obs sid", {}, "'side'"),
    ],
)
def test_what_cannot_work_is_refused(script, typed, options, said):
    assert said in refusal(script, flags(script, f"{LADDER} {typed}", **options))
    assert os.listdir() == []


@over([spo, sac])
def test_a_lost_final_observation_is_never_learned_from(script):
    assert "final_obs of env 1 is NaN, missing" in refusal(
        script, flags(script, LADDER, mode="SameStep", final=False)
    )


def test_a_batch_is_filmed_and_recorded(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.getcwd())
    train(sac, LADDER, mode="SameStep")
    play.play(["run", "--use_script", "--video", "a.gif", "--record", "mine-v0"])
    assert len(imageio.imread("a.gif")) == 2
    assert minari.load_dataset("mine-v0")[1].observations.tolist() == [
        [0, 1],
        [1, 1],
        [2, 1],
        [3, 1],
    ]
    assert train(sac, f"{LADDER} --demos mine-v0 --overwrite")["steps"] == 256


@over(GRADIENT_SCRIPTS)
@pytest.mark.parametrize(
    ("text", "options", "inputs"),
    [
        ("--env_id toy_batches:Spied-v0 --actor_obs one side", {}, ["one", "side"]),
        (SYNCED, {"hides": True}, ["side"]),
    ],
    ids=["flag", "metadata of a batch"],
)
def test_a_hidden_entry_reaches_the_critics_and_never_an_action(script, text, options, inputs):
    result = train(script, f"{text} --norm_obs", **options)
    args, agent = new_agent(script, f"{text} --norm_obs", **options)
    agent.load_state_dict(read("run/policy.pt")["agent"])
    obs, noise = torch.randn(5, 4), torch.randn(5, 2)
    other = torch.cat([torch.full((5, 2), torch.nan), obs[:, 2:]], 1)
    assert agent.act(obs, noise).equal(agent.act(other, noise))
    if script in ON_POLICY:
        assert agent.value(other).isnan().all()
    else:
        assert script.q_values(agent.critics, other, noise, 2).isnan().all()

    assert len(read("run/policy.pt")["networks"][0]["mean"]) == len(inputs)
    assert play.play(["run", "--export", "a.onnx"])["mean_return"] == result["eval_return"]
    session = onnxruntime.InferenceSession("a.onnx")
    about = {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}
    assert about == {
        "observation_names": inputs,
        "observation_sizes": [1] * len(inputs),
        "action_low": [-2, -0.5],
        "action_high": [1, 3],
    }
    seen = {"side": obs[:, 2:3].numpy(), "one": obs[:, 3:].numpy()}
    (exported,) = session.run(None, {"observation": np.hstack([seen[key] for key in inputs])})
    space, actions = script.Env(args).action_space, agent.act(obs, 0 * noise).detach().numpy()
    expected = np.array([script.to_env_action(space, action) for action in actions])
    assert exported == pytest.approx(expected, abs=1e-5)
    for use_script in False, True:
        assert policy.load("run", use_script=use_script)(seen) == pytest.approx(expected, abs=1e-5)
