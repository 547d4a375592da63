"""The minutes until an evaluation first passes a return, on one core, beside SBX.

    pip install ".[peers,plots]"
    python benchmarks/time_to_return.py tuned
    python benchmarks/time_to_return.py quick

It needs Linux and an idle machine, and trains one run on each core. Start-up is counted, and the
evaluations are not. Each run is cut at four times the best median of the rows above it that are
ours. Finished runs stay in --folder, so the command resumes; empty it on another machine.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

from runtools.report import figures

Curve = list[dict[str, float]]
GOALS = {"HalfCheetah-v4": 5000, "Walker2d-v4": 2500}
QUICK = (
    "--tuned --num_envs 3 --updates_per_step 0.33 --learning_rate 4e-3 --actor_lr 8e-3 "
    "--tau 0.08 --alpha 0.003 --target_entropy -2"
)
# What SAC's --tuned is to SBX, spelled out so that the yardstick stays put when that changes.
YARDSTICK = (
    "--hidden_sizes 128 128 --critic_sizes 128 128 --batch_size 128 --learning_starts 2000 "
    "--learning_rate 2e-3 --lr_schedule 1 1 0.1 --tau 0.02 --n_step 2 --layer_norm --norm_reward "
    "--update_norm_obs --alpha 0.01 --policy_delay 2"
)
CONTESTS = {  # each row's library, method and flags
    "tuned": {
        "SAC, tuned": ("ours", "sac", "--tuned"),
        "TD3, tuned": ("ours", "td3", "--tuned"),
        "PPO, tuned": ("ours", "ppo", "--tuned"),
        "SBX's SAC, our tuned settings": ("sbx", "sac", YARDSTICK),
        "SBX's SAC, the Zoo's settings": ("sbx", "sac", ""),
    },
    "quick": {
        "SAC, quick": ("ours", "sac", QUICK),
        "SBX's SAC, our tuned settings": ("sbx", "sac", YARDSTICK),
        "SBX's SAC, our quick settings": ("sbx", "sac", QUICK),
    },
}
CUT = 4


def race(job: dict[str, Any], free_cores: SimpleQueue[int]) -> Curve:
    if not Path(job["file"]).exists():
        core = free_cores.get()
        os.sched_setaffinity(0, {core})  # of this thread, and so of the process that it starts
        racer = [sys.executable, str(Path(__file__).with_name("racer.py"))]
        process = subprocess.run(
            [*racer, json.dumps(job | {"launch": time.time()})], capture_output=True, text=True
        )
        free_cores.put(core)
        if process.returncode:
            sys.exit(f"{process.stderr}\nerror: this run failed: {job}")
    return json.loads(Path(job["file"]).read_text())


def minutes_to(goal: float, curve: Curve) -> float:
    return min((point["minutes"] for point in curve if point["return"] > goal), default=math.inf)


def median_minutes(env_id: str, curves: list[Curve]) -> float:
    return median(minutes_to(GOALS[env_id], curve) for curve in curves)


def race_all(args: argparse.Namespace) -> dict[str, dict[str, list[Curve]]]:
    """For each contestant and task, each seed's evaluations."""
    free_cores: SimpleQueue[int] = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)
    results: dict[str, dict[str, list[Curve]]] = {}
    best = dict.fromkeys(GOALS, math.inf)
    rule = {"every": args.every, "episodes": args.episodes, "total_time_steps": int(args.steps)}
    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        for name, (library, method, flags) in CONTESTS[args.contest].items():
            contestant = {"library": library, "method": method, "flags": flags}
            races: dict[str, list[Any]] = {env_id: [] for env_id in GOALS}
            for env_id, goal in GOALS.items():
                for seed in range(1, args.seeds + 1):
                    job = {"env_id": env_id, "seed": seed, **contestant, **rule}
                    digest = hashlib.sha256(json.dumps(job).encode()).hexdigest()[:8]
                    file = args.folder / f"{args.contest}_{library}_{method}_{env_id}_{digest}.json"
                    job |= {"goal": goal, "limit": CUT * best[env_id], "file": str(file)}
                    races[env_id].append(pool.submit(race, job, free_cores))
            results[name] = {task: [each.result() for each in races[task]] for task in GOALS}
            print(table_row(name, results[name]), file=sys.stderr)
            for env_id, curves in results[name].items():
                if library == "ours":
                    best[env_id] = min(best[env_id], median_minutes(env_id, curves))
    return results


def table_row(name: str, tasks: dict[str, list[Curve]]) -> str:
    """The median and then each seed. One that never passed shows how long it ran."""
    cells = [name]
    for env_id, curves in tasks.items():
        times = [(minutes_to(GOALS[env_id], curve), curve[-1]["minutes"]) for curve in curves]
        shown = {x: f"{x[0]:.1f}" if x[0] < math.inf else f"over {x[1]:.1f}" for x in times}
        middle = sorted(times)[len(times) // 2]
        cells.append(f"{shown[middle]} ({'; '.join(shown[each] for each in times)})")
    return f"| {' | '.join(cells)} |"


def draw(results: dict[str, dict[str, list[Curve]]], stem: Path) -> None:
    figure = figures.new_figure(8, 3.4)
    for axes, (env_id, goal) in zip(figure.subplots(1, len(GOALS)), GOALS.items(), strict=True):
        axes.axhline(goal, color="black", linewidth=0.8, linestyle=":")
        for index, (name, tasks) in enumerate(results.items()):
            for curve in tasks[env_id]:
                x, y = ([point[key] for point in curve] for key in ("minutes", "return"))
                end = {"marker": "o" if y[-1] > goal else "x", "markevery": [-1], "markersize": 4}
                axes.plot(x, y, label=name, linewidth=1, **end, **figures.look(index))
        axes.set(title=env_id, xlabel="Minutes on one core", ylabel="Evaluation return", xlim=0)
    lines = {line.get_label(): line for line in axes.lines[1:]}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figures.save(figure, stem)


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("contest", choices=CONTESTS, nargs="?", default="tuned")
    parser.add_argument("--folder", type=Path, default=Path("runs/time_to_return"))
    parser.add_argument("--seeds", type=int, default=3, help="counted from 1 (default: 3)")
    parser.add_argument("--steps", type=float, default=1e6, help="each run's budget (default: 1e6)")
    parser.add_argument("--every", type=float, default=15, help="seconds (default: 15)")
    parser.add_argument("--episodes", type=int, default=5, help="in an evaluation (default: 5)")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    results = race_all(args)
    print(f"| Minutes | {' | '.join(f'{task} to {goal:,}' for task, goal in GOALS.items())} |")
    print("|---|" + "--:|" * len(GOALS))
    print("\n".join(table_row(name, tasks) for name, tasks in results.items()))
    draw(results, args.folder / args.contest)
    print(f"\nThe figure is {args.folder / args.contest}.png")


if __name__ == "__main__":
    main()
