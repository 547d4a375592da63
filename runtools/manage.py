"""List the runs in some folders, or finish those that are unfinished.

    rl-runs runs
    rl-runs runs --resume

--resume runs each folder's own copy of its script with its own flags, so use it only on folders
that you trust.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runtools.cli import Parser, ToolError, run_command
from runtools.folders import is_running, read_json, steps_done, walk
from runtools.jobs import Job, report_failures
from runtools.local import add_machine_flags, plan_slots, run_locally, visible_gpus

HEADER = ["Task", "Name", "Seed", "Steps", "Budget", "State", "Training", "Evaluation", "Folder"]
NUMBERS = {"Seed", "Steps", "Budget", "Training", "Evaluation"}


@dataclass
class StoredRun:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]
    state: str

    def row(self) -> list[str]:
        args = self.config.get("args", {})
        steps = self.result.get("steps") or steps_done(self.folder)
        numbers = [steps, args.get("total_time_steps")]
        numbers += [self.result.get("train_return"), self.result.get("eval_return")]
        steps, budget, *returns = ("" if x is None else f"{x:,.0f}" for x in numbers)
        names = args.get("env_id", ""), self.config.get("name", ""), str(args.get("seed", ""))
        return [*names, steps, budget, self.state, *returns, str(self.folder)]

    def job(self, logs: Path) -> Job:
        folder, config, args = self.folder.resolve(), self.config, self.config["args"]
        script = folder / Path(config["script"]).name
        if not script.is_file():
            raise ToolError(f"{folder} has lost its {script.name}: resume it with a script")
        # The first release's scripts do not read their flags from the folder. A count of threads
        # that was given is kept, since it changes the rounding.
        names = ["torch_threads"] if "typed" in config else args
        stored = {name: args[name] for name in names if name not in ("resume", "overwrite")}
        stored["run_dir"] = str(folder)
        flags = [f"--{name}={as_word(x)}" for name, x in stored.items() if x not in (None, "", [])]
        job = Job.create(script, flags, f"{config['name']},seed={args['seed']}", logs)
        job.folder, job.budget = folder, args["total_time_steps"]
        job.has_workers, job.is_located = "num_workers" in args, True
        default = folder.parents[3] if folder.match("runs/*/*/seed_*") else Path.cwd()
        job.working_folder = next(
            x for x in (Path(config.get("cwd", default)), default) if x.is_dir()
        )
        if config.get("env", {}).get("files"):
            job.modules = folder / Path(config["env"]["folder"]).name
        return job


def as_word(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else str(value)


def find_runs(roots: Sequence[Path]) -> list[StoredRun]:
    runs = []
    for folder, files in walk(roots):
        if "config.json" not in files or folder.name.startswith("set_aside_"):
            continue
        config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
        if "hash" not in config and ".lock" not in files:  # another program's
            continue
        if "hash" not in config or ("result.json" in files and not result):
            state = "damaged"
        else:
            state = "finished" if result else "running" if is_running(folder) else "stopped"
        runs.append(StoredRun(folder, config, result, state))
    if not runs:
        raise ToolError(f"there is no run in {', '.join(map(str, roots))}")
    return runs


def print_table(runs: list[StoredRun]) -> None:
    rows = sorted((run.row() for run in runs), key=lambda x: (x[:2], len(x[2]), x[2]))
    widths = [max(map(len, column)) for column in zip(HEADER, *rows, strict=True)]
    for row in HEADER, *rows:
        cells = zip(HEADER, row, widths, strict=True)
        print(
            "  ".join(
                x.rjust(n) if name in NUMBERS else x.ljust(n) for name, x, n in cells
            ).rstrip()
        )


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-runs", __doc__)
    add = parser.add_argument_group("runs").add_argument
    add("folders", type=Path, nargs="*", metavar="FOLDER", help="at any depth (default: runs)")
    add("--resume", action="store_true", help="finish the stopped runs")
    add("--logs", type=Path, default=Path("runs/logs"), metavar="DIR", help="default: runs/logs")
    add_machine_flags(parser)
    return parser.read(argv)


def manage(argv: Sequence[str]) -> None:
    args = parse(argv)
    roots = args.folders or [Path("runs")]
    jobs = [x.job(args.logs) for x in find_runs(roots) if args.resume and x.state == "stopped"]
    if jobs:
        args.logs.mkdir(parents=True, exist_ok=True)
        print(f"Runs to finish: {len(jobs)}. Logs: {args.logs}", flush=True)
        gpus = [] if args.gpus == 0 else visible_gpus()[: args.gpus]
        run_locally(jobs, *plan_slots(len(jobs), args.cpus, gpus, args.runs_per_gpu))
    print_table(find_runs(roots))
    report_failures(jobs)


def main() -> None:
    run_command(manage)


if __name__ == "__main__":
    main()
