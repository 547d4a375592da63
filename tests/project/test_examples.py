"""The trained policies in examples/, and the table that lists them."""

import re

import pytest
import torch

from helpers import ROOT, SCRIPTS
from runtools import play

FOLDER = ROOT / "examples/policies"
ROW = r"\| `(\w+\.pt)` \| `rl-(\w+) (.*)` \| ([\d,]+) \|"
ROWS = re.findall(ROW, (ROOT / "examples/README.md").read_text())


def test_the_table_lists_every_policy_and_they_stay_small():
    sizes = {file.name: file.stat().st_size for file in FOLDER.glob("*.pt")}
    assert sizes and set(sizes) == {row[0] for row in ROWS}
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
