"""The manual's worked example, and its links."""

import re
import runpy
from pathlib import Path

import pytest
import torch

from helpers import (
    ROOT,
    flags,
    ppo,
    read,
)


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


def test_the_manuals_batched_env_is_learned(forget_modules):
    page = (ROOT / "docs/batched.md").read_text()
    Path("sliders.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    words = re.search(r"`rl-ppo (--env_id sliders:.*?)`", page)[1].split()
    result = ppo.train(ppo.parse_args([*words, "--torch_threads", "1", "--num_workers", "0"]))
    assert result["eval_return"] > -5  # from these starts, standing earns -19 and the best -2.6
