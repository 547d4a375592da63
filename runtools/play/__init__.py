"""Play a trained policy: score it, watch it, film it, record it or export it.

rl-play runs/Hopper-v4/sac-1a2b3c4d/seed_1 --best --video hopper.mp4
rl-play policy.pt --episodes 100 --json
"""

import argparse
import copy
import ctypes
import importlib
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tqdm import trange

from runtools.cli import Parser, ToolError, need, run_command, whole_number
from runtools.folders import read_json
from runtools.own_files import USE_SCRIPT, run_folder_of
from runtools.play import dataset, video
from runtools.play.batched import play_batch
from runtools.play.export import export
from runtools.play.infos import SUCCESS_KEYS, Info, read_infos
from runtools.policy import Policy, load
from runtools.policy.envs import layers_of, load_env_state, name_inputs, spaces_of

LONGEST_EPISODE = 100_000  # as in the scripts' evaluations
# Above the evaluations' seeds, which chose the best policy, and below training's.
UNSEEN_SEED = 2**30


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError
    return value


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = Parser("rl-play", __doc__)
    add = parser.add_argument_group("policy").add_argument
    add("run", type=Path, help="a run folder or a policy file")
    add("--best", action="store_true", help="the best policy, on episodes that did not choose it")
    add("--use_script", action="store_true", help="run the folder's script, for an edited agent")
    add("--stochastic", action="store_true", help="sample actions (SPO, PPO and SAC)")
    add = parser.add_argument_group("episodes").add_argument
    add("--episodes", type=whole_number(1), help="default: as in the run's evaluations, or 10")
    add("--seed", type=whole_number(0), help="of the first episode (default: 0; see --best)")
    add("--env_id", help="default: the policy's own")
    add("--env_kwargs", type=json_object, default={}, help="JSON, laid over the policy's own")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print the returns as one JSON object")
    add("--render", action="store_true", help="open a window")
    add("--video", type=Path, metavar="FILE", help="write an .mp4 or .gif")
    add("--video_seconds", type=whole_number(1), default=10, help="at most (default: 10)")
    add("--video_height", type=whole_number(16, 4096), default=480, help="default: 480")
    add("--record", metavar="DATASET_ID", help="write a Minari dataset, such as hopper/mine-v0")
    add("--export", type=Path, metavar="FILE", help="write the policy as .onnx")
    return parser.read(argv)


def check_outputs(args: argparse.Namespace) -> None:
    """Before playing, so that a mistake costs no time."""
    for path, suffixes in (args.video, [".mp4", ".gif"]), (args.export, [".onnx"]):
        if path and path.suffix.lower() not in suffixes:
            raise ToolError(f"{path} must end in {' or '.join(suffixes)}")
        if path and not path.parent.is_dir():
            raise ToolError(f"the folder of {path} does not exist")
    if args.render and (args.video or not video.has_display()):
        raise ToolError("--render needs a display, and no --video: use --video alone")
    if args.export:
        need("onnx", "onnx")
        need("onnxruntime", "onnx")
    if args.record:
        dataset.check_new_id(args.record)


def check_wrappers(policy: Policy, env: Any) -> None:
    if missing := set(policy.wrappers) - {type(layer).__name__ for layer in layers_of(env)}:
        raise ToolError(f"the run's env had the wrapper {', '.join(sorted(missing))}: {USE_SCRIPT}")


def compare_with_the_run(policy: Policy, returns: list[float]) -> None:
    """For the episodes of its evaluation, played as they were then."""
    stored, episodes = policy.evaluation
    if episodes and episodes <= len(returns):
        if not np.isclose(mean := np.mean(returns[:episodes]), stored, rtol=1e-4):
            print(
                f"Warning: these episodes gave {stored:,.6g} in the run, and give {mean:,.6g} now. "
                "The env or a library has changed, the env does not repeat, or another CPU rounds "
                "differently. If the script was edited, try --use_script.",
                file=sys.stderr,
            )


def check_fit(policy: Policy, env: Any) -> None:
    observations, actions = spaces_of(env)
    policy.check_inputs(observations)
    policy.observation_space, size = observations, gym.spaces.flatdim(observations)
    if policy.inputs:
        entries = observations.spaces if isinstance(observations, gym.spaces.Dict) else {}
        size = sum(gym.spaces.flatdim(entries[key]) for key in policy.inputs if key in entries)
    if size != policy.obs_size:
        raise ToolError(f"the policy takes {policy.obs_size} numbers, and this env gives {size}")
    if not actions.contains(policy(observations.sample())):
        raise ToolError(f"the policy's actions are not in this env's {actions}")


def play_episode(
    env: gym.Env,
    act: Callable[[Any], Any],
    seed: int,
    film: video.Video | None,
    keys: Sequence[str] = (),
) -> dataset.Episode:
    obs, info = env.reset(seed=seed)
    episode = dataset.Episode(seed, [copy.deepcopy(obs)])  # the env may reuse its arrays
    while not (episode.terminated or episode.truncated):
        if film:
            film.step()
        episode.actions.append(act(obs))
        obs, reward, terminated, truncated, info = env.step(copy.deepcopy(episode.actions[-1]))
        episode.observations.append(copy.deepcopy(obs))
        episode.rewards.append(float(reward.item() if isinstance(reward, np.ndarray) else reward))
        episode.terminated = bool(terminated)
        episode.truncated = bool(truncated) or len(episode.rewards) == LONGEST_EPISODE
    (episode.info,) = read_infos(info, keys, 1)
    return episode


def summarise(returns: list[float], infos: list[Info], keys: list[str]) -> dict[str, Any]:
    """The returns, and the means that an evaluation takes of the episodes' last infos."""
    result: dict[str, Any] = {}
    for key in keys:
        if numbers := [info[key] for info in infos if key in info]:
            result[key] = float(np.mean(numbers)) if np.isfinite(numbers).all() else None
    told = [[info[key] for key in SUCCESS_KEYS if key in info] for info in infos]
    if any(told):  # then silence is a failure
        result["success_rate"] = float(np.mean([each[0] if each else 0.0 for each in told]))
    scores = {"mean_return": float(np.mean(returns)), "std_return": float(np.std(returns))}
    return result | scores | {"returns": returns}


def play_all(args: argparse.Namespace) -> dict[str, Any]:
    check_outputs(args)
    if args.use_script and args.export:
        with suppress(ImportError):  # torch's exporter imports it, which crashes after OSMesa
            importlib.import_module("triton")
    if args.video:
        video.choose_backend()  # before a script imports MuJoCo
    policy = load(args.run, args.best, args.use_script)
    folder = args.run if args.run.is_dir() else run_folder_of(args.run)
    config = read_json(folder / "config.json")
    settings = config["args"] if "hash" in config else {}  # it may be another program's
    seed = args.seed or 0
    if args.seed is None and (args.best or args.run.name == "best_policy.pt"):
        seed = UNSEEN_SEED
    if args.stochastic and not policy.can_sample:
        raise ToolError(f"--stochastic: a policy of {policy.algorithm} has no distribution")
    samples = args.stochastic or settings.get("stochastic_eval")
    generator = torch.Generator().manual_seed(seed) if samples else None
    is_own_env = args.env_id in (None, policy.env_id)
    options = (policy.env_kwargs if is_own_env else {}) | args.env_kwargs
    if args.video or args.render:
        options["render_mode"] = "rgb_array" if args.video else "human"

    count = args.episodes or settings.get("eval_episodes") or 10
    keys = settings.get("log_info", [])
    with ExitStack() as stack:
        env = policy.make_env(args.env_id or policy.env_id, count, **options)
        stack.callback(env.close)
        if not args.env_id:
            check_wrappers(policy, env)
        if is_own_env:
            load_env_state(env, policy.env_state)
        if is_own_env and args.env_kwargs and policy.input_names is None:  # an older file
            policy.input_names = name_inputs(policy.observation_space)
        check_fit(policy, env)
        film = args.video and video.Video(args.video, env, args.video_seconds, args.video_height)
        if film:
            stack.callback(film.close)
        returns, infos, kept = [], [], list[dataset.Episode]()
        episodes: Iterable[dataset.Episode]
        if is_batched := isinstance(env, gym.vector.VectorEnv):
            episodes = play_batch(env, policy, generator, seed, LONGEST_EPISODE, film, keys)
        else:
            act = partial(policy, generator=generator)
            seeds = trange(seed, seed + count, disable=None)
            episodes = (play_episode(env, act, each, film, keys) for each in seeds)
        for i, episode in enumerate(episodes):
            returns.append(float(np.cumsum(episode.rewards)[-1]))  # in order, as the scripts add
            infos.append(episode.info)
            if args.record or i < 10:
                kept.append(episode)
        if not np.isfinite(returns).all():
            raise ToolError("the env gave a NaN or infinite reward")
        if args.record:
            place = dataset.write_dataset(args.record, env, kept, policy.algorithm)
            print(f"Recorded {len(kept)} episodes in {place}", file=sys.stderr)
        if args.export:
            seen = [obs for each in kept[:10] for obs in each.observations[:-1]]
            export(policy, env, args.export, seen)

    is_same_batch = not is_batched or (count == policy.evaluation[1] and not samples)
    if is_same_batch and not (seed or args.stochastic or args.env_id or args.env_kwargs):
        compare_with_the_run(policy, returns)
    return summarise(returns, infos, keys)


@contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Whatever an env prints, from Python or from compiled code."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None).fflush(None)  # C's buffers
        os.dup2(stdout, 1)
        os.close(stdout)


def play(argv: Sequence[str]) -> dict[str, Any]:
    args = parse(argv)
    with printing_to_stderr() if args.json else nullcontext():
        result = play_all(args)
    text = "Return {mean_return:,.1f} ± {std_return:,.1f}".format(**result)
    text += f" over {len(result['returns'])} episodes"
    if "success_rate" in result:
        text += f", success rate {result['success_rate']:.2f}"
    print(json.dumps(result) if args.json else text, flush=True)
    return result


def main() -> None:
    run_command(play)
    os.dup2(2, 1)  # a simulator may print as the process ends
