"""A stopped run goes on as if it had never stopped, and a failure loses nothing."""

import errno
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch

from helpers import (
    FAMILIES,
    GRADIENT_SCRIPTS,
    ON_POLICY,
    SCRIPTS,
    WITH_WORKERS,
    Forked,
    ars,
    assert_same_run,
    contents,
    curves,
    edited,
    flags,
    has_ended,
    over,
    ppo,
    read,
    refusal,
    spo,
    td3,
    train,
    train_until,
    wait_for,
)

HOPPER = "--env_id toy_envs:PausingHopper-v0 --total_time_steps 1024 --eval_every 256"


@contextmanager
def slow_run(script, text):
    """A real process that has logged points beyond its latest checkpoint."""
    text += " --num_workers 2" * (script in WITH_WORKERS)
    words = flags(script, f"{HOPPER} --run_dir run --checkpoint_secs 0.2 {text}")

    def past_a_checkpoint():
        assert process.poll() is None, process.output()
        if Path("run/checkpoint.pt").exists():
            saved = sum(read("run/checkpoint.pt")["progress"]["event_sizes"].values())
            return next(Path("run").glob("events.*")).stat().st_size > saved

    with Forked(script, words, TOY_PAUSE="0.008") as process:
        wait_for(past_a_checkpoint)
        yield process


@pytest.mark.parametrize(
    ("script", "number", "status"),
    [
        *((script, signal.SIGKILL, -9) for script in FAMILIES),
        (ppo, signal.SIGTERM, 143),
        (td3, signal.SIGINT, -2),
        (ars, signal.SIGINT, -2),
    ],
    ids=lambda x: getattr(x, "ALGORITHM", x),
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


@over([spo, ars])
def test_a_killed_worker_ends_the_run_with_an_error(script):
    with slow_run(script, "") as process:
        psutil.Process(process.pid).children()[-1].kill()
        process.wait()
        output = process.output()
    assert process.poll() == 1
    assert output.splitlines()[-1].startswith("error: a worker process died with exit code -9")


@over(WITH_WORKERS)
def test_the_number_of_workers_never_changes_the_result(script):
    for count in 0, 1, 3:
        train(
            script, f"--env_id Ant-v5 --num_workers {count} --run_dir {count}", max_episode_steps=9
        )
        assert_same_run("0", str(count))


@over(SCRIPTS)
def test_resuming_twice_is_exact(script):
    text = "--env_id Humanoid-v4 --total_time_steps 448 --resume"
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
    assert "resuming is not exact" in capsys.readouterr().out


@over(FAMILIES)
def test_resuming_a_finished_run_changes_nothing(script):
    result, before = train(script, "--resume"), contents("run")
    assert train(script, "--resume") == result
    assert contents("run") == before


@over(FAMILIES)
def test_only_a_longer_budget_may_change(script):
    train(script)
    for name, value in ("seed", 2), ("total_time_steps", 192), ("hidden_sizes", 9):
        said = refusal(script, flags(script, f"--run_dir run --resume --{name} {value}"))
        assert "--resume cannot" in said and f"--{name} from" in said
    before = curves("run")["charts/episodic_return"]
    assert train(script, "--resume --total_time_steps 512")["steps"] > 450
    assert curves("run")["charts/episodic_return"][: len(before)] == before


@over(FAMILIES)
def test_a_finished_run_is_not_passed_off_as_evaluated_anew(script):
    train(script)
    said = refusal(script, flags(script, "--run_dir run --resume --eval_episodes 100"))
    assert "rl-play --episodes" in said


@over(FAMILIES)
def test_a_resume_without_a_checkpoint_keeps_the_policies_and_names_overwrite(script):
    text = "--checkpoint_secs 0 --keep_policies --eval_every 64 --resume"
    train_until(script, 192, text)
    before = contents("run")
    assert "--overwrite" in refusal(script, flags(script, f"{text} --run_dir run"))
    assert contents("run") == before and "run/best_policy.pt" in before


@over(SCRIPTS)
def test_a_users_own_optimiser_and_schedule_resume_as_they_were(script):
    own = """
        extra = torch.optim.Adam([nn.Parameter(torch.zeros(1))], 8e-4)
        run.start(extra=extra, """
    block = "# a stop waits for the end of this block\n                "
    decay = "extra.param_groups[0]['lr'] *= np.float64(0.8)\n                "
    copy = edited(
        script,
        {
            "\n        run.start(": own,
            block: f"{block}{decay}",
        },
    )
    train_until(copy, 128)
    train(copy, "--resume")
    train(copy, "--run_dir whole")
    rates = [read(f"{x}/checkpoint.pt")["extra"]["param_groups"][0]["lr"] for x in ("run", "whole")]
    assert rates[0] == rates[1] < 4.1e-4


def test_a_real_limit_on_files_is_named_as_the_cause():
    """Part of the way through a file, torch reports an "unexpected pos" in its place."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in 100, 5_000, 50_000, 400_000:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        try:
            with pytest.raises(spo.RunError, match=r"big.pt: .*File too large"):
                spo.write(Path("big.pt"), {"small": torch.ones(9), "large": torch.ones(100_000)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert os.listdir() == []


@over(FAMILIES)
def test_a_run_without_a_checkpoint_is_not_restarted_to_go_further(script):
    train(script, "--checkpoint_secs 0")
    before = contents("run")
    said = refusal(script, flags(script, "--run_dir run --resume --total_time_steps 512"))
    assert "no checkpoint" in said and contents("run") == before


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
    assert f"{cause} is NaN or overflows at episode step 3" in said
    assert all(tensor.isfinite().all() for tensor in read("run/checkpoint.pt")["agent"].values())
    assert not Path("run/result.json").exists()


@over(GRADIENT_SCRIPTS)
def test_a_non_finite_loss_stops_the_run(script):
    text = "--run_dir run --checkpoint_secs 1e-9" + " --norm_reward False" * (script in ON_POLICY)
    assert "error: losses/" in refusal(script, flags(script, text, reward=1e30))
    assert all(tensor.isfinite().all() for tensor in read("run/checkpoint.pt")["agent"].values())


DRIFT = "--env_id toy_envs:Drift-v0 --seed 3"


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
