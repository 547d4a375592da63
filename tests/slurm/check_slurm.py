"""rl-sweep against a real Slurm. It takes minutes, so the usual test command leaves it out.

python -m pytest tests/slurm/check_slurm.py
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from helpers import ROOT, curves, spo, wait_for, weights
from runtools import sweep


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    script, folder = Path(__file__).with_name("cluster.sh"), tmp_path / "slurm"
    subprocess.run([script, "start", folder], check=True)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'tests'}")
    yield
    subprocess.run([script, "stop", folder], check=True)


def running_jobs():
    command = ["squeue", "--noheader", "--states=RUNNING", "--format=%i"]
    return subprocess.check_output(command, text=True).split()


def outcomes(folder):
    runs = sorted(file.parent for file in Path(folder).rglob("result.json"))
    return {run.relative_to(folder): (weights(run), curves(run)) for run in runs}


def test_a_sweep_killed_half_way_ends_as_one_that_never_stopped(cluster):
    """The README's sweep. Here its runs also save often, so that a kill leaves them part done."""
    words = "spo ppo --env_id InvertedPendulum-v5 InvertedDoublePendulum-v5 --seed 1-3 --gpus 0"
    command = [sys.executable, "-m", "runtools.sweep", *words.split()]
    flags = "-- --total_time_steps 2e5 --checkpoint_secs 2".split()

    def half_way(folder):
        finished, saved = (len(list(folder.rglob(x))) for x in ("result.json", "checkpoint.pt"))
        return 6 <= finished < saved

    for folder, options in (Path("whole"), []), (Path("local"), []), (Path("array"), ["--slurm"]):
        folder.mkdir()
        if folder.name != "whole":
            with subprocess.Popen([*command, *options, *flags], cwd=folder) as process:
                while not half_way(folder):
                    assert process.poll() is None
                    time.sleep(0.5)
                for each in psutil.Process(process.pid).children() if not options else []:
                    each.kill()
                process.kill()
            subprocess.run(["scancel", "--partition=test"], check=True)
            assert len(outcomes(folder)) < 12
        subprocess.run([*command, *options, *flags], cwd=folder, check=True)

    whole = outcomes("whole")
    assert len(whole) == 12 and outcomes("local") == whole and outcomes("array") == whole
    for folder in Path("local"), Path("array"):
        assert len(list(folder.rglob("events.*"))) > 12  # some run did resume


def test_jobs_that_are_requeued_or_out_of_time_resume_exactly(cluster):
    """Each run sleeps through 184 seconds, and a job may take 180."""
    flags = "--total_time_steps 2048 --num_envs 2 --num_steps 32 --update_epochs 1 --no_cuda"
    task = "--env_id toy_envs:PausingHopper-v0"
    words = f"spo {task} --seed 1-2 --slurm --partition test --time 3 -- {flags}".split()
    command = [sys.executable, "-m", "runtools.sweep", *words]
    with subprocess.Popen(command, env=os.environ | {"TOY_PAUSE": "0.09"}) as process:
        wait_for(lambda: any(file.stat().st_size for file in Path().rglob("events.*")))
        process.kill()
    wait_for(running_jobs)
    subprocess.run(["scontrol", "requeue", running_jobs()[0]], check=True)  # as pre-emption does
    sweep.sweep(words)

    assert len(list(Path("runs/logs/slurm").glob("*_submission.sh"))) == 1  # none was sent again
    for seed in "1", "2":
        typed = f"{task} {flags} --torch_threads 1 --seed {seed} --run_dir {seed}"
        spo.train(spo.parse_args(typed.split()))
        (folder,) = Path("runs").rglob(f"seed_{seed}")
        assert len(list(folder.glob("events.*"))) > 1
        assert weights(folder) == weights(seed) and curves(folder) == curves(seed)
