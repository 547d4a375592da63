"""Record a scripted controller on FetchPickAndPlace-v4, as demonstrations for --demos.

pip install ".[robotics,minari]"
python examples/fetch_demos.py fetch/scripted-v0 --episodes 100
"""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from runtools.cli import Parser, run_command, whole_number
from runtools.play import dataset, play_episode
from runtools.policy.envs import make_env

FIRST_SEED = 1_000_000  # evaluations count their seeds from 0, and must not have been demonstrated
OPEN, CLOSE = 1, -1


def pick_and_place(obs: dict[str, np.ndarray]) -> np.ndarray:
    """It has no memory, so a policy can imitate it from observations alone. Lengths in metres."""
    to_block, gap = obs["observation"][6:9], obs["observation"][9:11].sum()
    if np.linalg.norm(to_block[:2]) > 0.02:  # go above the block
        move, fingers = to_block + np.array([0, 0, 0.05]), OPEN
    elif to_block[2] < -0.015:  # go down around it
        move, fingers = to_block, OPEN
    elif gap > 0.06:  # grip it: it is 0.05 wide
        move, fingers = to_block, CLOSE
    else:  # carry it
        move, fingers = obs["desired_goal"] - obs["achieved_goal"], CLOSE
    return np.array([*(10 * move), fingers], np.float32).clip(-1, 1)


def record(argv: Sequence[str]) -> float:
    """Return the share of episodes that succeed."""
    parser = Parser("fetch_demos.py", __doc__)
    parser.add_argument("dataset_id", help="such as fetch/scripted-v0")
    parser.add_argument("--episodes", type=whole_number(1), default=100, help="default: 100")
    args = parser.read(argv)
    dataset.check_new_id(args.dataset_id)
    with closing(make_env("gymnasium_robotics:FetchPickAndPlace-v4")) as env:
        seeds = range(FIRST_SEED, FIRST_SEED + args.episodes)
        episodes = [play_episode(env, pick_and_place, seed, None) for seed in seeds]
        folder = dataset.write_dataset(args.dataset_id, env, episodes, "scripted")
    success = float(np.mean([bool(episode.info["is_success"]) for episode in episodes]))
    print(f"Recorded {len(episodes)} episodes, with a success rate of {success:.2f}, in {folder}")
    return success


if __name__ == "__main__":
    run_command(record)
