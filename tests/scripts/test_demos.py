"""--demos in SAC and TD3."""

import json
import os
import shutil
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch

from helpers import (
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
    values,
    weights,
)
from runtools import play
from runtools.play import dataset

CPU = torch.device("cpu")
BITS = "--env_id toy_envs:Bits-v0 --her future --demos mine-v0"


@pytest.fixture(autouse=True)
def datasets_here(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))


def record(name, act=None, count=3, spoil=lambda episode: None, **options):
    env = gym.make(f"toy_envs:{name}-v0", disable_env_checker=True, **options)
    env.action_space.seed(0)
    act = act or (lambda obs: env.action_space.sample())
    episodes = [play.play_episode(env, act, 100 + seed, None) for seed in range(count)]
    for episode in episodes:
        spoil(episode)
    return Path(dataset.write_dataset("mine-v0", env, episodes, "test")), episodes


def load(script, text, **env_kwargs):
    args, agent = new_agent(script, text, **env_kwargs)
    env = script.Env(args)
    buffer = (script.ReplayBuffer if args.her == "none" else script.HindsightBuffer)(args, env, CPU)
    return args, agent, buffer, script.load_demos(args, env, buffer)


@over(OFF_POLICY)
def test_a_dataset_loads_by_id_or_folder_with_actions_between_minus_one_and_one(script):
    folder, episodes = record("Counter", lambda obs: np.float32([0.1, 3]))
    for name in "mine-v0", folder, folder / "data":
        rows = load(script, f"--demos {name} --buffer_size 4")[-1].rows
        assert rows[:, 3].tolist() == [1, 2, 3, 4, 5] * 3
        assert rows[5:10, :3].tolist() == np.array(episodes[1].observations[:5]).tolist()
        assert rows[:, 6:].numpy() == pytest.approx(np.tile([1, -0.5, 3, 0], (15, 1)))


@over(OFF_POLICY)
def test_demonstrations_are_relabelled_within_their_episodes(script):
    _, episodes = record("Bits", bits=40)
    rows = load(script, f"{BITS} --her final --her_ratio 1", bits=40)[-1].sample(200)
    last = {
        (*obs["achieved_goal"], *obs["observation"]): episode.observations[-1]["achieved_goal"]
        for episode in episodes
        for obs in episode.observations
    }
    assert all(row[:40] == last[*row[41:81], row[40]].tolist() for row in rows.tolist())


@over(OFF_POLICY)
def test_they_end_each_batch_and_are_never_overwritten(script, monkeypatch):
    record("Counter", reward=9.0)
    rewards, compute_loss = [], script.compute_loss

    def noting(args, agent, batch, with_actor):
        rewards.append(tuple(batch.reward.tolist()))
        return compute_loss(args, agent, batch, with_actor)

    monkeypatch.setattr(script, "compute_loss", noting)
    train(script, "--demos mine-v0 --demo_batch_size 3 --buffer_size 8")
    assert set(rewards) == {(3,) * 8 + (9,) * 3}


@over(OFF_POLICY)
@pytest.mark.parametrize("q_filter", [True, False])
def test_the_actors_loss_and_gradient(script, q_filter):
    text = f"--demo_batch_size 20 --rl_weight 0.3 --bc_weight 2 --q_filter {q_filter}"
    learner, batch = new_learner(script, text)
    args, agent = learner.args, learner.agent
    torch.manual_seed(0)
    usual = script.compute_loss(args, agent, batch, True)[1]["losses/actor_loss"]
    args.demos = "some"
    torch.manual_seed(0)
    _, figures = script.compute_loss(args, agent, batch, True)

    distances = []
    for obs, shown in zip(batch.obs[-20:, None], batch.action[-20:, None], strict=True):
        own = agent.actor(obs)[:, :2].tanh()
        shown_q, own_q = (one_critic(agent.critics, 0, obs, action) for action in (shown, own))
        distances += [((own - shown) ** 2).sum()] if shown_q > own_q or not q_filter else []
    assert 0 < len(distances) < 20 or not q_filter
    expected, loss = 0.3 * usual + 2 * sum(distances) / 20, figures["losses/actor_loss"]
    assert figures["losses/q_filter_share"] == pytest.approx(len(distances) / 20)
    torch.testing.assert_close(loss, expected)
    wanted = torch.autograd.grad(expected, agent.actor[0].weight)
    loss.backward()
    torch.testing.assert_close(agent.actor[0].weight.grad, wanted[0])
    assert all(parameter.grad is None for parameter in agent.critics.parameters())


@over(OFF_POLICY)
def test_when_none_passes_the_filter_the_loss_is_zero(script):
    learner, batch = new_learner(script, "--demos some")
    learner.agent.critics[-1].weight.data.zero_()
    _, figures = script.compute_loss(learner.args, learner.agent, batch, True)
    assert figures["losses/bc_loss"] == figures["losses/q_filter_share"] == 0


@over(OFF_POLICY)
def test_the_weights_do_nothing_without_demonstrations(script):
    train(script)
    train(script, "--rl_weight 0 --bc_weight 5 --run_dir other")
    assert weights("run") == weights("other")


@over(OFF_POLICY)
def test_cloning_alone_learns_to_aim(script):
    record("Aim", lambda obs: np.float32([obs[0] / 2, 1]), count=8)
    text = "--env_id toy_envs:Aim-v0 --demos mine-v0 --rl_weight 0 --no_q_filter --actor_lr 0.03"
    assert train(script, f"{text} --updates_per_step 1 --eval_episodes 8")["eval_return"] > -0.1


@over(OFF_POLICY)
def test_goals_from_demos_last_an_episode_are_judged_anew_and_resume_exactly(script):
    _, episodes = record("Bits")
    text = f"{BITS} --goals_from_demos --num_envs 1 --demo_batch_size 4"
    train_until(script, 101, text)
    train(script, f"{text} --resume")
    train(script, f"{text} --run_dir whole")
    assert weights("run") == weights("whole") and curves("run") == curves("whole")
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    last = {tuple(episode.observations[-1]["achieved_goal"]) for episode in episodes}
    assert {tuple(goal) for goal in rows[:, :4].tolist()} == last and len(last) > 1
    assert torch.equal(rows[:, :4], rows[:, 9:13])
    reached = (rows[:, 9:13] == rows[:, 14:18]).all(1).float()
    assert torch.equal(rows[:, -3:-1], torch.stack([reached - 1, reached], 1)) and reached.any()
    assert (rows[reached == 1, -1] == 0).all()  # the episode ended there


def cut_file(folder):
    file = folder / "data/main_data.hdf5"
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def drop_spaces(folder):
    about = json.loads((folder / "data/metadata.json").read_text())
    del about["action_space"]
    (folder / "data/metadata.json").write_text(json.dumps(about))


@over(OFF_POLICY)
@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: None, "neither the id nor the folder"),
        (lambda: record("Counter", count=0), "is empty"),
        (lambda: record("Aim"), "observations of size 1, and toy_envs:Counter-v0 of 3"),
        (lambda: record("Counter", bound=1), "has the actions Box(-1.0, 1.0"),
        (lambda: cut_file(record("Counter")[0]), "cut off or damaged"),
        (lambda: drop_spaces(record("Counter")[0]), "cut off or damaged"),
        (lambda: record("Counter", spoil=lambda e: e.actions[0].fill(9)), "actions far outside"),
        (lambda: record("Counter", reward=np.nan), "episode 0 is cut off or not finite"),
        (lambda: record("Counter", spoil=lambda e: e.observations.pop()), "one more observation"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_by_name(script, make, said):
    make()
    line = refusal(script, flags(script, "--demos mine-v0"))
    assert said in line and "--demos mine-v0" in line and os.listdir() == []


def test_a_played_policy_is_a_demonstration():
    train(sac, "--env_id toy_envs:Bits-v0 --her future")
    play.play(["run", "--record", "mine-v0"])
    train(sac, f"{BITS} --run_dir second")
    assert 0 < max(values("losses/q_filter_share", "second")) <= 1


def manual_example(index):
    text = (ROOT / "docs/goals_and_demos.md").read_text()
    return text.split("```python\n")[1 + index].split("```")[0]


def test_the_manual_gives_a_flat_env_goals(monkeypatch):
    Path("my_goals.py").write_text(manual_example(0))
    monkeypatch.syspath_prepend(os.getcwd())
    train(sac, "--env_id my_goals:GoalPendulum-v0 --her future --total_time_steps 800")
    assert len(values("eval/success_rate")) == 1
    args, _ = new_agent(sac, "--env_id my_goals:GoalPendulum-v0 --her future --her_ratio 1")
    buffer = sac.HindsightBuffer(args, sac.Env(args), CPU)
    buffer.rows = torch.empty(800, buffer.rows.shape[1])
    buffer.load_state_dict(read("run/checkpoint.pt")["buffer"])
    shares = []
    for rows in buffer.rows[:, :-1], buffer.sample(800):  # as played, and relabelled
        batch = buffer.unpack(rows, lambda obs: obs)
        pendulum, achieved, desired = batch.next_obs.split([3, 2, 2], 1)
        reached = (achieved - desired).norm(dim=1) <= 0.2
        assert achieved.equal(pendulum[:, :2]) and batch.reward.equal(reached.float() - 1)
        shares.append(reached.float().mean())
    assert buffer.rows[:, 5].min() > np.cos(0.2) and shares[1] > shares[0] + 0.05


def test_the_manual_turns_arrays_into_a_dataset():
    rng, ended = np.random.default_rng(0), np.arange(7) % 4 == 3
    arrays = {"obs": rng.random((7, 3)), "next_obs": rng.random((7, 3)), "truncated": ended}
    arrays |= {
        "actions": rng.random((7, 1)),
        "rewards": np.arange(7.0),
        "terminated": ended & False,
    }
    with warnings.catch_warnings(action="ignore"):
        exec(manual_example(1), dict(arrays))
    assert minari.load_dataset("pendulum/mine-v0").total_episodes == 2
    rows = load(sac, "--env_id Pendulum-v1 --demos pendulum/mine-v0")[-1].rows.numpy()
    assert rows[:, :3] == pytest.approx(arrays["obs"]) and rows[:, 7].tolist() == [*range(7)]
    assert rows[[3, 6], 3:6] == pytest.approx(arrays["next_obs"][[3, 6]])


@over(OFF_POLICY)
def test_a_dataset_of_another_registered_task_is_refused(script, forget_modules):
    env = gym.make("Walker2d-v5", max_episode_steps=3)
    dataset.write_dataset(
        "mine-v0", env, [play.play_episode(env, lambda _: np.zeros(6), 0, None)], ""
    )
    said = refusal(script, flags(script, "--env_id HalfCheetah-v5 --demos mine-v0"))
    assert "was recorded on Walker2d-v5" in said
    Path("mine.py").write_text(
        "import gymnasium as g\ng.register('Mine-v0', lambda: g.make('Walker2d-v5'))"
    )
    for task in "Walker2d-v4", "mine:Mine-v0":
        assert len(load(script, f"--env_id {task} --demos mine-v0")[-1]) == 3


@over(OFF_POLICY)
def test_the_hash_covers_the_dataset(script):
    folder, _ = record("Counter")
    before = script.run_folder(settings(script, "--demos mine-v0"))
    shutil.rmtree(folder)
    record("Counter", reward=9.0)
    assert script.run_folder(settings(script, "--demos mine-v0")) != before


@over(OFF_POLICY)
def test_demonstrations_leave_the_normaliser_of_init_from_alone(script, monkeypatch):
    record("Bits")
    train(script, "--env_id toy_envs:Bits-v0 --her future --run_dir first")
    monkeypatch.setattr(script.Run, "continues", lambda *_: 1 / 0)  # which saves, at step 0
    with pytest.raises(ZeroDivisionError):
        train(script, f"{BITS} --init_from first")
    assert weights("run") == weights("first")


@over(OFF_POLICY)
@pytest.mark.parametrize("missing", ["minari", "h5py"])
def test_the_advice_installs_all_that_reads_a_dataset(script, missing, monkeypatch):
    record("Counter")
    monkeypatch.delitem(sys.modules, "minari.dataset._storages.hdf5_storage")
    monkeypatch.setitem(sys.modules, missing, None)
    assert 'pip install "minari[hdf5]" pillow' in refusal(script, flags(script, "--demos mine-v0"))
