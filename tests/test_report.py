"""rl-report: what is averaged, what is named, and the statistics."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch.utils.tensorboard import SummaryWriter

from helpers import curves, ppo, refusal, settings, spo, train, train_until
from runtools import figures, report, stats, tables
from runtools.events import EventFiles
from runtools.runs import RETURN, read_groups

AIM = "--env_id toy_envs:Aim-v0"


def loop(script, text, seeds=(1, 2)):
    return [script.train(settings(script, f"{text} --seed {seed}")) for seed in seeds]


def table(name="returns"):
    return list(csv.DictReader(Path(f"report/{name}.csv").read_text("utf-8-sig").splitlines()))


def test_a_report_of_two_methods_on_two_tasks():
    results = [loop(script, task) for task in (AIM, "--env_id Hopper-v5") for script in (ppo, spo)]
    report.report(["runs", "runs/Hopper-v5"])
    rows = table()
    assert [(row["Method"], row["Seeds"]) for row in rows] == [("PPO", "2"), ("SPO", "2")] * 2
    for row, seeds in zip(rows, results[2:] + results[:2], strict=True):
        low, high = sorted(result["eval_return"] for result in seeds)
        shown = [float(row[f"Evaluation return{end}"]) for end in (" low", "", " high")]
        assert shown == pytest.approx([low, (low + high) / 2, high])
    assert len(table("comparison")) == 3
    for name in "curves", "comparison":
        assert Path(f"report/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"report/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_other_settings_or_script_text_are_never_averaged(monkeypatch):
    loop(spo, "")
    loop(spo, "--gamma 0.5", [1])
    monkeypatch.setattr(spo, "SCRIPT", spo.SCRIPT + "# edited")
    loop(spo, "", [3])
    groups, _ = read_groups([Path("runs")], RETURN, False)
    assert sorted(len(group.runs) for group in groups) == [1, 1, 2]
    assert len({group.label for group in groups}) == 3 and groups[-1].label == "SPO, gamma=0.5"


def test_one_seed_has_no_interval_and_names_stay_text():
    loop(spo, "--exp_name =1+$a_b|&", [1])
    report.report(["runs", "--x", "seconds", "--tag", "eval/episodic_return"])
    (row,) = table()
    assert (row["Method"], row["Training return low"]) == ("'=1+$a_b|&", "")
    assert r"& =1+\$a\_b$|$\& &" in Path("report/returns.tex").read_text()
    assert r"| =1+$a_b\|& | 1 | 256 | 15.0 | 15.0 |" in Path("report/returns.md").read_text()


def test_a_tag_that_is_no_return_gets_a_column():
    train(spo, "--run_dir runs/spo")
    train(ppo, "--run_dir runs/ppo")
    report.report(["runs", "--tag", "charts/average_kld"])
    without, with_tag = (row["charts/average_kld"] for row in table())
    assert (without, float(with_tag)) == ("", curves("runs/spo")["charts/average_kld"][-1][1])


def test_odd_runs_are_named():
    train(spo, "--run_dir runs/whole")
    shutil.copytree("runs/whole", "runs/whole_again")
    train_until(spo, 128, "--run_dir runs/unfinished --seed 2")
    train_until(spo, 128, "--run_dir runs/resumed --seed 3")
    train(spo, "--run_dir runs/resumed --seed 3 --resume")
    train(spo, "--run_dir runs/cut --seed 4")
    file = next(Path("runs/cut").glob("events.*"))
    os.truncate(file, file.stat().st_size - 500)
    train(spo, "--run_dir runs/damaged --seed 5")
    os.truncate("runs/damaged/config.json", 40)
    report.report(["runs"])
    text = Path("report/report.md").read_text()
    assert table()[0]["Seeds"] == "3"
    for said in (
        "again repeats",
        "unfinished is unfinished",
        "resumed was",
        "cut has a cut",
        "damaged cannot",
    ):
        assert said in text
    report.report(["runs", "--unfinished"])
    assert table()[0]["Seeds"] == "3" and "120 to 256 steps" in Path("report/report.md").read_text()


def test_curves_are_read_as_tensorboard_reads_them_without_the_pause():
    train_until(spo, 128, AIM)
    result = train(spo, f"{AIM} --resume")
    for tag, points in curves("run").items():
        curve = EventFiles(Path("run")).curve(tag)
        assert curve[:, [0, 2]].tolist() == [list(point) for point in points]
        assert (np.diff(curve[:, 1]) >= 0).all() and curve[-1, 1] <= result["seconds"]


def test_cleanrl_folders_lie_beside_ours():
    loop(spo, "--env_id Hopper-v4", [1])
    for seed, budget in (1, 100), (2, 100), (3, 1000):
        with SummaryWriter(f"old/Hopper-v4__ppo_old__{seed}__1700000000") as writer:
            rows = f"|seed|{seed}|\n|total_timesteps|{budget}|"
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
            for step in range(5, 101, 5):
                writer.add_scalar(RETURN, seed * step, step)
    report.report(["runs", "old", "--rename", "ppo_old", "CleanRL"])
    row = table()[0]
    assert (row["Method"], row["Seeds"], row["Training return"]) == ("CleanRL", "2", "146.25")
    assert "__3__1700000000 is unfinished" in Path("report/report.md").read_text()


def test_unequal_curves_are_averaged_only_where_all_have_data():
    long, short = np.arange(1.0, 1001), np.arange(100.0, 501, 4)
    grid, values = figures.align([np.c_[long, 2 * long], np.c_[short, -short]])
    assert 100 <= grid[0] < grid[-1] <= 500
    assert values == pytest.approx(np.array([2 * grid, -grid]))


def test_statistics_on_known_scores():
    tasks = [np.array([0.0, 1, 2, 3]), np.array([4.0, 5, 6, 100])]
    assert stats.interquartile_mean(tasks).value == 3.5
    assert (
        stats.probability_of_improvement(tasks, [np.array([1.0, 9]), np.zeros(2)]).value == 21 / 32
    )
    assert stats.interquartile_mean([tasks[0], np.ones(1)]).interval is None
    # Resampling stays within a task, so tasks that do not vary give an interval of no width.
    assert stats.interquartile_mean([np.zeros(4), np.ones(4)]).interval.tolist() == [0.5, 0.5]
    scores = np.random.default_rng(0).normal(size=400)
    width = np.ptp(stats.mean(scores).interval)
    assert width == pytest.approx(2 * 1.96 * scores.std() / 20, rel=0.05)


def test_estimates_match_rliable():
    """The expected figures are rliable 1.2.0's. Its intervals come from other resamples."""
    ours, theirs = (
        [np.array(list(task), float) / 10 for task in digits.split()]
        for digits in ("68599 39905 06873 07024", "0551453 1356737 5864752 5832335")
    )
    mean, chance = stats.interquartile_mean(ours), stats.probability_of_improvement(ours, theirs)
    assert [mean.value, chance.value] == pytest.approx([0.54, 0.5785714])
    assert [*mean.interval, *chance.interval] == pytest.approx([0.35, 0.7, 0.425, 0.741], abs=0.02)


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("empty", "no run in empty"),
        ("run --tag nothing", "--tag nothing is in none"),
        ("run --rename a b", "the labels are SPO"),
    ],
)
def test_mistakes(typed, said):
    train(spo)
    os.mkdir("empty")
    assert said in refusal(report, typed.split())
    assert not Path("report").exists()


def test_tasks_on_which_all_tie_count_as_a_half():
    for task in "toy_envs:Counter-v0", "toy_envs:Nested-v0":
        loop(spo, f"--env_id {task}")
    report.report(["runs"])
    assert table("comparison")[0]["Estimate"] == "0.5"


@pytest.mark.parametrize(
    ("value", "shown"),
    [(1234.6, "1,235"), (0.5, "0.50"), (0, "0.00"), (0.0123, "0.012"), (-0.00081, "-0.00081")],
)
def test_small_numbers_keep_their_digits(value, shown):
    assert tables.show(stats.Estimate(np.float64(value), None)) == shown
