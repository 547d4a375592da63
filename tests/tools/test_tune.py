"""rl-tune, mostly with real runs of ARS on toy envs."""

import csv
import json
import os
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest

from helpers import Forked, ars, contents, edited, read, refusal, sac, wait_for
from runtools import report, tune
from runtools.folders import is_running
from runtools.report import stats
from runtools.sweep.local import count_cores
from runtools.tune import results, trials, verdict
from runtools.tune.plan import make_plan
from runtools.tune.queues import SearchQueue
from runtools.tune.space import suggest
from runtools.tune.trials import Run, Trial

AIM = "--env_id toy_envs:Aim-v0 --gpus 0"
COUNTER = "--env_id toy_envs:Counter-v0 --gpus 0"
KWARGS = "kwargs = copy.deepcopy(args.env_kwargs)"
SHORT = "-- --total_time_steps 256 --num_directions 4 --top_directions 2 --eval_episodes 4"
FEW = "--finalists 1 --confirm_seeds 2"
LOOP = "            progress = run.steps / args.total_time_steps\n"


def trial_rows(folder="tuning"):
    return list(csv.DictReader(Path(folder, "trials.csv").read_text("utf-8-sig").splitlines()))


def trial(name, *scores, state="finished"):
    return Trial(name, {"x": name}, [Run("task", 1, state, [[9, x]]) for x in scores])


def test_it_finds_the_known_best_and_reports_only_fresh_seeds(forked_runs):
    """The copy has a flag of its own, and its env pays most where that is 0.03, and by luck."""
    pay = 'kwargs = {"reward": 0.1 * math.sin(args.seed) - abs(math.log10(args.knob / 0.03))}'
    script = edited(ars, {"class Args:\n": "class Args:\n    knob: float = 0.5\n", KWARGS: pay})
    text = f"{script.__file__} {COUNTER} --search Knob=1e-4..10"
    tune.tune(f"{text} --trials 16 --finalists 1 --out runs/tuning {SHORT} --knob 5".split())
    best, rows = read("runs/tuning/best.json"), trial_rows("runs/tuning")
    assert 0.01 < best["settings"]["knob"] < 0.09 and best["clearly_better"]
    assert best["start"] == {"knob": 5} and len(rows) == 16
    pasted = script.parse_args(shlex.split(best["command"])[2:])
    assert (pasted.knob, pasted.total_time_steps) == (best["settings"]["knob"], 256)
    scores = best["confirmed_returns"]["start"]["toy_envs:Counter-v0"]
    luck = 0.1 * np.sin(np.arange(10_000, 10_005))
    assert scores == pytest.approx(5 * (luck - np.log10(5 / 0.03)))
    assert min(int(row["seed"]) for row in rows) > 10_004
    assert read(next(Path("runs").rglob("config.json")))["args"]["eval_every"] == 32
    assert set(results.FILES) < set(os.listdir("runs/tuning"))
    assert not list(Path("runs").rglob("checkpoint*"))
    script.train(pasted)
    report.report(["runs"])
    assert len(Path("report/returns.csv").read_text().splitlines()) == 2


def test_a_hopeless_trial_is_stopped_a_failed_one_is_bad_and_an_edit_is_refused(forked_runs):
    edit = """
            if args.seed == 10_101:
                raise RunError("it diverged")
            if args.seed == 10_107 and run.steps > 150:
                time.sleep(60)
"""
    pay = 'kwargs = {"reward": -100 if args.seed == 10_107 else args.step_size[0]}'
    script = edited(ars, {LOOP: LOOP + edit, KWARGS: pay}).__file__
    words = f"{script} {COUNTER} --search step_size=0.05..0.2 --trials 8 {FEW} {SHORT}".split()
    tune.tune(words)
    rows = trial_rows()
    assert [rows[1][x] for x in ("state", "error")] == ["failed", "error: it diverged"]
    assert rows[7]["state"] == "stopped" and 64 <= int(rows[7]["toy_envs:Counter-v0 steps"]) < 200
    assert float(rows[1]["share of trials beaten"]) == 0
    before = contents("tuning")
    Path(script).write_text(Path(script).read_text().replace("10_101", "10_102"))
    assert "holds a search with another script, env or flag" in refusal(tune, words)
    assert contents("tuning") == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_goes_on_after_a_stop_and_loses_no_trial(stop, forked_runs):
    words = f"ars {AIM} --search step_size=0.05,0.1 top_directions=1..4 --trials 6 {FEW} {SHORT}"
    with Forked(tune, words.split()) as first:
        wait_for(lambda: first.output().count(": finished") >= 2)
        assert is_running(Path("tuning/trials")) or first.poll() == 0
        os.killpg(first.pid, stop)
        first.wait()
    ended = {file: file.stat().st_mtime_ns for file in Path("tuning").rglob("result.json")}
    tune.tune(words.split())
    assert len(ended) >= 2 and ended == {file: file.stat().st_mtime_ns for file in ended}
    assert len(trial_rows()) == 6 and "failed" not in {row["state"] for row in trial_rows()}
    assert type(read("tuning/best.json")["settings"]["top_directions"]) is int


def test_the_hours_end_a_search_of_real_processes_and_no_buffer_stays(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setattr(tune, "confirm", lambda args, plan, record: [trial("start", 0, 1)])
    small = "--total_time_steps 80 --learning_starts 64 --batch_size 8 --hidden_sizes 8"
    budget = f"--hours 1e-5 --cpus {count_cores()}"
    tune.tune(f"{sac.__file__} {AIM} --search tau=0.01..0.1 {budget} -- {small}".split())
    assert [row["state"] for row in trial_rows()] == ["finished"]
    assert list(Path("tuning").rglob("policy.pt")) and not list(Path("tuning").rglob("checkp*"))


def test_a_cause_that_fails_every_trial_ends_the_search_early(forked_runs):
    words = f"ars {AIM} --search noise=0.01..1 --trials 500 {SHORT} --env_kwargs".split()
    assert "every trial has failed" in refusal(tune, [*words, '{"actions": "tuple"}'])
    assert 10 <= len(list(Path().glob("output_*"))) < 100
    assert not read("tuning/trials/search.json")["trials"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate=1..2", "learnig_rate: sac.py has no such flag"),
        ("learning_rate=1e-2..1e-4", "from its lower end to its higher one"),
        ("gamma=0.9..1.5", "--gamma must be a number from 0 to 1"),
        ("gamma=0.9..", "--gamma must be a number"),
        ("batch_size=8.5..64", "--batch_size must be a whole number"),
        ("gamma=0.9,.90", "is one value"),
        ("gamma", "is not like"),
        ("hidden_sizes=8..64", "only a single number has a range"),
        ("autotune=False..True", "only a single number has a range"),
        ("tau=0.1,0.2 tau=0.3,0.4", "twice"),
        ("total_time_steps=1e4..1e5", "all trials share it"),
        ("tau=0.1,0.2 -- --seed 3", "--seed cannot go after --"),
        ("tau=0.1,0.2 -- --nonsense", "unrecognized arguments: --nonsense"),
        ("tau=0.1,0.2 --hours 0", "must be above 0"),
    ],
)
def test_a_mistake_gets_one_line_before_any_run(text, message, quick_answers):
    assert message in refusal(tune, f"sac {AIM} --search {text}".split())
    assert not os.listdir()


@pytest.mark.parametrize("name", ["best.json", "progress.png", "trials/notes.txt"])
def test_a_file_of_the_users_is_never_replaced(name, quick_answers):
    Path("tuning", name).parent.mkdir(parents=True)
    Path("tuning", name).write_text("mine")
    assert "choose another --out" in refusal(tune, f"sac {AIM} --search tau=0.1,0.2".split())
    assert contents("tuning") == {f"tuning/{name}": b"mine"}


def test_each_kind_of_axis_gives_values_of_its_flags_type(quick_answers):
    space = "gamma=0.99..0.999 batch_size=16..1e3 alpha=1..1e2 hidden_sizes=[8,8],4 autotune=yes,0"
    axes = make_plan(tune.parse(f"sac {AIM} --search {space}".split())).axes
    assert [axis.is_log for axis in axes] == [False, True, True, False, False]
    tried = []
    for seed in range(25):
        settings = suggest(axes, tried, seed)
        tried.append((settings, None if seed == 15 else -abs(np.log(settings["alpha"] / 3))))
    columns = {axis.name: [settings[axis.name] for settings, _ in tried] for axis in axes}
    assert len(set(columns["gamma"])) > 15 and {type(x) for x in columns["batch_size"]} == {int}
    assert {str(x) for x in columns["hidden_sizes"]} == {"[8, 8]", "[4]"}
    assert set(columns["autotune"]) == {True, False} and np.median(columns["alpha"][15:]) < 7


def test_no_task_outweighs_another_by_its_scale():
    found = [trial("a", 3000, 0.1, 0.1), trial("b", 2000, 0.9, 0.9), trial("c", 1000, 0.5, 0.5)]
    assert [x.name for x in trials.choose_finalists(found, {}, 1)] == ["b"]
    start = trial("start", 1100, 0.1, 0.1, 1101, 0.2, 0.2)
    other = trial("other", 1000, 0.8, 0.8, 1001, 0.9, 0.9)
    assert verdict.judge([start, other], tasks=3).winner is other


def test_the_interval_is_students_and_luck_is_seldom_called_a_gain():
    interval = stats.mean_with_interval(np.array([1.0, 2, 3, 4, 5])).interval
    assert interval == pytest.approx([1.0368, 4.9632], abs=1e-4)
    rng, claims = np.random.default_rng(0), 0
    for _ in range(300):
        alike = [trial(name, *rng.normal(size=5)) for name in ("start", "a", "b", "c")]
        found = verdict.judge(alike, tasks=1)
        claims += found.is_clear
        assert found.is_clear != ("not clearly better" in results.conclusion(found, alike[0], 1))
    assert claims <= 0.04 * 300
    failing = trial("a", 9, 9, state="failed")
    assert verdict.judge([alike[0], failing], tasks=1).winner is alike[0]


@pytest.mark.parametrize(
    ("step", "value", "expected"),
    [(30, 100, True), (30, 195, False), (20, 0, False), (90, 0, False)],
)
def test_only_a_run_that_is_well_behind_in_mid_course_is_hopeless(step, value, expected):
    others = [Run("task", 1, "finished", [[10, 200], [32, 200 + i], [100, 700]]) for i in range(4)]
    run = Run("task", 1, evaluations=[[step, value]])
    assert trials.is_hopeless(run, others, every=10, budget=100) == expected
    assert not trials.is_hopeless(run, others[:3], every=10, budget=100)


def test_a_run_that_the_machine_fails_is_tried_again_and_no_verdict_comes_before(forked_runs):
    edit = """
            if args.seed == 10_000 and args.step_size == (0.02,) and Path("short").exists():
                os.kill(os.getpid(), signal.SIGKILL)
"""
    script = edited(ars, {LOOP: LOOP + edit}).__file__
    words = f"{script} {COUNTER} --search step_size=0.05,0.1 --trials 2 {FEW} {SHORT}".split()
    Path("short").touch()
    assert "no verdict yet" in refusal(tune, words) and not Path("tuning/best.json").exists()
    record = read("tuning/trials/search.json")  # as an earlier release left it
    record["confirmations"][0]["runs"][0] |= {"state": "failed", "error": "killed by signal 9"}
    Path("tuning/trials/search.json").write_text(json.dumps(record))
    os.remove("short")
    tune.tune(words)
    best = read("tuning/best.json")
    assert not best["clearly_better"]
    assert best["confirmed_returns"]["start"] == {"toy_envs:Counter-v0": [15, 15]}


def test_a_start_that_fails_makes_no_winner_clearly_better():
    found = verdict.judge([trial("start", 0, 0, state="failed"), trial("a", 1, 2)], tasks=1)
    assert found.winner.name == "a" and not found.is_clear


def test_env_kwargs_are_searched_only_for_a_tag_that_the_tasks_share(forked_runs):
    space = 'env_kwargs={"length":5,"reward":1},{"length":4,"reward":99}'
    words = f"ars {COUNTER} --search {space} --trials 2 {FEW}".split()
    assert "do not compare" in refusal(tune, [*words, *SHORT.split()]) and not os.listdir()
    start = ["--env_kwargs", '{"length": 3}']
    tune.tune([*words, "--tag", "eval/success_rate", *SHORT.split(), *start])
    best = read("tuning/best.json")
    assert best["settings"] == {"env_kwargs": {"length": 5, "reward": 1}} and best["clearly_better"]


def test_free_slots_wait_for_scores_and_a_lists_values_take_turns(quick_answers):
    args = tune.parse(f"ars {AIM} --search noise=0.01..1 activation=tanh,relu".split())
    plan = make_plan(args)
    os.mkdir("trials")
    queue = SearchQueue(plan, trials.Record(Path("trials"), plan.identity), args, slots=32)
    assert len(list(iter(queue.take, None))) == 10
    tried = [each.settings["activation"] for each in queue.trials]
    assert all(set(tried[i : i + 2]) == {"tanh", "relu"} for i in range(0, 10, 2))
    for each in queue.trials:
        each.runs[0].state, each.runs[0].evaluations = "finished", [[1, -each.settings["noise"]]]
    assert len(list(iter(queue.take, None))) == 10
    assert np.median([each.settings["noise"] for each in queue.trials[10:]]) < 0.06
