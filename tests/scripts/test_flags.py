"""What users type works, or gets one clear line and leaves nothing behind."""

import os
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    OFF_POLICY,
    ON_POLICY,
    SCRIPTS,
    ars,
    edited,
    flags,
    over,
    ppo,
    read,
    refusal,
    settings,
    spo,
    train,
    weights,
)


@over([ppo, ars])
@pytest.mark.parametrize(
    ("typed", "name", "value"),
    [
        ("--total_time_steps 1e6", "total_time_steps", 1_000_000),
        ("--total-timesteps=1_000_000", "total_time_steps", 1_000_000),
        ("--env-id hopper-V5", "env_id", "Hopper-v5"),
        ("--exp_name=a-B", "exp_name", "a-B"),
        ("--cuda", "cuda", True),
        ("--no-cuda", "cuda", False),
        ("--cuda False", "cuda", False),
        ("--cuda 0", "cuda", False),
        ("--Resume TRUE", "resume", True),
        ("--reward_stop -1e3", "reward_stop", -1000),
        ("--reward_stop None", "reward_stop", None),
        ("--hidden_sizes 32 16", "hidden_sizes", (32, 16)),
        ("--hidden_sizes [32, 16]", "hidden_sizes", (32, 16)),
        ("--activation ReLU", "activation", "relu"),
    ],
)
def test_spellings(script, typed, name, value):
    assert getattr(script.parse_args(typed.split()), name) == value


@over([ppo, ars])
@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--env_id HalfCheeta-v4", "Did you mean: `HalfCheetah`?"),
        ("--env_id Hopper-v9", "`v5`"),
        ("--env_id Pusher-v4", "Pusher-v4"),
        ("--env_id nowhere:Thing-v0", "No module named 'nowhere'"),
        ("--env_id a:b:c", "--env_id a:b:c"),
        ("--env_kwargs {length:3}", "--env_kwargs must be a JSON object"),
        ("--env_kwargs [1]", "--env_kwargs must be a JSON object"),
        ('--env_id Hopper-v5 --env_kwargs {"colour":1}', "unexpected keyword argument 'colour'"),
        ("--hidden_sizes 1e7 1e7", "--hidden_sizes must be a whole number from 1 to 10000"),
        ("--hidden_sizes 64 0", "--hidden_sizes must be a whole number from 1"),
        ("--seed 1.5", "--seed must be a whole number"),
        ("--seed -1", "--seed must be a whole number"),
        ("--checkpoint_secs nan", "--checkpoint_secs must be a number"),
        ("--cuda maybe", "--cuda must be one of true, false"),
        ("--sed 3", "unrecognized arguments: --sed"),
        ("--seed", "--seed: expected one argument"),
        ("--init_from nothing", "--init_from nothing is neither"),
    ],
)
def test_mistakes(script, typed, said):
    assert said in refusal(script, flags(script, typed))
    assert os.listdir() == []


@over(ON_POLICY)
@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--num_steps 1e12", "--num_steps must be a whole number from 1 to"),
        ("--num_steps 1e6 --num_envs 1e3", "at most 1e8 steps"),
        ("--num_envs 1e9", "--num_envs must be a whole number from 1 to"),
        ("--total_time_steps 63", "--total_time_steps must be at least 128"),
        ("--total_time_steps 127", "--total_time_steps must be at least 128"),
        ("--num_mini_batches 33", "--num_mini_batches 33 leaves under 2"),
        ("--gamma 1.1", "--gamma must be a number from 0 to 1"),
    ],
)
def test_batches_that_cannot_work(script, typed, said):
    assert said in refusal(script, flags(script, typed))
    assert os.listdir() == []


@over([script for script in SCRIPTS if script is not ppo])
def test_discrete_actions_point_to_ppo(script):
    assert "ppo_continuous.py" in refusal(script, flags(script, "--env_id CartPole-v1"))
    assert os.listdir() == []


@over(SCRIPTS)
def test_missing_packages_are_named(script, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "gymnasium[box2d]" in refusal(script, flags(script, "--env_id BipedalWalker-v3"))
    assert "pip install wandb" in refusal(script, flags(script, "--track"))
    assert os.listdir() == []


@over(SCRIPTS)
def test_help_shows_every_flag_with_its_default(script):
    text = " ".join(script.build_parser().format_help().split())
    assert all(f"--{setting.name} " in text for setting in fields(script.Args))
    assert text.count("(default: ") == len(fields(script.Args))
    assert "run folder: --exp_name" in text


@over(ON_POLICY)
def test_published_defaults(script):
    typed = """--env_id Humanoid-v4 --seed 1 --total_time_steps 1e7 --learning_rate 3e-4 --anneal_lr
        --num_envs 8 --num_steps 256 --gamma 0.99 --gae_lambda 0.95 --num_mini_batches 4 --norm_adv
        --update_epochs 10 --clip_value_loss --c_1 0.5 --c_2 0 --max_grad_norm 0.5"""
    own = "--clip_coef 0.2" if script is ppo else "--kld_max 0.02 --epsilon 0.2 --objective kl"
    assert script.parse_args(f"{typed} {own}".split()) == script.parse_args([])


@over(ON_POLICY)
def test_tuned_changes_defaults_and_never_what_was_given(script):
    tuned = script.parse_args(["--tuned"])
    assert tuned == script.Args(tuned=True)
    assert (tuned.init_log_std, tuned.num_mini_batches, tuned.clip_value_loss) == (-1, 16, False)
    assert script.Definition(tuned).name == f"{script.__name__},tuned=True"
    assert "pass (default: 4; tuned: 16)" in " ".join(script.build_parser().format_help().split())

    mixed = script.parse_args(["--init_log_std", "0", "--tuned", "--clip_value_loss"])
    assert mixed == replace(tuned, init_log_std=0, clip_value_loss=True)
    name = f"{script.__name__},tuned=True,clip_value_loss=True,init_log_std=0.0"
    assert script.Definition(mixed).name == name


@over(SCRIPTS)
def test_settings_from_python_are_checked_and_read_as_typed_ones(script):
    typed = settings(script, "--hidden_sizes 8 --activation relu --run_dir typed")
    loose = {"hidden_sizes": [8], "activation": "ReLU", "total_time_steps": 2.56e2}
    script.train(replace(typed, **loose, run_dir=Path("run"), init_from=None, seed=np.int64(1)))
    script.train(typed)
    assert weights("run") == weights("typed")
    assert read("run/config.json")["hash"] == read("typed/config.json")["hash"]
    for name, bad in (
        ("activation", "gelu"),
        ("seed", -1),
        ("eval_episodes", 1.5),
        ("env_kwargs", 3),
    ):
        with pytest.raises(script.RunError, match=f"--{name} must be"):
            script.train(replace(typed, **{name: bad}))


def test_an_objective_in_another_case_is_that_objective():
    spo.train(replace(settings(spo, "--run_dir run"), objective="Ratio"))
    train(spo, "--objective ratio --run_dir typed")
    assert weights("run") == weights("typed")


@pytest.mark.parametrize(
    ("script", "typed"), [*((x, "") for x in OFF_POLICY), (ppo, "--tanh_mean")]
)
def test_bounds_that_overflow_are_refused_like_infinite_ones(script, typed):
    assert "finite bounds" in refusal(script, flags(script, typed, bound=3e38))


def test_a_plain_field_of_args_is_a_flag_that_a_resume_keeps():
    copy = edited(spo, {"    num_envs: int = ": "    bonus: float = 0.5\n    num_envs: int = "})
    assert (copy.Args().bonus, copy.parse_args(["--bonus", "-2"]).bonus) == (0.5, -2)
    train(copy, "--bonus 3")
    assert copy.parse_args("--resume --run_dir run".split()).bonus == 3
