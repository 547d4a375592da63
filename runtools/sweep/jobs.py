"""One run of a sweep: its command, and what its folder says of it."""

import ast
import ctypes
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from runtools.cli import ToolError
from runtools.folders import experiments, steps_done
from runtools.sweep.snapshot import Snapshot


@dataclass
class Job:
    script: Path
    flags: list[str]
    name: str
    log: Path
    text: bytes  # of the script, when the job was planned
    folder: Path | None = None  # None for a program that cannot say: then its exit status counts
    budget: int = 0
    has_workers: bool = False
    env_files: dict[str, Path] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    working_folder: Path | None = None
    modules: Path | None = None  # imported before any others

    @classmethod
    def create(cls, script: Path, text: bytes, flags: list[str], name: str, logs: Path) -> "Job":
        """An edited script or another flag gives another log, as it gives another run."""
        digest = hashlib.sha256(repr([text, name, flags]).encode()).hexdigest()[:8]
        stem = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
        return cls(script, flags, name, logs / f"{stem}-{digest}.log", text)

    def take_answer(self, answer: dict[str, Any]) -> None:
        """What the script has said of this job's flags."""
        self.has_workers = answer["has_workers"]
        if "error" not in answer:  # which the run itself will tell
            self.folder = Path(answer["folder"]).resolve()
            self.budget = answer["args"]["total_time_steps"]
            self.env_files = {x: Path(file) for x, file in answer.get("files", {}).items()}

    def command(self, cores: int) -> list[str]:
        machine = [f"--torch_threads={min(cores, 4)}"]
        if self.has_workers:
            machine.append(f"--num_workers={cores if cores > 1 else 0}")
        return [sys.executable, str(self.script), "--resume", *machine, *self.flags]

    def start(self, cores: int, gpu: str | None = None) -> subprocess.Popen[bytes]:
        command, first = self.command(cores), self.modules
        if self.snapshot and (changed := self.snapshot.changed()):
            command[1], first = str(self.snapshot.script), self.script.parent
            if lost := changed - self.snapshot.copied:
                line = f"error: {min(lost)} has changed since the sweep started"
                command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", line]
        variables = importing_first(first)
        variables |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(cores))
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
                cwd=self.working_folder,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows
                preexec_fn=stop_with_parent if sys.platform == "linux" else None,
            )

    def tail(self) -> str:
        if not self.log.exists():
            return ""
        with self.log.open("rb") as log:
            log.seek(max(self.log.stat().st_size - 4096, 0))
            return log.read().decode(errors="replace").strip().replace("\r", "\n")

    def last_line(self) -> str:
        return self.tail().rpartition("\n")[2]

    def share_done(self) -> float:
        if self.finished():
            return 1
        return min(steps_done(self.folder) / self.budget, 1) if self.folder else 0

    def finished(self) -> bool:
        if not self.folder:
            return self.log.with_suffix(".done").exists()
        if not (self.folder / "result.json").exists():
            return False
        reached = [each for each in experiments(self.folder) if each["result"] and "args" in each]
        return any(each["args"]["total_time_steps"] == self.budget for each in reached)

    def note_exit(self, status: int) -> None:
        if status == 0 and not self.folder:
            self.log.with_suffix(".done").touch()


def importing_first(folder: Path | None) -> dict[str, str]:
    """The environment variables of a process that looks for modules there before elsewhere."""
    if folder is None:
        return dict(os.environ)
    places = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(places)}


def locate(jobs: Sequence[Job]) -> None:
    """Ask each script, once for all its jobs, where their runs will be."""
    for script in {job.script for job in jobs}:
        own = [job for job in jobs if job.script == script]
        for job, answer in zip(own, ask(script, [job.flags for job in own]), strict=False):
            job.take_answer(answer)


def take_snapshots(jobs: Sequence[Job], logs: Path) -> None:
    taken = {}
    for job in jobs:
        key = job.script, *job.env_files.values()
        if key not in taken:
            taken[key] = Snapshot(job.script, job.text, job.env_files, logs)
        job.snapshot = taken[key]


def ask(
    script: Path,
    commands: list[list[str]],
    cwd: Path | None = None,
    modules: Path | None = None,
    try_them: bool = False,
) -> list[dict[str, Any]]:
    """A program without our scripts' functions is not imported: that might start it."""
    try:
        names = {getattr(node, "name", "") for node in ast.parse(script.read_bytes()).body}
    except SyntaxError as error:
        raise ToolError(f"{script}, line {error.lineno}: {error.msg}") from error
    if not {"parse_args", "run_folder"} <= names:
        return []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "questions.json")).write_text(json.dumps(commands))
        command = [sys.executable, Path(__file__).with_name("probe.py"), script, file]
        command += ["--try"] if try_them else []
        options: dict[str, Any] = {"cwd": cwd, "env": importing_first(modules), "text": True}
        done = subprocess.run(list(map(str, command)), capture_output=True, **options)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ToolError(f"{script} cannot be imported: {cause}")
        return json.loads(file.read_bytes())


def ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    """It saves first. On Windows, terminate() would not let it."""
    process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))


def report_failures(jobs: Sequence[Job]) -> None:
    failed = [job for job in jobs if not job.finished()]
    for job in failed:
        print(f"Failed: {job.name}: {job.last_line()} (see {job.log})")
    if failed:
        raise ToolError(f"{len(failed)} of {len(jobs)} runs failed")


def stop_with_parent() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG: a killed sweep's runs save
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning is for the parent


class Progress:
    """One bar for the whole sweep."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        layout = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}{postfix}]"
        self.jobs, self.done = jobs, {job.log for job in jobs if job.finished()}
        self.bar = tqdm(total=len(jobs), initial=len(self.done), bar_format=layout, disable=None)

    def show(self, active: Sequence[Job], text: str) -> None:
        shares = {job.log: job.share_done() for job in active if job.log not in self.done}
        self.done |= {job.log for job in active if job.finished()}
        self.bar.n = len(self.done) + sum(shares[log] for log in shares.keys() - self.done)
        self.bar.set_postfix_str(text)

    def close(self) -> None:
        self.bar.close()
