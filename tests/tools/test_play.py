"""rl-play and runtools.policy."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as imageio
import minari
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageSequence

import toy_envs
from helpers import ROOT, SCRIPTS, ars, over, ppo, read, refusal, sac, spo, td3, train
from runtools import play, policy

AIM = "--env_id toy_envs:Aim-v0"
POLICIES = [
    *[(script, "--env_id Hopper-v5 --norm_obs", {}) for script in SCRIPTS],
    (spo, "--env_id toy_envs:Nested-v0 --activation elu", {}),
    (ppo, "--env_id Pendulum-v1 --tanh_mean --activation silu", {}),
    (ppo, "--env_id CartPole-v1", {}),
    (ppo, AIM, {"actions": "multi"}),
    (ppo, AIM, {"actions": "binary"}),
    (ppo, AIM, {"actions": "tuple"}),
    (ppo, f"{AIM} --stochastic_eval --eval_episodes 9", {"actions": "dict"}),
    (ars, "--env_id Hopper-v5 --num_experts 3", {"max_episode_steps": 20}),
]


@pytest.mark.parametrize(("script", "text", "env_kwargs"), POLICIES)
def test_it_plays_the_runs_evaluation_and_exports_it(script, text, env_kwargs, capsys):
    result = train(script, text, **env_kwargs)
    capsys.readouterr()
    play.play(["run", "--json", "--export", "policy.onnx"])
    printed = json.loads(capsys.readouterr().out)
    assert printed["mean_return"] == result["eval_return"]
    assert printed["std_return"] == result["eval_std"]
    assert len(printed["returns"]) == read("run/config.json")["args"]["eval_episodes"]
    assert onnxruntime.InferenceSession("policy.onnx").get_inputs()[0].shape[0] == "batch"


def test_onnx_holds_the_normaliser_and_the_bounds():
    train(sac, "--norm_obs")
    play.play(["run", "--export", "policy.onnx"])
    obs = 30 * np.random.default_rng(0).standard_normal((20, 3), np.float32)
    (actions,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": obs})
    assert np.allclose(actions, [policy.load("run")(row) for row in obs], atol=1e-4)


def test_load_gives_a_callable_also_for_nested_observations():
    train(spo, "--env_id toy_envs:Nested-v0")
    act = policy.load("run/policy.pt")
    assert np.array_equal(act({"a": (np.float32([[4, 5]]),), "z": 1}), act([0, 1, 4, 5]))


@over([spo, sac])
def test_sampling_is_that_of_training(script):
    train(script, "--env_id Pendulum-v1")
    args = script.Args(**read("run/config.json")["args"])
    agent = script.Agent(args, env := script.Env(args))
    agent.load_state_dict(read("run/policy.pt")["agent"])
    obs, noise = np.float32([1, 0, 3]), torch.randn(1, generator=torch.Generator().manual_seed(4))
    expected = script.to_env_action(
        env.action_space, script.act_in_torch(agent, obs[None], noise[None].numpy())
    )
    assert policy.load("run")(obs, torch.Generator().manual_seed(4)) == pytest.approx(expected)
    assert play.play(["run", "--stochastic"]) != play.play(["run"])


def test_a_changed_task_and_the_best_policy():
    train(spo, reward=2)
    assert play.play(["run", "--env-kwargs", '{"length": 3}', "--episodes", "1e0"])["returns"] == [
        6
    ]
    assert play.play(["run", "--env_id", "toy_envs:toys/Counter-v0"])["success_rate"] == 1
    os.remove("run/policy.pt")
    assert play.play(["run", "--best"])["mean_return"] == 10


def test_a_recording_has_final_observations(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    train(spo, "--env_id Pendulum-v1", max_episode_steps=7)
    returns = play.play(["run", "--record", "pendulum/mine-v0"])["returns"]
    env = gym.make("Pendulum-v1")
    for seed, episode in enumerate(minari.load_dataset("pendulum/mine-v0")):
        replayed = [env.reset(seed=seed)[0], *(env.step(action)[0] for action in episode.actions)]
        assert np.array_equal(episode.observations, replayed) and len(replayed) == 8
        assert episode.truncations.tolist() == [False] * 6 + [True]
        assert episode.rewards.sum() == pytest.approx(returns.pop(0))
    assert not returns
    assert "already exists" in refusal(play, ["run", "--record", "pendulum/mine-v0"])


def test_video_without_a_display():
    name, more = (
        "film.MP4",
        "--use_script --export policy.onnx",
    )  # whose exporter clashes with OSMesa
    train(spo, "--env_id Hopper-v5", max_episode_steps=10)
    words = ["run", "--video", name, "--video_height", "64", "--episodes", "1", *more.split()]
    variables = {key: os.environ[key] for key in os.environ.keys() - {"DISPLAY", "MUJOCO_GL"}}
    command = [sys.executable, "-m", "runtools.play", *words]
    done = subprocess.run(command, env=variables | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    if b"apt install libosmesa6" in done.stderr and "CI" not in os.environ:
        pytest.skip("needs EGL or OSMesa")
    assert done.returncode == 0, done.stderr
    frames = imageio.imread(name)
    assert frames.shape[:3] == (2, 64, 64) and frames.std() > 10
    assert Path("policy.onnx").exists()


@pytest.mark.parametrize("rate", [4, 15, 30, 67, 125])  # Humanoid has 67 steps a second
def test_a_gif_plays_in_real_time(rate):
    draw = np.random.default_rng(0).integers
    env = gym.make("Pendulum-v1")
    env.metadata = {"render_fps": rate}
    env.render = lambda: draw(256, size=(16, 16, 3), dtype=np.uint8)
    film = play.video.Video(Path("film.gif"), env, seconds=4, height=16)
    for _ in range(5 * rate):
        film.step()
    film.close()
    with Image.open("film.gif") as gif:
        milliseconds = sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif))
    assert milliseconds == pytest.approx(4000, abs=70)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("nowhere", "nowhere does not exist"),
        ("run/checkpoint.pt", "not a policy file"),
        ("run/config.json", "not a policy file"),
        ("run/policy.pt --best", "--best needs a run folder"),
        ("run --stochastic", "td3 has no distribution"),
        ("run --env_id Hopper-v5", "takes 3 numbers, and this env gives 11"),
        ("run --env_id Pendulum-v1", "actions are not in this env's"),
        ("run --env_id Hoper-v5", "did you mean Hopper-v5?"),
        ("run --env_kwargs {", "--env_kwargs"),
        ("run --episodes 0", "--episodes: must be a whole number"),
        ("run --video film.avi", "must end in .mp4 or .gif"),
        ("run --export no/policy.onnx", "does not exist"),
        ("run --record ../a!b", "is not an id"),
    ],
)
def test_mistakes(typed, said):
    train(td3)
    assert said in refusal(play, typed.split())
    assert os.listdir() == ["run"]


def test_a_missing_extra_is_named(monkeypatch):
    train(td3)
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in refusal(play, ["run", "--export", "policy.onnx"])


@pytest.mark.parametrize("method", ["PPO", "A2C", "SAC", "TD3"])
def test_a_stable_baselines_agent_acts_the_same_and_can_be_fine_tuned(method):
    import stable_baselines3 as sb3
    from stable_baselines3.common import env_util, vec_env

    envs = vec_env.VecNormalize(env_util.make_vec_env("Pendulum-v1"), clip_obs=2)
    envs.obs_rms.update(np.random.default_rng(0).normal(1, 3, (50, 3)))
    model = getattr(sb3, method)(
        "MlpPolicy", envs, policy_kwargs={"net_arch": [8, 8]}, device="cpu"
    )
    for parameter in model.policy.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    act = policy.load(policy.from_sb3(model, envs))
    for obs in 5 * np.random.default_rng(1).standard_normal((20, 3), np.float32):
        expected, _ = model.predict(envs.normalize_obs(obs), deterministic=True)
        assert act(obs) == pytest.approx(expected, abs=1e-5)
    train(ars, "--env_id Pendulum-v1 --init_from policy.pt")
    start = read("run/checkpoint.pt")["progress"]["evaluations"][0][1]
    assert start == play.play(["policy.pt", "--episodes", "2"])["mean_return"]
    before = Path("policy.pt").read_bytes()
    with pytest.raises(FileExistsError):
        policy.from_sb3(model, envs)
    assert Path("policy.pt").read_bytes() == before


def test_from_sb3_keeps_the_task_and_names_a_wrapper_that_it_cannot_keep():
    from stable_baselines3 import PPO
    from stable_baselines3.common import vec_env

    env = gym.make("Pendulum-v1", g=2, max_episode_steps=9, render_mode="rgb_array")
    model = PPO("MlpPolicy", env, device="cpu")
    obs, expected = env.reset(seed=0)[0], 0
    for _ in range(9):
        obs, reward, *_ = env.step(model.predict(obs, deterministic=True)[0])
        expected += reward
    assert policy.load(policy.from_sb3(model)).env_kwargs == {"g": 2, "max_episode_steps": 9}
    assert play.play(["policy.pt", "--episodes", "1"])["mean_return"] == pytest.approx(expected)
    stacked = vec_env.VecFrameStack(vec_env.DummyVecEnv([lambda: env]), 2)
    for wrapped in gym.wrappers.RescaleAction(env, *np.float32([-1, 1])), stacked:
        with pytest.raises(policy.ToolError, match=f"the wrapper {type(wrapped).__name__}:"):
            policy.from_sb3(PPO("MlpPolicy", wrapped, device="cpu"), path="other.pt")


@pytest.mark.parametrize(
    ("kind", "task"), [("Linear", "Pendulum-v1"), ("Mlp", "Pendulum-v1"), ("Linear", "CartPole-v1")]
)
def test_sb3_contribs_ars_converts(kind, task):
    from sb3_contrib import ARS

    model = ARS(f"{kind}Policy", task, zero_policy=False, device="cpu", seed=0)
    act = policy.load(policy.from_sb3(model))
    for obs in 5 * np.random.default_rng(1).standard_normal((20, act.obs_size), np.float32):
        assert act(obs) == pytest.approx(model.predict(obs, deterministic=True)[0], abs=1e-5)


def test_a_policy_file_that_lacks_a_part_is_refused():
    train(SCRIPTS[0])
    content = read("run/policy.pt")
    del content["heads"][0]["key"]
    torch.save(content, "run/policy.pt")
    with pytest.raises(policy.ToolError, match="damaged or not a policy file"):
        policy.load("run")


@pytest.mark.parametrize(
    ("env_id", "options", "camera"),
    [("Hopper-v5", {}, 0), ("Hopper-v5", {"camera_id": -1}, -1), ("Reacher-v5", {}, -1)],
)
def test_the_camera_follows_the_robot_unless_another_is_chosen(env_id, options, camera):
    env = gym.make(env_id, **options)
    play.video.follow_the_robot(env)
    assert env.unwrapped.mujoco_renderer.camera_id == camera


def test_a_policy_takes_a_batch():
    train(spo)
    act, obs = policy.load("run"), np.random.default_rng(0).normal(size=(3, 3))
    expected = np.array([act(row) for row in obs])
    assert np.array_equal(act(obs), expected) and np.array_equal(act(obs.tolist()), expected)
    assert np.array_equal(act.batch(obs[:1]), expected[:1]) and act(obs[:1]).shape == (2,)


@pytest.mark.parametrize(("task", "options"), [("Dot", {}), ("Aim", {"actions": "dict"})])
def test_a_policy_drives_a_vector_env(task, options):
    train(ppo, f"--env_id toy_envs:{task}-v0", **options)
    envs = gym.make_vec(f"toy_envs:{task}-v0", 3, disable_env_checker=True, **options)
    obs, _ = envs.reset(seed=0)
    assert envs.action_space.contains(policy.load("run")(obs))


def test_the_best_policy_is_scored_on_other_episodes_than_chose_it():
    result = train(spo, "--env_id toy_envs:Drift-v0")
    chosen_by = play.play(["run", "--best", "--seed", "0"])
    assert chosen_by["mean_return"] == result["eval_return"]
    for words in ["run", "--best"], ["run/best_policy.pt"]:
        assert not set(play.play(words)["returns"]) & set(chosen_by["returns"])


def test_json_is_all_that_stdout_holds_and_has_the_logged_keys(capfd):
    train(spo, "--env_id toy_envs:Wage-v0 --log_info is_success")
    capfd.readouterr()
    play.play(["run", "--json", "--env_kwargs", '{"loud": true}'])
    ctypes.CDLL(None).fflush(None)
    printed = capfd.readouterr()
    assert json.loads(printed.out)["is_success"] == 1
    assert "from C" in printed.err and "from Python" in printed.err


@pytest.mark.parametrize("divides", [True, False])
def test_from_sb3_scales_an_image_as_it_does(divides):
    from stable_baselines3 import PPO

    env = toy_envs.Counter()
    env.observation_space = gym.spaces.Box(0, 255, (1, 4, 4), np.uint8, seed=0)
    env.action_space = gym.spaces.Box(-9, 9, (2,))
    model = PPO("MlpPolicy", env, policy_kwargs={"normalize_images": divides}, device="cpu")
    act, obs = policy.load(policy.from_sb3(model)), env.observation_space.sample()
    assert act(obs) == pytest.approx(model.predict(obs, deterministic=True)[0], abs=1e-6)
