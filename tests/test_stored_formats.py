"""What a release stored opens in every later one.

samples/format1 holds a stopped run of each script. Never regenerate it: a new format adds a folder.
Beside each, <script>_resumed.json holds what the release reached on resuming it, with torch 2.13.
"""

import shutil
from pathlib import Path

import pytest

from helpers import ROOT, SCRIPTS, ars, curves, over, read
from runtools import play, report

SAMPLES = ROOT / "tests/samples/format1"
pytestmark = over(SCRIPTS)


def weights_and_optimiser_states(checkpoint):
    """Adam's state is one vector for many parameters, so their order is part of the format."""
    tensors = dict(checkpoint["agent"])
    for part in [part for part in checkpoint if part.endswith("optimizer")]:
        for index, state in checkpoint[part]["state"].items():
            tensors |= {f"{part}.{index}.{name}": tensor for name, tensor in state.items()}
    return {name: tensor.flatten().tolist() for name, tensor in tensors.items()}


def test_a_stored_run_resumes_to_the_releases_weights_and_is_reported(script):
    shutil.copytree(SAMPLES / script.ALGORITHM, "run")
    before, stored = curves("run"), read("run/config.json")["args"]
    typed = (SAMPLES / script.ALGORITHM / "flags.txt").read_text().split()
    result = script.train(script.parse_args([*typed, "--run_dir", "run", "--resume"]))
    assert result["steps"] >= stored["total_time_steps"]
    reached = weights_and_optimiser_states(read("run/checkpoint.pt"))
    for name, expected in read(SAMPLES / f"{script.ALGORITHM}_resumed.json").items():
        assert reached[name] == pytest.approx(expected, rel=1e-4, abs=1e-6), name
    assert all(curves("run")[tag][: len(points)] == points for tag, points in before.items())
    report.report(["run"])
    assert script.ALGORITHM.upper() in Path("report/returns.md").read_text()


def test_a_stored_policy_plays_and_fine_tunes(script):
    folder = SAMPLES / script.ALGORITHM
    _, stored_return, _ = read(folder / "checkpoint.pt")["progress"]["evaluations"][-1]
    assert play.play([folder])["mean_return"] == pytest.approx(stored_return, rel=1e-5)
    typed = "--env_id toy_envs:Aim-v0 --total_time_steps 1 --eval_episodes 2 --num_workers 0"
    ars.train(ars.parse_args([*typed.split(), "--run_dir", "run", "--init_from", folder]))
    assert curves("run")["eval/episodic_return"][0] == (0, pytest.approx(stored_return, rel=1e-5))
