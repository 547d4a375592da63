"""mjlab and MuJoCo Playground, which are too heavy for `make test`. It takes some minutes.

pip install ".[mjlab,playground,plots,video,onnx]" "mujoco-mjx<3.12" pytest hypothesis psutil
python -m pytest tests/tools/check_heavy_sims.py
"""

import re
import shlex

import pytest

from helpers import ROOT, ppo
from runtools import play
from simulator_checks import check_seeds_and_final_observations

MANUAL = (ROOT / "docs/batched.md").read_text()


@pytest.mark.parametrize(
    ("task", "limit"),
    [
        ("mjlab/Mjlab-Cartpole-Balance", "max_episode_steps"),
        ("playground/CartpoleBalance", "episode_length"),
    ],
)
def test_seeds_reach_the_simulator_and_final_observations_are_true(task, limit):
    check_seeds_and_final_observations(task, limit)


@pytest.mark.parametrize("simulator", ["mjlab", "playground"])
def test_the_manuals_cartpole_learns_plays_and_exports(simulator):
    command, stated = re.search(rf"`rl-ppo (.*sims:{simulator}/.*?)` \| ([\d.]+)", MANUAL).groups()
    result = ppo.train(
        ppo.parse_args(
            [
                *shlex.split(command),
                "--run_dir",
                "run",
                "--torch_threads",
                "1",
                "--num_workers",
                "0",
            ]
        )
    )
    assert result["eval_return"] > 0.9 * float(stated)
    played = play.play(["run", "--export", "policy.onnx"])
    assert played["mean_return"] == pytest.approx(result["eval_return"], rel=1e-3)
