"""train_return, evaluations and infos are the policy's, whatever a batch's habits."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import toy_envs
from helpers import (
    FAMILIES,
    curves,
    flags,
    over,
    ppo,
    refusal,
    sac,
    spo,
    table,
    train,
    train_until,
    values,
)
from runtools import play, report
from runtools.report.runs import RETURN

CLOCK = "--env_id faulty_batches:Clock-v0"
WAVES = f"{CLOCK} --num_envs 128 --num_steps 50 --update_epochs 1"
TRIPS = {"habit": "trips", "length": 200}
EACH_LOOP = [ppo, sac]


def budget(steps_of_each):
    return f"--total_time_steps {128 * steps_of_each}"


@pytest.mark.parametrize("steps", [400, 550, 600, 750])
def test_train_return_is_near_the_true_mean_wherever_the_waves_are(steps):
    result = train(ppo, f"{WAVES} {budget(steps)}", **TRIPS)
    assert result["train_return"] == pytest.approx(102.5, abs=25)  # three standard errors


def test_it_is_so_with_many_single_envs_too():
    text = f"{WAVES} --env_id faulty_batches:Trips-v0 {budget(550)}"
    assert train(spo, text)["train_return"] == pytest.approx(102.5, abs=25)


@pytest.mark.parametrize("more", [150, 450])
def test_it_is_so_after_a_resume_and_a_report_shows_no_dips(more):
    train_until(ppo, 128 * 450, f"{WAVES} {budget(450 + more)}", **TRIPS)
    result = train(ppo, f"{WAVES} {budget(450 + more)} --resume", **TRIPS)
    assert result["train_return"] == pytest.approx(102.5, abs=25)
    report.report(["run", "--tag", "charts/episodic_return", "charts/episodic_length"])
    curve = [float(row["Training return"]) for row in table("curves") if row["Training return"]]
    assert 75 < min(curve) and max(curve) < 130
    assert float(table()[0]["charts/episodic_length"]) == pytest.approx(102.5, abs=25)


def test_a_report_corrects_an_earlier_releases_return_of_a_thin_last_tenth():
    result = train(ppo, f"{WAVES} {budget(600)}", **TRIPS)
    thin = np.mean([score for step, score in curves("run")[RETURN] if step > 0.9 * 128 * 600])
    assert abs(thin - 102.5) > 40
    Path("run/result.json").write_text(json.dumps(result | {"train_return": thin}))
    report.report(["run"])
    assert float(table()[0]["Training return"]) == pytest.approx(result["train_return"])


@over(EACH_LOOP)
def test_a_last_tenth_with_two_episodes_of_each_env_gives_their_mean(script):
    result = train(script, "--env_id toy_envs:Drift-v0 --total_time_steps 704")
    steps, scores = np.array(curves("run")["charts/episodic_return"]).T
    assert result["train_return"] == pytest.approx(scores[steps > 0.9 * 704].mean())


@over(EACH_LOOP)
def test_episodes_that_end_between_two_tenths_count_unless_they_have_stopped_ending(
    script, monkeypatch
):
    assert train(script, length=25)["train_return"] == 75

    def reset(env, seed=None, options=None, plain=toy_envs.Counter.reset):
        env.length = 5 if env.total < 10 or seed < 2**31 else 999
        return plain(env, seed)

    monkeypatch.setattr(toy_envs.Counter, "reset", reset)
    assert train(script, "--overwrite")["train_return"] is None


@over(EACH_LOOP)
@pytest.mark.parametrize("habit", ["staggered", "undeclared", "columns", "int32"])
@pytest.mark.filterwarnings("ignore:.*autoreset_mode")
def test_a_batchs_habits_change_no_return(script, habit, capsys):
    result = train(script, f"{CLOCK} --eval_episodes 6", habit=habit)
    assert result["train_return"] == result["eval_return"] == 10
    assert play.play(["run"])["returns"] == [10] * 6
    assert play.play(["run", "--episodes", "1"])["returns"] == [10]
    assert "repeat" not in capsys.readouterr().out


@over(EACH_LOOP)
def test_a_batch_that_ignores_its_seed_gets_the_notice(script, capsys):
    train(script, CLOCK, habit="unseeded")
    assert capsys.readouterr().out.count("its runs do not repeat") == 1


@over(EACH_LOOP)
def test_a_state_for_each_env_trains_evaluates_resumes_and_plays(script):
    text = "--env_id faulty_batches:Levels-v0"
    train_until(script, 128, text)
    assert train(script, f"{text} --resume")["eval_return"] == 20
    assert set(values("charts/episodic_return")[4:]) == {20}
    for words in [], ["--episodes", "9"], ["--use_script"]:
        assert play.play(["run", *words])["mean_return"] == 20


@over(EACH_LOOP)
@pytest.mark.parametrize("layout", ["column", "list", "objects", "scalar", "nested", "per_env"])
def test_scripts_and_rl_play_read_the_same_infos(script, layout):
    train(script, "--env_id faulty_batches:Infos-v0 --log_info cost", habit=layout)
    played = play.play(["run"])
    assert values("eval/success_rate") == [played["success_rate"]] == [0.5]
    assert values("eval/cost") == [played["cost"]] == [np.mean(values("info/cost"))] == [1.5]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_own_batch_of_numpy_booleans_is_read(mode, monkeypatch):
    def step(env, action, plain=toy_envs.Counter.step):
        return *plain(env, action)[:4], {"is_success": np.bool_(env.t == 5)}

    monkeypatch.setattr(toy_envs.Counter, "step", step)
    train(ppo, "--env_id toy_batches:Synced-v0", kind="Counter", mode=mode)
    assert values("eval/success_rate") == [play.play(["run"])["success_rate"]] == [1]


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        (CLOCK, {"habit": "wide"}, "the env's terminated must be one number for each env"),
        ("--env_id faulty_batches:Infos-v0 --log_info cost", {"habit": "pairs"}, "info['cost']"),
        ("--env_id toy_envs:Quirky-v0 --log_info typo", {}, "info['typo'] must be one number"),
    ],
)
@over(EACH_LOOP)
def test_what_is_no_number_is_refused_before_a_folder_exists(script, text, options, said):
    assert said in refusal(script, flags(script, text, **options)) and os.listdir() == []


@over(FAMILIES)
def test_a_key_that_the_env_does_not_give_is_named(script, capsys):
    train(script, "--log_info is_success cots")
    said = capsys.readouterr().out
    assert said.count("--log_info cots") == 1 and "--log_info is_success" not in said
