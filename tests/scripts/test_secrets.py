"""A key or a password reaches no name and no file that a user might share."""

import json
import os
import re
from pathlib import Path

import pytest

from helpers import FAMILIES, contents, flags, over, refusal, settings, spo, train, train_until
from runtools import manage, play, report, secrets, sweep

WAGE = "--env_id toy_envs:Wage-v0"
SECRETS = [
    {"api_key": "hunter2"},
    {"server": {"Password": "hunter2"}},
    {"hosts": [{"accessToken": "hunter2"}]},
    {"WANDB-API-KEY": "hunter2"},
    {"client_secrets": ["hunter2"]},
    {"address": "postgres://me:hunter2@host/db"},
]
HARMLESS = {
    "key": "door",
    "tokens": 3,
    "password_file": "a.txt",
    "url": "http://h:80/a@b",
    "token": "",
}


@over(FAMILIES)
@pytest.mark.parametrize("config", SECRETS, ids=str)
def test_a_secret_in_env_kwargs_is_refused_without_being_shown(script, config):
    said = refusal(script, flags(script, WAGE, config=config))
    assert "config file or an environment variable" in said and "hunter2" not in said
    assert os.listdir() == [] and "hunter2" not in str(secrets.without_secrets(config))


def test_what_only_looks_like_one_trains_and_a_sweep_refuses_one_before_its_logs():
    words = ["spo", "--grid", f"env_kwargs={json.dumps(SECRETS[0])},{{}}"]
    assert "config file" in refusal(sweep, words) and os.listdir() == []
    assert train(spo, WAGE, config=HARMLESS)["eval_return"] == 5
    assert secrets.without_secrets(HARMLESS) == HARMLESS


def test_a_stored_run_with_one_resumes_and_plays_and_a_report_leaves_it_out(monkeypatch):
    with monkeypatch.context() as patch:  # as an earlier release
        patch.setattr(spo, "SECRET", re.compile("never"))
        spo.train(settings(spo, WAGE, config={"wage": 2}))
        folder = spo.run_folder(settings(spo, WAGE, config=SECRETS[0]))
        train_until(spo, 128, f"{WAGE} --run_dir {folder}", config=SECRETS[0])
    assert "hunter2" in str(folder)
    spo.train(spo.parse_args(["--resume", "--run_dir", folder]))
    assert play.play([folder])["mean_return"] == 5
    for words in [], ["--kwargs_as_tasks"]:
        report.report(["runs", *words])
        assert "was resumed" in Path("report/report.md").read_text()
        assert not any(b"hunter2" in content for content in contents("report").values())


def test_a_module_with_one_is_hashed_and_not_copied(forget_modules, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    Path("keys.py").write_text('API_KEY: str = "hunter2"')
    Path("mine.py").write_text(
        "import gymnasium as g, keys\ng.register('Mine-v0', 'toy_envs:Counter')"
    )
    text = "--env_id mine:Mine-v0"
    train_until(spo, 128, text)
    forget_modules()
    assert play.play(["run", "--use_script"])["mean_return"] == 15
    manage.manage(["run", "--resume", "--gpus", "0"])
    sweep.sweep(f"spo {text} --gpus 0 -- --total_time_steps 64 --num_steps 4".split())
    shared = contents("run") | contents("runs")
    assert "run/result.json" in shared and not any(b"hunter2" in x for x in shared.values())
    before = spo.run_folder(settings(spo, text))
    Path("keys.py").write_text('API_KEY: str = "another"')
    assert spo.run_folder(settings(spo, text)) != before
