"""mjlab and MuJoCo Playground, which are too heavy for `make test`. It takes some minutes.

pip install ".[mjlab,playground,plots,video,onnx]" "mujoco-mjx<3.12" pytest hypothesis psutil
python -m pytest tests/tools/check_heavy_sims.py

Playground clones its robots' assets from GitHub when one is first made. Its PushCube fails on
JAX 0.10, so Aloha stands for manipulation.
"""

import copy
import json
import multiprocessing
import re
import shlex
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import gymnasium as gym
import jax
import numpy as np
import onnx
import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv, mdp
from mjlab.managers.curriculum_manager import CurriculumTermCfg
from mjlab.managers.reward_manager import RewardTermCfg
from mjlab.managers.termination_manager import TerminationTermCfg
from mjlab.rl import RslRlVecEnvWrapper
from mjlab.tasks import registry as mjlab_tasks
from mujoco_playground import registry as playground_tasks
from mujoco_playground import wrapper

from helpers import ROOT, ppo, train, train_until, values
from runtools import play
from runtools.sims import mjlab, playground
from simulator_checks import check_seeds_and_final_observations, check_spread_limits

MANUAL = (ROOT / "docs/batched.md").read_text()
LIMITS = {
    "mjlab/Mjlab-Cartpole-Balance": "max_episode_steps",
    "playground/CartpoleBalance": "episode_length",
}


@pytest.mark.parametrize(("task", "limit"), LIMITS.items())
def test_seeds_reach_the_simulator_and_final_observations_are_true(task, limit):
    check_seeds_and_final_observations(task, limit)


@pytest.mark.parametrize(("task", "limit"), LIMITS.items())
def test_a_training_batch_has_its_first_time_limits_spread(task, limit):
    check_spread_limits(task, limit)


@pytest.mark.parametrize("simulator", ["mjlab", "playground"])
def test_the_manuals_cartpole_learns_plays_and_exports(simulator):
    command, stated = re.search(rf"`rl-ppo (.*sims:{simulator}/.*?)` \| ([\d.]+)", MANUAL).groups()
    words = [*shlex.split(command), *"--run_dir run --torch_threads 1 --num_workers 0".split()]
    result = ppo.train(ppo.parse_args(words))
    assert result["eval_return"] > 0.9 * float(stated)
    played = play.play(["run", "--export", "policy.onnx"])
    assert played["mean_return"] == pytest.approx(result["eval_return"], rel=1e-3)


def random_actions(steps, env):
    return np.random.default_rng(0).uniform(-1, 1, (steps, *env.action_space.shape)).astype("f")


@pytest.mark.parametrize("task", ["Mjlab-Velocity-Flat-Unitree-Go1", "Mjlab-Lift-Cube-Yam"])
def test_mjlab_steps_as_in_its_own_training_wrapper(task):
    ours = gym.make_vec(f"runtools.sims:mjlab/{task}", 2, episode_length_s=0.11)
    ours.reset(seed=7)
    config = mjlab_tasks.load_env_cfg(task)
    config.scene.num_envs, config.seed, config.episode_length_s = 2, 7, 0.11
    theirs = RslRlVecEnvWrapper(
        ManagerBasedRlEnv(config, "cpu"), mjlab_tasks.load_rl_cfg(task).clip_actions
    )
    ends = 0
    for actions in torch.tensor(random_actions(14, ours)):
        _, rewards, terminated, truncated, _ = ours.step(actions)
        _, their_rewards, their_ends, extras = theirs.step(actions)
        if not ends:  # the final observation draws noise, so the next starts are other draws
            torch.testing.assert_close(rewards, their_rewards)
        assert (terminated | truncated).tolist() == their_ends.bool().tolist()
        assert truncated.tolist() == extras["time_outs"].tolist()
        assert ours.simulator.sim.data.time[:].tolist() == theirs.env.sim.data.time[:].tolist()
        ends += int(truncated.any())
    assert ends == 2


@pytest.mark.parametrize(
    ("task", "randomises"), [("Go1JoystickFlatTerrain", True), ("AlohaSinglePegInsertion", False)]
)
def test_playground_steps_as_in_its_own_training_wrapper(task, randomises):
    """In a new process, since MJX's Warp keeps the kernels of the first model that it has met."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(compare_with_playground, task, randomises).result()


def compare_with_playground(task, randomises):
    config = playground_tasks.get_default_config(task)
    repeat, length = config.action_repeat, 3 * config.action_repeat
    options = {"episode_length": length, "domain_randomization": randomises}
    ours = gym.make_vec(f"runtools.sims:playground/{task}", 2, **options)
    ours.reset(seed=7)
    bodies = jax.random.split(jax.random.PRNGKey(8), 2)
    randomise = (
        partial(playground_tasks.get_domain_randomizer(task), rng=bodies) if randomises else None
    )
    theirs = wrapper.wrap_for_brax_training(playground_tasks.load(task), length, repeat, randomise)
    state, step = (
        jax.jit(theirs.reset)(jax.random.split(jax.random.PRNGKey(7), 2)),
        jax.jit(theirs.step),
    )
    for number, actions in enumerate(random_actions(7, ours), 1):
        _, rewards, terminated, truncated, _ = ours.step(torch.tensor(actions))
        state = step(state, actions)
        assert rewards.numpy() == pytest.approx(np.array(state.reward), abs=1e-5)
        assert (terminated | truncated).tolist() == (state.done > 0).tolist()
        seconds = number % 3 / ours.metadata["render_fps"]
        assert (
            ours.state.data.time.tolist()
            == state.data.time.tolist()
            == pytest.approx([seconds] * 2)
        )
    assert {"action_scale", "actuator_names"} <= ours.describe_robot().keys()


def test_a_brief_success_counts_until_its_episode_ends_and_a_curriculum_goes_on(monkeypatch):
    class Brief(wrapper.Wrapper):
        def reset(self, rng):
            state = self.env.reset(rng)
            state.metrics["success"], state.info["level"] = state.reward, state.reward
            return state

        def step(self, state, action):
            state.info["level"] += 1
            state.metrics["success"] = (state.info["level"] == 2).astype(float)
            return self.env.step(state, action)

    load = playground_tasks.load
    monkeypatch.setattr(playground_tasks, "load", lambda *given: Brief(load(*given)))
    env = playground.Playground("CartpoleBalance", 1, episode_length=4, impl="jax")
    env.reset(seed=0)
    told = [env.step(torch.zeros(1, 1))[4]["is_success"].item() for _ in range(8)]
    assert told == [False, True, True, True] + [False] * 4 and env.state.info["level"] == 8


CARTPOLE = "--env_id runtools.sims:mjlab/Mjlab-Cartpole-Balance --num_steps 10"


@pytest.fixture
def cartpole(monkeypatch):
    """Its config, which pays 1 a step for five steps."""
    config = mjlab_tasks.load_env_cfg("Mjlab-Cartpole-Balance")
    config.rewards = {"one": RewardTermCfg(func=lambda env: torch.ones(env.num_envs), weight=1.0)}
    config.scale_rewards_by_dt = False
    config.episode_length_s = 4.5 * config.sim.mujoco.timestep * config.decimation
    monkeypatch.setattr(mjlab_tasks, "load_env_cfg", lambda _: copy.deepcopy(config))
    return config


def test_mjlabs_curriculum_holds_in_a_resume_an_evaluation_and_rl_play(cartpole):
    stages = [{"step": 0, "weight": 1.0}, {"step": 20, "weight": 3.0}]
    params = {"reward_name": "one", "stages": stages}
    cartpole.curriculum = {"pay": CurriculumTermCfg(func=mdp.reward_curriculum, params=params)}
    text = f"{CARTPOLE} --total_time_steps 200 --log_info Episode_Termination/time_out"
    train_until(ppo, 120, text, spread_limits=False)
    result = train(ppo, f"{text} --resume", spread_limits=False)
    assert result["eval_return"] == play.play(["run"])["mean_return"] == 15
    assert values("charts/episodic_return") == [5] * 16 + [15] * 24
    assert set(values("info/Episode_Termination/time_out")) == {4}


def test_an_env_of_mjlab_that_goes_to_nan_is_reset(cartpole):
    def poison(env):
        if env.common_step_counter == 13 and env.num_envs > 3:
            env.sim.data.qvel[3, 0] = float("nan")
        return torch.zeros(env.num_envs, dtype=torch.bool)

    cartpole.terminations["poison"] = TerminationTermCfg(func=poison)
    cartpole.terminations["nan"] = TerminationTermCfg(func=mdp.nan_detection)
    assert train(ppo, f"{CARTPOLE} --total_time_steps 120")["eval_return"] == 5
    assert values("charts/episodes_ended_by_nan") == [1]


def test_rough_ground_follows_the_seed_and_any_field_can_be_set():
    size = {"scene.terrain.terrain_generator": {"num_rows": 2, "num_cols": 2, "curriculum": False}}
    env, grounds = mjlab.Mjlab("Mjlab-Velocity-Rough-Unitree-Go1", 1, **size), []
    for seed in 1, 1, 2:
        env.reset(seed=seed)
        grounds.append(env.simulator.sim.mj_model.geom_size.tolist())
    assert grounds[0] == grounds[1] != grounds[2]
    with pytest.raises(TypeError, match="unexpected keyword motoin"):
        mjlab.Mjlab("Mjlab-Tracking-Flat-Unitree-G1", 1, commands={"motoin": {}})


def test_a_tracking_task_takes_its_motion_file():
    sizes = {"joint_pos": [29], "joint_vel": [29], "body_quat_w": [30, 4]}
    sizes |= {f"body_{name}_w": [30, 3] for name in ("pos", "lin_vel", "ang_vel")}
    motion = {name: np.zeros((9, *size), np.float32) for name, size in sizes.items()}
    motion["body_quat_w"][..., 0], motion["body_pos_w"][..., 2] = 1, 0.8
    np.savez("motion.npz", **motion)
    given = {"commands": {"motion": {"motion_file": "motion.npz"}}}
    env = gym.make_vec("runtools.sims:mjlab/Mjlab-Tracking-Flat-Unitree-G1", 1, **given)
    env.reset(seed=0)
    assert env.step(torch.zeros(1, 29))[1].isfinite().all() and env.describe_robot()["body_names"]


def test_an_export_says_what_a_robot_must_know():
    text = "--env_id runtools.sims:mjlab/Mjlab-Velocity-Flat-Unitree-Go1 --num_envs 2 --num_steps 4"
    train(ppo, f"{text} --total_time_steps 16", max_episode_steps=3)
    play.play(["run", "--export", "a.onnx"])
    about = {x.key: json.loads(x.value) for x in onnx.load("a.onnx").metadata_props}
    assert about["control_period"] == pytest.approx(0.02) and sum(about["observation_sizes"]) == 48
    assert len(about["joint_names"]) == len(about["default_joint_pos"]) == 12
    assert len(about["action_scale"]) == 12 and "base_ang_vel" in about["observation_names"]
