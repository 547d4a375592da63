"""One timed training of one library, in a process of its own. speed.py and gpu.py start it."""

import importlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

SCRIPTS = {
    "spo": "spo_continuous",
    "ppo": "ppo_continuous",
    "sac": "sac",
    "td3": "td3",
    "ars": "ars",
}
OFF_POLICY = "sac", "td3"
WARM_UP = 300  # random steps of the off-policy methods


class TimeIsUp(Exception):
    pass


class Clock:
    """Ticks after each update. Every library is measured by this one rule."""

    def __init__(self, job: dict[str, Any]) -> None:
        off_policy = job["method"] in OFF_POLICY
        self.seconds, self.first_update = job["seconds"], WARM_UP + 1 if off_policy else 1
        self.untimed = 50 if off_policy else 2  # ticks in which JAX may still compile
        self.untimed *= job["method"] != "ars"  # whose iterations are long, and use no JAX
        self.ticks: list[tuple[float, int]] = []
        self.parts: dict[str, list[tuple[float, float]]] = {}  # when, and for how many seconds

    def tick(self, steps: int) -> None:
        if steps >= self.first_update:
            self.ticks.append((time.time(), steps))
            timed = self.ticks[self.untimed :]
            if timed and timed[-1][0] - timed[0][0] > self.seconds:
                raise TimeIsUp

    def result(self) -> dict[str, Any]:
        (start, first), (end, last) = self.ticks[self.untimed], self.ticks[-1]
        shares = {
            part: sum(seconds for when, seconds in calls if start <= when < end) / (end - start)
            for part, calls in self.parts.items()
        }
        return {"sps": (last - first) / (end - start), "ready": self.ticks[0][0], "shares": shares}

    def count_as(self, part: str, kind: type, method: str) -> None:
        function, calls = getattr(kind, method), self.parts.setdefault(part, [])

        def timed(*arguments: Any) -> Any:
            start = time.time()
            result = function(*arguments)
            calls.append((start, time.time() - start))
            return result

        setattr(kind, method, timed)


class Turns(Clock):
    """It reports after its warm-up and after each turn. A line of input starts the next turn."""

    def tick(self, steps: int) -> None:
        try:
            super().tick(steps)
        except TimeIsUp:
            print(f"\n{json.dumps(self.result())}", flush=True)
            if not sys.stdin.readline():
                raise
            self.ticks, self.untimed = [], 0


def load_script(method: str) -> Any:
    sys.path.insert(0, str(Path(__file__).parent.parent))
    return importlib.import_module(SCRIPTS[method])


def time_the_parts(job: dict[str, Any], clock: Clock, script: Any) -> None:
    if job["env_id"] == "batches:Toy-v0":  # the rest is the script's own work
        clock.count_as("the env", importlib.import_module("batches").Toy, "step")
        clock.count_as("the networks' work", script.Agent, "act")
        clock.count_as("the networks' work", script.Learner, "values")
        clock.count_as("the networks' work", script.Learner, "gradient_step")
    elif job["method"] in ("spo", "ppo"):
        clock.count_as("the update", script.Learner, "update")
    if "--her" in job.get("flags", []):  # all sampling, and what collecting adds to the plain kind
        clock.count_as("hindsight", script.HindsightBuffer, "sample")
        clock.count_as("hindsight", script.HindsightBuffer, "end_episode")
        clock.count_as("hindsight", script.Normalisers, "update")


def ours(job: dict[str, Any], clock: Clock) -> None:
    script = load_script(job["method"])
    advance = script.Run.advance

    def timed_advance(run: Any, *arguments: Any, **options: Any) -> None:
        advance(run, *arguments, **options)
        if run.progress.steady_steps or job["method"] == "ars":
            clock.tick(run.steps)

    script.Run.advance = timed_advance
    if not job.get("takes_turns"):
        time_the_parts(job, clock, script)
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--env_id", job["env_id"], "--run_dir", folder, "--eval_every", "0"]
        flags += ["--learning_starts", str(WARM_UP)] if job["method"] in OFF_POLICY else []
        flags += ["--torch_threads", str(job["threads"])] if "threads" in job else []
        if "envs" in job:
            flags += importlib.import_module("batches").flags(job)
        script.train(script.parse_args([*flags, "--cuda", str(job["cuda"]), *job.get("flags", [])]))


def ticker(clock: Clock) -> Any:
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticker(BaseCallback):
        def _on_rollout_start(self) -> None:
            clock.tick(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return True

    return Ticker()


def peer(job: dict[str, Any], clock: Clock) -> None:
    if job["library"] == "sbx":
        os.environ["JAX_PLATFORMS"] = "" if job["cuda"] else "cpu"
        if job["threads"] == 1:
            os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
            os.environ["PJRT_NPROC"] = "1"
    import torch
    from stable_baselines3.common import env_util, noise, vec_env

    torch.set_num_threads(job["threads"])
    library = importlib.import_module(job["library"])
    kind = vec_env.SubprocVecEnv if job.get("subprocesses") else vec_env.DummyVecEnv
    settings: dict[str, Any] = {"learning_rate": 3e-4, "device": "cuda" if job["cuda"] else "cpu"}
    if job["method"] in OFF_POLICY:
        envs = env_util.make_vec_env(job["env_id"], 1, seed=1, vec_env_cls=kind)
        settings |= {"batch_size": 256, "learning_starts": WARM_UP}
        settings["policy_kwargs"] = {"net_arch": [256, 256]}
    else:
        envs = env_util.make_vec_env(job["env_id"], 8, seed=1, vec_env_cls=kind)
        envs = vec_env.VecNormalize(envs)
        settings |= {"n_steps": 256, "batch_size": 512, "n_epochs": 10}
        settings["policy_kwargs"] = {"net_arch": [64, 64]}
    if job["method"] == "td3":
        zeros = np.zeros_like(envs.action_space.sample())
        settings["action_noise"] = noise.NormalActionNoise(zeros, zeros + 0.1)
    settings |= {"replay_buffer_class": library.HerReplayBuffer} if job.get("her") else {}
    policy = "MultiInputPolicy" if job.get("her") else "MlpPolicy"
    model = getattr(library, job["method"].upper())(policy, envs, seed=1, **settings)
    try:
        model.learn(10**8, ticker(clock))
    finally:
        envs.close()


def peer_on_envpool(job: dict[str, Any], clock: Clock) -> None:
    import batches

    if job["library"] == "rsl_rl":
        batches.train_rsl_rl(job, clock.tick)
    else:
        batches.train_sb3(job, ticker(clock))


def contrib_ars(job: dict[str, Any], clock: Clock) -> None:
    import torch
    from sb3_contrib import ARS
    from sb3_contrib.common.vec_env import AsyncEval
    from stable_baselines3.common import env_util, vec_env

    def make() -> vec_env.VecEnv:
        return vec_env.VecNormalize(env_util.make_vec_env(job["env_id"], seed=1), norm_reward=False)

    torch.set_num_threads(job["threads"])
    ours = load_script("ars").parse_args(["--env_id", job["env_id"]])
    settings = {"n_delta": ours.num_directions, "n_top": ours.top_directions}
    settings |= {"learning_rate": ours.step_size[0], "delta_std": ours.noise[0]}
    model = ARS("LinearPolicy", make(), alive_bonus_offset=-ours.shift, device="cpu", **settings)
    pool = AsyncEval([make] * job["workers"], model.policy) if job.get("workers") else None
    try:
        model.learn(10**8, ticker(clock), async_eval=pool)
    finally:
        if pool:
            pool.close()


def record_ars(env_id: str) -> list[tuple[int, list[np.ndarray]]]:
    """The seed and actions of each episode of ARS's second iteration, the first that is timed."""
    ars = load_script("ars")
    args = ars.parse_args(["--env_id", env_id])
    with ExitStack() as cleanup:
        run = ars.Run(args, cleanup, ars.set_up_torch(args, cleanup))
        agent = ars.Agent(args, run.env)
        for _ in range(2):
            directions, plans = ars.plan_trials(args, run, agent, args.noise[0])
            trials = [ars.play(run.env, args, plan, []) for plan in plans]
            ars.update(args, agent, directions, trials, args.step_size[0])
    space = run.env.action_space
    played = [list(trial.actions.clip(space.low, space.high)) for trial in trials]
    return [(plan.seed, actions) for plan, actions in zip(plans, played, strict=True)]


def step_bare_env(env_id: str, seconds: float, episodes: Any) -> float:
    import gymnasium as gym

    env = gym.make(env_id, disable_env_checker=True)
    space: Any = env.action_space
    noise = np.random.default_rng(1).normal(size=(1000, *space.shape)).clip(space.low, space.high)
    turns = itertools.cycle(episodes or [(None, noise.astype(space.dtype))])
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        seed, actions = next(turns)
        env.reset(seed=seed)
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        steps += len(actions)
    return steps / (time.perf_counter() - start)


def bare_envs(job: dict[str, Any]) -> float:
    """The limit of SPO, PPO and ARS: nothing but env steps, on every core. The actions are random
    or ARS's own: a step's cost depends on the contacts that they lead to."""
    if "envs" in job:
        return importlib.import_module("batches").bare_pool(job)
    task = job["env_id"], job["seconds"], job.get("replay") and record_ars(job["env_id"])
    with multiprocessing.Pool(job["threads"]) as pool:
        return sum(pool.starmap(step_bare_env, [task] * job["threads"]))


def bare_products(job: dict[str, Any]) -> float:
    """The limit of the off-policy methods: the matrix products of our update, and nothing else."""
    import torch

    script = load_script(job["method"])
    args = script.parse_args(
        ["--env_id", job["env_id"], "--cuda", str(job["cuda"]), "--no_cuda_graphs"]
    )
    cleanup = ExitStack()
    run = script.Run(args, cleanup, script.set_up_torch(args, cleanup))
    device, env = run.device, run.env
    buffer = script.ReplayBuffer(args, env, device)
    buffer.add(np.zeros((1, sum(buffer.widths))))
    learner = script.Learner(args, run, script.Agent(args, env).to(device), buffer, None)
    with torch.profiler.profile(record_shapes=True) as profile:
        learner.update(args.learning_starts, args.learning_starts + args.policy_delay)
    products = []
    for event in profile.events() or []:
        if event.name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"):
            shapes = [shape for shape in event.input_shapes if shape][-2:]
            products.append([torch.randn(shape, device=device) for shape in shapes])
    start, updates = time.perf_counter(), 0
    while time.perf_counter() - start < job["seconds"]:
        for left, right in products:
            last = left @ right
        last.cpu()  # waits for a GPU
        updates += args.policy_delay
    return updates / (time.perf_counter() - start)


def main() -> None:
    job = json.loads(sys.argv[1])
    if limit := {"envs": bare_envs, "products": bare_products}.get(job["library"]):
        print(json.dumps({"sps": limit(job)}))
        return
    clock = Turns(job) if job.get("takes_turns") else Clock(job)
    try:
        others = {
            "sb3_contrib": contrib_ars,
            "rsl_rl": peer_on_envpool,
            "sb3_pool": peer_on_envpool,
        }
        (others | {"ours": ours}).get(job["library"], peer)(job, clock)
    except TimeIsUp:
        print(json.dumps(clock.result()))


if __name__ == "__main__":
    main()
