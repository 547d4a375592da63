"""Machines that are not as a laptop is. Stand-ins take the place of cgroups and of a cluster."""

import os
import sqlite3
import sys
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from helpers import (
    FAMILIES,
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    WITH_WORKERS,
    assert_same_run,
    flags,
    launch,
    over,
    read,
    refusal,
    sac,
    spo,
    train,
    train_until,
    wait_for,
    weights,
)
from runtools import folders
from runtools.sweep import local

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
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: pytest.fail("CUDA started"))
    train(script)
    with pytest.raises(pytest.fail.Exception):  # torch is as it was, once the run has ended
        torch.optim.Adam([torch.zeros(1)]).step()


@pytest.mark.parametrize("task", ["HalfCheetah-v4", "HalfCheetah-v5"])
def test_halfcheetah_weighs_what_it_always_has(task):
    """Its model sets that with `settotalmass`, which MuJoCo has deprecated."""
    model = spo.make_env(spo.Args(env_id=task)).unwrapped.model
    assert model.body_mass.sum() == pytest.approx(14)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of the queue for a core")
def test_spare_threads_idle_while_the_cores_are_crowded_and_change_no_result(monkeypatch):
    def read_text():
        waited.append(waited[-1] + share * 1e9)
        return f"0 {waited[-1]:.0f} 0"

    class Hasty(threading.Event):
        def wait(self, timeout=None):
            return super().wait(timeout and 0.01)

    def count():
        return psutil.Process().num_threads()

    waited, share, wide = [0], 0.01, torch.randn(10**6)
    record = SimpleNamespace(read_text=read_text, exists=lambda: True)
    monkeypatch.setattr(sac, "Path", lambda _: SimpleNamespace(resolve=lambda: record))
    monkeypatch.setattr(sac, "threading", SimpleNamespace(Event=Hasty, Thread=threading.Thread))
    with ExitStack() as cleanup:
        cleanup.callback(torch.set_num_threads, 1)
        torch.set_num_threads(2)
        total, before = wide.sum(), count()
        sac.share_cores(cleanup)
        wait_for(lambda: len(waited) > 10)
        assert count() <= before + 1
        share = 0.3
        wait_for(lambda: count() > before + 1 + os.cpu_count())
        assert torch.get_num_threads() == 2 and wide.sum() == total
        share = 0.01
        wait_for(lambda: count() <= before + 1)
    wait_for(lambda: count() <= before)


@over(OFF_POLICY)
@pytest.mark.parametrize(
    ("cpu", "width", "rounds", "expected"),
    [
        ("AMD EPYC", 256, False, "bf16"),
        ("AMD EPYC", 256, True, "none"),
        ("AMD EPYC", 128, False, "none"),
        ("Intel Xeon", 256, False, "none"),
    ],
)
def test_products_go_to_onednn_only_where_that_is_faster_and_exact(
    script, cpu, width, rounds, expected, monkeypatch
):
    def product(left, right):
        return left.bfloat16().float() if rounds else left

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu})
    monkeypatch.setattr(torch.Tensor, "__matmul__", product)
    with ExitStack() as cleanup:
        run = SimpleNamespace(cleanup=cleanup, device=torch.device("cpu"))
        script.speed_up_products(script.Args(critic_sizes=[width]), run)
        assert torch.backends.mkldnn.matmul.fp32_precision == expected
    assert torch.backends.mkldnn.matmul.fp32_precision == "none"


def test_wide_critics_learn_the_same_to_rounding_on_either_kernel(monkeypatch):
    text = "--critic_sizes 256 256 --batch_size 128 --total_time_steps 96"
    for cpu in "AMD", "Intel":
        monkeypatch.setattr(torch.cpu, "get_capabilities", partial(dict, cpu_name=cpu))
        train(sac, f"{text} --run_dir {cpu}")
    losses = [read(f"{cpu}/checkpoint.pt")["learner"]["latest"] for cpu in ("AMD", "Intel")]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)


@over(WITH_WORKERS)
@pytest.mark.parametrize(("task", "in_workers"), [("Drift", True), ("SavedLessons", False)])
def test_evaluations_use_the_workers_where_that_changes_no_score(
    script, task, in_workers, monkeypatch
):
    played_here = []

    def reset(env, seed, plain=script.Env.reset):
        played_here.extend([seed] * (seed < 2**31))
        plain(env, seed)

    monkeypatch.setattr(script.Env, "reset", reset)
    text = f"--env_id toy_envs:{task}-v0 --eval_episodes 5 --eval_every 128"
    train(script, f"{text} --num_workers 3")
    assert bool(played_here) != in_workers
    train(script, f"{text} --run_dir alone")
    assert_same_run("run", "alone")


@over([spo, sac])
def test_compile_without_a_compiler_gives_one_line_and_no_folder(script, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("inductor"))
    process = launch(
        script.__file__, flags(script, "--compile"), CXX="missing", TORCHINDUCTOR_CACHE_DIR=cache
    )
    (line,) = process.communicate(timeout=180)[0].splitlines()
    assert line.startswith("error: --compile needs a C++ compiler") and os.listdir() == []


@over(GRADIENT_SCRIPTS)
def test_compile_reaches_the_loss_and_is_a_learning_setting_like_tf32(script, monkeypatch):
    graphs = []

    def backend(graph, inputs):  # the real one takes half a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    train(script, "--compile")
    train(script, "--run_dir plain")
    assert any("mse_loss" in graph.code for graph in graphs)
    assert weights("run") == weights("plain")
    for name in "compile", "tf32":
        words = flags(script, f"--resume --run_dir plain --{name}")
        assert f"cannot change --{name}" in refusal(script, words)
