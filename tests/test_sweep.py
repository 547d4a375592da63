"""rl-sweep on this machine. Slurm has its own test, in tests/slurm."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from helpers import ROOT, curves, flags, has_ended, refusal, spo, train_until, wait_for, weights
from runtools.sweep import jobs, local
from runtools import sweep

STAND_IN = """
import pathlib, sys
flags = dict(word[2:].partition("=")[::2] for word in sys.argv[1:])
open("calls", "a").write(flags["seed"] + flags["exp_name"] + "\\n")
if flags["seed"] == "2":
    sys.exit("error: unlucky")
"""


def test_dry_run_prints_the_product(capsys):
    grids = ["--grid", "hidden-sizes=[8,8],4", 'env_kwargs={"a": 1, "b": 2}']
    words = [
        "spo",
        "rl-sac",
        "--env_id",
        "A",
        "B",
        "--seed",
        "1-2",
        "--seed",
        "7",
        *grids,
        "--dry-run",
    ]
    sweep.sweep([*words, "--cpus", "1", "--", "--gamma", "0.9"])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({tuple(command) for command in commands}) == len(commands) == 2 * 2 * 3 * 2
    args = spo.parse_args(commands[0][2:])
    assert (args.hidden_sizes, args.env_kwargs, args.gamma) == ((8, 8), {"a": 1, "b": 2}, 0.9)
    assert (args.resume, args.torch_threads, args.num_workers) == (True, 1, 0)
    assert "--num_workers=0" not in commands[1] and os.listdir() == []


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


def test_a_run_is_known_by_its_folder_whatever_it_prints_or_its_source_looks_like(
    monkeypatch, capsys
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    source = Path(spo.__file__).read_text().replace("    num_workers: int", "    num_workers : int")
    source = source.replace("See the finished run", "Look")
    Path("mine.py").write_text(f"{source}\nprint('simulator stats\\n' * 300)")
    typed = flags(spo)
    words = ["mine.py", "--gpus", "0", "--cpus", "1", "--", *typed]
    (job,) = sweep.plan_jobs(sweep.parse(words))
    assert "--num_workers=0" in job.command(1) and job.share_done() == 0
    train_until(spo, 128, f"--run_dir {job.folder}")
    assert job.share_done() == 0.5
    job.folder.parent.rename(job.folder.parent.with_name("before_an_edit"))
    sweep.sweep(words)
    assert job.finished() and "unfinished (1): see rl-runs" in capsys.readouterr().out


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
        ("spo --cpus 9999", "cores here"),
    ],
)
def test_mistakes(typed, said):
    assert said in refusal(sweep, typed.split())
    assert os.listdir() == []


@pytest.mark.skipif(sys.platform != "linux", reason="only there do runs end with a killed sweep")
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, -2)]
)
def test_a_stopped_sweep_ends_as_one_that_never_stopped(number, status, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    typed = "--total_time_steps 1024 --num_envs 2 --num_steps 32 --update_epochs 1 --no_cuda"
    task = "--env_id toy_envs:PausingHopper-v0"
    words = f"spo {task} --seed 1-2 --cpus 1 --gpus 0 -- {typed}".split()
    command = [sys.executable, "-m", "runtools.sweep", *words]
    slow = os.environ | {"TOY_PAUSE": "0.01"}
    with subprocess.Popen(
        command,
        env=slow,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `pytest &` ignores it
    ) as process:
        wait_for(lambda: any(file.stat().st_size > 3000 for file in Path().rglob("events.*")))
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        output, _ = process.communicate(timeout=120)
    assert process.returncode == status
    assert ("Type the command again" in output) == (number != signal.SIGKILL)
    wait_for(lambda: all(has_ended(child) for child in children))
    assert list(Path().rglob("checkpoint.pt")) and not list(Path().rglob("result.json"))
    sweep.sweep(words)
    for seed in "1", "2":
        spo.train(
            spo.parse_args(
                f"{task} {typed} --torch_threads 1 --seed {seed} --run_dir {seed}".split()
            )
        )
        (folder,) = Path("runs").rglob(f"seed_{seed}")
        assert weights(folder) == weights(seed) and curves(folder) == curves(seed)
