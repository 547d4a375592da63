"""Nothing is silently other than it says: damaged files, --init_from, and settings from Python."""

import math
import os
import random
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import (
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    SCRIPTS,
    ars,
    contents,
    flags,
    new_agent,
    over,
    ppo,
    read,
    refusal,
    sac,
    settings,
    spo,
    train,
    train_until,
    weights,
)
from runtools import play, policy
from runtools.report.runs import RETURN, read_groups


def damage(file, tensor, new):
    """Change the start of a tensor's bytes, and leave the archive's layout alone."""
    data, old = Path(file).read_bytes(), tensor.numpy().tobytes()
    assert old in data
    Path(file).write_bytes(data.replace(old, new(old), 1))


DAMAGE = [lambda old: bytes([old[0] ^ 1]) + old[1:], lambda old: bytes(len(old))]


@over(SCRIPTS)
@pytest.mark.parametrize("new", DAMAGE, ids=["bit", "zeros"])
def test_a_damaged_checkpoint_or_policy_is_refused(script, new):
    train_until(script, 128, "--env_id toy_envs:Drift-v0")
    for file in "run/checkpoint.pt", "run/policy.pt":
        damage(file, next(x for x in read(file)["agent"].values() if x.ndim == 2), new)
    before, task = contents("run"), "--env_id toy_envs:Drift-v0"
    for typed in "--run_dir run --resume", "--init_from run":
        assert "damaged" in refusal(script, flags(script, f"{task} {typed}"))
    assert "damaged" in refusal(play, ["run"]) and contents("run") == before


def test_no_flipped_bit_gives_other_weights():
    train(spo)
    data, rng, refused = Path("run/policy.pt").read_bytes(), random.Random(0), 0
    expected = policy.load("run")([1, 2, 3]).tolist()
    for _ in range(150):
        flipped = bytearray(data)
        flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        Path("flipped.pt").write_bytes(flipped)
        try:
            assert policy.load("flipped.pt")([1, 2, 3]).tolist() == expected
        except policy.ToolError:
            refused += 1
    assert refused > 50


def test_a_damaged_point_is_left_out_of_a_report_and_named():
    train(spo, reward=10.0)
    (file,) = Path("run").glob("events.*")
    (before,), _ = read_groups([Path("run")], RETURN, False)
    data = file.read_bytes()
    point = RETURN.encode() + b"\x15"
    file.write_bytes(data.replace(point + struct.pack("f", 50), point + struct.pack("f", 9e20), 1))
    (after,), notes = read_groups([Path("run")], RETURN, False)
    assert after.runs[0].curve[:, 2].tolist() == [50] * (len(before.runs[0].curve) - 1)
    assert "damaged" in notes[0]


@over(SCRIPTS)
def test_an_empty_result_and_a_policy_in_place_of_the_checkpoint_are_named(script):
    train(script)
    Path("run/result.json").write_text("")
    resume = flags(script, "--run_dir run --resume")
    assert "result.json is cut off or damaged: remove it" in refusal(script, resume)
    os.remove("run/result.json")
    shutil.copy("run/policy.pt", "run/checkpoint.pt")
    assert "checkpoint.pt is no checkpoint" in refusal(script, resume)


@over(SCRIPTS)
def test_overwriting_the_source_of_init_from_keeps_its_weights(script, monkeypatch):
    task = "--env_id toy_envs:Faulty-v0"
    train(script, task)
    before = read("run/policy.pt")["agent"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Run, "has_room_for", lambda *_: 1 / 0)
        train(script, f"{task} --overwrite --init_from run")
    torch.testing.assert_close(read("run/init_from.pt")["agent"], before, rtol=0, atol=0)
    assert train(script, f"{task} --resume --init_from run")["steps"] >= 256
    torch.testing.assert_close(read("run/init_from.pt")["agent"], before, rtol=0, atol=0)


@over(SCRIPTS)
def test_a_resume_without_a_checkpoint_sets_the_policies_aside(script, capsys):
    text = "--checkpoint_secs 0 --keep_policies --eval_every 64 --resume"
    train_until(script, 192, text)
    before = {str(x.relative_to("run")): x.read_bytes() for x in Path("run").rglob("*.pt")}
    assert train(script, text)["steps"] >= 256 and len(before) >= 4
    (aside,) = Path("run").glob("set_aside_*")
    assert {name: (aside / name).read_bytes() for name in before} == before
    assert f"starts again. Its policies are now in {aside}" in capsys.readouterr().out
    assert play.play([aside, "--use_script"])["mean_return"] == 15


@pytest.mark.parametrize(
    ("script", "name", "typed", "expected"),
    [
        (sac, "log_alpha", "--alpha 0.7", math.log(0.7)),
        (sac, "log_alpha", "--alpha 0.2", math.log(0.2)),  # the default, but typed
        (sac, "log_alpha", "", math.log(0.01)),
        (spo, "log_std", "--init_log_std 0", 0),
        (ppo, "log_std", "--init_log_std -1", -1),
        (ppo, "log_std", "", -2),
    ],
)
def test_a_typed_starting_value_wins_over_init_from(script, name, typed, expected):
    source = "--alpha 0.01" if script is sac else "--init_log_std -2"
    train(script, f"{source} --learning_rate 0 --run_dir first")
    train(script, f"{typed} --learning_rate 0 --init_from first")
    assert np.allclose(weights("run")[name], expected)
    folders = [script.run_folder(settings(script, f"--init_from first {x}")) for x in (typed, "")]
    assert (folders[0] == folders[1]) == (not typed)


@pytest.mark.parametrize(
    ("script", "typed", "said"),
    [
        *((script, "--activation elu", "--activation") for script in GRADIENT_SCRIPTS),
        (ppo, "--tanh_mean", "--tanh_mean False, not True"),
        (spo, "--no_norm_obs", "--norm_obs True, not False"),
        (sac, "--norm_obs", "--norm_obs False, not True"),
        (ars, "--hidden_sizes 5", "--hidden_sizes [8], not [5]"),
        (ars, "--activation elu", "--activation tanh, not elu"),
    ],
)
def test_a_flag_that_the_source_contradicts_is_refused(script, typed, said):
    train(spo if script is ars else script, "--run_dir first")
    shutil.copy("first/policy.pt", "lone.pt")
    for source in ["lone.pt"] + ["first/checkpoint.pt"] * (script is not ars):
        assert f"was trained with {said}" in refusal(
            script, flags(script, f"--init_from {source} {typed}")
        )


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


def test_ars_leaves_sacs_deviations_alone_and_needs_its_bounds():
    train(sac, "--env_id toy_envs:Drift-v0 --run_dir first")
    text = "--env_id toy_envs:Drift-v0 --init_from first"
    assert len(new_agent(ars, text)[1].experts[0].get_weights()) == 2 * (8 + 1)
    train(ars, text)
    old, new = (read(f"{x}/policy.pt")["networks"][0]["layers"][-1] for x in ("first", "run"))
    assert (old["weight"] == new["weight"]).all(1).tolist() == [False, False, True, True]
    assert "finite bounds" in refusal(ars, flags(ars, "--init_from first", bound=3e38))
