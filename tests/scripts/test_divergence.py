"""A simulator that diverges for a step spoils no run."""

import numpy as np
import pytest
import torch

from helpers import (
    GRADIENT_SCRIPTS,
    OFF_POLICY,
    SCRIPTS,
    flags,
    over,
    ppo,
    read,
    refusal,
    sac,
    spo,
    train,
    values,
    weights,
)
from runtools import play

BATCH, SINGLE = "--env_id faulty_batches:Sides-v0", "--env_id faulty_batches:OneSide-v0"
each_fault = pytest.mark.parametrize(
    "fault",
    [{"part": "obs", "value": 1e6}, {"part": "reward", "value": -1e9}],
    ids=["obs", "reward"],
)


@each_fault
@pytest.mark.parametrize("when", [7, 33], ids=["in the first rollout", "later"])
def test_ppo_ends_as_if_nothing_had_happened(fault, when):
    text = f"{BATCH} --num_envs 64 --num_steps 20 --total_time_steps 3e4 --learning_rate 0.01"
    assert train(ppo, f"{text} --update_epochs 4", when=when, **fault)["eval_return"] > 9.3


@each_fault
def test_sac_ends_as_if_nothing_had_happened(fault):
    text = f"{BATCH} --total_time_steps 1600 --learning_rate 0.01 --batch_size 64 --gamma 0"
    assert train(sac, f"{text} --alpha 0.01 --critic_sizes 32", **fault)["eval_return"] > 9


@over(SCRIPTS)
@each_fault
def test_the_moments_stay_those_of_the_other_steps(script, fault):
    moving = "--update_norm_obs --norm_reward" * (script in OFF_POLICY)
    train(script, f"{SINGLE} {moving} --total_time_steps 512", **fault)
    variances = {name: x[0] for name, x in weights("run").items() if name.endswith("moments.var")}
    assert max(variances.values()) < 30
    assert any(x == pytest.approx(0.25, abs=0.02) for name, x in variances.items() if "obs" in name)


@over(OFF_POLICY)
def test_the_buffer_holds_no_wild_number_and_a_dropped_reward_is_named(script, capsys):
    train(script, SINGLE, part="reward", value=-1e9)
    assert read("run/checkpoint.pt")["buffer"]["pieces"][0].abs().max() <= 1
    assert capsys.readouterr().out.count("learned as 0") == 1


@over(OFF_POLICY)
def test_an_env_whose_numbers_are_all_large_keeps_them(script):
    train(script, reward=1e9)
    assert set(read("run/checkpoint.pt")["buffer"]["pieces"][0][:, -2].tolist()) == {1e9}


@pytest.mark.parametrize("rows", [1, 8, 2048])
def test_large_numbers_that_are_common_and_long_tails_count_in_full(rows):
    rng, moments = np.random.default_rng(0), spo.Moments(3)
    data = np.column_stack([1e7 + 1e5 * rng.normal(size=4096), *rng.lognormal(0, 1.5, (2, 4096))])
    data[:, 2] *= rng.random(4096) < 0.01  # as a contact force
    for part in data.reshape(-1, rows, 3):
        moments.merge(part)
    torch.testing.assert_close(moments.var, torch.tensor(data.var(0)))


@over(SCRIPTS)
def test_an_episode_that_ends_in_nan_is_counted_and_the_run_goes_on(script):
    train(script, SINGLE, part="obs", value="nan", ends=True)
    assert values("charts/episodes_ended_by_nan") == (
        [1] if script.ALGORITHM == "ars" else [1, 2, 3, 4]
    )


@over(GRADIENT_SCRIPTS)
def test_so_it_does_in_a_batch_also_of_thousands(script):
    text = f"{BATCH} --num_envs 2000 --total_time_steps 64000"
    text += " --updates_per_step 0.001" * (script in OFF_POLICY)
    train(script, text, part="final_obs", value="nan", ends=True, when=23)
    assert values("charts/episodes_ended_by_nan") == [1]
    assert np.isfinite(
        play.play(["run", "--episodes", "4", "--env_kwargs", '{"when": 3}'])["mean_return"]
    )


@over([spo, sac])
@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        (BATCH, {"part": "obs"}, "of env 3 is NaN, missing or too large at step 13"),
        (BATCH, {"part": "reward", "ends": True}, "the reward of env 3 is NaN"),
        (BATCH, {"part": "final_obs", "when": 30}, "final_obs of env 3 is NaN"),
        (SINGLE, {"part": "obs"}, "env 0's observation is NaN or overflows at episode step 3"),
    ],
)
def test_any_other_nan_stops_the_run_and_names_the_env_and_the_step(script, text, options, said):
    assert said in refusal(script, flags(script, text, value="nan", **options))
