"""A sweep on this machine."""

import argparse
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import Protocol

from runtools.cli import Parser, ToolError, whole_number
from runtools.sweep.jobs import Job, Progress, ask_to_stop


def cpu_quotas() -> Iterator[float]:
    """In cores, of each cgroup of a container or a job that this process is inside."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controller, place = line.split(":", 2)
        own = Path("/sys/fs/cgroup", controller, place.lstrip("/"))
        for folder in own, *own.parents:
            for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
                with suppress(OSError, ValueError):  # no such file, or "max"
                    quota, period = " ".join((folder / x).read_text() for x in names).split()
                    yield int(quota) / int(period)


def count_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([cores] + [math.ceil(quota) for quota in cpu_quotas() if quota > 0])


def add_machine_flags(parser: Parser) -> None:
    add = parser.add_argument_group("machine").add_argument
    add("--cpus", type=whole_number(1), help="for each run (default: an even share; 1 on Slurm)")
    add("--gpus", type=whole_number(0), help="to use (default: all); on Slurm, for each run (0)")
    add("--runs_per_gpu", type=whole_number(1, 100), default=1, help="default: 1")


def is_usable(gpu: str) -> bool:
    """Tried in a process of its own, which takes its GPU memory with it."""
    command = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').sum().item()"]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
    if failed := subprocess.run(command, env=variables, capture_output=True).returncode:
        print(f"torch finds GPU {gpu} and cannot use it, so it is left out.", file=sys.stderr)
    return not failed


def visible_gpus() -> list[str]:
    import torch  # only now: it takes seconds

    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    counted = named.split(",")[:count] if named else [str(index) for index in range(count)]
    with ThreadPoolExecutor() as pool:
        return list(compress(counted, pool.map(is_usable, counted)))


def plan_slots(
    runs: int, cores_per_run: int | None, gpus: Sequence[str], runs_per_gpu: int
) -> tuple[int, list[str]]:
    """The cores of each run, and the GPU of each place in which one runs ("" for none)."""
    cores = count_cores()
    if cores_per_run and cores_per_run > cores:
        raise ToolError(f"--cpus {cores_per_run} is more than the {cores} cores here")
    slots = (list(gpus) * runs_per_gpu or [""] * cores)[: min(runs, cores // (cores_per_run or 1))]
    return cores_per_run or cores // len(slots), slots


def share_machine(args: argparse.Namespace, runs: int) -> tuple[int, list[str]]:
    """The plan for the flags of add_machine_flags."""
    gpus = [] if args.gpus == 0 else visible_gpus()[: args.gpus]
    return plan_slots(runs, args.cpus, gpus, args.runs_per_gpu)


@contextmanager
def noting_stops() -> Iterator[list[tuple[int, float]]]:
    """The signals that ask for a stop, and their times. It then ends the program as they ask."""
    stops: list[tuple[int, float]] = []
    numbers = [signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)]
    with ExitStack() as stack:
        for number in {each for each in numbers if signal.getsignal(each) != signal.SIG_IGN}:
            before = signal.signal(number, lambda got, _: stops.append((got, time.monotonic())))
            stack.callback(signal.signal, number, before)
        yield stops
    if stops:
        raise KeyboardInterrupt if stops[0][0] == signal.SIGINT else SystemExit(128 + stops[0][0])


def stop_runs(processes: list[subprocess.Popen[bytes]], stops: list[tuple[int, float]]) -> None:
    """Each run saves first. Signals within a second are one request, and a second one kills."""
    for process in processes:
        ask_to_stop(process)
    with suppress(OSError):  # the terminal may be gone
        print("Stopping the runs, which save first. Type the command again to resume.", flush=True)
    while any(process.poll() is None for process in processes):
        time.sleep(0.1)
        hang_up = getattr(signal, "SIGHUP", None)
        if any(when > stops[0][1] + 1 and number != hang_up for number, when in stops):
            for process in processes:
                process.kill()


class Queue(Protocol):
    """Where jobs come from. It may choose the next one from how the others went."""

    def take(self) -> Job | None:
        """None while there is nothing to start."""

    def watch(self, running: list[Job]) -> list[Job]:
        """It returns those to stop."""

    def note_end(self, job: Job, status: int) -> None: ...


class FixedQueue:
    def __init__(self, jobs: Sequence[Job], progress: Progress) -> None:
        self.waiting, self.progress = (job for job in jobs if not job.finished()), progress

    def take(self) -> Job | None:
        return next(self.waiting, None)

    def watch(self, running: list[Job]) -> list[Job]:
        self.progress.show(running, f"{len(running)} running")
        return []

    def note_end(self, job: Job, status: int) -> None:
        job.note_exit(status)


def run_queue(queue: Queue, cores: int, slots: list[str]) -> None:
    free, running = list(slots), dict[subprocess.Popen[bytes], tuple[Job, str]]()
    with noting_stops() as stops:
        try:
            while not stops:
                while free and (job := queue.take()):
                    gpu = free.pop(0)
                    running[job.start(cores, gpu)] = job, gpu
                if not running:
                    return
                time.sleep(0.2)
                ended = [process for process in running if process.poll() is not None]
                unwanted = queue.watch([job for job, _ in running.values()])
                for process, (job, gpu) in list(running.items()):
                    if process in ended and not (stops and process.returncode):  # by our Ctrl-C
                        del running[process]
                        queue.note_end(job, process.returncode)
                        free.append(gpu)
                    elif job in unwanted:
                        ask_to_stop(process)
        finally:
            if running or stops:
                stop_runs(list(running), stops)


def run_locally(jobs: Sequence[Job], cores: int, slots: list[str]) -> None:
    with closing(Progress(jobs)) as progress:
        run_queue(FixedQueue(jobs, progress), cores, slots)
