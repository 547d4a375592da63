"""One training on one core, until it passes a return. time_to_return.py starts it."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from contestants import TimeIsUp, load_script


class Stopwatch:
    """Runs from the launch, and rests during evaluations. Every library is judged by this rule."""

    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.start, self.due = job, job["launch"], job["every"]
        self.points: list[dict[str, float]] = []

    def check(self, steps: int, make_policy: Callable[[], Any]) -> None:
        job, seconds = self.job, time.time() - self.start
        if seconds < self.due:
            return
        judge = load_script(job["method"])
        args = judge.Args(env_id=job["env_id"], eval_episodes=job["episodes"])
        with closing(judge.Env(args)) as env:
            measured = judge.evaluate(args, env, make_policy())
        score = float(np.mean(measured["episodic_return"]))
        self.points.append({"minutes": seconds / 60, "steps": steps, "return": score})
        if score > job["goal"] or seconds / 60 >= job["limit"]:
            raise TimeIsUp
        self.start, self.due = time.time() - seconds, seconds + job["every"]


def ours(job: dict[str, Any], watch: Stopwatch) -> None:
    script = load_script(job["method"])
    advance = script.Run.advance

    def watched_advance(run: Any, *arguments: Any, **options: Any) -> None:
        advance(run, *arguments, **options)
        watch.check(run.steps, lambda: run.policy(run.parts["agent"]))

    script.Run.advance = watched_advance
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--{name}={job[name]}" for name in ("env_id", "seed", "total_time_steps")]
        flags += ["--no_cuda", "--run_dir", folder, "--eval_every", "0", *job["flags"].split()]
        script.train(script.parse_args(flags))


def like_ours(job: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """All of our SAC's flags that SBX accepts, for its own form without a value network."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    sac = load_script("sac")
    args = sac.parse_args(job["flags"].split())
    envs: Any = VecNormalize(
        make_vec_env(job["env_id"], args.num_envs, seed=job["seed"]),
        norm_obs=args.update_norm_obs,
        norm_reward=args.norm_reward,
        clip_obs=5,
        gamma=args.gamma,
    )
    shared = "learning_starts batch_size tau gamma policy_delay".split()
    networks = {"pi": list(args.hidden_sizes), "qf": list(args.critic_sizes)}
    actor_lr = args.actor_lr or args.learning_rate
    return envs, {name: getattr(args, name) for name in shared} | {
        "learning_rate": lambda left: actor_lr * sac.interpolate(args.lr_schedule, 1 - left),
        "qf_learning_rate": args.learning_rate if args.actor_lr else None,  # None: the actor's
        "gradient_steps": round(args.num_envs * args.updates_per_step),
        "n_steps": args.n_step,
        "ent_coef": f"auto_{args.alpha}",
        "target_entropy": args.target_entropy * envs.action_space.shape[0],
        "policy_kwargs": {"net_arch": networks, "layer_norm": args.layer_norm},
    }


def sbx_sac(job: dict[str, Any], watch: Stopwatch) -> None:
    os.environ |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false"}
    import sbx
    from stable_baselines3.common.env_util import make_vec_env

    envs: Any = make_vec_env(job["env_id"], 1, seed=job["seed"])
    settings: dict[str, Any] = {"learning_starts": 10_000}  # all that the Zoo sets for MuJoCo
    if job["flags"]:
        envs, settings = like_ours(job)
    model = sbx.SAC("MlpPolicy", envs, seed=job["seed"], device="cpu", **settings)

    def policy(obs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        obs = envs.normalize_obs(obs) if job["flags"] else obs
        return model.policy.scale_action(model.predict(obs, deterministic=True)[0])

    def watched_step(*_: Any) -> bool:
        watch.check(model.num_timesteps, lambda: policy)
        return True

    model.learn(job["total_time_steps"], watched_step)


def main() -> None:
    job = json.loads(sys.argv[1])
    watch = Stopwatch(job)
    try:
        (sbx_sac if job["library"] == "sbx" else ours)(job, watch)
    except TimeIsUp:
        pass
    Path(job["file"]).write_text(json.dumps(watch.points))


if __name__ == "__main__":
    main()
