"""Gymnasium-Robotics needs an older MuJoCo, so `make test` runs these in a process of their own."""

import os
import runpy

import numpy as np
import pytest
import torch

from helpers import ROOT, sac, settings


@pytest.mark.parametrize(
    ("env_id", "options", "slow"),
    [("FetchPush-v4", {}, False), ("PointMaze_UMaze-v3", {"continuing_task": False}, True)],
)
def test_the_robotics_envs_judge_a_batch_as_they_judge_each(env_id, options, slow, capsys):
    env = sac.Env(settings(sac, f"--env_id gymnasium_robotics:{env_id}", **options))
    goals = sac.Goals(env)
    achieved = np.zeros((2, *goals.space.shape))
    desired = achieved + np.array([[0.01], [3]])
    assert np.diff(goals.reward(achieved, desired)) == -1
    assert goals.terminated(achieved, desired).tolist() == [slow, False]
    assert ("compute_terminated takes no batch" in capsys.readouterr().out) == slow


def test_the_scripted_controller_picks_and_places(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", os.getcwd())
    example = runpy.run_path(ROOT / "examples/fetch_demos.py")
    assert example["record"](["fetch/mine-v0", "--episodes", "5"]) == 1
    text = "--env_id gymnasium_robotics:FetchPickAndPlace-v4 --her future --demos fetch/mine-v0"
    args = settings(sac, text)
    env = sac.Env(args)
    demos = sac.load_demos(args, env, sac.HindsightBuffer(args, env, torch.device("cpu")))
    assert len(demos) == 250 and demos.last_goals[:, 2].max() > 0.5  # some end in the air
