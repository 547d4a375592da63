"""A variant beside sb3-contrib's at the same sizes, in return and in steps a second.

    pip install ".[peers]"
    python benchmarks/variants.py recurrent_ppo
    python benchmarks/variants.py tqc

Each run has one thread and its own process, and two run at a time. Both libraries are evaluated
without noise on episodes from the seeds 0 to 19.
"""

import argparse
import importlib
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch

from runtools.new.text import text_of

EPISODES = 20
TASKS = {"recurrent_ppo": ("tasks:BlindPendulum-v0", 204_800), "tqc": ("Pendulum-v1", 8000)}
FLAGS = {
    "recurrent_ppo": "--gamma 0.9 --learning_rate 1e-3 --no_anneal_lr --no_clip_value_loss "
    "--num_workers 0",
    "tqc": "--learning_starts 1000 --alpha 1",
}
sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))


def ours(name: str, seed: int) -> tuple[float, float]:
    """The evaluation return, and steps a second."""
    env_id, steps = TASKS[name]
    words = f"--env_id {env_id} --total_time_steps {steps} --seed {seed} {FLAGS[name]} --no_cuda"
    words += f" --torch_threads 1 --eval_every 0 --eval_episodes {EPISODES}"
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(sys.stderr):
        Path(f"{name}.py").write_text(text_of(name), encoding="utf-8")
        sys.path.insert(0, folder)
        script = importlib.import_module(name)
        result = script.train(script.parse_args(words.split()))
    return result["eval_return"], result["sps"]


def theirs(name: str, seed: int) -> tuple[float, float]:
    from sb3_contrib import TQC, RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    (env_id, steps), common = TASKS[name], {"seed": seed, "device": "cpu"}
    torch.set_num_threads(1)
    model: Any
    if name == "tqc":
        model = TQC("MlpPolicy", env_id, learning_starts=1000, **common)  # type: ignore[arg-type]
        untimed = 1000
    else:
        envs = VecNormalize(make_vec_env(lambda: gym.make(env_id), 8, seed), gamma=0.9)
        settings: dict[str, Any] = {"n_steps": 256, "batch_size": 512, "gamma": 0.9, **common}
        settings["policy_kwargs"] = {"lstm_hidden_size": 64, "net_arch": [64, 64]}
        model, untimed = RecurrentPPO("MlpLstmPolicy", envs, 1e-3, **settings), 2048
    model.learn(untimed)
    start = time.perf_counter()
    model.learn(steps - untimed, reset_num_timesteps=False)
    speed = (steps - untimed) / (time.perf_counter() - start)
    return fmean(play(model, gym.make(env_id), episode) for episode in range(EPISODES)), speed


def play(model: Any, env: gym.Env, seed: int) -> float:
    normaliser, memory, score, ended = model.get_vec_normalize_env(), None, 0.0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        seen = normaliser.normalize_obs(obs) if normaliser else obs
        action, memory = model.predict(seen, memory, deterministic=True)
        obs, reward, terminated, truncated, _ = env.step(action)
        score, ended = score + float(reward), terminated or truncated
    return score


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("name", choices=TASKS)
    name, seeds = parser.parse_args().name, (1, 2, 3)
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        runs = {
            (train, seed): pool.submit(train, name, seed)
            for seed in seeds
            for train in (theirs, ours)
        }
    print("| | Evaluation return | Steps a second |\n|---|--:|--:|")
    for label, train in (name, ours), ("sb3-contrib", theirs):
        columns = zip(*(runs[train, seed].result() for seed in seeds), strict=True)
        cells = [f"{fmean(x):,.0f} ({'; '.join(f'{y:,.0f}' for y in x)})" for x in columns]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
