"""A week later: a neighbour is named, a folder resumes by itself, and rl-runs finishes runs."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from helpers import (
    ROOT,
    SCRIPTS,
    assert_same_run,
    curves,
    flags,
    launch,
    over,
    read,
    refusal,
    sac,
    settings,
    spo,
    train,
    train_until,
    wait_for,
)
from runtools import folders, manage

DRIFT = "--env_id toy_envs:Drift-v0 --seed 3"


def hint(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if "To continue that" in line]
    return shlex.split(lines[0].partition("one: ")[2])[2:] if lines else None


@over(SCRIPTS)
def test_a_new_folder_names_its_neighbour_and_the_command_that_continues_it(
    script, capsys, monkeypatch
):
    script.train(args := settings(script))
    first = str(script.run_folder(args))
    for other in "--seed 2", "--exp_name other", "--activation elu":
        script.train(settings(script, other))
    assert hint(capsys) is None
    with monkeypatch.context() as patch:
        patch.setattr(script, "SCRIPT", script.SCRIPT + "# a comment")
        script.train(longer := settings(script, "--total_time_steps 320"))
        words = hint(capsys)
        assert words == ["--resume", "--run_dir", first, "--total_time_steps", "320"]
        assert script.train(script.parse_args(words))["steps"] >= 320
    script.train(longer)
    assert hint(capsys)[:2] == ["--resume", "--run_dir"]


@over(SCRIPTS)
def test_a_folder_resumes_with_its_own_flags(script):
    train_until(script, 128, f"{DRIFT} --exp_name mine --overwrite", max_episode_steps=5)
    assert "cannot change --seed from 3 to 4" in refusal(
        script, "--resume --run_dir run --seed 4".split()
    )
    script.train(script.parse_args(["--resume", "--run_dir", "run"]))
    train(script, f"{DRIFT} --exp_name mine --run_dir whole", max_episode_steps=5)
    assert_same_run("run", "whole")
    assert read("run/config.json")["name"] == read("whole/config.json")["name"]


def test_the_list_has_each_runs_state_steps_and_returns(capsys):
    train(spo, "--run_dir runs/a --seed 10")
    train_until(spo, 128, "--run_dir runs/b --seed 2")
    train_until(sac, 100, "--run_dir runs/c")
    train(sac, "--run_dir runs/d --seed 2")
    Path("runs/d/result.json").write_text("")
    Path("runs/config.json").write_text('{"of": "another program"}')
    os.symlink("..", "runs/loop")
    capsys.readouterr()
    with sac.Run(settings(sac, "--run_dir runs/c --resume"), torch.device("cpu")):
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


def test_a_run_is_finished_with_its_own_script_and_env_from_any_folder(monkeypatch, capsys):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.syspath_prepend(".")
    text = "import gymnasium, toy_envs\ngymnasium.register('Week-v0', toy_envs.Counter)\n"
    Path("week.py").write_text(text)
    train_until(sac, 128, "--env_id week:Week-v0")
    train(sac, "--env_id week:Week-v0 --run_dir whole")
    before = read("run/config.json")
    Path("week.py").write_text("raise SystemExit('edited since')")
    monkeypatch.chdir("..")
    manage.manage(["project", "--resume", "--gpus", "0"])
    assert_same_run("project/run", "project/whole")
    after = read("project/run/config.json")
    assert all(after[key] == before[key] for key in ("name", "hash", "script", "env"))


def test_a_killed_run_of_the_first_release_is_finished_as_it_would_have_been(monkeypatch):
    shown = subprocess.run(["git", "-C", ROOT, "show", "7d56271:td3.py"], capture_output=True)
    if shown.returncode:
        pytest.skip("needs the project's history")
    Path("td3.py").write_bytes(shown.stdout)
    words = flags(sac, "--env_id toy_envs:Faulty-v0 --checkpoint_secs 1e-9 --critic_sizes 4 4")
    whole = launch("td3.py", [*words, "--run_dir", "whole"])
    killed = launch("td3.py", words, TOY_FAULT="hang")
    wait_for(Path("hanging").exists)
    killed.send_signal(signal.SIGKILL)
    for process in killed, whole:
        process.communicate()
    (folder,) = Path("runs").glob("*/*/seed_1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    assert (folder / "checkpoint.pt").exists()
    manage.manage(["runs", "--resume", "--gpus", "0"])
    assert_same_run(folder, "whole")
