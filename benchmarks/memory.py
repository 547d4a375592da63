"""The peak memory of SAC or TD3 with a full replay buffer, while it trains, saves and resumes.

    python benchmarks/memory.py sac

Filling the buffer by playing takes long, so it is filled with random rows. The rest is a real run.
It needs Linux, and as much free memory and disk as the buffer: 3 GB for Humanoid-v4.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from contestants import load_script


def train(method: str, flags: list[str], fill: bool) -> tuple[int, int, float]:
    """The process's peak bytes, the bytes of its transitions, and the seconds of its last save."""
    script, seen = load_script(method), dict[str, Any]()
    start, save_checkpoint = script.Run.start, script.Run.save_checkpoint

    def start_near_the_end(run: Any, *arguments: Any, **parts: Any) -> None:
        start(run, *arguments, **parts)
        buffer = parts["buffer"]
        if fill:
            buffer.rows.uniform_()
            buffer.added = len(buffer.rows)
        run.progress.steps = run.args.total_time_steps - 200
        seen["buffer"] = buffer

    def timed_save(run: Any) -> None:
        before = time.perf_counter()
        save_checkpoint(run)
        seen["seconds"] = time.perf_counter() - before

    script.Run.start, script.Run.save_checkpoint = start_near_the_end, timed_save
    script.train(script.parse_args(flags))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak, seen["buffer"].rows[: len(seen["buffer"])].nbytes, seen["seconds"]


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("method", choices=["sac", "td3"])
    parser.add_argument("--env_id", default="Humanoid-v4")
    args = parser.parse_args()
    rows, spawn = [], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--env_id", args.env_id, "--run_dir", folder, "--no_cuda", "--torch_threads", "1"]
        for name, more, fill in [
            ("Almost empty", [], False),
            ("Full: train and save", ["--overwrite"], True),
            ("Full: resume, train and save", ["--resume", "--total_time_steps", "1000200"], False),
        ]:
            with ProcessPoolExecutor(1, spawn) as process:
                peak, stored, seconds = process.submit(
                    train, args.method, flags + more, fill
                ).result()
            rows.append(f"| {name} | {stored / 1e6:,.0f} | {peak / 1e6:,.0f} | {seconds:.1f} |")
    print("| Buffer | Transitions, MB | Peak, MB | Saving, s |\n|---|--:|--:|--:|", *rows, sep="\n")


if __name__ == "__main__":
    main()
