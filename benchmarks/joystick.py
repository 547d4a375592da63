"""How closely a Go1 policy follows the joystick, beside a robot that only stands.

    pip install ".[envpool]"
    python benchmarks/joystick.py examples/policies/ppo_go1.pt

It plays the task as it comes, on other starts and commands than a run's evaluation.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import envpool
import numpy as np

from runtools import policy

AXES = "Forward, m/s", "Sideways, m/s", "Turning, rad/s"
COMMAND = [45, 46, 47]  # columns of `state`
SPEED = [57, 58, 50]  # columns of `privileged_state`: the true ones, in the robot's own frame


class Outcome(NamedTuple):
    returns: np.ndarray
    falls: int
    errors: np.ndarray  # for each axis, the mean distance between the speed and its command
    slopes: np.ndarray  # of speed against command: 1 follows it in full, and 0 ignores it


def play(act: Callable[[Any], np.ndarray], episodes: int) -> Outcome:
    """The first episode of each env."""
    pool = envpool.make_gymnasium("Go1JoystickFlatTerrain-v1", num_envs=episodes, seed=1000)
    obs, _ = pool.reset()
    playing, returns, falls = np.ones(episodes, bool), np.zeros(episodes), 0
    commands, speeds = [], []
    while playing.any():
        commands.append(obs["state"][playing][:, COMMAND])
        obs, rewards, terminated, truncated, _ = pool.step(act({"state": obs["state"]}))
        speeds.append(obs["privileged_state"][playing][:, SPEED])
        returns += playing * rewards
        falls += np.sum(playing & terminated)
        playing &= ~(terminated | truncated)
    command, speed = np.concatenate(commands), np.concatenate(speeds)
    slopes = (speed * command).sum(0) / (command * command).sum(0)
    return Outcome(returns, falls, np.abs(speed - command).mean(0), slopes)


def print_row(name: str, outcome: Outcome) -> None:
    returns, falls, errors, slopes = outcome
    cells = [name, f"{returns.mean():.1f} ± {returns.std():.1f}", f"{falls} of {len(returns)}"]
    cells += [f"{error:.2f} ({slope:z.2f})" for error, slope in zip(errors, slopes, strict=True)]
    print(f"| {' | '.join(cells)} |")


def main() -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("run", help="a run folder or a policy file")
    parser.add_argument("--episodes", type=int, default=100, help="60 MB each (default: 100)")
    args = parser.parse_args()
    act = policy.load(args.run)
    print(f"| | Return | Falls | {' | '.join(AXES)} |\n|---|--:|--:|--:|--:|--:|")
    print_row("The policy", play(act.batch, args.episodes))
    print_row("Zero actions", play(lambda _: np.zeros((args.episodes, 12)), args.episodes))
    print("\nEach axis has the mean error, and in brackets the slope of speed against command.")


if __name__ == "__main__":
    main()
