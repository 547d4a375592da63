"""A sweep on this machine."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing

from runtools.cli import ToolError
from runtools.jobs import Job, Progress


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def visible_gpus() -> list[str]:
    import torch  # only now: it takes seconds

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    return named.split(",")[:count] if named else [str(index) for index in range(count)]


def plan_slots(
    runs: int, cores_per_run: int | None, gpus: Sequence[str], runs_per_gpu: int
) -> tuple[int, list[str]]:
    """The cores of each run, and the GPU of each place in which one runs ("" for none)."""
    cores = count_cores()
    if cores_per_run and cores_per_run > cores:
        raise ToolError(f"--cpus {cores_per_run} is more than the {cores} cores here")
    slots = (list(gpus) * runs_per_gpu or [""] * cores)[: min(runs, cores // (cores_per_run or 1))]
    return cores_per_run or cores // len(slots), slots


def run_locally(jobs: Sequence[Job], cores: int, slots: list[str]) -> None:
    waiting, free = [job for job in jobs if not job.finished()], list(slots)
    running: dict[subprocess.Popen[bytes], tuple[Job, str]] = {}
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with closing(Progress(jobs)) as progress:
            while waiting or running:
                while waiting and free:
                    job, gpu = waiting.pop(0), free.pop(0)
                    running[job.start(cores, gpu)] = job, gpu
                time.sleep(0.2)
                ended = [process for process in running if process.poll() is not None]
                progress.show([job for job, _ in running.values()], f"{len(running)} running")
                free += [running.pop(process)[1] for process in ended]
    finally:
        for process in running:
            process.terminate()  # it saves first
        for process in running:
            process.wait()
        if running:
            print("Stopped. Type the command again to resume.", flush=True)
        signal.signal(signal.SIGTERM, handler)
