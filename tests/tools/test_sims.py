"""The adapter of EnvPool. The heavy simulators have check_heavy_sims.py."""

import json

import gymnasium as gym
import onnx
import pytest

from helpers import ppo, read, refusal, sac, spo, train
from runtools import play
from simulator_checks import check_seeds_and_final_observations, check_spread_limits


@pytest.mark.parametrize("task", ["HalfCheetah-v4", "CartpoleBalance-v1"])
def test_seeds_reach_envpool_and_final_observations_are_true(task):
    check_seeds_and_final_observations(f"envpool/{task}", "max_episode_steps")


def test_a_training_batch_of_envpool_has_its_first_time_limits_spread():
    check_spread_limits("envpool/HalfCheetah-v4", "max_episode_steps")


def test_envpools_cartpole_learns_and_plays():
    text = "--env_id runtools.sims:envpool/CartPole-v1 --num_envs 32 --learning_rate 0.01"
    result = train(ppo, f"{text} --total_time_steps 1.5e4 --hidden_sizes 32", max_episode_steps=100)
    assert result["eval_return"] == play.play(["run"])["mean_return"] == 100


def test_a_robots_actor_sees_only_its_state_and_its_export_names_its_joints():
    text = "--env_id runtools.sims:envpool/Go1JoystickFlatTerrain-v1 --num_envs 2"
    result = train(sac, f"{text} --total_time_steps 80 --eval_episodes 1", max_episode_steps=9)
    assert read("run/policy.pt")["networks"][0]["inputs"] == {"state": 48}
    assert play.play(["run", "--export", "a.onnx"])["mean_return"] == result["eval_return"]
    about = {x.key: json.loads(x.value) for x in onnx.load("a.onnx").metadata_props}
    assert about["joint_names"][2:4] == ["FR_calf_joint", "FL_hip_joint"]
    assert about["default_joint_pos"] == [0.1, 0.9, -1.8, -0.1, 0.9, -1.8] * 2
    assert about["joint_stiffness"] == [35] * 12 and about["joint_damping"] == [0.5] * 12
    assert about["action_scale"] == 0.5 and about["control_period"] == 0.02


def test_a_missing_simulator_is_named_and_a_broken_one_says_why(monkeypatch):
    from runtools import sims

    monkeypatch.setitem(sims.ADAPTERS, "absent", ("no_such_package", "Absent"))
    sims.register("absent")
    said = refusal(spo, ["--env_id", "runtools.sims:absent/Task-v0"])
    assert "installed the proper package for absent" in said
    monkeypatch.setitem(sims.ADAPTERS, "broken", ("numpy", "Broken"))
    with pytest.warns(match="numpy is installed, and cannot be imported"):
        sims.register("broken")


@pytest.mark.parametrize(
    ("task", "seconds"),
    [
        ("HalfCheetah-v4", 0.05),
        ("Hopper-v5", 0.008),
        ("CartpoleBalance-v1", 0.01),
        ("HumanoidCMUStand-v1", 0.02),
        ("WalkerWalk-v1", 0.025),
        ("Pendulum-v1", 1 / 30),
    ],
)
def test_envpools_films_have_the_speed_that_gymnasium_and_dm_control_give(task, seconds):
    env = gym.make_vec(f"runtools.sims:envpool/{task}", 1)
    assert 1 / env.metadata["render_fps"] == pytest.approx(seconds)
