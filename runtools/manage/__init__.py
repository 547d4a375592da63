"""List the runs in some folders, finish those that are unfinished, or upgrade them.

    rl-runs runs
    rl-runs runs --resume
    rl-runs runs --upgrade

--resume runs each folder's own copy of its script with its own flags, so use it only on folders
that you trust.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from runtools.cli import Parser, ToolError, run_command
from runtools.folders import steps_done
from runtools.manage.stored import StoredRun, find_runs
from runtools.sweep.jobs import report_failures
from runtools.sweep.local import add_machine_flags, run_locally, share_machine

HEADER = ["Task", "Name", "Seed", "Steps", "Budget", "State", "Training", "Evaluation", "Folder"]
NUMBERS = {"Seed", "Steps", "Budget", "Training", "Evaluation"}


def describe(run: StoredRun) -> list[str]:
    args, result = run.config.get("args", {}), run.result
    numbers = [result.get("steps") or steps_done(run.folder), args.get("total_time_steps")]
    numbers += [result.get("train_return"), result.get("eval_return")]
    steps, budget, *returns = ("" if x is None else f"{x:,.0f}" for x in numbers)
    names = args.get("env_id", ""), run.config.get("name", ""), str(args.get("seed", ""))
    return [*names, steps, budget, run.state, *returns, str(run.folder)]


def print_table(runs: list[StoredRun]) -> None:
    rows = sorted(map(describe, runs), key=lambda x: (x[:2], len(x[2]), x[2]))
    widths = [max(map(len, column)) for column in zip(HEADER, *rows, strict=True)]
    for row in HEADER, *rows:
        cells = zip(HEADER, row, widths, strict=True)
        padded = [x.rjust(width) if name in NUMBERS else x.ljust(width) for name, x, width in cells]
        print("  ".join(padded).rstrip())


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-runs", __doc__)
    add = parser.add_argument_group("runs").add_argument
    add("folders", type=Path, nargs="*", metavar="FOLDER", help="at any depth (default: runs)")
    add("--resume", action="store_true", help="finish the stopped runs")
    add("--upgrade", action="store_true", help="hand an earlier release's runs to today's scripts")
    add("--logs", type=Path, default=Path("runs/logs"), metavar="DIR", help="default: runs/logs")
    add_machine_flags(parser)
    return parser.read(argv)


def manage(argv: Sequence[str]) -> None:
    args = parse(argv)
    roots = args.folders or [Path("runs")]
    failures = []
    if args.upgrade:
        from runtools.manage.upgrade import upgrade_all  # only now: torch takes seconds

        failures = upgrade_all(find_runs(roots))
    jobs = [x.job(args.logs) for x in find_runs(roots) if args.resume and x.state == "stopped"]
    if jobs:
        args.logs.mkdir(parents=True, exist_ok=True)
        print(f"Runs to finish: {len(jobs)}. Logs: {args.logs}", flush=True)
        run_locally(jobs, *share_machine(args, len(jobs)))
    print_table(find_runs(roots))
    report_failures(jobs)
    if failures:
        raise ToolError("; ".join(failures))


def main() -> None:
    run_command(manage)
