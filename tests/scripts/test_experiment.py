"""A run is one experiment: what defines it is read once, and a change makes another."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import mujoco
import pytest

from helpers import (
    FAMILIES,
    SCRIPTS,
    assert_same_run,
    contents,
    over,
    ppo,
    read,
    sac,
    settings,
    spo,
    table,
    train,
    train_until,
    values,
)
from runtools import manage, play, report

MINE = """
import gymnasium as gym, toy_envs
import scale
gym.register("Mine-v0", lambda **options: toy_envs.Counter(reward=scale.REWARD))
"""
SLIDER = """
import gymnasium as gym, numpy as np
from gymnasium.envs.mujoco import MujocoEnv

class Slider(MujocoEnv):
    def __init__(self, xml_file, secrets=None, **options):
        self.metadata = {"render_modes": [], "render_fps": 50}
        super().__init__(xml_file, 1, gym.spaces.Box(-np.inf, np.inf, (2,)), **options)

    def reset_model(self):
        return self.state_vector()

    def step(self, action):
        self.do_simulation(np.ones(1), 1)
        return self.state_vector(), self.data.qpos[0], False, False, {}

gym.register("Mine-v0", Slider, max_episode_steps=8)
"""
ROBOT = {
    "mine.py": SLIDER,
    "scene.xml": '<mujoco><include file="robot/robot.xml"/></mujoco>',
    "robot/robot.xml": """<mujoco><option timestep="0.02"/><include file="motor.xml"/>
        <asset><mesh name="hull" file="robot/hull.obj"/></asset><worldbody><body>
        <joint name="x" type="slide" axis="1 0 0"/><geom type="mesh" mesh="hull" mass="1"/>
        </body></worldbody></mujoco>""",
    "robot/motor.xml": """<mujoco><actuator>
        <motor joint="x" gear="1" ctrlrange="-1 1"/></actuator></mujoco>""",
    "robot/hull.obj": "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
}
TASK = "--env_id mine:Mine-v0"
pytestmark = pytest.mark.usefixtures("forget_modules")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def change(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def rows():
    report.report(["runs"])
    return [(row["Method"], row["Seeds"], row["Steps"]) for row in table()]


@over(FAMILIES)
def test_a_run_that_goes_on_after_an_edit_is_not_averaged_with_its_seeds(script, monkeypatch):
    for seed in 1, 2:
        train(script, f"--seed {seed} --run_dir runs/{seed}", length=4)
    train_until(script, 128, "--seed 3 --run_dir runs/3", length=4)
    monkeypatch.setattr(script, "SCRIPT", script.SCRIPT + "# edited")
    train(script, "--seed 3 --run_dir runs/3 --resume", length=4)
    train(script, "--seed 4 --run_dir runs/4", length=4)
    found = rows()
    assert sorted(seeds for _, seeds, _ in found) == ["1", "1", "2"]
    assert sum("changed_at=128" in label for label, _, _ in found) == 1
    assert len(list(Path("runs/3").glob("script-*.py"))) == 2


@over(FAMILIES)
def test_training_further_keeps_the_result_that_was_reached(script):
    first, longer = settings(script, "--resume", length=4), "--resume --total_time_steps 512"
    result, folder = script.train(first), script.run_folder(first)
    script.train(replace(first, seed=2))
    finished = (folder / "policy.pt").read_bytes()
    train_until(script, 384, f"{longer} --run_dir {folder}", length=4)
    assert read(folder / "result.json") == result
    assert [row[1:] for row in rows()] == [("2", "256")]
    assert sorted(run.state for run in manage.find_runs([Path("runs")])) == ["finished", "stopped"]

    assert train(script, f"{longer} --run_dir {folder}", length=4)["steps"] == 512
    assert sorted(row[1:] for row in rows()) == [("1", "512"), ("2", "256")]
    assert max(float(row["Steps"]) for row in table("curves") if row["Seeds"] == "2") <= 256
    before = contents(folder)
    assert script.train(first) == result and contents(folder) == before
    assert (folder / "policies/step_256.pt").read_bytes() == finished


@over(FAMILIES)
def test_a_model_that_is_edited_during_a_run_changes_nothing(script, monkeypatch):
    def editing(*arguments, advance=script.Run.advance, **options):
        change("robot/motor.xml", 'gear="1"', 'gear="-9"')
        advance(*arguments, **options)

    write(ROBOT)
    text, model = f"{TASK} --eval_every 64", os.path.abspath("scene.xml")
    train(script, f"{text} --run_dir whole", xml_file=model)
    monkeypatch.setattr(script.Run, "advance", editing)
    result = train(script, text, xml_file=model)
    assert_same_run("run", "whole")
    assert play.play(["run"])["mean_return"] == result["eval_return"] > 0


def test_an_evaluation_does_not_depend_on_the_earlier_ones():
    train(spo, "--env_id toy_envs:Lessons-v0 --eval_every 64")
    assert values("eval/episodic_return") == [37.5] * 4


PROJECT = {
    "mine/__init__.py": "from . import tasks\nENTRY = 'mine.bodies.arm:Arm'",
    "mine/tasks.py": "import numpy, runtools\ndef later():\n    from loose import thing",
    "mine/bodies/arm.py": "from ..shared import *\nraise SystemExit('nothing is run')",
    "mine/shared.py": "",
    "loose.py": "",
    "mine/unused.py": "",
    "mine/venv/lib/site-packages/other.py": "",
}


@pytest.mark.parametrize("name", PROJECT)
def test_the_hash_covers_the_modules_that_the_env_names_and_no_others(name):
    write(PROJECT)
    before = spo.run_folder(settings(spo, TASK))
    write({name: PROJECT[name] + "\n# edited"})
    is_used = "unused" not in name and "venv" not in name
    assert (spo.run_folder(settings(spo, TASK)) != before) == is_used
    assert (name in spo.Definition(settings(spo, TASK)).files) == is_used


@pytest.mark.parametrize("name", ["robot/motor.xml", "robot/hull.obj", "keys.yaml"])
def test_the_hash_covers_contents_and_not_places(name):
    def digest(folder):
        options = {"xml_file": f"{folder}/scene.xml", "secrets": {"in": [f"{folder}/keys.yaml"]}}
        in_order = spo.Definition(settings(spo, TASK, **options)).hash
        assert (
            spo.Definition(settings(spo, TASK, **dict(reversed(options.items())))).hash == in_order
        )
        return in_order

    for folder in "here", "there":
        write({f"{folder}/{x}": text for x, text in (ROBOT | {"keys.yaml": "a: 1"}).items()})
    assert digest("here") == digest("there")
    change(f"there/{name}", "1", "2")
    assert digest("here") != digest("there")


@over(SCRIPTS)
def test_the_hash_covers_a_source_and_the_evaluations_that_stop_a_run(script):
    def folder(text):
        return script.run_folder(settings(script, text))

    train(script, "--env_id toy_envs:Drift-v0")
    before = folder("--init_from run")
    train(script, "--env_id toy_envs:Drift-v0 --seed 2 --overwrite")
    assert folder("--init_from run") != before
    for name in "eval_every", "eval_episodes":
        assert folder(f"--{name} 7") == folder("")
        assert folder(f"--{name} 7 --reward_stop 1") != folder("--reward_stop 1")


def test_two_versions_of_an_env_are_two_tasks(forget_modules):
    write({"mine.py": MINE})
    for reward in 1, 100:
        forget_modules()
        write({"scale.py": f"REWARD = {reward}"})
        for script in spo, ppo:
            script.train(settings(script, TASK))
    Path("scale.csv").write_text("task,low,high\nmine:Mine-v0,0,1000")
    report.report(["runs", "--reference", "scale.csv"])
    returns = {(row["Task"], row["Evaluation return"]) for row in table()}
    assert sorted(score for _, score in returns) == ["5.0", "500.0"]
    assert len(dict(returns)) == 2 and {row["Method"] for row in table()} == {"PPO", "SPO"}


@pytest.mark.parametrize("secrets", ["keys.yaml", "keys.toml", "keys.xml"])
def test_a_shared_folder_plays_its_meshes_and_holds_no_config(secrets, monkeypatch, forget_modules):
    write({f"project/{x}": text for x, text in ROBOT.items()})
    with monkeypatch.context() as patch:
        patch.chdir("project")
        write({secrets: "<password>hunter2</password>"})
        model = os.path.abspath("scene.xml")
        result = train(sac, f"{TASK} --run_dir ../run", xml_file=model, secrets=secrets)
    shutil.rmtree("project")
    forget_modules()
    assert not any(b"hunter2" in content for content in contents("run").values())
    assert play.play(["run", "--use_script"])["mean_return"] == result["eval_return"]


MESH = '<asset><mesh name="m" file="{}"/></asset>'
MESH += '<worldbody><geom type="mesh" mesh="m"/></worldbody>'
INCLUDE, MESHDIR = '<include file="{}"/>', '<compiler meshdir="assets"/>'


@pytest.mark.parametrize(
    ("models", "mesh"),
    [
        (
            {"a.xml": INCLUDE.format("b.xml"), "b.xml": MESHDIR + MESH.format("c.obj")},
            "assets/c.obj",
        ),
        (
            {"a.xml": MESHDIR + INCLUDE.format("b.xml"), "b.xml": MESH.format("c.obj")},
            "assets/c.obj",
        ),
        ({"a.xml": INCLUDE.format("in/b.xml"), "in/b.xml": MESH.format("c.obj")}, "in/c.obj"),
        (
            {
                "a.xml": INCLUDE.format("in/b.xml"),
                "in/b.xml": INCLUDE.format("in/d.xml"),
                "in/d.xml": MESH.format("../c.obj"),
            },
            "../c.obj",
        ),
    ],
)
def test_a_models_copy_holds_all_that_mujoco_reads_for_it(models, mesh):
    files = {f"project/{name}": f"<mujoco>{text}</mujoco>" for name, text in models.items()}
    write(files | {f"project/{mesh}": ROBOT["robot/hull.obj"]})
    copies = spo.Definition(settings(spo, "--env_id Hopper-v5", xml_file="project/a.xml")).contents
    write({f"copy/{place}": content.decode() for place, content in copies.items()})
    assert len(copies) == len(models) + 1
    assert mujoco.MjModel.from_xml_path(os.path.abspath(f"copy/{next(iter(copies))}")).nmesh == 1
