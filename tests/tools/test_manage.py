"""rl-runs: listing runs, and finishing them a week later."""

import os
import shutil
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym

from helpers import (
    ROOT,
    assert_same_run,
    curves,
    read,
    sac,
    spo,
    train,
    train_until,
)
from runtools import folders, manage


def test_the_list_has_each_runs_state_steps_and_returns(capsys):
    train(spo, "--run_dir runs/a --seed 10")
    train_until(spo, 128, "--run_dir runs/b --seed 2")
    train_until(sac, 100, "--run_dir runs/c")
    train(sac, "--run_dir runs/d --seed 2")
    Path("runs/d/result.json").write_text("")
    Path("runs/config.json").write_text('{"of": "another program"}')
    os.symlink("..", "runs/loop")
    capsys.readouterr()
    with ExitStack() as holding:
        sac.take_folder(Path("runs/c"), holding)
        manage.manage([])
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header[:3] == ["Task", "Name", "Seed"] and rows[0][0] == "toy_envs:Counter-v0"
    assert [row[2:] for row in rows] == [
        ["1", "100", "256", "running", "runs/c"],
        ["2", "256", "256", "damaged", "runs/d"],
        ["2", "128", "256", "stopped", "runs/b"],
        ["10", "256", "256", "finished", "15", "15", "runs/a"],
    ]


def test_the_steps_done_are_read_from_a_file_that_is_cut_anywhere():
    train(spo)
    (file,) = Path("run").glob("events.*")
    for cut in 1, 9, 100, 700:
        os.truncate(file, file.stat().st_size - cut)
        assert folders.steps_done(Path("run")) in [
            points[-1][0] for points in curves("run").values()
        ]


def test_a_run_is_finished_with_its_own_script_and_env_from_any_folder(monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.syspath_prepend(".")
    text = "import gymnasium as gym\ngym.register('Week-v0', gym.spec('Hopper-v5').entry_point)"
    Path("week.py").write_text(text)
    model = Path(gym.__file__).with_name("envs") / "mujoco/assets/hopper.xml"
    shutil.copy(model, "mine.xml")
    train_until(sac, 128, "--env_id week:Week-v0", xml_file="./mine.xml")
    train(sac, "--env_id week:Week-v0 --run_dir whole", xml_file="./mine.xml")
    Path("mine.xml").write_text(model.read_text().replace('"200.0"', '"20.0"'))
    before = read("run/config.json")
    Path("week.py").write_text("raise SystemExit('edited since')")
    monkeypatch.chdir("..")
    manage.manage(["project", "--resume", "--gpus", "0"])
    assert_same_run("project/run", "project/whole")
    after = read("project/run/config.json")
    assert all(after[key] == before[key] for key in ("name", "hash", "script", "env", "earlier"))
