"""One timed training of one library, in a process of its own. speed.py starts it."""

import importlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SCRIPTS = {"spo": "spo_continuous", "ppo": "ppo_continuous"}
BATCH = 8 * 256


class TimeIsUp(Exception):
    pass


class Clock:
    """Ticks once an iteration. Every library is measured by this one rule."""

    def __init__(self, seconds: float, first_update: int) -> None:
        self.seconds, self.first_update = seconds, first_update
        self.ticks: list[tuple[float, int]] = []

    def tick(self, steps: int) -> None:
        if steps >= self.first_update:
            self.ticks.append((time.time(), steps))
            if len(self.ticks) > 3 and self.ticks[-1][0] - self.ticks[2][0] > self.seconds:
                raise TimeIsUp

    def result(self) -> dict[str, float]:
        """The two iterations after the first update are not timed either: JAX may still compile."""
        (start, first), (end, last) = self.ticks[2], self.ticks[-1]
        return {"sps": (last - first) / (end - start), "ready": self.ticks[0][0]}


def ours(job: dict[str, Any], clock: Clock) -> None:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    script: Any = importlib.import_module(SCRIPTS[job["method"]])
    advance = script.Run.advance

    def timed_advance(run: Any, *arguments: Any, **options: Any) -> None:
        advance(run, *arguments, **options)
        if run.progress.steady_steps:
            clock.tick(run.steps)

    script.Run.advance = timed_advance
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--env_id", job["env_id"], "--run_dir", folder, "--eval_every", "0"]
        script.train(script.parse_args([*flags, "--cuda", str(job["cuda"]), *job.get("flags", [])]))


def peer(job: dict[str, Any], clock: Clock) -> None:
    if job["library"] == "sbx":
        os.environ["JAX_PLATFORMS"] = "" if job["cuda"] else "cpu"
        if job["threads"] == 1:
            os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
            os.environ["PJRT_NPROC"] = "1"
    import torch
    from stable_baselines3.common import callbacks, env_util, vec_env

    class Ticker(callbacks.BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.tick(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    torch.set_num_threads(job["threads"])
    library = importlib.import_module(job["library"])
    kind = vec_env.SubprocVecEnv if job.get("subprocesses") else vec_env.DummyVecEnv
    envs = vec_env.VecNormalize(env_util.make_vec_env(job["env_id"], 8, seed=1, vec_env_cls=kind))
    settings = {"n_steps": 256, "batch_size": 512, "n_epochs": 10}
    model = library.PPO(
        "MlpPolicy",
        envs,
        seed=1,
        device="cuda" if job["cuda"] else "cpu",
        policy_kwargs={"net_arch": [64, 64]},
        **settings,
    )
    try:
        model.learn(10**8, Ticker())
    finally:
        envs.close()


def step_bare_env(env_id: str, seconds: float) -> float:
    import gymnasium as gym
    import numpy as np

    env = gym.make(env_id, disable_env_checker=True)
    env.reset(seed=1)
    space: Any = env.action_space
    actions = np.random.default_rng(1).normal(size=(1000, *space.shape)).clip(space.low, space.high)
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        for action in actions.astype(space.dtype):
            if any(env.step(action)[2:4]):
                env.reset()
        steps += len(actions)
    return steps / (time.perf_counter() - start)


def bare_envs(job: dict[str, Any]) -> float:
    """The limit of the on-policy methods: nothing but env steps, on every core."""
    with multiprocessing.Pool(job["threads"]) as pool:
        return sum(pool.starmap(step_bare_env, [(job["env_id"], job["seconds"])] * job["threads"]))


def main() -> None:
    job = json.loads(sys.argv[1])
    if job["library"] == "envs":
        print(json.dumps({"sps": bare_envs(job)}))
        return
    clock = Clock(job["seconds"], first_update=BATCH)
    try:
        (ours if job["library"] == "ours" else peer)(job, clock)
    except TimeIsUp:
        print(json.dumps(clock.result()))


if __name__ == "__main__":
    main()
