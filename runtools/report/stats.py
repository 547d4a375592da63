"""Estimates over seeds. With so few, a percentile bootstrap's interval is too narrow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from runtools.cli import need

RESAMPLES = 5000
FEWEST_FOR_INTERVAL = 4  # seeds. With three, Student's interval is over twice their range


class Estimate(NamedTuple):
    value: np.ndarray
    interval: np.ndarray | None  # low and high; one seed gives none


def student(value: Any, error: Any, freedom: float, doubt: float = 0.05) -> Estimate:
    half = error * need("scipy.stats", "plots").t.ppf(1 - doubt / 2, freedom)
    return Estimate(np.array(value), np.array([value - half, value + half]))


def mean_with_interval(scores: np.ndarray) -> Estimate:
    return student(scores.mean(0), scores.std(0, ddof=1) / len(scores) ** 0.5, len(scores) - 1)


def mean(scores: np.ndarray) -> Estimate:
    """Of scores [seeds] or curves [seeds, points]. Too few for an interval get their range."""
    if len(scores) >= FEWEST_FOR_INTERVAL:
        return mean_with_interval(scores)
    ends = np.array([scores.min(0), scores.max(0)])
    return Estimate(scores.mean(0), ends if len(scores) > 1 else None)


def describe_brackets(seed_counts: Sequence[int]) -> str:
    """What `mean` gives beside each mean."""
    kinds = []
    if any(1 < count < FEWEST_FOR_INTERVAL for count in seed_counts):
        kinds.append("the lowest and the highest seed, where there are two or three")
    if max(seed_counts) >= FEWEST_FOR_INTERVAL:
        kinds.append("Student's 95% interval of the mean, from four seeds up")
    return f"In brackets: {'; '.join(kinds)}." if kinds else "One seed each, so no intervals."


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs (arXiv 2108.13264).

    Its error comes from resampling the seeds within each task.
    """

    def middle(pooled: np.ndarray) -> np.ndarray:
        cut = pooled.shape[-1] // 4
        return np.sort(pooled)[..., cut : pooled.shape[-1] - cut].mean(-1)

    value, fewest = middle(np.hstack(tasks)), min(map(len, tasks))
    if fewest == 1:
        return Estimate(value, None)
    rng = np.random.default_rng(0)
    resampled = middle(np.hstack([rng.choice(x, (RESAMPLES, len(x))) for x in tasks]))
    error = resampled.std() * (fewest / (fewest - 1)) ** 0.5  # a bootstrap's is too small by that
    return student(value, error, sum(len(scores) - 1 for scores in tasks))


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Estimate:
    """How likely a run of ours beats one of theirs on a random task. A tie counts half.

    The interval holds each true chance from which the estimate is within 1.96 deviations, and half
    a pair of runs. So it is wide for few seeds, also where one method won every pair.
    """
    true, tasks = np.linspace(0, 1, 1001), len(ours)
    value, variance, half_a_pair = 0.0, np.zeros_like(true), 0.0
    for x, y in zip(ours, theirs, strict=True):
        pairs, others = len(x) * len(y), (len(x) + len(y)) / 2 - 1
        value += (np.sign(x[:, None] - y).mean() + 1) / 2 / tasks
        overlap = (1 - true) / (2 - true) + true / (1 + true)  # of pairs that share a run
        variance += true * (1 - true) * (1 + others * overlap) / pairs / tasks**2
        half_a_pair = max(half_a_pair, 0.5 / pairs / tasks)
    plausible = true[abs(value - true) <= 1.96 * np.sqrt(variance) + half_a_pair]
    has_interval = min(map(len, [*ours, *theirs])) > 1
    return Estimate(np.array(value), plausible[[0, -1]] if has_interval else None)
