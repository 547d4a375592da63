"""The manual's worked example, and its links."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import toy_envs
from helpers import (
    ROOT,
    assert_same_run,
    edited,
    flags,
    new_rollout,
    ppo,
    read,
    refusal,
    train,
    train_until,
    values,
    weights,
)
from runtools import policy


def test_the_worked_example_trains_with_its_own_loss():
    page = (ROOT / "docs/changing.md").read_text()
    setting, loss, *_ = re.findall(r"(?s)```python\n(.*?)```", page)
    source = Path(ppo.__file__).read_text().replace("    target_kl:", f"{setting}    target_kl:")
    source = re.sub(r"(?s)def ppo_objective.*?\n\n\n", f"{loss}\n\n", source)
    Path("ppo_penalty.py").write_text(source)
    copy = runpy.run_path("ppo_penalty.py")
    args = copy["parse_args"](flags(ppo, "--penalty 3"))
    value = copy["ppo_objective"](args, torch.tensor(2.0), torch.tensor(1.0))
    assert value == pytest.approx(2 - 3 * (1 - 0.693147), abs=1e-5)
    assert copy["train"](args)["steps"] == 256
    assert list(Path("runs").glob("*/ppo_penalty,*penalty=3*/seed_1/result.json"))


@pytest.mark.parametrize(
    "page",
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md"],
    ids=lambda p: p.name,
)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert heading in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_manual_finds_the_folder_that_train_wrote():
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/runs.md").read_text())
    tiny = "total_time_steps=128, num_steps=8, num_workers=0, torch_threads=1, eval_episodes=1"
    exec(example.replace("total_time_steps=1e5", tiny), names := {})
    assert read(names["folder"] / "result.json") == names["result"]
    assert names["actions"].shape == (4, 1)


def lagrangian():
    """PPO with the manual's edits, which must all be above the harness."""
    edits, above = {}, Path(ppo.__file__).read_text().partition("# --- Options")[0]
    for block in re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/changing.md").read_text()):
        lines = block.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert old in above
        edits[old] = new
    return edited(ppo, edits)


def test_ppo_lagrangian_keeps_to_a_limit_that_plain_ppo_breaks():
    def mean_cost(folder):
        env, act = toy_envs.Tolls(), policy.load(folder)
        obs, costs = env.reset()[0], []
        for _ in range(5):
            obs, *_, info = env.step(act(obs))
            costs.append(info["cost"])
        return np.mean(costs)

    text = (
        "--env_id toy_envs:Tolls-v0 --learning_rate 0.01 --total_time_steps 6400 --init_log_std -2"
    )
    train(ppo, f"{text} --run_dir plain")
    result = train(lagrangian(), f"{text} --cost_limit 0.4")
    assert mean_cost("plain") > 1.5 and 0.3 < mean_cost("run") < 0.44
    assert result["eval_return"] > 2.5  # which one speed throughout would earn at that cost


def test_ppo_lagrangian_counts_the_last_steps_cost_and_resumes_exactly():
    copy, text = lagrangian(), "--env_id toy_envs:Tolls-v0"
    _, _, rollout = new_rollout(copy, text)
    speeds = rollout.actions[..., 0].clip(0, 1)
    assert rollout.info("cost") == pytest.approx(np.where(rollout.ended, 4, 1) * speeds**2)
    assert rollout.info("cost")[rollout.ended].any()
    train_until(copy, 128, text)
    train(copy, f"{text} --resume --num_workers 2")
    train(copy, f"{text} --run_dir whole")
    assert_same_run("run", "whole")
    assert weights("run")["multiplier"] > 0


def test_the_manuals_batched_env_is_learned(forget_modules):
    page = (ROOT / "docs/batched.md").read_text()
    Path("sliders.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    words = re.search(r"`rl-ppo (--env_id sliders:.*?)`", page)[1].split()
    result = ppo.train(ppo.parse_args([*words, "--torch_threads", "1", "--num_workers", "0"]))
    assert result["eval_return"] > -5  # from these starts, standing earns -19 and the best -2.6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_ppo_lagrangian_keeps_to_its_limit_on_a_batch_too(mode):
    text = "--env_id toy_batches:Synced-v0 --learning_rate 0.01 --total_time_steps 6400"
    train(lagrangian(), f"{text} --init_log_std -2 --cost_limit 0.4", kind="Tolls", mode=mode)
    assert np.mean(values("charts/cost")[-20:]) == pytest.approx(0.4, abs=0.08)


def test_a_method_stops_where_the_env_lacks_its_info():
    assert "needs info['cost']" in refusal(lagrangian(), flags(ppo))
