"""One run of a sweep: its command, and what its log says of it."""

import ctypes
import hashlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm


@dataclass
class Job:
    script: Path
    flags: list[str]
    name: str
    log: Path

    @classmethod
    def create(cls, script: Path, flags: list[str], name: str, logs: Path) -> "Job":
        """An edited script or another flag gives another log, as it gives another run."""
        digest = hashlib.sha256(repr([script.read_bytes(), name, flags]).encode()).hexdigest()[:8]
        stem = re.sub(r"[^\w.,=+-]+", "_", name, flags=re.ASCII)[:120]
        return cls(script, flags, name, logs / f"{stem}-{digest}.log")

    def command(self, cores: int) -> list[str]:
        machine = [f"--torch_threads={min(cores, 4)}"]
        if re.search(rb"^    num_workers:", self.script.read_bytes(), re.MULTILINE):
            machine.append(f"--num_workers={cores if cores > 1 else 0}")
        return [sys.executable, str(self.script), "--resume", *machine, *self.flags]

    def start(self, cores: int, gpu: str | None = None) -> subprocess.Popen[bytes]:
        variables = os.environ | dict.fromkeys(
            ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], str(cores)
        )
        variables |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        with self.log.open("ab") as log:
            return subprocess.Popen(
                self.command(cores),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=variables,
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
        bar = re.match(r" *(\d+)%\|", self.last_line())
        return 1 if self.finished() else int(bar[1]) / 100 if bar else 0

    def finished(self) -> bool:
        """A script's last line names its folder."""
        folders = re.findall(r"(?m)See the finished run with: .* --logdir '?(.*?)'?$", self.tail())
        return bool(folders) and Path(folders[-1], "result.json").exists()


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
