"""Machines that are not as a laptop is. Stand-ins take the place of cgroups and of a cluster."""

import os
import sqlite3
from functools import partial
from pathlib import Path

import pytest
import torch

from helpers import FAMILIES, GRADIENT_SCRIPTS, over, sac, spo, train, train_until
from runtools import folders
from runtools.sweep import local

CHECK = "_accelerator_graph_capture_health_check"
TORCHS_CHECK = getattr(torch.optim.Optimizer, CHECK)  # before any run has replaced it
CGROUPS = {
    "v2": {
        "proc/self/cgroup": "0::/slurm/job/step\n",
        "sys/fs/cgroup/cpu.max": "max 100000\n",
        "sys/fs/cgroup/slurm/job/cpu.max": "250000 100000\n",
        "sys/fs/cgroup/slurm/job/memory.max": "2000000000\n",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
    },
    "v1": {
        "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1\n",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n",
        "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "2000000000\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_jobs_quota_and_memory_count(version, monkeypatch):
    for name, text in CGROUPS[version].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    for module in sac, local:
        monkeypatch.setattr(module, "Path", lambda first, *rest: Path(first.lstrip("/"), *rest))
        assert module.count_cores() == 3
    assert sac.count_memory() == 2e9


@over(FAMILIES)
@pytest.mark.parametrize("said", ["database is locked", "disk I/O error"])  # ENOLCK, ENOSYS
def test_a_file_system_without_locks_trains(script, said, monkeypatch):
    class Lockless(sqlite3.Connection):
        def execute(self, _):
            raise sqlite3.OperationalError(said)

        executescript = execute

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Lockless))
    train_until(script, 128)
    assert not folders.is_running(Path("run"))
    assert train(script, "--resume")["eval_return"] == 15


@over(GRADIENT_SCRIPTS)
def test_a_cpu_run_never_asks_a_gpu_for_its_stream(script, monkeypatch):
    monkeypatch.setattr(torch.optim.Optimizer, CHECK, TORCHS_CHECK)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: pytest.fail("CUDA started"))
    with pytest.raises(pytest.fail.Exception):
        torch.optim.Adam([torch.zeros(1)]).step()
    train(script)


@pytest.mark.parametrize("task", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_halfcheetah_weighs_what_it_always_has(task):
    """Its model sets that with `settotalmass`, which MuJoCo has deprecated."""
    model = spo.make_env(spo.Args(env_id=task)).unwrapped.model
    assert model.body_mass.sum() == pytest.approx(14)
