"""A stopped run goes on as if it had never stopped, and a failure loses nothing."""

import errno
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from helpers import (
    GRADIENT_SCRIPTS,
    ON_POLICY,
    SCRIPTS,
    WITH_WORKERS,
    Forked,
    assert_same_run,
    contents,
    curves,
    flags,
    has_ended,
    over,
    read,
    refusal,
    train,
    train_until,
    wait_for,
)

HOPPER = "--env_id toy_envs:PausingHopper-v0 --total_time_steps 2048 --eval_every 512"


@contextmanager
def slow_run(script, text):
    """A real process that has logged points beyond its latest checkpoint."""
    text += " --num_workers 2" * (script in WITH_WORKERS)
    words = flags(script, f"{HOPPER} --run_dir run --checkpoint_secs 0.7 {text}")

    def past_a_checkpoint():
        assert process.poll() is None, process.output()
        if Path("run/checkpoint.pt").exists():
            saved = sum(read("run/checkpoint.pt")["progress"]["event_sizes"].values())
            return next(Path("run").glob("events.*")).stat().st_size > saved

    with Forked(script, words, TOY_PAUSE="0.004") as process:
        wait_for(past_a_checkpoint)
        yield process


@over(SCRIPTS)
@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, -2)]
)
def test_resuming_after_a_signal_is_exact(script, number, status):
    with slow_run(script, "") as process:
        children = psutil.Process(process.pid).children()
        (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
        process.wait()
        output = process.output()
        wait_for(lambda: all(has_ended(child) for child in children))
    assert len(children) >= 2 * (script in WITH_WORKERS)
    assert process.poll() == status and not Path("run/result.json").exists()
    if number != signal.SIGKILL:
        assert f"Stopped at step {read('run/checkpoint.pt')['progress']['steps']:,}" in output
        assert "Traceback" not in output
    train(script, f"{HOPPER} --resume")
    train(script, f"{HOPPER} --run_dir whole")
    assert_same_run("run", "whole")


@over(WITH_WORKERS)
def test_a_killed_worker_ends_the_run_with_an_error(script):
    with slow_run(script, "") as process:
        psutil.Process(process.pid).children()[-1].kill()
        process.wait()
        output = process.output()
    assert process.poll() == 1
    assert output.splitlines()[-1].startswith("error: a worker process died with exit code -9")


@over(WITH_WORKERS)
def test_the_number_of_workers_never_changes_the_result(script):
    for count in range(4):
        train(
            script, f"--env_id Ant-v5 --num_workers {count} --run_dir {count}", max_episode_steps=9
        )
        assert_same_run("0", str(count))


@over(SCRIPTS)
@pytest.mark.parametrize("task", ["Humanoid-v4", "toy_envs:Counter-v0"])
def test_resuming_twice_is_exact(script, task):
    text = f"--env_id {task} --total_time_steps 640 --resume"
    train_until(script, 1, text)
    train_until(script, 200, text)
    train(script, text)
    train(script, f"{text} --run_dir whole")
    assert_same_run("run", "whole")


@over(GRADIENT_SCRIPTS)
def test_an_env_that_does_not_repeat_starts_a_new_episode(script, capsys):
    train_until(script, 64, repeatable=False, length=7)
    assert train(script, "--resume", repeatable=False, length=7)["steps"] == 256
    assert "does not repeat" in capsys.readouterr().out
    steps = [step for step, _ in curves("run")["charts/episodic_return"]]
    assert steps == sorted(set(steps)) and steps[-1] <= 256


@over(GRADIENT_SCRIPTS)
def test_the_replay_log_has_a_limit(script, capsys, monkeypatch):
    monkeypatch.setattr(script, "LONGEST_EPISODE", 10)
    train_until(script, 64, length=-1)
    assert train(script, "--resume", length=-1)["eval_return"] == 30
    assert "too long to replay" in capsys.readouterr().out


@over(SCRIPTS)
def test_resuming_a_finished_run_changes_nothing(script):
    result, before = train(script, "--resume"), contents("run")
    assert train(script, "--resume") == result
    assert contents("run") == before


@over(SCRIPTS)
def test_only_a_longer_budget_may_change(script, capsys, monkeypatch):
    train(script)
    for name, value in ("seed", 2), ("total_time_steps", 192), ("hidden_sizes", 9):
        said = refusal(script, flags(script, f"--run_dir run --resume --{name} {value}"))
        assert f"cannot change --{name}" in said
    before = curves("run")["charts/episodic_return"]
    monkeypatch.setattr(script, "SCRIPT", script.SCRIPT + "# edited")
    assert train(script, "--resume --total_time_steps 512")["steps"] > 450
    assert "the script has changed" in capsys.readouterr().out
    assert curves("run")["charts/episodic_return"][: len(before)] == before


@over(SCRIPTS)
def test_a_run_without_a_checkpoint_is_not_restarted_to_go_further(script):
    train(script, "--checkpoint_secs 0")
    before = contents("run")
    said = refusal(script, flags(script, "--run_dir run --resume --total_time_steps 512"))
    assert "no checkpoint" in said and contents("run") == before


@over(SCRIPTS)
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_off_checkpoint_is_named(script, share):
    train_until(script, 128)
    os.truncate("run/checkpoint.pt", int(share * os.path.getsize("run/checkpoint.pt")))
    before = contents("run")
    assert "checkpoint.pt is cut off" in refusal(script, flags(script, "--run_dir run --resume"))
    assert contents("run") == before


@over(SCRIPTS)
def test_a_full_disk_leaves_the_last_checkpoint_whole(script, monkeypatch):
    def fill_up(content, file, save=torch.save):
        if "checkpoint" not in file.name:
            return save(content, file)
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train_until(script, 128)
    before = Path("run/checkpoint.pt").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", fill_up)
        said = refusal(script, flags(script, "--run_dir run --resume --checkpoint_secs 1e-9"))
    assert "checkpoint.pt" in said and "No space left" in said
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert not list(Path("run").glob("*.partial"))
    train(script, "--resume")
    train(script, "--run_dir whole")
    assert_same_run("run", "whole")


@over(SCRIPTS)
@pytest.mark.parametrize("cause", ["observation", "reward"])
def test_a_non_finite_env_stops_the_run_and_keeps_the_checkpoint(script, cause):
    text = "--run_dir run --checkpoint_secs 1e-9 --total_time_steps 640"
    text += " --num_workers 2" * (script in WITH_WORKERS)
    said = refusal(script, flags(script, text, spoil=cause, spoil_at=43))
    assert f"{cause} is NaN or overflows at episode step 3; the run stopped after step" in said
    assert all(tensor.isfinite().all() for tensor in read("run/checkpoint.pt")["agent"].values())
    assert not Path("run/result.json").exists()


@over(GRADIENT_SCRIPTS)
def test_a_non_finite_loss_stops_the_run(script):
    text = "--run_dir run --checkpoint_secs 1e-9" + " --norm_reward False" * (script in ON_POLICY)
    assert "error: losses/" in refusal(script, flags(script, text, reward=1e30))
    assert all(tensor.isfinite().all() for tensor in read("run/checkpoint.pt")["agent"].values())
