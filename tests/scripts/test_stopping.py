"""Everyday accidents cost no run: signals, dead pipes, and envs that fail, hang or fork."""

import os
import random
import signal
import time
from pathlib import Path

import pytest

from helpers import (
    FAMILIES,
    OFF_POLICY,
    ON_POLICY,
    ROOT,
    SCRIPTS,
    WITH_WORKERS,
    Forked,
    assert_same_run,
    children,
    flags,
    is_gone,
    launch,
    over,
    read,
    refusal,
    sac,
    spo,
    train,
    wait_for,
)

FAULTY = "--env_id toy_envs:Faulty-v0 --run_dir run --eval_every 128"
IN_WORKERS = [
    *((script, "") for script in SCRIPTS),
    *((x, "--num_workers 2") for x in WITH_WORKERS),
]
in_each_family = pytest.mark.parametrize(
    ("script", "workers"),
    [(script, workers) for script, workers in IN_WORKERS if script in FAMILIES],
    ids=lambda x: getattr(x, "ALGORITHM", x),
)
anywhere = pytest.mark.parametrize(
    ("script", "workers"), IN_WORKERS, ids=lambda x: getattr(x, "ALGORITHM", x)
)


def start(script, text="", fault="", **options):
    """A run whose envs have this fault, which is no setting: `train` resumes without it."""
    return Forked(script, flags(script, f"{FAULTY} {text}"), TOY_FAULT=fault, **options)


def saved_steps():
    assert read("run/policy.pt")["steps"] == read("run/checkpoint.pt")["progress"]["steps"]
    return read("run/policy.pt")["steps"]


def assert_resumes_exactly(script, text=""):
    train(script, f"{FAULTY} {text} --resume")
    train(script, f"{FAULTY} {text} --run_dir whole")
    assert_same_run("run", "whole")


@anywhere
def test_random_signals_at_random_moments_change_nothing(script, workers):
    rng, text = random.Random(f"{script.ALGORITHM} {workers}"), "--total_time_steps 1536"
    text += " --noise ou" * (script.ALGORITHM == "td3") + " --norm_reward" * (script in OFF_POLICY)
    stopped = 0
    for number in rng.sample([signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL] * 2, 7):
        with start(script, f"{text} {workers} --resume --checkpoint_secs 0.1", "slow") as run:
            wait_for(lambda: "step/s" in run.output() or run.poll() is not None)
            time.sleep(rng.uniform(0, 0.15))
            if run.poll() is None:
                rng.choice([os.kill, os.killpg])(run.pid, number)
            assert run.wait() in (0, -number, 128 + number), run.output()
            stopped += not Path("run/result.json").exists()
    assert stopped >= 3
    assert_resumes_exactly(script, text)


@in_each_family
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_signal_saves_a_run_whose_env_hangs(script, workers, number):
    with start(script, workers, "hang") as run:
        wait_for(Path("hanging").exists)
        (os.killpg if number == signal.SIGHUP else os.kill)(run.pid, number)
        assert run.wait() == 128 + number
    assert "Stopped at step" in run.output() and "Traceback" not in run.output()
    assert saved_steps() > 0
    assert_resumes_exactly(script)


@over(FAMILIES)
def test_a_stop_does_not_wait_for_an_evaluation_and_the_resume_makes_it(script):
    with start(script, fault="hang_in_evaluation") as run:
        wait_for(Path("hanging").exists)
        os.kill(run.pid, signal.SIGINT)
        assert run.wait() == -signal.SIGINT
    assert saved_steps() >= 128
    assert_resumes_exactly(script)


def test_signals_wait_for_an_update_however_many_come(monkeypatch):
    def interrupted(*arguments, update=spo.Learner.update):
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGTERM:
            os.kill(os.getpid(), number)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(spo.Learner, "update", interrupted)
        with start(spo) as run:
            assert run.wait() == 143
    assert saved_steps() == 128
    assert_resumes_exactly(spo)


def test_under_nohup_a_closed_terminal_is_ignored():
    with start(spo, "--num_workers 2 --total_time_steps 1024", "slow", nohup=True) as run:
        wait_for(lambda: "step/s" in run.output())
        os.killpg(run.pid, signal.SIGHUP)
        assert not Path("run/result.json").exists() and run.wait() == 0


@in_each_family
def test_closed_output_costs_nothing(script, workers):
    with start(script, workers, "print", output="closed") as run:
        assert run.wait() == 0
    assert saved_steps() == read("run/result.json")["steps"]


@in_each_family
def test_a_pipe_that_dies_loses_no_work(script, workers):
    with start(script, workers, "dead_pipe") as run:
        assert run.wait() != 0
    assert saved_steps() > 0
    assert_resumes_exactly(script)


@in_each_family
@pytest.mark.parametrize("fault", ["step", "reset"])
def test_an_env_that_raises_keeps_its_traceback_and_the_last_whole_state(script, workers, fault):
    with start(script, workers, f"raise_in_{fault}") as run:
        assert run.wait() == 1
    assert "toy_envs.py" in run.output() and "TimeoutError" in run.output()
    assert "out of memory" not in run.output() and saved_steps() > 0
    assert_resumes_exactly(script)


def test_an_env_that_exits_is_a_failure():
    with start(sac, fault="exit") as run:
        assert run.wait() == 1
    assert "error: the env called sys.exit" in run.output() and saved_steps() > 0


@over(FAMILIES)
@pytest.mark.parametrize("fault", ["raise_in_evaluation", "crash_in_evaluation"])
def test_a_last_evaluation_that_fails_leaves_the_checkpoint_and_the_policy(script, fault):
    with start(script, "--eval_every 256", fault) as run:
        assert run.wait() != 0
    assert saved_steps() >= 256
    assert_resumes_exactly(script, "--eval_every 256")


@over([spo])
def test_a_dead_worker_is_noticed_although_its_env_has_forked(script):
    with start(script, "--num_workers 2", "fork_and_crash") as run:
        assert run.wait() == 1 and not all(map(is_gone, children()))
    assert "error: a worker process died with exit code -9" in run.output() and saved_steps() > 0


@in_each_family
def test_every_env_is_closed_and_its_subprocess_hears_sigterm(script, workers):
    with start(script, workers, "subprocess") as run:
        assert run.wait() == 0
        assert len(children()) >= 3 and all(map(is_gone, children()))


@over(SCRIPTS)
def test_a_constructors_error_keeps_its_place_and_an_unknown_key_is_one_line(
    script, capsys, monkeypatch
):
    assert "'mass'" in refusal(script, flags(script, FAULTY, mass=1))
    assert "Traceback" not in capsys.readouterr().err
    monkeypatch.setenv("TOY_FAULT", "raise_in_constructor")
    assert "KeyError: 'mass'" in refusal(script, flags(script, FAULTY))
    assert 'toy_envs.py", line' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "typed"),
    [(sac, "--buffer_size 1e8 --total_time_steps 1e8"), (spo, "--hidden_sizes 1e4 1e4")],
)
def test_a_limit_on_the_address_space_gives_one_line(script, typed, monkeypatch):
    monkeypatch.setattr(sac, "count_memory", lambda: 1e15)  # so that any machine gets here
    with start(script, typed, spare_bytes=300e6) as run:
        assert run.wait() == 1
    assert run.output().startswith("error: out of memory: lower") and not Path("run").exists()


@pytest.mark.parametrize("installed", [False, True])
def test_ctrl_c_during_the_imports_prints_nothing(installed):
    Path("gymnasium.py").write_text("import time\nopen('importing', 'w')\ntime.sleep(100)")
    Path("rl_sac.py").write_text("from runtools import launch\nlaunch.sac()")
    process = launch("rl_sac.py" if installed else sac.__file__, [], PYTHONPATH=f".:{ROOT}")
    wait_for(Path("importing").exists)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0] == "" and process.returncode == -signal.SIGINT


@over(ON_POLICY)
def test_a_signal_to_the_whole_job_during_an_update_loses_nothing(script, monkeypatch):
    """Slurm and `timeout` signal the workers too, whose envs the checkpoint still needs."""

    def interrupted(*arguments, update=script.Learner.update):
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.3)
        return update(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(script.Learner, "update", interrupted)
        with start(script, "--num_workers 2") as run:
            assert run.wait() == 143
    assert saved_steps() == 128
    assert_resumes_exactly(script)
