"""Users' envs: their contract, their seeds, their files, their memory and their `info`."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import toy_envs
from helpers import (
    ROOT,
    SCRIPTS,
    WITH_WORKERS,
    Forked,
    ars,
    assert_same_run,
    curves,
    flags,
    over,
    ppo,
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
from runtools import play, policy, report
from runtools.report.runs import RETURN, read_groups

QUIRKY = "--env_id toy_envs:Quirky-v0"
PAGE = (ROOT / "docs/own_env.md").read_text()


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    forget_modules()


def forget_modules():
    for name in "mine", "cart", "wrapped", "lessons":
        sys.modules.pop(name, None)
    for name in "Mine-v0", "Park-v0":
        gym.registry.pop(name, None)
    sys.path[:] = [folder for folder in sys.path if "pytest-of" not in folder]


@over(WITH_WORKERS)
def test_an_env_with_threads_trains_with_workers(script):
    words = flags(script, f"{QUIRKY} --num_workers 2", quirk="threads")
    with Forked(script, words) as run:
        assert run.wait() == 0, run.output()


@over(WITH_WORKERS)
def test_an_env_that_a_program_registered_reaches_the_workers(script):
    gym.register("Mine-v0", lambda: toy_envs.Counter(reward=2))
    assert train(script, "--env_id Mine-v0 --num_workers 2")["train_return"] == 10


@over(SCRIPTS)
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


@over(SCRIPTS)
@pytest.mark.parametrize("quirk", ["array_reward", "info_at_the_end", "lists"])
def test_harmless_habits_train_as_the_clean_form_does(script, quirk, capsys):
    result = train(script, QUIRKY, quirk=quirk)
    train(script, f"{QUIRKY} --run_dir clean")
    assert_same_run("run", "clean")
    assert "repeat" not in capsys.readouterr().out
    if quirk == "array_reward":
        assert play.play(["run"])["mean_return"] == result["eval_return"]


@over(SCRIPTS)
@pytest.mark.parametrize("quirk", ["numpy", "python", "ignores_seed"])
def test_an_env_that_does_not_follow_its_seed_gets_one_notice(script, quirk, capsys):
    train(script, QUIRKY, quirk=quirk)
    assert capsys.readouterr().out.count("its runs do not repeat") == 1
    train(script, f"{QUIRKY} --run_dir again", quirk=quirk)
    assert (curves("run") == curves("again")) == (quirk != "ignores_seed")


@pytest.mark.parametrize("quirk", ["numpy", "python"])
def test_each_worker_has_its_own_seeded_global_generators(quirk):
    def starts(seed):
        pool = spo.EnvPool(settings(spo, f"{QUIRKY} --num_workers 4 --seed {seed}", quirk=quirk))
        found = [state["obs"][0] for state in pool.save()]
        pool.close()
        return found

    assert starts(1) == starts(1) and len({*starts(1), *starts(2)}) == 8


MINE = """
import gymnasium as gym, toy_envs
gym.register("Mine-v0", lambda: toy_envs.Counter(reward=1))
"""


@over(SCRIPTS)
def test_an_edited_module_is_another_experiment(script, capsys):
    Path("mine.py").write_text(MINE)
    args = settings(script, "--env_id mine:Mine-v0 --resume")
    assert script.train(args)["eval_return"] == 5
    first = script.run_folder(args)
    forget_modules()
    Path("mine.py").write_text(MINE.replace("reward=1", "reward=100"))
    assert script.train(args)["eval_return"] == 500
    assert len(read_groups([Path("runs")], RETURN, False)[0]) == 2
    assert [file.read_text() for file in first.glob("env-*/mine.py")] == [MINE]
    train(script, f"--env_id mine:Mine-v0 --resume --run_dir {first}")
    assert "the env's files have changed" in capsys.readouterr().out


def test_a_package_counts_whole_and_the_order_of_keys_does_not():
    def folder(**env_kwargs):
        return spo.run_folder(settings(spo, "--env_id mine.tasks:Mine-v0", **env_kwargs))

    Path("mine").mkdir()
    for name in "__init__", "tasks", "helper":
        Path(f"mine/{name}.py").touch()
    before = folder(a=1, b=2)
    assert folder(b=2, a=1) == before
    Path("mine/helper.py").write_text("SCALE = 2")
    assert folder(a=1, b=2) != before


def test_rl_play_works_from_another_folder_and_imports_a_copy_only_when_asked(monkeypatch):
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


def test_the_manuals_model_is_recorded_with_what_it_includes_and_played_as_it_was(monkeypatch):
    write_examples()
    Path("parts").mkdir()
    os.rename("cart.xml", "parts/body.xml")
    Path("cart.xml").write_text('<mujoco><include file="parts/body.xml"/></mujoco>')
    script, words = manuals_command("cart:Park")
    result, before = script.train(args := script.parse_args(words)), script.experiment_hash(args)
    assert 0 < values("eval/distance")[0] < 1.5 and len(values("info/distance")) == 4
    Path("parts/body.xml").write_text(Path("parts/body.xml").read_text().replace('"5"', '"50"'))
    assert script.experiment_hash(args) != before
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
    for said in refusal(ppo, ["--env_id", bare]), refusal(play, ["run", "--env_id", bare]):
        assert f'"mujoco<3.12", and write shimmy:{bare}' in said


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


@over(SCRIPTS)
def test_log_info_goes_through_workers_and_a_resume_into_a_report(script, capsys):
    text = f"{QUIRKY} --log_info score is_near typo" + " --num_workers 2" * (script in WITH_WORKERS)
    train_until(script, 128, text)
    assert capsys.readouterr().out.count("--log_info typo: the first episode") == 1
    train(script, f"{text} --resume")
    logged = curves("run")
    assert logged["info/score"] == logged[RETURN] and set(values("info/is_near")) <= {0, 1}
    assert logged["eval/score"] == logged["eval/episodic_return"] and "info/typo" not in logged
    if script is ars:
        report.report(["run", "--tag", "info/score"])
        assert "| info/score |" in Path("report/returns.md").read_text()


def test_a_policy_takes_a_batch():
    train(spo)
    act, obs = policy.load("run"), np.random.default_rng(0).normal(size=(3, 3))
    expected = np.array([act(row) for row in obs])
    assert np.array_equal(act(obs), expected) and np.array_equal(act(obs.tolist()), expected)
    assert np.array_equal(act.batch(obs[:1]), expected[:1]) and act(obs[:1]).shape == (2,)


@pytest.mark.parametrize(("task", "options"), [("Dot", {}), ("Aim", {"actions": "dict"})])
def test_a_policy_drives_a_vector_env(task, options):
    train(ppo, f"--env_id toy_envs:{task}-v0", **options)
    envs = gym.make_vec(f"toy_envs:{task}-v0", 3, disable_env_checker=True, **options)
    obs, _ = envs.reset(seed=0)
    assert envs.action_space.contains(policy.load("run")(obs))


def test_the_manual_finds_the_folder_that_train_wrote():
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/runs.md").read_text())
    tiny = "total_time_steps=128, num_steps=8, num_workers=0, torch_threads=1, eval_episodes=1"
    exec(example.replace("total_time_steps=1e5", tiny), names := {})
    assert read(names["folder"] / "result.json") == names["result"]
    assert names["actions"].shape == (4, 1)
