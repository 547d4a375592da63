"""How long rl-report and rl-runs take over many runs of ten million steps.

    pip install ".[plots]"
    python benchmarks/report_time.py 100
    python benchmarks/report_time.py 1000 --list

The runs are made up, with as many points as SPO logs when episodes last 500 steps. They share one
event file, so it is read from memory: a slow disk adds its own time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

STEPS, EPISODE, BATCH, TAGS = 10_000_000, 500, 2048, 12


def write_events(folder: Path) -> Path:
    rng = np.random.default_rng(0)
    with SummaryWriter(folder) as writer:
        for step in range(EPISODE, STEPS + 1, EPISODE):
            writer.add_scalar("charts/episodic_return", step / 2000 + rng.normal(0, 300), step)
            writer.add_scalar("charts/episodic_length", EPISODE, step)
            for tag in range(TAGS if step % BATCH < EPISODE else 0):
                writer.add_scalar(f"losses/figure_{tag}", rng.normal(), step)
    return next(folder.iterdir())


def write_runs(folder: Path, events: Path, count: int) -> None:
    """Five tasks and four methods, with as many seeds as that takes."""
    for index in range(count):
        run, method = folder / str(index), f"method_{index % 4}"
        run.mkdir(parents=True)
        (run / events.name).hardlink_to(events)
        config = {"format": 2, "name": method, "script": "script.py", "hash": method}
        config["args"] = {"env_id": f"Task{index // 4 % 5}", "seed": index // 20}
        result = {"steps": STEPS, "train_return": index % 97, "eval_return": index % 89}
        (run / "config.json").write_text(json.dumps(config))
        (run / "result.json").write_text(json.dumps(result))


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("counts", type=int, nargs="+", help="numbers of runs")
    parser.add_argument("--list", action="store_true", help="time rl-runs, on unfinished runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        events = write_events(Path(folder, "events"))
        for count in dict.fromkeys(args.counts):
            runs = Path(folder, str(count))
            write_runs(runs, events, count)
            command = [sys.executable, "-m", "runtools.report", runs, "--out", runs / "report"]
            if args.list:  # whose steps must be read from their curves
                command = [sys.executable, "-m", "runtools.manage", runs]
                for result in runs.glob("*/result.json"):
                    result.unlink()
            start = time.perf_counter()
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
            seconds, size = time.perf_counter() - start, events.stat().st_size / 1e6
            print(f"{count:,} runs of {size:.1f} MB: {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
