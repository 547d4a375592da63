"""Run scripts over tasks, seeds and settings, on this machine's cores and GPUs or on Slurm.

    rl-sweep spo ppo --env_id Hopper-v4 Ant-v4 --seed 1-5 -- --total_time_steps 1e6
    rl-sweep my_idea.py --env_id Hopper-v4 --seed 1-3 --grid learning_rate=1e-4,3e-4 --slurm

Flags after -- go to every run. Type the command again to resume what was cut off.
"""

import argparse
import importlib.util
import math
import re
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from runtools.cli import Parser, ToolError, plain_flag, run_command
from runtools.secrets import SECRET
from runtools.sweep.jobs import Job, locate, report_failures, take_snapshots
from runtools.sweep.local import add_machine_flags, run_locally, share_machine
from runtools.sweep.slurm import run_on_slurm

MOST_RUNS = 10_000
MODULES = {
    "spo": "spo_continuous",
    "ppo": "ppo_continuous",
    "sac": "sac",
    "td3": "td3",
    "ars": "ars",
}


def seeds(text: str) -> list[int]:
    found: list[int] = []
    for part in text.strip(",").split(","):
        first, _, last = part.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not 0 < len(span) <= MOST_RUNS:
            raise argparse.ArgumentTypeError(f"{part} must hold 1 to {MOST_RUNS:,} seeds")
        found += span
    return found


def grid(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    # A comma inside brackets or braces belongs to a list or a JSON object.
    parts = [part.strip() for part in re.findall(r"(?:\[.*?\]|\{.*?\}+|[^,])+", values)]
    if not name or not parts:
        raise argparse.ArgumentTypeError(f"{text} is not like learning_rate=1e-4,3e-4")
    return plain_flag(f"--{name.lstrip('-')}")[2:], parts


def minutes(text: str) -> int:
    """As Slurm reads a time: minutes, M:S, H:M:S or D-H:M:S."""
    days, dash, clock = text.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = [60, 1, 1 / 60] if dash or len(parts) == 3 else [1, 1 / 60]
    total = 1440 * int(days or 0) + sum(
        p * unit for p, unit in zip(parts, units[: len(parts)], strict=True)
    )
    if total < 3:  # Slurm warns up to a minute early, and kills a job that is still starting
        raise argparse.ArgumentTypeError("must be at least 3 minutes")
    return math.ceil(total)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-sweep", __doc__)
    add = parser.add_argument_group("runs").add_argument
    add("scripts", nargs="+", metavar="SCRIPT", help=f"a file, or one of {', '.join(MODULES)}")
    add("--env_id", nargs="+", action="extend", help="default: the script's own")
    add("--seed", nargs="+", type=seeds, action="extend", help="such as 1-5 or 1,2,7 (default: 1)")
    add("--grid", nargs="+", type=grid, action="extend", default=[], metavar="FLAG=V1,V2")
    add("--dry_run", action="store_true", help="only print the commands")
    add("--logs", type=Path, default=Path("runs/logs"), metavar="DIR", help="default: runs/logs")
    add_machine_flags(parser)
    add = parser.add_argument_group("Slurm").add_argument
    add("--slurm", action="store_true", help="send the runs as a job array")
    add("--partition", help="default: the cluster's")
    add(
        "--time",
        type=minutes,
        default=240,
        help="minutes or H:M:S, then it requeues (default: 240)",
    )
    add("--memory", help="for each run, such as 8G (default: the cluster's)")
    cut = list(argv).index("--") if "--" in argv else len(argv)
    args = parser.read(argv[:cut])
    args.flags = list(argv[cut + 1 :])
    return args


def find_script(name: str, installed: bool = False) -> Path:
    if Path(name).is_file() and not installed:
        return Path(name).resolve()
    module = name.lower().removeprefix("rl-").removesuffix(".py")
    module = MODULES.get(module, module)
    spec = importlib.util.find_spec(module) if module in MODULES.values() else None
    if not spec or not spec.origin:
        raise ToolError(f"{name} is neither a file nor one of {', '.join(MODULES)}")
    return Path(spec.origin)


def plan_jobs(args: argparse.Namespace) -> list[Job]:
    axes = [("seed", [str(seed) for span in args.seed or [[1]] for seed in span])]
    if args.env_id:
        axes.append(("env_id", args.env_id))
    names = [name for name, _ in axes + args.grid]
    names += [plain_flag(word)[2:].partition("=")[0] for word in args.flags if word[:2] == "--"]
    for name in names:
        if name in ("run_dir", "overwrite"):
            raise ToolError(f"--{name} cannot be used: each run resumes in its own default folder")
        if names.count(name) > 1:
            raise ToolError(f"--{name} is given twice: seeds and tasks go before --")
    settings = {name: list(dict.fromkeys(values)) for name, values in axes + args.grid}
    if any(map(SECRET.search, [*args.flags, *settings.get("env_kwargs", [])])):
        raise ToolError(
            "--env_kwargs holds a key, token or password, which would go into the runs' names and "
            "files: have the env read it from a config file or an environment variable"
        )
    scripts = list(dict.fromkeys(map(find_script, args.scripts)))
    if len(scripts) * math.prod(map(len, settings.values())) > MOST_RUNS:
        raise ToolError(f"a sweep holds at most {MOST_RUNS:,} runs")
    jobs, texts = [], {script: script.read_bytes() for script in scripts}
    for *values, script in product(*settings.values(), scripts):  # whole seeds finish first
        chosen = [f"{name}={value}" for name, value in zip(settings, values, strict=True)]
        flags = [*(f"--{each}" for each in chosen), *args.flags]
        name = ",".join([script.stem, *chosen])
        jobs.append(Job.create(script, texts[script], flags, name, args.logs))
    locate(jobs)
    by_folder = dict[Path, Job]()
    for job in jobs:
        if job.folder and (other := by_folder.setdefault(job.folder, job)) is not job:
            raise ToolError(
                f"{other.name} and {job.name} are one run, since their learning is the same: "
                "to keep them apart, sweep twice with another --exp_name after --"
            )
    return jobs


def point_to_neighbours(jobs: list[Job]) -> None:
    """After an edit or an upgrade, the same command leads to new folders."""
    ours = {job.folder for job in jobs if job.folder}
    places = {(folder.parent.parent, folder.name) for folder in ours if not folder.exists()}
    others = {
        x.parent for task, seed in places for x in task.glob(f"*/{seed}/checkpoint.pt")
    } - ours
    if count := sum(not (folder / "result.json").exists() for folder in others):
        print(f"Other runs of these tasks and seeds are unfinished ({count}): see rl-runs.")


def sweep(argv: Sequence[str]) -> None:
    args = parse(argv)
    jobs = plan_jobs(args)
    cores, slots = (args.cpus or 1, []) if args.slurm else share_machine(args, len(jobs))
    if args.dry_run:
        print(*(shlex.join(job.command(cores)) for job in jobs), sep="\n")
        return
    args.logs.mkdir(parents=True, exist_ok=True)
    print(
        f"Runs finished: {sum(job.finished() for job in jobs)} of {len(jobs)}. Logs: {args.logs}",
        flush=True,
    )
    point_to_neighbours(jobs)
    take_snapshots(jobs, args.logs)
    if args.slurm:
        run_on_slurm(jobs, cores, args)
    else:
        run_locally(jobs, cores, slots)
    report_failures(jobs)
    print("All runs have finished. Compare them with: rl-report runs")


def main() -> None:
    run_command(sweep)
