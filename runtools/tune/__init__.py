"""Search for a script's best settings, then confirm the best few on fresh seeds.

    rl-tune ppo --env_id Hopper-v5 --search learning_rate=1e-4..1e-2 gamma=0.98,0.99,0.995 \\
        --trials 40 --out tuning -- --total_time_steps 2e5

Flags after -- go to every run. Type the command again to go on after a stop.
"""

import argparse
import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runtools.cli import Parser, ToolError, need, run_command, whole_number
from runtools.folders import holding
from runtools.outputs import OutFolder
from runtools.sweep import MODULES, grid
from runtools.sweep.local import add_machine_flags, run_queue, share_machine
from runtools.tune.plan import RETURN, Plan, make_plan
from runtools.tune.queues import MOST_SEEDS, MOST_TRIALS, SearchQueue, TrialQueue, first_seed
from runtools.tune.results import FILES, write_results
from runtools.tune.trials import Record, Run, Trial, choose_finalists


def hours(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-tune", __doc__)
    add = parser.add_argument_group("search").add_argument
    add("script", metavar="SCRIPT", help=f"a file, or one of {', '.join(MODULES)}")
    add("--env_id", nargs="+", action="extend", help="default: the script's own")
    space = "FLAG=LOW..HIGH|V1,V2"
    add("--search", nargs="+", type=grid, action="extend", required=True, metavar=space)
    add("--tag", default=RETURN, help=f"to make as high as can be (default: {RETURN})")
    add("--trials", type=whole_number(1, MOST_TRIALS), help="default: 40, unless --hours is given")
    add("--hours", type=hours, default=math.inf, help="for the search and the confirmation")
    add("--seed", type=whole_number(1, 10_000), default=1, help="of the search (default: 1)")
    add("--out", type=Path, default=Path("tuning"), metavar="DIR", help="default: tuning")
    add = parser.add_argument_group("confirmation").add_argument
    add("--finalists", type=whole_number(1, 20), default=3, help="besides the start (default: 3)")
    add("--confirm_seeds", type=whole_number(2, MOST_SEEDS), default=5, help="default: 5")
    add_machine_flags(parser)
    cut = list(argv).index("--") if "--" in argv else len(argv)
    args = parser.read(argv[:cut])
    args.flags, args.out = list(argv[cut + 1 :]), args.out.expanduser()
    args.trials = args.trials or (40 if args.hours == math.inf else MOST_TRIALS)
    return args


def search(args: argparse.Namespace, plan: Plan, record: Record) -> None:
    cores, slots = share_machine(args, args.trials * len(plan.tasks))
    queue = SearchQueue(plan, record, args, len(slots))
    run_queue(queue, cores, slots)
    queue.check_all_ended()
    if all(trial.state == "failed" for trial in record.trials):
        error = next(run.error for run in record.trials[0].runs if run.error)
        for trial in record.trials:  # so that the mended command starts afresh
            shutil.rmtree(record.folder / trial.name)
        record.trials, record.seconds = [], 0
        record.save()
        raise ToolError(f"every trial has failed: {error.removeprefix('error: ')}")


def confirm(args: argparse.Namespace, plan: Plan, record: Record) -> list[Trial]:
    """The start and the finalists, trained on seeds that no trial had."""
    finalists = choose_finalists(record.trials, plan.start, args.finalists)
    seeds = range(first_seed(args), first_seed(args) + args.confirm_seeds)
    candidates = []
    for trial in Trial("start", plan.start, []), *finalists:
        if trial.name not in record.confirmations:
            record.confirmations[trial.name] = Trial(trial.name, trial.settings, [])
        runs, count = record.confirmations[trial.name].runs, len(seeds) * len(plan.tasks)
        runs += [Run(task, seed) for seed in seeds for task in plan.tasks][len(runs) :]
        candidates.append(Trial(trial.name, trial.settings, runs[:count]))
    print(f"Confirming {', '.join(x.name for x in candidates)} on fresh seeds.", flush=True)
    queue = TrialQueue(plan, record, candidates)
    run_queue(queue, *share_machine(args, count * len(candidates)))
    queue.check_all_ended()
    return candidates


def tune(argv: Sequence[str]) -> None:
    args = parse(argv)
    for module in "optuna", "scipy", "matplotlib", "google_crc32c":
        need(module, "tune")
    OutFolder(args.out, "rl-tune").check(FILES)
    plan, folder = make_plan(args), args.out / "trials"
    Record(folder, plan.identity)  # which refuses a folder that is not this search's
    with holding(folder):
        record = Record(folder, plan.identity)
        record.save()
        plan.take_snapshots(folder)
        ended = sum(trial.state != "open" for trial in record.trials)
        print(f"Trials ended so far: {ended}. Runs and logs: {folder}", flush=True)
        search(args, plan, record)
        candidates = confirm(args, plan, record)
        for file in folder.glob("*/*/*/checkpoint.pt*"):  # of runs that a kill left half stopped
            file.unlink()
        with tempfile.TemporaryDirectory() as scratch:
            summary = write_results(plan, record.trials, candidates, Path(scratch))
            OutFolder(args.out, "rl-tune").fill_from(Path(scratch))
    print(f"\n{summary}\nSee best.json, trials.csv and the figures in {args.out}")


def main() -> None:
    run_command(tune)
