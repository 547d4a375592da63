"""The CUDA tests, and then steps a second on a GPU beside the peers that are installed: make gpu

All contestants start at once, while the tests run, and are then timed in turn. It needs no network,
and about 16 GB on the GPU. Without a GPU it is a rehearsal: the tests use the emulator, the batch
is small, and the speeds are the CPU's.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median
from typing import Any

import torch

Job = dict[str, Any]
ROOT = Path(__file__).resolve().parent.parent
TESTS = ["tests/scripts/test_cuda.py", "tests/scripts/test_graph_edits.py"]
TESTS += ["tests/variants/test_new.py::test_it_uses_graphs_by_default_and_learns_the_same_without"]
PEERS = {"SBX": "sbx", "Stable-Baselines3": "stable_baselines3", "rsl_rl": "rsl_rl"}
OURS = ["Default", "`--tuned`", "`--tf32`", "`--no_cuda_graphs`", "`--no_cuda`"]
# Three times the fastest peer. In SAC and TD3 that is LeanRL, which is no package.
GOALS_AGAINST_SBX = {"sac": 9, "td3": 7}


def contest(cuda: bool) -> dict[str, dict[str, Job]]:
    """The cells of each row."""
    batch = {"env_id": "batches:Toy-v0", "envs": 4096 if cuda else 64, "layers": [512, 256, 128]}
    tasks: dict[str, Job] = {
        "SPO, Humanoid-v4": {"method": "spo", "env_id": "Humanoid-v4"},
        "SAC, HalfCheetah-v4": {"method": "sac", "env_id": "HalfCheetah-v4"},
        "TD3, HalfCheetah-v4": {"method": "td3", "env_id": "HalfCheetah-v4"},
        f"PPO, {batch['envs']:,} envs on the device": {"method": "ppo"} | batch,
    }
    rows = {}
    for name, task in tasks.items():
        ours = task | {"library": "ours", "cuda": cuda}
        cells = {"Default": ours, "`--no_cuda_graphs`": ours | {"flags": ["--no_cuda_graphs"]}}
        peer = task | {"cuda": cuda, "threads": 1}
        if "envs" in task:
            cells["`--tf32`"] = ours | {"flags": ["--tf32"]}
            cells["rsl_rl"] = peer | {"library": "rsl_rl"}
        else:
            cells["`--no_cuda`"] = ours | {"cuda": False}
            peer["method"] = "ppo" if task["method"] == "spo" else task["method"]
            cells |= {x: peer | {"library": PEERS[x]} for x in ("SBX", "Stable-Baselines3")}
        if task["method"] in GOALS_AGAINST_SBX:
            cells["`--tuned`"] = ours | {"flags": ["--tuned"]}
        missing = [peer for peer, module in PEERS.items() if not importlib.util.find_spec(module)]
        rows[name] = {column: job for column, job in cells.items() if column not in missing}
    return rows


class Contestant:
    """A process that warms up, and then trains only in the turns that it is given."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job, self.speeds = job, list[float]()
        self.errors = cleanup.enter_context(tempfile.TemporaryFile("w+"))
        self.process: Any = subprocess.Popen(
            [sys.executable, str(ROOT / "benchmarks/contestants.py"), json.dumps(job)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
            cwd=cleanup.enter_context(tempfile.TemporaryDirectory()),
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
        )
        cleanup.callback(self.process.communicate)  # closes the input that it waits on
        cleanup.callback(self.process.terminate)

    def answer(self) -> float | None:
        """Its speed in the turn that it is in, or None if it has failed."""
        for line in self.process.stdout:
            if line.startswith('{"sps"'):
                return json.loads(line)["sps"]
        return None

    def take_a_turn(self) -> None:
        with suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)
        if speed := self.answer():
            self.speeds.append(speed)


def print_table(rows: dict[str, dict[str, Contestant]]) -> None:
    columns = [*OURS, *PEERS]
    print(f"| | {' | '.join(columns)} | Against the fastest peer | Goal |")
    print("|---|" + "--:|" * (len(columns) + 2))
    for name, row in rows.items():
        speeds = {column: median(each.speeds) for column, each in row.items() if each.speeds}
        cells = [f"{speeds[column]:,.0f}" if column in speeds else "" for column in columns]
        ours = speeds.get("`--tf32`" if "rsl_rl" in row else "Default")  # rsl_rl uses TF32
        fastest = max((speeds[peer] for peer in PEERS if peer in speeds), default=None)
        ratio = f"{ours / fastest:.1f}" if ours and fastest else ""
        goal = GOALS_AGAINST_SBX.get(row["Default"].job["method"])
        print(f"| {name} | {' | '.join(cells)} | {ratio} | {f'{goal} on SBX' if goal else 3} |")


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("--turns", type=int, default=3, help="of each contestant (default: 3)")
    parser.add_argument("--seconds", type=float, default=1, help="timed in each (default: 1)")
    args = parser.parse_args()
    cuda, timing = torch.cuda.is_available(), {"seconds": args.seconds, "takes_turns": True}
    with ExitStack() as cleanup:
        rows = {
            name: {column: Contestant(job | timing, cleanup) for column, job in cells.items()}
            for name, cells in contest(cuda).items()
        }
        contestants = [each for row in rows.values() for each in row.values()]
        side_by_side = ["-n", "4"] if importlib.util.find_spec("xdist") else []
        tests = subprocess.run([sys.executable, "-m", "pytest", *side_by_side, *TESTS], cwd=ROOT)
        for each in contestants:
            each.answer()  # which ends its warm-up
        for each in contestants * args.turns:
            each.take_a_turn()

        failed = [each for each in contestants if len(each.speeds) < args.turns]
        for each in failed:
            each.errors.seek(0)
            print(f"\n{each.errors.read()[-2000:]}\nThis failed: {each.job}", file=sys.stderr)
        place = torch.cuda.get_device_name() if cuda else "the CPU, as a rehearsal"
        print(f"\nSteps a second on {place}, with torch {torch.__version__}:\n")
        print_table(rows)
    sys.exit(tests.returncode or any(each.job["library"] == "ours" for each in failed))


if __name__ == "__main__":
    main()
