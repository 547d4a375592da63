"""A sweep as a Slurm job array."""

import argparse
import getpass
import hashlib
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from runtools.cli import ToolError, need
from runtools.sweep.jobs import Job, Progress, ask_to_stop


class Task:
    """Runs on the node. When time is nearly up, submitit calls `checkpoint` and requeues it."""

    def __init__(self, job: Job, cores: int) -> None:
        self.job, self.cores = job, cores

    def __call__(self) -> None:
        self.process = self.job.start(self.cores)
        while self.process.poll() is None:  # not wait(), whose lock `checkpoint` would need
            time.sleep(0.2)
        self.job.note_exit(self.process.returncode)
        if self.process.returncode == 128 + signal.SIGTERM:
            time.sleep(60)  # pre-empted or cancelled: to end now would count as done

    def checkpoint(self) -> Any:
        ask_to_stop(self.process)
        self.process.wait()
        return need("submitit.helpers", "slurm").DelayedSubmission(Task(self.job, self.cores))


def wait_for(name: str, jobs: Sequence[Job]) -> None:
    command = ["squeue", "--noheader", "--array", "--format=%T", f"--name={name}"]
    with closing(Progress(jobs)) as progress:
        while True:
            queue = subprocess.run(
                [*command, f"--user={getpass.getuser()}"], capture_output=True, text=True
            )
            if queue.returncode:
                raise ToolError(f"squeue failed, and any jobs go on: {queue.stderr}")
            states = queue.stdout.split()
            progress.show(
                jobs, f"{states.count('RUNNING')} running, {states.count('PENDING')} queued"
            )
            if not states:
                return
            time.sleep(10)


def largest_array() -> int:
    """MaxArraySize, which is 1001 unless it is set, and 0 on a cluster without arrays."""
    config = ""
    if shutil.which("scontrol"):
        config = subprocess.run(
            ["scontrol", "show", "config"], capture_output=True, text=True
        ).stdout
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", config)
    return max(int(found[1]), 1) if found else 1001


def run_on_slurm(jobs: Sequence[Job], cores: int, args: argparse.Namespace) -> None:
    submitit = need("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise ToolError("--slurm needs sbatch, which is not on this machine's PATH")
    logs = repr([job.log.resolve() for job in jobs])
    name = "rl-" + hashlib.sha256(logs.encode()).hexdigest()[:8]
    print(f"The jobs go on if this command ends. To stop them: scancel --name {name}", flush=True)
    wait_for(name, jobs)  # those of an earlier call
    if tasks := [Task(job, cores) for job in jobs if not job.finished()]:
        executor = submitit.SlurmExecutor(args.logs / "slurm", max_num_timeout=1000)
        options = {"partition": args.partition, "mem": args.memory, "gpus_per_node": args.gpus}
        executor.update_parameters(
            job_name=name,
            time=args.time,
            cpus_per_task=cores,
            srun_args=[f"--cpus-per-task={cores}"],  # from 22.05 to 23.11, srun does not inherit it
            signal_delay_s=min(120, 20 * args.time),
            additional_parameters={"requeue": True},
            **{key: value for key, value in options.items() if value},
        )
        try:
            for start in range(0, len(tasks), size := largest_array()):
                executor.submit_array(tasks[start : start + size])
        except submitit.core.utils.FailedJobError as error:
            raise ToolError(f"Slurm refused the jobs: {error}") from error
        wait_for(name, jobs)
