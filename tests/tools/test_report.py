"""rl-report: what is averaged, what is named, and the statistics."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from helpers import contents, curves, ppo, read, refusal, settings, spo, table, train, train_until
from runtools import report
from runtools.events import EventFiles
from runtools.report import figures, stats, tables
from runtools.report.groups import read_groups
from runtools.report.runs import RETURN

AIM = "--env_id toy_envs:Aim-v0"


def loop(script, text, seeds=(1, 2)):
    return [script.train(settings(script, f"{text} --seed {seed}")) for seed in seeds]


def test_a_report_of_two_methods_on_two_tasks():
    results = [
        loop(script, task) for task in (AIM, "--env_id toy_envs:Drift-v0") for script in (ppo, spo)
    ]
    report.report(["runs", "runs/toy_envs_Aim-v0"])
    rows = table()
    assert [(row["Method"], row["Seeds"]) for row in rows] == [("PPO", "2"), ("SPO", "2")] * 2
    for row, seeds in zip(rows, results, strict=True):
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
    groups, _ = read_groups([Path("runs")], [RETURN], False)
    assert sorted(len(group.runs) for group in groups) == [1, 1, 2]
    assert len({group.label for group in groups}) == 3 and groups[0].label == "SPO, gamma=0.5"


def test_one_seed_has_no_interval_and_names_stay_text():
    loop(spo, "--exp_name =1+$a_b|&", [1])
    report.report(["runs", "--x", "seconds", "--tag", "eval/episodic_return"])
    (row,) = table()
    assert (row["Method"], row["Training return low"]) == ("'=1+$a_b|&", "")
    assert r"& =1+\$a\_b$|$\& &" in Path("report/returns.tex").read_text()
    assert r"| =1+\$a_b\|& | 1 | 256 | 15.0 | 15.0 |" in Path("report/returns.md").read_text()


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
    assert table()[0]["Seeds"] == "3" and "128 to 256 steps" in Path("report/report.md").read_text()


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
    """The expected figures are rliable 1.2.0's."""
    ours, theirs = (
        [np.array(list(task), float) / 10 for task in digits.split()]
        for digits in ("68599 39905 06873 07024", "0551453 1356737 5864752 5832335")
    )
    mean, chance = stats.interquartile_mean(ours), stats.probability_of_improvement(ours, theirs)
    assert [mean.value, chance.value] == pytest.approx([0.54, 0.5785714])


@pytest.mark.parametrize(("seeds", "tasks"), [(2, 1), (3, 1), (3, 4), (5, 1), (10, 2)])
def test_intervals_hold_the_truth_about_as_often_as_they_claim(seeds, tasks, monkeypatch):
    monkeypatch.setattr(stats, "RESAMPLES", 200)
    rng, hits = np.random.default_rng(0), []
    for _ in range(200):
        ours, theirs = rng.normal(size=(2, tasks, seeds))
        estimates = [stats.interquartile_mean(ours), stats.mean_with_interval(ours[0])]
        estimates.append(stats.probability_of_improvement(ours + 1, theirs))
        truths = 0, 0, 0.7602  # the chance that a normal of variance 2 is under 1
        hits.append(
            [x.interval[0] <= y <= x.interval[1] for x, y in zip(estimates, truths, strict=True)]
        )
    assert np.mean(hits, 0).min() >= 0.91


def test_three_seeds_that_all_win_prove_no_improvement_and_tables_name_their_brackets():
    chance = stats.probability_of_improvement([np.arange(3.0) + 9], [np.arange(3.0)])
    assert chance.value == 1 and chance.interval[0] < 0.5
    assert stats.mean(np.array([1.0, 2, 6])).interval.tolist() == [1, 6]
    loop(spo, AIM, [1, 2])
    loop(ppo, AIM, [1, 2, 3, 4])
    report.report(["runs"])
    for suffix in "md", "tex":
        text = Path(f"report/returns.{suffix}").read_text()
        assert text.count("the lowest and the highest seed") == text.count("Student's 95") == 2
        assert "In brackets: 95" in Path(f"report/comparison.{suffix}").read_text()


def test_the_returns_also_come_as_a_grid_and_each_method_keeps_its_colour(drawn):
    write_grid(tasks=["T1", "T2"])
    report.report(["runs", "--order", "b"])
    assert "| Task | b | a |\n" in Path("report/returns.md").read_text()
    assert "Task & b & a \\\\" in Path("report/returns.tex").read_text()
    curves_figure, comparison = drawn
    (legend,) = curves_figure.legends
    colours = {
        x.get_text(): y.get_color() for x, y in zip(legend.texts, legend.get_lines(), strict=True)
    }
    means = comparison.axes[0]
    dots = [line.get_color() for line in means.lines if line.get_marker() == "o"]
    assert dict(zip((x.get_text() for x in means.texts), dots, strict=True)) == colours
    assert means.get_position().width > 0.85


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("empty", "no run in empty"),
        ("run --tag nothing", "--tag nothing is in none"),
        ("run --only Hopper*", "matches none of"),
        ("run --exclude spo", "leave no run"),
        ("run --order a", "the names are SPO; toy_envs"),
        ("run --ylabel a b", "one text for each tag"),
        ("--tag a", "name a folder"),
        ("run --size 0 3", "from 1 to 40 inches"),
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
        loop(spo, f"--env_id {task}", [1])
        loop(ppo, f"--env_id {task}", [1])
    report.report(["runs"])
    assert table("comparison")[0]["Estimate"] == "0.5"


@pytest.mark.parametrize(
    ("value", "shown"),
    [(1234.6, "1,235"), (0.5, "0.50"), (0, "0.00"), (0.0123, "0.012"), (-0.00081, "-0.00081")],
)
def test_small_numbers_keep_their_digits(value, shown):
    assert tables.show(stats.Estimate(np.float64(value), None)) == shown


def write_curve(folder, tag=RETURN, scale=1.0, steps=range(5, 101, 5)):
    with SummaryWriter(str(folder)) as writer:
        for step in steps:
            writer.add_scalar(tag, scale * step, step)


def write_grid(methods=("a", "b"), tasks=("T1", "T2")):
    """Each run ends at 97.5 times its seed times its method's place."""
    for place, method in enumerate(methods, 1):
        for task, seed in [(task, seed) for task in tasks for seed in (1, 2)]:
            write_curve(f"runs/{task}__{method}__{seed}__0", scale=place * seed)


def notes():
    return Path("report/report.md").read_text()


def test_two_names_with_equal_settings_are_two_rows_until_they_are_renamed():
    loop(spo, "--exp_name one", [1])
    loop(spo, "--exp_name two", [2])
    report.report(["runs"])
    assert [(row["Method"], row["Seeds"]) for row in table()] == [("one", "1"), ("two", "1")]
    report.report(["runs", "--rename", "two", "one"])
    assert [row["Seeds"] for row in table()] == ["2"] and "merges two into one" in notes()


def test_empty_runs_and_links_that_loop_displace_nothing_and_no_stale_file_stays():
    write_grid()
    write_curve("runs/other/empty", steps=[])
    write_curve("runs/T1__a__1__00", steps=[])
    write_curve("runs/0/T1__a__2__0", steps=[5])
    for name in "runs/loop", "runs/other/loop":
        os.symlink("..", name)
    report.report(["runs"])
    assert [row["Training return"] for row in table()] == ["146.25", "292.5"] * 2
    assert len(table("comparison")) == 3 and notes().count("holds no points") == 2
    report.report(["runs", "--only", "a"])  # one method has nothing to be scaled by
    assert not list(Path("report").glob("comparison.*")) and len(table()) == 2


def test_a_run_without_episodes_has_the_steps_of_its_other_points():
    train_until(spo, 192, length=1000)
    assert "unfinished, at step 192" in read_groups([Path("run")], [RETURN], False)[1][0]


def test_stable_baselines_logs_give_returns_and_its_methods_stay_apart():
    for name in "PPO_1", "PPO_2", "SAC_1":
        write_curve(f"Hopper/{name}", "rollout/ep_rew_mean")
    report.report(["Hopper"])
    cells = [
        [row[x] for x in ("Task", "Method", "Seeds", "Steps", "Training return")] for row in table()
    ]
    assert cells == [["Hopper", "PPO", "2", "100", "97.5"], ["Hopper", "SAC", "1", "100", "97.5"]]


def test_of_many_methods_only_the_best_is_compared_with_each_other():
    write_grid("abcdefg")
    report.report(["runs"])
    pairs = [row["Method"] for row in table("comparison") if " over " in row["Method"]]
    assert pairs == [f"g over {other}" for other in "fedcba"] and "only the best" in notes()


def test_a_curve_of_one_point_at_step_zero_is_drawn():
    grid, values = figures.align([np.array([[0.0, 5]]), np.array([[0.0, 7], [1e7, 9]])])
    assert not grid.any() and values[:, 0].tolist() == [5, 7]


def test_the_figure_takes_bins_size_order_and_choice_and_its_points_are_written():
    write_grid("abc")
    report.report("runs --bins 2 --size 4 3 --order c T2 --only a c --exclude T1".split())
    assert Image.open("report/curves.png").size == (800, 600)
    assert [row["Method"] for row in table()] == ["c", "a"]
    rows = [row for row in table("curves") if row["Method"] == "a"]
    ends = [[float(row[x]) for x in list(row)[3:]] for row in (rows[0], rows[-1])]
    assert ends == [[27.5, 41.25, 27.5, 55], [77.5, 116.25, 77.5, 155]]


def test_a_grids_default_value_is_labelled_and_its_old_label_still_renames():
    loop(spo, "", [1])
    loop(spo, "--gamma 0.5", [1])
    report.report(["runs"])
    assert [row["Method"] for row in table()] == ["SPO, gamma=0.5", "SPO, gamma=0.99"]
    report.report(["runs", "--rename", "SPO", "Plain"])
    assert table()[0]["Method"] == "Plain"


def test_env_kwargs_can_tell_tasks_apart():
    for script, reward in (spo, 1), (spo, 2), (ppo, 1), (ppo, 2):
        script.train(settings(script, reward=reward))
    report.report(["runs", "--kwargs_as_tasks"])
    expected = [(f"toy_envs:Counter-v0 reward={x}", y) for x in (1, 2) for y in ("PPO", "SPO")]
    assert [(row["Task"], row["Method"]) for row in table()] == expected


def test_reference_returns_scale_the_comparison():
    write_grid("a")
    Path("ref.csv").write_text("\ufefftask,low,high\r\nt1, 0 ,1e3\r\n\r\nT2,0,1000,\r\n")
    report.report(["runs", "--reference", "ref.csv"])
    assert float(table("comparison")[0]["Estimate"]) == pytest.approx(0.14625)
    for text, said in [
        ("high,task,low\n1,T1,0", "no row for T2"),
        ("task,low,high\nT1,0,1\nT2,1,x", "T2 needs two plain numbers"),
        ("task,low,high\nT1,0,1\nT2,1,1", "T2 needs one row"),
        ("task,low,high\nT1,0,1\nT2,0,3,200", "T2 has a cell too many"),
        ("task;low;high", "with commas"),
    ]:
        Path("ref.csv").write_text(text)
        assert said in refusal(report, ["runs", "--reference", "ref.csv"])


@pytest.mark.parametrize(
    ("name", "shown"), [("_my_idea_", r"\_my_idea\_"), ("~~a~~ __b__", r"\~\~a\~\~ \_\_b\_\_")]
)
def test_names_stay_text_in_markdown(name, shown):
    write_grid("a", ["T1"])
    write_curve("runs/_empty_/1", steps=[])
    report.report(["runs", "--rename", "a", name])
    assert f"| {shown} |" in notes() and r"runs/\_empty\_/1" in notes()


def test_a_tag_of_episodes_is_its_mean_over_the_last_tenth():
    write_curve("runs/a/1", "info/cost")
    write_curve("runs/b/1", "info/cost", steps=[5, 10])
    write_curve("runs/b/1/more", "losses/x")
    shutil.move(next(Path("runs/b/1/more").iterdir()), "runs/b/1")
    report.report(["--tag", "info/cost", "runs"])
    assert [row["info/cost"] for row in table()] == ["97.5", ""]


def test_old_episodes_of_an_earlier_release_do_not_pass_for_final():
    train(spo, length=40)
    for name, changes in ("config", {"format": 1}), ("result", {"train_return": 120.0}):
        Path(f"run/{name}.json").write_text(json.dumps(read(f"run/{name}.json") | changes))
    report.report(["run"])
    assert table()[0]["Training return"] == ""


def test_seeds_from_two_versions_of_mujoco_get_a_note(monkeypatch):
    loop(spo, "")
    report.report(["runs"])
    assert "MuJoCo" not in notes()
    train_until(spo, 128, "--seed 3 --run_dir runs/3")
    monkeypatch.setattr(spo.mujoco, "__version__", "99.0")
    train(spo, "--seed 3 --run_dir runs/3 --resume")
    report.report(["runs/3"])
    assert "and 99.0, whose steps can differ" in notes()


def test_only_a_reports_own_files_are_replaced():
    write_grid(tasks=["T1"])
    report.report(["runs", "--only", "a"])
    shutil.copy("report/curves.png", "report/comparison.png")  # the user's own figure
    before = contents("report")
    assert "comparison.png is not as this command wrote it" in refusal(report, ["runs"])
    assert contents("report") == before
    report.report(["runs", "--only", "b"])
    assert table()[0]["Method"] == "b"
    assert contents("report")["report/comparison.png"] == before["report/comparison.png"]


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are saved, laid out."""
    saved = []

    def noting(figure, *arguments, save=figures.save, **options):
        save(figure, *arguments, **options)
        figure.draw_without_rendering()
        saved.append(figure)

    monkeypatch.setattr(figures, "save", noting)
    return saved


def test_each_tag_gets_a_row_of_panels_and_a_column(drawn):
    for task in AIM, "":
        loop(ppo, task, [1])
    report.report(
        ["runs", "--tag", RETURN, "losses/approx_kl", "--ylabel", "R", "KL", "--xlabel", "t"]
    )
    panels = drawn[0].axes
    assert [axes.get_subplotspec().rowspan.start for axes in panels] == [0, 0, 1, 1]
    assert [axes.get_ylabel() for axes in panels] == ["R", "", "KL", ""]
    assert panels[-1].get_xlabel() == "t" and 0 < panels[-1].lines[0].get_ydata().max() < 0.1
    assert float(table()[0]["losses/approx_kl"]) > 0
    assert {(bool(x["R"]), bool(x["KL"])) for x in table("curves")} == {
        (True, False),
        (False, True),
    }


def test_two_methods_on_one_task_are_compared():
    write_grid(tasks=["T1"])
    report.report(["runs"])
    last = table("comparison")[-1]
    assert (last["Method"], last["Estimate"]) == ("b over a", "0.875")


@pytest.mark.parametrize(("methods", "tasks"), [(3, ["T1"]), (8, ["T1", "T2", "T3"])])
def test_the_legend_is_clear_of_the_curves_at_a_columns_width(methods, tasks, drawn):
    write_grid(
        [f"PPO, learning_rate=0.0003, hidden_sizes=256_256, n={i}" for i in range(methods)], tasks
    )
    report.report(["runs", "--size", "3.3", "2.5"])
    figure = drawn[0]
    legend = figure.legends[0].get_window_extent()
    assert 0 <= legend.x0 < legend.x1 <= figure.bbox.width and legend.y0 >= 0
    assert not any(legend.overlaps(axes.get_tightbbox()) for axes in figure.axes)
