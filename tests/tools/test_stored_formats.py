"""What a release stored opens in every later one.

Each folder in samples holds a stopped run of each script. Never regenerate one: a new format adds a
folder. Beside each run, <script>_resumed.json holds what its release reached on resuming it.
"""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import toy_envs
from helpers import (
    ROOT,
    SCRIPTS,
    ars,
    contents,
    curves,
    import_file,
    over,
    ppo,
    read,
    refusal,
    sac,
    spo,
    table,
    td3,
    train,
)
from runtools import manage, play, report
from runtools.manage import upgrade
from runtools.manage.stored import find_runs
from runtools.sweep import probe

SAMPLES = ROOT / "tests/samples"


@pytest.fixture(autouse=True)
def asking_in_this_process(monkeypatch, request):
    """It spares each upgrade the seconds that a new process takes to import torch."""

    def ask(script, commands, *_, try_them):
        module = sys.modules[script.stem]
        with monkeypatch.context() as patch:
            patch.setattr(module.Run, "start", module.Run.start)  # which the trial replaces
            return [probe.answer(vars(module), words, try_them) for words in commands]

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    if "from_another_folder" not in request.node.name:
        monkeypatch.setattr(upgrade, "ask", ask)


def as_in_format_1(checkpoint):
    """The weights, and Adam's state as one vector for each group of parameters."""
    found = {name: tensor.flatten().tolist() for name, tensor in checkpoint["agent"].items()}
    optimizer = checkpoint.get("learner", checkpoint).get("optimizer", {"param_groups": []})
    names = (
        ["critics_optimizer", "actor_optimizer", "alpha_optimizer"]
        if "learner" in checkpoint
        else ["optimizer"]
    )
    for name, group in zip(names, optimizer["param_groups"], strict=False):
        states = [optimizer["state"][index] for index in group["params"]]
        found[f"{name}.0.step"] = list({state["step"].item() for state in states})
        for key in "exp_avg", "exp_avg_sq":
            found[f"{name}.0.{key}"] = torch.cat(
                [state[key].flatten() for state in states]
            ).tolist()
    return found


@over(SCRIPTS)
@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_stored_run_resumes_to_its_releases_weights_and_is_reported(script, version):
    sample = SAMPLES / version / script.ALGORITHM
    shutil.copytree(sample, "run")
    before, stored = curves("run"), read("run/config.json")
    words = [*(sample / "flags.txt").read_text().split(), "--run_dir", "run", "--resume"]
    if version == "format1":
        assert refusal(script, words).endswith("first run rl-runs run --upgrade")
        for _ in range(2):
            manage.manage(["run", "--upgrade"])
        for name in "checkpoint.pt", "config.json":
            assert (
                Path("run", name.replace(".", ".format1.")).read_bytes()
                == (sample / name).read_bytes()
            )
    assert script.train(script.parse_args(words))["steps"] >= stored["args"]["total_time_steps"]
    assert version == "format2" or read("run/config.json")["hash"] == stored["hash"]
    reached = as_in_format_1(read("run/checkpoint.pt"))
    for name, expected in read(f"{sample}_resumed.json").items():
        assert reached[name] == pytest.approx(expected, rel=1e-4, abs=1e-6), name
    assert all(curves("run")[tag][: len(points)] == points for tag, points in before.items())
    report.report(["run"])
    assert script.ALGORITHM.upper() in Path("report/returns.md").read_text()


@over(SCRIPTS)
@pytest.mark.parametrize("version", ["format1", "format2"])
def test_a_lone_stored_policy_plays_and_starts_new_runs(script, version):
    sample = SAMPLES / version / script.ALGORITHM
    shutil.copy(sample / "policy.pt", "lone.pt")
    _, stored_return, _ = read(sample / "checkpoint.pt")["progress"]["evaluations"][-1]
    played = play.play(["lone.pt", "--episodes", "2"])
    assert played["mean_return"] == pytest.approx(stored_return, rel=1e-5)
    train(ars, "--env_id toy_envs:Aim-v0 --total_time_steps 1 --init_from lone.pt")
    assert curves("run")["eval/episodic_return"][0] == (0, pytest.approx(stored_return, rel=1e-5))
    assert train(script, f"{(sample / 'flags.txt').read_text()} --init_from lone.pt --overwrite")


def released(script, commit, edit=""):
    """The script as a commit had it."""
    name = Path(script.__file__).name
    shown = subprocess.run(["git", "-C", ROOT, "show", f"{commit}:{name}"], capture_output=True)
    if shown.returncode:
        pytest.skip("needs the project's history")
    Path(commit).mkdir()
    Path(commit, name).write_bytes(shown.stdout + edit.encode())
    return import_file(Path(commit, name), f"{script.ALGORITHM}_{commit}")


def stop(old, text, step=140):
    def interrupting(run, *arguments, advance=old.Run.advance, **options):
        if run.steps >= step:
            signal.raise_signal(signal.SIGTERM)
        advance(run, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(old.Run, "advance", interrupting)
        train(old, text)


DRIFT, LESSONS = "--env_id toy_envs:Drift-v0", "--env_id toy_envs:SavedLessons-v0"


@pytest.mark.parametrize(
    ("commit", "script", "text"),
    [
        *((commit, script, DRIFT) for commit in ("7d56271", "b28a033") for script in SCRIPTS),
        ("7d56271", ars, f"{DRIFT} --init_from first"),
        ("7d56271", td3, "--env_id toy_envs:Bits-v0 --her future --noise ou"),
        ("b28a033", spo, f"{LESSONS} --tuned --init_from first"),
        ("b28a033", ppo, f"{DRIFT} --optimizer rmsprop --value_lr 1e-3 --action_std 1 0.5"),
        ("b28a033", ppo, "--env_id CartPole-v1 --postprocessor variation_dim --value_norm popart"),
        ("b28a033", sac, f"{LESSONS} --tuned --no_autotune"),
        ("b28a033", td3, f"{DRIFT} --tuned"),  # which has since taken on a flag of its own
        ("b28a033", ars, f"{LESSONS} --num_experts 2"),
    ],
    ids=lambda x: getattr(x, "ALGORITHM", x),
)
def test_a_releases_run_plays_and_finishes_as_it_would_have(commit, script, text, capsys):
    old, text = released(script, commit), f"{text} --total_time_steps 384 --eval_every 64"
    if "--init_from" in text:
        train(old, f"{text.replace('--init_from', '--run_dir')} --seed 2")
    stop(old, text)
    shutil.copytree("run", "whole")
    release = old if commit == "b28a033" else released(script, "b28a033")
    train(release, f"{text} --run_dir whole --resume")
    before = read("run/config.json")["hash"]
    shutil.rmtree("first", ignore_errors=True)
    assert play.play(["run", "--use_script"]) == play.play(["run"])
    manage.manage(["run", "--upgrade"])
    assert play.play(["run", "--use_script"]) == play.play(["run"])
    script.train(script.parse_args("--resume --run_dir run".split()))
    agents = [read(f"{folder}/policy.pt")["agent"] for folder in ("run", "whole")]
    torch.testing.assert_close(*agents, rtol=1e-4, atol=1e-5)
    assert read("run/config.json")["hash"] == before
    assert "not exact" not in capsys.readouterr().out


def test_tuned_sac_starts_from_a_releases_tuned_policy_with_its_value_network():
    train(released(sac, "b28a033"), "--tuned --run_dir first")
    train(sac, "--tuned --init_from first --learning_rate 0")
    old, new = (read(f"{folder}/policy.pt")["agent"] for folder in ("first", "run"))
    assert new["value.0.weight"].equal(old["value.0.weight"])


def test_runs_are_upgraded_and_finished_from_another_folder_with_their_envs_as_they_were(
    monkeypatch, capsys, forget_modules
):
    Path("project").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("project")
        Path("mine.py").write_text(
            "import gymnasium as g, toy_envs\ng.register('Mine-v0', toy_envs.Counter)"
        )
        old = released(td3, "b28a033")
        train(old, "--env_id mine:Mine-v0 --run_dir runs/1")
        stop(old, "--env_id mine:Mine-v0 --run_dir runs/2 --seed 2")
        stop(released(td3, "7d56271", "# edited"), "--run_dir runs/edited")
        Path("mine.py").write_text("raise SystemExit('edited since')")
    manage.manage(["project", "--upgrade", "--resume", "--gpus", "0"])
    assert "edited: its script was edited" in capsys.readouterr().out
    assert read("project/runs/edited/config.json")["format"] == 1
    report.report(["project"])
    assert [(row["Task"], row["Seeds"]) for row in table()] == [
        ("mine:Mine-v0", "2"),
        ("toy_envs:Counter-v0", "1"),
    ]


def test_an_upgrade_that_fails_or_is_cut_short_loses_nothing(monkeypatch):
    shutil.copytree(SAMPLES / "format1/sac", "run")
    original = Path("run/checkpoint.pt").read_bytes()
    Path("run/checkpoint.pt").write_bytes(original[:-9])
    assert "cut off, damaged" in refusal(manage, ["run", "--upgrade"])
    assert read("run/config.json")["format"] == 1
    Path("run/checkpoint.pt").write_bytes(original)
    for moves in range(5):  # each try gets further
        left = iter(range(moves))
        with monkeypatch.context() as patch, suppress(StopIteration):
            patch.setattr(Path, "replace", lambda a, b, left=left: (next(left), os.replace(a, b)))
            manage.manage(["run", "--upgrade"])
    assert Path("run/checkpoint.format1.pt").read_bytes() == original
    assert sac.train(sac.parse_args("--resume --run_dir run".split()))["steps"] == 48


def test_a_run_that_todays_script_refuses_is_left_for_its_own_or_brought_back(
    monkeypatch, capsys, forget_modules
):
    gym.register("Mine-v0", lambda: gym.wrappers.NormalizeReward(toy_envs.Counter()))
    old = released(spo, "b28a033")
    stop(old, "--env_id Mine-v0")
    before = contents("run")
    manage.manage(["run", "--upgrade"])
    assert "today's script refuses it" in capsys.readouterr().out and contents("run") == before
    with monkeypatch.context() as patch:  # as an earlier release upgraded it
        patch.setattr(probe, "refusal", lambda *_: "")
        manage.manage(["run", "--upgrade"])
    assert read("run/config.json")["format"] == 2
    manage.manage(["run", "--upgrade"])
    assert "Brought back" in capsys.readouterr().out and before.items() <= contents("run").items()
    assert train(old, "--env_id Mine-v0 --resume")["steps"] == 256


def test_a_second_upgrade_at_once_leaves_the_originals():
    shutil.copytree(SAMPLES / "format1/sac", "run")
    late = find_runs([Path("run")])
    manage.manage(["run", "--upgrade"])
    after = contents("run")
    assert upgrade.upgrade_all(late) == [] and contents("run") == after
    assert read("run/config.format1.json")["format"] == 1


@pytest.mark.parametrize(("task", "rows"), [(LESSONS, 2), (DRIFT, 1)])
def test_a_curriculum_that_finished_after_its_upgrade_is_not_averaged_with_one_before(task, rows):
    old = released(spo, "b28a033")
    train(old, f"{task} --run_dir runs/1")
    stop(old, f"{task} --run_dir runs/2 --seed 2")
    manage.manage(["runs", "--upgrade"])
    spo.train(spo.parse_args("--resume --run_dir runs/2".split()))
    report.report(["runs"])
    assert len(table()) == rows


@over(SCRIPTS)
def test_a_tuned_run_of_format_2_finishes_as_it_would_have(script):
    old, text = released(script, "90d240b"), DRIFT + " --tuned" * (script is not ars)
    stop(old, text)
    shutil.copytree("run", "whole")
    train(old, f"{text} --run_dir whole --resume")
    script.train(script.parse_args("--resume --run_dir run".split()))
    agents = [read(f"{folder}/policy.pt")["agent"] for folder in ("run", "whole")]
    torch.testing.assert_close(*agents, rtol=1e-4, atol=1e-5)
