"""Steps a second, start-up time and peak memory, beside the peers and the limit.

    pip install ".[peers]"
    python benchmarks/speed.py
    python benchmarks/speed.py ppo --env_id Humanoid-v4 --repeats 5

Each peer first tries its thread counts and vector envs. Then all take turns, each in its best
set-up and in a fresh process. Use an idle machine, and trust the ratios more than the speeds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

Job = dict[str, Any]
CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
TASKS = {
    "ppo": ["HalfCheetah-v4", "Walker2d-v5", "Humanoid-v4"],
    "sac": ["HalfCheetah-v4"],
    "td3": ["HalfCheetah-v4"],
    "ars": ["HalfCheetah-v4"],
    "her": ["gymnasium_robotics:FetchPickAndPlace-v4"],
    "tuned": ["HalfCheetah-v4"],
    "crowded": ["HalfCheetah-v4"],
    "envpool": ["runtools.sims:envpool/HalfCheetah-v4"],
    "toy": ["batches:Toy-v0"],
}
PEERS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}


def contest(method: str) -> dict[str, list[Job]]:
    """Each row of a method's table, with the set-ups that it may choose from."""
    envs = {"Limit: bare envs": [{"library": "envs", "threads": CORES}]}
    if method == "ars":
        peer = {"library": "sb3_contrib", "method": "ars", "threads": 1}
        return {
            "ARS": [{"library": "ours", "method": "ars"}],
            "sb3-contrib ARS, one process": [peer],
            "sb3-contrib ARS, asynchronous": [peer | {"workers": CORES}],
            **envs,
            "Limit: bare envs, on ARS's actions": [
                {"library": "envs", "threads": CORES, "replay": True}
            ],
        }
    if method == "envpool":
        batch, counts = {"method": "ppo", "envs": 256}, sorted({1, CORES})
        return {
            "PPO": [batch | {"library": "ours"}],
            "rsl_rl PPO": [batch | {"library": "rsl_rl", "threads": x} for x in counts],
            "Stable-Baselines3 PPO": [
                batch | {"library": "sb3_pool", "threads": x} for x in counts
            ],
            "Limit: bare EnvPool": [batch | {"library": "envs", "threads": CORES}],
        }
    if method == "toy":
        batch = {"library": "ours", "method": "ppo"}
        return {f"PPO, {x:,} envs": [batch | {"envs": x}] for x in (1024, 4096, 8192)}
    rows: dict[str, list[Job]] = {}
    if method == "tuned":  # on one core, with the defaults in the place of a peer
        for script in "sac", "td3":
            job: Job = {"library": "ours", "method": script}
            rows[script.upper()] = [job | {"threads": 1}]
            rows[f"{script.upper()} --tuned"] = [job | {"threads": 1, "flags": ["--tuned"]}]
        return rows
    if method == "crowded":  # as many runs at once as there are cores
        for script in "spo", "sac":
            job = {"library": "ours", "method": script, "runs": CORES}
            rows[f"{script.upper()} --torch_threads 1"] = [job | {"threads": 1}]
            rows[script.upper()] = [job | {"flags": []}]
        return rows
    if method == "her":
        for script in "sac", "td3":
            job = {"library": "ours", "method": script}
            rows[script.upper()] = [job]
            rows[f"{script.upper()} --her future"] = [job | {"flags": ["--her", "future"]}]
            rows[f"Stable-Baselines3 {script.upper()}, HerReplayBuffer"] = [
                {"library": "stable_baselines3", "method": script, "threads": threads, "her": True}
                for threads in sorted({1, CORES})
            ]
        return rows
    for script in ["spo", "ppo"] if method == "ppo" else [method]:
        job = {"library": "ours", "method": script}
        rows[script.upper()] = [job]
        if script == "spo":
            rows["SPO --compile"] = [job | {"flags": ["--compile"]}]
    for name, library in PEERS.items():
        rows[f"{name} {method.upper()}"] = [
            {"library": library, "method": method, "threads": threads, "subprocesses": subprocesses}
            for threads in sorted({1, CORES})
            for subprocesses in ([False, True] if method == "ppo" else [False])  # else one env
        ]
    if method == "ppo":
        return rows | envs
    return rows | {"Limit: matrix products": [{"library": "products", "method": method}]}


def memory_of(process: psutil.Process) -> int:
    """Of a process and its children. On Linux, pages that they share count once."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            total += each.memory_full_info().pss if psutil.LINUX else each.memory_info().rss
    return total


def measure(job: Job) -> dict[str, Any]:
    """Of the slowest, where several runs go at once."""
    jobs = [job] * job.get("runs", 1)
    with ThreadPoolExecutor(len(jobs)) as pool:
        return min(pool.map(measure_one, jobs), key=lambda result: result["sps"])


def measure_one(job: Job) -> dict[str, Any]:
    command = [
        sys.executable,
        str(Path(__file__).resolve().with_name("contestants.py")),
        json.dumps(job),
    ]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        launch, peak = time.time(), 0
        process = psutil.Popen(command, stdout=output, stderr=errors, cwd=tempfile.gettempdir())
        while process.poll() is None:
            peak = max(peak, memory_of(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(timeout=2)
        output.seek(0)
        errors.seek(0)
        lines = [line for line in output if line.startswith('{"sps"')]
        if not lines:
            sys.exit(f"{errors.read()}\nerror: this measurement failed: {job}")
    result = json.loads(lines[-1])
    if "ready" in result:
        result |= {"start_up": result["ready"] - launch, "megabytes": peak / 1e6}
    print(f"{result['sps']:10,.0f} steps/s  {job}", file=sys.stderr)
    return result


def describe(job: Job) -> str:
    words = [f"{job['threads']} thread{'s' * (job['threads'] > 1)}"] if "threads" in job else []
    words += ["subprocess envs"] if job.get("subprocesses") else []
    return "all cores" if job["library"] == "envs" else ", ".join(words) or "defaults"


def spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def print_table(jobs: dict[str, Job], results: dict[str, list[dict[str, Any]]]) -> None:
    speeds = {name: [result["sps"] for result in results[name]] for name in jobs}
    peers = [
        name for name, job in jobs.items() if job["library"] not in ("ours", "envs", "products")
    ]
    against = "the fastest peer" if peers else "the method's first row"
    peers = peers or [name for name, job in jobs.items() if "flags" not in job]
    print(f"| | Set-up | Steps a second | Against {against} | Start-up, s | Memory, MB |")
    print("|---|---|--:|--:|--:|--:|")
    for name, job in jobs.items():
        rivals = [peer for peer in peers if jobs[peer]["method"] == job.get("method")] or peers
        fastest = speeds[max(rivals, key=lambda peer: median(speeds[peer]))]
        ratios = [own / peer for own, peer in zip(speeds[name], fastest, strict=True)]
        cells = [name, describe(job), spread(speeds[name], ",.0f"), spread(ratios, ".2f")]
        for key, style in ("start_up", ".1f"), ("megabytes", ",.0f"):
            values = [result[key] for result in results[name] if key in result]
            cells.append(f"{median(values):{style}}" if values else "")
        print(f"| {' | '.join(cells)} |", flush=True)
    for name in jobs:
        for part in results[name][0].get("shares", {}):
            shares = [result["shares"][part] for result in results[name]]
            print(f"\n{name}: {part} takes {spread(shares, '.1%')} of the time.")


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("methods", nargs="*", help=f"of {', '.join(TASKS)}; ppo includes SPO")
    parser.add_argument("--env_id", nargs="+", help="in place of each method's usual tasks")
    parser.add_argument("--repeats", type=int, default=3, help="turns of each row (default: 3)")
    parser.add_argument("--seconds", type=float, default=6, help="timed in each (default: 6)")
    parser.add_argument("--cpu", action="store_true", help="leave a GPU unused")
    args = parser.parse_args()
    if set(args.methods) - set(TASKS) or args.repeats < 1:
        parser.error(f"the methods are {', '.join(TASKS)}, and --repeats is at least 1")
    probe = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    cuda = not args.cpu and subprocess.run(probe).returncode == 0  # torch here would share pages

    for method in args.methods or TASKS:
        for env_id in args.env_id or TASKS[method]:
            common = {"env_id": env_id, "cuda": cuda, "seconds": args.seconds}
            jobs = {}
            for name, options in contest(method).items():
                trial = common | {"seconds": args.seconds / 2}
                if len(options) > 1:
                    options.sort(key=lambda option: -measure(option | trial)["sps"])
                jobs[name] = options[0] | common
            rounds = [{name: measure(jobs[name]) for name in jobs} for _ in range(args.repeats)]
            print(f"\n{env_id}, {CORES} cores{', CUDA' * cuda}:\n")
            print_table(jobs, {name: [results[name] for results in rounds] for name in jobs})


if __name__ == "__main__":
    main()
