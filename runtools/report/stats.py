"""Estimates over seeds, with 95% percentile bootstrap intervals (arXiv 2108.13264)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 5000


class Estimate(NamedTuple):
    value: np.ndarray
    interval: np.ndarray | None  # low and high; one seed gives none


def resample(count: int, rng: np.random.Generator) -> np.ndarray:
    """Indices [1 + resamples, count]. The first row takes the seeds as they are."""
    return np.vstack([np.arange(count), rng.integers(count, size=(RESAMPLES, count))])


def estimate(values: np.ndarray, fewest_seeds: int) -> Estimate:
    interval = np.percentile(values[1:], [2.5, 97.5], axis=0) if fewest_seeds > 1 else None
    return Estimate(values[0], interval)


def times_drawn(count: int, rng: np.random.Generator) -> np.ndarray:
    """How often each seed is in each resample."""
    return np.vstack([np.ones(count), rng.multinomial(count, [1 / count] * count, RESAMPLES)])


def mean(scores: np.ndarray) -> Estimate:
    """Of scores [seeds] or curves [seeds, points]."""
    count = len(scores)
    return estimate(times_drawn(count, np.random.default_rng(0)) @ scores / count, count)


def interquartile_mean(tasks: Sequence[np.ndarray]) -> Estimate:
    """The mean of the middle half of all runs. Seeds are resampled within each task."""
    rng = np.random.default_rng(0)
    pooled = np.sort(np.hstack([scores[resample(len(scores), rng)] for scores in tasks]))
    cut = pooled.shape[1] // 4
    return estimate(pooled[:, cut : pooled.shape[1] - cut].mean(1), min(map(len, tasks)))


def probability_of_improvement(
    ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]
) -> Estimate:
    """How likely a run of ours beats one of theirs on a random task. A tie counts half."""
    rng, chances = np.random.default_rng(0), []
    for x, y in zip(ours, theirs, strict=True):
        wins = (np.sign(x[:, None] - y) + 1) / 2 / (len(x) * len(y))
        chances.append((times_drawn(len(x), rng) @ wins * times_drawn(len(y), rng)).sum(1))
    return estimate(np.mean(chances, 0), min(map(len, [*ours, *theirs])))
