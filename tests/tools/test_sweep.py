"""rl-sweep on this machine. Slurm has its own test, in tests/slurm."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from helpers import (
    ROOT,
    Forked,
    assert_same_run,
    children,
    flags,
    is_gone,
    refusal,
    spo,
    train,
    train_until,
    wait_for,
)
from runtools import sweep
from runtools.sweep import jobs, local

STAND_IN = """
import pathlib, sys
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])
open("calls", "a").write(flags["seed"] + flags["exp_name"] + "\\n")
if flags["seed"] == "2":
    sys.exit("error: unlucky")
"""


def test_dry_run_prints_the_product(capsys):
    Path("mine.py").write_text(STAND_IN)
    grids = ["--grid", "hidden-sizes=[8,8],4", 'env_kwargs={"a": 1, "b": 2}']
    words = "rl-spo mine.py --env_id A B --seed 1-2 --seed 7 --dry-run --cpus 1 --gpus 0".split()
    sweep.sweep([*words, *grids, "--", "--gamma", "0.9"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({tuple(command) for command in commands}) == len(commands) == 2 * 2 * 3 * 2
    args = spo.parse_args(commands[0][2:])
    assert (args.hidden_sizes, args.env_kwargs, args.gamma) == ((8, 8), {"a": 1, "b": 2}, 0.9)
    assert (args.resume, args.torch_threads, args.num_workers) == (True, 1, 0)
    assert "--num_workers=0" not in commands[1] and os.listdir() == ["mine.py"]


def test_a_failure_is_named_the_rest_finish_and_nothing_passes_a_shell(capsys):
    Path("mine.py").write_text(STAND_IN)
    words = ["mine.py", "--seed", "1-3", "--", "--exp_name=$(touch x);y"]
    for _ in range(2):
        assert refusal(sweep, words) == "error: 1 of 3 runs failed"
        assert "Failed: mine,seed=2: error: unlucky" in capsys.readouterr().out
    calls = sorted(Path("calls").read_text().splitlines())
    assert calls == [f"{seed}$(touch x);y" for seed in (1, 2, 2, 3)] and not Path("x").exists()


@pytest.mark.parametrize(
    ("runs", "cpus", "gpus", "plan"),
    [
        (20, None, [], (1, [""] * 8)),
        (3, None, [], (2, [""] * 3)),
        (20, 3, [], (3, [""] * 2)),
        (20, None, ["4", "6"], (2, ["4", "6", "4", "6"])),
        (20, 4, ["4", "6"], (4, ["4", "6"])),
    ],
)
def test_runs_are_packed_without_oversubscription(runs, cpus, gpus, plan, monkeypatch):
    monkeypatch.setattr(local, "count_cores", lambda: 8)
    assert local.plan_slots(runs, cpus, gpus, runs_per_gpu=2) == plan


def test_a_gpu_that_is_counted_and_unusable_takes_no_slot(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "no-such-gpu")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert local.visible_gpus() == [] and "cannot use it" in capsys.readouterr().err


def test_unfinished_runs_from_before_an_edit_are_pointed_to(capsys):
    train_until(spo, 128, "--run_dir runs/task/before/seed_1")
    job = jobs.Job(Path("mine.py"), [], "a", Path("a.log"), b"", Path("runs/task/now/seed_1"))
    sweep.point_to_neighbours([job])
    assert "unfinished (1): see rl-runs" in capsys.readouterr().out


def test_on_windows_a_run_is_stopped_with_ctrl_break(monkeypatch):
    monkeypatch.setattr(signal, "CTRL_BREAK_EVENT", signal.SIGUSR1, raising=False)
    monkeypatch.setattr(signal, "SIGBREAK", signal.SIGUSR1, raising=False)
    with subprocess.Popen(["sleep", "100"]) as process:
        jobs.ask_to_stop(process)
    assert -process.returncode == signal.SIGUSR1 and signal.SIGUSR1 in spo.stop_signals()


def test_slurm_gets_arrays_that_it_allows_and_srun_the_cores(monkeypatch):
    commands = {"scontrol": "echo 'MaxArraySize    = 4'", "squeue": "", "srun": ""}
    commands["sbatch"] = 'cat "$1" >> submitted; echo "Submitted batch job $$"'
    for name, text in commands.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{os.getcwd()}:{os.environ['PATH']}")
    Path("mine.py").write_text(STAND_IN)
    assert "10 of 10" in refusal(sweep, "mine.py --seed 1-10 --slurm --cpus 3".split())
    lines = Path("submitted").read_text().splitlines()
    assert [x.partition("=")[2] for x in lines if "--array" in x] == ["0-3%4", "0-3%4", "0-1%2"]
    assert ["--cpus-per-task=3" in x for x in lines if x.startswith("srun")] == [True] * 3


def test_slurm_times():
    times = ["90", "1:30:00", "10:30", "1-2", "2-00:05:00"]
    assert list(map(sweep.minutes, times)) == [90, 90, 11, 1560, 2885]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("nothing.py", "neither a file nor"),
        ("spo --seed 5-1", "5-1 must hold 1 to"),
        ("spo --seed one", "--seed"),
        ("spo --grid gamma", "not like learning_rate="),
        ("spo -- --seed 3", "--seed is given twice"),
        ("spo -- --run-dir x", "--run_dir cannot be used"),
        ("spo ppo --seed 1-9999", "at most 10,000"),
        ("spo --slurm --time 2", "at least 3 minutes"),
        ("spo --grid eval_every=1e4,1e5", "are one run"),
        ("./mine.py --cpus 9999 --gpus 0", "cores here"),
    ],
)
def test_mistakes(typed, said):
    Path("mine.py").touch()
    assert said in refusal(sweep, typed.split())
    assert os.listdir() == ["mine.py"]


SAVER = """
import os, pathlib, signal, sys, time
seed = sys.argv[-1][-1]
def save(*_):
    pathlib.Path(f"saved_{seed}").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, save)
if not os.path.exists("go_on"):
    open(f"child_{os.getpid()}", "w")
    time.sleep(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only there do runs end with a killed sweep")
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, -2)]
)
def test_each_way_to_stop_a_sweep_lets_its_runs_save(number, status):
    Path("saver.py").write_text(SAVER)
    with Forked(sweep, ["saver.py", "--gpus", "0"]) as process:
        wait_for(children)
        os.kill(process.pid, number)
        assert process.wait() == status
        wait_for(lambda: is_gone(*children()))
    assert ("Type the command again" in process.output()) == (number != signal.SIGKILL)
    assert Path("saved_1").exists()


def test_a_stopped_sweep_ends_as_one_that_never_stopped_whatever_its_script_prints(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    source = Path(spo.__file__).read_text().replace("See the finished run", "Look")
    Path("mine.py").write_text(f"{source}\nprint('simulator stats\\n' * 300)")
    words = ["mine.py", "--gpus", "0", "--cpus", "1", "--", *flags(spo)]
    (job,) = sweep.plan_jobs(sweep.parse(words))
    assert "--num_workers=0" in job.command(1) and job.share_done() == 0
    train_until(spo, 128, f"--run_dir {job.folder}")
    assert job.share_done() == 0.5
    sweep.sweep(words)
    train(spo)
    assert job.finished()
    assert_same_run(job.folder, "run")


def test_a_sweep_runs_the_text_that_it_started_with(monkeypatch):
    """The first run edits the script, which imports a module beside it."""
    source = """
import sys, pathlib, beside
open("calls", "a").write("old" + beside.NAME)
pathlib.Path("code/mine.py").write_text("open('calls', 'a').write('new')")
"""
    Path("code").mkdir()
    Path("code/mine.py").write_text(source)
    Path("code/beside.py").write_text("NAME = ' '")
    monkeypatch.setattr(local, "count_cores", lambda: 1)
    sweep.sweep("code/mine.py --seed 1-3 --gpus 0".split())
    assert Path("calls").read_text() == "old old old "


def test_an_edited_env_module_is_run_as_it_was_and_an_edited_model_is_refused():
    Path("mine.py").write_text("import task; print(task.NAME)")
    files = {"task.py": Path("task.py").resolve(), "model-0/a.xml": Path("a.xml").resolve()}
    for file in files.values():
        file.write_text("NAME = 'old'")
    job = jobs.Job.create(Path("mine.py").resolve(), Path("mine.py").read_bytes(), [], "a", Path())
    job.env_files = files
    jobs.take_snapshots([job], Path("logs"))
    for file, status, said in ("task.py", 0, "old"), ("a.xml", 1, "a.xml has changed since"):
        Path(file).write_text("NAME = 'newer'")
        assert job.start(1).wait() == status and said in job.last_line()


STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: open("asked", "w"))
open(f"child_{os.getpid()}", "w")
time.sleep(100)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGHUP")
def test_a_sweep_passes_on_a_hang_up_and_leaves_no_run_behind():
    Path("stubborn.py").write_text(STUBBORN)
    with Forked(sweep, ["stubborn.py", "--gpus", "0"]) as process:
        wait_for(children)
        os.kill(process.pid, signal.SIGHUP)
        wait_for(Path("asked").exists)
        time.sleep(1.2)
        assert not is_gone(*children())
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait() == 129 and is_gone(*children())
