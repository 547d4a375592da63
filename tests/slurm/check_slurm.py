"""rl-sweep against a real Slurm. It takes minutes, so the usual test command leaves it out.

python -m pytest tests/slurm/check_slurm.py
"""

import os
import subprocess
import sys
from pathlib import Path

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
