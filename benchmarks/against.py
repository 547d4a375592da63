"""CPU time of each script against that of another checkout, as the median of alternating pairs.

    git worktree add ../before HEAD~1
    python benchmarks/against.py ../before

Run it on an idle machine. It sees a change of a few percent, which wall time cannot.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

ON_POLICY = "--env_id HalfCheetah-v4 --total_time_steps 24576"
OFF_POLICY = "--env_id HalfCheetah-v4 --learning_starts 200"
CASES = {
    "spo": f"spo_continuous {ON_POLICY}",
    "spo-tuned": f"spo_continuous {ON_POLICY} --tuned",
    "ppo": f"ppo_continuous {ON_POLICY}",
    "ppo-tuned": f"ppo_continuous {ON_POLICY} --tuned",
    "sac": f"sac {OFF_POLICY} --total_time_steps 700",
    "sac-tuned": f"sac {OFF_POLICY} --total_time_steps 2000 --tuned",
    "td3": f"td3 {OFF_POLICY} --total_time_steps 900",
    "td3-tuned": f"td3 {OFF_POLICY} --total_time_steps 2200 --tuned",
    "ars": "ars --env_id HalfCheetah-v4 --total_time_steps 64000",
}


def train(checkout: Path, case: str) -> float:
    """The CPU seconds of a run and of its workers."""
    sys.path.insert(0, str(checkout.resolve()))
    name, *words = f"{case} --no_cuda --torch_threads 1 --eval_episodes 1".split()
    script = importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), open(os.devnull, "w") as nowhere:
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            before = sum(os.times()[:4])
            script.train(script.parse_args(words))
            return sum(os.times()[:4]) - before


def cpu_seconds(checkout: Path, case: str) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
        return fresh.submit(train, checkout, case).result()


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--pairs", type=int, default=10)
    args = parser.parse_args()
    for module in "torch._dynamo", "gymnasium.envs.mujoco", "torch.utils.tensorboard":
        importlib.import_module(module)  # their seconds would hide a change
    ours = Path(__file__).parent.parent
    for name in args.cases:
        ratios = []
        for pair in range(args.pairs):
            order = [ours, args.other] if pair % 2 else [args.other, ours]
            seconds = {checkout: cpu_seconds(checkout, CASES[name]) for checkout in order}
            ratios.append(seconds[ours] / seconds[args.other])
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:10} {statistics.median(ratios):.3f} ({spread})", flush=True)


if __name__ == "__main__":
    main()
