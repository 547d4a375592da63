"""--init_from: the new run acts as its source did, or is refused."""

import math
import shutil

import numpy as np
import pytest
import torch

from helpers import (
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    SCRIPTS,
    ars,
    flags,
    new_agent,
    over,
    ppo,
    read,
    refusal,
    sac,
    settings,
    spo,
    td3,
    train,
    weights,
)
from runtools import policy


@over(SCRIPTS)
def test_overwriting_the_source_of_init_from_keeps_its_weights(script, monkeypatch):
    task = "--env_id toy_envs:Faulty-v0"
    train(script, task)
    before = read("run/policy.pt")["agent"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(script.Run, "continues", lambda *_: 1 / 0)
        train(script, f"{task} --overwrite --init_from run")
    torch.testing.assert_close(read("run/init_from.pt")["agent"], before, rtol=0, atol=0)
    assert train(script, f"{task} --resume --init_from run")["steps"] >= 256
    torch.testing.assert_close(read("run/init_from.pt")["agent"], before, rtol=0, atol=0)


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
        (ars, "--hidden_sizes 5", "--hidden_sizes (8,), not (5,)"),
        (ars, "--activation elu", "--activation tanh, not elu"),
    ],
)
def test_a_flag_that_the_source_contradicts_is_refused(script, typed, said):
    train(spo if script is ars else script, "--run_dir first")
    shutil.copy("first/policy.pt", "lone.pt")
    for source in "lone.pt", "first":
        assert f"was trained with {said}" in refusal(
            script, flags(script, f"--init_from {source} {typed}")
        )


def test_ars_leaves_sacs_deviations_alone_and_needs_its_bounds():
    train(sac, "--env_id toy_envs:Drift-v0 --run_dir first")
    text = "--env_id toy_envs:Drift-v0 --init_from first"
    assert len(new_agent(ars, text)[1].experts[0].get_weights()) == 2 * (8 + 1)
    train(ars, text)
    old, new = (read(f"{x}/policy.pt")["networks"][0]["layers"][-1] for x in ("first", "run"))
    assert (old["weight"] == new["weight"]).all(1).tolist() == [False, False, True, True]
    assert "finite bounds" in refusal(ars, flags(ars, "--init_from first", bound=3e38))


def without_settings(file):
    """As a release of format 1 wrote it."""
    torch.save({key: x for key, x in read(file).items() if key != "settings"}, "old.pt")


@pytest.mark.parametrize(
    ("script", "shaped"),
    [
        (spo, ""),
        (spo, "--no_norm_obs --activation elu"),
        (ppo, "--no_norm_obs --tanh_mean"),
        (sac, "--norm_obs"),
        (sac, "--update_norm_obs --layer_norm --norm_reward"),
        (td3, "--update_norm_obs --num_critics 3"),
    ],
)
def test_it_acts_as_its_source_did_before_its_first_step(script, shaped):
    train(script, f"--env_id Pendulum-v1 {shaped} --run_dir first")
    without_settings("first/policy.pt")
    obs = 50 * np.random.default_rng(0).normal(size=(20, 3))
    for source in "first", "first/best_policy.pt", f"old.pt {shaped}":
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(script.Run, "continues", lambda *_: 1 / 0)  # which saves, at step 0
            train(script, f"--env_id Pendulum-v1 --seed 2 --overwrite --init_from {source}")
        assert weights("run") == weights("first")
        assert np.array_equal(policy.load("run")(obs), policy.load("first")(obs))
    assert "does not fit" in refusal(script, flags(script, "--env_id Hopper-v5 --init_from first"))
    assert "is not the file" in refusal(script, flags(script, "--init_from first/checkpoint.pt"))


@pytest.mark.parametrize(
    ("script", "shaped", "typed"),
    [
        (spo, "--no_norm_obs", ""),
        (ppo, "--tanh_mean", ""),
        (sac, "--update_norm_obs", ""),
        (td3, "", "--update_norm_obs"),
        (td3, "--activation elu", ""),
    ],
)
def test_an_old_file_that_would_act_otherwise_is_refused(script, shaped, typed):
    train(script, f"{shaped} --run_dir first")
    without_settings("first/policy.pt")
    assert "would act otherwise" in refusal(script, flags(script, f"--init_from old.pt {typed}"))


@over(GRADIENT_SCRIPTS)
def test_a_normaliser_that_was_off_stays_off(script):
    train(script, "--no_norm_obs --run_dir first")
    train(script, "--init_from first" + " --tuned" * (script in OFF_POLICY))
    assert weights("run")["obs_moments.count"] == 0
