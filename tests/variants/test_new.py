"""rl-new, and what holds for every variant that it writes."""

import ast
import os
import re
from collections import Counter
from pathlib import Path

import pytest

from devtools import sync
from emulated_gpu import HAS_GPU
from helpers import (
    ROOT,
    assert_same_run,
    flags,
    read,
    refusal,
    sac,
    table,
    train,
    train_until,
    variant,
)
from runtools import new, play, report, sweep, tune
from runtools.new import text as texts
from runtools.report.groups import TITLES

each_variant = pytest.mark.parametrize("name", texts.VARIANTS)
TASK = "--env_id toy_envs:Tolls-v0"


def test_it_lists_what_there_is_and_prints_a_diff(capsys):
    new.new([])
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert list(listed) == ["spo", "ppo", "sac", "td3", "ars", *texts.VARIANTS]
    assert "2005.04269" in listed["tqc"] and "Soft Actor-Critic" in listed["sac"]
    new.new(["TQC", "--diff"])
    assert capsys.readouterr().out.startswith("--- sac.py\n+++ tqc.py\n") and not os.listdir()


def test_a_scripts_name_gives_a_plain_copy_and_no_file_is_replaced():
    new.new(["sac", "mine.py"])
    assert Path("mine.py").read_text() == sac.SCRIPT
    assert "mine.py exists" in refusal(new, ["tqc", "mine.py"])
    assert "is none of spo, " in refusal(new, ["crossq"])
    assert "--diff needs one of" in refusal(new, ["sac", "--diff"])
    assert Path("mine.py").read_text() == sac.SCRIPT and os.listdir() == ["mine.py"]


def test_a_variant_of_an_edited_script_is_refused_or_counts_as_edited(monkeypatch):
    monkeypatch.setattr(texts, "find_script", lambda *_, **__: Path("edited.py"))
    Path("edited.py").write_text(f"# mine\n{sac.SCRIPT}")
    assert "which has been edited" in refusal(new, ["tqc"]) and not Path("tqc.py").exists()
    Path("edited.py").write_text(f"{sac.SCRIPT}# mine\n")
    assert variant("tqc").IS_EDITED


def unused(source):
    """Definitions and flags that nothing else names."""
    nodes = list(ast.walk(ast.parse(source)))
    uses = Counter(x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load))
    uses.update(x.attr for x in nodes if isinstance(x, ast.Attribute))
    return {name for name in sync.spans(source) if not uses[name.rpartition(".")[2]]}


@each_variant
def test_it_has_no_dead_code_or_flag_and_the_manual_counts_its_lines(name):
    base = (ROOT / texts.base_of(name)).read_text()
    left = unused(texts.text_of(name)) - unused(base)
    assert not {each for each in left if not each.endswith((".forward", ".__init__"))}
    marks = Counter(line[0] for line in texts.read_diff(name).splitlines()[2:])
    row = re.search(rf"(?m)^\|.*`rl-new {name}`.*", (ROOT / "docs/variants.md").read_text())[0]
    assert f"+{marks['+']} -{marks['-']}" in row


@each_variant
def test_it_resumes_bit_for_bit_with_any_workers_and_plays_and_exports(name):
    script = variant(name)
    result = train(script, f"{TASK} --run_dir whole")
    train_until(script, 128, TASK)
    train(script, f"{TASK} --resume" + " --num_workers 2" * hasattr(script, "Workers"))
    assert_same_run("run", "whole")
    played = play.play(["run", "--use_script", "--export", "a.onnx"])
    assert played["mean_return"] == result["eval_return"] and Path("a.onnx").exists()


@each_variant
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_it_trains_on_a_batch(name, mode):
    result = train(variant(name), "--env_id toy_batches:Synced-v0", kind="Tolls", mode=mode)
    assert play.play(["run", "--use_script"])["mean_return"] == result["eval_return"]


@each_variant
@pytest.mark.parametrize("task", [TASK, "--env_id toy_batches:Synced-v0"], ids=["single", "batch"])
def test_it_uses_graphs_by_default_and_learns_the_same_without(name, task, gpu):
    script, options = variant(name), {} if task == TASK else {"kind": "Tolls"}
    train(script, f"{task} --cuda --total_time_steps 128", **options)
    assert read("run/config.json")["args"]["cuda_graphs"] and (HAS_GPU or gpu.replays)
    train(
        script, f"{task} --cuda --total_time_steps 128 --no_cuda_graphs --run_dir plain", **options
    )
    assert_same_run("run", "plain")


@each_variant
def test_it_sweeps_tunes_and_reports_under_its_own_name(name, forked_runs):
    tiny = flags(variant(name))[2:]
    sweep.sweep([f"{name}.py", *TASK.split(), "--gpus", "0", "--", *tiny])
    report.report(["runs"])
    assert table()[0]["Method"] == TITLES[name]
    search = "--search gamma=0.5,0.9 --trials 1 --finalists 1 --confirm_seeds 2 --gpus 0"
    tune.tune([f"{name}.py", *f"{TASK} {search} --".split(), *tiny])
    assert f"{name}.py" in read("tuning/best.json")["command"]
