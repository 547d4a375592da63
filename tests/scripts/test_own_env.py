"""Users' envs: their contract, their seeds, their state and their `info`."""

import os
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import toy_envs
from helpers import (
    FAMILIES,
    ROOT,
    SCRIPTS,
    WITH_WORKERS,
    Forked,
    ars,
    assert_same_run,
    curves,
    flags,
    over,
    read,
    refusal,
    sac,
    settings,
    spo,
    train,
    train_until,
    values,
    weights,
)
from runtools import play, report
from runtools.report.runs import RETURN

QUIRKY = "--env_id toy_envs:Quirky-v0"
PAGE = (ROOT / "docs/own_env.md").read_text()


pytestmark = pytest.mark.usefixtures("forget_modules")


@over(WITH_WORKERS)
def test_an_env_with_threads_trains_with_workers(script):
    words = flags(script, f"{QUIRKY} --num_workers 2", quirk="threads")
    with Forked(script, words) as run:
        assert run.wait() == 0, run.output()


@over(WITH_WORKERS)
def test_an_env_that_a_program_registered_reaches_the_workers(script):
    gym.register("Mine-v0", lambda: toy_envs.Counter(reward=2))
    assert train(script, "--env_id Mine-v0 --num_workers 2")["train_return"] == 10


@over(FAMILIES)
@pytest.mark.parametrize(
    ("quirk", "said"),
    [
        ("bare_reset", "reset must return (observation, info)"),
        ("no_seed", "reset must take the keywords seed and options"),
        ("four_values", "step must return (observation, reward, terminated, truncated, info)"),
        ("no_info", "must return a dict as its info, not None"),
        ("long_obs", "an observation does not fit Box"),
        ("short_obs", "an observation does not fit Box"),
        ("two_rewards", "reward must be one number"),
    ],
)
def test_a_broken_contract_is_named_before_a_folder_exists(script, quirk, said):
    assert said in refusal(script, flags(script, QUIRKY, quirk=quirk)) and os.listdir() == []


@over(FAMILIES)
@pytest.mark.parametrize("quirk", ["array_reward", "info_at_the_end", "lists"])
def test_harmless_habits_train_as_the_clean_form_does(script, quirk, capsys):
    result = train(script, QUIRKY, quirk=quirk)
    train(script, f"{QUIRKY} --run_dir clean")
    assert_same_run("run", "clean")
    assert "repeat" not in capsys.readouterr().out
    if quirk == "array_reward":
        assert play.play(["run"])["mean_return"] == result["eval_return"]


@over(FAMILIES)
@pytest.mark.parametrize("quirk", ["numpy", "python", "ignores_seed", "seeded_once"])
def test_an_env_that_does_not_follow_its_seed_gets_one_notice(script, quirk, capsys):
    train(script, QUIRKY, quirk=quirk)
    assert capsys.readouterr().out.count("its runs do not repeat") == 1
    train(script, f"{QUIRKY} --run_dir again", quirk=quirk)
    assert (curves("run") == curves("again")) == (quirk != "ignores_seed")


@pytest.mark.parametrize("quirk", ["numpy", "python"])
def test_each_worker_has_its_own_seeded_global_generators(quirk):
    def starts(seed):
        args = settings(spo, f"{QUIRKY} --num_workers 4 --seed {seed}", quirk=quirk)
        with ExitStack() as cleanup:
            shares = spo.Workers(args, cleanup, 4).map(spo.save_envs, [()] * 4)
        return [state["obs"][0] for (state,) in shares]

    assert starts(1) == starts(1) and len({*starts(1), *starts(2)}) == 8


MINE = """
import gymnasium as gym, toy_envs
gym.register("Mine-v0", lambda: toy_envs.Counter(reward=1))
"""


def test_rl_play_works_from_another_folder_and_imports_a_copy_only_when_asked(
    monkeypatch, forget_modules
):
    Path("project").mkdir()
    with monkeypatch.context() as patch:
        patch.chdir("project")
        Path("mine.py").write_text(MINE)
        train(sac, "--env_id mine:Mine-v0")
    forget_modules()
    assert play.play(["project/run"])["mean_return"] == 5
    forget_modules()
    os.remove("project/mine.py")
    assert "add --use_script" in refusal(play, ["project/run"])
    assert play.play(["project/run", "--use_script"])["mean_return"] == 5


def write_examples():
    blocks = re.findall(r"(?s)```(?:xml|python)\n(.*?)```", PAGE)
    for name, text in zip(["cart.xml", "cart.py", "wrapped.py", "lessons.py"], blocks, strict=True):
        Path(name).write_text(text)


def manuals_command(word):
    """Its script, and its flags after those that make a run tiny."""
    command, *words = shlex.split(re.search(rf"(?m)^rl-.*{word}.*", PAGE)[0])
    (script,) = (script for script in SCRIPTS if command == f"rl-{script.ALGORITHM}")
    return script, [*flags(script, "--run_dir run"), *words[:-2]]


def test_the_manuals_model_is_recorded_with_what_it_includes_and_played_as_it_was(
    monkeypatch, forget_modules
):
    write_examples()
    Path("parts").mkdir()
    os.rename("cart.xml", "parts/body.xml")
    Path("cart.xml").write_text('<mujoco><include file="parts/body.xml"/></mujoco>')
    script, words = manuals_command("cart:Park")
    result, before = script.train(args := script.parse_args(words)), script.Definition(args).hash
    assert 0 < values("eval/distance")[0] < 1.5 and len(values("info/distance")) == 4
    Path("parts/body.xml").write_text(Path("parts/body.xml").read_text().replace('"5"', '"50"'))
    assert script.Definition(args).hash != before
    forget_modules()
    shutil.move("run", "parts/run")
    monkeypatch.chdir("parts")
    assert play.play(["run"])["mean_return"] == result["eval_return"]


def test_the_manuals_wrappers():
    write_examples()
    script, words = manuals_command("wrapped:Hidden")
    script.train(script.parse_args([*words, "--num_envs", "1"]))
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    assert values("charts/episodic_length") == [100, 100] and rows[0, 0] > np.cos(0.3)
    assert rows[5, 2:6].equal(rows[5, 6:10]) and not rows[5, :2].equal(rows[5, 2:4])


def test_the_manuals_curriculum_widens_and_resumes_exactly():
    write_examples()
    script, words = manuals_command("lessons:Widening")
    text = f"{' '.join(words[-2:])} --num_envs 1"
    train_until(script, 101, text, max_episode_steps=2)
    train(script, f"{text} --resume", max_episode_steps=2)
    train(script, f"{text} --run_dir whole", max_episode_steps=2)
    assert_same_run("run", "whole")
    (rows,) = read("run/checkpoint.pt")["buffer"]["pieces"]
    assert rows[:20:2, 0].min() > np.cos(0.1 * np.pi) and rows[200::2, 0].min() < 0


def test_the_manuals_dm_control_task_trains_and_its_id_needs_shimmy():
    script, words = manuals_command("shimmy:dm_control")
    with Forked(script, [*words, "--eval_episodes", "1"], MUJOCO_GL="disable") as run:
        assert run.wait() == 0, run.output()
    assert 100 < read("run/result.json")["eval_return"] <= 1000
    bare = "dm_control/cartpole-balance-v0"
    assert f"write shimmy:{bare}" in refusal(play, ["run", "--env_id", bare])


@over(SCRIPTS)
def test_a_curriculum_with_state_dict_resumes_exactly_with_any_workers(script, capsys):
    text = "--env_id toy_envs:SavedLessons-v0 --total_time_steps 512"
    train_until(script, 128, text)
    train_until(script, 320, f"{text} --resume" + " --num_workers 2" * (script in WITH_WORKERS))
    train(script, f"{text} --resume")
    train(script, f"{text} --run_dir whole")
    assert_same_run("run", "whole")
    assert not re.search("not exact|not repeat", capsys.readouterr().out)
    assert values(RETURN)[-1] > 5 * values(RETURN)[0]


@over(SCRIPTS)
@pytest.mark.parametrize("length", [5, 8], ids=["in_an_episode", "between_episodes"])
def test_a_curriculum_without_state_dict_says_that_its_resume_is_not_exact(script, length, capsys):
    train_until(script, 128, "--env_id toy_envs:Lessons-v0", length=length)
    assert "repeat" not in capsys.readouterr().out
    train(script, "--env_id toy_envs:Lessons-v0 --resume", length=length)
    assert "resuming is not exact" in capsys.readouterr().out


def test_a_state_that_only_a_pickle_could_hold_is_named_and_the_env_trains(capsys, monkeypatch):
    monkeypatch.setattr(toy_envs.SavedLessons, "state_dict", lambda self: {"seen": {1, 2}})
    train(spo, "--env_id toy_envs:SavedLessons-v0")
    assert "state_dict is not saved: it holds a set" in capsys.readouterr().out and weights("run")


@over(FAMILIES)
def test_log_info_goes_through_workers_and_a_resume_into_a_report(script):
    text = f"{QUIRKY} --log_info score is_near" + " --num_workers 2" * (script in WITH_WORKERS)
    train_until(script, 128, text)
    train(script, f"{text} --resume")
    logged = curves("run")
    assert logged["info/score"] == logged[RETURN] and set(values("info/is_near")) <= {0, 1}
    assert logged["eval/score"] == logged["eval/episodic_return"]
    if script is ars:
        report.report(["run", "--tag", "info/score"])
        assert "| info/score |" in Path("report/returns.md").read_text()


@over(SCRIPTS)
def test_each_env_gets_its_own_kwargs(script):
    result = train(script, "--env_id toy_envs:Wage-v0", config={"wage": 5})
    assert (result["train_return"], result["eval_return"]) == (25, 25)
    assert read("run/config.json")["args"]["env_kwargs"] == {"config": {"wage": 5}}
    assert play.play(["run"])["mean_return"] == 25


@over(SCRIPTS)
def test_a_curriculum_is_evaluated_and_played_at_the_level_of_training(script):
    result = train(script, "--env_id toy_envs:SavedLessons-v0 --eval_every 64")
    # Each reset adds 3 to the reward of five steps. Training's env 0 has had so many:
    resets = 7 if script is ars else 13
    assert result["eval_return"] == 5 * (3 + 3 * (resets + 1.5))
    for typed in [], ["--use_script"]:
        assert play.play(["run", *typed])["mean_return"] == result["eval_return"]


@over(SCRIPTS)
def test_an_episode_that_says_nothing_of_success_has_failed(script):
    train(script, QUIRKY, quirk="tells_if_it_wins")
    assert values("eval/success_rate") == [play.play(["run"])["success_rate"]] == [0.5]


@over(SCRIPTS)
@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
)
def test_a_normalising_wrapper_is_refused_for_our_flags(script, wrapper):
    gym.register("Mine-v0", lambda: wrapper(toy_envs.Counter()))
    assert "--norm_obs" in refusal(script, flags(script, "--env_id Mine-v0")) and not os.listdir()


@over(SCRIPTS)
@pytest.mark.parametrize(
    ("task", "options", "said"),
    [
        ("Aim", {"actions": "stuck"}, "has no range"),
        ("Aim", {"actions": "counts"}, "declare whole numbers as Discrete or MultiDiscrete"),
        ("Quirky", {"quirk": "late_bounds"}, "has changed its actions to Box(-4.0, 4.0"),
    ],
)
def test_actions_that_would_be_wrong_are_refused(script, task, options, said):
    assert said in refusal(script, flags(script, f"--env_id toy_envs:{task}-v0", **options))
    assert os.listdir() == []
