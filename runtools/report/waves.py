"""Episodes of envs that start together, whose long ones end in waves.

Between two waves only short episodes end, so a mean over a stretch of steps has dips that the
policy does not have. The mean of each env's latest episode has none.
"""

from collections import Counter

import numpy as np


def env_of(steps: np.ndarray, envs: int) -> np.ndarray:
    """The scripts count the steps of their envs in turn."""
    return (steps.astype(int) - 1) % envs


def has_two_of_each(steps: np.ndarray, all_steps: np.ndarray, envs: int) -> bool:
    """Whether the episodes that ended at `steps` include two of each env that is logged."""
    counts = Counter(env_of(steps, envs).tolist())
    return all(counts[env] >= 2 for env in np.unique(env_of(all_steps, envs)).tolist())


def unsettled_spans(lengths: np.ndarray, envs: int) -> list[tuple[float, float]]:
    """The steps after each resume of a batch, until its longest episodes can have ended again."""
    spans, last_end, longest = set(), dict[int, float](), lengths[:, 2].max(initial=0)
    for env, (end, _, length) in zip(env_of(lengths[:, 0], envs).tolist(), lengths, strict=True):
        start = end - length * envs
        if start - last_end.get(env, start) > envs:  # one step may only reset an env
            restart = start // envs * envs
            spans.add((restart, restart + (longest + 1) * envs))
        last_end[env] = end
    return sorted(spans)


def latest_of_each_env(curve: np.ndarray, lengths: np.ndarray, envs: int) -> np.ndarray:
    """Rows of step, seconds and value, where the value is now the mean of each env's latest."""
    owners = env_of(curve[:, 0], envs)
    changes, is_first = np.zeros(len(curve)), np.zeros(len(curve), bool)
    for env in np.unique(owners):
        places = np.flatnonzero(owners == env)
        changes[places], is_first[places[0]] = np.diff(curve[places, 2], prepend=0), True
    counts = is_first.cumsum()
    is_fair = counts == counts[-1]  # before that, only the short episodes have ended
    for start, end in unsettled_spans(lengths, envs):
        is_fair &= (curve[:, 0] <= start) | (curve[:, 0] >= end)
    means = np.column_stack([curve[:, :2], changes.cumsum() / counts])
    return means[is_fair] if is_fair.any() else means[-1:]
