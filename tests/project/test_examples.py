"""The trained policies in examples/, and the table that lists them."""

import re

import pytest
import torch

from helpers import ROOT, SCRIPTS, import_file
from runtools import play, policy

FOLDER = ROOT / "examples/policies"
ROW = r"\| `(\w+\.pt)` \| `rl-(\w+) (.*)` \| ([\d,]+) \|"
TABLE = (ROOT / "examples/README.md").read_text()
ROWS = re.findall(ROW, TABLE)


def test_the_table_lists_every_policy_and_they_stay_small():
    sizes = {file.name: file.stat().st_size for file in FOLDER.glob("*.pt")}
    assert sizes and set(sizes) == {"ppo_go1.pt", *(row[0] for row in ROWS)}
    assert sum(sizes.values()) < 3e6


@pytest.mark.parametrize(("name", "algorithm", "words", "score"), ROWS, ids=[r[0] for r in ROWS])
def test_a_policy_matches_its_row_and_plays_well(name, algorithm, words, score):
    script = next(script for script in SCRIPTS if algorithm == script.ALGORITHM)
    args = script.parse_args(words.split())
    stored = torch.load(FOLDER / name, weights_only=True)
    assert (stored["algorithm"], stored["env_id"]) == (algorithm, args.env_id)
    assert stored["steps"] == pytest.approx(args.total_time_steps, rel=0.05)
    assert f"{stored['eval_return']:,.0f}" == score
    # Another CPU rounds differently, and so plays other episodes, in which a walker may fall.
    returns = play.play([str(FOLDER / name), "--episodes", "3"])["returns"]
    assert max(returns) > 0.8 * stored["eval_return"]


def test_the_quadruped_follows_the_joystick_from_its_sensors_alone():
    file = FOLDER / "ppo_go1.pt"
    stored = torch.load(file, weights_only=True)
    assert re.search(rf"`{file.name}` .* \| {stored['eval_return']:.0f} \|", TABLE)
    assert stored["env_kwargs"] == "{}" and stored["networks"][0]["inputs"] == {"state": 48}
    joystick = import_file(ROOT / "benchmarks/joystick.py", "joystick")
    outcome = joystick.play(policy.load(file).batch, episodes=4)
    assert outcome.slopes == pytest.approx([1, 1, 1], abs=0.3)
