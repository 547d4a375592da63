"""What a run stores, and that it harms nothing else."""

import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    FAMILIES,
    SCRIPTS,
    contents,
    curves,
    flags,
    over,
    read,
    refusal,
    settings,
    train,
)


@over(SCRIPTS)
def test_files(script, capsys):
    result = train(script, "--env_id Pendulum-v1 --total_time_steps 1664 --keep_policies")
    config = read("run/config.json")
    assert (config["format"], config["algorithm"], config["device"]) == (2, script.ALGORITHM, "cpu")
    assert config["args"]["env_id"] == "Pendulum-v1" and "torch" in config["versions"]
    assert Path("run", config["script"]).read_text() == Path(script.__file__).read_text()
    assert read("run/checkpoint.pt")["format"] == 2
    for name in "policy", "best_policy", f"policies/step_{result['steps']}":
        assert read(f"run/{name}.pt")["format"] == 1
    assert result == read("run/result.json")
    assert set(result) == {"steps", "seconds", "sps", "train_return", "eval_return", "eval_std"}
    points = curves("run")["charts/episodic_return"]
    last_tenth = [score for step, score in points if step > 0.9 * result["steps"]]
    assert 0 < len(last_tenth) < len(points)
    assert result["train_return"] == pytest.approx(np.mean(last_tenth))
    assert capsys.readouterr().out.splitlines()[-1].endswith("tensorboard --logdir run")


@over(SCRIPTS)
def test_only_seeds_of_one_experiment_share_a_folder(script, monkeypatch):
    def folder(typed):
        return script.run_folder(script.parse_args(["--env_id", "Ant-v5", *typed.split()]))

    plain = folder("")
    assert re.fullmatch(rf"runs/Ant-v5/{script.__name__}-[0-9a-f]{{8}}/seed_1", plain.as_posix())
    assert folder("--seed 2 --no_cuda --eval_every 7 --resume") == plain.with_name("seed_2")
    assert folder("--hidden_sizes 3 4").parent.name.startswith(
        f"{script.__name__},hidden_sizes=3_4-"
    )
    monkeypatch.setattr(script, "SCRIPT", script.SCRIPT + "# edited")
    assert folder("") != plain


@over(SCRIPTS)
def test_a_name_leaves_out_the_defaults_that_come_with_init_from(script):
    args = script.parse_args(["--init_from", "old", "--exp_name", "new"])
    Path("old").touch()
    assert script.Definition(args).name == "new,init_from=old"


@pytest.mark.parametrize("name", ["../../up", 'a:b*c?"<>|\\', "é" * 400, "$(x) y."])
@over(FAMILIES)
def test_any_name_is_one_safe_folder(script, name):
    args = script.parse_args(["--exp_name", name, "--env_id", "toy_envs:toys/Counter-v0"])
    _, task, experiment, _ = script.run_folder(args).parts
    assert task == "toy_envs_toys_Counter-v0"
    assert re.fullmatch(r"\w[\w-]*", experiment) and len(experiment.encode()) < 255


@over(FAMILIES)
def test_a_run_is_replaced_only_on_request(script):
    train(script, "--keep_policies")
    Path("run/notes.txt").write_text("mine")
    before = contents("run")
    for extra in "", "--resume --overwrite":
        said = refusal(script, flags(script, f"--run_dir run {extra}"))
        assert all(way in said for way in ("--resume", "--overwrite", "--exp_name"))
    assert contents("run") == before
    train(script, "--overwrite --checkpoint_secs 0", reward=1)
    assert Path("run/notes.txt").read_text() == "mine"
    assert not [*Path("run").glob("policies/*"), *Path("run").glob("checkpoint.pt")]
    assert {score for _, score in curves("run")["charts/episodic_return"]} == {5}


@pytest.mark.parametrize("name", ["config.json", "policy.pt", "events.out.tfevents.1"])
@over(FAMILIES)
def test_files_of_other_programs_are_never_replaced(script, name):
    Path(name).write_text('{"mine": 1}')
    assert name in refusal(script, flags(script, "--run_dir . --overwrite"))
    assert Path(name).read_text() == '{"mine": 1}'


@over(FAMILIES)
def test_a_held_folder_is_refused_until_it_is_free(script):
    with ExitStack() as holding:
        script.take_folder(Path("run"), holding)
        assert "another process" in refusal(script, flags(script, "--run_dir run --overwrite"))
    assert train(script)["eval_return"] == 15


@over(FAMILIES)
def test_best_policy_is_that_of_the_best_evaluation(script, monkeypatch):
    scores = iter([1.0, 5.0, 2.0, 3.0])
    monkeypatch.setattr(script, "measure", lambda *_: {"episodic_return": [next(scores)]})
    result = train(script, "--eval_every 64", length=8)
    assert (read("run/best_policy.pt")["steps"], read("run/policy.pt")["steps"]) == (128, 256)
    assert result["eval_return"] == 3


@over(FAMILIES)
def test_reward_stop_needs_two_in_a_row_and_takes_zero(script, monkeypatch):
    scores = iter([1.0, -1.0, 0.0, 0.0, 9.0])
    monkeypatch.setattr(script, "measure", lambda *_: {"episodic_return": [next(scores)]})
    result = train(script, "--eval_every 64 --reward_stop 0 --total_time_steps 640", length=8)
    assert result["steps"] == 256


@over(SCRIPTS)
def test_the_folder_is_one_before_and_after_training(script):
    args = settings(script)
    args.total_time_steps = 2.56e2
    before = script.run_folder(args)
    script.train(args)
    assert script.run_folder(args) == before and (before / "result.json").exists()
    made = script.Args(total_time_steps=1e5, hidden_sizes=[8])
    assert script.run_folder(made) == script.run_folder(
        script.parse_args("--total_time_steps 100000 --hidden_sizes 8".split())
    )
