"""A policy meets only the inputs and the model that it learned on."""

import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import toy_envs
from helpers import (
    FAMILIES,
    SCRIPTS,
    ars,
    flags,
    launch,
    over,
    ppo,
    read,
    refusal,
    settings,
    spo,
    table,
    train,
    train_until,
)
from runtools import play, policy, report

ROBOT = "--env_id faulty_batches:Robot-v0"
TURNED = {"order": ["command", "wind"]}
pytestmark = pytest.mark.usefixtures("forget_modules")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("words", [[], ["--use_script"], ["--export", "a.onnx"]])
def test_rl_play_refuses_inputs_in_another_order(nested, words):
    train(ppo, ROBOT, nested=nested)
    said = refusal(play, ["run", "--env_kwargs", json.dumps(TURNED), *words])
    assert "has learned on the inputs" in said and "wind" in said and os.listdir() == ["run"]


def test_so_it_does_for_an_older_file_and_in_python(monkeypatch):
    train(ppo, ROBOT)
    act, content = policy.load("run"), read("run/policy.pt")
    act.env_kwargs = TURNED  # as after an edit of the env
    with pytest.raises(policy.ToolError, match="has learned on"):
        act({"wind": [0.0], "command": [1.0]})
    del content["input_names"]
    ppo.write(Path("old.pt"), content)
    assert "has learned on" in refusal(play, ["old.pt", "--env_kwargs", json.dumps(TURNED)])


def test_the_entries_of_actor_obs_are_found_by_name():
    result = train(ppo, f"{ROBOT} --actor_obs command wind")
    played = play.play(["run", "--env_kwargs", json.dumps(TURNED)])
    assert played["mean_return"] == result["eval_return"]
    words = flags(ars, f"{ROBOT} --init_from run")
    assert "trained with --actor_obs" in refusal(ars, words)


@over(SCRIPTS)
def test_init_from_and_a_resume_refuse_inputs_in_another_order(script, monkeypatch):
    train_until(script, 128, ROBOT)
    words = flags(script, f"{ROBOT} --init_from run", **TURNED)
    assert "has learned on the inputs" in refusal(script, words) and os.listdir() == ["run"]
    monkeypatch.setattr(gym.spec("Robot-v0"), "kwargs", TURNED)
    assert "has learned on" in refusal(script, flags(script, f"{ROBOT} --resume --run_dir run"))


SPACES = [
    spaces.MultiDiscrete([3, 4], start=[1, -2]),
    spaces.MultiDiscrete([[2, 2], [2, 3]]),
    spaces.Discrete(3),
    spaces.MultiBinary([2, 2]),
    spaces.Box(0, 9, (2, 1), np.int32),
    spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])]),
    spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Dict(c=spaces.Discrete(2))),
    spaces.Text(3, min_length=1, charset="ab"),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_space_that_trains_plays_and_exports(space):
    class Dials(toy_envs.Drift):
        observation_space = space

        def reset(self, seed=None, options=None):
            space.seed(seed)
            return space.sample(), {}

        def step(self, action):
            return space.sample(), float(action[0]), False, False, {}

    gym.register("Mine-v0", Dials, max_episode_steps=5)
    result = train(ppo, "--env_id Mine-v0")
    assert play.play(["run", "--export", "a.onnx"])["mean_return"] == result["eval_return"]
    obs = space.sample()
    flat = {"observation": spaces.flatten(space, obs)[None].astype(np.float32)}
    (exported,) = onnxruntime.InferenceSession("a.onnx").run(None, flat)
    assert exported[0] == pytest.approx(policy.load("run")(obs), abs=1e-5)


CART = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1"/>
</body></worldbody><actuator><motor joint="x" gear="5" ctrlrange="-1 1"/></actuator></mujoco>"""
TASK = """
import gymnasium as gym, mujoco, numpy as np
class Park(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    def __init__(self):
        self.model = mujoco.MjModel.from_xml_path("cart" + ".xml")
    def reset(self, seed=None, options=None):
        return np.zeros(1), {}
    def step(self, action):
        return np.zeros(1), self.model.actuator_gear[0, 0], False, False, {}
gym.register("Park-v0", Park, max_episode_steps=4)
"""
PARK = "--env_id cart:Park-v0"


@pytest.fixture
def edit_the_model():
    Path("cart.py").write_text(TASK)
    Path("cart.xml").write_text(CART)
    stronger = CART.replace('"5"', '"50"')
    return lambda text=stronger: Path("cart.xml").write_text(text)


@over(FAMILIES)
@pytest.mark.parametrize("edit", [[], ["<mujoco"]], ids=["whole", "half"])
def test_a_model_that_only_code_names_cannot_change_under_a_run(
    script, edit, edit_the_model, monkeypatch
):
    def say(message):  # the opening line
        edit_the_model(*edit)

    monkeypatch.setattr(script, "say", lambda text: text.startswith("Training on") and say(text))
    workers = "--num_workers 2" * hasattr(script, "Workers")
    result = train(script, f"{PARK} --eval_every 64 {workers}")
    assert result["train_return"] == result["eval_return"] == 20


def test_a_model_that_changes_while_a_run_starts_is_refused(edit_the_model, monkeypatch):
    monkeypatch.setattr(spo, "load_initial_weights", lambda *_: edit_the_model())
    assert "changed while the run started" in refusal(spo, flags(spo, PARK))
    assert not Path("runs").exists()


def test_an_edited_model_is_another_experiment_and_another_task(edit_the_model):
    first = launch(spo.__file__, flags(spo, PARK))
    assert first.communicate(timeout=180) and first.returncode == 0
    spo.train(settings(spo, f"{PARK} --seed 2"))
    edit_the_model()
    assert spo.train(settings(spo, f"{PARK} --resume"))["eval_return"] == 200
    report.report(["runs"])
    assert sorted((row["Seeds"], row["Evaluation return"]) for row in table()) == [
        ("1", "200.0"),
        ("2", "20.0"),
    ]
    assert len({row["Task"] for row in table()}) == 2


def test_an_env_that_draws_its_model_keeps_its_folder(edit_the_model):
    drawn = '".xml")\n        self.model.body_mass[1] = np.random.rand()'
    Path("cart.py").write_text(TASK.replace('".xml")', drawn))
    assert spo.run_folder(settings(spo, PARK)) == spo.run_folder(settings(spo, PARK))
